"""Priorities and tenants' turns, through each kind of waiting."""

import asyncio
import random
import threading
from functools import partial

import httpx
import pytest

from tests.support.overload import engage
from tests.support.processes import in_fork, wait_until
from tidegate import (
    ConcurrencyLimiter,
    ConfigError,
    Limiter,
    RateLimitExceeded,
    control,
    open_store,
)
from tidegate.clients.httpx import AsyncPacedTransport, PacedTransport
from tidegate.core.waiting import queue
from tidegate.core.waiting.queue import lines, watchers
from tidegate.runtime.clock import SYSTEM_CLOCK
from tidegate.stores.memory.store import MemoryStore
from tidegate.testing import FakeClock


@pytest.fixture
def clock():
    return FakeClock(0, idle=None)


@pytest.fixture
def store(clock):
    return open_store("memory://", clock=clock)


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


def waiting():
    return sum(line.order.size for line in list(lines.values()))


def throttling(store):
    limiter = Limiter("api", "1/s", store=store)
    return lambda **rank: limiter.athrottle("k", **rank)


def decorating(store):
    @Limiter("api", "1/s", store=store).paced(
        priority=lambda priority=0, **_: priority, tenant=lambda tenant=None, **_: tenant
    )
    async def call(**_):
        pass

    return call


def holding(store):
    limiter = ConcurrencyLimiter("api", 1, store=store)

    async def call(**rank):
        slot = await limiter.aacquire("k", timeout=None, **rank)
        now = store.clock.time_ns() // 1000
        held = asyncio.ensure_future(store.clock.asleep(now, now + 1_000_000))
        held.add_done_callback(lambda _: slot.release())

    return call


def sending(store, rate="1/s token-bucket", **options):
    transport = AsyncPacedTransport(
        rate,
        store=store,
        transport=httpx.MockTransport(lambda _: httpx.Response(200)),
        priority=lambda request: request.extensions.get("priority", 0),
        tenant=lambda request: request.extensions.get("tenant"),
        **options,
    )
    return lambda **rank: transport.handle_async_request(
        httpx.Request("POST", "http://api.test/", json={"model": "m"}, extensions=rank)
    )


def spending_tokens(store):
    return sending(store, None, tokens="100/s token-bucket", estimate=lambda _: 100)


class Crowd:
    """Calls that are admitted about one a second."""

    def __init__(self, call, clock):
        self.call, self.clock, self.tasks, self.left = call, clock, [], []

    async def add(self, *labels, **rank):
        async def wait(label):
            await self.call(**rank)
            self.left.append(label)

        self.tasks += [asyncio.create_task(wait(label)) for label in labels]
        await settle()

    async def run(self, until=None):
        while len(self.left) < (until or sum(not task.cancelled() for task in self.tasks)):
            assert self.clock.time() < 1000
            self.clock.advance(0.5)
            await settle()
        return "".join(self.left)

    async def end(self):
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        self.clock.advance(2)
        await settle()


@pytest.fixture(params=[throttling, decorating, holding, sending, spending_tokens])
async def crowd(request, store, clock):
    crowd = Crowd(request.param(store), clock)
    yield crowd
    await crowd.end()
    assert not lines


async def test_a_higher_priority_goes_first(crowd):
    await crowd.add(*"abc", priority=-1)
    await crowd.add(*"12")
    await crowd.add(*"XY", priority=7)
    assert await crowd.run() == "aXY12bc"


async def test_tenants_take_turns_and_a_lone_one_uses_everything(crowd, clock):
    await crowd.add(*"abcdef", tenant="flood")
    await crowd.add(*"12", tenant="second")
    await crowd.add("X", tenant="quiet")
    assert await crowd.run() == "ab1Xc2def"
    assert clock.time() == 8


async def test_a_cancelled_lead_hands_over(crowd, clock):
    await crowd.add(*"abcd")
    crowd.tasks[1].cancel()
    await settle()
    assert (await crowd.run(), clock.time()) == ("acd", 2)


async def test_a_wrong_priority_or_tenant_is_an_error_even_with_no_wait(crowd):
    for priority in ("high", 1.5, True, None):
        with pytest.raises(ValueError, match="priority must be a whole number"):
            await crowd.call(priority=priority)
    with pytest.raises(TypeError, match="tenant must be a str, not int"):
        await crowd.call(tenant=7)


