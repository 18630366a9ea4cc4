import asyncio
import gc
import math
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.processes import in_fork, wait_until
from tests.support.stores import FaultyStore, Raw
from tidegate import (
    ConcurrencyLimiter,
    ConfigError,
    Limiter,
    RateLimitExceeded,
    StoreError,
    observe,
    open_store,
)
from tidegate.algorithms import leases
from tidegate.algorithms.operations import Edit
from tidegate.concurrency.holders import all_holders
from tidegate.core.waiting.queue import lines
from tidegate.errors import StoreBusyError
from tidegate.runtime import background
from tidegate.testing import FakeClock


@pytest.fixture
def clock():
    return FakeClock(idle=None)


@pytest.fixture
def store(clock):
    return FaultyStore(clock)


@pytest.fixture
def limiter(store):
    return ConcurrencyLimiter("jobs", 1, store=store)


def waiting(limiter, key="k"):
    where = limiter._where(key)
    found = [lines.get(where.line(limit)) for limit in (1, 2, 3)]
    return sum(line.order.size for line in found if line)


def stored(limiter, key="k"):
    """Count the leases as another process would, with no help from this one's holders."""
    return limiter.store.run(Edit((limiter.name, key), leases.in_use))


def elsewhere(limiter, change, *arguments):
    """Act as another process."""
    return limiter.store.run(Edit(("jobs", "k"), lambda *state: change(*arguments, *state)))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class TestSlots:
    def test_the_cap_is_per_key(self):
        limiter = ConcurrencyLimiter("jobs", 2)
        with limiter.slot("a") as first, limiter.slot("a") as second, limiter.slot("b"):
            assert (first.decision.remaining, second.decision.remaining) == (1, 0)
            with pytest.raises(RateLimitExceeded) as refusal, limiter.slot("a"):
                pass
            assert limiter.in_use("a") == 2
        decision = refusal.value.decision
        assert (decision.name, decision.limit, decision.remaining) == ("jobs", 2, 0)
        assert (decision.allowed, decision.retry_after) == (False, 1)
        assert limiter.store.count() == 0
        assert limiter._where("a") not in all_holders.by_key

    def test_an_error_frees_the_slot(self, limiter):
        with pytest.raises(KeyError), limiter.slot("k"):
            raise KeyError
        assert stored(limiter) == 0

    def test_release_frees_only_its_own_slot_once(self, limiter):
        first, refused = limiter.acquire("k"), limiter.acquire("k")
        assert (bool(first), bool(refused)) == (True, False)
        refused.release()
        assert stored(limiter) == 1
        first.release()
        with limiter.slot("k"):
            first.release()
            assert stored(limiter) == 1
        with pytest.raises(RuntimeError, match="one `with` block"), first:
            pass

    def test_a_generator_collected_in_the_middle_of_a_store_call(self):
        limiter = ConcurrencyLimiter("jobs", 1)

        def stream():
            with limiter.slot("k"):
                yield

        streams = [stream()]
        next(streams[0])
        limiter.store.run(Edit(("other", "key"), lambda *_: streams.clear()))
        wait_until(lambda: not stored(limiter), "the release")

    def test_a_limit_for_one_call(self, limiter):
        with limiter.slot("k"), limiter.slot("k", limit=2):
            assert not limiter.acquire("k", limit=2)
        assert limiter.acquire("k", limit=0, timeout=None).decision.retry_after == math.inf

    def test_a_limiter_of_the_same_name_is_reset_apart(self, limiter, store):
        rate = Limiter("jobs", "5/hour", store=store)
        with limiter.slot("k"):
            rate.hit("k")
            rate.reset("k")
            assert (stored(limiter), rate.peek("k").remaining) == (1, 5)
            rate.hit("k")
            rate.block("k", "1min")
            limiter.reset("k")
            assert (stored(limiter), rate.peek("k").retry_after) == (0, 60)
        assert rate.usage("k")[0].used == 1

    def test_shadow_admits_and_reports(self, store):
        limiter, seen = ConcurrencyLimiter("jobs", 1, store=store, shadow=True), []
        stop = observe(seen.append)
        with limiter.slot("k"), limiter.slot("k", timeout=None):
            stop()
        assert [(each.allowed, each.would_refuse) for each in seen] == [(True, False), (True, True)]
        assert stored(limiter) == 0

    async def test_cancellation_frees_the_slot(self, limiter):
        async def work():
            async with limiter.slot("k"):
                await asyncio.Event().wait()

        task = asyncio.create_task(work())
        await until(lambda: stored(limiter))
        task.cancel()
        await asyncio.wait([task])
        assert await limiter.ain_use("k") == 0

    @pytest.mark.parametrize("delivered", [False, True])
    @pytest.mark.parametrize("call", [1, 2], ids=["taking", "releasing"])
    async def test_cancellation_during_a_call_leaks_nothing(self, limiter, store, call, delivered):
        calls = []

        async def exchange(io, operation):
            if operation.keys == [("jobs", "k")] and not io.blocking:
                calls.append(operation)
                if len(calls) == call:
                    if delivered:
                        await answer(io, operation)
                    raise asyncio.CancelledError
            return await answer(io, operation)

        answer, store.exchange = store.exchange, exchange
        with pytest.raises(asyncio.CancelledError):
            async with limiter.slot("k"):
                pass
        await until(lambda: not stored(limiter))

    @settings(derandomize=True, database=None, deadline=None)
    @given(st.lists(st.integers(-4, 4), max_size=40))
    def test_agrees_with_a_list_of_holders(self, events):
        clock, held = FakeClock(idle=None), []
        limiter = ConcurrencyLimiter("jobs", 3, store=open_store("memory://", clock=clock))
        for event in events:
            clock.advance(event * 11)
            if event < 0 and held:
                held.pop(event % len(held)).release()
            else:
                slot = limiter.acquire("k")
                assert bool(slot) == (len(held) < 3)
                held += [slot] if slot else []
            assert limiter.in_use("k") == len(held)


