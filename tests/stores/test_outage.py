"""The outage policies, on a server whose faults the test controls."""

import subprocess
import sys
from functools import partial

import pytest

from tests.support.processes import free_port
from tests.support.redis import RedisServer
from tests.support.stores import FaultyStore, opened
from tidegate import ConcurrencyLimiter, Limiter, LoginGuard, hit_all, open_store
from tidegate.algorithms import leases
from tidegate.algorithms.corrections import Charge
from tidegate.algorithms.operations import Amend, Edit
from tidegate.errors import StoreError
from tidegate.failover import fallback
from tidegate.failover.backlog import backlog_for
from tidegate.rates.parsing import ALGORITHMS
from tidegate.testing import FakeClock


@pytest.fixture
def store():
    return FaultyStore(FakeClock())


@pytest.fixture
def dead_url():
    return f"redis://:s3cret@127.0.0.1:{free_port()}"


def passes(limiter, key, hits=5):
    return sum(bool(limiter.hit(key)) for _ in range(hits))


@pytest.mark.parametrize(("policy", "admitted"), [("local", 2), ("allow", 6), ("deny", 0)])
async def test_each_policy(dead_url, policy, admitted, caplog):
    limiter = Limiter("api", "2/min", store=open_store(dead_url), on_outage=policy)
    decisions = [limiter.hit("k") for _ in range(3)] + [await limiter.ahit("k") for _ in range(3)]
    assert sum(map(bool, decisions)) == admitted
    decisions.append(limiter.peek("k"))
    assert decisions[-1].allowed == (policy == "allow")
    assert {(d.degraded, d.unavailable) for d in decisions} == {(True, policy == "deny")}
    assert len(caplog.records) == 1
    assert "refused" in caplog.text and "s3cret" not in caplog.text


def test_raise(dead_url):
    limiter = Limiter("api", "2/min", store=open_store(dead_url), on_outage="raise")
    for call in (limiter.hit, limiter.peek, limiter.reset):
        with pytest.raises(StoreError, match="failed"):
            call("k")


@pytest.mark.parametrize("policy", ["local", "allow", "deny", "raise"])
def test_a_busy_store_refuses_under_every_policy(store, policy):
    store.fault = "busy"
    limiter = Limiter("api", "2/min", store=store, on_outage=policy)
    for decision in (limiter.hit("k"), limiter.peek("k")):
        assert (decision.allowed, decision.degraded, decision.retry_after) == (False, False, 0.05)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_refused_client_stays_refused_for_its_wait(store, algorithm):
    limiter = Limiter("api", "2/hour", algorithm=algorithm, store=store)
    passes(limiter, "k")
    wait = limiter.hit("k").retry_after
    store.clock.advance(60)
    store.fault = "down"
    refusal = limiter.hit("k")
    assert (refusal.degraded, refusal.retry_after) == (True, wait - 60)
    store.clock.advance(wait - 60)
    assert limiter.hit("k")


def test_a_blocked_client_stays_blocked(store):
    limiter = Limiter("api", "1/s", block="1h", store=store)
    passes(limiter, "by refusal")
    limiter.block("by hand", "1h")
    Limiter("api", "1/s", store=store.server).block("by another host", "1h")
    limiter.peek("by another host")
    store.clock.advance(600)
    store.fault = "down"
    for key in ("by refusal", "by hand", "by another host"):
        assert limiter.hit(key).retry_after == 3000


def test_a_penalty_does_not_free_a_client_that_was_refused_a_dear_hit(store):
    limiter = Limiter("api", "10/day", store=store)
    assert limiter.hit("k", 6) and not limiter.hit("k", 6)
    limiter.adjust("k", 1)
    store.fault = "down"
    assert limiter.peek("k").remaining == 3


@pytest.mark.parametrize("blocked", [True, False])
def test_a_peek_updates_what_was_last_seen(store, blocked):
    limiter, elsewhere = (Limiter("api", "1/hour", store=each) for each in (store, store.server))
    passes(limiter, "k")
    elsewhere.block("k", "1d") if blocked else elsewhere.reset("k")
    limiter.peek("k")
    store.fault = "down"
    store.clock.advance(2)
    assert limiter.hit("k").retry_after == (86398 if blocked else 0)


