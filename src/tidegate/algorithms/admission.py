# Compiled by mypyc.
"""Deciding one claim against one record: every rate, the block and the queue together."""

from __future__ import annotations

from typing import Final, final

from tidegate.algorithms.cycles import Cycle
from tidegate.algorithms.meter import DAY, HORIZON, MAX_COUNT, MAX_SPAN, Meter, Unlimited
from tidegate.algorithms.migrate import count_on, fields_for, queue_mark
from tidegate.algorithms.record import (
    BLOCK,
    BLOCKED,
    DELIVERIES,
    LIMITED,
    MARK,
    QUEUE,
    RECEIPTS,
    RESET,
    Fields,
    dump,
    join,
    load,
    mark,
    meter_of,
    read_mark,
    split,
    usage_ends,
)
from tidegate.algorithms.windows import CalendarWindow
from tidegate.runtime.native import mypyc_attr
from tidegate.runtime.packing import append_one, read_one

NEVER: Final = 2 * HORIZON
"""The wait for a cost that can never fit."""

MOST_PERIODS: Final = 32
TOO_MANY_PERIODS: Final = NEVER + 1
"""The wait for a claim that would bring its key to more than MOST_PERIODS fields of usage."""

OFFENCES: Final = MARK + b"offences"
_PARDON: Final = MARK + b"pardon"
_PLAIN_MARKS: Final = [family + b":" for family in (BLOCK, DELIVERIES, RECEIPTS, OFFENCES, RESET)]
"""The common ones, which leave the usage to be read as it is."""

Figures = tuple[int, int, int]


class Terms:
    """What a limiter holds each of its keys to. `blocks` has a length for each offence."""

    def __init__(
        self,
        name: str,
        meters: tuple[Meter, ...],
        blocks: tuple[int, ...] = (),
        shadow: bool = False,
    ) -> None:
        self.name = name
        self.meters = meters
        self.first = meters[0]
        self.blocks = blocks
        self.shadow = shadow
        self.capacity = min([meter.capacity for meter in meters])
        self.unlimited = isinstance(self.first, Unlimited)
        self.dated = any(isinstance(meter, (CalendarWindow, Cycle)) for meter in meters)
        """Whether a window follows a calendar."""


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Claim:
    """One hit on one key. `patience` is the longest wait to reserve rather than refuse."""

    __slots__ = ("cost", "key", "patience", "terms")

    def __init__(self, terms: Terms, key: str, cost: int, patience: int = 0) -> None:
        self.terms = terms
        self.key = key
        self.cost = cost
        self.patience = patience


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Outcome:
    """A claim's wait, its record afterwards, the store's time, and its record with no charge.

    `figures` is what `standing` would say of the charge or the refusal, if known; else it has -1.
    """

    __slots__ = ("figures", "now", "record", "spared", "wait")

    def __init__(
        self, wait: int, record: bytes, now: int, spared: bytes, figures: Figures = (-1, 0, 0)
    ) -> None:
        self.figures = figures
        self.wait = wait
        self.record = record
        self.now = now
        self.spared = spared

    def uncharged(self) -> Outcome:
        return Outcome(self.wait, self.spared, self.now, self.spared)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outcome) and repr(self) == repr(other)

    def __repr__(self) -> str:
        return f"Outcome({self.wait}, {self.record!r}, {self.now}, {self.spared!r})"


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _Sorted:
    """A record as a plan's meters count it: a field for each of them, and the others."""

    def __init__(self, meters: tuple[Meter, ...], record: bytes, now: int) -> None:
        self.record = record
        """With any usage that was carried over to these meters."""
        self.own = [b""] * len(meters)
        self.others: list[bytes] = []
        self.blocked_until = self.queued_until = 0
        self.is_plain = True
        """Whether it had nothing from another plan, a queue or another clock."""
        for field in split(record):
            if not self._place(meters, field, now):
                self._migrate(meters, now)
                break

    def _place(self, meters: tuple[Meter, ...], field: bytes, now: int) -> bool:
        for index in range(len(meters)):
            if meters[index].ready(field, now):
                self.own[index] = field
                return meters[index].expires(field) < now + HORIZON
        for label in _PLAIN_MARKS:
            if field.startswith(label) and len(field) > len(label) + 8:
                expires = read_one(field, len(label))
                if now < expires < now + HORIZON:
                    self.others.append(field)
                    if label == _PLAIN_MARKS[0]:
                        self.blocked_until = expires
                return True
        return False

    def _migrate(self, meters: tuple[Meter, ...], now: int) -> None:
        fields, self.record = fields_for(meters, self.record, now)
        self.own = [fields.pop(meter.family, b"") for meter in meters]
        self.others = [field for field in fields.values() if field]
        self.blocked_until = read_mark(fields, BLOCK)[0]
        self.queued_until = read_mark(fields, QUEUE)[0]
        self.is_plain = False

    def standing(self, meters: tuple[Meter, ...], now: int, refused_cost: int) -> Figures:
        binding = longest = least = latest = -1
        for index in range(len(meters)):
            meter = meters[index]
            left, reset = meter.status(self.own[index], now)
            wait = 0
            if refused_cost > left and len(meters) > 1:
                too_dear = refused_cost > meter.capacity
                wait = NEVER if too_dear else meter.take(self.own[index], now, refused_cost)[0]
            if wait > longest or (wait == longest and _is_tighter(left, reset, least, latest)):
                binding, longest, least, latest = index, wait, left, reset
        held = max(self.blocked_until, self.queued_until) - now
        return (binding, 0, max(latest, held)) if held > 0 else (binding, least, latest)


