"""CEM's files of earlier formats, in today's form."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from sb3_arena.common.encoding import saved_as


@saved_as("CEM generation")
@saved_as("CEM players")
@dataclass(init=False)
class _Unfinished:
    """Format 1's generation in play. Its candidates played under other rules, so they are drawn again."""

    def __init__(self, **fields: Any) -> None:
        pass


def upgrade_format_1(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
    """Settings that format 1 lacked get the values under which the model learns as it did."""
    entries.pop("generation", None)
    entries.pop("players", None)
    entries.update(mirrored=False, weighted_parents=False, std_smoothing=0.0, averaged_share=0.0, one_hot_decay=0.0)
    longest = max((episode["l"] for episode in entries.get("ep_info_buffer") or ()), default=0)
    entries.update(initial_horizon=None, max_temperature=1.0, max_episode_steps=max(10 * longest, 10_000))
    if entries.get("n_top") is None:
        entries["n_top"] = max(entries.get("pop_size", 8) // 4, 1)
    entries["policy_defaults"] = {
        "activation_fn": nn.Tanh,
        "normalize_observations": True,
        "log_std_init": -2.0,
        "unbounded_from": math.inf,
        "later_layer_scale": 1.0,
        "bias_scale": 0.1,
        "logit_scale": 32.0,
        "offset_scale": 0.2,
        "log_std_scale": 0.1,
        "pass_through_gain": 0.0,
    }


def upgrade_format_2(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
    """The same for format 2."""
    entries.update(generation_steps=0, generation_share=0.0, weight_decay=0.0, novelty=False, visited_only=False)
    entries.update(doubling_share=0.0)
    entries["policy_defaults"] = {**entries.get("policy_defaults", {}), "table_scale": 1.0, "shared_scale": 1.0}
