"""From a network's outputs to a distribution over actions, for each kind of action space.

A *choice* is what is sampled and scored; `to_action` turns it into what the env takes. Methods with an argument `xp`
accept numpy arrays or tensors, and `xp` names the library. Outputs have shape (n, `n_outputs`).
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions

#: The logit of a forbidden choice. It is finite, so that 0 times it is 0 in the entropy.
FORBIDDEN = -1e9
#: Bounds at least this far from their middle stand for "no bounds", and say nothing of an action's useful size.
UNBOUNDED_FROM = 1e5


class Head(ABC):
    n_outputs: int
    #: How many learned values, the same in every state, the policy appends to the outputs.
    n_log_stds = 0
    #: The length of an action mask, or 0 where there can be none.
    mask_size = 0

    @abstractmethod
    def mode(self, outputs: Any, xp: Any = np) -> Any:
        """The likeliest choices."""

    @abstractmethod
    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Random choices."""

    @abstractmethod
    def to_action(self, choices: Any, xp: Any = np) -> Any:
        """Choices -> (n, *action shape), within the action space."""

    @abstractmethod
    def log_prob(self, outputs: th.Tensor, choices: th.Tensor) -> th.Tensor:
        """(n,)"""

    @abstractmethod
    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        """(n,)"""

    @abstractmethod
    def to_distribution(self, outputs: th.Tensor) -> distributions.Distribution:
        """SB3's form of the distribution."""

    def from_distribution(self, distribution: Any) -> th.Tensor:
        """Undo `to_distribution`."""
        return distribution.distribution.logits

    def masked(self, outputs: Any, masks: Any, xp: Any = np) -> Any:
        """Outputs under which only choices that `masks` (n, `mask_size`) allow are made. None allows all."""
        return outputs if masks is None else xp.where(masks, outputs, FORBIDDEN)


class Categorical(Head):
    """One logit for each option."""

    def __init__(self, n_options: int, start: int = 0) -> None:
        self.n_outputs = self.mask_size = n_options
        self.start = start

    def mode(self, outputs: Any, xp: Any = np) -> Any:
        return outputs.argmax(1)

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # The largest logit after Gumbel noise is an exact sample of the softmax.
        return self.mode(outputs + rng.gumbel(size=outputs.shape))

    def to_action(self, choices: Any, xp: Any = np) -> Any:
        return choices + self.start if self.start else choices

    def log_prob(self, outputs: th.Tensor, choices: th.Tensor) -> th.Tensor:
        # Options go first: torch is several times slower along a short last axis.
        return outputs.T.log_softmax(0).gather(0, choices[None]).squeeze(0)

    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        log_probs = outputs.T.log_softmax(0).clamp(min=FORBIDDEN)
        return -(log_probs.exp() * log_probs).sum(0)

    def to_distribution(self, outputs: th.Tensor) -> distributions.Distribution:
        return distributions.CategoricalDistribution(self.n_outputs).proba_distribution(outputs)


class MultiCategorical(Categorical):
    """Several independent choices, their logits side by side."""

    def __init__(self, space: spaces.MultiDiscrete) -> None:
        self.space = space
        ends = np.cumsum(space.nvec).tolist()
        self.parts = [slice(begin, end) for begin, end in zip([0, *ends], ends, strict=False)]
        super().__init__(ends[-1])

    def mode(self, outputs: Any, xp: Any = np) -> Any:
        return xp.stack([outputs[:, part].argmax(1) for part in self.parts], 1)

    def to_action(self, choices: Any, xp: Any = np) -> Any:
        return choices.reshape(-1, *self.space.shape) + xp.asarray(self.space.start, device=choices.device)

    def log_prob(self, outputs: th.Tensor, choices: th.Tensor) -> th.Tensor:
        each = [Categorical.log_prob(self, outputs[:, part], choices[:, i]) for i, part in enumerate(self.parts)]
        return th.stack(each).sum(0)

    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        return th.stack([Categorical.entropy(self, outputs[:, part]) for part in self.parts]).sum(0)

    def to_distribution(self, outputs: th.Tensor) -> distributions.Distribution:
        return distributions.MultiCategoricalDistribution(self.space.nvec.ravel().tolist()).proba_distribution(outputs)

    def from_distribution(self, distribution: Any) -> th.Tensor:
        return th.cat([part.logits for part in distribution.distribution], 1)


