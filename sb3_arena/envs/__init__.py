"""Environments: batched simulators, and adapters for other people's."""

from typing import TYPE_CHECKING

from sb3_arena.common.lazy import lazy_names

if TYPE_CHECKING:
    from sb3_arena.envs.agent_slots import AgentsAsSlots as AgentsAsSlots
    from sb3_arena.envs.make import make_vec_env as make_vec_env
    from sb3_arena.envs.pettingzoo import PettingZooEnv as PettingZooEnv
    from sb3_arena.envs.unity.env import UnityVecEnv as UnityVecEnv

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "AgentsAsSlots": "sb3_arena.envs.agent_slots",
        "PettingZooEnv": "sb3_arena.envs.pettingzoo",
        "UnityVecEnv": "sb3_arena.envs.unity.env",
        "make_vec_env": "sb3_arena.envs.make",
    },
)
