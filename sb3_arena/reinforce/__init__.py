"""REINFORCE that replays past episodes under exponential decay."""

from sb3_arena.reinforce.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_arena.reinforce.pong_policy import PongPolicy
from sb3_arena.reinforce.reinforce import REINFORCE

__all__ = ["REINFORCE", "CnnPolicy", "MlpPolicy", "MultiInputPolicy", "PongPolicy"]
