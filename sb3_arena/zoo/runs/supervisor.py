"""The callback that looks after a run: evaluations, checkpoints, progress and signals."""

import math
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_arena.common.files import FileInUseError, set_aside
from sb3_arena.common.scores import log_means
from sb3_arena.common.signals import StopRequest, ended_by_second_sigterm, stop_signals_handled_by
from sb3_arena.common.solved import StopWhenSolved
from sb3_arena.zoo.runs.agent_base import are_envs_cheap
from sb3_arena.zoo.runs.agent_file import read_state, write_agent
from sb3_arena.zoo.runs.env_state import get_env_state
from sb3_arena.zoo.runs.evaluation import MAX_EPISODE_STEPS, Evaluation
from sb3_arena.zoo.runs.experiment import EVALUATION_SHARE, Experiment
from sb3_arena.zoo.runs.history import History, add_to_history, read_history, write_history
from sb3_arena.zoo.runs.monitor_file import read_monitor_file
from sb3_arena.zoo.runs.options import Options
from sb3_arena.zoo.runs.progress import Progress, Relay, Report
from sb3_arena.zoo.runs.run_folder import RunFolder
from sb3_arena.zoo.runs.wrapping import call

#: Checkpoints take at most about this share of a run's time.
TIME_SHARE = 0.05
AUTOMATIC_EVALUATIONS = 20
#: Costly evaluations are spread out, but only so far that they still make a curve.
_MOST_INTERVALS_BETWEEN_EVALUATIONS = 4
_LEAST_STEPS_BETWEEN_EVALUATIONS = 1000
_SECONDS_BETWEEN_LOOKS = 0.1


@contextmanager
def _unless_in_use() -> Iterator[None]:
    """A file that will be written again is no reason to end a run."""
    try:
        yield
    except FileInUseError as error:
        warnings.warn(f"{error} The run goes on.", stacklevel=1)


