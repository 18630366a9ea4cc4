"""What a server's driver must do, and the store that does the rest for it."""

from __future__ import annotations

import math
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from tidegate.algorithms.admission import Terms
from tidegate.algorithms.log import SlidingLog
from tidegate.algorithms.operations import Operation
from tidegate.algorithms.record import expiry
from tidegate.errors import ConfigError, NotAppliedError, StoreError
from tidegate.runtime.clock import SECOND, Clock
from tidegate.runtime.io import IO
from tidegate.stores.batching import Batcher, Call, finish, rehearse
from tidegate.stores.breaker import is_outage
from tidegate.stores.multi_key import key_by_key
from tidegate.stores.pool import Pool, cause_of
from tidegate.stores.remote import RemoteStore

Writes = dict[bytes, tuple[bytes, float]]
"""For each key that changes, its record and the seconds to keep it."""

# In seconds. Clocks disagree a little, and one that is given may stand still.
_GRACE, _GRACE_ON_A_GIVEN_CLOCK = 5, 3600
_SECONDS_A_SWEEP, _NEW_KEYS_A_SWEEP = 5, 128


class Driver:
    """Moves records to and from a server, with calls that block. See docs/writing-a-store.md.

    Define `get`, `put` and `clear`. In place of `put`, a driver may have `transact`. Each
    connection is a shallow copy of the driver, which one thread uses at a time.
    """

    lanes = 1  # connections that a process may have
    most_keys = 1  # in a batch
    tries = 64  # races that a call may lose
    largest_record = math.inf  # in bytes
    default_timeout = 0.25
    takes_credentials = False

    def __init__(self, url: str, store: RemoteStore) -> None:
        self.url, self.store, self.timeout = url, store, store.timeout

    def connect(self) -> None:
        """Open what the calls need. This comes first on each copy."""

    def close(self) -> None:
        """Let go of what `connect` opened. This comes last, and follows every failure."""

    def hung_up(self) -> bool:
        """Return at once whether the connection is known to be of no more use."""
        return False

    def get(self, key: bytes) -> tuple[bytes, Any]:
        """Return the record and its version, or b"" and None."""
        raise NotImplementedError

    def put(self, key: bytes, record: bytes, version: Any, ttl: float) -> bool:
        """Write only over `version`, where None means absent. Return whether it was written."""
        raise NotImplementedError

    def clear(self) -> None:
        raise NotImplementedError

    def now(self) -> int:
        return time.time_ns() // 1000

    def get_many(self, keys: list[bytes]) -> list[tuple[bytes, Any]]:
        return [self.get(key) for key in keys]

    def sweep(self) -> None:
        """Delete some of the records whose time is up, if the server does not."""


class DriverStore(RemoteStore):
    def __init__(self, kind: type[Driver], url: str, clock: Clock | None, timeout: float | None):
        super().__init__(url, clock=clock, timeout=timeout or kind.default_timeout)
        self.takes_credentials, self._atomic = kind.takes_credentials, hasattr(kind, "transact")
        self.driver: Any = kind(url, self)
        sizes = {name: getattr(self.driver, name) for name in ("lanes", "most_keys", "tries")}
        self._batcher = Batcher(self._attempt, self.timeout, blocks=True, **sizes)
        self._pool = Pool(self._connect, self.driver.lanes, self.timeout, self.breaker)
        self._sweep_at, self._new_keys = 0.0, 0

    def perform(self, io: IO, operation: Operation[Any]) -> Coroutine[Any, Any, Any]:
        whole = super().perform
        return whole(io, operation) if self._atomic else key_by_key(io, whole, operation)

    async def exchange(self, io: IO, operation: Operation[Any]) -> Any:
        return await self._batcher.perform(io, operation)

    def check(self, terms: Terms) -> None:
        size = sum(8 * meter.limit for meter in terms.meters if isinstance(meter, SlidingLog))
        if size > 0.9 * self.driver.largest_record:  # the rest is for its other fields
            raise ConfigError(
                f"the sliding logs of {terms.name!r} take {size:,} bytes for each key, which is "
                f"too many for {self.location}; use rolling-window for large rates"
            )

    def erase(self) -> None:
        with self.connected() as driver:
            driver.clear()

    def close(self) -> None:
        super().close()
        self._batcher.close()
        self._pool.close()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"credentials": self.credentials}
        return DriverStore, (type(self.driver), *self._opened_with), state

    @contextmanager
    def connected(self, writes: Writes | None = None) -> Iterator[Any]:
        """Lend a connected driver. A failure while `writes` is empty has changed nothing."""
        held = self._pool.take()
        try:
            yield held.connection
        except BaseException as error:
            answered = isinstance(error, StoreError) and not is_outage(error)
            if answered or not isinstance(error, Exception):
                (self._pool.give_back if answered else self._pool.drop)(held)
                raise
            self._pool.fail(cause := cause_of(error, self.timeout), held)
            unsent = writes == {} or isinstance(error, NotAppliedError)
            raise (NotAppliedError if unsent else StoreError)(cause) from error
        self._pool.give_back(held)

    def _connect(self) -> Driver:
        driver: Driver = copy(self.driver)
        driver.connect()
        return driver

    async def _attempt(self, io: IO, calls: list[Call]) -> None:
        writes: Writes = {}
        with self.connected(writes) as driver:
            self._read_then_write(driver, calls, writes)
            is_due = self._new_keys >= _NEW_KEYS_A_SWEEP or time.monotonic() > self._sweep_at
            if writes and is_due:
                self._new_keys, self._sweep_at = 0, time.monotonic() + _SECONDS_A_SWEEP
                driver.sweep()

    def _read_then_write(self, driver: Any, calls: list[Call], writes: Writes) -> None:
        known, sent = self.known, time.monotonic_ns()
        entries = {key: known.of(*key) for call in calls for key in call.keys}
        keys = [entry.digest for entry in entries.values()]
        grace = _GRACE_ON_A_GIVEN_CLOCK if self.given_clock else _GRACE
        after, now = {key: entry.record for key, entry in entries.items()}, 0

        def decide(records: list[bytes], told: int) -> Writes:
            nonlocal after, now
            known.clock.observe(told, sent)
            now = known.clock.now() if self.given_clock else told
            after = rehearse(calls, dict(zip(entries, records, strict=True)), now)
            writes.clear()
            for key, old, new in zip(keys, records, after.values(), strict=True):
                if new != old:
                    writes[key] = new, max(expiry(new) - now, 0) / SECOND + grace
                    self._new_keys += not old
            return writes

        # What is likely to change nothing, such as a look or a refusal, takes no lock.
        locks = self._atomic and rehearse(calls[:1], after, known.clock.now()) != after
        if not locks:
            held = dict(zip(keys, driver.get_many(keys), strict=True))
            decide([record for record, _ in held.values()], driver.now())
        if self._atomic and (locks or writes):
            writes.clear()
            if not driver.transact(keys, decide):
                writes.clear()
                return
        made = {key for key in keys if self._atomic or key not in writes}
        try:
            for digest in writes.keys() - made:
                if driver.put(digest, writes[digest][0], held[digest][1], writes[digest][1]):
                    made.add(digest)
        finally:  # a later write's failure must not have these calls sent again
            for key, entry in entries.items():
                if entry.digest in made:
                    known.note(entry, after[key], now)
            finish([call for call in calls if entries[call.keys[0]].digest in made])
