"""A search space: the config keys to vary, and the values that each may take."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sb3_arena.common.checks import check_choice, check_flag, check_number, unknown_name
from sb3_arena.zoo.configs.algorithms import OWN_ALGORITHMS
from sb3_arena.zoo.configs.arguments import LINEAR_PREFIX
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.configs.env_ids import section_names
from sb3_arena.zoo.configs.yaml_file import parse_number, read_yaml

MAX_CHOICES = 200
_RANGE_KEYS = ("low", "high", "log", "step", "times")
_HOW = "a list of choices, or a range such as {low: 0.001, high: 0.1, log: true}"

SpaceSource = str | Path | Mapping[str, Any] | None


@dataclass(frozen=True)
class Choices:
    options: list[Any]

    @property
    def distribution(self) -> BaseDistribution:
        return CategoricalDistribution([self.param(option) for option in self.options])

    @property
    def extremes(self) -> list[Any]:
        return [self.param(option) for option in self.options]

    @property
    def entry(self) -> Any:
        return self.options

    def param(self, value: Any) -> Any:
        """Optuna stores only scalars, so a list or mapping goes in as its JSON text."""
        return json.dumps(value) if isinstance(value, list | tuple | dict) else value

    def value(self, param: Any) -> Any:
        return self.options[self.extremes.index(param)]

    def holds(self, param: Any) -> bool:
        return param in self.extremes

    def suggest(self, trial: optuna.trial.BaseTrial, name: str) -> Any:
        return trial.suggest_categorical(name, self.extremes)


@dataclass(frozen=True)
class Range:
    """Whole numbers if both bounds are `int`. With `times`, a factor on the value of that other key."""

    low: Any
    high: Any
    log: bool = False
    step: Any = None
    times: str | None = None

    @property
    def distribution(self) -> BaseDistribution:
        if isinstance(self.low, int):
            return IntDistribution(self.low, self.high, self.log, self.step or 1)
        return FloatDistribution(self.low, self.high, self.log, self.step)

    @property
    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    @property
    def entry(self) -> Any:
        return {key: value for key, value in vars(self).items() if value or key in ("low", "high")}

    def param(self, value: Any) -> Any:
        return value

    def value(self, param: Any) -> Any:
        """Rounded for a readable config, but never to fewer than a hundred points in the range."""
        if isinstance(self.low, int):
            return param
        digits = 3 + max(math.ceil(math.log10(max(-self.low, self.high) / (self.high - self.low) / 2)), 0)
        return min(max(float(f"{param:.{12 if self.step else digits}g}"), self.low), self.high)

    def holds(self, param: Any) -> bool:
        if isinstance(param, bool) or not isinstance(param, int | float) or not self.low <= param <= self.high:
            return False
        steps = (param - self.low) / self.step if self.step else 0
        return math.isclose(steps, round(steps))

    def suggest(self, trial: optuna.trial.BaseTrial, name: str) -> Any:
        if isinstance(self.low, int):
            return trial.suggest_int(name, self.low, self.high, step=self.step or 1, log=self.log)
        return trial.suggest_float(name, self.low, self.high, step=self.step, log=self.log)


class Space:
    """Turns an Optuna trial's *params* into *values* to lay over a config. `load_space` makes one."""

    def __init__(self, config: Config, dimensions: dict[str, Choices | Range]) -> None:
        self.config, self.dimensions = config, dimensions
        self._times = {key: each.times for key, each in dimensions.items() if isinstance(each, Range) and each.times}
        ranges = [key for key, each in dimensions.items() if isinstance(each, Range)]
        # Where the config has a schedule, a range is searched for the value that it starts from.
        self._linear = [key for key in ranges if str(look_up(config.values, key)).startswith(LINEAR_PREFIX)]
        #: Optuna's name for each key. It differs where the param is a factor.
        self.names = {key: f"{key}/{self._times[key]}" if key in self._times else key for key in dimensions}
        self.distributions = {self.names[key]: each.distribution for key, each in dimensions.items()}

    @property
    def entries(self) -> dict[str, Any]:
        """The space as plain data, in the form that a YAML file holds."""
        return {key: each.entry for key, each in self.dimensions.items()}

    def suggest(self, trial: optuna.trial.BaseTrial) -> dict[str, Any]:
        """Draw the trial's params, and return their values."""
        return self.values({self.names[k]: each.suggest(trial, self.names[k]) for k, each in self.dimensions.items()})

    def values(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """The config values that a trial's params stand for."""
        values = {key: each.value(params[self.names[key]]) for key, each in self.dimensions.items()}
        for key, other in self._times.items():
            whole = values.get(other, look_up(self.config.values, other))
            if isinstance(whole, bool) or not isinstance(whole, int | float):
                raise ValueError(f"{key} is a factor on {other}, so give {other} a number in the space or the config.")
            values[key] = max(round(values[key] * whole), 1) if isinstance(whole, int) else values[key] * whole
        return values | {key: f"{LINEAR_PREFIX}{values[key]}" for key in self._linear}

    def params_near(self, setting: Callable[[str], Any]) -> dict[str, Any]:
        """The params that give each key its `setting`, for the keys where the space holds that."""
        params = {}
        for key, each in self.dimensions.items():
            param = each.param(setting(key))
            if key in self._linear:
                param = float(param.removeprefix(LINEAR_PREFIX))
            if key in self._times:
                whole = setting(self._times[key])
                param = param / whole if isinstance(param, int | float) and whole else None
            if each.holds(param):
                params[self.names[key]] = param
        return params

    def faults(self, build: Callable[[Config], object]) -> Iterator[tuple[str, ValueError]]:
        """The keys with a bound or a choice that `build` refuses, wherever the other keys stand."""
        others = [{self.names[key]: each.extremes[end] for key, each in self.dimensions.items()} for end in (0, -1)]
        for key, each in self.dimensions.items():
            for extreme in each.extremes:
                points = [self.values({**params, self.names[key]: extreme}) for params in others]
                for values in [{key: points[0][key]}, *points]:
                    try:
                        build(self.config.overlay(values))
                        break
                    except ValueError as error:
                        if len(values) == 1:
                            fault = error
                else:
                    yield key, fault
                    break

    def without(self, keys: Collection[str]) -> "Space":
        return Space(self.config, {key: each for key, each in self.dimensions.items() if key not in keys})


def look_up(values: Mapping[str, Any], key: str) -> Any:
    """The value under a dotted key, or None."""
    outer, dot, inner = key.partition(".")
    found = values.get(outer)
    return (look_up(found, inner) if isinstance(found, dict) else None) if dot else found


def load_space(config: Config, source: SpaceSource = None) -> Space:
    """Read a space for `config` from a YAML file or a mapping. None is the algorithm's default space."""
    if source is None:
        if config.algo not in OWN_ALGORITHMS:
            raise ValueError(f"{config.algo} has no default search space. Write one in a YAML file, and pass --space.")
        source = str(files("sb3_arena.tuning.spaces") / f"{config.algo}.yml")
    data, where = (dict(source), "The space") if isinstance(source, Mapping) else (read_yaml(source), str(source))
    try:
        entries = dict(_flattened(_section(data, config.env_id)))
        if not entries:
            raise ValueError(f"there is nothing to search. Give each key {_HOW}.")
        return Space(config, {key: _dimension(config, key, entry, entries) for key, entry in entries.items()})
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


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
        if _is_range(entry) or not isinstance(entry, Mapping | None):
            raise ValueError(f"{key} stands outside every section. Indent it under the env that it is for.")
    return data[name]


def _flattened(entries: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`policy_kwargs: {net_arch: ...}` means `policy_kwargs.net_arch: ...`."""
    for key, entry in entries.items():
        if isinstance(entry, Mapping) and not _is_range(entry) and str(key).endswith(("_kwargs", "normalize")):
            yield from _flattened(entry, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", entry


def _unquoted(value: Any) -> Any:
    number = parse_number(value) if isinstance(value, str) else None
    return value if number is None else number


def _dimension(config: Config, key: str, entry: Any, entries: dict[str, Any]) -> Choices | Range:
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
        options = [checked(option) for option in entry]
        return Choices([option for index, option in enumerate(options) if option not in options[:index]])
    if not isinstance(entry, Mapping):
        raise ValueError(f"{key} needs {_HOW}, not {entry!r}. To fix its value, use -params.")

    for name in entry:
        check_choice(f"key in the range of {key}", name, _RANGE_KEYS)
    low, high, step = (_unquoted(entry.get(name)) for name in ("low", "high", "step"))
    log, times = entry.get("log", False), entry.get("times")
    check_flag(f"log for {key}", log)
    check_number(f"low for {key}", low, above=0 if log else -math.inf)
    check_number(f"high for {key}", high, above=low)
    if step is not None:
        check_number(f"step for {key}", step, above=0, most=high - low)
        if log:
            raise ValueError(f"{key} cannot have both log and step. Leave one out.")
    if times is not None:
        if not isinstance(times, str) or (_is_range(entries.get(times)) and "times" in entries[times]):
            raise ValueError(f"times for {key} must name a key that is not itself a factor, not {times!r}.")
    elif isinstance(checked(low), int) and isinstance(checked(high), int) and (step is None or step == int(step)):
        return Range(int(low), int(high), log, step and int(step))
    return Range(float(low), float(high), log, step, times)
