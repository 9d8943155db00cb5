"""The stand-ins of Unity's example scenes, trained with the shipped configs."""

import os
import tempfile
from contextlib import closing
from typing import Any

import numpy as np
import torch as th

from benchmarks.harness import seeds, table
from benchmarks.records import Records
from sb3_arena.envs import UnityVecEnv
from sb3_arena.zoo import Experiment, load_config
from tests.unity_player import build

RUNS = Records("unity_scenes", "scene learner seed", "steps cpu_seconds score")
N_AREAS, N_STEPS, N_EPISODES = 8, 8000, 200
#: The best score of each scene. Those of two teams have none, since they are judged by their lead over random play.
BEST = {"3DBall": 2, "WallJump": 1, "Match3": 5, "DungeonEscape": 2, "SoccerTwos": None, "StrikersVsGoalie": None}
LEARNERS: dict[str, tuple[str, dict[str, Any]]] = {
    "REINFORCE": ("reinforce", {}),
    "MADDPG": ("maddpg", {}),
    "REINFORCE in self-play": ("reinforce", {"self_play": True}),
}


def cpu_seconds() -> float:
    """Ours, and those of the players that have ended."""
    return sum(os.times()[:4])


def random_score(path: os.PathLike[str]) -> float:
    """Forbidden choices are replaced at random, so this is uniform over the allowed ones."""
    with closing(UnityVecEnv(path, agents_per_match="auto", seed=0)) as env:
        env.action_space.seed(0)
        env.reset()
        steps = [env.step(np.array([env.action_space.sample() for _ in range(env.num_envs)])) for _ in range(300)]
    return float(np.mean([info["episode"]["r"] for *_, infos in steps for info in infos if "episode" in info]))


def recorded_run(scene: str, path: os.PathLike[str], learner: str, seed: int) -> dict[str, Any]:
    if not RUNS.find(scene=scene, learner=learner, seed=seed):
        algo, settings = LEARNERS[learner]
        config = load_config(algo, f"unity:{path}", hyperparams={"n_timesteps": N_STEPS, **settings})
        start = cpu_seconds()
        with Experiment(config, seed) as experiment:
            steps = experiment.learn().num_timesteps
            experiment.end_training()
            seconds, score = cpu_seconds() - start, experiment.evaluate(N_EPISODES).mean
        RUNS.put(scene=scene, learner=learner, seed=seed, steps=steps, cpu_seconds=seconds, score=score)
    return RUNS.find(scene=scene, learner=learner, seed=seed)[0]


def learning() -> str:
    th.set_num_threads(1)
    rows = []
    for scene, best in BEST.items():
        with tempfile.TemporaryDirectory() as folder:
            path = build(folder, scene, game=scene, size=N_AREAS, shuffle=True)
            row = [scene, *([f"{random_score(path):.2f}", best] if best else ["0", ""])]
            for learner in LEARNERS:
                if best and "self-play" in learner:
                    row.append("")
                    continue
                runs = [recorded_run(scene, path, learner, seed) for seed in seeds(2)]
                seconds = np.mean([run["cpu_seconds"] for run in runs])
                row.append(", ".join(f"{run['score']:.2f}" for run in runs) + f" ({seconds:.0f} s)")
        rows.append(row)
    return f"""## Unity: stand-ins of the example scenes

Each stand-in reports as its scene does, and has far simpler rules, so these are not Unity scores. The shipped config
trains for {N_STEPS:,} timesteps on {N_AREAS} areas, and the model then plays {N_EPISODES} episodes. A cell has the scores of
two seeds, and the CPU seconds of a training, its player's included. With two teams, the score is the lead of the
model's weaker side over random play, in standard deviations of that play's scores.

{table(["Scene", "Random", "Best", *LEARNERS], rows)}
"""
