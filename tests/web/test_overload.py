"""`concurrency="auto"` in rules, routes, policies and limiters. The cap is tested on its own."""

import asyncio
import signal
import subprocess
import sys
import threading
from time import monotonic

import httpx
import pytest
from fastapi import FastAPI
from flask import Flask

from tests.support.overload import engage
from tests.support.processes import in_fork, wait_until
from tidegate import ConcurrencyLimiter, ConfigError, RateLimitExceeded, Rule, observe
from tidegate.concurrency import auto
from tidegate.concurrency.gathering import Gathering
from tidegate.core.waiting import queue
from tidegate.core.waiting.queue import lines
from tidegate.integrations.grpc import AsyncRateLimitInterceptor, RateLimitInterceptor
from tidegate.testing import fresh_store
from tidegate.web import asgi, wsgi
from tidegate.web.fastapi import limit
from tidegate.web.flask import limit as flask_limit


@pytest.fixture(autouse=True)
def _fresh():
    auto._by_name.clear()
    with fresh_store():
        yield
    for slots in auto._by_name.values():
        slots._forget_cap()  # or its end would be logged in the middle of a later test
    auto._by_name.clear()


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


def site(*rules, **options):
    app = FastAPI()
    app.get("/")(lambda: "ok")
    app.get("/health")(lambda: "ok")
    app.add_middleware(asgi.RateLimitMiddleware, rules=rules, **options)
    return app


def fill(name="overload"):
    """Engage a cap, and take all its room."""
    engage(name)
    limiter, slots = ConcurrencyLimiter(name, "auto"), []
    while slot := limiter.acquire("all"):
        slots.append(slot)
    return limiter, slots


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def test_a_refusal_is_a_503_that_spends_no_quota():
    overload = Rule("overload", concurrency="auto", skip=lambda request: request.path == "/health")
    client = client_of(site(overload, Rule("api", "9/hour")))
    assert (await client.get("/")).headers["ratelimit-remaining"] == "8"
    limiter, slots = fill()
    refused = await client.get("/")
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert refused.json() == {"error": "the service is overloaded, retry in 1 second"}
    assert "ratelimit-remaining" not in refused.headers
    assert (await client.get("/health")).headers["ratelimit-remaining"] == "7"
    slots[0].release()
    await until(lambda: limiter.auto._gathering is None)  # this cap gives no time to wait one out
    assert (await client.get("/")).status_code == 200


async def test_a_policy_file_a_route_and_a_limiter_in_a_handler_all_answer_503(tmp_path):
    policy = tmp_path / "limits.toml"
    policy.write_text('[[rules]]\nname = "overload"\nconcurrency = "auto"\npath = "/health"')
    app, limiter = site(policy=policy), ConcurrencyLimiter("inner", "auto")
    app.get("/route", dependencies=[limit(concurrency="auto", name="route")])(lambda: "ok")

    @app.get("/inner")
    async def inner():
        async with limiter.slot("all"):
            pass

    for name, path in ("overload", "/health"), ("route", "/route"), ("inner", "/inner"):
        assert (await client_of(app).get(path)).status_code == 200
        fill(name)
        assert (await client_of(app).get(path)).status_code == 503


async def test_a_higher_priority_is_served_first_with_no_max_wait():
    rule = Rule("overload", concurrency="auto", priority=lambda request: int(request.path == "/"))
    client, (limiter, slots) = client_of(site(rule)), fill()
    limiter.auto.cap._latency = 1000  # for which a request may wait
    low, high = (asyncio.create_task(client.get(url)) for url in ("/health", "/"))
    await until(lambda: lines and lines["overload", "auto"].order.size == 2)
    slots.pop().release()
    assert lines["overload", "auto"].order.first().caller.priority == 0
    assert [(await each).status_code for each in (high, low)] == [200, 200]