def weigh(
    terms: Terms, record: bytes, now: int, cost: int, patience: int, blocks: tuple[int, ...]
) -> Outcome:
    """Work out the wait until `cost` fits, and the record with and without the charge.

    A wait within `patience` is a reservation: the charge is made at that future time, and a queue
    mark keeps later claims behind it. A longer wait is a refusal, and starts one of `blocks`.
    """
    meters = terms.meters
    if terms.unlimited or not cost:
        return _let_through(meters, record, now, cost)
    if cost > terms.capacity:
        record = _blocked(record, now, blocks)[1] if blocks else record
        return Outcome(NEVER, record, now, record)
    # Most records hold one rate and nothing else, and so need no sorting out.
    if len(meters) == 1 and (terms.first.ready(record, now) or not len(record)):
        wait, charged, left, reset = terms.first.take(record, now, cost)
        if not wait:
            return Outcome(0, charged, now, record, (0, left, reset))
        if patience < wait < MAX_SPAN and not blocks:
            return Outcome(wait, record, now, record)

    found = _Sorted(meters, record, now)
    spared = found.record
    if not found.is_plain and is_crowded(meters, load(spared, now)):
        return Outcome(TOO_MANY_PERIODS, record, now, record)
    queued = 0 if terms.capacity == MAX_COUNT else found.queued_until  # or all is lifted
    start = max(now, max(found.blocked_until, queued))
    wait, own, figures = _take_each(meters, found.own, start, cost)
    at = start + wait
    if at - now > patience:
        if not found.blocked_until and blocks:
            found.blocked_until, spared = _blocked(spared, now, blocks)
        wait = max(at, found.blocked_until) - now
        return Outcome(wait, spared, now, spared, found.standing(meters, now, cost))
    if at == now and found.is_plain:
        return Outcome(0, join(found.others + own), now, spared, figures)
    fields = load(join(found.others + _take_each(meters, found.own, at, cost)[1]), now)
    count_on(meters, fields, now, cost)
    if at > now:
        fields[QUEUE] = queue_mark(now, at)
    return Outcome(at - now, dump(fields), now, spared)


def _let_through(meters: tuple[Meter, ...], record: bytes, now: int, cost: int) -> Outcome:
    """Weigh a claim that only a block refuses, as it costs nothing or its plan is unlimited."""
    if not record:
        return Outcome(0, record, now, record)
    fields, spared = fields_for(meters, record, now)
    blocked_until = read_mark(fields, BLOCK)[0]
    if cost and not blocked_until and count_on(meters, fields, now, cost):
        return Outcome(0, dump(fields), now, spared)
    return Outcome(max(blocked_until - now, 0), spared, now, spared)


