"""A paced adapter for requests."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from functools import cache, partial
from inspect import ismethod
from io import BytesIO
from typing import Any, Unpack
from weakref import WeakMethod

from tidegate.core.limiter import Limiter
from tidegate.errors import ConfigError, needs_extra
from tidegate.runtime.io import BLOCKING, IO, run_now

with needs_extra("requests"):
    from requests import PreparedRequest, ReadTimeout, Response
    from requests.adapters import BaseAdapter, HTTPAdapter
    from urllib3.exceptions import ReadTimeoutError

    from tidegate.clients.call import Call
    from tidegate.clients.callers import split_url
    from tidegate.clients.fields import Fields, by_name
    from tidegate.clients.library import LONGEST_ERROR, Library, PacingOptions
    from tidegate.clients.pacing import Pacer
    from tidegate.clients.tokens import UsageReader

__all__ = ["PacedAdapter"]

_SEND_OPTIONS = ("stream", "timeout", "verify", "cert", "proxies")
_sending: ContextVar[tuple[Pacer, Call] | None] = ContextVar("tidegate_call", default=None)


class _Requests(Library):
    timeouts = (ReadTimeout, ReadTimeoutError)

    def address(self, request: Any) -> tuple[str, str, Fields]:
        authority, target = split_url(request.url or "")
        return authority, target, request.headers.lower_items()

    def contents(self, request: PreparedRequest) -> tuple[str, str, bytes | None]:
        body = request.body.encode() if isinstance(request.body, str) else request.body or b""
        path = request.path_url.partition("?")[0]
        return request.method or "", path, body if isinstance(body, bytes) else None

    def answer(self, response: Any) -> tuple[int, Fields]:
        return response.status_code, response.headers.lower_items()

    async def peek(self, io: IO, response: Any) -> bytes:
        if not hasattr(raw := response.raw, "stream"):  # not urllib3's, so made by hand
            return b""
        head, rest = BytesIO(), partial(raw.read, decode_content=True)

        def read(amt: int | None = None, *_: Any, **__: Any) -> Any:
            return head.read(amt) or rest(amt) if amt and amt > 0 else head.read() + rest()

        raw.read, raw.stream = (
            read,
            lambda amt=LONGEST_ERROR, *_, **__: iter(partial(read, amt), b""),
        )
        # Through a response, so that a failure is one of requests' own errors.
        reader = Response()
        reader.raw = raw
        head = BytesIO(next(reader.iter_content(LONGEST_ERROR), b""))
        return head.getvalue()

    async def tap(self, response: Any, reader: UsageReader) -> None:
        chunks = response.iter_content
        response.iter_content = lambda *args, **kwargs: reader.passing(chunks(*args, **kwargs))

    def on_close(self, response: Any, callback: Callable[[], object]) -> None:
        if getattr(response.raw, "connection", None) is None:
            callback()
        else:
            inner = response.raw.release_conn  # no method, if another adapter has wrapped it
            release: Any = WeakMethod(inner) if ismethod(inner) else lambda: inner
            response.raw.release_conn = lambda: (release() and release()()) or callback()

    async def discard(self, io: IO, response: Response) -> None:
        response.close()


@cache
def _paced_retry(kind: Any) -> type:
    """Return a kind of urllib3 `Retry` whose every attempt takes a turn of its own."""

    def sleep(retry: Any, response: Any = None) -> Any:
        if (sending := _sending.get()) is None:
            return kind.sleep(retry, response)
        pacer, call = sending
        if response is not None:
            run_now(pacer.obey(BLOCKING, call, response.status, by_name(response.headers.items())))
        else:
            call.failed(retry.history[-1].error)
        kind.sleep(retry)
        call.attempt += 1
        return run_now(pacer.schedule.turn(BLOCKING, call))

    return type(kind.__name__, (kind,), {"sleep": sleep, "paced": True})


class PacedAdapter(BaseAdapter):
    """Paces a `requests.Session`. `adapter` sends the requests, and holds the pool's settings."""

    def __init__(
        self,
        rate: str | Limiter | None = None,
        *,
        adapter: BaseAdapter | None = None,
        **options: Unpack[PacingOptions],
    ) -> None:
        if not isinstance(adapter, BaseAdapter | None):
            raise ConfigError("adapter must be an adapter, such as requests.adapters.HTTPAdapter()")
        super().__init__()
        self._pacer = Pacer(_Requests(), rate, options)
        self._adapter = adapter = adapter or HTTPAdapter()
        self._sending = None
        if isinstance(adapter, HTTPAdapter) and adapter.max_retries.total != 0:
            self._sending = _sending
            adapter.max_retries = copy(adapter.max_retries)
            kind: Any = type(adapter.max_retries)
            adapter.max_retries.__class__ = kind if hasattr(kind, "paced") else _paced_retry(kind)

    def send(self, request: PreparedRequest, *args: Any, **kwargs: Any) -> Response:
        if args:
            kwargs.update(zip(_SEND_OPTIONS[: len(args)], args, strict=True))
        send = partial(self._adapter.send, **kwargs)
        response: Response = self._pacer.send_now(request, send, self._sending)
        # Digest authentication sends its second request through this.
        response.connection = self  # type: ignore[assignment]
        return response

    def close(self) -> None:
        self._adapter.close()
