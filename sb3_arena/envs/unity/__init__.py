"""Unity scenes as VecEnvs.

`env` is the VecEnv. Its `layout` maps sensors and actuators to spaces, its `stage` steps all players as one, and
`seating` keeps each agent in its slot.
A `scene` is the source of messages: `protocols` speaks to a `player` over gRPC, `open_env` to an `mlagents_envs` env.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