def test_a_client_that_was_never_refused_gets_only_what_it_had_left(store):
    limiter = Limiter("api", "5/day", store=store)
    admitted = passes(limiter, "k", 4)
    for fault in ("down", None) * 3:
        store.fault = fault
        admitted += passes(limiter, "k", 9)
    assert admitted == 5


def test_what_is_carried_over_allows_for_this_hosts_clock(tidegate_clock):
    with RedisServer() as server, opened(server.url) as store:
        tidegate_clock.advance(server.client.time()[0] - 3600 - tidegate_clock.time())
        limiter = Limiter("api", "2/10min sliding-log", store=store)
        passes(limiter, "spent")
        limiter.block("blocked", "10min")
        limiter.hit("blocked")
        for key in ("spent", "blocked"):
            store.known.distrust([("api", key)])
        server.kill()
        for key in ("spent", "blocked"):
            refusal = limiter.hit(key)
            assert refusal.degraded and 540 < refusal.retry_after <= 600


def test_workers_share_their_counts_and_their_refusals():
    with RedisServer() as server, opened(server.url) as first, opened(server.url) as second:
        one, other = (Limiter("api", "2/hour", store=store) for store in (first, second))
        passes(one, "spent")
        server.kill()
        assert passes(one, "k", 1) + passes(other, "k") == 2
        assert not other.hit("spent")


def test_a_guess_that_began_before_an_outage_erases_no_other_workers_failures():
    with RedisServer() as server, opened(server.url) as first, opened(server.url) as second:
        one, other = (LoginGuard("login", store=store) for store in (first, second))
        with one.attempt("alice", "192.0.2.1"):
            server.kill()
            for _ in range(3):
                with other.attempt("alice", "192.0.2.1"):
                    pass
        status = other.status("alice", "192.0.2.1")
        assert (status.failures, status.account_failures, status.address_failures) == (4, 4, 4)


def test_a_later_releases_record_leaves_the_policy_working_for_every_key():
    with RedisServer() as server, opened(server.url) as store:
        limiter = Limiter("api", "2/hour", store=store)
        server.client.set(store.name_of("api", "newer"), b"2 from a later release")
        with pytest.raises(StoreError, match="format 2"):
            limiter.reset("newer")
        assert passes(limiter, "newer") == 2
        server.kill()
        assert passes(limiter, "k") == 2


def test_a_host_whose_clock_is_ahead_keeps_its_counts_through_sweeps(tidegate_clock):
    with RedisServer() as server, opened(server.url) as store:
        tidegate_clock.advance(server.client.time()[0] + 7200 - tidegate_clock.time())
        limiter = Limiter("api", "2/hour", store=store)
        limiter.hit("first")
        server.kill()
        assert passes(limiter, "k") == 2
        for number in range(1000):
            limiter.hit(str(number))
        assert not limiter.hit("k")


def test_stores_and_prefixes_count_apart(dead_url):
    urls = [dead_url, f"{dead_url}/1", f"{dead_url}?prefix=b:"]
    for store in (None, *map(open_store, urls)):
        assert passes(Limiter("api", "2/hour", store=store), "k") == 2


def test_hit_all_stays_all_or_nothing(store):
    user, site = Limiter("user", "1/min", store=store), Limiter("site", "5/min", store=store)
    store.fault = "down"
    assert [bool(hit_all((site, ""), (user, "k"))) for _ in range(3)] == [True, False, False]
    assert site.peek("").remaining == 4


def test_a_refund_goes_where_the_charge_went(store):
    limiter = Limiter("api", "5/hour", store=store)
    on_server = limiter.hit("k", 2)
    store.fault = "down"
    on_host = limiter.hit("k", 3)
    limiter.refund(on_server)
    assert limiter.peek("k").remaining == 2
    store.fault = None
    assert limiter.peek("k").remaining == 2
    limiter.refund(on_host)
    assert limiter.peek("k").remaining == 5
    store.fault = "down"
    assert limiter.peek("k").remaining == 5


@pytest.mark.parametrize("policy", ["local", "allow", "deny"])
def test_block_and_reset_say_that_they_missed_the_server(store, policy):
    limiter = Limiter("api", "5/hour", store=store, on_outage=policy)
    store.fault = "down"
    with pytest.raises(StoreError, match="the block may not have reached"):
        limiter.block("k", "1h")
    assert limiter.hit("k").allowed == (policy == "allow")
    with pytest.raises(StoreError, match="the reset may not have reached"):
        limiter.reset("k")
    assert limiter.hit("k").allowed == (policy != "deny")


