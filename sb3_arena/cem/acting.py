"""From observations to the sampled actions of several candidates, one for each parallel env.

A step of a cheap env takes about as long as a dozen calls to numpy. So for the usual policies on a few envs, all that
`Actors._stepwise` does is also done by one compiled call.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from sb3_arena.cem.generation import InPlay, Round
from sb3_arena.cem.policies import MlpPolicy, run_layer
from sb3_arena.common.compiled import compiled
from sb3_arena.common.heads import Categorical, Gaussian
from sb3_arena.common.normalizer import _absorb, _standardize
from sb3_arena.networks.layers import has_hooks

#: Rows (envs, inputs) -> actions. It also updates the policy's statistics and the round's `activity`.
Act = Callable[[np.ndarray], np.ndarray]

#: With more envs, numpy's vectorised tanh gains more than its calls cost.
_MOST_ENVS_COMPILED = 32
_STEPS_OF_NOISE = 32


@compiled
def _noisy_outputs(
    statistics: Any, activity: Any, candidates: Any, layers: Any, is_relu: bool, scale: Any, rows: Any, noise: Any
) -> np.ndarray:
    """rows (n, inputs) -> the networks' outputs plus `noise` (n, outputs), moved, stretched and clipped by `scale`."""
    if statistics is None:
        values = np.empty(rows.shape, np.float32)
        for row in range(len(rows)):
            for i in range(rows.shape[1]):
                values[row, i] = rows[row, i]
    elif _absorb(statistics, rows):
        values = _standardize(statistics, rows)
    else:
        raise FloatingPointError
    for depth in range(len(layers)):
        for row in range(len(rows)):
            for i in range(values.shape[1]):
                value = values[row, i]
                if depth == 0:
                    activity[row, i] += value * value
                elif not is_relu:
                    values[row, i] = math.tanh(value)
                elif value < 0:
                    values[row, i] = 0
        values = run_layer(values, candidates, layers[depth, 0], layers[depth, 1], layers[depth, 2])
    for row in range(len(rows)):
        for i in range(values.shape[1]):
            value, low, high = scale[0, i] + scale[1, i] * (values[row, i] + noise[row, i]), scale[2, i], scale[3, i]
            values[row, i] = low if value < low else high if value > high else value
    return values


class Actors:
    """Makes the `Act` of each round."""

    def __init__(self, policy: MlpPolicy, n_envs: int) -> None:
        head: Any = policy.head
        self.policy, self.layout, self.n_inputs = policy, policy.layout(), policy.n_direct_inputs
        is_box = type(head) is Gaussian and head.space.dtype == np.float32 and len(head.space.shape) == 1
        unchanged = np.array([[0], [1], [-np.inf], [np.inf]], np.float32).repeat(head.n_outputs, 1)
        self.scale = np.concatenate(head.scale) if is_box else unchanged
        self.is_compiled = bool(
            self.layout
            and n_envs <= _MOST_ENVS_COMPILED
            and type(self.layout.activation) in (nn.Tanh, nn.ReLU)
            and not has_hooks(self.layout.activation)
            and (is_box or type(head) is Categorical)
            and (policy.normalizer is not None or policy.reads_one_hots)
            and not policy.overrides("observe", "features", "population_actor")
        )

    def of(self, round_: Round, in_play: InPlay) -> Act:
        if in_play.activity is None:
            in_play.activity = np.zeros((len(round_.candidates), self.n_inputs), np.float32)
        return self._compiled(round_, in_play) if self.is_compiled else self._stepwise(round_, in_play)

    def _stepwise(self, round_: Round, in_play: InPlay) -> Act:
        policy, head, actor = self.policy, self.policy.head, self.policy.population_actor(round_.candidates)
        activity: Any = in_play.activity

        def act(rows: np.ndarray) -> np.ndarray:
            policy.observe(rows)
            if activity.size:
                np.add(activity, np.square(policy.features(rows)), out=activity)
            outputs = actor(rows) if round_.temperature == 1 else actor(rows) / round_.temperature
            return head.to_action(head.sample(head.masked(outputs, in_play.masks), in_play.rng))

        return act

    def _compiled(self, round_: Round, in_play: InPlay) -> Act:
        layout: Any = self.layout
        policy, head, candidates, rng = self.policy, self.policy.head, round_.candidates, in_play.rng
        statistics = None if policy.normalizer is None else policy.normalizer.statistics
        is_relu, is_box = type(layout.activation) is nn.ReLU, layout.log_stds is not None
        run = partial(_noisy_outputs, statistics, in_play.activity, candidates, layout.layers, is_relu, self.scale)
        shape = _STEPS_OF_NOISE, len(candidates), head.n_outputs
        spread = np.exp(candidates[:, layout.log_stds]) if is_box else round_.temperature

        def act(rows: np.ndarray) -> np.ndarray:
            step = in_play.n_steps % _STEPS_OF_NOISE
            if step == 0 or in_play.noise is None:
                drawn = rng.standard_normal(shape, np.float32) if is_box else rng.gumbel(size=shape).astype(np.float32)
                in_play.noise = spread * drawn
            try:
                outputs = run(rows, in_play.noise[step])
            except FloatingPointError:
                policy.observe(rows)  # It names the value that is not finite.
                raise
            return outputs if is_box else head.to_action(head.mode(head.masked(outputs, in_play.masks)))

        return act
