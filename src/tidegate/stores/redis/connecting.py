"""How redis-py is set up to reach a server, and what its errors mean."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import redis.asyncio
from redis import CredentialProvider, ResponseError

from tidegate.errors import NotAppliedError, StoreError
from tidegate.runtime.background import in_thread
from tidegate.runtime.io import AWAITING, BLOCKING, IO, run_now
from tidegate.runtime.log import log
from tidegate.stores.breaker import Breaker
from tidegate.stores.redis.urls import Deployment
from tidegate.stores.remote import RemoteStore, connect_timeout
from tidegate.stores.urls import Address, describe

# Azure ends a connection as its token expires, and its library renews tokens five minutes ahead.
_TOKEN_LOGIN_LASTS = 120.0
_EVICTS = (
    "{} has maxmemory-policy {}, so whenever it is full it evicts counts and blocks, and those "
    "clients start afresh; set the policy to noeviction, or use a server that never fills"
)


def failure(server: str, error: BaseException, seconds: float, sent: bool = True) -> StoreError:
    """Say what went wrong, with no password, and whether a command may have run."""
    code = getattr(error, "status_code", None)
    # An unknown command is quoted with its arguments, and those of AUTH are the password.
    text = str(error).partition(", with args")[0].partition(" script: ")[0]
    text = re.sub(r"<redis\..*?> - \w+:\w+: ", "", text)  # all of a Sentinel's settings
    text = f"{code} {text}" if code and not text.startswith(code) else text
    # An error with no code of its own may be a proxy's, for a reply that it lost.
    kind = StoreError if sent and code in (None, "ERR") else NotAppliedError
    if isinstance(error, redis.TimeoutError):
        when = "" if sent else " while connecting"
        return kind(f"{server} did not answer within {seconds:g} s{when}")
    return kind(
        f"{server} refused: {text}" if code else f"the connection to {server} failed: {text}"
    )


class Login(CredentialProvider):
    def __init__(self, current: Callable[[], tuple[str, str]]) -> None:
        self._current = current

    def get_credentials(self) -> Any:
        user, password = self._current()
        parts = [user, password] if user else [password] if password else []
        return tuple(part.encode(errors="surrogateescape") for part in parts)

    async def get_credentials_async(self) -> Any:
        return await asyncio.wrap_future(in_thread("tidegate-dial", self.get_credentials))


def client_options(deployment: Deployment, store: RemoteStore) -> dict[str, Any]:
    # Proxies know neither HELLO nor CLIENT, which version 3 and the driver's name would send.
    login = Login(partial(store.current_login, *deployment.login))
    return {"protocol": 2, "driver_info": None, "credential_provider": login, **deployment.tls}


class Connector:
    """Makes bare connections to one server. Unlike redis-py's clients, they never send again."""

    def __init__(
        self, address: Address, deployment: Deployment, store: RemoteStore, breaker: Breaker
    ) -> None:
        self.address, self.name, self.breaker = address, describe(address), breaker
        self.timeout = store.timeout
        self.caution = ""
        """Why the server's settings can lose counts, as of the last login."""
        self._deployment, self._store = deployment, store

    def login_ends(self) -> float:
        return monotonic() + _TOKEN_LOGIN_LASTS if self._store.credentials else float("inf")

    def connect(self) -> Any:
        connection = self._new(redis)
        run_now(self._log_in(BLOCKING, connection))
        connection.update_current_socket_timeout(self.timeout)
        return connection

    async def on_loop(self) -> AsyncGenerator[Any, None]:
        """Yield a connection. The loop closes a generator once it is dropped, or at its own end."""
        connection = self._new(redis.asyncio)
        try:
            await self._log_in(AWAITING, connection)
            connection.socket_timeout = None  # its pipeline keeps the deadline
            yield connection
        finally:
            await connection.disconnect(nowait=True)

    def _new(self, package: Any) -> Any:
        # Callers wait only briefly for a server that is known to be down.
        step = self.timeout if self.breaker.cause else connect_timeout(self.timeout)
        options = client_options(self._deployment, self._store)
        options.update(db=self._deployment.db, socket_timeout=step, socket_connect_timeout=step)
        host, port = self.address
        if not port:
            return package.UnixDomainSocketConnection(path=host, **options)
        kind = package.SSLConnection if self._deployment.tls else package.Connection
        return kind(host=host, port=port, **options)

    async def _log_in(self, io: IO, connection: Any) -> None:
        """Get one reply, which finds a missing password or a frozen server before any write."""
        send, read, info = connection.send_command, connection.read_response, ""
        try:
            if self._deployment.tls and not io.blocking:  # reading certificates takes milliseconds
                await asyncio.wrap_future(in_thread("tidegate-dial", connection.ssl_context.get))
            await io.call(connection.connect, connection.connect)
            with suppress(ResponseError):  # the user may not run the command
                try:
                    await io.call(send, send, "INFO", "memory")
                    info = str(await io.call(read, read))
                except redis.ConnectionError as error:
                    if error.status_code:
                        raise
                    # twemproxy hangs up on a command that it does not know.
                    await io.call(send, send, "PING")
                    await io.call(read, read)
        except Exception as error:
            raise failure(self.name, error, connection.socket_timeout, sent=False) from None
        found = re.search(r"maxmemory:[1-9].*maxmemory_policy:((?:volatile|allkeys)-[a-z]+)", info)
        earlier, self.caution = self.caution, _EVICTS.format(self.name, found[1]) if found else ""
        if self.caution and self.caution != earlier:
            log.warning("%s", self.caution)
