"""Taking over the signals that ask a program to stop, for a while."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

#: Signals that come closer together than this are one request: `timeout` signals the process and then its group.
SECONDS_BETWEEN_REQUESTS = 0.5
_SECONDS_TO_CLEAN_UP = 3.0
_requests: list[int] = []


def stop_was_requested() -> bool:
    """Whether a signal waits for the current step to end. An env that waits on another program should then give up."""
    return bool(_requests)


def _in_main_thread() -> bool:
    """Python allows handlers in no other."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def stop_signals_handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Give `handler` Ctrl-C, SIGTERM and, unless `nohup` ignores it, SIGHUP. It does nothing in another thread."""

    def handle(number: int, frame: object) -> None:
        _requests.append(number)
        handler(number, frame)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if hasattr(signal, "SIGBREAK"):  # Ctrl-Break, on Windows.
        numbers.append(signal.SIGBREAK)
    earlier = {number: signal.signal(number, handle) for number in numbers if _in_main_thread()}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
        if earlier:
            _requests.clear()


class StopRequest:
    """A handler that notes the first signal, and raises `KeyboardInterrupt` once the user insists with another.

    :param insistent: the signals that can insist.
    """

    def __init__(self, insistent: Sequence[int] = (signal.SIGINT, signal.SIGTERM)) -> None:
        self.insistent = insistent
        self.signal: int | None = None
        self._time = 0.0

    def __call__(self, number: int, _frame: object) -> None:
        if self.signal is None:
            self.signal, self._time = number, time.monotonic()
        elif number in self.insistent and time.monotonic() - self._time > SECONDS_BETWEEN_REQUESTS:
            self.signal = number
            raise KeyboardInterrupt

    def as_exception(self, message: str) -> BaseException:
        """What the signal would have done to the program, had it not been put off. It shows the message."""
        if self.signal is None or self.signal == signal.SIGINT:
            return KeyboardInterrupt(message)
        with suppress(OSError):  # After SIGHUP there may be no terminal.
            print(message, end="\n" * bool(message), file=sys.stderr)
        return SystemExit(128 + self.signal)


@contextmanager
def ended_by_second_sigterm() -> Iterator[None]:
    """Exit soon after a second SIGTERM, even if the program hangs in compiled code, where no handler can run."""
    if not _in_main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=_watch_for_sigterms, args=(reader,), daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        writer.shutdown(socket.SHUT_RDWR)
        writer.close()


def _watch_for_sigterms(reader: socket.socket) -> None:
    first = None
    with reader:
        while number := reader.recv(1):
            if number[0] == signal.SIGTERM:
                first = first or time.monotonic()
                if time.monotonic() - first > SECONDS_BETWEEN_REQUESTS:
                    time.sleep(_SECONDS_TO_CLEAN_UP)
                    os._exit(128 + signal.SIGTERM)
