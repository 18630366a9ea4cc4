"""The limiter."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tidegate.algorithms.admission import weigh
from tidegate.algorithms.meter import HORIZON, MAX_COUNT, MAX_SPAN
from tidegate.algorithms.operations import Adjust, Block, Forget, Read
from tidegate.core.backend import Backend
from tidegate.core.deciding import (
    SHORTCUT_ERRORS,
    PlanClaim,
    adecide,
    agive_back,
    by_operation,
    check_cost,
    check_key,
    decide,
    give_back,
    refusal_flags,
)
from tidegate.core.decision import REFUSED, RESERVED, UNCHARGED, Decision, make_decision
from tidegate.core.events import announce, observers
from tidegate.core.outage import BUSY, Mode
from tidegate.core.paced import Paced
from tidegate.core.plan import Plan
from tidegate.core.rates import Duration, Rate, parse_duration, parse_rates
from tidegate.core.waiting import await_turn, tails, wait_turn
from tidegate.errors import ConfigError, RateLimitExceeded
from tidegate.stores.base import Store

_LONGEST_NAME = 200
_MOST_PLANS = 1024


def check_name(name: str) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise ConfigError(f"a limit's name must be printable text such as 'api', not {name!r}")
    if len(name) > _LONGEST_NAME:
        raise ConfigError(f"a limit's name can have at most {_LONGEST_NAME} characters")
    return name


class Limiter:
    """Counts hits by key against a rate. One object serves all threads and event loops.

    `name` identifies the counters in the store, and the limit in headers, logs and metrics.
    `block` starts a block of that length at a key's first refusal. `shadow` reports what would be
    refused, and admits it.
    """

    def __init__(
        self,
        name: str,
        rate: str,
        *,
        algorithm: str = "token-bucket",
        store: str | Store | None = None,
        block: Duration | None = None,
        on_outage: str = "local",
        shadow: bool = False,
    ) -> None:
        self._name = check_name(name)
        self._rates = parse_rates(rate, algorithm)
        self._algorithm = algorithm
        self._block = 0 if block is None else parse_duration(block, "block")
        if not isinstance(shadow, bool):
            raise ConfigError(f"shadow must be True or False, not {shadow!r}")
        self._shadow = shadow
        self._plans: dict[str, Plan]
        self._backend = Backend(store, on_outage, self._make_plans)
        self._make_plans()

    @property
    def name(self) -> str:
        return self._name

    @property
    def rates(self) -> tuple[Rate, ...]:
        return self._rates

    @property
    def store(self) -> Store:
        return self._backend.store

    def hit(self, key: str, cost: int = 1, *, rate: str | None = None) -> Decision:
        """Decide and charge in one atomic step. `rate` overrides the limiter's for this call."""
        plan = self._plan if rate is None else self.plan(rate)
        # The common case of `decide`, spelled out: each call it saves is a tenth of the time.
        if type(cost) is int and 0 < cost <= plan.shortcut_cost:
            shortcut = plan.shortcut
            try:
                outcome = shortcut(key, cost)
            except SHORTCUT_ERRORS:
                outcome = None
            if outcome is not None and (not (wait := outcome[0]) or wait < HORIZON):
                decision = Decision()
                decision._plan = plan
                decision._key = key
                decision._cost = cost
                decision._outcome = outcome
                decision._flags = refusal_flags(plan) if wait else 0
                decision._figures = None
                if wait or observers:
                    announce(decision)
                return decision
            if type(key) is str:
                return by_operation(((plan, key, cost, 0),))
        return by_operation((self._claim(key, cost, rate),))

    async def ahit(self, key: str, cost: int = 1, *, rate: str | None = None) -> Decision:
        if not self._backend.store.remote:
            return self.hit(key, cost, rate=rate)
        return await adecide((self._claim(key, cost, rate),))

    def peek(self, key: str, cost: int = 1, *, rate: str | None = None) -> Decision:
        """Say whether that hit would pass, and charge nothing."""
        claim = self._claim(key, cost, rate)
        return _peeked(claim, *self._backend.run(Read((self._name, key))))

    async def apeek(self, key: str, cost: int = 1, *, rate: str | None = None) -> Decision:
        claim = self._claim(key, cost, rate)
        return _peeked(claim, *await self._backend.arun(Read((self._name, key))))

    def throttle(
        self, key: str, cost: int = 1, *, rate: str | None = None, timeout: Duration | None = None
    ) -> Decision:
        """Sleep until admitted, in arrival order.

        Raises RateLimitExceeded at once if that would take longer than `timeout`, or forever.
        """
        patience = MAX_SPAN if timeout is None else _patience(timeout)
        while True:
            decision = decide((self._claim(key, cost, rate, patience),))
            if not decision._flags & (REFUSED | RESERVED):
                return decision
            patience = _patience_left(decision, patience)
            if not decision:
                self.store.clock.sleep(*_pause(decision))
            elif wait_turn(decision):
                return decision

    async def athrottle(
        self, key: str, cost: int = 1, *, rate: str | None = None, timeout: Duration | None = None
    ) -> Decision:
        patience = MAX_SPAN if timeout is None else _patience(timeout)
        while True:
            claims = (self._claim(key, cost, rate, patience),)
            decision = await adecide(claims) if self._backend.store.remote else decide(claims)
            if not decision._flags & (REFUSED | RESERVED) and not tails:
                return decision
            patience = _patience_left(decision, patience)
            if not decision:
                await self.store.clock.asleep(*_pause(decision))
            elif await await_turn(decision):
                return decision

    def paced(
        self,
        key: str | Callable[..., str] = "",
        cost: int | Callable[..., int] = 1,
        *,
        rate: str | None = None,
        timeout: Duration | None = None,
    ) -> Paced:
        """Return `throttle` as a decorator and as a `with` or `async with` block.

        On a decorator, `key` and `cost` may be functions of the call's arguments.
        """
        return Paced(self, key, cost, rate, timeout)

    def refund(self, decision: Decision) -> None:
        """Undo one admitted hit, once. Does nothing if its window has ended."""
        give_back(decision)

    async def arefund(self, decision: Decision) -> None:
        await agive_back(decision)

    def adjust(self, key: str, by: int, *, rate: str | None = None) -> None:
        """Add a penalty (positive, may go into debt) or a reward (negative, never past full)."""
        self._backend.run(self._adjustment(key, by, rate))

    async def aadjust(self, key: str, by: int, *, rate: str | None = None) -> None:
        await self._backend.arun(self._adjustment(key, by, rate))

    def block(self, key: str, duration: Duration) -> None:
        """Refuse `key` for a time. A longer block that is running stays."""
        self._backend.run(Block((self._name, check_key(key)), parse_duration(duration)))

    async def ablock(self, key: str, duration: Duration) -> None:
        await self._backend.arun(Block((self._name, check_key(key)), parse_duration(duration)))

    def reset(self, key: str) -> None:
        """Forget the usage of `key`, and its block."""
        self._backend.run(Forget((self._name, check_key(key))))

    async def areset(self, key: str) -> None:
        await self._backend.arun(Forget((self._name, check_key(key))))

    def plan(self, rate: str | None = None) -> Plan:
        """Return the settings at `rate`, for the layers that are built on a limiter."""
        if rate is None:
            return self._plan
        plan = self._plans.get(rate) if isinstance(rate, str) else None
        if plan is None:
            plan = self._new_plan(parse_rates(rate, self._algorithm))
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            self._plans[rate] = plan
        return plan

    def __repr__(self) -> str:
        return f"Limiter({self._name!r}, {'; '.join(map(str, self._rates))!r})"

    def _make_plans(self) -> None:
        self._plan = self._new_plan(self._rates)
        self._plans = {}

    def _new_plan(self, rates: tuple[Rate, ...]) -> Plan:
        return Plan(self._name, rates, self._backend, self._block, self._shadow)

    def _claim(self, key: str, cost: int, rate: str | None, patience: int = 0) -> PlanClaim:
        plan = self._plan if rate is None else self.plan(rate)
        if type(key) is not str or type(cost) is not int or cost < 0:
            check_key(key)
            check_cost(cost)
        return plan, key, cost, 0 if self._shadow else patience

    def _adjustment(self, key: str, by: int, rate: str | None) -> Adjust:
        if not isinstance(by, int) or isinstance(by, bool):
            raise ValueError(f"an adjustment must be a whole number, not {by!r}")
        return Adjust(self.plan(rate), check_key(key), max(-MAX_COUNT, min(by, MAX_COUNT)))


