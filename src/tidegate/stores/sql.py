"""The driver of every SQL database: a batch of calls locks its rows, is decided here, and commits.

A dialect gives its scripts and its connection. Only the table's checked name, numbers and hex
digits are put into a script.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from math import ceil
from time import monotonic
from typing import Any

from tidegate.errors import ConfigError, NotAppliedError
from tidegate.runtime.clock import SECOND
from tidegate.stores.batching import LARGEST_BATCH
from tidegate.stores.driver import Driver, Writes
from tidegate.stores.remote import RemoteStore, connect_timeout

_DJANGO = ("conn_max_age", "conn_health_checks", "atomic_requests", "autocommit")
# A URL's options that only tune another client.
IGNORED = (
    *("plugin", "async_fallback"),  # SQLAlchemy
    *("connection_limit", "pool_timeout", "socket_timeout"),  # Prisma
    *("max_connection_lifetime", "max_idle_connection_lifetime"),
    # dj-database-url and django-environ, which takes its own in either case
    *("pool", "isolation_level", "engine", *_DJANGO, *map(str.upper, _DJANGO)),
    *("disable_server_side_cursors", "DISABLE_SERVER_SIDE_CURSORS"),
)
_SWEEP_ROWS = 1024
_SECONDS_TO_ERASE = 60


class NoTableError(NotAppliedError):
    """A script found no table."""


class WaitError(NotAppliedError):
    """A script's time ran out, or its wait for a lock, or there was a deadlock."""


class SQLDriver(Driver):
    """A script may use `{table}`, and `{ms}`, the milliseconds that the server may spend on it."""

    most_keys = LARGEST_BATCH
    tries = 16

    TABLE: str  # what an operator must run, if Tidegate may not run CREATE
    CREATE: str  # safe when processes race
    LOOK: str  # reads `{keys}` and the time
    LOCK: str  # the same, in a transaction that it leaves open with the keys locked, even new ones
    WRITE: str  # writes `{rows}` and commits
    UNDO = "ROLLBACK"
    # Deletes what has expired by `{now}` in `{count}` rows from `{start}`, and gives the last key
    # in hex. It walks the primary key, as an index on `expires` would be rewritten by every hit.
    SWEEP: str
    ERASE: str
    KEY, ROW = "(x'{}')", "(x'{}', x'{}', {})"

    def __init__(self, url: str, store: RemoteStore, **names: str) -> None:
        """`names` are for the scripts, and safe to put in them."""
        super().__init__(url, store)
        self._names, self._wait = names, self.timeout / 2
        # Each hit's scripts are filled in once, and cut where its keys or rows go.
        self._look = self._script(self.LOOK, self._wait, keys="\0").split("\0")
        self._lock = self._script(self.LOCK, self._wait, keys="\0").split("\0")
        self._write = self._script(self.WRITE, self.timeout, rows="\0").split("\0")
        self._sweep_from, self._told, self._last_trip = "", 0, 0.0

    def ask(self, script: str, seconds: float) -> list[Any]:
        """Return the rows of the last statement in `script` that gives any."""
        raise NotImplementedError

    def records_in(self, rows: list[Any]) -> dict[bytes, Any]:
        """Return what LOOK or LOCK gave, by key. The empty key has the time, in microseconds."""
        return dict(rows)

    def now(self) -> int:
        return self._told

    def get_many(self, keys: list[bytes]) -> list[tuple[bytes, Any]]:
        try:
            return [(record, None) for record in self._fetch(self._look, keys)]
        except WaitError as error:
            raise self._too_slow(error) from None

    def transact(self, keys: list[bytes], decide: Callable[[list[bytes], int], Writes]) -> bool:
        try:
            records, now = self._fetch(self._lock, keys), self._told
        except WaitError:
            self.check_other_rows()
            return False
        rows = ",".join(
            self.ROW.format(key.hex(), record.hex(), now + int(ttl * SECOND))
            for key, (record, ttl) in decide(records, now).items()
        )
        if self.hung_up():
            return False  # this process stalled with rows locked, and the server took them back
        self.ask(rows.join(self._write) if rows else self.UNDO, self.timeout)
        return True

    def sweep(self) -> None:
        start = self._sweep_from or os.urandom(16).hex()
        script = self._script(
            self.SWEEP, self.timeout, start=start, count=_SWEEP_ROWS, now=self.now()
        )
        try:
            last = self.ask(script, self.timeout)
            self._sweep_from = bytes.fromhex(last[0][0]).hex() if last else "0" * 32
        except WaitError:
            self.ask(self.UNDO, self.timeout)

    def clear(self) -> None:
        self._on_table(self._script(self.ERASE, _SECONDS_TO_ERASE), _SECONDS_TO_ERASE)

    def check_other_rows(self) -> None:
        """After a wait that timed out, lock a row that nobody wants. If that waits, all keys do."""
        lock = self.KEY.format(os.urandom(16).hex()).join(self._lock)
        try:
            self.ask(f"ROLLBACK;{lock};{self.UNDO}", 1.5 * self.timeout)
        except NotAppliedError as error:
            raise self._too_slow(error) from None

    def _fetch(self, parts: list[str], keys: list[bytes]) -> list[bytes]:
        # Everyone locks in the same order, so nobody deadlocks.
        listed = ",".join([self.KEY.format(key.hex()) for key in sorted(keys)])
        # A near server can sit out the wait for rows, and still answer within the deadline.
        seconds, sent = self.timeout + min(self._wait, self._last_trip), monotonic()
        records = self.records_in(self._on_table(listed.join(parts), seconds))
        self._told, self._last_trip = int(records[b""]), monotonic() - sent
        return [records.get(key) or b"" for key in keys]

    def _on_table(self, script: str, seconds: float) -> list[Any]:
        """Run `script`, after making the table if there is none."""
        try:
            return self.ask(script, seconds)
        except NoTableError:
            to_create = connect_timeout(self.timeout)
        try:
            self.ask(f"ROLLBACK;{self._script(self.CREATE, to_create)}", to_create)
        except WaitError:
            raise
        except NotAppliedError as error:
            table = " ".join(self.TABLE.format(**self._names).split())
            raise NotAppliedError(
                f"{error}; create this, and grant SELECT, INSERT, UPDATE and DELETE on it: {table}"
            ) from None
        return self.ask(script, seconds)

    def _script(self, script: str, seconds: float, **values: object) -> str:
        return script.format(ms=milliseconds(seconds), **self._names, **values)

    def _too_slow(self, error: Exception) -> NotAppliedError:
        table = self._names["table"]
        return NotAppliedError(
            f"the table {table} is locked, or the server is slow for every key: {error}"
        )


def milliseconds(seconds: float) -> int:
    return min(ceil(seconds * 1000), 2**31 - 1)


def table_name(options: dict[str, str]) -> list[str]:
    """Return the checked name that a URL gives the table, after its schema's if there is one."""
    names = options.get("table", "tidegate").split(".")
    if len(names) > 2 or not all(re.fullmatch(r"(?a)[A-Za-z_]\w{0,62}", name) for name in names):
        raise ConfigError(
            "table must be a name of up to 63 letters, digits and underscores, "
            "such as table=limits or table=myschema.limits"
        )
    return names
