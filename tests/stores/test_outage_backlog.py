"""An outage frees no client and loses no charge."""

import asyncio
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tests.support.processes import in_fork, wait_until
from tests.support.redis import RedisServer
from tests.support.relay import Relay
from tests.support.stores import SERVERS, FaultyStore, Raw, opened, tell, workers
from tidegate import ConcurrencyLimiter, Limiter, StoreError, asettle, hit_all, open_store, settle
from tidegate.algorithms import leases
from tidegate.algorithms.corrections import Charge
from tidegate.algorithms.operations import Amend, Edit
from tidegate.failover import backlog
from tidegate.failover.backlog import backlog_for
from tidegate.rates.parsing import ALGORITHMS
from tidegate.runtime.clock import SYSTEM_CLOCK
from tidegate.runtime.io import BLOCKING, run_now
from tidegate.stores import known
from tidegate.testing import FakeClock


@pytest.fixture
def store():
    return FaultyStore(FakeClock(idle=None))


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr("tidegate.stores.breaker.PROBE_INTERVAL", 0.05)


@pytest.fixture
def deliver(store, monkeypatch):
    """Let the test say when the backlog is sent, in place of a thread that would race with it."""
    owing = backlog_for(store)
    monkeypatch.setattr(owing, "_plan", lambda store: None)

    def deliver():
        with suppress(StoreError):
            run_now(owing.catch_up(BLOCKING, store, list(owing.owed)))

    return deliver


