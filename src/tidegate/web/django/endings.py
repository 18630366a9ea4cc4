"""The rarer ends of a request: a refusal, an error, and charges or slots to settle."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.db import connections
from django.http import Http404, HttpResponse, HttpResponseBase

from tidegate.gate.refusals import Refusal
from tidegate.gate.ticket import Ticket
from tidegate.runtime.io import IO

_STATUSES = {Http404: 404, PermissionDenied: 403, BadRequest: 400, SuspiciousOperation: 400}


def response_for(refusal: Refusal) -> Any:
    if isinstance(refusal.custom, HttpResponseBase):
        return refusal.custom
    refusal.reject_custom("a Django response")
    return HttpResponse(refusal.body, refusal.content_type, refusal.status)


async def end(io: IO, request: Any, ticket: Ticket, response: Any) -> None:
    """Settle, and free the slots once the body has been sent."""
    await ticket.count(io, response.status_code)
    if ticket.owes and response.streaming:
        # An ASGI client that leaves ends the stream with no close, and a HEAD closes it unread.
        chunks = _async_chunks if response.is_async else _chunks
        response.streaming_content = chunks(response.streaming_content, ticket)
        # Django closes the request with whichever response it sends, such as a middleware's 304.
        plain = getattr(request, "_request", request)
        plain.close = partial(_close, plain.close, ticket)
    else:
        await ticket.finish(io)


async def fail(io: IO, ticket: Ticket, error: BaseException) -> None:
    """Settle by the status that Django or REST framework will answer with, if there is one."""
    statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    status = next(statuses, getattr(error, "status_code", 500))
    ticket.is_open = False
    await ticket.finish(io, status if isinstance(error, Exception) else None)


def roll_back() -> None:
    """Do what ATOMIC_REQUESTS would have done with the exception that was caught."""
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
            connection.set_rollback(True)


def _close(close_request: Callable[[], None], ticket: Ticket) -> None:
    ticket.close()
    close_request()


def _chunks(body: Any, ticket: Ticket) -> Iterator[bytes]:
    try:
        yield from body
    finally:
        ticket.close()


async def _async_chunks(body: Any, ticket: Ticket) -> AsyncIterator[bytes]:
    try:
        async for chunk in body:
            yield chunk
    finally:
        await ticket.aclose()
