"""What the ASGI and WSGI middleware learn from the app that they wrap, and leave in it."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any
from zlib import crc32

from tidegate.core.exceeded import RateLimitExceeded
from tidegate.gate.lookup import ticket_of
from tidegate.gate.settings import package_of

_IDENTITY = "_tidegate_identity"
_MOST_WRAPPERS = 32
_TELLING_ROUTES = 10
"""The first few tell apps apart, and seldom change from one version of an app to the next."""


def wrapped(app: Any) -> Iterator[Any]:
    """Yield an app, and each that it wraps."""
    for _ in range(_MOST_WRAPPERS):
        if app is not None:
            yield (app := getattr(app, "__self__", app))
            app = getattr(app, "app", None)


def own_root_path(app: Any) -> str:
    """FastAPI sets its root path only once it is called, which is too late for a wrapper."""
    # Not by `root_path` alone, which in Quart is a directory.
    roots = (each.root_path for each in wrapped(app) if hasattr(each, "root_path_in_servers"))
    return str(next(roots, None) or "")


def identity(name: str, traits: Iterable[str]) -> str:
    """Return what tells an app from others, on every host. Many are called `app` or `main`."""
    return name and f"{name}\0{crc32(ascii(list(traits)).encode()):x}"


def identify(app: Any) -> str:
    """Return an app's identity, which routes that it gains later do not change."""
    *_, inner = None, *wrapped(app)
    if hasattr(inner, "import_name"):  # Flask or Quart
        name, paths = inner.name, list(inner.view_functions)
    elif isinstance(getattr(inner, "routes", None), list):
        inner = getattr(inner, "router", inner)
        routes = list(_own_routes(inner))
        name = _package_of(routes[0]) if routes else ""
        paths = [getattr(route, "path", "") for route in routes]
    else:
        return _package_of(inner)
    kept = getattr(inner, "__dict__", {})
    return str(kept.setdefault(_IDENTITY, identity(name, paths[:_TELLING_ROUTES])))


def _own_routes(router: Any) -> Iterator[Any]:
    for route in router.routes:
        if hasattr(route, "original_router"):
            yield from _own_routes(route.original_router)
        elif _package_of(route):
            yield route


def _package_of(part: Any) -> str:
    package = package_of(str(getattr(getattr(part, "endpoint", part), "__module__", "")))
    return "" if package in ("fastapi", "starlette") else package


def keep_from_error_log(app: Any) -> None:
    """Flask or Quart would make a 500 of each RateLimitExceeded, and report it as a crash."""
    app = getattr(app, "__self__", app)
    if not isinstance(handlers := getattr(app, "error_handler_spec", None), defaultdict):
        return
    if hasattr(app, "asgi_app"):
        handlers[None][None].setdefault(RateLimitExceeded, _leave_to_middleware)
    else:
        import_module("tidegate.web.flask.serving").answer_refusals(app)


def _leave_to_middleware(error: RateLimitExceeded) -> tuple[str, int]:
    quart = sys.modules["quart"]
    if ticket := ticket_of(quart.request if quart.has_request_context() else quart.websocket):
        ticket.overruling = error
    return "", 429
