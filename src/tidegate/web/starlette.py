"""Limits on Starlette's routes, and what FastAPI shares with it.

A limit runs where neither the app nor the response is in reach. So the first one extends
`build_middleware_stack`: apps get a handler for RateLimitExceeded, and those with limits a layer
that opens and closes each request's ticket where no middleware of ours does.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial, wraps
from typing import Any, NamedTuple, NoReturn, Unpack

from tidegate.core.exceeded import RateLimitExceeded
from tidegate.errors import ConfigError, needs_extra
from tidegate.gate.gate import Gate
from tidegate.gate.matching import BoundRule
from tidegate.gate.protocols import ASGISource
from tidegate.gate.routes import LimitOptions, RateOption, Route, RouteLimit, unlisted_route
from tidegate.gate.settings import Settings, default_settings
from tidegate.gate.source import KEY
from tidegate.gate.ticket import Ticket
from tidegate.runtime.io import AWAITING
from tidegate.web.apps import name_of
from tidegate.web.asgi import Layer, RateLimitMiddleware, fail_to_start
from tidegate.web.asgi_exchange import POLICY_VIOLATION, send_refusal

with needs_extra("fastapi"):
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.requests import HTTPConnection, Request
    from starlette.types import ASGIApp, Message, Receive, Scope, Send
    from starlette.websockets import WebSocket

__all__ = ["find_limits", "limit"]

_Ours = Middleware | RateLimitMiddleware | None

_GATES = "_tidegate_gates"

route_preparers: list[Callable[[Any], None]] = []
"""What is done to each route that has limits, when its app starts."""


def _connection(native: Any, *channels: Any) -> HTTPConnection:
    if isinstance(native, HTTPConnection):
        return native
    if native["type"] == "http":
        return Request(native, *channels)
    return WebSocket(native, *channels) if channels else HTTPConnection(native)


STARLETTE = ASGISource(_connection)
_NO_RULES = Gate(STARLETTE)


class Stopped(Exception):  # noqa: N818
    """A refusal that no limit decided, such as that of a denied address."""


def misplaced(*_: object, **__: object) -> NoReturn:
    raise ConfigError(
        'limit is not a decorator, and takes no Depends(). Write dependencies=[limit("3/hour")] in '
        "FastAPI's @app.get(...), APIRouter(...) or FastAPI(...), or middleware=[limit(...)] in "
        "Starlette's Route, WebSocketRoute or Mount. Elsewhere, give RateLimitMiddleware a Rule"
    )


class _RouteMiddleware(Middleware):
    __call__, __signature__ = misplaced, property(misplaced)  # Depends(...) reads the signature


def limit(rate: RateOption = None, **options: Unpack[LimitOptions]) -> Middleware:
    """Return a limit for the `middleware` list of a Route, WebSocketRoute or Mount."""
    RouteLimit(rate, **options)  # so that a mistake is reported here
    extend_apps()
    return _RouteMiddleware(_Limited, rate=rate, options=options)


def find_limits(app: Any) -> list[BoundRule]:
    """Return the rules and route limits of an app, and of the apps mounted in it."""
    found: list[BoundRule] = []
    known: set[Settings] = set()
    for site, route in _named_sites(app):
        settings = settings_of(site.middleware)
        if settings not in known:
            known.add(settings)
            found += settings.limits.all
        found += map(settings.bind, route.rules.values())
    return found


class RouteLayer:
    """Decides on the limits that `first` heads, in front of a route's own ASGI app."""

    def __init__(self, app: ASGIApp, first: RouteLimit, route: object = None) -> None:
        self.app, self.first = app, first
        self._route = route
        """Where the limit was written as a dependency, the FastAPI route that had it."""
        self._gate: Gate | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = scope.get(KEY)
        if ticket is None or not ticket.is_open:  # the app started before it had a limit
            await Layer(self)(scope, receive, send)
            return
        gate = self._gate = self._gate or gate_for(self.first, self._route or self.first, scope)
        native: Any = scope
        if gate.has_functions:  # which may read the body, and must leave it for the endpoint
            read: list[Message] = []
            native = _connection(scope, partial(_record, read, receive), send)
            receive = partial(_replay, read, receive)
        refusal = await gate.admit(AWAITING, native, ticket)
        if refusal is None:
            await self.app(scope, receive, send)
        elif self._route and refusal.decision is not None:
            raise RateLimitExceeded(refusal.decision)  # as a dependency does, for the app's handler
        else:
            await send_refusal(refusal, [], scope, receive, send)


