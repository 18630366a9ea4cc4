# Compiled by mypyc.
"""The one queue of this process, in which threads and tasks wait for rates, slots and pauses.

Those who wait for one thing stand in a line. Its first, the lead, asks for that thing and sleeps
on a timer. The rest sleep until they are woken, or their time is up. Those who cannot count on a
line's tasks, as their event loop stands still, start another line, as another process would.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic_ns
from typing import Any, Final, final

from tidegate.algorithms.meter import MAX_SPAN
from tidegate.core.waiting.order import Caller, Entry, FairOrder
from tidegate.runtime.background import Background
from tidegate.runtime.clock import SECOND, SYSTEM_CLOCK, Clock, ring
from tidegate.runtime.forks import ForkSafe
from tidegate.runtime.io import IO, running_loop
from tidegate.runtime.native import mypyc_attr

_FAKE_CLOCK_POLL: Final = SECOND // 20
_LONGEST_REST: Final = 5 * SECOND
"""Nothing tells a lead of an override or a reset, so on the real clock it looks this often."""
_BETWEEN_CHECKS = 1.0
_checks: Final = Background("tidegate-queue")

Name = tuple[str, object]
"""A limit's name, and what of it is waited for."""

lines: Final[dict[Name, Line]] = {}
"""While this is empty, nobody waits."""

watchers: Final[list[Callable[[str, int, float], None]]] = []
"""Each hears of a limit's name with 1 as a waiter joins, and -1 and its seconds as it leaves."""


guard: Final = ForkSafe(lines.clear)
"""Lines and rooms change only under its lock.

Watchers are never called under it: they take locks of their own, which a fork may take first.
"""


@mypyc_attr(native_class=False)
class Room(ForkSafe):
    """A bound on the waiters of any number of lines."""

    def __init__(self, size: int) -> None:
        ForkSafe.__init__(self)
        self.size = size
        self.after_fork()

    def after_fork(self) -> None:
        self.order: FairOrder[Waiter] = FairOrder()


def is_awaited(name: Name, io: IO) -> bool:
    with guard.lock:
        line = lines.get(name)
        return line is not None and line.order.size > 0 and not line.is_stuck_for(io)


def nudge(name: Name) -> None:
    """Tell a line's first to look again."""
    with guard.lock:
        if name in lines and (first := lines[name].order.first()) is not None:
            first.wake()


@final
class Line:
    def __init__(self, name: Name) -> None:
        self.name = name
        self.order: FairOrder[Waiter] = FairOrder()
        self.lead: Waiter | None = None
        self.leaving = 0
        """How many have ended their wait, and have yet to run. No new lead may overtake them."""
        self.loops: dict[Any, int] = {}
        """How many of its waiters each event loop has. Threads count under None."""
        self._unanswered: dict[Any, int] = {}
        """How many checks in a row each event loop has yet to answer."""
        self.state: Any = None
        """What one lead leaves to the next."""

    def serve(self, waiter: Waiter, served: bool = True) -> None:
        """End a wait, as its tenant's turn or else as a refusal."""
        with guard.lock:
            if waiter.waiting:
                waiter.waiting, waiter.served = False, served
                self.order.remove(waiter, served)
                self.leaving += 1
                if waiter.room is not None:
                    waiter.room.remove(waiter)
                waiter.wake()

    def give(self, item: object) -> bool:
        """Serve the first waiter with `item`. Returns False if there is none."""
        with guard.lock:
            if (first := self.order.first()) is not None:
                first.item = item
                self.serve(first)
            return first is not None

    def appoint(self) -> None:
        """Wake the first to lead, or else a lead who should give way to it."""
        first = self.order.first()
        if first is not None and first is not self.lead and not self.leaving:
            self.lead = self.lead or first
            self.lead.wake()

    def is_stuck_for(self, io: IO) -> bool:
        """Return whether it has tasks that cannot run while the caller waits."""
        own = running_loop()
        for loop in self.loops:
            if loop is None or (loop is own and not io.blocking):
                continue
            if loop is own or not loop.is_running() or self._unanswered.get(loop, 0) > 1:
                return True
        return False

    async def check(self, io: IO) -> None:
        """Wake those who sleep behind an event loop that has stopped, or is blocked."""
        with guard.lock:
            if len(self.loops) < 2:
                return
            for loop in filter(None, self.loops):
                self._unanswered[loop] = self._unanswered.get(loop, 0) + 1
                with suppress(RuntimeError):  # it is closed
                    loop.call_soon_threadsafe(self._unanswered.pop, loop, 0)
            if self.is_stuck_for(io):
                for waiter in self.order.entries():
                    waiter.wake()
                return
        _checks.later(_BETWEEN_CHECKS, self.check, self)


