"""What an operator's override does to the rates that a client would have."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tidegate.algorithms.buckets import TokenBucket
from tidegate.algorithms.log import SlidingLog
from tidegate.algorithms.meter import MAX_COUNT, Meter
from tidegate.algorithms.rolling import RollingWindow
from tidegate.errors import ConfigError
from tidegate.rates.parsing import DEFAULT_ALGORITHM, Rate, check_size, parse_rates, rate_of

# Most programs meet no override, so these are compiled on first use.
_FACTOR = r"x([0-9]{0,9})(?:\.([0-9]{1,20}))?"
_PLAIN = r"[0-9,_]+ ?(/|per) ?[0-9.]* ?[a-z]+\.?"
_NUMBERS = r"^[0-9,_]+| burst ?[=:]? ?[0-9,_]+"


def parse_override(
    text: str,
    algorithm: str = DEFAULT_ALGORITHM,
    own: Sequence[Rate] = (),
    only_lower: bool = False,
) -> tuple[Rate, ...]:
    """Return the rates of a client that would have `own`, under a rate, `unlimited` or `x0.5`.

    Every period of `own` stays, in its place, so that its usage is whole when the override ends.
    """
    if isinstance(text, str) and text.strip().startswith(("x", "X")):
        return _scaled(own, text.strip().lower())
    try:
        given = parse_rates(text, algorithm)
    except ConfigError:  # the operator could not know what the limit's algorithm takes
        given = parse_rates(text)
    own = [rate for rate in own if not rate.unlimited]
    if given[0].unlimited:
        return _distinct([_lifted(rate) for rate in own]) or given
    if only_lower:
        periods = [rate.period for rate in own]
        others = [cap for cap in given if cap.period not in periods]
        return _distinct([*[_lowered(rate, given) for rate in own], *others])
    longest = max(rate.period for rate in given)
    rates, added = [], {rate.meter.family: rate for rate in given}
    for rate in own:
        new = added.pop(rate.meter.family, None) or _take_like(rate, added)
        if new is not None or rate.period > longest:
            rates.append(new or rate)
        # Otherwise its usage moves to the override's rate of that period, and back afterwards.
        elif all(other.period != rate.period for other in given):
            rates.append(_lifted(rate))
    return _distinct([*rates, *added.values()])


def _take_like(rate: Rate, added: dict[bytes, Rate]) -> Rate | None:
    """A rate that gives only a number and a period keeps that period's algorithm and calendar."""
    for family, new in added.items():
        if new.period == rate.period and re.fullmatch(_PLAIN, new.text):
            del added[family]
            return _resized(rate, new.limit, new.limit)
    return None


def _scaled(own: Sequence[Rate], text: str) -> tuple[Rate, ...]:
    match = re.fullmatch(_FACTOR, text)
    whole, fraction = match.groups("") if match else ("", "")
    times, over = int(whole + fraction or 0), 10 ** len(fraction)
    if not times:
        raise ConfigError(f"cannot read the scale {text!r}; write a number above 0, like 'x0.5'")

    def scale(count: int) -> int:
        return count and min(max(count * times // over, 1), MAX_COUNT)

    return _distinct(
        [r if r.unlimited else _resized(r, scale(r.limit), scale(r.burst)) for r in own]
    )


def _lowered(rate: Rate, caps: Sequence[Rate]) -> Rate:
    both = [rate, *[cap for cap in caps if cap.period == rate.period]]
    limit, burst = min(each.limit for each in both), min(each.burst for each in both)
    return _resized(rate, limit, burst if rate.algorithm == "token-bucket" else limit)


def _resized(rate: Rate, limit: int, burst: int) -> Rate:
    if (limit, burst) == (rate.limit, rate.burst):
        return rate
    period, text = rate.meter.period, f"{limit}{re.sub(_NUMBERS, '', rate.text)}"
    meter: Meter = rate.meter.resized(limit)
    if burst != limit:
        meter, text = TokenBucket(limit, period, burst), f"{text} burst {burst}"
    try:
        check_size(meter, text)
    except ConfigError:
        meter = RollingWindow(limit, period, limit)
    return rate_of(meter, text)


def _lifted(rate: Rate) -> Rate:
    """Return a rate that refuses nothing, and goes on counting the usage of `rate`."""
    meter = rate.meter.resized(rate.limit)
    if isinstance(meter, (TokenBucket, SlidingLog)):
        # A bucket would be left with a debt of any length, and a log with any size.
        meter = RollingWindow(rate.limit, meter.period, rate.limit)
    meter.limit = meter.capacity = MAX_COUNT  # its label, and so its field, stays the plan's
    return rate_of(meter, "unlimited")._replace(unlimited=True)


def _distinct(rates: list[Rate]) -> tuple[Rate, ...]:
    """Two rates of one period may both have become rolling windows, which share a field."""
    loosest_first = sorted(rates, key=lambda rate: -rate.limit)
    return tuple({rate.meter.family: rate for rate in [*rates, *loosest_first]}.values())
