"""The token bucket and the leaky bucket. A slot holds a time and the level at that time."""

from __future__ import annotations

from math import gcd

from tidegate.algorithms.meter import MAX_SPAN, Meter

MAX_LEVEL = 2**63


class TokenBucket(Meter):
    """Usage raises a level that drains evenly. A hit passes if it would not overflow."""

    __slots__ = ("_evenly", "brim", "drain", "unit")
    kind = b"t"
    fields = 2

    def __init__(self, limit: int, period: int, burst: int) -> None:
        super().__init__(limit, period, burst)
        # A cost of 1 adds `unit` and a microsecond removes `drain`, so no fraction is ever lost.
        refill = max(limit, 1)
        common = gcd(refill, period)
        self.unit = period // common
        self.drain = refill // common
        self.brim = burst * self.unit
        self._evenly = False

    def step(self, slot: bytes, now: int, cost: int) -> tuple[int, bytes]:
        pack, unpack = self._pack, self._unpack
        if not slot:
            return 0, pack(self.label, now, cost * self.unit)
        stamp, level = unpack(slot)
        if now > stamp:
            level -= (now - stamp) * self.drain
            stamp = now
        if level <= 0:
            return 0, pack(self.label, stamp, cost * self.unit)
        raised = level + cost * self.unit
        if self._evenly:
            return stamp - now - -level // self.drain, slot
        if raised > self.brim:
            return stamp - now - (self.brim - raised) // self.drain, slot
        return 0, pack(self.label, stamp, raised)

    def status(self, slot: bytes, now: int) -> tuple[int, int]:
        stamp, level = self._drained(slot, now)
        if not level:
            return self.capacity, 0
        room = 0 if self._evenly or level > self.brim else self.brim - level
        return room // self.unit, stamp - now - -level // self.drain

    def expires(self, slot: bytes) -> int:
        stamp, level = self._unpack(slot)
        return stamp - -level // self.drain

    def adjust(self, slot: bytes, now: int, by: int) -> bytes:
        stamp, level = self._drained(slot, now)
        return self._slot(stamp, level + by * self.unit)

    def refund(self, slot: bytes, now: int, cost: int, charged: bytes) -> bytes:
        stamp, level = self._drained(slot, now)
        # The part of the hit that has drained away was already given back once.
        undrained = self._drained(charged, stamp)[1]
        return self._slot(stamp, level - min(cost * self.unit, undrained))

    def adopt(self, other: Meter, slot: bytes, now: int) -> bytes:
        assert isinstance(other, TokenBucket)
        stamp, level = other._drained(slot, now)
        return self._slot(stamp, -(-level * self.unit // other.unit))

    def _drained(self, slot: bytes, now: int) -> tuple[int, int]:
        if not slot:
            return now, 0
        stamp, level = self._unpack(slot)
        if now <= stamp:
            return stamp, level
        level -= (now - stamp) * self.drain
        return now, level if level > 0 else 0

    def _slot(self, stamp: int, level: int) -> bytes:
        if level <= 0:
            return b""
        return self._pack(self.label, stamp, min(level, MAX_LEVEL, MAX_SPAN * self.drain))


class LeakyBucket(TokenBucket):
    """The same level, but a hit passes only once it has drained to nothing."""

    __slots__ = ()
    kind = b"k"

    def __init__(self, limit: int, period: int, burst: int) -> None:
        super().__init__(limit, period, burst)
        self._evenly = True
