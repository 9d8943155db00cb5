"""Testing a claimed symmetry against an env, from the outside.

If a symmetry is true, random play yields each transition as often as its mirror image, so nothing can tell the two
apart. A small network tries to, and is judged on episodes that it has not seen.
"""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize
from torch import nn

from sb3_arena.common.checks import check_count, check_finite, check_number
from sb3_arena.common.multi_agent import agent_rewards, declared_symmetries, roster_of
from sb3_arena.common.seeding import derive_seed
from sb3_arena.common.symmetry import Symmetries, Symmetry, as_symmetries
from sb3_arena.common.threads import blas_threads, torch_threads
from sb3_arena.envs.resolve import resolve_env
from sb3_arena.networks.adam import Adam
from sb3_arena.networks.mlp import Mlp

# Steps of one episode resemble each other, so the evidence grows with the number of fresh starts.
STEPS_BETWEEN_RESETS = 50
N_UPDATES, BATCH_SIZE = 1500, 128
STANDARD_ERRORS = 4


class Transitions(NamedTuple):
    """Each is (n, agents, values), but for rewards, which are (n, agents), and `ended`, which is (n,)."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    ended: np.ndarray

    def flipped(self, symmetry: Symmetry) -> "Transitions":
        return Transitions(
            symmetry.flip_observations(self.observations),
            symmetry.flip_actions(self.actions),
            symmetry.flip_rewards(self.rewards),
            symmetry.flip_observations(self.next_observations),
            self.ended,
        )

    def rows(self) -> np.ndarray:
        parts = self._replace(next_observations=self.next_observations - self.observations)
        return np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float32)


def check_symmetry(
    env: GymEnv | str, symmetry: Symmetries | None = None, n_steps: int = 20_000, tolerance: float = 0.05, seed: int = 0
) -> None:
    """Raise a ValueError if random play shows that `symmetry`, by default the env's own, is false.

    :param env: an id, a Gymnasium env or a VecEnv.
    :param symmetry: one or several.
    :param n_steps: how many transitions to play. The env is seeded and reset for it.
    :param tolerance: the share of transitions that may give themselves away. Tennis needs a little.
    :param seed: of the play and of the network that judges it.
    """
    check_count("n_steps", n_steps, least=40 * STEPS_BETWEEN_RESETS)
    check_number("tolerance", tolerance, least=0, below=1)
    made = resolve_env(env, n_batched_envs=8)
    venv = made if isinstance(made, VecEnv) else DummyVecEnv([lambda: made])
    try:
        if unwrap_vec_normalize(venv):
            raise ValueError("A symmetry describes raw observations. Check the env without its VecNormalize.")
        symmetries = declared_symmetries(venv) if symmetry is None else as_symmetries(symmetry)
        if not symmetries:
            raise ValueError("This env declares no symmetry. Pass the one to check.")
        for each in symmetries:
            each.check_spaces(venv.observation_space, _action_box(venv))
        rng = np.random.default_rng(derive_seed(seed, "symmetry check"))
        venv.seed(derive_seed(seed, "env"))
        transitions, stretches = _play_at_random(venv, n_steps, rng)
    finally:
        if isinstance(env, str):
            venv.close()

    for each in symmetries:
        share, error = _share_told_apart(transitions.rows(), transitions.flipped(each).rows(), stretches, rng)
        if share > max(tolerance, STANDARD_ERRORS * error):
            raise ValueError(
                f"{each} does not hold in this env: {share:.0%} of transitions can be told from their mirror images. "
                "Check each order and sign. If agents already see the world from their own side, as in Tennis, "
                "swap them and negate nothing. Episodes must also start as often one way round as the other."
            )


def _action_box(env: VecEnv) -> spaces.Space:
    """The space of the actions as a symmetry describes them, in which a choice is one-hot."""
    roster = roster_of(env)
    if not roster.is_discrete or not isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete):
        return env.action_space
    if len({size for parts in roster.action_parts for size in parts.sizes}) > 1 or roster.n_options % len(roster):
        raise ValueError("A symmetry needs agents whose observations, actions and choices are each of one size.")
    return spaces.Box(0, 1, (len(roster), roster.n_options // len(roster)))


def _random_actions(space: spaces.Space, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """n actions for the env, and the same on a scale from -1 to 1, or one-hot."""
    if isinstance(space, spaces.Box):
        scaled = rng.uniform(-1, 1, (n, *space.shape))
        return (space.low + (scaled + 1) * (space.high - space.low) / 2).astype(space.dtype), scaled
    actions = [space.sample() for _ in range(n)]
    return np.array(actions), np.array([spaces.flatten(space, action) for action in actions])


def _play_at_random(env: VecEnv, n_steps: int, rng: np.random.Generator) -> tuple[Transitions, np.ndarray]:
    """Returns transitions, and for each the number of its independent stretch of play."""
    n_agents, action_space = len(roster_of(env)), deepcopy(env.action_space)
    action_space.seed(int(rng.integers(2**31)))
    envs, steps, stretches = np.arange(env.num_envs), [], []
    for step in range(max(n_steps // env.num_envs, STEPS_BETWEEN_RESETS)):
        if step % STEPS_BETWEEN_RESETS == 0:
            observations = np.asarray(env.reset())
        played, actions = _random_actions(action_space, env.num_envs, rng)
        new_observations, rewards, dones, infos = env.step(played)
        last = [info.get("terminal_observation", new) for info, new in zip(infos, new_observations, strict=True)]
        before, actions, after = (np.reshape(x, (env.num_envs, n_agents, -1)) for x in (observations, actions, last))
        steps.append((before.astype(np.float32), actions, agent_rewards(rewards, infos, n_agents), after, dones))
        stretches.append(step // STEPS_BETWEEN_RESETS * env.num_envs + envs)
        observations = np.asarray(new_observations)
    return Transitions(*map(np.concatenate, zip(*steps, strict=True))), np.concatenate(stretches)


@torch_threads(1)
@blas_threads(1)
def _share_told_apart(
    real: np.ndarray, mirrored: np.ndarray, stretches: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """Right guesses less wrong ones, as a share of unseen pairs of rows, and the standard error of that."""
    pairs = np.stack([real, mirrored], 1)
    check_finite("the env's observations or rewards", pairs)
    spread = pairs.std((0, 1))
    pairs = (pairs - pairs.mean((0, 1))) / np.where(spread > 0, spread, 1)
    unseen = stretches % 3 == 0
    seen_rows = (~unseen).nonzero()[0]

    with th.random.fork_rng(devices=[]):
        th.manual_seed(int(rng.integers(2**31)))
        judge = Mlp([pairs.shape[-1], 64, 64, 1], nn.ReLU)

    def leads(chosen: np.ndarray) -> th.Tensor:
        """How much more real the judge finds each chosen row than its mirror image."""
        real_scores, mirrored_scores = judge(th.from_numpy(pairs[chosen]).flatten(0, 1)).view(-1, 2).T
        return real_scores - mirrored_scores

    optimizer = Adam(judge.parameters(), lr=3e-3)
    for _ in range(N_UPDATES):
        loss = nn.functional.softplus(-leads(rng.choice(seen_rows, BATCH_SIZE))).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    labels = stretches[unseen] // 3
    shares = np.bincount(labels, leads(unseen).sign().detach().numpy()) / np.bincount(labels)
    return float(shares.mean()), float(shares.std() / np.sqrt(len(shares)))
