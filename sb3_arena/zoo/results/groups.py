"""Which runs are seeds of one experiment, and what sets each experiment apart from the others."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sb3_arena.zoo.configs.algorithms import OWN_ALGORITHMS
from sb3_arena.zoo.configs.env_ids import is_unity
from sb3_arena.zoo.configs.yaml_file import read_yaml
from sb3_arena.zoo.runs.run_folder import FORMAT_VERSION, RunFolder

#: Why each run that is not in a table or a figure was left out.
LeftOut = dict[Path, str]

#: The flags of `train` that change what a run ends with, or what it is scored on.
_FLAGS = ("trained_agent", "target_score", "until_solved", "eval_env_kwargs")
#: Settings that change the task, and so matter beside other algorithms too.
_OF_THE_TASK = ("env_id", "env_kwargs.", "eval_env_kwargs.")


class Group(NamedTuple):
    """Runs that differ only in their seeds. `setting` is empty if nothing but the algorithm sets them apart."""

    env: str
    algo: str
    setting: str
    runs: dict[int, RunFolder]


def group_seeds(runs: Iterable[RunFolder], left_out: LeftOut) -> list[Group]:
    """Sort runs into groups, in the order of their envs, their algorithms and their first runs.

    A seed that was run twice is no second sample, so all but its last run are added to `left_out`.
    """
    envs: dict[str, str] = {}
    found: dict[tuple[str, str], dict[frozenset, tuple[dict[str, str], dict[int, RunFolder]]]] = defaultdict(dict)
    for run in runs:
        try:
            arguments = run.read_arguments()
            seed, settings = run.seed(), _settings_of(run, arguments)
        except ValueError as error:
            left_out[run.path] = str(error)
            continue
        env = envs.setdefault(run.name, run.name if is_unity(arguments["env"]) else arguments["env"])
        _, seeds = found[env, arguments["algo"]].setdefault(frozenset(settings.items()), (settings, {}))
        if seed in seeds:
            left_out[seeds[seed].path] = f"{run.path} has the same settings and seed."
        seeds[seed] = run

    on_env: dict[str, list[dict[str, str]]] = defaultdict(list)
    for (env, _), variants in found.items():
        on_env[env] += [settings for settings, _ in variants.values()]
    groups = []
    for (env, algo), variants in sorted(found.items()):
        shown = {key for key in _differing(on_env[env]) if key.startswith(_OF_THE_TASK)}
        shown |= _differing([settings for settings, _ in variants.values()])
        for settings, seeds in variants.values():
            setting = " ".join(f"{key}={value}" for key, value in settings.items() if key in shown)
            groups.append(Group(env, algo, setting, dict(sorted(seeds.items()))))
    return groups


def _differing(variants: list[dict[str, str]]) -> set[str]:
    keys = {key for settings in variants for key in settings}
    return {key for key in keys if len({settings.get(key) for settings in variants}) > 1}


def _settings_of(run: RunFolder, arguments: dict[str, Any]) -> dict[str, str]:
    """All that decides a run but its seed, as text under dotted keys."""
    settings = read_yaml(run.settings / "config.yml")
    settings.pop("n_workers", None)  # The machine decides it.
    # Runs are named after the id's last part, which two Unity builds or two modules' envs may share.
    settings["env_id"] = arguments["env"]
    # rl_zoo3 keeps these two beside the config, if they came from the command line.
    if isinstance(budget := arguments.get("n_timesteps"), int) and budget > 0:
        settings["n_timesteps"] = budget
    settings.update(_flat({"env_kwargs": arguments.get("env_kwargs")}))
    settings.update((key, arguments[key]) for key in _FLAGS if key in arguments and arguments[key] not in ("", None))
    if settings.get("until_solved") is False:
        del settings["until_solved"]
    # A config names only what differs from the algorithm's defaults, and those were others then.
    if arguments["algo"] in OWN_ALGORITHMS and run.first_format() not in (0, FORMAT_VERSION):
        settings["format"] = run.first_format()
    # Separate log folders are how people keep versions of their code or env apart.
    log_folder = Path(os.path.abspath(run.path)).parent.parent
    settings["folder"] = log_folder.relative_to(Path.cwd()) if log_folder.is_relative_to(Path.cwd()) else log_folder
    return {key: _as_text(value) for key, value in _flat(settings).items()}


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat.update((f"{key}.{inner}", entry) for inner, entry in _flat(value).items())
        elif value is not None or key != "env_kwargs":
            flat[str(key)] = value
    return flat


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return str(int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value)


def name_left_out(left_out: LeftOut) -> None:
    """Warn once for each reason."""
    by_reason = defaultdict(list)
    for path, reason in left_out.items():
        by_reason[reason].append(str(path))
    for reason, paths in by_reason.items():
        warnings.warn(f"Left out {', '.join(paths)}: {reason}", stacklevel=3)
