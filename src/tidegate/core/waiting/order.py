# Compiled by mypyc.
"""The order of waiters: by priority, then by tenants' turns, then by arrival.

This is self-clocked fair queueing. A tenant's turn is due at the cost that it has been served, plus
that of its next call. One that starts to wait counts as served up to the latest turn, so nothing
is kept of a tenant with no waiter.
"""

from __future__ import annotations

from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, Final, Generic, TypeVar, final

from tidegate.runtime.native import mypyc_attr

_numbers: Final = count()


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Caller:
    """Who makes a call, when it came, and the `Room` that it counts against while it waits."""

    def __init__(self, priority: object = 0, tenant: object = None, room: Any = None) -> None:
        if not isinstance(priority, int) or isinstance(priority, bool):
            raise ValueError(f"a priority must be a whole number, such as 1 or -1: {priority!r}")
        if not (tenant is None or isinstance(tenant, str)):
            raise TypeError(f"a tenant must be a str, not {type(tenant).__name__}; pass str(id)")
        self.priority = int(priority)
        self.tenant = "" if tenant is None else tenant
        self.room = room
        self.number = next(_numbers)


class Entry:
    def __init__(self, caller: Caller, cost: int) -> None:
        self.caller = caller
        self.cost = cost


E = TypeVar("E", bound=Entry)


@final
class _Tenant:
    def __init__(self, served: int) -> None:
        self.entries: dict[int, Entry] = {}
        self.arrivals: list[int] = []
        """A heap of their numbers. Those that have left are dropped as they come to the top."""
        self.served = served
        self.cost = 0
        self.turn = -1
        """Which of its turns in the order's heap still counts."""


@final
class _Level:
    def __init__(self) -> None:
        self.tenants: dict[str, _Tenant] = {}
        self.served = self.cost = 0


@final
class FairOrder(Generic[E]):
    def __init__(self) -> None:
        self.size = self.cost = 0
        self._levels: dict[int, _Level] = {}
        self._turns: list[tuple[int, int, int, _Tenant]] = []

    def add(self, entry: E) -> None:
        caller = entry.caller
        level = self._levels.get(caller.priority)
        if level is None:
            level = self._levels[caller.priority] = _Level()
        tenant = level.tenants.get(caller.tenant)
        if tenant is None:
            tenant = level.tenants[caller.tenant] = _Tenant(level.served)
        tenant.entries[caller.number] = entry
        heappush(tenant.arrivals, caller.number)
        self._count(level, tenant, 1, entry.cost)
        if tenant.arrivals[0] == caller.number:
            self._plan_turn(tenant)

    def first(self) -> E | None:
        while self._turns:
            _, _, turn, tenant = self._turns[0]
            if turn == tenant.turn:
                return tenant.entries[tenant.arrivals[0]]  # type: ignore[return-value]
            heappop(self._turns)
        return None

    def entries(self) -> list[E]:
        tenants = [each for level in self._levels.values() for each in level.tenants.values()]
        return [entry for each in tenants for entry in each.entries.values()]  # type: ignore[misc]

    def remove(self, entry: E, served: bool = False) -> None:
        caller = entry.caller
        level = self._levels[caller.priority]
        tenant = level.tenants[caller.tenant]
        del tenant.entries[caller.number]
        self._count(level, tenant, -1, -entry.cost)
        if served:
            tenant.served += entry.cost
            level.served = max(level.served, tenant.served)
        if not tenant.entries:
            tenant.turn = -1
            del level.tenants[caller.tenant]
            if not level.tenants:
                del self._levels[caller.priority]
        elif tenant.arrivals[0] == caller.number:
            self._plan_turn(tenant)
        elif len(tenant.arrivals) > 2 * len(tenant.entries):
            tenant.arrivals = sorted(tenant.entries)
        if len(self._turns) > 2 * self.size:
            self._turns = [each for each in self._turns if each[2] == each[3].turn]
            heapify(self._turns)

    def cost_up_to(self, newest: E) -> int:
        """Estimate the cost to be served until `newest` is, from one such call of each tenant."""
        priority = newest.caller.priority
        level = self._levels[priority]
        own = level.tenants[newest.caller.tenant].cost
        higher = sum([each.cost for rank, each in self._levels.items() if rank > priority])
        return higher + min(own + (len(level.tenants) - 1) * newest.cost, level.cost)

    def last(self) -> E:
        """Return the newest entry of the largest tenant at the lowest priority."""
        tenants = self._levels[min(self._levels)].tenants.values()
        most = max([len(each.entries) for each in tenants])
        largest = [each.entries for each in tenants if len(each.entries) == most]
        entries = max(largest, key=lambda each: next(reversed(each)))
        return entries[next(reversed(entries))]  # type: ignore[return-value]

    def _count(self, level: _Level, tenant: _Tenant, size: int, cost: int) -> None:
        self.size += size
        self.cost += cost
        level.cost += cost
        tenant.cost += cost

    def _plan_turn(self, tenant: _Tenant) -> None:
        while tenant.arrivals[0] not in tenant.entries:
            heappop(tenant.arrivals)
        entry, tenant.turn = tenant.entries[tenant.arrivals[0]], next(_numbers)
        # The wait of a dear call that gave up must not buy a run of turns for those behind it.
        tenant.served = max(tenant.served, self._levels[entry.caller.priority].served - entry.cost)
        due = tenant.served + entry.cost
        heappush(self._turns, (-entry.caller.priority, due, tenant.turn, tenant))
