"""Which store a limiter uses, and what it does when that store fails."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakSet

from tidegate.algorithms.operations import Forget, Operation
from tidegate.core import fallback
from tidegate.core.outage import Mode, check_policy, without_store
from tidegate.errors import ConfigError, StoreError
from tidegate.stores.base import Store
from tidegate.stores.registry import open_store

T = TypeVar("T")

_by_url: dict[tuple[str, str], Store] = {}
_stand_ins: list[tuple[str, Store]] = []
_on_default: WeakSet[Backend] = WeakSet()


def shared_store(url: str) -> Store:
    """Return this process's store for `url`, so that limiters that name it share it."""
    if not isinstance(url, str):
        raise ConfigError(f"store must be a URL or the result of open_store(), not {url!r}")
    identity = (url, os.environ.get("TIDEGATE_SECRET", ""))
    return _by_url.get(identity) or _by_url.setdefault(identity, open_store(url))


def default_store() -> Store:
    url = _default_url()
    if _stand_ins and _stand_ins[-1][0] == url:
        return _stand_ins[-1][1]
    return shared_store(url)


@contextmanager
def replace_default_store(store: Store) -> Iterator[None]:
    """Point every limiter that names no store, old or new, at `store` for a while.

    Setting TIDEGATE_STORE meanwhile still applies to limiters made after that.
    """
    _stand_ins.append((_default_url(), store))
    fallback.stand_ins.append(store)
    before = {backend: backend.store for backend in _on_default}
    for backend in before:
        backend.move_to(store)
    try:
        yield
    finally:
        _stand_ins.pop()
        fallback.stand_ins.pop()
        for backend in list(_on_default):
            if backend.store is store:
                backend.move_to(before.get(backend) or default_store())


def _default_url() -> str:
    return os.environ.get("TIDEGATE_STORE", "").strip() or "local://"


class Backend:
    """A store with an outage policy. Results come with the mode they were reached in."""

    def __init__(
        self,
        store: str | Store | None,
        on_outage: str = "local",
        on_move: Callable[[], None] | None = None,
    ) -> None:
        self.on_outage = check_policy(on_outage)
        self._on_move = on_move
        if store is None:
            self.store = default_store()
            _on_default.add(self)
        else:
            self.store = store if isinstance(store, Store) else shared_store(store)

    def move_to(self, store: Store) -> None:
        self.store = store
        if self._on_move:
            self._on_move()

    def run(self, operation: Operation[T]) -> tuple[T, Mode]:
        try:
            result = self.store.run(operation)
        except StoreError as error:
            return without_store(self.store, self.on_outage, operation, error)
        if type(operation) is Forget:
            fallback.repeat_reset(self.store, operation)
        return result, 0

    async def arun(self, operation: Operation[T]) -> tuple[T, Mode]:
        try:
            result = await self.store.arun(operation)
        except StoreError as error:
            return without_store(self.store, self.on_outage, operation, error)
        if type(operation) is Forget:
            fallback.repeat_reset(self.store, operation)
        return result, 0
