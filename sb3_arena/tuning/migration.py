"""Carrying on a study of format 1.

Its trials are read as they are. Its runs on fresh seeds, in the study "NAME on fresh seeds", stay there unused: the
algorithms have changed since, so a finalist measured then cannot be compared with one measured now.
"""

from pathlib import Path
from typing import Any

from sb3_arena.zoo.configs.config import Config, as_it_was_run


def upgraded(definition: dict[str, Any]) -> dict[str, Any]:
    """The definition, with a config that means today what the stored one meant."""
    if definition["format_version"] > 1:
        return definition
    config = as_it_was_run(Config(definition["algo"], definition["env"], definition["config"]))
    return {**definition, "config": config.values}


def settings_of_format_1(definition: dict[str, Any], folder: Path) -> dict[str, Any]:
    """What stands in for the flags that the command leaves out, whose defaults are no longer what they were."""
    if definition["format_version"] > 1:
        return {}
    own_files = {"conf_file": folder / "start.yml", "space": folder / "space.yml"}
    return {**own_files, "eval_episodes": definition["eval_episodes"]}
