"""CEM's population on Ray, for slow simulators: each worker plays whole episodes on an env of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena.cem.ray_pool import RayPool
from sb3_arena.cem.workers import EnvMaker, Worker, copier, maker
from sb3_arena.common.checks import check_count
from sb3_arena.common.vec_wrapper import TransparentWrapper
from sb3_arena.envs.make import make_vec_env


class RayWorkers(TransparentWrapper):
    """An env that CEM trains on through Ray. To anything else, such as an evaluation, it is a local env.

    :param env: an id, a function that makes a Gymnasium env, or a VecEnv, which each worker gets a copy of.
    :param n_workers: the number of actors, of one CPU each.
    :param address: a running cluster's. None uses the Ray that is connected or `RAY_ADDRESS`, or starts a private one.
    :param env_kwargs: for an id or a function.
    """

    def __init__(
        self,
        env: str | Callable[..., gym.Env] | VecEnv,
        n_workers: int = 2,
        address: str | None = None,
        env_kwargs: dict[str, Any] | None = None,
    ) -> None:
        check_count("n_workers", n_workers)
        self.n_workers, self.address = n_workers, address
        self._pool: RayPool | None = None
        self._make_env: EnvMaker | None = None
        if isinstance(env, VecEnv):
            if env_kwargs:
                raise ValueError("env_kwargs is for an id or a function. This VecEnv is made already.")
            super().__init__(env)
            return
        if isinstance(env, str):
            self._make_env = maker(env, env_kwargs)
        elif callable(env):
            self._make_env = partial(make_vec_env, env, env_kwargs=env_kwargs)
        else:
            raise ValueError(f"RayWorkers takes an env id, a function that makes an env, or a VecEnv, not {env!r}.")
        super().__init__(self._make_env())

    def pool(self) -> RayPool:
        """Start Ray when training first needs it. A config wraps its evaluation env too, which never does."""
        if self._pool is None:
            self._pool = RayPool(partial(Worker, self._make_env or copier(self.venv)), self.n_workers, self.address)
        return self._pool

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_pool": None}

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        return self.venv.step_wait()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
        self.venv.close()
