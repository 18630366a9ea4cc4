# Compiled by mypyc.
"""Usage that was counted under another plan or another clock, made current."""

from __future__ import annotations

from typing import Final

from tidegate.algorithms.buckets import TokenBucket
from tidegate.algorithms.cycles import Cycle
from tidegate.algorithms.log import Log, SlidingLog
from tidegate.algorithms.meter import MAX_COUNT, MAX_SPAN, Charges, Meter, Unlimited
from tidegate.algorithms.record import (
    LIGHT,
    LIMITED,
    MARK,
    QUEUE,
    Fields,
    dump,
    expiry,
    field_for,
    load,
    mark,
    meter_of,
    read_mark,
    split,
)
from tidegate.algorithms.windows import FixedWindow
from tidegate.runtime.packing import append_one, append_two, read_one, read_two

_CLOCK: Final = MARK + b"clock"
_EMPTIED: Final = MARK + b"emptied"
_MOVED: Final = MARK + b"moved"
_OVER: Final = MARK + b"over"


def fields_for(
    meters: tuple[Meter, ...], record: bytes, now: int, carry: bool = True
) -> tuple[Fields, bytes]:
    """Return a record's live fields as `meters` count them, and the record with any such change.

    The change is kept even on a refusal, so that usage lapses when the caller was told it would.
    Without `carry`, `meters` may not be the client's plan, and so take nothing from other kinds.
    """
    fields = load(record, now)
    if not meters or isinstance(meters[0], Unlimited):
        return fields, record
    found = fields.copy()
    if carry:
        _carry_over(meters, fields, record, now)
    steady = _CLOCK not in fields and QUEUE not in fields
    for meter in meters:
        field = fields.get(meter.family, b"")
        if isinstance(meter, TokenBucket):
            _change_bucket(meter, fields, now)
        if field and not meter.ready(field, now):
            fields[meter.family] = field_for(meter, fields, now)
            steady = False
    if not steady:
        _follow_clock(meters, fields, record, now)
    if fields == found:
        return fields, record
    _note_moves(found, fields)
    return fields, dump(fields)


def has_moved(old: bytes, new: bytes, fields: Fields) -> bool:
    """Return whether the count of the window `old` went into `new`, at a change of calendar."""
    return append_two(b"", expiry(old), expiry(new)) in read_mark(fields, _MOVED)[1]


def keeper_of(meter: Meter, plan: tuple[Meter, ...], fields: Fields) -> Meter:
    """Return `meter`, or the one of another kind or calendar that now has its period's usage."""
    field = fields.get(meter.family, b"")
    if not field:
        own = [each.family for each in plan]
        for family, other in fields.items():
            writer = None if family in own else meter_of(other)
            if writer is not None and writer.period == meter.period:
                field = other
    writer = meter_of(field) if field else None
    if isinstance(writer, Cycle):
        keeper = writer.on_calendar_of(field)
        return meter if isinstance(meter, Cycle) and meter.tag == keeper.tag else keeper
    return meter if writer is None or writer.family == meter.family else writer


def count_on(plan: tuple[Meter, ...], fields: Fields, now: int, by: int) -> bool:
    """Add to what earlier plans hold over longer periods, and return whether there is any.

    It joins their last charge, so that a period which no plan has any more still lapses.
    """
    longest, found = 0 if isinstance(plan[0], Unlimited) else max([m.period for m in plan]), False
    for family, field in fields.items():
        writer = meter_of(field) if field else None
        if writer is not None and writer.period > longest:
            writer, cost, found = keeper_of(writer, (), fields), min(by, MAX_COUNT), True
            if isinstance(writer, (TokenBucket, SlidingLog)):  # or they would grow without end
                cost = max(min(by, writer.status(field, now)[0]), 0)
            fields[family] = writer.amend(field, now, writer.stamp(field), cost)
    return found


def note_emptied(plan: tuple[Meter, ...], fields: Fields) -> None:
    """A period that a correction has emptied is not a new one, for `_carry_over` to start again."""
    emptied = max([meter.period for meter in plan if fields.get(meter.family) == b""], default=0)
    left = [(writer.period, expiry(f)) for f in fields.values() if (writer := meter_of(f))]
    if left and max(left)[0] < emptied:
        until = max([end for _, end in left])
        fields[_EMPTIED] = mark(_EMPTIED, until, LIGHT, emptied.to_bytes(8))


def queue_mark(now: int, until: int) -> bytes:
    return mark(QUEUE, until, LIMITED, append_one(b"", now))


def _carry_over(meters: tuple[Meter, ...], fields: Fields, record: bytes, now: int) -> None:
    """A period's usage moves to the algorithm or calendar that the plan has for that period.

    A period longer than any that the record has starts from what an earlier plan's rates hold.
    """
    own = [meter.family for meter in meters]
    writers = [writer for field in fields.values() if (writer := meter_of(field))]
    for writer in [each for each in writers if each.family not in own]:
        emptied = int.from_bytes(read_mark(fields, _EMPTIED)[1])
        longest = max(emptied, *[each.period for each in writers])
        rest = now, _held_over(writer, fields, now)[0]
        field = fields[writer.family]
        for meter in meters:
            same = meter.period == writer.period
            if same or (meter.period > longest and meter.family + b"/" not in record):
                _recount(meter, [*writer.charges(field, now), rest], fields, now)
            if same:
                fields[writer.family] = fields[_OVER + writer.family] = b""


