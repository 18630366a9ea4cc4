"""local://: LMDB, shared by every process of one app on this host."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import partial
from urllib.parse import quote, unquote

from tidegate.errors import ConfigError
from tidegate.runtime.background import HAS_THREADS
from tidegate.runtime.clock import Clock
from tidegate.runtime.log import log
from tidegate.stores.base import url_options
from tidegate.stores.host import HostStore
from tidegate.stores.local.directory import Place, default_place, in_base

try:
    from tidegate.stores.local.files import files_at
    from tidegate.stores.local.transaction import Transactions
except ImportError:  # of LMDB, or on Windows of fcntl
    _RUNS_HERE = False
else:
    _RUNS_HERE = True


def url_that_runs(url: str) -> str:
    """Return a local:// URL as it is, or where that cannot run, the nearest store that can."""
    if _RUNS_HERE:
        return url
    if not HAS_THREADS:
        log.warning("local:// cannot run here, so each process counts by itself; name a store")
        return "memory://"
    own = os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.local/state")
    return f"sqlite:///{quote(_place(url, partial(os.path.join, own, 'tidegate')).path)}/counts"


class LocalStore(HostStore):
    def __init__(self, url: str, *, clock: Clock | None, timeout: float | None) -> None:
        super().__init__(url, clock=clock, timeout=timeout)
        options, place = url_options(url, {"max_keys", "create"}), _place(url, in_base)
        if (create := options.get("create", "true")) not in ("true", "false"):
            raise ConfigError(f"create must be true or false, not {create!r}")
        self.url_has_path = unquote(url).startswith("local:///")
        self.path, self.location = place.path, f"local://{place.path}"
        self._files = files_at(place)
        self.records = Transactions(self, self._files, options)

    def close(self) -> None:
        super().close()
        with self._files.lock:
            self._files.close()


def _place(url: str, locate: Callable[[str], str]) -> Place:
    named = unquote(url.partition("?")[0].removeprefix("local://"))
    if os.path.isabs(named):
        return Place(os.path.normpath(named), named)
    if named and not re.fullmatch(r"\w[\w.-]{0,59}", named):
        raise ConfigError(
            "local:// takes a short name, as in local://myapp, or an absolute path, with "
            f"three slashes, as in local:///some/dir; not {url!r}"
        )
    return Place(locate(f"named-{named}"), named) if named else default_place(locate)
