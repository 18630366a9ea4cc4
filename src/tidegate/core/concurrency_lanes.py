"""This process's side of a concurrency limit: the slots it holds, and its callers who wait."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from threading import TIMEOUT_MAX, Event
from typing import NamedTuple

from tidegate.algorithms import leases
from tidegate.algorithms.meter import SECOND
from tidegate.algorithms.operations import Edit
from tidegate.core.holding import let_go, on_this_host
from tidegate.core.steps import Background, Steps
from tidegate.errors import StoreBusyError, StoreError
from tidegate.stores.base import Store
from tidegate.stores.forks import ForkSafe

_RENEWALS_PER_LEASE = 4
_arrival = attrgetter("arrival")


class Place(NamedTuple):
    store: Store
    key: tuple[str, str]
    lease: int
    on_outage: str


class Waiter:
    """A caller's sleep, which `wake` ends from any thread. Running it takes the longest sleep."""

    def __init__(self, arrival: int) -> None:
        self.arrival = arrival
        self._woken = False
        self._ring: Callable[[], object] | None = None

    def wake(self) -> None:
        self._woken = True
        if ring := self._ring:
            with suppress(RuntimeError):  # its loop has closed
                ring()

    def run(self, seconds: float) -> None:
        bell = Event()
        self._ring = bell.set
        if not self._woken:
            bell.wait(min(seconds, TIMEOUT_MAX))
        self._woken = False

    async def arun(self, seconds: float) -> None:
        import asyncio  # noqa: PLC0415 - it would double the time that importing tidegate takes

        loop, bell = asyncio.get_running_loop(), asyncio.Event()
        self._ring = partial(loop.call_soon_threadsafe, bell.set)
        if not self._woken:
            timer = loop.call_later(seconds, bell.set)
            try:
                await bell.wait()
            finally:
                timer.cancel()
        self._woken = False


class Lane:
    """One key's holders and waiters. It exists only while it has some."""

    __slots__ = ("degraded", "holders", "place", "renewed", "waiters")

    def __init__(self, place: Place) -> None:
        self.place = place
        self.holders: dict[bytes, Callable[[], object]] = {}
        """Weak references by token, so that a slot that was lost unreleased is not kept alive."""
        self.waiters: list[Waiter] = []
        self.renewed = place.store.clock.time_ns()
        self.degraded = False
        """Whether leases were also written to this host's stand-in for the store."""

    def is_late(self) -> bool:
        """Return whether a renewal was missed, as when the clock jumps or the process is paused."""
        age = self.place.store.clock.time_ns() - self.renewed
        return age // 1000 > self.place.lease // 2

    def renew(self) -> Steps[None]:
        store, key, lease, on_outage = self.place
        with lanes.lock:
            holders = self.holders.copy()
        self.renewed = store.clock.time_ns()
        tokens = [token for token, holder in holders.items() if holder() is not None]
        if tokens:
            renewal = Edit(key, partial(leases.renew, tokens, lease))
            try:
                yield store, renewal
            except StoreBusyError:
                pass  # the lease outlasts two more tries
            except StoreError:
                if store.remote and on_outage == "local":
                    self.degraded = True
                    on_this_host(store, renewal)
        for token, holder in holders.items():
            # The renewal may have brought back a lease that was released meanwhile.
            if holder() is None or token not in self.holders:
                lanes.remove_holder(self, token)
                yield from self.drop(token)

    def drop(self, token: bytes) -> Steps[None]:
        store, key, lease, _ = self.place
        operation = Edit(key, partial(leases.drop, token))
        try:
            if self.degraded:
                on_this_host(store, operation)
            yield from let_go(store, operation, lease)
        finally:
            for first in self.waiters[:1]:
                first.wake()


class _Lanes(ForkSafe):
    def __init__(self) -> None:
        super().__init__()
        self.open: dict[Place, Lane] = {}
        self._rounds: dict[int, Steps[None]] = {}
        """The next round of renewals for each length of lease."""
        self._background = Background("tidegate-leases")

    def after_fork(self) -> None:
        # The parent's slots stay the parent's: a child neither renews nor releases them.
        for lane in self.open.values():
            lane.holders.clear()
        self.open.clear()
        self._rounds.clear()

    def add_holder(self, place: Place, token: bytes, holder: Callable[[], object]) -> Lane:
        with self.lock:
            lane = self._lane(place)
            lane.holders[token] = holder
        if place.lease not in self._rounds:
            self._plan_round(place.lease)
        return lane

    def remove_holder(self, lane: Lane, token: bytes) -> bool:
        with self.lock:
            held = lane.holders.pop(token, None) is not None
            self._close_if_idle(lane)
        return held

    def add_waiter(self, place: Place, waiter: Waiter) -> Lane:
        with self.lock:
            lane = self._lane(place)
            insort(lane.waiters, waiter, key=_arrival)
        return lane

    def remove_waiter(self, lane: Lane, waiter: Waiter) -> None:
        with self.lock:
            index = bisect_left(lane.waiters, waiter.arrival, key=_arrival)
            del lane.waiters[index]
            promoted = lane.waiters[:1] if index == 0 else []
            self._close_if_idle(lane)
        for first in promoted:
            first.wake()

    def _lane(self, place: Place) -> Lane:
        lane = self.open.get(place)
        if lane is None:
            lane = self.open[place] = Lane(place)
        return lane

    def _close_if_idle(self, lane: Lane) -> None:
        if not lane.holders and not lane.waiters and self.open.get(lane.place) is lane:
            del self.open[lane.place]

    def _plan_round(self, lease: int) -> None:
        steps = self._renew_all(lease)
        if self._rounds.setdefault(lease, steps) is steps:
            self._background.later(lease / SECOND / _RENEWALS_PER_LEASE, steps)

    def _renew_all(self, lease: int) -> Steps[None]:
        with self.lock:
            del self._rounds[lease]
            due = [lane for place, lane in self.open.items() if place.lease == lease]
        if due:
            self._plan_round(lease)
        for lane in due:
            yield from lane.renew()


lanes = _Lanes()
