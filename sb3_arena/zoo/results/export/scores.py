"""What any single-agent policy makes of observations, in one form and in torch.

That form is two tensors of (batch, values): one for the deterministic action and one for a sampled one. A value is a
continuous action in the env's own units, or a score for one option of a discrete choice, the highest winning. So a mask
can still be applied afterwards.
"""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy

from sb3_arena.common.heads import Bernoulli, Gaussian
from sb3_arena.networks.policies import StochasticPolicy
from sb3_arena.zoo.results.export.onnx_graph import within_bounds

Scores = tuple[th.Tensor, th.Tensor]


def action_scores(policy: BasePolicy, observations: Any) -> Scores:
    """For the deterministic action and for a sampled one. They are the same where noise only serves to explore."""
    if isinstance(policy, StochasticPolicy):
        return _from_head(policy, policy.played_outputs(observations))
    if isinstance(policy, SACPolicy):
        means, log_stds, extras = policy.actor.get_action_dist_params(observations)
        return _from_normal(policy, means, _std(policy.actor, means, log_stds, extras.get("latent_sde")))
    if hasattr(policy, "mlp_extractor"):  # PPO, A2C and MaskablePPO
        return _from_actor_critic(policy, observations)
    if isinstance(policy, DQNPolicy):
        return (policy.q_net(observations),) * 2
    if isinstance(policy.action_space, spaces.Box):  # TD3 and DDPG
        return (within_bounds(policy._predict(observations, deterministic=True), policy),) * 2
    raise ValueError(
        f"There is no Unity export for a {type(policy).__name__} with discrete actions. "
        "Train with ppo, a2c, dqn, ppo_mask, cem, reinforce or maddpg, or export with --format onnx."
    )


def _from_head(policy: StochasticPolicy, outputs: th.Tensor) -> Scores:
    head, n = policy.head, policy.head.n_outputs
    if not isinstance(head, Gaussian):
        return _from_logits(_against_zero(outputs) if isinstance(head, Bernoulli) else outputs)
    means, stds = outputs[:, :n], outputs[:, n : 2 * n].exp()
    best, drawn = (head.to_action(each, th).reshape(-1, n) for each in (means, means + stds * th.randn_like(means)))
    return best.float(), drawn.float()


def _from_actor_critic(policy: Any, observations: Any) -> Scores:
    features = BasePolicy.extract_features(policy, observations, policy.pi_features_extractor)
    hidden = policy.mlp_extractor.forward_actor(features)
    outputs = policy.action_net(hidden)
    if isinstance(policy.action_space, spaces.Box):
        return _from_normal(policy, outputs, _std(policy, outputs, policy.log_std, hidden))
    # MaskablePPO has two logits for each yes-or-no choice, and the others have one.
    has_one = policy.action_net.out_features == spaces.flatdim(policy.action_space)
    is_binary = isinstance(policy.action_space, spaces.MultiBinary)
    return _from_logits(_against_zero(outputs) if is_binary and has_one else outputs)


def _std(actor: Any, means: th.Tensor, log_stds: th.Tensor, hidden: th.Tensor | None) -> th.Tensor:
    if actor.use_sde:
        return actor.action_dist.proba_distribution(means, log_stds, hidden).distribution.stddev
    return log_stds.exp()


def _from_normal(policy: BasePolicy, means: th.Tensor, stds: th.Tensor) -> Scores:
    def action(values: th.Tensor) -> th.Tensor:
        return within_bounds(values.tanh() if policy.squash_output else values, policy)

    return action(means), action(means + stds * th.randn_like(means))


def _against_zero(logits: th.Tensor) -> th.Tensor:
    """A logit for each yes -> a pair of logits, for no and for yes."""
    return (logits.unsqueeze(2) * th.tensor([0.0, 1.0])).flatten(1)


def _from_logits(logits: th.Tensor) -> Scores:
    # The largest logit after Gumbel noise is an exact sample of the softmax. An infinite draw would beat a mask.
    return logits, logits - (-th.rand_like(logits).clamp(1e-10, 1 - 1e-7).log()).log()
