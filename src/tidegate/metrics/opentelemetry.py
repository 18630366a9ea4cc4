"""OpenTelemetry metrics."""

from __future__ import annotations

import os
from collections.abc import Callable

from tidegate.errors import needs_extra
from tidegate.metrics import measures

with needs_extra("opentelemetry"):
    from opentelemetry.metrics import MeterProvider, get_meter

__all__ = ["instrument"]

_running: dict[MeterProvider | None, Callable[[], None]] = {}


def instrument(meter_provider: MeterProvider | None = None) -> Callable[[], None]:
    """Record to `meter_provider`, or to the global one. Returns a function to stop.

    Calling it again for the same provider counts nothing twice.
    """
    if earlier := _running.get(meter_provider):
        earlier()
    stop = _running[meter_provider] = measures.record_with(_Recorder(meter_provider))
    return stop


class _Recorder:
    """Each point names its process. Forked workers share one resource, and without that their
    running totals would overwrite each other."""

    def __init__(self, provider: MeterProvider | None) -> None:
        meter = get_meter("tidegate", meter_provider=provider)
        self._decisions = meter.create_counter(
            "tidegate.decisions", "{decision}", measures.DECISIONS
        )
        self._outages = meter.create_counter("tidegate.store.outages", "{outage}", measures.OUTAGES)
        self._latency = meter.create_histogram(
            "tidegate.store.duration",
            "s",
            measures.LATENCY,
            explicit_bucket_boundaries_advisory=measures.LATENCY_BOUNDS,
        )

    def decision(self, rule: str, outcome: str, degraded: bool) -> None:
        self._decisions.add(
            1, {"rule": rule, "outcome": outcome, "degraded": degraded, "process.pid": os.getpid()}
        )

    def latency(self, store: str, seconds: float) -> None:
        self._latency.record(seconds, {"store": store, "process.pid": os.getpid()})

    def outage(self, store: str) -> None:
        self._outages.add(1, {"store": store, "process.pid": os.getpid()})
