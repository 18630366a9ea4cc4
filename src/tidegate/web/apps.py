"""What a layer learns from the app that it serves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tidegate.gate.settings import calling_package, package_of

_MOST_WRAPPERS = 32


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


def name_of(app: Any) -> str:
    """Return what tells a Flask or Starlette app from others, in every worker and deploy."""
    *_, inner = None, *wrapped(app)
    if hasattr(inner, "import_name"):  # Flask or Quart
        return str(inner.name)
    return next(_packages_of_routes(inner), "")


def owner_of(app: Any) -> str:
    """Any other app is known by the package that wraps it, as its class is its framework's."""
    return "" if app is None else name_of(app) or calling_package()


def _packages_of_routes(app: Any) -> Iterator[str]:
    """Yield the package of each route that Starlette or FastAPI did not write."""
    routes = getattr(app, "routes", None)
    for route in routes if isinstance(routes, list) else ():
        yield from _packages_of_routes(getattr(route, "original_router", None))
        if hasattr(route, "endpoint") and hasattr(route, "path_regex"):
            package = package_of(getattr(route.endpoint, "__module__", None) or "")
            if package not in ("", "fastapi", "starlette"):
                yield package