@pytest.mark.parametrize("option", [{"priority": "1"}, {"tenant": 7}])
def test_a_wrong_option_is_an_error_at_setup(option):
    for make in Limiter("api", "1/s").paced, PacedTransport:
        with pytest.raises(ConfigError, match=f"{next(iter(option))} must be"):
            make(**option)


async def test_watchers_hear_of_each_wait(store, clock):
    heard, crowd = [], Crowd(throttling(store), clock)
    watchers.append(lambda *event: heard.append(event))
    try:
        await crowd.add(*"abc")
        await crowd.run()
    finally:
        watchers.pop()
    assert heard == [("api", 1, 0), ("api", 1, 0), ("api", -1, 1), ("api", -1, 2)]


async def test_turns_are_by_cost(store, clock):
    limiter = Limiter("api", "4/s token-bucket", store=store)
    crowd = Crowd(lambda cost, tenant: limiter.athrottle("k", cost, tenant=tenant), clock)
    limiter.hit("k", 4)
    await crowd.add(*"ABC", cost=4, tenant="large")
    await crowd.add(*"abcdefgh", cost=1, tenant="small")
    assert await crowd.run() == "abcAdefgBhC"


@pytest.mark.parametrize("rate", ["10/s", "10/s leaky-bucket", "600/min burst 10"])
async def test_an_interactive_call_passes_a_thousand(store, clock, rate):
    limiter = Limiter("api", rate, store=store)
    crowd = Crowd(lambda **rank: limiter.athrottle("k", **rank), clock)
    await crowd.add(*"b" * 1000)
    gone = len(crowd.left)
    await crowd.add("I", priority=1)
    assert (await crowd.run(gone + 1))[gone] == "I"
    assert clock.time() <= 1
    await crowd.end()


async def test_a_small_urgent_call_does_not_wait_for_a_large_ones_place(store, clock):
    tokens = Limiter("tokens", "6000/min token-bucket", store=store)
    tokens.hit("k", 6000)
    large = asyncio.create_task(tokens.athrottle("k", 5000))
    await settle()
    small = asyncio.create_task(tokens.athrottle("k", 100, priority=1, timeout="2s"))
    await settle()
    clock.advance(1)
    assert (await small).waited == 1
    await settle()
    clock.advance(50)
    assert (await large).waited == 51


async def test_a_timeout_counts_only_those_who_go_first(store):
    limiter = Limiter("api", "1/s leaky-bucket", store=store)
    crowd = Crowd(lambda **rank: limiter.athrottle("k", **rank), store.clock)
    await crowd.add(*"f" * 100, tenant="flood")
    with pytest.raises(RateLimitExceeded, match="retry in 100"):
        await limiter.athrottle("k", tenant="flood", timeout=5)
    await crowd.add("q", tenant="quiet", timeout=5)
    await crowd.add("U", tenant="flood", timeout=5, priority=1)
    assert await crowd.run(4) == "fUfq"
    await crowd.end()


async def test_a_lifted_override_no_longer_paces_those_who_wait(store, clock):
    limiter = Limiter("api", "1/s", store=store)
    control.override("api", "k", "1/10s", store=store)
    crowd = Crowd(lambda: limiter.athrottle("k"), clock)
    await crowd.add(*"abcdef")
    control.lift("api", "k", store=store)
    assert (await crowd.run(), clock.time()) == ("abcdef", 14)


@pytest.mark.parametrize("relief", ["reset", "unlimited", "1000/day"])
async def test_a_long_wait_ends_soon_after_a_reset_or_an_override(monkeypatch, relief):
    asleep, limiter = SYSTEM_CLOCK.asleep, Limiter("api", "1/day", store=open_store("memory://"))
    monkeypatch.setattr(SYSTEM_CLOCK, "asleep", lambda a, b, bell: asleep(0, (b - a) / 500, bell))
    limiter.hit("k")
    task = asyncio.create_task(limiter.athrottle("k"))
    await asyncio.sleep(0.05)
    assert not task.done()
    if relief == "reset":
        limiter.reset("k")
    else:
        control.override("api", "k", relief, store=limiter.store)
    assert await asyncio.wait_for(task, 60)


async def test_processes_take_turns(clock):
    one = open_store("memory://", clock=clock)

    class Other(MemoryStore):
        """Another process's way to the same records."""

        def run(self, operation):
            return one.run(operation)

    stores = {"a": one, "b": Other("memory://", clock=clock, timeout=None)}
    limiters = {name: Limiter("api", "1/s", store=store) for name, store in stores.items()}
    crowd = Crowd(lambda process: limiters[process].athrottle("k"), clock)
    await crowd.add(*"aaaaaa", process="a")
    await crowd.add(*"bbb", process="b")
    assert await crowd.run() == "aabababaa"


