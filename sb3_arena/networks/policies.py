"""What all our policies share, and the stochastic policy of CEM and REINFORCE.

In torch:  observations -> `extract_features` -> `outputs_from` -> the head -> an action.
In numpy:  observations -> `rows` -> `actor()` -> the head -> an action.

The torch line is the truth. `actor()` takes a shortcut only where that computes the same.
"""

import inspect
import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_arena.common.checks import check_array_size, check_finite, check_flag, check_number
from sb3_arena.common.features import as_batch, check_observation_space, count_one_hots, flatten, unflatten
from sb3_arena.common.heads import UNBOUNDED_FROM, Head, make_head
from sb3_arena.common.masks import as_masks, observed_masks
from sb3_arena.common.normalizer import Normalizer
from sb3_arena.common.signatures import default_arguments, is_ours
from sb3_arena.networks.layers import Function, in_numpy, in_pieces
from sb3_arena.networks.mlp import Mlp, NetArch, hidden_sizes


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    check_observation_space(observation_space)
    make_head(action_space)


class ArenaPolicy(BasePolicy):
    """What all our policies change in SB3's. Each keeps its constructor's arguments as attributes of the same name.

    The algorithm supplies the first arguments. The rest come from its `policy_kwargs`.

    :param observation_space: the env's.
    :param action_space: the env's.
    :param lr_schedule: the learning rate as a function of the progress remaining, if the policy has an optimiser.
    """

    def overrides(self, *method_names: str) -> bool:
        """Whether a user's own code has replaced any of these methods."""
        return not all(is_ours(getattr(self, name)) for name in method_names)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        parameters = inspect.signature(type(self)).parameters
        names = "observation_space", "action_space", *parameters, *default_arguments(type(self))
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        shape = self.observation_space.shape
        if self.features_extractor_class is NatureCNN and not (shape and len(shape) == 3 and min(shape[1:]) >= 36):
            raise ValueError(
                f"CnnPolicy needs images of at least 36 by 36, not {self.observation_space}. "
                "Use MlpPolicy, which flattens them, or a features extractor of your own."
            )
        return super().make_features_extractor()

    def load_from_vector(self, vector: np.ndarray) -> None:
        """Copy in place. SB3's version would share memory with `vector`."""
        parameters = list(self.parameters())
        pieces = th.as_tensor(vector).split([parameter.numel() for parameter in parameters])
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.data.copy_(piece.view_as(parameter))


