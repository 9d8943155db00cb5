"""Unity scenes as VecEnvs.

A `scene` is the source of messages: `protocols` speaks to a `player` over gRPC, `open_env` to an `mlagents_envs` env.
At `launch`, a `census` finds the agents and a `lineup` deals them out to seats, one for each agent of each match.
Then `seating` keeps each agent in its seat, the `stage` steps all players as one, `matches` tells when one is over,
`layout` turns the seats' arrays into observations and actions, and `episodes` reports each step to `env`, the VecEnv.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
