"""The automatic cap, against simulated services."""

import math
import random
from statistics import mean

import pytest

from tests.support.overload import Loop, Pool, Shared, Simulation, about, computing, unlimited
from tidegate.concurrency.cap import Cap
from tidegate.concurrency.onset import Overload

QUICK, SLOW = unlimited(about(0.02)), unlimited(about(1.5))
MIXED = unlimited(lambda rng: rng.uniform(0.02, 1.5))
POLLS = unlimited(lambda rng: rng.expovariate(1 / 10))
LOOPS = {
    "asyncio": Loop,
    "uvloop": lambda **options: Loop(accepts=1, **options),
    "uvloop without keep-alive": lambda **options: Loop(accepts=1, keep_alive=False, **options),
}


def overloaded(route, capacity, start=3, end=math.inf, seed=0, **options):
    """Half of capacity, and then three times it, of which a tenth has a higher priority."""
    simulation = Simulation(seed, **options)
    simulation.send(route, capacity / 2, end=start)
    simulation.send(route, capacity * 2.7, start, end)
    simulation.send(route, capacity * 0.3, start, end, priority=1)
    return simulation


def assert_copes(simulation, route, capacity, slowest, start, end):
    served, p99 = simulation.run(end).served(route, start, end)
    assert served > 0.9 * capacity
    assert p99 < slowest
    assert simulation.refused(start, end, priority=1) < 0.03


@pytest.mark.parametrize(
    ("route", "capacity", "slowest", "start", "settled"),
    [
        (Pool(10, about(0.05)), 200, 4 * 0.05, 0, 5),
        (Pool(20, about(0.2)), 100, 4 * 0.2, 0, 9),
        (Shared(8, about(0.04, 0.3)), 200, 0.25, 0, 13),
    ],
    ids=["cold pool", "cold threads", "cold shared cores"],
)
def test_overload_is_served_near_capacity_and_quickly(route, capacity, slowest, start, settled):
    assert_copes(overloaded(route, capacity, start), route, capacity, slowest, settled, settled + 3)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_computes_is_capped(loop):
    route = computing(about(0.01))
    assert_copes(overloaded(route, 100, start=1, loop=LOOPS[loop]()), route, 100, 0.05, 5, 8)


@pytest.mark.parametrize(
    ("route", "least", "slowest"),
    [(computing(about(0.01), query=0.05), 80, 0.45), (Pool(5, about(0.05)), 90, 0.2)],
)
def test_a_limiter_in_a_handler_caps_work_that_awaits(route, least, slowest):
    simulation = overloaded(route, 100, start=1, loop=Loop(), in_rule=False)
    served, p99 = simulation.run(14).served(route, 8, 14)
    assert served > least
    assert p99 < slowest


@pytest.mark.parametrize(
    ("between", "pause", "batch", "work"),
    [(0.0005, 0, 1, 1e-6), (0.0005, 0, 1, 0.001), (1e-5, 0, 1, 0.005), (1e-4, 0.005, 100, 0.002)],
)
def test_tasks_that_start_as_fast_as_the_loop_runs_them_are_no_flood(between, pause, batch, work):
    simulation = Simulation(0, Loop(), in_rule=False)
    simulation.start_tasks(computing(about(work)), between, pause, batch)
    assert simulation.run(4).refused() == 0
    assert max(request.delay for request in simulation.requests) == 0


def test_requests_that_never_run_out_are_not_held_for_good():
    route, simulation = unlimited(about(1e-6)), Simulation(0, Loop(overhead=0))
    simulation.start_tasks(route, 0.0001, 0, 1)
    assert simulation.run(3).refused() == 0
    assert all(each.latency < 1.5 for each in simulation.requests if each.arrived < 1.5)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_computes_after_a_query_is_capped(loop):
    route = computing(about(0.01), query=0.05)
    simulation = overloaded(route, 100, start=1, loop=LOOPS[loop]())
    served, p99 = simulation.run(14).served(route, 8, 14)
    assert served > 0.8 * 100
    assert p99 < 0.45
    assert simulation.refused(8, 13, priority=1) < 0.05


@pytest.mark.parametrize(("size", "seconds"), [(5, 0.05), (10, 0.1), (20, 0.05)])
def test_the_cap_follows_capacity(size, seconds):
    pool = Pool(10, about(0.05))
    simulation = overloaded(pool, 200, start=0).run(6)
    pool.size, pool.duration = size, about(seconds)
    assert_copes(simulation, pool, size / seconds, 4 * seconds, 11, 16)


