"""``--vec-env subproc``, in processes that outlast Ctrl-C, since a run still steps them and reads their statistics."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_arena.common.processes import ignore_ctrl_c

_SECONDS_TO_CLOSE = 3.0


class EnvProcesses(SubprocVecEnv):
    """After a `KeyboardInterrupt` within a step, it is fit only to be closed."""

    def __init__(self, env_fns: list[Callable[[], gym.Env]], start_method: str | None = None) -> None:
        super().__init__([partial(_make_in_worker, make) for make in env_fns], start_method)

    def close(self) -> None:
        """SB3's would wait for ever for an answer that an interrupted step has read already, or for a hung env."""
        for remote in self.remotes:
            with suppress(OSError):
                remote.send(("close", None))
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for process, remote in zip(self.processes, self.remotes, strict=True):
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            remote.close()
        self.closed = True


def _make_in_worker(make: Callable[[], gym.Env]) -> gym.Env:
    ignore_ctrl_c()
    return make()
