"""The paced transports, for httpx and for httpx2, which has the same interface."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from itertools import chain
from operator import attrgetter
from typing import Any, Generic, Self, TypeVar, Unpack
from urllib.request import getproxies

from tidegate.clients.fields import Fields
from tidegate.clients.library import LONGEST_ERROR, Library, PacingOptions
from tidegate.clients.pacing import Pacer
from tidegate.clients.tokens import UsageReader
from tidegate.core.limiter import Limiter
from tidegate.errors import ConfigError
from tidegate.runtime.io import AWAITING, IO

Inner = TypeVar("Inner")
Response = TypeVar("Response")
_PIECE = 64
_COLON = ord(":")


async def _achain(head: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield head
    async for chunk in rest:
        yield chunk


class _Body:
    """Stands for a response's stream, `source`. It gives `chunks`, and tells of its closing."""

    def __init__(self, source: Any, chunks: Any, on_close: Callable[[], object]) -> None:
        self._source, self._chunks, self._on_close = source, chunks, on_close

    def __iter__(self) -> Any:
        return iter(self._chunks)

    def __aiter__(self) -> Any:
        return aiter(self._chunks)

    def close(self) -> None:
        self._on_close()
        self._source.close()

    async def aclose(self) -> None:
        self._on_close()
        await self._source.aclose()


class _Httpx(Library):
    def __init__(self, module: Any) -> None:
        self._module, self._request, self.timeouts = module, module.Request, (module.ReadTimeout,)
        self._body = type("Body", (_Body, module.SyncByteStream, module.AsyncByteStream), {})

    def address(self, request: Any) -> tuple[bytes, bytes, Fields]:
        if not isinstance(request, self._request):
            other = type(request).__module__.partition(".")[0]
            raise ConfigError(f"this client uses {other}: import from tidegate.clients.{other}")
        url = request.url
        host = url.raw_host
        if url.port is not None or _COLON in host:  # `netloc` is slow, and adds only to these
            host = url.netloc
        return host, url.raw_path, request.headers.raw

    def contents(self, request: Any) -> tuple[str, str, bytes | None]:
        kept = isinstance(request.stream, self._module.ByteStream)
        return request.method, request.url.path, request.read() if kept else None

    answer: Any = attrgetter("status_code", "headers.raw")

    async def peek(self, io: IO, response: Any) -> bytes:
        if response.is_stream_consumed:
            return bytes(response.content[:LONGEST_ERROR])
        source, head, body = response.stream, b"", b""
        rest: Any = iter(source) if io.blocking else aiter(source)
        while len(head) < LONGEST_ERROR:
            chunk: Any = next(rest, None) if io.blocking else await anext(rest, None)
            if chunk is None:
                break
            head += chunk
        whole = chain([head], rest) if io.blocking else _achain(head, rest)
        response.stream = self._body(source, whole, lambda: None)
        if "content-encoding" not in response.headers:
            return head[:LONGEST_ERROR]
        # A decoder inflates all that it is given, so it is given little at a time.
        pieces = (head[start : start + _PIECE] for start in range(0, len(head), _PIECE))
        copy = self._module.Response(200, headers=response.headers, content=pieces)
        with suppress(self._module.DecodingError):
            for chunk in copy.iter_bytes():
                if len(body := body + chunk) >= LONGEST_ERROR:
                    break
        return body

    async def tap(self, response: Any, reader: UsageReader) -> None:
        # Every way to read the decoded body goes through one of these two.
        chunks, achunks = response.iter_bytes, response.aiter_bytes

        async def passing(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
            async with aclosing(achunks(*args, **kwargs)) as source:
                async for chunk in source:
                    await reader.feed(chunk)
                    yield chunk
            await reader.finish()

        if response.is_stream_consumed:
            await reader.feed(response.content)
            await reader.finish()
        response.iter_bytes = lambda *args, **kwargs: reader.passing(chunks(*args, **kwargs))
        response.aiter_bytes = passing

    def on_close(self, response: Any, callback: Callable[[], object]) -> None:
        if response.is_closed:
            callback()
        else:
            response.stream = self._body(response.stream, response.stream, callback)

    async def discard(self, io: IO, response: Any) -> None:
        await io.call(response.close, response.aclose)

    def forbid_retry(self, response: Any) -> None:
        response.headers["x-should-retry"] = "false"


class _Paced(Generic[Inner]):
    """`transport` sends the requests, and holds the settings for TLS, proxies and the pool."""

    _module: Any
    _prefix: str

    def __init__(
        self,
        rate: str | Limiter | None = None,
        *,
        transport: Inner | None = None,
        **options: Unpack[PacingOptions],
    ) -> None:
        module, prefix = self._module, self._prefix
        if not isinstance(transport, getattr(module, f"{prefix}BaseTransport") | None):
            raise ConfigError(
                f"transport must be {'an async' if prefix else 'a sync'} transport, "
                f"such as {module.__name__}.{prefix}HTTPTransport()"
            )
        self._pacer = Pacer(_Httpx(module), rate, options)
        # Replies from a model take so long that the SDKs allow this many connections.
        most = module.Limits(max_connections=1000, max_keepalive_connections=100)
        pool = {"limits": most} if options.get("tokens") else {}
        self._inner: Any
        if transport is None and getproxies():
            # A client that has a transport ignores the environment's proxies. A plain one does not.
            no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=()))
            self._inner = getattr(module, f"{prefix}Client")(cookies=no_cookies, **pool)
            self._send: Any = partial(self._inner.send, stream=True, auth=module.Auth())
        else:
            self._inner = transport or getattr(module, f"{prefix}HTTPTransport")(**pool)
            self._send = self._inner.handle_async_request if prefix else self._inner.handle_request


class BlockingTransport(_Paced[Inner], Generic[Inner, Response]):
    _prefix = ""

    def handle_request(self, request: object) -> Response:
        response: Response = self._pacer.send_now(request, self._send)
        return response

    def __enter__(self) -> Self:
        self._inner.__enter__()
        return self

    def close(self) -> None:
        self._inner.close()


class AwaitingTransport(_Paced[Inner], Generic[Inner, Response]):
    _prefix = "Async"

    async def handle_async_request(self, request: object) -> Response:
        call = self._pacer.describe(request)
        response: Response = await self._pacer.send(AWAITING, call, self._send)
        return response

    async def __aenter__(self) -> Self:
        await self._inner.__aenter__()
        return self

    async def aclose(self) -> None:
        await self._inner.aclose()
