import asyncio
import gc
import math
import random
import threading
import time
import weakref

import pytest

from tests.support.processes import wait_until
from tidegate import Limiter, RateLimitExceeded, open_store
from tidegate.core.waiting import tails
from tidegate.testing import FakeClock


@pytest.fixture
def clock():
    return FakeClock(0, idle=None)


def limiter_on(clock, rate, **options):
    return Limiter("api", rate, store=open_store("memory://", clock=clock), **options)


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


async def test_a_sliding_log_releases_waiters_in_groups():
    clock = FakeClock(0, idle=0)
    limiter = limiter_on(clock, "3/3s sliding-log")

    async def released_at():
        await limiter.athrottle("k")
        return clock.time()

    times = await asyncio.gather(*(released_at() for _ in range(10)))
    assert times == [0, 0, 0, 3, 3, 3, 6, 6, 6, 9]


@pytest.mark.parametrize("rate", ["100/s", "100/s sliding-log", "100/s fixed-window"])
async def test_10000_waiters_leave_in_order_without_polling(clock, rate, monkeypatch):
    limiter, left, operations = limiter_on(clock, rate), [], []
    run = limiter.store.run
    monkeypatch.setattr(limiter.store, "run", lambda op: operations.append(1) or run(op))

    async def wait(number):
        await limiter.athrottle("k")
        left.append(number)

    waiters = [asyncio.create_task(wait(number)) for number in range(10_000)]
    await settle()
    assert len(left) == 100
    for _ in range(99):
        clock.advance(1)
        await settle()
    await asyncio.gather(*waiters)
    assert left == list(range(10_000))
    assert len(operations) <= 2 * 10_000
    assert not tails


async def test_waiters_whose_times_tie_leave_in_order_on_the_real_clock():
    limiter, left = Limiter("api", "200/100ms fixed-window"), []

    async def wait(number):
        await limiter.athrottle("k")
        left.append(number)

    await asyncio.gather(*map(wait, range(1000)))
    assert left == list(range(1000))


def test_a_waiting_thread_holds_up_no_other_key(clock):
    limiter = limiter_on(clock, "1/10s")
    limiter.hit("a")
    waiter = threading.Thread(target=limiter.throttle, args=("a",), daemon=True)
    waiter.start()
    wait_until(lambda: limiter.peek("a").retry_after == 20, "the reservation")
    assert limiter.throttle("b", timeout=0)
    assert waiter.is_alive()
    clock.advance(10)
    waiter.join(10)
    assert not waiter.is_alive()


def test_it_sleeps_on_the_real_clock():
    limiter, started = Limiter("api", "20/s leaky-bucket"), time.time()
    for _ in range(3):
        limiter.throttle("k")
    assert time.time() - started >= 0.1


def test_a_wait_that_cannot_be_met_raises_at_once_and_charges_nothing(clock):
    limiter = limiter_on(clock, "10/min")
    limiter.hit("k", 10)
    with pytest.raises(RateLimitExceeded, match="never") as never:
        limiter.throttle("k", 100)
    with pytest.raises(RateLimitExceeded, match="retry in 6") as late:
        limiter.throttle("k", timeout="5s")
    assert (never.value.decision.retry_after, late.value.decision.retry_after) == (math.inf, 6)
    assert limiter.peek("k").retry_after == 6


async def test_a_plain_hit_cannot_jump_the_queue(clock):
    limiter = limiter_on(clock, "10/min")
    limiter.hit("k", 8)
    waiter = asyncio.create_task(limiter.athrottle("k", 5))
    await settle()
    assert limiter.hit("k").retry_after == 24
    clock.advance(18)
    assert (await waiter).waited == 18


@pytest.mark.parametrize("seed", range(5))
async def test_cancelling_every_waiter_in_any_order_empties_the_queue(clock, seed):
    limiter = limiter_on(clock, "1/min")
    limiter.hit("k")
    waiters = [asyncio.create_task(limiter.athrottle("k")) for _ in range(20)]
    await settle()
    random.Random(seed).shuffle(waiters)
    for waiter in waiters:
        waiter.cancel()
        await settle()
    assert limiter.peek("k").retry_after == 60
    assert not tails


async def test_a_gap_in_the_queue_is_not_handed_out_twice(clock):
    limiter = limiter_on(clock, "1/min")
    limiter.hit("k")
    first, second = (asyncio.create_task(limiter.athrottle("k")) for _ in range(2))
    await settle()
    first.cancel()
    await settle()
    assert limiter.peek("k").retry_after == 180
    clock.advance(120)
    assert await second


async def test_a_block_holds_back_those_already_waiting(clock):
    limiter = limiter_on(clock, "1/s")
    limiter.hit("k")
    patient = asyncio.create_task(limiter.athrottle("k"))
    hurried = asyncio.create_task(limiter.athrottle("k", timeout=5))
    await settle()
    limiter.block("k", 60)
    clock.advance(2)
    await settle()
    assert isinstance(hurried.exception(), RateLimitExceeded)
    clock.advance(57)
    await settle()
    assert not patient.done()
    clock.advance(1)
    assert await patient


def test_shadow_mode_never_waits(clock):
    limiter = limiter_on(clock, "1/day", shadow=True)
    assert [limiter.throttle("k").would_refuse for _ in range(2)] == [False, True]


def test_no_event_loop_is_kept():
    limiter = Limiter("api", "1/10ms")

    async def use():
        await asyncio.gather(*(limiter.athrottle("k") for _ in range(3)))
        return weakref.ref(asyncio.get_running_loop())

    loop = asyncio.run(use())
    gc.collect()
    assert loop() is None
