# Compiled by mypyc.
"""Waiting for a rate.

A line holds one place in the store's queue, so that processes take turns and a killed one leaves
little behind. The place is not any one waiter's: once it is due, it goes to whoever is first then.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Final, final

from tidegate.algorithms.admission import Claim, Outcome, Terms, weigh
from tidegate.algorithms.buckets import LeakyBucket, TokenBucket
from tidegate.algorithms.meter import MAX_SPAN
from tidegate.algorithms.operations import Admit
from tidegate.algorithms.record import BLOCK, QUEUE, load
from tidegate.core.decide import (
    conclude,
    has_orders,
    obey,
    plan_in_force,
    plan_of,
    strictest_failover,
)
from tidegate.core.decision import Decision
from tidegate.core.refunds import settle_soon
from tidegate.core.waiting.order import Caller
from tidegate.core.waiting.queue import Name, Waiter, guard, lines
from tidegate.errors import StoreError
from tidegate.failover.flags import BUSY, RESERVED, UNAVAILABLE
from tidegate.runtime.clock import SECOND
from tidegate.runtime.io import IO

_LEAST_LAG: Final = SECOND // 1000
_GRAIN: Final = SECOND // 50
"""Waiters who are due this close together share a place, unless they have to be evenly spaced."""
_MOST_AHEAD: Final = SECOND // 4
"""A place for several waiters is booked no further off than this."""


def line_for(claim: Claim) -> Name:
    return claim.terms.name, (plan_of(claim).failover.store, claim.key)


def has_company(claim: Claim) -> bool:
    """Return whether others in this process wait for what `claim` needs."""
    return bool(lines) and 0 < claim.cost <= claim.terms.capacity and line_for(claim) in lines


def without_waiting(claim: Claim) -> Claim:
    """Return a claim that passes now or not at all. If `claim` may wait, it starts no block."""
    plan = plan_of(claim)
    if claim.patience and plan.failover.store.exact:  # any other store says that it cannot queue
        return Claim(plan.without_blocks or plan, claim.key, claim.cost)
    return claim


async def try_now(io: IO, claims: list[Claim]) -> Decision | None:
    """Decide, unless a claim has to wait and can."""
    failover = strictest_failover(claims)
    if has_orders(failover) and (denied := await obey(io, claims)) is not None:
        return denied
    behind = _is_behind(claims)
    if behind and len(claims) == 1:
        return None
    admit = Admit([without_waiting(each) for each in claims], behind)
    verdict, mode = (
        await failover.admit(io, admit) if failover.remote else failover.admit_now(admit)
    )
    if verdict[0]:
        if not (behind or _is_behind(claims)):
            return conclude(claims, verdict, mode)
        # Across a network, it can be admitted just after an earlier call was told to wait.
        for claim, outcome in zip(claims, verdict[1], strict=True):
            if not (behind or outcome.wait):
                settle_soon(Decision(claim, outcome, mode), 0)
        return None
    late = [c.terms for c, found in zip(claims, verdict[1], strict=True) if found.wait > c.patience]
    if mode & UNAVAILABLE or any(not (terms.shadow or terms.blocks) for terms in late):
        return conclude(claims, verdict, mode)
    return None


def _is_behind(claims: list[Claim]) -> bool:
    return bool(lines) and any(each.patience and has_company(each) for each in claims)


async def take_turn(io: IO, claim: Claim, caller: Caller) -> Decision:
    """Wait in line for a claim that `try_now` left open. Returns its admission or refusal."""
    failover = plan_of(claim).failover
    waiter = Waiter(io, failover.store.clock, caller, claim.patience)
    waiter.item = claim
    waiter.join(line_for(claim), claim.cost)
    with guard.lock:
        booking = _booking_of(waiter)
        wait = booking.foresee(waiter, claim) if claim.patience < MAX_SPAN else 0
    in_time, interrupted = wait <= claim.patience, True
    try:
        while in_time and await waiter.turn():
            booking = _booking_of(waiter)
            if booking.place is None:
                if (refusal := await booking.book(waiter, claim)) is not None:
                    return refusal
            elif not await booking.approach(waiter, claim, booking.place):
                break
        interrupted = False
    finally:
        if waiter.leave():
            _booking_of(waiter).close(0)
        if waiter.served and interrupted:
            settle_soon(waiter.item, 0)
    if waiter.served:
        given: Decision = waiter.item
        return conclude([given.claim], (True, [given.outcome]), given.flags)
    # The store tells the figures of a refusal, and starts its block.
    claim.patience, peek = 0, not claim.terms.blocks
    (admitted, outcomes), mode = await failover.admit(io, Admit([claim], peek))
    if peek:
        admitted, outcomes[0].wait = False, max(outcomes[0].wait, wait, 1)
    return conclude([claim], (admitted, outcomes), mode)


def least_wait(terms: Terms, queued: int, cost: int, at_hand: int) -> int:
    """Estimate how long a `queued` cost takes to pass, of which the last call has `cost`.

    `at_hand` is what a lone token bucket holds.
    """
    longest = 0
    for meter in terms.meters:
        limit = max(meter.limit, 1)
        if isinstance(meter, LeakyBucket):
            units = queued - cost
        elif isinstance(meter, TokenBucket):
            units = queued - (at_hand if len(terms.meters) == 1 else meter.capacity)
        else:
            units = (queued - 1) // limit * limit
        longest = max(longest, units * meter.period // limit)
    return longest


@final
class _Booking:
    """A line's place in the store's queue. Only the lead changes it."""

    def __init__(self) -> None:
        self.place: Decision | None = None
        self.booker: Waiter | None = None
        """The lead that is content to wait for it."""
        self.due = 0
        """When the latest place is due, as waiters tell the time."""
        self.lag = _LEAST_LAG
        """How long it takes from one place's time until the next is booked."""

    def foresee(self, waiter: Waiter, claim: Claim) -> int:
        """Estimate a newcomer's wait from the cost that is queued before it."""
        order = waiter.line.order
        first = order.first()
        if first is None or first is waiter or not waiter.waiting:
            return 0
        wait = least_wait(claim.terms, order.cost_up_to(waiter), claim.cost, first.cost)
        return max(self.due - waiter.now(), 0) + wait

    async def book(self, waiter: Waiter, claim: Claim) -> Decision | None:
        """Ask the store for a place. Returns the refusal, if the lead cannot have one in time."""
        plan = await plan_in_force(waiter.io, claim)
        # One waiter for each round trip or turn of the loop could not keep up with a high rate.
        evenly = any(isinstance(each, LeakyBucket) for each in plan.meters)
        span = max(2 * self.lag, 0 if evenly else _GRAIN)
        accrued = max([each.limit * span // each.period for each in plan.meters])
        amount = min(accrued, waiter.line.order.cost, plan.capacity)
        claim.patience = waiter.patience()
        tries = [Claim(plan, claim.key, claim.cost, claim.patience)]
        if amount > claim.cost:
            patience = min(claim.patience, _MOST_AHEAD)
            tries.insert(0, Claim(plan.without_blocks or plan, claim.key, amount, patience))
        for asked in tries:
            (admitted, outcomes), mode = await plan.failover.admit(waiter.io, Admit([asked]))
            if admitted:
                now, asked.terms = waiter.now(), plan
                # A single stall is no reason to let more leave together.
                lag = min(now - self.due, 2 * self.lag, _MOST_AHEAD // 2)
                self.lag = max(lag, self.lag * 7 // 8, _LEAST_LAG)
                self.place = Decision(asked, outcomes[0], mode | RESERVED)
                self.due, self.booker = now + outcomes[0].wait, waiter
                return None
        if mode & BUSY and outcomes[0].wait <= claim.patience:
            await waiter.rest(outcomes[0].wait)
            return None
        return conclude([claim], (False, outcomes), mode)

    async def approach(self, waiter: Waiter, claim: Claim, place: Decision) -> bool:
        """Sleep until the place is due, or hand it out. Returns False if it is too far off."""
        booked = place.outcome
        if self.due <= waiter.now():
            # The key may have been blocked since, unless that was only a moment ago.
            record = await _look(waiter.io, place) if booked.wait > 2 * _GRAIN else b""
            blocked = BLOCK in record and BLOCK in load(record, booked.now + booked.wait)
            self.close(0 if blocked else self._hand_out(waiter, place))
        elif self.booker is waiter:
            await waiter.rest(self.due - waiter.now())
            if self.due - waiter.now() > _GRAIN:
                self.booker = None
        elif await _is_outdated(waiter.io, place, claim):
            self.close(0)
        else:
            self.booker = waiter
            return self.due - waiter.now() <= waiter.patience()
        return True

    def close(self, used: int) -> None:
        """Give back what was not used of the place."""
        place, self.place, self.booker = self.place, None, None
        if place is not None and used < place.cost:
            settle_soon(place, used)

    def _hand_out(self, lead: Waiter, place: Decision) -> int:
        """Give each waiter whom the place covers a decision of its own. Returns their cost."""
        line, booked, used = lead.line, place.outcome, 0
        at, record = booked.now + booked.wait, booked.spared
        with guard.lock:
            while (first := line.order.first()) is not None and _fits(first.item, place, used):
                own = booked
                if first.cost < place.cost:
                    own = weigh(place.plan, record, at, first.cost, MAX_SPAN, ())
                used, record, waited = used + first.cost, own.record, max(self.due - first.since, 0)
                first.item = Decision(
                    Claim(place.plan, place.key, first.cost, MAX_SPAN),
                    Outcome(waited, record, at - waited, own.spared),
                    place.flags if waited else place.flags & ~RESERVED,
                )
                line.serve(first)
        return used


def _booking_of(waiter: Waiter) -> _Booking:
    booking: _Booking = waiter.line.state or _Booking()
    waiter.line.state = booking
    return booking


def _fits(claim: Claim, place: Decision, used: int) -> bool:
    mine, its = plan_of(claim), place.plan
    same_rate = (mine.replaces or mine).meters == (its.replaces or its).meters
    return same_rate and used + claim.cost <= place.cost


async def _is_outdated(io: IO, place: Decision, claim: Claim) -> bool:
    """Return whether the rate has changed, the key was reset, or a cheaper call may go sooner."""
    record = await _look(io, place)
    # A store takes back only the last place in its queue.
    cheaper = claim.cost < place.cost and record == place.outcome.record
    return (
        cheaper or QUEUE not in record or (await plan_in_force(io, claim)).rates != place.plan.rates
    )


async def _look(io: IO, place: Decision) -> bytes:
    """Return the record of the place's key as it is now, or as it was if the store fails."""
    with suppress(StoreError):
        peek = Admit([Claim(place.plan, place.key, 0)], True)
        (_, outcomes), mode = await place.plan.failover.admit(io, peek)
        if not mode & (BUSY | UNAVAILABLE):
            return outcomes[0].record
    return place.outcome.record
