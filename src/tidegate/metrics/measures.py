"""What is measured, whichever system records it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from tidegate.core.decision import Decision
from tidegate.core.events import observe
from tidegate.stores.events import StoreEvent, observe_stores

DECISIONS = "Rate limit decisions, by rule and outcome."
LATENCY = "Time that calls to a network store took, answered or not."
OUTAGES = "Times that a worker found a network store down."

LATENCY_BOUNDS = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    1,
    2.5,
)


class Recorder(Protocol):
    def decision(self, rule: str, outcome: str, degraded: bool) -> None: ...

    def latency(self, store: str, seconds: float) -> None: ...

    def outage(self, store: str) -> None: ...


def record_with(recorder: Recorder) -> Callable[[], None]:
    """Send every decision and store event to `recorder`. Returns a function to stop."""

    def on_decision(decision: Decision) -> None:
        if decision.allowed:
            outcome = "would_refuse" if decision.would_refuse else "allowed"
        else:
            outcome = "unavailable" if decision.unavailable else "refused"
        recorder.decision(decision.name, outcome, decision.degraded)

    def on_store_event(event: StoreEvent) -> None:
        if event.kind == "call":
            recorder.latency(event.location, event.seconds)
        elif event.kind == "down":
            recorder.outage(event.location)

    stops = [observe(on_decision), observe_stores(on_store_event)]

    def stop() -> None:
        while stops:
            stops.pop()()

    return stop
