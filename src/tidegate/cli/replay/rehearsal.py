"""Running logged requests through the real engine, and keeping count of who was refused."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tidegate.algorithms.meter import SECOND
from tidegate.cli.policies import path_of
from tidegate.cli.replay.clients import Clients, Decider, ReplayStore
from tidegate.cli.replay.ordering import Entry
from tidegate.cli.replay.report import Timeline
from tidegate.core.addresses import UNKNOWN
from tidegate.core.decision import delay
from tidegate.web.admission import plain_claims
from tidegate.web.engine import Engine
from tidegate.web.request import Request
from tidegate.web.rules import PREFLIGHT

_MOST_STEPS = 150
_STEPS = (1, 5, 15, 30, 60, 300, 900, 1800, 3600, 10_800, 21_600, 43_200, 86_400)
_REMEMBERED_TARGETS = 8192
_REMEMBERED_CLAIMS = 65_536
_HOST_NAME = re.compile(r"[0-9_.-]*+[A-Za-z][A-Za-z0-9_.-]*+")


class Rehearsal:
    def __init__(
        self, engine: Engine, store: ReplayStore, headers: list[str], start: int, end: int
    ) -> None:
        """`headers` names the values in each entry, whose times run from `start` to `end`."""
        self._engine = engine
        self._store = store
        self._headers = headers
        self._rules = {rule.name: rule for rule in engine.rules}
        self._coverages: dict[object, int] = {}
        self._coverage = lru_cache(_REMEMBERED_TARGETS)(self._find_coverage)
        self._claims: dict[object, tuple[str, Decider]] = {}
        for limit in engine.limits.all:
            if limit.limiter:
                store.rules[limit.rule.name] = Clients(limit.limiter.plan())
        self.clients = store.rules
        self.addresses: set[str] = set()
        self.refused_addresses: set[str] = set()
        self.denied = self.delayed = 0
        self.timeline = _empty_timeline(start // SECOND, end // SECOND)

    def run(self, entries: Iterable[Entry]) -> None:
        """The engine makes the same claims for the same sender under the same plain rules, so it
        is asked for them only once."""
        coverage, remembered, timeline = self._coverage, self._claims, self.timeline
        start, step = timeline.start * SECOND, timeline.step * SECOND
        for now, _, _, peer, method, target, status, values in entries:
            sender = peer, values, coverage(method, target)
            claims = remembered.get(sender)
            if claims is None:
                request = self._request(method, target, peer, values)
                claims = self._remember_claims(sender, request)
            if claims is None:
                admitted = self._decide_in_full(request, status, now)
                address = request.client_ip
            else:
                address, decide = claims
                admitted = decide(now)
            timeline.requests[(now - start) // step] += 1
            if not admitted:
                timeline.refused[(now - start) // step] += 1
                self.refused_addresses.add(address)

    def _find_coverage(self, method: str, target: str) -> int:
        """Return a number that is the same for requests with the same rules and costs."""
        costs = self._engine.limits.match(method, _path(target)).costs
        return self._coverages.setdefault((method == "OPTIONS", *costs), len(self._coverages))

    def _request(
        self, method: str, target: str, peer: str, values: tuple[str | None, ...]
    ) -> Request:
        headers: dict[str, Any] = dict(zip(self._headers, values, strict=True)) if values else {}
        if method == "OPTIONS":
            # Logs seldom hold the header that marks a CORS preflight, and nearly all of these are.
            headers["access-control-request-method"] = "GET"
        request = Request(method, _path(target), "" if peer == "unix:" else peer, headers)
        self._engine.meet(request)
        if request.client_ip == UNKNOWN and _HOST_NAME.fullmatch(request.node.address):
            # A server that logs names in place of addresses still saw each as a client of its own.
            request.client_ip = request.node.address.lower()
        self.addresses.add(request.client_ip)
        return request

    def _remember_claims(self, sender: object, request: Request) -> tuple[str, Decider] | None:
        match = self._engine.limits.match(request.method, request.path)
        if request.denied or (match.costs and not match.plain):
            return None
        space = PREFLIGHT if request.method == "OPTIONS" else ""
        claims = [] if request.exempt else plain_claims(request, match, space)
        if len(self._claims) >= _REMEMBERED_CLAIMS:
            self._claims.clear()
        found = self._claims[sender] = request.client_ip, self._store.decider(claims)
        return found

    def _decide_in_full(self, request: Request, status: int, now: int) -> bool:
        self._store.now = now
        admitted = self._engine.rehearse(request, status)
        self.denied += request.denied
        if (decision := request.decision) is not None:
            self.delayed += delay(decision) > 0
            for part in decision.parts:
                counts = self._rules[part.name].counts
                client = self.clients[part.name][part._key]
                client.count(now, part._cost, part.would_refuse, not counts or counts(status))
        return admitted


def _path(target: str) -> str:
    # nginx and Apache log each byte that is not plain ASCII as \xNN.
    return path_of(target.replace("\\x", "%"))


def _empty_timeline(first: int, last: int) -> Timeline:
    least = (last - first) // _MOST_STEPS + 1
    step = next((step for step in _STEPS if step >= least), -(-least // 86_400) * 86_400)
    steps = last // step - first // step + 1
    return Timeline(first - first % step, step, [0] * steps, [0] * steps)
