# Compiled by mypyc.
"""Keeps a store on this host bounded, a little at a time, as new keys arrive.

A hand goes round the records in laps. It always removes the expired ones. When the store is full
it also removes those no heavier than a bar, which each lap sets to the lowest weight that would
have made enough room. So a limited key goes only after a whole lap found too few lighter ones.
What operators have ordered never goes: it lies in a few hundred records at most.
"""

from __future__ import annotations

import time
from typing import Any, Final

from tidegate.algorithms.operations import Records
from tidegate.algorithms.record import EXPIRED, KEPT, expiry, weight
from tidegate.errors import ConfigError, NewerFormatError
from tidegate.runtime.log import log

RANKS: Final = KEPT + 1
_DEFAULT_MAX_KEYS: Final = 1_000_000
_BATCH: Final = 32
_MOST_BATCHES: Final = 48
_REPORT_SECONDS: Final = 600
_UNSEEN: Final = 1 << 31


class BoundedRecords(Records):
    def __init__(self, location: str, options: dict[str, str]) -> None:
        text = options.get("max_keys", str(_DEFAULT_MAX_KEYS))
        if not (text.isdecimal() and len(text) < 12 and int(text)):
            raise ConfigError(f"max_keys must be a positive whole number, not {text!r}")
        self.location = location
        self.max_keys = int(text)
        self.countdown = 0
        """New keys until the next sweep. The store counts it down."""
        self.bar = EXPIRED
        self.seen = [0] * RANKS
        """How many records of each weight this lap has passed."""
        self.overflowed = False
        self._next_report = 0.0

    def count(self) -> int:
        raise NotImplementedError

    def next_batch(self, size: int) -> list[tuple[Any, bytes]]:
        """Move the hand on. Fewer than `size` records means that the lap has ended."""
        raise NotImplementedError

    def discard(self, key: Any) -> None:
        raise NotImplementedError

    def sweep(self, now: int, most: int) -> None:
        """Do a bounded share of the cleaning of a store that has room for `most` keys."""
        pace = min(max(most // 256, 1), _BATCH // 2)
        room = most - self.count()
        if room <= 0:
            self._make_room(now, pace - room)
            self.countdown = pace
        elif room <= most // 16 and self.seen[EXPIRED] < _UNSEEN:
            # Room was only just made, perhaps by another process. A new bar would cost a lap.
            self.countdown = min(room, pace)
        else:
            self.bar = EXPIRED
            # What this lap passes unweighed may all have expired, so it must not raise the bar.
            self.seen = [_UNSEEN] + [0] * (RANKS - 1)
            expired = [key for key, record in self.next_batch(_BATCH) if is_expired(record, now)]
            for key in expired:
                self.discard(key)
            # Hurry only while there is something to find.
            wanted = pace if len(expired) >= _BATCH // 4 else 8 * pace
            self.countdown = min(wanted, max(room // 16, 1))

    def report_overflow(self) -> None:
        """Log that live keys were forgotten. Call it with no lock held."""
        self.overflowed = False
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            log.warning(
                "%s is full, so it is forgetting the keys with the most allowance left; "
                "if this is not a flood, raise ?max_keys= (now %d) or give it more space",
                self.location,
                self.max_keys,
            )

    def _make_room(self, now: int, needed: int) -> None:
        for _ in range(_MOST_BATCHES):
            batch = self.next_batch(_BATCH)
            ranked = [(_weight(record, now), index) for index, (_, record) in enumerate(batch)]
            for rank, index in sorted(ranked):
                self.seen[rank] += 1
                if rank == EXPIRED or (needed > 0 and rank <= self.bar):
                    self.discard(batch[index][0])
                    needed -= 1
                    self.overflowed |= rank != EXPIRED
            if len(batch) < _BATCH:
                self._end_lap(max(needed, 1))
            if needed < 0:
                self.bar = EXPIRED  # more had expired than were needed
            if needed <= 0:
                return

    def _end_lap(self, needed: int) -> None:
        self.bar = EXPIRED
        for rank, count in enumerate(self.seen[:KEPT]):
            if count:
                self.bar = rank
                needed -= count
                if needed <= 0:
                    break
        self.seen = [0] * RANKS


def is_expired(record: bytes, now: int) -> bool:
    try:
        return expiry(record) <= now
    except NewerFormatError:
        return False


def _weight(record: bytes, now: int) -> int:
    try:
        return weight(record, now)
    except NewerFormatError:
        return KEPT - 1
