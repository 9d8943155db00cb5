from .env import UnityVecEnv as UnityVecEnv
from .errors import UnityError as UnityError
from .mlagents import import_mlagents as import_mlagents
