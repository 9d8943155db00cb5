"""Scoring a model on whole episodes, in all slots at once and without favouring short ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from sb3_arena.common.algorithm import global_generators_kept
from sb3_arena.common.checks import check_count, check_finite
from sb3_arena.common.seeding import derive_seed
from sb3_arena.common.threads import torch_threads

#: Above Atari's customary 27,000 steps.
MAX_EPISODE_STEPS = 30_000


@dataclass(frozen=True)
class Evaluation:
    """One score and length for each episode. ``n_cut`` of them were ended by the step limit."""

    scores: np.ndarray
    lengths: np.ndarray
    n_cut: int = 0

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    @property
    def std(self) -> float:
        return float(self.scores.std())

    def __str__(self) -> str:
        cut = f" ({self.n_cut} cut short at the step limit)" if self.n_cut else ""
        return f"{self.mean:.2f} +/- {self.std:.2f} over {len(self.scores)} episodes{cut}"


@contextmanager
def seeded_play(model: BaseAlgorithm, env: VecEnv, seed: int | None) -> Iterator[None]:
    """Seed the env and the model's sampling, and afterwards leave every generator as training had it."""
    policy: Any = model.policy
    own_generator = getattr(policy, "rng", None)
    with global_generators_kept(), torch_threads(1):
        set_random_seed(derive_seed(seed, "evaluation globals"))
        env.seed(derive_seed(seed, "evaluation env"))
        if own_generator:
            policy.rng = np.random.default_rng(derive_seed(seed, "evaluation actions"))
        try:
            yield
        finally:
            if own_generator:
                policy.rng = own_generator


def play(model: BaseAlgorithm, env: VecEnv, deterministic: bool) -> Iterator[tuple[np.ndarray, np.ndarray, list[dict]]]:
    """Reset the env, then yield each step's rewards, dones and infos, without end."""
    if env.env_is_wrapped(EpisodicLifeEnv)[0]:  # Its reset would carry on the game that an earlier call left.
        env.env_method("set_wrapper_attr", "was_real_done", True)
    observations: Any = env.reset()
    state, dones = None, np.ones(env.num_envs, bool)
    while True:
        actions, state = model.predict(observations, state, dones, deterministic)
        observations, rewards, dones, infos = env.step(actions)
        yield rewards, dones, infos


def evaluate(
    model: BaseAlgorithm,
    env: VecEnv,
    n_episodes: int = 100,
    deterministic: bool = True,
    seed: int | None = 0,
    max_episode_steps: int = MAX_EPISODE_STEPS,
) -> Evaluation:
    """Play ``n_episodes`` on a monitored env, such as ``make_vec_env`` gives.

    Each slot owes a fixed share of the episodes. Taking the first ones to finish would favour short episodes.
    """
    check_count("The number of episodes", n_episodes)
    check_count("max_episode_steps", max_episode_steps)
    if not (is_vecenv_wrapped(env, VecMonitor) or env.env_is_wrapped(Monitor)[0]):
        raise ValueError("Evaluation reads its scores from a monitor. Use make_vec_env, or wrap the env in VecMonitor.")
    owed = (n_episodes + np.arange(env.num_envs)[::-1]) // env.num_envs
    episodes: list[tuple[float, int]] = []
    n_cut = 0
    with seeded_play(model, env, seed):
        # One slot cannot be reset alone, so a slot whose episode was cut sits out until the next round.
        while owed.any():
            playing, totals, starts = owed > 0, np.zeros(env.num_envs), np.zeros(env.num_envs, int)
            for step, (rewards, dones, infos) in enumerate(play(model, env, deterministic), 1):
                totals += rewards
                ended = dones if step < max_episode_steps else dones | (step - starts >= max_episode_steps)
                slots = (ended & playing).nonzero()[0].tolist()
                for slot in slots:
                    if episode := infos[slot].get("episode"):
                        episodes.append((infos[slot].get("match_score", episode["r"]), episode["l"]))
                    elif step - starts[slot] >= max_episode_steps:
                        episodes.append((totals[slot], max_episode_steps))
                        n_cut += 1
                    else:
                        continue  # A lost Atari life is `done`, but the game goes on.
                    owed[slot] -= 1
                    totals[slot], starts[slot] = 0, step
                    playing[slot] = episode is not None and owed[slot] > 0
                if slots and not playing.any():
                    break
    scores, lengths = (np.array(column) for column in zip(*episodes, strict=True))
    check_finite("the rewards of an evaluation", scores)
    return Evaluation(scores.astype(float), lengths, n_cut)
