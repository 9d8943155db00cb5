"""The suite's section of the page, from its kept runs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import table
from benchmarks.records import OUR_RUNS, PEER_RATES, PEER_RUNS
from benchmarks.tasks import FURTHER_TASKS, SMALL_TASKS, TASKS, UNSEEN_TASKS

Rows = list[dict[str, Any]]


class Median(NamedTuple):
    """A median of runs. It is a lower bound if a run that was stopped could have raised it."""

    value: float
    is_bound: bool

    @classmethod
    def of(cls, runs: Rows, column: str = "seconds") -> "Median":
        value = float(np.median([run[column] for run in runs]))
        return cls(value, value < np.median([run[column] if run["reached"] else np.inf for run in runs]))

    def __str__(self) -> str:
        return "over " * bool(self.is_bound) + (f"{self.value:,.0f}" if self.value >= 20 else f"{self.value:.1f}")


def _grouped(rows: Rows, *columns: str) -> dict[tuple, Rows]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def _count(flags: Iterable[bool]) -> str:
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}" if flags else "not run"


def _peer_runs() -> Rows:
    """The peers' runs with their time on both cores, or else on one if that is less or no rate is known."""
    rates = {(rate["env"], rate["peer"]): rate for rate in PEER_RATES.find()}
    runs = PEER_RUNS.find()
    for run in runs:
        run["cpu_seconds"], run["rate"] = run["seconds"], "not measured"
        if rate := rates.get((run["env"], run["peer"])):
            run["seconds"] = min(run["seconds"], (run["steps"] - rate["warm_up_steps"]) / rate["steps_per_second"])
            run["rate"] = f"{rate['steps_per_second']:,}, {rate['way']}"
    return runs


def _headline(peer_runs: Rows) -> str:
    rows, ratios, any_bound = [], [], False
    for env_id, task in TASKS.items():
        peers = _grouped([run for run in peer_runs if run["env"] == env_id], "peer")
        ours = _grouped(OUR_RUNS.find(env=env_id, variant="plain"), "ours")
        if not (peers and ours):
            continue
        # A peer that was stopped early might have been the quickest, so its bound counts.
        peer, (peer_name,) = min((Median.of(runs), name) for name, runs in peers.items())
        our, (our_name,) = min(((Median.of(runs), name) for name, runs in ours.items()), key=lambda x: x[0][::-1])
        ratios.append(np.nan if our.is_bound else peer.value / our.value)
        any_bound |= peer.is_bound
        ratio = "unknown" if our.is_bound else f"{'over ' * bool(peer.is_bound)}{ratios[-1]:.1f}x"
        rows.append((env_id, f"{task.score:,}", f"{our_name}: {our} s", f"{peer_name}: {peer} s", ratio))
    known = [ratio for ratio in ratios if np.isfinite(ratio)]
    mean = f"{'over ' * bool(any_bound)}{np.exp(np.log(known).mean()):.1f}x"
    headline = table(("Task", "Score", "Our quickest", "Quickest peer", "Peer / ours"), rows)
    return f"{headline}\n\nThe geometric mean of these {len(known)} ratios is {mean}."


def _our_table() -> str:
    rows = []
    groups = _grouped(OUR_RUNS.find(), "env", "goal", "ours", "variant")
    for (env_id, goal, name, variant), runs in sorted(
        groups.items(), key=lambda item: (item[0][0] in UNSEEN_TASKS, item[0][0] not in TASKS, item[0])
    ):
        task = (
            env_id.rpartition(":")[2] + " (unseen)" * (env_id in UNSEEN_TASKS) + f", {variant}" * (variant != "plain")
        )
        holding = _count(run["later_score"] >= goal for run in runs if run["later_score"] is not None)
        score = f"{np.median([run['score'] for run in runs]):,.5g}"
        reached = _count(run["reached"] for run in runs)
        rows.append((task, f"{goal:,g}", name, reached, Median.of(runs), Median.of(runs, "steps"), score, holding))
    if not rows:
        return ""
    envpool = bool(OUR_RUNS.find(variant="envpool")) * (
        " An \"envpool\" row trains on EnvPool's env and is scored on Gymnasium's. No peer was given that env."
    )
    others = {key.rpartition(":")[2]: task for key, task in (SMALL_TASKS | FURTHER_TASKS | UNSEEN_TASKS).items()}
    counts = ", ".join(f"{key} {task.n_episodes:,}" for key, task in others.items() if task.n_episodes > 20)
    return f"""### Ours

{table(("Task", "Score", "Algorithm", "Reached", "Seconds", "Steps", "Last score", "Still there at twice the steps"), rows)}

The defaults were chosen on other seeds of these tasks, except for those marked unseen, which were run once, at the end.
Shop, Ferry, Greenhouse and Workshop are [our own](../benchmarks/own_envs.py).
Where 20 episodes would pass a poor policy by luck, more are played: {counts}.
"Other units" scales each observed value by a factor of its own, from 1/100 to 100, and moves its zero.{envpool}"""


def _peer_table(peer_runs: Rows) -> str:
    rows = []
    for (env_id, name), runs in sorted(_grouped(peer_runs, "env", "peer").items()):
        medians = Median.of(runs, "steps"), Median.of(runs, "cpu_seconds"), runs[0]["rate"], Median.of(runs)
        rows.append((env_id, name, _count(run["reached"] for run in runs), *medians))
    return table(
        ("Task", "Peer", "Reached", "Steps", "CPU seconds on one core", "Steps a second on two", "Seconds"), rows
    )


def section() -> str:
    peer_runs = _peer_runs()
    parts = [
        """## Class defaults against tuned peers

The time until 20 fresh episodes of the deterministic policy average the score, as a median of seeds. Both sides train on
Gymnasium's own env, without rendering. Ours have their class defaults. Peers have rl_zoo3's tuned settings, for MuJoCo those of
`-v4`. Evaluation is off the clock. It follows an update, once the steps have grown by 25%, or by 4% after a score has come near,
and gives up when its mean is hopelessly short. "Over" marks a median that rests on runs that were stopped.""",
        _headline(peer_runs),
        _our_table(),
        f"""### Peers

{_peer_table(peer_runs)}

Ours are timed from building the model: with workers by the wall clock, and otherwise in CPU seconds on one core, with the other
in use. A peer's run is counted in steps and CPU seconds, on one core of a busy machine.
Its time is those steps over its best rate on two idle cores, or those CPU seconds if they are fewer. The rate is taken over
a few seconds at the start of training, and leaves out compilation and the random warm-up. Where SB3's PPO or SAC has no row, SBX
stands for it: in short runs on MuJoCo its PPO was somewhat quicker a step, and its SAC about twice as quick. TD3 was not raced.

The runs are in `benchmarks/results/`. `python -m benchmarks.suite --help` tells how to measure any of them again, or another task.""",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
