"""Our class defaults against the zoo's tuned peers: the time to reach a score on Gymnasium's own envs.

Runs are kept in `results/`, so that a peer is measured once and the rest can be measured in parts.
"""

import argparse
import multiprocessing
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.wrappers import TransformObservation, TransformReward

from benchmarks import suite_page
from benchmarks.__main__ import BENCHMARKS
from benchmarks.harness import seeds, write_section
from benchmarks.peers import LIBRARIES, Peer, zoo_section
from benchmarks.race import Judge, Task, race
from benchmarks.records import OUR_RUNS, PEER_RATES, PEER_RUNS
from benchmarks.tasks import FURTHER_TASKS, SMALL_TASKS, TASKS, UNSEEN_TASKS
from sb3_arena import CEM, MADDPG, REINFORCE

OURS = {"CEM": CEM, "CEM, 2 workers": partial(CEM, n_workers=2), "REINFORCE": REINFORCE, "MADDPG": MADDPG}
REWARD_SCALES = {"rewards x1000": 1000, "rewards x0.001": 0.001}
VARIANTS = ("plain", "envpool", "other units", *REWARD_SCALES)


def measure_peer(name: str, task: Task, seed: int) -> None:
    """Count CPU seconds, which other work on the machine changes little, unless an earlier run got as far."""
    earlier = PEER_RUNS.find(env=task.env_id, peer=name, seed=seed)
    if earlier and (earlier[0]["reached"] or earlier[0]["seconds"] >= task.cap):
        return
    th.set_num_threads(1)
    peer, judge = Peer(name, task.env_id), Judge(task, partial(gym.make, task.env_id), seed)
    run = race(partial(peer.build, seed), peer.budget, judge, task.cap, time.process_time)
    PEER_RUNS.put(env=task.env_id, peer=name, seed=seed, **asdict(run))


def measure_rate(name: str, task: Task) -> None:
    """This needs two idle cores."""
    multiprocessing.set_forkserver_preload(["benchmarks.suite"])  # Or each of up to 32 processes would import torch.
    peer = Peer(name, task.env_id)
    rate, way = max((peer.steps_per_second(way), way) for way in peer.ways())
    warm_up = peer.settings.get("learning_starts", 0)
    PEER_RATES.put(env=task.env_id, peer=name, steps_per_second=round(rate), way=way, warm_up_steps=warm_up)


def in_other_units(env: gym.Env) -> gym.Env:
    """Give each observed value a unit of its own, from 1/100 to 100 times the old one, and move its zero."""
    old, rng = env.observation_space, np.random.default_rng(0)
    scales = 10 ** rng.uniform(-2, 2, old.shape)
    offsets = scales * rng.uniform(-3, 3, old.shape)

    def convert(values: np.ndarray) -> np.ndarray:
        return (values * scales + offsets).astype(old.dtype)

    return TransformObservation(env, convert, gym.spaces.Box(convert(old.low), convert(old.high), dtype=old.dtype))


def judged_env(env_id: str, variant: str) -> gym.Env:
    return in_other_units(gym.make(env_id)) if variant == "other units" else gym.make(env_id)


def training_env(env_id: str, variant: str) -> gym.Env | str:
    if variant == "envpool":
        return f"envpool:{env_id}"
    env = judged_env(env_id, variant)
    return TransformReward(env, partial(np.multiply, REWARD_SCALES[variant])) if variant in REWARD_SCALES else env


def measure_ours(name: str, task: Task, seeds: Iterable[int], variant: str = "plain", carry_on: bool = False) -> None:
    """A short run first pays for imports and compilation. Workers are timed by the wall clock, on two idle cores.

    The rest keep to one core, where CPU seconds are the same and let two runs share the machine.
    """
    th.set_num_threads(1)
    clock = time.perf_counter if "workers" in name else time.process_time

    def build(seed: int) -> Any:
        return OURS[name]("MlpPolicy", training_env(task.env_id, variant), seed=seed)

    if name == "MADDPG" and not isinstance(gym.make(task.env_id).action_space, gym.spaces.Box):
        return
    for seed in 0, *seeds:
        judge = Judge(task, partial(judged_env, task.env_id, variant), seed)
        run = race(partial(build, seed), 10**9, judge, task.cap if seed else 0.5, clock, carry_on=carry_on and seed > 0)
        if seed:
            OUR_RUNS.put(env=task.env_id, goal=task.score, ours=name, variant=variant, seed=seed, **asdict(run))


def tasks() -> str:
    """Measure all of ours again, and set it beside the peers' kept runs."""
    for task, name in product(TASKS.values(), OURS):
        measure_ours(name, task, seeds(5), carry_on=True)
    for task, name in product(SMALL_TASKS.values(), ["CEM", "REINFORCE"]):
        measure_ours(name, task, seeds(5))
    for task, name in product((FURTHER_TASKS | UNSEEN_TASKS).values(), ["CEM", "REINFORCE", "MADDPG"]):
        measure_ours(name, task, seeds(3))
    for name, variant in product(["CEM", "REINFORCE", "MADDPG"], ["other units", *REWARD_SCALES]):
        measure_ours(name, TASKS["LunarLanderContinuous-v3"], seeds(5), variant)
    if find_spec("envpool"):
        for name in "CEM", "REINFORCE":
            measure_ours(name, TASKS["Hopper-v5"], seeds(5), "envpool")
    return suite_page.section()


def _named_tasks(words: Sequence[str]) -> list[Task]:
    groups = {"main": TASKS, "small": SMALL_TASKS, "further": FURTHER_TASKS, "unseen": UNSEEN_TASKS}
    by_id = {env_id: task for group in groups.values() for env_id, task in group.items()}
    chosen = []
    for word in words:
        env_id, _, score = word.partition("=")
        if score:
            size = abs(float(score))
            chosen.append(Task(env_id, float(score), near=float(score) - size / 2, deviation=size / 2, cap=60))
        else:
            chosen += groups[word].values() if word in groups else [by_id[word]]
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("what", choices=["peers", "rates", "ours", "page"], help="page only rewrites the section")
    parser.add_argument("--tasks", nargs="+", default=["main"], help="main, small, further, unseen, an id, or ID=SCORE")
    parser.add_argument("--only", nargs="+", choices=[*LIBRARIES, *OURS], help="the algorithms to measure")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default, 3 for a peer and 5 for ours")
    parser.add_argument("--cap", type=float, help="seconds after which to stop a run, in place of the task's")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["plain"], help="changes to our env")
    parser.add_argument("--carry-on", action="store_true", help="score our model again after twice the steps")
    args = parser.parse_args()
    names = args.only or list(OURS if args.what == "ours" else LIBRARIES)
    for name, task in product(names, _named_tasks(args.tasks)):
        task = replace(task, cap=args.cap or task.cap)
        if args.what == "ours":
            for variant in args.variants:
                measure_ours(name, task, args.seeds or seeds(5), variant, args.carry_on)
        elif args.what == "peers" and zoo_section(name, task.env_id):
            for seed in args.seeds or seeds(3):
                measure_peer(name, task, seed)
        elif args.what == "rates" and PEER_RUNS.find(env=task.env_id, peer=name):
            measure_rate(name, task)
    if args.what == "page":
        print(section := suite_page.section())
        write_section("suite.tasks", section, BENCHMARKS)


if __name__ == "__main__":
    main()
