"""Real uvicorn workers under more traffic than they can serve, with and without an automatic cap.

Arrivals are random and do not wait for replies. A tenth have a higher priority, and a client gives
up after five seconds. Words choose the cases, as in `overload:pool,loop`.
"""

import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import uvloop

from benchmarks.arrivals import Phase, send
from tests.support.processes import ROOT, Process, free_port

HEADER = (
    "| Case | Limit | Served, of capacity | p99, ms | Over unloaded | High priority served "
    "| Refused |\n|---|---|---|---|---|---|---|"
)


class Span(NamedTuple):
    """A part of a run to report. `capacity` is in requests a second, and `unloaded` in seconds."""

    name: str
    start: float
    end: float
    capacity: float | None = None
    unloaded: float | None = None


class Case(NamedTuple):
    phases: list
    spans: list
    limits: tuple = ("auto", "none")
    options: str = ""
    keep_alive: bool = True
    runs_alone: bool = False


def computing(name, path, unloaded, loop="asyncio", keep_alive=True):
    return Case(
        [Phase(2, 100, path), Phase(17, 600, path)],
        [Span(f"{name}, from 10 s at 3x", 12, 19, 200, unloaded)],
        options=f"--loop {loop}",
        keep_alive=keep_alive,
        runs_alone=True,
    )


def sharing(name, workers, connections):
    path = f"/shared/{connections}"
    return Case(
        [Phase(4, 100, path), Phase(30, 600, path)],
        [Span(f"{name}, from 10 s at 3x", 14, 34, 200, 0.05)],
        options=f"--workers {workers}",
        runs_alone=True,
    )


CASES = {
    "pool": Case(
        [
            Phase(4, 100, "/pool/10"),
            Phase(14, 600, "/pool/10"),
            Phase(16, 600, "/pool/5"),
            Phase(10, 600, "/pool/25"),
        ],
        [
            Span("Pool, half of capacity", 0, 4, 200, 0.05),
            Span("Pool, first 5 s at 3x", 4, 9, 200, 0.05),
            Span("Pool, 3x", 9, 18, 200, 0.05),
            Span("Pool, first 5 s after it halves", 18, 23, 100, 0.05),
            Span("Pool, from 5 s after it halves", 23, 34, 100, 0.05),
            Span("Pool, from 3 s after it grows to 25", 37, 44, 500, 0.05),
        ],
    ),
    "cold": Case(
        [Phase(15, 600, "/pool/10"), Phase(6, 120, "/pool/10")],
        [
            Span("Pool, 3x from the first request, from 5 s", 5, 15, 200, 0.05),
            Span("Pool, from 1 s after that ends", 16, 21, 200, 0.05),
        ],
    ),
    "workers": sharing("Four workers with pools of 5, over one of 10", 4, 5),
    "pair": sharing("Two workers with no pools, over one of 10", 2, 10_000),
    "crowd": sharing("Four workers with no pools, over one of 10", 4, 10_000),
    "threads": Case(
        [Phase(3, 100, "/threads"), Phase(20, 600, "/threads")],
        [Span("Sync routes, from 10 s at 3x", 13, 23, 200, 0.2)],
    ),
    "sessions": Case(
        [Phase(3, 100, "/sessions"), Phase(17, 600, "/sessions")],
        [Span("Sync routes over a sync pool, from 7 s at 3x", 10, 20, 200, 0.05)],
    ),
    "healthy": Case(
        [
            Phase(4, 100, "/wait/{}", (0.02, 1.5)),
            Phase(3, 100, "/pool/10"),
            Phase(4, 1000, "/wait/{}", (0.02, 1.5)),
            Phase(2, 300, "/wait/{}", (0.02, 0.03)),
            Phase(4, 600, "/wait/{}", (1.4, 1.5)),
        ],
        [Span("Healthy, 20 ms to 1.5 s, with jumps of 10x", 0, 17)],
        limits=("auto",),
    ),
    "busy": Case(
        [Phase(12, 140, "/render")],
        [Span("Healthy, with the loop 70% busy after a query", 2, 12, 200, 0.055)],
        runs_alone=True,
    ),
    "loop": computing("CPU-bound asyncio loop", "/loop", 0.005),
    "connections": computing(
        "CPU-bound asyncio loop, with no keep-alive", "/loop", 0.005, keep_alive=False
    ),
    "render": computing("CPU-bound asyncio loop, after a query", "/render", 0.055),
    "uvloop": computing("CPU-bound uvloop", "/loop", 0.005, loop="uvloop"),
    "uvloop-connections": computing(
        "CPU-bound uvloop, with no keep-alive", "/loop", 0.005, loop="uvloop", keep_alive=False
    ),
    "uvloop-render": computing("CPU-bound uvloop, after a query", "/render", 0.055, loop="uvloop"),
}


class Line(NamedTuple):
    cells: list

    def markdown(self):
        return f"| {' | '.join(self.cells)} |"


def run(case, limit):
    port = free_port()
    command = f"-m uvicorn benchmarks.overloaded_app:make --factory --no-access-log --port {port}"
    arguments = [sys.executable, *command.split(), *case.options.split()]
    with NamedTemporaryFile() as pool:
        settings = {"LIMIT": limit, "POOL_FILE": pool.name}
        server = Process(arguments, port, cwd=ROOT, env=os.environ | settings).start()
        try:
            return uvloop.run(send(port, case.phases, case.keep_alive))
        finally:
            server.kill()


def run_each(case, limits):
    """Servers that mostly wait run side by side. Others need the cores to themselves."""
    with ProcessPoolExecutor(1 if case.runs_alone else len(limits)) as pool:
        return dict(zip(limits, pool.map(run, [case] * len(limits), limits), strict=True))


def served_in(results, start, end):
    return [r.latency for r in results if r.status == 200 and start <= r.sent + r.latency < end]


def p99(latencies):
    return statistics.quantiles(latencies, n=100, method="inclusive")[-1]


def line(span, limit, results):
    served = served_in(results, span.start, span.end)
    sent = [r for r in results if span.start <= r.sent < span.end]
    slowest = p99(served) if len(served) > 1 else None
    return Line(
        [
            span.name,
            limit,
            f"{len(served) / (span.end - span.start) / span.capacity:.0%}" if span.capacity else "",
            f"{slowest * 1000:,.0f}" if slowest else "",
            f"{slowest / span.unloaded:.1f}x" if slowest and span.unloaded else "",
            f"{statistics.mean(r.status == 200 for r in sent if r.paying):.1%}",
            f"{sum(r.status in (429, 503) for r in sent):,} of {len(sent):,}",
        ]
    )


def rows(*words):
    if unknown := [word for word in words if word not in CASES]:
        sys.exit(f"no case named {unknown[0]!r}; the words are {', '.join(CASES)}")
    for name in words or CASES:
        case = CASES[name]
        runs = run_each(case, case.limits)
        for span in case.spans:
            for limit, results in runs.items():
                yield line(span, limit, results)