class TestLeases:
    def test_a_dead_holders_slot_lapses_on_time(self, limiter, clock):
        elsewhere(limiter, leases.take, [b"12345678"], 1, 30_000_000, b"")
        clock.advance(29.999)
        assert not limiter.acquire("k")
        clock.advance(0.001)
        assert limiter.acquire("k")

    def test_a_held_slot_outlasts_a_jump_of_the_clock(self, limiter, clock):
        with limiter.slot("k"):
            clock.advance(3600)
            assert not limiter.acquire("k")

    def test_many_slots_are_renewed_by_one_thread(self, store, clock):
        limiter = ConcurrencyLimiter("jobs", 1, lease=0.2, store=store)
        slots = {key: limiter.acquire(key) for key in map(str, range(500))}
        for _ in range(2):
            clock.advance(1)
            wait_until(lambda: all(stored(limiter, key) for key in slots), "renewal")
        assert [thread.name for thread in threading.enumerate()].count("tidegate-leases") == 1
        for slot in slots.values():
            slot.release()
        wait_until(lambda: store.server.count() == 0, "the releases")

    def test_a_slot_that_was_lost_is_freed(self, store):
        limiter = ConcurrencyLimiter("jobs", 1, lease=0.2, store=store)
        limiter.acquire("k")
        gc.collect()
        wait_until(lambda: not stored(limiter), "the lost slot to be freed")

    def test_a_renewal_does_not_bring_back_a_released_slot(self, limiter, store, clock):
        slot = limiter.acquire("k")

        async def overtaken(io, operation):
            if operation.keys == [("jobs", "k")]:
                del store.exchange
                slot.release()
            return await FaultyStore.exchange(store, io, operation)

        clock.advance(20)  # so that the next call renews first
        store.exchange = overtaken
        assert limiter.in_use("k") == 0
        assert "exchange" not in vars(store)

    def test_a_key_that_cannot_be_renewed_does_not_hold_up_the_others(self, store, clock):
        limiter = ConcurrencyLimiter("jobs", 1, lease=0.2, store=store)

        async def exchange(io, operation):
            if ("jobs", "hot") in operation.keys:
                raise StoreBusyError("busy")
            return await FaultyStore.exchange(store, io, operation)

        with limiter.slot("hot"), limiter.slot("k"):
            store.exchange = exchange
            clock.advance(1)
            wait_until(lambda: stored(limiter), "renewal")
            del store.exchange

    def test_many_keys_on_a_slow_store_are_renewed_side_by_side(self, store):
        limiter = ConcurrencyLimiter("jobs", 1, lease=0.2, store=store)
        slots = [limiter.acquire(str(number)) for number in range(16 * 32)]
        waiting_for_the_store, answers = set(), threading.Event()

        async def exchange(io, operation):
            waiting_for_the_store.add(threading.get_ident())
            answers.wait()
            return await FaultyStore.exchange(store, io, operation)

        store.exchange = exchange
        try:
            wait_until(lambda: len(waiting_for_the_store) >= 16, "renewals side by side")
        finally:
            answers.set()
            for slot in slots:
                slot.release()

    async def test_without_threads_the_event_loop_renews(self, store, clock, monkeypatch):
        def no_thread(**_):
            # Any other error would end for good a job that an earlier test's thread is planning.
            raise RuntimeError("can't start new thread")

        monkeypatch.setattr(background, "HAS_THREADS", False)
        monkeypatch.setattr(background, "Thread", no_thread)
        limiter = ConcurrencyLimiter("jobs", 1, lease=0.11, store=store)
        async with limiter.slot("k"):
            for _ in range(2):
                clock.advance(1)
                await until(lambda: stored(limiter))
            store.fault = "busy"
        store.fault = None
        await until(lambda: not stored(limiter))

    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_forked_child_renews_its_own_slots_and_leaves_its_parents(self, tidegate_clock):
        limiter = ConcurrencyLimiter("jobs", 1, lease=0.2)

        def child():
            inherited.release()
            with limiter.slot("child"):
                parents = stored(limiter, "parent")
                tidegate_clock.advance(1)
                wait_until(lambda: stored(limiter, "child"), "renewal")
            return parents

        with limiter.slot("parent") as inherited:
            assert in_fork(child) == 1

    def test_threads_live_only_while_slots_are_held(self):
        program = """
import threading, time
from tidegate import ConcurrencyLimiter, LoginGuard
limiter = ConcurrencyLimiter("jobs", 1, lease=0.1, store="memory://")
assert threading.active_count() == 1
with limiter.slot("k"):
    assert threading.active_count() > 1
while threading.active_count() > 1:
    time.sleep(0.01)
"""
        assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


