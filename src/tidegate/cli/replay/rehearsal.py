# Compiled by mypyc.
"""Putting logged requests through a gate, and keeping count of who was refused."""

from __future__ import annotations

import re
from collections import Counter
from typing import Final, final

from tidegate.addresses.keys import PREFLIGHT
from tidegate.addresses.parsing import UNKNOWN
from tidegate.cli.policies import path_of, policy_settings
from tidegate.cli.replay.formats import NO_RESPONSE
from tidegate.cli.replay.logs import Entry
from tidegate.cli.replay.peaks import Peak, peak_for
from tidegate.controls.busiest import AGENT, PATH, Busiest, BusyClient, ranked
from tidegate.controls.denials import DENY
from tidegate.core.decision import Decision
from tidegate.errors import ConfigError
from tidegate.failover.flags import REFUSED, SHADOWED, UNCHARGED
from tidegate.gate.gate import Gate
from tidegate.gate.matching import BoundRule
from tidegate.gate.proxies import Client
from tidegate.gate.settings import Settings
from tidegate.gate.source import Call, Source
from tidegate.gate.ticket import Ticket
from tidegate.runtime.clock import SECOND, SystemClock
from tidegate.runtime.io import BLOCKING, run_now
from tidegate.stores.urls import open_store

_PRIVATE_STORE: Final = "memory://?max_keys=99999999999"
_HOST_NAME: Final = re.compile(r"[0-9_.-]*+[A-Za-z][A-Za-z0-9_.-]*+")
USER_AGENT: Final = "user-agent"
_MOST_STEPS: Final = 150
_STEPS: Final = (1, 5, 15, 30, 60, 300, 900, 1800, 3600, 10_800, 21_600, 43_200, 86_400)


