from .description import UnityAgent as UnityAgent
from .description import unity_agents as unity_agents
from .env import UnityVecEnv as UnityVecEnv
from .errors import UnityError as UnityError
from .mlagents import import_mlagents as import_mlagents
