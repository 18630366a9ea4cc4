"""Telling the commands of a rule."""

from __future__ import annotations

from tidegate.controls.heartbeat import PROXIES, RULE
from tidegate.controls.poller import controls_of
from tidegate.core.outline import BY_ADDRESS, BY_FUNCTION, Outline, publish
from tidegate.gate.keys import NetworkKey
from tidegate.gate.matching import BoundRule
from tidegate.gate.proxies import Proxies
from tidegate.runtime.clock import SECOND


def publish_rule(bound: BoundRule, proxies: Proxies, on_route: bool = False) -> None:
    """Replace the outlines of the rule's limiters, which know nothing of requests."""
    rule = bound.rule
    options = {
        "shadow": rule.shadow,
        f"cost {rule.cost if isinstance(rule.cost, int) else 'varies'}": rule.cost != 1,
        f"count {rule.count if isinstance(rule.count, str) else 'varies'}": rule.counts,
        f"block {rule.block}": rule.block,
        f"max_wait {rule.max_wait / SECOND:g}s": rule.max_wait,
        "skip": rule.skip,
    }
    key = BY_FUNCTION if "key" in rule.functions else BY_ADDRESS
    if isinstance(rule.key, NetworkKey):
        key = repr(rule.key)
    outline = Outline(
        rule.name,
        RULE,
        rate=BY_FUNCTION if callable(rule.rate) else rule.rate or "",
        algorithm=rule.algorithm,
        slots=BY_FUNCTION if callable(rule.concurrency) else rule.concurrency,
        key=bound.header.label if bound.header else key,
        ipv6_prefix=proxies.ipv6_prefix,
        cost=rule.cost if isinstance(rule.cost, int) else 1,
        shadow=rule.shadow,
        covers="its route" if on_route else " ".join([*sorted(rule.methods or ()), *rule.paths]),
        options=", ".join(text for text, given in options.items() if given),
    )
    for limiter in bound.limiter, bound.slots:
        if limiter is not None:
            publish(limiter, outline)
            controls = controls_of(limiter.store)
            controls.rule_names.add(rule.name)
            if proxies.trusted.entries:  # so that `deny` can ask before it covers one
                controls.introduce(" ".join(proxies.trusted.entries), PROXIES)
