from contextlib import suppress
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidegate import ConfigError, Limiter
from tidegate.rates.parsing import parse_duration, parse_rates

BUCKET, CAP = "token-bucket", "rolling-window"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("100/minute", [(100, 60, 100, CAP)]),
        ("  100  PER\tMinutes\n", [(100, 60, 100, CAP)]),
        ("100\N{NO-BREAK SPACE}/ min", [(100, 60, 100, CAP)]),
        ("2/min", [(2, 60, 2, CAP)]),
        ("10/H", [(10, 3600, 10, CAP)]),
        ("5/15m", [(5, 900, 5, CAP)]),
        ("5/15M", [(5, 900, 5, CAP)]),
        ("5 per 2 hours", [(5, 7200, 5, CAP)]),
        ("3/1.5s", [(3, 1.5, 3, CAP)]),
        ("3/250ms", [(3, 0.25, 3, CAP)]),
        ("1,000/day", [(1000, 86_400, 1000, CAP)]),
        ("1_000/week", [(1000, 604_800, 1000, CAP)]),
        ("10/s burst 50", [(10, 1, 50, BUCKET)]),
        ("10/s, burst 50", [(10, 1, 50, BUCKET)]),
        ("10/s Token Bucket burst 1,500", [(10, 1, 1500, BUCKET)]),
        ("0/minute", [(0, 60, 0, CAP)]),
        ("100/month", [(100, 30 * 86_400, 100, "fixed-window")]),
        ("1/year;", [(1, 365 * 86_400, 1, CAP)]),
        (
            "10/s; 5000/day fixed_window",
            [(10, 1, 10, CAP), (5000, 86_400, 5000, "fixed-window")],
        ),
        ("1/second,2,000/hour", [(1, 1, 1, CAP), (2000, 3600, 2000, CAP)]),
        ("1 per second | 5 per minute", [(1, 1, 1, CAP), (5, 60, 5, CAP)]),
        ("100/minute; 60 per 60 seconds", [(60, 60, 60, CAP)]),
    ],
)
def test_rates_as_people_write_them(text, expected):
    assert [rate[:4] for rate in parse_rates(text)] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5/fortnite", "unknown period 'fortnite'"),
        ("", "empty"),
        ("100", "cannot read"),
        ("-1/s", "cannot read"),
        ("0.5/s", "whole number"),
        ("1,00/day", "cannot read"),
        ("1.000/day", "whole number"),
        ("5/0s", "from 1 ms"),
        ("5/11 years", "to 10 years"),
        ("5/s gcra", "unknown algorithm 'gcra'"),
        ("5/s burst 9 sliding-log", "only a token-bucket"),
        ("5/s burst 0", "at least 1"),
        ("5/month sliding-log", "calendar periods"),
        ("10,001/day sliding-log", "at most 10,000"),
        ("1000000000000000/s", "too large"),
        ("999,999,937/year token-bucket", "round the number"),
        ("1/year burst 100", "30 years"),
        ("10/min burst 50; 20/min token-bucket", "same period"),
        ("9" * 5000 + "/s", "longer than"),
        (100, "text such as"),
    ],
)
def test_a_bad_rate_names_its_cause(text, cause):
    with pytest.raises(ConfigError, match=cause):
        Limiter("api", text)


@pytest.mark.parametrize(
    "value", ["1.5h", "90 Minutes", "1h30m", "1 hour 30 min", "5400", 5400, timedelta(minutes=90)]
)
def test_durations(value):
    assert parse_duration(value) == 5_400_000_000


@pytest.mark.parametrize(
    "value", ["", "soon", "1h30", "-5s", "1 month", "31y", 0, -1, 1e300, float("nan"), True, None]
)
def test_bad_durations(value):
    with pytest.raises(ConfigError, match="block"):
        parse_duration(value, "block")


WORDS = "0 1 15 999 , . _ / per ; | s m min month y burst sliding-log fixed-window ² ٣ e9 -"
fragments = st.lists(st.sampled_from([*WORDS.split(), " "]), max_size=12).map("".join)


@settings(max_examples=1000, derandomize=True, database=None, deadline=None)
@given(fragments | fragments.map("5/".__add__) | st.text())
def test_any_text_gives_a_value_or_a_config_error(text):
    with suppress(ConfigError):
        for rate in parse_rates(text):
            assert parse_rates(rate.text)[0][:4] == rate[:4]
    with suppress(ConfigError):
        assert parse_duration(text) > 0


@pytest.mark.parametrize("time", ["9:30", "09:30 PM"])
def test_a_time_that_cannot_be_read_is_named_as_the_cause(time):
    with pytest.raises(ConfigError, match=f"cannot read the date '2027-01-17 {time}'"):
        parse_rates(f"5/month from 2027-01-17 {time}")
