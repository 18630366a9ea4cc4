"""Where on_outage="local" counts: on this host, starting from the records as last seen."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from time import monotonic
from typing import Any, TypeVar

from tidegate.algorithms import leases
from tidegate.algorithms.merging import impose
from tidegate.algorithms.operations import Fetched, Operation, Records
from tidegate.algorithms.record import LIGHT, MARK, Fields, Key, dump, expiry, load, mark, read_mark
from tidegate.errors import ConfigError, StoreError
from tidegate.failover.default_store import stand_ins
from tidegate.runtime.clock import SECOND
from tidegate.runtime.log import log
from tidegate.runtime.packing import append_one, read_one
from tidegate.stores.base import Store
from tidegate.stores.urls import open_store

T = TypeVar("T")

own_leases: set[bytes] = set()
"""The tokens of the slots that this process holds."""

_COPIED_PER_CALL = 32
_SENT_WITHIN = 10 * SECOND
"""By this long after a host last counted for a key, a store that answers has heard of it."""

_Copy = tuple[bytes, int]
"""A store's record, and the store's time when it was seen."""

_OUTDATED_BY = MARK + b"outage"
"""Holds a time. A record that the store shows from then on has all that the host's record has."""


def host_store() -> Store:
    """While tests replace the default store, their outages count there, and not on the host."""
    return stand_ins[-1][1] if stand_ins and not stand_ins[-1][1].remote else _default_local_store()


@cache
def _default_local_store() -> Store:
    if (store := open_store("local://")).remote:  # it may be the very store that has failed
        raise ConfigError("this host has no lmdb or no flock, so its local:// is SQLite")
    return store


class Fallback:
    """Stands in for one store: the host's local:// for a server, and otherwise memory."""

    def __init__(self, store: Store, foresee: Callable[[Key], bytes]) -> None:
        self._known = store.known
        self._foresee = foresee
        """Gives a key's record as the store will have it, once it has heard from this process."""
        self._memory = open_store("memory://", clock=store.clock)
        # Times from a given clock mean nothing to other processes.
        self._identity = "" if store.given_clock else store.identity
        """Keeps this store's counts apart on the host. Empty if they stay in memory."""
        self._to_copy: list[Key] = []
        self._next_survey = 0.0

    def now(self) -> int:
        """Return the store's time as far as it is known, so that its records apply as they are."""
        stand_in = host_store() if self._identity and stand_ins else self._memory
        return self._known.clock.now() or stand_in.clock.time_ns() // 1000

    def run(self, operation: Operation[T]) -> T:
        if self._identity:
            try:
                return self._run_on(host_store(), operation, self._some_other_keys())
            except StoreError:
                pass  # local:// has logged why, and may be back for the next call
            except (ConfigError, OSError) as error:
                self._identity = ""
                log.warning("during outages, each process will count by itself: %s", error)
        return self._run_on(self._memory, operation, [])

    def repeat(self, reset: Operation[Any]) -> None:
        """Keep what an earlier outage counted from coming back in the next one."""
        moved = _OnHost(reset, self._identity, {}, self.now())
        self._memory.run(moved)
        if self._identity:
            # Another process on this host may have been through one.
            with suppress(ConfigError, OSError, StoreError):
                host = host_store()
                if stand_ins or os.path.exists(getattr(host, "path", "")):
                    host.run(moved)

    def _run_on(self, store: Store, operation: Operation[T], others: list[Key]) -> T:
        found = {key: self._known.of(*key) for key in (*operation.keys, *others)}
        copies = {
            key: (self._foresee(key), known.now)
            for key, known in found.items()
            if known.now and known.copied_to != id(store)
        }
        result = store.run(_OnHost(operation, self._identity, copies, self.now()))
        for key in copies:
            found[key].copied_to = id(store)
        return result

    def _some_other_keys(self) -> list[Key]:
        """Each call copies a few other records too, for the workers that never saw them."""
        if not self._to_copy and monotonic() >= self._next_survey:
            self._next_survey = monotonic() + 1
            self._to_copy = self._known.uncopied()
        some = self._to_copy[-_COPIED_PER_CALL:]
        del self._to_copy[-_COPIED_PER_CALL:]
        return some


class _OnHost(Operation[T]):
    """An operation under names that belong to one store, after `copies` of that store's records."""

    def __init__(
        self, operation: Operation[T], identity: str, copies: dict[Key, _Copy], now: int
    ) -> None:
        self._operation = operation
        self._copies = copies
        self._now = now
        # No limiter's name holds a NUL.
        self._moved = {key: (f"{identity}\0{key[0]}", key[1]) for key in (*operation.keys, *copies)}

    @property
    def keys(self) -> list[Key]:
        return list(self._moved.values())

    def perform(self, records: Records, host_time: int) -> T:
        now = self._now
        before = {key: records.read(*moved) for key, moved in self._moved.items()}
        counts, outdated_by = {}, {}
        for key, record in before.items():
            counts[key], outdated_by[key] = _merged(record, self._copies.get(key), now)
        result = self._operation.perform(Fetched(counts), now)
        for key in self._operation.keys:
            # In whole seconds, so that a flood of refusals is not a flood of writes.
            outdated_by[key] = max(outdated_by[key], now - now % SECOND + _SENT_WITHIN)
        # The host sweeps by its own clock, which may be ahead of the store's.
        ahead = max((host_time - now + SECOND // 2) // SECOND, 0) * SECOND
        for key, count in counts.items():
            note = mark(
                _OUTDATED_BY, expiry(count) + ahead, LIGHT, append_one(b"", outdated_by[key])
            )
            after = count and dump({**load(count, now), _OUTDATED_BY: note})
            if after != before[key]:
                records.write(*self._moved[key], before[key], after)
        return result


def _merged(record: bytes, copy: _Copy | None, now: int) -> tuple[bytes, int]:
    """Return the count to go on from, and the time from which the store's word outdates it."""
    own = load(record, now)
    note = read_mark(own, _OUTDATED_BY)[1]
    own.pop(_OUTDATED_BY, None)
    outdated_by = read_one(note, 0) if len(note) >= 8 else 0
    if copy is None:
        return dump(own), outdated_by
    seen, seen_at = copy
    theirs = _with_brief_leases(load(seen, now), seen_at, now)
    if seen_at > outdated_by:  # it may follow a reset from another host
        return theirs, seen_at
    impose(theirs, own, now)
    return dump(own), outdated_by


def _with_brief_leases(fields: Fields, seen_at: int, now: int) -> bytes:
    """Others' releases may never reach this host, so their leases last only a refusal's wait."""
    held = {
        token: until if token in own_leases else min(until, seen_at + SECOND)
        for token, until in leases.expiries(fields, now).items()
    }
    leases.write_expiries(fields, held)
    return dump(fields)
