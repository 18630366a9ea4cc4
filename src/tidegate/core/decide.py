# Compiled by mypyc.
"""The path of every decision: from claims, through the store, to a Decision."""

from __future__ import annotations

from tidegate.algorithms.admission import TOO_MANY_PERIODS, Claim, Outcome, Terms
from tidegate.algorithms.operations import Admit, Verdict
from tidegate.core.announce import announce, count_for_top, denial, is_heard
from tidegate.core.decision import Decision, join
from tidegate.core.plans import Plan, Plans
from tidegate.errors import ConfigError
from tidegate.failover.flags import BUSY, REFUSED, RESERVED, SHADOWED, UNAVAILABLE, UNCHARGED, Mode
from tidegate.failover.policy import Failover
from tidegate.rates.parsing import too_many_periods
from tidegate.runtime.io import AWAITING, BLOCKING, IO, run_now


def decide(claims: list[Claim], peek: bool = False) -> Decision:
    """Charge all the claims or none. They have distinct counters in one store.

    If the decision has a `delay`, it is a reservation, and the caller must wait its turn.
    A `peek` has one claim, and charges and announces nothing.
    """
    failover = strictest_failover(claims)
    if failover.controls.is_stale():
        denied = run_now(obey(BLOCKING, claims, peek))
    else:
        denied = apply_orders(failover, claims, peek)
    if denied is not None:
        return denied
    verdict, mode = failover.admit_now(Admit(claims, peek))
    return _peeked(claims[0], verdict[1][0], mode) if peek else conclude(claims, verdict, mode)


async def adecide(claims: list[Claim], peek: bool = False) -> Decision:
    failover = strictest_failover(claims)
    if not failover.remote:
        return decide(claims, peek)
    if has_orders(failover) and (denied := await obey(AWAITING, claims, peek)) is not None:
        return denied
    verdict, mode = await failover.admit(AWAITING, Admit(claims, peek))
    return _peeked(claims[0], verdict[1][0], mode) if peek else conclude(claims, verdict, mode)


def has_orders(failover: Failover) -> bool:
    """Return whether new claims need `obey`, which costs more than asking this."""
    controls = failover.controls
    return controls.is_stale() or controls.has_overrides or controls.denies_keys


async def obey(io: IO, claims: list[Claim], peek: bool = False) -> Decision | None:
    """Give `claims` the plans that operators have put in force. Return any denial of their keys."""
    failover = plan_of(claims[0]).failover
    if failover.controls.is_stale():
        await failover.controls.refresh(io)
    return apply_orders(failover, claims, peek)


def apply_orders(failover: Failover, claims: list[Claim], peek: bool) -> Decision | None:
    """Do as `obey` does, once the controls are known to be fresh."""
    controls, denied = failover.controls, None
    for claim in claims:
        plan = plan_of(claim)
        if controls.has_overrides or plan.replaces is not None:
            # A claim that waits comes here again, and must not be scaled twice.
            claim.terms = _overridden(plan.replaces or plan, claim.key)
        if controls.denies_keys and denied is None and controls.denies_key(plan.space, claim.key):
            denied = denial(failover, plan.space, claim.key, not peek)
    return denied


async def plan_in_force(io: IO, claim: Claim) -> Plan:
    """Give `claim` the plan that a hit would be decided under, for a call that is not a hit."""
    await obey(io, [claim], True)
    return plan_of(claim)


def plan_of(claim: Claim) -> Plan:
    return claim.terms  # type: ignore[return-value]  # the core's terms are all plans


def _overridden(plan: Plan, key: str) -> Plan:
    if plan.family is None:
        return plan
    text, for_all = plan.failover.controls.rate_for(plan.name, key)
    try:
        return plan if text is None else plan.family.overriding(plan, text, for_all)
    except ConfigError:
        return plan  # as when a later release wrote it: the code's own rate stands


def strictest_failover(claims: list[Claim]) -> Failover:
    """Return the failover whose outage policy applies to claims that are decided together."""
    plan = plan_of(claims[0])
    if len(claims) > 1:
        for claim in claims:
            if isinstance(claim.terms, Plan) and claim.terms.leniency < plan.leniency:
                plan = claim.terms
    return plan.failover


def conclude(claims: list[Claim], verdict: Verdict, mode: Mode) -> Decision:
    admitted, outcomes = verdict
    if len(claims) == 1:
        return _decision(claims[0], outcomes[0], admitted, mode)
    return join([_decision(claims[i], outcomes[i], admitted, mode) for i in range(len(claims))])


def _decision(claim: Claim, outcome: Outcome, admitted: bool, mode: Mode) -> Decision:
    refused = outcome.wait > claim.patience or mode & (UNAVAILABLE | BUSY) != 0
    if refused:
        if outcome.wait == TOO_MANY_PERIODS and not claim.terms.shadow:
            raise too_many_periods(claim.terms.name)
        flags = refusal_flags(claim.terms)
    elif not admitted:
        flags = UNCHARGED
    else:
        flags = RESERVED if outcome.wait else 0
    decision = Decision(claim, outcome, flags | mode)
    if refused or (admitted and is_heard(decision.plan)):
        announce(decision)
    elif not admitted:
        # `top` must show the address of a client that another limit refuses.
        count_for_top(decision, True)
    return decision


def hit(plans: Plans, key: object, cost: object, rate: object, peek: bool = False) -> Decision:
    return decide([plans.claim(key, cost, rate)], peek)


def claims_of(hits: tuple[object, ...]) -> list[Claim]:
    """Return the claims of hit_all's arguments. Two hits on one counter become one claim."""
    claims: list[Claim] = []
    first: Plan | None = None
    for given in hits:
        fields = tuple(given) if isinstance(given, list) else given
        if not (isinstance(fields, tuple) and 2 <= len(fields) <= 4):
            raise TypeError(_HIT_FORMS)
        plans = getattr(fields[0], "plans", None)
        if not isinstance(plans, Plans):
            raise TypeError(_HIT_FORMS)
        if first is None:
            first = plans.own
        elif plans.own.failover.store is not first.failover.store:
            raise ConfigError(
                f"hit_all needs one store, but {first.name!r} and {plans.own.name!r} have "
                "different ones; give them the same URL or the same open_store() result"
            )
        cost = fields[2] if len(fields) > 2 else 1
        _add(claims, plans.claim(fields[1], cost, fields[3] if len(fields) > 3 else None))
    if not claims:
        raise TypeError("hit_all needs at least one (limiter, key)")
    return claims


_HIT_FORMS = "hit_all takes (limiter, key), (limiter, key, cost) and (limiter, key, cost, rate)"


def _add(claims: list[Claim], claim: Claim) -> None:
    for earlier in claims:
        if earlier.key == claim.key and earlier.terms.name == claim.terms.name:
            if earlier.terms is not claim.terms:
                raise ConfigError(
                    f"two limiters in hit_all are named {claim.terms.name!r}, or one has two "
                    "rates for one key; rename one, or join the rates with ';'"
                )
            earlier.cost += claim.cost
            return
    claims.append(claim)


def _peeked(claim: Claim, outcome: Outcome, mode: Mode) -> Decision:
    if outcome.wait == TOO_MANY_PERIODS:
        raise too_many_periods(claim.terms.name)
    flags = refusal_flags(claim.terms) if outcome.wait else UNCHARGED
    return Decision(claim, outcome, flags | mode)


def refusal_flags(terms: Terms) -> int:
    return UNCHARGED | (SHADOWED if terms.shadow else REFUSED)
