"""REINFORCE that replays past episodes under exponential decay."""

from sb3_arena.reinforce.policies import MlpPolicy, MultiInputPolicy
from sb3_arena.reinforce.pong_policy import PongPolicy
from sb3_arena.reinforce.reinforce import REINFORCE

__all__ = ["REINFORCE", "MlpPolicy", "MultiInputPolicy", "PongPolicy"]
