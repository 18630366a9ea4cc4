"""Control at run time: what the commands do, from Python. A change reaches every worker.

`store` is a URL or an open store, and by default the one that a limiter would use.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from itertools import chain
from time import monotonic, sleep
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from tidegate.addresses.networks import Network
from tidegate.algorithms.operations import look
from tidegate.algorithms.record import BLOCK, read_mark
from tidegate.controls.busiest import CLIENT, RANKINGS, BusyClient, Row, ranked
from tidegate.controls.changes import ALL, change, check_exact, length_of
from tidegate.controls.client import Client, UnknownHandleError
from tidegate.controls.denials import entry_for
from tidegate.controls.handles import forms_under_a_rule, is_handle
from tidegate.controls.heartbeat import RULE, published
from tidegate.controls.pages import (
    AGENT,
    BLOCKS,
    DENIALS,
    HANDLES,
    INDEX,
    KEY,
    OVERRIDES,
    REPORTS,
    Entry,
    Page,
)
from tidegate.controls.poller import HANDLE_LASTS, POLL_EVERY, WATCH, controls_of
from tidegate.core.plans import check_key, check_name
from tidegate.errors import ConfigError
from tidegate.failover.default_store import shared_store
from tidegate.failover.policy import Failover
from tidegate.login.guesses import blocked_until
from tidegate.rates.overrides import parse_override
from tidegate.rates.parsing import Duration, parse_duration
from tidegate.runtime.clock import SECOND
from tidegate.runtime.io import BLOCKING, run_now
from tidegate.stores.base import Store
from tidegate.stores.digests import known_digest
from tidegate.stores.local.store import LocalStore

if TYPE_CHECKING:
    from tidegate.stores.local.survey import StoreInfo

__all__ = [
    "ALL",
    "BusyClient",
    "Intervention",
    "deny",
    "in_force",
    "lift",
    "local_stores",
    "override",
    "top",
    "undeny",
]

_LONGEST_WATCH = 3600 * SECOND
_REPORTING_TAKES = SECOND // 2


class Intervention(NamedTuple):
    """A "deny", "deny key", "deny agent", "override" or "block"."""

    kind: str
    name: str | None
    key: str | None
    """A network, an address, a handle or an agent's text; None for an override of all clients."""
    rate: str | None
    expires_in: float | None
    """None if it stands until it is lifted."""
    reason: str = ""
    since: float | None = None
    """When it was made, in Unix time, unless an earlier release made it."""


def deny(
    network: Network | None = None,
    duration: Duration | None = None,
    *,
    key: str | None = None,
    agent: str | None = None,
    reason: str = "",
    store: str | Store | None = None,
) -> str:
    """Answer a network, a key or its handle, or the user agents that contain a text, with 403.

    Returns it as it is listed.
    """
    label, value = entry_for(network, key, agent)
    run_now(change(BLOCKING, _opened(store), DENIALS, label, value, length_of(duration), reason))
    return label.removeprefix(f"{value} ")


def undeny(
    network: Network | None = None,
    *,
    key: str | None = None,
    agent: str | None = None,
    store: str | Store | None = None,
) -> bool:
    """End the denial of exactly this, and return whether there was one."""
    label = entry_for(network, key, agent)[0]
    return run_now(change(BLOCKING, _opened(store), DENIALS, label, "", 0))


def override(
    name: str,
    key: str,
    rate: str,
    duration: Duration | None = None,
    *,
    reason: str = "",
    store: str | Store | None = None,
) -> None:
    """Give one client of a limit, or ALL, a rate in place of the code's own, or "x0.5" for half.

    `key` is the limiter's own, or an address or handle as `top` or the log has shown it.
    """
    parse_override(rate)
    client = _client(store, name, key)
    client.override(client.places, rate, length_of(duration), reason)


def lift(name: str, key: str, *, store: str | Store | None = None) -> bool:
    """End an override, and return whether there was one."""
    try:
        return _client(store, name, key).lift()
    except UnknownHandleError:
        return False


def in_force(*, store: str | Store | None = None) -> list[Intervention]:
    """Return the denials, the overrides, and the blocks that the command has made."""
    opened = _opened(store)
    now = opened.run(look(INDEX.place))[1]
    # One client may be stored under several spellings, which have one value.
    overrides = {entry.value: entry for entry in OVERRIDES.read(opened).values()}
    blocks = {}
    for digest, entry in BLOCKS.read(opened).items():
        fields, _ = opened.run(look(known_digest(bytes.fromhex(digest))))
        if expires := read_mark(fields, BLOCK)[0] or blocked_until(fields, now):
            blocks[f"{entry.value}\t"] = entry._replace(expires=expires)
    found = denials(opened)
    for kind, entries in ("override", overrides), ("block", blocks):
        for value, entry in sorted(entries.items()):
            name, shown, rate = value.split("\t")
            found.append(Intervention(kind, name, shown or None, rate or None, *_terms(entry, now)))
    return found


