"""Rules, as users write them."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from inspect import iscoroutinefunction, signature
from typing import Any, Literal, Never, TypeVar
from uuid import UUID

from tidegate.core.plans import AUTO, check_name
from tidegate.errors import ConfigError
from tidegate.failover.policy import check_policy
from tidegate.gate.keys import HeaderKey, NetworkKey, key_function
from tidegate.gate.lookup import client_ip
from tidegate.gate.mistakes import check_function, check_options
from tidegate.gate.paths import CostTable, PathTree, covers, folded, parse_pattern
from tidegate.rates.parsing import (
    DEFAULT_ALGORITHM,
    Duration,
    parse_blocks,
    parse_duration,
    parse_rates,
)
from tidegate.stores.base import Store

T = TypeVar("T")
OfRequest = Callable[[Any], T | Awaitable[T]]

_OF_REQUEST = ("skip", "key", "priority", "tenant", "rate", "cost", "concurrency")
_COMMON_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_METHOD = re.compile(r"[A-Z][A-Z0-9_-]*")
_LONGEST_BARE_NAME = 100

_COUNTS: dict[str, Callable[[int], bool] | None] = {
    "all": None,
    "failures": lambda status: 400 <= status < 500,
    "successes": lambda status: status < 400,
}


class Rule:
    """A limit, and the requests that it covers. It holds no counters until a gate uses it."""

    is_unnamed = False
    """Whether it was written as a bare rate, which is then its name."""
    app = ""
    """Of a limit that is named after its route, the app that has the route."""

    def __init__(
        self,
        name: str,
        rate: str | OfRequest[str] | None = None,
        *,
        key: str | OfRequest[str | int | UUID | None] = client_ip,
        cost: int | Mapping[str, int] | OfRequest[int] = 1,
        path: str | Iterable[str] | None = None,
        methods: str | Iterable[str] | None = None,
        skip: OfRequest[object] | None = None,
        count: str | Callable[[int], bool] = "all",
        max_wait: Duration | None = None,
        priority: int | OfRequest[int] = 0,
        tenant: str | OfRequest[str | int | UUID | None] = client_ip,
        concurrency: int | Literal["auto"] | OfRequest[int] | None = None,
        lease: Duration = "30s",
        algorithm: str = DEFAULT_ALGORITHM,
        block: Duration | Sequence[Duration] | None = None,
        shadow: bool = False,
        store: str | Store | None = None,
        on_outage: str | None = None,
        **unknown: Never,
    ) -> None:
        self.name = check_name(name)
        self.rate = rate
        self.cost = cost
        self.skip = skip
        self.count = count
        self.priority = priority
        self.concurrency = concurrency
        self.lease = lease
        self.algorithm = algorithm
        self.block = block
        self.shadow = shadow
        self.store = store
        self.on_outage = on_outage
        try:
            check_options(unknown, RULE_OPTIONS, "there is")
            self.key, self.tenant = key_function(key, "key"), key_function(tenant, "tenant")
            self.by_address = self.key is client_ip or isinstance(self.key, NetworkKey)
            self.cost_table = _cost_table(cost)
            self.paths = ("/",) if path is None else _several(path, "path", "/api")
            self.patterns = tuple(map(parse_pattern, self.paths))
            self.methods = None if methods is None else _methods(methods)
            self.counts = _status_test(count)
            """Whether a response's status keeps the charge, or None if all do."""
            self.max_wait = parse_duration(
                0 if max_wait is None else max_wait, "max_wait", zero=True
            )
            """In microseconds."""
            self._check()
        except ConfigError as error:
            raise ConfigError(f"rule {name!r}: {error}") from None

    @property
    def functions(self) -> dict[str, Any]:
        """The functions of the user's that deciding on it calls, by option and in their order."""
        return {
            option: given
            for option in _OF_REQUEST
            if callable(given := getattr(self, option))
            if given is not client_ip and not isinstance(given, HeaderKey)
        }

    @property
    def dearest(self) -> int | None:
        """The most that a request can cost, unless a function gives that."""
        if isinstance(self.cost, Mapping):
            return max([1, *self.cost.values()])
        return None if callable(self.cost) else self.cost

    def guards(self, other: Rule) -> bool:
        """Return whether this limits by address every request that `other` covers."""
        return (
            self.caps_addresses(other)
            and (self.methods is None or self.methods >= (other.methods or {"*"}))
            and all(any(covers(mine, each) for mine in self.patterns) for each in other.patterns)
        )

    def caps_addresses(self, other: Rule) -> bool:
        has_cap = self.rate is not None and not self._unlimited
        return self.by_address and has_cap and self.shadow <= other.shadow

    def __repr__(self) -> str:
        return f"Rule({self.name!r}, {self.rate!r})"

    def _check(self) -> None:
        if self.rate is None and self.concurrency is None:
            raise ConfigError("it needs a rate such as '100/minute', or concurrency=N, or both")
        rate = "1/second" if self.rate is None or callable(self.rate) else self.rate
        self._unlimited = all(each.unlimited for each in parse_rates(rate, self.algorithm))
        if self.rate is None and (self.counts or self.block is not None or self.cost != 1):
            raise ConfigError("cost, count and block apply to a rate; add one, or leave them out")
        slots = self.concurrency
        if not (slots in (None, AUTO) or callable(slots) or (_is_count(slots) and slots)):
            raise ConfigError(
                f"concurrency must be a whole number, 1 or more, 'auto' or a function: {slots!r}"
            )
        if not (callable(self.priority) or type(self.priority) is int):
            raise ConfigError(f"priority must be a whole number or a function: {self.priority!r}")
        if slots == AUTO and self.rate is None and self.key is not client_ip:
            raise ConfigError("concurrency='auto' is one cap for all clients, so leave key= out")
        ranks_waiters = self.priority != 0 and slots != AUTO
        if not self.max_wait and (ranks_waiters or self.tenant is not client_ip):
            raise ConfigError("priority and tenant order the requests that wait; add a max_wait")
        if self.skip is not None and not callable(self.skip):
            raise ConfigError(f"skip must be a function of the request, not {self.skip!r}")
        if not isinstance(self.shadow, bool):
            raise ConfigError(f"shadow must be true or false, not {self.shadow!r}")
        parse_duration(self.lease, "lease")
        if isinstance(self.block, bool):
            raise ConfigError(
                "block is how long to lock a refused client out, such as '1h'. A limit always "
                "refuses, so leave block=True out; in place of block=False, write shadow=True"
            )
        parse_blocks(self.block)
        for option in (*_OF_REQUEST, "count"):
            check_function(option, getattr(self, option))
        if self.on_outage is not None:
            check_policy(self.on_outage)


