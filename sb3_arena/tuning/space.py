"""A search space: the config keys to vary, and the values that each may take."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.resources import files
from itertools import permutations
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from sb3_arena.common.checks import check_choice, check_count, check_flag, check_number, unknown_name
from sb3_arena.zoo.configs.arguments import LINEAR_PREFIX
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.configs.env_ids import section_names
from sb3_arena.zoo.configs.yaml_file import parse_number, read_yaml

MAX_KEYS = 50
MAX_CHOICES = 200
#: The largest bound of a range, and the most steps in one.
MAX_BOUND = 1e12
SHIPPED = {path.stem: path for path in Path(str(files("sb3_arena.tuning.spaces"))).glob("*.yml")}
_HOW = "a list of choices, or a range such as {low: 0.001, high: 0.1, log: true}"

SpaceSource = str | Path | Mapping[str, Any] | None
Distribution = CategoricalDistribution | FloatDistribution | IntDistribution


class Space:
    """Turns an Optuna trial's *params* into *values* to lay over a config. `load_space` makes one.

    :param config: the starting config.
    :param dimensions: each key's checked choices or range, in the form that a YAML file holds.
    """

    def __init__(self, config: Config, dimensions: dict[str, Any]) -> None:
        self.config, self.dimensions = config, dimensions
        ranges = {key: entry for key, entry in dimensions.items() if isinstance(entry, dict)}
        self._times = {key: entry["times"] for key, entry in ranges.items() if "times" in entry}
        # Where the config has a schedule, a range is searched for the value that it starts from.
        self._linear = [key for key in ranges if str(look_up(config.values, key)).startswith(LINEAR_PREFIX)]
        #: Optuna's name for each key. It differs where the param is a factor.
        self.names = {key: f"{key}/{self._times[key]}" if key in self._times else key for key in dimensions}
        self.distributions: dict[str, Any] = {self.names[key]: _distribution(dimensions[key]) for key in dimensions}

    def suggest(self, trial: optuna.trial.BaseTrial) -> dict[str, Any]:
        """Draw the trial's params, and return their values."""
        for name, each in self.distributions.items():
            if isinstance(each, CategoricalDistribution):
                trial.suggest_categorical(name, each.choices)
            else:
                suggest: Any = trial.suggest_int if isinstance(each, IntDistribution) else trial.suggest_float
                suggest(name, each.low, each.high, step=each.step, log=each.log)
        return self.values(trial.params)

    def values(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The config values that a trial's params stand for."""
        values = {key: _value(entry, params[self.names[key]]) for key, entry in self.dimensions.items()}
        for key, other in self._times.items():
            whole = values.get(other, look_up(self.config.values, other))
            if isinstance(whole, bool) or not isinstance(whole, int | float):
                raise ValueError(f"{key} is a factor on {other}, so give {other} a number in the space or the config.")
            values[key] = max(round(values[key] * whole), 1) if isinstance(whole, int) else values[key] * whole
        return values | {key: f"{LINEAR_PREFIX}{values[key]}" for key in self._linear}

    def params_near(self, setting: Callable[[str], Any]) -> dict[str, Any]:
        """The params that give each key its `setting`, for the keys where the space holds that."""
        params = {}
        for key, name in self.names.items():
            param = _param(setting(key))
            if key in self._linear:
                param = float(param.removeprefix(LINEAR_PREFIX))
            if key in self._times:
                whole = setting(self._times[key])
                param = param / whole if isinstance(param, int | float) and whole else None
            if _holds(self.distributions[name], param):
                params[name] = param
        return params

    def faults(self, build: Callable[[Config], object]) -> Iterator[tuple[str, ValueError]]:
        """The keys with a bound or a choice that `build` refuses, wherever the other keys stand."""
        extremes = {name: _extremes(each) for name, each in self.distributions.items()}
        corners = [{name: params[end] for name, params in extremes.items()} for end in (0, -1)]
        for key, name in self.names.items():
            for extreme in extremes[name]:
                points, errors = [self.values({**corner, name: extreme}) for corner in corners], []
                for values in [{key: points[0][key]}, *points]:
                    try:
                        build(self.config.overlay(values))
                        break
                    except ValueError as error:
                        errors.append(error)
                else:
                    yield key, errors[0]
                    break

    def without(self, keys: Collection[str]) -> "Space":
        return Space(self.config, {key: entry for key, entry in self.dimensions.items() if key not in keys})


def _param(value: Any) -> Any:
    """Optuna stores only scalars, so a list or mapping goes in as its JSON text."""
    return json.dumps(value) if isinstance(value, list | tuple | dict) else value


def _value(entry: Any, param: Any) -> Any:
    """A fraction is rounded for a readable config, but never to fewer than a hundred points in its range."""
    if isinstance(entry, list):
        return next(option for option in entry if _param(option) == param)
    low, high = entry["low"], entry["high"]
    if isinstance(low, int):
        return param
    digits = 12 if "step" in entry else 3 + max(math.ceil(math.log10(max(-low, high) / (high - low) / 2)), 0)
    return min(max(float(f"{param:.{digits}g}"), low), high)


def _distribution(entry: Any) -> Distribution:
    if isinstance(entry, list):
        return CategoricalDistribution([_param(option) for option in entry])
    kind = IntDistribution if isinstance(entry["low"], int) else FloatDistribution
    return kind(**{name: value for name, value in entry.items() if name != "times"})


def _extremes(distribution: Distribution) -> list[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    return [distribution.low, distribution.high]


def _holds(distribution: Distribution, param: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return param in distribution.choices
    if isinstance(param, bool) or not isinstance(param, int | float):
        return False
    steps = (param - distribution.low) / distribution.step if distribution.step else 0
    return distribution.low <= param <= distribution.high and math.isclose(steps, round(steps))


def look_up(values: Mapping[str, Any], key: str) -> Any:
    """The value under a dotted key, or None."""
    outer, dot, inner = key.partition(".")
    found = values.get(outer)
    return (look_up(found, inner) if isinstance(found, dict) else None) if dot else found


def is_within(key: str, outer: str) -> bool:
    """Whether a value for `outer` replaces that of `key`, as one for `policy_kwargs` does `policy_kwargs.net_arch`."""
    return f"{key}.".startswith(f"{outer}.")


def load_space(config: Config, source: SpaceSource = None) -> Space:
    """Read and check a space.

    :param config: the starting config.
    :param source: a YAML file, the name of a shipped space or a mapping. None is the algorithm's default space.
    """
    if source is None:
        if config.algo not in SHIPPED:
            raise ValueError(f"{config.algo} has no default search space. Write one in a YAML file, and pass --space.")
        source = SHIPPED[config.algo]
    elif isinstance(source, str) and not Path(source).is_file():
        if re.fullmatch(r"\w+", source):
            check_choice("space", source, SHIPPED)
        source = SHIPPED.get(source.removesuffix(".yml"), source)
    data, where = (dict(source), "The space") if isinstance(source, Mapping) else (read_yaml(source), str(source))
    try:
        pairs = list(flattened(_section(data, config.env_id)))
        if not pairs:
            raise ValueError(f"there is nothing to search. Give each key {_HOW}.")
        check_count("The number of keys", len(pairs), most=MAX_KEYS)
        for (key, _), (outer, _) in permutations(pairs, 2):
            if is_within(key, outer):
                raise ValueError(f"{outer} would replace the value drawn for {key}. Search for only one of them.")
        return Space(config, {key: _dimension(config, key, entry, dict(pairs)) for key, entry in pairs})
    except ValueError as error:
        error.args = (f"{where}: {error}",)  # The same exception, so that one from a bug keeps its traceback.
        raise


def _is_range(entry: Any) -> bool:
    return isinstance(entry, Mapping) and any(key in entry for key in ("low", "high", "min", "max"))


def _section(data: dict[Any, Any], env_id: str) -> Mapping[Any, Any]:
    """As in a config, a file has a section for each env, or no sections and serves every env."""
    name = next((name for name in section_names(env_id) if name in data), None)
    if name is None:
        if any(re.search(r"-v\d+$|:", str(key)) for key in data):
            raise ValueError(f"no section is for this env or named default. {unknown_name('section', env_id, data)}")
        return data
    for key, entry in data.items():
        if key == name and not isinstance(entry, Mapping):
            raise ValueError(f"the section {name} should hold indented keys, each with {_HOW}.")
        if _is_range(entry) or not isinstance(entry, Mapping | None) or _nests(key):
            raise ValueError(f"{key} stands outside every section. Indent it under the env that it is for.")
    return data[name]


def _nests(key: Any) -> bool:
    return str(key).endswith(("_kwargs", "normalize"))


def flattened(entries: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`policy_kwargs: {net_arch: ...}` means `policy_kwargs.net_arch: ...`."""
    for key, entry in entries.items():
        if isinstance(entry, Mapping) and not _is_range(entry) and _nests(key):
            yield from flattened(entry, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", entry


def _unquoted(value: Any) -> Any:
    number = parse_number(value) if isinstance(value, str) else None
    return value if number is None else number


def _dimension(config: Config, key: str, entry: Any, entries: dict[str, Any]) -> Any:
    """The entry, checked. A range is of whole numbers if its bounds are `int`."""

    def checked(value: Any) -> Any:
        """As the config would hold it, so that the key's own type decides between 1 and 1.0."""
        # A key such as noise_std is valid only beside another, which may be in the space too.
        company = {"noise_type": "normal", "noise_std": 0.1} if key in ("noise_type", "noise_std") else {}
        return look_up(config.overlay({**company, key: value}).values, key)

    if key == "n_timesteps":
        raise ValueError("n_timesteps is the budget, which all trials share. Set it with -n.")
    if isinstance(entry, list | tuple):
        if not 1 <= len(entry) <= MAX_CHOICES:
            raise ValueError(f"{key} needs 1 to {MAX_CHOICES} choices, not {len(entry)}.")
        return list({_param(option): option for option in map(checked, entry)}.values())
    if not isinstance(entry, Mapping):
        raise ValueError(f"{key} needs {_HOW}, not {entry!r:.60}. To fix its value, use -params.")

    for name in entry:
        check_choice(f"key in the range of {key}", name, ("low", "high", "log", "step", "times"))
    low, high, step = (_unquoted(entry.get(name)) for name in ("low", "high", "step"))
    log, times = entry.get("log", False), entry.get("times")
    check_flag(f"log for {key}", log)
    check_number(f"low for {key}", low, above=0 if log else -MAX_BOUND)
    check_number(f"high for {key}", high, above=low, most=MAX_BOUND)
    if step is not None:
        check_number(f"step for {key}", step, least=(high - low) / MAX_BOUND, most=high - low)
        if log:
            raise ValueError(f"{key} cannot have both log and step. Leave one out.")
    if times is not None and (
        not isinstance(times, str) or (_is_range(entries.get(times)) and "times" in entries[times])
    ):
        raise ValueError(f"times for {key} must name a key that is not itself a factor, not {times!r}.")
    is_whole = not times and all(isinstance(checked(bound), int) for bound in (low, high)) and not (step or 0) % 1
    kind = int if is_whole else float
    options = {"log": log, "step": int(step) if step and is_whole else step, "times": times}
    return {"low": kind(low), "high": kind(high), **{name: value for name, value in options.items() if value}}
