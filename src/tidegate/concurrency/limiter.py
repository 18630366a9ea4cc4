"""A cap on how much work is in flight at once."""

from __future__ import annotations

from typing import Literal, TypedDict, Unpack

from tidegate.algorithms import leases
from tidegate.algorithms.operations import Edit
from tidegate.concurrency.auto import AutoSlot, auto_slots
from tidegate.concurrency.holders import SlotKey, all_holders, renew
from tidegate.concurrency.leased import LeasedSlot
from tidegate.concurrency.slot import MAX_SLOTS, Slot, as_rate
from tidegate.core.outline import Outline, publish
from tidegate.core.plans import AUTO, CONCURRENCY, Plan, check_key, check_name
from tidegate.core.waiting.order import Caller
from tidegate.core.waiting.throttle import read_patience
from tidegate.errors import ConfigError
from tidegate.failover.policy import exact_failover
from tidegate.rates.parsing import Duration, parse_duration
from tidegate.runtime.clock import SECOND
from tidegate.runtime.io import AWAITING, BLOCKING, IO, run_now
from tidegate.stores.base import Store

_SHORTEST_LEASE = SECOND // 10


class SlotOptions(TypedDict, total=False):
    timeout: Duration | None
    limit: int | None
    priority: int
    tenant: str | None


class ConcurrencyLimiter:
    """Lets each key hold at most `limit` slots at once, across every process on the store.

    A slot is renewed for as long as it is held. `lease` is how long it outlives a killed holder.
    With "auto", all keys share one cap on this process, which acts only under overload.
    """

    def __init__(
        self,
        name: str,
        limit: int | Literal["auto"],
        *,
        lease: Duration = "30s",
        store: str | Store | None = None,
        on_outage: str = "local",
        shadow: bool = False,
    ) -> None:
        self._name = check_name(name)
        self._lease = parse_duration(lease, "lease")
        if self._lease < _SHORTEST_LEASE:
            raise ConfigError(f"a lease must last 100 ms or more to be renewed in time: {lease!r}")
        if not isinstance(shadow, bool):
            raise ConfigError(f"shadow must be True or False, not {shadow!r}")
        self._shadow = shadow
        self.auto = auto_slots(self._name) if limit == AUTO else None
        store = "memory://" if self.auto else store
        self._failover = exact_failover("ConcurrencyLimiter", store, on_outage)
        self.plan = self._plan_for(MAX_SLOTS if limit == "auto" else limit)
        publish(self, Outline(name, CONCURRENCY, slots=limit, shadow=shadow))

    @property
    def name(self) -> str:
        return self._name

    @property
    def limit(self) -> int:
        return self.auto.limit() if self.auto else self.plan.capacity

    @property
    def store(self) -> Store:
        return self._failover.store

    def slot(
        self,
        key: str,
        *,
        timeout: Duration | None = 0,
        limit: int | None = None,
        priority: int = 0,
        tenant: str | None = None,
    ) -> Slot:
        """Return a slot for `with` or `async with`, which raise RateLimitExceeded if refused.

        `timeout` is how long to wait for one; None waits without end. A higher `priority` goes
        first, and within one, tenants take turns. `limit` overrides the limiter's for this call.
        """
        patience = 0 if timeout == 0 else read_patience(timeout)
        return self.slot_for(check_key(key), limit, patience, Caller(priority, tenant))

    def slot_for(self, key: str, limit: int | None, patience: int, caller: Caller) -> Slot:
        """For the layers that are built on a limiter."""
        if self.auto is None:
            plan = self.plan if limit is None else self._plan_for(limit)
            return LeasedSlot(plan, key, patience, caller, self._lease)
        if limit is not None:
            raise ConfigError(f"{self._name!r} finds its own cap, so leave limit= out")
        return AutoSlot(self.plan, key, patience, caller, self.auto)

    def acquire(self, key: str, **options: Unpack[SlotOptions]) -> Slot:
        """Take a slot to release by hand, with the options of `slot`. It is falsy if refused."""
        slot = self.slot(key, **options)
        run_now(slot.take(BLOCKING))
        return slot

    async def aacquire(self, key: str, **options: Unpack[SlotOptions]) -> Slot:
        slot = self.slot(key, **options)
        await slot.take(AWAITING)
        return slot

    def in_use(self, key: str) -> int:
        """Return how many slots `key` holds now."""
        return run_now(self._in_use(BLOCKING, key))

    async def ain_use(self, key: str) -> int:
        return await self._in_use(AWAITING, key)

    def reset(self, key: str) -> None:
        """Free the slots of `key`. Holders that are alive take theirs back as they renew."""
        run_now(self._failover.reset(BLOCKING, Edit((self._name, check_key(key)), leases.free_all)))

    async def areset(self, key: str) -> None:
        await self._failover.reset(AWAITING, Edit((self._name, check_key(key)), leases.free_all))

    def __repr__(self) -> str:
        return f"ConcurrencyLimiter({self._name!r}, {AUTO if self.auto else self.limit!r})"

    def _where(self, key: str) -> SlotKey:
        failover = self._failover
        return SlotKey(
            failover.store, (self._name, check_key(key)), self._lease, failover.on_outage
        )

    async def _in_use(self, io: IO, key: str) -> int:
        where = self._where(key)
        if self.auto:
            return self.auto.in_use
        if (group := all_holders.by_key.get(where)) and group.is_overdue():
            await renew([group], io)
        return (await self._failover.read(io, Edit(where.key, leases.in_use)))[0]

    def _plan_for(self, limit: int) -> Plan:
        if type(limit) is not int or not 0 <= limit <= MAX_SLOTS:
            raise ConfigError(
                f"a concurrency limit must be a whole number from 0 to {MAX_SLOTS:,}, not "
                f"{limit!r}; a limiter's or rule's own can also be 'auto'"
            )
        return Plan(self._name, (as_rate(limit, self._lease),), self._failover, (), self._shadow)
