"""The statistics by which a wrapper standardised a model's observations. They are saved with the model."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_arena.common.encoding import saved_as
from sb3_arena.common.features import as_batch


def by_key(value: Any) -> dict[str, Any]:
    """Observations, their space or their statistics by key, with "" for a whole that is no Dict."""
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {"": value}


def pooled(parts: list[Any]) -> RunningMeanStd:
    """The statistics of all that these have seen together."""
    counts, whole = [part.count for part in parts], RunningMeanStd()
    whole.mean, whole.count = np.asarray(np.average([part.mean for part in parts], 0, counts)), float(sum(counts))
    whole.var = np.asarray(np.average([part.var + (part.mean - whole.mean) ** 2 for part in parts], 0, counts))
    return whole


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
            running, epsilon, clip = by_key(wrapper.obs_rms), wrapper.epsilon, wrapper.clip_obs
        elif env.env_is_wrapped(NormalizeObservation, 0)[0]:
            running, epsilon, clip = by_key(pooled(env.get_attr("obs_rms"))), env.get_attr("epsilon", 0)[0], np.inf
        else:
            return None
        means, variances = ({key: np.array(getattr(running[key], name)) for key in running} for name in ("mean", "var"))
        return cls(means, variances, epsilon, clip)

    def standardize(self, observation: Any, space: spaces.Space) -> Any:
        """One observation or a batch, as the wrapper would have passed it on."""
        observations, was_batch = as_batch(observation, space)
        parts = by_key(observations)
        tensors = self.standardize_tensors({key: th.from_numpy(parts[key].astype(float)) for key in self.means})
        parts.update((key, tensor.numpy()) for key, tensor in tensors.items())
        parts = {key: part if was_batch else part[0] for key, part in parts.items()}
        return parts.get("", parts)

    def standardize_tensors(self, parts: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
        """A batch, by key. Stacked frames lie along the last axis, and those from before an episode stay zero."""
        means = {key: th.tensor(np.atleast_1d(mean)) for key, mean in self.means.items()}
        # (batch, ..., frames, one frame's last axis)
        frames = {
            key: parts[key].double().reshape(parts[key].shape[0], *mean.shape[:-1], -1, mean.shape[-1])
            for key, mean in means.items()
        }
        magnitudes = [part.abs().transpose(1, -2).flatten(2).sum(2) for part in frames.values()]
        has_begun = th.stack(magnitudes).sum(0).cumsum(1) > 0
        n_frames = has_begun.shape[1]
        has_begun = has_begun | (th.arange(n_frames) == n_frames - 1)
        standardized = {}
        for key, mean in means.items():
            std = th.tensor(np.sqrt(np.atleast_1d(self.variances[key]) + self.epsilon))
            values = ((frames[key] - mean[..., None, :]) / std[..., None, :]).float()
            values = values.clamp(-self.clip, self.clip)
            if n_frames > 1:
                values = values * has_begun.reshape(-1, *[1] * (mean.ndim - 1), n_frames, 1)
            standardized[key] = values.reshape(parts[key].shape)
        return standardized

    def wrap(self, env: VecEnv) -> VecNormalize:
        """The env behind a frozen `VecNormalize` that has these statistics."""
        keys = None if "" in self.means else list(self.means)
        wrapper = VecNormalize(env, False, True, False, self.clip, epsilon=self.epsilon, norm_obs_keys=keys)
        for key, running in by_key(wrapper.obs_rms).items():
            n_frames = running.mean.size // self.means[key].size
            running.mean, running.var = (np.tile(each[key], n_frames) for each in (self.means, self.variances))
        return wrapper