def _take_each(
    meters: tuple[Meter, ...], own: list[bytes], now: int, cost: int
) -> tuple[int, list[bytes], Figures]:
    """Return the longest wait. If that is 0, the charged fields and their figures follow."""
    longest = binding = least = latest = 0
    charged = []
    for index in range(len(meters)):
        wait, field, left, reset = meters[index].take(own[index], now, cost)
        charged.append(field)
        longest = max(longest, wait)
        if not index or _is_tighter(left, reset, least, latest):
            binding, least, latest = index, left, reset
    return longest, charged, (binding, least, latest)


def _is_tighter(left: int, reset: int, least: int, latest: int) -> bool:
    return left < least or (left == least and reset > latest)


def _blocked(record: bytes, now: int, blocks: tuple[int, ...]) -> tuple[int, bytes]:
    """Start a block unless one is running. Return its end, and the record with it."""
    fields = load(record, now)
    if BLOCK in fields:
        return read_mark(fields, BLOCK)[0], record
    return start_block(fields, now, blocks), dump(fields)


def is_crowded(meters: tuple[Meter, ...], fields: Fields) -> bool:
    """Return whether `meters` would add to a record that has as many periods as it may."""
    if len(fields) + len(meters) <= MOST_PERIODS:
        return False
    added = sum([meter.family not in fields for meter in meters])
    held = sum([meter_of(field) is not None for field in fields.values()])
    return added > 0 and held + added > MOST_PERIODS


def start_block(fields: Fields, now: int, blocks: tuple[int, ...]) -> int:
    """Start the block for a key's next offence, and return its end, or 0 if it is pardoned.

    Offences are forgotten a day after a block ends, or after the longest of `blocks` if longer.
    """
    if _PARDON in fields:
        return 0
    body = read_mark(fields, OFFENCES)[1]
    offences = min(read_one(body, 0), len(blocks) - 1) if len(body) == 8 else 0
    until = now + blocks[offences]
    fields[BLOCK] = mark(BLOCK, until, BLOCKED)
    if len(blocks) > 1:
        forgiven = until + max(DAY, *blocks)
        fields[OFFENCES] = mark(OFFENCES, forgiven, LIMITED, append_one(b"", offences + 1))
    return until


def block(duration: int, fields: Fields, now: int) -> None:
    """Refuse a key for `duration`. A longer block that is running stays."""
    fields[BLOCK] = mark(BLOCK, max(now + duration, read_mark(fields, BLOCK)[0]), BLOCKED)


def unblock(fields: Fields, now: int) -> bool:
    """End a key's block and forget its offences. Return whether it was blocked.

    The usage that it keeps starts no other block before this one would have ended.
    """
    fields.pop(OFFENCES, None)
    if BLOCK in fields:
        fields.pop(QUEUE, None)  # turns were booked from its end
        if until := min(read_mark(fields, BLOCK)[0], usage_ends(fields)):
            fields[_PARDON] = mark(_PARDON, until, LIMITED)
    return fields.pop(BLOCK, None) is not None


def standing(meters: tuple[Meter, ...], record: bytes, now: int, refused_cost: int) -> Figures:
    """Return the index of the meter that binds, what it has left, and its wait until whole.

    `refused_cost` is 0 unless the hit was refused.
    """
    meter = meters[0]
    if len(meters) == 1 and refused_cost <= meter.capacity and meter.ready(record, now):
        left, reset = meter.status(record, now)
        return 0, left, reset
    return _Sorted(meters, record, now).standing(meters, now, refused_cost)


def usage(
    meters: tuple[Meter, ...], record: bytes, now: int
) -> tuple[list[tuple[int, int, int]], int]:
    """Return each meter's usage, remainder and wait until whole; and the wait for any block."""
    found, figures = _Sorted(meters, record, now), []
    for meter, field in zip(meters, found.own, strict=True):
        left, reset = meter.status(field, now)
        figures.append((meter.used(field, now), left, reset))
    return figures, max(found.blocked_until - now, 0)