@pytest.mark.parametrize(("workers", "seed"), [(2, 0), (2, 1), (4, 0)])
def test_workers_that_share_a_pool_keep_its_queue_short(workers, seed):
    pool, simulation = Pool(20, about(0.05)), Simulation(seed)
    for worker in [simulation] + [simulation.another_worker() for _ in range(workers - 1)]:
        worker.send(pool, 1080 / workers)
        worker.send(pool, 120 / workers, priority=1)
    assert_copes(simulation, pool, 400, 6 * 0.05, 14, 22)


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_moment_as_the_cap_comes_on_does_not_keep_it_high(seed):
    pool = Pool(10, about(0.05))
    simulation, now = overloaded(pool, 200, start=0, seed=seed), 0
    while now < 10 and not simulation.slots.size:
        simulation.run(now := now + 0.05)
    pool.duration = about(0.25)
    simulation.run(now + 1.5)
    pool.duration = about(0.05)
    assert_copes(simulation, pool, 200, 4 * 0.05, now + 8, now + 11)


def test_higher_priorities_that_fill_a_probe_do_not_prolong_it():
    pool = Pool(5, about(0.05))
    simulation = Simulation(0)
    simulation.send(pool, 200)
    simulation.send(pool, 60, priority=1)
    assert simulation.run(18).served(pool, 7, 18)[0] > 0.95 * 100


def test_a_service_that_slows_twentyfold_is_not_taken_for_long_polls():
    pool = Pool(10, about(0.04))
    simulation = overloaded(pool, 250, start=0, end=6)
    simulation.send(pool, 50, 6)
    simulation.run(6)
    pool.duration = about(0.8)
    served, p99 = simulation.run(46).served(pool, 26, 46)
    assert served > 0.85 * 12.5
    assert p99 < 5 * 0.8


@pytest.mark.parametrize(
    ("other", "rate", "slowest"), [(unlimited(about(0.002)), 600, 0.3), (POLLS, 30, 0.4)]
)
def test_other_routes_do_not_hide_a_queue(other, rate, slowest):
    pool = Pool(10, about(0.05))
    simulation = overloaded(pool, 200, start=1)
    simulation.send(other, rate)
    served, p99 = simulation.run(14).served(pool, 9, 14)
    assert served > 0.8 * 200
    assert p99 < slowest


def test_priorities_are_refused_from_the_lowest_up():
    pool, simulation = Pool(10, about(0.05)), Simulation(0)
    for priority, rate in (-5, 200), (0, 300), (1, 40), (10**20, 20):
        simulation.send(pool, rate, priority=priority)
    simulation.run(10)
    low, middle, high, top = (simulation.refused(6, 9, each) for each in (-5, 0, 1, 10**20))
    assert low > 0.95 > 0.7 > middle > 0.4
    assert high == top == 0


@pytest.mark.parametrize("pause", [0, 60])
def test_the_cap_is_lifted_when_the_overload_ends(pause):
    pool = Pool(10, about(0.05))
    simulation = overloaded(pool, 200, start=0, end=7)
    simulation.send(pool, 120, 7 + pause)
    simulation.send(MIXED, 2000, max(10, 7 + pause))
    simulation.run(11 + pause)
    assert simulation.refused(max(9, 7 + pause)) == 0
    assert simulation.slots.cap is None


@pytest.mark.parametrize(("slope", "others"), [(0.3, 0), (1, 0), (1, 200)])
def test_a_service_that_only_keeps_getting_slower_is_not_refused(slope, others):
    simulation = Simulation(0)
    simulation.send(unlimited(lambda rng: min(max(slope * (simulation.now - 1), 0.02), 3)), 200)
    if others:
        simulation.send(QUICK, others)
    assert simulation.run(10).refused() == 0
    delayed = [request.arrived for request in simulation.requests if request.delay > 0.1]
    assert delayed[-1] - delayed[0] < 3  # one trial, and no second
    assert max(request.delay for request in simulation.requests) < 2.5
    assert simulation.slots.cap is None


def test_overload_is_capped_soon_after_a_slow_service_was_excused():
    pool, simulation = Pool(10_000, None), Simulation(0)
    pool.duration = lambda rng: min(max(simulation.now - 1, 0.02), 1.5)
    simulation.send(pool, 150)
    assert simulation.run(7).refused() == 0
    pool.size, pool.duration = 3, about(0.06)
    assert simulation.run(28).refused(25, 27) > 0.5


def test_a_small_pool_that_is_nearly_full_is_let_alone():
    simulation = Simulation(0)
    simulation.send(Pool(4, lambda rng: rng.expovariate(20)), 72)
    assert simulation.run(200).refused() == 0