class TestWaiting:
    async def test_tasks_go_in_arrival_order_without_hammering_the_store(self, limiter, store):
        order = []

        async def work(number):
            async with limiter.slot("k", timeout=None):
                order.append(number)
                await asyncio.sleep(0)

        async with limiter.slot("k"):
            tasks = [asyncio.create_task(work(number)) for number in range(2000)]
            await until(lambda: waiting(limiter) == 2000)
            calls, started = store.calls, time.monotonic()
            await asyncio.sleep(0.3)
            assert store.calls - calls < 25 + 15 * (time.monotonic() - started)
        await asyncio.gather(*tasks)
        assert order == list(range(2000))
        assert store.calls < 5 * 2000

    def test_threads_go_in_arrival_order(self, limiter):
        order = []

        def work(number):
            with limiter.slot("k", timeout=None):
                order.append(number)

        with ThreadPoolExecutor(8) as pool, limiter.slot("k"):
            for number in range(8):
                pool.submit(work, number)
                wait_until(lambda number=number: waiting(limiter) > number, "a waiter")
            with limiter.slot("another key"):
                assert order == []
        assert order == list(range(8))

    def test_a_timeout_refuses_and_leaves_nothing_behind(self):
        limiter = ConcurrencyLimiter("jobs", 1)
        with limiter.slot("k"):
            started = time.monotonic()
            with pytest.raises(RateLimitExceeded), limiter.slot("k", timeout="50ms"):
                pass
            assert time.monotonic() - started >= 0.05
        assert limiter.store.count() == 0

    async def test_a_fake_clock_ends_the_wait(self, limiter, clock):
        async with limiter.slot("k"):
            tasks = [asyncio.create_task(limiter.aacquire("k", timeout=t)) for t in ("2h", "1h")]
            await until(lambda: waiting(limiter) == 2)
            clock.advance(3600)
            assert not await tasks[1]
        assert await tasks[0]

    async def test_cancelled_waiters_give_way(self, limiter, store):
        async with limiter.slot("k"):
            tasks = [asyncio.create_task(limiter.aacquire("k", timeout=None)) for _ in range(3)]
            await until(lambda: leases.LINE in store.run(Raw(("jobs", "k")))[0])
            tasks[0].cancel()
        async with await tasks[1]:
            tasks[2].cancel()
        await until(lambda: store.server.count() == 0)

    async def test_free_slots_are_taken_in_one_call_and_none_is_lost(self, store):
        limiter, sizes = ConcurrencyLimiter("jobs", 20, store=store), []
        for number in range(20):
            elsewhere(limiter, leases.take, [b"%8d" % number], 20, 30_000_000, b"")

        async def wait(number):
            slot = await limiter.aacquire("k", timeout=None)
            if not number:
                tasks[5].cancel()  # it has been given its slot, and has yet to run
            sizes.append(stored(limiter))
            return slot

        tasks = [asyncio.create_task(wait(number)) for number in range(21)]
        await until(lambda: sum(line.order.size for line in lines.values()) == 21)
        elsewhere(limiter, leases.free_all)
        await asyncio.wait(tasks)
        assert (sizes[0], stored(limiter), tasks.pop(5).cancelled()) == (20, 20, True)
        for task in tasks:
            task.result().release()
        assert stored(limiter) == 0

    async def test_a_slot_taken_for_one_who_has_left_is_freed(self, store):
        limiter = ConcurrencyLimiter("jobs", 2, store=store)
        elsewhere(limiter, leases.take, [b"12345678", b"abcdefgh"], 2, 30_000_000, b"")
        tasks = [asyncio.create_task(limiter.aacquire("k", timeout=None)) for _ in range(2)]
        await until(lambda: waiting(limiter) == 2)

        async def slow(io, operation):
            if operation.keys == [("jobs", "k")] and not io.blocking:
                del store.exchange
                tasks[1].cancel()
                await asyncio.wait([tasks[1]])
                elsewhere(limiter, leases.free_all)
            return await FaultyStore.exchange(store, io, operation)

        store.exchange = slow
        async with await tasks[0] as slot:
            assert slot.decision.remaining == 0
            await until(lambda: stored(limiter) == 1)

    async def test_a_higher_limit_is_not_held_up_by_waiters_for_a_lower_one(self, limiter):
        async with limiter.slot("k"):
            task = asyncio.create_task(limiter.aacquire("k", timeout=None))
            await until(lambda: waiting(limiter))
            async with limiter.slot("k", limit=5):
                assert not task.done()
        async with await task:
            assert stored(limiter) == 1

    async def test_a_limit_that_is_one_higher_is_admitted_at_once(self, limiter, store):
        async with limiter.slot("k"):
            tasks = [asyncio.create_task(limiter.aacquire("k", timeout=None)) for _ in range(5)]
            await until(lambda: leases.LINE in store.run(Raw(("jobs", "k")))[0])
            elsewhere(limiter, leases.take, [b"12345678"], 1, 1, leases.ticket_for(1, b"a ticket"))
            for timeout in (0, None):
                async with limiter.slot("k", limit=2, timeout=timeout):
                    assert waiting(limiter) == 5
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def test_a_waiter_with_room_is_woken_past_one_with_none(self, limiter, monkeypatch):
        monkeypatch.setattr("tidegate.concurrency.leased._QUICKEST_POLL", 3600 * 10**6)
        async with limiter.slot("k"):
            async with limiter.slot("k", limit=2), limiter.slot("k", limit=3):
                low = asyncio.create_task(limiter.aacquire("k", timeout=None, priority=1))
                high = asyncio.create_task(limiter.aacquire("k", timeout=None, limit=2))
                await until(lambda: waiting(limiter) == 2)
            await until(high.done)
            async with high.result():
                assert not low.done()
        async with await low:
            assert stored(limiter) == 1

    def test_the_waiters_of_a_stopped_loop_keep_nobody_from_a_free_slot(self, limiter, clock):
        async def start():
            task = asyncio.create_task(limiter.aacquire("k", timeout=None))
            await until(lambda: waiting(limiter))
            return task

        with asyncio.Runner() as runner:
            with limiter.slot("k"):
                task = runner.run(start())
            clock.advance(1)
            with limiter.slot("k"):
                assert not task.done()

    def test_a_waiter_in_another_process_is_not_overtaken(self, limiter, clock):
        take = leases.take, [b"12345678"], 1, 30_000_000, b"a ticket"
        with limiter.slot("k"):
            assert not elsewhere(limiter, *take)[0]
        assert not limiter.acquire("k")
        assert elsewhere(limiter, *take)[0]

    def test_a_dead_waiter_loses_its_place(self, limiter, clock):
        with limiter.slot("k"):
            elsewhere(limiter, leases.take, [b"12345678"], 1, 30_000_000, b"a ticket")
        clock.advance(1)
        assert limiter.acquire("k")


