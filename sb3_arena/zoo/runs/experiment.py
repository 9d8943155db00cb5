"""Config -> env -> model, with no files. ``train``, ``evaluate`` and each tuning trial go through this."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import (
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    unwrap_vec_wrapper,
)

from sb3_arena.common.algorithm import ArenaAlgorithm, check_weights, global_generators_kept
from sb3_arena.common.checks import check_choice, check_count, check_finite
from sb3_arena.common.encoding import NeedsPickleError
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.common.seeding import derive_seed
from sb3_arena.envs.batched import BatchedEnv
from sb3_arena.envs.make import make_vec_env
from sb3_arena.zoo.configs.config import Config, env_changes
from sb3_arena.zoo.configs.env_ids import is_unity, plays_deterministically
from sb3_arena.zoo.runs.agent_file import read_state
from sb3_arena.zoo.runs.env_state import Statistics, get_statistics, set_statistics
from sb3_arena.zoo.runs.evaluation import MAX_EPISODE_STEPS, Evaluation, evaluate, evaluate_until_precise

MAX_EVALUATION_SLOTS = 1024
#: Left to itself, an evaluation takes at most this share of the steps of the training that it judges.
EVALUATION_SHARE = 0.05
_LEAST_FINAL_STEPS = 1000


class Experiment:
    """One config with one seed. It owns the envs that it makes, so use it in a ``with`` block.

    :param vec_env: "subproc" for a process for each slot; "dummy" runs them all here, batched where possible.
    :param eval_env_kwargs: laid over the config's ``env_kwargs`` for evaluation.
    :param n_eval_envs: slots for evaluation. None picks a number that suits the env.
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
        self.is_own = issubclass(config.algorithm, ArenaAlgorithm)
        self.env: VecEnv | None = None
        self._eval_envs: dict[int, VecEnv] = {}
        self._loaded_statistics: Statistics = {}
        self._callbacks: list[BaseCallback] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for env in filter(None, [self.env, *self._eval_envs.values()]):
            # Worker processes get a terminal's Ctrl-C too, and may be gone. A full disk has been reported already.
            with suppress(EOFError, OSError):
                env.close()
        self._eval_envs.clear()

    def build(self) -> BaseAlgorithm:
        """Make the training env and a new model."""
        config, env = self.config, self.training_env()
        policy = config.policy or _default_policy(config.algorithm, env.observation_space)
        with _explained(f"Cannot make {config.algo} for {config.env_id}"):
            self.model = config.algorithm(policy, env, seed=self.seed, device=self.device, **self._arguments(env))
        env.seed(derive_seed(self.seed, "env"))  # SB3's own seed + slot would overlap with the next seed's
        return self._ready()

    def load(self, path: Path, for_training: bool = False, force_reset: bool = True, update: bool = False) -> Any:
        """Take a saved model, with its normalisation. With ``update``, the config's settings replace the file's."""
        env = self.training_env() if for_training else None
        self._loaded_statistics = state["statistics"] if (state := read_state(path)) else self._zoo_statistics(path)
        changes = self._arguments(env) if env and update else {}
        changes.pop("policy_kwargs", None)
        load = partial(self.config.algorithm.load, path, env, self.device, force_reset=force_reset)
        with _explained(f"Cannot load {path} as {self.config.algo} with this env and config", KeyError, RuntimeError):
            if self.is_own:
                changes.update({"seed": self.seed} if update else {})
                self.model = self._load_own(partial(load, **changes))
            else:
                if env is None:  # Playing needs no replay buffer.
                    changes = {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
                    changes["optimize_memory_usage"] = False
                with global_generators_kept():
                    self.model = load(verbose=0, **changes)
        if env is not None:
            set_statistics(env, self._loaded_statistics)
            if not self.is_own:
                self.model.set_random_seed(derive_seed(self.seed, f"from step {self.model.num_timesteps}"))
        return self._ready()

    def _load_own(self, load: Callable[..., BaseAlgorithm]) -> BaseAlgorithm:
        try:
            return load()
        except NeedsPickleError:  # The config names the user's classes, so nothing has to be unpickled.
            arguments = self.config.arguments
            classes = {key: value for key, value in arguments.items() if key.endswith(("_class", "_kwargs"))}
            if isinstance(self.config.policy, type):
                classes["policy_class"] = self.config.policy
            return load(custom_objects=classes)

    def _zoo_statistics(self, path: Path) -> Statistics:
        """rl_zoo3 keeps them in a pickle beside the model. Only a model that is itself a pickle may use it."""
        files = list(path.parent.glob("*/vecnormalize.pkl"))
        if self.config.normalize is None or not files:
            return {}
        if self.is_own:
            raise ValueError(f"rl_zoo3 pickled this model's statistics in {files[0]}. Use `sb3-arena zoo` on this run.")
        return get_statistics(pickle.loads(files[0].read_bytes()))

    def _ready(self) -> BaseAlgorithm:
        self.model.set_logger(Logger(None, []))  # SB3's default makes a folder for each run, even when silent.
        if self.env is not None:
            if (normalizer := self.model.get_vec_normalize_env()) and "gamma" not in (self.config.normalize or {}):
                normalizer.gamma = getattr(self.model, "gamma", normalizer.gamma)
            with _explained("Cannot make a callback"):
                self._callbacks = [make() for make in self.config.callbacks]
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

        :param seed: picks the episodes. None derives one from the experiment's, unrelated to the training episodes.
        """
        check_count("The number of episodes", n_episodes)
        if deterministic is None:
            deterministic = plays_deterministically(self.config.env_id)
        seed = self.seed if seed is None else seed
        return evaluate(self.model, self.evaluation_env(n_episodes), n_episodes, deterministic, seed, max_episode_steps)

    def evaluation_seed(self, final: bool) -> int:
        """`train` and `tune` share this and the next rule, so that a tuned trial can be replayed exactly."""
        return derive_seed(self.seed, "final evaluation" if final else "periodic evaluation")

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
        # A batched simulator steps all its envs for about the price of two.
        max_steps *= env.num_envs / 2 if _has_cheap_slots(env) else 1
        return evaluate_until_precise(
            lambda count, seed: evaluate(self.model, env, count, deterministic, seed), batch, max_steps, seed
        )

    def evaluation_batch(self) -> int:
        """Left to itself, an evaluation plays a multiple of this many episodes."""
        return 40 if _has_cheap_slots(self.training_env()) else 5

    @property
    def monitor(self) -> EpisodeMonitor:
        """The account of the training episodes."""
        return unwrap_vec_wrapper(self.training_env(), EpisodeMonitor)  # type: ignore[return-value]

    def usual_eval_episodes(self) -> int:
        return 20 if _has_cheap_slots(self.training_env()) else 5

    def training_env(self) -> VecEnv:
        if self.env is None:
            # ARS plays one episode at a time. The zoo reads its n_envs as a number of helper processes.
            self.env = self._make_env(self.config, 1 if self.config.algo == "ars" else self.config.n_envs, True)
        return self.env

    def evaluation_env(self, n_episodes: int) -> VecEnv:
        """An env with slots for that many episodes and the model's present normalisation. It is kept for reuse."""
        if n_episodes not in self._eval_envs:
            with global_generators_kept():
                # The config shows how many copies of a heavy env can run side by side.
                most = self.n_eval_envs or (1 if is_unity(self.config.env_id) else self.config.n_envs)
                env = self._make_env(self.eval_config, _even_slots(n_episodes, most), False)
                if self.n_eval_envs is None and env.num_envs < n_episodes and _has_cheap_slots(env):
                    env = self._make_env(self.eval_config, _even_slots(n_episodes, MAX_EVALUATION_SLOTS), False)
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
        set_statistics(env, self.statistics())
        return env

    def statistics(self) -> Statistics:
        """The ``VecNormalize`` statistics that belong to the model as it is now."""
        return self._loaded_statistics if self.env is None else get_statistics(self.env)

    def _make_env(self, config: Config, n_envs: int, training: bool) -> VecEnv:
        with _explained(f"Cannot make {config.env_id}"):
            env = make_vec_env(
                config.env_id,
                n_envs,
                self.seed,
                config.env_kwargs,
                wrapper_class=partial(_wrapped, wrappers=config.env_wrappers) if config.env_wrappers else None,
                vec_env_cls=SubprocVecEnv if self.vec_env == "subproc" else None,
                monitor_kwargs=config.monitor_kwargs,
            )
            if config.env_wrappers and atari_wrappers.cv2 is None and env.env_is_wrapped(atari_wrappers.WarpFrame)[0]:
                raise ImportError("SB3's Atari wrappers need OpenCV: pip install opencv-python-headless")
            if unwrap_vec_wrapper(env, EpisodeMonitor) is None:
                env = EpisodeMonitor(env, info_keywords=config.monitor_kwargs.get("info_keywords", ()))
            if training and not self.is_own:
                env = _FiniteCheck(env)
            env = _wrapped(env, config.vec_env_wrappers)
            if config.normalize is not None:
                frozen = {} if training else {"training": False, "norm_reward": False}
                env = VecNormalize(env, **{**config.normalize, **frozen})
            if config.frame_stack is not None:
                env = VecFrameStack(env, config.frame_stack)
            return config.algorithm._wrap_env(env)

    def _arguments(self, env: VecEnv) -> dict[str, Any]:
        arguments = self.config.arguments
        if self.config.action_noise:
            kind, std = self.config.action_noise
            noise = NormalActionNoise if kind == "normal" else OrnsteinUhlenbeckActionNoise
            shape = env.action_space.shape or ()
            arguments["action_noise"] = noise(np.zeros(shape), np.full(shape, std))
        return arguments


class _FiniteCheck(VecEnvWrapper):
    """Gives SB3's algorithms the check on the env's numbers that ours make themselves."""

    def reset(self) -> Any:
        return self._checked(self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        check_finite("the env's rewards", rewards)
        return self._checked(observations), rewards, dones, infos

    @staticmethod
    def _checked(observations: Any) -> Any:
        for part in observations.values() if isinstance(observations, dict) else [observations]:
            if part.dtype.kind == "f":
                check_finite("the env's observations", part)
        return observations


def _has_cheap_slots(env: VecEnv) -> bool:
    return isinstance(env.unwrapped, BatchedEnv) and env.unwrapped.has_cheap_slots


def _even_slots(n_episodes: int, most: int) -> int:
    """The fewest slots that play the episodes in as few turns as ``most`` slots would."""
    return math.ceil(n_episodes / math.ceil(n_episodes / most))


def _wrapped(env: Any, wrappers: Sequence[Callable]) -> Any:
    return reduce(lambda inner, wrapper: wrapper(inner), wrappers, env)


def _default_policy(algorithm: type[BaseAlgorithm], space: spaces.Space) -> str:
    prefix = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if is_image_space(space) else "Mlp"
    aliases = list(algorithm.policy_aliases)
    return next((alias for alias in aliases if alias.startswith(prefix)), aliases[0])


def _check_device(device: str) -> None:
    with _explained(f"Cannot use the device {device!r}", RuntimeError):
        if device != "auto":
            th.empty(0, device=device)


@contextmanager
def _explained(context: str, *more: type[Exception]) -> Iterator[None]:
    """SB3 and Gymnasium refuse bad settings with many kinds of exception, asserts among them. Make them one."""
    refusals: Any = (AssertionError, TypeError, ValueError, ImportError, MemoryError, gym.error.Error, *more)
    try:
        yield
    except refusals as error:
        raise ValueError(f"{context}: {str(error) or type(error).__name__}") from error
