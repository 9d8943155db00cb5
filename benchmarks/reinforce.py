"""REINFORCE on the classic tasks: how soon it solves them, and what replay adds."""

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.cartpole import ENV_ID, SOLVED, score_of
from benchmarks.curves import plot_curves
from benchmarks.harness import in_processes, ratio_interval, seeds, table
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

{table(("", "Measured"), rows)}

Left to train for 20,000 steps, the final model solves it in {holding} of 20 seeds.
"""


# The training score to reach over 10 episodes, and the most episodes that a run may take.
GOALS = {"CartPole-v1": (475, 400), "Acrobot-v1": (-120, 250)}
LEARNING_RATES = (0.004, 0.012, 0.03)
VARIANTS = {"Decay": {}, "No decay": {"episode_decay": 0}}


def _training_scores(env_id: str, settings: dict, learning_rate: float, seed: int) -> list[float]:
    th.set_num_threads(1)
    goal, most = GOALS[env_id]
    until = UntilAverage(goal, 10, most)
    REINFORCE("MlpPolicy", env_id, learning_rate, seed=seed, **settings).learn(10**7, until)
    return until.scores


def decay() -> str:
    rows, panels = [], {}
    for env_id, (goal, most) in GOALS.items():
        rates, runs = {}, {}
        for name, settings in VARIANTS.items():
            calls = [(env_id, settings, rate, seed) for rate in LEARNING_RATES for seed in range(4)]
            lengths = np.reshape([len(scores) for scores in in_processes(_training_scores, calls)], (-1, 4))
            rates[name] = LEARNING_RATES[np.log(lengths).mean(axis=1).argmin()]
            runs[name] = in_processes(_training_scores, [(env_id, settings, rates[name], seed) for seed in seeds(20)])
        episodes = {name: [len(scores) for scores in each] for name, each in runs.items()}
        cells = [f"{np.median(n):g} at rate {rates[name]:g}; {n.count(most)} cut off" for name, n in episodes.items()]
        ratio = ratio_interval(episodes["No decay"], episodes["Decay"])
        rows.append((env_id, f"{goal}, within {most} episodes", *cells, ratio))
        panels[env_id] = {name: [(np.arange(len(s)) + 1, s) for s in each] for name, each in runs.items()}
    image = plot_curves("reinforce-decay", panels, "Episodes")
    return f"""## REINFORCE: decay against no decay

Episodes until 10 training episodes in a row average the goal; medians of 20 seeds. Both sides have the defaults, value
baseline included; "no decay" is `episode_decay=0`. Each has its own learning rate, the best on 4 other seeds among
{", ".join(map(str, LEARNING_RATES))}. A run that is cut off counts as the limit. The ratio has a 95% bootstrap interval.

{table(("Task", "Goal", *VARIANTS, "No decay / decay"), rows)}

![Median training score and quartiles; a finished run keeps its last score]({image})
"""
