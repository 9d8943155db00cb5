"""The cross-entropy method."""

from sb3_arena.cem.cem import CEM
from sb3_arena.cem.policies import LinearPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["CEM", "LinearPolicy", "MlpPolicy", "MultiInputPolicy"]
