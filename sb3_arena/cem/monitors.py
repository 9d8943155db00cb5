"""SB3's own monitors around a user's env. They do not see the episodes that CEM cuts or that workers play."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

from sb3_arena.common.monitor import EpisodeMonitor, record_episode
from sb3_arena.common.vec_wrapper import layers


class Monitors:
    """All the monitors of `env` that live in this process."""

    def __init__(self, env: VecEnv) -> None:
        self.env, stack = env, layers(env)
        singles = stack[-1].envs if isinstance(stack[-1], DummyVecEnv) else []
        self.of_singles: list[Any] = [unwrap_wrapper(single, Monitor) for single in singles]
        self.of_all: list[Any] = [
            each for each in stack if isinstance(each, VecMonitor) and not isinstance(each, EpisodeMonitor)
        ]

    def record(self, index: int, info: dict[str, Any], timesteps: int) -> None:
        """Add an episode that they have not seen end, given its env's index and its last `info`."""
        record_episode(self.env, info, timesteps)
        if (episode := info.get("episode")) is None:
            return
        own: Any = self.of_singles[index] if len(self.of_singles) == self.env.num_envs else None
        for monitor in [own, *self.of_all] if own else self.of_all:
            row = {"r": episode["r"], "l": episode["l"], "t": round(time.time() - monitor.t_start, 6)}
            if monitor is own:
                monitor.episode_returns.append(row["r"])
                monitor.episode_lengths.append(row["l"])
                monitor.episode_times.append(row["t"])
            if monitor.results_writer:
                monitor.results_writer.write_row(row | {key: info.get(key) for key in monitor.info_keywords})

    def mute(self) -> list[tuple[Any, str, Any]]:
        """Take their files from them. Returns the arguments of `setattr` that give each one back."""
        holders = [(monitor, "results_writer") for monitor in [*self.of_singles, *self.of_all] if monitor]
        holders += [(layer, "log") for layer in layers(self.env) if isinstance(layer, EpisodeMonitor)]
        taken = [(monitor, name, getattr(monitor, name)) for monitor, name in holders]
        for monitor, name in holders:
            setattr(monitor, name, None)
        return taken

    @contextmanager
    def muted(self) -> Iterator[None]:
        """A copy of the env that is made within this block writes to no file."""
        taken = self.mute()
        try:
            yield
        finally:
            for arguments in taken:
                setattr(*arguments)
