"""Finding the limits of an app by importing it."""

from __future__ import annotations

import gc
import os
import sys
from contextlib import redirect_stdout
from importlib import import_module
from operator import attrgetter
from typing import Any

from tidegate.core.concurrency import ConcurrencyLimiter
from tidegate.core.limiter import Limiter
from tidegate.core.login import LoginGuard
from tidegate.errors import ConfigError
from tidegate.web.engine import Engine
from tidegate.web.matching import Limit

Found = Engine | Limit | Limiter | ConcurrencyLimiter | LoginGuard

_FRAMEWORKS = ("tidegate.web.fastapi", "tidegate.web.flask", "tidegate.web.django")


def find_in_app(spec: str) -> list[Found]:
    """Return all that exists once the app is loaded, whichever of its modules holds it."""
    # Whatever the app prints must not end up in --json.
    with redirect_stdout(sys.stderr):
        app = _load(spec)
        kept_alive = _wake(app)
    gc.unfreeze()
    gc.collect()
    # isinstance would make lazy proxies, such as Flask's `request`, load their object.
    found = [each for each in gc.get_objects() if issubclass(type(each), Found)]
    del kept_alive
    if not found:
        raise ConfigError(
            f"{spec} has no limits once it is imported; if a factory makes it, write "
            "MODULE:FACTORY(), and for limits that are made later use --store alone"
        )
    return found


def _load(spec: str) -> Any:
    module, _, attribute = spec.strip().partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        app = import_module(module.removesuffix(".py").replace("/", "."))
        if attribute:
            app = attrgetter(attribute.removesuffix("()"))(app)
        return app() if attribute.endswith("()") else app
    except Exception as error:
        raise ConfigError(
            f"cannot load the app {spec!r} from {os.getcwd()}: {type(error).__name__}: {error}"
        ) from None


def _wake(app: Any) -> list[object]:
    """Build what frameworks put off until the first request."""
    built = [sys.modules[name].find_limits(app) for name in _FRAMEWORKS if name in sys.modules]
    return built
