# Compiled by mypyc.
"""One request and its response, as they pass through an ASGI layer."""

from __future__ import annotations

import asyncio
import inspect
import sys
from contextlib import suppress
from typing import Any, Final, final

from tidegate.core.headers import Lines, with_ours
from tidegate.gate.gate import Gate
from tidegate.gate.leaving import Inbox
from tidegate.gate.lookup import refusal_in
from tidegate.gate.protocols import ASGI
from tidegate.gate.refusals import Refusal
from tidegate.gate.source import KEY
from tidegate.gate.ticket import Ticket
from tidegate.runtime.io import AWAITING

POLICY_VIOLATION: Final = 1008

_STARTS: Final = {
    "http.response.start": 200,
    "websocket.http.response.start": 403,
    "websocket.accept": 101,
}
_FOR_CORS: Final = (b"access-control-", b"vary")
_BODIES: Final = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")


@final
class ASGIExchange:
    """Passes a response on, unbuffered, adding the headers and freeing slots when it ends."""

    def __init__(self, gate: Gate | None, scope: dict[str, Any], receive: Any, send: Any) -> None:
        self.ticket = scope[KEY] = Ticket()
        self.ticket.connection = self
        self._gate = gate
        self._scope = scope
        self._receive = receive
        self._send = send
        self._started = ""
        """The type of the message that began the response."""
        self._replaced = False
        self._failed = False
        self._inbox: Inbox | None = None
        self._watcher: asyncio.Future[None] | None = None

    def __call__(self, message: Any) -> Any:
        """Stand in for the server's `send`. Its own awaitable goes back where we need not wait."""
        ticket = self.ticket
        if not self._started:
            is_error = message.get("status") == 500
            if is_error:  # Starlette and Litestar send their page while they handle the exception
                ticket.overruling = refusal_in(sys.exception()) or ticket.overruling
            # Some handlers of every exception make a 500 of a route's refusal.
            if ticket.overruling is not None or (is_error and ticket.refusal is not None):
                return self._refuse(message.get("headers") or ())
        # The start of an HTTP response frees no slot.
        if self._replaced or ticket.on_trial or (ticket.slots and "status" not in message):
            return self._account_for(message)
        return self._send(message if self._started else self._with_headers(message))

    def receive(self) -> Any:
        """Stand in for the server's `receive`, with what was read while the request waited."""
        return self._receive() if self._inbox is None else self._inbox.receive()

    def listen(self) -> Inbox:
        if self._inbox is None:
            self._inbox = Inbox(self._receive)
        return self._inbox

    async def answers(self, error: Exception) -> bool:
        """Return whether what the app raised was a refusal, and has now been answered."""
        raised = refusal_in(error)
        if raised is not None and not self._replaced and self._started in ("", "websocket.accept"):
            self.ticket.overruling = raised
            await self._refuse(())
        self._failed = raised is None or not self._replaced
        return not self._failed

    def end(self) -> bool:
        """Return whether there is still something to `close`."""
        self.ticket.is_open, self.ticket.connection = False, None
        self.ticket.leave_auto_caps()
        return self.ticket.owes or self._inbox is not None

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        if self._inbox:
            self._inbox.close()
        await self.ticket.finish(AWAITING, 500 if self._failed else None)

    async def _account_for(self, message: Any) -> None:
        if self._replaced:
            return
        ticket, kind = self.ticket, message["type"]
        if not self._started:
            if kind in _STARTS:
                await ticket.count(AWAITING, int(message.get("status", _STARTS[kind])))
            elif kind == "websocket.close":
                await ticket.finish(AWAITING, 403)
            message = self._with_headers(message)
        elif ticket.slots and kind in _BODIES:
            if not message.get("more_body"):
                await self._send(message)
                await ticket.finish(AWAITING)
                return
            self._watcher = self._watcher or asyncio.ensure_future(self._finish_when_left())
        await self._send(message)

    def _with_headers(self, message: Any) -> Any:
        changed: dict[str, Any] = dict(message)
        kind: str = changed["type"]
        if kind in _STARTS:
            self._started = kind
            if ours := self.ticket.headers(changed.get("status", 200), True):
                changed["headers"] = with_ours(changed.get("headers") or (), ours)
        return changed

    async def _refuse(self, theirs: Any) -> None:
        """Send the refusal in place of the app's response, whose CORS headers a browser needs."""
        ticket = self.ticket
        refusal, raised, ticket.overruling = ticket.refusal, ticket.overruling, None
        if raised is not None:
            refusal = await (self._gate or Gate(ASGI)).answer(AWAITING, self._scope, ticket, raised)
        assert refusal is not None
        if self._started:
            close = {"type": "websocket.close", "code": POLICY_VIOLATION}
            await self._send({**close, "reason": refusal.message})
        else:
            kept = [line for line in theirs if line[0].lower().startswith(_FOR_CORS)]
            await send_refusal(refusal, kept, self._scope, self.receive, self._account_for)
        self._replaced = True

    async def _finish_when_left(self) -> None:
        # Servers may drop what is sent to a client that left, and never tell the sender.
        await self.listen().until_left()
        await asyncio.shield(self.ticket.finish(AWAITING))


async def send_refusal(refusal: Refusal, more: Lines, scope: Any, receive: Any, send: Any) -> None:
    """Answer a request or a WebSocket handshake. `send` is to add the ticket's headers."""
    prefix = "websocket." if scope["type"] == "websocket" else ""

    async def send_http(message: Any) -> None:
        message = {**message, "type": prefix + message["type"]}
        if "status" in message:
            message["status"] = refusal.status_over(message["status"])
            message["headers"] = [*message.get("headers", ()), *more]
        await send(message)

    with suppress(OSError):  # the client has left
        if prefix and "websocket.http.response" not in (scope.get("extensions") or ()):
            await send({"type": "websocket.close", "code": POLICY_VIOLATION})
        elif callable(refusal.custom):
            await refusal.custom({"method": "GET", **scope, "type": "http"}, receive, send_http)
        else:
            # Django's response, say, is right for the app's own requests, but is no ASGI app.
            if not hasattr(refusal.custom, "headers"):
                refusal.reject_custom("a response")
            headers = [
                (b"content-type", refusal.content_type.encode()),
                (b"content-length", b"%d" % len(refusal.body)),
            ]
            start = {"type": "http.response.start", "status": refusal.status, "headers": headers}
            await send_http(start)
            await send_http({"type": "http.response.body", "body": refusal.body})


# asgiref warns of a `send` that does not look like a coroutine function.
if sys.version_info >= (3, 12):
    inspect.markcoroutinefunction(ASGIExchange)
else:
    setattr(ASGIExchange, "_is_coroutine", vars(asyncio.coroutines)["_is_coroutine"])  # noqa: B010
