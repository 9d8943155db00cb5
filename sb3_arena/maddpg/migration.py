"""Older models. In format 1 each network was one flat vector, with an Adam of its own. Format 2 had no roster."""

import math
from dataclasses import replace
from typing import Any

import torch as th
from torch import nn

from sb3_arena.common.checks import limited_weights
from sb3_arena.common.multi_agent import implied_roster
from sb3_arena.common.roster import Roster
from sb3_arena.common.signatures import default_arguments

#: What was fixed then, or a default that the file does not hold.
_SETTINGS = {
    "opening_steps": 70,
    "saturation_half_life": 700,
    "target_policy_noise": 0.0,
    "averaging_updates": None,
    "decay_after": None,
    "center_rewards": False,
}
_POLICY_DEFAULTS = {
    "net_arch": (128, 128),
    "action_layer": 1,
    "n_critics": 1,
    "layer_norm": False,
    "unbounded_from": math.inf,
    "max_image_values": None,
}


def upgrade_format_2(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
    """Turn what a file of format 2 holds into today's form, in place. Its images were never shrunk."""
    entries["roster"] = _roster(entries)
    entries["policy_defaults"] = {**entries["policy_defaults"], "max_image_values": None}


def _roster(entries: dict[str, Any]) -> Roster:
    """All agents had one role, whatever their bounds."""
    roster = implied_roster(entries["observation_space"], entries["action_space"])
    return replace(roster, roles=roster.teams)


def upgrade_format_1(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
    """Turn what a file of format 1 holds into format 2, in place. The model plays and learns as it did."""
    entries.update(_SETTINGS, policy_defaults=dict(_POLICY_DEFAULTS))
    if isinstance(net_arch := entries["policy_kwargs"].get("net_arch"), dict):
        net_arch = {"pi": [128, 128], "qf": [128, 128], **net_arch}
        entries["policy_kwargs"] = {**entries["policy_kwargs"], "net_arch": net_arch}
    with th.random.fork_rng(devices=[]), limited_weights():
        policy = _build_policy(entries)
    # The actors' loss on a team's one value was divided by the number of agents.
    is_one_value = policy.critic_kind == "central" and policy.team_reward
    _upgrade_network("actor", policy.actor, state_dicts, gradient_scale=policy.n_agents if is_one_value else 1)
    _upgrade_network("critic", policy.critic, state_dicts, gradient_scale=1)


def _build_policy(entries: dict[str, Any]) -> Any:
    """Only the policy's class knows its layers, since a subclass may choose them itself."""
    shared_actor, team_reward = (
        entries["automatic"][name] if entries[name] == "auto" else entries[name]
        for name in ("shared_actor", "team_reward")
    )
    arguments = entries["observation_space"], entries["action_space"], shared_actor, entries["critic"], team_reward
    policy_class, defaults = entries["policy_class"], entries["policy_defaults"]
    for name in defaults.keys() - default_arguments(policy_class).keys():
        del defaults[name]
    while True:
        try:
            return policy_class(*arguments, False, _roster(entries), **{**defaults, **entries["policy_kwargs"]})
        except TypeError as error:
            # As in SB3's guide, a subclass may pass a value of its own beside `**kwargs`.
            own = [name for name in defaults if f"multiple values for keyword argument '{name}'" in str(error)]
            if not own:
                raise
            del defaults[own[0]]


def _upgrade_network(name: str, network: nn.Module, state_dicts: dict[str, Any], gradient_scale: int) -> None:
    policy, adam = state_dicts["policy"], state_dicts[f"{name}_optimizer"]
    for prefix in name, f"{name}_target":
        parameters = _split(policy.pop(f"{prefix}.weights"), network)
        policy.update({f"{prefix}.{key}": tensor for key, tensor in parameters.items()})
    means = _split(gradient_scale * adam["mean"], network).values()
    squares = _split(gradient_scale**2 * adam["mean_square"], network).values()
    state = {
        number: {"step": adam["_extra_state"], "exp_avg": mean, "exp_avg_sq": square}
        for number, (mean, square) in enumerate(zip(means, squares, strict=True))
    }
    state_dicts[f"{name}_optimizer"] = {"state": state, "param_groups": [{"params": list(state)}]}


def _split(flat: th.Tensor, network: nn.Module) -> dict[str, th.Tensor]:
    """The vector held each layer's weights, as (copies, inputs, outputs), and then its biases."""
    parameters = dict(network.named_parameters())
    counts = [parameter.numel() for parameter in parameters.values()]
    if sum(counts) != flat.numel():
        raise ValueError("The saved weights do not fit the model's settings. Load it with the networks that it had.")
    return {
        key: (piece.view(like.mT.shape).mT if key.endswith("weight") else piece.view(like.shape)).contiguous()
        for (key, like), piece in zip(parameters.items(), flat.split(counts), strict=True)
    }
