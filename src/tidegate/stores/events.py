"""Telling the outside how stores are doing."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tidegate.runtime.log import log

__all__ = ["Listener", "StoreEvent", "listeners", "observe_stores", "publish"]


class StoreEvent(NamedTuple):
    """`seconds` is the length of a "call", answered or not, or on "up" that of the outage."""

    kind: Literal["call", "down", "up"]
    location: str
    seconds: float


Listener = Callable[[StoreEvent], None]

listeners: list[Listener] = []


def observe_stores(listener: Listener) -> Callable[[], None]:
    """Call `listener` with every store's events. Returns a function to stop."""
    listeners.append(listener)
    return lambda: listeners.remove(listener)


def publish(event: StoreEvent) -> None:
    for listener in listeners:
        try:
            listener(event)
        except Exception:
            log.exception("a store listener failed")