async def _record(read: list[Message], receive: Receive) -> Message:
    read.append(await receive())
    return read[-1]


async def _replay(read: list[Message], receive: Receive) -> Message:
    return read.pop(0) if read else await receive()


class _Limited(RouteLayer):
    def __init__(self, app: ASGIApp, rate: RateOption, options: LimitOptions) -> None:
        super().__init__(app, RouteLimit(rate, **options))
        while hasattr(app, "app") and not hasattr(app, "routes"):
            app = app.app
        if hasattr(getattr(app, "__self__", None), "routes"):  # a Router wraps its own method
            misplaced()


class _Site(NamedTuple):
    """A route and its limits, under the nearest of our middleware."""

    label: str
    route: Any
    stacks: list[list[RouteLimit]]
    middleware: _Ours


def gate_for(limit: RouteLimit, holder: object, scope: Scope) -> Gate:
    """Return what a limit decides. `holder` is its FastAPI route, or else the limit itself.

    The first limit of a stack decides all of it, which leaves the others nothing.
    """
    gates: dict[RouteLimit, Gate] = vars(holder).setdefault(_GATES, {})
    if limit not in gates:
        # Only a request shows which app is outermost, and the names begin with its paths.
        for site, route in _named_sites(scope["router"]):
            for limits in site.stacks:
                for each in limits:
                    own = effective(site.route) if hasattr(site.route, "dependant") else each
                    gate = route[tuple(limits) if each is limits[0] else ()]
                    vars(own).setdefault(_GATES, {}).setdefault(each, gate)
        path = getattr(scope.get("route"), "path", "/")
        gates.setdefault(limit, unlisted_route(path, STARLETTE)[(limit,)])
    return gates[limit]


def effective(route: Any) -> Any:
    """FastAPI serves each inclusion of a router's route from an object of its own."""
    return getattr(route, "_effective_route", route)


def _named_sites(app: Any) -> Iterator[tuple[_Site, Route]]:
    used: Counter[str] = Counter()
    name = name_of(app)
    for site in _sites(app, "", None, None, ()):
        labels = {limit: site.label for limits in site.stacks for limit in limits}
        yield site, Route(site.label, labels, STARLETTE, used, name)


def _sites(
    app: Any, path: str, route: Any, middleware: _Ours, parents: tuple[object, ...]
) -> Iterator[_Site]:
    """Go down through an ASGI app's wrappers to its router, and on into each route."""
    stacks = dependency_stacks(getattr(route, "dependant", None))
    outer = None
    while app is not None and not hasattr(app, "routes"):
        if isinstance(app, _Limited):
            if not isinstance(outer, _Limited):
                stacks.append([])
            stacks[-1].append(app.first)
        elif isinstance(app, _RouteMiddleware):  # from @limit with no parentheses
            misplaced()
        elif isinstance(app, RateLimitMiddleware):
            yield _Site(path, route, [], middleware := app)
        outer, app = app, getattr(app, "app", None)
    yield _Site(label_of(route, path), route, stacks, middleware)
    routes = getattr(app, "routes", None)
    # An app may be mounted in itself, to answer under a second prefix.
    if not isinstance(routes, list) or any(routes is parent for parent in parents):
        return
    if any(cls is _Limited for cls, *_ in getattr(app, "user_middleware", ())):
        misplaced()
    for ours in our_middleware(app):
        yield _Site(path, route, [], middleware := ours)
    for inner in with_included(routes):
        host = getattr(inner, "host", None) or ""
        below = host + path + (getattr(inner, "path", None) or "")
        yield from _sites(getattr(inner, "app", None), below, inner, middleware, (*parents, routes))


