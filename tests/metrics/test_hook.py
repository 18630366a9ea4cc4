import time

import pytest

from tidegate import Limiter, hit_all, observe
from tidegate.core import events


@pytest.fixture
def lines(caplog):
    """Return a function that makes refusals until one is logged, whatever ran before this test."""
    caplog.set_level("INFO", "tidegate")

    def lines(limiter, key):
        while not (found := [text for text in caplog.messages if limiter.name in text]):
            limiter.hit(key)
        return found

    return lines


def test_an_observer_sees_each_decision_until_it_stops():
    seen = []
    user, site = Limiter("user", "1/hour"), Limiter("site", "9/hour")
    stop = observe(lambda decision: seen.append((decision.name, decision.allowed)))
    hit_all((user, "a"), (site, ""))
    hit_all((user, "a"), (site, ""))
    user.peek("a")
    stop()
    user.hit("a")
    assert seen == [("user", True), ("site", True), ("user", False)]


def test_a_failing_observer_does_not_reach_the_caller(caplog):
    stop = observe(lambda decision: 1 / 0)
    try:
        assert Limiter("api", "1/hour").hit("a")
    finally:
        stop()
    assert "ZeroDivisionError" in caplog.text


def test_a_refusal_is_logged_with_its_rule_and_address(lines):
    assert lines(Limiter("loud", "0/hour"), "192.0.2.1")[0].startswith("'loud' refused 192.0.2.1")


def test_a_shadow_refusal_is_logged_with_a_fingerprint_of_any_other_key(lines):
    (line,) = lines(Limiter("quiet", "0/hour", shadow=True), "Bearer sk-secret")
    assert f"would have refused {events.describe_key('Bearer sk-secret')}" in line
    assert "secret" not in line


def test_a_flood_of_refusals_is_logged_at_a_bounded_rate(caplog):
    caplog.set_level("INFO", "tidegate")
    limiter = Limiter("flood", "0/hour", store="memory://")
    started = time.monotonic()
    for _ in range(20_000):
        limiter.hit("192.0.2.1")
    assert len(caplog.messages) <= 6 + 5 * (time.monotonic() - started)
