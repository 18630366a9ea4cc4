# Compiled by mypyc.
"""What operators have asked for, as one process knows it.

Requests read only this copy, and refresh it when it is stale. On a network store a background job
refreshes it sooner, so that only a request to a worker that has long been idle waits for the store.
"""

from __future__ import annotations

import atexit
import json
import os
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any, Final, final
from weakref import WeakKeyDictionary, ref

from tidegate.addresses.keys import ESCAPE, MARKS, without_space
from tidegate.algorithms.meter import DAY
from tidegate.algorithms.operations import QUIET, Edit
from tidegate.algorithms.record import PAGE, expiry
from tidegate.controls.busiest import Busiest
from tidegate.controls.denials import DENY, Denials
from tidegate.controls.handles import forms_under_a_rule
from tidegate.controls.heartbeat import APP, Heartbeat, fingerprint
from tidegate.controls.pages import DENIALS, EVERYONE, HANDLES, OVERRIDES, REPORTS, Entry, Page
from tidegate.controls.replica import Replica
from tidegate.errors import StoreError
from tidegate.runtime.background import HAS_THREADS, Background
from tidegate.runtime.clock import SECOND, SYSTEM_CLOCK
from tidegate.runtime.io import BLOCKING, IO, run_now
from tidegate.stores.base import Store

POLL_EVERY: Final = SECOND
WATCH: Final = "watch "
HANDLE_LASTS: Final = 7 * DAY

_REPORT_LASTS: Final = 60 * SECOND
_QUIET_POLLS: Final = 30
_LONGEST_READ: Final = 5 * SECOND

_jobs: Final = Background("tidegate-controls")