class Bernoulli(Head):
    """One logit for each yes-or-no choice. A mask has a pair for each: whether 0 is allowed, and whether 1 is."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.n_outputs = shape, math.prod(shape)
        self.mask_size = 2 * self.n_outputs

    def mode(self, outputs: Any, xp: Any = np) -> Any:
        return outputs > 0

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return outputs > rng.logistic(size=outputs.shape)

    def to_action(self, choices: Any, xp: Any = np) -> Any:
        return xp.asarray(choices.reshape(-1, *self.shape), dtype=xp.int8 if self.shape else xp.int64)

    def log_prob(self, outputs: th.Tensor, choices: th.Tensor) -> th.Tensor:
        return th.nn.functional.logsigmoid(th.where(choices, outputs, -outputs)).sum(1)

    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        return (th.nn.functional.softplus(outputs) - outputs * outputs.sigmoid()).sum(1)

    def to_distribution(self, outputs: th.Tensor) -> distributions.Distribution:
        return distributions.BernoulliDistribution(self.n_outputs).proba_distribution(outputs)

    def masked(self, outputs: Any, masks: Any, xp: Any = np) -> Any:
        if masks is None:
            return outputs
        return xp.where(masks[:, 1::2], xp.where(masks[:, ::2], outputs, -FORBIDDEN), FORBIDDEN)


def action_scale(space: spaces.Box, unbounded_from: float = UNBOUNDED_FROM) -> tuple[np.ndarray, ...]:
    """For each value of an action: its centre, the distance from there that counts as 1, and whether it is bounded.

    A bounded value is centred between its bounds. Any other keeps the env's own unit, around the allowed value
    nearest to 0.
    """
    low, high = (bound.astype(float if space.dtype.kind != "f" else space.dtype) for bound in (space.low, space.high))
    is_bounded = high / 2 - low / 2 < np.float64(unbounded_from)
    nearest = np.zeros_like(low).clip(low, high)
    low, high = np.where(is_bounded, low, nearest), np.where(is_bounded, high, nearest)
    return high / 2 + low / 2, np.where(is_bounded, high / 2 - low / 2, 1), is_bounded


class Gaussian(Head):
    """Means, then log standard deviations, on the scale of `action_scale`. Actions are clipped to their bounds."""

    def __init__(self, space: spaces.Box, unbounded_from: float = UNBOUNDED_FROM) -> None:
        self.space = space
        self.n_outputs = self.n_log_stds = math.prod(space.shape)
        self.is_whole = space.dtype.kind != "f"
        centre, reach, _ = action_scale(space, unbounded_from)
        # Each has the shape of a batch of one, which numpy is quickest with when there is one env.
        self.scale = [np.asarray(each, centre.dtype)[None] for each in (centre, reach, space.low, space.high)]
        self._batch_shape = (-1, *space.shape)

    def mode(self, outputs: Any, xp: Any = np) -> Any:
        return outputs[:, : self.n_outputs]

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        means, log_stds = outputs[:, : self.n_outputs], outputs[:, self.n_outputs :]
        return means + np.exp(log_stds) * rng.standard_normal(means.shape, np.float32)

    def to_action(self, choices: Any, xp: Any = np) -> Any:
        centre, reach, low, high = self.scale if xp is np else self._scale_like(choices)
        actions = xp.minimum(xp.maximum(centre + reach * choices.reshape(self._batch_shape), low), high)
        return xp.asarray(actions.round(), dtype=getattr(xp, self.space.dtype.name)) if self.is_whole else actions

    def _scale_like(self, tensor: th.Tensor) -> list[th.Tensor]:
        return [th.asarray(each, device=tensor.device) for each in self.scale]

    def log_prob(self, outputs: th.Tensor, choices: th.Tensor) -> th.Tensor:
        means, log_stds = outputs.chunk(2, 1)
        deviates = (choices - means) / log_stds.exp()
        return -self.n_outputs * math.log(2 * math.pi) / 2 - log_stds.addcmul(deviates, deviates, value=0.5).sum(1)

    def entropy(self, outputs: th.Tensor) -> th.Tensor:
        return outputs[:, self.n_outputs :].sum(1) + self.n_outputs * math.log(2 * math.pi * math.e) / 2

    def to_distribution(self, outputs: th.Tensor) -> distributions.Distribution:
        (means, log_stds), (centre, reach) = outputs.chunk(2, 1), self._flat_scale(outputs)
        gaussian = distributions.DiagGaussianDistribution(self.n_outputs)
        return gaussian.proba_distribution(centre + reach * means, log_stds + reach.log())

    def from_distribution(self, distribution: Any) -> th.Tensor:
        normal = distribution.distribution
        centre, reach = self._flat_scale(normal.mean)
        return th.cat([(normal.mean - centre) / reach, (normal.stddev / reach).log()], 1)

    def _flat_scale(self, like: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        centre, reach = (each.float().reshape(-1) for each in self._scale_like(like)[:2])
        return centre, reach.clamp(min=1e-12)  # Where the bounds meet, a standard deviation must still exceed 0.


def make_head(space: spaces.Space, unbounded_from: float = UNBOUNDED_FROM) -> Head:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space)
    if isinstance(space, spaces.MultiBinary):
        return Bernoulli(space.shape)
    if not isinstance(space, spaces.Box):
        raise ValueError(
            f"Actions of {type(space).__name__} are not supported. Use Discrete, MultiDiscrete, MultiBinary or a "
            "Box; gymnasium.wrappers.TransformAction can convert others."
        )
    return Gaussian(space, unbounded_from)
