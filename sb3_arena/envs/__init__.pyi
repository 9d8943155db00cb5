from .agent_slots import AgentsAsSlots as AgentsAsSlots
from .make import make_vec_env as make_vec_env
from .pettingzoo import PettingZooEnv as PettingZooEnv
from .pong.wrapper import PongInput as PongInput
from .self_play import SelfPlay as SelfPlay
from .shared_policy import SharedPolicy as SharedPolicy
from .unity.env import UnityVecEnv as UnityVecEnv
from .vector import VectorEnvAdapter as VectorEnvAdapter
