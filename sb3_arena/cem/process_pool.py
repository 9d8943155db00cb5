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
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

import cloudpickle
import torch as th

from sb3_arena.common.processes import PIPE_ERRORS, start_child

MAX_ATTEMPTS = 3
#: The parent's end of every pipe. A forked worker closes its copies, or its siblings would never see them close.
_PARENT_ENDS: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
_STARTING = threading.Lock()

# The pipes leave the standard streams before any import. What a library prints would get among the answers, and on
# Windows loading a library can hang while another thread reads the standard input.
_SPAWNED_PROGRAM = f"""
import os
questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
from {__name__} import _work
_work(None, questions, answers)
"""


def _send(pipe: IO[bytes], pickled: bytes) -> None:
    """Pickled once more, so that a message that cannot be read is not taken for a broken pipe."""
    pipe.write(pickle.dumps(pickled))
    pipe.flush()


def _flush_prints() -> None:
    with suppress(AttributeError, OSError):  # A program with no console has nowhere to print.
        sys.stdout.flush()


def _pickled_error(error: Exception) -> bytes:
    where = f"In a worker process:\n{traceback.format_exc()}"
    error.add_note(where)
    try:
        return cloudpickle.dumps(pickle.loads(cloudpickle.dumps(error)))
    except Exception:  # Not every exception survives pickling.
        return pickle.dumps(RuntimeError(where))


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
                worker, result = (make_worker or question)(), None
            else:
                result = worker.run(*question)
            answer = cloudpickle.dumps(result)
        except Exception as error:
            answer = _pickled_error(error)
        _flush_prints()
        _send(answers, answer)


class _Process:
    """One worker. Ctrl-C reaches only the parent, which may want to save first.

    :param mail: gets this object with each answer, and with None once the worker has died.
    """

    def __init__(self, make_worker: Callable[[], Any], forks: bool, mail: SimpleQueue) -> None:
        self.is_ready = False
        #: The indices of the jobs that it has yet to answer. None is a job that nobody waits for, or the greeting.
        self.jobs: deque[int | None] = deque([None])
        self.spawned: Any = None
        greeting = cloudpickle.dumps(None if forks else make_worker)
        with _STARTING:
            self.questions, self.answers = self._fork(make_worker) if forks else self._spawn()
            _PARENT_ENDS.update([self.questions, self.answers])
        self.stop = weakref.finalize(self, _stop, self.spawned or self.pid, self.questions)
        threading.Thread(target=self._listen, args=[greeting, mail], daemon=True).start()

    def _spawn(self) -> tuple[IO[bytes], IO[bytes]]:
        self.spawned = start_child(
            [sys.executable, "-P", "-c", _SPAWNED_PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if sys.__stderr__ else subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        return self.spawned.stdin, self.spawned.stdout

    def _fork(self, make_worker: Callable[[], Any]) -> tuple[IO[bytes], IO[bytes]]:
        (their_questions, questions), (answers, their_answers) = os.pipe(), os.pipe()
        _flush_prints()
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

    def _listen(self, greeting: bytes, mail: SimpleQueue) -> None:
        with suppress(*PIPE_ERRORS, ValueError):  # The last is from a pipe that `stop` has closed.
            _send(self.questions, greeting)  # Here, since a new interpreter takes seconds to read it.
            while True:
                mail.put((self, pickle.load(self.answers)))
        with _STARTING:
            self.answers.close()
        mail.put((self, None))

    def give(self, index: int, question: Any) -> None:
        pickled = cloudpickle.dumps(question)
        self.jobs.append(index)
        with suppress(*PIPE_ERRORS):  # `_listen` reports the death.
            _send(self.questions, pickled)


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


class _Batch:
    """The jobs of one call of `map`, by their indices."""

    def __init__(self, questions: list[Any]) -> None:
        self.questions, self.waiting = questions, deque(range(len(questions)))
        self.results, self.deaths = dict[int, Any](), Counter[int]()


class ProcessPool:
    """Processes that stay until `close`, or until `map` is interrupted or gives up on them.

    :param make_worker: runs once in each process, and returns an object with `run(shared, job)`.
    :param size: the number of processes.
    :param forks: start them as copies of this process, which takes milliseconds, and not as new interpreters.
    :param stand_in: runs jobs in this process, as a worker would, for as long as no worker is ready.
    """

    def __init__(
        self, make_worker: Callable[[], Any], size: int, forks: bool, stand_in: Callable[[Any, Any], Any] | None = None
    ) -> None:
        self._make_worker, self._forks, self._stand_in = make_worker, forks, stand_in
        self._mail: SimpleQueue[tuple[_Process, bytes | None]] = SimpleQueue()
        self.processes = [_Process(make_worker, forks, self._mail) for _ in range(size)]
        self._n_failed_starts, self.is_closed = 0, False

    def map(self, shared: Any, jobs: Sequence[Any]) -> Iterator[Any]:
        """Each job goes to the worker that has the fewest. The results come in the order of the jobs."""
        for process in self.processes:  # Left by an early stop.
            process.jobs = deque([None] * len(process.jobs))
        batch = _Batch([(shared, job) for job in jobs])
        for index in range(len(jobs)):
            try:
                result = self._wait_for(index, batch)
            except BaseException:  # Ctrl-C may have left half a message in a pipe.
                self.close()
                raise
            if isinstance(result, Exception):
                raise result
            yield result

    def _wait_for(self, wanted: int, batch: _Batch) -> Any:
        while True:
            while not self._mail.empty():
                self._take(*self._mail.get(), batch)
            ready = [process for process in self.processes if process.is_ready]
            self._hand_out(ready, batch)
            if wanted in batch.results:
                return batch.results.pop(wanted)
            if self._stand_in and not ready:
                index = batch.waiting.popleft()
                batch.results[index] = self._stand_in(*batch.questions[index])
            else:
                with suppress(Empty):  # On Windows, Ctrl-C cannot interrupt a wait that has no time limit.
                    self._take(*self._mail.get(timeout=0.2), batch)

    @staticmethod
    def _hand_out(ready: list[_Process], batch: _Batch) -> None:
        """A second job spares a worker the wait for its next. The last ones are kept for whoever is free first."""
        while batch.waiting and ready:
            process = min(ready, key=lambda each: len(each.jobs))
            if len(process.jobs) >= (2 if len(batch.waiting) > len(ready) else 1):
                return
            index = batch.waiting.popleft()
            process.give(index, batch.questions[index])

    def _take(self, process: _Process, answer: bytes | None, batch: _Batch) -> None:
        if answer is None:
            self._replace(process, batch)
            return
        index, result = process.jobs.popleft(), pickle.loads(answer)
        if index is not None:
            batch.results[index] = result
        elif not process.is_ready:
            if isinstance(result, Exception):
                raise result
            process.is_ready, self._n_failed_starts = True, 0

    def _replace(self, dead: _Process, batch: _Batch) -> None:
        dead.stop()
        lost = [index for index in dead.jobs if index is not None]
        batch.waiting.extendleft(reversed(lost))
        batch.deaths.update(lost[:1])
        self._n_failed_starts += not dead.is_ready
        if MAX_ATTEMPTS in batch.deaths.values() or self._n_failed_starts == MAX_ATTEMPTS * len(self.processes):
            raise ChildProcessError("Workers keep dying. Check the env for crashes, and its memory.")
        self.processes[self.processes.index(dead)] = _Process(self._make_worker, self._forks, self._mail)

    def close(self) -> None:
        self.is_closed = True
        for process in self.processes:
            process.stop()
