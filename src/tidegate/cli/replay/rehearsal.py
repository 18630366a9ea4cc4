"""Running logged requests through the real engine, and keeping count of who was refused."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

from tidegate.algorithms.meter import SECOND
from tidegate.cli.policies import path_of
from tidegate.cli.replay.ordering import Entry
from tidegate.cli.replay.peaks import peak_class
from tidegate.cli.replay.report import Timeline
from tidegate.core.decision import REFUSED, RESERVED, SHADOWED
from tidegate.core.rates import Rate
from tidegate.stores.clock import SystemClock
from tidegate.web.engine import Engine
from tidegate.web.request import Request
from tidegate.web.rules import Rule

_MOST_STEPS = 150
_STEPS = (1, 5, 15, 30, 60, 300, 900, 1800, 3600, 10_800, 21_600, 43_200, 86_400)
_HOST_NAME = re.compile(r"[0-9_.-]*+[A-Za-z][A-Za-z0-9_.-]*+")


class LogClock(SystemClock):
    """Stands at the time of the request that is being replayed."""

    now = 0

    def time_ns(self) -> int:  # type: ignore[override]
        return self.now * 1000


class Client:
    """One key under one rule."""

    __slots__ = ("first_refused", "peaks", "refused", "requests")

    def __init__(self, rates: tuple[Rate, ...]) -> None:
        self.requests = self.refused = self.first_refused = 0
        self.peaks = [(peak_class(rate)(), rate.meter) for rate in rates]


class Rehearsal:
    def __init__(
        self, engine: Engine, clock: LogClock, headers: list[str], start: int, end: int
    ) -> None:
        """`headers` names the values in each entry, whose times run from `start` to `end`."""
        self._engine = engine
        self._clock = clock
        self._headers = headers
        self.rules: dict[str, tuple[Rule, dict[str, Client]]] = {
            rule.name: (rule, {}) for rule in engine.rules if rule.rate is not None
        }
        self.addresses: dict[str, int] = {}
        """How many requests came from each."""
        self.refused_addresses: set[str] = set()
        self.denied = self.delayed = 0
        self.timeline = _empty_timeline(start // SECOND, end // SECOND)

    def run(self, entries: Iterable[Entry]) -> None:
        engine, clock, rules, addresses = self._engine, self._clock, self.rules, self.addresses
        timeline, names = self.timeline, self._headers
        start, step = timeline.start * SECOND, timeline.step * SECOND
        for now, _, _, peer, method, target, status, values in entries:
            clock.now = now
            headers = dict(zip(names, values, strict=True)) if any(values) else None
            request = Request(method, _path(target), peer, headers)
            if not (peer[:1].isdigit() and peer[-1].isdigit()):
                _meet_odd_peer(engine, request)
            admitted = engine.rehearse(request, status)

            address = request.client_ip
            addresses[address] = addresses.get(address, 0) + 1
            timeline.requests[(now - start) // step] += 1
            if not admitted:
                timeline.refused[(now - start) // step] += 1
                self.refused_addresses.add(address)
                self.denied += request.denied
            if request.decision is None:
                continue
            flags = 0
            for part in request.decision.parts:
                rule, clients = rules[part._plan.name]
                client = clients.get(part._key)
                if client is None:
                    client = clients[part._key] = Client(part._plan.rates)
                client.requests += 1
                flags |= part._flags
                if part._flags & (REFUSED | SHADOWED):
                    client.refused += 1
                    client.first_refused = client.first_refused or now
                if cost := part._cost:
                    kept = rule.counts is None or rule.counts(status)
                    for peak, meter in client.peaks:
                        peak.add(meter, now, cost, kept)
            if flags & RESERVED:
                self.delayed += 1


@lru_cache(maxsize=4096)
def _path(target: str) -> str:
    # nginx and Apache log each byte that is not plain ASCII as \xNN.
    return path_of(target.replace("\\x5C", "\\").replace("\\x", "%"))


def _meet_odd_peer(engine: Engine, request: Request) -> None:
    if request.peer == "unix:":
        request.peer = ""
    elif _HOST_NAME.fullmatch(request.peer):
        # A server that logs names in place of addresses still saw each as a client of its own.
        engine.meet(request)
        request.client_ip = request.peer.lower()


def _empty_timeline(first: int, last: int) -> Timeline:
    least = (last - first) // _MOST_STEPS + 1
    step = next((step for step in _STEPS if step >= least), -(-least // 86_400) * 86_400)
    steps = last // step - first // step + 1
    return Timeline(first - first % step, step, [0] * steps, [0] * steps)
