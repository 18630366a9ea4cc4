# Compiled by mypyc.
"""The client's request, as each gateway describes it.

The path that is asked names the gateway, and so the only headers to believe. Trying one gateway's
headers after another's would let a client supply the ones that its own gateway does not replace.
So on any other path, a check must hold those of one kind only.
"""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, Final, final

from tidegate.cli.policies import path_of
from tidegate.gate.leaving import Inbox
from tidegate.gate.protocols import ASGI
from tidegate.gate.source import Source

Names = tuple[bytes, ...]
"""The headers with the method and the target."""

ORIGINAL: Final[Names] = b"x-original-method", b"x-original-uri"
FORWARDED: Final[Names] = b"x-forwarded-method", b"x-forwarded-uri"
GATEWAYS: Final = {"/nginx": ORIGINAL, "/caddy": FORWARDED, "/traefik": FORWARDED}
ENVOY: Final = "/envoy"
"""Envoy needs no such headers: it sends the method and the target as they are, after this."""


def kinds_in(scope: Any) -> list[Names]:
    sent = dict(scope["headers"])
    return [names for names in (ORIGINAL, FORWARDED) if names[0] in sent or names[1] in sent]


@final
class Check:
    """A gateway's question. Raises KeyError with the name of a header that it left out."""

    def __init__(self, scope: Any, receive: Any, names: Names | None) -> None:
        self.names = names
        self.receive = receive
        self.inbox: Inbox | None = None
        self.scope = scope
        last_lines: dict[bytes, bytes] = dict(scope["headers"])
        if b"transfer-encoding" in last_lines:
            # The server adds a body's trailers, which the client wrote, after the headers.
            last_lines.update(reversed(scope["headers"]))
            self.scope = {"headers": list(last_lines.items())}
        if names is None:
            self.method: str = scope["method"]
            self.path: str = scope["path"].removeprefix(ENVOY)
        else:
            self.method = last_lines[names[0]].decode("latin-1")
            self.path = path_of(last_lines[names[1]].decode("utf-8", "replace"))
        self.chain = last_lines[b"x-forwarded-for"].decode("latin-1")


@final
class GatewaySource(Source):
    """Reads a Check. Its peer is the gateway's own: the last entry of X-Forwarded-For."""

    def peer(self, native: Any) -> str:
        check: Check = native
        peer = check.chain[check.chain.rfind(",") + 1 :].strip()
        return "" if peer == "unix:" else peer

    def target(self, native: Any) -> tuple[str, str]:
        check: Check = native
        return check.method, check.path

    def header(self, native: Any, name: str) -> str | None:
        return ASGI.header(native.scope, name)

    def forwarded(self, native: Any, name: str) -> str:
        chain = ASGI.forwarded(native.scope, name)
        return chain.rpartition(",")[0] if name == "x-forwarded-for" else chain

    def was_forwarded(self, native: Any) -> bool:
        check: Check = native
        return "," in check.chain

    def has_left(self, native: Any) -> bool:
        return native.inbox is not None and bool(native.inbox.left)

    def until_left(self, native: Any) -> Awaitable[object]:
        check: Check = native
        inbox = check.inbox = check.inbox or Inbox(check.receive)
        return inbox.until_left()
