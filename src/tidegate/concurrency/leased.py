# Compiled by mypyc.
"""A slot that is a lease in a store: taking it, waiting for it, and freeing it."""

from __future__ import annotations

import os
from functools import partial
from random import uniform
from typing import Final, final
from weakref import ref

from tidegate.algorithms import leases
from tidegate.algorithms.operations import Edit
from tidegate.algorithms.record import Fields
from tidegate.algorithms.token_list import TOKEN_SIZE
from tidegate.concurrency.holders import KeyHolders, SlotKey, all_holders, renew
from tidegate.concurrency.slot import Slot
from tidegate.core.announce import announce, denial, is_heard
from tidegate.core.plans import Plan
from tidegate.core.waiting.order import Caller
from tidegate.core.waiting.queue import Waiter, is_awaited, lines
from tidegate.failover.fallback import own_leases
from tidegate.failover.flags import Mode
from tidegate.runtime.clock import SECOND
from tidegate.runtime.io import AWAITING, BLOCKING, IO, run_now
from tidegate.runtime.native import mypyc_attr

_QUICKEST_POLL = SECOND // 500
_SLOWEST_POLL: Final = SECOND // 10
_MOST_AT_ONCE: Final = 64

_Grant = tuple[bytes, int, Mode]
"""A slot that the store gave: its token, how many were then in use, and the mode."""


@final
@mypyc_attr(weakrefs=True)
class LeasedSlot(Slot):
    def __init__(self, plan: Plan, key: str, patience: int, caller: Caller, lease: int) -> None:
        super().__init__(plan, key, patience, caller)
        failover = plan.failover
        self._where = SlotKey(failover.store, (plan.name, key), lease, failover.on_outage)
        self._token = os.urandom(TOKEN_SIZE)
        self._group: KeyHolders | None = None

    def release(self) -> None:
        if (group := self._leave()) is not None:
            run_now(group.drop(BLOCKING, self._token))

    async def arelease(self) -> None:
        if (group := self._leave()) is not None:
            await group.drop(AWAITING, self._token)

    def _leave(self) -> KeyHolders | None:
        self._used = True
        group = self._group
        return group if group and all_holders.remove_holder(group, self._token) else None

    async def take(self, io: IO) -> int:
        self._asked, failover = True, self.plan.failover
        if failover.controls.is_stale():
            await failover.controls.refresh(io)
        if failover.controls.denies_key(self.plan.name, self.key):
            self._refusal = denial(failover, self.plan.name, self.key)
            return 0
        if lines and is_awaited(self._where.line(self.plan.capacity), io):
            self._refuse(0)
        elif grants := await self._ask(io, [self._token], b""):
            self._hold(grants[0])
        may_wait = self._patience and self._group is None and not self.decision.unavailable
        waited = await self._wait(io) if may_wait else 0
        if self._group is None or is_heard(self.plan):
            announce(self.decision)
        return waited

    async def _ask(self, io: IO, tokens: list[bytes], ticket: bytes) -> list[_Grant]:
        """Take as many slots as there are tokens and room. With none, the decision is a refusal."""
        where, limit = self._where, self.plan.capacity
        if group := all_holders.by_key.get(where):
            group.limits.add(limit)
            if group.is_overdue():
                await renew([group], io)
        take = Edit(where.key, partial(leases.take, tokens, limit, where.lease, ticket))
        undo = Edit(where.key, partial(_drop_unless_held, tokens))
        result, mode = await self.plan.failover.ask(io, take, undo)
        taken, used = result or (0, 0)
        if not taken:
            self._refuse(mode)
        return [(token, used, mode) for token in tokens[:taken]]

    def _hold(self, grant: _Grant) -> None:
        self._token, used, self._mode = grant
        self._left, self._refusal = self.plan.capacity - used, None
        group = all_holders.add_holder(self.plan.failover, self._where, self._token, ref(self))
        self._group = group
        group.limits.add(self.plan.capacity)
        if self._mode:
            group.mode, group.behind = self._mode, True

    def _give_up(self, grant: _Grant) -> None:
        token, _, mode = grant
        self.plan.failover.let_go_later(self._where.dropping(token), mode, self._where.lease)

    async def _wait(self, io: IO) -> int:
        where, failure = self._where, None
        waiter = Waiter(io, where.store.clock, self.caller, self._patience, real_time=True)
        waiter.join(where.line(self.plan.capacity), 1)
        try:
            await self._stand_in_line(waiter)
        except BaseException as error:  # compiled code cannot await in `finally`
            failure = error
        was_last = waiter.leave()
        if waiter.served:
            (self._hold if failure is None else self._give_up)(waiter.item)
        elif was_last and (ticket := waiter.line.state):
            await self.plan.failover.let_go(io, where.dropping(ticket), 0, SECOND)
        if failure is not None:
            raise failure
        return waiter.now() - waiter.since

    async def _stand_in_line(self, waiter: Waiter) -> None:
        """The lead asks the store for all of its line. A release here wakes it at once."""
        limit, pause = self.plan.capacity, _QUICKEST_POLL
        while await waiter.turn():
            line = waiter.line
            # One ticket stands for all of these waiters in the store's line.
            line.state = line.state or leases.ticket_for(limit, self._token)
            wanted = min(line.order.size, limit, _MOST_AT_ONCE)
            tokens = [os.urandom(TOKEN_SIZE) for _ in range(wanted)]
            if grants := await self._ask(waiter.io, tokens, line.state):
                for grant in grants:
                    if not line.give(grant):
                        self._give_up(grant)
            elif self.decision.unavailable or not waiter.patience():
                return
            else:
                await waiter.rest(min(waiter.patience(), round(pause * uniform(0.75, 1))))
                pause = min(pause * 5 // 4, _SLOWEST_POLL)


def _drop_unless_held(tokens: list[bytes], fields: Fields, now: int) -> None:
    """Undo a request that got no answer, unless its slot was then given in some other way."""
    for token in tokens:
        if token not in own_leases:
            leases.drop(token, fields, now)