@pytest.mark.parametrize("algorithm", ["rolling-window", "fixed-window"])
async def test_those_who_share_a_place_are_charged_and_refunded_apart(store, clock, algorithm):
    limiter = Limiter("api", "90000/min", algorithm=algorithm, store=store)
    limiter.hit("k", 90_000)
    tasks = [asyncio.create_task(limiter.athrottle("k", cost)) for cost in (1, 2, 3, 4, 5)]
    await settle()
    clock.advance(60)
    decisions = await asyncio.gather(*tasks)
    assert [(each.cost, each.remaining, each.waited) for each in decisions] == [
        (cost, 90_000 - used, 60) for cost, used in [(1, 1), (2, 3), (3, 6), (4, 10), (5, 15)]
    ]
    for index, used in [(4, 10), (1, 8), (3, 4)]:
        limiter.refund(decisions[index])
        assert limiter.usage("k")[0].used == used


async def test_one_that_is_cancelled_as_it_is_served_is_not_charged(store, clock):
    limiter = Limiter("api", "90000/min", store=store)
    limiter.hit("k", 90_000)

    async def second():
        await limiter.athrottle("k")
        tasks[2].cancel()

    calls = limiter.athrottle("k"), second(), limiter.athrottle("k")
    tasks = [asyncio.create_task(call) for call in calls]
    await settle()
    clock.advance(60)
    await asyncio.wait(tasks)
    assert (tasks[2].cancelled(), limiter.usage("k")[0].used) == (True, 2)


@pytest.mark.parametrize("rate", ["20/s sliding-log", "20/s fixed-window", "20/s burst 5"])
@pytest.mark.parametrize("seed", range(4))
async def test_whatever_happens_the_rate_and_each_tenants_order_hold(store, clock, seed, rate):
    chance, limiter, left, tasks = random.Random(seed), Limiter("api", rate, store=store), [], []

    async def wait(number, cost, priority, tenant, timeout):
        await limiter.athrottle("k", cost, priority=priority, tenant=tenant, timeout=timeout)
        left.append((clock.time(), cost, (priority, tenant), number))

    for number in range(150):
        choices = [1, 1, 4], [0, 0, 1], "aab", [None, None, 2]
        tasks.append(asyncio.create_task(wait(number, *map(chance.choice, choices))))
        if chance.random() < 0.2:
            chance.choice(tasks).cancel()
        if chance.random() < 0.3:
            await settle()
            clock.advance(0.05)
    while not all(task.done() for task in tasks):
        await settle()
        clock.advance(0.05)
        assert clock.time() < 30
    assert {type(x.exception()) for x in tasks if not x.cancelled()} <= {
        type(None),
        RateLimitExceeded,
    }
    for start, _, group, _ in left:
        spent = sum(cost for time, cost, _, _ in left if start <= time < start + 0.99)
        assert spent <= {"sliding-log": 20, "fixed-window": 40, "5": 25}[rate.split()[-1]]
        numbers = [number for _, _, each, number in left if each == group]
        assert numbers == sorted(numbers)
    assert not lines


async def test_across_a_network_a_crowd_keeps_its_order_and_is_charged_once(clock, monkeypatch):
    limiter = Limiter(
        "api",
        "1/s leaky-bucket; 100/day",
        store=MemoryStore("memory://", clock=clock, timeout=None),
    )
    calls = []

    async def across_a_network(io, operation):
        if not io.blocking:
            await asyncio.sleep(0)
            calls.append(operation)
            clock.advance(len(calls) == 4)  # so the fourth is admitted, after two were refused
        return limiter.store.run(operation)

    monkeypatch.setattr(limiter.store, "remote", True)
    monkeypatch.setattr(limiter.store, "perform", across_a_network)
    limiter.plans.own.failover.store = limiter.store
    limiter.peek("k")
    crowd = Crowd(lambda: limiter.athrottle("k"), clock)
    await crowd.add(*"abcdef")
    await asyncio.to_thread(wait_until, lambda: clock.advance(0.25) or len(crowd.left) == 6, "all")
    assert ("".join(crowd.left), limiter.usage("k")[1].used) == ("abcdef", 6)


