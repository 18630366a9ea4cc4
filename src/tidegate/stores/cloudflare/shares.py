"""One key's count in KV: a share for each process, which only that process writes.

A share is an ordinary record, of that process's hits alone.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from struct import iter_unpack

from tidegate.algorithms.record import Slots, dump, load, meter_of, slot_for


class Tally:
    """What this process knows of one key."""

    __slots__ = ("name", "others", "own", "prefix", "read_at")

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        # Never used again, so a tally that was forgotten and begun anew overwrites nothing.
        self.name = prefix + os.urandom(12).hex()
        self.own = b""
        self.others = b""
        self.read_at: int | None = None

    def total(self, now: int) -> bytes:
        return add_up((self.own, self.others), now) if self.others else self.own


def add_up(shares: Iterable[bytes], now: int) -> bytes:
    """Return the record of all the hits that `shares` count."""
    counts = []
    for share in shares:
        for slot in load(share, now).values():
            if meter := meter_of(slot):
                (end,), *windows = iter_unpack("<Q", slot[len(meter.label) :])
                # A window that another clock has already begun counts as the present one.
                counts += [
                    (min(end - 1 - age * meter.period, now), count, meter)
                    for age, (count,) in enumerate(windows)
                ]
    total: Slots = {}
    for moment, count, meter in sorted(counts, key=lambda entry: entry[0]):
        total[meter.family] = meter.adjust(slot_for(meter, total, moment), moment, count)
    return dump(total)
