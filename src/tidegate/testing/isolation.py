"""A default store that lasts for one test."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

from tidegate.addresses.proxy_alarm import proxy_alarm
from tidegate.failover.default_store import replace_default_store
from tidegate.runtime.clock import Clock
from tidegate.stores.base import Store
from tidegate.stores.urls import open_store


@contextmanager
def fresh_store(clock: Clock | None = None) -> Iterator[Store]:
    """Give every limiter that names no store an empty one, even those made at import.

    In unittest, call `self.enterContext(fresh_store())` in `setUp`.
    """
    # Created on first use, so a test that limits nothing touches no disk.
    directory = os.path.join(tempfile.gettempdir(), f"tidegate-test-{os.urandom(12).hex()}")
    url = f"local://{quote(directory)}" if os.name == "posix" else "memory://"
    store = open_store(url, clock=clock)
    proxy_alarm.clients.clear()
    try:
        with replace_default_store(store):
            yield store
    finally:
        store.close()
        shutil.rmtree(directory, ignore_errors=True)
