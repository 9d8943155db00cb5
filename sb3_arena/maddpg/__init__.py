"""DDPG for several agents, with flipped replay."""

from sb3_arena.maddpg.flipped_buffer import FlippedReplayBuffer
from sb3_arena.maddpg.maddpg import MADDPG
from sb3_arena.maddpg.policies import MlpPolicy
from sb3_arena.maddpg.symmetry_check import check_symmetry

__all__ = ["MADDPG", "FlippedReplayBuffer", "MlpPolicy", "check_symmetry"]
