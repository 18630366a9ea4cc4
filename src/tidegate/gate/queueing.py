# Compiled by mypyc.
"""Holding a request back: for its turn at a rate, or for a slot."""

from __future__ import annotations

from typing import Any, Final

from tidegate.algorithms.admission import Claim
from tidegate.concurrency.auto import AutoSlot
from tidegate.concurrency.slot import Slot
from tidegate.core.decide import adecide, decide
from tidegate.core.decision import Decision, join
from tidegate.core.refunds import give_back, settle_soon
from tidegate.core.waiting.order import Caller
from tidegate.core.waiting.turns import take_turn, try_now
from tidegate.gate.claims import SlotClaim, pace
from tidegate.gate.leaving import unless_left
from tidegate.gate.source import Source
from tidegate.gate.ticket import release
from tidegate.runtime.io import IO

Callers = dict[str, Caller]
_ANYONE: Final = Caller()


async def decide_in_turn(
    io: IO, source: Source, native: Any, claims: list[Claim], callers: Callers
) -> Decision | None:
    """Decide, waiting as long as the claims allow. None, and no charge, if the client leaves."""
    decision = await try_now(io, claims)
    if decision is None:
        decision = await unless_left(io, source, native, _take_turns(io, claims, callers))
        if decision and source.has_left(native):
            await give_back(io, decision)
            return None
    return decision


async def _take_turns(io: IO, claims: list[Claim], callers: Callers) -> Decision:
    """Charge those that cannot wait, and then wait for each other rate, the slowest first."""
    parts: list[Decision] = []
    try:
        if at_once := [claim for claim in claims if not claim.patience]:
            decision = await io.call(decide, adecide, at_once)
            if not decision:
                return decision
            parts += decision.parts
        for claim in sorted((each for each in claims if each.patience), key=pace):
            claim.patience = max(claim.patience - sum(part.due_in() for part in parts), 0)
            part = None if len(claims) == 1 else await try_now(io, [claim])
            if part is None:
                part = await take_turn(io, claim, callers[claim.terms.name])
            if not part:
                return part
            parts.append(part)
        names = [claim.terms.name for claim in claims]
        decision, parts = join(sorted(parts, key=lambda part: names.index(part.name))), []
        return decision
    finally:
        for part in parts:
            settle_soon(part, 0)


async def take_slots(
    io: IO,
    source: Source,
    native: Any,
    claims: list[SlotClaim],
    charged: Decision | None,
    callers: Callers,
) -> list[Slot] | Decision | None:
    """Return a slot for each claim, or else give `charged` back and return the refusal.

    None says that the client left.
    """
    taken: list[Slot] = []
    waited = 0 if charged is None else charged.due_in()
    ending: Decision | BaseException | None = None
    if len(claims) > 1:
        # The smallest cap first, or those who wait for their own would sit on slots that all share.
        claims.sort()
    try:
        for cap, name, bound, key in claims:
            assert bound.slots is not None
            patience, caller = max(bound.max_wait - waited, 0), callers.get(name, _ANYONE)
            if bound.auto is None:
                limit = cap if callable(bound.rule.concurrency) else None
                slot = bound.slots.slot_for(key, limit, patience, caller)
            else:
                slot = AutoSlot(bound.slots.plan, key, patience, caller, bound.auto)
            taken.append(slot)
            taking = slot.take(io)
            took = await (unless_left(io, source, native, taking) if patience else taking)
            if took is None or (took and source.has_left(native)):
                break
            if not slot:
                ending = slot.decision
                break
            waited += took
        else:
            return taken
    except BaseException as error:  # compiled code cannot await in `finally`
        ending = error
    await release(io, taken)
    if charged is not None:
        await give_back(io, charged)
    if isinstance(ending, BaseException):
        raise ending
    return ending
