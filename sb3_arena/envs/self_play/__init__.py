"""A game of rivals as an ordinary env, in which the learner plays against its past selves."""

from sb3_arena.envs.self_play.env import SelfPlay

__all__ = ["SelfPlay"]
