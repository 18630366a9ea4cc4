# Compiled by mypyc.
"""From the counts of a finished rehearsal to the report: the JSON that the manual lists."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from heapq import nsmallest
from typing import Any

from tidegate.addresses.parsing import UNKNOWN
from tidegate.algorithms.cycles import Cycle
from tidegate.algorithms.meter import EXACT_UP_TO
from tidegate.cli.replay.logs import Logs
from tidegate.cli.replay.peaks import NO_LIMIT
from tidegate.cli.replay.rehearsal import USER_AGENT, Rehearsal, Tally, Timeline
from tidegate.cli.wording import rate_text, timestamp
from tidegate.controls.busiest import AGENT
from tidegate.core.events import describe_key
from tidegate.core.limiter import Limiter
from tidegate.errors import ConfigError
from tidegate.rates.parsing import Rate
from tidegate.runtime.clock import SECOND

Report = dict[str, Any]

SHARES = {"99%": 990, "99.9%": 999, "100%": 1000}
"""The shares of clients to leave untouched, in thousandths."""

_MOST_PROXIES = 4
_PROXY_REQUESTS = 100


def make_report(logs: Logs, rehearsal: Rehearsal, timeline: Timeline, top: int) -> Report:
    return {
        "requests": logs.requests,
        "refused": sum(timeline.refused),
        "clients": len(rehearsal.addresses),
        "clients_refused": len(rehearsal.refused_addresses),
        "unreadable": logs.unreadable,
        "first_unreadable": next(iter(logs.faults.values()), None),
        "denied": rehearsal.denied.total(),
        "delayed": rehearsal.delayed,
        "start": timestamp(timeline.first),
        "end": timestamp(timeline.last),
        "notes": list(_notes(logs, rehearsal)),
        "rules": [
            _rule(limit.limiter, rehearsal.tallies[limit.rule.name].by_key)
            for limit in rehearsal.settings.limits.all
            if limit.limiter
        ],
        "by": rehearsal.by,
        "busiest": [client._asdict() for client in rehearsal.ranking()[:top]],
        "hardest_hit": _hardest_hit(rehearsal, top),
        "timeline": {
            key: getattr(timeline, key) for key in ("start", "step", "requests", "refused")
        },
    }


def _rule(limiter: Limiter, clients: dict[str, Tally]) -> Report:
    return {
        "name": limiter.name,
        "shadow": limiter.plans.own.shadow,
        "requests": sum(client.requests for client in clients.values()),
        "refused": sum(client.refused for client in clients.values()),
        "clients": len(clients),
        "clients_refused": sum(client.refused > 0 for client in clients.values()),
        "rates": [_rate(rate, index, clients) for index, rate in enumerate(limiter.rates)],
    }


def _rate(rate: Rate, index: int, clients: dict[str, Tally]) -> Report:
    """`limit` is what the peaks are measured against: the rate's own number, or its burst."""
    if rate.unlimited:
        return {"rate": rate.text, "limit": rate.burst, "lowest": {}, "peaks": []}
    both = [client.peaks[index].needs() for client in clients.values()]
    needs = sorted(exact for exact, _ in both)
    # A client who fits a rolling window of 32 may not fit one of 33, which is timed coarsely.
    coarse_needs = sorted(coarse for _, coarse in both)
    lowest: Report = {}
    for label, thousandths in SHARES.items():
        rank = (len(needs) * thousandths - 1) // 1000
        need = needs[rank] if needs else NO_LIMIT
        if EXACT_UP_TO < need < NO_LIMIT:
            need = coarse_needs[rank]
        lowest[label] = None if need == NO_LIMIT else {"limit": need, "rate": _text_at(rate, need)}
    counts = Counter(coarse_needs if rate.burst > EXACT_UP_TO else needs)
    del counts[NO_LIMIT]
    text = _text_at(rate, rate.burst)
    return {"rate": text, "limit": rate.burst, "lowest": lowest, "peaks": [*counts.items()]}


def _text_at(rate: Rate, capacity: int) -> str:
    """Return the rate with another limit, or with another burst if it names one."""
    if isinstance(rate.meter, Cycle):
        return f"{capacity}{rate.text.lstrip('0123456789,_')}"
    limit = rate.limit if rate.has_burst else capacity
    return rate_text(type(rate.meter)(limit, rate.meter.period, capacity))


def _hardest_hit(rehearsal: Rehearsal, top: int) -> list[Report]:
    refused = (
        (-client.refused, name, key, client)
        for name, tallies in rehearsal.tallies.items()
        for key, client in tallies.by_key.items()
        if client.refused
    )
    return [
        {
            # Any other key is a header's value, which may be a credential.
            "client": key if key in rehearsal.addresses else describe_key(key, by_rule=True),
            "rule": name,
            "requests": client.requests,
            "refused": client.refused,
            "first_refused": timestamp(client.first_refused // SECOND),
        }
        for _, name, key, client in nsmallest(top, refused)
    ]


def require_headers(rehearsal: Rehearsal) -> None:
    """Without a header that tells clients apart, every figure would be about someone else."""
    proxies, needs = rehearsal.settings.proxies, {}
    if all(proxies.describe(each.partition("/")[0]).trusted for each in rehearsal.addresses):
        needs[proxies.header] = "every request came from a trusted proxy"
    for limit in rehearsal.settings.limits.all:
        if limit.header and rehearsal.tallies[limit.name].by_key:
            needs[limit.header.name] = f"rule {limit.rule.name!r} is keyed on it"
    if rehearsal.by == AGENT:
        needs[USER_AGENT] = "--by agent ranks by it"
    for name in sorted(needs.keys() - rehearsal.found_headers):
        raise ConfigError(
            f"no line has the header {name}, but {needs[name]}; add it to the log, name its field "
            f"with --field header:{name}=NAME, or replay without what needs it"
        )


def _notes(logs: Logs, rehearsal: Rehearsal) -> Iterator[str]:
    """Say where the log could not show what the live middleware would have seen."""
    settings = rehearsal.settings
    for limit in settings.limits.all:
        if limit.slots:
            yield f"The concurrency cap of rule {limit.rule.name!r} is not replayed."
    addresses = rehearsal.addresses
    if logs.requests >= _PROXY_REQUESTS and len(addresses) <= _MOST_PROXIES:
        nodes = [settings.proxies.describe(address.partition("/")[0]) for address in addresses]
        if all(node.proxy_entry or node.key == UNKNOWN for node in nodes):
            yield (
                f"All requests came from {', '.join(sorted(addresses))}. A proxy needs a policy "
                "that names it in trusted_proxies, and X-Forwarded-For in the log."
            )
