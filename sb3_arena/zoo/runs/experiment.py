"""Config -> env -> model, with no files. ``train``, ``evaluate`` and each tuning trial go through this."""

import math
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from sb3_arena.common.algorithm import check_weights, global_generators_kept
from sb3_arena.common.checks import check_choice, check_count, limited_weights
from sb3_arena.common.errors import explained
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.common.seeding import derive_seed
from sb3_arena.envs.batched import BatchedEnv
from sb3_arena.zoo.configs.config import Config, env_changes
from sb3_arena.zoo.configs.env_ids import is_unity, plays_deterministically
from sb3_arena.zoo.runs.evaluation import MAX_EPISODE_STEPS, Evaluation, evaluate, evaluate_until_precise
from sb3_arena.zoo.runs.loading import load_model
from sb3_arena.zoo.runs.normalization import Normalizers, Statistics
from sb3_arena.zoo.runs.options import MAX_EPISODES
from sb3_arena.zoo.runs.wrapping import call, make_env

MAX_EVALUATION_ENVS = 1024
#: Left to itself, an evaluation takes at most this share of the steps of the training that it judges.
EVALUATION_SHARE = 0.05
_LEAST_FINAL_STEPS = 1000
#: SB3's `NatureCNN` shrinks a smaller picture to nothing.
_SMALLEST_CNN_SIDE = 36


