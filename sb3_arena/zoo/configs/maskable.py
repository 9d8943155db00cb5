"""sb3-contrib's MaskablePPO, finding masks wherever our own algorithms do."""

from typing import Any

import numpy as np
import sb3_contrib
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_arena.common.masks import MaskReader
from sb3_arena.common.vec_wrapper import TransparentWrapper
from sb3_arena.envs.self_play import SelfPlay


class MaskablePPO(sb3_contrib.MaskablePPO):
    """Learns as the original does, and its files open in the original, which knows only ``action_masks()``."""

    #: The masks that go with ``_last_obs``.
    _last_masks: np.ndarray | None = None

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.env is None or self.num_timesteps or (reader := MaskReader(self.env)).has_method:
            return
        if self_play := unwrap_vec_wrapper(self.env, SelfPlay):  # It cannot be reset without a learner.
            self_play.connect(self)
        if reader.read(self.env.reset()) is None:
            raise ValueError(
                'The env gives no action masks. Give it an action_masks() method, or an "action_mask" in its infos '
                "or its observations, or use ppo."
            )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        before = self._last_obs
        result = super()._setup_learn(*args, **kwargs)
        if self.env is not None and (self._last_obs is not before or self._last_masks is None):  # The env was reset.
            self._last_masks = MaskReader(self.env).read(self._last_obs)
        return result

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> bool:
        return super().collect_rollouts(_WithMasks(env, self), *args, **kwargs)


class _WithMasks(TransparentWrapper):
    """Answers ``action_masks`` for the length of a rollout."""

    def __init__(self, venv: VecEnv, model: MaskablePPO) -> None:
        super().__init__(venv)
        self.model, self.reader = model, MaskReader(venv)

    def reset(self) -> Any:
        observations = self.venv.reset()
        self.model._last_masks = self.reader.read(observations)
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.model._last_masks = self.reader.read(observations, infos, dones)
        return observations, rewards, dones, infos

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == "action_masks" or self.venv.has_attr(attr_name)

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if method_name != "action_masks":
            return self.venv.env_method(method_name, *args, **kwargs)
        masks = self.model._last_masks
        return list(np.ones((self.num_envs, self.reader.size), bool) if masks is None else masks)
