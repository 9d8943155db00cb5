"""The processes that run trials. They never see the database, so one may die at any moment and harm nothing."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import cloudpickle
import gymnasium as gym
import torch as th
from optuna.trial import FrozenTrial
from threadpoolctl import threadpool_limits

from sb3_arena.common.errors import is_refusal
from sb3_arena.tuning.objective import Objective
from sb3_arena.tuning.scoring import Outcome, Scoring, TrialRunner
from sb3_arena.zoo.configs.classes import import_packages
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.configs.env_ids import env_spec

_SECONDS_TO_EXIT = 5


def start_method() -> str:
    """A fork starts in milliseconds, where importing torch takes seconds. CUDA and macOS do not survive one."""
    return "fork" if sys.platform == "linux" and not th.cuda.is_available() else "spawn"


def _serve(pipe: Connection, packages: list[str], spec: bytes, start: tuple, scoring: Scoring, device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # An orderly exit closes the envs.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    th.set_num_threads(1)
    threadpool_limits(1)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")  # For libraries yet to load.
    gc.freeze()
    import_packages(packages)
    if env := cloudpickle.loads(spec):
        gym.registry.setdefault(env.id, env)
    while True:
        try:
            values, seeds, bars = pipe.recv()
        except EOFError:
            return
        try:
            outcome = TrialRunner(Config(*start).overlay(values), scoring, device, bars).run(seeds)
        except Exception as error:
            outcome = Outcome(error=str(error) if is_refusal(error) else traceback.format_exc())
        pipe.send(outcome)


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_EXIT)
    os._exit(1)


class Workers:
    """Up to `size` processes of one thread each, started when there is work for them."""

    def __init__(self, size: int, objective: Objective, packages: Sequence[str]) -> None:
        config, method = objective.config, start_method()
        self.size = size
        self._context: Any = multiprocessing.get_context(method)
        spec = cloudpickle.dumps(None if method == "fork" else env_spec(config.env_id))
        start = config.algo, config.env_id, config.values
        self._arguments = list(packages), spec, start, objective.scoring, objective.device
        self._processes: dict[Connection, Any] = {}
        self.busy: dict[Connection, FrozenTrial] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for process in self._processes.values():
                process.terminate()
            for pipe in list(self._processes):
                self._bury(pipe)
        finally:  # After a second signal. Python would wait at its exit for a worker that hangs.
            for process in self._processes.values():
                process.kill()

    def give(self, trial: FrozenTrial, bars: dict[int, float] | None) -> None:
        pipe = next((pipe for pipe in self._processes if pipe not in self.busy), None) or self._start()
        try:
            pipe.send((trial.user_attrs["values"], trial.user_attrs["seeds"], bars))
            self.busy[pipe] = trial
        except ConnectionError:  # It died while idle, which is no fault of this trial's.
            self._bury(pipe)
            self.give(trial, bars)

    def results(self, seconds: float) -> Iterator[tuple[FrozenTrial, Outcome]]:
        """The trials that end within `seconds`, each with its outcome."""
        ready = wait(list(self.busy), seconds)
        for pipe in [pipe for pipe in self.busy if pipe in ready or not self._processes[pipe].is_alive()]:
            trial = self.busy.pop(pipe)
            try:
                # A dead worker's own children may hold its end of the pipe open.
                outcome = pipe.recv() if pipe.poll() else None
            except (EOFError, OSError):
                outcome = None
            yield trial, outcome or Outcome(error=f"Its worker died with exit code {self._bury(pipe)}.", died=True)

    def _start(self) -> Connection:
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, *self._arguments))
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