@pytest.mark.parametrize(("verdict", "status"), [("is_needed", 200), ("on_trial", 503)])
async def test_a_request_that_finds_no_room_during_the_trial_waits_for_its_end(verdict, status):
    client, (limiter, _) = (
        client_of(site(Rule("overload", concurrency="auto"), max_queue=0)),
        fill(),
    )
    limiter.auto.cap.on_trial = True
    request = asyncio.create_task(client.get("/"))
    await until(lambda: lines)
    setattr(limiter.auto.cap, verdict, False)
    assert (await request).status_code == status


@pytest.mark.parametrize("bound", [{"max_wait": "10ms"}, {"max_wait": "1h", "max_queue": 0}])
async def test_max_wait_and_max_queue_hold_during_the_trial(bound):
    rule = Rule("overload", concurrency="auto", max_wait=bound["max_wait"])
    client, (limiter, _) = client_of(site(rule, max_queue=bound.get("max_queue", 9))), fill()
    limiter.auto.cap.on_trial = True
    limiter.auto.cap._trial_ends += 3600
    assert (await asyncio.wait_for(client.get("/"), 30)).status_code == 503


def test_a_cap_is_lifted_with_no_arrival_and_reported_outside_the_queues_lock():
    heard = []

    def watcher(name, change):
        if name == "quiet":
            heard.append((change, queue.guard.lock._is_owned()))

    auto.cap_watchers.append(watcher)
    try:
        limiter, _ = fill("quiet")
        limiter.auto.cap._horizon = limiter.auto.cap._drained = 0
        wait_until(lambda: len(heard) == 2, "the cap to be lifted")
    finally:
        auto.cap_watchers.remove(watcher)
    assert (heard, limiter.limit) == ([(10, False), (-10, False)], 10_000)


async def test_a_blocking_call_on_the_loop_gets_the_room_that_a_cap_has():
    limiter = ConcurrencyLimiter("blocking", "auto")
    engage("blocking")
    async with limiter.slot("all"):
        task = asyncio.create_task(limiter.aacquire("all", timeout=None))
        await asyncio.sleep(0)
        with limiter.slot("all", timeout="1s"):
            assert not task.done()
        (await task).release()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_with_no_cap():
    limiter, _ = fill("forked")
    assert in_fork(lambda: bool(limiter.acquire("all")) and not limiter.auto.reported)


async def test_requests_wait_in_the_one_queue_and_every_ending_frees_their_place():
    app = site(Rule("overload", concurrency="auto", max_wait="1m"))
    app.get("/broken")(lambda: 1 / 0)
    client, (limiter, slots) = client_of(app), fill()
    waiting = [asyncio.create_task(client.get(path)) for path in ("/", "/broken", "/")]
    await until(lambda: lines and lines["overload", "auto"].order.size == 3)
    waiting[2].cancel()
    slots.pop().release()
    served, broken, _ = await asyncio.gather(*waiting, return_exceptions=True)
    assert (served.status_code, type(broken)) == (200, ZeroDivisionError)
    assert (limiter.in_use("all"), lines) == (len(slots), {})


async def test_waiters_go_by_priority_and_one_cancelled_as_it_is_served_loses_no_slot():
    (limiter, slots), order = fill(), []

    async def work(priority):
        async with limiter.slot("all", timeout=None, priority=priority):
            order.append(priority)

    tasks = [asyncio.create_task(work(priority)) for priority in (1, 3, 4, 2)]
    await until(lambda: lines and lines["overload", "auto"].order.size == 4)
    slots.pop().release()
    tasks[2].cancel()
    await asyncio.wait(tasks)
    assert (order, limiter.in_use("all")) == ([3, 2, 1], len(slots))


def test_threads_wait_too_and_a_wait_can_run_out():
    (limiter, slots), taken = fill(), []
    with pytest.raises(RateLimitExceeded) as refusal, limiter.slot("all", timeout="10ms"):
        pass
    assert refusal.value.decision.overloaded
    assert refusal.value.decision.headers() == {"Retry-After": "1"}
    thread = threading.Thread(target=lambda: taken.append(limiter.acquire("all", timeout=None)))
    thread.start()
    wait_until(lambda: lines, "the thread to wait")
    slots[0].release()
    thread.join()
    assert taken[0] and not taken[0].decision.overloaded


