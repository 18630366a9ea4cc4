"""memory://: a dict for each limiter, private to this process."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from tidegate.algorithms.admission import Terms
from tidegate.algorithms.direct import direct_steps
from tidegate.algorithms.operations import Operation, Outcome
from tidegate.errors import ConfigError
from tidegate.stores.base import Shortcut, Store, url_options
from tidegate.stores.clock import Clock
from tidegate.stores.forks import ForkSafe
from tidegate.stores.sweeper import Sweeper

T = TypeVar("T")
_Table = dict[str | bytes, bytes]
_Place = tuple[_Table, str | bytes]

# Longer keys are kept as digests, so that bounding their number bounds the memory.
_LONGEST_KEY = 64


class MemoryStore(Store):
    def __init__(self, url: str, *, clock: Clock | None, timeout: float | None) -> None:
        super().__init__(url, clock=clock, timeout=timeout)
        if url.partition("?")[0] != "memory://":
            raise ConfigError("memory:// takes no host or path; write memory://?max_keys=N at most")
        self._sweeper = Sweeper(url_options(url, {"max_keys"}))
        self._guard = ForkSafe()
        self._shelf = _Tables()

    def run(self, operation: Operation[T]) -> T:
        tables = self._shelf.tables
        with self._guard.lock:
            now = self.clock.time_ns() // 1000
            if self._sweeper.countdown <= 0:
                self._sweeper.sweep(self._shelf, now, self.count(), self._sweeper.max_keys)
            places = []
            records = []
            for name, key in operation.keys:
                table = tables.get(name)
                if table is None:
                    table = tables[name] = {}
                kept = key if len(key) <= _LONGEST_KEY else self.digest((name, key))
                places.append((table, kept))
                records.append(table.get(kept, b""))
            written, result = operation.apply(records, now)
            for index, (table, kept) in enumerate(places):
                if written[index]:
                    table[kept] = written[index]
                    if not records[index]:
                        self._sweeper.countdown -= 1
                elif records[index]:
                    del table[kept]
        if self._sweeper.overflowed:
            self._sweeper.report(self.location)
        return result

    def shortcut(self, terms: Terms) -> Shortcut:
        with self._guard.lock:
            table = self._shelf.tables.setdefault(terms.name, {})
        lock, time_ns, sweeper = self._guard.lock, self.clock.time_ns, self._sweeper
        usual, label, past_label, general = direct_steps(terms)

        def take(key: str, cost: int) -> Outcome | None:
            step = usual
            try:
                lock.acquire()  # `with` would add a tenth to the whole hit
                record = table.get(key)
                if record is None:
                    if sweeper.countdown <= 0 or type(key) is not str or len(key) > _LONGEST_KEY:
                        return None
                    sweeper.countdown -= 1
                    record = b""
                elif not label < record < past_label:
                    step = general
                now = time_ns() // 1000
                wait, charged = step(record, now, cost)
                table[key] = charged
            finally:
                try:  # noqa: SIM105
                    lock.release()
                except RuntimeError:
                    pass  # a signal's exception ended the wait for it
            return wait, charged, now, record

        return take

    def clear(self) -> None:
        with self._guard.lock:
            for table in self._shelf.tables.values():
                table.clear()

    def count(self) -> int:
        """Return how many records are held, expired ones included."""
        return sum(map(len, self._shelf.tables.values()))


class _Tables:
    def __init__(self) -> None:
        self.tables: dict[str, _Table] = {}
        self._hand = self._lap()
        self._table: _Table = {}
        self._passed = 0

    def next_batch(self, size: int) -> list[tuple[_Place, bytes]]:
        batch = list(islice(self._hand, size))
        if len(batch) < size:
            self._hand = self._lap()
        return batch

    def discard(self, key: _Place) -> None:
        del key[0][key[1]]
        self._passed -= key[0] is self._table

    def _lap(self) -> Iterator[tuple[_Place, bytes]]:
        for table in list(self.tables.values()):
            self._table, self._passed = table, 0
            left = len(table)
            while left > 0:
                # A dict cannot be iterated while it changes, so a stretch of its keys is copied.
                stretch = min(left, max(len(table) // 16, 1024))
                left -= stretch
                for key in list(islice(table, self._passed, self._passed + stretch)):
                    if key in table:
                        self._passed += 1
                        yield (table, key), table[key]
