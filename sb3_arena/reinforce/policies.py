"""REINFORCE's general policy, and what any of its policies must offer."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_arena.common.checks import check_number
from sb3_arena.common.encoding import saved_as
from sb3_arena.common.features import count_one_hots
from sb3_arena.common.heads import UNBOUNDED_FROM
from sb3_arena.common.normalizer import SQUARES, Normalizer
from sb3_arena.networks.adam import make_optimizer
from sb3_arena.networks.layers import in_pieces
from sb3_arena.networks.mlp import Mlp, NetArch, hidden_sizes
from sb3_arena.networks.policies import DensePolicy, StochasticPolicy

#: The settings that turn off all that `MlpPolicy` adds to make one set of defaults suit any env.
TEXTBOOK = {
    "batch_size": None,
    "steps_growth": 0.0,
    "target_kl": math.inf,
    "normalize_advantage": False,
    "logit_coef": 0.0,
    "search_after": 0,
    "gamma_within_limit": False,
    "alive_bonus_share": 0.0,
    "novelty_coef": 0.0,
}


class ReinforcePolicy(StochasticPolicy):
    """A stochastic policy with a value estimate, which a subclass may replace in `values_from` or `predict_values`."""

    #: REINFORCE's settings wherever the user gives none.
    defaults: ClassVar[dict[str, Any]]
    #: About how many multiplications it takes to evaluate one observation.
    work_per_row: int
    #: What an Atari env is wrapped in for this policy, if anything.
    atari_wrapper: ClassVar[Any] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: Values are learned in standardised units, so that one learning rate suits rewards of any size.
        self.return_normalizer = Normalizer(1)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "lr_schedule": self._dummy_schedule}

    def make_optimizer(self, learning_rate: float) -> th.optim.Optimizer:
        """Called once the policy is whole, so that it covers the layers that a subclass adds.

        A group's `lr_scale`, if it has one, multiplies the learning rate; `is_value` exempts it from `target_kl`.
        """
        raise NotImplementedError

    def returns_have_varied(self) -> bool:
        """By more than rounding."""
        mean, std = self.return_normalizer.moments()
        return bool(self.return_normalizer.statistics[SQUARES] > 0 and std > 1e-6 * abs(mean))

    def draw_at_random(self, rng: np.random.Generator) -> None:
        """Become another policy, one that acts decidedly on what it sees. A policy that cannot stays as it is."""

    def values_from(self, features: th.Tensor) -> th.Tensor:
        """Features -> values (n, 1), in standard deviations from the mean return."""
        raise NotImplementedError

    def predict_values(self, observations: PyTorchObs) -> th.Tensor:
        """The value (n, 1) of each observation, in units of reward."""
        mean, std = map(np.ndarray.item, self.return_normalizer.moments())
        return mean + std * self.values_from(self._value_features(observations))

    def _value_features(self, observations: PyTorchObs) -> th.Tensor:
        """What `values_from` reads."""
        return self.extract_features(observations)

    def _value_features_of_rows(self, rows: np.ndarray, features: th.Tensor | None = None) -> th.Tensor:
        """The same for stored rows, whose `features` may be at hand."""
        return self._features(rows) if features is None else features

    def evaluate_actions(
        self, observations: PyTorchObs, actions: th.Tensor, action_masks: Any = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        """As in SB3: the values (n, 1), and the log-probabilities and entropies (n,)."""
        outputs = self._masked(self.played_outputs(observations), observations, action_masks)
        distribution = self.head.to_distribution(outputs)
        indices = actions.reshape(len(outputs), -1) - th.as_tensor(getattr(self.action_space, "start", 0)).reshape(-1)
        log_probs = distribution.log_prob(indices.reshape(distribution.mode().shape).float())
        return self.predict_values(observations), log_probs, distribution.entropy()

    def _stock_features(self, rows: np.ndarray) -> th.Tensor:
        raise NotImplementedError

    def evaluate(self, rows: np.ndarray) -> tuple[th.Tensor, th.Tensor]:
        """Stored rows -> the head's outputs (n, outputs) and standardised values (n,), with gradients."""
        if self.overrides("outputs", "get_distribution", "predict_values"):
            observations = self.observations(rows)
            mean, std = map(np.ndarray.item, self.return_normalizer.moments())
            return self.played_outputs(observations), (self.predict_values(observations).reshape(-1) - mean) / std
        features = self._features(rows)
        return self.outputs_from(features), self.values_from(self._value_features_of_rows(rows, features)).reshape(-1)

    def _features(self, rows: np.ndarray) -> th.Tensor:
        return self._stock_features(rows) if self.is_stock else self.extract_features(self.observations(rows))

    @th.no_grad()
    def values(self, rows: np.ndarray) -> np.ndarray:
        """Stored rows -> `predict_values`, as an array (n,)."""
        is_replaced = self.overrides("predict_values", "evaluate")

        def standardised(piece: np.ndarray) -> np.ndarray:
            values = self.evaluate(piece)[1] if is_replaced else self.values_from(self._value_features_of_rows(piece))
            return values.numpy(force=True).reshape(-1)

        mean, std = self.return_normalizer.moments()
        return mean + std * in_pieces(standardised, rows)


