"""The two losses of DDPG, and their gradients. Features and actions are (n, agents, values)."""

from sb3_arena.maddpg.networks import Array, library
from sb3_arena.maddpg.policies import MlpPolicy


def bellman_targets(policy: MlpPolicy, rewards: Array, discounts: Array, next_features: Array) -> Array:
    """Rewards (n, agents) and discounts (n,) -> what the critics should output."""
    next_actions = policy.act(next_features, target=True)
    next_values = policy.critic_target.forward(policy.by_critic(next_features), policy.by_critic(next_actions))
    rewards = (rewards.sum(1)[:, None] if policy.team_reward else rewards)[..., None]
    discounts = discounts[:, None, None]
    match policy.critic_kind:
        case "central":
            return rewards[None, ..., 0] + discounts[None, ..., 0] * next_values
        case "per_agent":
            return rewards.swapaxes(0, 1) + discounts.swapaxes(0, 1) * next_values
        case _:
            return policy.by_actor(rewards + discounts * policy.by_match(next_values))


def critic_gradient(policy: MlpPolicy, features: Array, actions: Array, targets: Array) -> tuple[float, Array]:
    """The mean squared error of the critics' outputs, and its gradient."""
    trace = policy.critic.trace(policy.by_critic(features), policy.by_critic(actions))
    errors = trace[-1] - targets
    share = 1 / len(errors.ravel())
    return float((errors * errors).sum()) * share, policy.critic.weight_gradient(trace, errors * (2 * share))


def actor_gradient(policy: MlpPolicy, features: Array, saturation_penalty: float) -> tuple[float, Array]:
    """The mean value of the actors' actions, and the gradient that raises it when descended.

    An agent climbs its own value, through its own action only: it does not get to move its opponent.
    The penalty is on the squared outputs before tanh, which would otherwise drift to where tanh has no slope.
    """
    xp, n, n_agents = library(features), len(features), policy.n_agents
    actor_trace = policy.actor.trace(policy.by_actor(features))
    actions = xp.tanh(actor_trace[-1])
    critic_trace = policy.critic.trace(policy.by_critic(features), policy.by_critic(policy.by_match(actions)))
    values = critic_trace[-1]

    # One backward pass for each value, side by side.
    picks = xp.ones_like(values)
    if values.shape[-1] > 1:
        picks = picks * xp.eye(n_agents, dtype=values.dtype, device=values.device)[:, None]
    slopes = policy.critic.joining_gradient(critic_trace, picks)
    if policy.critic_kind != "local":
        slopes = slopes.reshape(len(picks), n, n_agents, -1)
        slopes = policy.by_actor(slopes[0] if len(slopes) == 1 else slopes.diagonal(0, 0, 2).mT)

    at_outputs = 2 * saturation_penalty * actor_trace[-1] - slopes * (1 - actions * actions)
    return float(values.sum()) / len(values.ravel()), policy.actor.weight_gradient(
        actor_trace, at_outputs / (n * n_agents)
    )
