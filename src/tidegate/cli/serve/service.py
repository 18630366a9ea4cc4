# Compiled by mypyc.
"""The ASGI app that answers gateways."""

from __future__ import annotations

import json
from collections.abc import Callable
from time import monotonic
from typing import Any, Final, final

from tidegate.cli.serve.checks import (
    ENVOY,
    FORWARDED,
    GATEWAYS,
    ORIGINAL,
    Check,
    GatewaySource,
    kinds_in,
)
from tidegate.errors import StoreError
from tidegate.failover.backlog import send_owed
from tidegate.gate.gate import Gate
from tidegate.gate.refusals import HTML, Refusal
from tidegate.gate.reloading import LivePolicy
from tidegate.gate.settings import Settings
from tidegate.gate.ticket import Ticket
from tidegate.runtime.io import AWAITING
from tidegate.runtime.log import log

Reply = tuple[int, list[tuple[bytes, bytes]], bytes]
"""A status, headers and a body."""


_SECONDS_BETWEEN_COMPLAINTS: Final = 10
_UNAVAILABLE = Refusal(503, "rate limiting is unavailable", retry_after=1)
_NO_KIND = (
    "this is not a check: nginx must set X-Original-Method and X-Original-URI, Caddy and Traefik "
    f"X-Forwarded-Method and X-Forwarded-Uri, and Envoy the path_prefix {ENVOY}"
)
_BOTH_KINDS = (
    "a check has both X-Original and X-Forwarded headers for its method or URI, so the client may "
    f"have written some; have the gateway ask the path with its own name: {', '.join(GATEWAYS)}"
)


@final
class DecisionService:
    def __init__(
        self, policy: LivePolicy[Settings], metrics: Callable[[], Reply] | None = None
    ) -> None:
        self._policy = policy
        self._gate = Gate(GatewaySource(), policy.settings)
        self._metrics = metrics
        self._quiet_until = 0.0

    async def serve(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await send_owed(AWAITING)  # a server's worker may end without running exit handlers
            await send({"type": "lifespan.shutdown.complete"})
            return
        check = self._read(scope, receive)
        if isinstance(check, Check):
            ticket = Ticket()
            try:
                await self._gate.admit(AWAITING, check, ticket)
            except StoreError as error:
                ticket.refusal = _UNAVAILABLE
                self._complain(str(error))
            finally:
                if check.inbox is not None:
                    check.inbox.close()
            status, headers, body = _verdict(ticket, check)
        else:
            status, headers, body = check
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _read(self, scope: Any, receive: Any) -> Check | Reply:
        """Return the request that a gateway asks about, or the reply to anything else."""
        path = scope["path"]
        names = GATEWAYS.get(path)
        if names is None and not path.startswith(ENVOY + "/"):
            if page := self._page(path):
                return page
            kinds = kinds_in(scope)
            if len(kinds) != 1:
                return self._reject(403, _BOTH_KINDS) if kinds else self._reject(404, _NO_KIND)
            names = kinds[0]
        try:
            return Check(scope, receive, names)
        except KeyError as missing:
            return self._reject(500, f"the gateway must set the header {missing.args[0].decode()}")

    def _reject(self, status: int, complaint: str) -> Reply:
        """nginx shows nobody the body, so the complaint is logged too."""
        self._complain(complaint)
        return _json(status, error=complaint)

    def _complain(self, complaint: str) -> None:
        if monotonic() >= self._quiet_until:
            self._quiet_until = monotonic() + _SECONDS_BETWEEN_COMPLAINTS
            log.error("%s", complaint)

    def _page(self, path: str) -> Reply | None:
        if path == "/health":
            return _json(200, status="ok", policy="stale" if self._policy.stale else "current")
        if path == "/metrics":
            return self._metrics() if self._metrics else _json(404, error="start with --metrics")
        return None


def _verdict(ticket: Ticket, check: Check) -> Reply:
    refusal = ticket.refusal
    if refusal is None:
        # Caddy and Traefik show a client no header of an admission.
        return 200, [] if check.names is FORWARDED else ticket.headers(as_bytes=True), b""
    headers = ticket.headers(as_bytes=True)
    if check.names is not ORIGINAL:
        headers.append((b"content-type", refusal.content_type.encode()))
        return refusal.status, headers, refusal.body
    # auth_request turns a 429 into a 500, and never reads a body.
    body = refusal.body
    if refusal.content_type == HTML:  # a header cannot hold a page, and nginx calls it JSON
        body = json.dumps({"error": refusal.message}).encode()
    headers += (b"tidegate-status", b"%d" % refusal.status), (b"tidegate-body", body)
    return 403, headers, b""


def _json(code: int, **fields: str) -> Reply:
    return code, [(b"content-type", b"application/json")], json.dumps(fields).encode()
