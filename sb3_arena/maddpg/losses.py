"""The losses of MADDPG (Lowe et al., 2017), with the twin critics and target smoothing of TD3 (Fujimoto et al., 2018).

Q-values are (critics, n, values): one value for each agent, or one for a team.
"""

import numpy as np
import torch as th


def td_targets(rewards: np.ndarray, discounts: np.ndarray, next_q_values: np.ndarray, pessimism: float) -> np.ndarray:
    """y = r + gamma^k Q'(x', a'), where Q' lies between the mean and the lowest of the critics' estimates.

    :param rewards: (n, values), the discounted sums of k rewards.
    :param discounts: (n,), gamma^k, or 0 after a termination.
    :param next_q_values: the target critics', for the target actors' actions.
    :param pessimism: 1 takes the lowest. That offsets overestimates, but also steers away from what is little tried.
    """
    mean, lowest = next_q_values.sum(0) / len(next_q_values), next_q_values.min(0)
    return rewards + discounts[:, None] * (mean + pessimism * (lowest - mean))


def critic_loss(q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """L = E[(Q_i(x, a_1, ..., a_N) - y_i)^2], equation 6 of the paper.

    :param q_values: of the stored actions.
    :param targets: (n, values).
    """
    return th.nn.functional.mse_loss(q_values, targets.expand_as(q_values))


def actor_loss(q_values: th.Tensor, outputs: th.Tensor, saturation_penalty: float) -> th.Tensor:
    """L = E[-Q_i(x, mu_1(o_1), ..., mu_N(o_N)) + penalty |u_i|^2], whose gradient is equation 5 of the paper.

    :param q_values: of the actors' own actions, as `own_action_only` lets the gradient through.
    :param outputs: u, (n, agents, action values), before tanh. A team pays for those of all its agents.
    :param saturation_penalty: keeps the outputs from drifting to where tanh has no slope.
    """
    _, n, n_values = q_values.shape
    return saturation_penalty / (n * n_values) * outputs.square().sum() - q_values.mean()


def own_action_only(actions: th.Tensor) -> th.Tensor:
    """(n, agents, action values) -> a copy for each agent, in which only that agent's action has a gradient.

    An agent raises its value by what it does itself. It does not get to move its opponent.
    """
    is_own = th.eye(actions.shape[1], dtype=th.bool, device=actions.device)[:, None, :, None]
    return th.where(is_own, actions, actions.detach())
