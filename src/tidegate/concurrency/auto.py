# Compiled by mypyc.
"""The slots of an automatic cap, for the threads and event loops of this process."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import monotonic, time
from typing import Any, Final, final

from tidegate.algorithms.meter import MAX_SPAN
from tidegate.concurrency.cap import Cap
from tidegate.concurrency.gathering import Gathering
from tidegate.concurrency.onset import Onset
from tidegate.concurrency.slot import MAX_SLOTS, Slot, as_rate
from tidegate.core.announce import announce, observers
from tidegate.core.plans import Plan
from tidegate.core.waiting.order import Caller
from tidegate.core.waiting.queue import Line, Waiter, guard, lines
from tidegate.failover.flags import OVERLOADED
from tidegate.runtime.background import HAS_THREADS, Background
from tidegate.runtime.cache import Cache
from tidegate.runtime.clock import SECOND, SYSTEM_CLOCK
from tidegate.runtime.forks import ForkSafe
from tidegate.runtime.io import IO, on_event_loop, running_loop
from tidegate.runtime.log import log

cap_watchers: Final[list[Callable[[str, int], None]]] = []
"""Each hears of a limit's name, and by how much its cap has moved. One that is off counts as 0."""

_lock: Final = guard.lock  # compiled code is slow to look it up
_reports: Final = Background("tidegate-caps")

_POLL: Final = SECOND // 20
_BETWEEN_GATHERINGS: Final = 0.25
_BETWEEN_REPORTS: Final = 1
_BETWEEN_TRIALS: Final = 10
_PORTION: Final = 0.05
"""The seconds of traffic that are let through between two gatherings, while the cap is off."""
_MOST_PORTIONS: Final = 40
_PAUSE: Final = 0.012
_LOST: Final = 5
"""A gathering with no pass for so long has lost its callback, as to a signal's exception."""


