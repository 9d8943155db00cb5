"""What makes each of our algorithms an SB3 algorithm: envs, seeds, logs, saving and loading."""

import inspect
import os
import random
import time
import warnings
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import check_for_correct_spaces, configure_logger, get_system_info, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_arena.common.archive import Source, read_archive, write_archive, zip_path
from sb3_arena.common.checks import check_choice, check_count, check_finite, check_number, limited_weights
from sb3_arena.common.masks import MASK_KEY, MaskKeeper, MaskReader, keep_masks_for_evaluations
from sb3_arena.common.migration import upgrade_format_1
from sb3_arena.common.position import Position
from sb3_arena.common.scores import log_scores
from sb3_arena.common.seeding import derive_seed
from sb3_arena.common.signatures import default_arguments
from sb3_arena.common.vec_wrapper import TransparentWrapper, copyable, layers
from sb3_arena.common.wrapper_statistics import WrapperStatistics

_NOT_SETTINGS = {"self", "policy", "env", "device", "_init_setup_model"}
_DESIGN = ("policy_class", "policy_defaults", "observation_space", "action_space", "n_envs", "wrapper_statistics")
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
    "_last_masks",
    "expects_masks",
    "opponent_pool",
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
    saved from a callback continues exactly. Its `learn` starts with `_setup_learn` and ends with `_end_learn`.
    """

    #: What a saved file calls this algorithm.
    kind: ClassVar[str]
    #: The attributes, besides SB3's counters and the policy, that training changes.
    state_names: ClassVar[tuple[str, ...]] = ()
    #: Those of them that hold past experience. They can be large, and training can go on without them.
    replay_names: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | None,
        *args: Any,
        device: th.device | str = "auto",
        **kwargs: Any,
    ) -> None:
        # At these sizes a GPU spends longer starting an operation than the CPU takes to finish it.
        kwargs["device"] = "cpu" if device == "auto" else device
        # SB3 is not shown the env, since it would refuse spaces that we take, such as unbounded actions.
        super().__init__(policy, None, *args, **kwargs)
        self.policy_kwargs = dict(self.policy_kwargs)
        #: Saved, so that a model keeps its network when a later release changes a default.
        self.policy_defaults = dict(default_arguments(self.policy_class))
        self.rng = np.random.default_rng()
        self._last_masks: np.ndarray | None = None
        #: Whether it was trained with masks that are not part of the observation.
        self.expects_masks = False
        self._mask_keepers: list[MaskKeeper] = []
        #: The past selves and their ratings, if it has been trained by self-play.
        self.opponent_pool: dict[str, Any] | None = None
        self._has_warned = False
        self._position: Position | None = None
        #: Those of the wrapper that standardised the observations in training, as of the last `save` or `load`.
        self.wrapper_statistics: WrapperStatistics | None = None
        #: Whether the model applies them itself, because it is no longer behind that wrapper.
        self.takes_raw_observations = False
        if env is not None:
            self.env = self._wrap_env(env, self.verbose)
            self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
            self.n_envs, self._vec_normalize_env = self.env.num_envs, unwrap_vec_normalize(self.env)

    def __getstate__(self) -> dict[str, Any]:
        """A logger holds open files, so a copy gets a new one when it learns. Its env's position is taken anew."""
        state = {name: value for name, value in vars(self).items() if name not in ("_logger", "_vec_normalize_env")}
        if self.env and self._position and self._position.has_moved(self.env):
            state["_last_obs"] = None
        env, has_position = self.env and copyable(self.env), self._position is not None
        return {**state, "env": env, "_custom_logger": False, "_mask_keepers": [], "_position": has_position}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._vec_normalize_env = None if self.env is None else unwrap_vec_normalize(self.env)
        self._position = Position(self.env) if self.env and state["_position"] else None

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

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
        cls._check_spaces(env.observation_space, env.action_space)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _resolve_env(self, env: GymEnv | str | None) -> GymEnv:
        """Turn what the user gave into a VecEnv. An id gets the number of envs that suits the settings."""
        raise NotImplementedError

    def set_env(self, env: GymEnv | str, force_reset: bool = True) -> None:
        """Train on `env` from now on. It may hold any number of parallel envs."""
        venv = self._wrap_env(self._resolve_env(env), self.verbose)
        check_for_correct_spaces(venv, self.observation_space, self.action_space)
        force_reset = force_reset or isinstance(env, str) or venv.num_envs != self.n_envs
        if force_reset and self.seed is not None:
            venv.seed(derive_seed(self.seed, f"env from step {self.num_timesteps}"))
        self._note_wrapper_statistics()
        self.takes_raw_observations = self.wrapper_statistics is not None and WrapperStatistics.of(venv) is None
        if self.wrapper_statistics and self.takes_raw_observations:
            venv = self.wrapper_statistics.wrap(venv)
        self.n_envs, self._position = venv.num_envs, None
        super().set_env(venv, force_reset)

    def _note_wrapper_statistics(self) -> None:
        if self.env is not None and self.num_timesteps and not self.takes_raw_observations:
            with suppress(EOFError, ConnectionError):  # Ctrl-C also ends an env's processes, and we must still save.
                self.wrapper_statistics = WrapperStatistics.of(self.env) or self.wrapper_statistics

    def get_env(self) -> VecEnv | None:
        """The env whose observations `predict` takes."""
        return self.env.venv if self.env and self.takes_raw_observations else self.env  # type: ignore[attr-defined]

    def get_vec_normalize_env(self) -> VecNormalize | None:
        env = self.get_env()
        return None if env is None else unwrap_vec_normalize(env)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        **options: Any,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's. With discrete actions it also takes `action_masks`, which are true where a choice is allowed."""
        if self.expects_masks and options.get("action_masks") is None:
            options["action_masks"] = self._kept_masks(observation)
        if self.takes_raw_observations and self.wrapper_statistics:
            observation = self.wrapper_statistics.standardize(observation, self.observation_space)
        return self.policy.predict(observation, state, episode_start, deterministic, **options)

    def _kept_masks(self, observation: Any) -> np.ndarray | None:
        for keeper in self._mask_keepers:
            if keeper.observations is observation:
                return keeper.masks
        warnings.warn(
            "This model was trained with action masks and predict() got none, so it may pick a forbidden action. "
            "Pass action_masks=, or score it with sb3_arena.zoo.evaluate, which reads them from the env.",
            stacklevel=3,
        )
        return None

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        check_choice("policy", policy_name, self.policy_aliases)
        return self.policy_aliases[policy_name]

    def _make_policy(self, *args: Any) -> Any:
        """Build the policy from the spaces, `args` and `policy_kwargs`."""
        parameters, defaults = inspect.signature(self.policy_class).parameters, default_arguments(self.policy_class)
        given = list(parameters)[: 2 + len(args)]
        if self.policy_class.__init__.__module__.startswith("sb3_arena.") or "kwargs" not in parameters:
            named = [name for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD]
            for name in self.policy_kwargs:
                check_choice("policy_kwargs entry", name, {*named, *defaults} - {*given, "args"})
        earlier = {name: old for name, old in self.policy_defaults.items() if defaults.get(name, old) != old}
        with limited_weights():
            policy = self.policy_class(
                self.observation_space, self.action_space, *args, **{**earlier, **self.policy_kwargs}
            )
        policy.set_training_mode(False)
        self._seed_predictions(policy, self.seed)
        return policy.to(self.device)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed training, `predict` and the env and, as SB3 does, the global generators that envs may draw from."""
        if seed is None:
            return
        self.rng = np.random.default_rng(derive_seed(seed, "training"))
        set_random_seed(derive_seed(seed, "global"), using_cuda=self.device.type == "cuda")
        self.action_space.seed(derive_seed(seed, "actions"))
        self._seed_predictions(getattr(self, "policy", None), seed)
        if self.env is not None:
            self.env.seed(derive_seed(seed, "env"))

    @staticmethod
    def _seed_predictions(policy: Any, seed: int | None) -> None:
        if seed is not None and hasattr(policy, "rng"):
            policy.rng = np.random.default_rng(derive_seed(seed, "predictions"))

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """As SB3's, but the episodes in play go on from the last call, unless the env has been used since.

        Otherwise a loop of short calls would learn from the beginnings of episodes only.
        """
        check_number("total_timesteps", total_timesteps, least=0)
        check_count("stats_window_size", self.stats_window_size)
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass env= to load(), or call set_env().")
        for layer in layers(self.env):
            if hasattr(type(layer), "connect"):  # Self-play draws its opponents from the learner's past selves.
                layer.connect(self)
        # With no position, the model was loaded or given an env with `force_reset=False`, on the user's word.
        if reset_num_timesteps if self._position is None else self._position.has_moved(self.env):
            self._last_obs = None
        restarts, had_own_logger = self._last_obs is None, self._custom_logger
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = 0
            self.ep_info_buffer = None
            if not had_own_logger:
                self.set_logger(configure_logger(self.verbose, self.tensorboard_log, tb_log_name))
        try:
            with warnings.catch_warnings():
                if isinstance(self.env, TransparentWrapper):  # `EvalCallback` would take our monitor for a mismatch.
                    warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
                total, callback = super()._setup_learn(int(total_timesteps), callback, False, tb_log_name, progress_bar)
        finally:
            self._custom_logger = had_own_logger
        if restarts:
            self._restart_episodes()
            in_observation = isinstance(self._last_obs, dict) and MASK_KEY in self._last_obs
            self.expects_masks = not in_observation and MaskReader(self.env).read(self._last_obs) is not None
        self._mask_keepers = keep_masks_for_evaluations(callback) if self.expects_masks else []
        self._position = Position(self.env)  # If this call ends in an exception, the next sees an env that has moved.
        return total, callback

    def _restart_episodes(self) -> None:
        """The env has just been reset, so the episodes that were in play will never end."""

    def _end_learn(self, callback: BaseCallback) -> Self:
        assert self.env is not None
        self._note_wrapper_statistics()  # By the time of `save`, the env may be closed.
        self._position = Position(self.env)
        callback.on_training_end()
        return self

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        """Count and note finished episodes. Unlike SB3's, this does not visit every env on every step."""
        assert dones is not None and self.ep_info_buffer is not None and self.ep_success_buffer is not None
        for index in dones.nonzero()[0].tolist():
            info = infos[index]
            self._episode_num += 1
            if episode := info.get("episode"):
                self.ep_info_buffer.append(episode)
            if info.get("is_success") is not None:
                self.ep_success_buffer.append(float(info["is_success"]))

    def _warn_if_untrained(self, cause: str, remedy: str) -> None:
        if self.num_timesteps > 0 and self._n_updates == 0 and not self._has_warned:
            self._has_warned = True
            message = f"{cause} in {self.num_timesteps} steps, so nothing is learned yet. Learn for longer, {remedy}."
            warnings.warn(message, stacklevel=3)

    def dump_logs(self) -> None:
        seconds = max(time.time_ns() - self.start_time, 1) / 1e9
        if self.ep_info_buffer:
            for name, key in ("ep_rew_mean", "r"), ("ep_len_mean", "l"):
                total = sum(episode[key] for episode in self.ep_info_buffer)
                self.logger.record(f"rollout/{name}", float(total) / len(self.ep_info_buffer))
            log_scores(self.logger, self.ep_info_buffer)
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
        check_weights(self)
        self._note_wrapper_statistics()
        settings = [name for name in self.setting_names() if hasattr(self, name)]
        names = [name for name in (*_DESIGN, *settings, *_PROGRESS, *self.state_names) if name not in (exclude or ())]
        entries = {name: getattr(self, name) for name in (*names, *(include or ()))}
        if episodes := entries.get("ep_info_buffer"):  # A monitor's keywords may hold objects that need a pickle.
            plain = [{key: x for key, x in each.items() if isinstance(x, Real | str | np.bool_)} for each in episodes]
            entries["ep_info_buffer"] = deque(plain, episodes.maxlen)
        if self.takes_raw_observations:
            entries["takes_raw_observations"] = True
        write_archive(path, self.kind, entries, self.get_parameters())

    @staticmethod
    def _upgrade_format_1(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
        """Turn what a file of format 1 holds into format 2, in place."""

    @staticmethod
    def _upgrade_format_2(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
        """Turn what a file of format 2 holds into format 3, in place."""

    @classmethod
    def _read(
        cls, path: Source, replacements: dict[str, Any], allow_pickle: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """A file's entries and state dicts, in today's format."""
        entries, state_dicts = read_archive(path, cls.kind, replacements, allow_pickle)
        is_short_name = isinstance(path, str | os.PathLike) and zip_path(path).is_file()
        with zipfile.ZipFile(zip_path(path) if is_short_name else path) as archive:  # type: ignore[arg-type]
            # The command built the wrapper from a config, so the user of a run's model has none to put it behind.
            is_from_run = "run_state" in archive.namelist()
            if (version := entries.pop("format_version")) == 1:
                upgrade_format_1(entries, archive.read("run_state") if is_from_run else None)
                cls._upgrade_format_1(entries, state_dicts)
        if version <= 2:
            cls._upgrade_format_2(entries, state_dicts)
        entries.update((name, value) for name, value in replacements.items() if name in entries)
        is_raw = is_from_run or entries.get("takes_raw_observations", False)
        entries["takes_raw_observations"] = is_raw and entries.get("wrapper_statistics") is not None
        return entries, state_dicts

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Take weights and optimiser states from `get_parameters()` or from a saved model."""
        if not isinstance(load_path_or_dict, dict):
            own = {name: getattr(self, name, None) for name in ("policy_class", *self.setting_names())}
            load_path_or_dict = self._read(load_path_or_dict, own, allow_pickle=False)[1]
        super().set_parameters(load_path_or_dict, exact_match, device)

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
        for name in kwargs:
            check_choice(f"{cls.kind} setting", name, cls.setting_names())
        if print_system_info:
            get_system_info()
        entries, state_dicts = cls._read(path, {**(custom_objects or {}), **kwargs}, allow_pickle)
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