class TestStoreTrouble:
    def test_an_outage_keeps_the_cap_on_the_host(self, limiter, store):
        store.fault = "down"
        with limiter.slot("k") as slot:
            assert slot.decision.degraded
            assert not limiter.acquire("k")
            store.fault = None
            assert not limiter.acquire("k")
        store.fault = "down"
        assert limiter.acquire("k")

    def test_a_held_slot_follows_an_outage_to_the_host_and_back(self, limiter, store, clock):
        with limiter.slot("k"):
            for store.fault in "down", None:
                clock.advance(60)
                assert not limiter.acquire("k")
        for store.fault in "down", None:
            assert limiter.in_use("k") == 0

    @pytest.mark.parametrize("fault", ["down", "busy"])
    def test_a_release_is_not_lost(self, limiter, store, fault):
        with limiter.slot("k"):
            store.fault = fault
        calls = store.calls
        wait_until(lambda: store.calls >= calls + 2, "retries")
        store.fault = None
        wait_until(lambda: not stored(limiter), "the release")

    def test_a_slot_whose_reply_was_lost_is_given_up(self, store):
        limiter = ConcurrencyLimiter("jobs", 1, store=store, on_outage="deny")
        store.fault = "reply lost"
        assert limiter.acquire("k", timeout=None).decision.unavailable
        store.fault = None
        wait_until(lambda: not stored(limiter), "the release")

    async def test_a_busy_store_refuses_and_a_waiter_tries_again(self, limiter, store):
        store.fault = "busy"
        assert limiter.acquire("k").decision.retry_after == 1
        task = asyncio.create_task(limiter.aacquire("k", timeout=None))
        await until(lambda: store.calls > 3)
        store.fault = None
        assert await task

    def test_the_other_policies(self, store):
        store.fault = "down"
        allowing = ConcurrencyLimiter("jobs", 1, store=store, on_outage="allow")
        with allowing.slot("k"), allowing.slot("k") as second:
            assert second.decision.degraded
        with pytest.raises(StoreError):
            ConcurrencyLimiter("jobs", 1, store=store, on_outage="raise").acquire("k")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": -1}, "whole number"),
        ({"limit": "2"}, "whole number"),
        ({"limit": 10_001}, "10,000"),
        ({"lease": "5ms"}, "100 ms"),
        ({"on_outage": "open"}, "on_outage"),
        ({"store": "cloudflare-kv+http://:0123456789abcdef@127.0.0.1:1"}, "Durable Objects"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ConfigError, match=message):
        ConcurrencyLimiter("jobs", **{"limit": 1, **options})
