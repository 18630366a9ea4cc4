"""Which store a limiter uses."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakSet

from tidegate.stores.base import Store
from tidegate.stores.urls import open_store, url_text


class StoreUser(Protocol):
    store: Store


_by_url: dict[tuple[str, str], Store] = {}
stand_ins: list[tuple[str, Store]] = []
"""The stores that tests have put in place of the default, each with the URL that it replaces."""
on_default: WeakSet[StoreUser] = WeakSet()


def shared_store(url: object) -> Store:
    """Return this process's store for `url`, so that limiters that name it share it."""
    identity = (url_text(url), os.environ.get("TIDEGATE_SECRET", ""))
    return _by_url.get(identity) or _by_url.setdefault(identity, open_store(url))


def default_store() -> Store:
    url = _default_url()
    if stand_ins and stand_ins[-1][0] == url:
        return stand_ins[-1][1]
    return shared_store(url)


@contextmanager
def replace_default_store(store: Store) -> Iterator[None]:
    """Point every limiter that names no store, old or new, at `store` for a while.

    Setting TIDEGATE_STORE meanwhile still applies to limiters made after that.
    """
    stand_ins.append((_default_url(), store))
    before = {failover: failover.store for failover in on_default}
    for failover in before:
        failover.store = store
    try:
        yield
    finally:
        stand_ins.pop()
        for failover in list(on_default):
            if failover.store is store:
                failover.store = before.get(failover) or default_store()


def _default_url() -> str:
    return os.environ.get("TIDEGATE_STORE", "").strip() or "local://"
