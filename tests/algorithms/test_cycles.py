"""Cycles against a model that walks the calendar with zoneinfo, one period at a time."""

import calendar
import gc
import pickle
import random
import tracemalloc
from datetime import UTC, datetime, timedelta
from itertools import count
from zoneinfo import ZoneInfo

import pytest

from tests.algorithms.test_rolling import limiter_at, record_of
from tests.support.stores import opened, servers  # noqa: F401
from tidegate import ConfigError, Limiter
from tidegate.algorithms.admission import usage
from tidegate.algorithms.record import meter_of
from tidegate.rates.parsing import parse_rates
from tidegate.testing import FakeClock

ZONES = ["UTC", "America/New_York", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"]
MONTHS = {"month": 1, "3 months": 3, "year": 12}
HOURS = {"6h": 6, "day": 24, "week": 168, "30d": 720}


def turns(start, period, zone):
    for number in count():
        if period in HOURS:
            wall = start + timedelta(hours=number * HOURS[period])
        else:
            year, month = divmod(start.year * 12 + start.month - 1 + number * MONTHS[period], 12)
            day = min(start.day, calendar.monthrange(year, month + 1)[1])
            wall = start.replace(year=year, month=month + 1, day=day)
        yield wall.replace(tzinfo=ZoneInfo(zone)).timestamp()


@pytest.mark.parametrize("kind", ["memory", "redis"])
def test_cycles_turn_when_zoneinfo_says(servers, kind):  # noqa: F811
    clock = FakeClock(0)
    with opened(servers(kind), clock) as store:
        limiter = Limiter("cycles", "1/s", store=store, on_outage="raise")
        for seed in range(60):
            rng = random.Random(seed)
            period, zone = rng.choice([*MONTHS, *HOURS]), rng.choice(ZONES)
            month, day = rng.choice([(1, 31), (2, 29), (3, 8), (3, 30), (8, 31), (10, 30)])
            start = datetime(2028, month, day, rng.choice([0, 1, 2, 23]), rng.choice([0, 30]))
            rate, ends = f"1/{period} from {start} in {zone}", turns(start, period, zone)
            begins = next(ends)
            for _ in range(14):
                end = next(ends)
                clock.advance(
                    rng.choice([begins, rng.randrange(int(begins), int(end))]) - clock.time()
                )
                assert limiter.hit(str(seed), rate=rate).reset_after == end - clock.time(), rate
                clock.advance(end - 1 - clock.time())
                assert limiter.hit(str(seed), rate=rate).retry_after == 1, rate
                begins = end


@pytest.mark.parametrize(
    ("rate", "now", "end"),
    [
        ("1/day in America/New_York", "2027-03-14T05:00", "2027-03-15T04:00"),
        ("1/day in America/New_York", "2027-11-07T04:00", "2027-11-08T05:00"),
        ("1/hour in America/New_York", "2027-11-07T05:30", "2027-11-07T06:00"),
        ("1/hour in Asia/Kolkata", "2027-01-01T00:00", "2027-01-01T00:30"),
        ("1/week in UTC", "2027-01-01T12:00", "2027-01-04T00:00"),
        ("1/year IN europe/berlin", "2028-06-01T00:00", "2028-12-31T23:00"),
        ("1/month in Etc/GMT+5, fixed-window", "2027-02-01T04:00", "2027-02-01T05:00"),
        ("1/month from 2027-01-31", "2027-02-01T00:00", "2027-02-28T00:00"),
        ("1/month from 2027-01-31", "2027-02-28T00:00", "2027-03-31T00:00"),
        ("1/month from 2030-05-17", "2027-02-01T00:00", "2027-02-17T00:00"),
        ("1/month from 2027-01-17 09:30:00+02:00", "2027-02-01T00:00", "2027-02-17T07:30"),
        ("1/month in Asia/Tokyo from 2027-01-17t00:00z", "2027-02-01T00:00", "2027-02-17T00:00"),
    ],
)
def test_where_a_cycle_ends(rate, now, end):
    now, end = (datetime.fromisoformat(time).replace(tzinfo=UTC).timestamp() for time in (now, end))
    limiter, _ = limiter_at(rate, now)
    decision = limiter.hit("k")
    assert decision.reset_after == end - now
    for copy in (parse_rates(str(decision.rate))[0], pickle.loads(pickle.dumps(decision)).rate):
        assert copy.meter.window_end(int(now) * 10**6) == end * 10**6


@pytest.mark.parametrize(
    ("rate", "cause"),
    [
        ("1/day in Mars/Olympus", "unknown time zone 'Mars/Olympus'"),
        ("1/day in America", "unknown time zone"),
        ("1/day in ../UTC", "unknown time zone"),
        ("1/day in", "unknown time zone"),
        ("1/day in None", "unknown time zone 'None'"),
        ("1/month from 2027-02-30", "day .*range"),
        ("1/month from 17/01/2027", "like 2027-01-17"),
        ("1/month from 0001-01-01T00:00+05:00", "cannot read the date"),
        ("1/day in UTC in UTC", "only one"),
        ("1/day in UTC sliding-log", "fixed windows"),
        ("1/day burst 5 in UTC", "burst"),
        ("1/day in UTC; 2/day in Asia/Tokyo", "same period"),
    ],
)
def test_a_bad_cycle_names_its_cause(rate, cause):
    with pytest.raises(ConfigError, match=cause):
        Limiter("api", rate)


def test_usage_follows_a_change_of_billing_day_until_the_new_turn():
    limiter, clock = limiter_at(
        "10/month from 2027-01-28", datetime(2027, 2, 1, tzinfo=UTC).timestamp()
    )
    limiter.hit("k", 10)
    assert limiter.hit("k", rate="10/month from 2027-01-05").retry_after == 4 * 86_400
    clock.advance(4 * 86_400)
    assert limiter.hit("k", 10, rate="10/month from 2027-01-05")


def test_a_record_alone_tells_when_its_cycle_ends():
    limiter, clock = limiter_at("10/month from 2027-01-28 in Asia/Tokyo")
    reset = limiter.hit("k", 4).reset_after * 10**6
    record = record_of(limiter)
    assert usage((meter_of(record),), record, clock.time_ns() // 1000) == ([(4, 6, reset)], 0)


def test_customers_with_cycles_of_their_own_take_no_memory():
    limiter, _ = limiter_at("1/s")

    def held_after(customers):
        most = 0
        for number in customers:
            start = datetime(2026, 1, 1) + timedelta(minutes=number)
            limiter.peek("k", rate=f"5000/month from {start} in {ZONES[number % 5]}")
            most = max(most, tracemalloc.get_traced_memory()[0])
        return most

    gc.collect()
    tracemalloc.start()
    try:
        few, many = held_after(range(1100)), held_after(range(1100, 2400))
    finally:
        tracemalloc.stop()
    # Keeping every plan would double it. The margin is for all else that the process allocates.
    assert many < 1.5 * few
