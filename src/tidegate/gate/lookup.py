"""What is known of a request, for code that has only a framework's own object."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tidegate.core.decision import Decision
from tidegate.core.exceeded import RateLimitExceeded
from tidegate.gate.protocols import ASGI, WSGI
from tidegate.gate.proxies import default_proxies
from tidegate.gate.request import Request
from tidegate.gate.source import KEY, Source

_MOST_CAUSES = 8  # they can form a circle

ticket_keys: list[Any] = [KEY]
"""Where a ticket may be in its carrier. aiohttp wants a key of its own type."""
ungated_hooks: list[Callable[[Any], str | None]] = []
"""They are given each request that asks for its address and has met no gate, and may answer."""


def client_ip(request: Any) -> str:
    """Return the client's address as it is counted: "192.0.2.1", "2001:db8::/56" or "unknown".

    It follows the middleware's `trusted_proxies`, or else TIDEGATE_TRUSTED_PROXIES.
    """
    ticket = ticket_of(request)
    if ticket is not None and ticket.client is not None:
        return ticket.client_ip  # type: ignore[no-any-return]
    for hook in ungated_hooks:
        if address := hook(request):
            return address
    return default_proxies().client(*readable(request)).key


def decision_for(request: Any) -> Decision | None:
    """Return the decision on a request, or None if no rate covers it."""
    ticket = ticket_of(request)
    return None if ticket is None else ticket.decision


def ticket_of(request: Any) -> Any:
    """Return the ticket that a gate left on a request, or None."""
    if isinstance(request, Request):
        return request.ticket
    for carrier in _carriers(request):
        for key in ticket_keys:
            if key in carrier:
                return carrier[key]
    return None


def readable(request: Any) -> tuple[Source, Any]:
    """Return a source that can read any framework's request, and what to give it."""
    if isinstance(request, Request):
        return request.source, request.native
    for carrier in _carriers(request):
        if isinstance(carrier, dict):
            return (ASGI if carrier.get("type") in ("http", "websocket") else WSGI), carrier
    return _OWN_SERVER, request


def refusal_in(error: BaseException | None, wrapped: bool = False) -> RateLimitExceeded | None:
    """Return the refusal that an app raised. With `wrapped`, it may be the cause of `error`."""
    for _ in range(_MOST_CAUSES if wrapped else 0):
        if error and error.__cause__ and not isinstance(error, RateLimitExceeded):
            error = error.__cause__
    while isinstance(error, ExceptionGroup) and error.split(RateLimitExceeded)[1] is None:
        error = error.exceptions[0]  # from a task group
    return error if isinstance(error, RateLimitExceeded) else None


class OwnServer(Source):
    """Reads the request of aiohttp or Tornado."""

    def peer(self, native: Any) -> str:
        peer = getattr(native, "remote", None) or getattr(native, "remote_ip", None) or ""
        if not isinstance(peer, str):
            raise TypeError(f"the request's peer must be an address, not {type(peer).__name__}")
        return peer

    def forwarded(self, native: Any, name: str) -> str:
        return ",".join(value for each, value in native.headers.items() if each.lower() == name)


_OWN_SERVER = OwnServer()


def _carriers(request: Any) -> list[Mapping[str, Any]]:
    """Return where a ticket may be. Django's request under ASGI has an environ and a scope."""
    if isinstance(request, dict):
        return [request]
    carriers: list[Mapping[str, Any]] = []
    for name in ("scope", "META", "environ", "env"):
        if isinstance(carrier := getattr(request, name, None), dict):
            carriers.append(carrier)
    if carriers:
        return carriers
    # aiohttp and Tornado have servers of their own.
    if not (hasattr(request, "remote") or hasattr(request, "remote_ip")):
        raise TypeError(
            "expected a web framework's request, an ASGI scope or a WSGI environ, "
            f"not {type(request).__name__}"
        )
    return [request] if isinstance(request, Mapping) else []
