# Compiled by mypyc.
"""Rules that count by the response: charge first, then keep the charge or give it back.

Charges that were kept are counted a second time, in a mark of the same record. A refusal starts
a block only if those alone would have caused it, so requests in flight never lock anyone out.

This is the only module of the gate that makes operations or decisions of its own.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Final

from tidegate.algorithms.admission import Outcome, start_block, weigh
from tidegate.algorithms.corrections import Charge
from tidegate.algorithms.operations import Edit
from tidegate.algorithms.record import (
    BLOCK,
    LIMITED,
    MARK,
    Fields,
    dump,
    expiry,
    load,
    mark,
    read_mark,
)
from tidegate.core.decision import Decision, join
from tidegate.core.refunds import give_back
from tidegate.errors import StoreError
from tidegate.failover.flags import BUSY, REFUSED, SHADOWED, UNAVAILABLE, UNCHARGED
from tidegate.gate.matching import BoundRule
from tidegate.rates.parsing import parse_blocks
from tidegate.runtime.io import IO

_SETTLED: Final = MARK + b"settled"


def on_trial(rules: dict[str, BoundRule], decision: Decision) -> list[tuple[BoundRule, Decision]]:
    """Return the parts of `decision` that the response will keep or refund."""
    return [
        (rules[part.name], part)
        for part in decision.joined or [decision]
        if part.name in rules and part.cost and not part.flags & UNCHARGED
    ]


async def settle(
    io: IO, charges: list[tuple[BoundRule, Decision]], status: int | None, decision: Decision
) -> Decision:
    """Keep or refund by `status`, and return the request's decision as it then stands.

    With None, no response came, and leaving earns no refund.
    """
    for bound, part in charges:
        rule = bound.rule
        try:
            if status is None or not rule.counts or rule.counts(status):
                if rule.block is not None:
                    await part.plan.failover.ask(io, _keep(part))
            elif not part.flags & UNCHARGED:  # or the app has settled it, and knows best
                await give_back(io, part)
                parts = decision.joined or [decision]
                decision = join([_refunded(each) if each is part else each for each in parts])
        except StoreError:
            pass  # the response is on its way, and a store that is down must not spoil it
    return decision


async def start_blocks(io: IO, rules: dict[str, BoundRule], decision: Decision) -> Decision:
    """Block the keys whose kept charges alone refuse them, and return the refusal as it stands."""
    parts = list(decision.parts)
    for index, part in enumerate(parts):
        block = rules[part.name].rule.block if part.name in rules else None
        if block is not None and _may_start_block(part):
            with suppress(StoreError):
                change = _blocking(part, parse_blocks(block))
                parts[index] = (await part.plan.failover.read(io, change))[0]
    return join(parts)


def _keep(part: Decision) -> Edit[None]:
    """Return the change that counts `part` among the settled charges."""
    charge = Charge(part.plan, part.key, part.cost)

    def change(fields: Fields, now: int) -> None:
        settled = charge.rewrite(read_mark(fields, _SETTLED)[1], now) or b""
        fields[_SETTLED] = mark(_SETTLED, expiry(settled), LIMITED // 2, settled)

    return Edit((part.name, part.key), change)


def _may_start_block(part: Decision) -> bool:
    record, now = part.outcome.record, part.outcome.now
    if not part.flags & (REFUSED | SHADOWED) or part.flags & (UNAVAILABLE | BUSY):
        return False
    fields = load(record, now)
    return BLOCK not in fields and _settled_refuse(part, fields, now)


def _blocking(part: Decision, blocks: tuple[int, ...]) -> Edit[Decision]:
    """Return the change that blocks a refused key, and gives the refusal as it then stands."""

    def change(fields: Fields, now: int) -> Decision:
        if BLOCK not in fields and _settled_refuse(part, fields, now):
            start_block(fields, now, blocks)
        wait = max(part.outcome.wait, read_mark(fields, BLOCK)[0] - now)
        record = dump(fields)
        return Decision(part.claim, Outcome(wait, record, now, record), part.flags)

    return Edit((part.name, part.key), change)


def _refunded(part: Decision) -> Decision:
    """Return `part` with the figures that it would have had without its charge."""
    return Decision(part.claim, part.outcome.uncharged(), part.flags | UNCHARGED)


def _settled_refuse(part: Decision, fields: Fields, now: int) -> bool:
    return weigh(part.plan, read_mark(fields, _SETTLED)[1], now, part.cost, 0, ()).wait > 0
