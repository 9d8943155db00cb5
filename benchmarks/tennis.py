"""MADDPG on the Tennis simulator: solving it, holding the score, and what flipping and noise decay contribute."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from benchmarks.curves import Curve, plot_curves
from benchmarks.harness import in_processes, ratio_interval, seeds, table
from benchmarks.tennis_runs import (
    MAX_EPISODES,
    PEER_SECONDS,
    SOLVED,
    WINDOW,
    Run,
    configured_maddpg,
    default_maddpg,
    solve_with_stock_ddpg,
    trained_on,
)

SEEDS = seeds(6)


@cache
def _maddpg(**settings: Any) -> list[Run]:
    return in_processes(default_maddpg, [(seed, settings) for seed in SEEDS])


def _column(runs: Sequence[Run], name: str) -> list[float]:
    return [getattr(run, name) for run in runs]


def _spread(values: Sequence[float], form: str = ",.0f") -> str:
    return f"{np.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _summary(runs: Sequence[Run]) -> tuple[str, str]:
    return f"{sum(_column(runs, 'solved'))} of {len(runs)}", _spread(_column(runs, "episodes"))


def solving() -> str:
    ours, stock = _maddpg(), in_processes(solve_with_stock_ddpg, [(seed,) for seed in SEEDS])
    configured = {
        f"MADDPG, the `{name}` config": in_processes(configured_maddpg, [(seed, name) for seed in SEEDS])
        for name in ("maddpg", "maddpg_few_episodes")
    }
    rows = [
        (name, *_summary(runs), _spread(_column(runs, "steps")), _spread(_column(runs, "seconds"), ".1f"))
        for name, runs in {"MADDPG, class defaults": ours, **configured, "SB3 DDPG": stock}.items()
    ]
    quickest = _column(configured["MADDPG, the `maddpg` config"], "seconds")
    return "\n\n".join(
        [
            "## Tennis: solving it",
            f"These are scores in our simulator, not in Unity. Solved means that the better agent's total averages "
            f"{SOLVED} over {WINDOW} training episodes in a row. Every episode counts, the random ones and those "
            f"{WINDOW} too. Runs go two at a time, each on one core, timed from building the model, with imports and "
            f"compilation paid before. A run is given up after {MAX_EPISODES:,} episodes, or for DDPG {PEER_SECONDS} s, "
            "and counts with what it used. DDPG plays both rackets as one agent. It has layers of [128, 128], "
            "`VecNormalize`, 4-step returns, decaying noise and one update for four steps; "
            "three such settings were tried, and none did clearly better. Figures are medians and ranges.",
            table(("", "Solved", "Episodes", "Steps", "Seconds"), rows),
            f"DDPG's time over that of the `maddpg` config: {ratio_interval(_column(stock, 'seconds'), quickest)}.",
        ]
    )


def holding() -> str:
    interval, last = 20_000, 3
    scores = np.array(in_processes(trained_on, [(seed, interval) for seed in SEEDS]))
    rows = [
        (f"{interval * i:,}", _spread(column, ".2f"), f"{(column >= 2.5).sum()} of {len(SEEDS)}")
        for i, column in enumerate(scores.T, 1)
    ]
    n_reached, n_held = (scores >= 2.5).any(1).sum(), (scores[:, -last:] >= 2.5).all(1).sum()
    return "\n\n".join(
        [
            "## Tennis: training on",
            "The `maddpg` config. Each score is the mean of 100 fresh episodes without noise, given as the median "
            f"and range of {len(SEEDS)} seeds. The ceiling is about 2.6.",
            table(("Steps", "Score", "Seeds at 2.5 or more"), rows),
            f"{n_reached} of {len(SEEDS)} seeds reach 2.5, and {n_held} are there at each of the last {last} evaluations.",
        ]
    )


def _curve(run: Run) -> Curve:
    return np.arange(1, run.episodes + 1), np.convolve(run.scores, np.ones(WINDOW) / WINDOW)[: run.episodes]


def ablations() -> str:
    pairs = {
        "Flipping": (_maddpg(), _maddpg(symmetry=None)),
        "Noise decay": (_maddpg(), _maddpg(noise_half_life=None)),
    }
    rows = [
        (name, *_summary(on), *_summary(off), ratio_interval(_column(off, "episodes"), _column(on, "episodes")))
        for name, (on, off) in pairs.items()
    ]
    panels = {
        name: {label: [_curve(run) for run in runs] for label, runs in zip(("on", "off"), pair, strict=True)}
        for name, pair in pairs.items()
    }
    return "\n\n".join(
        [
            "## Tennis: flipping and noise decay",
            "One change to the defaults at a time, on the same seeds. Without decay the noise keeps its first "
            "standard deviation. A ratio above 1 means that the feature helps; brackets hold its 95% bootstrap interval.",
            table(("", "On: solved", "episodes", "Off: solved", "episodes", "Episodes, off over on"), rows),
            f"![The mean of the last {WINDOW} episodes]({plot_curves('tennis_ablations', panels, 'Episodes')})",
            f"Median and quartiles of the mean of the last {WINDOW} episodes. A run stops once it is solved.",
        ]
    )
