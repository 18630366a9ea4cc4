"""The TIDEGATE setting, and the settings and login guard that it describes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed
from django.utils.module_loading import import_string

from tidegate.core.outline import live_limits
from tidegate.errors import ConfigError
from tidegate.gate.gate import Gate
from tidegate.gate.lookup import ungated_hooks
from tidegate.gate.rules import as_rules
from tidegate.gate.settings import Options, Settings
from tidegate.login import LoginGuard
from tidegate.web.django.accounts import AccountFinder
from tidegate.web.django.source import DJANGO

_DOTTED_PATH = re.compile(r"[^\W\d]\w*(\.\w+)+")


def setting() -> dict[str, Any]:
    return _checked(
        getattr(settings, "TIDEGATE", {}), "TIDEGATE", ["rules", "login", *Options.__annotations__]
    )


@cache
def site() -> Settings:
    options = setting()
    options.pop("login", None)
    rules = as_rules(_imported(options.pop("rules", None)))
    if "on_refusal" in options:
        options["on_refusal"] = _imported(options["on_refusal"])
    made = Settings(rules, **options)
    hops = getattr(settings, "REST_FRAMEWORK", {}).get("NUM_PROXIES")
    if hops is not None and not made.proxies.declared and "trusted_proxies" not in options:
        live_limits.discard(made)
        made = Settings(rules, **options, trusted_proxies=hops)
    made.belong_to(project())
    return made


def project() -> str:
    """Return what tells this site from others on its store."""
    urls = getattr(settings, "ROOT_URLCONF", None)
    return urls.partition(".")[0] if isinstance(urls, str) else ""


@cache
def gate() -> Gate:
    return Gate(DJANGO, site())


def current() -> Settings:
    return site().current()


def login_guard() -> LoginGuard:
    """Return the guard on `authenticate()`, for `status` and `reset`."""
    shared = current()
    return _guard_on(shared.store, shared.proxies.ipv6_prefix, shared.on_outage)


@lru_cache(1)
def _guard_on(store: Any, ipv6_prefix: int, on_outage: str) -> LoginGuard:
    options = {
        "name": "login",
        "store": store,
        "ipv6_prefix": ipv6_prefix,
        # Letting pages through in an outage is no reason to allow unlimited guesses.
        "on_outage": "local" if on_outage == "allow" else on_outage,
    }
    known = inspect.signature(LoginGuard).parameters
    given = _checked(setting().get("login", {}), 'TIDEGATE["login"]', known)
    merged: dict[str, Any] = options | given | {"normalize": _imported(given.get("normalize"))}
    merged["account"] = AccountFinder(_imported(given.get("account")))
    return LoginGuard(**merged)


def _checked(value: object, where: str, known: Iterable[str]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{where} must be a dict, not {value!r}")
    for key in value.keys() - known:
        raise ConfigError(f"{where} has no key {key!r}; the keys are {', '.join(map(repr, known))}")
    return dict(value)


def _imported(value: Any) -> Any:
    """Settings load before models do, so code that uses models is named by its dotted path."""
    if not (isinstance(value, str) and _DOTTED_PATH.fullmatch(value)):
        return value
    try:
        return import_string(value)
    except ImportError as error:
        raise ConfigError(f"TIDEGATE names {value!r}, which cannot be imported: {error}") from error


def _client_ip(request: Any) -> str | None:
    """The setting holds with no middleware too."""
    return current().proxies.client(DJANGO, request).key if hasattr(request, "META") else None


def _forget(setting: str, **_: Any) -> None:
    if setting in ("TIDEGATE", "REST_FRAMEWORK"):
        site.cache_clear()
        gate.cache_clear()
        _guard_on.cache_clear()


setting_changed.connect(_forget)
ungated_hooks.append(_client_ip)
