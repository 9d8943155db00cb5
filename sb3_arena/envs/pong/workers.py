"""Groups of emulators behind one `ask` and `answer`. ALE holds the GIL, so a second core takes a second process."""

import pickle
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Any

from sb3_arena.common.processes import PIPE_ERRORS, start_child
from sb3_arena.envs.pong import emulators


class LocalGroup:
    """Runs in this process, and only when asked for the answer, by which time the workers are busy too."""

    def __init__(self, n_games: int, observation: str) -> None:
        self.emulators = emulators.Emulators(n_games, observation)

    def ask(self, method: str, *arguments: Any) -> None:
        self._call = method, arguments

    def answer(self) -> Any:
        method, arguments = self._call
        return getattr(self.emulators, method)(*arguments)

    def close(self) -> None:
        pass


def _stop(process: subprocess.Popen) -> None:
    process.kill()
    with suppress(*PIPE_ERRORS), process:  # Closes the pipes and waits.
        pass


class WorkerGroup:
    """Runs in a process of its own. It is not `multiprocessing`'s, so users' scripts need no `__main__` guard."""

    def __init__(self, n_games: int, observation: str) -> None:
        command = [sys.executable, "-P", emulators.__file__, str(n_games), observation]
        self.process: Any = start_child(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.close = weakref.finalize(self, _stop, self.process)
        self._owes_answer = False

    def ask(self, method: str, *arguments: Any) -> None:
        if self._owes_answer:  # An interrupt came between the last question and its answer.
            self.answer()
        try:
            self.process.stdin.write(pickle.dumps((method, arguments)))
            self._owes_answer = True
            self.process.stdin.flush()
        except PIPE_ERRORS:
            raise self._death() from None

    def answer(self) -> Any:
        try:
            answer = pickle.load(self.process.stdout)
        except PIPE_ERRORS:
            raise self._death() from None
        self._owes_answer = False
        return answer

    def _death(self) -> ChildProcessError:
        self.close()
        return ChildProcessError(
            f"A Pong worker (process {self.process.pid}) died with exit code {self.process.returncode}. "
            "Make the env again; n_processes=1 needs no workers."
        )