def denials(store: Store) -> list[Intervention]:
    now, found = store.run(look(INDEX.place))[1], []
    for label, entry in sorted(DENIALS.read(store).items()):
        kind = f"deny {entry.value}" if entry.value in (KEY, AGENT) else "deny"
        shown = label.removeprefix(f"{entry.value} ")
        found.append(Intervention(kind, None, shown, None, *_terms(entry, now)))
    return found


def _client(store: str | Store | None, name: str, key: str) -> Client:
    opened = _opened(store)
    rules = {each.name for each in published(opened) if each.kind == RULE}
    by_rule = check_name(name) in rules | controls_of(opened).rule_names
    forms = forms_under_a_rule(check_key(key)) if by_rule else [check_key(key)]
    return Client(opened, name, key, [(name, form) for form in forms], by_rule)


def _terms(entry: Entry, now: int) -> tuple[float | None, str, float | None]:
    """Return the seconds that a measure has left, its reason, and when it was made."""
    left, (made, _, reason) = entry.expires - now, entry.note.partition(" ")
    expires_in = None if left > length_of(None) // 2 else left / SECOND
    return expires_in, reason, int(made) / SECOND if made else None


class Watch:
    """Asks every worker on `stores` to count its clients, from now on for `duration`."""

    def __init__(
        self,
        stores: list[Store],
        name: str | None,
        refused: bool,
        duration: Duration,
        by: str = CLIENT,
    ) -> None:
        if by not in RANKINGS:
            raise ConfigError(f"top ranks by {', '.join(RANKINGS)}, and not by {by!r}")
        length = parse_duration(duration)
        if length > _LONGEST_WATCH:
            raise ConfigError(f"top can watch for an hour at most, not {duration!r}")
        length += POLL_EVERY  # which a worker may take to hear of it
        self._stores = stores
        self._by, self._refused = by, refused
        self._title = WATCH + os.urandom(6).hex()
        terms = f"{by}{'/refused' if refused else ''} {'' if name is None else check_name(name)}"
        for store in stores:
            if check_exact(store).run(INDEX.setting({self._title: terms}, length, reason="")) < 0:
                raise ConfigError("too many are watching this store at once; try again later")
            controls_of(store).note_change()
        self._ends = monotonic() + (length + _REPORTING_TAKES) / SECOND

    def clients(self) -> list[BusyClient]:
        """Wait for the workers' reports, and return their clients in order."""
        sleep(max(self._ends - monotonic(), 0))
        reports = {store: _reported(store, self._title) for store in self._stores}
        found = ranked(chain(*reports.values()), self._by, self._refused)
        shown = {client[:2] for client in found}
        for store, rows in reports.items():
            _publish_handles(store, [row for row in rows if row[:2] in shown])
        return found


def top(
    name: str | None = None,
    *,
    by: str = CLIENT,
    refused: bool = False,
    duration: Duration = 5,
    store: str | Store | None = None,
) -> list[BusyClient]:
    """Watch all workers for `duration`, and return their busiest, or most refused, clients.

    `by` is "client", "network", "cost", "agent" or "path".
    """
    return Watch([_opened(store)], name, refused, duration, by).clients()


def local_stores() -> list[StoreInfo]:
    """Return this user's local stores on this host, or for root everyone's."""
    if os.name != "posix":
        return []
    from tidegate.stores.local import survey  # noqa: PLC0415 - it needs fcntl

    return survey.local_stores()


def _reported(store: Store, watch: str) -> list[Row]:
    rows: list[Row] = []
    for title, entry in REPORTS.read(store).items():
        with suppress(TypeError, ValueError):  # a damaged report is left out
            report = json.loads(entry.value) if title.startswith(watch) else ()
            rows += [(n, shown, d, int(a), int(r), int(c)) for n, shown, d, a, r, c in report]
    return rows


def _publish_handles(store: Store, rows: list[Row]) -> None:
    """Let commands find the clients behind the handles that were shown."""
    by_page: dict[Page, dict[str, str]] = {}
    for name, shown, digest, *_ in rows:
        if digest and is_handle(shown):
            by_page.setdefault(HANDLES.page_of(f"{shown} {name}"), {})[f"{shown} {name}"] = digest
    for page, handles in by_page.items():
        store.run(page.setting(handles, HANDLE_LASTS))


def _opened(store: str | Store | None) -> Store:
    opened = Failover(store).store
    if isinstance(opened, LocalStore) and opened is not store and not opened.url_has_path:
        opened = _service_users(opened)
    return check_exact(opened)


def _service_users(own: LocalStore) -> Store:
    """Root with no store of its own means the one that the app keeps as another user."""
    if os.geteuid() != 0 or os.path.exists(own.path):
        return own
    from tidegate.stores.local.survey import app_directory  # noqa: PLC0415 - it needs fcntl

    path = app_directory(own.path)
    theirs = path != own.path and os.stat(path).st_uid != 0
    return shared_store(f"local://{quote(path)}?create=false") if theirs else own
