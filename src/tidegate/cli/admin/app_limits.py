"""Finding the limits of an app by importing it."""

from __future__ import annotations

import ast
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pkgutil import iter_modules, resolve_name
from typing import Any

from tidegate import web
from tidegate.core.outline import live_limits
from tidegate.errors import ConfigError

_MOST_WRAPPERS = 20


def find_in_app(spec: str) -> list[object]:
    """Return all that exists once the app is loaded, whichever of its modules holds it."""
    # Whatever the app prints must not end up in --json.
    with redirect_stdout(sys.stderr):
        app = _load(spec)
        kept_alive = _wake(app)
    gc.collect()  # what the app made and dropped is none of its limits
    found = list(live_limits)
    del kept_alive
    if not found:
        raise ConfigError(
            f"{spec} has no limits once it is imported; if a factory makes it, write "
            "MODULE:FACTORY(), and for limits that are made later use --store alone"
        )
    return found


def _load(spec: str) -> Any:
    name, bracket, rest = map(str.strip, spec.partition("("))
    arguments, named = _literals(f"factory({rest}" if bracket else "factory()")
    sys.path.insert(0, os.getcwd())
    try:
        app = resolve_name(name)
        return app(*arguments, **named) if bracket else app
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"cannot load the app {spec!r} from {os.getcwd()}: {type(error).__name__}: {error}"
        ) from None


def _literals(text: str) -> tuple[list[Any], dict[Any, Any]]:
    with suppress(SyntaxError, TypeError, ValueError):
        if isinstance(call := ast.parse(text, mode="eval").body, ast.Call):
            named = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            return list(map(ast.literal_eval, call.args)), named
    raise ConfigError("""a factory takes only literal arguments, as in 'main:create_app("prod")'""")


def _wake(app: Any) -> list[object]:
    """Build what frameworks put off until the first request: middleware, routes and guards."""
    # Each adapter is named for its framework, so only those that the app uses are imported.
    names = [module.name for module in iter_modules(web.__path__) if module.name in sys.modules]
    adapters = [import_module(f"{web.__name__}.{name}") for name in names]
    finders = {each.find_limits for each in adapters if hasattr(each, "find_limits")}
    return [find(layer) for layer in _layers(app) for find in finders]


def _layers(app: Any, depth: int = 0) -> Iterator[object]:
    """Yield an app, and those that it wraps or dispatches to."""
    yield app
    mounts = getattr(app, "mounts", None)
    inner = [getattr(app, "app", None), *(mounts.values() if isinstance(mounts, dict) else ())]
    for each in inner if depth < _MOST_WRAPPERS else ():
        if each is not None:
            yield from _layers(each, depth + 1)
