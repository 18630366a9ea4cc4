# Compiled by mypyc.
"""Applies operations on Redis: by the script where they are usual, and by swaps where not.

Python works out every result, from the records that the script found. A command is sent again only
after an error reply which says that it did not run.
"""

from __future__ import annotations

import asyncio
import os
import time
from binascii import hexlify
from functools import partial
from time import monotonic, monotonic_ns, time_ns
from typing import Any, Final, final

from redis.exceptions import AskError, MovedError, NoScriptError, ReadOnlyError, RedisError

from tidegate.algorithms.meter import HORIZON
from tidegate.algorithms.operations import Admit, Edit, Fetched, Operation
from tidegate.algorithms.record import expiry
from tidegate.errors import NotAppliedError, StoreBusyError, StoreError
from tidegate.runtime.cache import Cache
from tidegate.runtime.clock import SECOND
from tidegate.runtime.io import IO
from tidegate.stores.batching import PATIENCE, Batcher
from tidegate.stores.multi_key import key_by_key
from tidegate.stores.redis.connecting import failure
from tidegate.stores.redis.layout import Layout
from tidegate.stores.redis.script import arguments, call, pack, with_source
from tidegate.stores.redis.server import Server
from tidegate.stores.remote import RemoteStore
from tidegate.stores.swap import Reply, Swap, Versioned, swap_calls

_MOST_DETOURS: Final = 8
_WRITE_ALL: Final = "for _, key in ipairs(KEYS) do redis.call('SET', key, '', 'PX', 60000) end"
_TRIAL_HOLDS_FOR: Final = 300.0


