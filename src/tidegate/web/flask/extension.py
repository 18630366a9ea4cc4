"""The extension and the decorator.

The first limit extends `Flask.full_dispatch_request`. That is what lets a limit hold when its
decorator stands above `@app.route`, and what answers RateLimitExceeded with no extension.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, TypeVar, Unpack

import flask
from flask import Blueprint, Flask

from tidegate.concurrency.auto import warn_of_hidden_queue
from tidegate.core.plans import AUTO
from tidegate.errors import ConfigError
from tidegate.gate.matching import BoundRule
from tidegate.gate.routes import LimitOptions, RateOption, RouteLimit
from tidegate.gate.rules import Rules
from tidegate.gate.settings import Options, Settings, default_settings
from tidegate.gate.source import KEY
from tidegate.web.apps import wrapped
from tidegate.web.flask.mistakes import check_app, check_target, stop_quart
from tidegate.web.flask.routes import LIMITS, note_wrapper, wrap
from tidegate.web.flask.serving import check_route, dispatch, equip, limits_of, read_again

T = TypeVar("T")


class RateLimit:
    """App-wide rules, and the settings that route limits inherit.

    It takes the middleware's options. `TIDEGATE_*` entries in `app.config` override them.
    """

    def __init__(
        self,
        first: Flask | None = None,  # Flask-Limiter has a key function here, and then app=
        /,
        rules: Rules | None = None,
        *,
        app: Flask | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._options: dict[str, Any] = {"rules": rules, **options}
        for given in first, app:
            if given is not None:
                self.init_app(given)

    def init_app(self, app: Flask) -> None:
        check_app(app)
        if KEY in app.extensions:
            raise ConfigError("this app has its limits already; call init_app once, at start-up")
        extend_flask()
        equip(app, self._options)


def limit(rate: RateOption = None, **options: Unpack[LimitOptions]) -> Callable[[T], T]:
    """Limit a view, a view class or its method, or each route of a blueprint or an app."""
    declared = RouteLimit(rate, **options)
    if declared.rule.concurrency == AUTO and not flask.has_request_context():
        warn_of_hidden_queue(declared.rule.name)
    extend_flask()
    if "quart" in sys.modules:
        sys.modules["quart"].appcontext_pushed.connect(stop_quart)

    def decorate(target: Any = None, /, **_: Any) -> Any:
        if isinstance(target, Flask):
            check_app(target)
        is_view_class = isinstance(target, type) and hasattr(target, "decorators")
        if is_view_class or isinstance(target, Flask | Blueprint):
            setattr(target, LIMITS, (*getattr(target, LIMITS, ()), declared))
            if is_view_class:
                target.decorators = [*target.decorators, partial(wrap, check_route, declared)]
            read_again()
            return target
        check_target(target)
        wrapper = wrap(check_route, declared, target)
        # Some extensions decorate anew for each request, and then they call the wrapper.
        if not (flask.has_request_context() and KEY in flask.request.environ):
            note_wrapper(target, declared, wrapper)
            read_again()
        return wrapper

    vars(decorate)["limit"] = declared  # by which a list of decorators shows its limits
    return decorate


def find_limits(app: object) -> list[BoundRule]:
    """Return an app's rules and route limits, and those of the Flask apps mounted in it."""
    if not isinstance(app, Flask):
        return []
    limits = limits_of(app)
    outside = list(wrapped(app.wsgi_app))
    given = [getattr(layer, "settings", None) for layer in (*outside, limits)]
    ours = [settings for settings in given if isinstance(settings, Settings)]
    found = [each for settings in ours for each in settings.limits.all]
    own = (rule for route in limits.routes.limited.values() for rule in route.rules.values())
    found += map((ours[-1] if ours else default_settings()).bind, own)
    mounts = (each for layer in outside for each in getattr(layer, "mounts", {}).values())
    others = (each for each in mounts if isinstance(each, Flask) and each is not app)
    return found + [each for other in others for each in find_limits(other)]


@cache
def extend_flask() -> None:
    original = Flask.full_dispatch_request

    @wraps(original)
    def dispatch_with_limits(app: Flask) -> Any:
        return dispatch(app, original)

    Flask.full_dispatch_request = dispatch_with_limits  # type: ignore[method-assign,assignment]