@saved_as("REINFORCE MlpPolicy")
class MlpPolicy(ReinforcePolicy, DensePolicy):
    """One network for the actions, and one with ReLUs for the value. They share the features extractor, if any.

    :param net_arch: the hidden layers of both, or `dict(pi=[...], vf=[...])`.
    :param log_std_init: None spreads noise of length 1 over an action's values, or over two if it has only one.
    :param value_lr_scale: multiplies the value network's learning rate.
    :param search_std: the size of the last layer's weights in a policy that REINFORCE's `search_after` draws.
    :param optimizer_class: any of torch's optimisers.
    :param optimizer_kwargs: its arguments. For Adam, `betas` is (0.7, 0.999): the gradient turns with each new episode.

    See `DensePolicy` for the other arguments.
    """

    network_names = ("pi", "vf")
    defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": 0.004,
        "gamma": 0.99,
        "n_episodes": 1,
        "episode_decay": 0.8,
        "min_weight": 0.05,
        "clip_range": 0.3,
        "gae_lambda": "auto",
        "ent_coef": 0.0,
        "vf_coef": 0.5,
        "batch_size": 256,
        "split_at_rewards": False,
        "steps_growth": 0.6,
        "target_kl": 0.035,
        "normalize_advantage": True,
        "logit_coef": 0.003,
        "search_after": 1000,
        "gamma_within_limit": True,
        "alive_bonus_share": 0.9,
        "novelty_coef": 0.15,
    }

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: NetArch = (64, 64),
        activation_fn: type[nn.Module] = nn.Tanh,
        normalize_observations: bool | None = None,
        log_std_init: float | None = None,
        value_lr_scale: float = 0.5,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        unbounded_from: float = UNBOUNDED_FROM,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        search_std: float = 4.0,
    ) -> None:
        if log_std_init is None:
            log_std_init = -math.log(max(spaces.flatdim(action_space), 2)) / 2
        super().__init__(
            observation_space,
            action_space,
            net_arch,
            activation_fn,
            normalize_observations,
            log_std_init,
            unbounded_from,
            features_extractor_class,
            features_extractor_kwargs,
            normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        check_number("value_lr_scale", value_lr_scale, least=0)
        check_number("search_std", search_std, least=0)
        self.value_lr_scale, self.search_std = value_lr_scale, search_std
        self.value_net: nn.Module = Mlp([self.n_inputs, *hidden_sizes(net_arch, "pi", "vf")[1], 1], nn.ReLU)
        self.work_per_row = sum(parameter.numel() for parameter in self.parameters())
        n_one_hots = 0 if self.normalizer or self.features_extractor else count_one_hots(observation_space)
        for layers in list[Any]([self.net, self.value_net]):
            if n_one_hots:  # Only that many inputs add to a hidden unit, however many there are.
                layers[0].weight.data *= (self.n_inputs / n_one_hots) ** 0.5
            # Every action starts equally likely, and every state starts at the average value.
            for parameter in layers[-1].parameters():
                nn.init.zeros_(parameter)

    def make_optimizer(self, learning_rate: float) -> th.optim.Optimizer:
        for_value = dict.fromkeys(self.value_net.parameters())
        others = [parameter for parameter in self.parameters() if parameter not in for_value]
        groups = [{"params": others}, {"params": list(for_value), "lr_scale": self.value_lr_scale, "is_value": True}]
        options = {"betas": (0.7, 0.999)} if self.optimizer_class is th.optim.Adam else {}
        return make_optimizer(self.optimizer_class, groups, learning_rate, {**options, **self.optimizer_kwargs})

    def values_from(self, features: th.Tensor) -> th.Tensor:
        return self.value_net(features)

    def draw_at_random(self, rng: np.random.Generator) -> None:
        if isinstance(self.net, Mlp):
            weights = self.net.linear_layers()[-1].weight.detach()
            weights.copy_(th.from_numpy(rng.normal(0, self.search_std / weights.shape[1] ** 0.5, weights.shape)))

    def _stock_features(self, rows: np.ndarray) -> th.Tensor:
        return th.as_tensor(self.features(rows), device=self.device)

    def observe(self, rows: np.ndarray) -> None:
        """Also cancel, in the first biases, the move of the inputs' mean.

        Otherwise a policy that drifts moves the mean, which moves its idea of the centre, and it drifts further.
        """
        if self.normalizer is None or not self.normalizer.n_rows or self.overrides("extract_features"):
            return super().observe(rows)
        old_mean = self.normalizer.moments()[0].copy()
        super().observe(rows)
        shift = th.as_tensor(self.normalizer.standardize(old_mean[None])[0], device=self.device)
        for network in self.net, self.value_net:
            if isinstance(network, Mlp) and isinstance(first := network[0], nn.Linear):
                first.bias.data -= first.weight.data @ shift


@saved_as("REINFORCE CnnPolicy")
class CnnPolicy(MlpPolicy):
    """SB3's `NatureCNN` on images, with the actions and the value read straight from its features."""

    # Pictures are large to store and slow to learn from, so fewer are replayed.
    defaults: ClassVar[dict[str, Any]] = {**MlpPolicy.defaults, "learning_rate": 5e-4, "episode_decay": 0.7}

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: NetArch = (),
        features_extractor_class: type[BaseFeaturesExtractor] = NatureCNN,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch,
            features_extractor_class=features_extractor_class,
            **kwargs,
        )


#: Dict observations are flattened side by side, so the same network serves.
MultiInputPolicy = MlpPolicy
