"""The report's charts, as inline SVG."""

from __future__ import annotations

import math
from bisect import bisect_left
from datetime import UTC, datetime
from xml.etree.ElementTree import Element

from tidegate.cli.replay.markup import element
from tidegate.cli.replay.report import RateReport, Timeline
from tidegate.cli.wording import counted

_WIDTH, _HEIGHT = 920, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 890, 24, 220
_MOST_TIME_LABELS = 8
_PEAK_BARS = 48


def traffic_chart(timeline: Timeline) -> Element:
    """Stack the refused requests on the admitted ones, step by step."""
    tick = _round_step(max(timeline.requests) / 4)
    ticks = range(0, max(timeline.requests) + tick, tick)
    scale = (_BOTTOM - _TOP) / ticks[-1]
    chart = _frame("Requests over time", {n: _BOTTOM - n * scale for n in ticks})
    width = (_RIGHT - _LEFT) / len(timeline.requests)
    every = next(
        n for n in (1, 2, 4, 6, 12, 24, 48) if n * _MOST_TIME_LABELS >= len(timeline.requests)
    )
    pattern = _time_pattern(timeline.step, len(timeline.requests))
    for index, (total, refused) in enumerate(zip(timeline.requests, timeline.refused, strict=True)):
        seconds = timeline.start + index * timeline.step
        when = datetime.fromtimestamp(seconds, UTC).strftime(pattern)
        x = _LEFT + index * width
        hint = f"{when}: {counted(total, 'request')}, {refused:,} refused"
        if total:
            chart.append(_bar(x, width, _BOTTOM - total * scale, total * scale, "fine", hint))
        if refused:
            chart.append(_bar(x, width, _BOTTOM - total * scale, refused * scale, "over", hint))
        if seconds // timeline.step % every == 0:
            chart.extend(_x_label(x, when))
    return chart


def peaks_chart(rate: RateReport) -> Element:
    """Count the clients by the limit that each needed. Both axes are logarithmic."""
    highest = 1.5 * max(rate.peaks[-1][0], rate.limit, 5)
    # The limit is an edge, so that no bar mixes clients who fit with clients who do not.
    edges = {round(highest ** (n / _PEAK_BARS)) for n in range(_PEAK_BARS + 1)}
    uppers = sorted(edges | {rate.limit or 1})
    counts = [0] * len(uppers)
    for needed, clients in rate.peaks:
        counts[bisect_left(uppers, needed)] += clients

    def x(value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * math.log(2 * value) / math.log(2 * uppers[-1] + 1)

    decades = max(math.ceil(math.log10(max(counts))), 1)

    def y(clients: int) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (math.log10(clients) + 0.3) / (decades + 0.3)

    chart = _frame("Clients by peak rate", {10**n: y(10**n) for n in range(decades + 1)})
    for lower, upper, clients in zip([0, *uppers], uppers, counts, strict=False):
        if clients:
            left, top = x(lower + 0.5), y(clients)
            needed_text = f"{upper:,}" if upper == lower + 1 else f"{lower + 1:,} to {upper:,}"
            hint = f"{counted(clients, 'client')} needed {needed_text}"
            kind = "over" if upper > rate.limit else "fine"
            chart.append(_bar(left, x(upper + 0.5) - left, top, _BOTTOM - top, kind, hint))
    for power in range(len(str(uppers[-1]))):
        for digit in (1, 2, 5) if highest < 10**4 else (1,):
            if (value := digit * 10**power) <= uppers[-1]:
                chart.extend(_x_label(x(value), f"{value:,}"))
    line = x(rate.limit + 0.5)
    chart.append(element("line", x1=line, x2=line, y1=_TOP - 6, y2=_BOTTOM, class_="limit"))
    chart.append(element("text", f"limit {rate.limit:,}", x=line, y=_TOP - 11, class_="mark"))
    return chart


def _frame(description: str, heights: dict[int, float]) -> Element:
    chart = element("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=description)
    for value, y in heights.items():
        chart.append(element("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y))
        chart.append(element("text", value, x=_LEFT - 8, y=y + 4, text_anchor="end"))
    chart.append(element("line", x1=_LEFT, x2=_RIGHT, y1=_BOTTOM, y2=_BOTTOM))
    return chart


def _bar(x: float, width: float, top: float, height: float, kind: str, hint: str) -> Element:
    # One refusal among thousands of requests must still be visible.
    height = max(height, 1.5)
    return element(
        "rect",
        element("title", hint),
        x=x,
        y=min(top, _BOTTOM - height),
        width=max(width - 1, 1.0),
        height=height,
        class_=kind,
    )


def _x_label(x: float, text: str) -> list[Element]:
    return [
        element("line", x1=x, x2=x, y1=_BOTTOM, y2=_BOTTOM + 5),
        element("text", text, x=x, y=_BOTTOM + 20, text_anchor="middle"),
    ]


def _round_step(least: float) -> int:
    power: int = 10 ** math.floor(math.log10(max(least, 1)))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)


def _time_pattern(step: int, steps: int) -> str:
    if step < 60:
        return "%H:%M:%S"
    if step * steps <= 86_400:
        return "%H:%M"
    return "%d %b %H:%M" if step < 86_400 else "%Y-%m-%d"
