"""What makes each of our algorithms an SB3 algorithm: envs, seeds, logs, saving and loading."""

import inspect
import random
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces, configure_logger, get_system_info, set_random_seed
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_arena.common.archive import Source, read_archive, write_archive
from sb3_arena.common.checks import check_choice, check_count, check_finite, check_number
from sb3_arena.common.seeding import derive_seed

_NOT_SETTINGS = {"self", "policy", "env", "device", "_init_setup_model"}
_DESIGN = ("policy_class", "observation_space", "action_space", "n_envs")
_PROGRESS = (
    "num_timesteps",
    "rng",
    "ep_info_buffer",
    "ep_success_buffer",
    "_total_timesteps",
    "_current_progress_remaining",
    "_episode_num",
    "_n_updates",
    "_last_obs",
    "_last_original_obs",
)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with th.random.fork_rng(devices=range(th.cuda.device_count() if th.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def check_weights(model: BaseAlgorithm) -> None:
    for name, weights in model.policy.named_parameters():
        check_finite(f"the policy's weights ({name})", weights.numpy(force=True), "Try a lower learning rate")


class ArenaAlgorithm(BaseAlgorithm):
    """Base of CEM, REINFORCE and MADDPG.

    A saved model holds the settings, which are the constructor's arguments, kept as attributes of the same name,
    and the training state, which is listed in `state_names`. Settings are checked in `_setup_model`, since `load`
    can change them too. A subclass finishes a step's bookkeeping before `callback.on_step()`, so that a model
    saved from a callback continues exactly.
    """

    #: What a saved file calls this algorithm.
    kind: ClassVar[str]
    #: The attributes, besides SB3's counters and the policy, that training changes.
    state_names: ClassVar[tuple[str, ...]] = ()
    #: Those of them that hold past experience. They can be large, and training can go on without them.
    replay_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *args: Any, device: th.device | str = "auto", **kwargs: Any) -> None:
        # At these sizes a GPU spends longer starting an operation than the CPU takes to finish it.
        kwargs["device"] = "cpu" if device == "auto" else device
        super().__init__(*args, **kwargs)
        self.policy_kwargs = dict(self.policy_kwargs)
        self.rng = np.random.default_rng()

    @property
    def stats_window_size(self) -> int:
        return self._stats_window_size

    @stats_window_size.setter
    def stats_window_size(self, size: int) -> None:
        self._stats_window_size = size

    @classmethod
    def _check_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Raise a ValueError for spaces that the algorithm cannot work with."""

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = env if isinstance(env, VecEnv) else _patch_env(env)
        cls._check_spaces(env.observation_space, env.action_space)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _resolve_env(self, env: GymEnv | str | None) -> GymEnv:
        """Turn an id into an env with the slot count that suits the settings."""
        raise NotImplementedError

    def set_env(self, env: GymEnv | str, force_reset: bool = True) -> None:
        """Train on `env` from now on. It may have any number of slots."""
        venv = self._wrap_env(self._resolve_env(env), self.verbose)
        check_for_correct_spaces(venv, self.observation_space, self.action_space)
        force_reset = force_reset or isinstance(env, str) or venv.num_envs != self.n_envs
        if force_reset and self.seed is not None:
            venv.seed(derive_seed(self.seed, f"env from step {self.num_timesteps}"))
        self.n_envs = venv.num_envs
        super().set_env(venv, force_reset)

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        check_choice("policy", policy_name, self.policy_aliases)
        return self.policy_aliases[policy_name]

    def _make_policy(self, *args: Any) -> Any:
        """Build the policy from the spaces, `args` and `policy_kwargs`."""
        parameters = inspect.signature(self.policy_class).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            for name in self.policy_kwargs:
                check_choice("policy_kwargs entry", name, list(parameters)[2 + len(args) :])
        policy = self.policy_class(self.observation_space, self.action_space, *args, **self.policy_kwargs)
        return policy.to(self.device)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed our own generator and the env and, as SB3 does, the global generators that envs may draw from."""
        if seed is None:
            return
        self.rng = np.random.default_rng(derive_seed(seed, "training"))
        set_random_seed(derive_seed(seed, "global"), using_cuda=self.device.type == "cuda")
        self.action_space.seed(derive_seed(seed, "actions"))
        if self.env is not None:
            self.env.seed(derive_seed(seed, "env"))

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
        keep_episodes: bool = False,
    ) -> tuple[int, BaseCallback]:
        """As SB3's. With `keep_episodes`, resetting the counters and the log does not reset the env."""
        check_number("total_timesteps", total_timesteps, least=0)
        check_count("stats_window_size", self.stats_window_size)
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass env= to load(), or call set_env().")
        had_own_logger = self._custom_logger
        if reset_num_timesteps and keep_episodes:
            self.num_timesteps = self._episode_num = 0
            self.ep_info_buffer, reset_num_timesteps = None, False
            if not had_own_logger:
                self.set_logger(configure_logger(self.verbose, self.tensorboard_log, tb_log_name))
        try:
            return super()._setup_learn(int(total_timesteps), callback, reset_num_timesteps, tb_log_name, progress_bar)
        finally:
            self._custom_logger = had_own_logger

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        """Count and note finished episodes. Unlike SB3's, this does not visit every slot on every step."""
        assert dones is not None and self.ep_info_buffer is not None and self.ep_success_buffer is not None
        for slot in dones.nonzero()[0].tolist():
            info = infos[slot]
            self._episode_num += 1
            if episode := info.get("episode"):
                score = info.get("match_score", episode["r"])
                self.ep_info_buffer.append({"r": float(score), "l": int(episode["l"]), "t": float(episode.get("t", 0))})
            if info.get("is_success") is not None:
                self.ep_success_buffer.append(float(info["is_success"]))

    def _warn_if_untrained(self, cause: str, remedy: str) -> None:
        if self.num_timesteps > 0 and self._n_updates == 0:
            message = f"{cause} in {self.num_timesteps} steps, so nothing is learned yet. Learn for longer, {remedy}."
            warnings.warn(message, stacklevel=3)

    def dump_logs(self) -> None:
        seconds = max(time.time_ns() - self.start_time, 1) / 1e9
        if self.ep_info_buffer:
            for name, key in ("ep_rew_mean", "r"), ("ep_len_mean", "l"):
                total = sum(episode[key] for episode in self.ep_info_buffer)
                self.logger.record(f"rollout/{name}", total / len(self.ep_info_buffer))
        if self.ep_success_buffer:
            self.logger.record("rollout/success_rate", sum(self.ep_success_buffer) / len(self.ep_success_buffer))
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        self.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)

    @classmethod
    @cache
    def setting_names(cls) -> tuple[str, ...]:
        """The constructor's arguments, other than the policy, the env and the device."""
        constructors = [vars(base).get("__init__") for base in cls.__mro__[: cls.__mro__.index(ArenaAlgorithm)]]
        names = {
            name: None
            for constructor in filter(None, constructors)
            for name, parameter in inspect.signature(constructor).parameters.items()
            if name not in _NOT_SETTINGS and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }
        return tuple(names)

    def save(self, path: Source, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write the model to `path`, adding `.zip`. The old file stays whole until the new one is.

        :param exclude: entries to leave out.
        :param include: further attributes to store.
        """
        settings = [name for name in self.setting_names() if hasattr(self, name)]
        names = [name for name in (*_DESIGN, *settings, *_PROGRESS, *self.state_names) if name not in (exclude or ())]
        entries = {name: getattr(self, name) for name in (*names, *(include or ()))}
        check_weights(self)
        write_archive(path, self.kind, entries, self.get_parameters())

    @staticmethod
    def _upgrade_format_1(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
        """Turn what a file of format 1 holds into today's form, in place."""

    @classmethod
    def load(
        cls,
        path: Source,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        allow_pickle: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Rebuild a saved model with its training state. No code from the file runs, unless `allow_pickle` is set.

        :param custom_objects: values to use in place of saved entries.
        :param force_reset: False carries on the episodes in play, which needs `env` to be in the state it was in.
        :param allow_pickle: accept functions and classes of the author's, such as a lambda for a learning rate.
        :param kwargs: settings to change.
        """
        settings = cls.setting_names()
        for name in kwargs:
            check_choice(f"{cls.kind} setting", name, settings)
        if print_system_info:
            get_system_info()
        entries, state_dicts = read_archive(path, cls.kind, {**(custom_objects or {}), **kwargs}, allow_pickle)
        if entries.pop("format_version") == 1:
            cls._upgrade_format_1(entries, state_dicts)
        entries.update(kwargs)
        state = {name: entries.pop(name) for name in (*_PROGRESS, *cls.state_names) if name in entries}

        with global_generators_kept():
            model = cls(policy=entries["policy_class"], env=None, device=device, _init_setup_model=False)
            for name, value in entries.items():
                setattr(model, name, value)
            model._setup_model()
            model.set_parameters(state_dicts)
            for name, value in state.items():
                setattr(model, name, value)
            if env is not None:
                model.set_env(env, force_reset)
        if kwargs.get("seed") is not None:
            model.rng = np.random.default_rng(derive_seed(model.seed, f"training from step {model.num_timesteps}"))
        return model
