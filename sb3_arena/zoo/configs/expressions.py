"""The zoo's Python-looking values, such as ``dict(net_arch=[64], activation_fn=nn.ReLU)``, read but never run."""

import ast
import re
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from sb3_arena.common.checks import MAX_DEPTH
from sb3_arena.zoo.configs.classes import CLASS_KEYS
from sb3_arena.zoo.configs.yaml_file import MAX_VALUES, parse_yaml

MAX_CHARACTERS = 10_000


def parse_expression(text: str, key: str) -> Any:
    """Plain data from literals and ``dict(...)``. Under a key that takes a class, a dotted name becomes text."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{key} is longer than {MAX_CHARACTERS:,} characters. Write it as a YAML mapping.")
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, RecursionError, MemoryError, ValueError) as error:
        raise ValueError(f"{key}: cannot read {text[:80]!r}: {getattr(error, 'msg', 'nested too deeply')}.") from None
    return _read(tree.body, key, text.strip(), depth=0)


def _read(node: ast.expr | None, key: str, text: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"{key} is nested more than {MAX_DEPTH} levels deep.")
    match node:
        case ast.Constant(value=int() as number) | ast.UnaryOp(operand=ast.Constant(value=int() as number)) if (
            number.bit_length() > 1024
        ):
            raise ValueError(f"{key} holds a number beyond 1e308.")
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_read(item, key, text, depth + 1) for item in items]
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(word.arg for word in keywords):
            return _read_mapping([word.arg for word in keywords], [word.value for word in keywords], text, depth)
        case ast.Dict(keys=keys, values=values) if all(isinstance(name, ast.Constant) for name in keys):
            return _read_mapping([_read(name, key, text, depth + 1) for name in keys], values, text, depth)
        case ast.Name(id="true" | "false" | "null" as word):  # JSON
            return {"true": True, "false": False}.get(word)
        case ast.Name(id=name) if key in CLASS_KEYS:
            return name
        case ast.Attribute(value=ast.Name() | ast.Attribute() as module, attr=name) if key in CLASS_KEYS:
            return f"{_read(module, key, text, depth + 1)}.{name}"
    found = ast.get_source_segment(text, node) if node else text
    raise ValueError(
        f"{key}: {found!r:.80} is not a value. A config is never run: use numbers, quoted text, lists and dict(...)."
    )


def _read_mapping(keys: list[Any], values: list[ast.expr], text: str, depth: int) -> dict[Any, Any]:
    mapping = {}
    for key, value in zip(keys, values, strict=True):
        if key in mapping:
            raise ValueError(f"The key {key!r} is given twice in {text!r:.80}. Keep one of them.")
        mapping[key] = _read(value, str(key), text, depth + 1)
    return mapping


def expand(value: Any, key: str = "") -> Any:
    """A copy of ``value`` in which each ``dict(...)`` or ``{...}`` string is a mapping and each tuple a list."""
    return _expand(value, key, 0, count(1))


def _expand(value: Any, key: str, depth: int, counter: Iterator[int]) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("dict(", "{") if _takes_mapping(key) else "dict("):
        value = parse_expression(value, key)
    if next(counter) > MAX_VALUES or depth > MAX_DEPTH:
        raise ValueError(f"{key}: a config may hold at most {MAX_VALUES:,} values, in at most {MAX_DEPTH} levels.")
    if isinstance(value, dict):
        return {name: _expand(item, str(name), depth + 1, counter) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expand(item, key, depth + 1, counter) for item in value]
    return None if isinstance(value, str) and value == "None" else value


def _takes_mapping(key: str) -> bool:
    return key == "normalize" or key.endswith("_kwargs")


def parse_pairs(pairs: Iterable[str] | None) -> dict[str, Any]:
    """Read the ``key:value`` words of a command line. A value is YAML or one of the zoo's expressions."""
    values: dict[str, Any] = {}
    for pair in pairs or ():
        match = re.fullmatch(r"([\w.]+)[:=]\s*(\S.*)", pair.strip(), re.DOTALL)
        if not match:
            raise ValueError(f"Expected key:value with no space between them, such as n_envs:4, got {pair!r}.")
        key, text = match.groups()
        if key in values:
            raise ValueError(f"The key {key!r} is given twice on the command line. Keep one of them.")
        if text.startswith(("(", "dict(")):
            values[key] = parse_expression(text, key.rpartition(".")[2])
        elif re.match(r"""\{\s*['"]|[\[{].*(dict\(|[\[,:] ?\()""", text, re.DOTALL):  # Python that YAML would misread
            values[key] = parse_expression(text, key)
        else:
            values[key] = expand(parse_yaml(text, key), key)
    return values
