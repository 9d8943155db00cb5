"""Ray actors that run jobs, give the results back in order, and are replaced when they die."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch as th

from sb3_arena.cem.process_pool import MAX_ATTEMPTS

_SECONDS_TO_CLOSE = 5


def connect(address: str | None, n_cpus: int) -> None:
    """Join the cluster at `address`, or for None start a private one that talks to nothing beyond this machine."""
    from unittest import mock

    import ray
    from ray._private import node, ray_constants

    address = None if address in ("", "local") else address
    with ExitStack() as patches:
        if address is None or address.rpartition(":")[0] in ("127.0.0.1", "localhost"):
            # On Linux, Ray would look up this machine's outward address and listen there.
            patches.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            patches.enter_context(mock.patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}))
        if address is not None:
            ray.init(address, logging_level=logging.ERROR)
            return
        # With the dashboard and usage statistics both off, Ray still starts their process, which asks cloud metadata
        # servers where it runs and reports that statistics are off. It has no setting for that.
        patches.enter_context(mock.patch.object(node.Node, "start_api_server"))
        patches.enter_context(mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        ray.init("local", num_cpus=n_cpus, num_gpus=0, include_dashboard=False, logging_level=logging.ERROR)


class _Actor:
    def prepare(self, make_worker: Callable[[], Any]) -> None:
        th.set_num_threads(1)
        self.worker = make_worker()

    def run(self, shared: Any, job: Any) -> Any:
        return self.worker.run(shared, job)

    def close(self) -> None:
        self.worker.close()


class RayPool:
    """`size` actors of one CPU each. Those for which the cluster has no room yet join in when it has.

    :param make_worker: runs once in each actor, and returns an object with `run(shared, job)` and `close()`.
    """

    def __init__(self, make_worker: Callable[[], Any], size: int, address: str | None) -> None:
        try:
            import ray
        except ModuleNotFoundError as error:
            raise ImportError('This needs Ray. Install it with: pip install "sb3_arena[ray]"') from error
        self._ray, self._make_worker = ray, make_worker
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            connect(address or os.environ.get("RAY_ADDRESS"), size)
        self._actor_class: Any = ray.remote(num_cpus=1)(_Actor)
        self._idle: list[Any] = []
        #: For each call in progress, its actor and the index of its job. None is no job that anyone waits for.
        self._calls: dict[Any, tuple[Any, int | None]] = {}
        for _ in range(size):
            self._add_actor()

    def _add_actor(self) -> None:
        actor = self._actor_class.remote()
        self._calls[actor.prepare.remote(self._make_worker)] = actor, None

    def map(self, shared: Any, jobs: Sequence[Any]) -> Iterator[Any]:
        """Each job goes to the first actor that is free. `shared` is sent once, as it is now."""
        ray, waiting = self._ray, deque(range(len(jobs)))
        results, deaths = dict[Any, Any](), Counter[int | None]()
        self._calls = {call: (actor, None) for call, (actor, _) in self._calls.items()}  # Left by an early stop.
        shared, n_given = ray.put(shared), 0
        most_idle_deaths = MAX_ATTEMPTS * (len(self._calls) + len(self._idle))
        while n_given < len(jobs):
            while self._idle and waiting:
                actor, job = self._idle.pop(), waiting.popleft()
                self._calls[actor.run.remote(shared, jobs[job])] = actor, job
            if n_given in results:
                yield results.pop(n_given)
                n_given += 1
                continue
            (call,), _ = ray.wait(list(self._calls))
            actor, index = self._calls.pop(call)
            try:
                results[index] = ray.get(call)
                self._idle.append(actor)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                self._add_actor()
                deaths[index] += 1
                if deaths[index] >= (most_idle_deaths if index is None else MAX_ATTEMPTS):
                    raise RuntimeError("Ray's workers keep dying. Check the env for crashes and its memory.") from error
                if index is not None:
                    waiting.appendleft(index)
            except ray.exceptions.RayTaskError:
                self._add_actor()  # The env may be in any state now.
                raise

    def close(self) -> None:
        calls = [actor.close.remote() for actor in (*self._idle, *(actor for actor, _ in self._calls.values()))]
        self._ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_CLOSE)
        self._idle.clear()  # Ray ends an actor once nothing refers to it.
        self._calls.clear()
        if self._owns_connection:
            self._ray.shutdown()