@final
class Timeline:
    """The requests and refusals in each `step` seconds from `start`."""

    def __init__(self, first: int, last: int) -> None:
        self.first, self.last = first, last
        least = (last - first) // _MOST_STEPS + 1
        self.step = next((step for step in _STEPS if step >= least), -(-least // 86_400) * 86_400)
        self.start = first - first % self.step
        self.requests = [0] * ((last - self.start) // self.step + 1)
        self.refused = self.requests.copy()


class _LogClock(SystemClock):
    now = 0

    def time_ns(self) -> int:
        return self.now * 1000


@final
class Tally:
    """What is counted about one key under one rule."""

    def __init__(self, peaks: list[Peak]) -> None:
        self.peaks = peaks
        self.requests = self.refused = self.first_refused = self.cost = 0
        self.admitted = 0
        """The requests that no rule refused."""


@final
class RuleTallies:
    def __init__(self, bound: BoundRule) -> None:
        self.by_key: dict[str, Tally] = {}
        self._rates = [r for r in bound.limiter.rates if not r.unlimited] if bound.limiter else []
        self._counts = bound.rule.counts

    def add(self, decision: Decision, now: int, status: int, admitted: bool) -> None:
        key, cost = decision.key, decision.cost
        if key.startswith(PREFLIGHT):
            # They are no second client, and their own ample allowance raises no peak.
            key, cost = key.removeprefix(PREFLIGHT), 0
        tally = self.by_key.get(key)
        if tally is None:
            tally = self.by_key[key] = Tally([peak_for(rate) for rate in self._rates])
        tally.requests += 1
        tally.admitted += int(admitted)
        if decision.flags & (REFUSED | SHADOWED):
            tally.refused += 1
            tally.first_refused = tally.first_refused or now
        if cost:
            kept = self._counts is None or status == NO_RESPONSE or self._counts(status)
            if kept and not decision.flags & UNCHARGED:
                tally.cost += cost
            for peak in tally.peaks:
                peak.add(now, cost, kept)


@final
class Rehearsal:
    """The rules of a policy, or one rate, on a store and a clock that nothing else uses."""

    def __init__(self, policy: str | None, rate: str | None, by: str) -> None:
        self._clock = _LogClock()
        store = open_store(_PRIVATE_STORE, clock=self._clock)
        settings = policy_settings(policy, store) if policy else Settings(rate, store=store)
        settings.enabled = True
        self.settings, self._rules, self._proxies = settings, settings.limits, settings.proxies
        self._gate = Gate(Source(), settings, waits=False)
        wanted = {header.name for header in self._rules.key_headers}
        wanted.update([self._proxies.header] if self._proxies.declared else [])
        wanted.update([USER_AGENT] if by == AGENT else [])
        self.headers: list[str] = sorted(wanted)
        self.needs_paths = by == PATH or not self._rules.everywhere
        self.by, self._busiest = by, Busiest("", by, False)
        if self._busiest.by_request:  # the tallies have all that the other rankings need
            settings.limits.failover.controls.watches["replay"] = self._busiest
        self.found_headers: set[str] = set()
        self.tallies = {bound.rule.name: RuleTallies(bound) for bound in self._rules.all}
        self.addresses: set[str] = set()
        self.refused_addresses: set[str] = set()
        self.denied: Counter[str] = Counter()
        self.delayed = 0

    def run(self, entries: list[Entry], timeline: Timeline) -> None:
        """A request is decided and settled at one instant, and never sleeps until its turn."""
        start, step = timeline.start * SECOND, timeline.step * SECOND
        requests, refused = timeline.requests, timeline.refused
        for entry in entries:
            now: int = entry[0]
            status: int | None = entry[4]
            self._clock.now = now
            call, ticket = self._call(entry), Ticket()
            client = self._proxies.client(self._gate.source, call)
            if client.key == UNKNOWN and _HOST_NAME.fullmatch(client.address):
                # A server that logs names in place of addresses still saw each as a client.
                client = Client(client.address, client.address.lower())
            self.addresses.add(client.key)
            ticket.settings, ticket.client = self.settings, client
            refusal = run_now(self._gate.admit(BLOCKING, call, ticket))
            decision = ticket.charged
            if status is None and ticket.on_trial:
                raise ConfigError(
                    f"rule {ticket.on_trial[0][0].name!r} counts by the status, and a line has no "
                    "status field; name it with --field status=NAME"
                )
            if decision is not None:
                for part in decision.joined or [decision]:
                    self.tallies[part.name].add(part, now, status or NO_RESPONSE, refusal is None)
            requests[(now - start) // step] += 1
            if refusal is not None:
                refused[(now - start) // step] += 1
                self.refused_addresses.add(client.key)
                if client.denied:
                    self.denied[client.key] += 1
            elif decision is not None and decision.outcome.wait and decision.due_in():
                self.delayed += 1
            if ticket.on_trial:
                ticket.close(status or None)

    def ranking(self) -> list[BusyClient]:
        """Return the busiest, as `top` would. Call it once, after the last request."""
        busiest = self._busiest
        if not busiest.by_request:
            for name, tallies in self.tallies.items():
                for key, tally in tallies.by_key.items():
                    refused = tally.requests - tally.admitted
                    busiest.count(
                        name, key, _identity(name, key), tally.admitted, refused, tally.cost
                    )
            for key, refused in self.denied.items():
                busiest.count(DENY, key, _identity(DENY, key), 0, refused, 0)
        return ranked(busiest.rows(), self.by, False)

    def _call(self, entry: Entry) -> Call:
        peer: str = entry[1]
        method: str = entry[2]
        target: str = entry[3]
        headers: dict[str, str] = {}
        for at, name in enumerate(self.headers):
            if value := entry[5 + at]:
                headers[name] = value
                self.found_headers.add(name)
        if method == "OPTIONS":  # logs seldom hold the header that marks a CORS preflight
            headers["access-control-request-method"] = "GET"
        # nginx and Apache log each byte that is not plain ASCII as \xNN.
        path = target and path_of(target.replace("\\x", "%"))
        return Call(method, path, "" if peer == "unix:" else peer, headers)


def _identity(name: str, key: str) -> bytes:
    return f"{name}\0{key}".encode("utf-8", "surrogatepass")
