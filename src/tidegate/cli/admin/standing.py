"""How one record stands: whether its client's next request passes, and why not."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tidegate.addresses.keys import NESTED, PREFLIGHT
from tidegate.algorithms import admission, leases
from tidegate.algorithms.admission import NEVER, Terms, weigh
from tidegate.algorithms.corrections import BOOKKEEPING
from tidegate.algorithms.cycles import Cycle
from tidegate.algorithms.record import Fields, dump, expiry, meter_of
from tidegate.cli.wording import rate_text, timestamp
from tidegate.controls.heartbeat import RULE
from tidegate.core.decision import SHORT_WAIT
from tidegate.core.outline import BY_FUNCTION, Outline
from tidegate.login.status import LoginStatus
from tidegate.rates.overrides import parse_override
from tidegate.rates.parsing import parse_rates, rate_of
from tidegate.runtime.clock import SECOND


@dataclass
class Count:
    what: str
    used: int
    remaining: int | None = None
    reset_after: float | None = None


@dataclass
class Standing:
    """What `status` prints under --json."""

    key: str
    recorded: bool
    shadow: bool = False
    allowed: bool | None = True
    reason: str | None = None
    retry_after: float | None = 0.0
    until: str | None = None
    usage: list[Count] = field(default_factory=list)
    blocked_for: float = 0.0
    override: str | None = None
    depends_on_plan: bool = False
    """Whether the next request may bring other rates than those that this was worked out from."""

    def refuse(self, reason: str, now: int, wait: int, by_plan: bool = False) -> None:
        self.allowed = True if self.shadow else None if by_plan else False
        self.reason, self.depends_on_plan = reason, by_plan
        self.retry_after = wait / SECOND if wait < NEVER else None
        self.until = timestamp(math.ceil((now + wait) / SECOND)) if wait < NEVER else None

    def severity(self) -> tuple[bool, float, bool]:
        wait = math.inf if self.retry_after is None else self.retry_after
        return self.allowed is False, wait, self.recorded


def limit_standing(
    outline: Outline, key: str, fields: Fields, now: int, override: str | None, for_all: bool
) -> Standing:
    """Judge the record of a rule, a limiter or a concurrency limiter."""
    standing = Standing(key, bool(fields.keys() - BOOKKEEPING), outline.shadow, override=override)
    has_plans = outline.rate == BY_FUNCTION
    stated = parse_rates(outline.rate, outline.algorithm) if outline.rate and not has_plans else ()
    written = tuple(rate_of(meter) for each in fields.values() if (meter := meter_of(each)))
    # Any call of a limiter may bring its own rate, and preflights have more than their rule's.
    preflight = key.removeprefix(NESTED).startswith(PREFLIGHT)
    rates = stated if stated and outline.kind == RULE and not preflight else written or stated
    # A record keeps an earlier plan's rates, and does not say which were used last.
    unstated = {rate.meter.label for rate in rates} - {rate.meter.label for rate in stated}
    by_plan = (has_plans or len(unstated) > (0 if stated else 1)) and not (override or preflight)
    if override:
        rates = parse_override(override, outline.algorithm, rates, for_all and has_plans)

    record, spent = dump(fields), []
    figures, blocked = admission.usage(tuple(rate.meter for rate in rates), record, now)
    timed = tuple(rate.meter for rate in rates if not isinstance(rate.meter, Cycle))
    wait = weigh(Terms("", timed), record, now, outline.cost, 0, ()).wait if timed else 0
    for rate, (used, left, reset) in zip(rates, figures, strict=True):
        meter, label = rate.meter, "unlimited" if rate.unlimited else rate_text(rate.meter)
        if isinstance(meter, Cycle) and not meter.tag:
            # A record holds when a cycle ends, but not the calendar that gave that end.
            reset = expiry(fields[meter.family]) - now
        standing.usage.append(Count(label, used, None if rate.unlimited else left, reset / SECOND))
        if left < outline.cost:
            spent.append(label)
            wait = max(wait, 0 if meter in timed else reset)
    in_flight, free = leases.in_use(fields, now), None
    if isinstance(outline.slots, int):
        free = max(outline.slots - in_flight, 0)
    if in_flight or free is not None:
        standing.usage.append(Count("in flight", in_flight, free))

    standing.blocked_for, standing.depends_on_plan = blocked / SECOND, by_plan
    if blocked:
        standing.refuse("blocked", now, blocked if by_plan else max(wait, blocked))
    elif wait:
        why = f"over the limit of {' and '.join(spent)}" if spent else "others are queued ahead"
        standing.refuse(why, now, wait, by_plan)
    elif free == 0:
        standing.refuse("all slots are in use", now, SHORT_WAIT)
    return standing


def login_standing(key: str, status: LoginStatus) -> Standing:
    counts = (
        Count("failures of this user", status.failures),
        Count("failures toward per_account", status.account_failures),
        Count("failures toward per_address", status.address_failures),
        Count("addresses where this user is blocked", status.blocked_addresses),
    )
    usage = [count for count in counts if count.used]
    standing = Standing(key, bool(usage) or status.remembered or not status, usage=usage)
    if status.until is not None:
        wait = round(status.retry_after * SECOND)
        standing.refuse(str(status).partition(": ")[2], round(status.until * SECOND) - wait, wait)
    return standing
