"""From a network's outputs to a distribution over actions, for each kind of action space.

A *choice* is what is sampled and scored; `to_action` turns it into what the env takes. `mode` and `to_action` accept
numpy arrays or tensors, with `xp` naming the library. Outputs have shape (n, `n_outputs`).
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn import functional


class Head(ABC):
    n_outputs: int
    #: How many learned values, the same in every state, the policy appends to the outputs.
    n_log_stds = 0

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
    def score(self, outputs: th.Tensor, choices: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The log-probability of each choice and the entropy of its distribution, each (n,)."""


class Categorical(Head):
    """One logit for each option."""

    def __init__(self, n_options: int, start: int = 0) -> None:
        self.n_outputs, self.start = n_options, start

    def mode(self, outputs: Any, xp: Any = np) -> Any:
        return outputs.argmax(1)

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # The largest logit after Gumbel noise is an exact sample of the softmax.
        return self.mode(outputs + rng.gumbel(size=outputs.shape))

    def to_action(self, choices: Any, xp: Any = np) -> Any:
        return choices + self.start if self.start else choices

    def score(self, outputs: th.Tensor, choices: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        # Options go first: torch is several times slower along a short last axis.
        log_probs = outputs.T.log_softmax(0)
        return log_probs.gather(0, choices[None])[0], -(log_probs.exp() * log_probs).sum(0)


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

    def score(self, outputs: th.Tensor, choices: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        scores = [Categorical.score(self, outputs[:, part], choices[:, i]) for i, part in enumerate(self.parts)]
        log_probs, entropies = zip(*scores, strict=True)
        return th.stack(log_probs).sum(0), th.stack(entropies).sum(0)


class Bernoulli(Head):
    """One logit for each yes-or-no choice."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.n_outputs = shape, math.prod(shape)

    def mode(self, outputs: Any, xp: Any = np) -> Any:
        return outputs > 0

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return outputs > rng.logistic(size=outputs.shape)

    def to_action(self, choices: Any, xp: Any = np) -> Any:
        return xp.asarray(choices.reshape(-1, *self.shape), dtype=xp.int8 if self.shape else xp.int64)

    def score(self, outputs: th.Tensor, choices: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        log_no = -functional.softplus(outputs)
        return (log_no + outputs * choices).sum(1), -(log_no + outputs * outputs.sigmoid()).sum(1)


class Gaussian(Head):
    """Means, then log deviations, on a scale where the action's bounds are -1 and 1."""

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.n_outputs = self.n_log_stds = math.prod(space.shape)
        self.is_whole = space.dtype.kind != "f"
        self.low, self.high = (
            bound.astype(float if self.is_whole else space.dtype) for bound in (space.low, space.high)
        )
        self.centre, self.reach = self.high / 2 + self.low / 2, self.high / 2 - self.low / 2

    def mode(self, outputs: Any, xp: Any = np) -> Any:
        return outputs[:, : self.n_outputs]

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        means, log_stds = outputs[:, : self.n_outputs], outputs[:, self.n_outputs :]
        return means + np.exp(log_stds) * rng.standard_normal(means.shape, np.float32)

    def to_action(self, choices: Any, xp: Any = np) -> Any:
        centre, reach, low, high = (
            xp.asarray(values, device=choices.device) for values in (self.centre, self.reach, self.low, self.high)
        )
        actions = xp.minimum(xp.maximum(centre + reach * choices.reshape(-1, *self.space.shape), low), high)
        return xp.asarray(actions.round(), dtype=getattr(xp, self.space.dtype.name)) if self.is_whole else actions

    def score(self, outputs: th.Tensor, choices: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        means, log_stds = outputs.chunk(2, 1)
        log_scales = log_stds + math.log(2 * math.pi) / 2
        return -(((choices - means) / log_stds.exp()) ** 2 / 2 + log_scales).sum(1), (log_scales + 0.5).sum(1)


def make_head(space: spaces.Space) -> Head:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space)
    if isinstance(space, spaces.MultiBinary):
        return Bernoulli(space.shape)
    if not isinstance(space, spaces.Box):
        raise ValueError(
            f"Actions of {type(space).__name__} are not supported. Use Discrete, MultiDiscrete, MultiBinary or a "
            "bounded Box; gymnasium.wrappers.TransformAction can convert others."
        )
    if not space.is_bounded():
        raise ValueError(f"The action space {space} is unbounded. Give it finite `low` and `high`.")
    return Gaussian(space)
