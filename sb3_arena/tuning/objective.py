"""The parts that fit a plain `study.optimize`: an objective, and a pruning callback for models of your own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_arena.common.algorithm import global_generators_kept
from sb3_arena.common.checks import check_count, check_number
from sb3_arena.tuning.scoring import Scoring, TrialRunner
from sb3_arena.tuning.space import Space, SpaceSource, load_space, look_up
from sb3_arena.zoo.configs.algorithms import OWN_ALGORITHMS
from sb3_arena.zoo.configs.config import Config, env_changes, load_config
from sb3_arena.zoo.runs.evaluation import evaluate
from sb3_arena.zoo.runs.experiment import Experiment

#: The search, the choice among its best and the winner's figure each have this many seeds to themselves.
SEEDS_PER_STAGE = 500


class Objective:
    """Scores a trial on several seeds. Making one checks the config and the space by building models from them.

    :param conf_file: the starting config, as for `train`.
    :param hyperparams: values to lay over that config and to keep out of the search.
    :param space: a YAML file or a mapping. None is the algorithm's default space.
    :param objective: "score", or the "steps" or "episodes" to reach `target_score`. None is "steps" if that is given.
    :param seed: every trial trains on `n_seeds` seeds, counting up from this one.
    :param eval_episodes: episodes in an evaluation. None is `train`'s choice.
    :param n_evaluations: evaluations in a run. None is 4 for the final score and 50 for a target.
    """

    def __init__(
        self,
        algo: str,
        env_id: str,
        *,
        conf_file: str | Path | None = None,
        hyperparams: Mapping[str, Any] | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        n_timesteps: int | None = None,
        space: SpaceSource = None,
        objective: str | None = None,
        target_score: float | None = None,
        n_seeds: int = 3,
        seed: int = 0,
        eval_episodes: int | None = None,
        n_evaluations: int | None = None,
        device: str = "auto",
    ) -> None:
        check_count("--n-seeds", n_seeds)
        check_number("--n-seeds", n_seeds, most=SEEDS_PER_STAGE)
        check_count("--seed", seed, least=0)
        check_number("--seed", seed, below=2**31)
        fixed = {**(hyperparams or {}), **env_changes(env_kwargs)}
        budget = {} if n_timesteps in (None, -1) else {"n_timesteps": n_timesteps}
        self.config = load_config(algo, env_id, conf_file, {**fixed, **budget})
        self.seeds, self.device = list(range(seed, seed + n_seeds)), device
        self.space: Space | None = None
        if space is not None or algo in OWN_ALGORITHMS:
            whole = load_space(self.config, space)
            self.space = whole.without([key for key in whole.dimensions if {key, key.split(".")[0]} & fixed.keys()])

        with global_generators_kept(), Experiment(self.config, seed, device=device) as start:
            start.build()
            if eval_episodes is None:
                eval_episodes = start.usual_eval_episodes()
            if n_evaluations is None:
                n_evaluations = 4 if target_score is None else 50
            objective = objective or ("score" if target_score is None else "steps")
            self.scoring = Scoring(objective, target_score, eval_episodes, n_evaluations)
            if self.space is not None:
                faults = dict(self.space.faults(lambda config: _build_beside(start, config)))
                if faults and space is not None:
                    raise ValueError("The space does not suit {}. {}".format(*next(iter(faults.items()))))
                self.space = self.space.without(faults)  # A default space serves configs that it was not written for.
                #: The params that come nearest to the starting config, for `study.enqueue_trial`.
                self.start_params = self.space.params_near(lambda key: _setting(start, key))

    @property
    def direction(self) -> Any:
        """For `optuna.create_study`."""
        return self.scoring.direction

    def __call__(self, trial: optuna.Trial) -> float:
        return self.score(trial, self.searched_space().suggest(trial))

    def score(self, trial: optuna.Trial, values: Mapping[str, Any]) -> float:
        """Train with `values` laid over the config, reporting to the study's pruner on the way."""
        if trial.study.direction.name.lower() != self.direction:
            raise ValueError(f"This objective needs a study made with direction={self.direction!r}.")

        def report(step: int, value: float) -> bool:
            trial.report(value, step)
            return trial.should_prune()

        trial.set_user_attr("values", dict(values))
        outcome = TrialRunner(self.config.overlay(values), self.scoring, self.device, {}, report).run(self.seeds)
        trial.set_user_attr("runs", outcome.runs)
        if outcome.pruned:
            raise optuna.TrialPruned
        return outcome.value

    def config_of(self, trial: optuna.trial.FrozenTrial) -> Config:
        """The config that a trial ran."""
        return self.config.overlay(trial.user_attrs["values"])

    def searched_space(self) -> Space:
        space = self.space or load_space(self.config)
        if not space.dimensions:
            raise ValueError("Every key of the space is fixed, so there is nothing to search. Give fewer -params.")
        return space


def _build_beside(start: Experiment, config: Config) -> None:
    """Build a model on the env that is there already, since another may be slow to start."""
    experiment = Experiment(config, device=start.device)
    experiment.env = start.env
    experiment.build()


def _setting(start: Experiment, key: str) -> Any:
    """What the starting config uses for `key`, be it written there or a default."""
    owner = start.model.policy if key.startswith("policy_kwargs.") else start.model
    written = look_up(start.config.values, key)
    return getattr(owner, key.removeprefix("policy_kwargs."), None) if written is None else written


class PruningCallback(BaseCallback):
    """Reports any SB3 model's score to a trial, and raises `optuna.TrialPruned` out of `learn` if it is hopeless.

    :param eval_env: a monitored env, such as `make_vec_env` gives, with the training env's wrappers.
    :param eval_freq: in timesteps, whatever the number of slots.
    :param seed: picks the episodes, which are the same in each evaluation.
    """

    def __init__(
        self,
        trial: optuna.Trial,
        eval_env: VecEnv,
        eval_freq: int = 10_000,
        n_eval_episodes: int = 20,
        deterministic: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_count("eval_freq", eval_freq)
        check_count("n_eval_episodes", n_eval_episodes)
        if not isinstance(eval_env, VecEnv):
            raise ValueError(f"eval_env must be a VecEnv, such as make_vec_env gives, not {eval_env!r}.")
        if trial.study.direction.name != "MAXIMIZE":
            raise ValueError("PruningCallback reports scores, so it needs a study made with direction='maximize'.")
        self.trial, self.eval_env, self.eval_freq = trial, eval_env, eval_freq
        self.n_eval_episodes, self.deterministic, self.seed = n_eval_episodes, deterministic, seed
        self._due = eval_freq

    def evaluate(self) -> float:
        """The model's mean score as it is now. After `learn`, this is the trial's value."""
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self.eval_env)
        return evaluate(self.model, self.eval_env, self.n_eval_episodes, self.deterministic, self.seed).mean

    def _on_step(self) -> bool:
        if self.num_timesteps >= self._due:
            step = self.num_timesteps // self.eval_freq * self.eval_freq  # Pruners compare trials at equal steps.
            self._due = step + self.eval_freq
            self.trial.report(self.evaluate(), step)
            if self.trial.should_prune():
                raise optuna.TrialPruned(f"Hopeless at step {step}.")
        return True