@final
class AutoSlots:
    def __init__(self, name: str) -> None:
        self.name = name
        self.line = name, "auto"
        self.cap: Cap | None = None
        self.in_use = 0
        self.is_for_requests = False
        """Whether a rule uses it. If not, those who arrive may be tasks that the loop starts by
        itself, which come faster when they are held, so none is held unless there is a cap."""
        self.size = self.reported = 0
        """The cap, which is 0 while it refuses nothing, and what it was last reported to be."""
        self._onset = Onset(monotonic())
        self._longest = 0
        """The most who have stood in line, since it was last empty."""
        self._gathering: Gathering | None = None
        self._next_gathering = self._capped_until = self._last_arrival = self._last_end = 0.0
        self._forks = ForkSafe(self._forget_cap)

    def _forget_cap(self) -> None:
        """A parent's overload is not its child's."""
        self.cap, self.size, self.reported = None, 0, 0

    def limit(self) -> int:
        return min(self.size or MAX_SLOTS, MAX_SLOTS)

    def enter(self, slot: AutoSlot, io: IO) -> bool:
        """Give the slot room or refuse it. Returns True if it has to stand in line instead."""
        with _lock:
            now = slot.start = monotonic()
            waiting = self._waiting()
            self._onset.note_arrival(self.in_use + (0 if self.cap else waiting))
            if io.blocking or waiting or self.cap or self._gathering or now >= self._next_gathering:
                may_wait = slot.may_wait(io)
                self._weigh(slot, io, may_wait, now)
            else:
                may_wait = not self._take(slot, now)
            self._last_arrival = now
            return may_wait and not slot.is_held

    def _weigh(self, slot: AutoSlot, io: IO, may_wait: bool, now: float) -> None:
        if io.blocking or not (may_wait and self._gathers()):
            self._judge(may_wait, now)
        waiting = self._waiting()
        if (cap := self.cap) is not None:
            cap.note_line(waiting, now)
            cap.note_arrival(now)
            self._review(cap, now)
        if not may_wait:
            self._take(slot, now)
        elif not io.blocking and (gathering := self._own_gathering()) is not None:
            gathering.quiet = 0
            if gathering.spared and not waiting and self._take(slot, now):
                gathering.spared -= 1
            else:
                gathering.spared, slot.start = 0, gathering.since
        elif not waiting and self._take(slot, now) and not io.blocking:
            self._gather(running_loop(), now)

    def release(self, slot: AutoSlot) -> None:
        with _lock:
            if slot.is_held:
                now = self._last_end = monotonic()
                slot.is_held = False
                self.in_use -= 1
                self._onset.note_end(now - slot.start)
                if self.cap is not None:
                    self.cap.free(slot, now)
                    # Work that never awaits must leave the loop time to gather.
                    gathering = self._own_gathering()
                    if gathering is None or slot.start < gathering.began:
                        self._hand_over()

    def stir(self, line: Line, blocking: bool = False) -> None:
        """Let a line's waiters through, unless a gathering is about to, on a loop that can run."""
        with _lock:
            lines[self.line] = line  # if there are two, they take turns
            if self._gathering is not None and monotonic() - self._gathering.last_pass > _LOST:
                self._gathering = None
            if blocking or self._own_gathering() is None:
                self._hand_over()
            if self.cap is not None:
                _limit_waits(line, self.cap)

    def report(self) -> None:
        """Tell of a change in the cap. This runs others' code, so the lock must not be held."""
        with _lock:
            before, size, self.reported = self.reported, self.size, self.size
        if size:
            _reports.later(_BETWEEN_REPORTS, self._look_again, self)
        if size and not before:
            log.warning("%r finds this process overloaded, and caps its work", self.name)
        elif before and not size:
            log.warning("%r finds the overload over, and lifts its cap", self.name)
        for watcher in cap_watchers if size != before else []:
            watcher(self.name, size - before)

    async def _look_again(self, io: IO) -> None:
        """An overload can end with no arrival after it."""
        with _lock:
            if (cap := self.cap) is not None:
                cap.note_line(self._waiting(), now := monotonic())
                self._review(cap, now)
        self.report()

    def _waiting(self) -> int:
        line = lines.get(self.line) if lines else None
        return 0 if line is None else line.order.size

    def _judge(self, may_wait: bool, now: float) -> None:
        cap = self.cap
        overload = self._onset.judge(self.in_use + (0 if cap else self._waiting()), now)
        # If there is a cap already, it has lost its grip.
        if overload is not None and not (cap and cap.on_trial):
            self.cap = Cap(overload, now, cap is None and may_wait, time())

    def _own_gathering(self) -> Gathering | None:
        gathering = self._gathering
        return gathering if gathering is not None and gathering.loop is running_loop() else None

    def _gathers(self) -> bool:
        return self.is_for_requests or self.cap is not None

    def _gather(self, loop: Any, now: float, pause: float = 0.0) -> None:
        if loop is not None and self._own_gathering() is None and self._gathers():
            since = self._last_arrival if now - self._last_end < _PORTION else now
            self._gathering = Gathering(loop, since, now, not (self.cap or self._waiting()))
            self._next_gathering = now + _BETWEEN_GATHERINGS
            loop.call_later(pause, self._note_pass, self._gathering)

    def _note_pass(self, gathering: Gathering) -> None:
        now = monotonic()
        took, gathering.last_pass = now - gathering.last_pass, now
        if gathering is self._gathering and gathering.goes_on(took, self.cap is not None):
            gathering.loop.call_soon(self._note_pass, gathering)
            return
        with _lock:
            if self._gathering is gathering:
                self._gathering = None
            self._judge(True, now)  # only now is all of a loop's queue in sight
            self._hand_over(2 * gathering.next_may_last(took))

    def _hand_over(self, least_portion: float = 0.0) -> None:
        """Let waiters through: on a loop in portions, as those that start together end together.

        Work that awaits and then computes would block the loop all at once, and then leave it idle.
        """
        line, now, loop, cap = lines.get(self.line), monotonic(), running_loop(), self.cap
        if line is None:
            return
        if loop is None or not self._gathers():
            portion = line.order.size
        elif cap is not None:
            portion = cap.portion() - line.leaving
        else:
            self._longest = max(self._longest, line.order.size)
            arriving = self._onset.arrival_rate(now) * max(_PORTION, least_portion)
            portion = round(max(arriving, self._longest / _MOST_PORTIONS, 1))
        served = 0
        while served < portion and (first := line.order.first()) and self._take(first.item, now):
            line.serve(first)
            served += 1
        if not line.order.size:
            self._longest = 0
        if cap is None and line.order.size:
            self._gather(loop, now, _PAUSE)
        elif cap is not None and served >= min(portion, 1):
            self._gather(loop, now, min(served * cap.spacing(), _PORTION))

    def _take(self, slot: AutoSlot, now: float) -> bool:
        cap = self.cap
        if cap is not None:
            fits = cap.take(slot, slot.caller.priority, self.in_use, now)
            self._review(cap, now)
            if not fits and cap.is_needed:
                return False
        if slot.start < self._capped_until:
            slot.start = now  # its wait for a cap says nothing of the service
        slot.is_held = True
        self.in_use += 1
        return True

    def _review(self, cap: Cap, now: float) -> None:
        self._capped_until = now
        self.cap = cap if cap.is_needed else None
        if cap.on_trial and not cap.is_needed:
            self._onset.excused_until = now + _BETWEEN_TRIALS
        self.size = cap.size() if cap.is_needed and not cap.on_trial else 0


