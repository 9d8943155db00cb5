"""The parts that fit a plain `study.optimize`: an objective, and a pruning callback for models of your own."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_arena.common.algorithm import global_generators_kept
from sb3_arena.common.checks import check_count
from sb3_arena.tuning.options import COSTS, SEEDS_PER_STAGE
from sb3_arena.tuning.scoring import Checkpoints, ObjectiveFunction, Scoring, TrialRunner, check_tunable
from sb3_arena.tuning.space import SHIPPED, Space, SpaceSource, flattened, is_within, load_space, look_up
from sb3_arena.zoo.configs.config import Config, env_changes, load_config
from sb3_arena.zoo.results.evaluate import evaluate
from sb3_arena.zoo.runs.experiment import Experiment


class Objective:
    """Scores a trial on several seeds. Making one checks the config and the space by building models from them.

    :param algo: a name such as "cem" or "ppo".
    :param env_id: an id that `make_vec_env` takes.
    :param conf_file: the starting config, as for `train`.
    :param hyperparams: values to lay over that config and to keep out of the search.
    :param env_kwargs: laid over the config's, and kept out of the search too.
    :param n_timesteps: the budget of a run. None is the config's.
    :param space: a YAML file, the name of a shipped space or a mapping. None is the algorithm's default space.
    :param objective: "score"; the "steps" or "episodes" to reach `target_score`; a metric, such as a monitor keyword
        or "team/NAME"; or a function, or its "module:name", from a trained model and its final `Evaluation` to a
        number. None is "steps" if there is a target, and else "score".
    :param direction: "maximize" or "minimize", for a metric or a function. None maximises them.
    :param target_score: a run ends once an evaluation reaches it.
    :param n_seeds: runs in a trial.
    :param seed: every trial's seeds count up from this one.
    :param eval_episodes: episodes in an evaluation. None plays as many as the noise needs, as `train` does.
    :param n_evaluations: evaluations in a run. None is 4 for the final score and 50 for a target.
    :param device: where the models train.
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
        objective: str | ObjectiveFunction | None = None,
        direction: str | None = None,
        target_score: float | None = None,
        n_seeds: int = 3,
        seed: int = 0,
        eval_episodes: int | None = None,
        n_evaluations: int | None = None,
        device: str = "auto",
    ) -> None:
        check_count("--n-seeds", n_seeds, most=SEEDS_PER_STAGE)
        check_count("--seed", seed, least=0, most=2**31 - 1)
        self.scoring = Scoring.of(objective, target_score, eval_episodes, n_evaluations, direction)
        #: For `optuna.create_study`.
        self.direction: Any = self.scoring.direction
        fixed = {**(hyperparams or {}), **env_changes(env_kwargs)}
        budget = {} if n_timesteps in (None, -1) else {"n_timesteps": n_timesteps}
        self.config = load_config(algo, env_id, conf_file, {**fixed, **budget})
        check_tunable(self.config)
        self.seeds, self.device = list(range(seed, seed + n_seeds)), device
        self.space = load_space(self.config, space) if space is not None or algo in SHIPPED else None
        #: The keys of the space that are not searched, each with the reason.
        self.left_out = dict.fromkeys(_fixed_keys(self.space, fixed), "the command fixes it") if self.space else {}

        with global_generators_kept(), Experiment(self.config, seed, device=device) as start:
            start.build()
            if self.scoring.metrics:
                _check_metric(start, self.scoring)
            if self.space is not None:
                for key, fault in self.space.without(self.left_out).faults(partial(_build_beside, start)):
                    if space is not None:
                        raise ValueError(f"The space does not suit {key}. {fault}") from fault
                    self.left_out[key] = str(fault)  # A default space serves configs that it was not written for.
                self.space = self.space.without(self.left_out)
                #: The params that come nearest to the starting config, for `study.enqueue_trial`.
                self.start_params = self.space.params_near(lambda key: _setting(start, key))

    def __call__(self, trial: optuna.Trial) -> float:
        """Draw the trial's values from the space, and `score` them."""
        return self.score(trial, self.searched_space().suggest(trial))

    def score(self, trial: optuna.Trial, values: Mapping[str, Any]) -> float:
        """Train with `values` laid over the config, reporting to the study's pruner on the way.

        :param trial: of a study with our `direction`.
        :param values: config keys, as for `hyperparams`.
        """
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
        """The config that a trial ran.

        :param trial: one that `score` has scored.
        """
        return self.config.overlay(trial.user_attrs["values"])

    def searched_space(self) -> Space:
        """The space, less the keys that are left out. It is an error if none remains."""
        space = self.space or load_space(self.config)
        if not space.dimensions:
            raise ValueError("Every key of the space is fixed, so there is nothing to search. Give fewer -params.")
        return space


