"""Where a model's candidates play: on its own env, in local processes or on Ray."""

import os
import sys
import weakref
from contextlib import closing
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage, unwrap_vec_wrapper

from sb3_arena.cem.generation import CUTS, InPlay, Round
from sb3_arena.cem.play import Player
from sb3_arena.cem.policies import LinearPolicy, MlpPolicy
from sb3_arena.cem.process_pool import ProcessPool
from sb3_arena.cem.ray_workers import RayWorkers
from sb3_arena.cem.workers import RemotePlayer, Worker, check_shareable, copier, maker
from sb3_arena.common.algorithm import global_generators_kept
from sb3_arena.common.features import count_one_hots
from sb3_arena.common.monitor import VecOuterEnds


class Venue:
    """Holds the local processes, which stay between calls of `learn` and end when this object does."""

    def __init__(self, env_id: str | None = None) -> None:
        #: The env's id, if it was given by one. Workers can then make an env that cannot be copied.
        self.env_id = env_id
        self.pool: ProcessPool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Venue, (self.env_id,)  # A copy of a model starts processes of its own.

    def player(
        self, env: VecEnv, policy: MlpPolicy, in_play: InPlay | None, n_workers: int, start_method: str | None
    ) -> Player | RemotePlayer:
        on_ray = unwrap_vec_wrapper(env, RayWorkers)
        if on_ray is None and n_workers == 1:
            return Player(env, policy, in_play)
        check_shareable(env)
        if on_ray is not None:
            if n_workers > 1:
                raise ValueError("RayWorkers has workers of its own. Give n_workers to it, and not to CEM.")
            while isinstance(env, VecTransposeImage | VecOuterEnds):  # SB3 and the command add these unasked.
                env = env.venv
            if env is not on_ray:
                raise ValueError("Ray's workers do not see wrappers outside RayWorkers. Make it the last wrapper.")
            return RemotePlayer(on_ray.pool(), policy)
        if self.pool is None or self.pool.is_closed or len(self.pool.processes) != n_workers:
            self.close()
            self.pool = self._start(env, n_workers, start_method or ("fork" if sys.platform == "linux" else "spawn"))
            self._close_pool = weakref.finalize(self, self.pool.close)
        return RemotePlayer(self.pool, policy)

    def _start(self, env: VecEnv, n_workers: int, start_method: str) -> ProcessPool:
        if start_method == "fork" and not hasattr(os, "fork"):
            raise ValueError('This system cannot fork. Leave start_method out, or make it "spawn".')
        try:
            make_env = copier(env)
        except ValueError:
            if self.env_id is None:
                raise
            make_env = maker(self.env_id)
        else:
            if start_method == "fork" and isinstance(env.unwrapped, DummyVecEnv):
                # The env as it is: MuJoCo's and Box2D's pickles keep only their constructor's arguments.
                return ProcessPool(partial(Worker, lambda: env), n_workers, forks=True)
        make_worker = partial(Worker, make_env)
        if start_method == "fork":
            return ProcessPool(make_worker, n_workers, forks=True)
        # A new interpreter takes seconds to import torch, and this process plays meanwhile.
        return ProcessPool(make_worker, n_workers, forks=False, stand_in=make_worker().run_in_learner)

    def close(self) -> None:
        if self.pool is not None:
            self._close_pool()
            self.pool = None


def workers_pay(env: VecEnv) -> bool:
    """Whether local workers can play `env` faithfully, and its episodes are worth the cost of sending them.

    No clock decides it, so a seed's result does not depend on how busy the machine is.
    """
    is_plain = isinstance(env.unwrapped, DummyVecEnv) and env.num_envs == 1
    if not is_plain or unwrap_vec_wrapper(env, RayWorkers) or count_one_hots(env.observation_space):
        return False
    try:
        check_shareable(env)
        return _passes_trial(Worker(copier(env)))
    except Exception:  # Training without workers either gets by, or reports the same trouble in its place.
        return False


def _passes_trial(worker: Worker) -> bool:
    """Whether a seed decides an episode, and some random episode lasts ten steps."""
    with closing(worker), global_generators_kept():
        policy = LinearPolicy(worker.env.observation_space, worker.env.action_space)
        blank = np.zeros_like(policy.parameters_to_vector()[None])  # It plays at random.
        statistics = None if policy.normalizer is None else policy.normalizer.statistics
        pickled = cloudpickle.dumps(policy)
        trials = [worker.run(pickled, (Round(blank, seed, horizon=10), statistics)) for seed in (0, 0, 1, 2)]
    # Each worker's copy of an env that keeps a generator of its own would play the same episodes.
    is_seeded = np.array_equal(trials[0].statistics, trials[1].statistics)  # type: ignore[arg-type]
    return is_seeded and any(trial.tally[CUTS, 0] for trial in trials)
