# Compiled by mypyc.
"""One request and its response, as they pass through a WSGI layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, final

from tidegate.core.exceeded import RateLimitExceeded
from tidegate.core.headers import with_ours
from tidegate.gate.gate import Gate
from tidegate.gate.refusals import Refusal
from tidegate.gate.source import KEY
from tidegate.gate.ticket import Ticket
from tidegate.runtime.io import BLOCKING, run_now


@final
class WSGIExchange:
    """Adds the headers. Where there is more to do, it also stands in for the response's body."""

    def __init__(self, gate: Gate, environ: Any, start_response: Any) -> None:
        self._gate = gate
        self._environ = environ
        self._ticket = environ[KEY] = Ticket()
        self._start_response = start_response
        self._started = False
        self._body: Iterable[Any] = ()

    def serve(self, app: Any) -> Iterable[Any]:
        ticket = self._ticket
        try:
            self._body = admit(self._gate, ticket, app, self._environ, self.start_response)
        except RateLimitExceeded as error:
            self._body = self._refuse(error)
        except BaseException as error:
            ticket.fail(error)
            raise
        ticket.is_open = False
        # Left alone, the body keeps its length and the server's way of sending files.
        return self._body if self._started and not ticket.owes else self

    def start_response(self, status: Any, headers: Any, exc_info: Any = None) -> Any:
        ticket, code = self._ticket, int(status[:3])
        if ticket.on_trial:
            run_now(ticket.count(BLOCKING, code))
        self._started = True
        lines = with_ours(headers, ticket.headers(code))
        if exc_info is None:
            return self._start_response(status, lines)
        return self._start_response(status, lines, exc_info)

    def __iter__(self) -> Iterator[Any]:
        instead: Iterable[Any] = ()
        try:
            # Not `yield from`, which would close the body a second time.
            for chunk in self._body:  # noqa: UP028
                yield chunk
        except RateLimitExceeded as error:
            instead = self._refuse(error)
        except BaseException as error:
            self._ticket.fail(error)
            raise
        yield from instead
        self._ticket.close()

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            self._ticket.close()

    def _refuse(self, error: RateLimitExceeded) -> Iterable[Any]:
        # With the exception, the server drops the app's headers, or raises if they are out.
        exc_info = [(type(error), error, error.__traceback__)] if self._started else []
        try:
            refusal = self._gate.refuse(self._environ, self._ticket, error)
            return _send_refusal(refusal, self._environ, self.start_response, exc_info)
        except BaseException as failure:
            self._ticket.fail(failure)
            raise


def admit(gate: Gate, ticket: Ticket, app: Any, environ: Any, start_response: Any) -> Iterable[Any]:
    """Return the app's body, or a refusal's. `start_response` is to add the ticket's headers."""
    refusal = run_now(gate.admit(BLOCKING, environ, ticket))
    if refusal is not None:
        return _send_refusal(refusal, environ, start_response, [])
    return app(environ, start_response)  # type: ignore[no-any-return]


def _send_refusal(
    refusal: Refusal, environ: Any, start_response: Any, exc_info: list[Any]
) -> Iterable[Any]:
    def start(status: Any, headers: Any, _: Any = None, /) -> Any:
        code = int(status[:3])
        line = status if refusal.status_over(code) == code else refusal.status_line
        return start_response(line, headers, *exc_info)

    if callable(refusal.custom):
        return refusal.custom(environ, start)  # type: ignore[no-any-return]
    refusal.reject_custom("a WSGI response")
    headers = [("Content-Type", refusal.content_type), ("Content-Length", str(len(refusal.body)))]
    start(refusal.status_line, headers)
    return [] if environ.get("REQUEST_METHOD") == "HEAD" else [refusal.body]
