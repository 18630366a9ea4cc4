# Compiled by mypyc.
"""A request's way through a limit. The first layer to meet a request also ends it."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Final

from asgiref.sync import sync_to_async
from django.http import HttpResponseBase
from django.http.response import ResponseHeaders

from tidegate.core.exceeded import RateLimitExceeded
from tidegate.gate.gate import Gate
from tidegate.gate.source import KEY
from tidegate.gate.ticket import Ticket
from tidegate.runtime.io import IO
from tidegate.web.django import conf
from tidegate.web.django.endings import end, fail, response_for, roll_back

current_ticket: Final[ContextVar[Ticket | None]] = ContextVar("tidegate_ticket", default=None)
"""Under the middleware, for callers of `authenticate()` that pass no request."""


def ticket_for(request: Any, for_a_view: bool) -> tuple[Ticket, bool]:
    """Return a request's ticket, and whether the caller is the one to close it."""
    meta: dict[str, Any] = request.META
    found: Ticket | None = meta.get(KEY)
    if found is None and "wsgi.input" not in meta:  # ASGI middleware leaves it in the scope
        found = getattr(request, "scope", {}).get(KEY)
    ticket = meta[KEY] = found if found is not None and found.is_open else Ticket()
    if for_a_view and ticket.settings is None:
        conf.gate().meet(request, ticket)  # its limits follow the setting with no middleware too
    return ticket, ticket is not found


async def serve(
    io: IO, request: Any, gate: Gate, view: Any, for_a_view: bool, exempt: int = 0
) -> Any:
    """Return the response of `view`, which takes no arguments, or else a refusal."""
    ticket, first = ticket_for(request, for_a_view)
    token = None if for_a_view else current_ticket.set(ticket)
    response: Any = None
    failure: BaseException | None = None
    try:
        refusal = await gate.admit(io, request, ticket, exempt)
        if refusal is None:
            try:
                response = view() if io.blocking else await view()
            except RateLimitExceeded as error:
                ticket.overruling = error
                if io.blocking:
                    roll_back()
            except Exception:
                # A decorator, such as one that paginates, may take an inner refusal for data.
                if (refusal := ticket.refusal) is None:
                    raise
            overruling, ticket.overruling = ticket.overruling, None
            if overruling is not None:
                refusal = await gate.answer(io, request, ticket, overruling)
            elif ticket.refusal is not None and getattr(response, "status_code", 0) == 500:
                refusal = ticket.refusal  # a handler of every exception got it first
        if refusal is not None:
            response = response_for(refusal)
            # Django renders the template of a view's response, but not that of a middleware's.
            if not for_a_view and not getattr(response, "is_rendered", True):
                await io.call(response.render, sync_to_async(response.render))
    except BaseException as raised:
        failure = raised
    if token is not None:
        current_ticket.reset(token)
    if failure is not None:
        if first:
            await fail(io, ticket, failure)
        if isinstance(failure, StopIteration):  # which would pass for this coroutine's result
            raise RuntimeError("the view raised StopIteration") from failure
        raise failure
    if not first:
        return response
    if not isinstance(response, HttpResponseBase):  # data, of which the caller makes a response
        ticket.is_open = False
        await ticket.finish(io, 200)
        return response
    if ticket.owes:
        await end(io, request, ticket, response)
    return sign_off(ticket, response)


def refuse(request: Any, error: Exception) -> Any:
    """Return the response for an exception that is a refusal, and None for any other."""
    if not isinstance(error, RateLimitExceeded):
        return None
    ticket, first = ticket_for(request, True)
    response = response_for(conf.gate().refuse(request, ticket, error))
    return sign_off(ticket, response) if first else response


def sign_off(ticket: Ticket, response: Any) -> Any:
    ticket.is_open = False
    if not isinstance(response.headers, ResponseHeaders):  # a view may have put a dict there
        response.headers = ResponseHeaders(response.headers)
    # Django's own method would check and convert each line, at the cost of half a hit.
    lines: dict[str, Any] = response.headers._store
    for line in ticket.headers(response.status_code):
        name: str = line[0].lower()
        if name not in lines or not name.startswith("access-control"):  # the app's CORS stands
            lines[name] = line
    return response
