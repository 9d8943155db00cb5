"""Searching for good settings with Optuna, and checking that the winner holds up."""

from typing import TYPE_CHECKING

from sb3_arena.common.lazy import lazy_names

if TYPE_CHECKING:
    from sb3_arena.tuning.objective import Objective as Objective
    from sb3_arena.tuning.objective import PruningCallback as PruningCallback
    from sb3_arena.tuning.space import Space as Space
    from sb3_arena.tuning.space import load_space as load_space
    from sb3_arena.tuning.study import tune as tune

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "Objective": "sb3_arena.tuning.objective",
        "PruningCallback": "sb3_arena.tuning.objective",
        "Space": "sb3_arena.tuning.space",
        "load_space": "sb3_arena.tuning.space",
        "tune": "sb3_arena.tuning.study",
    },
)
