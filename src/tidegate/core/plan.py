"""A limiter's settings at one rate, worked out once."""

from __future__ import annotations

from tidegate.algorithms.admission import Terms
from tidegate.core.backend import Backend
from tidegate.core.rates import Rate
from tidegate.stores.base import Shortcut

_STRICTEST_FIRST = ("raise", "deny", "local", "allow")


def _no_shortcut(key: str, cost: int) -> None:
    return None


class Plan(Terms):
    __slots__ = ("backend", "outage_rank", "plain", "rates", "shortcut", "shortcut_cost")

    def __init__(
        self, name: str, rates: tuple[Rate, ...], backend: Backend, block: int, shadow: bool
    ) -> None:
        super().__init__(name, tuple(rate.meter for rate in rates), block, shadow)
        self.rates = rates
        self.backend = backend
        self.outage_rank = shadow, _STRICTEST_FIRST.index(backend.on_outage)
        """Of plans decided together, the lowest goes first, so that its outage policy applies."""
        backend.store.check(self)
        shortcut = backend.store.shortcut(self)
        self.shortcut: Shortcut = shortcut or _no_shortcut
        self.shortcut_cost = self.capacity if shortcut else 0
        """The largest cost that `shortcut` takes."""
        self.plain = not block and not shadow
        """Whether a refusal changes nothing and stops the hit."""

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        """Leave the store out, so that a decision can be sent to another process."""
        return None, {name: getattr(self, name) for name in (*Terms.__slots__, "rates")}