Rules = str | Rule | Iterable[str | Rule]

RULE_OPTIONS = list(signature(Rule).parameters)[:-1]


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _cost_table(cost: object) -> CostTable | None:
    if callable(cost):
        return None
    for each in cost.values() if isinstance(cost, Mapping) else [cost]:
        if not _is_count(each):
            raise ConfigError(f"a cost must be a whole number, 0 or more, not {each!r}")
    return CostTable(cost) if isinstance(cost, Mapping) else None


def _several(value: object, option: str, example: str) -> tuple[str, ...]:
    values = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    texts = tuple(each for each in values if isinstance(each, str))
    if not texts or texts != values:
        raise ConfigError(f"{option} must be text such as {example!r} or a list, not {value!r}")
    return texts


def _methods(value: object) -> frozenset[str]:
    names = set(" ".join(_several(value, "methods", "POST")).replace(",", " ").upper().split())
    if not names or names & {"*", "ALL", "ANY"}:
        raise ConfigError(
            f"methods must be names such as ['POST'], not {value!r}; leave it out to cover all"
        )
    for name in sorted(names.difference(_COMMON_METHODS)):
        if name in ("SAFE", "UNSAFE") or not _METHOD.fullmatch(name):
            raise ConfigError(f"{name!r} is not an HTTP method; write names, as in ['POST', 'PUT']")
        # A slip would leave the rule covering nothing.
        for common in _COMMON_METHODS:
            alike = name[0] == common[0] and get_close_matches(name, [common], 1, 0.8)
            if alike or sorted(name) == sorted(common):
                raise ConfigError(f"{name!r} is not an HTTP method; did you mean {common!r}?")
    # Frameworks answer HEAD by running the GET handler.
    return frozenset(names | {"HEAD"} if "GET" in names else names)


def _status_test(count: object) -> Callable[[int], bool] | None:
    if iscoroutinefunction(count):
        raise ConfigError("the count function cannot be async; write it with a plain def")
    if callable(count):
        return count
    if not isinstance(count, str) or count.strip().lower() not in _COUNTS:
        raise ConfigError(
            f"count must be 'all', 'failures', 'successes' or a function of the status: {count!r}"
        )
    return _COUNTS[count.strip().lower()]


def as_rules(rules: Rules | None) -> tuple[Rule, ...]:
    """Bare rates make one rule, which counts by address."""
    if rules is None:
        return ()
    listed = [rules] if isinstance(rules, str) or not isinstance(rules, Iterable) else list(rules)
    for each in listed:
        if not isinstance(each, str | Rule):
            raise ConfigError(
                f"rules must be a rate such as '100/minute' or a list of Rule(...), not {each!r}"
            )
    found = [each for each in listed if isinstance(each, Rule)]
    if rates := [each for each in listed if isinstance(each, str)]:
        # Under one fixed name, a generous app would use up the allowance of a strict one.
        rate = "; ".join(rates)
        name = "".join(filter(str.isprintable, rate)).strip()[:_LONGEST_BARE_NAME]
        found.insert(0, Rule(name or repr(rate), rate))
        found[0].is_unnamed = True
    names = set()
    for rule in found:
        if rule.name in names:
            raise ConfigError(f"two rules are named {rule.name!r}; rename one")
        names.add(rule.name)
    return tuple(found)


def one_store(rules: Sequence[Rule], store: str | Store | None) -> str | Store | None:
    """Return the store that `store` and the rules agree on."""
    for rule in rules:
        if store is None:
            store = rule.store
        elif rule.store is not None and rule.store != store:
            raise ConfigError(
                f"rule {rule.name!r} names another store than the rest. Rules that are decided "
                "together share one, so give store= once, beside rules="
            )
    return store


def unguarded(rules: Sequence[Rule]) -> list[Rule]:
    """Return the rules whose key anyone can invent, and that no address rule here covers."""
    by_address: PathTree[Rule] = PathTree()
    distinct = {
        (rule.patterns, rule.methods, rule.shadow): rule
        for rule in rules
        if rule.caps_addresses(rule)
    }
    for rule in distinct.values():
        for pattern in rule.patterns:
            by_address.add(folded(pattern), rule)
    return [
        rule
        for rule in rules
        if isinstance(rule.key, HeaderKey)
        and not rule.key.verified
        and not any(other.guards(rule) for other in by_address.find(folded(rule.patterns[0])))
    ]


def require_guard(rule: Rule, others: Iterable[Rule]) -> None:
    if not any(other.caps_addresses(rule) for other in others):
        raise ConfigError(
            f"rule {rule.name!r} is keyed on {rule.key!r}, and a client can send a new value with "
            "each request. Add a rule keyed on the client address over the same paths and methods, "
            "or mark the header as verified=True if something in front of the app checks it"
        )
