"""The losses of MADDPG (Lowe et al., 2017), with the twin critics and target smoothing of TD3 (Fujimoto et al., 2018).

Q-values are (critics, n, values): one value for each agent, or one for a team. `present` is (n, values), false where
a value's agents are absent, or None if none is.
"""

import numpy as np
import torch as th


def td_targets(rewards: np.ndarray, discounts: np.ndarray, next_q_values: np.ndarray, pessimism: float) -> np.ndarray:
    """y = r + gamma^k Q'(x', a'), where Q' lies between the mean and the lowest of the critics' estimates.

    :param rewards: (n, values), the discounted sums of k rewards.
    :param discounts: (n, values or 1), gamma^k, or 0 after a termination.
    :param next_q_values: the target critics', for the target actors' actions.
    :param pessimism: 1 takes the lowest. That offsets overestimates, but also steers away from what is little tried.
    """
    mean, lowest = next_q_values.sum(0) / len(next_q_values), next_q_values.min(0)
    return rewards + discounts * (mean + pessimism * (lowest - mean))


def critic_loss(q_values: th.Tensor, targets: th.Tensor, present: th.Tensor | None = None) -> th.Tensor:
    """L = E[(Q_i(x, a_1, ..., a_N) - y_i)^2], equation 6 of the paper.

    :param q_values: of the stored actions.
    :param targets: (n, values).
    :param present: the values that count.
    """
    if present is not None:
        q_values, targets = q_values * present, targets * present
    return th.nn.functional.mse_loss(q_values, targets.expand_as(q_values))


def actor_loss(
    q_values: th.Tensor, outputs: th.Tensor, saturation_penalty: float, present: th.Tensor | None = None
) -> th.Tensor:
    """L = E[-Q_i(x, mu_1(o_1), ..., mu_N(o_N)) + penalty |u_i|^2], whose gradient is equation 5 of the paper.

    :param q_values: of the actors' own actions, each with a gradient through its own agents' actions only.
    :param outputs: u, (n, agents, size), before tanh or softmax; 0 for an absent agent. A team pays for them all.
    :param saturation_penalty: keeps the outputs from drifting to where tanh and softmax have no slope.
    :param present: the values that count.
    """
    _, n, n_values = q_values.shape
    q_values = q_values if present is None else q_values * present
    return saturation_penalty / (n * n_values) * outputs.square().sum() - q_values.mean()


def own_action_only(actions: th.Tensor, owns: th.Tensor) -> th.Tensor:
    """(n, agents, size) -> a copy for each value, in which only the actions of the agents that own it have a gradient.

    An agent raises its value by what it does itself. It does not get to move its opponent.

    :param actions: the actors'.
    :param owns: (values, agents).
    """
    return th.where(owns[:, None, :, None], actions, actions.detach())
