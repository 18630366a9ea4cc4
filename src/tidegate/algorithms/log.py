"""The sliding log. A slot holds one time for each unit of cost, oldest first."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import zip_longest
from struct import Struct

from tidegate.algorithms.meter import Meter

MAX_LOG = 10_000
_entry = Struct("<Q").pack


class SlidingLog(Meter):
    """Entries are found by bisection and moved as bytes, so a long log costs no Python work."""

    __slots__ = ()
    kind = b"l"
    fields = 0

    def step(self, slot: bytes, now: int, cost: int) -> tuple[int, bytes]:
        if not slot:
            return 0, self.label + _entry(now) * cost
        times = memoryview(slot)[self.size :].cast("Q")
        last = times[-1]
        stamp = now if now > last else last
        lapsed = stamp - self.period
        excess = len(times) + cost - self.limit
        if excess > 0 and times[excess - 1] > lapsed:
            return times[excess - 1] + self.period - now, slot
        if times[0] > lapsed:
            return 0, slot + _entry(stamp) * cost
        return 0, b"".join((self.label, times[bisect_right(times, lapsed) :], _entry(stamp) * cost))

    def status(self, slot: bytes, now: int) -> tuple[int, int]:
        times = self.live(slot, now)
        if not times:
            return self.limit, 0
        return max(self.limit - len(times), 0), times[-1] + self.period - now

    def expires(self, slot: bytes) -> int:
        return int.from_bytes(slot[-8:], "little") + self.period

    def adjust(self, slot: bytes, now: int, by: int) -> bytes:
        times = self.live(slot, now)
        if by < 0:
            return self._slot(times[:by].tobytes())
        added = _entry(max(now, times[-1]) if times else now) * min(by, MAX_LOG)
        return self._slot((times.tobytes() + added)[-8 * MAX_LOG :])

    def refund(self, slot: bytes, now: int, cost: int, charged: bytes) -> bytes:
        times = self.live(slot, now)
        stamp = self.expires(charged) - self.period
        after = bisect_right(times, stamp)
        first = max(bisect_left(times, stamp), after - cost)
        return self._slot(times[:first].tobytes() + times[after:].tobytes())

    def cover(self, slot: bytes, other: bytes, now: int) -> bytes:
        """Return the least log that holds at every time as many entries as either of these."""
        newest_first = zip_longest(
            self.live(slot, now)[::-1], self.live(other, now)[::-1], fillvalue=0
        )
        return self._slot(b"".join([_entry(max(pair)) for pair in newest_first][::-1]))

    def wrote(self, record: bytes) -> bool:
        return self.label < record < self.past_label and (len(record) - self.size) % 8 == 0

    def live(self, slot: bytes, now: int) -> memoryview:
        """Return the times of the entries that still count."""
        times = memoryview(slot)[self.size :].cast("Q")
        if not times:
            return times
        return times[bisect_right(times, max(now, times[-1]) - self.period) :]

    def _slot(self, entries: bytes) -> bytes:
        return self.label + entries if entries else b""
