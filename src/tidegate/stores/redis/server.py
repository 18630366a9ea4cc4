"""One Redis server: where it is, how to greet it, and what its failures mean."""

from __future__ import annotations

import socket
import ssl
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any

from hiredis import ReplyError

from tidegate.errors import StoreError
from tidegate.stores.forks import ForkSafe
from tidegate.stores.redis.script import pack
from tidegate.stores.redis.settings import Address, Login, describe

Route = tuple[socket.AddressFamily, Any]

# No server closes a connection as idle, or restarts, in less time than this.
SURELY_OPEN = 0.001
_KEEPALIVE_SECONDS = 60


class Server(ForkSafe):
    def __init__(
        self, address: Address, login: Login, tls: ssl.SSLContext | None, timeout: float
    ) -> None:
        super().__init__()
        self.address = address
        self.name = describe(address)
        self.tls = tls
        self.timeout = timeout
        self._login = login
        self._lookup: Future[list[Route]] | None = None
        commands: list[tuple[bytes | int, ...]] = []
        if login.user or login.password:
            commands.append((b"AUTH", *filter(None, [login.user]), login.password))
        if login.database:
            commands.append((b"SELECT", login.database))
        # Finds a missing password or a frozen server before any write is sent. An ACL may deny it.
        commands.append((b"PING",))
        self.greeting = b"".join([pack(*command) for command in commands])
        self.greeting_replies = len(commands)

    def after_fork(self) -> None:
        self._lookup = None

    def check_greeting(self, replies: list[Any]) -> None:
        *needed, last = replies
        for reply in needed:
            if isinstance(reply, ReplyError):
                raise self.refusal(reply)
        if isinstance(last, ReplyError) and not str(last).startswith("NOPERM"):
            raise self.refusal(last)

    def look_up(self) -> Future[list[Route]]:
        """Resolve the host. That has no timeout, so a thread does it, which callers may leave."""
        host, port = self.address
        if port and not _is_numeric(host):
            with self.lock:
                if self._lookup is None:
                    self._lookup = Future()
                    self._lookup.set_running_or_notify_cancel()
                    Thread(target=self._resolve, args=(self._lookup,), daemon=True).start()
                return self._lookup
        known: Future[list[Route]] = Future()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        known.set_result([(family, self.address) if port else (socket.AF_UNIX, host)])
        return known

    def routes(self, lookup: Future[list[Route]]) -> list[Route]:
        """Use up a finished lookup. One that came too late for its caller serves the next."""
        self._lookup = None
        return lookup.result()

    def failure(self, error: Exception) -> StoreError:
        if isinstance(error, TimeoutError):
            return StoreError(f"{self.name} did not answer within {self.timeout:g} s")
        return StoreError(f"the connection to {self.name} failed: {error}")

    def refusal(self, reply: ReplyError) -> StoreError:
        text = str(reply)
        if text.startswith("WRONGPASS") or "invalid password" in text:
            problem = "wrong password or user name; correct the store URL"
        elif text.startswith("NOAUTH"):
            problem = "a password is needed; add it to the store URL, as in redis://:PASSWORD@host"
        elif "without any password configured" in text:
            problem = "the server has no password, but the store URL gives one"
        elif text.startswith("MOVED"):
            problem = "this is a Cluster node; use redis+cluster://"
        elif text.startswith("ERR unknown command"):
            # The rest quotes the arguments, and those of AUTH are the password.
            problem = text.partition(", with")[0]
        else:
            problem = text.partition(" script: ")[0]
        return StoreError(f"{self.name} refused: {problem}")

    def _resolve(self, lookup: Future[list[Route]]) -> None:
        try:
            found = socket.getaddrinfo(*self.address, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            self._lookup = None
            lookup.set_exception(OSError(f"cannot resolve its name ({error})"))
        else:
            lookup.set_result([(family, address) for family, *_, address in found])


def new_socket(family: socket.AddressFamily) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    if family in (socket.AF_INET, socket.AF_INET6):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A firewall that forgets an idle connection would make the next hit look like an outage.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
    return sock


def _is_numeric(host: str) -> bool:
    with suppress(OSError):
        return bool(socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host))
    return False
