"""Symmetries of a game: checking them, and learning from mirror images."""
