"""Reading YAML as people write it, into plain data of a bounded size."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.composer import Composer

from sb3_arena.common.checks import MAX_DEPTH
from sb3_arena.common.files import atomic_write

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 50_000
_LONGEST_NUMBER = 400  # No float has more digits before its point.

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9][0-9_]*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}$")
_FLOAT = re.compile(rf"[-+]?(({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))$")


def parse_number(text: str) -> int | float | None:
    """The number that ``text`` spells in decimal (``1e5``, ``1_000`` and ``010`` included), or None."""
    text = text.strip()
    if len(text) > _LONGEST_NUMBER:
        return None
    if _INTEGER.match(text):
        return int(text.replace("_", ""))
    if _FLOAT.match(text):
        return float(text.replace("_", "").lower().replace(".inf", "inf"))
    return None


class _Extent(NamedTuple):
    """What a node comes to once its aliases are expanded."""

    n_values: int
    n_characters: int
    depth: int


class _Loader(Composer, yaml.CSafeLoader):
    """A safe loader with decimal numbers, no dates, no duplicate keys, and limits that count every alias.

    libyaml parses, which is ten times quicker than Python. The nodes are put together here, where they can be counted.
    """

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._depth = self._n_values = self._n_characters = 0
        self._extents: dict[Any, _Extent] = {}  # of each finished node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0] and parse_number(value) is not None:
            return _TAG + ("int" if _INTEGER.match(value) else "float")
        tag = super().resolve(kind, value, implicit)
        # YAML 1.1 would read 1:30 as 90, and 2024-01-02 as a date.
        return _TAG + "str" if tag.removeprefix(_TAG) in ("int", "float", "timestamp", "value") else tag

    def compose_node(self: Any, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        mark = event.start_mark
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            _require(node in self._extents, "an alias refers to the block that it is in", mark)
            self._count(self._extents[node], mark)
            return node

        n_values, n_characters = self._n_values, self._n_characters
        self._count(_Extent(1, len(getattr(event, "value", "")), 1), mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _refuse_duplicate_keys(node)
            children = [child for pair in node.value for child in pair]
        depth = 1 + max((self._extents[child].depth for child in children), default=0)
        self._extents[node] = _Extent(self._n_values - n_values, self._n_characters - n_characters, depth)
        return node

    def _count(self, extent: _Extent, mark: Any) -> None:
        self._n_values += extent.n_values
        self._n_characters += extent.n_characters
        if self._depth + extent.depth > MAX_DEPTH:
            _require(False, f"nested more than {MAX_DEPTH} levels deep", mark)
        if self._n_values > MAX_VALUES or self._n_characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values" if self._n_values > MAX_VALUES else f"{MAX_CHARACTERS:,} characters"
            _require(False, f"holds more than {limit} once its aliases are expanded", mark)


def _require(condition: bool, problem: str, mark: Any) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _refuse_duplicate_keys(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        _require(isinstance(key, yaml.ScalarNode), "a key must be a name, not a list or mapping", key.start_mark)
        if key.tag != _TAG + "merge":
            problem = f"the key {key.value!r} is already on line {lines.get(key.value)}; keep one of them"
            _require(key.value not in lines, problem, key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def _number(loader: Any, node: Any) -> int | float:
    number = parse_number(loader.construct_scalar(node))
    _require(number is not None, f"{node.value!r:.80} is not a number", node.start_mark)
    return number  # type: ignore[return-value]


def _items(loader: Any, node: Any) -> list:
    return loader.construct_sequence(node, deep=True)


def _ordered_dict(loader: Any, node: Any) -> dict:
    return dict(_items(loader, node)[0])


def _refuse_tag(loader: _Loader, node: Any) -> None:
    _require(False, f"the tag {node.tag.replace(_TAG, '!!')} is not supported; write plain values", node.start_mark)


_Loader.add_constructor(_TAG + "int", _number)
_Loader.add_constructor(_TAG + "float", lambda loader, node: float(_number(loader, node)))
# rl_zoo3 writes these two tags into its run folders.
_Loader.add_constructor(_TAG + "python/tuple", _items)
_Loader.add_constructor(_TAG + "python/object/apply:collections.OrderedDict", _ordered_dict)
for _name in ("binary", "timestamp", "set", "omap", "pairs"):
    _Loader.add_constructor(_TAG + _name, _refuse_tag)
_Loader.add_constructor(None, _refuse_tag)


def parse_yaml(text: str, source: str) -> Any:
    """Parse ``text``. Any fault becomes a one-line ValueError that starts with ``source``."""
    tabbed = re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE)
    if tabbed and re.search(r"^ [ \t]*[^\s#]", text, re.MULTILINE):
        number = text.count("\n", 0, tabbed.start()) + 1
        raise ValueError(f"{source}, line {number}: indented with a tab, but other lines with spaces. Use spaces.")
    if re.search(r"%TAG\s+!", text):  # libyaml compares each with all before it, before we could count them.
        raise ValueError(f"{source}: %TAG lines are not supported; write plain values.")
    try:
        return yaml.load(text.expandtabs(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark else ""
        raise ValueError(f"{source}{line}: {error.problem}{context}.") from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{source} is not valid YAML: {str(error).splitlines()[0]}.") from None


def read_yaml(path: str | Path) -> dict[Any, Any]:
    """The mapping in a YAML file."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{path} is larger than {MAX_CHARACTERS:,} characters, the limit for a YAML file.")
    data = parse_yaml(text, str(path))
    if data is None:
        raise ValueError(f"{path} is empty. It should hold `key: value` lines.")
    if not isinstance(data, dict):
        raise ValueError(f"{path} should hold `key: value` lines, with a space after each colon.")
    return data


class _Dumper(yaml.SafeDumper):
    """Quotes text such as ``1e5``, which our loader would otherwise read back as a number."""


_Dumper.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789."))


def write_yaml(path: str | Path, data: dict[Any, Any]) -> None:
    """Write plain data atomically, in a form that both ``read_yaml`` and ``yaml.safe_load`` read back."""
    with atomic_write(path) as file:
        file.write(yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode())