class Experiment:
    """One config with one seed. It owns the envs that it makes, so use it in a ``with`` block.

    :param config: what to train, or what a model to be loaded was trained with.
    :param seed: decides the training and, unless told otherwise, the episodes of evaluations.
    :param device: for torch.
    :param vec_env: "subproc" for a process for each env; "dummy" runs them all here, batched where possible.
    :param eval_env_kwargs: laid over the config's ``env_kwargs`` for evaluation.
    :param n_eval_envs: parallel envs for evaluation. None picks a number that suits the env.
    """

    model: BaseAlgorithm

    def __init__(
        self,
        config: Config,
        seed: int = 0,
        *,
        device: str = "auto",
        vec_env: str = "dummy",
        eval_env_kwargs: Mapping[str, Any] | None = None,
        n_eval_envs: int | None = None,
    ) -> None:
        check_count("seed", seed, least=0)
        check_choice("vec_env", vec_env, ("dummy", "subproc"))
        if n_eval_envs is not None:
            check_count("n_eval_envs", n_eval_envs)
        _check_device(device)
        self.config, self.seed, self.device, self.vec_env, self.n_eval_envs = config, seed, device, vec_env, n_eval_envs
        self.eval_config = config.overlay(env_changes(eval_env_kwargs)) if eval_env_kwargs else config
        self.env: VecEnv | None = None
        self._normalizers: Normalizers | None = None
        self._eval_envs: dict[int, VecEnv] = {}
        self._fixed_statistics: Statistics = {}
        self._callbacks: list[BaseCallback] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if close_workers := getattr(getattr(self, "model", None), "close_workers", None):
            close_workers()
        envs = [self.env, *self._eval_envs.values()]
        self._eval_envs.clear()
        for env in filter(None, envs):
            # Worker processes get a terminal's Ctrl-C too, and may be gone. A full disk has been reported already.
            with suppress(EOFError, OSError):
                env.close()

    def end_training(self) -> None:
        """Close every env, so that the model can be evaluated where only one may be open at a time."""
        self._fixed_statistics = self.statistics()
        self.close()
        self.env = self._normalizers = None

    def build(self) -> BaseAlgorithm:
        """Make the training env and a new model."""
        config, env = self.config, self.training_env()
        policy = _policy_for(config, env.observation_space)
        with explained(f"Cannot make {config.algo} for {config.env_id}", RuntimeError), limited_weights():
            self.model = config.algorithm(policy, env, seed=self.seed, device=self.device, **self._arguments(env))
        env.seed(derive_seed(self.seed, "env"))  # SB3's own seed + index would overlap with the next seed's
        return self._ready()

    def load(self, path: Path, for_training: bool = False, force_reset: bool = True, update: bool = False) -> Any:
        """Take a saved model, with its normalisation.

        :param for_training: make the training env, and attach it.
        :param force_reset: False carries on the episodes in play.
        :param update: the config's settings and our seed replace the file's. The number of workers always does.
        """
        env = self.training_env() if for_training else None
        changes = {**self._arguments(env), "seed": self.seed} if env else {}
        changes = {key: x for key, x in changes.items() if key == "n_workers" or (update and key != "policy_kwargs")}
        self.model, self._fixed_statistics = load_model(
            self.config, path, env, self.device, self.seed, force_reset, changes
        )
        if self._normalizers is not None:
            self._normalizers.restore(self._fixed_statistics, frozen=False)
        return self._ready()

    def rival(self, path: Path) -> "Experiment":
        """Another model of this config, which plays on our evaluation envs and needs no closing."""
        rival = copy(self)
        rival.env = rival._normalizers = None
        rival.load(path)
        return rival

    def _ready(self) -> BaseAlgorithm:
        self.model.set_logger(Logger(None, []))  # SB3's default makes a folder for each run, even when silent.
        if self.env is not None:
            normalizer, chosen = self.model.get_vec_normalize_env(), self.config.normalize
            if normalizer and chosen is not None and "gamma" not in chosen:
                normalizer.gamma = getattr(self.model, "gamma", normalizer.gamma)
            with explained("Cannot make a callback"):
                self._callbacks = [call(make) for make in self.config.callbacks]
        return self.model

    def learn(self, callback: BaseCallback | None = None, **learn_kwargs: Any) -> BaseAlgorithm:
        """Train until the model has seen ``config.n_timesteps``, building it first if need be.

        Divergence, in any algorithm, raises FloatingPointError.
        """
        model = self.model if hasattr(self, "model") else self.build()
        callbacks = [*self._callbacks, *filter(None, [callback])]
        remaining = self.config.n_timesteps - model.num_timesteps
        try:
            if remaining > 0:
                single = callbacks[0] if len(callbacks) == 1 else callbacks or None
                model.learn(remaining, single, reset_num_timesteps=model.num_timesteps == 0, **learn_kwargs)
        except (ValueError, RuntimeError):
            check_weights(model)  # Torch's distributions notice NaN weights first, and blame their own arguments.
            raise
        check_weights(model)
        return model

    def evaluate(
        self,
        n_episodes: int,
        seed: int | None = None,
        deterministic: bool | None = None,
        max_episode_steps: int = MAX_EPISODE_STEPS,
    ) -> Evaluation:
        """Score the model on a separate env. This never changes how it trains, so a callback may call it.

        :param n_episodes: how many to play.
        :param seed: picks the episodes. None derives one from the experiment's, unrelated to the training episodes.
        :param deterministic: None is True, except on Atari and MiniGrid.
        :param max_episode_steps: a longer episode is cut, and counts with its score so far.
        """
        check_count("The number of episodes", n_episodes, most=MAX_EPISODES)
        if deterministic is None:
            deterministic = plays_deterministically(self.config.env_id)
        seed = self.seed if seed is None else seed
        return evaluate(self.model, self.evaluation_env(n_episodes), n_episodes, deterministic, seed, max_episode_steps)

    def final_evaluation(self, n_episodes: int | None = None) -> Evaluation:
        """The score of a trained model, on episodes that no periodic evaluation used.

        `train` and `tune` share this rule and the next, so that a trial can be replayed exactly.

        :param n_episodes: None plays as many as the noise needs, within `EVALUATION_SHARE` of the steps trained.
        """
        max_steps = max(EVALUATION_SHARE * self.model.num_timesteps, _LEAST_FINAL_STEPS)
        return self._evaluate_within(max_steps, n_episodes, derive_seed(self.seed, "final evaluation"))

    def periodic_evaluation(self, eval_freq: int, n_episodes: int | None = None) -> Evaluation:
        """The score of a model in training.

        :param eval_freq: the timesteps between two evaluations.
        :param n_episodes: None plays as many as the noise needs, within `EVALUATION_SHARE` of `eval_freq`.
        """
        seed = derive_seed(self.seed, "periodic evaluation")
        return self._evaluate_within(EVALUATION_SHARE * eval_freq, n_episodes, seed)

    def _evaluate_within(self, max_steps: float, n_episodes: int | None, seed: int) -> Evaluation:
        if n_episodes is not None:
            return self.evaluate(n_episodes, seed)
        batch = self.evaluation_batch()
        env, deterministic = self.evaluation_env(batch), plays_deterministically(self.config.env_id)
        # A step of a batched simulator costs about the same with any number of envs.
        max_steps *= max(env.num_envs / self.config.n_envs, 1) if _has_cheap_slots(env) else 1
        play = partial(evaluate, self.model, env, stop_if_endless=True)
        return evaluate_until_precise(lambda count, seed: play(count, deterministic, seed), batch, max_steps, seed)

    def evaluation_batch(self) -> int:
        """Left to itself, an evaluation plays a multiple of this many episodes."""
        return 40 if _has_cheap_slots(self.env or self.evaluation_env(5)) else 5

    @property
    def monitor(self) -> EpisodeMonitor:
        """The account of the training episodes."""
        return unwrap_vec_wrapper(self.training_env(), EpisodeMonitor)  # type: ignore[return-value]

    def training_env(self) -> VecEnv:
        if self.env is None:
            # ARS plays one episode at a time. The zoo reads its n_envs as a number of helper processes.
            self.env = self._make_env(self.config, 1 if self.config.algo == "ars" else self.config.n_envs, True)
            self._normalizers = Normalizers(self.env)
        return self.env

    def evaluation_env(self, n_episodes: int) -> VecEnv:
        """Parallel envs for that many episodes, with the model's present statistics, frozen. It is kept for reuse."""
        if n_episodes not in self._eval_envs:
            with global_generators_kept():
                # The config shows how many copies of a heavy env can run side by side.
                most = self.n_eval_envs or (1 if is_unity(self.config.env_id) else self.config.n_envs)
                env = self._make_env(self.eval_config, _even_envs(n_episodes, most), False)
                if self.n_eval_envs is None and most < n_episodes and _has_cheap_slots(env):
                    env = self._make_env(self.eval_config, _even_envs(n_episodes, MAX_EVALUATION_ENVS), False)
            self._eval_envs[n_episodes] = env
        env = self._eval_envs[n_episodes]
        if (env.observation_space.shape, env.action_space.shape) != (
            self.model.observation_space.shape,
            self.model.action_space.shape,
        ):
            raise ValueError(
                f"The model takes {self.model.observation_space} and gives {self.model.action_space}, but "
                f"{self.config.env_id} has {env.observation_space} and {env.action_space}. Use its own env."
            )
        Normalizers(env).restore(self.statistics(), frozen=True)
        return env

    def statistics(self) -> Statistics:
        """Those of the normalising wrappers, as they belong to the model as it is now."""
        return self._fixed_statistics if self._normalizers is None else self._normalizers.statistics()

    def _make_env(self, config: Config, n_envs: int, training: bool) -> VecEnv:
        return make_env(config, n_envs, self.seed, self.vec_env == "subproc", training)

    def _arguments(self, env: VecEnv) -> dict[str, Any]:
        arguments = self.config.arguments
        if self.config.action_noise:
            kind, std = self.config.action_noise
            noise = NormalActionNoise if kind == "normal" else OrnsteinUhlenbeckActionNoise
            shape = env.action_space.shape or ()
            arguments["action_noise"] = noise(np.zeros(shape), np.full(shape, std))
        return arguments


def _has_cheap_slots(env: VecEnv) -> bool:
    return isinstance(env.unwrapped, BatchedEnv) and env.unwrapped.has_cheap_slots


def _even_envs(n_episodes: int, most: int) -> int:
    """The fewest envs that play the episodes in as few turns as ``most`` envs would."""
    return math.ceil(n_episodes / math.ceil(n_episodes / most))


def _policy_for(config: Config, space: spaces.Space) -> Any:
    """The config's policy, or one that suits the observations. On a Dict, SB3's MLP is called `MultiInputPolicy`."""
    is_dict = isinstance(space, spaces.Dict)
    if config.policy and not (is_dict and config.policy == "MlpPolicy"):
        return config.policy
    is_picture = is_image_space(space) and min(space.shape[1:]) >= _SMALLEST_CNN_SIDE  # type: ignore[index]
    prefix = "MultiInput" if is_dict else "Cnn" if is_picture else "Mlp"
    aliases = list(config.algorithm.policy_aliases)
    return next((alias for alias in aliases if alias.startswith(prefix)), aliases[0])


def _check_device(device: str) -> None:
    try:
        if device != "auto":
            th.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"Cannot use the device {device!r}: {error}") from error
