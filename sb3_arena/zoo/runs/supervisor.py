"""The callback that looks after a run: evaluations, checkpoints, progress and signals."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_arena.common.files import atomic_write
from sb3_arena.common.signals import stop_signals_handled_by
from sb3_arena.zoo.runs.agent_file import read_state, write_agent
from sb3_arena.zoo.runs.env_state import get_env_state
from sb3_arena.zoo.runs.evaluation import Evaluation
from sb3_arena.zoo.runs.experiment import Experiment
from sb3_arena.zoo.runs.options import Options
from sb3_arena.zoo.runs.progress import Progress
from sb3_arena.zoo.runs.run_folder import RunFolder

#: Left to themselves, evaluations take about this share of a run's time, and so do checkpoints.
TIME_SHARE = 0.05
AUTOMATIC_EVALUATIONS = 20
_SECONDS_BEFORE_EVALUATING = 2.0
_SECONDS_BETWEEN_LOOKS = 0.1


class Supervisor(BaseCallback):
    """On most steps it only compares two counters."""

    def __init__(self, experiment: Experiment, run: RunFolder, options: Options) -> None:
        super().__init__()
        self.experiment, self.run, self.options, self.model = experiment, run, options, experiment.model
        self.n_episodes = options.eval_episodes or experiment.usual_eval_episodes()
        self.eval_freq = options.eval_freq or max(experiment.config.n_timesteps // AUTOMATIC_EVALUATIONS, 1)
        self.eval_freq *= options.evaluates
        # A target has to be looked for at fixed steps, or the machine's speed would decide where the run ends.
        self.skips_evaluations = options.eval_freq is None and options.target_score is None
        self.history = self._read_history()
        self.best_score = -math.inf
        with suppress(FileNotFoundError, ValueError):  # A damaged best model is as good as none.
            self.best_score = read_state(run.best_model).get("score", -math.inf)
        self.reached_target = False
        self.signal: int | None = None
        self._evaluating = False
        self._progress: Progress | None = None

    def _read_history(self) -> dict[int, Evaluation]:
        """The evaluations up to the model's step. Later ones belong to work that a kill has undone."""
        if not self.run.evaluations.exists():
            return {}
        with np.load(self.run.evaluations) as file:
            rows = zip(file["timesteps"].tolist(), file["results"], file["ep_lengths"], strict=True)
            return {step: Evaluation(scores, lengths) for step, scores, lengths in rows if step <= self.steps}

    @property
    def steps(self) -> int:
        return int(self.model.num_timesteps)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Show progress, and turn Ctrl-C and SIGTERM into a stop at the next step."""
        try:
            with stop_signals_handled_by(self._on_signal):
                yield
        finally:
            self._on_training_end()

    def _on_signal(self, number: int, _frame: object) -> None:
        # A second Ctrl-C gives up on the checkpoint. An evaluation holds no training state, so it can end at once.
        at_once = self._evaluating or self.signal == number == signal.SIGINT
        self.signal, self._next_look = number, 0.0
        if at_once:
            raise KeyboardInterrupt

    def _on_training_start(self) -> None:
        now, show = time.monotonic(), self.options.progress or self.options.verbose == 1
        self._progress = Progress(self.experiment.config.n_timesteps, self.steps, show)
        self._next_evaluation = self._after(self.eval_freq)
        self._next_save = self._after(self.options.save_freq)
        self._next_step, self._next_look = 0.0, now
        self._evaluation_allowed = now + _SECONDS_BEFORE_EVALUATING
        self._checkpoint_due = now + self.options.checkpoint_seconds

    def _after(self, frequency: int) -> float:
        return (self.steps // frequency + 1) * frequency if frequency > 0 else math.inf

    def _on_step(self) -> bool:
        if self.num_timesteps < self._next_step and time.monotonic() < self._next_look:
            return True
        if self.steps >= self._next_evaluation:
            self._next_evaluation = self._after(self.eval_freq)
            self._evaluate_if_affordable()
        saves = self.steps >= self._next_save
        if saves:
            self._next_save = self._after(self.options.save_freq)
            self.save_model(self.run.numbered_model(self.steps))
        if saves or time.monotonic() >= self._checkpoint_due:
            start = time.monotonic()
            self.save_checkpoint()
            pause = self.options.checkpoint_seconds and (time.monotonic() - start) / TIME_SHARE
            self._checkpoint_due = time.monotonic() + max(self.options.checkpoint_seconds, pause)
        self._show_progress()
        self._next_step = min(self._next_evaluation, self._next_save)
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return self.signal is None and not self.reached_target

    def _on_training_end(self) -> None:
        if self._progress is not None:
            self._show_progress()
            self._progress.close()
            self._progress = None

    def training_score(self) -> float | None:
        """The mean of the latest training episodes."""
        scores = [episode["r"] for episode in self.model.ep_info_buffer or ()]
        return float(np.mean(scores)) if scores else None

    def _show_progress(self) -> None:
        latest = self.history[max(self.history)].mean if self.history else None
        scores = {"score": self.training_score(), "eval": latest}
        assert self._progress is not None
        self._progress.update(self.steps, ", ".join(f"{key} {x:.4g}" for key, x in scores.items() if x is not None))

    def _evaluate_if_affordable(self) -> None:
        start = time.monotonic()
        at_end = self.steps >= self.experiment.config.n_timesteps  # The final evaluation follows.
        if at_end or (self.skips_evaluations and start < self._evaluation_allowed):
            return
        evaluation, target = self.evaluate(final=False), self.options.target_score
        self._evaluation_allowed = start + (time.monotonic() - start) / TIME_SHARE
        if evaluation is not None and target is not None:
            self.reached_target = evaluation.mean >= target

    def evaluate(self, final: bool) -> Evaluation | None:
        """Play, record the result and keep the model if it is the best so far. None if a signal cut it short."""
        try:
            self._evaluating = True
            if self.signal is not None:
                return None
            evaluation = self.experiment.evaluate(self.n_episodes, self.experiment.evaluation_seed(final))
        except KeyboardInterrupt:
            self.signal = self.signal or signal.SIGINT
            return None
        finally:
            self._evaluating = False
        self.history[self.steps] = evaluation
        with atomic_write(self.run.evaluations) as file:
            results, lengths = zip(*((past.scores, past.lengths) for past in self.history.values()), strict=True)
            np.savez(file, timesteps=list(self.history), results=results, ep_lengths=lengths)
        self.logger.record("eval/mean_reward", evaluation.mean)
        self.logger.record("eval/mean_ep_length", float(evaluation.lengths.mean()))
        self.logger.dump(self.steps)
        if evaluation.mean >= self.best_score:
            self.best_score = evaluation.mean
            self.save_model(self.run.best_model, score=evaluation.mean)
        return evaluation

    def save_model(self, path: Path, with_replay: bool = False, **state: Any) -> None:
        write_agent(path, self.model, {"statistics": self.experiment.statistics(), **state}, with_replay)

    def save_checkpoint(self) -> None:
        self.save_model(
            self.run.checkpoint,
            with_replay=True,
            env=get_env_state(self.experiment.training_env()),
            fixed_settings=self.experiment.config.fixed_by_checkpoint(),
            reached_target=self.reached_target,
            logger_folder=self.logger.dir,
        )