Hit = tuple[Limiter, str] | tuple[Limiter, str, int]


def hit_all(*hits: Hit) -> Decision:
    """Hit several limiters on one store, so that all are charged or none is."""
    return decide(_claims(hits))


async def ahit_all(*hits: Hit) -> Decision:
    return await adecide(_claims(hits))


def _claims(hits: Sequence[Hit]) -> list[PlanClaim]:
    claims: dict[tuple[str, str], PlanClaim] = {}
    for hit in hits:
        if not (
            isinstance(hit, (tuple, list)) and 1 < len(hit) < 4 and isinstance(hit[0], Limiter)
        ):
            raise TypeError("hit_all takes (limiter, key) and (limiter, key, cost) tuples")
        limiter, first = hit[0], hits[0][0]
        claim = plan, key, cost, _ = limiter._claim(hit[1], hit[2] if len(hit) == 3 else 1, None)
        if limiter._backend.store is not first._backend.store:
            raise ConfigError(
                f"hit_all needs one store, but {first.name!r} and {limiter.name!r} have different "
                "ones; give them the same URL or the same open_store() result"
            )
        if earlier := claims.get((plan.name, key)):
            if earlier[0].rates is not plan.rates:
                raise ConfigError(f"two limiters in hit_all are named {plan.name!r}; rename one")
            claim = plan, key, earlier[2] + cost, 0
        claims[plan.name, key] = claim
    if not claims:
        raise TypeError("hit_all needs at least one (limiter, key)")
    if not hits[0][0]._backend.store.remote:
        return list(claims.values())
    return sorted(claims.values(), key=lambda claim: claim[0].outage_rank)


def _peeked(claim: PlanClaim, read: tuple[bytes, int], mode: Mode) -> Decision:
    plan, key, cost, _ = claim
    record, now = read
    wait = weigh(plan, record, now, cost, 0, 0)[0]
    flags = refusal_flags(plan) if wait else UNCHARGED
    return make_decision(plan, key, cost, (wait, record, now, record), flags | mode)


def _patience(timeout: Duration) -> int:
    return MAX_SPAN if timeout == math.inf else parse_duration(timeout, "timeout", zero=True)


def _patience_left(decision: Decision, patience: int) -> int:
    """Take this decision's wait from `patience`. Only a busy store's refusal is worth a retry."""
    if decision._flags & REFUSED and not (
        decision._flags & BUSY and decision._outcome[0] <= patience
    ):
        raise RateLimitExceeded(decision)
    return max(patience - decision._outcome[0], 0)


def _pause(decision: Decision) -> tuple[int, int]:
    wait, _, now, _ = decision._outcome
    return now, now + wait
