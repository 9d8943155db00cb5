"""The stochastic policy that CEM and REINFORCE share: observation -> row -> features -> outputs -> choice -> action."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_arena.common.checks import check_count, check_finite, check_flag, check_number
from sb3_arena.common.features import as_batch, check_observation_space, flatten
from sb3_arena.common.heads import Head, make_head
from sb3_arena.common.networks import as_layers, host_array, in_pieces, make_mlp, numpy_activation, run_layers
from sb3_arena.common.normalizer import Normalizer

#: Features (n, inputs) -> the head's outputs (n, outputs), in numpy.
Actor = Callable[[np.ndarray], np.ndarray]


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    check_observation_space(observation_space)
    make_head(action_space)


class ArenaPolicy(BasePolicy):
    """What all our policies change in SB3's."""

    def load_from_vector(self, vector: np.ndarray) -> None:
        """Copy in place. SB3's version would share memory with `vector`."""
        parameters = list(self.parameters())
        pieces = th.as_tensor(vector).split([parameter.numel() for parameter in parameters])
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.data.copy_(piece.view_as(parameter))


class StochasticPolicy(ArenaPolicy):
    """`predict` for any policy that has an `actor` and a `head`."""

    head: Head
    normalizer: Normalizer | None

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, **kwargs: Any) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        # Apart from the algorithm's generator, so that evaluating a model never changes how it trains.
        self.rng = np.random.default_rng(int(th.randint(2**62, ())))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "normalizer":  # Looking up a submodule takes torch as long as standardising a row takes us.
            vars(self)[name] = value

    def rows(self, observations: Any) -> np.ndarray:
        """A batch of observations -> one row each, unscaled, which is the form to store them in."""
        return flatten(observations, self.observation_space)

    def observe(self, rows: np.ndarray) -> None:
        """Take rows met in training into the normaliser's statistics."""
        if (normalizer := self.normalizer) is None:
            check_finite("the env's observations", rows)
        else:
            normalizer.update(rows)

    def features(self, rows: np.ndarray) -> np.ndarray:
        """Rows -> what the network reads."""
        return rows if self.normalizer is None else self.normalizer.standardize(rows)

    def actor(self) -> Actor:
        """The network in numpy. Ask again after the weights change."""
        raise NotImplementedError

    def outputs(self, observations: PyTorchObs) -> th.Tensor:
        """Observations -> the head's outputs, wholly in torch."""
        raise NotImplementedError

    @th.no_grad()
    def forward(self, observations: PyTorchObs) -> th.Tensor:
        """Observations -> deterministic actions, wholly in torch, for export."""
        return self.head.to_action(self.head.mode(self.outputs(observations), th), th)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        if deterministic:
            return self(observation)
        choices = self.head.sample(host_array(self.outputs(observation)), self.rng)
        return th.as_tensor(self.head.to_action(choices), device=self.device)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        observations, was_batch = as_batch(observation, self.observation_space)
        outputs = in_pieces(self.actor(), self.features(self.rows(observations)))
        check_finite("predict()'s observation, or the policy's weights", outputs)
        actions = self.head.to_action(self.head.mode(outputs) if deterministic else self.head.sample(outputs, self.rng))
        return (actions if was_batch else actions.squeeze(0)), state


class DensePolicy(StochasticPolicy):
    """A multilayer perceptron on standardised observations.

    :param net_arch: the size of each hidden layer.
    :param normalize_observations: standardise each input by the running mean and deviation seen in training.
    :param log_std_init: for Box actions, the log of the first deviation, on a scale where the bounds are -1 and 1.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: Sequence[int],
        activation_fn: type[nn.Module],
        normalize_observations: bool,
        log_std_init: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        if not isinstance(net_arch, list | tuple):
            raise ValueError(f"net_arch must be a list of layer sizes, such as [32, 32], not {net_arch!r}.")
        for size in net_arch:
            check_count("Each size in net_arch", size)
        check_flag("normalize_observations", normalize_observations)
        check_number("log_std_init", log_std_init)
        self.net_arch, self.activation_fn = list(net_arch), activation_fn
        self.normalize_observations, self.log_std_init = normalize_observations, log_std_init
        self.n_inputs = spaces.flatdim(observation_space)
        self.activation = numpy_activation(activation_fn)
        self.head = make_head(action_space)
        self.normalizer = Normalizer(self.n_inputs) if normalize_observations else None
        self.input_scale = 1 / 255 if is_image_space(observation_space) else 1.0
        self.net = make_mlp([self.n_inputs, *net_arch, self.head.n_outputs], activation_fn)
        n_log_stds = self.head.n_log_stds
        self.log_std = nn.Parameter(th.full((n_log_stds,), float(log_std_init))) if n_log_stds else None

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            "observation_space",
            "action_space",
            "net_arch",
            "activation_fn",
            "normalize_observations",
            "log_std_init",
        )
        return {name: getattr(self, name) for name in names}

    def features(self, rows: np.ndarray) -> np.ndarray:
        normalizer = self.normalizer
        return (
            np.multiply(rows, self.input_scale, dtype=np.float32)
            if normalizer is None
            else normalizer.standardize(rows)
        )

    def actor_parameters(self) -> list[th.Tensor]:
        """The log deviations, if the head has any, then each layer's weights and biases."""
        weights: list[Any] = [parameter for module in self.net for parameter in module._parameters.values()]
        return weights if self.log_std is None else [self.log_std, *weights]

    def actor(self, arrays: Sequence[np.ndarray] | None = None) -> Actor:
        """The network in numpy.

        :param arrays: stand-ins for `actor_parameters`, each with a leading axis, to run one network for each row.
        """
        per_row = arrays is not None
        arrays = arrays or [host_array(parameter) for parameter in self.actor_parameters()]
        log_std = arrays[0] if self.head.n_log_stds else None
        layers, activation = as_layers(arrays if log_std is None else arrays[1:]), self.activation

        def act(features: np.ndarray) -> np.ndarray:
            outputs = run_layers(features[:, None] if per_row else features, layers, activation)
            outputs = outputs[:, 0] if per_row else outputs
            if log_std is None:
                return outputs
            return np.concatenate([outputs, log_std if per_row else log_std[None].repeat(len(outputs), 0)], 1)

        return act

    def outputs_from(self, features: th.Tensor) -> th.Tensor:
        outputs = self.net(features)
        return outputs if self.log_std is None else th.cat([outputs, self.log_std.expand_as(outputs)], 1)

    def outputs(self, observations: PyTorchObs) -> th.Tensor:
        rows = flatten(observations, self.observation_space, th)
        return self.outputs_from(rows.float() * self.input_scale if self.normalizer is None else self.normalizer(rows))