@final
class AutoSlot(Slot):
    def __init__(
        self, plan: Plan, key: str, patience: int, caller: Caller, slots: AutoSlots
    ) -> None:
        super().__init__(plan, key, patience, caller)
        self._slots = slots
        self.is_held = False
        self.start = 0.0

    def release(self) -> None:
        self._used = True
        self._slots.release(self)

    def may_wait(self, io: IO) -> bool:
        """Unless it asks to, a call waits only in a thread with no loop, or as an asyncio task."""
        can_wait = self._patience > 0 or (HAS_THREADS and io.blocking != on_event_loop())
        return can_wait and not self.plan.shadow

    async def take(self, io: IO) -> int:
        self._asked, slots = True, self._slots
        waited = await self._wait(io) if slots.enter(self, io) else 0
        if slots.size != slots.reported:
            slots.report()
        plan, limit = self.plan, slots.limit()
        if limit != plan.capacity:
            rates = (as_rate(limit, plan.meters[0].period),)
            self.plan = Plan(plan.name, rates, plan.failover, (), plan.shadow)
        self._left = limit - slots.in_use
        if not self.is_held:
            self._refuse(0 if self.plan.shadow else OVERLOADED)
        if observers or self._refusal is not None:
            announce(self.decision)
        return waited

    def limit_wait(self, waiter: Waiter, cap: Cap) -> None:
        """Give it a deadline, and a place in the room. With no timeout, it waits out a trial."""
        if self._patience or not cap.on_trial:
            waiter.caller.room = self.caller.room
            grace = round(cap.grace(self.caller.priority) * SECOND)
            waiter.longest = max(self._patience, waiter.now() - waiter.since + grace)

    async def _wait(self, io: IO) -> int:
        """Stand in line. While there is no cap, that is only for a turn on a busy loop."""
        slots, caller = self._slots, Caller(self.caller.priority, self.caller.tenant)
        waiter = Waiter(io, SYSTEM_CLOCK, caller, MAX_SPAN)
        waiter.item, interrupted = self, True
        waiter.join(slots.line, 1)
        with _lock:
            if slots.cap is not None:
                self.limit_wait(waiter, slots.cap)
        try:
            while await waiter.turn():
                # Work that stops counting makes room, and tells nobody.
                slots.stir(waiter.line, io.blocking)
                if self.is_held or not waiter.patience():
                    break
                await waiter.rest(min(waiter.patience(), _POLL))
            interrupted = False
        finally:
            waiter.leave()
            if interrupted:
                self.release()
        return waiter.now() - waiter.since


def _limit_waits(line: Line, cap: Cap) -> None:
    """Give deadlines to those who joined before there was a cap, or before it passed its trial.

    Hundreds of threads that woke together would stall the process, so each call tells only one.
    The others find out as they come to lead.
    """
    if line.state is None or line.state[0] != (cap, cap.on_trial):
        threads: list[Waiter] = []
        line.state = (cap, cap.on_trial), threads
        for waiter in line.order.entries():
            waiter.item.limit_wait(waiter, cap)
            if waiter.io.blocking:
                threads.append(waiter)
            else:
                waiter.wake()
    if untold := line.state[1]:
        untold.pop().wake()


_by_name: Final[Cache[str, AutoSlots]] = Cache(4096)


def auto_slots(name: str) -> AutoSlots:
    """Limits of one name share their cap, so it outlasts a reload of the policy."""
    return _by_name.get(name) or _by_name.put(name, AutoSlots(name))


def warn_of_hidden_queue(name: str, server: str = "a WSGI server") -> None:
    gevent = sys.modules.get("gevent.monkey")
    # With --preload, gunicorn's gevent worker patches only after the app is made.
    will_patch = "gunicorn.workers.ggevent" in sys.modules
    if not (will_patch or (gevent and gevent.is_module_patched("socket"))):
        log.warning(
            "%r has concurrency='auto', but %s keeps requests waiting for a worker or thread where "
            "the app cannot see them, so overload will go unnoticed. Use an async server or "
            "gevent, or cap connections in the proxy",
            name,
            server,
        )
