"""Writing a file without ever leaving half of one, or losing the one before."""

import os
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

#: The seconds between tries to replace a file that is held open. A virus scanner or a reader soon lets go.
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 1.5)


class FileInUseError(PermissionError):
    """Another program holds a file open, so that Windows will not replace it."""


def replace_file(source: Path, target: Path) -> None:
    """Move `source` over `target`. On Windows, wait up to three seconds for whoever holds either one open."""
    for pause in (*_PAUSES, 0):
        try:
            return os.replace(source, target)
        except PermissionError:
            if sys.platform != "win32":
                raise
            time.sleep(pause)
    raise FileInUseError(f"Cannot write {target}: another program holds it open, or it is read-only. Close it there.")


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
        replace_file(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def set_aside(path: Path, error: Exception) -> None:
    """Rename a damaged file, so that a new one can take its place and nothing is overwritten."""
    names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
    renamed = next(name for name in names if not name.exists())
    replace_file(path, renamed)
    cause = str(error).partition(". ")[0].rstrip(".")
    warnings.warn(f"{cause}. Carrying on without it; it is now {renamed.name}.", stacklevel=2)
