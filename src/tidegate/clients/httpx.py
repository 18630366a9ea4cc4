"""Paced transports for httpx."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, Unpack

from tidegate.clients.fields import Fields
from tidegate.core.limiter import Limiter
from tidegate.errors import ConfigError, needs_extra

with needs_extra("httpx"):
    import httpx

    from tidegate.clients.pacing import Options, Pacer

__all__ = ["AsyncPacedTransport", "PacedTransport"]


class _HttpxPacer(Pacer[httpx.Request, httpx.Response]):
    def address(self, request: httpx.Request) -> tuple[bytes, bytes, Fields]:
        url = request.url
        return url.netloc, url.query, request.headers.raw

    def answer(self, response: httpx.Response) -> tuple[int, Fields]:
        return response.status_code, response.headers.raw

    def method_to_repeat(self, request: httpx.Request) -> str | None:
        return request.method if isinstance(request.stream, httpx.ByteStream) else None

    def discard(self, response: httpx.Response) -> None:
        response.close()

    async def adiscard(self, response: httpx.Response) -> None:
        await response.aclose()


def _routes(client: Any) -> tuple[Callable[[httpx.URL], Any], list[Any]]:
    """Return a plain client's choice of transport for a URL, and all that it chooses from.

    A client that is given a transport ignores the environment's proxies. httpx has no public way
    to apply them, and a copy of its rules for NO_PROXY would drift.
    """
    return client._transport_for_url, [client._transport, *filter(None, client._mounts.values())]


class PacedTransport(httpx.BaseTransport):
    """Paces an `httpx.Client`. `transport` sends the requests, and holds TLS and proxy settings."""

    def __init__(
        self,
        rate: str | Limiter | None = None,
        *,
        transport: httpx.BaseTransport | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(transport, httpx.BaseTransport | None):
            raise ConfigError("transport must be a sync transport, such as httpx.HTTPTransport()")
        self._pacer = _HttpxPacer(rate, **options)
        self._route: Callable[[httpx.URL], httpx.BaseTransport]
        self._transports: list[httpx.BaseTransport]
        self._route, self._transports = (
            _routes(httpx.Client()) if transport is None else (lambda _: transport, [transport])
        )

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return self._pacer.send(request, self._route(request.url).handle_request)

    def __enter__(self) -> Self:
        for transport in self._transports:
            transport.__enter__()
        return self

    def close(self) -> None:
        for transport in self._transports:
            transport.close()


class AsyncPacedTransport(httpx.AsyncBaseTransport):
    """Paces an `httpx.AsyncClient` on asyncio, with the options of `PacedTransport`."""

    def __init__(
        self,
        rate: str | Limiter | None = None,
        *,
        transport: httpx.AsyncBaseTransport | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(transport, httpx.AsyncBaseTransport | None):
            raise ConfigError("transport must be an async one, such as httpx.AsyncHTTPTransport()")
        self._pacer = _HttpxPacer(rate, **options)
        self._route: Callable[[httpx.URL], httpx.AsyncBaseTransport]
        self._transports: list[httpx.AsyncBaseTransport]
        self._route, self._transports = (
            _routes(httpx.AsyncClient())
            if transport is None
            else (lambda _: transport, [transport])
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await self._pacer.asend(request, self._route(request.url).handle_async_request)

    async def __aenter__(self) -> Self:
        for transport in self._transports:
            await transport.__aenter__()
        return self

    async def aclose(self) -> None:
        for transport in self._transports:
            await transport.aclose()
