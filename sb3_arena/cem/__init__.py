"""The cross-entropy method."""

from sb3_arena.cem.cem import CEM
from sb3_arena.cem.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy
from sb3_arena.cem.ray_workers import RayWorkers
from sb3_arena.cem.venue import workers_pay

__all__ = ["CEM", "CnnPolicy", "LinearPolicy", "MlpPolicy", "MultiInputPolicy", "RayWorkers", "workers_pay"]
