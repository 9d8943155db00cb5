"""The agents' actions as networks and replay hold them, and the Gumbel-softmax that makes a choice differentiable."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_arena.common.heads import FORBIDDEN, Gaussian, action_scale
from sb3_arena.common.roster import Roster


class ContinuousValues:
    """(n, agents, values), on a scale where bounds are -1 and 1. `xp` names their library, `torch` or `numpy`.

    :param space: a Box of (agents, values).
    :param unbounded_from: a value whose bounds are this far from their middle is neither squashed nor scaled.
    """

    def __init__(self, space: spaces.Box, unbounded_from: float) -> None:
        #: Values -> the env's own, within its bounds.
        self.to_env = Gaussian(space, unbounded_from).to_action
        centre, _, self.is_bounded = action_scale(space, unbounded_from)
        self.all_bounded = bool(self.is_bounded.all())
        with np.errstate(over="ignore"):  # The largest float64 stands for infinity anyway.
            self.low, self.high = (
                np.where(self.is_bounded, end, bound - centre).astype(np.float32)
                for end, bound in ((-1, space.low), (1, space.high))
            )

    def squash(self, outputs: Any, xp: Any) -> Any:
        if self.all_bounded:
            return xp.tanh(outputs)
        return xp.where(xp.asarray(self.is_bounded, device=outputs.device), xp.tanh(outputs), outputs)

    def saturation(self, outputs: th.Tensor) -> th.Tensor:
        """An unbounded action may have to be large, so it counts by its logarithm."""
        if self.all_bounded:
            return outputs
        return th.where(th.as_tensor(self.is_bounded, device=outputs.device), outputs, outputs.asinh())

    def clip(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(values, self.low), self.high)


class ActionLayout:
    """Actions are (n, agents, `size`): an agent's continuous values, and then each of its choices, one-hot.

    An actor's outputs have that shape too: the values before tanh, and a logit for each option. Where agents or choices
    differ in size, the rest is padding, which is 0 in an action. `forbidden` is true for the options that a mask rules
    out, and `xp` names a library, `torch` or `numpy`.

    :param space: the env's action space.
    :param roster: its agents.
    :param unbounded_from: a value whose bounds are this far from their middle is neither squashed nor scaled.
    """

    def __init__(self, space: spaces.Space, roster: Roster, unbounded_from: float) -> None:
        self.space, self.roster, parts = space, roster, roster.action_parts
        #: The most that any agent has of values, of choices, and of options in a choice.
        self.n_values, self.n_choices = max(p.n_values for p in parts), max(len(p.sizes) for p in parts)
        self.n_options = max(max(p.sizes, default=0) for p in parts)
        self.size = self.n_values + self.n_choices * self.n_options

        counts = np.zeros((len(parts), self.n_choices), int)
        low, high = np.zeros((2, len(parts), self.n_values), np.float32)
        for agent, own in enumerate(parts):
            counts[agent, : len(own.sizes)] = own.sizes
            low[agent, : own.n_values], high[agent, : own.n_values] = own.low, own.high
        if isinstance(space, spaces.Box) and space.low.size == low.size and not self.n_choices:
            low, high = space.low.reshape(low.shape), space.high.reshape(low.shape)  # It has the env's own precision.
        self.values = ContinuousValues(spaces.Box(low, high, dtype=low.dtype.type), unbounded_from)

        is_value = np.arange(self.n_values) < np.array([[p.n_values] for p in parts])
        is_option = (np.arange(self.n_options) < counts[..., None]).reshape(len(parts), -1)
        #: (agents, size), false for padding.
        self.is_real = np.concatenate([is_value, is_option], 1)
        self.is_padded = not self.is_real.all()
        self._padding_logits = np.where(is_option, 0, 2 * FORBIDDEN).astype(np.float32)
        self._real_entries, self._real_choices = self.is_real.ravel().nonzero()[0], counts.ravel().nonzero()[0]
        self._has_flag = np.concatenate([np.zeros_like(is_value), is_option], 1)
        self._flag_places = np.where(self._has_flag, self._has_flag.cumsum().reshape(len(parts), -1) - 1, 0)
        #: Holds the actions, with the env's own bounds. A symmetry must map it onto itself.
        self.box = spaces.Box(np.hstack([low, 0.0 * is_option]), np.hstack([high, 1.0 * is_option]), dtype=np.float64)

    def forbidden(self, masks: Any, xp: Any = np) -> Any:
        """The env's masks (n, options), true where allowed -> `forbidden`. None stays None."""
        if masks is None or not self.n_choices:
            return None
        return ~masks[:, self._flag_places] & xp.asarray(self._has_flag, device=masks.device)

    def greedy(self, outputs: Any, forbidden: Any = None, xp: Any = np) -> Any:
        """Outputs -> actions, with the allowed option of the highest logit in each choice."""
        values = self.values.squash(self._values_of(outputs), xp)
        return self._joined(values, self.n_choices and _one_hot(self._logits(outputs, forbidden, xp), xp), xp)

    def noisy(self, outputs: np.ndarray, noise: Any, forbidden: Any, rng: np.random.Generator) -> np.ndarray:
        """Outputs -> actions, with `noise` on the values, and each choice drawn from the softmax of its logits."""
        values = self.values.clip(self.values.squash(self._values_of(outputs), np) + noise)
        return self._joined(values, self._drawn(outputs, forbidden, rng), np)

    def random(self, n: int, forbidden: Any, rng: np.random.Generator) -> np.ndarray:
        """Uniformly random actions."""
        values = self.values.clip(rng.uniform(-1, 1, (n, len(self.roster), self.n_values)).astype(np.float32))
        return self._joined(values, self._drawn(np.zeros((n, *self.is_real.shape), np.float32), forbidden, rng), np)

    def differentiable(self, outputs: th.Tensor, forbidden: Any, rng: np.random.Generator) -> th.Tensor:
        """Outputs -> actions that have a gradient. Choices are drawn by the Gumbel-softmax."""
        values = self.values.squash(self._values_of(outputs), th)
        if not self.n_choices:
            return self._joined(values, None, th)
        logits = self._logits(outputs, forbidden, th)
        return self._joined(values, gumbel_softmax(logits, th.asarray(_gumbel(logits, rng), device=logits.device)), th)

    def saturation(self, outputs: th.Tensor) -> th.Tensor:
        """What the actors' penalty squares."""
        return self._joined(self.values.saturation(self._values_of(outputs)), outputs[..., self.n_values :], th)

    def played(self, outputs: Any, forbidden: Any = None, xp: Any = np) -> Any:
        """Outputs -> the env's actions, with no noise."""
        if self.roster.is_discrete or not self.n_choices:
            return self.to_env(self.greedy(outputs, forbidden, xp), xp)
        # The env takes scores, and picks the best allowed option. These keep their order, between -1 and 1.
        logits = self._logits(outputs, forbidden, xp)
        values = self.values.squash(self._values_of(outputs), xp)
        return self.to_env(self._joined(values, logits / (1 + abs(logits)), xp), xp)

    def to_env(self, actions: Any, xp: Any = np) -> Any:
        """n actions -> the env's own."""
        space: Any = self.space
        is_nested = isinstance(space, spaces.Tuple | spaces.Dict)
        if self.roster.is_discrete:
            choices = self._by_choice(actions).argmax(-1)
            joint = choices.reshape(choices.shape[0], -1)[:, self._real_choices]
            if hasattr(space, "start"):
                joint = joint + xp.asarray(np.ravel(space.start), device=joint.device)
        else:
            joint = self.values.to_env(self._values_of(actions), xp)
            if self.n_choices:
                joint = xp.concatenate([joint, actions[..., self.n_values :]], -1)
            if self.is_padded:
                joint = joint.reshape(joint.shape[0], -1)[:, self._real_entries]
        if is_nested and xp is np:  # One agent's Tuple or Dict, which no array holds.
            return np.fromiter((self.roster.split_action(row)[self.roster.names[0]] for row in joint), object)
        return joint if is_nested else joint.reshape(-1, *space.shape)

    def _values_of(self, outputs: Any) -> Any:
        return outputs[..., : self.n_values] if self.n_choices else outputs

    def _by_choice(self, options: Any) -> Any:
        return options.reshape(-1, len(self.roster), self.n_choices, self.n_options)

    def _logits(self, outputs: Any, forbidden: Any, xp: Any) -> Any:
        """(n, agents, choices, options). Padding is below even the forbidden, of which one may have to be taken."""
        logits = outputs[..., self.n_values :]
        if forbidden is not None:
            logits = xp.where(xp.asarray(forbidden, device=logits.device)[..., self.n_values :], FORBIDDEN, logits)
        if self.is_padded:
            logits = logits + xp.asarray(self._padding_logits, device=logits.device)
        return self._by_choice(logits)

    def _drawn(self, outputs: np.ndarray, forbidden: Any, rng: np.random.Generator) -> np.ndarray | None:
        if not self.n_choices:
            return None
        logits = self._logits(outputs, forbidden, np)
        return _one_hot(logits + _gumbel(logits, rng), np)

    def _joined(self, values: Any, options: Any, xp: Any) -> Any:
        actions = values
        if self.n_choices:
            options = options.reshape(-1, len(self.roster), self.size - self.n_values)
            actions = xp.concatenate([values, options], -1) if self.n_values else options
        return actions * xp.asarray(self.is_real, device=actions.device) if self.is_padded else actions


def gumbel_softmax(logits: th.Tensor, gumbel_noise: th.Tensor) -> th.Tensor:
    """A one-hot draw from the softmax along the last axis, with the gradient of the softmax of the noisy logits.

    This is the straight-through form of Jang et al. (2017), "Categorical Reparameterization with Gumbel-Softmax".
    """
    soft = (logits + gumbel_noise).softmax(-1)
    fixed = soft.detach()
    return soft + (_one_hot(fixed, th).float() - fixed)


def _gumbel(logits: Any, rng: np.random.Generator) -> np.ndarray:
    """Noise after which the highest logit is an exact draw from the softmax."""
    return -np.log(rng.standard_exponential(tuple(logits.shape), np.float32) + np.float32(1e-20))


def _one_hot(logits: Any, xp: Any) -> Any:
    is_best = logits.argmax(-1)[..., None] == xp.arange(logits.shape[-1], device=logits.device)
    return xp.asarray(is_best, dtype=xp.float32)
