"""`tidegate replay`."""

from __future__ import annotations

import gc
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click

from tidegate.cli import options
from tidegate.cli.output import answer
from tidegate.cli.replay.findings import Report, make_report, require_headers
from tidegate.cli.replay.formats import UNKNOWN_FORMAT
from tidegate.cli.replay.logs import STANDARD_INPUT, Logs
from tidegate.cli.replay.page import page_lines
from tidegate.cli.replay.rehearsal import Rehearsal, Timeline
from tidegate.cli.replay.report import listings, summary
from tidegate.errors import ConfigError


@click.command()
@click.argument(
    "paths",
    metavar="LOG...",
    nargs=-1,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
)
@options.policy
@click.option(
    "--rate", metavar="RATE", help="One rate for each client address, such as 100/minute."
)
@click.option(
    "--field",
    "fields",
    multiple=True,
    metavar="VALUE=NAME",
    help="The JSON field with the time, address, request, method, path, status or header:NAME.",
)
@options.by
@click.option("--html", type=click.Path(dir_okay=False), help="Also write a page with charts.")
@click.option(
    "--top",
    default=10,
    show_default=True,
    type=click.IntRange(0),
    metavar="N",
    help="List the N busiest, and the N hit hardest.",
)
@options.as_json
def replay(
    paths: Sequence[str],
    policy: str | None,
    rate: str | None,
    fields: Sequence[str],
    by: str,
    html: str | None,
    top: int,
) -> None:
    """Say whom the limits would have refused, from access logs.

    A LOG is in common or combined format, JSON lines, or the format of HAProxy, Envoy, uvicorn,
    AWS ALB or CloudFront. It may be gzipped, and - is standard input. Files and lines may come in
    any order. No live store is touched.

    \b
    Examples:
      tidegate replay /var/log/nginx/access.log* --policy limits.toml
      tidegate replay access.log --rate 100/minute --html report.html
      tidegate replay app.jsonl --policy limits.toml --field status=response
    """
    if (policy is None) == (rate is None):
        raise click.UsageError("give either --policy FILE or --rate RATE")
    if not paths and os.isatty(0):
        raise click.UsageError("name at least one LOG, or pipe one in")
    # A file that two patterns both match holds its requests once.
    unique = {os.path.realpath(path): path for path in paths or [STANDARD_INPUT]}
    if html and os.path.realpath(html) in unique:
        raise click.UsageError(f"--html {html} would overwrite one of the logs")
    if html and not Path(html).parent.is_dir():
        raise click.UsageError(f"--html {html} is in a directory that does not exist")
    rehearsal = Rehearsal(policy, rate, by)
    logs = Logs(rehearsal.headers, fields, rehearsal.needs_paths)
    gc.disable()  # it would only rescan live clients
    try:
        with closing(logs):
            report = _replay(rehearsal, logs, list(unique.values()), top)
    except sqlite3.OperationalError as error:
        raise ConfigError(
            f"there is no room to sort the requests ({error}); set TMPDIR to a writable directory "
            "with room for a copy of the logs"
        ) from None
    finally:
        gc.enable()
    if html:
        Path(html).write_text("\n".join(page_lines(report)), encoding="utf-8")
    answer(report, *summary(report), *listings(report))


def _replay(rehearsal: Rehearsal, logs: Logs, paths: list[str], top: int) -> Report:
    for path in paths:
        logs.add(path)
    if not logs.requests:
        raise ConfigError(_why_empty(logs))
    timeline = Timeline(*logs.span())
    for entries in logs.in_order():
        rehearsal.run(entries, timeline)
    require_headers(rehearsal)
    return make_report(logs, rehearsal, timeline, top)


def _why_empty(logs: Logs) -> str:
    if not logs.faults:
        return "there is nothing to replay: the logs are empty"
    # A server's lines about starting up come before the requests, whose fault is the one to tell.
    file, line, reason = logs.faults[min(logs.faults, key=UNKNOWN_FORMAT.__eq__)].values()
    return (
        f"no line could be read. Line {line} of {file}: {reason}. Logs must be UTF-8, with one "
        "request on each line, in a format that `tidegate replay --help` lists"
    )
