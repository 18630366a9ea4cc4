"""A worker's copy of the denials and overrides, which outlasts its store's failures.

The host keeps a copy too, for workers that start during an outage. And if a server loses a
page, the workers put back what they hold.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

from tidegate.algorithms.operations import Edit, Operation, look
from tidegate.algorithms.record import Fields, dump, expiry
from tidegate.controls.pages import (
    CHANGE_LASTS,
    FOLLOWED,
    INDEX,
    Entry,
    Page,
    fetch,
    new_version,
    times,
)
from tidegate.errors import StoreError
from tidegate.runtime.clock import Clock
from tidegate.runtime.log import log
from tidegate.stores.remote import last_cleared

Send = Callable[[Edit[Any]], Awaitable[Any]]


class Host(Protocol):
    """Where outages are counted. Unlike `run`, `repeat` makes no store where there is none."""

    def run(self, operation: Operation[Any], /) -> Any: ...
    def repeat(self, operation: Operation[Any], /) -> None: ...


class Replica:
    def __init__(self, remote: bool, clock: Clock) -> None:
        self.host: Host | None = None
        self.index: dict[str, Entry] = {}
        self.pages: dict[Page, Fields] = {}
        self.changed: set[Page] = set()
        self.skew = 0
        """How far the store's clock is ahead of this host's."""
        self._remote, self._clock = remote, clock
        self._versions: dict[Page, str] = {}
        """In the order in which the pages were fetched."""
        self._index_read: Fields | None = None
        self._read_at = self._cleared_at = 0

    async def follow(self, send: Send) -> None:
        """Through an outage, what was read stands."""
        try:
            fields, now = await send(look(INDEX.place))
            self.skew = now - self._clock.time_ns() // 1000
            self.index = INDEX.entries(fields, now)
            due = self._outdated(self.index)
            if due and self._remote:
                self._cleared_at = await send(last_cleared(self._cleared_at))
            for page, version in due.items():
                await self._fetch(send, page, version, now)
        except StoreError:
            if not self._read_at and self._remote and self.host:
                index = INDEX.entries(*self.host.run(look(INDEX.place)))
                for page in self._outdated(index).keys() - self.pages.keys():
                    self._take(page, "", self.host.run(look(page.place))[0])
            raise
        self._read_at = now
        if fields != self._index_read:
            self._index_read = fields
            self._copy_to_host(INDEX, fields if self._versions else {})

    def _outdated(self, index: dict[str, Entry]) -> dict[Page, str]:
        """Return the pages to fetch, with their versions if the index has any."""
        versions = dict.fromkeys(self._versions, "")
        versions |= {FOLLOWED[title]: index[title].value for title in index.keys() & FOLLOWED}
        # The index does not show what another server has lost, so the pages are checked in turn.
        oldest = next(filter(self.pages.get, self._versions), None) if self._remote else None
        return {
            page: version
            for page, version in versions.items()
            if page is oldest or not version or version != self._versions.get(page)
        }

    async def _fetch(self, send: Send, page: Page, version: str, now: int) -> None:
        held = self.pages.get(page, {})
        # A copy from the host, or from long ago, may have missed lifts that have left no trace.
        is_recent = self._read_at > max(now - CHANGE_LASTS, 0)
        if not (self._remote and is_recent and times(held)[0] > self._cleared_at):
            held = {}
        fields, was_lost = await send(Edit(page.place, partial(fetch, held)))
        if was_lost:
            log.warning("the store had lost some denials or overrides, so they were put back")
        if was_lost or (held and fields and not version):
            await send(new_version(page, expiry(dump(fields)) - now))
        elif not version:
            fields = {}
        if fields != self.pages.get(page):
            self._copy_to_host(page, fields)
        self._take(page, version, fields)

    def _take(self, page: Page, version: str, fields: Fields) -> None:
        self._versions.pop(page, None)
        if version or fields:
            self._versions[page] = version
        if fields != self.pages.get(page):
            self.pages[page] = fields
            self.changed.add(page)

    def _copy_to_host(self, page: Page, fields: Fields) -> None:
        if self._remote and self.host:
            write = self.host.run if fields else self.host.repeat
            write(Edit(page.place, partial(_replace, fields)))


def _replace(new: Fields, fields: Fields, now: int) -> None:
    fields.clear()
    fields.update(new)
