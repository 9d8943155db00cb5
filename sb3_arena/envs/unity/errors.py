"""The error, apart from the rest so that it can be caught without the `unity` extra."""


class UnityError(RuntimeError):
    """A player failed, or its scene did something that a VecEnv cannot express."""
