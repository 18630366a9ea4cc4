# Compiled by mypyc.
"""The circuit breaker: once a store fails, callers stop waiting for it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar, final

from tidegate.algorithms.operations import QUIET, URGENT, Operation, look
from tidegate.errors import (
    NewerFormatError,
    NotAppliedError,
    OneKeyError,
    StoreBusyError,
    StoreError,
)
from tidegate.runtime.forks import ForkSafe
from tidegate.runtime.io import IO
from tidegate.runtime.log import log
from tidegate.stores.events import StoreEvent, listeners, publish

T = TypeVar("T")
Exchange = Callable[[IO, Operation[Any]], Awaitable[Any]]

PROBE_INTERVAL = 1.0


def is_outage(error: BaseException | None) -> bool:
    answered = isinstance(error, (StoreBusyError, NewerFormatError, OneKeyError))
    return isinstance(error, StoreError) and not answered


@final
class Breaker:
    """Opens at the first StoreError. Then one call a second tries the store.

    The next probe is due whether or not the last has ended, since one may never be heard of again.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self.cause = ""
        """Why the store is down. Empty while it is up."""
        self._guard = ForkSafe()
        self._changed_at = 0.0
        self._next_probe = 0.0

    async def call(self, io: IO, exchange: Exchange, operation: Operation[T]) -> T:
        probe = self.claim_probe(operation.manner) if self.cause else False
        heeded, started = operation.manner != QUIET, monotonic()
        try:
            if probe:
                await _look_first(io, exchange, operation)
            result: T = await exchange(io, operation)
        except BaseException as error:
            if heeded:
                self._report_call(error, started, probe)
            raise
        if heeded and (probe or listeners):
            self._report_call(None, started, probe)
        return result

    def claim_probe(self, manner: int) -> bool:
        """Return whether this call is a probe, or raise NotAppliedError if it may not be made."""
        with self._guard.lock:
            if not self.cause:
                return False
            now = monotonic()
            if manner == QUIET or (now < self._next_probe and manner != URGENT):
                raise NotAppliedError(self.cause)
            self._next_probe = now + PROBE_INTERVAL
            return True

    def judge(self, error: BaseException | None, started: float, probe: bool) -> None:
        """Take note of how a call ended. Hold no lock, as a log handler may use a limiter."""
        answered = error is None or isinstance(error, NewerFormatError)
        failed, now = is_outage(error), monotonic()
        with self._guard.lock:
            # A call that was sent before the last change says nothing about the store now.
            current = started >= self._changed_at
            went_down = current and failed and not self.cause
            came_back = current and probe and answered and bool(self.cause)
            outage = now - self._changed_at
            if current and failed:
                self.cause = str(error) or "the store failed"
                self._next_probe = now + PROBE_INTERVAL
            elif current and probe:
                self._next_probe = now
            if came_back:
                self.cause = ""
            if went_down or came_back:
                self._changed_at = now
        if went_down:
            log.error("store %s is down, so on_outage applies: %s", self.location, error)
            publish(StoreEvent("down", self.location, 0.0))
        if came_back:
            log.warning("store %s is back after %.1f seconds", self.location, outage)
            publish(StoreEvent("up", self.location, outage))

    def _report_call(self, error: BaseException | None, started: float, probe: bool) -> None:
        publish(StoreEvent("call", self.location, monotonic() - started))
        self.judge(error, started, probe)


async def _look_first(io: IO, exchange: Exchange, operation: Operation[Any]) -> None:
    """A read finds out whether the server is back, and leaves no hit in doubt if it is not."""
    try:
        await exchange(io, look(operation.keys[0]))
    except StoreError as error:
        if not is_outage(error):
            raise
        raise NotAppliedError(*error.args) from error
