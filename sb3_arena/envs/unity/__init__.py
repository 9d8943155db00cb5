"""Unity scenes as VecEnvs.

`env` is the VecEnv. Its `layout` maps sensors and actuators to spaces, its `stage` steps all players as one, and
`seating` keeps each agent in its slot.
A `scene` is the source of messages: `protocols` speaks to a `player` over gRPC, `open_env` to an `mlagents_envs` env.
"""

from typing import TYPE_CHECKING

from sb3_arena.common.lazy import lazy_names

if TYPE_CHECKING:
    from sb3_arena.envs.unity.env import UnityVecEnv as UnityVecEnv
    from sb3_arena.envs.unity.errors import UnityError as UnityError
    from sb3_arena.envs.unity.mlagents import import_mlagents as import_mlagents

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "UnityError": "sb3_arena.envs.unity.errors",
        "UnityVecEnv": "sb3_arena.envs.unity.env",
        "import_mlagents": "sb3_arena.envs.unity.mlagents",
    },
)
