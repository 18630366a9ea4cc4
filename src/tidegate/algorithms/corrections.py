# Compiled by mypyc.
"""Changes to usage other than hits, and the marks that keep each from being made twice."""

from __future__ import annotations

from struct import Struct
from typing import Final, final
from zlib import crc32

from tidegate.algorithms.admission import Outcome, Terms, is_crowded
from tidegate.algorithms.leases import LEASES, LINE
from tidegate.algorithms.meter import MAX_COUNT, Meter
from tidegate.algorithms.migrate import count_on, fields_for, has_moved, keeper_of, note_emptied
from tidegate.algorithms.record import (
    DELIVERIES,
    LIGHT,
    LIMITED,
    RECEIPTS,
    RESET,
    Fields,
    Key,
    dump,
    expiry,
    join,
    load,
    mark,
    read_mark,
    split,
    usage_ends,
)
from tidegate.algorithms.token_list import ENTRY_SIZE, remove
from tidegate.runtime.clock import SECOND
from tidegate.runtime.packing import append_one, append_two, read_one

SENDERS_KEPT: Final = 64
SENDERS_KEPT_FOR: Final = 600 * SECOND
"""A sender is forgotten once it is neither among the latest, nor this recent."""

MOST_RUNS: Final = 3000
GROUP: Final = 64
"""So many serial numbers in a row take the room of one, in whatever order they are used."""

BOOKKEEPING: Final = frozenset([DELIVERIES, RECEIPTS, RESET])
"""The marks that say which corrections are void, and nothing of how a client stands."""

_Run = tuple[int, int, int, int]
_LABEL: Final = DELIVERIES + b":"
_RUN: Final = Struct("<QQQQ")
"""When a run's last receipt ends, its first and last groups, and a bit for each used number of the
last. The groups before that are used up."""
_USED_UP: Final = 2**GROUP - 1


@final
class Once:
    """A receipt's right to one correction before the time `until`, whoever sends it.

    The client's own record lists the serial numbers that were used, so that no store can forget
    them and keep the usage. A process numbers a client's receipts in order, so they form few runs.
    """

    def __init__(self, serial: int, until: int) -> None:
        self.serial = serial
        self.until = until
        self.was_first = self.was_too_old = False
        """What the latest `use` found."""

    def use(self, fields: Fields, now: int) -> bytes:
        """Return the record's mark with this number in it, or nothing if it may be there."""
        body = read_mark(fields, RECEIPTS)[1]
        if len(body) % _RUN.size != 8:
            body = bytes(8)
        forgotten, group, bit = read_one(body, 0), self.serial // GROUP, 1 << self.serial % GROUP
        own, apart = (0, group, group, 0), []
        for run in _RUN.iter_unpack(body[8:]):
            if run[1] <= group <= run[2]:
                own = run
            else:
                apart.append(run)
        is_repeat = group < own[2] or own[3] & bit != 0
        self.was_too_old = not is_repeat and self.until <= max(forgotten, now)
        self.was_first = not (is_repeat or self.was_too_old)
        if not self.was_first:
            return b""
        runs = _joined((max(own[0], self.until), own[1], group, own[3] | bit), apart)
        while len(runs) > MOST_RUNS or runs[-1][0] <= now:
            forgotten = max(forgotten, runs.pop()[0])
        body = append_one(b"", forgotten) + b"".join([_RUN.pack(*run) for run in runs])
        return mark(RECEIPTS, runs[0][0], LIMITED, body)


def _joined(own: _Run, others: list[_Run]) -> list[_Run]:
    """Return all the runs, the latest to end first, with `own` joined to any that it now meets."""
    apart = []
    for run in others:
        low, high = (run, own) if run[1] < own[1] else (own, run)
        if low[2] + 1 == high[1] and low[3] == _USED_UP:
            own = max(low[0], high[0]), low[1], high[2], high[3]
        else:
            apart.append(run)
    return sorted([*apart, own], reverse=True)


class Correction:
    def __init__(self, terms: Terms, key: str) -> None:
        self.terms = terms
        self.key: Key = terms.name, key
        self.meters = terms.meters
        """Those of the terms that it applies to."""
        self.once: Once | None = None

    def apply(self, record: bytes, now: int) -> bytes | None:
        """Return as `rewrite` does, unless its receipt has been used."""
        if self.once is None:
            return self.rewrite(record, now)
        used = self.once.use(load(record, now), now)
        corrected = self.rewrite(record, now) if used else None
        return record if corrected is None else dump(load(corrected, now) | {RECEIPTS: used})

    def rewrite(self, record: bytes, now: int) -> bytes | None:
        """Return the corrected record, or None if it has too many periods to take this."""
        raise NotImplementedError

    def _keepers(self, record: bytes, now: int) -> tuple[dict[Meter, Meter], Fields]:
        """Return the meters to correct, each with the one that it stands for; and their fields.

        The client's plan may have changed since the hit, and a correction must not change it back.
        """
        fields, plan = load(record, now), self.terms.meters
        if self.terms.unlimited:
            return {}, fields
        pairs = [(keeper_of(meter, plan, fields), meter) for meter in self.meters]
        keepers = dict({pair[0].family: pair for pair in pairs}.values())
        return keepers, fields_for(tuple(keepers), record, now, carry=False)[0]