@final
class Controls:
    def __init__(self, store: Store) -> None:
        self._shared = store.exact and store.shared
        self.live = self._shared
        """Whether an operator can have reached this store."""
        self.has_overrides = False
        self.denies_keys = False
        self.denials: Denials | None = None
        self.rule_names = {DENY}
        """The limits that a gate decides on."""
        self.watches: dict[str, Busiest] = {}
        self.replica = Replica(store.remote, store.clock)
        self.heartbeat = Heartbeat(fingerprint(store))
        self._store = ref(store)
        self._remote = store.remote
        self._known = store.known
        self._time_ns = store.clock.time_ns
        self._fresh_from = self._fresh_until = self._quiet_polls = 0
        self._changed = False
        self._reader = 0, 0
        """The process and thread that are reading the store, if any."""
        self._first_denial_ends = self._overrides_end = 0
        self._overrides: dict[Page, dict[str, Entry]] = {}
        """Each page is parsed on first use, so that a large book holds no one request up."""

    def introduce(self, name: str, kind: str, facts: str = "") -> None:
        """Have the store record a limit, by which commands check a name, store and secret."""
        if self._shared and self.heartbeat.introduce(kind, name, facts) and not self._remote:
            self._fresh_until = 0

    def introduce_app(self, rule: str, app: str) -> None:
        """Say which app has a rule that nobody named, so that another app with it is noticed."""
        self.introduce(f"{rule}\0{' '.join(app.split())}", APP)

    def note_change(self) -> None:
        """Make the next request see what this process has just written."""
        self.live = self._changed = True
        self._fresh_until = 0

    def is_stale(self) -> bool:
        """Each request asks this, and if so awaits `refresh`, before it reads anything else."""
        if not self.live:
            return False
        self._quiet_polls = 0
        now: int = self._time_ns() // 1000
        return now >= self._fresh_until or now < self._fresh_from

    async def refresh(self, io: IO, manner: int = 0) -> None:
        """No request goes on with an old copy, which may refuse a client whose rate was raised."""
        store = self._store()
        if store is None or (await self._wait_for_reader(io) and not self.is_stale()):
            return
        if self._time_ns() // 1000 < self._fresh_until + POLL_EVERY:
            self._trust_for(_LONGEST_READ)  # it is recent enough for others meanwhile
        polled, began = self._remote and HAS_THREADS, self._time_ns() // 1000
        poll = partial(self._poll, store.times_closed)  # a close during this read ends it too
        self._reader, self._changed = (os.getpid(), get_ident()), False
        try:
            with suppress(StoreError):
                await self._read(io, store, manner)
        finally:
            # A process that was frozen meanwhile, as on Lambda, has read what is now old.
            if self._time_ns() // 1000 - began < 2 * _LONGEST_READ:
                self._trust_for(POLL_EVERY * 3 // 2 if polled else POLL_EVERY // 2)
            self._reader = 0, 0
        if polled:
            _jobs.later(POLL_EVERY / SECOND, poll, (self, poll.args))

    def denies(self, address: str) -> bool:
        return self.denials is not None and self.denials.of_address(address)

    def denies_key(self, name: str, key: str) -> bool:
        denials = self.denials
        if denials is None or not self.denies_keys:
            return False
        key = self.as_by_rule(name, key)
        return denials.of_key(key) or denials.of_key(without_space(key))

    def as_by_rule(self, name: str, key: str) -> str:
        """Escape a limiter's key if it could be taken for what a rule has made of another."""
        return ESCAPE + key if key.startswith(MARKS) and name not in self.rule_names else key

    async def forms_of(self, io: IO, name: str, key: str) -> list[str]:
        """Return the keys of one client's records, for a limiter that may share a rule's name."""
        forms = forms_under_a_rule(key)
        if len(forms) > 1 and self.is_stale():
            await self.refresh(io)
        return forms if name in self.rule_names or name in self.heartbeat.rules else [key]

    def rate_for(self, name: str, key: str) -> tuple[str | None, bool]:
        """Return this client's override, if it has one, and whether that is for all clients."""
        own = self._override(name, key)
        return own or self._override(EVERYONE, name), own is None

    def count(self, name: str, space: str, key: str, passed: int, refused: int, cost: int) -> None:
        """`space` is the name that the client's record is kept under."""
        digest = self._known.of(space, key).digest
        for busiest in list(self.watches.values()):
            if not (busiest.by_request and name in self.rule_names):  # or the gate counts it
                busiest.count(name, self.as_by_rule(space, key), digest, passed, refused, cost)

    def publish_handle(self, name: str, space: str, key: str, handle: str) -> None:
        """Let commands find the client behind a handle that the log has just shown."""
        if self._shared:
            label, digest = f"{handle} {name}", self._known.of(space, key).digest.hex()
            self.heartbeat.unsent.put((HANDLES.page_of(label), label), (digest, HANDLE_LASTS))
            if self._remote:
                _jobs.later(0, self._beat, self)
            else:
                run_now(self._beat(BLOCKING))

    def sign_off(self) -> None:
        """A worker that exits before a watch ends reports early, and leaves its handles."""
        for title, busiest in self.watches.items():
            run_now(self._report(title, busiest, BLOCKING))
        if self.heartbeat.unsent:
            run_now(self._beat(BLOCKING))

    def _override(self, name: str, key: str) -> str | None:
        digest, parsed = self._known.of(name, key).digest.hex(), self._overrides
        page = OVERRIDES.page_of(digest)
        if page not in parsed:
            parsed[page] = page.entries(self.replica.pages.get(page, {}), 0)
        entry = parsed[page].get(digest)
        if entry is None or entry.expires <= self._now():
            # A rule counts some requests apart, but their client's override holds for them.
            client = without_space(key) if ":" in key and name in self.rule_names else key
            return None if client == key else self._override(name, client)
        return entry.value.rpartition("\t")[2]

    def _now(self) -> int:
        now: int = self._time_ns() // 1000
        return now + self.replica.skew

    def _trust_for(self, length: int) -> None:
        if not self._changed:
            self._fresh_from = self._time_ns() // 1000
            self._fresh_until = self._fresh_from + length

    async def _wait_for_reader(self, io: IO) -> bool:
        """Return whether another caller was reading the store."""
        process, thread = self._reader
        # On Cloudflare, which has no threads, one request cannot wait for another's work.
        if process != os.getpid() or not HAS_THREADS or (io.blocking and thread == get_ident()):
            return False
        waited = 0
        while self._reader[0] and waited < _LONGEST_READ:
            pause = SECOND // 1000 + waited // 4
            await io.sleep(SYSTEM_CLOCK, 0, pause)
            waited += pause
        return True

    async def _poll(self, times_closed: int, io: IO) -> None:
        store = self._store()
        if store is not None and store.times_closed == times_closed:
            self._quiet_polls += 1
            if self._quiet_polls > 1 and (self.has_overrides or self.denials is not None):
                # It must hear of their end, and no request will find out that an outage is over.
                await self.refresh(io)
            elif self._quiet_polls <= _QUIET_POLLS:
                await self.refresh(io, QUIET)

    async def _read(self, io: IO, store: Store, manner: int) -> None:
        try:
            await self.replica.follow(partial(_send, io, store, manner))
        finally:
            self._follow_watches()
            self._follow_pages()
        await self._beat(io)

    def _follow_pages(self) -> None:
        now, pages = self._now(), self.replica.pages
        changed, self.replica.changed = self.replica.changed, set()
        if not changed.isdisjoint(OVERRIDES.pages):
            parsed = self._overrides.copy()
            self._overrides = {page: parsed[page] for page in parsed.keys() - changed}
            ends = [expiry(pages.get(page, {}).get(PAGE, b"")) for page in OVERRIDES.pages]
            self._overrides_end = max(ends)
        self.has_overrides = self._overrides_end > now
        if now >= self._first_denial_ends or not changed.isdisjoint(DENIALS.pages):
            entries: dict[str, Entry] = {}
            for page in DENIALS.pages:
                entries.update(page.entries(pages.get(page, {}), now))
            denials = Denials(entries)
            self.denials, self.denies_keys = denials if entries else None, bool(denials.handles)
            ends = [entry.expires for entry in entries.values()]
            self._first_denial_ends = min(ends) if ends else now + DAY

    def _follow_watches(self) -> None:
        watches = {}
        for title, entry in self.replica.index.items():
            if title in self.watches:
                watches[title] = self.watches[title]
            elif title.startswith(WATCH) and entry.expires > self._now():
                ranking, _, name = entry.value.partition(" ")
                by, _, refused = ranking.partition("/")
                began = int(entry.note.partition(" ")[0] or 0)
                watches[title] = Busiest(name, by, bool(refused), began)
                _jobs.later(
                    (entry.expires - self._now()) / SECOND,
                    partial(self._report, title, watches[title]),
                )
        self.watches = watches

    async def _report(self, title: str, busiest: Busiest, io: IO) -> None:
        self.watches = {other: each for other, each in self.watches.items() if other != title}
        key = f"{title} {os.urandom(8).hex()}"
        if rows := busiest.rows():
            report = json.dumps(rows), _REPORT_LASTS
            self.heartbeat.unsent.put((REPORTS.page_of(key), key), report)
            await self._beat(io)

    async def _beat(self, io: IO) -> None:
        store = self._store()
        if store is not None and self._shared:
            with suppress(StoreError):
                await self.heartbeat.beat(partial(_send, io, store, QUIET), self._now())


async def _send(io: IO, store: Store, manner: int, edit: Edit[Any]) -> Any:
    edit.manner = manner
    return await store.perform(io, edit)


_by_store: Final[WeakKeyDictionary[Store, Controls]] = WeakKeyDictionary()


def controls_of(store: Store) -> Controls:
    return _by_store.get(store) or _by_store.setdefault(store, Controls(store))


@atexit.register
def _sign_off() -> None:
    for controls in list(_by_store.values()):
        controls.sign_off()
