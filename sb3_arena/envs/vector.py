"""A Gymnasium `VectorEnv` as an SB3 `VecEnv`."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_arena.common.checks import check_count
from sb3_arena.common.nesting import flat_space, is_nested, leaves
from sb3_arena.envs.plain import copied, plain_rewards

Infos = list[dict[str, Any]]


def split_infos(infos: dict[str, Any] | Infos, n_envs: int) -> Infos:
    """Turn a dict of arrays, where `_key` says which envs have `key`, into a new dict for each env."""
    if not isinstance(infos, dict):
        return list(map(copied, infos))
    split: Infos = [{} for _ in range(n_envs)]
    for key, values in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        if isinstance(values, dict):
            values = split_infos(values, n_envs)
        elif not isinstance(values, np.ndarray | list | tuple) or np.shape(values)[:1] != (n_envs,):
            values = [copied(values)] * n_envs
        elif isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype != object:
            values = values.tolist()
        else:
            values = list(map(copied, values))
        mask = infos.get(f"_{key}")
        for i in range(n_envs) if mask is None else np.flatnonzero(mask).tolist():
            split[i][key] = values[i]
    return split


def _rows(observations: Any, index: Any) -> Any:
    if isinstance(observations, dict):
        return {key: values[index].copy() for key, values in observations.items()}
    return observations[index].copy()


def _autoreset_mode(env: Any) -> AutoresetMode:
    if not hasattr(env, "single_observation_space"):  # SuperSuit's, whose metadata is that of a single env.
        return AutoresetMode.SAME_STEP
    # The attribute comes first, since instances share their metadata.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _obeys_reset_mask(env: Any) -> bool:
    """Others may reset every env without a word, as Gymnasium's vector CartPole and its stateful wrappers do."""
    if isinstance(env, VectorWrapper):
        is_stateless = type(env).reset in (VectorWrapper.reset, VectorObservationWrapper.reset)
        return is_stateless and _obeys_reset_mask(env.env)
    return _has_single_envs(env) or any(base.__module__.startswith("envpool.") for base in type(env).__mro__)


