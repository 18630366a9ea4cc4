"""Notice of SIGTERM, which can end a process with no exit handler run and no event loop closed.

uvicorn ends that way too: after its shutdown it raises the signal again, from inside its loop.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Protocol
from weakref import WeakSet

_Handler = Callable[[int, FrameType | None], object]


class Listener(Protocol):
    def before_termination(self) -> None:
        """Runs in a signal handler, so it must not wait for a lock that the main thread takes."""


_listeners: WeakSet[Listener] = WeakSet()


def listen(listener: Listener) -> None:
    """Have `listener` told of SIGTERM, which then does whatever it did before.

    Only the main thread can arrange that, and a later handler may replace it, so call this again.
    """
    _listeners.add(listener)
    if threading.current_thread() is threading.main_thread():
        present = signal.getsignal(signal.SIGTERM)
        if present is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _Relay(_die))
        elif callable(present) and not isinstance(present, _Relay):
            signal.signal(signal.SIGTERM, _Relay(present))


class _Relay:
    def __init__(self, then: _Handler) -> None:
        self._then = then

    def __call__(self, number: int, frame: FrameType | None) -> None:
        for listener in list(_listeners):
            # An error would surface in whatever code was interrupted. gevent refuses to wait here.
            with suppress(Exception):
                listener.before_termination()
        self._then(number, frame)


def _die(number: int, _: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
