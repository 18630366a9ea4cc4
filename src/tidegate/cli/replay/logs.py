"""Reading whole access logs, plain or compressed, into one sequence in order of time."""

from __future__ import annotations

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import IO, NamedTuple

from tidegate.cli.replay.formats import LineReader
from tidegate.cli.replay.ordering import Entry, Spool
from tidegate.errors import ConfigError

STANDARD_INPUT = "-"

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20
_LONGEST_LINE = 1 << 20
_SHOWN = 200


class Unreadable(NamedTuple):
    file: str
    line: int
    text: str


class Logs:
    """The requests of several logs, and what could not be read of them.

    An entry is a request's time, its file's first time and a serial number, which together keep
    the order of requests that share a time stamp; then the rest of what `LineReader` gives.
    """

    def __init__(self, headers: Sequence[str], scratch: IO[bytes]) -> None:
        self._reader = LineReader(headers)
        self._spool = Spool(scratch)
        self.requests = 0
        self.unreadable = 0
        self.first_unreadable: Unreadable | None = None
        self.start = sys.maxsize
        self.end = 0

    def add(self, path: str, on_progress: Callable[[int], None]) -> None:
        name = "standard input" if path == STANDARD_INPUT else path
        try:
            with ExitStack() as stack:
                self._add_lines(name, _open(path, stack), on_progress)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ConfigError(f"{name} is a damaged or unfinished gzip file: {error}") from None

    def in_order(self) -> Iterator[list[Entry]]:
        return self._spool.in_order()

    def _add_lines(self, name: str, text: IO[str], on_progress: Callable[[int], None]) -> None:
        read = self._reader.read
        number = origin = 0
        for lines in _chunks(text):
            entries = []
            serial = self.requests
            for line in lines:
                number += 1
                if request := read(line):
                    time, peer, method, target, status, headers = request
                    origin = origin or time
                    serial += 1
                    entries.append((time, origin, serial, peer, method, target, status, headers))
                elif line.strip():
                    self.unreadable += 1
                    if self.first_unreadable is None:
                        self.first_unreadable = Unreadable(name, number, line[:_SHOWN])
            if entries:
                self._spool.add(entries)
                self.requests = serial
                self.start = min(self.start, entries[0][0])
                self.end = max(self.end, entries[-1][0])
            on_progress(len(lines))


def _open(path: str, stack: ExitStack) -> IO[str]:
    standard = path == STANDARD_INPUT
    file = stack.enter_context(open(0 if standard else path, "rb", closefd=not standard))  # noqa: SIM115
    source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
    return stack.enter_context(io.TextIOWrapper(source, "utf-8-sig", "replace"))


def _chunks(text: IO[str]) -> Iterator[list[str]]:
    """Yield lists of lines. Overlong ones are cut short, so that no file can fill the memory."""
    unfinished = ""
    while chunk := text.read(_CHUNK):
        lines = (unfinished + chunk).split("\n")
        unfinished = lines.pop()[:_LONGEST_LINE]
        yield lines
    yield [unfinished]
