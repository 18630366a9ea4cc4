"""Keeping settings in step with their policy file."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from time import monotonic, time
from typing import Any, ClassVar, Generic, Protocol, TypeVar
from weakref import WeakSet, ref

from tidegate.runtime.background import HAS_THREADS, Background
from tidegate.runtime.log import log


class _Reloadable(Protocol):
    live_policy: Any


T = TypeVar("T", bound=_Reloadable)


_LOOK_EVERY = 0.25
_LONGEST_LOAD = 5


class LivePolicy(Generic[T]):
    """Make this before reading the first settings, so that no change falls in between."""

    def __init__(self, path: str, load: Callable[[], T]) -> None:
        self._path = path
        self._load = load
        self._version = self._stamp()
        self._next_look = 0.0
        self.stale = False
        """Whether the file is bad, so that an earlier policy is in force."""
        self.checks: dict[str, Callable[[T], object]] = {}
        """For each route's limit in use, what raises if it could not run under new settings."""

    def start(self, settings: T) -> None:
        self._adopt(settings)
        _watcher.watch(self)

    def current(self) -> T:
        """Requests look at the file too, since some servers stop threads or fork unannounced."""
        if monotonic() >= self._next_look:
            self._next_look = monotonic() + _LOOK_EVERY
            version = self._stamp()
            # The first half of a file that is being written can be a valid policy too.
            if version != self._version and abs(time() - version[0]) >= _LOOK_EVERY:
                self._next_look = monotonic() + _LONGEST_LOAD
                self._reload()
                self._version, self._next_look = version, 0.0
        return self.settings

    def _reload(self) -> None:
        try:
            settings = self._load()
            for check in list(self.checks.values()):
                check(settings)
        except Exception as error:
            self.stale = True
            log.error("keeping the old policy: %s", error)
        else:
            self._adopt(settings)
            self.stale = False
            log.info("reloaded %s", self._path)

    def _adopt(self, settings: T) -> None:
        settings.live_policy = self
        self.settings = settings

    def _stamp(self) -> tuple[float, ...]:
        try:
            status = os.stat(self._path)
        except OSError:
            return (0,)
        return status.st_ctime, status.st_ino, status.st_size


class _Watcher(Background):
    """An idle worker must see each good version, or a bad one would leave it on older rules."""

    _policies: ClassVar[WeakSet[LivePolicy[Any]]] = WeakSet()

    def after_fork(self) -> None:
        super().after_fork()
        for policy in list(self._policies):
            self.watch(policy)

    def watch(self, policy: LivePolicy[Any]) -> None:
        if HAS_THREADS:
            self._policies.add(policy)
            self.later(_LOOK_EVERY, partial(self._look, ref(policy)))

    async def _look(self, weak: ref[LivePolicy[Any]], io: object) -> None:
        if policy := weak():
            policy.current()
            self.watch(policy)


_watcher = _Watcher("tidegate policy")