def used(store, rate, key="k", name="api"):
    """Return what the server has recorded, once nothing is on its way there."""
    wait_until(lambda: not backlog_for(store).owed, "the backlog")
    decision = Limiter(name, rate, store=getattr(store, "server", store)).peek(key)
    assert not decision.degraded
    return decision.limit - decision.remaining


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("algorithm", sorted(set(ALGORITHMS) - {"leaky-bucket"}))
def test_one_process_gets_the_answers_that_a_healthy_store_gives(store, deliver, algorithm, seed):
    rng = random.Random(seed)
    healthy = open_store("memory://", clock=store.clock)
    # Where a refund has to name its own hit, the host may keep a little more than the store does.
    exact = algorithm.endswith("window")
    limit = 300 if exact else 2000
    rate = f"{limit}/3000d {algorithm}"
    pair = [Limiter("api", rate, store=each) for each in (store, healthy)]
    unsettled = []
    for _ in range(600):
        dice, key, cost = rng.random(), rng.choice("ab"), rng.randint(0, 9)
        store.clock.advance(11)
        if dice < 0.15:
            store.fault = rng.choice([None, "down", "failing"])
        elif dice < 0.25:
            deliver()
        elif dice < 0.7 or not unsettled:
            unsettled.append([limiter.hit(key, cost) for limiter in pair])
            ours, theirs = ((each.allowed, each.remaining) for each in unsettled[-1])
            assert ours == theirs if exact else ours <= theirs
        elif dice < 0.95:
            for decision in unsettled.pop(rng.randrange(len(unsettled))):
                settle(decision, cost // 2)
        else:
            for limiter in pair:
                limiter.adjust(key, cost)
    store.fault = None
    deliver()
    for key in "ab":
        excess = used(store, rate, key) - (limit - pair[1].peek(key).remaining)
        # A log takes a refund only at its hit's own time, which a sum does not keep.
        assert excess >= 0 if algorithm == "sliding-log" else excess == 0


@pytest.mark.parametrize("algorithm", sorted(set(ALGORITHMS) - {"leaky-bucket"}))
def test_a_store_that_fails_again_halfway_through_its_backlog_frees_nobody(
    store, deliver, algorithm
):
    limiter = Limiter("api", f"10/day {algorithm}", store=store)
    store.fault = "down"
    assert all(limiter.hit("k") for _ in range(10))
    store.clock.advance(60)
    store.fault = "failing"
    deliver()
    assert Limiter("api", f"10/day {algorithm}", store=store.server).peek("k").remaining == 9
    assert not limiter.hit("k")


def test_a_settlement_that_starts_an_outage_counts_once_on_the_host(store, deliver):
    limiter = Limiter("api", "100/day", store=store)
    decision = limiter.hit("k", 10)
    store.fault = "down"
    settle(decision, 25)
    assert limiter.peek("k").remaining == 75


def test_each_rate_gets_only_what_still_counts(store):
    limiter = Limiter("api", "10/minute; 1000/day", store=store)
    store.fault = "down"
    for cost in (7, 8, 2):
        store.clock.advance(90)
        assert limiter.hit("k", cost)
    store.clock.advance(30)
    store.fault = None
    assert (used(store, "10/minute"), used(store, "1000/day")) == (2, 17)
    store.clock.advance(30)
    assert used(store, "10/minute") == 0


@pytest.mark.parametrize(
    "rate", ["100/month", "100/day in Asia/Tokyo", "100/month from 2027-01-17", "unlimited"]
)
def test_calendars_and_cycles(store, rate):
    limiter, healthy = (Limiter("api", rate, store=each) for each in (store, store.server))
    store.fault = "down"
    for each, key in (limiter, "k"), (healthy, "alike"):
        settle(each.hit(key, 30), 20)
        each.adjust(key, -3)
    store.fault = None
    assert limiter.peek("k").remaining == healthy.peek("alike").remaining


def test_a_reward_keeps_its_place_and_its_window(store):
    limiter = Limiter("api", "10/hour fixed-window", store=store)
    store.fault = "down"
    limiter.hit("k")
    limiter.adjust("k", -5)
    limiter.hit("k", 4)
    store.fault = None
    assert used(store, "10/hour fixed-window") == 4
    store.fault = "down"
    limiter.adjust("k", -4)
    store.clock.advance(3600)
    Limiter("api", "10/hour fixed-window", store=store.server).hit("k", 6)
    store.fault = None
    assert used(store, "10/hour fixed-window") == 6


def test_a_hit_that_may_have_arrived_is_not_sent_again(store):
    store.fault = "reply lost"
    decision = Limiter("api", "100/day", store=store).hit("k", 10)
    store.fault = None
    assert decision.degraded and used(store, "100/day") == 10


@pytest.mark.parametrize("arrives", ["never", "first", "last"])
@pytest.mark.parametrize("actual", [0, 4, 25])
@pytest.mark.parametrize("policy", ["local", "deny", "allow"])
def test_a_settlement_in_doubt_applies_once(store, arrives, actual, policy):
    limiter = Limiter("api", "100/day", store=store, on_outage=policy)
    decisions = [limiter.hit("k", 10) for _ in range(3)]
    store.fault = "frozen"
    settle(decisions[0], actual)
    store.clock.advance(4000)
    if arrives != "last":
        store.thaw(arrives == "first")
    store.fault = None
    settle(decisions[1], 11)
    store.thaw()
    assert used(store, "100/day") == actual + 11 + 10


@pytest.mark.parametrize("seed", range(6))
def test_corrections_add_up_however_often_and_late_they_arrive(store, seed):
    rng, rate = random.Random(seed), "1000000/day; 9000000/month"
    limiter = Limiter("api", rate, store=store)
    unsettled = [hit_all((limiter, "a", 50), (limiter, "b", 50)) for _ in range(100)]
    real = 0
    for decision in unsettled:
        store.clock.advance(rng.choice([0, 1, 60]))
        store.fault = rng.choice([None, "down", "busy", "reply lost", "frozen"])
        settle(decision, actual := rng.choice([0, 7, 50, 90]))
        real += actual
        if rng.random() < 0.2:
            store.thaw(rng.random() < 0.7)
    store.thaw()
    assert [used(store, rate, key) for key in "ab"] == [real, real]


async def test_settlements_on_their_way_to_one_key_together_each_apply_once(store):
    limiter = Limiter("api", "100000/day", store=store)
    decisions = [limiter.hit("k") for _ in range(200)]
    rng = random.Random(1)

    async def unreliably(io, operation):
        await io.sleep(SYSTEM_CLOCK, 0, rng.randrange(2000))
        result = await store.exchange(io, operation)
        if rng.random() < 0.3:
            raise StoreError("reply lost")
        return result

    store.perform = unreliably
    await asyncio.gather(*[asettle(decision, 3) for decision in decisions])
    assert used(store, "100000/day") == 600


def test_threads_that_share_a_backlog_lose_and_repeat_nothing(store):
    limiter = Limiter("api", "1000000/day", store=store)
    decisions = [[limiter.hit("k", 20) for _ in range(200)] for _ in range(4)]

    def spend(number):
        rng, total = random.Random(number), 0
        for decision in decisions[number]:
            store.fault = rng.choice([None, None, "down", "busy", "frozen", "reply lost"])
            actual, penalty = rng.randint(0, 40), rng.randint(1, 9)
            settle(decision, actual)
            time.sleep(0)
            limiter.adjust("k", penalty)
            total += actual + penalty
        return total

    with ThreadPoolExecutor(4) as pool:
        total = sum(pool.map(spend, range(4)))
    store.thaw()
    assert used(store, "1000000/day") == total


def test_a_record_forgets_senders_that_are_long_gone(store):
    limiter = Limiter("api", "100000/month", store=store.server)
    sizes = []
    for process in range(300):
        store.clock.advance(60)
        store.server.run(
            Amend([Charge(limiter.plans.own, "k", 1)], b"%08d" % process, store_time(store))
        )
        sizes.append(len(store.server.run(Raw(("api", "k")))[0]))
    assert limiter.usage("k")[0].used == 300 and sizes[-1] == sizes[100] < 1200


def store_time(store):
    return store.clock.time_ns() // 1000


@pytest.mark.parametrize("policy", ["allow", "deny"])
def test_other_policies_count_nothing(store, policy):
    limiter = Limiter("api", "100/day", store=store, on_outage=policy)
    store.fault = "down"
    settle(limiter.hit("k", 10), 20)
    limiter.adjust("k", 5)
    store.fault = None
    assert used(store, "100/day") == 0


def test_the_backlog_is_bounded_and_says_so(store, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "MOST_ENTRIES", 50)
    monkeypatch.setattr(backlog, "_TIDIED_EVERY", 0)
    limiter = Limiter("api", "100000/day", store=store)
    store.fault = "down"
    for number in range(2000):
        hit_all((limiter, "busy"), (limiter, str(number)))
        limiter.adjust(f"penalised {number}", 1)
    assert len(backlog_for(store).owed) <= 50
    wait_until(lambda: "is full" in caplog.text, "the warning")
    store.fault = None
    assert used(store, "100000/day", "busy") == 2000


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_backlog_to_its_parent(store):
    store.fault = "down"
    Limiter("api", "100/day", store=store).hit("k", 7)
    assert in_fork(lambda: len(backlog_for(store).owed)) == 0
    store.fault = None
    assert used(store, "100/day") == 7


def test_a_flood_of_new_keys_does_not_free_a_refused_client(store, monkeypatch):
    monkeypatch.setattr(known, "MOST_BYTES", 50_000)
    store.known.clear()
    limiter = Limiter("api", "1/hour", store=store)
    assert limiter.hit("k") and not limiter.hit("k")
    for number in range(1000):
        limiter.hit(str(number))
    store.clock.advance(5)
    store.fault = "down"
    assert not limiter.hit("k")


def test_a_reset_on_another_host_outlasts_what_an_outage_counted(store):
    limiter = Limiter("api", "5/day", block="30d", store=store)
    store.fault = "down"
    assert limiter.hit("k", 5) and not limiter.hit("k")
    store.fault = None
    assert used(store, "5/day") == 5
    store.clock.advance(60)
    Limiter("api", "5/day", store=store.server).reset("k")
    assert limiter.hit("k")
    store.fault = "down"
    assert limiter.peek("k").remaining == 4


@pytest.mark.parametrize("kind", ["redis", "memcached"])
def test_one_slow_reply_gives_no_second_allowance(kind):
    with SERVERS[kind]() as server, Relay(server) as relay, closing(open_store(relay.url)) as store:
        limiter = Limiter("api", "100/day sliding-log", store=store)
        assert all(limiter.hit("k") for _ in range(100))
        relay.delay = 0.6
        decisions = [limiter.hit("k") for _ in range(100)]
        assert decisions[0].degraded and not any(decisions)


@pytest.mark.parametrize("kind", ["redis", "postgresql", "memcached"])
def test_what_is_spent_during_a_freeze_is_recorded(kind, quick_probes):
    with SERVERS[kind]() as server, closing(open_store(server.url)) as store:
        limiter = Limiter("api", "1000/month", store=store)
        wait_until(lambda: not limiter.peek("k").degraded, "a connection")
        server.freeze()
        assert limiter.hit("in flight at the failure").degraded
        assert all(limiter.hit("k", 100).degraded for _ in range(7))
        limiter.adjust("other", 300)
        server.thaw()
        wait_until(lambda: not backlog_for(store).owed, "the backlog")
        with opened(server.url) as second:
            assert [used(second, "1000/month", key) for key in ("k", "other")] == [700, 300]


_METERED = """
import asyncio, collections, json, logging, random, sys
from tidegate import Limiter, ahit_all, asettle
from tidegate.failover.backlog import backlog_for
logging.disable()
import tidegate.stores.breaker
tidegate.stores.breaker.PROBE_INTERVAL = 0.1
names = {"requests": "1000000/day", "tokens": "100000000/day", "spend": "100000000/month"}
limiters = [Limiter(name, rate, store=sys.argv[1]) for name, rate in names.items()]
real, rng = collections.Counter(), random.Random()

async def stream(customer):
    decision = await ahit_all(*zip(limiters, [customer] * 3, (1, 50, 70)))
    real[f"requests {customer}"] += 1
    real["degraded"] += decision.degraded
    tokens, leave = 0, asyncio.current_task().cancel
    try:
        for _ in range(rng.randint(1, 5)):
            tokens += 20
            if rng.random() < 0.2:
                leave()
            await asyncio.sleep(0.004)
    finally:
        real.update({f"tokens {customer}": tokens, f"spend {customer}": 2 * tokens})
        if rng.random() < 0.5:
            asyncio.get_running_loop().call_soon(leave)
        await asettle(decision, {"tokens": tokens, "spend": 2 * tokens})

async def client(stop):
    while not stop.done():
        await asyncio.wait([asyncio.create_task(stream(rng.choice("abc")))])

async def main():
    print("ready", flush=True)
    stop = asyncio.create_task(asyncio.to_thread(input))
    await asyncio.gather(*[client(stop) for _ in range(4)])
    while len(asyncio.all_tasks()) > 1 or backlog_for(limiters[0].store).owed:
        await asyncio.sleep(0.02)
    print(json.dumps(real), flush=True)

asyncio.run(main())
"""


def test_through_freezes_only_hits_in_flight_may_be_lost_and_nothing_counts_twice():
    rates = {"requests": "1000000/day", "tokens": "100000000/day", "spend": "100000000/month"}
    freezes, in_flight = 3, 4 * 4
    with RedisServer() as server, workers(4, _METERED, server.url) as processes:
        for number in range(freezes + 1):
            calls = server.script_calls()
            wait_until(lambda calls=calls: server.script_calls() > calls + 300, "traffic")
            if number < freezes:
                server.freeze()
                time.sleep(0.5)
                server.thaw()
        real = sum((Counter(json.loads(line)) for line in tell(processes)), Counter())
        assert real.pop("degraded") > in_flight
        with opened(server.url) as store:
            short = {
                name: [real[f"{name} {key}"] - used(store, rate, key, name) for key in "abc"]
                for name, rate in rates.items()
            }
    # Each hit that was lost takes its estimate with it, and every settlement still applies.
    lost = short["requests"]
    assert min(lost) >= 0 and sum(lost) <= freezes * in_flight
    assert (short["tokens"], short["spend"]) == ([50 * n for n in lost], [70 * n for n in lost])


def test_a_process_sends_its_backlog_as_it_exits():
    program = """
import sys
from tidegate import Limiter
from tidegate.algorithms.corrections import Charge
from tidegate.failover import backlog
backlog._FIRST_PAUSE = 60
limiter = Limiter("api", "100/day", store=sys.argv[1] + "?timeout=30")
limiter.hit("k", 2)
limiter.plans.own.failover.amend_later([Charge(limiter.plans.own, "k", 6)])
"""
    with RedisServer() as server, opened(server.url) as store:
        subprocess.run([sys.executable, "-c", program, server.url], check=True)
        assert used(store, "100/day") == 8


async def test_cancelled_tasks_hold_no_slots():
    with RedisServer() as server, opened(server.url) as store, opened(server.url) as second:
        limiter = ConcurrencyLimiter("jobs", 10_000, lease="1h", store=store)

        async def work(key):
            async with limiter.slot(key):
                await asyncio.Event().wait()

        def held():
            return sum(second.run(Edit(("jobs", str(key)), leases.in_use)) for key in range(20))

        tasks = [asyncio.create_task(work(str(number % 20))) for number in range(2000)]
        while not second.run(Raw(("jobs", "0")))[0]:
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await asyncio.to_thread(wait_until, lambda: not held(), "the slots to be given up")
