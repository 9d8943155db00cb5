"""Processes that run whole jobs, such as a training run or an evaluation, side by side."""

import _thread
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

import cloudpickle
import gymnasium as gym
import torch as th
from threadpoolctl import threadpool_limits

from sb3_arena.common.cores import passive_threads, share_cores, threads_can_be_forked
from sb3_arena.common.processes import PIPE_ERRORS, ignore_ctrl_c

#: A job is given a function through which it can send reports while it runs.
Job = Callable[[Callable[[Any], None]], Any]

_NO_MORE_JOBS = b""
_SECONDS_TO_EXIT = 5
_SECONDS_BETWEEN_LOOKS = 0.1


class Event(NamedTuple):
    """News of the job that was given under `tag`: a report or, once it `has_ended`, its result or its exception."""

    tag: Any
    value: Any
    has_ended: bool


def start_method(n_threads: int) -> str:
    """A fork starts in milliseconds, where importing torch takes seconds. CUDA and macOS do not survive one."""
    is_safe = sys.platform == "linux" and not th.cuda.is_available() and (n_threads == 1 or threads_can_be_forked())
    return "fork" if is_safe else "spawn"


class Workers:
    """Up to `size` processes, started when there is work for them. Use it in a `with` block.

    :param size: how many jobs may run at once.
    :param n_threads: torch's threads in each process.
    :param env_ids: envs to register there, as a new interpreter has not run the user's own `register` calls.
    """

    def __init__(self, size: int, n_threads: int = 1, env_ids: Iterable[str] = ()) -> None:
        method = start_method(n_threads)
        names = {env_id.rpartition(":")[2] for env_id in env_ids} if method == "spawn" else set()
        specs = cloudpickle.dumps([gym.registry[name] for name in names & gym.registry.keys()])
        self.size = size
        self._context: Any = multiprocessing.get_context(method)
        self._stop_reader, self._stop_writer = self._context.Pipe(duplex=False)
        self._arguments = self._stop_reader, size, n_threads, specs
        self._processes: dict[Connection, Any] = {}
        #: The tag of each job that is running.
        self.busy: dict[Connection, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for pipe, process in self._processes.items():
                with suppress(OSError):
                    pipe.send_bytes(_NO_MORE_JOBS)
                if pipe in self.busy:
                    process.terminate()
            for pipe in list(self._processes):
                self._bury(pipe)
        finally:  # After a second signal. Python would wait at its exit for a worker that hangs.
            for process in self._processes.values():
                process.kill()
            self._stop_reader.close()
            self._stop_writer.close()

    def give(self, tag: Any, job: Job) -> None:
        """Start a job in a process that is free. Call it only while fewer than `size` are `busy`."""
        pipe = next((pipe for pipe in self._processes if pipe not in self.busy), None) or self._start()
        self.busy[pipe] = tag
        with suppress(OSError):  # `events` tells of its death.
            pipe.send_bytes(cloudpickle.dumps(job))

    def interrupt(self) -> None:
        """Ask the jobs to stop as Ctrl-C would. Those that have no handler for it run on."""
        self._stop_writer.send_bytes(b"stop")

    def events(self, seconds: float = _SECONDS_BETWEEN_LOOKS) -> Iterator[Event]:
        """What happens within `seconds`. A worker's death ends its job with a `ChildProcessError`."""
        if self.busy:
            wait(list(self.busy), seconds)
        else:  # On Windows, waiting for nothing returns at once.
            time.sleep(seconds)
        for pipe, process in list(self._processes.items()):
            is_alive = process.is_alive()  # A dead worker's own children may hold its end of the pipe open.
            for kind, value in _messages(pipe):
                if kind == "warning":
                    warnings.warn(value, stacklevel=1)
                elif kind == "closed":
                    is_alive = False
                else:
                    yield Event(self.busy.pop(pipe) if kind == "end" else self.busy[pipe], value, kind == "end")
            if not is_alive:
                death = ChildProcessError(f"Its worker died with exit code {self._bury(pipe)}.")
                if pipe in self.busy:
                    yield Event(self.busy.pop(pipe), death, True)

    def run(self, jobs: Sequence[Job], should_stop: Callable[[], object] = bool) -> Iterator[Event]:
        """Run the jobs in turn, each tagged with its index. Once `should_stop()`, interrupt them and start no more."""
        waiting, is_stopping = list(enumerate(jobs)), False
        while waiting or self.busy:
            if not is_stopping and should_stop():
                waiting, is_stopping = [], True
                self.interrupt()
            while waiting and len(self.busy) < self.size:
                self.give(*waiting.pop(0))
            yield from self.events()

    def _start(self) -> Connection:
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, *self._arguments))
        with passive_threads():
            process.start()
        theirs.close()
        self._processes[ours] = process
        return ours

    def _bury(self, pipe: Connection) -> int:
        process = self._processes[pipe]
        process.join(_SECONDS_TO_EXIT)
        process.kill()
        process.join()
        pipe.close()
        return self._processes.pop(pipe).exitcode


def _messages(pipe: Connection) -> Iterator[tuple[str, Any]]:
    try:
        while pipe.poll():
            yield pipe.recv()
    except PIPE_ERRORS:
        yield "closed", None


def _serve(pipe: Connection, stop: Connection, n_workers: int, n_threads: int, specs: bytes) -> None:
    """A worker's whole life."""

    def send(kind: str, value: Any) -> None:
        with suppress(OSError):  # With no parent to hear of it, a job should still save its work.
            pipe.send_bytes(cloudpickle.dumps((kind, value)))

    ignore_ctrl_c()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # An orderly exit closes the envs.
    threading.Thread(target=_follow_parent, args=(stop,), daemon=True).start()
    warnings.showwarning = lambda message, *_, **__: send("warning", str(message))
    share_cores(n_workers)
    th.set_num_threads(n_threads)
    if n_threads == 1:
        threadpool_limits(1)
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")  # For those yet to load.
    gc.freeze()
    for spec in cloudpickle.loads(specs):
        gym.registry.setdefault(spec.id, spec)
    with suppress(*PIPE_ERRORS):
        while (job := pipe.recv_bytes()) != _NO_MORE_JOBS:
            try:
                result = cloudpickle.loads(job)(lambda report: send("report", report))
            except Exception as error:
                result = _portable(error)
            send("end", result)


def _portable(error: Exception) -> Exception:
    """The error, with its traceback as a note."""
    where = f"In a worker process:\n{traceback.format_exc()}"
    error.add_note(where)
    try:
        return cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:  # Not every exception survives pickling.
        stand_in = RuntimeError(repr(error))
        stand_in.add_note(where)
        return stand_in


def _follow_parent(stop: Connection) -> None:
    """Pass on its request to stop, again and again, as a job that is still starting has no handler yet. End with it."""
    parent: Any = multiprocessing.parent_process()
    wait([stop, parent.sentinel])
    while parent.is_alive():
        _thread.interrupt_main(signal.SIGINT)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_EXIT)
    os._exit(1)