class VectorEnvAdapter(VecEnv):
    """Ends episodes as SB3 does, in any autoreset mode: `done` comes with the next episode's first observation.

    An env that resets only on the step after an episode's last cannot give that observation in time. Its episodes
    end one step late, on a step that pays nothing and stays at the final observation, marked `info["idle_step"]`.

    :param vector_env: a Gymnasium `VectorEnv`, or one of SuperSuit's or EnvPool's.
    """

    def __init__(self, vector_env: VectorEnv) -> None:
        check_count("n_envs", vector_env.num_envs)
        self.vector_env: Any = vector_env
        self.num_envs = vector_env.num_envs
        self._own_space = getattr(vector_env, "single_observation_space", vector_env.observation_space)
        action_space = getattr(vector_env, "single_action_space", vector_env.action_space)
        super().__init__(vector_env.num_envs, flat_space(self._own_space), action_space)
        self.metadata = {**vector_env.metadata, **self.metadata}
        mode = _autoreset_mode(vector_env)
        if mode is AutoresetMode.NEXT_STEP and (self.num_envs == 1 or _obeys_reset_mask(vector_env)):
            mode = AutoresetMode.DISABLED
        self._mode = mode
        self._late_infos: dict[int, dict[str, Any]] = {}

    def _plain(self, observations: Any) -> Any:
        space = self.observation_space
        if not isinstance(space, spaces.Dict):
            return np.array(observations, space.dtype)
        parts = leaves(observations, space.spaces) if is_nested(self._own_space) else observations
        return {key: np.array(parts[key], part.dtype) for key, part in space.items()}

    def reset(self) -> Any:
        if any(options != self._options[0] for options in self._options):
            raise ValueError("A Gymnasium VectorEnv takes the same reset options for all of its envs.")
        observations, infos = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self._late_infos = {}
        self.reset_infos = split_infos(infos, self.num_envs)
        return self._plain(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.array(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, infos = self.vector_env.step(self._actions)
        observations, infos = self._plain(observations), split_infos(infos, self.num_envs)
        rewards = plain_rewards(rewards, self.num_envs).astype(np.float32)
        dones = np.logical_or(terminated, truncated)
        finished = dones.nonzero()[0].tolist()
        for i in finished:
            if self._mode is AutoresetMode.SAME_STEP:
                infos[i] = self._final_info(i, infos[i])
            else:
                infos[i]["terminal_observation"] = _rows(observations, i)
            infos[i]["TimeLimit.truncated"] = not terminated[i]
        if self._mode is AutoresetMode.NEXT_STEP:
            self._end_late(rewards, dones, infos)
        elif self._mode is AutoresetMode.DISABLED and finished:
            self._restart(dones, observations)
        return observations, rewards, dones, infos

    def _final_info(self, i: int, info: dict[str, Any]) -> dict[str, Any]:
        """Part what belongs to the episode that has ended from what belongs to the new one."""
        final_observation = info.pop("final_obs" if "final_obs" in info else "terminal_observation", None)
        if final_observation is None:
            raise ValueError("A VectorEnv that resets in the same step must give info['final_obs'].")
        final_info = info.pop("final_info", info)
        self.reset_infos[i] = info
        return {**final_info, "terminal_observation": self._plain(final_observation)}

    def _restart(self, dones: np.ndarray, observations: Any) -> None:
        """Reset the envs that are done, and write their first observations over their last."""
        starts, infos = self.vector_env.reset(options=None if dones.all() else {"reset_mask": dones.copy()})
        starts = self._plain(starts)
        pairs = [(observations[key], starts[key]) for key in starts] if isinstance(starts, dict) else None
        pairs = pairs or [(observations, starts)]
        # EnvPool answers for the envs that it has reset, and Gymnasium for all.
        finished, n_rows = dones.nonzero()[0], len(pairs[0][1])
        rows = finished if n_rows == self.num_envs else np.arange(n_rows)
        for values, new_values in pairs:
            values[finished] = new_values[rows]
        infos = split_infos(infos, n_rows)
        for i, row in zip(finished, rows, strict=True):
            self.reset_infos[i] = infos[row]

    def _end_late(self, rewards: np.ndarray, dones: np.ndarray, infos: Infos) -> None:
        """Hold back this step's ends, and report those of the step before, whose envs have now been reset."""
        due, self._late_infos = self._late_infos, {}
        for i in dones.nonzero()[0].tolist():
            self._late_infos[i] = {**infos[i], "idle_step": True}
            for key in "terminal_observation", "TimeLimit.truncated", "episode", "is_success":
                infos[i].pop(key, None)
            dones[i] = False
        for i, info in due.items():
            self.reset_infos[i], infos[i] = infos[i], info
            rewards[i], dones[i] = 0, True

    def get_images(self) -> Sequence[np.ndarray | None]:
        images = self.vector_env.render()
        return [images] if isinstance(images, np.ndarray) and images.ndim == 3 else list(images)

    def close(self) -> None:
        self.vector_env.close()

    def _owner(self, name: str) -> Any:
        """The outermost layer that has this attribute or, failing that, the innermost."""
        layer = self.vector_env
        while isinstance(layer, VectorWrapper) and not hasattr(layer, name):
            layer = layer.env
        return layer

    def _for_each_env(self, value: Any, indices: VecEnvIndices) -> list[Any]:
        """An array with a row for each env is shared out, and anything else holds for all of them."""
        has_rows = isinstance(value, np.ndarray) and value.shape[:1] == (self.num_envs,)
        return [value[i].copy() if has_rows else value for i in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        owner = self._owner(attr_name)
        if hasattr(owner, attr_name):
            return True
        # Asking an AsyncVectorEnv for the attribute itself would end its workers if its envs lack it.
        is_gone = isinstance(owner, AsyncVectorEnv) and owner.closed
        return _has_single_envs(owner) and not is_gone and all(owner.call("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        owner = self._owner(attr_name)
        if hasattr(owner, attr_name) or not self.has_attr(attr_name):
            return self._for_each_env(getattr(owner, attr_name), indices)
        values = owner.call("get_wrapper_attr", attr_name)
        return [values[i] for i in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._check_all(indices)
        owner = self._owner(attr_name)
        if _has_single_envs(owner) and not hasattr(owner, attr_name):
            owner.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(owner, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self._check_all(indices)
        owner = self._owner(method_name)
        if hasattr(owner, method_name) or not self.has_attr(method_name):
            return self._for_each_env(getattr(owner, method_name)(*args, **kwargs), None)
        return list(owner.call(method_name, *args, **kwargs))

    def _check_all(self, indices: VecEnvIndices) -> None:
        if list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError("A Gymnasium VectorEnv can only be called or changed as a whole. Leave out `indices`.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """The envs may be in other processes, so only `NormalizeObservation` is found, by the statistics it keeps."""
        is_wrapped = wrapper_class is NormalizeObservation and self.has_attr("obs_rms")
        return [is_wrapped for _ in self._get_indices(indices)]


def _has_single_envs(env: Any) -> bool:
    return isinstance(env, SyncVectorEnv | AsyncVectorEnv)
