from .objective import Objective as Objective
from .objective import PruningCallback as PruningCallback
from .space import Space as Space
from .space import load_space as load_space
from .study import tune as tune
