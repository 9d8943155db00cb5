"""Each command's flags and handler. Heavy modules are imported inside the handlers, so that ``--help`` is quick."""

from sb3_arena.zoo.commands.flags import read_config_flags

__all__ = ["read_config_flags"]
