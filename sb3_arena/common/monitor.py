"""Episode scores for a whole VecEnv, at a cost that grows with finished episodes and not with slots."""

import csv
import json
import os
import time
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn


class EpisodeMonitor(VecMonitor):
    """SB3's `VecMonitor`, reporting `info["match_score"]` as the episode's score where the env gives one.

    Where the envs inside have a `Monitor`, its figures are kept, since they are taken before any reward wrapper.

    :param monitor_dir: folder for a file of every slot's episodes: `0.monitor.csv`, or the next free number.
    """

    def __init__(
        self, venv: VecEnv, monitor_dir: str | os.PathLike[str] | None = None, info_keywords: tuple[str, ...] = ()
    ) -> None:
        VecEnvWrapper.__init__(self, venv)
        self.info_keywords = tuple(info_keywords)
        self.monitored_inside = venv.env_is_wrapped(Monitor)[0]
        self.episode_returns: np.ndarray = np.zeros(self.num_envs)
        self.episode_starts = np.zeros(self.num_envs, np.int64)
        self.n_steps = 0
        #: Where the file's count of timesteps starts, for a model that has been trained before.
        self.first_step = 0
        self.t_start = time.time()
        self.file: TextIO | None = None
        if monitor_dir is not None:
            self.write_to(monitor_dir, next(n for n in count() if not Path(monitor_dir, f"{n}.monitor.csv").exists()))

    def write_to(self, monitor_dir: str | os.PathLike[str], number: int = 0) -> None:
        """Start the file, or add to it, as a resumed run does."""
        path = Path(monitor_dir, f"{number}.monitor.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file = path.open("a", newline="", encoding="utf-8")
        columns = "r", "l", "t", "timesteps", *self.info_keywords
        self.writer = csv.DictWriter(self.file, columns, extrasaction="ignore", lineterminator="\n")
        if self.file.tell() == 0:
            spec = self.get_attr("spec", 0)[0] if self.has_attr("spec") else None
            self.file.write(f"#{json.dumps({'t_start': self.t_start, 'env_id': str(spec and spec.id)})}\n")
            self.writer.writeheader()
            self.file.flush()

    def reset(self) -> Any:
        self.episode_returns[:] = 0
        self.episode_starts[:] = self.n_steps
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.episode_returns += rewards
        self.n_steps += 1
        finished = dones.nonzero()[0].tolist()
        for slot in finished:
            self._report(slot, infos[slot])
        if finished and self.file:
            self.file.flush()
        return observations, rewards, dones, infos

    def _report(self, slot: int, info: dict[str, Any]) -> None:
        if not self.monitored_inside:
            length = self.n_steps - self.episode_starts.item(slot)
            info["episode"] = {"r": self.episode_returns.item(slot), "l": length}
            info["episode"].update((key, info[key]) for key in self.info_keywords)
        self.episode_returns[slot] = 0
        self.episode_starts[slot] = self.n_steps
        if "episode" in info:  # A lost Atari life is `done`, but the game goes on.
            episode = info["episode"]
            episode["r"] = round(float(info.get("match_score", episode["r"])), 6)
            episode["t"] = round(time.time() - self.t_start, 6)
            if self.file:
                # Summed lengths would leave out the episodes that other slots still have in play.
                self.writer.writerow({**episode, "timesteps": self.first_step + self.n_steps * self.num_envs})

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs: the episodes in play, the clock, and how much of the file is written."""
        return {
            "episode_returns": self.episode_returns.copy(),
            "episode_starts": self.episode_starts.copy(),
            "n_steps": self.n_steps,
            "seconds": time.time() - self.t_start,
            "file_size": self.file.tell() if self.file else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to `state`, dropping rows written since: the resumed run plays those episodes again."""
        self.episode_returns[:] = state["episode_returns"]
        self.episode_starts[:], self.n_steps = state["episode_starts"], state["n_steps"]
        self.t_start = time.time() - state["seconds"]
        if self.file and state["file_size"] is not None:
            # After a power cut the file may be shorter than that, and end halfway through a row.
            self.file.truncate(Path(self.file.name).read_bytes().rfind(b"\n", 0, state["file_size"]) + 1)
            self.file.seek(0, os.SEEK_END)

    def close(self) -> None:
        if self.file:
            self.file.close()
        self.venv.close()


def position(env: VecEnv) -> list[Any] | None:
    """Something that changes whenever the env steps or an episode is cut short. None if no monitor can tell."""
    if monitor := unwrap_vec_wrapper(env, EpisodeMonitor):
        return [id(env), monitor.n_steps, monitor.episode_starts.tolist()]
    if all(env.env_is_wrapped(Monitor)):
        return [id(env), env.get_attr("total_steps"), list(map(len, env.get_attr("rewards")))]
    return None
