"""What a study is a study of. It is stored with the study, since trials compare only while it stays the same."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna

from sb3_arena.tuning.objective import Objective
from sb3_arena.zoo.configs.yaml_file import write_yaml

FORMAT_VERSION = 1
ATTRIBUTE = "sb3_arena"
_UNSET = object()


def definition_of(objective: Objective) -> dict[str, Any]:
    config = objective.config
    definition = {
        "format_version": FORMAT_VERSION,
        "algo": config.algo,
        "env": config.env_id,
        "config": config.values,
        "space": objective.searched_space().entries,
        "seeds": objective.seeds,
        **asdict(objective.scoring),
    }
    return json.loads(json.dumps(definition))  # As it will come back from the database.


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, _UNSET), new.get(key, _UNSET), f"{path}.{key}" if path else key)
    elif old != new:
        before, now = ("not set" if value is _UNSET else json.dumps(value) for value in (old, new))
        yield f"{path} was {before} and is now {now}"


def record_or_compare(study: optuna.Study, objective: Objective, folder: Path) -> None:
    """Store the definition in a new study, and refuse an old study that has another."""
    ours, stored, name = definition_of(objective), study.user_attrs.get(ATTRIBUTE), study.study_name
    if stored is None:
        if study.get_trials(deepcopy=False) or study.direction.name.lower() != objective.direction:
            raise ValueError(f"The study {name} was not made by `tune`. Pick another --study-name.")
        study.set_user_attr(ATTRIBUTE, stored := ours)
    if (version := stored["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"The study {name} has format {version}, and we read up to {FORMAT_VERSION}. Upgrade sb3_arena."
        )

    # With these two, a study can be resumed after the files that it was started from have changed.
    start, space = folder / "start.yml", folder / "space.yml"
    for path, key in (start, "config"), (space, "space"):
        write_yaml(path, {stored["env"]: stored[key]})
    if changes := list(differences(stored, ours)):
        own_files = shlex.join(["-conf", str(start), "--space", str(space)])
        raise ValueError(
            f"The study {name} was started with other settings: {'; '.join(changes)}. "
            f"Start a new one with --study-name, or go back to them (its own config and space: {own_files})."
        )
