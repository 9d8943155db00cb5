"""The statistics by which a wrapper standardised a model's observations. They are saved with the model."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_arena.common.encoding import saved_as


def _by_key(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, dict | spaces.Dict) else {"": value}


@saved_as("wrapper statistics")
@dataclass
class WrapperStatistics:
    """A mean and a variance for each standardised key of a Dict observation, or for the whole under the key ""."""

    means: dict[str, np.ndarray]
    variances: dict[str, np.ndarray]
    epsilon: float = 1e-8
    clip: float = 10.0

    @classmethod
    def of(cls, env: VecEnv) -> Self | None:
        """Those of SB3's `VecNormalize` or Gymnasium's `NormalizeObservation`, or None if the env has neither."""
        if (wrapper := unwrap_vec_normalize(env)) and wrapper.norm_obs:
            running, epsilon, clip = _by_key(wrapper.obs_rms), wrapper.epsilon, wrapper.clip_obs
        elif env.env_is_wrapped(NormalizeObservation, 0)[0]:
            running, epsilon, clip = _by_key(env.get_attr("obs_rms", 0)[0]), env.get_attr("epsilon", 0)[0], np.inf
        else:
            return None
        means, variances = ({key: np.array(getattr(running[key], name)) for key in running} for name in ("mean", "var"))
        return cls(means, variances, epsilon, clip)

    def standardize(self, observations: Any) -> Any:
        """One observation or a batch, as the wrapper would have passed it on."""
        if isinstance(observations, dict):
            return {**observations, **{key: self._standardize(observations[key], key) for key in self.means}}
        return self._standardize(observations, "")

    def _standardize(self, observations: Any, key: str) -> np.ndarray:
        values, mean = np.asarray(observations), np.atleast_1d(self.means[key])
        # `VecFrameStack` lays frames along the last axis, and pads an episode's first steps with frames of zeros.
        frames = values.reshape(*values.shape[:-1], -1, mean.shape[-1])
        variance = np.atleast_1d(self.variances[key])
        scaled = (frames - mean[..., None, :]) / np.sqrt(variance[..., None, :] + self.epsilon)
        older_frames = scaled[..., :-1, :]
        older_frames *= frames[..., :-1, :].any(-1, keepdims=True)
        return scaled.clip(-self.clip, self.clip).reshape(values.shape).astype(np.float32)

    def wrap(self, env: VecEnv) -> VecNormalize:
        """The env behind a frozen `VecNormalize` that has these statistics."""
        keys = None if "" in self.means else list(self.means)
        wrapper = VecNormalize(env, False, True, False, self.clip, epsilon=self.epsilon, norm_obs_keys=keys)
        for key, running in _by_key(wrapper.obs_rms).items():
            n_frames = running.mean.size // self.means[key].size
            running.mean, running.var = (np.tile(each[key], n_frames) for each in (self.means, self.variances))
        return wrapper
