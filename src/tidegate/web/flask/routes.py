"""Reading a Flask app's routes, so that a limit holds wherever and whenever it was written."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakSet

from flask import Flask, current_app, request
from flask.views import MethodView

from tidegate.errors import ConfigError
from tidegate.gate.protocols import WSGI
from tidegate.gate.routes import Route, RouteLimit
from tidegate.web.views import HANDLERS, closure_of, label_limits, layers, limits_on, mark, stack_on

_EXEMPT = "_tidegate_exempt"
_UNDER_EXEMPT = "_tidegate_under_exempt"
LIMITS = "_tidegate_limits"
"""On an app, a blueprint or a view class: the limits for each of its routes."""
_WRAPPED_BY = "_tidegate_wrapped_by"
"""On a function: the wrappers that `limit` has made of it, which an app may never be given."""

T = TypeVar("T")
Check = Callable[[tuple[RouteLimit, ...]], None]

_METHODS = frozenset(handler.upper() for handler in HANDLERS)
_registered: WeakSet[Callable[..., Any]] = WeakSet()
"""The functions, such as the wrappers made by `limit`, that some app reaches."""


class Routes:
    """An app's routes as they stood at one time. Reading them wraps the views that lack a limit."""

    def __init__(self, app: Flask, check: Check) -> None:
        self.limited: dict[str | None, Route] = {}
        self.exempt: set[tuple[str | None, str]] = set()
        self.static: set[str | None] = set()
        self._check = check
        places = list(_places(app))
        for function, _ in places:
            for layer in filter(inspect.isfunction, layers(function)):
                _registered.update([layer, *_called_by_another_name(layer)])
        for function, replace in places:
            if strays := strays_of(function):
                replace(self._with(strays, function))
        used: Counter[str] = Counter()
        for endpoint in list(app.view_functions):
            label = f"{app.name}:{endpoint}"
            self.limited[endpoint] = Route(label, self._read(app, endpoint, label), WSGI, used)

    def _read(self, app: Flask, endpoint: str, label: str) -> dict[RouteLimit, str]:
        """Give a view the limits of its class, blueprints and app. Returns all, with labels."""
        view = app.view_functions[endpoint]
        view_class = _class_of(view)
        # Flask-Classful makes a view of each bound method.
        bound = [type(layer.__self__) for layer in layers(view) if inspect.ismethod(layer)]
        classes = [view_class, *bound]
        parts = endpoint.split(".")
        parents = [".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1)]
        owner = app.blueprints.get(parents[0]) if parents else app
        if parts[-1] == "static" and owner is not None and owner.has_static_folder:
            self.static.add(endpoint)
        is_exempt = any(map(_is_exempt, (view, *classes)))
        wanted = [each for holder in classes for each in getattr(holder, LIMITS, ())]
        for blueprint in map(app.blueprints.get, parents):
            if not is_exempt and endpoint not in self.static:
                wanted += getattr(blueprint, LIMITS, ())
            is_exempt = is_exempt or _is_exempt(blueprint)
        view = self._with(wanted, view)

        defaults = () if endpoint in self.static else getattr(app, LIMITS, ())
        spared = set()
        for method in _METHODS:
            handler = getattr(view_class, _handler_name(view_class, method), None)
            if is_exempt or _is_exempt(handler):
                self.exempt.add((endpoint, method))
                spared.add(method)
            elif defaults:
                own = [*limits_on(view), *limits_on(handler), *_per_call(view_class, method)]
                own += limits_on(getattr(view_class, "dispatch_request", None))
                if any(_replaces_default(each, method) for each in own if each not in defaults):
                    spared.add(method)
        if spared != _METHODS and (limited := self._with(defaults, view)) is not view:
            view = _unless(spared, view, limited) if spared else limited
        app.view_functions[endpoint] = view

        labels = label_limits(label, view, view_class)
        hooks = (f for name in (None, *parents) for f in app.before_request_funcs.get(name, ()))
        beside = [each for method in sorted(_METHODS) for each in _per_call(view_class, method)]
        beside += [each for hook in hooks for each in limits_on(hook)]
        return {each: each.unlisted(label) for each in beside} | labels

    def _with(self, limits: Any, view: Any) -> Any:
        for declared in limits:
            if declared not in limits_on(view):
                view = wrap(self._check, declared, view)
        return view


def wrap(check: Check, declared: RouteLimit, view: Callable[..., Any]) -> Callable[..., Any]:
    stacked, inner = stack_on(declared, view)

    def limited(*args: Any, **kwargs: Any) -> Any:
        check(stacked)
        return inner(*args, **kwargs)

    async def limited_async(*args: Any, **kwargs: Any) -> Any:
        from asgiref.sync import sync_to_async  # noqa: PLC0415 - only async views need it

        # Flask makes a loop for each call. The request's thread has connections that last.
        await sync_to_async(check)(stacked)
        return await inner(*args, **kwargs)

    wrapper = wraps(view)(limited_async if inspect.iscoroutinefunction(view) else limited)
    mark(wrapper, stacked)
    return wrapper


def exempt(target: T) -> T:
    """Free a view or a blueprint from app-wide rules, and from the limits of what holds it."""
    setattr(target, _EXEMPT, True)
    # If @app.route came first, the app holds one of these. Others may be helpers that views share.
    for layer in layers(target)[1:]:
        getattr(layer, "__dict__", {})[_UNDER_EXEMPT] = True
    return target


def note_wrapper(target: Any, declared: RouteLimit, wrapper: Any) -> None:
    """If @app.route came first, the app holds `target` and will never see the wrapper."""
    for layer in layers(target):
        notes = getattr(layer, "__dict__", {})
        notes[_WRAPPED_BY] = (*notes.get(_WRAPPED_BY, ()), (layer, declared, wrapper))


def strays_of(function: Any) -> list[RouteLimit]:
    """Return the limits that were put on a function after an app had taken it."""
    return [
        declared
        for layer in layers(function)
        for noted, declared, wrapper in getattr(layer, _WRAPPED_BY, ())
        # Deeper layers may be helpers that views share, so only a limit put right on one counts.
        if noted in (layer, getattr(layer, "__func__", None))
        if noted in (function, wrapper.__wrapped__) and wrapper not in _registered
    ]


def _called_by_another_name(function: Any) -> list[Any]:
    """Return what `function` calls as `limited` after `limited = limit(...)(view)`.

    A decorator's wrapper takes its view's name. One with another is not meant for the route.
    """
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    named |= closure_of(function)
    return [f for name, f in named.items() if type(f) is FunctionType and f.__name__ != name]


def _places(app: Flask) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """Yield each function that an app calls for a request, and a way to put another there."""
    tables: list[Any] = [app.view_functions, *app.before_request_funcs.values()]
    tables += [table for spec in app.error_handler_spec.values() for table in spec.values()]
    for table in tables:
        for key, function in table.items() if isinstance(table, dict) else enumerate(table):
            yield function, partial(table.__setitem__, key)
    for view in app.view_functions.values():
        view_class = _class_of(view)
        for name in HANDLERS:
            if hasattr(view_class, name):
                yield getattr(view_class, name), partial(setattr, view_class, name)


def _class_of(view: Any) -> Any:
    return next((each.view_class for each in layers(view) if hasattr(each, "view_class")), None)


def _handler_name(view_class: Any, method: str) -> str:
    return "get" if method == "HEAD" and not hasattr(view_class, "head") else method.lower()


def _per_call(view_class: Any, method: str) -> list[RouteLimit]:
    """Return the limits in `method_decorators`, which resources apply anew for each request."""
    decorators = getattr(view_class, "method_decorators", None) or ()
    if isinstance(decorators, Mapping):
        decorators = decorators.get(method.lower(), ())
    limits = [each for decorator in decorators for each in limits_on(decorator)]
    if limits and getattr(view_class, "dispatch_request", None) is MethodView.dispatch_request:
        raise ConfigError(
            f"Flask ignores {view_class.__name__}.method_decorators; write decorators = "
            "[limit(...)], or put @limit(...) on a method"
        )
    return limits


def _replaces_default(limit: RouteLimit, method: str) -> bool:
    rule = limit.rule
    return rule.rate is not None and not rule.shadow and method in (rule.methods or _METHODS)


def _unless(methods: set[str], view: Any, limited: Any) -> Any:
    @wraps(limited)
    def by_method(*args: Any, **kwargs: Any) -> Any:
        chosen = view if request.method in methods else limited
        return current_app.ensure_sync(chosen)(*args, **kwargs)

    return by_method


def _is_exempt(target: object) -> bool:
    return hasattr(target, _UNDER_EXEMPT) or any(hasattr(each, _EXEMPT) for each in layers(target))
