"""What an export hands back before anything is written."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch as th


class Files(NamedTuple):
    """The bytes to write to each path, and what the user should know of them."""

    contents: dict[Path, bytes]
    notes: list[str]


def with_labels(path: Path, labels: Sequence[object]) -> list[Path]:
    """`path` itself for a single label, or else one path for each: `name_label.suffix`."""
    if len(labels) == 1:
        return [path]
    return [path.with_stem(f"{path.stem}_{name}") for name in file_names(labels)]


def file_names(labels: Sequence[object]) -> list[str]:
    """Names that any file system takes, and tells apart. A scene may call its behaviours anything."""
    names = [re.sub(r"[^\w-]", "_", str(label))[:100] or "_" for label in labels]
    are_distinct = len({name.lower() for name in names}) == len(names)
    return names if are_distinct else [f"{name}_{number}" for number, name in enumerate(names)]


def saved_state_dicts(path: Path, state_dicts: Sequence[dict[str, th.Tensor]]) -> dict[Path, bytes]:
    """One goes to `path`, and several to that name with `_0`, `_1` and so on."""
    contents = {}
    for own_path, state_dict in zip(with_labels(path, range(len(state_dicts))), state_dicts, strict=True):
        th.save(state_dict, file := io.BytesIO())
        contents[own_path] = file.getvalue()
    return contents
