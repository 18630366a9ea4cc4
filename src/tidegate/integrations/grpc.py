"""Rate limiting for grpcio's servers."""

from __future__ import annotations

from asyncio import current_task
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing
from datetime import timedelta
from inspect import isasyncgenfunction, iscoroutinefunction
from math import ceil
from typing import Any, Unpack
from urllib.parse import unquote

from tidegate.errors import needs_extra
from tidegate.gate import Gate, Invocation, Options, Refused, Rules, Source, Ticket, invocation_gate

with needs_extra("grpc"):
    import grpc
    from google.rpc.error_details_pb2 import RetryInfo
    from google.rpc.status_pb2 import Status

__all__ = ["AsyncRateLimitInterceptor", "RateLimitInterceptor"]

_Code = grpc.StatusCode
_HEALTH = "/grpc.health.v1.Health/"
_LONGEST_PUSHBACK = 2**31 - 1
_REFUSALS = {403: _Code.PERMISSION_DENIED, 429: _Code.RESOURCE_EXHAUSTED}
# The codes that google.rpc.Code maps to a 4xx. The other errors are the server's.
_CLIENT_ERRORS = {code for code in _Code if code.value[0] in (1, 3, 5, 6, 7, 8, 9, 10, 11, 16)}
_KINDS = (("unary_unary", "unary_stream"), ("stream_unary", "stream_stream"))


class _Contexts(Source):
    def peer(self, context: Any) -> str:
        kind, _, address = context.peer().partition(":")
        return unquote(address).rpartition(":")[0].strip("[]") if kind in ("ipv4", "ipv6") else ""

    def header(self, context: Any, name: str) -> Any:
        # The last of several, which is the one that a handler gets from the same `dict`.
        return dict(context.invocation_metadata()).get(name)

    def forwarded(self, context: Any, name: str) -> str:
        return ",".join(value for key, value in context.invocation_metadata() if key == name)

    def header_names(self, context: Any) -> list[str]:
        return [key for key, _ in context.invocation_metadata()]

    def has_left(self, context: Any) -> bool:
        return hasattr(context, "is_active") and not context.is_active()  # asyncio's is cancelled


_CONTEXTS = _Contexts()


class _Call(Invocation):
    def outcome(self, error: BaseException | None) -> int | None:
        if not hasattr(self.context, "code"):  # a sync handler's, on an asyncio server
            return None
        if (code := self.context.code()) not in (None, _Code.OK):
            return 400 if code in _CLIENT_ERRORS else 500
        return None if _CONTEXTS.has_left(self.context) else super().outcome(error)


class RateLimitInterceptor(grpc.ServerInterceptor):  # type: ignore[misc]
    """Decides on each call. It goes in `grpc.server(interceptors=)`."""

    def __init__(self, rules: Rules | None = None, **options: Unpack[Options]) -> None:
        self._gate = invocation_gate(rules, **options)
        self._gate.warn_of_hidden_queue("a sync gRPC server")

    def intercept_service(self, continuation: Any, details: Any) -> Any:
        return _limited(self._gate, details.method, continuation(details))


class AsyncRateLimitInterceptor(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Decides on each call. It goes in `grpc.aio.server(interceptors=)`."""

    def __init__(self, rules: Rules | None = None, **options: Unpack[Options]) -> None:
        self._gate = invocation_gate(rules, **options)

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        return _limited(self._gate, details.method, await continuation(details), current_task())


def _limited(gate: Gate, path: str, handler: Any, task: Any = None) -> Any:
    """Return a handler of the same kind, because the server goes by the kind of its function."""
    if handler is None or path.startswith(_HEALTH):
        return handler
    kind = _KINDS[handler.request_streaming][handler.response_streaming]
    behaviour = getattr(handler, kind)

    def call(request: Any, context: Any) -> _Call:
        message = None if handler.request_streaming else request
        return _Call(gate, path, context, source=_CONTEXTS, arguments=message, context=context)

    def returns(request: Any, context: Any) -> Any:
        try:
            with call(request, context):
                return behaviour(request, context)
        except Refused as refused:
            context.abort(*_status(refused, context))

    def yields(request: Any, context: Any) -> Iterator[Any]:
        try:
            with call(request, context) as entered:
                if task is not None and entered.ticket.owes:
                    _close_with(task, entered.ticket)
                yield from behaviour(request, context)
        except Refused as refused:
            context.abort(*_status(refused, context))

    def calls_back(request: Any, context: Any, send: Callable[[Any], None]) -> None:
        """Its stream outlives it, until None is sent or the client leaves."""

        def send_or_end(response: Any) -> None:
            if response is None:
                entered.ticket.close(entered.outcome(None))
            send(response)

        try:
            with ExitStack() as if_it_fails:
                entered = if_it_fails.enter_context(call(request, context))
                behaviour(request, context, send_or_end)
                if_it_fails.pop_all()
        except Refused as refused:
            context.abort(*_status(refused, context))
        if not context.add_callback(entered.ticket.close):  # the call is over already
            entered.ticket.close()

    async def areturns(request: Any, context: Any) -> Any:
        try:
            async with call(request, context):
                return await behaviour(request, context)
        except Refused as refused:
            await context.abort(*_status(refused, context))

    async def ayields(request: Any, context: Any) -> AsyncIterator[Any]:
        try:
            async with call(request, context), aclosing(behaviour(request, context)) as responses:
                async for response in responses:
                    yield response
        except Refused as refused:
            await context.abort(*_status(refused, context))

    limited: Any = yields if handler.response_streaming else returns
    if iscoroutinefunction(behaviour):
        limited = areturns
    elif isasyncgenfunction(behaviour):
        limited = ayields
    elif task is None:  # only a sync server reads these marks
        if handler.response_streaming and getattr(behaviour, "experimental_non_blocking", False):
            limited = calls_back
            limited.experimental_non_blocking = True
        limited.experimental_thread_pool = getattr(behaviour, "experimental_thread_pool", None)
    make = getattr(grpc, f"{kind}_rpc_method_handler")
    return make(limited, handler.request_deserializer, handler.response_serializer)


def _close_with(task: Any, ticket: Ticket) -> None:
    """An asyncio server neither resumes nor closes the sync generator of a cancelled call."""
    loop = task.get_loop()
    loop.call_soon_threadsafe(task.add_done_callback, lambda _: loop.create_task(ticket.aclose()))


def _status(refused: Refused, context: Any) -> tuple[Any, str]:
    """Set the trailers, and return what to abort with. gRPC's own retries ignore RetryInfo."""
    refusal: Any = refused.refusal
    pushback = -1  # which says not to retry
    code = _REFUSALS.get(refusal.status, _Code.UNAVAILABLE)
    status = Status(code=code.value[0], message=refused.message)
    if refusal.retry_after is not None:
        # Whole seconds would slow a client of "100/second" a hundredfold.
        exact = refusal.decision if refusal.quota else None
        wait = ceil((refusal if exact is None else exact).retry_after * 1000)
        status.details.add().Pack(RetryInfo(retry_delay=timedelta(milliseconds=wait)))
        pushback = wait if wait <= _LONGEST_PUSHBACK else -1
    details = ("grpc-status-details-bin", status.SerializeToString())
    context.set_trailing_metadata((("grpc-retry-pushback-ms", str(pushback)), details))
    return code, refused.message
