from .cem import CEM as CEM
from .common.roster import Roster as Roster
from .common.solved import StopWhenSolved as StopWhenSolved
from .common.symmetry import Symmetry as Symmetry
from .envs.make import make_vec_env as make_vec_env
from .maddpg import MADDPG as MADDPG
from .reinforce import REINFORCE as REINFORCE
from .reinforce import PongPolicy as PongPolicy
from .symmetry import FlippedReplayBuffer as FlippedReplayBuffer
from .symmetry import check_symmetry as check_symmetry

__version__: str
