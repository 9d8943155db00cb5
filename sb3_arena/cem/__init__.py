"""The cross-entropy method."""

from sb3_arena.cem.cem import CEM
from sb3_arena.cem.policies import LinearPolicy, MlpPolicy, MultiInputPolicy
from sb3_arena.cem.ray_workers import RayWorkers

__all__ = ["CEM", "LinearPolicy", "MlpPolicy", "MultiInputPolicy", "RayWorkers"]
