"""What a study is a study of. It is stored with the study, since trials compare only while it stays the same."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna

from sb3_arena.common.shell import shell_command
from sb3_arena.tuning.migration import upgraded
from sb3_arena.tuning.objective import Objective
from sb3_arena.zoo.configs.yaml_file import write_yaml

FORMAT_VERSION = 3
ATTRIBUTE = "sb3_arena"
_UNSET = object()


def definition_of(objective: Objective) -> dict[str, Any]:
    config = objective.config
    definition = {
        "algo": config.algo,
        "env": config.env_id,
        "config": config.values,
        "space": objective.searched_space().dimensions,
        "seeds": objective.seeds,
        **{key: value for key, value in vars(objective.scoring).items() if key != "function"},
    }
    return json.loads(json.dumps(definition))  # As it will come back from the database.


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, _UNSET), new.get(key, _UNSET), f"{path}.{key}" if path else key)
    elif old != new:
        before, now = ("not set" if value is _UNSET else json.dumps(value) for value in (old, new))
        yield f"{path} was {before} and is now {now}"


def read_definition(study: optuna.Study, folder: Path) -> dict[str, Any] | None:
    """Also writes its config and space, with which the study can be resumed after the user's files have changed."""
    if stored := study.user_attrs.get(ATTRIBUTE):
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise ValueError(
                f"The study {study.study_name} has format {version}, and we read up to {FORMAT_VERSION}. "
                "Upgrade sb3_arena."
            )
        stored = upgraded(stored)
        for file, key in ("start.yml", "config"), ("space.yml", "space"):
            write_yaml(folder / file, {stored["env"]: stored[key]})
    return stored


def record_or_compare(study: optuna.Study, objective: Objective, folder: Path) -> dict[str, Any]:
    """Store the definition in a new study, and refuse an old study that has another. Returns the stored one."""
    ours, name = definition_of(objective), study.study_name
    if ATTRIBUTE not in study.user_attrs:
        if study.get_trials(deepcopy=False) or study.direction.name.lower() != objective.direction:
            raise ValueError(f"The study {name} was not made by `tune`. Pick another --study-name.")
        study.set_user_attr(ATTRIBUTE, {"format_version": FORMAT_VERSION, **ours})
    stored = read_definition(study, folder) or {}
    if changes := list(differences({key: stored[key] for key in ours}, ours)):
        own_files = shell_command(["-conf", folder / "start.yml", "--space", folder / "space.yml"])
        raise ValueError(
            f"The study {name} was started with other settings: {'; '.join(changes)}. "
            f"Start a new one with --study-name, or go back to them (its own config and space: {own_files})."
        )
    return stored
