"""What a layer learns from the app that it serves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

from tidegate.gate.settings import calling_package, package_of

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
    """Return the identity of a Flask or Starlette app, which later routes do not change."""
    *_, inner = None, *wrapped(app)
    if hasattr(inner, "view_functions"):  # Flask or Quart
        name, paths = inner.name, list(inner.view_functions)
    elif routes := list(_own_routes(inner)):
        name, paths = routes[0][0], [path for _, path in routes]
        inner = getattr(inner, "router", inner)
    else:
        return ""
    return str(vars(inner).setdefault(_IDENTITY, identity(name, paths[:_TELLING_ROUTES])))


def owner_of(app: Any) -> str:
    """Any other app is known by the package that wraps it, as its class is its framework's."""
    return "" if app is None else identify(app) or calling_package()


def _own_routes(app: Any) -> Iterator[tuple[str, str]]:
    """Yield the package and the path of each route that Starlette or FastAPI did not write."""
    routes = getattr(app, "routes", None)
    for route in routes if isinstance(routes, list) else ():
        yield from _own_routes(getattr(route, "original_router", None))
        if hasattr(route, "endpoint") and hasattr(route, "path_regex"):
            package = package_of(getattr(route.endpoint, "__module__", None) or "")
            if package not in ("", "fastapi", "starlette"):
                yield package, route.path