def _check_metric(start: Experiment, scoring: Scoring) -> None:
    """A slip in its name should cost an episode, not a run."""
    if nearest := get_close_matches(scoring.objective, ["score", *COSTS], n=1):
        hint = f"Did you mean --objective {nearest[0]}?"
    else:
        hint = "--objective takes score, steps, episodes, a metric or MODULE:FUNCTION."
    try:
        scoring.by_objective(start.evaluate(1, metrics=scoring.metrics))
    except ValueError as error:
        raise ValueError(f"{error} {hint}") from error


def _fixed_keys(space: Space, fixed: Iterable[str]) -> Iterator[str]:
    """The keys of the space that a fixed value settles. `policy_kwargs:dict(a=1)` leaves `policy_kwargs.b` open."""
    for name, _ in flattened({name: look_up(space.config.values, name) for name in fixed}):
        for key in space.dimensions:
            if is_within(key, name):
                yield key
            elif is_within(name, key):
                raise ValueError(f"The space's {key} would replace the fixed {name}. Leave one of them out.")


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


class PruningCallback(Checkpoints):
    """Reports any SB3 model's score to a trial, and raises `optuna.TrialPruned` out of `learn` if it is hopeless.

    :param trial: of a study that maximises, unless there is a `metric`.
    :param eval_env: a monitored env, such as `make_vec_env` gives, with the training env's wrappers.
    :param eval_freq: in timesteps, whatever the number of parallel envs.
    :param n_eval_episodes: episodes in an evaluation.
    :param deterministic: False samples the actions.
    :param seed: picks the episodes, which are the same in each evaluation.
    :param metric: what to report in place of the score, such as a monitor keyword.
    """

    def __init__(
        self,
        trial: optuna.Trial,
        eval_env: VecEnv,
        eval_freq: int = 10_000,
        n_eval_episodes: int = 20,
        deterministic: bool = True,
        seed: int = 0,
        metric: str | None = None,
    ) -> None:
        super().__init__(eval_freq, self._report)
        check_count("eval_freq", eval_freq)
        check_count("n_eval_episodes", n_eval_episodes)
        if not isinstance(eval_env, VecEnv):
            raise ValueError(f"eval_env must be a VecEnv, such as make_vec_env gives, not {eval_env!r}.")
        if metric is None and trial.study.direction.name != "MAXIMIZE":
            raise ValueError("PruningCallback reports scores, so it needs a study made with direction='maximize'.")
        self.trial, self.eval_env, self.metric = trial, eval_env, metric
        self.n_eval_episodes, self.deterministic, self.seed = n_eval_episodes, deterministic, seed

    def evaluate(self) -> float:
        """The model's mean score, or metric, as it is now. After `learn`, this is the trial's value."""
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self.eval_env)
        metrics = [self.metric] if self.metric else []
        result = evaluate(
            self.model, self.eval_env, self.n_eval_episodes, self.deterministic, self.seed, metrics=metrics
        )
        return (result.scored_by(self.metric) if self.metric else result).mean

    def _report(self, step: int) -> bool:
        self.trial.report(self.evaluate(), step)
        if self.trial.should_prune():
            raise optuna.TrialPruned(f"Hopeless at step {step}.")
        return False
