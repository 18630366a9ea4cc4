"""Decisions for limits that keep their own books: slots and login guesses."""

from __future__ import annotations

from tidegate.algorithms.admission import Terms
from tidegate.algorithms.meter import SECOND
from tidegate.algorithms.windows import FixedWindow
from tidegate.core.backend import Backend
from tidegate.core.decision import UNCHARGED, Decision, make_decision
from tidegate.core.plan import Plan
from tidegate.core.rates import Rate

CONCURRENCY = "concurrency"
LOGIN = "login"

SHORT_WAIT = SECOND
"""The wait that is told when it depends on other callers, who may finish at any moment."""


class Gauge(Plan):
    """A plan that no store runs. It only carries figures that were worked out elsewhere."""

    __slots__ = ()

    def __init__(
        self,
        name: str,
        backend: Backend,
        kind: str,
        limit: int,
        period: int,
        text: str,
        shadow: bool = False,
    ) -> None:
        meter = FixedWindow(limit, period, limit)
        Terms.__init__(self, name, (meter,), 0, shadow)
        self.rates = (Rate(limit, period / SECOND, limit, kind, text, meter),)
        self.backend = backend

    def decision(
        self, key: str, used: int, wait: int, reset: int, now: int, flags: int
    ) -> Decision:
        meter = self.meters[0]
        reading = meter._pack(meter.label, now + reset, used)
        return make_decision(self, key, 1, (wait, reading, now, reading), flags | UNCHARGED)
