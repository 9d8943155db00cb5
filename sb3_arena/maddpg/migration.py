"""Models of format 1, in which each network was one flat vector, with an Adam of its own."""

import math
from itertools import pairwise
from typing import Any

import torch as th

from sb3_arena.common.multi_agent import joint_shapes
from sb3_arena.networks.mlp import hidden_sizes

#: What was fixed then, or a default that the file does not hold.
_SETTINGS = {
    "opening_steps": 70,
    "saturation_half_life": 700,
    "target_policy_noise": 0.0,
    "averaging_updates": None,
    "decay_after": None,
}
_POLICY_DEFAULTS = {
    "net_arch": (128, 128),
    "action_layer": 1,
    "n_critics": 1,
    "layer_norm": False,
    "unbounded_from": math.inf,
}

#: The name of each layer, and the shape of its weights: (copies, inputs, outputs).
Layout = list[tuple[str, tuple[int, int, int]]]


def upgrade_format_1(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
    """Turn what a file of format 1 holds into today's form, in place. The model plays and learns as it did."""
    entries.update(_SETTINGS, policy_defaults=dict(_POLICY_DEFAULTS))
    options = {**_POLICY_DEFAULTS, **entries.get("policy_kwargs", {})}
    pi, qf = hidden_sizes(options["net_arch"], "pi", "qf", default=(128, 128))
    if isinstance(options["net_arch"], dict):
        entries["policy_kwargs"] = {**entries["policy_kwargs"], "net_arch": {"pi": pi, "qf": qf}}

    n_agents, n_observed, n_actions = joint_shapes(entries["observation_space"], entries["action_space"])
    shared_actor, team_reward = (
        entries["automatic"][name] if entries[name] == "auto" else entries[name]
        for name in ("shared_actor", "team_reward")
    )
    kind = entries["critic"]
    n_actors, n_seen = 1 if shared_actor else n_agents, 1 if kind == "local" else n_agents
    n_critics = {"central": 1, "per_agent": n_agents, "local": n_actors}[kind]
    n_outputs = n_agents if kind == "central" and not team_reward else 1
    actor = [
        (f"mu.{2 * depth}", (n_actors, *sizes)) for depth, sizes in enumerate(pairwise([n_observed, *pi, n_actions]))
    ]
    critic = [
        (f"q.{2 * depth}", (n_critics, n_in + n_seen * n_actions * (depth == options["action_layer"]), n_out))
        for depth, (n_in, n_out) in enumerate(pairwise([n_seen * n_observed, *qf, n_outputs]))
    ]
    # The actors' loss on a team's one value was divided by the number of agents.
    _upgrade_network("actor", actor, state_dicts, gradient_scale=n_agents if kind == "central" and team_reward else 1)
    _upgrade_network("critic", critic, state_dicts, gradient_scale=1)


def _upgrade_network(network: str, layout: Layout, state_dicts: dict[str, Any], gradient_scale: int) -> None:
    policy, adam = state_dicts["policy"], state_dicts[f"{network}_optimizer"]
    for name in network, f"{network}_target":
        parameters = _split(policy.pop(f"{name}.weights"), layout)
        policy.update({f"{name}.{key}": tensor for key, tensor in parameters.items()})
    means = _split(gradient_scale * adam["mean"], layout).values()
    squares = _split(gradient_scale**2 * adam["mean_square"], layout).values()
    state = {
        number: {"step": adam["_extra_state"], "exp_avg": mean, "exp_avg_sq": square}
        for number, (mean, square) in enumerate(zip(means, squares, strict=True))
    }
    state_dicts[f"{network}_optimizer"] = {"state": state, "param_groups": [{"params": list(state)}]}


def _split(flat: th.Tensor, layout: Layout) -> dict[str, th.Tensor]:
    counts = [count for _, (copies, n_in, n_out) in layout for count in (copies * n_in * n_out, copies * n_out)]
    if sum(counts) != flat.numel():
        raise ValueError("The saved weights do not fit the model's settings. Load it with the networks that it had.")
    pieces, parameters = iter(flat.split(counts)), {}
    for name, (copies, n_in, n_out) in layout:
        weight, bias = next(pieces).view(copies, n_in, n_out).mT, next(pieces).view(copies, n_out)
        if name.startswith("mu") and copies == 1:  # A single actor has torch's own layers.
            weight, bias = weight[0], bias[0]
        parameters[f"{name}.weight"], parameters[f"{name}.bias"] = weight.contiguous(), bias.clone()
    return parameters
