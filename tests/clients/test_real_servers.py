"""Clients whose own rate is far too high, against servers that say what they allow."""

import multiprocessing
import os
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from wsgiref.handlers import format_date_time
from wsgiref.simple_server import make_server

import pytest

from tests.clients.conftest import httpx_client
from tests.clients.servers import Provider, StrictProvider
from tests.support.processes import TOOLS, Process, free_port, program
from tidegate import RateLimitExceeded
from tidegate.web.wsgi import RateLimitMiddleware

FORMATS = ["legacy", "draft-6", "draft-7", "draft-8"]
TOO_FAST = "1000/second"


@pytest.mark.parametrize("algorithm", ["token-bucket", "fixed-window", "sliding-log"])
@pytest.mark.parametrize("headers", FORMATS)
def test_learning_from_a_tidegate_server(client, clock, headers, algorithm):
    def app(environ, start_response):
        start_response("200 OK", [("Date", format_date_time(clock.time()))])
        return [b""]

    limited = RateLimitMiddleware(app, rules=f"3/minute {algorithm}", headers=headers)
    call = client(TOO_FAST, retries=0)
    started = clock.time()
    with make_server("127.0.0.1", 0, limited) as server:
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        statuses = [call(f"http://127.0.0.1:{server.server_port}/") for _ in range(9)]
        server.shutdown()
    assert statuses == [200] * 9
    assert clock.time() - started == pytest.approx(120, abs=4)


@pytest.fixture(scope="module")
def express():
    port = free_port()
    command = [program("node"), Path(__file__).with_name("express.cjs"), port]
    with Process(command, port, env={**os.environ, "NODE_PATH": str(TOOLS / "node_modules")}):
        yield f"http://127.0.0.1:{port}/"


@pytest.mark.parametrize("headers", FORMATS)
def test_learning_from_express_rate_limit(client, express, headers):
    call = client(TOO_FAST, retries=0, max_wait="1min")
    caller = {"X-API-Key": uuid.uuid4().hex}
    assert [call(express + headers, headers=caller) for _ in range(3)] == [200] * 3
    with pytest.raises(RateLimitExceeded) as raised:
        call(express + headers, headers=caller)
    assert 540 < raised.value.decision.retry_after <= 602


def make_calls(url, count, rate, options):
    with ExitStack() as stack:
        call = httpx_client(stack, rate, options)
        try:
            return [call(url) for _ in range(count)]
        except RateLimitExceeded as error:
            return error.decision.name


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(4, mp_context=multiprocessing.get_context("spawn")) as pool:
        yield pool


def test_four_processes_share_one_budget(processes, tmp_path):
    options = {"store": f"local://{tmp_path}", "max_wait": 0}
    with Provider() as provider:
        jobs = [processes.submit(make_calls, provider.url, 1, "1/hour", options) for _ in range(4)]
        results = [job.result() for job in jobs]
    assert (results.count([200]), results.count("outbound 1/3600s")) == (1, 3)


def test_a_refusal_pauses_other_processes(processes, tmp_path):
    options = {"store": f"local://{tmp_path}", "max_wait": "1min", "retries": 0}
    with Provider() as provider:
        provider.script = [(429, {"Retry-After": "600"})]
        assert make_calls(provider.url, 1, "5/s", options) == [429]
        job = processes.submit(make_calls, provider.url, 1, TOO_FAST, options)
        assert job.result() == "server pause"
    assert len(provider.arrivals) == 1


def test_four_processes_against_a_strict_log(processes, tmp_path):
    options = {"store": f"local://{tmp_path}"}
    with StrictProvider(50) as provider:
        jobs = [processes.submit(make_calls, provider.url, 25, "50/s", options) for _ in range(4)]
        assert [job.result() for job in jobs] == [[200] * 25] * 4
    assert sum(arrival.status == 200 for arrival in provider.arrivals) == 100
