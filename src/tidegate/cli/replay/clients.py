"""A store for one replay: each key's record, beside what is counted about that key."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from tidegate.algorithms.direct import Direct, direct_steps
from tidegate.algorithms.operations import Admit, Claim, Operation
from tidegate.cli.replay.peaks import Peak, peak_class
from tidegate.core.plan import Plan
from tidegate.stores.base import Store

T = TypeVar("T")

Decider = Callable[[int], bool]
"""Takes the time, decides and counts one request, and returns whether it is admitted."""


class Client:
    """One key under one rule."""

    __slots__ = ("first_refused", "peaks", "record", "refused", "requests")

    def __init__(self, peaks: list[Peak]) -> None:
        self.record = b""
        self.requests = self.refused = self.first_refused = 0
        self.peaks = peaks

    def count(self, now: int, cost: int, refused: bool, kept: bool) -> None:
        self.requests += 1
        if refused:
            self.refused += 1
            self.first_refused = self.first_refused or now
        if cost:
            for peak in self.peaks:
                peak.add(now, cost, kept)


class Clients(dict[str, Client]):
    """One rule's clients, by key."""

    def __init__(self, plan: Plan) -> None:
        self.steps = direct_steps(plan)
        self._peaks = [partial(peak_class(rate), rate.meter) for rate in plan.rates]

    def __missing__(self, key: str) -> Client:
        client = self[key] = Client([new() for new in self._peaks])
        return client


class ReplayStore(Store):
    """Forgets nothing, serves one thread, and stands at the time that it is given."""

    def __init__(self) -> None:
        super().__init__("replay://", clock=None, timeout=None)
        self.now = 0
        self.rules: dict[str, Clients] = {}

    def run(self, operation: Operation[T]) -> T:
        clients = [self.rules[name][key] for name, key in operation.keys]
        written, result = operation.apply([client.record for client in clients], self.now)
        for client, record in zip(clients, written, strict=True):
            client.record = record
        return result

    def decider(self, claims: Sequence[Claim]) -> Decider:
        """Bind claims that never wait to their clients, so that no line has to look those up."""
        if len(claims) == 1:
            terms, key, cost, _ = claims[0]
            if 0 < cost <= terms.capacity:
                rule = self.rules[terms.name]
                return partial(_decide_one, rule.steps, terms.shadow, cost, rule[key])
        clients = [self.rules[terms.name][key] for terms, key, _, _ in claims]
        return partial(_decide_all, Admit(claims), clients)

    def clear(self) -> None:
        for clients in self.rules.values():
            clients.clear()


def _decide_one(steps: Direct, shadow: bool, cost: int, client: Client, now: int) -> bool:
    usual, label, past_label, general = steps
    record = client.record
    step = usual if label < record < past_label or not record else general
    wait, client.record = step(record, now, cost)
    client.count(now, cost, wait > 0, True)
    return not wait or shadow


def _decide_all(admit: Admit, clients: list[Client], now: int) -> bool:
    admitted, outcomes = admit.apply([client.record for client in clients], now)[1]
    for index, client in enumerate(clients):
        wait, client.record, _, _ = outcomes[index]
        client.count(now, admit.claims[index][2], wait > 0, True)
    return admitted
