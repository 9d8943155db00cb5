"""Other libraries' algorithms with rl_zoo3's tuned settings, and their best steps a second."""

import time
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import yaml
from sb3_contrib.common.vec_env.async_eval import AsyncEval
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize

from benchmarks.race import Finished

LIBRARIES = {
    "ARS": "sb3_contrib",
    **dict.fromkeys(["PPO", "TD3", "SAC"], "stable_baselines3"),
    **dict.fromkeys(["SBX PPO", "SBX TD3", "SBX SAC"], "sbx"),
}


@cache
def _zoo_file(algorithm: str) -> dict[str, Any]:
    # Importing rl_zoo3 would replace Gymnasium's TimeLimit for the whole process.
    return yaml.safe_load((Path(find_spec("rl_zoo3").origin).parent / f"hyperparams/{algorithm}.yml").read_text())


def zoo_section(name: str, env_id: str) -> dict[str, Any] | None:
    """The zoo's settings of a peer for an env, or else for the env's version before."""
    sections = _zoo_file(name.split()[-1].lower())
    stem, _, version = env_id.rpartition("-v")
    return sections.get(env_id) or sections.get(f"{stem}-v{int(version) - 1}")


class Peer:
    """One of `LIBRARIES` as the zoo configures it for an env."""

    def __init__(self, name: str, env_id: str) -> None:
        self.name, self.env_id = name, env_id
        algorithm, section = name.split()[-1], zoo_section(name, env_id)
        self.model_class = getattr(import_module(LIBRARIES[name]), algorithm)
        self.settings = {key: _value(value) for key, value in section.items()}
        self.budget, self.n_envs = int(self.settings.pop("n_timesteps")), self.settings.pop("n_envs", 1)
        self.normalize = self.settings.pop("normalize", False)
        self.noise = self.settings.pop("noise_type", None) and self.settings.pop("noise_std")
        if LIBRARIES[name] == "sbx" and "activation_fn" in self.settings.get("policy_kwargs", {}):
            activation = self.settings["policy_kwargs"]["activation_fn"].__name__.lower()
            self.settings["policy_kwargs"]["activation_fn"] = getattr(import_module("flax.linen"), activation)

    def make_env(self, seed: int, vec_env_cls: type = DummyVecEnv) -> VecEnv:
        # Given an id, SB3 would turn rendering on.
        env = make_vec_env(partial(gym.make, self.env_id), self.n_envs, seed, vec_env_cls=vec_env_cls)
        if self.normalize:
            options = {} if self.normalize is True else self.normalize
            env = VecNormalize(env, gamma=self.settings.get("gamma", 0.99), **options)
        return env

    def build(self, seed: int, vec_env_cls: type = DummyVecEnv, **changes: Any) -> BaseAlgorithm:
        env, settings = self.make_env(seed, vec_env_cls), {**self.settings, **changes}
        if self.noise:
            zeros = np.zeros(env.action_space.shape)
            settings["action_noise"] = NormalActionNoise(zeros, zeros + self.noise)
        return self.model_class(env=env, seed=seed, device="cpu", **settings)

    def ways(self) -> list[str]:
        """The ways in which it can use two cores. JAX starts threads by itself."""
        if self.name == "ARS":
            return ["two AsyncEval processes"]
        threads = ["JAX's threads"] if LIBRARIES[self.name] == "sbx" else ["one thread", "two threads"]
        return threads + ["subprocess envs"] * (self.n_envs > 1)

    def steps_per_second(self, way: str, seconds: float = 3) -> float:
        """Time whole updates after the first two, which compile. They are made smaller, at the same work a step."""
        limits = {"n_steps": 2048 // self.n_envs, "n_delta": 8, "n_top": 8, "learning_starts": 0}
        changes = {key: min(self.settings[key], limit) for key, limit in limits.items() if key in self.settings}
        torch.set_num_threads(1)
        vec_env_cls = SubprocVecEnv if way == "subprocess envs" else DummyVecEnv
        model, stopwatch, arguments = self.build(0, vec_env_cls, **changes), _Stopwatch(seconds), {}
        if way == "two AsyncEval processes":
            arguments["async_eval"] = AsyncEval([partial(self.make_env, i) for i in range(2)], model.policy)
        torch.set_num_threads(2 if way == "two threads" else 1)
        with suppress(Finished):
            model.learn(self.budget, stopwatch, **arguments)
        for opened in model.env, *arguments.values():
            opened.close()
        return stopwatch.rate


class _Stopwatch(BaseCallback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.n_updates = seconds, -1

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        self.n_updates += 1
        now, steps = time.perf_counter(), self.model.num_timesteps
        if self.n_updates <= 2:
            self.start, self.first_step = now, steps
        elif now - self.start >= self.seconds:
            self.rate = (steps - self.first_step) / (now - self.start)
            raise Finished


def _value(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("lin_"):
        return LinearSchedule(float(value.removeprefix("lin_")), 0, 1)
    if isinstance(value, str) and value.startswith("dict("):
        return eval(value, {"nn": torch.nn})  # As the zoo reads its own files.
    return value