@final
class Waiter(Entry):
    """One call in one line: `join`, `turn` until it is served, and in the end always `leave`.

    Times are microseconds from its making. With `real_time`, it waits for work and not for the
    clock, so it never moves a fake one, and its patience also runs out in real time. Its `line`
    can be another after any `turn`.
    """

    line: Line

    def __init__(
        self, io: IO, clock: Clock, caller: Caller, patience: int, real_time: bool = False
    ) -> None:
        super().__init__(caller, 0)
        self.io = io
        self.waiting, self.served, self._woken = True, False, False
        self.room: FairOrder[Waiter] | None = None
        self.item: Any = None
        """What it wants, or was given, for a lead to read or write."""
        self._clock: Clock = SYSTEM_CLOCK if real_time else clock
        self._fake = None if clock is SYSTEM_CLOCK else clock
        self.longest = patience
        """How long it may wait in all. One that is asleep must be woken to learn of a change."""
        self._loop = None if io.blocking else running_loop()
        self._bell: Any = None
        self.since = self.now()
        self._fake_since = 0 if self._fake is None else self._fake.time_ns() // 1000

    def now(self) -> int:
        now: int = monotonic_ns() if self._clock is SYSTEM_CLOCK else self._clock.time_ns()
        return now // 1000

    def patience(self) -> int:
        if self.longest >= MAX_SPAN:
            return MAX_SPAN
        on_fake = 0 if self._fake is None else self._fake.time_ns() // 1000 - self._fake_since
        return max(self.longest - max(self.now() - self.since, on_fake), 0)

    def join(self, name: Name, cost: int) -> None:
        self.cost = cost
        with guard.lock:
            self._enter(name)
        for watcher in watchers:
            watcher(name[0], 1, 0.0)

    async def turn(self) -> bool:
        """Wait to lead. Returns False once it is served, turned away or out of patience."""
        while True:
            with guard.lock:
                self._enter_room()
                line = self.line
                if line.lead is self and line.order.first() is not self:
                    line.lead = None
                    line.appoint()
                if not self.waiting:
                    return False
                if len(line.loops) > 1 and line.lead is not self and line.is_stuck_for(self.io):
                    line.order.remove(self)
                    self._exit()
                    line = self._enter(line.name)
                self._woken, left = False, self.patience()
                bell = self._new_bell() if left and line.lead is not self else None
            if len(line.loops) > 1:
                _checks.later(_BETWEEN_CHECKS, line.check, line)
            if bell is None:
                return line.lead is self
            if left < MAX_SPAN:
                # Nothing wakes it when a fake clock is moved.
                left = left if self._fake is None else min(left, _FAKE_CLOCK_POLL)
                await self.io.sleep(SYSTEM_CLOCK, 0, left, bell)
            elif self.io.blocking:
                bell.wait()
            else:
                await bell

    async def rest(self, wait: int) -> None:
        """Sleep as the lead, until there is news or for `wait` at most."""
        with guard.lock:
            bell = None if self._woken else self._new_bell()
        if bell is not None:
            now, wait = self.now(), min(wait, _LONGEST_REST) if self._fake is None else wait
            await self.io.sleep(self._clock, now, now + wait, bell)

    def leave(self) -> bool:
        """Return whether it was the last in its line."""
        line = self.line
        with guard.lock:
            self._bell = None
            line.serve(self, False)
            line.leaving -= 1
            self._exit()
            last = not (line.order.size or line.leaving)
            if last and lines.get(line.name) is line:
                del lines[line.name]
        for watcher in watchers:
            watcher(line.name[0], -1, max(self.now() - self.since, 0) / SECOND)
        return last

    def wake(self) -> None:
        bell, self._bell, self._woken = self._bell, None, True
        if bell is not None and self._loop is None:
            bell.set()
        elif bell is not None and self._loop is running_loop():
            ring(bell)
        elif bell is not None:
            with suppress(RuntimeError):  # its loop is closed
                bell.get_loop().call_soon_threadsafe(ring, bell)

    def _enter(self, name: Name) -> Line:
        line = lines.get(name)
        if line is None or line.is_stuck_for(self.io):
            line = lines[name] = Line(name)
        self.line = line
        line.loops[self._loop] = line.loops.get(self._loop, 0) + 1
        line.order.add(self)
        line.appoint()
        return line

    def _exit(self) -> None:
        line = self.line
        if others := line.loops.pop(self._loop) - 1:
            line.loops[self._loop] = others
        if line.lead is self:
            line.lead = None
        line.appoint()

    def _new_bell(self) -> Any:
        self._bell = threading.Event() if self._loop is None else self._loop.create_future()
        return self._bell

    def _enter_room(self) -> None:
        room = self.caller.room
        if room is not None and self.room is None and self.waiting:
            order = self.room = room.order
            order.add(self)
            if order.size > room.size:
                last: Waiter = order.last()
                last.line.serve(last, False)