def test_all_threads_that_waited_out_a_trial_are_refused_even_behind_one_that_stays():
    (limiter, slots), taken = fill(), []
    cap = limiter.auto.cap
    cap.on_trial, cap._trial_ends = True, cap._trial_ends + 3600

    def acquire(**options):
        taken.append(limiter.acquire("all", **options))

    for options in [{"timeout": None, "priority": 1}] + [{}] * 5:
        threading.Thread(target=acquire, kwargs=options, daemon=True).start()
    wait_until(lambda: lines and lines["overload", "auto"].order.size == 6, "all to wait")
    cap.on_trial = False
    wait_until(lambda: len(taken) == 5, "the refusals")
    slots.pop().release()
    wait_until(lambda: len(taken) == 6, "the first to be served")
    assert [bool(each) for each in taken] == [False] * 5 + [True]


def start_waiting(runner, limiter):
    """Return a task that stands in line, on a loop that has then stopped."""
    task = runner.get_loop().create_task(limiter.aacquire("all", timeout=None))
    runner.run(until(lambda: lines))
    return task


def test_a_task_whose_line_was_replaced_while_its_loop_stood_still_is_served():
    limiter, slots = fill()
    with asyncio.Runner() as runner:
        task = start_waiting(runner, limiter)
        assert not limiter.acquire("all")
        slots.pop().release()
        assert runner.run(asyncio.wait_for(task, 30))
    assert (limiter.in_use("all"), lines) == (len(slots) + 1, {})


def test_a_thread_behind_a_task_whose_loop_stops_is_served():
    (limiter, slots), taken = fill(), []
    thread = threading.Thread(
        target=lambda: taken.append(limiter.acquire("all", timeout=None)), daemon=True
    )

    async def line_up():
        thread.start()
        await until(lambda: lines["overload", "auto"].order.size == 2)

    with asyncio.Runner() as runner:
        start_waiting(runner, limiter)
        line = lines["overload", "auto"]
        runner.run(line_up())
        wait_until(lambda: line.order.size == 1, "the thread to leave the stuck line")
        slots.pop().release()
        wait_until(lambda: taken, "the thread to be served")
    assert (limiter.in_use("all"), lines) == (len(slots) + 1, {})


async def test_a_gathering_that_lost_its_callback_holds_nobody_for_good():
    limiter, now = ConcurrencyLimiter("overload", "auto"), monotonic()
    limiter.auto._gathering = Gathering(asyncio.get_running_loop(), now, now - 60, False)
    assert await asyncio.wait_for(limiter.aacquire("all"), 30)


async def test_a_long_wait_during_the_trial_is_measured_as_one():
    (limiter, slots), heard = fill(), []
    limiter.auto.cap.on_trial = True
    queue.watchers.append(watcher := lambda *event: heard.append(event))
    try:
        task = asyncio.create_task(limiter.aacquire("all"))
        await until(lambda: heard)
        await asyncio.sleep(0.3)
        slots.pop().release()
        assert await task
    finally:
        queue.watchers.remove(watcher)
    assert [change for _, change, _ in heard] == [1, -1]
    assert heard[1][2] > 0.29


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_a_signals_exception_never_leaves_the_queue_locked():
    script = """if True:
        import signal
        from tidegate import ConcurrencyLimiter
        from tidegate.core.waiting.queue import guard

        limiter = ConcurrencyLimiter("overload", "auto")
        limiter.acquire("all").release()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002)
                for _ in range(1000):
                    limiter.acquire("all").release()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                assert not guard.lock._is_owned()
    """
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=120)


async def test_a_loops_long_queue_is_let_through_by_priority_while_the_cap_is_off():
    order = []

    async def compute(scope, receive, send):
        order.append(scope["rank"])

    rule = Rule("overload", concurrency="auto", priority=lambda request: request.scope["rank"])
    app = asgi.RateLimitMiddleware(compute, rule)
    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "client": ("::1", 1)}
    await asyncio.gather(*(app({**scope, "rank": rank}, None, None) for rank in range(65)))
    assert (order, lines) == ([*range(61), 64, 63, 62, 61], {})
    assert ConcurrencyLimiter("overload", "auto").in_use("all") == 0


