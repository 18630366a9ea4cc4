"""Controls when the store fails, loses its records or holds nonsense, and two apps on one store."""

import logging
import random
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from tests.control.test_control import site, status_for
from tests.support.memcached import Memcached
from tests.support.processes import wait_until
from tests.support.redis import RedisServer, cluster
from tests.support.release import LATEST, run_released
from tests.support.stores import FaultyStore, Raw, opened
from tidegate import Limiter, control, open_store
from tidegate.algorithms.operations import Edit
from tidegate.algorithms.record import BLOCKED, mark, read_mark
from tidegate.controls import heartbeat, poller
from tidegate.controls.pages import BLOCKS, DENIALS, FOLLOWED, INDEX, PAGE, REPORTS, USERS
from tidegate.controls.poller import controls_of
from tidegate.runtime.io import BLOCKING, run_now
from tidegate.stores import remote
from tidegate.testing import FakeClock

BANNED = "192.0.2.1"
NEIGHBOURS = [
    address
    for address in (f"198.51.100.{number}" for number in range(256))
    if DENIALS.page_of(address) is DENIALS.page_of(BANNED)
][:4]


class Worker:
    """One process's view of a server that others share. It polls only when it is told to."""

    def __init__(self, server):
        self.store = FaultyStore(server.clock)
        self.store._controls, self.store.server = server._controls, server.server
        self.limiter = Limiter("api", "1/hour", store=self.store)
        self.poll()

    def poll(self):
        run_now(controls_of(self.store).refresh(BLOCKING))

    def denies(self, address=BANNED):
        return controls_of(self.store).denies(address)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(poller._jobs, "later", lambda *_: None, raising=False)
    return FaultyStore(FakeClock(idle=None))


def restart(server):
    server._controls.clear()


@contextmanager
def frozen(process):
    process.freeze()
    try:
        yield
    finally:
        process.thaw()


def denied(server):
    return {each.key for each in control.in_force(store=server) if each.kind == "deny"}


class TestALostStore:
    def test_workers_put_back_what_they_hold_for_the_time_that_is_left(self, server, caplog):
        control.deny(BANNED, "1h", store=server)
        control.override("api", "alice", "9/hour", store=server)
        worker, before = Worker(server), control.in_force(store=server)
        restart(server)
        server.clock.advance(600)
        worker.poll()
        assert worker.denies()
        assert control.in_force(store=server) == [before[0]._replace(expires_in=3000), before[1]]
        assert Worker(server).limiter.peek("alice").limit == 9
        assert "had lost some denials" in caplog.text

    def test_a_failure_while_putting_back_is_tried_again(self, server):
        control.deny(BANNED, store=server)
        worker = Worker(server)
        restart(server)
        exchange, calls = worker.store.exchange, []

        def fails_third(io, operation):
            calls.append(operation)
            worker.store.fault = "down" if len(calls) == 3 else None
            return exchange(io, operation)

        worker.store.exchange = fails_third
        worker.poll()
        assert (worker.denies(), denied(server)) == (True, set())
        worker.poll()
        assert denied(server) == {BANNED}

    @pytest.mark.parametrize("seed", range(40))
    def test_the_last_change_that_any_worker_heard_of_stands(self, server, seed):
        rng, expected = random.Random(seed), set()
        control.deny("203.0.113.0/24", store=server)
        workers = [Worker(server) for _ in range(3)]

        def change():
            server.clock.advance(1)
            address = rng.choice(NEIGHBOURS)
            if rng.random() < 0.5:
                expected.add(control.deny(address, store=server))
            else:
                control.undeny(address, store=server)
                expected.discard(address)

        for _ in range(8):
            change()
            rng.choice(workers).poll()
        restart(server)
        for worker in rng.sample(workers, 3):
            worker.poll()
        assert denied(server) == {*expected, "203.0.113.0/24"}
        for worker in workers:
            worker.poll()
            assert set(filter(worker.denies, NEIGHBOURS)) == expected

    def test_a_change_that_comes_before_the_workers_do_is_kept_with_theirs(self, server):
        control.deny(BANNED, store=server)
        workers = [Worker(server), Worker(server)]
        restart(server)
        server.clock.advance(1)
        control.deny(NEIGHBOURS[0], store=server)
        workers[0].poll()
        assert denied(server) == {BANNED, NEIGHBOURS[0]}
        control.undeny(BANNED, store=server)
        workers[1].poll()
        assert denied(server) == {NEIGHBOURS[0]}

    @pytest.mark.parametrize("polls", ["never", "all the while"])
    def test_nothing_comes_back_after_it_is_cleared(self, server, monkeypatch, polls):
        control.deny(BANNED, store=server)
        worker = Worker(server)
        poll = worker.poll if polls != "never" else lambda: None
        monkeypatch.setattr(remote, "sleep", lambda _: poll())

        def erase():
            for key in remote._CLEARED_KEY, INDEX.place, DENIALS.page_of(BANNED).place:
                server.clock.advance(1)
                server.run(Edit(key, lambda fields, _: fields.clear()))
                poll()

        server.erase = erase
        server.clear()
        worker.poll()
        assert (worker.denies(), denied(server)) == (False, set())
        control.deny(NEIGHBOURS[0], store=server)
        worker.poll()
        restart(server)
        server.clock.advance(1)
        worker.poll()
        assert denied(server) == {NEIGHBOURS[0]}

    def test_a_server_that_goes_back_to_a_snapshot_is_brought_up_to_date(self, server):
        control.deny(BANNED, store=server)
        places = INDEX.place, DENIALS.page_of(BANNED).place
        snapshot = [Raw(place, server.run(Raw(place))[0]) for place in places]
        server.clock.advance(1)
        control.undeny(BANNED, store=server)
        control.deny(NEIGHBOURS[0], store=server)
        worker = Worker(server)
        for record in snapshot:
            server.run(record)
        worker.poll()
        assert (worker.denies(), denied(server)) == (False, {NEIGHBOURS[0]})

    def test_a_worker_that_missed_a_lift_for_a_week_puts_nothing_back(self, server):
        control.deny(BANNED, store=server)
        worker = Worker(server)
        control.undeny(BANNED, store=server)
        server.clock.advance(8 * 86_400)
        worker.poll()
        assert (worker.denies(), denied(server)) == (False, set())