def label_of(route: Any, path: str) -> str:
    methods = set(getattr(route, "methods", None) or ())
    return f"{','.join(sorted(methods - {'HEAD'} or methods))} {path or '/'}".strip()


def with_included(routes: list[Any]) -> Iterable[Any]:
    # Where FastAPI lacks this function, it has copied included routes into the list.
    return list(getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)(routes))


def dependency_stacks(dependant: Any) -> list[list[RouteLimit]]:
    """Return the limits among a FastAPI route's dependencies, in the order that they run.

    Another dependency between two limits may reject the request, so it ends a stack.
    """
    stacks: list[list[RouteLimit]] = [[]]
    for call in dict.fromkeys(in_order(dependant)):
        if isinstance(call, RouteLimit) and call.stacks:
            stacks[-1].append(call)
        else:
            stacks += [[call], []] if isinstance(call, RouteLimit) else [[]]
    return [limits for limits in stacks if limits]


def in_order(dependant: Any) -> Iterator[Any]:
    """Yield the limit that each dependency is, or else a placeholder, as FastAPI would run them."""
    listed = dependant.dependencies if dependant else ()
    for dependency in getattr(listed, "as_written", listed):
        yield from in_order(dependency)
        limit = getattr(dependency.call, "route_limit", None)
        yield limit if isinstance(limit, RouteLimit) else object()


def our_middleware(app: Any) -> list[Middleware]:
    listed = getattr(app, "user_middleware", ())
    return [each for each in listed if RateLimitMiddleware in getattr(each.cls, "__mro__", ())]


def settings_of(middleware: _Ours) -> Settings:
    """An app that has yet to start lists only its middleware's options, so the entry keeps them."""
    if isinstance(middleware, Middleware) and "settings" not in vars(middleware):
        factory: Any = middleware.cls
        vars(middleware)["settings"] = factory(None, *middleware.args, **middleware.kwargs).settings
    return vars(middleware)["settings"] if middleware else default_settings()


async def handle_refusal(connection: HTTPConnection, error: Any) -> ASGIApp | None:
    ticket = connection.scope.get(KEY) or Ticket()
    if isinstance(error, Stopped):
        refusal = error.args[0]
    else:
        refusal = await _NO_RULES.arefuse(connection, ticket, error)
    if isinstance(connection, WebSocket) and connection.application_state.name != "CONNECTING":
        await connection.close(POLICY_VIOLATION, refusal.message)
        return None
    has_layer = ticket.connection is not None  # which adds the headers
    return partial(send_refusal, refusal, [] if has_layer else ticket.headers(as_bytes=True))


def answer_refusals(handlers: dict[Any, Any]) -> None:
    for kind in RateLimitExceeded, Stopped:
        handlers.setdefault(kind, handle_refusal)


def extend_apps() -> None:
    # FastAPI builds its middleware by itself, and either kind of app may hold the other's routes.
    _extend(Starlette)
    _extend(getattr(sys.modules.get("fastapi"), "FastAPI", Starlette))


@cache
def _extend(app_class: type[Starlette]) -> None:
    build = app_class.build_middleware_stack

    @wraps(build)
    def build_with_limits(app: Starlette) -> ASGIApp:
        theirs = app.user_middleware
        answer_refusals(app.exception_handlers)
        try:
            sites = _sites(app, "", None, None, ())
            used = [(each, site) for site in sites for limits in site.stacks for each in limits]
            heard = {each for each, site in used if not getattr(site.route, "methods", None)}
            if any(not each.stacks and each not in heard for each, _ in used):
                raise ConfigError("limit_messages is on no WebSocket route; for HTTP, write limit")
            if used and not our_middleware(app):
                app.user_middleware = [*theirs, Middleware(Layer)]
            for site in {id(site): site for _, site in used}.values():
                for prepare in route_preparers:
                    prepare(site.route)
            return build(app)
        except ConfigError as error:
            return partial(fail_to_start, str(error))
        finally:
            app.user_middleware = theirs

    app_class.build_middleware_stack = build_with_limits  # type: ignore[method-assign,assignment]
