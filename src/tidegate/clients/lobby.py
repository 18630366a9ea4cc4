"""Where a process's tasks wait before they take places in the store's queue.

A place outlives a process that is killed. If a crawler booked all of its calls at once, its next
run would have to wait for every one of them.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Hashable
from weakref import WeakValueDictionary

from tidegate.core.decision import Decision
from tidegate.core.limiter import Limiter

_SECONDS_BOOKED = 2


class _Lobby:
    def __init__(self, limiter: Limiter) -> None:
        self._most = max(rate.limit / rate.period for rate in limiter.rates) * _SECONDS_BOOKED
        self.booked = 0
        self.waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def let_in(self) -> None:
        while self.waiting:
            cost, called = self.waiting[0]
            if not called.cancelled():
                if self.booked and self.booked + cost > self._most:
                    return
                self.booked += cost
                called.set_result(None)
            self.waiting.popleft()


_lobbies: WeakValueDictionary[Hashable, _Lobby] = WeakValueDictionary()


async def throttle_in_turn(limiter: Limiter, key: str, *, cost: int) -> Decision:
    """Like `athrottle`, but this event loop books only a short stretch of the queue at a time."""
    loop = asyncio.get_running_loop()
    line = (loop, limiter.store, limiter.name, key)
    lobby = _lobbies.get(line) or _lobbies.setdefault(line, _Lobby(limiter))
    called: asyncio.Future[None] = loop.create_future()
    lobby.waiting.append((cost, called))
    # Not at once, or this task could overtake one that has been called and has yet to run.
    loop.call_soon(lobby.let_in)
    try:
        await called
        return await limiter.athrottle(key, cost)
    finally:
        if called.done() and not called.cancelled():
            lobby.booked -= cost
        if not loop.is_closed():
            loop.call_soon(lobby.let_in)
