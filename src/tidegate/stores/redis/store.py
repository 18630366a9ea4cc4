"""The Redis store."""

from __future__ import annotations

import asyncio
import os
import re
from binascii import hexlify
from typing import Any, TypeVar

from hiredis import ReplyError

from tidegate.algorithms.meter import SECOND
from tidegate.algorithms.operations import Key, Operation
from tidegate.errors import StoreError
from tidegate.stores.base import DIGEST_SIZE
from tidegate.stores.batching import Call, TaskBatcher, ThreadBatcher, rehearse
from tidegate.stores.clock import Clock
from tidegate.stores.network import NetworkStore
from tidegate.stores.redis.layouts import Cluster, OneServer, SentinelGroup
from tidegate.stores.redis.node import Node
from tidegate.stores.redis.pool import MOST_CONNECTIONS
from tidegate.stores.redis.router import Router
from tidegate.stores.redis.script import SCRIPTED, Script, pack, result
from tidegate.stores.redis.settings import parse_url
from tidegate.stores.steps import Steps, arun_steps, run_steps
from tidegate.stores.stepwise import arun_stepwise, run_stepwise

T = TypeVar("T")

_LAYOUTS = {"sentinel": SentinelGroup, "cluster": Cluster}


class RedisStore(NetworkStore):
    several_servers = True

    def __init__(self, url: str, *, clock: Clock | None, timeout: float | None) -> None:
        settings = parse_url(url)
        super().__init__(url, clock=clock, timeout=timeout)
        self._prefix = settings.prefix
        self._sharded = settings.layout == "cluster"
        layout = _LAYOUTS.get(settings.layout, OneServer)(settings, self.timeout, self.breaker)
        self._router = Router(layout, self.timeout)
        self._script = Script(self.name_of, clock)
        # Shorter than others will wait for it, in case its owner dies.
        self._hold = int(min(self.timeout / 2, 1) * SECOND)
        self._threads = ThreadBatcher(self._settle, width=MOST_CONNECTIONS, patience=self.timeout)
        self._tasks = TaskBatcher(self._asettle, width=MOST_CONNECTIONS, patience=self.timeout)

    def name_of(self, key: Key) -> bytes:
        """Return the name of `key` in Redis."""
        return self._prefix + hexlify(self.digest(key))

    def exchange(self, operation: Operation[T]) -> T:
        if type(operation) not in SCRIPTED:
            return self._threads.run(operation)
        if self._sharded and len(operation.keys) > 1:
            return run_stepwise(self.exchange, operation)
        name = self.name_of(operation.keys[0])
        return result(operation, self._router.run((name, self._script.command(operation, name))))

    async def aexchange(self, operation: Operation[T]) -> T:
        if type(operation) not in SCRIPTED:
            return await self._tasks.run(operation)
        if self._sharded and len(operation.keys) > 1:
            return await arun_stepwise(self.aexchange, operation)
        name = self.name_of(operation.keys[0])
        reply = await self._router.arun((name, self._script.command(operation, name)))
        return result(operation, reply)

    def erase(self) -> None:
        layout = self._router.layout
        run_steps(layout.discover())
        # The exact length spares the keys of a store whose prefix begins with this one.
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", self._prefix) + b"[0-9a-f]" * 2 * DIGEST_SIZE
        for node in layout.primaries():
            cursor = None
            while cursor != b"0":
                scan = pack("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
                cursor, names = _checked(node, scan, 1)
                if names:
                    # One key a command, because a Cluster node takes no two slots in one.
                    deletions = b"".join([pack("DEL", name) for name in names])
                    _checked(node, deletions, len(names))

    def close(self) -> None:
        for node in self._router.layout.nodes.copy().values():
            node.close()

    async def aclose(self) -> None:
        self.close()
        # One turn of the loop closes the transports, and the next their sockets.
        await asyncio.sleep(0)
        await asyncio.sleep(0)

    def _settle(self, calls: list[Call]) -> None:
        for swap in self._swaps(calls):
            run_steps(swap)

    async def _asettle(self, calls: list[Call]) -> None:
        await asyncio.gather(*map(arun_steps, self._swaps(calls)))

    def _swaps(self, calls: list[Call]) -> list[Steps[None]]:
        by_key: dict[Key, list[Call]] = {}
        for call in calls:
            by_key.setdefault(call.operation.keys[0], []).append(call)
        return [self._swap(key, sharing) for key, sharing in by_key.items()]

    def _swap(self, key: Key, calls: list[Call]) -> Steps[None]:
        """Read, run `calls` in Python, and swap. After a lost race the key is held for one more."""
        name, token = self.name_of(key), os.urandom(8)
        results: list[object]
        try:
            seen, now = yield self._router, (name, self._script.read(name))
            for hold in (self._hold, 0):
                records = {key: seen}
                results = rehearse(calls, records, now)
                if hold and records[key] == seen:
                    break
                swap = self._script.swap(name, seen, records[key], token, hold)
                if (lost := (yield self._router, (name, swap))) is None:
                    break
                seen, now = lost
            else:
                return
        except StoreError as error:
            results = [error] * len(calls)
        for call, outcome in zip(calls, results, strict=True):
            call.finish(outcome)


def _checked(node: Node, commands: bytes, count: int) -> Any:
    reply = node.ask(commands, count)
    if isinstance(reply, ReplyError):
        raise node.server.refusal(reply)
    return reply
