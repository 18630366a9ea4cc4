# Compiled by mypyc.
"""A request's way through a Flask app: deciding on it, refusing it and ending it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Final, cast, final
from weakref import WeakKeyDictionary

import flask
from flask import Flask, Request, Response
from werkzeug.datastructures import Headers

from tidegate.core.exceeded import RateLimitExceeded
from tidegate.core.headers import with_ours
from tidegate.errors import ConfigError
from tidegate.gate.gate import EXEMPT, NOT_EXEMPT, UNLESS_NAMED, Gate
from tidegate.gate.protocols import WSGI
from tidegate.gate.routes import RouteLimit, unlisted_route
from tidegate.gate.settings import Options, Settings
from tidegate.gate.source import KEY
from tidegate.gate.ticket import Ticket
from tidegate.runtime.forks import ForkSafe
from tidegate.runtime.io import BLOCKING, run_now
from tidegate.web.flask.refusals import Stopped, answer, response_for
from tidegate.web.flask.routes import Routes

_NO_RULES: Final = Gate(WSGI)
_setting_up: Final = ForkSafe()
_apps: Final[WeakKeyDictionary[Flask, AppLimits]] = WeakKeyDictionary()

# A proxy costs a lookup for each attribute, so these fetch the objects once.
current_app: Final[Callable[[], Any]] = cast(Any, flask.current_app)._get_current_object
current_request: Final[Callable[[], Any]] = cast(Any, flask.request)._get_current_object


@final
class AppLimits:
    """One app's settings, if it has any, and its routes' limits."""

    routes: Routes
    _gate: Gate

    def __init__(self) -> None:
        self.equipped = False
        self.settings: Settings | None = None
        self.endpoints = -1
        """How many the app had when its routes were read."""

    def equip(self, app: Flask, options: dict[str, Any]) -> None:
        """Read the app's configuration, which means nothing to us until it has a limit."""
        known = ["rules", *Options.__annotations__]
        configured = app.config.get_namespace("TIDEGATE_")
        if "TIDEGATE_SECRET" in os.environ:
            configured.pop("secret", None)
        for name in configured.keys() - known:
            raise ConfigError(
                f"app.config has TIDEGATE_{name.upper()}, which is not a setting; the settings "
                f"are {', '.join(f'TIDEGATE_{each.upper()}' for each in known)}"
            )
        if options or configured:
            self.settings = Settings(**options | configured)
            self.settings.belong_to(app.name)
            self._gate = Gate(WSGI, self.settings)
            self._gate.warn_of_hidden_queue()
            # Setup may be over, so this goes straight into the table.
            app.before_request_funcs[None].insert(0, self.check_rules)
        app.extensions[KEY] = self
        self.equipped = True

    def check_rules(self) -> None:
        request = current_request()
        endpoint = request.endpoint
        spared = UNLESS_NAMED if endpoint in self.routes.static else NOT_EXEMPT
        is_exempt = (endpoint, request.method) in self.routes.exempt
        _admit(self._gate, request, EXEMPT if is_exempt else spared)

    def read_routes(self, app: Flask) -> None:
        answer_refusals(app)
        self.routes = Routes(app, check_route)
        if not self.equipped and any(route.rules for route in self.routes.limited.values()):
            self.equip(app, {})
        self.endpoints = len(app.view_functions)


def read_again() -> None:
    with _setting_up.lock:
        for limits in _apps.values():
            limits.endpoints = -1


def limits_of(app: Flask) -> AppLimits:
    limits: AppLimits | None = app.extensions.get(KEY) or _apps.get(app)
    if limits is None or limits.endpoints != len(app.view_functions):
        with _setting_up.lock:
            limits = _apps.setdefault(app, AppLimits())
            limits.read_routes(app)
    return limits


def equip(app: Flask, options: dict[str, Any]) -> None:
    _apps.setdefault(app, AppLimits()).equip(app, options)


def dispatch(app: Flask, original: Callable[[Flask], Response]) -> Response:
    limits = limits_of(app)
    if not limits.equipped:
        return original(app)
    request = current_request()
    request.tidegate = limits
    environ: dict[str, Any] = request.environ
    # An open ticket is that of WSGI middleware further out, which also ends the request.
    if KEY in environ and environ[KEY].is_open:
        return original(app)
    ticket = environ[KEY] = Ticket()
    try:
        return _end(ticket, original(app))
    except BaseException as error:
        ticket.fail(error)
        raise


def check_route(stacked: tuple[RouteLimit, ...]) -> None:
    request = current_request()
    limits: AppLimits | None = getattr(request, "tidegate", None)
    if limits is None:  # this is a limit that no route shows
        limits = limits_of(current_app())
        with _setting_up.lock:
            if not limits.equipped:
                limits.equip(current_app(), {})
    route = limits.routes.limited.get(request.endpoint)
    if route is None:
        route = unlisted_route(f"{current_app().name}:{request.endpoint}", WSGI)
    _admit(route[stacked], request, NOT_EXEMPT)


def _admit(gate: Gate, request: Request, exempt: int) -> None:
    refusal = run_now(gate.admit(BLOCKING, request, _ticket_for(request), exempt))
    if refusal is None:
        return
    if refusal.decision is None:
        raise Stopped(response=response_for(refusal))
    raise RateLimitExceeded(refusal.decision)


def _ticket_for(request: Request) -> Ticket:
    environ: dict[str, Any] = request.environ
    ticket: Ticket | None = environ.get(KEY)
    if ticket is None or not ticket.is_open:
        # The app was not known to have limits when this request began.
        ticket = environ[KEY] = Ticket()
        flask.after_this_request(partial(_end, ticket))
    return ticket


def answer_refusals(app: Flask) -> None:
    """Go outside extensions such as Flask-RESTX, which put themselves in the same place."""
    if getattr(app.handle_user_exception, "func", None) is not handle:
        vars(app)["handle_user_exception"] = partial(handle, app.handle_user_exception)


def handle(handle_others: Callable[[Exception], Any], error: Exception) -> Any:
    """Answer a refusal before a handler of every exception can report it as a crash."""
    if isinstance(error, Stopped):
        return error.response
    if not isinstance(error, RateLimitExceeded):
        try:
            return handle_others(error)
        except RateLimitExceeded as raised:  # by a limit on an error handler
            return handle(handle_others, raised)
    request = current_request()
    # Where only the WSGI middleware runs, its `on_refusal` expects the middleware's request.
    native = request if hasattr(request, "tidegate") else request.environ
    return answer(handle_others, error, _NO_RULES.refuse(native, _ticket_for(request), error))


def _end(ticket: Ticket, response: Response) -> Response:
    if ticket.refusal is not None and response.status_code == 500:  # a decorator caught it
        response = response_for(ticket.refusal)
    if ticket.on_trial:
        run_now(ticket.count(BLOCKING, response.status_code))
    ticket.is_open = False
    if ticket.owes and response.is_streamed:
        response.direct_passthrough = False  # which would skip call_on_close
        response.call_on_close(ticket.close)
    elif ticket.owes:
        ticket.close()
    # Werkzeug's own methods would check and compare each line, at the cost of half a hit.
    headers: Any = response.headers
    if not isinstance(headers, Headers):  # a view may have put a dict in their place
        headers = response.headers = Headers(headers)
    headers._list = with_ours(headers._list, ticket.headers(response.status_code))
    return response