@pytest.mark.parametrize(("policy", "left"), [("local", 2), ("allow", 5), ("deny", 0)])
def test_adjust_does_not_fail_a_request(store, policy, left):
    limiter = Limiter("api", "5/hour", store=store, on_outage=policy)
    store.fault = "down"
    limiter.adjust("k", 3)
    assert limiter.peek("k").remaining == left


@pytest.mark.parametrize("where", ["here", "on another host"])
def test_a_lifted_block_does_not_return_with_the_next_outage(store, where):
    limiter = Limiter("api", "5/hour", store=store)
    limiter.block("k", "30d")
    store.fault = "down"
    assert not limiter.hit("k")
    store.fault = None
    store.clock.advance(0 if where == "here" else 11)
    Limiter("api", "5/hour", store=store if where == "here" else store.server).reset("k")
    assert limiter.hit("k")
    store.fault = "down"
    assert limiter.hit("k")


def test_a_reset_from_another_process_lifts_a_block_that_began_in_an_outage():
    with RedisServer() as server, opened(server.url) as worker, opened(server.url) as shell:
        limiter = Limiter("api", "2/hour", block="1d", store=worker)
        server.kill()
        assert passes(limiter, "k") == 2
        server.start()
        Limiter("api", "2/hour", store=shell).reset("k")
        server.kill()
        assert passes(limiter, "k") == 2


@pytest.mark.parametrize(("later", "free"), [(0.5, 0), (1, 2)])
def test_slots_held_elsewhere_count_only_for_the_refusals_wait(store, later, free):
    limiter = ConcurrencyLimiter("exports", 3, store=store)
    others = partial(leases.renew, [b"token-01", b"token-02"], 30_000_000)
    store.server.run(Edit(("exports", "k"), others))
    with limiter.slot("k"):
        assert not limiter.acquire("k")
        store.clock.advance(later)
        store.fault = "down"
        slots = [limiter.acquire("k") for _ in range(3)]
        assert sum(map(bool, slots)) == free
        store.fault = None
        for slot in slots:
            slot.release()


def test_without_a_writable_directory_each_process_still_counts(dead_url, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    unwritable = open_store(f"local://{tmp_path}/file/store")
    monkeypatch.setattr(fallback, "stand_ins", [("", unwritable)])
    assert passes(Limiter("api", "2/hour", store=open_store(dead_url)), "k") == 2


def test_without_lmdb_each_process_still_counts(dead_url):
    program = """
import sys
sys.modules["lmdb"] = None
from tidegate import Limiter
limiter = Limiter("api", "2/hour", store=sys.argv[1])
sys.exit(sum(bool(limiter.hit("k")) for _ in range(5)))
"""
    done = subprocess.run([sys.executable, "-c", program, dead_url], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.count("lmdb") == 1


def test_a_missing_extra_is_named():
    program = "import sys, tidegate; sys.modules['redis'] = None; tidegate.open_store('redis://')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "tidegate[redis]" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("stricter", ["the host's", "the server's"])
def test_an_outage_keeps_the_stricter_of_two_counts(store, algorithm, stricter):
    limiter = Limiter("api", "9/day", algorithm=algorithm, store=store)
    backlog_for(store).fallback.run(Amend([Charge(limiter.plans.own, "k", 5)]))
    limiter.hit("k", 2 if stricter == "the host's" else 7)
    store.fault = "down"
    expected = Limiter("api", "9/day", algorithm=algorithm, store=store.server)
    expected.hit("alike", 5 if stricter == "the host's" else 7)
    found, alike = limiter.peek("k"), expected.peek("alike")
    assert (found.remaining, found.reset_after) == (alike.remaining, alike.reset_after)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("pair", [("deny", "local"), ("local", "allow"), ("raise", "deny")])
def test_hit_all_applies_the_strictest_policy(store, pair, order):
    hits = [(Limiter(policy, "1/day", store=store, on_outage=policy), "k") for policy in pair]
    store.fault = "down"
    if pair[0] == "raise":
        with pytest.raises(StoreError):
            hit_all(*hits[::order])
    else:
        allowed = [hit_all(*hits[::order]).allowed for _ in range(2)]
        assert allowed == [pair[0] == "local", False]
