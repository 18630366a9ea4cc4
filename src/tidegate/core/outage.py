"""What to decide when a network store cannot."""

from __future__ import annotations

from typing import TypeVar, cast
from weakref import WeakKeyDictionary

from tidegate.algorithms.meter import SECOND
from tidegate.algorithms.operations import Admit, Operation
from tidegate.errors import ConfigError, StoreBusyError, StoreError
from tidegate.stores.base import Store
from tidegate.stores.registry import open_store

T = TypeVar("T")

Mode = int
"""How a result was reached: 0 by the store, or a sum of the flags below."""

DEGRADED = 1
UNAVAILABLE = 2
"""Refused under on_outage="deny"."""
BUSY = 4
"""Refused because a store that answers could not settle the hit in time."""

POLICIES = ("local", "allow", "deny", "raise")

_fallbacks: WeakKeyDictionary[Store, Store] = WeakKeyDictionary()


def check_policy(policy: str) -> str:
    if policy not in POLICIES:
        raise ConfigError(f"on_outage must be one of {', '.join(POLICIES)}, not {policy!r}")
    return policy


def without_store(
    store: Store, policy: str, operation: Operation[T], error: StoreError
) -> tuple[T, Mode]:
    """Apply `policy` to an operation that failed with `error`, or raise that error."""
    now = store.clock.time_ns() // 1000
    if isinstance(error, StoreBusyError):
        return _refuse(operation, now, SECOND // 20, error), BUSY
    if not store.remote or policy == "raise":
        raise error
    if policy == "deny":
        return _refuse(operation, now, SECOND, error), DEGRADED | UNAVAILABLE
    if policy == "allow":
        return operation.apply([b""] * len(operation.keys), now)[1], DEGRADED
    if store not in _fallbacks:
        _fallbacks[store] = open_store("local://", clock=store.clock)
    return _fallbacks[store].run(operation), DEGRADED


def _refuse(operation: Operation[T], now: int, wait: int, error: StoreError) -> T:
    if not isinstance(operation, Admit):
        raise error
    admitted = all(terms.shadow for terms, *_ in operation.claims)
    return cast("T", (admitted, [(wait, b"", now, b"")] * len(operation.claims)))
