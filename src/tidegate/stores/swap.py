# Compiled by mypyc.
"""Compare-and-swap, for a server that answers a failed swap with what it holds.

A swap starts from the records last seen, with no read first, so an uncontended change takes one
round trip. It is tried again only after the server has said that it did not happen.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from time import monotonic_ns, time_ns
from typing import Any, Final, final

from tidegate.errors import NotAppliedError, StoreError
from tidegate.runtime.io import IO
from tidegate.stores.batching import Call, finish, rehearse
from tidegate.stores.breaker import is_outage
from tidegate.stores.known import KnownKeys

_MOST_TRIPS: Final = 4

Versioned = tuple[bytes, Any]
"""A key's record and its version. That is None on a server which compares the records."""


@final
class Swap:
    """Write `records` if every key still holds what was `seen`: all of them, or none."""

    def __init__(self, digests: list[bytes], seen: list[Versioned]) -> None:
        self.digests, self.seen = digests, seen
        self.records: list[bytes] | None = None
        """None only reads, and gives up `turn`."""
        self.now = 0
        self.guessed = True
        """Whether `now` is from memory, so the server must fail a swap that is off its clock."""
        self.turn: Any = None


@final
class Reply:
    def __init__(self, swapped: bool, held: list[Versioned], now: int, turn: Any = None) -> None:
        self.swapped, self.now = swapped, now
        self.held = held
        """What each key holds now, whether or not the swap went through."""
        self.turn = turn
        """Names a turn that the server keeps for this loser. The next swap brings it back."""


Trip = Callable[[IO, Swap], Awaitable[Reply | None]]
"""Sends a swap once. None means that nothing was written, and that the caller should come later."""


async def swap_calls(known: KnownKeys, trip: Trip, io: IO, calls: list[Call]) -> None:
    """A batcher's attempt, at calls on the same keys: from memory, from the reply, and in turn."""
    keys = calls[0].keys
    entries = [known.of(*key) for key in keys]
    # A version is kept with its own record, since threads share the entry with no lock.
    remembered: list[Any] = [entry.version or (entry.record, None) for entry in entries]
    swap = Swap([entry.digest for entry in entries], remembered)
    for trips in range(_MOST_TRIPS):
        swap.now, sent = known.clock.now() or time_ns() // 1000, monotonic_ns()
        before = {key: swap.seen[index][0] for index, key in enumerate(keys)}
        after = rehearse(calls, before, swap.now)
        swap.records = None if after == before else list(after.values())
        # What changes nothing, such as a refusal, stands once it rests on a reply.
        stands = trips > 0 and swap.records is None
        if trips and not swap.turn and (stands or trips > 1):
            return finish(calls) if stands else None
        try:
            reply = await trip(io, swap)
        except StoreError as error:
            if swap.records is None and is_outage(error):
                raise NotAppliedError(*error.args) from error
            raise
        if reply is None:
            return None
        known.clock.observe(reply.now, sent)
        for index, entry in enumerate(entries):
            held = reply.held[index]
            entry.version = None if held[1] is None else held
            known.note(entry, held[0], swap.now if reply.swapped else known.clock.now())
        if reply.swapped or stands:
            return finish(calls)
        swap.seen, swap.turn, swap.guessed = reply.held, reply.turn, False
    return None
