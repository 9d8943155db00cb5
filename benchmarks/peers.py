"""Other libraries' algorithms with rl_zoo3's tuned settings, and their best steps a second."""

from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import yaml
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

LIBRARIES = {
    "ARS": "sb3_contrib",
    **dict.fromkeys(["PPO", "TD3", "SAC"], "stable_baselines3"),
    **dict.fromkeys(["SBX PPO", "SBX TD3", "SBX SAC"], "sbx"),
}


@cache
def _zoo_file(algorithm: str) -> dict[str, Any]:
    # Importing rl_zoo3 would replace Gymnasium's TimeLimit for the whole process.
    return yaml.safe_load((Path(find_spec("rl_zoo3").origin).parent / f"hyperparams/{algorithm}.yml").read_text())


class Peer:
    """One of `LIBRARIES` as the zoo configures it for an env, or for the env's version before."""

    def __init__(self, name: str, env_id: str) -> None:
        self.name, self.env_id = name, env_id
        algorithm, sections = name.split()[-1], _zoo_file(name.split()[-1].lower())
        stem, _, version = env_id.rpartition("-v")
        section = sections.get(env_id) or sections[f"{stem}-v{int(version) - 1}"]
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


def _value(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("lin_"):
        return LinearSchedule(float(value.removeprefix("lin_")), 0, 1)
    if isinstance(value, str) and value.startswith("dict("):
        return eval(value, {"nn": torch.nn})  # As the zoo reads its own files.
    return value