def test_a_trial_that_runs_out_of_time_leaves_no_high_cap():
    route, simulation = Pool(6, about(0.08, 0.5)), Simulation(6)
    simulation.send(route, 37, end=3)
    simulation.send(route, 525, start=3)
    assert simulation.run(26).served(route, 23, 26)[1] < 0.6


def test_a_failed_trial_that_runs_out_of_time_is_not_repeated_at_once():
    simulation = Simulation(0)
    cap = simulation.slots.cap = Cap(Overload(100, 0.05, 1.0, 0.5, 0, 0), 0, True, 0)
    cap._has_failed, cap._trial_ends = True, 0
    simulation.send(QUICK, 100)
    simulation.run(1)
    assert simulation.slots.cap is None and simulation.slots._onset.excused_until > 10


def test_a_trial_does_not_hold_requests_for_ever():
    simulation = overloaded(Pool(1, about(0.1)), 25, start=0)
    assert simulation.run(25).refused(18, 24) > 0.75


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("clients", [12, 200])
def test_a_full_loop_with_a_level_queue_loses_nothing(loop, clients):
    route, simulation = computing(about(0.01)), Simulation(0, LOOPS[loop]())
    simulation.loop_clients(route, clients)
    assert simulation.run(12).refused() == 0
    assert simulation.served(route, 4, 12)[0] > 90


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("seconds", [0.005, 0.1])
def test_a_loop_that_is_mostly_busy_holds_nobody_back(loop, seconds):
    simulation = Simulation(0, LOOPS[loop]())
    simulation.send(computing(about(seconds), query=0.05), 0.7 / seconds)
    assert simulation.run(1000 * seconds).refused() == 0
    assert max(request.delay for request in simulation.requests) == 0


@pytest.mark.parametrize("loop", LOOPS)
def test_a_task_that_never_rests_hardly_delays_requests(loop):
    simulation = Simulation(0, LOOPS[loop](background=0.01))
    simulation.send(QUICK, 70)
    assert simulation.run(10).refused() == 0
    assert mean(request.delay for request in simulation.requests) < 0.003


HEALTHY = {
    "a cold start": [(MIXED, 1000, 0, 5)],
    "a hundredfold jump": [(MIXED, 10, 0, 4), (MIXED, 1000, 4, 9)],
    "doubling every second": [(MIXED, lambda now: 10 * 2**now, 0, 8)],
    "a sudden shift": [(QUICK, 500, 0, 3), (SLOW, 500, 3, 6), (QUICK, 500, 6, 9)],
    "a slow shift": [
        (QUICK, lambda now: 900 - 99 * now, 0, 9),
        (SLOW, lambda now: 50 + 99 * now, 0, 9),
    ],
    "long polls that gather": [(QUICK, 300, 0, 9), (POLLS, 500, 1, 9)],
    "sockets that stay": [(MIXED, 300, 0, 9), (unlimited(about(1e4)), 1000, 1, 9)],
    "a heavy tail": [(unlimited(about(2, 2)), 1000, 0, 9)],
}


@pytest.mark.parametrize("traffic", HEALTHY)
def test_a_healthy_service_is_never_refused(traffic):
    simulation = Simulation(0)
    for stream in HEALTHY[traffic]:
        simulation.send(*stream)
    assert simulation.run(9).refused() == 0


@pytest.mark.parametrize("loop", [None, *LOOPS])
def test_a_burst_that_drains_is_not_refused(loop):
    route = computing(about(0.005)) if loop else Pool(10, about(0.05))
    simulation = Simulation(0, loop and LOOPS[loop]())
    simulation.send(route, 140)
    simulation.send(route, 5000, 1, 1.1)
    assert simulation.run(10).refused() == 0


@pytest.mark.parametrize("seed", range(20))
def test_no_random_mix_of_healthy_routes_is_refused(seed):
    rng, simulation = random.Random(seed), Simulation(seed)
    for _ in range(rng.randint(1, 6)):
        usual, rate = 10 ** rng.uniform(-2.5, 1.5), 10 ** rng.uniform(0.5, 2.6)
        duration = about(usual, rng.choice([0.02, 0.5, 1.5]))
        route = rng.choice([unlimited(duration), Pool(int(2 * rate * usual) + 2, duration)])
        start = rng.choice([0, rng.uniform(0, 10)])
        simulation.send(route, rate, start, start + rng.uniform(1, 20))
    assert simulation.run(15).refused() == 0
