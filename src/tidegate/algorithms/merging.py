"""Records that were kept apart, as one: for outages, and for stores with no atomic update."""

from __future__ import annotations

from collections.abc import Iterable

from tidegate.algorithms import leases
from tidegate.algorithms.log import Log
from tidegate.algorithms.meter import Charges
from tidegate.algorithms.record import Fields, dump, expiry, field_for, load, meter_of
from tidegate.algorithms.tallies import GuessTally, is_tally


def add_up(shares: Iterable[bytes], now: int) -> bytes:
    """Return the record of all the hits that `shares` count, for meters that add up."""
    # What another clock has already begun counts as the present.
    charges = [
        (min(time, now), cost, meter)
        for share in shares
        for field in load(share, now).values()
        if (meter := meter_of(field)) and meter.adds_up
        for time, cost in meter.charges(field, now)
    ]
    total: Fields = {}
    logs: dict[bytes, Charges] = {}
    for time, cost, meter in sorted(charges, key=lambda charge: charge[0]):
        if isinstance(meter, Log):
            logs.setdefault(meter.family, []).append((time, cost))
        else:
            total[meter.family] = meter.adjust(field_for(meter, total, time), time, cost)
    for meter in {meter.family: meter for _, _, meter in charges}.values():
        if isinstance(meter, Log):
            total[meter.family] = meter.holding(logs[meter.family])
    return dump(total)


def impose(record: bytes, fields: Fields, now: int) -> None:
    """Change `fields` so that they allow no more than `record` does."""
    others = load(record, now)
    for family, field in others.items():
        own, meter = fields.get(family, field), meter_of(field)
        if family == leases.LEASES:
            held = [*leases.expiries(fields, now).items(), *leases.expiries(others, now).items()]
            leases.write_expiries(fields, dict(sorted(held, key=lambda lease: lease[1])))
        elif is_tally(family) and own != field:
            GuessTally(family, fields, now).merge(GuessTally(family, others, now), fields)
        elif isinstance(meter, Log) and own != field:
            charges = meter.charges(field_for(meter, fields, now), now)
            fields[family] = meter.holding(_cover(charges, meter.charges(field, now)))
        else:
            fields[family] = max(own, field, key=lambda each: _strictness(each, now))


def _strictness(field: bytes, now: int) -> tuple[int, int]:
    meter = meter_of(field)
    return meter.used(field, now) if meter else 0, expiry(field)


def _cover(first: Charges, second: Charges) -> Charges:
    """Return the least charges that count, at every time, as much as either of these."""
    both = [(time, cost, side) for side, log in enumerate((first, second)) for time, cost in log]
    sums, cover = [0, 0], []
    for time, cost, side in sorted(both, reverse=True):
        before = max(sums)
        sums[side] += cost
        if sums[side] > before:
            cover.append((time, sums[side] - before))
    return cover[::-1]
