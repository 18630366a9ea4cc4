"""The answer to a hit."""

from __future__ import annotations

import math

from tidegate.algorithms.admission import NEVER, standing
from tidegate.algorithms.meter import SECOND
from tidegate.algorithms.operations import Outcome
from tidegate.core.outage import BUSY, DEGRADED, UNAVAILABLE
from tidegate.core.plan import Plan
from tidegate.core.rates import Rate

# These flags join those of the outage policy.
REFUSED = 8
SHADOWED = 16
UNCHARGED = 32
"""There is nothing to refund: a peek, a refusal, or a hit that was refunded already."""
JOINT = 64
RESERVED = 128
"""Charged at a future time, which the caller has to wait for."""

_NO_RECORD = UNAVAILABLE | BUSY


class Decision:
    """Truthy when allowed. With several rates, it speaks for the one that binds.

    It keeps the record as the store left it, and works figures out only when they are read.
    """

    __slots__ = ("_cost", "_figures", "_flags", "_key", "_outcome", "_parts", "_plan")
    _plan: Plan
    _key: str
    _cost: int
    _outcome: Outcome
    _flags: int
    _figures: tuple[Rate, int, int] | None
    _parts: tuple[Decision, ...]

    def __bool__(self) -> bool:
        return not self._flags & REFUSED

    @property
    def allowed(self) -> bool:
        return not self._flags & REFUSED

    @property
    def name(self) -> str:
        return self._plan.name

    @property
    def limit(self) -> int:
        """The most that can be spent at once: a rate's number, or its burst if it has one."""
        return self.rate.burst

    @property
    def remaining(self) -> int:
        """The largest cost that would pass now."""
        return (self._figures or figures(self))[1]

    @property
    def retry_after(self) -> float:
        """Seconds until the same hit passes: 0 when allowed, and infinity if it never can."""
        if not self._flags & REFUSED:
            return 0.0
        wait = self._outcome[0]
        return math.inf if wait >= NEVER else wait / SECOND

    @property
    def reset_after(self) -> float:
        """Seconds until the allowance is whole."""
        return (self._figures or figures(self))[2] / SECOND

    @property
    def degraded(self) -> bool:
        """Whether it was decided without the store."""
        return bool(self._flags & DEGRADED)

    @property
    def unavailable(self) -> bool:
        """Whether it was refused because the store is down, under on_outage="deny"."""
        return bool(self._flags & UNAVAILABLE and self._flags & REFUSED)

    @property
    def would_refuse(self) -> bool:
        """Whether it was refused, or would have been but for shadow mode."""
        return any(part._flags & (REFUSED | SHADOWED) for part in self.parts)

    @property
    def waited(self) -> float:
        """Seconds for which the hit was queued before it was admitted."""
        return delay(self) / SECOND

    @property
    def rate(self) -> Rate:
        """The rate that binds."""
        rates = self._plan.rates
        return rates[0] if len(rates) == 1 else figures(self)[0]

    @property
    def rates(self) -> tuple[Rate, ...]:
        return self._plan.rates

    @property
    def parts(self) -> tuple[Decision, ...]:
        """Each limiter's own decision, where several were decided together."""
        return self._parts if self._flags & JOINT else (self,)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has the figures, but not the key or the store, so it cannot be refunded."""
        if self._flags & JOINT:
            return join, (list(self._parts),)
        return make_decision, (self._plan, "", self._cost, self._outcome, self._flags | UNCHARGED)

    def __copy__(self) -> Decision:
        return self

    def __repr__(self) -> str:
        return (
            f"Decision(allowed={self.allowed}, name={self.name!r}, limit={self.limit}, "
            f"remaining={self.remaining}, retry_after={self.retry_after}, "
            f"reset_after={self.reset_after}, degraded={self.degraded})"
        )


def make_decision(plan: Plan, key: str, cost: int, outcome: Outcome, flags: int) -> Decision:
    decision = Decision()
    decision._plan = plan
    decision._key = key
    decision._cost = cost
    decision._outcome = outcome
    decision._flags = flags
    decision._figures = None
    return decision


def join(parts: list[Decision]) -> Decision:
    """Speak for the part that binds: the longest wait on a refusal, or else the least left."""
    if len(parts) == 1:
        return parts[0]
    binding, tightest = parts[0], None
    for part in parts:
        if part._flags & REFUSED:
            slack = -1, -part._outcome[0], 0
        else:
            _, left, reset = figures(part)
            # A limit in shadow holds nobody back, so it binds only where there is no other.
            slack = part._plan.shadow, left, -reset
        if tightest is None or slack < tightest:
            binding, tightest = part, slack
    joint = make_decision(
        binding._plan, binding._key, binding._cost, binding._outcome, binding._flags | JOINT
    )
    joint._figures = binding._figures
    joint._parts = tuple(parts)
    return joint


def figures(decision: Decision) -> tuple[Rate, int, int]:
    """Return the binding rate, what it has left, and the microseconds until it is whole."""
    if decision._figures:
        return decision._figures
    plan = decision._plan
    wait, record, now, _ = decision._outcome
    flags = decision._flags
    if flags & RESERVED:
        now += wait
    index, meters = 0, plan.meters
    if flags & _NO_RECORD:
        left, reset = 0, wait
    elif len(meters) == 1 and wait < NEVER and meters[0].wrote(record):
        left, reset = meters[0].status(record, now)
    else:
        refused_cost = decision._cost if flags & (REFUSED | SHADOWED) else 0
        index, left, reset = standing(meters, record, now, refused_cost)
    found = decision._figures = plan.rates[index], left, reset
    return found


def delay(decision: Decision) -> int:
    """Return the microseconds from the decision until its reservation is due."""
    if decision._flags & JOINT:
        return max(map(delay, decision._parts))
    return decision._outcome[0] if decision._flags & RESERVED else 0
