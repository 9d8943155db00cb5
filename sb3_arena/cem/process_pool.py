"""Local processes that run jobs, are replaced when they die, and end when their parent does.

They are not `multiprocessing`'s, which would import the user's script again and so need a `__main__` guard.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

import cloudpickle
import torch as th

MAX_ATTEMPTS = 3
#: The parent's end of every pipe. A forked worker closes its copies, or its siblings would never see them close.
_PARENT_ENDS: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
_STARTING = threading.Lock()


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(cloudpickle.dumps(message))
    pipe.flush()


def _work(make_worker: Callable[[], Any] | None, questions: IO[bytes], answers: IO[bytes]) -> None:
    """A worker's whole life. Without `make_worker`, it is the first thing to come through the pipe."""
    inbox: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:  # On a thread, so that the parent's end is noticed in the middle of a job too.
        try:
            while True:
                inbox.put(pickle.load(questions))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    th.set_num_threads(1)
    worker = None
    while True:
        try:
            question = pickle.loads(inbox.get())
            if worker is None:
                worker, answer = (make_worker or question)(), None
            else:
                answer = worker.run(*question)
            _send(answers, answer)
        except Exception as error:
            where = f"In a worker process:\n{traceback.format_exc()}"
            error.add_note(where)
            try:
                _send(answers, pickle.loads(cloudpickle.dumps(error)))
            except Exception:  # Not every exception survives pickling.
                _send(answers, RuntimeError(where))
        sys.stdout.flush()


def _work_when_spawned() -> None:
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the env prints must not get among the answers.
    _work(None, questions, answers)


class _Process:
    """One worker. It has a session of its own, so Ctrl-C reaches only the parent, which may want to save first."""

    def __init__(self, make_worker: Callable[[], Any], forks: bool) -> None:
        self.greeting, self.is_ready = None if forks else make_worker, False
        self.spawned: Any = None
        with _STARTING:
            self.questions, self.answers = self._fork(make_worker) if forks else self._spawn()
            _PARENT_ENDS.update([self.questions, self.answers])
        self.stop = weakref.finalize(self, _stop, self.spawned or self.pid, self.questions)

    def _spawn(self) -> tuple[IO[bytes], IO[bytes]]:
        self.spawned = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _work_when_spawned as work; work()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        return self.spawned.stdin, self.spawned.stdout

    def _fork(self, make_worker: Callable[[], Any]) -> tuple[IO[bytes], IO[bytes]]:
        (their_questions, questions), (answers, their_answers) = os.pipe(), os.pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                gc.freeze()  # The parent's garbage is not ours to finalise.
                os.setsid()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                for end in questions, answers, *(pipe.fileno() for pipe in _PARENT_ENDS if not pipe.closed):
                    os.close(end)
                _work(make_worker, os.fdopen(their_questions, "rb"), os.fdopen(their_answers, "wb"))
            finally:
                os._exit(1)
        os.close(their_questions)
        os.close(their_answers)
        return os.fdopen(questions, "wb"), os.fdopen(answers, "rb")

    def ask(self, question: Any) -> Any:
        """Raises ChildProcessError if the worker dies, and returns any exception that the worker raises."""
        try:
            _send(self.questions, cloudpickle.dumps(question))
            return pickle.load(self.answers)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            raise ChildProcessError("Workers keep dying. Check the env for crashes, and its memory.") from error

    def prepare(self) -> None:
        if not self.is_ready and (error := self.ask(self.greeting)):
            raise error
        self.is_ready = True


def _stop(process: subprocess.Popen | int, questions: IO[bytes]) -> None:
    with suppress(OSError):
        if isinstance(process, int):
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
        else:
            process.kill()
            process.wait()
    with suppress(OSError):
        questions.close()


class ProcessPool:
    """`size` processes, each looked after by a thread.

    :param make_worker: runs once in each process, and returns an object with `run(shared, job)`.
    :param size: the number of processes.
    :param forks: start them as copies of this process, which takes milliseconds, and not as new interpreters.
    :param stand_in: runs jobs in this process, as a worker would, for as long as no worker is ready.
    """

    def __init__(
        self, make_worker: Callable[[], Any], size: int, forks: bool, stand_in: Callable[[Any, Any], Any] | None = None
    ) -> None:
        self._make_worker, self._forks, self._stand_in = make_worker, forks, stand_in
        self._tasks: SimpleQueue[tuple[Future[Any], Any] | None] = SimpleQueue()
        self._futures: list[Future[Any]] = []
        self._is_closed = False
        self.processes = [_Process(make_worker, forks) for _ in range(size)]
        self._has_started = threading.Event()
        for index in range(size):
            threading.Thread(target=self._serve, args=[index], daemon=True).start()

    def _serve(self, index: int) -> None:
        with suppress(Exception):  # The first job meets the same trouble, and reports it.
            self.processes[index].prepare()
        self._has_started.set()
        while task := self._tasks.get():
            future, question = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._run(index, question))
                except Exception as error:
                    future.set_exception(error)
        self.processes[index].stop()
        self.processes[index].answers.close()

    def _run(self, index: int, question: Any, attempt: int = 1) -> Any:
        process = self.processes[index]
        try:
            process.prepare()
            return process.ask(question)
        except ChildProcessError:
            process.stop()
            if self._is_closed or attempt == MAX_ATTEMPTS:
                raise
            process.answers.close()
            self.processes[index] = _Process(self._make_worker, self._forks)
            return self._run(index, question, attempt + 1)

    def map(self, shared: Any, jobs: Sequence[Any]) -> Iterator[Any]:
        """Each job goes to the first worker that is free. The results come in the order of the jobs."""
        for future in self._futures:  # Left by an early stop.
            future.cancel()
        self._futures = [Future() for _ in jobs]
        for future, job in zip(self._futures, jobs, strict=True):
            self._tasks.put((future, (shared, job)))
        for future, job in zip(self._futures, jobs, strict=True):
            if self._stand_in and not self._has_started.is_set() and future.cancel():
                yield self._stand_in(shared, job)
            elif isinstance(result := future.result(), Exception):
                raise result
            else:
                yield result

    def close(self) -> None:
        self._is_closed = True
        with suppress(Empty):
            while True:
                self._tasks.get_nowait()
        for process in self.processes:
            self._tasks.put(None)
            process.stop()