async def test_threads_and_tasks_stand_in_one_line(store, clock):
    limiter, left = Limiter("api", "1/s", store=store), []
    limiter.hit("k")

    def in_thread(priority):
        limiter.throttle("k", priority=priority)
        left.append(priority)

    async def in_task(priority):
        await limiter.athrottle("k", priority=priority)
        left.append(priority)

    async def until(condition):
        await asyncio.to_thread(wait_until, condition, "the line to move")

    tasks = [asyncio.create_task(in_task(priority)) for priority in (1, 3)]
    for priority in (0, 2):
        threading.Thread(target=in_thread, args=(priority,), daemon=True).start()
    await until(lambda: waiting() == 4)
    for gone in range(4):
        await until(lambda: limiter.peek("k").retry_after == 2)
        clock.advance(1)
        await until(lambda gone=gone: len(left) > gone)
    await asyncio.gather(*tasks)
    assert left == [3, 2, 1, 0]


async def test_a_blocking_call_on_the_loop_does_not_wait_for_the_loops_tasks():
    limiter = Limiter("api", "1/10ms")
    tasks = [asyncio.create_task(limiter.athrottle("k")) for _ in range(5)]
    await asyncio.sleep(0)
    assert limiter.throttle("k")
    assert all(await asyncio.gather(*tasks))


def test_the_tasks_of_a_stopped_loop_hold_nobody_up():
    limiter = Limiter("api", "1/10ms")

    async def start():
        tasks = [asyncio.create_task(limiter.athrottle("k")) for _ in range(50)]
        await asyncio.sleep(0)
        return tasks

    with asyncio.Runner() as runner:
        tasks = runner.run(start())
        assert limiter.throttle("k")
        assert not tasks[-1].done()
    assert not lines


@pytest.mark.parametrize("other", ["thread", "loop"])
@pytest.mark.parametrize("ending", ["stops", "is blocked"])
@pytest.mark.parametrize("kind", ["rate", "slot"])
def test_nor_those_who_were_asleep_behind_them_already(monkeypatch, store, kind, ending, other):
    monkeypatch.setattr(queue, "_BETWEEN_CHECKS", 0.02)
    limiter, served = Limiter("api", "1/s", store=store), []
    slots = ConcurrencyLimiter(f"jobs {ending} {other}", 1, store="memory://")
    held = limiter.hit("k") and slots.acquire("k")
    wait, await_ = (limiter.throttle, limiter.athrottle)
    if kind == "slot":
        wait, await_ = (partial(each, timeout=None) for each in (slots.acquire, slots.aacquire))

    def sleeper():
        served.append(wait("k") if other == "thread" else asyncio.run(await_("k")))

    def is_served():
        held.release()
        store.clock.advance(1)
        return served

    async def line_up():
        task = asyncio.create_task(await_("k", priority=1))
        await asyncio.sleep(0)
        threading.Thread(target=sleeper, daemon=True).start()
        await asyncio.to_thread(wait_until, lambda: waiting() == 2, "the other to wait")
        if ending == "is blocked":
            wait_until(is_served, "the other to be served")
        return task

    with asyncio.Runner() as runner:
        task = runner.run(line_up())
        wait_until(is_served, "the other to be served")
        assert served[0] and not task.done()
    assert not lines
    if kind == "slot":
        served[0].release()


@pytest.mark.parametrize("kind", ["rate", "slot", "auto"])
async def test_watchers_run_outside_the_queues_lock_or_a_fork_could_deadlock(store, kind):
    limiter, locked = Limiter("api", "1/s", store=store), []
    slots = ConcurrencyLimiter("watched", "auto" if kind == "auto" else 3, store=store)
    engage("watched")
    limiter.hit("k")
    held = [slots.acquire("k") for _ in range(3)]
    watchers.append(lambda *_: locked.append(queue.guard.lock._is_owned()))
    try:
        wait = limiter.athrottle if kind == "rate" else slots.aacquire
        task = asyncio.create_task(wait("k", timeout=None))
        await settle()
        task.cancel()
        await asyncio.wait([task])
    finally:
        watchers.pop()
        for slot in held:
            slot.release()
    assert locked == [False, False]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_behind_its_parents_waiters():
    limiter = ConcurrencyLimiter("jobs", 1, store="memory://")

    def wait():
        limiter.acquire("k", timeout=None).release()

    def child():
        limiter.reset("k")
        return not waiting() and bool(limiter.acquire("k"))

    with limiter.slot("k"):
        thread = threading.Thread(target=wait, daemon=True)
        thread.start()
        wait_until(waiting, "a waiter")
        assert in_fork(child)
    thread.join()
