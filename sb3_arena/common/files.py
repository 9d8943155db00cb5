"""Writing a file without ever leaving half of one, or losing the one before."""

import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only once it is whole and on disk."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def set_aside(path: Path, error: Exception) -> None:
    """Rename a damaged file, so that a new one can take its place and nothing is overwritten."""
    names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
    renamed = path.rename(next(name for name in names if not name.exists()))
    cause = str(error).partition(". ")[0].rstrip(".")
    warnings.warn(f"{cause}. Carrying on without it; it is now {renamed.name}.", stacklevel=2)
