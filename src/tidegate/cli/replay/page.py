"""The report as one HTML page, which runs no script and loads nothing."""

from __future__ import annotations

from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from tidegate.cli.output import Listing
from tidegate.cli.replay.charts import peaks_chart, traffic_chart
from tidegate.cli.replay.markup import element
from tidegate.cli.replay.report import Report
from tidegate.cli.wording import percent, span

_TITLE = "Tidegate replay"


def render_page(report: Report) -> str:
    rules, limits, clients = map(_section, report.listings())
    body = element(
        "body",
        element("h1", _TITLE),
        element("p", f"What the limits would have done from {report.start} to {report.end}."),
        _totals(report),
        *(element("p", remark, class_="remark") for remark in report.remarks()),
        element("h2", "Traffic over time"),
        _legend(f"Requests in each {span(report.timeline.step)}, UTC.", "admitted", "refused"),
        element("div", traffic_chart(report.timeline), class_="wide"),
        *rules,
        *limits,
        *_peaks(report),
        *clients,
    )
    page = element("html", _head(), body, lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _head() -> Element:
    style = element("style")
    style.text = files(__package__).joinpath("page.css").read_text("utf-8")
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=policy),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", _TITLE),
        style,
    )


def _totals(report: Report) -> Element:
    totals = (
        ("Requests", report.requests, ""),
        ("Refused", report.refused, percent(report.refused, report.requests)),
        ("Clients", report.clients, ""),
        (
            "Clients refused",
            report.clients_refused,
            percent(report.clients_refused, report.clients),
        ),
    )
    return element(
        "dl",
        *(
            element("div", element("dt", name), element("dd", count, element("small", share)))
            for name, count, share in totals
        ),
    )


def _peaks(report: Report) -> list[Element]:
    charts = [
        part
        for rule in report.rules
        for rate in rule.rates
        if rate.peaks
        for part in (
            element("h3", f"{rule.name}: {rate.rate}"),
            element("div", peaks_chart(rate), class_="wide"),
        )
    ]
    legend = _legend("Clients (up) by the limit that each needed (across).", "within", "over")
    return charts and [element("h2", "Peak rates against the limit"), legend, *charts]


def _legend(text: str, fine: str, over: str) -> Element:
    keys = element("span", fine, class_="key fine"), element("span", over, class_="key over")
    return element("p", text, *keys)


def _section(listing: Listing) -> list[Element]:
    if not listing.rows:
        return []
    classes = ["number" if listing.numeric(n) else "text" for n in range(len(listing.headings))]
    table = element("table")
    for tag, cells in (("th", listing.headings), *(("td", row) for row in listing.rows)):
        pairs = zip(cells, classes, strict=True)
        table.append(element("tr", *(element(tag, cell, class_=kind) for cell, kind in pairs)))
    return [element("h2", listing.title), element("div", table, class_="wide")]
