"""Receipts: all that another process needs to settle a decision, and nothing of its keys.

A receipt is "r1" and, compressed and in URL-safe base64, a seal for each limit and then JSON. A
seal is made with the secret and with a random key that the limit's store holds. So it shows another
secret or store, and an alteration even where there is no secret.
"""

import json
import os
import zlib
from _operator import _compare_digest  # `hmac` would load OpenSSL
from base64 import b64decode, urlsafe_b64encode
from functools import partial
from typing import Any, NamedTuple

from tidegate.algorithms.admission import Claim, Outcome
from tidegate.algorithms.corrections import GROUP, Charge, Once
from tidegate.algorithms.cycles import Cycle
from tidegate.algorithms.meter import DAY, Meter
from tidegate.algorithms.operations import Edit, look
from tidegate.algorithms.record import (
    LIMITED,
    MARK,
    RESET,
    Fields,
    join,
    load,
    mark,
    meter_named,
    meter_of,
    read_mark,
    split,
)
from tidegate.controls.handles import handle_of
from tidegate.controls.pages import USERS
from tidegate.core.plans import Plan
from tidegate.errors import StoreError
from tidegate.failover.policy import Failover
from tidegate.rates.calendars import zone_named
from tidegate.rates.parsing import parse_rates, rate_of
from tidegate.runtime.cache import Cache
from tidegate.runtime.io import IO
from tidegate.stores.digests import known_digest

GOOD_FOR = 7 * DAY

_VERSION = "r1"
_LONGEST = 65_536
_RECEIPTS = "\0receipt"  # no limit can be named this
_KEY = MARK + b"key"
_next_serials: Cache[int, int] = Cache(131_072)
"""By a hash of the process and the record. One that is forgotten starts a new run, at random."""


class Stub(NamedTuple):
    """One limit's line on a receipt. With no `serial`, there is nothing to settle."""

    name: str
    serial: int = 0
    digest: str = ""
    cost: int = 0
    now: int = 0
    wait: int = 0
    rates: tuple[list[Any], ...] = ()
    """Each one's label, its usage after the hit, and any calendar."""
    others: str = ""
    """In hex, the heads of other plans' fields, which the hit may have been added to; and the
    mark of any reset before it."""
    late: bool = False
    """Whether the hit was decided in an outage, so that the store may not have heard of it."""
    handle: str = ""
    """What `top` calls the client, if it sees only the settlement."""

    @property
    def until(self) -> int:
        return self.now + self.wait + GOOD_FOR

    def late_hit(self, plan: Plan, key: str) -> Charge:
        """Return the hit itself, which its worker and its settlement both send, to count once."""
        charge = Charge(plan, key, self.cost, self.now)
        charge.key, charge.once = (plan.space, key), Once(self.serial + 1, self.until)
        return charge


def stub_of(plan: Plan, claim: Claim, outcome: Outcome, late: bool) -> Stub:
    """Threads must take turns at this, as no two stubs may have one serial number."""
    store, fields, rates = plan.failover.store, load(outcome.record, outcome.now), []
    for meter in () if plan.unlimited else plan.meters:
        used = meter.used(fields.pop(meter.family, b""), outcome.now + outcome.wait)
        calendar = (meter.months, meter.origin, str(meter.zone)) if isinstance(meter, Cycle) else ()
        rates.append([meter.label[:-1].decode(), used, *calendar])
    digest = store.digest((plan.name, claim.key)).hex()
    series = hash((os.getpid(), digest))
    serial = _next_serials.get(series) or int.from_bytes(os.urandom(7)) * GROUP
    _next_serials.put(series, serial + (2 if late else 1))
    heads = [field[: each.size] for field in fields.values() if (each := meter_of(field))]
    others = join([*heads, fields[RESET]] if RESET in fields else heads)
    handle = handle_of(claim.key, plan.name in plan.failover.controls.rule_names)
    hit = claim.cost, outcome.now, outcome.wait
    return Stub(plan.name, serial, digest, *hit, tuple(rates), others.hex(), late, handle)


def keep_key(stub: Stub, failover: Failover, key: str) -> None:
    """A store in memory keeps records by their keys, so it must hold this one for the digest."""
    if not failover.store.shared:
        failover.store.run(Edit((_RECEIPTS, stub.digest), partial(_keep_key, key, stub.until)))


