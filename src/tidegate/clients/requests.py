"""A paced adapter for requests."""

from __future__ import annotations

from typing import Any, Unpack

from tidegate.clients.fields import Fields
from tidegate.core.limiter import Limiter
from tidegate.errors import ConfigError, needs_extra

with needs_extra("requests"):
    from requests import PreparedRequest, Response
    from requests.adapters import BaseAdapter, HTTPAdapter

    from tidegate.clients.pacing import Options, Pacer

__all__ = ["PacedAdapter"]


class _RequestsPacer(Pacer[PreparedRequest, Response]):
    def address(self, request: PreparedRequest) -> tuple[str, str, Fields]:
        # A prepared URL is in a normal form, so this is safe, and urlsplit takes ten times as long.
        front, _, query = (request.url or "").partition("#")[0].partition("?")
        authority = front.partition("//")[2].partition("/")[0].rpartition("@")[2]
        return authority, query, request.headers.lower_items()

    def answer(self, response: Response) -> tuple[int, Fields]:
        return response.status_code, response.headers.lower_items()

    def method_to_repeat(self, request: PreparedRequest) -> str | None:
        return request.method if isinstance(request.body, bytes | str | None) else None

    def discard(self, response: Response) -> None:
        response.close()


class PacedAdapter(BaseAdapter):
    """Paces a `requests.Session`. `adapter` sends the requests, and holds the pool's settings."""

    def __init__(
        self,
        rate: str | Limiter | None = None,
        *,
        adapter: BaseAdapter | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(adapter, BaseAdapter | None):
            raise ConfigError("adapter must be an adapter, such as requests.adapters.HTTPAdapter()")
        super().__init__()
        self._pacer = _RequestsPacer(rate, **options)
        self._adapter = adapter or HTTPAdapter()

    def send(self, request: PreparedRequest, *args: Any, **kwargs: Any) -> Response:
        response = self._pacer.send(request, lambda sent: self._adapter.send(sent, *args, **kwargs))
        # Digest authentication sends its second request through this.
        response.connection = self  # type: ignore[assignment]
        return response

    def close(self) -> None:
        self._adapter.close()
