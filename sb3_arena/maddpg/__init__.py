"""DDPG for one agent or several."""

from sb3_arena.maddpg.actor_critic import Actor, Critic
from sb3_arena.maddpg.maddpg import MADDPG
from sb3_arena.maddpg.policies import CnnPolicy, MlpPolicy

__all__ = ["MADDPG", "Actor", "CnnPolicy", "Critic", "MlpPolicy"]
