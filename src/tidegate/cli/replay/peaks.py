# Compiled by mypyc.
"""The lowest limit that would have let all of one client's requests through.

The real algorithms are asked. A request that is not `kept` has to fit too, but is then refunded.
"""

from __future__ import annotations

import sys
from bisect import bisect_left
from functools import lru_cache
from typing import Final

from tidegate.algorithms.buckets import LEVEL_CEILING, TokenBucket
from tidegate.algorithms.log import MAX_LOG, SlidingLog
from tidegate.algorithms.meter import EXACT_UP_TO, MAX_COUNT, Meter
from tidegate.algorithms.rolling import RollingWindow
from tidegate.rates.parsing import Rate

NO_LIMIT: Final = sys.maxsize
"""What is needed where no limit of that algorithm and period would do."""


class Peak:
    """Where usage is the same under any limit, the highest limit shows the most that was used."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.field = b""
        self.needed = 1

    def add(self, now: int, cost: int, kept: bool) -> None:
        """Fit one more request. Times never go back, and `cost` is at least 1."""
        if self.needed == NO_LIMIT or cost > self.meter.capacity:
            self.needed = NO_LIMIT
            return
        wait, field, left, _ = self.meter.take(self.field, now, cost)
        used = NO_LIMIT if wait else self.meter.capacity - left
        if used > self.needed:
            self.needed = used
        if kept:
            self.field = field

    def needs(self) -> tuple[int, int]:
        """Return the lowest limit, and the lowest if hits are timed as under a large limit."""
        return self.needed, self.needed


class _RollingPeak(Peak):
    """Up to a limit of 32 hits are timed exactly, and above it coarsely, so both are tried."""

    def __init__(self, meter: Meter) -> None:
        super().__init__(_resized(meter, MAX_COUNT))
        self._exact = Peak(_resized(meter, EXACT_UP_TO))

    def add(self, now: int, cost: int, kept: bool) -> None:
        super().add(now, cost, kept)
        if self._exact.needed != NO_LIMIT:
            self._exact.add(now, cost, kept)

    def needs(self) -> tuple[int, int]:
        return min(self._exact.needed, self.needed), self.needed


class _BucketPeak(Peak):
    """A bucket's limit is also its refill, so limits are tried on the requests by bisection."""

    def __init__(self, meter: Meter) -> None:
        super().__init__(meter)
        self._times: list[int] = []
        self._costs: list[int] = []
        """The requests since the bucket was last full. A cost that is not kept is negative."""
        self._full_at, self._search_at = 0, 32

    def add(self, now: int, cost: int, kept: bool) -> None:
        self._times.append(now)
        self._costs.append(cost if kept else -cost)
        if len(self._times) >= self._search_at:
            self.needs()

    def needs(self) -> tuple[int, int]:
        low = high = self.needed
        most = _most_in_a_bucket(self.meter)
        while high <= most and not self._fits(high):
            low, high = high + 1, high * 2
        if high > most:
            self.needed, self._full_at = NO_LIMIT, len(self._times)
        elif low < high:
            self.needed = low + bisect_left(range(low, high), True, key=self._fits)
            self._fits(self.needed)
        # What came before a full bucket matters neither to this limit nor to any higher one.
        del self._times[: self._full_at], self._costs[: self._full_at]
        self._search_at = 2 * len(self._times) + 32
        return self.needed, self.needed

    def _fits(self, limit: int) -> bool:
        meter, field, full = _resized(self.meter, limit), b"", 0
        for index in range(len(self._times)):
            now, cost = self._times[index], self._costs[index]
            if now >= full:
                self._full_at = index
            wait, charged, _, until_full = meter.take(field, now, min(abs(cost), limit))
            if wait or abs(cost) > limit:
                return False
            if cost > 0:
                field, full = charged, now + until_full
        return True


def peak_for(rate: Rate) -> Peak:
    meter = rate.meter
    if rate.has_burst:  # the refill stays as it is, and the burst is what is sought
        return Peak(_with_any_burst(meter))
    if isinstance(meter, TokenBucket):
        return _BucketPeak(meter)
    if isinstance(meter, RollingWindow):
        return _RollingPeak(meter)
    return Peak(_resized(meter, MAX_LOG if isinstance(meter, SlidingLog) else MAX_COUNT))


@lru_cache(4096)
def _resized(meter: Meter, limit: int) -> Meter:
    return meter.resized(limit)


@lru_cache
def _with_any_burst(meter: Meter) -> Meter:
    return TokenBucket(meter.limit, meter.period, _most_in_a_bucket(meter))


def _most_in_a_bucket(meter: Meter) -> int:
    return LEVEL_CEILING // 4 // meter.period