def _note_moves(found: Fields, fields: Fields) -> None:
    old, new = _window_ends(found), _window_ends(fields)
    if moves := [(old[period], end) for period, end in new.items() if old.get(period, end) != end]:
        body = b"".join([append_two(b"", before, after) for before, after in moves])
        fields[_MOVED] = mark(_MOVED, max([after for _, after in moves]), LIGHT, body)


def _window_ends(fields: Fields) -> dict[int, int]:
    pairs = [(meter_of(field), field) for field in fields.values()]
    return {meter.period: expiry(field) for meter, field in pairs if isinstance(meter, FixedWindow)}


def _recount(meter: Meter, charges: Charges, fields: Fields, now: int) -> None:
    """Give `meter` the field that these charges make, unless it holds more: they may overlap."""
    charges = [(min(time, now), min(cost, MAX_COUNT)) for time, cost in charges if cost]
    held = meter.used(field_for(meter, fields, now), now)
    total = min(sum([cost for _, cost in charges]), MAX_COUNT)
    field = b""
    if isinstance(meter, TokenBucket) and total > max(meter.capacity, held):
        _overflow(meter, fields, now, total, meter.capacity, total)
    elif isinstance(meter, Log):
        field = meter.holding([each for each in charges if each[0] > now - meter.period])
    else:
        for time, cost in charges:
            field = meter.amend(field, now, time, cost)
    if meter.used(field, now) > held:
        fields[meter.family] = field


def _change_bucket(meter: TokenBucket, fields: Fields, now: int) -> None:
    """A smaller bucket takes only what it holds, or as long a debt. A mark keeps the rest.

    That rest comes back with the next change of plan, if the larger one would still count it.
    """
    body = read_mark(fields, _OVER + meter.family)[1]
    field = fields.get(meter.family, b"")
    writer = meter_of(field) if field and not field.startswith(meter.label) else None
    if writer is None and (len(body) < 16 or body[16:] == meter.label):
        return
    rest, fastest = _held_over(meter, fields, now)
    total, most, at = rest, meter.capacity, max(now, (writer or meter).stamp(field) if field else 0)
    if writer is not None:
        used, refill = min(writer.used(field, now), MAX_COUNT), max(writer.limit, 1)
        total, fastest = min(total + used, MAX_COUNT), max(fastest, refill)
        if used > writer.capacity:
            most = max(most, used * meter.limit // refill)
    if total <= most:
        fields[meter.family] = meter.adjust(field_for(meter, fields, now), now, rest)
        fields[_OVER + meter.family] = b""
    else:
        _overflow(meter, fields, at, total, most, fastest)


def _overflow(meter: Meter, fields: Fields, at: int, total: int, most: int, fastest: int) -> None:
    family = _OVER + meter.family
    fields[meter.family] = meter.adjust(b"", at, most)
    until = at + min(-(-total * meter.period // max(fastest, 1)), MAX_SPAN)
    fields[family] = mark(
        family, until, LIGHT, append_two(b"", total - most, fastest) + meter.label
    )


def _held_over(meter: Meter, fields: Fields, now: int) -> tuple[int, int]:
    """Return the usage that a bucket had no room for, and by how much that drains in a period."""
    until, body = read_mark(fields, _OVER + meter.family)
    rest, fastest = read_two(body, 0) if len(body) >= 16 else (0, 1)
    return min(rest, MAX_COUNT, -((now - until) * fastest // meter.period)) if rest else 0, fastest


def _follow_clock(meters: tuple[Meter, ...], fields: Fields, record: bytes, now: int) -> None:
    """Count usage that lies a period or more in the future as made now: the clock stepped back.

    A mark keeps the length of the step. If the later time is then seen again, usage moves forward
    with it, and clocks are taken to differ: the mark holds 0, and nothing moves back while it
    lasts. So does a second step, or hosts that took turns would each gain an allowance every time.
    """
    until, body = read_mark(fields, _CLOCK)
    step = read_one(body, 0) if len(body) == 8 else 0
    may_move = not until or step > 0
    queued, made = read_mark(fields, QUEUE)
    back = latest = 0
    if len(made) == 8 and may_move:
        lead = read_one(made, 0) - now
        if min([meter.period for meter in meters]) <= lead < queued - now:
            back, latest, queued = lead, queued, queued - lead
            fields[QUEUE] = queue_mark(now, queued)
    # Reservations are rightly in the future, as far as the end of the queue.
    present = max(now, queued)
    forward = False
    for meter in meters:
        field = fields.get(meter.family, b"")
        if field and not meter.ready(field, present):
            latest = max(latest, meter.expires(field) + meter.period)
            if may_move:
                lead = meter.stamp(field) - meter.slack - present
                back = min(back or lead, lead)
                fields[meter.family] = _moved(meter, field, present)
        elif step >= meter.period:
            for old in split(record):
                if meter.ready(old, now) and meter.stamp(old) - meter.slack + step <= now:
                    fields[meter.family] = _moved(meter, old, now)
                    forward, latest = True, max(latest, now + 2 * meter.period)
    if latest:
        body = append_one(b"", 0 if until or forward else back)
        fields[_CLOCK] = mark(_CLOCK, min(max(until, latest), now + MAX_SPAN), LIGHT, body)


def _moved(meter: Meter, field: bytes, to: int) -> bytes:
    used = meter.used(field, meter.stamp(field) - meter.slack)
    return meter.adjust(b"", to, min(used, MAX_COUNT))
