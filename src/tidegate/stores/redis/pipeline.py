"""One connection from an event loop to a server, shared by all of that loop's tasks.

Commands are written in the order of their futures and without waiting for earlier replies, so
batches overlap. A cancelled caller's future stays in line, and its reply is dropped.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from itertools import islice
from socket import MSG_PEEK, socket
from time import monotonic
from typing import Any, cast

from hiredis import ProtocolError, Reader

from tidegate.errors import StoreBusyError, StoreError
from tidegate.stores.redis.server import SURELY_OPEN, Server, new_socket

# Small enough that the server works on one batch while this process prepares the next.
_BATCH = 16
_TICKS_A_TIMEOUT = 8
_TICKS_UNTIL_BUSY = 2 * _TICKS_A_TIMEOUT


class Pipeline(asyncio.Protocol):
    def __init__(
        self, server: Server, loop: asyncio.AbstractEventLoop, on_close: Callable[[Pipeline], None]
    ) -> None:
        self._server = server
        self._loop = loop
        self._on_close = on_close
        self._reader = Reader()
        self._transport: asyncio.Transport | None = None
        self._spyhole: socket | None = None
        self._ready = self._closed = self._flush_due = False
        self._unsent: list[bytes] = []
        self._futures: deque[asyncio.Future[Any]] = deque()
        self._greetings: list[Any] = []
        self._timer: asyncio.TimerHandle | None = None
        self._silence = self._last_tick = 0.0
        self._ticks = self._answered = self._asked_by_last_round = 0
        self._lifetime = self._until_shutdown()
        self._opening = loop.create_task(self._open())

    def ask(self, commands: bytes, count: int = 1) -> asyncio.Future[Any]:
        """Send `count` commands, once. The future gets the last one's reply."""
        futures, unsent = self._futures, self._unsent
        if not futures:
            self._hear()
            if self._timer is None:
                self._wait_a_tick()
        future = self._loop.create_future()
        while count := count - 1:
            future.cancel()
            futures.append(future)
            future = self._loop.create_future()
        futures.append(future)
        unsent.append(commands)
        if len(futures) == 1 or len(unsent) >= _BATCH:
            self._flush()
        elif not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush_rest)
        return future

    def hung_up(self) -> bool:
        """Look before sending on an idle connection, as the loop may not have yet."""
        if self._futures or not self._spyhole or monotonic() - self._last_tick < SURELY_OPEN:
            return False
        try:
            self._spyhole.recv(1, MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def close(self, error: StoreError | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        self._on_close(self)
        self._opening.cancel()
        if self._timer:
            self._timer.cancel()
        if self._spyhole:
            self._spyhole.close()
        if self._transport:
            self._transport.abort()
        error = error or StoreBusyError(f"the connection to {self._server.name} was closed here")
        while self._futures:
            if not (future := self._futures.popleft()).done():
                future.set_exception(type(error)(*error.args))

    def retire(self) -> None:
        if self._futures:
            self._loop.call_later(self._server.timeout, self.retire)
        else:
            self.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._hear()
        self._transport.write(self._server.greeting)

    def data_received(self, data: bytes) -> None:
        self._hear()
        self._reader.feed(data)
        next_reply, futures = self._reader.gets, self._futures
        waiting = len(futures)
        try:
            while (reply := next_reply()) is not False:
                if not self._ready:
                    self._greeted(reply)
                elif not (future := futures.popleft()).done():
                    future.set_result(reply)
        except StoreError as error:
            self.close(error)
        except (ProtocolError, IndexError):
            self.close(self._server.failure(ConnectionError("the replies are not those of Redis")))
        self._answered += waiting - len(futures)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(self._server.failure(exc or ConnectionError("the server closed it")))

    def _greeted(self, reply: Any) -> None:
        self._greetings.append(reply)
        if len(self._greetings) == self._server.greeting_replies:
            self._server.check_greeting(self._greetings)
            self._ready = True
            self._flush()

    def _flush(self) -> None:
        if self._ready and self._transport and self._unsent and not self._closed:
            self._transport.write(b"".join(self._unsent))
            self._unsent.clear()

    def _flush_rest(self) -> None:
        self._flush_due = False
        self._flush()

    def _hear(self) -> None:
        self._silence = 0.0
        self._last_tick = monotonic()

    def _wait_a_tick(self) -> None:
        timeout = self._server.timeout
        length = min(timeout / _TICKS_A_TIMEOUT, max(timeout - self._silence, 0.001))
        self._timer = self._loop.call_later(length, self._tick)

    def _tick(self) -> None:
        self._timer = None
        if not self._futures:
            return
        # A late tick means that the loop was busy. That time is not the server's silence.
        now, timeout = monotonic(), self._server.timeout
        self._silence += min(now - self._last_tick, 1.25 * timeout / _TICKS_A_TIMEOUT)
        self._last_tick = now
        if self._silence >= timeout:
            self.close(self._server.failure(TimeoutError()))
            return
        self._ticks += 1
        if self._ticks % _TICKS_UNTIL_BUSY == 0:
            overdue = max(self._asked_by_last_round - self._answered, 0)
            for future in islice(self._futures, overdue):
                if not future.done():
                    future.set_exception(StoreBusyError(f"{self._server.name} is overloaded"))
            self._asked_by_last_round = self._answered + len(self._futures)
        self._wait_a_tick()

    async def _open(self) -> None:
        server = self._server
        try:
            await anext(self._lifetime)
            self._hear()
            sock = await self._connect()
            self._spyhole = sock.dup()
            self._hear()
            hostname = server.address[0] if server.tls else None
            await self._loop.create_connection(
                lambda: self, sock=sock, ssl=server.tls, server_hostname=hostname
            )
        except OSError as error:
            self.close(server.failure(error))
        except BaseException:
            self.close()
            raise

    async def _connect(self) -> socket:
        server = self._server
        lookup = server.look_up()
        if not lookup.done():
            with suppress(OSError):
                await asyncio.wrap_future(lookup)
        *first_choices, last_choice = server.routes(lookup)
        for route in first_choices:
            with suppress(OSError):
                async with asyncio.timeout(server.timeout / (len(first_choices) + 1)):
                    return await self._dial(*route)
        return await self._dial(*last_choice)

    async def _dial(self, family: Any, address: Any) -> socket:
        sock = new_socket(family)
        try:
            sock.setblocking(False)
            await self._loop.sock_connect(sock, address)
        except BaseException:
            sock.close()
            raise
        return sock

    async def _until_shutdown(self) -> AsyncGenerator[None, None]:
        """A loop closes its generators as it shuts down, which is the only notice it gives."""
        try:
            yield
        finally:
            self.close()
