"""What a store has missed, sent until it is acknowledged.

Everything here is harmless to send twice: an `Edit` by its nature, and an `Amend` by its sender and
stamp. So any caller may send a key's backlog, and one that fails or is cancelled loses nothing.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from tidegate.algorithms.corrections import Correction
from tidegate.algorithms.operations import URGENT, Amend, Edit, Operation
from tidegate.algorithms.record import Key
from tidegate.errors import NewerFormatError, NotAppliedError, StoreBusyError, StoreError
from tidegate.failover.debt import Debt
from tidegate.failover.fallback import Fallback
from tidegate.runtime.background import Background
from tidegate.runtime.forks import ForkSafe
from tidegate.runtime.io import BLOCKING, IO, run_now
from tidegate.runtime.log import log
from tidegate.stores.base import Store

MOST_ENTRIES = 50_000
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_FAILURES_A_ROUND = 4
_TIDIED_EVERY = 5.0
_LAST_TRY_LASTS = 2.0

sender = Background("tidegate-backlog")


class Backlog(ForkSafe):
    """One store's. It is given the store with each call, so as not to keep that alive."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.owed: dict[Key, Debt] = {}
        self.fallback = Fallback(store, self._foresee)
        self._now = self.fallback.now
        self._known = store.known
        self.after_fork()
        store.before_close = self.try_last

    def after_fork(self) -> None:
        self.owed.clear()
        self._process = os.urandom(5)
        self._senders: dict[bytes, set[bytes]] = {}
        """Those with an amendment on its way to each record. A receipt has only the digest."""
        self._stamp = self._size = 0
        self._overflowed = self._tried_last = False
        self._tidied_at = 0.0

    def seal(self, corrections: Sequence[Correction]) -> Amend:
        """Return an amendment that applies only once. `acknowledge` or `keep` must follow."""
        with self.lock:
            self._stamp = max(self._stamp + 1, self._now())
            busy = [self._senders.setdefault(self._digest(each.key), set()) for each in corrections]
            # A process is as many senders as it has amendments on their way to one key.
            number = max(map(len, busy))
            while any(self._sender(number) in senders for senders in busy):
                number += 1
            for senders in busy:
                senders.add(self._sender(number))
            return Amend(corrections, self._sender(number), self._stamp)

    def acknowledge(self, amend: Amend) -> None:
        with self.lock:
            for digest in map(self._digest, amend.keys):
                self._senders.get(digest, set()).discard(amend.sender)
                if not self._senders.get(digest):
                    self._senders.pop(digest, None)

    def keep(self, store: Store, amend: Amend) -> None:
        """Owe a sealed amendment that may or may not have been applied."""
        with self.lock:
            for key in amend.keys:
                if self._size < MOST_ENTRIES:
                    self._size += self._debt(key).add_sealed(amend.part(key), self._now())
                else:
                    self.acknowledge(amend.part(key))
                self._note_overflow(key)
        self._plan(store)

    def add(self, store: Store, corrections: Sequence[Correction]) -> None:
        """Owe corrections that were never sent."""
        with self.lock:
            for correction in corrections:
                debt = self._debt(correction.key)
                self._size += debt.add(correction, self._now(), self._size < MOST_ENTRIES)
                self._note_overflow(correction.key)
        self._plan(store)

    def add_edit(self, store: Store, edit: Edit[Any], lasts: int) -> None:
        """Owe an edit that is harmless to repeat, unless `lasts` microseconds pass first."""
        with self.lock:
            for key, change in edit.steps:
                if self._size < MOST_ENTRIES:
                    self._debt(key).ready[Edit(key, change)] = self._now() + lasts
                    self._size += 1
                self._note_overflow(key)
        self._plan(store)

    async def catch_up(self, io: IO, store: Store, keys: list[Key]) -> None:
        """Send what `keys` are owed, ahead of an operation on them, which a failure holds back."""
        try:
            for key in keys:
                await self._send(io, store, key)
        except StoreBusyError:
            raise
        except StoreError as error:
            raise NotAppliedError(*error.args) from error

    async def try_last(self, io: IO, store: Store) -> None:
        """Send what is owed without waiting for the breaker, and say if some is left."""
        if self._tried_last:
            return
        self._tried_last, deadline = True, monotonic() + _LAST_TRY_LASTS
        with suppress(Exception):
            for key in list(self.owed):
                if monotonic() < deadline:
                    await self._send(io, store, key, URGENT)
        if debts := list(self.owed.values()):
            log.warning(
                "stopping with usage that %s has not been told of (keys: %d, cost: %d)",
                store.location,
                len(debts),
                sum(debt.cost() for debt in debts),
            )

    def _foresee(self, key: Key) -> bytes:
        """Add what a key is owed to its last known record: a store may fail again halfway."""
        with self.lock:
            record, debt = self._known.of(*key).record, self.owed.get(key)
            return debt.paid_into(key, record, self._now()) if debt else record

    def _sender(self, number: int) -> bytes:
        return self._process + number.to_bytes(3)

    def _digest(self, key: Key) -> bytes:
        return self._known.of(*key).digest

    def _debt(self, key: Key) -> Debt:
        return self.owed[key] if key in self.owed else self.owed.setdefault(key, Debt())

    def _note_overflow(self, key: Key) -> None:
        self._overflowed |= self._size >= MOST_ENTRIES
        if not self.owed.get(key):
            self.owed.pop(key, None)

    async def _send(self, io: IO, store: Store, key: Key, manner: int = 0) -> None:
        while (operation := self._next(key)) is not None:
            operation.manner = manner
            with suppress(NewerFormatError):  # this release may never write that record
                await store.perform(io, operation)
            store.known.distrust([key])
            with self.lock:
                self._drop(key, operation)
            for each in operation.corrections if isinstance(operation, Amend) else ():
                if each.once is not None and each.once.was_too_old:
                    log.warning("a receipt of %r reached the store too late", each.terms.name)

    def _next(self, key: Key) -> Operation[Any] | None:
        """Costs go on adding up for as long as an earlier amendment is unacknowledged."""
        with self.lock:
            debt = self.owed.get(key)
            if debt is None:
                return None
            if debt.unsent and not debt.ready:
                self._size -= len(debt)
                debt.add_sealed(self.seal(debt.take_unsent()), self._now())
                self._size += len(debt)
            if not debt:
                del self.owed[key]
            return next(iter(debt.ready), None)

    def _drop(self, key: Key, operation: Operation[Any]) -> None:
        if key in self.owed and self.owed[key].ready.pop(operation, None) is not None:
            self._size -= 1
            if isinstance(operation, Amend):
                self.acknowledge(operation)

    def _plan(self, store: Store) -> None:
        self._tried_last = False
        self._later(store, store.times_closed, _FIRST_PAUSE)

    def _later(self, store: Store, times_closed: int, pause: float) -> None:
        job = partial(self._keep_sending, store, times_closed, pause)
        sender.later(pause, job, (self, times_closed))

    async def _keep_sending(self, store: Store, times_closed: int, pause: float, io: IO) -> None:
        # A closed store is left alone until it is owed more, or the process exits.
        if times_closed != store.times_closed:
            return
        failures = 0
        for key in list(self.owed):
            try:
                await self._send(io, store, key)
                failures = 0
            except StoreError:
                failures += 1
                with self.lock:  # the keys of another server go first next time
                    if key in self.owed:
                        self.owed[key] = self.owed.pop(key)
                if failures == _FAILURES_A_ROUND:
                    break
        self._tidy(store)
        if self.owed:
            self._later(store, times_closed, min(2 * pause, _LONGEST_PAUSE))

    def _tidy(self, store: Store) -> None:
        """Drop what no longer counts, and say if anything else had to go."""
        if monotonic() < self._tidied_at + _TIDIED_EVERY:
            return
        self._tidied_at, now = monotonic(), self._now()
        for key, debt in list(self.owed.items()):
            with self.lock:
                self._size -= debt.drop_lapsed(now)
                for operation in [each for each, until in debt.ready.items() if until <= now]:
                    self._drop(key, operation)
                if not debt and self.owed.get(key) is debt:
                    del self.owed[key]
        if self._overflowed:
            self._overflowed = False
            log.warning(
                "the backlog for %s is full, so some usage will not reach it", store.location
            )


_backlogs: WeakKeyDictionary[Store, Backlog] = WeakKeyDictionary()


def backlog_for(store: Store) -> Backlog:
    return _backlogs.get(store) or _backlogs.setdefault(store, Backlog(store))


async def send_owed(io: IO) -> None:
    """Make a last try at every store's backlog, as the process is about to end."""
    for store, backlog in list(_backlogs.items()):
        await backlog.try_last(io, store)


atexit.register(lambda: run_now(send_owed(BLOCKING)))