@contextmanager
def _two_memcached():
    with Memcached() as first, Memcached() as second:
        url = f"{first.url},127.0.0.1:{second.port}"
        yield url, [partial(each.ask, "flush_all") for each in (first, second)]


@contextmanager
def _redis_cluster():
    with cluster() as nodes:
        yield nodes[0].url, [node.client.flushall for node in nodes]


@pytest.mark.parametrize("servers", [_two_memcached, _redis_cluster])
def test_what_any_one_of_several_servers_loses_is_put_back(servers, monkeypatch):
    monkeypatch.setattr(poller._jobs, "later", lambda *_: None)
    with servers() as (url, losses), opened(url) as store, opened(url) as new:

        def poll(worker):
            for _ in DENIALS.pages:
                run_now(controls_of(worker).refresh(BLOCKING))

        addresses = {control.deny(f"192.0.2.{number}", store=new) for number in range(20)}
        poll(store)
        for lose in losses:
            lose()
            poll(store)
            assert denied(new) == addresses
        poll(new)
        assert all(map(controls_of(new).denies, addresses))
        monkeypatch.setattr(remote, "sleep", lambda _: None)
        new.clear()
        poll(store)
        assert (denied(new), controls_of(store).denies(BANNED)) == (set(), False)


def test_redis_is_frozen_restarted_and_cleared(tidegate_store):
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        operator, old = (stack.enter_context(opened(redis.url)) for _ in range(2))
        control.deny("192.0.2.0/24", store=operator)
        control.deny("198.51.100.0/24", store=operator)
        control.override("api", "alice", "9/hour", store=operator)
        app = site(old)
        assert status_for(app, "198.51.100.1") == 403
        control.undeny("198.51.100.0/24", store=operator)
        wait_until(lambda: status_for(app, "198.51.100.1") == 200, "the lift")

        with frozen(redis):
            new = open_store(redis.url, timeout=0.05)
            assert [status_for(site(new), at) for at in (BANNED, "198.51.100.1")] == [403, 200]
            assert Limiter("api", "1/hour", store=new).peek("alice").limit == 9
        new.close()

        redis.kill()
        redis.start()
        with opened(redis.url) as operator:
            wait_until(
                lambda: (
                    status_for(app, BANNED) == 403 and len(control.in_force(store=operator)) == 2
                ),
                "the controls to be put back",
            )
            operator.clear()
            wait_until(lambda: status_for(app, BANNED) == 200, "the reset")
            time.sleep(1.1)
            assert control.in_force(store=operator) == []
        with frozen(redis):
            new = open_store(redis.url, timeout=0.05)
            assert status_for(site(new), BANNED) == 200
        new.close()