async def test_a_queue_that_grows_brings_on_the_cap(monkeypatch, caplog):
    limiter, held, now = ConcurrencyLimiter("pool", "auto"), [], monotonic()
    monkeypatch.setattr(auto, "monotonic", lambda: now)
    monkeypatch.setattr(auto, "time", lambda: 0.0)
    assert limiter.limit == 10_000
    # Three come and one is served in every 5 ms. A call that would block the loop never waits.
    for _ in range(2000):
        now += 0.005
        held += filter(None, [limiter.acquire("all") for _ in range(3)])
        held.pop(0).release()
    assert len(held) <= limiter.limit < 20
    assert "'pool' finds this process overloaded" in caplog.text


async def test_a_request_that_may_wait_at_a_route_is_not_counted_further_out():
    app, outer = site(Rule("overload", concurrency="auto")), ConcurrencyLimiter("overload", "auto")

    async def count():
        return outer.in_use("all")

    app.get("/plain")(count)
    app.get("/queued", dependencies=[limit("9/hour", max_wait="1s")])(count)
    assert [(await client_of(app).get(path)).json() for path in ("/plain", "/queued")] == [1, 0]


async def test_shadow_mode_reports_and_admits():
    client, seen = client_of(site(Rule("overload", concurrency="auto", shadow=True))), []
    stop = observe(seen.append)
    await client.get("/")
    fill()
    assert (await client.get("/")).status_code == 200
    stop()
    assert [each.would_refuse for each in (seen[0], seen[-1])] == [False, True]
    assert seen[-1].allowed and not seen[-1].overloaded


def test_a_wsgi_server_is_said_at_start_up_to_hide_its_queue(caplog):
    app = Flask(__name__)
    app.get("/")(lambda: "ok")
    app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, [Rule("overload", concurrency="auto")])
    assert "a WSGI server keeps requests waiting" in caplog.text
    app.test_client().get("/").close()
    assert caplog.text.count("keeps requests waiting") == 1
    assert ConcurrencyLimiter("overload", "auto").in_use("all") == 0


def test_but_not_gunicorns_gevent_worker_which_has_yet_to_patch(caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "gunicorn.workers.ggevent", object())
    wsgi.RateLimitMiddleware(Flask(__name__).wsgi_app, [Rule("overload", concurrency="auto")])
    assert not caplog.text


def test_so_is_that_of_a_flask_routes_own_limit(caplog):
    flask_limit("9/hour")
    assert not caplog.text
    flask_limit(concurrency="auto", name="search")
    assert "'search' has concurrency='auto', but a WSGI server" in caplog.text


def test_so_is_a_sync_grpc_server_and_no_async_one(caplog):
    rule = Rule("overload", concurrency="auto")
    AsyncRateLimitInterceptor(rule)
    asgi.RateLimitMiddleware(FastAPI(), rule)
    assert not caplog.text
    RateLimitInterceptor(rule)
    assert "a sync gRPC server keeps requests waiting" in caplog.text


def test_it_uses_no_store():
    limiter = ConcurrencyLimiter("overload", "auto", store="redis://127.0.0.1:1", on_outage="raise")
    with limiter.slot("a"), limiter.slot("b"):
        assert limiter.in_use("c") == 2
    assert repr(limiter) == "ConcurrencyLimiter('overload', 'auto')"


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        (lambda: Rule("a", concurrency="automatic"), "'auto'"),
        (lambda: Rule("a", concurrency="auto", key="header:x-user"), "one cap for all"),
        (lambda: Rule("a", concurrency="auto", tenant="header:x-user"), "max_wait"),
        (lambda: ConcurrencyLimiter("a", "Auto"), "'auto'"),
        (lambda: ConcurrencyLimiter("a", "auto").slot("k", limit=5), "its own cap"),
    ],
)
def test_mistakes_are_named(mistake, says):
    with pytest.raises(ConfigError, match=says):
        mistake()
