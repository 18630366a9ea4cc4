"""Rate limiting for any ASGI app."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, MutableMapping
from functools import partial
from typing import Any, Unpack

from tidegate.errors import ConfigError
from tidegate.failover.backlog import send_owed
from tidegate.gate.gate import Gate
from tidegate.gate.protocols import ASGI
from tidegate.gate.rules import Rules
from tidegate.gate.settings import Options, Settings
from tidegate.gate.source import KEY
from tidegate.runtime.io import AWAITING, on_event_loop
from tidegate.runtime.log import log
from tidegate.web.apps import own_root_path, owner_of
from tidegate.web.asgi_exchange import ASGIExchange, send_refusal
from tidegate.web.error_log import keep_from_error_log

__all__ = ["RateLimitMiddleware"]

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
App = Callable[[Any, Receive, Send], Awaitable[None]]


class Layer:
    """Opens a ticket for each request, decides on any rules, and closes it after the response."""

    def __init__(self, app: App, gate: Gate | None = None) -> None:
        self.app = app
        self.gate = gate
        self.root_path = own_root_path(app)

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            app = partial(_lifespan, self.app) if scope["type"] == "lifespan" else self.app
            await app(scope, receive, send)
            return
        if self.root_path:
            scope["root_path"] = self.root_path
        gate, ticket, exchange = self.gate, scope.get(KEY), None
        # An open ticket is that of a layer further out, which also ends the request.
        if ticket is None or not ticket.is_open:
            send = exchange = ASGIExchange(gate, scope, receive, send)
            ticket, receive = exchange.ticket, exchange.receive
        try:
            refusal = None if gate is None else await gate.admit(AWAITING, scope, ticket)
            if refusal is None:
                await self.app(scope, receive, send)
            elif scope["type"] == "http" or (await receive())["type"] == "websocket.connect":
                await send_refusal(refusal, [], scope, receive, send)
        except Exception as error:
            if exchange is None or not await exchange.answers(error):
                raise
        finally:
            if exchange is not None and exchange.end():
                await exchange.close()


class RateLimitMiddleware(Layer):
    """Decides on each request and WebSocket handshake before `app` sees it."""

    def __init__(self, app: App, rules: Rules | None = None, **options: Unpack[Options]) -> None:
        keep_from_error_log(app)
        try:
            self.settings = Settings(rules, **options)
            self.settings.belong_to(owner_of(app))
        except ConfigError as error:
            # Frameworks build their middleware in the lifespan call, where a server takes an
            # exception to mean that the app has no lifespan, and starts it all the same.
            if not on_event_loop():
                raise
            app, self.settings = partial(fail_to_start, str(error)), Settings(store="memory://")
        super().__init__(app, Gate(ASGI, self.settings))


async def fail_to_start(problem: str, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.failed", "message": f"tidegate: {problem}"})
    raise ConfigError(problem)


async def _lifespan(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Send what stores are owed at shutdown. uvicorn then dies by its signal, with no atexit."""
    app_took_part = False

    async def receive_for_app() -> Any:
        nonlocal app_took_part
        app_took_part = True
        return await receive()

    async def send_in_time(message: Any) -> None:
        if message["type"].startswith("lifespan.shutdown"):
            await send_owed(AWAITING)
        await send(message)

    try:
        await app(scope, receive_for_app, send_in_time)
    except Exception as error:
        if app_took_part:
            raise
        log.info("the app takes no part in the lifespan: %r", error)  # as Django does not
    for _ in () if app_took_part else ("startup", "shutdown"):
        await send_in_time({"type": (await receive())["type"] + ".complete"})
