# Compiled by mypyc.
"""Reading whole access logs, plain or compressed, into one sequence in order of time.

Servers write a line when a request ends, and rotated files get joined in any order, so no window
of fixed length would do. SQLite sorts the requests in bounded memory, through temporary files.
"""

from __future__ import annotations

import gzip
import io
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from tidegate.cli.replay.formats import LineReader
from tidegate.errors import ConfigError
from tidegate.runtime.clock import SECOND

STANDARD_INPUT = "-"

Entry = tuple[Any, ...]
"""A request's time, peer, method, target and status, and then each wanted header."""

_GZIP_MAGIC = b"\x1f\x8b"
_LONGEST_LINE = 1 << 20
_LONGEST_TARGET = 8192
"""Servers refuse a longer one."""
_BATCH = 512


class Logs:
    """The requests of several logs, and what could not be read of them."""

    def __init__(self, headers: list[str], fields: Iterable[str], keeps_paths: bool) -> None:
        self._reader = LineReader(headers, fields)
        self._longest_target = _LONGEST_TARGET if keeps_paths else 0
        self._columns = ["time", "peer", "method", "target", "status"]
        self._columns += [f"header{number}" for number in range(len(headers))]
        self._database = sqlite3.connect("")
        self._database.execute(f"CREATE TABLE requests (file_start, {', '.join(self._columns)})")
        self.close = self._database.close
        self.requests = self.unreadable = 0
        self.faults: dict[str, dict[str, str | int]] = {}
        """For each reason, the first line that could not be read for it."""

    def add(self, path: str) -> None:
        piped = path == STANDARD_INPUT
        name = "standard input" if piped else path
        insert = f"INSERT INTO requests VALUES (?{', ?' * len(self._columns)})"  # noqa: S608
        try:
            with open(0 if piped else path, "rb", closefd=not piped) as file:
                source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
                with io.TextIOWrapper(source, "utf-8-sig", "replace") as text:
                    added = self._database.executemany(insert, self._rows(name, text))
                    self.requests += added.rowcount
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ConfigError(f"{name} is a damaged or unfinished gzip file: {error}") from None

    def span(self) -> tuple[int, int]:
        """Return the times of the earliest and the latest request, in seconds."""
        first, last = self._database.execute("SELECT min(time), max(time) FROM requests").fetchone()
        return first // SECOND, last // SECOND

    def in_order(self) -> Iterator[list[Entry]]:
        """Requests that share a time keep the order of their files' starts, then of their lines."""
        query = f"SELECT {', '.join(self._columns)} FROM requests ORDER BY time, file_start, rowid"  # noqa: S608
        cursor = self._database.execute(query)
        while entries := cursor.fetchmany(_BATCH):
            yield entries

    def _rows(self, name: str, text: IO[str]) -> Iterator[Entry]:
        """An overlong line is read in pieces, so that no file can fill the memory."""
        number = start = 0
        while line := text.readline(_LONGEST_LINE):
            number += 1
            request = self._reader.read(line.removesuffix("\n"))
            if not isinstance(request, str):
                time, peer, method, target, status, headers = request
                start = start or time
                yield start, time, peer, method, target[: self._longest_target], status, *headers
            elif request:
                self.unreadable += 1
                self.faults.setdefault(request, {"file": name, "line": number, "reason": request})