@final
class Charge(Correction):
    """Add to or take from the usage of every rate: now, or as of the store's earlier time `at`."""

    def __init__(self, terms: Terms, key: str, by: int, at: int = 0) -> None:
        super().__init__(terms, key)
        self.by = max(-MAX_COUNT, min(by, MAX_COUNT))
        self.at = at

    def rewrite(self, record: bytes, now: int) -> bytes | None:
        if not self.by:
            return record
        meters, fields = self._keepers(record, now)
        if 0 < self.at < _reset_at(fields):
            return record
        late = 0 < self.at < now
        if is_crowded(tuple(meters), fields):
            return None
        for meter in meters:
            field = fields.get(meter.family, b"")
            if late and self.by > 0:
                fields[meter.family] = meter.amend(field, now, self.at, self.by)
            # A reward is for the usage of its own time, and not for a later window's.
            elif not late or now < meter.lapse(self.at, -self.by):
                fields[meter.family] = meter.adjust(field, now, self.by)
        # The backlog makes a charge for each rate, and only one of those may count on.
        if self.by > 0 and max(self.terms.meters, key=lambda each: each.period) in self.meters:
            count_on(self.terms.meters, fields, now, self.by)
        note_emptied(tuple(meters), fields)
        return dump(fields)


@final
class Refund(Correction):
    """Undo the charge that gave `outcome`, less `keep`, as far as that lets no more through."""

    def __init__(self, terms: Terms, key: str, cost: int, outcome: Outcome, keep: int = 0) -> None:
        super().__init__(terms, key)
        self.cost = cost
        self.outcome = outcome
        self.keep = keep

    def rewrite(self, record: bytes, now: int) -> bytes | None:
        outcome = self.outcome
        if RESET in record and self._was_reset(load(record, now)):
            return record
        exact = not self.keep and outcome.spared != outcome.record  # a receipt has no `spared`
        if exact and record == without_deliveries(outcome.record)[0]:
            return without_deliveries(outcome.spared)[0]
        if outcome.wait and now < outcome.now + outcome.wait:
            # Later reservations were timed from this one, so its place stays empty.
            return record
        keepers, fields = self._keepers(record, now)
        made = outcome.now + outcome.wait
        after_hit, back = load(outcome.record, now), self.cost - self.keep
        for keeper, meter in keepers.items():
            field, charged = fields.get(keeper.family), after_hit.get(meter.family)
            if field and charged and keeper is meter:
                fields[meter.family] = meter.refund(field, now, back, charged)
            elif field and charged:
                at = keeper.stamp(field) if has_moved(charged, field, fields) else made
                fields[keeper.family] = keeper.amend(field, now, at, -back)
        # Another plan's usage has this hit in it if it still ends as it did then.
        ends = {family: expiry(field) for family, field in after_hit.items()}
        others = {name: each for name, each in fields.items() if expiry(each) == ends.get(name)}
        count_on(self.terms.meters, others, now, -back)
        fields.update(others)
        note_emptied(tuple(keepers), fields)
        return dump(fields)

    def _was_reset(self, fields: Fields) -> bool:
        """A hit at the very time of a reset came after it if its record has that reset's mark."""
        return self.outcome.now <= _reset_at(fields) and fields[RESET] not in self.outcome.record


def forget_usage(fields: Fields, now: int) -> None:
    """Clear a key's usage and block. Slots under the same name are another limit's, and stay."""
    ends = usage_ends(fields)
    for family in fields.keys() - BOOKKEEPING - {LEASES, LINE}:
        del fields[family]
    if ends:
        until, earlier = read_mark(fields, RESET)
        body = append_two(b"", now, crc32(earlier))  # so that two resets at one time differ
        fields[RESET] = mark(RESET, max(until, ends), LIGHT, body)


def _reset_at(fields: Fields) -> int:
    body = read_mark(fields, RESET)[1]
    return read_one(body, 0) if len(body) >= 8 else -1


def without_deliveries(record: bytes) -> tuple[bytes, bytes]:
    """Return a record less its mark of deliveries, and that mark."""
    if _LABEL not in record:
        return record, b""
    fields = split(record)
    marks = [field for field in fields if field.startswith(_LABEL)]
    return join([field for field in fields if field not in marks]), marks[0] if marks else b""


def note_delivery(deliveries: bytes, sender: bytes, stamp: int, now: int, lasts: int) -> bytes:
    """Return the mark with this delivery in it, or nothing if it has been made already."""
    body = read_mark(load(deliveries, now), DELIVERIES)[1]
    if len(body) % ENTRY_SIZE:
        body = b""
    found = body.find(sender)
    if found >= 0 and read_one(body, found - found % ENTRY_SIZE) >= stamp:
        return b""
    body = append_one(remove(body, sender), stamp) + sender
    if len(body) > SENDERS_KEPT * ENTRY_SIZE and read_one(body, 0) < now - SENDERS_KEPT_FOR:
        body = body[ENTRY_SIZE:]
    return mark(DELIVERIES, max(now + lasts, expiry(deliveries)), LIGHT, body)
