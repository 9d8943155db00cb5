"""ALE's own Pong, as `PongPolicy` sees and plays it."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from sb3_arena.common.checks import check_choice
from sb3_arena.envs.pong.emulators import ALE_ACTIONS, FRAMES_PER_STEP, PICTURE_SHAPES, SCREEN_SHAPE, STILL, lit_pixels
from sb3_arena.envs.pong.env import BatchedAlePong
from sb3_arena.envs.pong.inputs import check_actions, observation_space, observe

_ALE = "ale_py.env:AtariEnv"
#: The values of ALE's arguments under which the fast emulators play the same game.
_AS_FAST: dict[str, list[Any]] = {
    "game": ["pong"],
    "frameskip": [1, 2, 4],
    "obs_type": ["rgb", "grayscale"],
    "full_action_space": [False, True],
    "render_mode": [None, "rgb_array"],
}


def _check_is_pong(env: gym.Env) -> None:
    spec = env.unwrapped.spec
    if not hasattr(env.unwrapped, "ale") or (spec and spec.kwargs.get("game", "pong") != "pong"):
        raise ValueError(
            f"Only Pong is supported by PongPolicy and PongInput, not {spec.id if spec else env.unwrapped}. Use "
            "ALE/Pong-v5 or PongNoFrameskip-v4. For another Atari game, use CnnPolicy with SB3's AtariWrapper."
        )
    shape = env.observation_space.shape
    if shape not in (SCREEN_SHAPE, (*SCREEN_SHAPE, 3)) or not isinstance(env.action_space, spaces.Discrete):
        raise ValueError(
            f"PongInput reads ALE's own screen and presses its buttons, but this env has {env.observation_space} and "
            f"{env.action_space}. Leave obs_type and continuous at their defaults, and use no other preprocessing."
        )


class PongInput(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Gives `PongPolicy`'s input for ALE's Pong. Action 0 moves down, 1 moves up and 2 stands still.

    A step lasts until at least 4 frames have passed, so frames are skipped once whether or not the env skips them.
    Rewards, the ends of games and sticky actions are the env's own.

    :param env: `gymnasium.make("ALE/Pong-v5")`, or another of ALE's ids for Pong.
    :param observation: "centred" is the court as seen from our paddle. "court", "screen" and "positions" are as in
        `sb3_arena/Pong-v0`.
    """

    def __init__(self, env: gym.Env, observation: str = "centred") -> None:
        check_choice("observation", observation, PICTURE_SHAPES)
        _check_is_pong(env)
        gym.utils.RecordConstructorArgs.__init__(self, observation=observation)
        super().__init__(env)
        self.observation = observation
        self.observation_space, self.action_space = observation_space(observation), spaces.Discrete(len(ALE_ACTIONS))
        self.metadata = {**env.metadata, "render_fps": BatchedAlePong.render_fps}
        meanings = env.unwrapped.get_action_meanings()  # type: ignore[attr-defined]
        self._buttons = [meanings.index(action.name) for action in ALE_ACTIONS]
        self._pictures = np.zeros((2, *PICTURE_SHAPES[observation]), np.uint8)
        self._frame = 0

    def _picture(self, screen: np.ndarray) -> np.ndarray:
        # Red alone tells each of Pong's colours from the background.
        return lit_pixels(np.atleast_3d(screen)[None, :, :, 0], self.observation)[0]

    def _observe(self, last_action: int) -> np.ndarray:
        return observe(self.observation, self._pictures[None].copy(), np.array([last_action]))[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        screen, info = self.env.reset(seed=seed, options=options)
        self._pictures[:], self._frame = self._picture(screen), info["episode_frame_number"]
        return self._observe(STILL), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = np.asarray(action).item()
        check_actions([action], len(ALE_ACTIONS))
        points, last_frame = 0.0, self._frame + FRAMES_PER_STEP
        while True:
            screen, reward, terminated, truncated, info = self.env.step(self._buttons[int(action)])
            points, self._frame = points + float(reward), info["episode_frame_number"]
            if terminated or truncated or self._frame >= last_frame:
                break
        self._pictures[:] = self._pictures[1], self._picture(screen)
        return self._observe(int(action)), points, terminated, truncated, info

    @staticmethod
    def batched(
        spec: EnvSpec, n_envs: int, env_kwargs: dict[str, Any], observation: str = "centred"
    ) -> BatchedAlePong | None:
        """For `make_vec_env`: the fast emulators, if they play the same game as this wrapper would. Otherwise None.

        :param spec: the env that would be wrapped.
        :param n_envs: how many games to play at once.
        :param env_kwargs: the env's own arguments.
        :param observation: as for the wrapper.
        """
        if spec.entry_point != _ALE or spec.additional_wrappers or spec.max_episode_steps:
            return None
        arguments = {**spec.kwargs, **env_kwargs}
        sticky_actions = arguments.pop("repeat_action_probability", 0.25)
        n_steps, left_over = divmod(arguments.pop("max_num_frames_per_episode", None) or 0, FRAMES_PER_STEP)
        if left_over or not all(value in _AS_FAST.get(name, ()) for name, value in arguments.items()):
            return None
        env = BatchedAlePong(n_envs, n_steps or None, observation, sticky_actions, noop_max=0)
        env.spec = spec
        return env
