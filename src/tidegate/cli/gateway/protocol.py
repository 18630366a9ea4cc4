"""uvicorn's HTTP protocol, with a short way for the checks that need no waiting.

The task and the messages of an ASGI call cost about as much as the decision itself. Any other
request is handed to uvicorn unchanged, through the parser's own callbacks.
"""

from __future__ import annotations

import logging
from asyncio import Transport
from http import HTTPStatus
from urllib.parse import unquote

from tidegate.cli.gateway.service import DecisionService
from tidegate.errors import needs_extra
from tidegate.web.asgi import Scope
from tidegate.web.engine import Engine

with needs_extra("serve"):
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = logging.getLogger("tidegate")

_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}".encode() for each in HTTPStatus}

# Deciding all the checks of one turn of the loop together keeps the processor's caches warm.
_due: list[tuple[Transport, Engine, Scope]] = []


class GatewayProtocol(HttpToolsProtocol):
    _taken = False

    def on_message_begin(self) -> None:
        self._target = b""
        self._lines: list[tuple[bytes, bytes]] = []

    def on_url(self, url: bytes) -> None:
        self._target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._lines.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        parser, service = self.parser, self.config.loaded_app
        method = parser.get_method()
        self._taken = not (
            service.policy.waits
            or (self.cycle and not self.cycle.response_complete)
            or self.flow.write_paused
            or method == b"HEAD"
            or parser.should_upgrade()
            or not parser.should_keep_alive()
            or parser.get_http_version() != "1.1"
        )
        # Trailers also arrive through on_header, and must not join the headers.
        lines, self._lines = self._lines, []
        if not self._taken:
            self._hand_over(lines)
            return
        path = self._target.partition(b"?")[0].decode("latin-1")
        path = unquote(path) if "%" in path else path
        if not _due:
            self.loop.call_soon(_answer_all, service)
        scope = {"method": method.decode(), "path": path, "headers": lines}
        _due.append((self.transport, service.policy.engine, scope))

    def on_body(self, body: bytes) -> None:
        if not self._taken:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._taken:
            super().on_message_complete()

    def _unsupported_upgrade_warning(self) -> None:
        """The check of a WebSocket handshake may carry its headers, and needs no upgrade."""

    def _hand_over(self, lines: list[tuple[bytes, bytes]]) -> None:
        super().on_message_begin()
        super().on_url(self._target)
        for name, value in lines:
            super().on_header(name, value)
        super().on_headers_complete()


def _answer_all(service: DecisionService) -> None:
    due = _due.copy()
    _due.clear()
    for transport, engine, scope in due:
        if transport.is_closing():
            continue
        try:
            status, headers, body = service.answer_now(engine, scope)
        except Exception:
            log.exception("a check failed")
            status, headers, body = 500, [], b""
        lines = b"\r\n".join([_STATUS_LINES[status], *map(b": ".join, headers)])
        transport.write(b"%b\r\ncontent-length: %d\r\n\r\n%b" % (lines, len(body), body))
