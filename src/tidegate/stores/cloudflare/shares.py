"""One key's count in KV: a share for each process, which only that process writes.

A share is an ordinary record, of that process's hits alone.
"""

from __future__ import annotations

import os
from hashlib import blake2s

from tidegate.algorithms.corrections import Correction, Refund
from tidegate.algorithms.merging import add_up
from tidegate.algorithms.record import load


class SharedCount:
    """What this process knows of one key."""

    __slots__ = ("_families", "name", "others", "own", "prefix", "read_at", "total")

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        # Never used again, so a count that was forgotten and begun anew overwrites nothing.
        self.name = prefix + os.urandom(12).hex()
        self.own = self.others = self.total = b""
        self.read_at: int | None = None
        self._families: tuple[bytes, ...] = ()

    def add_up(self, now: int) -> None:
        self.total = add_up((self.own, self.others), now) if self.others else self.own

    def correct(self, correction: Correction, now: int) -> None:
        """Change this process's share. The total has been changed already."""
        own = correction.rewrite(self.own, now)
        self.own = self.own if own is None else own
        if isinstance(correction, Refund):
            self.add_up(now)

    def pieces(self, now: int) -> dict[str, bytes]:
        """Return the share by the names it has in KV: one for each rate, as no more surely fits."""
        fields = load(self.own, now)
        # What a refund has emptied is written too, to replace the count that KV has.
        self._families = tuple({*self._families, *fields})
        return {
            f"{self.name}.{blake2s(family, digest_size=4).hexdigest()}": fields.get(family, b"")
            for family in self._families
        }
