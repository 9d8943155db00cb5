"""Playing rounds in other processes, each on a copy of the env, and counting their steps as if they were made here."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_arena.cem.generation import Generation, Round
from sb3_arena.cem.monitors import Monitors
from sb3_arena.cem.play import LastInfos, Player, Step
from sb3_arena.cem.policies import MlpPolicy
from sb3_arena.common.algorithm import global_generators_kept
from sb3_arena.common.vec_wrapper import copyable
from sb3_arena.common.wrapper_statistics import WrapperStatistics
from sb3_arena.envs.make import find_spec, make_vec_env

EnvMaker = Callable[[], VecEnv]


class Pool(Protocol):
    def map(self, shared: Any, jobs: Sequence[Any]) -> Iterator[Any]:
        """Give what each worker's `run(shared, job)` returns, in the order of the jobs."""

    def close(self) -> None: ...


class Played(NamedTuple):
    """A round, as it comes back from a worker."""

    rewards: np.ndarray  # (steps, envs)
    last_infos: LastInfos
    tally: np.ndarray
    activity: np.ndarray
    statistics: np.ndarray | None


def _seed_global_generators(seed: int) -> None:
    """Those that an env may draw from. `th.manual_seed` is slow: it formats a stack trace for each kind of GPU."""
    random.seed(seed)
    np.random.seed(seed)
    th.default_generator.manual_seed(seed)
    if th.cuda.is_initialized():
        th.cuda.manual_seed_all(seed)


class Worker:
    """What runs in each process. A round is decided by its arguments alone, not by what this worker played before."""

    def __init__(self, make_env: EnvMaker) -> None:
        self.env, self.pickled_policy = BaseAlgorithm._wrap_env(make_env()), b""
        Monitors(self.env).mute()  # The learner writes the files.

    def run(self, pickled_policy: bytes, job: tuple[Round, np.ndarray | None]) -> Played:
        if pickled_policy != self.pickled_policy:
            self.player, self.pickled_policy = Player(self.env, cloudpickle.loads(pickled_policy)), pickled_policy
        (round_, statistics), player, normalizer = job, self.player, self.player.policy.normalizer
        if normalizer is not None and statistics is not None:
            normalizer.statistics = statistics.copy()
        _seed_global_generators(round_.seed)
        rewards, last_infos = player.play_through(round_)
        in_play: Any = player.in_play
        statistics = None if normalizer is None else normalizer.statistics
        return Played(rewards, last_infos, in_play.tally, in_play.activity, statistics)

    def run_in_learner(self, pickled_policy: bytes, job: tuple[Round, np.ndarray | None]) -> Played:
        with global_generators_kept():
            return self.run(pickled_policy, job)

    def close(self) -> None:
        self.env.close()


class RemotePlayer:
    """Does what a `Player` does, through a pool. Rounds are counted in their order, whoever played them and when."""

    #: A round that was stopped halfway is played again, with the same result.
    in_play = None

    def __init__(self, pool: Pool, policy: MlpPolicy) -> None:
        self.pool, self.policy = pool, policy
        self.pickled_policy = cloudpickle.dumps(copy.deepcopy(policy).cpu())

    def steps(self, generation: Generation) -> Iterator[Step]:
        """As `Player.steps`, but without actions and observations, and with infos only where an episode ends."""
        normalizer = self.policy.normalizer
        if generation.statistics is None and normalizer is not None:
            generation.statistics = normalizer.statistics.copy()
        numbers = range(generation.n_rounds_played, generation.round_seeds.size)
        jobs = [(generation.round(number), generation.statistics) for number in numbers]
        for played in self.pool.map(self.pickled_policy, jobs):
            n_steps, n_envs = played.rewards.shape
            no_dones, no_infos = np.zeros(n_envs, bool), [dict[str, Any]() for _ in range(n_envs)]
            first = min(generation.n_steps_counted, n_steps - 1)
            for step, rewards in enumerate(played.rewards[first:], first):
                generation.n_steps_counted = step + 1
                if (ended := played.last_infos.get(step)) is None:
                    yield None, None, rewards, no_dones, no_infos, ()
                    continue
                if step == n_steps - 1:
                    generation.add(played.tally, played.activity)
                    if normalizer and generation.statistics is not None and played.statistics is not None:
                        normalizer.update_as(generation.statistics, played.statistics)
                dones = np.array([index in ended for index in range(n_envs)])
                yield None, None, rewards, dones, [ended.get(index, {}) for index in range(n_envs)], list(ended)


def check_shareable(env: VecEnv) -> None:
    if unwrap_vec_normalize(env) or WrapperStatistics.of(env):
        raise ValueError(
            "Workers cannot share the statistics of VecNormalize or NormalizeObservation. "
            "Leave normalising to CEM's policy, which does it by default, or train without workers."
        )


def maker(env_id: str, env_kwargs: dict[str, Any] | None = None) -> EnvMaker:
    """A function that makes the env in another process, which has not run the user's own `register` calls."""
    if env_id.startswith("unity:"):
        raise ValueError("A Unity scene cannot go to workers. For more players, use make_vec_env(id, n_envs).")
    return partial(_registered_env, find_spec(env_id), env_id, env_kwargs)


def _registered_env(spec: gym.envs.registration.EnvSpec, env_id: str, env_kwargs: dict[str, Any] | None) -> VecEnv:
    gym.registry.setdefault(spec.id, spec)
    return make_vec_env(env_id, env_kwargs=env_kwargs)


def copier(env: VecEnv) -> EnvMaker:
    """A function that makes a copy of `env` in another process."""
    try:
        with Monitors(env).muted():
            return partial(cloudpickle.loads, cloudpickle.dumps(copyable(env)))
    except Exception as error:  # An object may refuse pickling with any exception.
        raise ValueError(
            f"This env cannot be copied to workers ({error}). Pass its id, or an env that holds no connection, "
            "process or open file."
        ) from error
