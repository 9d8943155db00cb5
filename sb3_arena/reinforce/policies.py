"""REINFORCE's general policy, and what any of its policies must offer."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_arena.common.checks import check_number
from sb3_arena.common.encoding import saved_as
from sb3_arena.common.networks import make_mlp
from sb3_arena.common.normalizer import Normalizer
from sb3_arena.common.policies import DensePolicy, StochasticPolicy
from sb3_arena.reinforce.adam import Adam


class ReinforcePolicy(StochasticPolicy):
    """A stochastic policy with a value estimate and an optimiser."""

    #: REINFORCE's settings wherever the user gives none.
    defaults: ClassVar[dict[str, Any]]
    #: Values are learned in standardised units, so that one learning rate suits rewards of any size.
    return_normalizer: Normalizer
    #: About how many multiplications torch makes to evaluate one observation.
    work_per_row: int

    def evaluate(self, features: np.ndarray) -> tuple[th.Tensor, th.Tensor]:
        """Features -> the head's outputs (n, outputs) and standardised values (n,), with gradients."""
        raise NotImplementedError

    def values(self, features: np.ndarray) -> th.Tensor:
        """The second half of `evaluate`."""
        return self.evaluate(features)[1]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "lr_schedule": self._dummy_schedule}


@saved_as("REINFORCE MlpPolicy")
class MlpPolicy(ReinforcePolicy, DensePolicy):
    """One network for the actions, and one of the same shape with ReLUs for the value.

    :param value_lr_scale: how much faster the value learns. A value that lags misleads the policy.

    See `DensePolicy` for the other arguments.
    """

    defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": 0.007,
        "gamma": 0.99,
        "n_episodes": 1,
        "episode_decay": 0.93,
        "min_weight": 0.01,
        "clip_range": 0.4,
        "gae_lambda": 0.93,
        "ent_coef": 0.0,
        "vf_coef": 0.5,
        "batch_size": None,
        "split_at_rewards": False,
    }

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: Sequence[int] = (64,),
        activation_fn: type[nn.Module] = nn.Tanh,
        normalize_observations: bool = True,
        log_std_init: float = -0.5,
        value_lr_scale: float = 3.0,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, net_arch, activation_fn, normalize_observations, log_std_init)
        check_number("value_lr_scale", value_lr_scale, least=0)
        self.value_net = make_mlp([self.n_inputs, *net_arch, 1], nn.ReLU)
        self.return_normalizer = Normalizer(1)
        self.work_per_row = sum(parameter.numel() for parameter in self.parameters())
        # Every action starts equally likely, and every state starts at the average value.
        for parameter in (*self.net[-1].parameters(), *self.value_net[-1].parameters()):
            nn.init.zeros_(parameter)
        options: dict[str, Any] = {}
        if optimizer_class is th.optim.Adam:
            # Little momentum: the gradient turns with each new episode.
            optimizer_class, options = Adam, {"fused": True, "betas": (0.7, 0.999)}
        options.update(optimizer_kwargs or {}, lr=lr_schedule(1))
        value_group: dict[str, Any] = {"params": list(self.value_net.parameters()), "lr_scale": value_lr_scale}
        self.optimizer = optimizer_class([{"params": self.actor_parameters()}, value_group], **options)

    def observe(self, rows: np.ndarray) -> None:
        """Also cancel, in the first biases, the move of the inputs' mean.

        Otherwise a policy that drifts moves the mean, which moves its idea of the centre, and it drifts further.
        """
        if self.normalizer is None or not self.normalizer.n_rows:
            return super().observe(rows)
        old_mean = self.normalizer.moments()[0].copy()
        super().observe(rows)
        shift = th.from_numpy(self.normalizer.standardize(old_mean[None])[0]).to(self.device)
        first_layers: tuple[Any, ...] = self.net[0], self.value_net[0]
        for layer in first_layers:
            layer.bias.data -= layer.weight.data @ shift

    def evaluate(self, features: np.ndarray) -> tuple[th.Tensor, th.Tensor]:
        inputs = th.from_numpy(features).to(self.device)
        return self.outputs_from(inputs), self.value_net(inputs).squeeze(1)

    def values(self, features: np.ndarray) -> th.Tensor:
        if type(self).evaluate is not MlpPolicy.evaluate:  # A subclass may take its values from elsewhere.
            return super().values(features)
        return self.value_net(th.from_numpy(features).to(self.device)).squeeze(1)


#: Dict observations are flattened side by side, so the same network serves.
MultiInputPolicy = MlpPolicy
