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
from tidegate.web.engine import Engine, default_engine
from tidegate.web.matching import Limit

Found = Engine | Limit | Limiter | ConcurrencyLimiter | LoginGuard

_MOST_WRAPPERS = 20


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
    found = [each for each in found if each is not default_engine()]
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
        app: Any = import_module(module.removesuffix(".py").replace("/", "."))
        if not attribute:
            return getattr(app, "app", None)
        app = attrgetter(attribute.removesuffix("()"))(app)
        return app() if attribute.endswith("()") else app
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"cannot load the app {spec!r} from {os.getcwd()}: {type(error).__name__}: {error}"
        ) from None


def _wake(app: Any) -> list[object]:
    """Build what frameworks put off until the first request: middleware, routes and guards."""
    built: list[object] = []
    if (django := sys.modules.get("django.apps")) and django.apps.ready:
        layer = import_module("tidegate.web.django")
        built += layer.find_limits()
        has_logins = django.apps.is_installed("django.contrib.auth")
        backends = import_module("django.contrib.auth").get_backends() if has_logins else ()
        if any(isinstance(backend, layer.LoginGuardBackend) for backend in backends):
            built.append(layer.login_guard())
    inner = app
    for _ in range(_MOST_WRAPPERS):
        packages = {kind.__module__.partition(".")[0] for kind in type(inner).__mro__}
        if "starlette" in packages:
            return [*built, *import_module("tidegate.web.starlette").find_limits(app)]
        if "flask" in packages:
            return [*built, *import_module("tidegate.web.flask").find_limits(inner)]
        inner = getattr(inner, "app", None)
    return built
