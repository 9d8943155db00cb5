"""Checking a config's values against the signature of whatever will receive them."""

import functools
import inspect
import math
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from sb3_arena.common.checks import unknown_name
from sb3_arena.zoo.configs.classes import CLASS_KEYS, resolve_class
from sb3_arena.zoo.configs.yaml_file import parse_number

LINEAR_PREFIX = "lin_"

_WORDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
    Callable: "a schedule such as lin_0.001",
}
_KINDS: dict[Any, Any] = {tuple: list, Sequence: list, Mapping: dict}
_NO_FIT = object()


class Signature(NamedTuple):
    """The keyword arguments of a class or function: their types, and whether it takes others too."""

    types: dict[str, Any]
    takes_any: bool


@functools.cache
def signature_of(target: Callable, inherited: bool = False) -> Signature:
    """With ``inherited``, ``**kwargs`` stands for the arguments of the base classes."""
    functions: list[Callable] = [target]
    if isinstance(target, type):
        functions = [vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)]
    found: dict[str, Any] = {}
    for function in functions if inherited else functions[:1]:
        parameters = inspect.signature(function).parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                found.setdefault(parameter.name, _type_of(parameter, function))
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        if not takes_any:
            break
    return Signature({name: kind for name, kind in found.items() if name != "self" and name[0] != "_"}, takes_any)


def _type_of(parameter: inspect.Parameter, function: Callable) -> Any:
    if parameter.annotation is parameter.empty:
        return type(parameter.default) if isinstance(parameter.default, int | float) else Any
    try:
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        kind = typing.get_type_hints(holder, vars(sys.modules[function.__module__]))["value"]
        return kind | None if parameter.default is None else kind
    except (NameError, TypeError, KeyError, AttributeError):  # a type that exists only for type checkers
        return Any


def _members(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def _origin(kind: Any) -> Any:
    origin = typing.get_origin(kind) or kind
    return _KINDS.get(origin, origin)


def _fit(value: Any, kind: Any) -> Any:
    """``value`` as plain data of type ``kind``, or ``_NO_FIT``."""
    # Text comes last, so that "0.1" is a number wherever a number will do.
    for member in sorted(_members(kind), key=lambda member: (member is not int, member is str)):
        fitted = _fit_one(value, _origin(member), typing.get_args(member))
        if fitted is not _NO_FIT:
            return fitted
    return _NO_FIT


def _fit_one(value: Any, origin: Any, inner: tuple[Any, ...]) -> Any:
    if origin is Any or (origin is types.NoneType and value is None) or (origin is Literal and value in inner):
        return value
    if origin is bool and isinstance(value, int | str):
        return {"true": True, "1": True, "false": False, "0": False}.get(str(value).strip().lower(), _NO_FIT)
    if origin in (int, float):
        number = parse_number(value) if isinstance(value, str) else value
        if isinstance(number, bool) or not isinstance(number, int | float) or abs(number) > sys.float_info.max:
            return number if origin is float and number in (math.inf, -math.inf) else _NO_FIT
        return origin(number) if origin(number) == number else _NO_FIT
    if origin is str and isinstance(value, str):
        return value
    if origin is Callable and isinstance(value, str) and value.startswith(LINEAR_PREFIX):
        return _NO_FIT if parse_number(value.removeprefix(LINEAR_PREFIX)) is None else value
    if origin is list and isinstance(value, list):
        fixed = len(inner) > 1 and inner[1] is not ...
        kinds = inner if fixed else (inner[:1] or (Any,)) * len(value)
        items = [_fit(item, kind) for item, kind in zip(value, kinds, strict=False)]
        return _NO_FIT if len(kinds) != len(value) or any(item is _NO_FIT for item in items) else items
    if origin is dict and isinstance(value, dict):
        fitted = {name: _fit(item, inner[1] if inner else Any) for name, item in value.items()}
        return _NO_FIT if any(item is _NO_FIT for item in fitted.values()) else fitted
    return _NO_FIT


def _describe(kind: Any) -> str:
    origin, inner = _origin(kind), typing.get_args(kind)
    if origin is Literal:
        return " or ".join(map(repr, inner))
    if origin is list and inner and set(inner) <= {int, ...}:
        return "a list of whole numbers"
    return _WORDS.get(origin, "")


def convert(name: str, value: Any, kind: Any) -> Any:
    """``value`` as plain data of type ``kind``: ``1e5`` where a whole number is wanted becomes 100000."""
    fitted = _fit(value, kind)
    if fitted is not _NO_FIT:
        return fitted
    wanted = " or ".join(dict.fromkeys(filter(None, map(_describe, _members(kind)))))
    if not wanted:
        raise ValueError(f"{name} takes a Python object, so it cannot be set in a config.")
    raise ValueError(f"{name} must be {wanted}, got {'nothing' if value is None else repr(value)[:80]}.")


def check_arguments(signature: Signature, values: Any, owner: str, strict: bool = True) -> dict[str, Any]:
    """Plain keyword arguments that fit ``signature``. Unless ``strict``, a value of another type is left as it is."""
    checked = {}
    for name, value in (convert(owner, values, dict | None) or {}).items():
        if not isinstance(name, str) or (name not in signature.types and not signature.takes_any):
            raise unknown_name(f"{owner} key", str(name), list(signature.types))
        kind = signature.types.get(name, Any)
        if name in CLASS_KEYS and strict:
            checked[name] = value
        elif strict or _fit(value, kind) is not _NO_FIT:
            checked[name] = convert(name, value, kind)
        else:
            checked[name] = value
    return checked


def realise(signature: Signature, values: dict[str, Any]) -> dict[str, Any]:
    """Checked plain values as the objects that the receiver expects: classes, schedules and tuples."""
    return {name: _realise(name, value, signature.types.get(name, Any)) for name, value in values.items()}


def _realise(name: str, value: Any, kind: Any) -> Any:
    origins = {typing.get_origin(member) or member for member in _members(kind)}
    if isinstance(value, dict):
        return {key: _realise(key, item, Any) for key, item in value.items()}
    if name in CLASS_KEYS and name.endswith(("_class", "_fn")) and value is not None:
        return resolve_class(name, value)
    if isinstance(value, list):
        items = [_realise("", item, Any) for item in value]
        return tuple(items) if tuple in origins and list not in origins else items
    if Callable in origins and isinstance(value, str) and value.startswith(LINEAR_PREFIX):
        from stable_baselines3.common.utils import LinearSchedule

        return LinearSchedule(float(value.removeprefix(LINEAR_PREFIX)), 0.0, 1.0)
    return value
