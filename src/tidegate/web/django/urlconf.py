# Compiled by mypyc.
"""Naming each view's limits by its place in the URLconf."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from types import SimpleNamespace
from typing import Any, Final

from django.apps import apps
from django.conf import settings
from django.core.signals import setting_changed
from django.urls import URLResolver, get_resolver
from django.utils import translation
from django.utils.module_loading import import_string

from tidegate.concurrency.auto import warn_of_hidden_queue
from tidegate.core.plans import AUTO
from tidegate.errors import ConfigError
from tidegate.gate.matching import BoundRule
from tidegate.gate.routes import Route, RouteLimit, unlisted_route
from tidegate.gate.rules import Rule
from tidegate.runtime.cache import Cache
from tidegate.web.django import conf, ninja
from tidegate.web.django.source import DJANGO
from tidegate.web.views import HANDLERS, label_limits, limits_on

Chain = tuple[Any, ...]
"""The includes that lead to a URL pattern, and then that pattern."""

Routes = dict[str, Route]
"""One URL's routes by method, where they differ. Any other method's is under ""."""

_ACTIONS = ("list", "create", "retrieve", "update", "partial_update", "destroy")

_routes: Final[Cache[tuple[Any, ...], Routes]] = Cache(100_000)
"""By the request's own URLconf, if it has one, and then the chain."""


def find_limits(app: object = None) -> list[BoundRule]:
    """Return the rules in the settings, and the limits of the views in the URLconf."""
    if not apps.ready:
        return []
    site = conf.current()
    backends = settings.AUTHENTICATION_BACKENDS if apps.is_installed("django.contrib.auth") else ()
    if any(hasattr(import_string(path), "guards_logins") for path in backends):
        conf.login_guard()  # which is otherwise made at the first login
    urls = _read(None, checking=True) if getattr(settings, "ROOT_URLCONF", None) else {}
    return [*site.limits.all, *map(site.bind, _rules_in(urls))]


def _rules_in(urls: dict[Chain, Routes]) -> list[Rule]:
    routes = [route for each in urls.values() for route in each.values()]
    rules = {(of, rule.name): rule for route in routes for of, rule in route.rules.items()}
    return list(rules.values())


def route_for(request: Any, view: object) -> Route:
    """Return the limits of the route that the request has reached."""
    match = request.resolver_match
    if match is None or not match.tried:
        name = getattr(view, "__qualname__", type(view).__qualname__)
        return unlisted_route(f"{view.__module__}.{name}", DJANGO)
    urlconf = getattr(request, "urlconf", None)
    place = (urlconf, *match.tried[-1])
    routes = _routes.get(place)
    if routes is None:
        urls = _read(urlconf)
        for chain, found in urls.items():
            _routes.put((urlconf, *chain), found)
        if "wsgi.version" in request.META:  # only a request shows which kind of server this is
            for name in {rule.name for rule in _rules_in(urls) if rule.concurrency == AUTO}:
                warn_of_hidden_queue(name)
        unlisted = {"": unlisted_route(_label(place[1:]), DJANGO)}
        routes = _routes.get(place) or _routes.put(place, unlisted)
    return routes[request.method if len(routes) > 1 and request.method in routes else ""]


def _read(urlconf: Any, checking: bool = False) -> dict[Chain, Routes]:
    prefix = ""
    if urlconf not in (None, settings.ROOT_URLCONF):
        prefix = f"{urlconf if isinstance(urlconf, str) else getattr(urlconf, '__name__', '')}:"
    used: Counter[str] = Counter()
    known: dict[Hashable, Routes] = {}
    found = {}
    for chain in _chains(get_resolver(urlconf), ()):
        *includes, pattern = chain
        view, label = pattern.callback, _label(chain)
        # One view under one name is one route, as /items and /items.json are.
        namespaces = [include.namespace for include in includes if include.namespace]
        url = (*namespaces, pattern.name, id(view)) if pattern.name else chain
        if operations := ninja.operations_of(view):  # it repeats the URL for each of them
            url = (*includes, *operations)
        if url not in known:
            labels = _limits(prefix + label, view, checking)
            routes = known[url] = {"": Route(label, labels, DJANGO, used, conf.project())}
            for operation in operations:
                limits = limits_on(operation.view_func) + limits_on(operation.run)
                own = f"{prefix}{label} {operation.methods[0].lower()}"
                route = Route(label, dict.fromkeys(limits, own), DJANGO, used, conf.project())
                route.rules |= routes[""].rules
                routes |= {method: route for method in operation.methods if method not in routes}
        found[chain] = known[url]
    return found


def _chains(resolver: URLResolver, chain: Chain) -> Iterator[Chain]:
    for pattern in resolver.url_patterns:
        if isinstance(pattern, URLResolver):
            yield from _chains(pattern, (*chain, pattern))
        else:
            yield (*chain, pattern)


def _label(chain: Chain) -> str:
    # Patterns can be translated, and a change of language must not bring a new allowance.
    with translation.override(settings.LANGUAGE_CODE):
        return "/" + "".join(
            str(each.pattern).removeprefix("^").removesuffix("$") for each in chain
        )


def _limits(label: str, view: Any, checking: bool) -> dict[RouteLimit, str]:
    if checking and hasattr(view, "awaits_its_view"):
        raise ConfigError(f'the limit on {label} needs its parentheses, as in @limit("3/hour")')
    view_class = getattr(view, "view_class", None) or getattr(view, "cls", None)
    actions = getattr(view, "actions", None)
    handlers = actions.values() if actions else (*HANDLERS, *_ACTIONS)
    labels = label_limits(label, view, view_class, handlers)
    # REST framework's throttles say for themselves which limits they put on a view. What the view
    # works out for each request, as in a property, cannot be known yet.
    bases = view_class.__mro__[::-1] if view_class else ()
    attributes = {name: value for base in bases for name, value in vars(base).items()}
    attributes |= getattr(view, "initkwargs", {})
    fixed = SimpleNamespace(**{n: v for n, v in attributes.items() if isinstance(v, str)})
    throttles = attributes.get("throttle_classes")
    for throttle in throttles if isinstance(throttles, list | tuple) else ():
        try:
            if hasattr(throttle, "declared_limits"):
                labels |= dict.fromkeys(throttle().declared_limits(fixed), label)
        except Exception as error:  # a subclass may need a request, and no other view should fail
            if (
                checking
                and isinstance(error, ConfigError)
                and "allow_request" not in vars(throttle)
            ):
                raise
    return labels


def _forget(setting: str, **_: Any) -> None:
    if setting in ("ROOT_URLCONF", "REST_FRAMEWORK"):
        _routes.clear()


setting_changed.connect(_forget)
