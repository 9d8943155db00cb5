"""CEM, REINFORCE with decayed episodes, Pong and two-agent DDPG for Stable-Baselines3."""

from typing import TYPE_CHECKING

import gymnasium

from sb3_arena.common.lazy import lazy_names

if TYPE_CHECKING:
    from sb3_arena.cem import CEM as CEM
    from sb3_arena.common.symmetry import Symmetry as Symmetry
    from sb3_arena.envs.make import make_vec_env as make_vec_env
    from sb3_arena.maddpg import MADDPG as MADDPG
    from sb3_arena.maddpg import FlippedReplayBuffer as FlippedReplayBuffer
    from sb3_arena.maddpg import check_symmetry as check_symmetry
    from sb3_arena.reinforce import REINFORCE as REINFORCE
    from sb3_arena.reinforce import PongPolicy as PongPolicy

__version__ = "0.1.0"

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "CEM": "sb3_arena.cem",
        "Symmetry": "sb3_arena.common.symmetry",
        "REINFORCE": "sb3_arena.reinforce",
        "PongPolicy": "sb3_arena.reinforce",
        "MADDPG": "sb3_arena.maddpg",
        "FlippedReplayBuffer": "sb3_arena.maddpg",
        "check_symmetry": "sb3_arena.maddpg",
        "make_vec_env": "sb3_arena.envs.make",
    },
)

gymnasium.register("sb3_arena/Pong-v0", "sb3_arena.envs.pong.env:PongEnv", max_episode_steps=27_000)
gymnasium.register("sb3_arena/Tennis-v0", "sb3_arena.envs.tennis.env:TennisEnv", max_episode_steps=1001)
