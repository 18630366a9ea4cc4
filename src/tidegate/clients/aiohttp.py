"""A pacing middleware for aiohttp's client."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Unpack

from tidegate.clients.fields import Fields
from tidegate.core.limiter import Limiter
from tidegate.errors import needs_extra

with needs_extra("aiohttp"):
    from aiohttp import BytesPayload, ClientHandlerType, ClientRequest, ClientResponse

    from tidegate.clients.pacing import Options, Pacer

__all__ = ["PacedMiddleware"]


class _AiohttpPacer(Pacer[ClientRequest, ClientResponse]):
    def address(self, request: ClientRequest) -> tuple[str, str, Fields]:
        url = request.url
        return url.host_port_subcomponent or "", url.raw_query_string, request.headers.items()

    def answer(self, response: ClientResponse) -> tuple[int, Fields]:
        return response.status, response.raw_headers

    def method_to_repeat(self, request: ClientRequest) -> str | None:
        return request.method if isinstance(request.body, bytes | BytesPayload | None) else None

    def discard(self, response: ClientResponse) -> None:
        response.release()


class PacedMiddleware:
    """Paces a session: `aiohttp.ClientSession(middlewares=[PacedMiddleware("10/second")])`."""

    def __init__(self, rate: str | Limiter | None = None, **options: Unpack[Options]) -> None:
        self._pacer = _AiohttpPacer(rate, **options)

    def __call__(
        self, request: ClientRequest, handler: ClientHandlerType
    ) -> Awaitable[ClientResponse]:
        return self._pacer.asend(request, handler)
