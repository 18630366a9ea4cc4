"""Conversations with a store, written once for sync and async callers, now or in the background.

A conversation is a generator. It yields who is to run what, and gets back the result or the error.
"""

from __future__ import annotations

import heapq
import sys
from collections.abc import Generator
from contextlib import suppress
from itertools import count
from threading import Event, Thread
from time import monotonic
from typing import Any, Protocol, TypeVar, cast

from tidegate.core.events import log
from tidegate.stores.forks import ForkSafe

T = TypeVar("T")

HAS_THREADS = sys.platform not in ("emscripten", "wasi")


class Runner(Protocol):
    def run(self, argument: Any, /) -> Any: ...

    async def arun(self, argument: Any, /) -> Any: ...


Steps = Generator[tuple[Runner, Any], Any, T]


def run_steps(steps: Steps[T]) -> T:
    try:
        runner, argument = next(steps)
        while True:
            try:
                result = runner.run(argument)
            except BaseException as error:
                runner, argument = steps.throw(error)
            else:
                runner, argument = steps.send(result)
    except StopIteration as finished:
        return cast("T", finished.value)


async def arun_steps(steps: Steps[T]) -> T:
    try:
        runner, argument = next(steps)
        while True:
            try:
                result = await runner.arun(argument)
            except BaseException as error:
                runner, argument = steps.throw(error)
            else:
                runner, argument = steps.send(result)
    except StopIteration as finished:
        return cast("T", finished.value)


class Background(ForkSafe):
    """Runs conversations later, on one thread that lives only while some are pending.

    Where there are no threads, as in Pyodide, the running event loop does it.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._order = count()
        self.after_fork()

    def after_fork(self) -> None:
        self._agenda: list[tuple[float, int, Steps[None]]] = []
        self._on_loops: set[object] = set()
        self._changed = Event()
        self._running = False

    def pending(self) -> int:
        return len(self._agenda) + len(self._on_loops)

    def later(self, seconds: float, steps: Steps[None]) -> None:
        if not HAS_THREADS:
            self._on_loop(seconds, steps)
            return
        with self.lock:
            heapq.heappush(self._agenda, (monotonic() + seconds, next(self._order), steps))
            self._changed.set()
            if not self._running:
                with suppress(RuntimeError):  # no thread to be had now; the next call tries again
                    Thread(target=self._work, name=self._name, daemon=True).start()
                    self._running = True

    def _work(self) -> None:
        while True:
            with self.lock:
                if not self._agenda:
                    self._running = False
                    return
                self._changed.clear()
                wait = self._agenda[0][0] - monotonic()
                steps = heapq.heappop(self._agenda)[2] if wait <= 0 else None
            if steps is None:
                self._changed.wait(wait)
            else:
                run_steps(self._logging_errors(steps))

    def _on_loop(self, seconds: float, steps: Steps[None]) -> None:
        import asyncio  # noqa: PLC0415 - it would double the time that importing tidegate takes

        async def work() -> None:
            await asyncio.sleep(seconds)
            await arun_steps(self._logging_errors(steps))

        task = asyncio.get_event_loop().create_task(work())
        self._on_loops.add(task)
        task.add_done_callback(self._on_loops.discard)

    def _logging_errors(self, steps: Steps[None]) -> Steps[None]:
        try:
            yield from steps
        except Exception:
            log.exception("%s failed", self._name)
