"""Putting any number of entries in order, in bounded memory.

Servers write a line when a request ends, and rotated files get joined in any order, so no window
of fixed length is enough. Instead, sorted blocks wait in a temporary file to be merged.
"""

from __future__ import annotations

import errno
import marshal
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tidegate.errors import ConfigError

Entry = tuple[Any, ...]

_BLOCK = 512
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FIX = "set TMPDIR to a writable directory with about 60 bytes free for each line"


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    try:
        directory = tempfile.gettempdir()
    except FileNotFoundError:
        raise ConfigError(f"there is nowhere to sort the requests; {_FIX}") from None
    try:
        with tempfile.TemporaryFile() as scratch:
            yield scratch
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise ConfigError(f"{directory} has no room to sort the requests; {_FIX}") from None


class Spool:
    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._blocks: list[tuple[Entry, int, int]] = []
        """Each block's first entry, offset and size."""

    def add(self, entries: list[Entry]) -> None:
        """Sort `entries` in place, and put them aside."""
        entries.sort()
        for start in range(0, len(entries), _BLOCK):
            packed = marshal.dumps(entries[start : start + _BLOCK])
            self._blocks.append((entries[start][:3], self._scratch.tell(), len(packed)))
            self._scratch.write(packed)

    def in_order(self) -> Iterator[list[Entry]]:
        """Yield all the entries, in batches. Their first three fields must tell them apart."""
        pending: list[Entry] = []
        held_over = 0
        for first, offset, size in sorted(self._blocks):
            # Where many blocks overlap, sorting after each one would take quadratic time.
            if pending and len(pending) >= 2 * held_over:
                pending.sort()
                ready = bisect_left(pending, first)
                yield pending[:ready]
                del pending[:ready]
                held_over = len(pending)
            self._scratch.seek(offset)
            pending += marshal.loads(self._scratch.read(size))  # noqa: S302 - written by `add`
        yield sorted(pending)
