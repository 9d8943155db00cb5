"""DDPG for several agents, with flipped replay."""

from sb3_arena.maddpg.maddpg import MADDPG
from sb3_arena.maddpg.policies import MlpPolicy

__all__ = ["MADDPG", "MlpPolicy"]