RELEASED = """
import sys
from tidegate import Limiter, control
control.deny("192.0.2.0/24", "1h", store=sys.argv[1])
control.override("api", "alice", "9/hour", store=sys.argv[1])
Limiter("api", "1/hour", store=sys.argv[1]).hit("alice")
"""


def test_what_the_last_release_stored_is_obeyed_and_put_back():
    with RedisServer() as redis, opened(redis.url) as store, opened(redis.url) as new:
        run_released(RELEASED, redis.url, release=LATEST)
        assert ("api", "") in [(each.name, each.facts) for each in heartbeat.published(store)]
        assert status_for(site(store), BANNED) == 403
        redis.client.flushall()
        wait_until(lambda: len(control.in_force(store=store)) == 2, "the controls to be put back")
        wait_until(lambda: Limiter("api", "1/hour", store=new).peek("alice").limit == 9, "a poll")


@pytest.mark.parametrize(
    "junk",
    [
        b"nonsense",
        b"\xff\xfe\t\t",
        b"18x0000000000000\tkey\tvalue",
        b"9999999999999999\tkey",
        b"%(soon)d\tkey",
        b"%(soon)d\twatch x\t",
        b"%(soon)d\t10.0.0.0/8\t0a000000/999",
        b"%(soon)d\t10.0.0.0/8\tzz/8",
        b"%(soon)d\t" + b"0" * 32 + b"\tno tabs",
        b"%(soon)d\twatch x 1\t[[1]]",
    ],
)
def test_a_malformed_line_is_skipped_on_every_page(tidegate_store, junk):
    store = tidegate_store

    def damage(fields, now):
        line = junk.replace(b"%(soon)d", b"%d" % (now + 10**6 // 2))
        body = b"\n".join([line, read_mark(fields, PAGE)[1]])
        fields[PAGE] = mark(PAGE, now + 10**10, BLOCKED, body)

    control.deny(BANNED)
    control.override("api", "alice", "9/hour")
    for page in INDEX, USERS, *FOLLOWED.values(), BLOCKS.pages[0], REPORTS.pages[0]:
        store.run(Edit(page.place, damage))
    assert Limiter("api", "1/hour").hit("alice").limit == 9
    assert status_for(site(store), BANNED) == 403
    control.deny(NEIGHBOURS[0])
    assert [each.kind for each in control.in_force()] == ["deny", "deny", "override"]
    assert control._reported(store, "watch x") == []
    assert "api" in [each.name for each in heartbeat.published(store)]


class TestNames:
    def start(self, server, app, rule="100/minute"):
        worker = Worker(server)
        Limiter(rule, rule, store=worker.store)
        controls_of(worker.store).introduce_app(rule, app)
        worker.poll()
        return worker

    def test_two_apps_with_one_bare_rule_are_an_error_once_in_each_log(self, server, caplog):
        workers = [self.start(server, "shop"), self.start(server, "blog")]
        for worker in workers * 3:
            server.clock.advance(10)
            worker.poll()
        (message,) = heartbeat.clashes(server)
        assert "'blog' and 'shop' have the limit '100/minute'" in message
        assert "Rule('blog', RATE)" in message
        assert caplog.record_tuples == [("tidegate", logging.ERROR, message)] * 2
        server.clock.advance(300)
        workers[0].poll()
        assert heartbeat.clashes(server) == []

    def test_one_app_or_different_rules_are_none(self, server, caplog):
        for app, rule in [("shop", "100/minute")] * 2 + [("shop", "9/hour"), ("blog", "5/hour")]:
            self.start(server, app, rule)
        assert (heartbeat.clashes(server), caplog.text) == ([], "")

    def test_two_deploys_do_not_keep_overwriting_each_others_facts(self, server):
        workers = [Worker(server), Worker(server)]
        for worker, facts in zip(workers, ["old", "new"], strict=True):
            controls_of(worker.store).introduce("jobs", "rate", facts)
            worker.poll()
        for worker in workers[::-1] * 2:
            server.clock.advance(10)
            worker.poll()
            assert [one.facts for one in heartbeat.published(server) if one.name == "jobs"] == [
                "new"
            ]
