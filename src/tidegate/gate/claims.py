# Compiled by mypyc.
"""From the rules that cover a request to what it claims of them. Nothing here asks a store."""

from __future__ import annotations

from typing import Any, Final, final

from tidegate.addresses.keys import PREFLIGHT
from tidegate.algorithms.admission import Claim
from tidegate.concurrency.slot import MAX_SLOTS
from tidegate.core.decision import Decision
from tidegate.core.waiting.order import Caller
from tidegate.gate.keys import HeaderKey, custom_key
from tidegate.gate.matching import BoundRule, Match, RuleSet
from tidegate.gate.source import Source, ask
from tidegate.gate.ticket import Ticket
from tidegate.rates.parsing import Rate
from tidegate.runtime.io import IO

SlotClaim = tuple[int, str, BoundRule, str]
"""A cap, its rule's name, that rule, and the key that needs a slot."""

Answers = dict[str, object]
"""What a rule's functions have returned, by option."""

_NO_ANSWERS: Final[Answers] = {}
_EVEN: Final = ("rolling-window", "sliding-log", "leaky-bucket")
"""The algorithms that never admit more than their limit within one period."""
_MOST_PREFLIGHTS: Final = 10**9


@final
class Demand:
    """What one request claims of the rules that cover it.

    `space` goes in front of every key, and `ample` gives a preflight's larger allowance.
    """

    def __init__(self, match: Match, space: str, ample: bool) -> None:
        self.match = match
        self.space = space
        self._ample = ample
        self.claims: list[Claim] = []
        self.slots: list[SlotClaim] = []
        self.callers: dict[str, Caller] = {}
        """Who the request is to each rule that has a queue."""
        self.batch: Any = None
        """If the request has parts, the `Batch` that claims for them."""
        self.decision: Decision | None = None

    def read(self, source: Source, native: Any, ticket: Ticket) -> None:
        """Make the claims, where no rule has a function."""
        for bound, cost in self.match.costs:
            self._add(source, native, ticket, bound, cost, _NO_ANSWERS)

    async def ask(self, io: IO, source: Source, native: Any, ticket: Ticket) -> None:
        """Make the claims, by what the rules' functions answer."""
        request = source.request(native, ticket)
        for bound, cost in self.match.costs:
            answers: Answers = {}
            for option, function in bound.functions:
                if answers.get("skip") or (
                    option == "concurrency" and not answers.get("cost", cost)
                ):
                    break
                answers[option] = _checked(bound, option, await ask(io, source, function, request))
            if not answers.get("skip"):
                self._add(source, native, ticket, bound, cost, answers)

    def _add(
        self,
        source: Source,
        native: Any,
        ticket: Ticket,
        bound: BoundRule,
        cost: int,
        answers: Answers,
    ) -> None:
        own = answers.get("key") if bound.header is None else bound.header.read(source, native)
        key = ticket.client_ip
        # A function may hand the address back, as in `user or client_ip(request)`.
        if own is not None and own is not key and own != "":
            key = custom_key(own)
        if bound.max_wait or bound.auto is not None:
            caller = bound.caller or _caller(source, native, ticket, bound, answers)
            self.callers[bound.name] = caller
        if bound.plans is not None:
            rate, asked = answers.get("rate"), answers.get("cost", cost)
            if self._ample:
                rate = _for_preflights(bound.plans.at(rate).rates, bound.rule.dearest)
            claim = bound.plans.claim(self.space + key, asked, rate, bound.max_wait)
            self.claims.append(claim)
            cost = claim.cost
        if bound.slots is not None and (cost or bound.auto is not None):
            # An automatic cap sorts last, to see only the requests that the app will.
            usual = bound.slots.limit if bound.auto is None else MAX_SLOTS + 1
            cap: Any = answers.get("concurrency", usual)
            # A preflight uses up no slot for good, so it needs none of its own.
            self.slots.append(
                (int(cap), bound.name, bound, self.space.removesuffix(PREFLIGHT) + key)
            )


def _checked(bound: BoundRule, option: str, answer: object) -> object:
    if option == "rate" and answer is None:
        wanted = "a rate such as '100/minute'"
    elif option in ("concurrency", "priority") and (
        isinstance(answer, bool) or not isinstance(answer, int)
    ):
        wanted = "a whole number"
    else:
        return answer
    raise TypeError(
        f"the {option} function of rule {bound.name!r} returned {answer!r}; return {wanted}, "
        "and exempt requests with skip="
    )


def _caller(
    source: Source, native: Any, ticket: Ticket, bound: BoundRule, answers: Answers
) -> Caller:
    rule, tenant = bound.rule, answers.get("tenant")
    if isinstance(rule.tenant, HeaderKey):
        tenant = rule.tenant.read(source, native)
    name = ticket.client_ip if tenant is None or tenant == "" else custom_key(tenant, "tenant")
    room = None if ticket.settings is None else ticket.settings.waiting_room
    return Caller(answers.get("priority", rule.priority), name, room)


def pace(claim: Claim) -> float:
    """Return the cost that a claim's slowest rate allows in a microsecond."""
    return min([meter.limit / meter.period for meter in claim.terms.meters])


def is_preflight(source: Source, native: Any, rules: RuleSet) -> bool:
    """Anyone can dress a request as a preflight, but a browser's has no body and no credential."""
    if not source.header(native, "access-control-request-method"):
        return False
    for name in ("transfer-encoding", "authorization", "cookie"):
        if source.header(native, name):
            return False
    keyed = any(header.read(source, native) for header in rules.key_headers)
    return not keyed and source.header(native, "content-length") in (None, "", "0")


def _for_preflights(rates: tuple[Rate, ...], dearest: int | None) -> str:
    """A page can read its 429 only if the preflight passed, so one more passes than requests do."""
    by_period: dict[int, int] = {}
    for rate in rates:
        if not rate.unlimited:
            one_more = rate.limit if dearest is None else dearest
            count = rate.limit + (0 if rate.algorithm in _EVEN else rate.burst) + one_more
            by_period[max(round(rate.period * 1000), 1)] = min(count, _MOST_PREFLIGHTS)
    texts = [f"{count}/{period}ms rolling-window" for period, count in by_period.items()]
    return "; ".join(texts) or "unlimited"
