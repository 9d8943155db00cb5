"""Telling a refusal, which speaks to the user in one line, from a bug, which is better served by its traceback."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

_PACKAGE = Path(__file__).parents[1]
_NUMPY = Path(np.__file__).parent


def _origin(error: BaseException) -> tuple[bool, bool]:
    """Whether the error arose in this package, and whether from a `raise` statement. Numpy's are its caller's."""
    frames = [(frame.filename, frame.line or "") for frame in traceback.extract_tb(error.__traceback__)]
    for note in getattr(error, "__notes__", ()):  # An error from a worker process brings its traceback as a note.
        frames += re.findall(r'^  File "(.+)", line \d+.*\n +(.*)', note, re.MULTILINE)
    file, line = next(frame for frame in reversed(frames) if not Path(frame[0]).is_relative_to(_NUMPY))
    return Path(file).is_relative_to(_PACKAGE), line.startswith("raise ")


def is_refusal(error: BaseException) -> bool:
    """True for what the system refuses, and for an error that this package raised on purpose."""
    is_worded = isinstance(error, ValueError | RuntimeError | ImportError | FloatingPointError)
    return isinstance(error, OSError) or (is_worded and all(_origin(error)))


@contextmanager
def explained(context: str, *more: type[Exception]) -> Iterator[None]:
    """Other libraries refuse bad settings with many kinds of exception, asserts among them. Make them a ValueError.

    :param context: goes before their message.
    :param more: further kinds of exception that mean a refusal here.
    """
    refusals: tuple[type[Exception], ...] = (AssertionError, TypeError, ValueError, ImportError, MemoryError, *more)
    try:
        yield
    except refusals as error:
        is_ours, is_on_purpose = _origin(error)
        if is_ours and not is_on_purpose and not isinstance(error, ImportError | MemoryError):
            raise
        raise ValueError(f"{context}: {str(error) or type(error).__name__}") from error
