# Compiled by mypyc.
"""Operations as calls of the Lua script. There is no I/O here."""

from __future__ import annotations

from hashlib import sha1
from importlib.resources import files
from struct import Struct
from typing import Any, Final

import hiredis

from tidegate.algorithms.admission import Claim
from tidegate.algorithms.buckets import LeakyBucket, TokenBucket
from tidegate.algorithms.corrections import Charge, Correction, Refund
from tidegate.algorithms.cycles import Cycle
from tidegate.algorithms.meter import Meter
from tidegate.algorithms.operations import Admit, Amend, Operation
from tidegate.algorithms.record import load
from tidegate.algorithms.windows import CalendarWindow
from tidegate.runtime.packing import append_one, read_two

SOURCE: Final = files("tidegate.stores.redis").joinpath("script.lua").read_bytes()

_EXACT_BELOW: Final = 2**52
_NO_LIMIT: Final = 2**53
_rate: Final = Struct("<6d").pack
_time: Final = Struct("<d").pack
_delivery: Final = Struct("<8s2d").pack

pack: Final[Any] = hiredis.pack_command
_SHA: Final = sha1(SOURCE, usedforsecurity=False).hexdigest()
_BY_SHA: Final[bytes] = pack(("EVALSHA", _SHA)).partition(b"\n")[2]
_BY_SOURCE: Final[bytes] = pack(("EVAL", SOURCE)).partition(b"\n")[2]


def call(names: list[bytes], action: bytes, now: int, rest: list[Any]) -> bytes:
    """Return a command that runs the script. With `now` 0 it takes the server's time."""
    command: bytes = pack(("EVALSHA", _SHA, len(names), *names, action, now or b"", *rest))
    return command


def with_source(command: bytes) -> bytes:
    """Return `command` for a server that has forgotten the script."""
    return command.replace(_BY_SHA, _BY_SOURCE, 1)


def arguments(operation: Operation[Any], now: int) -> list[bytes]:
    """Return what the script needs for an Admit or an Amend, or nothing if it is an unusual one.

    `now` is a guess at the server's time. The script checks whatever rests on it.
    """
    each: list[bytes] = []
    if isinstance(operation, Admit):
        each = [] if operation.peek else [_claim(claim, now) for claim in operation.claims]
    elif isinstance(operation, Amend) and operation.sender:
        corrections = operation.corrections
        if len(corrections) == len(operation.keys) and not any(one.once for one in corrections):
            each = [_correction(correction, now) for correction in corrections]
            for correction in corrections:
                lasts = max([meter.period for meter in correction.meters])
                each.append(_delivery(operation.sender, operation.stamp, lasts))
    return [] if b"" in each else each


def _claim(claim: Claim, now: int) -> bytes:
    terms, cost = claim.terms, claim.cost
    if terms.unlimited or cost > terms.capacity:
        return b"0" if terms.unlimited else b""
    optional = terms.shadow and not terms.blocks and not claim.patience
    need = b"0" if not cost else b"?" if optional else b"!"
    return _joined([need, *[_figures(meter, cost or 1, True, b"", now) for meter in terms.meters]])


def _correction(correction: Correction, now: int) -> bytes:
    meters, figures = correction.meters, [b""]
    if isinstance(correction, Charge) and correction.by > 0 and not correction.at:
        figures = [_figures(meter, correction.by, False, b"", now) for meter in meters]
    elif isinstance(correction, Refund) and correction.keep and not correction.outcome.wait:
        outcome, by = correction.outcome, correction.keep - correction.cost
        fields = load(outcome.record, outcome.now)
        if by < 0 and all(meter.family in fields for meter in meters):
            figures = [_figures(each, by, False, fields[each.family], now) for each in meters]
    return b"" if correction.terms.unlimited else _joined([b"!", *figures])


def _figures(meter: Meter, cost: int, limited: bool, after_hit: bytes, now: int) -> bytes:
    """Return the arguments of the script's `change`. A refund has the field that its hit left."""
    kind, most, first, second, tag = meter.kind[-1:], meter.limit, meter.grain, 0, b""
    if isinstance(meter, TokenBucket):
        kind, cost, first = b"b", cost * meter.unit, meter.drain
        most = 0 if isinstance(meter, LeakyBucket) else meter.max_level
        second = read_two(after_hit, meter.start)[1] if after_hit else 0
        if max(meter.max_level, abs(cost), second) >= _EXACT_BELOW:
            return b""
    elif isinstance(meter, (CalendarWindow, Cycle)):
        # Redis knows no calendars, so it is told when the present window ends.
        kind, first, second = b"f", now, meter.window_end(now)
        tag = append_one(b"", meter.tag) if isinstance(meter, Cycle) else b""
    most, at = most if limited else _NO_LIMIT, meter.stamp(after_hit) if after_hit else 0
    numbers = _rate(cost, most, meter.period, meter.reach, first, second)
    return kind + bytes([meter.start]) + meter.label + numbers + bytes([len(tag)]) + tag + _time(at)


def _joined(parts: list[bytes]) -> bytes:
    return b"" if b"" in parts else b"".join(parts)
