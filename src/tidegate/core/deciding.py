"""From claims to a decision, and back again for a refund."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from tidegate.algorithms.meter import HORIZON
from tidegate.algorithms.operations import Admit, Outcome, Refund
from tidegate.core.backend import Backend
from tidegate.core.decision import (
    REFUSED,
    RESERVED,
    SHADOWED,
    UNCHARGED,
    Decision,
    join,
    make_decision,
)
from tidegate.core.events import announce, observers
from tidegate.core.outage import BUSY, DEGRADED, UNAVAILABLE, Mode, refund_degraded
from tidegate.core.plan import Plan
from tidegate.stores.forks import ForkSafe

PlanClaim = tuple[Plan, str, int, int]
"""A plan, a key, a cost, and the microseconds to queue for rather than be refused."""

SHORTCUT_ERRORS = (struct.error, AttributeError, IndexError, TypeError, UnicodeError)
"""What a damaged record or an odd key raises in a shortcut. The general path handles both."""

_refunding = ForkSafe()


def check_key(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key must be a str, not {type(key).__name__}; pass str(key)")
    return key


def check_cost(cost: int) -> int:
    if not isinstance(cost, int) or isinstance(cost, bool) or cost < 0:
        raise ValueError(f"a cost must be a whole number, 0 or more, not {cost!r}")
    return cost


def decide(claims: Sequence[PlanClaim]) -> Decision:
    """Charge all the claims or none. They have distinct counters in one store.

    The first claim's outage policy applies. If the decision has `waited` above 0, it is a
    reservation, and the caller must wait its turn.
    """
    if len(claims) == 1 and (decision := _by_shortcut(claims[0])) is not None:
        return decision
    return by_operation(claims)


def by_operation(claims: Sequence[PlanClaim]) -> Decision:
    """Decide without trying the store's shortcut."""
    result, mode = claims[0][0].backend.run(Admit(claims))
    return _conclude(claims, result, mode)


async def adecide(claims: Sequence[PlanClaim]) -> Decision:
    backend = claims[0][0].backend
    if not backend.store.remote:
        return decide(claims)
    # A network store's shortcut does no I/O: it only repeats a refusal that it remembers.
    if len(claims) == 1 and (decision := _by_shortcut(claims[0])) is not None:
        return decision
    result, mode = await backend.arun(Admit(claims))
    return _conclude(claims, result, mode)


def give_back(decision: Decision) -> None:
    """Refund every part of `decision` that is charged and not yet refunded."""
    for backend, refund in refunds(decision):
        backend.run(refund)


async def agive_back(decision: Decision) -> None:
    for backend, refund in refunds(decision):
        await backend.arun(refund)


def refusal_flags(plan: Plan) -> int:
    return UNCHARGED | (SHADOWED if plan.shadow else REFUSED)


def _by_shortcut(claim: PlanClaim) -> Decision | None:
    plan, key, cost, patience = claim
    # The shortcut would start a block where this claim would rather wait.
    if not 0 < cost <= plan.shortcut_cost or (patience and plan.block):
        return None
    try:
        outcome = plan.shortcut(key, cost)
    except SHORTCUT_ERRORS:
        return None
    if outcome is None:
        return None
    wait = outcome[0]
    if wait and not patience < wait < HORIZON:
        return None
    decision = make_decision(plan, key, cost, outcome, refusal_flags(plan) if wait else 0)
    if wait or observers:
        announce(decision)
    return decision


def _conclude(
    claims: Sequence[PlanClaim], result: tuple[bool, list[Outcome]], mode: Mode
) -> Decision:
    admitted, outcomes = result
    parts: list[Decision] = []
    for plan, key, cost, patience in claims:
        outcome = outcomes[len(parts)]
        refused = outcome[0] > patience or (mode and mode & (UNAVAILABLE | BUSY))
        if refused:
            flags = refusal_flags(plan)
        elif not admitted:
            flags = UNCHARGED
        else:
            flags = RESERVED if outcome[0] else 0
        part = make_decision(plan, key, cost, outcome, flags | mode)
        if refused or (observers and admitted):
            announce(part)
        parts.append(part)
    return part if len(parts) == 1 else join(parts)


def refunds(decision: Decision) -> Iterator[tuple[Backend, Refund]]:
    """Mark the parts of `decision` as refunded, and yield what their stores have to run."""
    if not isinstance(decision, Decision):
        raise TypeError(f"refund takes the Decision of a hit, not {type(decision).__name__}")
    for part in decision.parts:
        with _refunding.lock:
            charged = part._cost and not part._flags & UNCHARGED
            part._flags |= UNCHARGED
        if not charged:
            continue
        refund = Refund(part._plan, part._key, part._cost, part._outcome)
        if part._flags & DEGRADED:
            deciding = decision.parts[0]._plan.backend
            refund_degraded(deciding.store, deciding.on_outage, refund)
        else:
            yield part._plan.backend, refund
