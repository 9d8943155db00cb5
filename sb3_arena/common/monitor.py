"""The one account of episodes, which logs, callbacks, evaluation, tuning and `enjoy` all read.

An episode ends when the outermost wrapper ends it, except that a lost Atari life does not end the game. It scores by
the env's own rule: `info["match_score"]` where the env gives one, or else the sum of its rewards before any wrapper
changes them. Its record is `info["episode"]`, with SB3's keys `r`, `l` and `t`, the monitor's keywords and, for
a match, `team/NAME` and `agent/NAME`.
"""

import csv
import json
import os
import time
from array import array
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor, VecNormalize, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_arena.common.scores import MatchScores, with_agent_metrics
from sb3_arena.common.vec_wrapper import TransparentWrapper

Info = dict[str, Any]

#: SB3's `EpisodicLifeEnv` and its many copies tell a lost game from a lost life by this attribute.
_GAME_OVER = "was_real_done"


class EpisodeMonitor(TransparentWrapper, VecMonitor):
    """Records the episodes of a whole VecEnv, at a cost that grows with finished episodes and not with envs.

    The record of a monitor further in is kept, since it was taken before any reward wrapper.

    :param venv: the envs to watch.
    :param monitor_dir: folder for one file of all their episodes: `0.monitor.csv`, or the next free number.
    :param info_keywords: entries of an episode's last `info` to add to its record.
    """

    def __init__(
        self, venv: VecEnv, monitor_dir: str | os.PathLike[str] | None = None, info_keywords: Sequence[str] = ()
    ) -> None:
        VecEnvWrapper.__init__(self, venv)
        self.info_keywords = tuple(info_keywords)
        self.sides = MatchScores.of(venv)
        #: The file's columns after the four that it always has.
        self.columns = (*self.info_keywords, *(self.sides.columns if self.sides else ()))
        self.monitored_inside = has_monitor(venv)
        self.has_lives = self.monitored_inside and venv.has_attr(_GAME_OVER)
        self.episode_returns: np.ndarray = np.zeros(self.num_envs)
        self.episode_starts = np.zeros(self.num_envs, np.int64)
        self.n_steps = self.n_episodes = 0
        #: The index and last info of each env whose episode ended in the latest step.
        self.ended: list[tuple[int, Info]] = []
        self.latest_infos: Sequence[Info] = ()
        #: The score of every episode that it has recorded, in order.
        self.scores = array("d")
        self.reset_ends_episodes = True
        self.t_start = time.time()
        self.count_timesteps_from(0, self.num_envs)
        self.log: EpisodeLog | None = None
        if monitor_dir is not None:
            paths = (Path(monitor_dir, f"{number}.monitor.csv") for number in count())
            self.write_to(next(path for path in paths if not path.exists()))

    def write_to(self, path: Path) -> None:
        """Start the file, or add to it, as a resumed run does."""
        spec = self.get_attr("spec", 0)[0] if self.has_attr("spec") else None
        self.log = EpisodeLog(path, {"t_start": self.t_start, "env_id": str(spec and spec.id)}, self.columns)

    def count_timesteps_from(self, timesteps: int, per_step: int) -> None:
        """Make the file's timesteps those of a model that has trained before, or that sees each agent as an env."""
        self.first_timestep, self.timesteps_per_step = timesteps - self.n_steps * per_step, per_step

    def reset(self) -> Any:
        if self.reset_ends_episodes:
            self.episode_returns[:] = 0
            self.episode_starts[:] = self.n_steps
            if self.sides:
                self.sides.totals[:] = 0
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.episode_returns += rewards
        if self.sides:
            self.sides.add(rewards, infos)
        self.n_steps += 1
        self.latest_infos, self.ended = infos, []
        for index in dones.nonzero()[0].tolist():
            self.end_episode(index, infos[index])
        if self.ended and self.log:
            self.log.flush()
        return observations, rewards, dones, infos

    def end_episode(self, index: int, info: Info) -> None:
        """Record the episode of the env at `index`, which is done, in its `info`."""
        if not (self.monitored_inside and "episode" in info):
            if self.has_lives:
                return
            info["episode"] = self._counted(index)
            # A vector env that resets on the next step ends its episodes one empty step late.
            info["episode"]["l"] -= info.get("idle_step", False)
        episode = info["episode"]
        if self.sides:
            episode.update(self.sides.record(index, info))
            self.sides.totals[index] = 0
        episode["r"] = round(float(info.get("match_score", episode["r"])), 6)
        entries = with_agent_metrics(info) if self.info_keywords else info
        for key in self.info_keywords:
            if key not in entries:
                raise ValueError(f"info_keywords names {key!r}, but an episode's last info has only {list(entries)}.")
            episode[key] = entries[key]
        self.episode_returns[index] = 0
        self.episode_starts[index] = self.n_steps
        self.ended.append((index, info))
        # Summed lengths would leave out the episodes that other envs still have in play.
        self.record(episode, self.first_timestep + self.n_steps * self.timesteps_per_step)

    def record(self, episode: Info, timesteps: int) -> None:
        """Stamp, count and log an episode that ended after so many timesteps of training."""
        episode["t"] = round(time.time() - self.t_start, 6)
        self.n_episodes += 1
        self.scores.append(episode["r"])
        if self.log:
            self.log.add(episode, timesteps)

    def so_far(self, index: int) -> Info:
        """The record of the episode that the env at `index` has in play, were it cut now."""
        episode, env = self._counted(index), self.venv.unwrapped
        if self.monitored_inside and self.venv.has_attr("rewards"):
            rewards = self.venv.get_attr("rewards", index)[0]
            episode = {"r": sum(rewards), "l": len(rewards)}
        if self.sides:
            episode.update(self.sides.record(index, self.latest_infos[index] if episode["l"] else {}))
        if hasattr(env, "match_scores"):
            episode["r"] = env.match_scores()[index]
        elif episode["l"]:
            episode["r"] = self.latest_infos[index].get("match_score", episode["r"])
        return {**episode, "r": round(float(episode["r"]), 6)}

    def _counted(self, index: int) -> Info:
        return {"r": self.episode_returns.item(index), "l": self.n_steps - self.episode_starts.item(index)}

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs: the episodes in play and the clock."""
        return {
            "episode_returns": self.episode_returns.copy(),
            "episode_starts": self.episode_starts.copy(),
            "agent_totals": self.sides and self.sides.totals.copy(),
            "n_steps": self.n_steps,
            "seconds": time.time() - self.t_start,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episode_returns[:] = state["episode_returns"]
        self.episode_starts[:], self.n_steps = state["episode_starts"], state["n_steps"]
        self.t_start = time.time() - state["seconds"]
        if self.sides:
            self.sides.totals[:] = state.get("agent_totals", 0)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "log": None}  # A copy does not write to the same file.

    def close(self) -> None:
        try:
            if self.log:
                self.log.close()
        finally:
            self.venv.close()


class EpisodeLog:
    """A monitor file in SB3's form, with a further column for the timesteps at which each episode ended."""

    def __init__(self, path: Path, header: dict[str, Any], keywords: Sequence[str]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file, self.keywords = path.open("a", newline="", encoding="utf-8"), keywords
        self.writer = csv.writer(self.file, lineterminator="\n")
        if self.file.tell() == 0:
            self.file.write(f"#{json.dumps(header)}\n")
            self.writer.writerow(["r", "l", "t", "timesteps", *keywords])
            self.flush()

    def add(self, episode: Info, timesteps: int) -> None:
        self.writer.writerow([episode["r"], episode["l"], episode["t"], timesteps, *map(episode.get, self.keywords)])

    def flush(self) -> None:
        self.file.flush()

    def close(self) -> None:
        self.file.close()


def has_monitor(venv: VecEnv) -> bool:
    return unwrap_vec_wrapper(venv, VecMonitor) is not None or bool(venv.env_is_wrapped(Monitor)[0])


def monitored(venv: VecEnv) -> VecEnv:
    """A user's VecEnv with an `EpisodeMonitor`, unless it has one.

    One with `VecNormalize` is left alone: SB3's `EvalCallback` needs the same layers on it as on its own env.
    """
    is_left_alone = unwrap_vec_wrapper(venv, EpisodeMonitor) or unwrap_vec_wrapper(venv, VecNormalize)
    return venv if is_left_alone else EpisodeMonitor(venv)


def record_episode(venv: VecEnv, info: Info, timesteps: int) -> None:
    """Add to the account of `venv` an episode that a copy of it played elsewhere, given that episode's last `info`."""
    monitor = unwrap_vec_wrapper(venv, EpisodeMonitor)
    if monitor and "episode" in info:
        monitor.record(info["episode"], timesteps)
        if monitor.log:
            monitor.log.flush()


def monitor_env(env: gym.Env, wrapper_class: Callable[[gym.Env], gym.Env] | None = None, **kwargs: Any) -> gym.Env:
    """Prepare one env for an `EpisodeMonitor`: its rewards are noted inside the wrappers, and its ends outside them.

    :param env: the env. If it has SB3's `Monitor`, the rewards are those that this one sees.
    :param wrapper_class: wraps the env.
    :param kwargs: as for SB3's `Monitor`.
    """
    inner: Any = unwrap_wrapper(env, Monitor)
    if wrapper_class is None and (inner is None or inner is env):
        return inner or Monitor(env, **kwargs)
    if inner is None:
        env = inner = _OwnRewards(env, **kwargs)
    return _OuterEnds(wrapper_class(env) if wrapper_class else env, inner)


class _OwnRewards(Monitor):
    """Notes the env's rewards and adds nothing to `info`, where wrappers further out may keep statistics too."""

    reset_ends_episode = False

    def reset(self, **kwargs: Any) -> Any:
        rewards = self.rewards
        result = super().reset(**kwargs)
        if not self.reset_ends_episode:  # A wrapper restarts the env within an episode of its own.
            self.rewards = rewards
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.rewards.append(float(result[1]))
        self.total_steps += 1
        return result

    def remember(self, episode: Info) -> None:
        """For `Monitor.get_episode_rewards` and the like."""
        self.episode_returns.append(episode["r"])
        self.episode_lengths.append(episode["l"])
        self.episode_times.append(episode["t"])


class _OuterEnds(gym.Wrapper):
    """Makes a record of the rewards that `inner` has noted, when the wrappers around it end the episode."""

    def __init__(self, env: gym.Env, inner: Any) -> None:
        super().__init__(env)
        self.inner, self.has_lives, self.lost_a_life = inner, env.has_wrapper_attr(_GAME_OVER), False

    @property
    def rewards(self) -> list[float]:
        return self.inner.rewards

    def reset(self, **kwargs: Any) -> Any:
        if self.has_lives and not self.lost_a_life:  # Or the reset would carry on the game.
            self.env.set_wrapper_attr(_GAME_OVER, True)
        self.inner.reset_ends_episode, self.lost_a_life = True, False
        result = self.env.reset(**kwargs)
        self.inner.reset_ends_episode = False
        return result

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = dict(info)
            earlier = info.pop("episode", None) if isinstance(info.get("episode"), dict) else None
            self.lost_a_life = self.has_lives and not truncated and not self.env.get_wrapper_attr(_GAME_OVER)
            if not self.lost_a_life:
                inner = self.inner
                keywords = {key: info[key] for key in inner.info_keywords if key in info}
                own = {"r": sum(inner.rewards), "l": len(inner.rewards), "t": time.time() - inner.t_start}
                if isinstance(inner, _OwnRewards):
                    inner.remember(own)
                info["episode"] = {**(earlier or {}), **keywords, **inner.current_reset_info, **own}
                inner.rewards, inner.needs_reset = [], True
        return observation, reward, terminated, truncated, info


class VecOuterEnds(TransparentWrapper):
    """Goes outside VecEnv wrappers that may end episodes, and tells the `EpisodeMonitor` inside them when they do."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.monitor: Any = unwrap_vec_wrapper(venv, EpisodeMonitor)

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        monitor = self.monitor
        monitor.reset_ends_episodes = False
        observations, rewards, dones, infos = self.venv.step_wait()
        monitor.reset_ends_episodes = True
        for outer in dones.nonzero()[0].tolist():
            index = outer * monitor.num_envs // self.num_envs  # A match may have become an env for each agent.
            if monitor.episode_starts[index] < monitor.n_steps:
                monitor.end_episode(index, infos[outer])
        return observations, rewards, dones, infos
