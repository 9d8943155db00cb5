"""REINFORCE on the classic tasks: how soon it solves them, and what replay adds."""

from functools import cache

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.cartpole import ENV_ID, SOLVED, score_of
from benchmarks.harness import ratio_interval, seeds, table
from benchmarks.records import Records
from sb3_arena import REINFORCE, make_vec_env


class UntilAverage(BaseCallback):
    """Stops once `window` training episodes in a row average `goal`, or after `most` episodes."""

    def __init__(self, goal: float, window: int, most: int) -> None:
        super().__init__()
        self.goal, self.window, self.most = goal, window, most
        self.scores: list[float] = []

    def _on_step(self) -> bool:
        if not self.locals["dones"][0]:
            return True
        self.scores.append(self.locals["infos"][0]["episode"]["r"])
        reached = len(self.scores) >= self.window and np.mean(self.scores[-self.window :]) >= self.goal
        return not reached and len(self.scores) < self.most


def _episodes_before_the_window(seed: int) -> int:
    env, until = make_vec_env(ENV_ID, env_kwargs={"max_episode_steps": 200}), UntilAverage(195, 100, 500)
    REINFORCE("MlpPolicy", env, seed=seed).learn(10**6, until)
    return len(until.scores) - 100


def solving() -> str:
    th.set_num_threads(1)
    before = [_episodes_before_the_window(seed) for seed in seeds(20)]
    models = {seed: REINFORCE("MlpPolicy", ENV_ID, seed=seed).learn(20_000) for seed in seeds(20)}
    holding = sum(score_of(model, ENV_ID, seed) >= SOLVED for seed, model in models.items())
    rows = [
        ("200-step limit: episodes before the first 100 in a row that average 195, median", f"{np.median(before):g}"),
        ("The same, worst seed", max(before)),
    ]
    return f"""## REINFORCE: solving CartPole

Class defaults, with our simulator, over 20 seeds.

{table(("Figure", "Episodes"), rows)}

Left to train for 20,000 steps, the final model solves it in {holding} of 20 seeds.
"""


_NO_BASELINE = {"baseline": "none", "correction": "none"}
# With the default decay of 0.8, an update takes five gradient steps.
LADDER = {
    "Textbook": {**_NO_BASELINE, "episode_decay": 0},
    "Decayed returns, one gradient step": {**_NO_BASELINE, "gradient_steps": 1},
    "Decayed returns, five gradient steps": _NO_BASELINE,
    "Control with five steps on the newest episode only": {**_NO_BASELINE, "episode_decay": 0, "gradient_steps": 5},
    "Decayed returns, five steps, clipped ratios": {"baseline": "none"},
    "The default, with a learned value and GAE too": {},
    "Control with the default on the newest episode only": {"episode_decay": 0, "gradient_steps": 5},
}
LEARNING_RATES = (0.00005, 0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064)
MOST_EPISODES = 600
LADDER_RUNS = Records("reinforce_ladder", "rung learning_rate seed", "episodes")


def _episodes_to_solve(rung: str, learning_rate: float, seed: int) -> int:
    if not (kept := LADDER_RUNS.find(rung=rung, learning_rate=learning_rate, seed=seed)):
        env, until = make_vec_env(ENV_ID, env_kwargs={"max_episode_steps": 200}), UntilAverage(195, 20, MOST_EPISODES)
        REINFORCE("MlpPolicy", env, learning_rate, seed=seed, **LADDER[rung]).learn(10**7, until)
        LADDER_RUNS.put(rung=rung, learning_rate=learning_rate, seed=seed, episodes=len(until.scores))
        return len(until.scores)
    return kept[0]["episodes"]


def _best_rate(rung: str) -> float:
    """Walk downhill from the middle of the grid. Where every run is cut off, go on to lower rates."""

    @cache
    def cost(index: int) -> float:
        return np.log([_episodes_to_solve(rung, LEARNING_RATES[index], seed) for seed in range(6)]).mean()

    index = len(LEARNING_RATES) // 2
    while (best := min((i for i in (index - 1, index, index + 1) if 0 <= i < len(LEARNING_RATES)), key=cost)) != index:
        index = best
    return LEARNING_RATES[index]


def decay() -> str:
    th.set_num_threads(1)
    rates = {rung: _best_rate(rung) for rung in LADDER}
    runs = {rung: [_episodes_to_solve(rung, rates[rung], seed) for seed in seeds(16)] for rung in LADDER}
    rows = [
        (
            rung,
            np.format_float_positional(rates[rung]),
            f"{np.median(n):g}",
            n.count(MOST_EPISODES),
            ratio_interval(runs["Textbook"], n),
        )
        for rung, n in runs.items()
    ]
    rows[0] = (*rows[0][:-1], "1x")
    _, _, decayed, control, _, default, default_control = runs.values()
    return f"""## REINFORCE: what old episodes add

Episodes until 20 training episodes in a row average 195, on our simulator of CartPole with a limit of 200 steps; medians of 16
seeds. Each row has its own learning rate, the best on 6 other seeds in a walk along a grid from {LEARNING_RATES[0]:.5f} to
{LEARNING_RATES[-1]}. A run is cut off at {MOST_EPISODES} episodes, and counts as that. Ratios have 95% bootstrap intervals.

{table(("Form of REINFORCE", "Learning rate", "Episodes", "Cut off", "Textbook / this"), rows)}

Each control takes as many gradient steps as its counterpart, so the difference is what old episodes add. Without them, decayed
returns need {ratio_interval(control, decayed)} as many episodes, and the default needs {ratio_interval(default_control, default)} as many.
"""
