# Compiled by mypyc.
"""Rules with their counters, and finding those that cover a request."""

from __future__ import annotations

from typing import Any, Final, final

from tidegate.concurrency.auto import AutoSlots
from tidegate.concurrency.limiter import ConcurrencyLimiter
from tidegate.core.limiter import Limiter
from tidegate.core.waiting.order import Caller
from tidegate.errors import ConfigError
from tidegate.failover.policy import Failover, exact_failover
from tidegate.gate.keys import HeaderKey
from tidegate.gate.paths import PathTree, folded, readings
from tidegate.gate.rules import Rule
from tidegate.runtime.cache import Cache

_REMEMBERED_PATHS: Final = 4096
_LONGEST_REMEMBERED: Final = 256


@final
class BoundRule:
    """A rule on a store. `limiter` is None without a rate, and `slots` without a concurrency."""

    def __init__(self, rule: Rule, store: Any, on_outage: str) -> None:
        self.rule = rule
        self.name = rule.name
        self.store = store
        on_outage = rule.on_outage or on_outage
        self.limiter: Limiter | None = None
        self.slots: ConcurrencyLimiter | None = None
        try:
            if rule.rate is not None:
                self.limiter = Limiter(
                    rule.name,
                    None if callable(rule.rate) else rule.rate,
                    algorithm=rule.algorithm,
                    store=store,
                    # Charges that may yet be refunded must not start a block.
                    block=None if rule.counts else rule.block,
                    on_outage=on_outage,
                    shadow=rule.shadow,
                )
            if rule.concurrency is not None:
                self.slots = ConcurrencyLimiter(
                    rule.name,
                    1 if callable(rule.concurrency) else rule.concurrency,
                    lease=rule.lease,
                    store=store,
                    on_outage=on_outage,
                    shadow=rule.shadow,
                )
            if rule.max_wait or rule.block is not None:
                exact_failover("max_wait or block", store, on_outage)
        except ConfigError as error:
            raise ConfigError(f"rule {rule.name!r}: {error}") from None
        self.auto: AutoSlots | None = None if self.slots is None else self.slots.auto
        if self.auto is not None:
            self.auto.is_for_requests = True
        self.plans = None if self.limiter is None else self.limiter.plans
        self.header = rule.key if isinstance(rule.key, HeaderKey) else None
        self.functions = list(rule.functions.items())
        self.max_wait = rule.max_wait
        self.caller = None if rule.max_wait or callable(rule.priority) else Caller(rule.priority)
        """Who every request is to this rule, if they are all alike."""

    def __repr__(self) -> str:
        return repr(self.rule)


@final
class Match:
    """The rules over one method and path, each with its cost, unless a function gives that."""

    def __init__(self, costs: list[tuple[BoundRule, int]]) -> None:
        self.costs = costs
        self.queues = False
        """Whether any of them may delay a request for its rate."""
        self.by_path = False
        """Whether any of them names the path."""
        self.has_functions = False
        self.counting: dict[str, BoundRule] = {}
        """Those that count by the response, by name."""
        for bound, _ in costs:
            self.queues |= bool(bound.max_wait and not bound.rule.shadow)
            self.by_path |= any(bound.rule.patterns)
            self.has_functions |= bool(bound.functions)
            if bound.rule.counts:
                self.counting[bound.rule.name] = bound


@final
class RuleSet:
    """Rules that are decided together, on one store."""

    def __init__(self, bound_rules: list[BoundRule], store: Any) -> None:
        rules = [bound.rule for bound in bound_rules]
        self.all = bound_rules
        self.failover = Failover(store)
        """Where denied networks are looked up, even if there are no rules."""
        self.names = frozenset(rule.name for rule in rules)
        self.estimates = {
            rule.name: rule.cost != 1 and rule.cost_table is None
            for rule in rules
            if rule.rate is not None
        }
        """For each rate, whether it charges an estimate that the app may settle."""
        headers = [bound.header for bound in bound_rules if bound.header is not None]
        self.key_headers = list({header.label: header for header in headers}.values())
        self._tree: PathTree[int] = PathTree()
        for rank, rule in enumerate(rules):
            for pattern in rule.patterns:
                self._tree.add(folded(pattern), rank)
        self._by_path = any(rule.cost_table or any(rule.patterns) for rule in rules)
        self._matches: Cache[tuple[str, str], Match] = Cache(_REMEMBERED_PATHS)
        selective = self._by_path or any(rule.methods for rule in rules)
        self.everywhere = None if selective else self._find("GET", "")
        """The match of every request, if no rule looks at paths or methods."""

    def match(self, method: str, path: str) -> Match:
        if self.everywhere is not None:
            return self.everywhere
        if not self._by_path:
            path = ""
        match = self._matches.get((method, path))
        if match is None:
            match = self._find(method.upper(), path)
            if len(method) + len(path) <= _LONGEST_REMEMBERED:
                self._matches.put((method, path), match)
        return match

    def _find(self, method: str, path: str) -> Match:
        path_readings = readings(path)
        ranks: list[int] = []
        for segments in path_readings:
            ranks += self._tree.find(segments)
        costs = []
        for rank in sorted(set(ranks)) if len(ranks) > 1 else ranks:
            limit = self.all[rank]
            rule = limit.rule
            if rule.methods is not None and method not in rule.methods:
                continue
            if isinstance(rule.cost, int):
                cost = rule.cost
            else:
                cost = rule.cost_table.cost(path, path_readings) if rule.cost_table else 1
            costs.append((limit, cost))
        return Match(costs)
