"""Child processes that behave alike on Linux, macOS and Windows."""

import errno
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_CREATE_NEW_PROCESS_GROUP = 0x200  # `subprocess` has this name only on Windows.


def start_child(command: Sequence[Any], **options: Any) -> subprocess.Popen:
    """Start a program that Ctrl-C does not reach, since we may still need it to save a checkpoint.

    :param command: the program and its arguments.
    :param options: for `subprocess.Popen`.
    """
    if sys.platform == "win32":
        return subprocess.Popen(command, creationflags=_CREATE_NEW_PROCESS_GROUP, **options)
    return subprocess.Popen(command, start_new_session=True, **options)


def ignore_ctrl_c() -> None:
    """The same for a child of `multiprocessing`, which calls it first thing."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


#: What a read or write on a pipe can raise once the other end has gone. Catch them around nothing but that.
PIPE_ERRORS = (EOFError, OSError, pickle.UnpicklingError)


def is_dead_pipe(error: BaseException) -> bool:
    """Tell a pipe whose other end has gone from other errors, such as a full disk. Windows may report it as EINVAL."""
    return isinstance(error, EOFError | ConnectionError) or (isinstance(error, OSError) and error.errno == errno.EINVAL)