def write_receipt(lines: list[tuple[Stub, Failover]], estimates: dict[str, bool] | None) -> str:
    rows = [stub if stub.serial else stub[:1] for stub, _ in lines]
    text = json.dumps([estimates, *rows], separators=(",", ":"))
    seals = [
        _seal(failover, failover.controls.heartbeat.seal(), stub, text) if stub.serial else ""
        for stub, failover in lines
    ]
    body = zlib.compress(f"{','.join(seals)} {text}".encode())
    return _VERSION + urlsafe_b64encode(body).decode().rstrip("=")


def read_receipt(receipt: str) -> tuple[list[tuple[Stub, str]], dict[str, bool] | None, str]:
    """Return each line with its seal, the decision's `estimates`, and the text that is sealed."""
    try:
        if not receipt.startswith(_VERSION) or len(receipt) > _LONGEST:
            raise ValueError
        encoded, reader = receipt[len(_VERSION) :], zlib.decompressobj()
        data = b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
        seals, text = reader.decompress(data, 4 * _LONGEST).decode("ascii").split(" ", 1)
        if reader.unused_data or not reader.eof:
            raise ValueError
        estimates, *rows = json.loads(text)
        lines = [(Stub(*row), seal) for row, seal in zip(rows, seals.split(","), strict=True)]
    except (ValueError, TypeError, RecursionError, zlib.error):
        # The text is not quoted, since it may be a key that was passed by mistake.
        raise ValueError("this is not a decision's receipt, or it is damaged") from None
    return lines, estimates, text


async def check_seal(io: IO, failover: Failover, stub: Stub, seal: str, text: str) -> None:
    """Raise unless the line is from this store, which is asked only for a key not seen before."""
    heartbeat = failover.controls.heartbeat

    def is_sealed() -> bool:
        seals = [_seal(failover, key, stub, text) for key in heartbeat.seals]
        return any(_compare_digest(each, seal) for each in seals)

    if is_sealed():
        return
    try:
        heartbeat.learn_seals(*await failover.send(io, look(USERS.place)))
    except StoreError as error:
        raise StoreError(f"cannot check this receipt, so settle it again later: {error}") from error
    if not is_sealed():
        raise ValueError(
            f"nothing was settled: this hit of {stub.name!r} was not charged on "
            f"{failover.store.location}, or its receipt was altered or made under another "
            "TIDEGATE_SECRET. Give store= the limit's store, and settle limits on other stores "
            "apart, by name. If its worker started in an outage, let that reach the store first"
        )


def hit_behind(stub: Stub, failover: Failover) -> tuple[Claim, Outcome]:
    """Return the hit of `stub`, as far as a settlement needs it."""
    space, key = known_digest(bytes.fromhex(stub.digest))
    if not failover.store.shared:
        until, kept = read_mark(failover.store.run(look((_RECEIPTS, stub.digest)))[0], _KEY)
        if not until:
            raise ValueError(f"this receipt is too old to settle {stub.name!r}")
        space, key = stub.name, kept.decode("utf-8", "surrogatepass")
    meters = {_meter(label, *calendar): used for label, used, *calendar in stub.rates}
    rates = tuple(map(rate_of, meters)) or parse_rates("unlimited")
    plan = Plan(stub.name, rates, failover, (), False)
    plan.space = space
    own = [meter.adjust(b"", stub.now + stub.wait, used) for meter, used in meters.items()]
    record = join(own + split(bytes.fromhex(stub.others)))
    return Claim(plan, key, stub.cost), Outcome(stub.wait, record, stub.now, record)


def _meter(label: str, months: int = 0, origin: int = 0, zone: str = "") -> Meter:
    meter = meter_named(label.encode())
    if meter is None:
        raise ValueError("this receipt has a rate that this release of Tidegate does not know")
    if zone:
        return Cycle(
            meter.limit, meter.period, meter.limit, months, origin, zone_named(zone, label)
        )
    return meter


def _seal(failover: Failover, key: str, stub: Stub, text: str) -> str:
    return failover.store.digests.of(_RECEIPTS, f"{key} {stub.serial} {text}")[:8].hex()


def _keep_key(key: str, until: int, fields: Fields, now: int) -> None:
    until = max(until, read_mark(fields, _KEY)[0])
    fields[_KEY] = mark(_KEY, until, LIMITED, key.encode("utf-8", "surrogatepass"))
