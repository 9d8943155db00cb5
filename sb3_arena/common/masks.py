"""Action masks: which discrete choices an env allows in its present state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_arena.common.vec_wrapper import TransparentWrapper, first_infos

MASK_KEY = "action_mask"


def mask_size(action_space: spaces.Space) -> int:
    """As in sb3-contrib: a flag for each option of each choice, end to end. 0 for actions that take no mask."""
    is_discrete = isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    return is_discrete * spaces.flatdim(action_space) * (2 if isinstance(action_space, spaces.MultiBinary) else 1)


def as_masks(masks: Any, n_rows: int, size: int) -> np.ndarray:
    """Masks in any of their usual forms -> (n_rows, size), True where a choice is allowed."""
    if isinstance(masks, list | tuple) and isinstance(masks[0], list | tuple | np.ndarray):
        # Gymnasium gives a MultiDiscrete mask as one array for each choice.
        masks = np.concatenate([np.hstack(mask) if isinstance(mask, tuple) else mask for mask in masks], None)
    flags = np.asarray(masks) != 0
    if flags.size != n_rows * size:
        raise ValueError(
            f"An action mask needs one flag for each option, {size} here, and this one has {flags.size / n_rows:g}."
            if size
            else "Action masks are for Discrete, MultiDiscrete and MultiBinary actions."
        )
    return flags.reshape(n_rows, size)


def observed_masks(observations: Any, size: int) -> Any:
    """The masks among a batch of Dict observations, in numpy or torch, or None. Of stacked frames the last counts."""
    if not (size and isinstance(observations, dict) and MASK_KEY in observations):
        return None
    flags = observations[MASK_KEY]
    flags = flags.reshape(flags.shape[0], -1)
    if flags.shape[1] % size:
        raise ValueError(f"The observation's {MASK_KEY} needs one flag for each option: {size}, not {flags.shape[1]}.")
    return flags[:, -size:] > 0  # That still holds once a wrapper has standardised them.


class MaskReader:
    """Finds an env's masks: from `action_masks()`, else an observation's `action_mask`, else `info["action_mask"]`."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self.size = env, mask_size(env.action_space)
        self.has_method = bool(self.size) and env.has_attr("action_masks")
        self._in_infos = any(MASK_KEY in info for info in first_infos(env))

    def read(
        self, observations: Any, infos: Sequence[dict[str, Any]] | None = None, dones: np.ndarray | None = None
    ) -> np.ndarray | None:
        """The masks (envs, options) for `observations`, or None. Pass the step's infos and dones, or none on reset."""
        if not self.size:
            return None
        if self.has_method:
            return as_masks(self.env.env_method("action_masks"), self.env.num_envs, self.size)
        if isinstance(observations, dict) and MASK_KEY in observations:
            return observed_masks(observations, self.size)
        if infos is not None and not (self._in_infos or MASK_KEY in infos[0]):
            return None
        # The info of an episode's last step is about the state that it ended in, not about the new episode's first.
        if infos is None or dones is None:
            infos = first_infos(self.env)
        elif dones.any():
            firsts = first_infos(self.env)
            infos = [first if done else info for first, info, done in zip(firsts, infos, dones, strict=False)]
        if not any(MASK_KEY in info for info in infos):
            return None
        self._in_infos = True
        everything = np.ones(self.size, bool)
        return as_masks([info.get(MASK_KEY, everything) for info in infos], self.env.num_envs, self.size)


class MaskKeeper(TransparentWrapper):
    """Keeps the masks of the observations that it last gave, for a caller of `predict` that knows nothing of masks."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.reader = MaskReader(venv)
        self.observations: Any = None
        self.masks: np.ndarray | None = None

    def reset(self) -> Any:
        self.observations = self.venv.reset()
        self.masks = self.reader.read(self.observations)
        return self.observations

    def step_wait(self) -> Any:
        self.observations, rewards, dones, infos = self.venv.step_wait()
        self.masks = self.reader.read(self.observations, infos, dones)
        return self.observations, rewards, dones, infos


def keep_masks_for_evaluations(callback: BaseCallback | None) -> list[MaskKeeper]:
    """Put a `MaskKeeper` around the env of each of SB3's `EvalCallback`s in a tree of callbacks."""
    children = getattr(callback, "callbacks", None) or [getattr(callback, "callback", None)]
    keepers = [keeper for child in children if child is not None for keeper in keep_masks_for_evaluations(child)]
    # SB3 pairs the wrappers of a normalised env with the training env's, so there is no room for one more.
    if isinstance(callback, EvalCallback) and unwrap_vec_normalize(callback.eval_env) is None:
        if not isinstance(callback.eval_env, MaskKeeper):
            callback.eval_env = MaskKeeper(callback.eval_env)
        keepers.append(callback.eval_env)
    return keepers
