# Compiled by mypyc.
"""A limiter's settings at each of its rates, and its calls as claims."""

from __future__ import annotations

from typing import Any, Final, final

from tidegate.algorithms.admission import Claim, Terms
from tidegate.errors import ConfigError
from tidegate.failover.policy import Failover
from tidegate.rates.overrides import parse_override
from tidegate.rates.parsing import Rate, parse_rates
from tidegate.runtime.cache import Cache

RATE: Final = "rate"
"""The kind of limit that has a rate."""
CONCURRENCY: Final = "concurrency"
LOGIN: Final = "login"
"""These stand for the algorithm in the rate of a limit that keeps its own books."""

AUTO: Final = "auto"
"""In place of a number of slots."""

_STRICTEST_FIRST: Final = ("raise", "deny", "local", "allow")
_LONGEST_NAME: Final = 200
_MOST_PLANS: Final = 1024


def check_name(name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise ConfigError(f"a limit's name must be printable text such as 'api', not {name!r}")
    if len(name) > _LONGEST_NAME:
        raise ConfigError(f"a limit's name can have at most {_LONGEST_NAME} characters")
    return name


def check_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key must be a str, not {type(key).__name__}; pass str(key)")
    return key


def check_cost(cost: object) -> int:
    if not isinstance(cost, int) or isinstance(cost, bool) or cost < 0:
        raise ValueError(f"a cost must be a whole number, 0 or more, not {cost!r}")
    return cost


@final
class Plan(Terms):
    """Terms, with the rates that they were written as and the store that keeps them."""

    def __init__(
        self,
        name: str,
        rates: tuple[Rate, ...],
        failover: Failover,
        blocks: tuple[int, ...],
        shadow: bool,
    ) -> None:
        super().__init__(name, tuple(rate.meter for rate in rates), blocks, shadow)
        self.rates = rates
        self.has_quota = not all(rate.unlimited for rate in rates)
        self.failover = failover
        self.family: Plans | None = None
        """The same limiter at other rates."""
        self.replaces: Plan | None = None
        """Under an override, the plan that the client would have without it."""
        self.without_blocks: Plan | None = None
        """For a try whose refusal is no offence."""
        if blocks:
            self.without_blocks = Plan(name, rates, failover, (), shadow)
        self.space = name
        """The name that its records are kept under, which for a login guard is another."""
        self.leniency = _STRICTEST_FIRST.index(failover.on_outage) + (10 if shadow else 0)
        """Of plans decided together, the one with the least gives the outage policy."""


@final
class Plans:
    """One limiter's plans. Arguments that users give are checked here, in either build."""

    def __init__(
        self,
        name: str,
        rate: object,
        algorithm: Any,
        failover: Failover,
        blocks: tuple[int, ...],
        shadow: bool,
    ) -> None:
        rates = parse_rates("unlimited" if rate is None else rate, algorithm)
        self.algorithm: str = algorithm
        self._by_rate: Cache[str, Plan] = Cache(_MOST_PLANS)
        self._overridden: Cache[tuple[Plan, str, bool], Plan] = Cache(_MOST_PLANS)
        self.own = Plan(name, rates, failover, blocks, shadow)
        self.usual = None if rate is None else self.own
        """The plan of a hit that brings no rate. Without one, `own` only holds the settings."""
        self.own.family = self
        failover.store.check(self.own)

    def at(self, rate: object) -> Plan:
        """Return the plan at `rate`, or the limiter's own for None."""
        if rate is None:
            if self.usual is None:
                raise ConfigError(
                    f"the limiter {self.own.name!r} has no rate of its own, so each call needs "
                    "one, as in rate='100/minute'"
                )
            return self.usual
        plan = self._by_rate.get(rate) if isinstance(rate, str) else None
        if plan is None:
            plan = self._plan_with(parse_rates(rate, self.algorithm))
            self._by_rate.put(str(rate), plan)
        return plan

    def overriding(self, plan: Plan, text: str, for_all: bool) -> Plan:
        """Return the plan that an operator's `text` puts in place of `plan`."""
        found = self._overridden.get((plan, text, for_all))
        if found is None:
            # One rate for everybody must not raise the smaller of the plans that clients bring.
            only_lower = for_all and plan is not self.own
            found = self._plan_with(parse_override(text, self.algorithm, plan.rates, only_lower))
            found.replaces = plan
            self._overridden.put((plan, text, for_all), found)
        return found

    def claim(self, key: object, cost: object, rate: object = None, patience: int = 0) -> Claim:
        """Every hit, from any caller, becomes a claim here."""
        plan = self.usual
        if rate is not None or plan is None:
            plan = self.at(rate)
        if not isinstance(key, str) or type(cost) is not int or cost < 0:
            key, cost = check_key(key), check_cost(cost)
        return Claim(plan, key, cost, 0 if plan.shadow else patience)

    def _plan_with(self, rates: tuple[Rate, ...]) -> Plan:
        own = self.own
        plan = Plan(own.name, rates, own.failover, own.blocks, own.shadow)
        plan.family = self
        own.failover.store.check(plan)
        return plan
