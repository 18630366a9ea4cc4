"""A route's limits: as they were written, under their names, and at their gates."""

from __future__ import annotations

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypedDict, Unpack

from tidegate.gate.gate import Gate
from tidegate.gate.keys import HeaderKey, NetworkKey
from tidegate.gate.mistakes import check_options
from tidegate.gate.rules import Rule
from tidegate.gate.source import Source
from tidegate.rates.parsing import Duration
from tidegate.runtime.cache import Cache
from tidegate.stores.base import Store

RateOption = str | Callable[[Any], Any] | None

_LONGEST_LABEL = 150
_MOST_GATES = 256


class LimitOptions(TypedDict, total=False):
    """What `limit` takes beside the rate: the options of a Rule, and a name if it is shared."""

    name: str
    key: Any
    cost: Any
    skip: Any
    methods: str | Iterable[str] | None
    count: str | Callable[[int], bool]
    max_wait: Duration | None
    priority: int | Callable[[Any], Any]
    tenant: Any
    concurrency: int | Literal["auto"] | Callable[[Any], Any] | None
    lease: Duration
    algorithm: str
    block: Duration | Sequence[Duration] | None
    shadow: bool
    store: str | Store | None
    on_outage: str | None


class RouteLimit:
    """A limit as it was written. It learns its name from each route that it is put on."""

    stacks = True
    """Whether it may be decided together with the limits next to it."""

    def __init__(self, rate: RateOption = None, **options: Unpack[LimitOptions]) -> None:
        check_options(options, LimitOptions.__annotations__, "a route's limit has")
        rest: dict[str, Any] = dict(options)
        self.name = rest.pop("name", None)
        self.rule = Rule("limit" if self.name is None else self.name, rate, **rest)

    def named(self, label: str, beside: Iterable[RouteLimit]) -> Rule:
        """Return the limit under `label`, on a route that also has the limits `beside`."""
        rule = copy.copy(self.rule)
        rule.name = self.name or _as_name(label)
        guarded = any(other.rule.guards(rule) for other in beside)
        if guarded and isinstance(rule.key, HeaderKey) and not rule.key.verified:
            rule.key = HeaderKey(rule.key.name, verified=True)
        return rule

    def unlisted(self, label: str) -> str:
        """Label a limit that the app's routes do not show. Its settings tell it from others."""
        settings = (self.rule.rate, self.rule.concurrency, self.rule.key)
        words = (getattr(each, "__qualname__", None) or _plainly(each) for each in settings if each)
        return f"{label} ({', '.join(words)})"


class Route(Cache[tuple[RouteLimit, ...], Gate]):
    """One route's limits, as named rules. `route[limits]` is the gate that decides those together.

    `used` counts the labels of an app's earlier routes. Names come from their order alone, so that
    workers agree.
    """

    def __init__(
        self,
        label: str,
        labels: Mapping[RouteLimit, str],
        source: Source,
        used: Counter[str],
        app: str = "",
    ) -> None:
        super().__init__(_MOST_GATES)
        self._label, self._source = label, source
        self.rules: dict[RouteLimit, Rule] = {}
        for limit, own in labels.items():
            used[own] += limit.name is None
            self.rules[limit] = limit.named(f"{own} #{used[own]}" if used[own] > 1 else own, labels)
            self.rules[limit].app = app if limit.name is None else ""

    def __missing__(self, limits: tuple[RouteLimit, ...]) -> Gate:
        rules = [self.rules.get(x) or x.named(x.unlisted(self._label), limits) for x in limits]
        return self.put(limits, Gate(self._source, route=rules))


@lru_cache(4096)
def unlisted_route(label: str, source: Source) -> Route:
    """Return the place of limits that no route shows, such as those of an error handler."""
    return Route(label, {}, source, Counter())


def _plainly(setting: object) -> str:
    # An object's repr may hold its address in memory, which differs between workers.
    return (
        str(setting)
        if isinstance(setting, str | int | HeaderKey | NetworkKey)
        else type(setting).__name__
    )


def _as_name(label: str) -> str:
    if label.isprintable() and len(label) <= _LONGEST_LABEL:
        return label
    digest = hashlib.sha256(label.encode(errors="replace")).hexdigest()[:12]
    return f"{''.join(filter(str.isprintable, label))[:_LONGEST_LABEL]} {digest}"
