"""Reading rates such as "100/minute", and durations such as "1h"."""

import math
import re
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from tidegate.algorithms.admission import MOST_PERIODS
from tidegate.algorithms.buckets import LEVEL_CEILING, LeakyBucket, TokenBucket
from tidegate.algorithms.cycles import Cycle
from tidegate.algorithms.log import MAX_LOG, SlidingLog
from tidegate.algorithms.meter import DAY, MAX_COUNT, MAX_SPAN, YEAR, Meter, Unlimited
from tidegate.algorithms.rolling import RollingWindow
from tidegate.algorithms.windows import CalendarWindow, FixedWindow, SlidingWindow
from tidegate.errors import ConfigError
from tidegate.rates.calendars import read_calendar
from tidegate.runtime.cache import Cache
from tidegate.runtime.clock import SECOND

Duration = str | float | timedelta

DEFAULT_ALGORITHM = "rolling-window"
ALGORITHMS: dict[str, type[Meter]] = {
    "rolling-window": RollingWindow,
    "token-bucket": TokenBucket,
    "fixed-window": FixedWindow,
    "sliding-window": SlidingWindow,
    "sliding-log": SlidingLog,
    "leaky-bucket": LeakyBucket,
}

_LONGEST_TEXT = 1000
_SHORTEST_PERIOD = SECOND // 1000
_LONGEST_PERIOD = 10 * YEAR
_MONTHS = ("mo", "mos", "mon", "mth", "mths", "month", "months")
_UNITS = {
    spelling: microseconds
    for spellings, microseconds in (
        ("ms msec msecs milli millis millisecond milliseconds", SECOND // 1000),
        ("s sec secs second seconds", SECOND),
        ("m min mins minute minutes", 60 * SECOND),
        ("h hr hrs hour hours", 3600 * SECOND),
        ("d day days", DAY),
        ("w wk wks week weeks", 7 * DAY),
        ("y yr yrs year years", YEAR),
    )
    for spelling in spellings.split()
}
_UNIT_NAMES = "ms, second, minute, hour, day, week, month or year"

# Every pattern sees text whose white space is single spaces, so none can backtrack far.
_COUNT = r"[0-9]{1,3}(?:[,_][0-9]{3})+|[0-9]+"
_AMOUNT = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_SEPARATING_COMMA = r"(?<![0-9]),|,(?![0-9])"
_COMMA_BEFORE_WORD = r" ?, ?(?=[A-Za-z])"
_CALENDAR = re.compile(r" (in|from)(?: |$)([^ ]*(?: [0-9]+:[^ ]*)?(?: [ap]m)?)", re.IGNORECASE)
_RATE = re.compile(rf"({_COUNT}) ?(?:/|per) ?({_AMOUNT})? ?([a-z]+)\.?(?: (.*))?")
_BURST = re.compile(rf"burst ?[=:]? ?({_COUNT})(?: |$)")
_SPAN = re.compile(rf"({_AMOUNT}) ?([a-z]+) ?")


class Rate(NamedTuple):
    """One rate. `period` is in seconds, and a calendar month counts as 30 days there."""

    limit: int
    period: float
    burst: int
    algorithm: str
    text: str
    meter: Meter
    has_burst: bool = False
    """Whether the text names a burst."""
    unlimited: bool = False

    def __str__(self) -> str:
        return self.text


_UNLIMITED = Unlimited(MAX_COUNT, SECOND, MAX_COUNT)
_known: Cache[tuple[str, str, bool], tuple[Rate, int, int]] = Cache(1024)
"""By text without its date and zone, so that a rate for each customer is quick to read."""


def parse_rates(text: object, algorithm: str = DEFAULT_ALGORITHM) -> tuple[Rate, ...]:
    """Read one rate, or several joined by `;`. `algorithm` applies to those that name none."""
    default = _algorithm_named(algorithm)
    if not isinstance(text, str):
        raise ConfigError(f"a rate is text such as '100/minute' or 'unlimited', not {text!r}")
    text = _normalise(text, "rate")
    if "," in text:
        text = re.sub(_SEPARATING_COMMA, ";", re.sub(_COMMA_BEFORE_WORD, " ", text))
    parts = text.replace("|", ";").split(";")
    rates: dict[bytes, Rate] = {}
    unlimited = False
    for part in filter(None, map(str.strip, parts)):
        if part.lower() == "unlimited":
            unlimited = True
            continue
        rate = _parse_with_calendar(part, default)
        earlier = rates.get(rate.meter.family)
        rates[rate.meter.family] = _tighter(earlier, rate) if earlier else rate
    if unlimited and not rates:
        return (Rate(MAX_COUNT, 1.0, MAX_COUNT, default, "unlimited", _UNLIMITED, unlimited=True),)
    if not rates:
        raise ConfigError("the rate is empty; write one such as '100/minute'")
    if len(rates) > MOST_PERIODS:
        raise ConfigError(f"a limit can have at most {MOST_PERIODS} rates, not {len(rates)}")
    return tuple(rates.values())


def rate_of(meter: Meter, text: str = "") -> Rate:
    """Return the rate that `meter` counts."""
    names = [name for name, kind in ALGORITHMS.items() if kind is type(meter)] or ["fixed-window"]
    limit, burst = meter.limit, meter.capacity
    return Rate(limit, meter.period / SECOND, burst, names[0], text, meter, burst != limit)


def too_many_periods(name: str) -> ConfigError:
    return ConfigError(
        f"one key of the limit {name!r} already counts {MOST_PERIODS} different periods, and each "
        "period counts apart; choose among a few fixed ones, or write a billing cycle like "
        "'5000/month from 2027-01-17'"
    )


def parse_blocks(value: Duration | Sequence[Duration] | None) -> tuple[int, ...]:
    """Return the microseconds of the block for each offence. None means no block."""
    if not isinstance(value, list | tuple):
        return () if value is None else (parse_duration(value, "block"),)
    if not value:
        raise ConfigError("block is an empty list; give a duration for each offence, or None")
    return tuple(parse_duration(length, "block") for length in value)


def parse_duration(value: object, what: str = "duration", *, zero: bool = False) -> int:
    """Return a duration in microseconds. `what` names it in errors, and `zero` allows 0."""
    if isinstance(value, timedelta):
        length = value // timedelta(microseconds=1)
    elif isinstance(value, str):
        length = _parse_span(_normalise(value, what).lower(), what)
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf:
        length = round(min(max(value, -1), MAX_SPAN) * SECOND)
    else:
        raise ConfigError(f"{what} must be text such as '1h', seconds or a timedelta: {value!r}")
    if not (0 if zero else 1) <= length <= MAX_SPAN:
        least = "0" if zero else "more than 0"
        raise ConfigError(f"{what} must be from {least} to 30 years, not {value!r}")
    return length


def _normalise(text: str, what: str) -> str:
    if len(text) > _LONGEST_TEXT:
        raise ConfigError(f"{what} is longer than {_LONGEST_TEXT} characters")
    return " ".join(text.split())


def _algorithm_named(name: str) -> str:
    if isinstance(name, str) and name in ALGORITHMS:
        return name
    canonical = re.sub(r"[\s_-]+", "-", name.strip().lower()) if isinstance(name, str) else ""
    if canonical not in ALGORITHMS:
        raise ConfigError(f"unknown algorithm {name!r}; use one of {', '.join(ALGORITHMS)}")
    return canonical


def _scale(amount: str, unit: int) -> int:
    whole, _, fraction = amount.partition(".")
    scaled: int = int(whole + fraction) * unit // 10 ** len(fraction)
    return scaled


def _count(text: str) -> int:
    return int(text.replace(",", ""))


def _parse_span(text: str, what: str) -> int:
    if re.fullmatch(_AMOUNT, text):
        return _scale(text, SECOND)
    if text in _UNITS:
        return _UNITS[text]
    length = position = 0
    while match := _SPAN.match(text, position):
        if match[2] in _MONTHS:
            raise ConfigError(f"{what} {text!r} is ambiguous, as months differ; write days: '30d'")
        if match[2] not in _UNITS:
            break
        length += _scale(match[1], _UNITS[match[2]])
        position = match.end()
    if not text or position < len(text):
        raise ConfigError(f"cannot read {what} {text!r}; write it like '30s', '15min' or '1h30m'")
    return length


def _parse_with_calendar(text: str, default: str) -> Rate:
    pieces = _CALENDAR.split(text)
    plain, dated = "".join(pieces[::3]).lower(), len(pieces) > 1
    known = plain, default, dated
    rate, months, origin = _known.get(known) or _known.put(known, _parse_rate(*known))
    if not dated:
        return rate
    origin, zone, words = read_calendar(text, pieces[1::3], pieces[2::3], origin)
    meter = Cycle(rate.limit, rate.meter.period, rate.limit, months, origin, zone)
    return Rate(rate.limit, rate.period, rate.limit, rate.algorithm, plain + words, meter)


def _parse_rate(text: str, default: str, dated: bool) -> tuple[Rate, int, int]:
    """Return the rate; and for a calendar, the months in its period and its usual origin."""
    match = _RATE.fullmatch(text)
    if match is None:
        raise ConfigError(
            f"cannot read the rate {text!r}; write a whole number and a period, like "
            "'100/minute', '1/2s' or '10/s burst 50'"
        )
    count, amount, unit, rest = match.groups("")
    if unit not in _UNITS and unit not in _MONTHS:
        raise ConfigError(f"unknown period {unit!r} in the rate {text!r}; use {_UNIT_NAMES}")
    limit = burst = _count(count)
    if burst_match := _BURST.search(rest):
        burst = _count(burst_match[1])
        rest = rest[: burst_match.start()] + rest[burst_match.end() :]
    try:
        named = _algorithm_named(rest) if rest else None
    except ConfigError as error:
        raise ConfigError(f"in the rate {text!r}: {error}, or 'burst N'") from None

    algorithm = named or (
        "token-bucket" if burst_match and default == DEFAULT_ALGORITHM else default
    )
    meter_class = ALGORITHMS[algorithm]
    months = 1 if unit in _MONTHS else 12 if dated and _UNITS[unit] == YEAR else 0
    if months or dated:
        if named not in (None, "fixed-window") or (months and "." in amount):
            raise ConfigError(
                f"the rate {text!r} counts calendar periods, which are whole and fixed windows; "
                + ("leave out its algorithm or fraction" if dated else "write the period in days")
                + ", as in '100/30d'"
            )
        algorithm, meter_class = "fixed-window", FixedWindow if dated else CalendarWindow
    period = _scale(amount or "1", _UNITS.get(unit, CalendarWindow.MONTH))
    if burst_match and (algorithm != "token-bucket" or not burst or not limit):
        raise ConfigError(
            f"the rate {text!r} ({algorithm}) cannot have that burst: a burst is at least 1, "
            "and only a token-bucket rate above 0 has one"
        )
    if not _SHORTEST_PERIOD <= period <= _LONGEST_PERIOD:
        raise ConfigError(f"the period of the rate {text!r} must be from 1 ms to 10 years")
    if max(limit, burst) > MAX_COUNT:
        raise ConfigError(f"the rate {text!r} is too large; the most is {MAX_COUNT:,}")
    meter = meter_class(limit, period, burst)
    check_size(meter, text)
    rate = Rate(limit, period / SECOND, burst, algorithm, text, meter, burst_match is not None)
    # 1970 began on a Thursday, and weeks begin on Monday.
    return (
        rate,
        months and months * int(amount or 1),
        0 if months or period % (7 * DAY) else 4 * DAY,
    )


def check_size(meter: Meter, text: str) -> None:
    if isinstance(meter, SlidingLog) and meter.limit > MAX_LOG:
        raise ConfigError(
            f"the rate {text!r} is too large for sliding-log, which keeps at most {MAX_LOG:,} "
            "entries; use rolling-window, or a shorter period"
        )
    if isinstance(meter, TokenBucket):
        if meter.max_level > MAX_SPAN * meter.drain:
            raise ConfigError(f"the burst of {text!r} takes over 30 years to refill; lower it")
        if meter.max_level > LEVEL_CEILING // 2:
            raise ConfigError(
                f"the rate {text!r} is too fine for a bucket to count exactly; "
                "round the number, shorten the period, or use rolling-window"
            )


def _tighter(first: Rate, second: Rate) -> Rate:
    """Rates of one algorithm and period share their usage, so only one of them can stand."""
    tags = {getattr(rate.meter, "tag", 0) for rate in (first, second)}
    for rate, other in ((first, second), (second, first)):
        if rate.limit <= other.limit and rate.burst <= other.burst and len(tags) == 1:
            return rate
    raise ConfigError(
        f"the rates {first.text!r} and {second.text!r} have the same period; "
        "write one of them over another period"
    )
