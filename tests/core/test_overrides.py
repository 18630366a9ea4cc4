"""What an operator's override, block or unblock does to a client's rates and usage."""

import pytest

from tidegate import ConfigError, Limiter, control, hit_all

pytestmark = pytest.mark.usefixtures("tidegate_clock")


def passed(limiter, tries, cost=1, key="k", rate=None):
    return cost * sum(bool(limiter.hit(key, cost, rate=rate)) for _ in range(tries))


def used(limiter, rate=None):
    return [each.used for each in limiter.usage("k", rate=rate)]


def test_a_higher_rate_for_a_minute_leaves_the_days_cap():
    limiter = Limiter("api", "2000/minute; 5000/day")
    limiter.override("k", "10000/minute")
    assert passed(limiter, 9, 1000) == 5000
    limiter.lift("k")
    assert used(limiter) == [5000, 5000]


def test_a_month_goes_on_counting_under_a_daily_override():
    limiter, plan = Limiter("api"), "100000/month from 2026-01-17"
    limiter.hit("k", 100, rate=plan)
    limiter.override("k", "5000/day")
    assert passed(limiter, 3, 1000, rate=plan) == 3000
    limiter.lift("k")
    assert used(limiter, plan) == [3100]


@pytest.mark.parametrize("override", ["unlimited", "9000/month"])
def test_a_rate_that_is_replaced_refuses_nothing_and_still_counts(override):
    limiter = Limiter("api", "10/minute; 100/day in Asia/Tokyo")
    limiter.override("k", override)
    assert passed(limiter, 50, 20) == 1000
    assert used(limiter)[:2] == [1000, 1000]
    headers = limiter.peek("k").headers()
    assert headers.get("RateLimit-Remaining") == (None if override == "unlimited" else "8000")
    limiter.lift("k")
    assert used(limiter) == [1000, 1000]


def test_one_rate_for_all_only_lowers_a_plan():
    limiter = Limiter("api")
    limiter.override(control.ALL, "100/minute")
    plans = {"5/minute": 5, "500/minute": 100, "unlimited": 100, "7/second": 7, "9/day": 9}
    assert {plan: passed(limiter, 120, key=plan, rate=plan) for plan in plans} == plans
    limiter.override("k", "110/minute")
    assert passed(limiter, 120, rate="5/minute") == 110


def test_one_rate_for_all_replaces_the_limiters_own():
    limiter = Limiter("api", "5/minute")
    limiter.override(control.ALL, "100/minute")
    assert passed(limiter, 120) == 100


@pytest.mark.parametrize(
    ("plan", "scale", "rates"),
    [
        ("5/minute; 1,000/day", "x0.5", ["2/minute", "500/day"]),
        ("10/s burst 50", "x0.5", ["5/s burst 25"]),
        ("100/month from 2026-01-17", "x2.5", ["250/month from 2026-01-17"]),
        ("1/minute; 0/day", "x.1", ["1/minute", "0/day"]),
        ("100/minute", "x0.29", ["29/minute"]),
        ("unlimited", "x0.5", ["unlimited"]),
    ],
)
@pytest.mark.parametrize("who", ["k", control.ALL])
def test_a_scale_multiplies_every_rate(plan, scale, rates, who):
    limiter = Limiter("api")
    limiter.override(who, scale)
    assert list(map(str, limiter.peek("k", rate=plan).rates)) == rates


def test_a_call_that_waits_is_scaled_once():
    limiter = Limiter("api", "8/minute")
    limiter.override("k", "x0.5")
    assert {limiter.throttle("k").limit for _ in range(6)} == {4}


@pytest.mark.parametrize("scale", ["X0.5", " x0.5\n"])
def test_a_scale_is_read_as_loosely_as_a_rate(scale):
    limiter = Limiter("api", "8/minute")
    limiter.override("k", scale)
    assert limiter.hit("k").limit == 4


@pytest.mark.parametrize("scale", ["x", "x0", "x-1", "x1e3", "xnan", "x" + "9" * 50])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(ConfigError, match="cannot read the scale"):
        Limiter("api", "8/minute").override("k", scale)


async def test_unblock_keeps_the_usage():
    limiter = Limiter("api", "100/month")
    limiter.hit("k", 60)
    limiter.block("k", "1h")
    assert (limiter.unblock("k"), await limiter.aunblock("k")) == (True, False)
    assert limiter.hit("k").remaining == 39


def test_unblock_forgets_the_offences(tidegate_clock):
    limiter = Limiter("api", "1/second", block=["1m", "1h"])
    for _ in range(2):
        assert limiter.hit("k") and limiter.hit("k").retry_after == 60
        limiter.unblock("k")
        tidegate_clock.advance(1)


@pytest.mark.parametrize("cost", [1, 2])
def test_unblock_is_not_undone_by_the_next_hit(tidegate_clock, cost):
    limiter = Limiter("api", "1/minute", block="1h")
    assert limiter.hit("k") and limiter.hit("k").retry_after == 3600
    limiter.unblock("k")
    assert not limiter.hit("k", cost)
    assert limiter.hit("k").retry_after == 60
    tidegate_clock.advance(60)
    assert limiter.hit("k") and limiter.hit("k").retry_after == 3600


def test_unblock_spares_a_client_no_longer_than_its_block(tidegate_clock):
    limiter = Limiter("api", "1/second; 100/day", block="1m")
    assert limiter.hit("k") and not limiter.hit("k")
    limiter.unblock("k")
    tidegate_clock.advance(60)
    assert limiter.hit("k") and limiter.hit("k").retry_after == 60


def test_unlimited_passes_those_who_have_booked_a_turn():
    limiter = Limiter("api", "1/hour")
    assert limiter.hit("k") and limiter.reserve("k", timeout="2h").delay == 3600
    limiter.override("k", "unlimited")
    assert limiter.hit("k")


def test_unblock_does_not_wait_for_a_turn_that_was_booked_after_the_block():
    limiter = Limiter("api", "10/minute")
    limiter.block("k", "1h")
    assert limiter.reserve("k", timeout="2h").delay == 3600
    limiter.unblock("k")
    assert limiter.hit("k").remaining == 8


def test_a_limiter_with_no_rate_needs_one_with_each_call():
    limiter = Limiter("tokens")
    assert (limiter.rates, repr(limiter)) == ((), "Limiter('tokens', None)")
    assert hit_all((limiter, "k", 3, "10/day")).remaining == 7
    for call in limiter.hit, limiter.peek, limiter.usage, limiter.throttle:
        with pytest.raises(ConfigError, match="'tokens' has no rate of its own"):
            call("k")


async def test_a_denied_key_is_refused_and_keeps_its_usage():
    limiter = Limiter("api", "100/month")
    limiter.hit("k", 60)
    control.deny(key="k")
    decisions = (
        limiter.hit("k"),
        await limiter.ahit("k"),
        limiter.peek("k"),
        await limiter.apeek("k"),
    )
    assert {(each.allowed, each.name) for each in decisions} == {(False, "deny")}
    assert limiter.hit("another")
    control.undeny(key="k")
    assert used(limiter) == [60]
