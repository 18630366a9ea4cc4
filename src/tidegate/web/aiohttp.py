"""Rate limiting for aiohttp's server."""

from __future__ import annotations

import asyncio
from typing import Any, Unpack

from tidegate.errors import needs_extra
from tidegate.gate import Gate, Options, Refusal, Rules, Settings, refusal_in
from tidegate.gate.lookup import OwnServer, ticket_keys
from tidegate.gate.settings import calling_package

with needs_extra("aiohttp"):
    from aiohttp import Payload, web
    from aiohttp.typedefs import Handler

__all__ = ["RateLimitMiddleware"]

_KEY: Any = getattr(web, "RequestKey", str)("tidegate")  # from 3.14 on, plain text is warned of
ticket_keys.append(_KEY)


class _Requests(OwnServer):
    def query(self, request: web.Request) -> str:
        return request.rel_url.raw_query_string

    def has_left(self, request: web.Request) -> bool:
        return request.transport is None


class RateLimitMiddleware:
    """Decides on each request and WebSocket handshake. It goes in `Application(middlewares=)`."""

    __middleware_version__ = 1  # what `web.middleware` sets

    def __init__(self, rules: Rules | None = None, **options: Unpack[Options]) -> None:
        settings = Settings(rules, **options)
        settings.belong_to(calling_package())
        self._gate = Gate(_Requests(), settings)

    async def __call__(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        ticket = request[_KEY] = await self._gate.aenter(request, request.get(_KEY))
        status, response = None, None
        try:
            response = _render(ticket.refusal) if ticket.refusal else await handler(request)
        except web.HTTPException as error:
            response = error
            raise
        except Exception as error:
            status, raised = 500, refusal_in(error)
            if raised is None or request.writer.output_size:
                raise
            response = _render(await self._gate.arefuse(request, ticket, raised))
        finally:
            if response is not None:
                status = response.status
                response.headers.update(ticket.headers(status))
            if ticket.owes and _is_sent_slowly(response):
                sending: Any = asyncio.current_task()
                sending.add_done_callback(lambda _: asyncio.create_task(ticket.aclose(status)))
            else:
                await ticket.aclose(status)
        return response


def _render(refusal: Refusal) -> web.StreamResponse:
    if isinstance(refusal.custom, web.StreamResponse):
        refusal.custom.set_status(refusal.status_over(refusal.custom.status))
        return refusal.custom
    refusal.reject_custom("an aiohttp response")
    headers = {"Content-Type": refusal.content_type}
    return web.Response(status=refusal.status, body=refusal.body, headers=headers)


def _is_sent_slowly(response: web.StreamResponse | None) -> bool:
    """aiohttp reads a file or an iterator only after its middlewares have returned."""
    body = getattr(response, "body", None)
    return isinstance(response, web.FileResponse) or isinstance(body, Payload)
