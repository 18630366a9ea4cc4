# Compiled by mypyc.
"""The record a store keeps for one key: all of its fields, in format 1.

    record = "" | field | "1+" { length (4 bytes) field }
    field   = "1" kind seconds "/" limit [ "/" burst ] ":" integers      a meter's usage
           | "1!" name ":" expiry (8 bytes) weight (1 byte) body        a mark

A mark is anything else that lasts until a time: a block, the end of a queue, leases. A release
drops a kind of field that it does not know, and keeps any mark. So later kinds begin with "!", and
their integers with an expiry and a weight.
"""

from __future__ import annotations

import re
from struct import Struct
from typing import Final

from tidegate.algorithms.buckets import LeakyBucket, TokenBucket
from tidegate.algorithms.cycles import Cycle
from tidegate.algorithms.log import SlidingLog
from tidegate.algorithms.meter import FORMAT, HORIZON, Meter
from tidegate.algorithms.rolling import RollingWindow
from tidegate.algorithms.windows import CalendarWindow, FixedWindow, SlidingWindow
from tidegate.errors import NewerFormatError
from tidegate.runtime.cache import Cache
from tidegate.runtime.clock import SECOND
from tidegate.runtime.packing import join_sized, read_one, split_sized

Key = tuple[str, str]
"""A limit's name, and the key within it."""

Fields = dict[bytes, bytes]
"""A record's fields, by family."""

MARK: Final = FORMAT + b"!"
BLOCK: Final = MARK + b"block"
QUEUE: Final = MARK + b"queue"
DELIVERIES: Final = MARK + b"sent"
"""Has each sender's last stamp and its token, with the latest to arrive at the end."""
RECEIPTS: Final = MARK + b"receipts"
"""Has runs of settled receipts, after the time up to which runs have been forgotten."""
RESET: Final = MARK + b"reset"
"""Has the time of the last reset, for as long as the usage that it cleared would have counted."""
PAGE: Final = MARK + b"page"
"""Holds what operators have ordered, such as denials and overrides."""

# Weights order what a full store forgets. Partly used allowances lie from LIGHT to LIMITED.
EXPIRED: Final = 0
LIGHT: Final = 1
LIMITED: Final = 30
BLOCKED: Final = 31
"""A block weighs one more for each fourfold of the seconds that it has left."""
KEPT: Final = BLOCKED + 17

_SEVERAL: Final = FORMAT + b"+"
_MARK_HEAD: Final = Struct("<QB")
_MARK_HEAD_SIZE: Final = 9
_LABEL: Final = rb"1(!?[a-z])(\d{1,9})(?:\.(\d{1,6}))?/(\d{1,15})(?:/(\d{1,15}))?"
_LONGEST_LABEL: Final = 64
_KINDS: tuple[type[Meter], ...] = (
    RollingWindow,
    Cycle,
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    CalendarWindow,
    SlidingWindow,
    SlidingLog,
)
_meters: Final[Cache[bytes, Meter]] = Cache(4096)


def load(record: bytes, now: int) -> Fields:
    """Return the fields that still count. Damaged ones are left out, which heals them."""
    fields = {}
    for field in split(record):
        family, expires, _ = _identify(field)
        if now < expires < now + HORIZON:
            fields[family] = field
    return fields


def dump(fields: Fields) -> bytes:
    return join([field for field in fields.values() if field])


def join(fields: list[bytes]) -> bytes:
    if len(fields) < 2:
        return fields[0] if fields else b""
    return join_sized(_SEVERAL, fields)


def expiry(record: bytes) -> int:
    """Return the time from which a store may forget `record`."""
    latest = 0
    for field in split(record):
        expires = _identify(field)[1]
        if expires > latest:
            latest = expires
    return latest


def usage_ends(fields: Fields) -> int:
    """Return when the last of a record's usage stops counting, or 0 if it has none."""
    return max([expiry(field) for field in fields.values() if meter_of(field)], default=0)


def weight(record: bytes, now: int) -> int:
    """Rank how much harm forgetting `record` would do, from EXPIRED to KEPT."""
    heaviest = EXPIRED
    for field in split(record):
        family, expires, meter = _identify(field)
        if not now < expires < now + HORIZON:
            continue
        if family == PAGE:
            return KEPT
        if meter is None:
            rank = field[len(family) + _MARK_HEAD_SIZE]
            if rank >= BLOCKED:
                rank = BLOCKED + ((expires - now) // SECOND).bit_length() // 2
        elif left := meter.status(field, now)[0]:
            rank = 1 + (meter.capacity - left) * (LIMITED - 1) // meter.capacity
        else:
            rank = LIMITED
        if rank > heaviest:
            heaviest = rank
    return heaviest


def mark(family: bytes, expires: int, weight: int, body: bytes = b"") -> bytes:
    """Make a mark. Its `family` is MARK followed by a short name."""
    return b"".join([family, b":", _MARK_HEAD.pack(expires, weight), body])


def read_mark(fields: Fields, family: bytes) -> tuple[int, bytes]:
    """Return a mark's expiry and body, or 0 and nothing."""
    field = fields.get(family)
    if not field:
        return 0, b""
    start = len(family) + 1
    return read_one(field, start), field[start + _MARK_HEAD_SIZE :]


def field_for(meter: Meter, fields: Fields, now: int) -> bytes:
    """Return `meter`'s field, carrying over usage that was counted under other numbers."""
    field = fields.get(meter.family, b"")
    if not field or meter.ready(field, now):
        return field
    writer = meter_of(field)
    assert writer is not None
    return meter.adopt(writer, field, now)


def meter_of(field: bytes) -> Meter | None:
    """Return the meter that wrote `field`, or None for a mark."""
    return _identify(field)[2]


def is_newer(record: bytes) -> bool:
    """Return whether `record` has the format of a later release."""
    return len(record) > 0 and ord("2") <= record[0] <= ord("9")


def split(record: bytes) -> list[bytes]:
    """Return a record's fields as they are, expired or damaged."""
    if not record.startswith(_SEVERAL):
        if is_newer(record):
            raise NewerFormatError(
                f"a stored record has format {record[:1].decode()}, and this release of Tidegate "
                f"reads format {FORMAT.decode()}: upgrade Tidegate here, or use another store"
            )
        return [record] if record else []
    return split_sized(record, 2)


def _identify(field: bytes) -> tuple[bytes, int, Meter | None]:
    """Return a field's family, expiry and meter. A damaged field counts as long expired."""
    end = field.find(b":", 0, _LONGEST_LABEL)
    head = field[: end if end >= 0 else _LONGEST_LABEL]
    meter = _meters.get(head)
    if meter is None and b"/" in head:
        meter = meter_named(head)
    if meter is not None:
        return meter.family, meter.expires(field) if meter.fits(len(field)) else 0, meter
    whole = head.startswith(MARK) and 0 < end < len(field) - _MARK_HEAD_SIZE
    return head, read_one(field, end + 1) if whole else 0, None


def meter_named(head: bytes) -> Meter | None:
    match = re.fullmatch(_LABEL, head)
    if match is None:
        return None
    kind, seconds, fraction, limit, burst = match.groups(b"")
    period = int(seconds) * SECOND + int(fraction.ljust(6, b"0"))
    for algorithm in _KINDS:
        if algorithm.kind == kind and period:
            meter = algorithm(int(limit), period, int(burst or limit))
            honest = meter.label == head + b":" and (not burst or algorithm is TokenBucket)
            return _meters.put(head, meter) if honest else None
    return None