@final
class Client:
    def __init__(self, store: RemoteStore, layout: Layout, prefix: bytes) -> None:
        self._layout, self._prefix = layout, prefix
        self._known, self._timeout = store.known, store.timeout
        self._given_clock = store.given_clock is not None
        self._keys_together, self._trial_due = False, 0.0
        self._between_names = b"\r\n$%d\r\n" % len(self.spare_names()[0])
        self._templates: Cache[object, list[bytes]] = Cache(4096)
        """A hit's command before and after its keys' names."""

    def name_of(self, name: str, key: str) -> bytes:
        return self._prefix + hexlify(self._known.of(name, key).digest)

    def spare_names(self) -> list[bytes]:
        """By chance, this many land on one of two servers once in two billion tries."""
        return [self._prefix + hexlify(os.urandom(16)) for _ in range(32)]

    async def exchange(self, io: IO, operation: Operation[Any]) -> Any:
        keys, known = operation.keys, self._known
        if len(keys) > 1 and not await self._has_keys_together(io):
            return await key_by_key(io, self.exchange, operation)
        entries = [known.of(name, key) for name, key in keys]
        names = [self._prefix + hexlify(entry.digest) for entry in entries]
        command = b"" if isinstance(operation, Edit) else self._command(operation, names)
        if command:
            sent = monotonic_ns()
            reply: list[Any] = await self.send(io, names[0], command)
            now: int = reply[0]
            known.clock.observe(now, sent)
            found = {keys[index]: reply[index + 2] for index in range(len(keys))}
            result, done = operation.perform(Fetched(found), now), True
            for index in range(len(keys)):
                worked_out: bytes = found[keys[index]]
                stored: bytes = worked_out if reply[1] else reply[index + 2]
                known.note(entries[index], stored, now)
                done = done and stored == worked_out
            if done:
                return result
        server = self._layout.server_for(names[0]) or await self._layout.find(io, names[0])
        if server.swaps is None:
            # Connections join the calls of different keys, so this need hold none back.
            attempt = partial(swap_calls, known, self._swap)
            server.swaps = Batcher(attempt, self._timeout, lanes=4096, tries=8)
        return await server.swaps.perform(io, operation)

    async def send(self, io: IO, name: bytes, command: bytes) -> Any:
        """Return the reply to a command on the key `name`, or raise its error."""
        layout = self._layout
        server: Server | None = layout.server_for(name)
        if server is None or server.breaker.cause or monotonic() > layout.due:
            probing = server is not None and bool(server.breaker.cause)
            server = await layout.find(io, name)
            if probing:
                # A full or read-only server still answers refusals, and is not back until it takes
                # a write. This one changes nothing.
                write = pack(("SETRANGE", name, 0, ""))
                await self._follow(io, name, write, server, await server.ask(io, write))
        reply = await server.ask(io, command)
        if type(reply) is list:
            return reply
        return await self._follow(io, name, command, server, reply)

    async def _follow(self, io: IO, name: bytes, command: bytes, server: Server, reply: Any) -> Any:
        began, detours, asking = monotonic(), 0, False
        while isinstance(reply, RedisError):
            held = reply.status_code == "HELD"
            detours += 0 if held else 1
            if held:
                # Longer than a hold lasts, in case its owner dies.
                if monotonic() > began + PATIENCE * self._timeout:
                    raise StoreBusyError("Redis answers, but too many callers want the same key")
                await io.call(time.sleep, asyncio.sleep, min((monotonic() - began) / 2, 0.005))
            elif isinstance(reply, NoScriptError) and detours < _MOST_DETOURS:
                command = with_source(command)
            elif isinstance(reply, AskError) and detours < _MOST_DETOURS:
                server = self._layout.follow(reply, server)
                asking = not isinstance(reply, MovedError)
            else:
                refuser = server
                if isinstance(reply, ReadOnlyError) and detours < _MOST_DETOURS:
                    # Its name may lead to the new primary by the time of the next connection.
                    server.close()
                    server = await self._layout.find(io, name)
                if server is refuser:
                    self._trial_due = 0.0
                    raise failure(server.name, reply, self._timeout)
            data = pack((b"ASKING",)) + command if asking else command
            reply = await server.ask(io, data, 2 if asking else 1)
        return reply

    def _command(self, operation: Operation[Any], names: list[bytes]) -> bytes:
        """Return the script's call for a usual operation, or nothing."""
        if not isinstance(operation, Admit) or operation.peek or self._given_clock:
            return self._new_command(operation, names)
        shape: tuple[object, ...] = ()
        for claim in operation.claims:
            # The end of a calendar's window is in the command, and is good for this second.
            second = self._known.clock.now() // SECOND if claim.terms.dated else 0
            shape = (shape, claim.terms, claim.cost, claim.patience > 0, second)
        joined = self._between_names.join(names)
        template = self._templates.get(shape)
        if template is None:
            command = self._new_command(operation, names)
            template = self._templates.put(shape, command.split(joined, 1))
        return joined.join(template)

    def _new_command(self, operation: Operation[Any], names: list[bytes]) -> bytes:
        now = self._known.clock.now()
        figures = arguments(operation, now or time_ns() // 1000)
        action = b"admit" if isinstance(operation, Admit) else b"settle"
        return call(names, action, now if self._given_clock else 0, figures) if figures else b""

    async def _swap(self, io: IO, swap: Swap) -> Reply:
        names = [self._prefix + hexlify(digest) for digest in swap.digests]
        holds = swap.records is not None and not swap.guessed and not swap.turn
        token = os.urandom(8) if holds else swap.turn or b""
        # Longer than a round trip, and no longer than the script honours.
        hold = int(min(1.5 * self._timeout, 1) * SECOND) if holds else 0
        rest: list[Any] = [swap.now if swap.guessed else b"", token, hold]
        for index, record in enumerate(swap.records or []):
            rest += swap.seen[index][0], record, min(expiry(record), swap.now + HORIZON)
        action = b"read" if swap.records is None and not token else b"swap"
        now = self._known.clock.now() if self._given_clock else 0
        reply = await self.send(io, names[0], call(names, action, now, rest))
        held: list[Versioned] = [(each, None) for each in (reply[1] and swap.records) or reply[2:]]
        return Reply(bool(reply[1]), held, reply[0], token if holds and not reply[1] else None)

    async def _has_keys_together(self, io: IO) -> bool:
        """Whether a script finds each of its keys where a call on that key alone would.

        Behind one address, a cluster refuses such a script, and twemproxy silently runs it on the
        first key's server. Neither says so beforehand, so some spare keys are tried.
        """
        if monotonic() > self._trial_due:
            names = self.spare_names()
            server = self._layout.server_for(names[0]) or await self._layout.find(io, names[0])
            trial = pack(("EVAL", _WRITE_ALL, len(names), *names)) + pack(("DEL", *names))
            try:
                found = await server.ask(io, trial, 2)
            except StoreError as error:
                raise NotAppliedError(*error.args) from None
            self._keys_together = bool(found == len(names))
            if (isinstance(found, int) and found) or "slot" in str(found).lower():
                self._trial_due = monotonic() + _TRIAL_HOLDS_FOR
        return self._keys_together
