"""Blocking connections to one server, each used by one thread at a time."""

from __future__ import annotations

import socket
import ssl
from threading import Condition
from time import monotonic
from typing import Any

from hiredis import ProtocolError, Reader

from tidegate.errors import StoreBusyError, StoreError
from tidegate.stores.forks import ForkSafe
from tidegate.stores.redis.server import SURELY_OPEN, Server, new_socket

MOST_CONNECTIONS = 64
_CHUNK = 16384


class _Connection:
    __slots__ = ("era", "reader", "sock", "used")

    def __init__(self, sock: socket.socket, era: int) -> None:
        self.sock = sock
        self.era = era
        self.reader = Reader()
        self.used = 0.0

    def reply(self, timeout: float) -> Any:
        reader, sock = self.reader, self.sock
        # The socket's own timeout finds silence. This one ends a reply that only trickles.
        deadline = monotonic() + 4 * timeout
        while (reply := reader.gets()) is False:
            if monotonic() > deadline:
                raise TimeoutError
            if not (data := sock.recv(_CHUNK)):
                raise ConnectionError("the server closed it")
            reader.feed(data)
        return reply

    def is_open(self, timeout: float) -> bool:
        """Look before sending, because afterwards nobody can tell whether the command ran."""
        self.sock.settimeout(0)
        try:
            self.sock.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            self.sock.settimeout(timeout)
            return True
        except OSError:
            pass
        return False

    def __del__(self) -> None:
        self.sock.close()


class Pool(ForkSafe):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[_Connection] = []
        self._era = 0
        self._failure = ""
        self.after_fork()
        super().__init__()

    def after_fork(self) -> None:
        self._era += 1
        self._idle.clear()
        self._open = self._waiting = 0
        self._freed = Condition()

    def ask(self, commands: bytes, count: int = 1) -> Any:
        """Send `count` commands, once, and return the last one's reply."""
        timeout = self._server.timeout
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = None
        if (
            connection is None
            or connection.era != self._era
            or (monotonic() - connection.used > SURELY_OPEN and not connection.is_open(timeout))
        ):
            connection = self._replace(connection)
        try:
            connection.sock.sendall(commands)
            connection.reader.feed(connection.sock.recv(_CHUNK))
            if (reply := connection.reader.gets()) is False:
                reply = connection.reply(timeout)
            while count := count - 1:
                reply = connection.reply(timeout)
        except BaseException as error:
            raise self._give_up(connection.sock, error) from None
        connection.used = monotonic()
        self._idle.append(connection)
        if self._waiting:
            with self._freed:
                self._freed.notify()
        return reply

    def close(self, failure: str = "") -> None:
        """Close the idle connections now, and those in use when they are next taken."""
        with self._freed:
            self._era += 1
            self._failure = failure
            while connection := self._take_idle():
                connection.sock.close()
                self._open -= 1
            self._freed.notify_all()

    def _take_idle(self) -> _Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _replace(self, stale: _Connection | None) -> _Connection:
        if stale is None and (freed := self._wait_for_room()):
            if freed.era == self._era and freed.is_open(self._server.timeout):
                return freed
            stale = freed
        if stale:
            stale.sock.close()
        server = self._server
        sock = None
        try:
            era = self._era
            sock = _connect(server)
            connection = _Connection(sock, era)
            sock.sendall(server.greeting)
            replies = [connection.reply(server.timeout) for _ in range(server.greeting_replies)]
            server.check_greeting(replies)
        except BaseException as error:
            raise self._give_up(sock, error) from None
        return connection

    def _wait_for_room(self) -> _Connection | None:
        """Return an idle connection, or None when there is room for a new one."""
        era, timeout = self._era, self._server.timeout
        # A little longer than a silent server takes to fail, so that an outage is seen as one.
        deadline = monotonic() + timeout * 1.1
        with self._freed:
            self._waiting += 1
            try:
                while not (connection := self._take_idle()):
                    if era != self._era and self._failure:
                        raise StoreError(self._failure)
                    if self._open < MOST_CONNECTIONS:
                        self._open += 1
                        break
                    if monotonic() >= deadline:
                        raise StoreBusyError(f"every connection to {self._server.name} is in use")
                    self._freed.wait(deadline - monotonic())
                return connection
            finally:
                self._waiting -= 1

    def _give_up(self, sock: socket.socket | None, error: BaseException) -> BaseException:
        """Drop a connection that may still get a reply, and return what to raise."""
        if sock:
            sock.close()
        if isinstance(error, OSError | ProtocolError):
            error = self._server.failure(error)
        with self._freed:
            self._open -= 1
            self._freed.notify()
            if isinstance(error, StoreError):
                self.close(str(error))
        return error


def _connect(server: Server) -> socket.socket:
    deadline = monotonic() + server.timeout
    lookup = server.look_up()
    lookup.exception(server.timeout)
    routes = server.routes(lookup)
    while True:
        family, address = routes[0]
        sock = None
        try:
            sock = new_socket(family)
            sock.settimeout(max(deadline - monotonic(), server.timeout / 10) / len(routes))
            sock.connect(address)
            sock.settimeout(server.timeout)
            if server.tls:
                return server.tls.wrap_socket(sock, server_hostname=server.address[0])
            return sock
        except OSError as error:
            if sock:
                sock.close()
            if not (routes := routes[1:]) or isinstance(error, ssl.SSLError):
                raise
