"""A tally of password guesses: those that failed, those in flight, and the block they earned."""

from __future__ import annotations

from struct import Struct

from tidegate.algorithms import ledger
from tidegate.algorithms.meter import SECOND
from tidegate.algorithms.record import BLOCKED, LIMITED, Slots, mark, read_mark

Rates = tuple[tuple[int, int], ...]
"""Sliding logs, each a limit of at least 1 and a period."""

BY_BLOCK = "blocked"
BY_FAILURES = "failures"
BY_FLIGHT = "in flight"

ABANDONED_AFTER = 60 * SECOND
"""A guess this old lost its worker. It counts as failed, or a crash would buy a free guess."""

_FLIGHT_WAIT = SECOND
_SHORTEST_MEMORY = 86_400 * SECOND
_HEAD = Struct("<QQHHI")
_RATE = Struct("<IQ")


class Tally:
    """One mark, read into fields. It keeps its rates, so it can be judged without the settings."""

    __slots__ = ("blocked_until", "failed", "family", "flying", "forgiven_at", "offences", "rates")

    def __init__(self, family: bytes, slots: Slots, now: int, rates: Rates | None = None) -> None:
        self.family = family
        self.blocked_until = self.forgiven_at = self.offences = 0
        self.failed = self.flying = b""
        self.rates: Rates = rates or ()
        if family in slots:
            self._read(read_mark(slots, family)[1], now, rates)

    def refusal(self, now: int) -> tuple[int, str]:
        """Return how long another guess must wait and why, or 0 and nothing."""
        wait = self._wait(self.failed, now)
        if self.blocked_until:
            return max(self.blocked_until - now, wait), BY_BLOCK
        if wait:
            return wait, BY_FAILURES
        for limit, period in self.rates if self.flying else ():
            if ledger.count(self.flying + ledger.after(self.failed, now - period)) >= limit:
                return _FLIGHT_WAIT, BY_FLIGHT
        return 0, ""

    def reserve(self, token: bytes, now: int) -> None:
        self.flying = ledger.add(self.flying, now, token)

    def cancel(self, token: bytes) -> None:
        self.flying = ledger.remove(self.flying, token)
        self.failed = ledger.remove(self.failed, token)

    def fail(self, token: bytes, now: int, blocks: tuple[int, ...] = ()) -> None:
        """Count a failure, once. One that fills a log starts the next of `blocks`."""
        self.flying = ledger.remove(self.flying, token)
        if not ledger.holds(self.failed, token):
            self.failed = ledger.add(self.failed, now, token)
        if blocks and not self.blocked_until and self._wait(self.failed, now):
            self.blocked_until = now + blocks[min(self.offences, len(blocks) - 1)]
            if len(blocks) > 1:
                self.offences = min(self.offences + 1, len(blocks))
                self.forgiven_at = self.blocked_until + max(*blocks, _SHORTEST_MEMORY)

    def forgive(self) -> None:
        """Forget failures and offences. Guesses in flight keep their places."""
        self.failed = b""
        self.forgiven_at = self.offences = 0

    def weight(self) -> int:
        if self.blocked_until:
            return BLOCKED
        limit = min(self.rates, default=(1, 0))[0]
        return min(1 + ledger.count(self.failed + self.flying) * (LIMITED - 1) // limit, LIMITED)

    def save(self, slots: Slots) -> None:
        span = self._span()
        expires = max(
            self.blocked_until,
            self.forgiven_at,
            ledger.last_time(self.failed) + span if self.failed else 0,
            ledger.last_time(self.flying) + max(span, ABANDONED_AFTER) if self.flying else 0,
        )
        if not expires:
            slots.pop(self.family, None)
            return
        head = _HEAD.pack(
            self.blocked_until, self.forgiven_at, self.offences, len(self.rates), len(self.failed)
        )
        rates = b"".join([_RATE.pack(*rate) for rate in self.rates])
        body = b"".join((head, rates, self.failed, self.flying))
        slots[self.family] = mark(self.family, expires, self.weight(), body)

    def _read(self, body: bytes, now: int, rates: Rates | None) -> None:
        if len(body) < _HEAD.size:
            return
        blocked_until, forgiven_at, offences, rate_count, failed_size = _HEAD.unpack_from(body)
        failed_at = _HEAD.size + rate_count * _RATE.size
        flying_at = failed_at + failed_size
        if flying_at > len(body):
            return
        if rates is None:
            stored = _RATE.iter_unpack(body[_HEAD.size : failed_at])
            self.rates = tuple(rate for rate in stored if rate[0])
        if blocked_until > now:
            self.blocked_until = blocked_until
        if forgiven_at > now:
            self.forgiven_at, self.offences = forgiven_at, offences
        failed = ledger.after(body[failed_at:flying_at], 0)
        reserved = ledger.after(body[flying_at:], 0)
        self.flying = ledger.after(reserved, now - ABANDONED_AFTER)
        for abandoned in ledger.entries(reserved[: len(reserved) - len(self.flying)]):
            failed = ledger.add(failed, *abandoned)
        self.failed = ledger.after(failed, now - self._span())

    def _span(self) -> int:
        return max([period for _, period in self.rates], default=0)

    def _wait(self, failed: bytes, now: int) -> int:
        wait = 0
        for limit, period in self.rates:
            if ledger.count(failed) >= limit:
                wait = max(wait, ledger.times(failed)[-limit] + period - now)
        return wait