class Supervisor(BaseCallback):
    """On most steps it only compares two counters. To SB3's stop-early callbacks it is their ``EvalCallback``.

    :param report: in a worker, takes the progress for its parent to show.
    """

    def __init__(self, experiment: Experiment, run: RunFolder, options: Options, report: Report | None = None) -> None:
        super().__init__()
        self.experiment, self.run, self.options, self.model = experiment, run, options, experiment.model
        self.eval_freq = options.eval_freq or max(experiment.config.n_timesteps // AUTOMATIC_EVALUATIONS, 1)
        self.eval_freq *= options.evaluates
        self.after_evaluation = CallbackList([call(make) for make in experiment.config.evaluation_callbacks])
        self.after_evaluation.parent = self
        # Where an evaluation can stop the run, leaving one out would cost more steps than it saves.
        may_stop = options.target_score is not None or self.after_evaluation.callbacks
        self.skips_evaluations = options.eval_freq is None and not may_stop
        self.history = self._read_history()
        self._monitor = experiment.monitor
        seconds = np.nanmax([0, *(row.get("seconds", 0) for row in self.history.values())])
        # A resumed run's clock goes on.
        self._monitor.t_start = min(self._monitor.t_start, time.time() - float(seconds))
        self.best_mean_reward = self.last_mean_reward = -math.inf
        self._best_margin = math.inf
        with suppress(FileNotFoundError, ValueError):  # A damaged best model is as good as none.
            best = read_state(run.best_model)
            self.best_mean_reward, self._best_margin = best.get("score", -math.inf), best.get("margin", math.inf)
        self.reached_target = self.stopped_by_callback = False
        self.report = report
        # A worker gets Ctrl-C from the terminal and from its parent, which insists with SIGTERM.
        self.stop_request = StopRequest([signal.SIGTERM]) if report else StopRequest()
        self._evaluating = False
        self._progress: Progress | Relay | None = None
        self.solving: StopWhenSolved | None = None
        if options.until_solved is not False:
            threshold = None if options.until_solved is True else options.until_solved
            self.solving = StopWhenSolved(threshold, earlier_scores=read_monitor_file(run.episodes)[1]["r"], verbose=0)
            self.solving.init_callback(self.model)

    def _read_history(self) -> History:
        """The evaluations up to the model's step. Later ones belong to work that a kill has undone."""
        try:
            return {step: row for step, row in read_history(self.run.evaluations).items() if step <= self.steps}
        except ValueError as error:
            set_aside(self.run.evaluations, error)
            return {}

    @property
    def steps(self) -> int:
        return int(self.model.num_timesteps)

    @property
    def signal(self) -> int | None:
        return self.stop_request.signal

    @property
    def solved_at(self) -> int | None:
        return None if self.solving is None else self.solving.solved_at

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Show progress, and turn Ctrl-C, SIGTERM and SIGHUP into a stop at the next step."""
        try:
            with stop_signals_handled_by(self._on_signal), ended_by_second_sigterm():
                yield
        finally:
            self._on_training_end()

    def _on_signal(self, number: int, frame: object) -> None:
        self._next_look = 0.0
        self.stop_request(number, frame)
        if self._evaluating:  # It holds no training state, so it can end at once.
            self._evaluating = False
            raise KeyboardInterrupt

    def _init_callback(self) -> None:
        self.after_evaluation.init_callback(self.model)

    def _on_training_start(self) -> None:
        now, show = time.monotonic(), self.options.progress or self.options.verbose == 1
        budget = self.experiment.config.n_timesteps
        self._progress = Relay(budget, self.steps, self.report) if self.report else Progress(budget, self.steps, show)
        self._next_evaluation = self._after(self.eval_freq)
        self._next_save = self._after(self.options.save_freq)
        self._next_step, self._next_look = 0.0, now
        self._checkpoint_due = now + self.options.checkpoint_seconds

    def _after(self, frequency: int) -> float:
        return (self.steps // frequency + 1) * frequency if frequency > 0 else math.inf

    def _on_step(self) -> bool:
        if self.solving is not None and not self.solving.on_step():
            return False
        if self.num_timesteps < self._next_step and time.monotonic() < self._next_look:
            return True
        if self.steps >= self._next_evaluation:
            self._next_evaluation = self._after(self.eval_freq)
            self._evaluate_if_due()
        saves = self.steps >= self._next_save
        if saves:
            self._next_save = self._after(self.options.save_freq)
            self.save_model(self.run.numbered_model(self.steps))
        if saves or time.monotonic() >= self._checkpoint_due:
            start = time.monotonic()
            with _unless_in_use():
                self.save_checkpoint()
            pause = self.options.checkpoint_seconds and (time.monotonic() - start) / TIME_SHARE
            self._checkpoint_due = time.monotonic() + max(self.options.checkpoint_seconds, pause)
        self._show_progress()
        self._next_step = min(self._next_evaluation, self._next_save)
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return self.signal is None and not (self.reached_target or self.stopped_by_callback)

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
        latest = self.history[max(self.history)]["results"].mean() if self.history else None
        scores = {"score": self.training_score(), "eval": latest}
        assert self._progress is not None
        self._progress.update(self.steps, {name: float(x) for name, x in scores.items() if x is not None})

    def _first_step_to_evaluate(self) -> int:
        """Steps alone decide it, and no clock, so a seed is evaluated at the same steps on every machine."""
        if not self.skips_evaluations:
            return 0
        n_intervals, last = 1, max(self.history, default=0)
        if self.history and not are_envs_cheap(self.experiment.training_env()):
            length = self.history[last]["ep_lengths"].mean()
            if length >= MAX_EPISODE_STEPS:  # Episodes that never end are too costly to play again and again.
                return last + int(length / EVALUATION_SHARE)
            cost = self.history[last]["n_episodes"] * length / (EVALUATION_SHARE * self.eval_freq)
            n_intervals = min(max(round(cost), 1), _MOST_INTERVALS_BETWEEN_EVALUATIONS)
        n_intervals = max(n_intervals, math.ceil(_LEAST_STEPS_BETWEEN_EVALUATIONS / self.eval_freq))
        return (last // self.eval_freq + n_intervals) * self.eval_freq

    def _evaluate_if_due(self) -> None:
        # At the end, the final evaluation follows.
        if not self._first_step_to_evaluate() <= self.steps < self.experiment.config.n_timesteps:
            return
        target, n_episodes = self.options.target_score, self.options.eval_episodes
        evaluation = self.play(lambda: self.experiment.periodic_evaluation(self.eval_freq, n_episodes))
        if evaluation is not None:
            self._record(evaluation)
            self.reached_target = target is not None and evaluation.mean >= target
            self.stopped_by_callback = not self.after_evaluation.on_step()

    def evaluate_final(self) -> Evaluation | None:
        """Score the trained model, and settle whether it is the best. None if a signal cut that short."""
        evaluation = self.play(lambda: self.experiment.final_evaluation(self.options.eval_episodes))
        if evaluation is None:
            return None
        # The best of many scores owes something to luck, so a lead within the noise must hold on the same episodes.
        if 0 < self.best_mean_reward - evaluation.mean < self._best_margin + evaluation.margin:
            best = self.experiment.rival(self.run.best_model)
            is_same = best.model.num_timesteps == self.steps
            again = evaluation if is_same else self.play(lambda: best.final_evaluation(self.options.eval_episodes))
            self.best_mean_reward = self.best_mean_reward if again is None else again.mean
        self._record(evaluation)
        return evaluation

    def play(self, evaluate: Callable[[], Evaluation]) -> Evaluation | None:
        """Run an evaluation, or give None if a signal cuts it short."""
        try:
            self._evaluating = True
            with self._off_the_clock():
                return evaluate() if self.signal is None else None
        except KeyboardInterrupt:
            self.stop_request.signal = self.signal or signal.SIGINT
            return None
        finally:
            self._evaluating = False

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """Recorded seconds are those of training, as evaluations would weigh most on the quickest algorithm."""
        start = time.time()
        try:
            yield
        finally:
            self._monitor.t_start += time.time() - start

    def _record(self, evaluation: Evaluation) -> None:
        """Log the evaluation, and keep the model if it is the best so far."""
        width = self.options.eval_episodes or self.experiment.evaluation_batch()
        add_to_history(self.history, self.steps, evaluation, width)
        self.history[self.steps]["seconds"] = np.array(time.time() - self._monitor.t_start)
        with _unless_in_use():
            write_history(self.run.evaluations, self.history)
        self.logger.record("eval/mean_reward", evaluation.mean)
        self.logger.record("eval/mean_ep_length", float(evaluation.lengths.mean()))
        if evaluation.success_rate is not None:
            self.logger.record("eval/success_rate", evaluation.success_rate)
        log_means(self.logger, evaluation.means(), "eval/")
        self.logger.dump(self.steps)
        self.last_mean_reward = evaluation.mean
        if evaluation.mean >= self.best_mean_reward:
            with _unless_in_use(), self._off_the_clock():
                self.save_model(self.run.best_model, score=evaluation.mean, margin=evaluation.margin)
                self.best_mean_reward, self._best_margin = evaluation.mean, evaluation.margin

    def save_model(self, path: Path, with_replay: bool = False, **state: Any) -> None:
        write_agent(path, self.model, {"statistics": self.experiment.statistics(), **state}, with_replay)

    def save_checkpoint(self, between_steps: bool = True) -> None:
        """Where there is no room for past experience, save the model without it.

        :param between_steps: False if a step was broken off, so that the episodes in play cannot be carried on.
        """
        state: dict[str, Any] = {
            "fixed_settings": self.experiment.config.fixed_by_checkpoint(),
            "reached_target": self.reached_target,
            "solved": self.solved_at is not None,
            "logger_folder": self.logger.dir,
        }
        env = get_env_state(self.experiment.training_env()) if between_steps else []
        try:
            self.save_model(self.run.checkpoint, with_replay=True, env=env, **state)
        except FileInUseError:
            raise
        except OSError as error:
            self.save_model(self.run.checkpoint, env=[], **state)
            warnings.warn(f"The checkpoint holds no past experience, for want of room: {error}", stacklevel=1)
