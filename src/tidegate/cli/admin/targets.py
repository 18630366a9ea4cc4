"""What `status`, `reset` and `block` do to each kind of limit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tidegate.algorithms import guesses, leases
from tidegate.algorithms.admission import NEVER, Terms, weigh
from tidegate.algorithms.meter import SECOND, Meter
from tidegate.algorithms.operations import Block, Edit, Forget, Read
from tidegate.algorithms.record import BLOCK, load, meter_of, read_mark, slot_for
from tidegate.cli.wording import rate_text, timestamp
from tidegate.core.addresses import UNKNOWN, address_key
from tidegate.core.backend import Backend
from tidegate.core.gauge import SHORT_WAIT
from tidegate.core.login import LoginGuard
from tidegate.core.login.status import make_status
from tidegate.core.rates import parse_duration
from tidegate.stores.base import Store


class Usage(NamedTuple):
    what: str
    used: int
    remaining: int | None = None
    reset_after: float | None = None


@dataclass
class Finding:
    """How one key stands. A refusal that waiting cannot cure has no `until`."""

    key: str
    recorded: bool
    usage: list[Usage] = field(default_factory=list)
    reason: str | None = None
    retry_after: float = 0.0
    until: str | None = None

    def refuse(self, reason: str, now: int, wait: int) -> None:
        self.reason = reason
        self.retry_after = wait / SECOND if wait < NEVER else math.inf
        self.until = timestamp(math.ceil((now + wait) / SECOND)) if wait < NEVER else None


@dataclass
class Counter:
    """The records of a rule, a limiter or a concurrency limiter."""

    name: str
    store: Store
    keys: Callable[[str], Sequence[str]]
    """From a key as it is typed to the keys that it may be stored under."""
    meters: Sequence[Meter] = ()
    rate_varies: bool = True
    """Whether a call may bring its own rate, so that the record knows better than `meters`."""
    slots: int | None = None
    cost: int = 1
    shadow: bool = False
    blockable: bool = True

    def status(self, typed: str, address: str | None) -> list[Finding]:
        return [self._inspect(key) for key in dict.fromkeys(self.keys(typed))]

    def reset(self, typed: str, address: str | None) -> None:
        for key in dict.fromkeys(self.keys(typed)):
            self.store.run(Forget((self.name, key)))

    def block(self, typed: str, address: str | None, duration: str) -> None:
        for key in dict.fromkeys(self.keys(typed)):
            self.store.run(Block((self.name, key), parse_duration(duration)))

    def can_block(self, typed: str) -> bool:
        return self.blockable

    def _inspect(self, key: str) -> Finding:
        record, now = self.store.run(Read((self.name, key)))
        slots = load(record, now)
        written = [meter for slot in slots.values() if (meter := meter_of(slot))]
        meters = tuple(written if written and self.rate_varies else self.meters)
        finding = Finding(key, bool(slots))
        spent = []
        for meter in meters:
            left, reset = meter.status(slot_for(meter, slots, now), now)
            finding.usage.append(
                Usage(rate_text(meter), meter.capacity - left, left, reset / SECOND)
            )
            if left < self.cost:
                spent.append(rate_text(meter))
        in_flight = leases.in_use(slots, now)
        if self.slots is not None:
            free = max(self.slots - in_flight, 0)
            finding.usage.append(Usage(f"{self.slots} at once", in_flight, free))
        elif in_flight:
            finding.usage.append(Usage("in flight", in_flight))

        wait = weigh(Terms(self.name, meters), record, now, self.cost, 0, 0)[0] if meters else 0
        if BLOCK in slots:
            finding.refuse("blocked", now, max(wait, read_mark(slots, BLOCK)[0] - now))
        elif wait:
            why = f"over the limit of {' and '.join(spent)}" if spent else "others are queued ahead"
            finding.refuse(why, now, wait)
        elif self.slots is not None and in_flight >= self.slots:
            finding.refuse("all slots are in use", now, SHORT_WAIT)
        return finding


class Logins:
    """The records of a login guard. A key is a username, or an address for `per_address`."""

    shadow = False

    def __init__(self, guard: LoginGuard, store: Store) -> None:
        self.store = store
        self._guard = copy(guard)
        self._guard._backend = Backend(store, "raise")

    def status(self, typed: str, address: str | None) -> list[Finding]:
        statuses = {typed: self._guard.status(typed, address)}
        if address is None and (where := self._as_address(typed)):
            inspection = Edit((self._guard.name, where), partial(guesses.inspect_address, None))
            there = self.store.run(inspection)
            no_user = there._replace(failures=0)
            statuses[f"address {where}"] = make_status(no_user, there, False)
        findings = []
        for key, status in statuses.items():
            counts = (
                Usage("failures of this user", status.failures),
                Usage("failures toward per_account", status.account_failures),
                Usage("failures toward per_address", status.address_failures),
                Usage("addresses where this user is blocked", status.blocked_addresses),
            )
            usage = [count for count in counts if count.used]
            finding = Finding(key, bool(usage) or status.remembered or not status, usage)
            if status.until is not None:
                wait = round(status.retry_after * SECOND)
                why = str(status).partition(": ")[2]
                finding.refuse(why, round(status.until * SECOND) - wait, wait)
            findings.append(finding)
        return findings

    def reset(self, typed: str, address: str | None) -> None:
        self._guard.reset(typed, address)
        if address is None and self._as_address(typed):
            self._guard.reset_address(typed)

    def block(self, typed: str, address: str | None, duration: str) -> None:
        self._guard.block(typed, duration, address)

    def can_block(self, typed: str) -> bool:
        return self._as_address(typed) is None

    def _as_address(self, typed: str) -> str | None:
        where = address_key(typed, self._guard._ipv6_prefix)
        return None if where == UNKNOWN else where


Target = Counter | Logins
