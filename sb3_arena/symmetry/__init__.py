"""Symmetries of a game: checking them, and learning from mirror images.

`Symmetry` itself is defined in `common`, since envs declare theirs.
"""

from sb3_arena.common.symmetry import Symmetry
from sb3_arena.symmetry.check import check_symmetry
from sb3_arena.symmetry.flipping import FlippedReplayBuffer, flip_at_random

__all__ = ["FlippedReplayBuffer", "Symmetry", "check_symmetry", "flip_at_random"]
