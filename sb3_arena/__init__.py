"""CEM, REINFORCE with decayed episodes, Pong, MADDPG and self-play for Stable-Baselines3."""

import gymnasium
import lazy_loader

__version__ = "0.2.0"

# The names in __init__.pyi load on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

gymnasium.register("sb3_arena/Pong-v0", "sb3_arena.envs.pong.env:PongEnv", max_episode_steps=27_000)
gymnasium.register(
    "sb3_arena/Tennis-v0", "sb3_arena.envs.tennis.env:TennisEnv", reward_threshold=0.5, max_episode_steps=1001
)
