"""The running statistics of every normalising wrapper around an env: SB3's ``VecNormalize``, and Gymnasium's."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_arena.common.vec_wrapper import layers
from sb3_arena.common.wrapper_statistics import WrapperStatistics, pooled

#: Each entry has a ``mean``, a ``var`` and a ``count``.
Statistics = dict[str, dict[str, Any]]

_GYMNASIUMS = {NormalizeObservation: "obs_rms", NormalizeReward: "return_rms"}


class Normalizers:
    """Reads and sets the statistics of one env."""

    def __init__(self, env: VecEnv) -> None:
        self.vec_wrappers = [layer for layer in layers(env) if isinstance(layer, VecNormalize)]
        self.single_envs = env.unwrapped
        self.attributes = [name for kind, name in _GYMNASIUMS.items() if env.env_is_wrapped(kind)[0]]
        self._pooled: Statistics = {}

    def statistics(self) -> Statistics:
        """A copy of them as they are now. Gymnasium keeps them for each env apart, so those are pooled."""
        with suppress(EOFError, ConnectionError):  # Ctrl-C has ended the envs' processes, so the last ones must do.
            self._pooled = {name: vars(pooled(self.single_envs.get_attr(name))) for name in self.attributes}
        return {**statistics_of(self.vec_wrappers), **self._pooled}

    def restore(self, statistics: Statistics, frozen: bool) -> None:
        """Take these statistics. If `frozen`, for playing, keep them fixed and leave rewards unscaled."""
        targets = dict(_running(self.vec_wrappers))
        ours, theirs = ({name for name in names if "observations/" in name} for names in (targets, statistics))
        if ours != theirs or ("obs_rms" in statistics and "obs_rms" not in self.attributes):
            raise ValueError("The model and the config disagree on normalisation. Set it as in the model's own run.")
        for name in targets.keys() & statistics.keys():
            vars(targets[name]).update({key: statistics[name][key] for key in ("mean", "var", "count")})
        for wrapper in self.vec_wrappers if frozen else ():
            wrapper.training = wrapper.norm_reward = False

        # A model that was saved without Gymnasium's statistics can only gather them anew.
        for name in set(self.attributes) & statistics.keys():
            envs = self.single_envs
            running = (_Frozen if frozen else RunningMeanStd)()
            vars(running).update(statistics[name], count=statistics[name]["count"] / envs.num_envs)
            for index in range(envs.num_envs):
                envs.env_method("set_wrapper_attr", name, deepcopy(running), indices=index)


class _Frozen(RunningMeanStd):
    """Gymnasium's own switch would reach only the outer of its two wrappers, as it has one name in both."""

    def update(self, _values: np.ndarray) -> None:
        pass


def _running(wrappers: list[VecNormalize]) -> Iterator[tuple[str, Any]]:
    for depth, wrapper in enumerate(wrappers):
        prefix = "inner/" * depth
        observations = wrapper.obs_rms if wrapper.norm_obs else {}
        yield f"{prefix}returns", wrapper.ret_rms
        for key, running in observations.items() if isinstance(observations, dict) else [("", observations)]:
            yield f"{prefix}observations/{key}", running


def standardize_observations(statistics: Statistics) -> bool:
    return any(name == "obs_rms" or "observations/" in name for name in statistics)


def statistics_of(wrappers: list[VecNormalize]) -> Statistics:
    """A copy of the statistics of these wrappers, given from the outside in."""
    return {name: deepcopy(vars(running)) for name, running in _running(wrappers)}


def as_wrapper_statistics(
    statistics: Statistics, settings: Mapping[str, Any] | None = None
) -> WrapperStatistics | None:
    """Those of the observations, or None if they are not standardised. `settings` are `VecNormalize`'s arguments."""
    prefix, settings = "observations/", settings or {}
    parts = {name.removeprefix(prefix): part for name, part in statistics.items() if name.startswith(prefix)}
    epsilon, clip = settings.get("epsilon", 1e-8), settings.get("clip_obs", 10.0)
    if not parts and "obs_rms" in statistics:
        parts, epsilon, clip = {"": statistics["obs_rms"]}, 1e-8, np.inf
    means, variances = ({key: np.array(part[name]) for key, part in parts.items()} for name in ("mean", "var"))
    return WrapperStatistics(means, variances, epsilon, clip) if parts else None
