"""Carrying on a study of format 1 or 2.

Its trials are read as they are. Its runs on fresh seeds stay unused in their own study: the algorithms have changed
since, so a finalist measured then cannot be compared with one measured now.
"""

from pathlib import Path
from typing import Any

from sb3_arena.zoo.configs.config import Config, as_it_was_run
from sb3_arena.zoo.runs.migration import with_env_of_format_2


def is_old(definition: dict[str, Any]) -> bool:
    return definition["format_version"] <= 2


def upgraded(definition: dict[str, Any]) -> dict[str, Any]:
    """The definition, with a config that means today what the stored one meant."""
    if not is_old(definition):
        return definition
    config = with_env_of_format_2(as_it_was_run(Config(definition["algo"], definition["env"], definition["config"])))
    direction = "maximize" if definition["objective"] == "score" else "minimize"
    return {**definition, "config": config.values, "direction": direction}


def settings_of_old_study(definition: dict[str, Any], folder: Path) -> dict[str, Any]:
    """What stands in for the flags that the command leaves out, whose defaults are no longer what they were."""
    if not is_old(definition):
        return {}
    own_files = {"conf_file": folder / "start.yml", "space": folder / "space.yml"}
    return {**own_files, "eval_episodes": definition["eval_episodes"]}


def fresh_study_name(name: str, definition: dict[str, Any]) -> str:
    """The study that holds the runs on fresh seeds. An old study may have the usual name taken."""
    return f"{name}, fresh seeds" + " since format 3" * is_old(definition)
