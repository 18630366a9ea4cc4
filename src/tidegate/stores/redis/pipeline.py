"""One connection from an event loop to a server, shared by all of that loop's tasks.

Commands are written in the order of their futures and without waiting for earlier replies, so
batches overlap. A cancelled caller's future stays in line, and its reply is dropped.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from itertools import islice
from time import monotonic
from typing import Any

from hiredis import ProtocolError

from tidegate.errors import StoreBusyError, StoreError
from tidegate.stores.redis.server import CHUNK, NOT_READY, SURELY_OPEN, Dial, Link, Server

# Small enough that the server works on one batch while this process prepares the next.
_BATCH = 16
_TICKS_A_TIMEOUT = 8
_TICKS_UNTIL_BUSY = 2 * _TICKS_A_TIMEOUT


class Pipeline:
    def __init__(
        self, server: Server, loop: asyncio.AbstractEventLoop, on_close: Callable[[Pipeline], None]
    ) -> None:
        self._server = server
        self._loop = loop
        self._on_close = on_close
        self._dial: Dial | None = None
        self._link: Link | None = None
        self._closed = self._flush_due = self._clogged = False
        self._unsent: list[bytes] = []
        self._futures: deque[asyncio.Future[Any]] = deque()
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
        if self._futures or not self._link or monotonic() - self._last_tick < SURELY_OPEN:
            return False
        return not self._link.is_open()

    def close(self, error: StoreError | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        self._on_close(self)
        self._opening.cancel()
        if self._timer:
            self._timer.cancel()
        if dial := self._dial:
            self._dial = None
            self._server.late.append(dial)
        if link := self._link:
            self._link = None
            self._loop.remove_reader(link.sock.fileno())
            self._loop.remove_writer(link.sock.fileno())
            link.sock.close()
        error = error or StoreBusyError(f"the connection to {self._server.name} was closed here")
        while self._futures:
            if not (future := self._futures.popleft()).done():
                future.set_exception(type(error)(*error.args))

    def retire(self) -> None:
        if self._futures:
            self._loop.call_later(self._server.timeout, self.retire)
        else:
            self.close()

    def _read(self, link: Link) -> None:
        next_reply, futures = link.reader.gets, self._futures
        waiting = len(futures)
        try:
            if not (data := link.sock.recv(CHUNK)):
                raise ConnectionError("the server closed it")
            link.reader.feed(data)
            while (reply := next_reply()) is not False:
                if not (future := futures.popleft()).done():
                    future.set_result(reply)
        except NOT_READY:
            pass
        except OSError as error:
            self.close(self._server.failure(error))
        except (ProtocolError, IndexError):
            self.close(self._server.failure(ConnectionError("the replies are not those of Redis")))
        self._hear()
        self._answered += waiting - len(futures)

    def _flush(self) -> None:
        if self._link and self._unsent and not self._clogged:
            self._write(self._link)

    def _write(self, link: Link) -> None:
        data = b"".join(self._unsent)
        try:
            while data:
                data = data[link.sock.send(data) :]
        except NOT_READY:
            pass
        except OSError as error:
            self.close(self._server.failure(error))
            return
        self._unsent[:] = [data] if data else ()
        if data and not self._clogged:
            self._loop.add_writer(link.sock.fileno(), self._write, link)
        elif self._clogged and not data:
            self._loop.remove_writer(link.sock.fileno())
        self._clogged = bool(data)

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
        if self._dial and (self._dial.reached or self._dial.done()):
            self._hear()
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
        try:
            await anext(self._lifetime)
            self._hear()
            self._dial = self._server.dial()
            link = await asyncio.wrap_future(self._dial)
        except StoreError as error:
            self.close(error)
        except BaseException:
            self.close()
            raise
        else:
            self._dial, self._link = None, link
            link.sock.setblocking(False)
            self._loop.add_reader(link.sock.fileno(), self._read, link)
            self._hear()
            self._flush()

    async def _until_shutdown(self) -> AsyncGenerator[None, None]:
        """A loop closes its generators as it shuts down, which is the only notice it gives."""
        try:
            yield
        finally:
            self.close()
