"""sqlite://: the SQL driver on a file that the processes of one host share."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from tidegate.errors import ConfigError, NotAppliedError
from tidegate.runtime.forks import ForkSafe
from tidegate.stores.base import url_options
from tidegate.stores.driver import Writes
from tidegate.stores.remote import RemoteStore
from tidegate.stores.sql import IGNORED, NoTableError, SQLDriver, WaitError

# SQLite has one writer to a file. In the app's own, a hit would wait for the transaction of the
# request that made it, or make that transaction fail.
_SUFFIX = ".tidegate"
_IGNORED = (*IGNORED, "check_same_thread", "transaction_mode", "init_command")


class SQLiteDriver(SQLDriver, ForkSafe):
    default_timeout = 1.0

    TABLE = CREATE = """CREATE TABLE IF NOT EXISTS {table}
        (key BLOB PRIMARY KEY, expires INTEGER NOT NULL, record BLOB NOT NULL) WITHOUT ROWID"""
    LOOK = "SELECT key, record FROM {table} WHERE key IN ({keys})"
    LOCK = f"BEGIN IMMEDIATE;{LOOK}"
    WRITE = "REPLACE INTO {table} (key, record, expires) VALUES {rows};COMMIT"
    _STRETCH = "FROM {table} WHERE key >= x'{start}' ORDER BY key LIMIT"
    SWEEP = f"""SELECT hex(key) {_STRETCH} 1 OFFSET {{count}} - 1;
        DELETE FROM {{table}}
        WHERE expires <= {{now}} AND key IN (SELECT key {_STRETCH} {{count}})"""
    ERASE = "DELETE FROM {table}"

    def __init__(self, url: str, store: RemoteStore) -> None:
        super().__init__(url, store, table="tidegate")
        url_options(url, (), ignored=_IGNORED)
        host, _, path = url.partition("://")[2].partition("?")[0].partition("/")
        if (
            host
            or not os.path.basename(path := unquote(path))
            or "\0" in path
            or path == ":memory:"
        ):
            raise ConfigError(
                "sqlite:// needs a file: sqlite:///relative/path or sqlite:////absolute/path; "
                "to count in this process alone, use memory://"
            )
        self._path = os.path.abspath(path).removesuffix(_SUFFIX) + _SUFFIX
        store.location = f"sqlite:///{self._path}"
        store.identity = store.digests.of("", store.location).hex()

    def connect(self) -> None:
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        self._db = sqlite3.connect(
            self._path, timeout=self._wait, isolation_level=None, check_same_thread=False
        )
        ForkSafe.__init__(self)
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                # A commit does not wait for the disk, and a power cut cannot damage the file.
                self.ask("PRAGMA journal_mode = WAL;PRAGMA synchronous = NORMAL", self.timeout)
                return
            except WaitError:  # of those who race to set the mode, SQLite lets none wait
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.001)

    def close(self) -> None:
        with self.lock:
            self._db.close()

    def after_fork(self) -> None:
        """Until the parent's connection is closed, SQLite believes that it has its locks."""
        self.close()

    def transact(self, keys: list[bytes], decide: Callable[[list[bytes], int], Writes]) -> bool:
        with self.lock:  # so that no transaction crosses a fork
            return super().transact(keys, decide)

    def ask(self, script: str, seconds: float) -> list[Any]:
        rows: list[Any] = []
        try:
            with self.lock:
                for statement in script.split(";"):
                    if statement != "ROLLBACK" or self._db.in_transaction:
                        rows = self._db.execute(statement).fetchall() or rows
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise WaitError(str(error)) from None
            kind = NoTableError if "no such table" in str(error) else NotAppliedError
            raise kind(error) from None
        return rows

    def records_in(self, rows: list[Any]) -> dict[bytes, Any]:
        return dict(rows) | {b"": time.time_ns() // 1000}

    def check_other_rows(self) -> None:
        """All keys share one lock, whose waiters form no queue. While others commit, it is busy."""
        before = self.ask("PRAGMA data_version", self.timeout)
        try:
            super().check_other_rows()
        except NotAppliedError:
            if self.ask("PRAGMA data_version", self.timeout) == before:
                raise
