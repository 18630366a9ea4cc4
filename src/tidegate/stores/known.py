# Compiled by mypyc.
"""The one table of what a process knows about a store's keys.

For each recent key it has the digest, and the record as it was last seen. A swap starts from that
record, and so does an outage. For a second after a server's refusal it is also enough to refuse
again without asking: the ordinary algorithms run on it, so a hit that would fit is still sent on.

Threads share the table with no lock: a race can only lose a record, which costs a round trip.
"""

from __future__ import annotations

from time import monotonic_ns
from typing import Final, TypeVar, final

from tidegate.algorithms.operations import Operation, Records
from tidegate.algorithms.record import Key, expiry, is_newer
from tidegate.runtime.clock import SECOND
from tidegate.runtime.native import mypyc_attr
from tidegate.stores.digests import Digests
from tidegate.stores.server_clock import ServerClock

T = TypeVar("T")

MOST_BYTES = 16 * 2**20
_ENTRY_BYTES: Final = 280
_TRUSTED_FOR: Final = SECOND

# When this process last changed a key other than by a hit, by the key's hash. All stores share it,
# because two of them may name one server. A collision only costs a round trip.
_STRIPES: Final = 4096
_changed_at: Final = [0] * _STRIPES


@final
@mypyc_attr(acyclic=True)
class KnownKey:
    __slots__ = ("asked", "copied_to", "digest", "now", "record", "refused_at", "stripe", "version")

    def __init__(self, digest: bytes) -> None:
        self.digest = digest
        self.record = b""
        self.version: object = None
        """What a swap names `record` by."""
        self.now = 0
        """The store's time when it had that record, or 0 if it has not been seen."""
        self.copied_to = 0
        """The id of the store in which an outage has started from it."""
        self.refused_at = 0
        """The store's time at the client's last refusal, which keeps it through a flood."""
        self.asked = 0
        """When the call that was refused was sent, by `monotonic_ns`."""
        self.stripe = 0


_Generation = dict[str, dict[str, KnownKey]]


@final
class KnownKeys(Records):
    """Two generations, by name and key. When the young one is full, the old one is dropped."""

    def __init__(self, digests: Digests, clock: ServerClock) -> None:
        self.clock = clock
        self._digests = digests
        self._trusted_until = 0
        """By `monotonic_ns`. After it there is no refusal to look for."""
        self._young: _Generation = {}
        self._old: _Generation = {}
        self._room = MOST_BYTES // 2

    def of(self, name: str, key: str) -> KnownKey:
        """Return a key's entry, which is new if nothing is known."""
        table = self._young.get(name)
        known = None if table is None else table.get(key)
        return self._add(name, key) if known is None else known

    def note(self, known: KnownKey, record: bytes, now: int) -> None:
        """Take note of what the store holds at its time `now`. Each store does, on every call."""
        if is_newer(record):  # an outage could not start from it
            return
        self._room -= len(record) - len(known.record)
        known.record, known.now, known.copied_to = record, now, 0
        if self._room < 0:
            self._age()

    def note_refusal(self, keys: list[Key], asked: int) -> None:
        """Remember that a call which was sent at `asked` was refused on what is now known."""
        for key in keys:
            known = self.of(key[0], key[1])
            known.refused_at, known.asked, known.stripe = known.now, asked, hash(key) % _STRIPES
        self._trusted_until = max(self._trusted_until, asked + 1000 * _TRUSTED_FOR)

    def distrust(self, keys: list[Key]) -> None:
        """Send the next hit on these keys to the server, even if a refusal is on its way here."""
        for key in keys:
            _changed_at[hash(key) % _STRIPES] = monotonic_ns()

    def recall(self, operation: Operation[T], moment: int) -> T | None:
        """Return an operation's result, if it repeats a recent refusal and changes no record."""
        if moment > self._trusted_until:
            return None
        now = self.clock.now()
        for name, key in operation.keys:
            known = self.of(name, key)
            now = max(now, known.now)
            if known.asked <= _changed_at[known.stripe] or now >= known.refused_at + _TRUSTED_FOR:
                return None
        try:
            result = operation.perform(self, now)
        except _OnlyTheServerWrites:
            return None
        return result if operation.is_refusal(result) else None

    def read(self, name: str, key: str) -> bytes:
        return self.of(name, key).record

    def write(self, name: str, key: str, before: bytes, after: bytes) -> None:
        raise _OnlyTheServerWrites

    def uncopied(self) -> list[Key]:
        """Return the keys that no outage has started from, with the refused ones last."""
        entries = _entries(self._old) + _entries(self._young)
        found = [(each.refused_at, key) for key, each in entries if each.now and not each.copied_to]
        return [key for _, key in sorted(found)]

    def clear(self) -> None:
        self._young, self._old, self._room = {}, {}, MOST_BYTES // 2
        _changed_at[:] = [monotonic_ns()] * _STRIPES

    def _add(self, name: str, key: str) -> KnownKey:
        if self._room < 0:
            self._age()
        table = self._old.get(name)
        known = table.pop(key, None) if table is not None and key in table else None
        return self._keep(name, key, known or KnownKey(self._digests.of(name, key)))

    def _keep(self, name: str, key: str, known: KnownKey) -> KnownKey:
        table = self._young.get(name)
        if table is None:
            table = self._young[name] = {}
            self._room -= _ENTRY_BYTES
        self._room -= _ENTRY_BYTES + len(key) + len(known.record)
        return table.setdefault(key, known)

    def _age(self) -> None:
        """Start a generation, up to half filled with the refused clients of the one that ends."""
        self._room, now = MOST_BYTES // 2, self.clock.now()
        dropped, self._old, self._young = self._old, self._young, {}
        for name, table in dropped.copy().items():
            for key, known in table.copy().items():
                if known.refused_at and self._room > MOST_BYTES // 4 and expiry(known.record) > now:
                    self._keep(name, key, known)


class _OnlyTheServerWrites(Exception):  # noqa: N818 - it is no error
    pass


def _entries(generation: _Generation) -> list[tuple[Key, KnownKey]]:
    tables = generation.copy().items()
    return [((name, key), known) for name, table in tables for key, known in table.copy().items()]
