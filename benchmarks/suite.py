import csv
import time
from functools import partial
from pathlib import Path

import gymnasium as gym

from benchmarks.peers import Peer
from benchmarks.race import Judge, Task, race

PEER_RUNS = Path(__file__).parent / "results" / "peer_runs.csv"
TASKS = {
    task.env_id: task
    for task in [
        Task("LunarLander-v3", 200, near=50, deviation=100, cap=50),
        Task("LunarLanderContinuous-v3", 200, near=50, deviation=100, cap=50),
        Task("Swimmer-v5", 300, near=200, deviation=20, cap=40),
        Task("Hopper-v5", 2000, near=1100, deviation=500, cap=130),
        Task("HalfCheetah-v5", 3000, near=2000, deviation=400, cap=130),
        Task("BipedalWalker-v3", 250, near=100, deviation=100, cap=150),
    ]
}


def measure_peer(name, task, seed, cap):
    peer = Peer(name, task.env_id)
    judge = Judge(task, partial(gym.make, task.env_id), seed)
    run = race(partial(peer.build, seed), peer.budget, judge, cap, time.process_time)
    with PEER_RUNS.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(
            [task.env_id, name, seed, run.reached, run.steps, f"{run.seconds:.1f}", f"{run.score:.0f}"]
        )
