"""Deciding one claim against one record: every rate, the block and the queue together."""

from __future__ import annotations

from tidegate.algorithms.meter import HORIZON, Meter
from tidegate.algorithms.record import (
    BLOCK,
    BLOCKED,
    LIMITED,
    QUEUE,
    dump,
    load,
    mark,
    read_mark,
    slot_for,
)

NEVER = 2 * HORIZON
"""The wait for a cost that can never fit."""


class Terms:
    """What a limiter holds each of its keys to."""

    __slots__ = ("block", "capacity", "meters", "name", "shadow")

    def __init__(
        self, name: str, meters: tuple[Meter, ...], block: int = 0, shadow: bool = False
    ) -> None:
        self.name = name
        self.meters = meters
        self.block = block
        self.shadow = shadow
        self.capacity = min(meter.capacity for meter in meters)


def weigh(
    terms: Terms, record: bytes, now: int, cost: int, patience: int, block: int
) -> tuple[int, bytes, bytes]:
    """Return the wait until `cost` fits, the record if it is not charged, and the record if it is.

    A wait within `patience` is a reservation: the charge is made at that future time, and a queue
    mark keeps later claims behind it. A longer wait is a refusal, and starts a block `block` long.
    """
    if cost > terms.capacity:
        return NEVER, record, record
    meters = terms.meters
    if cost and len(meters) == 1:
        meter = meters[0]
        if not record or meter.wrote(record):
            wait, charged = meter.step(record, now, cost)
            if not wait or (patience < wait < HORIZON and not block):
                return wait, record, charged

    slots = load(record, now)
    blocked_until = read_mark(slots, BLOCK)[0] if BLOCK in slots else 0
    if not cost:
        return max(blocked_until - now, 0), record, record
    start = blocked_until or now
    if QUEUE in slots:
        start = max(start, read_mark(slots, QUEUE)[0])

    at = start
    charges = {}
    for meter in meters:
        slot = slot_for(meter, slots, now)
        if slot != slots.get(meter.family, b""):
            # Kept even on a refusal, so that the usage drains at the rate the wait was told by.
            slots[meter.family] = slot
            record = dump(slots)
        wait, charges[meter.family] = meter.step(slot, start, cost)
        if start + wait > at:
            at = start + wait

    if at - now > patience:
        if block and not blocked_until:
            slots[BLOCK] = mark(BLOCK, now + block, BLOCKED)
            record = dump(slots)
            at = max(at, now + block)
        return at - now, record, record
    if at > start:
        for meter in meters:
            charges[meter.family] = meter.step(slots.get(meter.family, b""), at, cost)[1]
    if at > now:
        charges[QUEUE] = mark(QUEUE, at, LIMITED)
    slots.update(charges)
    return at - now, record, dump(slots)


def standing(
    meters: tuple[Meter, ...], record: bytes, now: int, refused_cost: int
) -> tuple[int, int, int]:
    """Return the index of the meter that binds, what it has left, and its wait until whole.

    `refused_cost` is 0 unless the hit was refused.
    """
    slots = load(record, now)
    held = 0
    if BLOCK in slots or QUEUE in slots:
        held = max(read_mark(slots, BLOCK)[0], read_mark(slots, QUEUE)[0]) - now
    ranked = []
    for index, meter in enumerate(meters):
        slot = slot_for(meter, slots, now)
        left, reset = meter.status(slot, now)
        if refused_cost > meter.capacity:
            wait = NEVER
        else:
            wait = meter.step(slot, now, refused_cost)[0] if refused_cost > left else 0
        ranked.append((-wait, left, -reset, index))
    _, left, negated_reset, index = min(ranked)
    return index, 0 if held else left, max(-negated_reset, held)
