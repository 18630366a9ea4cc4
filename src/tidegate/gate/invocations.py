"""Calls of a method, tool or field, which travel on an HTTP request or on none."""

from __future__ import annotations

import asyncio
from contextvars import ContextVar
from copy import copy
from typing import Any, Self, Unpack

from tidegate.gate.gate import Gate
from tidegate.gate.lookup import readable, refusal_in, ticket_of
from tidegate.gate.refusals import Refusal
from tidegate.gate.request import Request
from tidegate.gate.rules import Rules
from tidegate.gate.settings import Options, Settings, calling_package
from tidegate.gate.source import Call, Source
from tidegate.gate.ticket import Ticket
from tidegate.runtime.io import AWAITING, BLOCKING, IO, run_now

# Its peer is no address, and is not empty either, which would be a proxy on a Unix socket.
_NO_TRANSPORT = Source(), Call("", "", "stdio")
_current: ContextVar[Invocation | None] = ContextVar("tidegate_invocation", default=None)


class Refused(Exception):  # noqa: N818
    """What an `Invocation` raises, for its adapter to render."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal
        is_own_text = refusal.content_type.startswith("text/plain")  # from `on_refusal`
        self.message = refusal.body.decode(errors="replace") if is_own_text else refusal.message
        super().__init__(self.message)


class Invocation(Request):
    """One call, as a rule's functions see it. Run its handler in `with` or `async with` it.

    Either raises `Refused` if the gate refuses, or if the handler raises `RateLimitExceeded`.
    `via` is any framework's request, or what `source` reads. Calls with none are one client's.
    """

    method, path = "POST", ""
    status: int | None = 200
    """Set this to how the handler's answer would be given in HTTP, for a rule's `count`."""
    parts: list[Invocation] | None = None
    """Set this to charge for these calls, all or none, in place of this one."""

    def __init__(
        self,
        gate: Gate,
        path: str,
        via: Any = None,
        *,
        source: Source | None = None,
        arguments: Any = None,
        context: Any = None,
    ) -> None:
        self.gate, self.path, self.arguments, self.context = gate, path, arguments, context
        outer = None
        if source is not None:
            self.source, self.native = source, via
        elif via is None:
            self.source, self.native = _NO_TRANSPORT
        else:
            (self.source, self.native), outer = readable(via), ticket_of(via)
        # Behind a middleware, it is the same client, found through the same proxies.
        self.ticket: Ticket = Ticket() if outer is None else outer.for_message()

    def part(self, path: str, arguments: Any) -> Invocation:
        """Return a call by the same client, for `parts`."""
        part = copy(self)
        part.path, part.arguments = path, arguments
        return part

    def outcome(self, error: BaseException | None) -> int | None:
        """Return the status that the call ended with. None, as if cancelled, keeps every charge."""
        return self.status if error is None else 500 if isinstance(error, Exception) else None

    def __enter__(self) -> Self:
        return run_now(self._begin(BLOCKING))

    async def __aenter__(self) -> Self:
        return await self._begin(AWAITING)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run_now(self._end(BLOCKING, error))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._end(AWAITING, error)

    async def _begin(self, io: IO) -> Self:
        # Not a token to reset with, because a stream may end in another context than it began in.
        self._outer = _current.get()
        _current.set(self)
        try:
            if refusal := await self.gate.admit(io, self, self.ticket):
                raise Refused(refusal)
        except BaseException as error:
            await self._end(io, error)
            raise
        return self

    async def _end(self, io: IO, error: BaseException | None) -> None:
        _current.set(self._outer)
        ticket = self.ticket
        try:
            if error and (raised := refusal_in(error, wrapped=True)):
                raise Refused(await self.gate.answer(io, self, ticket, raised)) from None
        finally:
            if ticket.owes:
                status = self.outcome(error) if ticket.refusal is None else ticket.refusal.status
                closing = ticket.finish(io, status)
                # anyio cancels every await of a cancelled task, which would leave the slots taken.
                cancelled = not io.blocking and isinstance(error, asyncio.CancelledError)
                await (asyncio.shield(closing) if cancelled else closing)


class _Invocations(Source):
    """Reads the client from whatever carries the call."""

    def peer(self, call: Any) -> Any:
        return call.source.peer(call.native)

    def header(self, call: Any, name: str) -> Any:
        return call.source.header(call.native, name)

    def forwarded(self, call: Any, name: str) -> Any:
        return call.source.forwarded(call.native, name)

    def has_left(self, call: Any) -> Any:
        return call.source.has_left(call.native)

    def parts(self, call: Any) -> Any:
        return call.parts

    def request(self, call: Any, ticket: Any) -> Any:
        return call


def invocation_gate(rules: Rules | None = None, **options: Unpack[Options]) -> Gate:
    """Return the gate that each `Invocation` is given, from the middleware's rules and options."""
    settings = Settings(rules, **options)
    settings.belong_to(calling_package())
    return Gate(_Invocations(), settings)


def current_request() -> Invocation:
    """Return the call that is being handled, for `decision_for` and `client_ip`."""
    if (call := _current.get()) is None:
        raise LookupError("no call that has passed a Tidegate adapter is being handled here")
    return call
