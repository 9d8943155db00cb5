"""Format 1: SB3's zips and replay buffers from then hold pickles that look for this class here."""

from sb3_arena.symmetry import FlippedReplayBuffer

__all__ = ["FlippedReplayBuffer"]
