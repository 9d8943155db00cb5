"""The line to one Unity player. Python is the gRPC server: Unity calls with its state and waits for our reply."""

import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from sb3_arena.common.signals import stop_was_requested
from sb3_arena.envs.unity.api4_messages import Message
from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.process import Process

OK, CLOSING = 200, 400
OLD_SERVICE, SERVICE = "communicator_objects.UnityToExternal", "communicator_objects.UnityToExternalProto"
# The header is the same in every protocol.
_GOODBYE = Message(header={"status": CLOSING}).SerializeToString()
_POLL_SECONDS, _QUIT_SECONDS = 0.1, 3.0
#: A run that is asked to stop finishes its step, unless the player has been silent for this long.
_STOP_SECONDS = 2.0


class _DaemonWorker(Executor):
    """Python joins a ThreadPoolExecutor before any exit handler runs, so a call that awaits a reply would hang it."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future, Callable[[], Any]] | None] = SimpleQueue()
        threading.Thread(target=self._work, name="unity", daemon=True).start()

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            future.set_result(job())

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        self._jobs.put((future, partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._jobs.put(None)


class _Server:
    """Listens on loopback, and passes one player's calls to the thread that steps the env."""

    def __init__(self, port: int) -> None:
        self.calls: SimpleQueue[bytes] = SimpleQueue()
        self.replies: SimpleQueue[bytes] = SimpleQueue()
        self.service: str | None = None
        self._peer: str | None = None
        self._closing = False
        self._worker = _DaemonWorker()
        handlers = [
            grpc.method_handlers_generic_handler(
                service, {"Exchange": grpc.unary_unary_rpc_method_handler(partial(self._exchange, service))}
            )
            for service in (OLD_SERVICE, SERVICE)
        ]
        # By default gRPC shares a port that is taken, and refuses the pictures of a few dozen cameras as too large.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1)]
        self._server = grpc.server(self._worker, handlers, options=options)
        try:
            self.port: int = self._server.add_insecure_port(f"127.0.0.1:{port}")
        except RuntimeError:
            self._worker.shutdown()
            raise UnityError(
                f"Port {port} is in use. Close the program or env that has it: the Unity Editor serves one at a time."
            ) from None
        self._server.start()

    def _exchange(self, service: str, call: bytes, context: grpc.ServicerContext) -> bytes:
        if self._peer is None:
            self._peer, self.service = context.peer(), service
        if self._closing or context.peer() != self._peer:
            return _GOODBYE
        self.calls.put(call)
        return self.replies.get()

    def say_goodbye(self) -> None:
        self._closing = True
        self.replies.put(_GOODBYE)

    def stop(self) -> None:
        self._server.stop(grace=0.5).wait(_QUIT_SECONDS)
        self._worker.shutdown()


class Player:
    """Starts `executable` on a free port or, given None, waits for the Editor on `port`."""

    def __init__(self, executable: Path | None, arguments: Sequence[str], port: int, timeout: float) -> None:
        self.name = f"The Unity player {executable}" if executable else "The Unity Editor"
        self.timeout = timeout
        self._process: Process | None = None
        with ExitStack() as cleanup:
            self.server = server = _Server(0 if executable else port)
            cleanup.callback(server.stop)
            if executable:
                # A build's protocol is unknown until it calls. Each kind ignores the other's flag.
                ports = ["--mlagents-port", str(server.port), "--port", str(server.port)]
                self._process = process = Process(executable, [*ports, *arguments])
                # Only a player that awaits a reply can hear the goodbye.
                self._listening = listening = threading.Event()
                cleanup.callback(lambda: process.stop(_QUIT_SECONDS if listening.is_set() else 0))
            else:
                self._listening = threading.Event()
                print(f"Waiting for the Unity Editor on port {server.port}: press Play.", file=sys.stderr, flush=True)
            cleanup.callback(server.say_goodbye)
            # Runs at the latest when the env is collected or Python exits.
            self.close = weakref.finalize(self, cleanup.pop_all().close)

    def send(self, message: Any) -> None:
        message.header.status = OK
        self._listening.clear()
        self.server.replies.put(message.SerializeToString())

    def receive(self, message_class: Any) -> Any:
        """Wait for the player's next call, and return its content."""
        message = message_class.FromString(self.next_call())
        if message.header.status != OK:
            raise self.failure("ended the session", "Was it stopped, or its window closed?")
        return message.unity_output

    def next_call(self) -> bytes:
        start = time.monotonic()
        while True:
            with suppress(Empty):
                call = self.server.calls.get(timeout=_POLL_SECONDS)
                self._listening.set()
                return call
            if ending := self._process and self._process.ending():
                hint = "" if self.server.service else "On a machine with no display, set no_graphics=True."
                raise self.failure(ending, hint)
            silence = time.monotonic() - start
            if silence > _STOP_SECONDS and stop_was_requested():
                raise ConnectionAbortedError(f"{self.name} does not answer, and the run was asked to stop.")
            if silence > self.timeout:
                if self.server.service:
                    raise self.failure(
                        f"has been silent for {self.timeout:g} s",
                        "Do its agents request decisions, with Behavior Type 'Default'? If it is only slow, raise "
                        "`timeout`.",
                    )
                raise self.failure(
                    f"did not connect within {self.timeout:g} s",
                    "The scene needs an ML-Agents agent, and must start with no click. If it is only slow, raise "
                    "`timeout`.",
                )

    def failure(self, what: str, remedy: str) -> UnityError:
        log = self._process.log_tail() if self._process else ""
        return UnityError(f"{self.name} {what}. {remedy}".strip() + (f"\nIts log ends:\n{log}" if log else ""))
