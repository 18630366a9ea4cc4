"""How much of each rate a client has used."""

from typing import NamedTuple

from tidegate.algorithms import admission
from tidegate.algorithms.operations import Admit
from tidegate.core.decide import plan_in_force
from tidegate.core.plans import Plans
from tidegate.rates.parsing import Rate
from tidegate.runtime.clock import SECOND
from tidegate.runtime.io import IO


class Usage(NamedTuple):
    """`used` is the true figure: above the limit in debt, and unchanged by a block."""

    rate: Rate
    used: int
    remaining: int
    reset_after: float
    """Seconds until nothing counts any more."""
    blocked_for: float
    degraded: bool = False
    """Whether the store was down, so that these are only this host's figures."""


async def read_usage(io: IO, plans: Plans, key: object, rate: object) -> list[Usage]:
    own = plans.claim(key, 0, rate)
    forms = await plans.own.failover.controls.forms_of(io, plans.own.name, own.key)
    found = [await _usage_of(io, plans.claim(form, 0, rate)) for form in forms]
    return max(found, key=lambda usage: [(each.used, each.blocked_for) for each in usage])


async def _usage_of(io: IO, claim: admission.Claim) -> list[Usage]:
    plan = await plan_in_force(io, claim)
    (_, (found,)), mode = await plan.failover.admit(io, Admit([claim], peek=True))
    figures, blocked = admission.usage(plan.meters, found.record, found.now)
    return [
        Usage(rate, used, left, reset / SECOND, blocked / SECOND, bool(mode))
        for rate, (used, left, reset) in zip(plan.rates, figures, strict=True)
    ]
