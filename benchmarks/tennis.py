"""MADDPG on the Tennis simulator: solving it, holding the score, and what flipping contributes."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from benchmarks.harness import ratio_interval, seeds, spread, table
from benchmarks.tennis_runs import (
    INTERVAL,
    MAX_EPISODES,
    MAX_STEPS,
    NEAR_PERFECT,
    PEER_SECONDS,
    SOLVED,
    WINDOW,
    Run,
    configured_maddpg,
    default_maddpg,
    held,
    solve_with_stock_ddpg,
)

SEEDS = seeds(5)


@cache
def _maddpg(**settings: Any) -> list[Run]:
    return [default_maddpg(seed, settings) for seed in SEEDS]


def _column(runs: Sequence[Run], name: str) -> list[float]:
    return [getattr(run, name) for run in runs]


def _summary(runs: Sequence[Run]) -> tuple[str, str]:
    return f"{sum(_column(runs, 'solved'))} of {len(runs)}", spread(_column(runs, "episodes"))


def solving() -> str:
    ours, stock = _maddpg(), [solve_with_stock_ddpg(seed) for seed in SEEDS[:3]]
    configured = {
        f"MADDPG, the `{name}` config": [configured_maddpg(seed, name) for seed in SEEDS]
        for name in ("maddpg", "maddpg_few_episodes")
    }
    rows = [
        (name, *_summary(runs), spread(_column(runs, "steps")), spread(_column(runs, "seconds"), ".1f"))
        for name, runs in {"MADDPG, class defaults": ours, **configured, "SB3 DDPG": stock}.items()
    ]
    quickest = _column(configured["MADDPG, the `maddpg` config"], "seconds")
    return "\n\n".join(
        [
            "## Tennis: solving it",
            f"These are scores in our simulator, not in Unity. Solved means that the better agent's total averages "
            f"{SOLVED} over {WINDOW} training episodes in a row. Every episode counts, the random ones and those "
            f"{WINDOW} too. Time is in CPU seconds on one core, from building the model, with imports and "
            f"compilation paid before. A run is given up after {MAX_EPISODES:,} episodes, or for DDPG {PEER_SECONDS} s, "
            "and counts with what it used. DDPG plays both rackets as one agent. It has layers of [128, 128], "
            "`VecNormalize`, 4-step returns, decaying noise and one update for four steps; "
            "three such settings were tried, and none did clearly better. Figures are medians and ranges.",
            table(("Learner", "Solved", "Episodes", "Steps", "Seconds"), rows),
            f"DDPG's time over that of the `maddpg` config: {ratio_interval(_column(stock, 'seconds'), quickest)}.",
        ]
    )


def holding() -> str:
    runs = [held(seed, {}) for seed in SEEDS]
    rows = [
        (seed, f"{steps:,}" if steps else f"Not within {MAX_STEPS:,}", f"{score:.2f}")
        for seed, (steps, score) in zip(SEEDS, runs, strict=True)
    ]
    return "\n\n".join(
        [
            "## Tennis: training on",
            f"The `maddpg` config, scored every {INTERVAL:,} steps over 100 fresh episodes without noise. A run that "
            f"reaches {NEAR_PERFECT} goes on to twice its steps. The ceiling is about 2.6.",
            table(("Seed", f"Steps to {NEAR_PERFECT}", "Final score"), rows),
        ]
    )


def flipping() -> str:
    on, off = _maddpg(), _maddpg(symmetry=None, shared_actor=True)
    return "\n\n".join(
        [
            "## Tennis: flipped replay",
            f"The class defaults, and the same with `symmetry=None` and the actor still shared, on {len(SEEDS)} seeds.",
            table(("Learner", "Solved", "Episodes"), [("With flipping", *_summary(on)), ("Without", *_summary(off))]),
            "Episodes without flipping over episodes with it, and the 95% bootstrap interval: "
            f"{ratio_interval(_column(off, 'episodes'), _column(on, 'episodes'))}.",
        ]
    )
