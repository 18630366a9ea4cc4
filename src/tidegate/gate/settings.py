"""An app's rules and settings, checked and bound to their store."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from inspect import currentframe
from pathlib import Path
from traceback import walk_stack
from typing import Any, Unpack

from tidegate.controls.poller import controls_of
from tidegate.core.headers import HeaderWriter, check_formats
from tidegate.core.outline import live_limits
from tidegate.core.waiting.queue import Room
from tidegate.errors import ConfigError
from tidegate.failover.policy import check_policy
from tidegate.gate.matching import BoundRule, RuleSet
from tidegate.gate.mistakes import check_function, check_options
from tidegate.gate.outlines import publish_rule
from tidegate.gate.policy import Options, load_policy, merge_policy
from tidegate.gate.proxies import Proxies
from tidegate.gate.refusals import PROBLEM
from tidegate.gate.reloading import LivePolicy
from tidegate.gate.rules import Rule, Rules, as_rules, one_store, require_guard, unguarded

__all__ = ["Options", "Settings", "default_settings"]

_OF_PROXIES = ("trusted_proxies", "proxy_header", "ipv6_prefix", "allow", "deny")


class Settings:
    """What requests are decided under. It holds nothing about any one request."""

    def __init__(self, rules: Rules | None = None, **options: Unpack[Options]) -> None:
        known = ["rules", *Options.__annotations__]
        given: dict[str, Any] = {"rules": rules, **options}
        policy, reload = given.pop("policy", None), given.pop("reload", False)
        check_options(given, known, "there is")
        if not isinstance(reload, bool) or (reload and not isinstance(policy, str | os.PathLike)):
            raise ConfigError("reload is True or False, and goes with policy='limits.toml'")
        self.live_policy: LivePolicy[Settings] | None = None
        """With `reload`, it has the settings that decide new requests in place of these."""
        if reload:
            given = {k: list(v) if isinstance(v, Iterator) else v for k, v in given.items()}
            path = os.path.abspath(policy)
            LivePolicy(path, partial(Settings, policy=path, **given)).start(self)
        if policy is None:
            self._configure(given)
            return
        merged = merge_policy(load_policy(policy), given)
        try:
            self._configure(merged)
        except ConfigError as error:
            raise ConfigError(f"{os.fspath(policy)}: {error}") from None

    def _configure(self, given: dict[str, Any]) -> None:
        self.rules = as_rules(given["rules"])
        for rule in unguarded(self.rules):
            require_guard(rule, ())
        self.store = one_store(self.rules, given.get("store"))
        self.on_outage = on_outage = check_policy(given.get("on_outage", "local"))
        self.limits = RuleSet([BoundRule(r, self.store, on_outage) for r in self.rules], self.store)
        self.rule_sets = [self.limits]
        self.proxies = Proxies(**{name: given[name] for name in _OF_PROXIES if name in given})
        for bound in self.limits.all:
            publish_rule(bound, self.proxies)
        self.header_formats = check_formats(given.get("headers", "draft-6"))
        self.text_writer = HeaderWriter(self.header_formats, as_bytes=False)
        self.byte_writer = HeaderWriter(self.header_formats, as_bytes=True)
        on_refusal, max_queue = given.get("on_refusal"), given.get("max_queue", 1000)
        self.always_problem = on_refusal in ("problem+json", PROBLEM)
        if not (on_refusal is None or self.always_problem or callable(on_refusal)):
            raise ConfigError(
                "on_refusal must be 'problem+json' or a function of the request and the decision, "
                f"not {on_refusal!r}"
            )
        check_function("on_refusal", on_refusal)
        self.on_refusal = on_refusal if callable(on_refusal) else None
        self.styles_refusals = on_refusal is not None
        """Whether the app has said what its refusals look like."""
        if type(max_queue) is not int or max_queue < 0:
            raise ConfigError(f"max_queue must be a whole number, 0 or more, not {max_queue!r}")
        self.waiting_room = Room(max_queue)
        self.enabled = given.get("enabled", True)
        if not isinstance(self.enabled, bool):
            raise ConfigError(f"enabled must be true or false, not {self.enabled!r}")
        live_limits.add(self)

    def bind(self, rule: Rule) -> BoundRule:
        """Return a route's limit as it runs under these settings, or raise why it cannot."""
        if rule.name in self.limits.names:
            raise ConfigError(
                f"a route's limit and a rule are both named {rule.name!r}, so a request would be "
                "charged twice; rename one"
            )
        if unguarded([rule]):
            require_guard(rule, self.rules)
        bound = BoundRule(rule, self.store if rule.store is None else rule.store, self.on_outage)
        publish_rule(bound, self.proxies, on_route=True)
        if rule.app and bound.limiter is not None:
            controls_of(bound.limiter.store).introduce_app(rule.name, rule.app)
        if self.live_policy is not None:
            self.live_policy.checks[rule.name] = lambda later: later.bind(rule)
        return bound

    def bind_together(self, rules: list[Rule]) -> list[RuleSet]:
        """Return a route's limits as one rule set, or as several where their stores differ."""
        groups: list[list[BoundRule]] = []
        for bound in map(self.bind, rules):
            # One step of a store cannot charge a counter twice.
            if not groups or any(
                x.store != bound.store or x.name == bound.name for x in groups[-1]
            ):
                groups.append([])
            groups[-1].append(bound)
        return [RuleSet(group, group[0].store) for group in groups]

    def belong_to(self, app: str) -> None:
        """Two apps that each wrote a bare rate may not mean to share its counters."""
        for rule in self.rules:
            if rule.is_unnamed and app:
                self.limits.failover.controls.introduce_app(rule.name, app)

    def current(self) -> Settings:
        """Return the settings in force, which are later ones once a policy has been reloaded."""
        return self if self.live_policy is None else self.live_policy.current()


def package_of(module: str) -> str:
    """Return what to call the app that has a module."""
    package = module.partition(".")[0]
    is_script = package in ("__main__", "__mp_main__")
    return Path(getattr(sys.modules[package], "__file__", "")).stem if is_script else package


def calling_package() -> str:
    """Return what to call the app of an adapter that is never shown one."""
    callers = (
        package_of(frame.f_globals.get("__name__", "")) for frame, _ in walk_stack(currentframe())
    )
    return next((each for each in callers if each != "tidegate"), "")


@cache
def default_settings() -> Settings:
    """Return the settings of a route's limit where no middleware runs."""
    settings = Settings()
    live_limits.discard(settings)
    return settings
