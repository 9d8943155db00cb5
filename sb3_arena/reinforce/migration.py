"""REINFORCE's files of formats 1 and 2, in today's form."""

import math
from typing import Any

import torch as th

from sb3_arena.reinforce.episodes import NewEpisodes


def upgrade_format_1(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
    """Settings that format 1 lacked get the values under which the model learns as it did."""
    entries.update(steps_growth=0.0, target_kl=math.inf, normalize_advantage=False, logit_coef=0.0, search_after=0)
    entries.update(max_episode_steps=10_000, max_ratio=3.0, min_revalued_weight=0.55, gamma_within_limit=False)
    entries.update(alive_bonus_share=0.0)
    if entries.get("vf_coef") == 0 and entries.get("baseline") == "value":
        # The value was never trained, and stayed at the mean return.
        entries.update(baseline="mean", gae_lambda=1.0)
    if entries.get("in_play") is None:
        entries.pop("in_play", None)
    episodes, entries["new_episodes"] = entries.get("new_episodes", []), NewEpisodes()
    for episode in episodes:
        entries["new_episodes"].add(episode)
    weights, optimizer = state_dicts["policy"], state_dicts["policy.optimizer"]
    if "hidden_weights" in weights:
        weights["hidden.weight"], weights["hidden.bias"] = weights.pop("hidden_weights"), weights.pop("hidden_biases")
        pixel_state = optimizer["state"].get(0, {})
        weights["lit_counts"] = pixel_state.pop("lit_counts", th.zeros(len(weights["hidden.weight"])))
        weights["n_pictures"] = pixel_state.pop("n_pictures", th.zeros(()))
        entries["policy_defaults"] = {"hidden_units": 128, "hidden_lr_scale": 10.0}
    else:
        entries["policy_defaults"] = {
            "net_arch": (64,),
            "activation_fn": th.nn.Tanh,
            "normalize_observations": True,
            "value_lr_scale": 3.0,
            "unbounded_from": math.inf,
        }


def upgrade_format_2(entries: dict[str, Any], state_dicts: dict[str, Any]) -> None:
    entries.update(novelty_coef=0.0, least_batch_share=0.0)
    if "lit_counts" in state_dicts["policy"]:
        # In `PongPolicy`, each pixel learned alone, and weights from [0, 1] were left as they were drawn.
        entries["policy_defaults"] = {**entries["policy_defaults"], "smooth": False, "centre_sums": False}