class StochasticPolicy(ArenaPolicy):
    """A distribution over actions.

    A subclass may replace `extract_features`, `outputs_from`, `outputs` or `get_distribution`, or any layer. What it
    computes is then what is played, trained and exported.
    """

    head: Head
    normalizer: Normalizer | None

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, **kwargs: Any) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        for name in "forward", "_predict", "evaluate_actions":
            if hasattr(self, name) and self.overrides(name):
                raise ValueError(
                    f"{type(self).__name__} overrides {name}(), which training does not go through. "
                    "Override outputs() or get_distribution(): all playing and training derives from those."
                )
        # Apart from the algorithm's generator, so that evaluating a model never changes how it trains.
        self.rng = np.random.default_rng(int(th.randint(2**62, ())))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "normalizer":  # Looking up a submodule takes torch as long as standardising a row takes us.
            vars(self)[name] = value

    def extract_features(self, observations: PyTorchObs) -> th.Tensor:  # type: ignore[override]
        """A batch of observations -> what the last layers read."""
        raise NotImplementedError

    def outputs_from(self, features: th.Tensor) -> th.Tensor:
        """Features -> logits, or for Box actions the means and then the log standard deviations."""
        raise NotImplementedError

    def outputs(self, observations: PyTorchObs) -> th.Tensor:
        return self.outputs_from(self.extract_features(observations))

    def get_distribution(self, observations: PyTorchObs, action_masks: Any = None) -> Distribution:
        """SB3's distribution object, over indices for discrete actions and before clipping for a Box."""
        return self.head.to_distribution(self._masked(self.outputs(observations), observations, action_masks))

    def played_outputs(self, observations: PyTorchObs) -> th.Tensor:
        """`outputs`, as a subclass's `get_distribution` has them."""
        if self.overrides("get_distribution"):
            return self.head.from_distribution(self.get_distribution(observations))
        return self.outputs(observations)

    def _masked(self, outputs: th.Tensor, observations: PyTorchObs, masks: Any) -> th.Tensor:
        if masks is None:
            masks = observed_masks(observations, self.head.mask_size)
        elif isinstance(masks, th.Tensor):
            masks = masks.reshape(-1, self.head.mask_size) != 0
        else:
            masks = th.as_tensor(as_masks(masks, len(outputs), self.head.mask_size), device=outputs.device)
        return self.head.masked(outputs, masks, th)

    @th.no_grad()
    def forward(self, observations: PyTorchObs, action_masks: Any = None) -> th.Tensor:
        """Observations -> deterministic actions, wholly in torch, for export."""
        outputs = self._masked(self.played_outputs(observations), observations, action_masks)
        return self.head.to_action(self.head.mode(outputs, th), th)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        if deterministic:
            return self(observation)
        outputs = self._masked(self.played_outputs(observation), observation, None).numpy(force=True)
        return th.as_tensor(self.head.to_action(self.head.sample(outputs, self.rng)), device=self.device)

    def rows(self, observations: Any) -> np.ndarray:
        """A batch of observations -> one row each, unscaled, which is the form to store them in."""
        return flatten(observations, self.observation_space)

    def observations(self, rows: np.ndarray) -> PyTorchObs:
        """Undo `rows`, into tensors."""
        return obs_as_tensor(unflatten(rows, self.observation_space), self.device)

    def observe(self, rows: np.ndarray) -> None:
        """Take rows met in training into the normaliser's statistics."""
        if (normalizer := self.normalizer) is not None:
            normalizer.update(rows)
        elif rows.dtype.kind == "f":
            check_finite("the env's observations", rows)

    @property
    def is_stock(self) -> bool:
        """Whether the way from observations to outputs is ours, so that it can be taken in numpy."""
        return not self.overrides("extract_features", "outputs_from", "outputs", "get_distribution")

    def actor(self) -> Function:
        """Rows -> the head's outputs, in numpy and before any mask. Ask again after the weights change."""
        if self.is_stock:
            return self._stock_actor()
        return th.no_grad()(lambda rows: self.played_outputs(self.observations(rows)).numpy(force=True))

    def _stock_actor(self) -> Function:
        raise NotImplementedError

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's. `action_masks` is true where a choice is allowed; by default the observation's `action_mask`."""
        if self.training:
            self.set_training_mode(False)
        (observations, was_batch), head = as_batch(observation, self.observation_space), self.head
        outputs = in_pieces(self.actor(), self.rows(observations))
        if not math.isfinite(largest := outputs.max()):  # Minus infinity is a subclass's way to forbid a choice.
            check_finite("predict()'s observation, or the policy's weights", largest)
        if action_masks is None:
            outputs = head.masked(outputs, observed_masks(observations, head.mask_size))
        else:
            outputs = head.masked(outputs, as_masks(action_masks, len(outputs), head.mask_size))
        actions = head.to_action(head.mode(outputs) if deterministic else head.sample(outputs, self.rng))
        return (actions if was_batch else actions.squeeze(0)), state


class DensePolicy(StochasticPolicy):
    """A multilayer perceptron on standardised observations, or on what a features extractor makes of them.

    :param net_arch: the size of each hidden layer.
    :param activation_fn: the class of the hidden layers' activation.
    :param normalize_observations: standardise each input by the running mean and standard deviation seen in training.
        None does so unless the observation is all discrete or goes to a features extractor.
    :param log_std_init: for Box actions, the log of the first standard deviation, where the bounds are -1 and 1.
    :param unbounded_from: Box actions whose bounds lie at least this far from their middle count as unbounded.
    :param features_extractor_class: one of SB3's or your own. It gets observations as in SB3, not standardised.
    :param features_extractor_kwargs: its arguments.
    :param normalize_images: divide images by 255.
    """

    #: The entries that `net_arch` may have. The first is for `net`.
    network_names: tuple[str, ...] = ("pi",)

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: NetArch,
        activation_fn: type[nn.Module],
        normalize_observations: bool | None,
        log_std_init: float,
        unbounded_from: float = UNBOUNDED_FROM,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class=features_extractor_class,
            features_extractor_kwargs=dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            **kwargs,
        )
        check_number("log_std_init", log_std_init)
        if unbounded_from != np.inf:
            check_number("unbounded_from", unbounded_from, above=0)
        self.net_arch, self.activation_fn, self.unbounded_from = net_arch, activation_fn, unbounded_from
        self.normalize_observations, self.log_std_init = normalize_observations, log_std_init
        if features_extractor_class is not FlattenExtractor or features_extractor_kwargs:
            self.features_extractor = self.make_features_extractor()
        extractor = self.features_extractor
        self.n_inputs = spaces.flatdim(observation_space) if extractor is None else extractor.features_dim
        check_array_size("The observation's size x 4 statistics", self.n_inputs, 4)
        if normalize_observations is None:
            # Standardising would blow up the one-hot values that are seldom seen.
            normalize_observations = extractor is None and not count_one_hots(observation_space)
        check_flag("normalize_observations", normalize_observations)
        if normalize_observations and extractor is not None:
            raise ValueError("A features extractor reads raw observations. Leave normalize_observations out.")
        self.normalizer = Normalizer(self.n_inputs) if normalize_observations else None
        self.input_scale = 1 / 255 if normalize_images and is_image_space(observation_space) else 1.0
        self.head = make_head(action_space, unbounded_from)
        sizes = hidden_sizes(net_arch, *self.network_names)[0]
        self.net: nn.Module = Mlp([self.n_inputs, *sizes, self.head.n_outputs], activation_fn)
        n_log_stds = self.head.n_log_stds
        self.log_std = nn.Parameter(th.full((n_log_stds,), float(log_std_init))) if n_log_stds else None

    def extract_features(self, observations: PyTorchObs) -> th.Tensor:  # type: ignore[override]
        if self.features_extractor is not None:
            return BasePolicy.extract_features(self, observations, self.features_extractor)
        rows = flatten(observations, self.observation_space, th)
        return rows.float() * self.input_scale if self.normalizer is None else self.normalizer(rows)

    def outputs_from(self, features: th.Tensor) -> th.Tensor:
        outputs, log_std = self.net(features), self.log_std
        return outputs if log_std is None else th.cat([outputs, log_std.expand_as(outputs)], 1)

    @property
    def is_stock(self) -> bool:
        return self.features_extractor is None and super().is_stock

    def features(self, rows: np.ndarray) -> np.ndarray:
        """`extract_features` of a stock policy, in numpy."""
        if (normalizer := self.normalizer) is None:
            return np.multiply(rows, self.input_scale, dtype=np.float32)
        return normalizer.standardize(rows)

    def _stock_actor(self) -> Function:
        net, features = in_numpy(self.net), self.features
        if not self.head.n_log_stds:
            return lambda rows: net(features(rows))
        log_stds = self.log_std.numpy(force=True)[None]  # type: ignore[union-attr]
        return lambda rows: np.concatenate([net(features(rows)), log_stds.repeat(len(rows), 0)], 1)
