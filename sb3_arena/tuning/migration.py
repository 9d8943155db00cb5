"""Carrying on a study of format 1 or 2.

Its trials are read as they are. Its runs on fresh seeds are used only where they make up a whole comparison: the
algorithms have changed since, so a finalist measured then cannot be compared with one measured now.
"""

from pathlib import Path
from typing import Any

from sb3_arena.tuning.space import flattened
from sb3_arena.zoo.configs.config import Config, as_it_was_run
from sb3_arena.zoo.runs.migration import with_env_of_format_2


def is_old(definition: dict[str, Any]) -> bool:
    return definition["format_version"] <= 2


def upgraded(definition: dict[str, Any]) -> dict[str, Any]:
    """The definition, with a config that means today what the stored one meant. `added` holds what that took."""
    if not is_old(definition):
        return definition
    config = with_env_of_format_2(as_it_was_run(Config(definition["algo"], definition["env"], definition["config"])))
    stored = dict(flattened(definition["config"]))
    added = {key: value for key, value in flattened(config.values) if key not in stored}
    direction = "maximize" if definition["objective"] == "score" else "minimize"
    return {**definition, "config": config.values, "added": added, "direction": direction}


def settings_of_old_study(definition: dict[str, Any], folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """The command's settings, with the study's own for those that it leaves out, whose defaults have changed."""
    if not is_old(definition):
        return settings
    own = {
        "conf_file": folder / "start.yml",
        "space": folder / "space.yml",
        "eval_episodes": definition["eval_episodes"],
    }
    given = {key: value for key, value in settings.items() if value is not None}
    return {**own, **given, "hyperparams": {**definition["added"], **given.get("hyperparams", {})}}


def fresh_study_name(name: str, definition: dict[str, Any]) -> str:
    """The study that holds the runs on fresh seeds. An old study may have the usual name taken."""
    return f"{name}, fresh seeds" + " since format 3" * is_old(definition)


def old_fresh_study_names(name: str, definition: dict[str, Any]) -> list[str]:
    """Where formats 2 and 1 kept those runs."""
    return [f"{name}, fresh seeds", f"{name} on fresh seeds"] if is_old(definition) else []
