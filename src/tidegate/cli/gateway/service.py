"""The ASGI app that answers gateways."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable

from tidegate.cli.gateway.reloading import LivePolicy
from tidegate.cli.gateway.requests import ENVOY, GATEWAYS, NGINX, GatewayRequest
from tidegate.errors import StoreError
from tidegate.web.asgi import Scope, Send
from tidegate.web.drivers import AWAITING
from tidegate.web.inbox import Receive
from tidegate.web.refusals import Refusal

Headers = list[tuple[bytes, bytes]]
Reply = tuple[int, Headers, bytes]

log = logging.getLogger("tidegate")

_EMPTY = (b"content-length", b"0")
_END = {"type": "http.response.body"}
_JSON = (b"content-type", b"application/json")


class DecisionService:
    def __init__(self, policy: LivePolicy, metrics: Callable[[], Reply] | None = None) -> None:
        self._policy = policy
        self._metrics = metrics
        self._complaints: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        path = scope["path"]
        names = GATEWAYS.get(path)
        if names is None and not path.startswith(ENVOY + "/"):
            return await _reply(send, *self._page(path))
        try:
            request = GatewayRequest(scope, receive, names)
        except KeyError as missing:
            return await _reply(send, *self._misconfigured(missing.args[0].decode()))
        engine = self._policy.engine
        try:
            rest = engine.begin(request, None, AWAITING)
            refusal = None if rest is None else await rest
        except StoreError:
            refusal = request.refusal = Refusal(503, "rate limiting is unavailable", retry_after=1)
        finally:
            if request.inbox:
                request.inbox.close()
        if refusal is not None:
            return await _reply(send, *_refusal(refusal, engine.byte_headers(request), path))
        # Caddy and Traefik give a client no header of an admission. Envoy admits only on 200.
        headers = engine.byte_headers(request) if path == NGINX or names is None else []
        headers.append(_EMPTY)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return await send(_END)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        watcher = asyncio.create_task(self._policy.watch())
        await send({"type": "lifespan.startup.complete"})
        await receive()
        watcher.cancel()
        await send({"type": "lifespan.shutdown.complete"})

    def _page(self, path: str) -> Reply:
        if path == "/health":
            return _json(200, status="ok", policy="stale" if self._policy.stale else "current")
        if path == "/metrics" and self._metrics:
            return self._metrics()
        paths = ", ".join([*GATEWAYS, ENVOY + "/..."])
        return _json(404, error=f"a gateway asks the path with its own name: {paths}")

    def _misconfigured(self, header: str) -> Reply:
        complaint = f"the gateway must set the header {header}"
        if complaint not in self._complaints:
            self._complaints.add(complaint)
            log.error("%s", complaint)
        return _json(500, error=complaint)


def _refusal(refusal: Refusal, headers: Headers, path: str) -> Reply:
    content_type = refusal.content_type.encode()
    if path != NGINX:
        return refusal.status, [*headers, (b"content-type", content_type)], refusal.body
    # auth_request turns a 429 into a 500, and never reads a body.
    real = [(b"tidegate-status", b"%d" % refusal.status), (b"tidegate-body", refusal.body)]
    return 403, headers + real, b""


def _json(status: int, /, **fields: str) -> Reply:
    return status, [_JSON], json.dumps(fields).encode()


async def _reply(send: Send, status: int, headers: Headers, body: bytes) -> None:
    headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
