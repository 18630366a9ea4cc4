import asyncio
import logging
import math
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.processes import wait_until
from tests.support.redis import RedisServer
from tests.support.release import run_released
from tests.support.stores import FaultyStore, Raw, opened
from tidegate import (
    ConfigError,
    Limiter,
    LoginGuard,
    RateLimitExceeded,
    StoreError,
    observe,
    open_store,
)
from tidegate.algorithms.operations import Edit
from tidegate.algorithms.record import BLOCKED, expiry, mark, weight
from tidegate.failover import backlog
from tidegate.gate import Call, Gate, Settings, Source
from tidegate.login import guesses, normalize_username
from tidegate.runtime.io import BLOCKING, run_now
from tidegate.testing import FakeClock

HOME, CAFE = "192.0.2.1", "198.51.100.7"
HOUR, DAY = 3600, 86_400
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture
def clock():
    return FakeClock(idle=None)


@pytest.fixture
def store(clock):
    return open_store("memory://", clock=clock)


@pytest.fixture
def guard(store):
    return LoginGuard("login", store=store)


def login(guard, username="alice", address=HOME, right=False):
    """Return 0 if the password was looked at, or else the wait that was told."""
    try:
        with guard.attempt(username, address) as attempt:
            if right:
                attempt.succeeded()
    except RateLimitExceeded as refusal:
        return refusal.decision.retry_after
    return 0


def fail(guard, times, username="alice", address=HOME):
    assert [login(guard, username, address) for _ in range(times)] == [0] * times


def stranger(number):
    return f"203.0.{number // 256}.{number % 256}"


def user_record(guard, username="alice"):
    return guard.store.run(Raw(guard._keys.identify(username, None).user))[0]


class TestPair:
    def test_fifth_failure_blocks_for_exactly_an_hour(self, guard, clock):
        fail(guard, 5)
        assert login(guard, right=True) == HOUR
        clock.advance(HOUR - 0.001)
        assert login(guard) == 0.001
        clock.advance(0.001)
        fail(guard, 5)

    def test_other_users_and_addresses_are_not_blocked(self, guard):
        fail(guard, 5)
        assert login(guard, "bob") == login(guard, "alice", CAFE) == 0

    @pytest.mark.parametrize(("gap", "wait"), [(899.999, HOUR), (900, 0)])
    def test_failures_count_for_fifteen_minutes(self, guard, clock, gap, wait):
        fail(guard, 4)
        clock.advance(gap)
        fail(guard, 1)
        assert login(guard) == wait

    def test_success_clears_its_own_pair_only(self, guard):
        fail(guard, 4)
        fail(guard, 4, "victim")
        login(guard, right=True)
        fail(guard, 4)
        fail(guard, 1, "victim")
        assert login(guard, "victim") == HOUR

    def test_cancel_gives_the_guess_back_and_clears_nothing(self, guard):
        fail(guard, 4)
        for _ in range(200):
            with guard.attempt("alice", HOME) as attempt:
                attempt.cancel()
        assert guard.status("alice", HOME)[5:8] == (4, 4, 4)

    def test_an_error_in_the_verifier_is_a_failure(self, guard):
        with pytest.raises(KeyError), guard.attempt("alice", HOME):
            raise KeyError
        assert guard.status("alice").failures == 1

    @pytest.mark.parametrize("block", [None, "1min"])
    def test_the_log_binds_when_the_block_is_shorter(self, store, clock, block):
        guard = LoginGuard("login", block=block, store=store)
        fail(guard, 1)
        clock.advance(100)
        fail(guard, 4)
        assert login(guard) == 800
        clock.advance(800)
        assert [login(guard), login(guard)] == [0, 100]

    def test_blocks_grow_and_are_forgiven(self, store, clock):
        guard = LoginGuard("login", block=["1h", "6h", "1d"], store=store)
        for expected in HOUR, 6 * HOUR, DAY, DAY:
            fail(guard, 5)
            assert login(guard) == expected
            clock.advance(expected)
        clock.advance(DAY)
        fail(guard, 5)
        assert login(guard) == HOUR
        clock.advance(HOUR)
        login(guard, right=True)
        fail(guard, 5)
        assert login(guard) == HOUR

    def test_several_rates_catch_a_slow_guesser(self, store, clock):
        guard = LoginGuard("login", failures="5/15min; 8/day", store=store)
        fail(guard, 4)
        clock.advance(900)
        fail(guard, 4)
        assert login(guard) == DAY - 900

    def test_time_running_backwards_gives_no_guess(self, guard, clock):
        fail(guard, 4)
        clock.advance(-DAY)
        fail(guard, 1)
        assert login(guard) >= HOUR


class TestInFlight:
    @pytest.fixture
    def guard(self, store):
        return LoginGuard("login", store=store, max_wait=0.01)

    def test_the_right_twentieth_guess_is_refused_unseen(self, guard):
        with ExitStack() as wrong:
            for _ in range(19):
                with suppress(RateLimitExceeded):
                    wrong.enter_context(guard.attempt("alice", HOME))
            assert login(guard, right=True) == 1
            assert guard.status("alice").reason == "in flight"
        assert login(guard, right=True) == HOUR

    def test_parallel_correct_logins_lock_nobody_out(self, guard):
        attempts = [guard.attempt("alice", HOME).begin() for _ in range(5)]
        assert login(guard) == 1
        attempts[0].settle()
        for attempt in attempts[1:]:
            attempt.succeeded()
            attempt.settle()
        fail(guard, 5)

    def test_success_leaves_other_guesses_their_places(self, guard):
        for _ in range(4):
            guard.attempt("alice", HOME).begin()
        login(guard, right=True)
        assert [login(guard), login(guard)] == [0, 1]

    def test_a_killed_workers_guess_is_a_failure_that_starts_no_block(self, guard, clock):
        for _ in range(5):
            guard.attempt("alice", HOME).begin()
        clock.advance(60)
        assert login(guard) == 840
        assert guard.status("alice", HOME).reason == "failures"
        clock.advance(840)
        fail(guard, 5)

    @pytest.mark.parametrize(("right", "counted"), [(True, (0, 0, 0)), (False, (1, 1, 1))])
    def test_a_very_slow_verifier_is_counted_once(self, guard, clock, right, counted):
        with guard.attempt("alice", HOME) as attempt:
            clock.advance(120)
            login(guard, "bob", right=True)
            if right:
                attempt.succeeded()
        assert guard.status("alice", HOME)[5:8] == counted

    def test_ending_twice_counts_once_and_a_late_verdict_is_an_error(self, guard):
        attempt = guard.attempt("alice", HOME).begin()
        attempt.settle()
        attempt.settle()
        assert guard.status("alice").failures == 1
        with pytest.raises(RuntimeError, match="inside"):
            attempt.succeeded()
        with pytest.raises(RuntimeError, match="one login"):
            attempt.begin()

    async def test_a_client_who_hangs_up_has_still_guessed(self, guard):
        async def verify():
            async with guard.attempt("alice", HOME):
                await asyncio.Event().wait()

        task = asyncio.create_task(verify())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert (await guard.astatus("alice")).failures == 1


class TestLooserLayers:
    def test_an_address_spraying_usernames(self, guard):
        login(guard, "regular", right=True)
        for number in range(100):
            fail(guard, 1, f"user{number}")
        assert {login(guard, "next") for _ in range(60)} == {DAY}
        assert guard.status("next", HOME)[:3] == (False, "address", "failures")
        assert guard.status("next") == guard.status("nobody")
        assert not user_record(guard, "next")
        assert guard.status("regular", HOME)
        assert login(guard, "regular", right=True) == 0
        guard.reset_address(HOME)
        fail(guard, 1, "next")

    def test_strangers_cannot_lock_a_user_out_at_home(self, guard, clock):
        login(guard, right=True)
        clock.advance(30 * DAY - 1)
        for number in range(50):
            fail(guard, 1, address=stranger(number))
        assert login(guard, address=CAFE, right=True) == HOUR
        assert guard.status("alice", CAFE).layer == "account"
        fail(guard, 1)
        assert guard.status("alice", HOME)[5:8] == (1, 50, 0)
        clock.advance(1)
        assert login(guard) == HOUR - 1

    def test_a_remembered_address_still_has_five_guesses(self, guard):
        login(guard, right=True)
        fail(guard, 5)
        assert login(guard) == HOUR

    def test_successes_count_nowhere_and_clear_no_looser_layer(self, store):
        guard = LoginGuard("login", per_address="3/day", remember=None, store=store)
        fail(guard, 2)
        assert {login(guard, right=True) for _ in range(60)} == {0}
        assert guard.status("alice", HOME)[5:10] == (0, 2, 2, 0, False)

    @pytest.mark.parametrize(
        "proxy",
        [
            *("127.0.0.1", "::1", "10.1.2.3", "172.31.0.1", "192.168.0.9", "::ffff:10.0.0.1"),
            *("fd00::1", "fe80::1%eth0", "169.254.1.1", "unknown", "testclient", "", None),
            *("100.64.0.9", "172.70.1.1", "2606:4700::1", "35.191.3.4", "2600:2d00:1::/56"),
        ],
    )
    def test_a_possible_proxy_is_neither_remembered_nor_counted(self, store, proxy):
        guard = LoginGuard("login", per_address="1/day", per_account="2/hour", store=store)
        login(guard, address=proxy, right=True)
        fail(guard, 2, "bob", proxy)
        fail(guard, 2, "alice", proxy)
        assert login(guard, address=proxy) == HOUR

    @pytest.mark.parametrize("private", ["10.1.2.3", "127.0.0.1", "100.64.0.9", "fd00::1"])
    def test_a_private_address_that_is_known_to_be_a_clients_is_like_any_other(
        self, store, private
    ):
        guard = LoginGuard("login", per_address="3/day", per_account="2/hour", store=store)
        ticket = Gate(Source(), Settings(trusted_proxies=0)).enter(Call("POST", "/", private))
        client = ticket.client_ip.encode().decode()  # a copy will do
        login(guard, address=client, right=True)
        fail(guard, 2, address=CAFE)
        assert [login(guard, f"user{number}", client) for number in range(4)] == [0, 0, 0, DAY]
        assert guard.status("next", private).layer == "address"
        assert login(guard, address=client, right=True) == 0

    def test_the_wait_satisfies_every_layer(self, store, clock):
        guard = LoginGuard("login", per_address="5/day", store=store)
        fail(guard, 5)
        assert login(guard) == guard.status("alice", HOME).retry_after == DAY
        clock.advance(DAY)
        fail(guard, 1)

    def test_records_stay_bounded_and_keep_their_blocks(self, store):
        guard = LoginGuard("login", per_account=None, store=store)
        fail(guard, 5)
        for number in range(300):
            fail(guard, 1, address=stranger(number))
        assert guard.status("alice").failures == 5 + guesses.MOST_PAIRS - 1
        assert login(guard) == HOUR
        for number in range(100):
            login(guard, "bob", stranger(number), right=True)
        remembered = [guard.status("bob", stranger(number)).remembered for number in range(100)]
        assert remembered == [False] * 68 + [True] * 32

    def test_a_full_store_forgets_a_block_last_and_a_record_expires(self, guard, clock):
        fail(guard, 5)
        now = clock.time_ns() // 1000
        assert weight(user_record(guard), now) >= BLOCKED
        assert expiry(user_record(guard)) == now + HOUR * 10**6


class TestIdentity:
    @pytest.mark.parametrize(
        "spellings",
        [
            ("a@example.com", "A@example.com", "  a@example.com\t"),
            ("\u00e9ve", "E\u0301VE", "\u00a0\u00c9ve\u3000"),
            ("strasse", "STRA\u1e9eE", "\uff53tra\u00dfe"),
            ("alice", "a\u200bl\u200dice\ufeff", "\u2060" * 5000 + " Ali\xadce\U000e0041\u3164"),
            ("\u00e9ve", "e\u034f\u0301ve\ufe0f", "\u202e\u00e9v\0e"),
            ("tm", "\u2122", " " * 100_000 + "TM"),
            ("\ud800\0", "\ud800\0", "\ud800\0"),
            ("x" * 10**6, "X" * 10**6, "x" * 10**7),
            ("a" + "\u0301\u0316" * 10**6,) * 3,
        ],
        ids=lambda spellings: ascii(spellings[0][:8]),
    )
    def test_spellings_of_one_username(self, store, spellings):
        guard = LoginGuard("login", failures="2/15min", store=store)
        assert [login(guard, name) for name in spellings] == [0, 0, HOUR]

    @seeded
    @given(st.text(max_size=20))
    def test_padding_and_case_never_make_a_new_user(self, name):
        normal = normalize_username(name)
        assert normalize_username(f" {name}\n") == normalize_username(normal) == normal

    def test_the_app_can_replace_the_rule(self, store):
        guard = LoginGuard("login", normalize=str, store=store)
        fail(guard, 4)
        login(guard, "Alice", right=True)
        fail(guard, 1)
        assert login(guard) == HOUR

    @pytest.mark.parametrize(
        "spellings",
        [
            ("192.0.2.1", "192.0.2.1:4000", "::ffff:192.0.2.1"),
            ("2001:db8:0:1::1", "[2001:DB8:0:ff::2]:443", "2001:db8::/56"),
        ],
    )
    def test_addresses_are_grouped(self, store, spellings):
        guard = LoginGuard("login", failures="2/15min", store=store)
        assert [login(guard, address=address) for address in spellings] == [0, 0, HOUR]

    def test_a_refusal_is_reported_and_says_nothing_of_the_user(self, guard, caplog):
        login(guard, "alice", CAFE, right=True)
        seen = []
        stop = observe(seen.append)
        try:
            for name in "alice", "nobody":
                fail(guard, 5, name)
                login(guard, name)
            with caplog.at_level(logging.INFO, "tidegate"):
                wait_until(lambda: login(guard) and "refused" in caplog.text, "a line in the log")
        finally:
            stop()
        assert [decision.remaining for decision in seen[:6]] == [4, 3, 2, 1, 0, 0]
        assert list(map(repr, seen[:6])) == list(map(repr, seen[6:12]))
        assert not seen[5]
        assert f"'login' refused {HOME}" in caplog.text
        assert "alice" not in caplog.text

    def test_no_store_holds_a_username(self, guard, tmp_path):
        on_disk = LoginGuard("login", store=open_store(f"local://{tmp_path}"))
        for each in guard, on_disk:
            login(each, right=True)
            fail(each, 5, address=CAFE)
        on_disk.store.close()
        files = b"".join(path.read_bytes() for path in Path(tmp_path).rglob("*") if path.is_file())
        assert b"1!account" in files
        for secret in b"alice", CAFE.encode(), CAFE.encode().hex().encode():
            assert secret not in files
        assert "alice" not in repr(guard.store.records._tables)


@pytest.mark.parametrize(
    ("own", "victim"), [("Alice", "alice"), ("alice", "Alice"), ("ali\u200bce", "alice")]
)
@pytest.mark.parametrize("account", [None, str], ids=["by name", "by account"])
class TestTwoAccountsWithOneNormalName:
    def test_a_login_to_one_buys_no_guess_at_the_other(self, store, account, own, victim):
        guard, tried = LoginGuard("login", account=account, store=store), 0
        for _ in range(100):
            tried += [login(guard, victim) for _ in range(4)].count(0)
            login(guard, own, right=True)
        assert tried == 5

    def test_a_login_clears_its_own_failures(self, store, account, own, victim):
        guard = LoginGuard("login", account=account, store=store)
        fail(guard, 2, own)
        fail(guard, 1, victim)
        login(guard, own, right=True)
        assert guard.status(own, HOME).failures == 1

    def test_the_address_is_remembered_only_for_the_one(self, store, account, own, victim):
        guard = LoginGuard("login", account=account, per_account="2/hour", store=store)
        login(guard, own, right=True)
        fail(guard, 2, victim, CAFE)
        assert [login(guard, victim), login(guard, own, right=True)] == [HOUR, 0]

    @pytest.mark.parametrize("own_failures", [0, 1])
    def test_the_others_offences_stay(self, store, clock, account, own, victim, own_failures):
        guard = LoginGuard("login", account=account, block=["1h", "6h", "1d"], store=store)
        for expected in HOUR, 6 * HOUR, DAY:
            fail(guard, 5 - own_failures, victim)
            fail(guard, own_failures, own)
            assert login(guard, victim) == expected
            clock.advance(expected)
            login(guard, own, right=True)


class TestResetOfANamesake:
    @pytest.mark.parametrize("account", [None, {"Bob": "Bob"}.get, str])
    def test_a_reset_clears_every_spelling_that_shares_the_count(self, store, account):
        guard = LoginGuard("login", account=account, block=["1h", "6h"], store=store)
        fail(guard, 2, "Bob")
        fail(guard, 3, "bob")
        guard.block("BOB", "1d")
        guard.reset("Bob")
        assert not user_record(guard, "Bob")

    def test_names_that_normalize_keeps_apart_are_reset_apart(self, store):
        guard = LoginGuard("login", normalize=str.strip, store=store)
        fail(guard, 5, "alice")
        guard.reset("Alice")
        assert login(guard, "alice") == HOUR


class TestSupport:
    def test_status_and_reset_cover_every_address(self, guard, clock):
        login(guard, right=True)
        fail(guard, 5)
        clock.advance(600)
        fail(guard, 5, address=CAFE)
        status = guard.status(" Alice")
        assert status[:6] == (False, "pair", "blocked", HOUR, clock.time() + HOUR, 10)
        assert status.blocked_addresses == 2
        assert str(status).startswith("refused until 2027-01-15 09:10:00 UTC: blocked")
        guard.reset("alice", CAFE)
        assert guard.status("alice").retry_after == HOUR - 600
        guard.reset("ALICE")
        assert str(guard.status("alice")) == "allowed"
        assert guard.status("alice", HOME).remembered
        fail(guard, 5)

    def test_resetting_ones_own_account_does_not_clear_the_address(self, guard):
        fail(guard, 3, "victim")
        guard.reset("mallory", HOME)
        guard.reset("mallory")
        assert guard.status("victim", HOME)[5:8] == (3, 3, 3)

    def test_the_name_and_the_store_are_enough(self, store):
        app = LoginGuard("login", failures="2/day", block=None, per_address="3/week", store=store)
        operator = LoginGuard("login", store=store)
        fail(app, 2)
        assert operator.status("alice")[:4] == (False, "pair", "failures", DAY)
        fail(app, 1, "bob")
        assert operator.status("bob", HOME)[:4] == (False, "address", "failures", 7 * DAY)
        operator.reset("alice")
        operator.reset_address(HOME)
        fail(app, 2)

    def test_a_block_by_hand_holds_everywhere(self, guard):
        login(guard, right=True)
        guard.block("alice", "2h")
        guard.block("alice", "1min")
        guard.block("bob", "3h", CAFE)
        assert login(guard, right=True) == login(guard, address=CAFE) == 2 * HOUR
        assert guard.status("alice").layer == "user"
        assert [login(guard, "bob"), login(guard, "bob", CAFE)] == [0, 3 * HOUR]
        guard.reset("alice")
        fail(guard, 1)

    def test_a_mistyped_address_is_an_error(self, guard):
        with pytest.raises(ValueError, match="not an IP address"):
            guard.reset("alice", "192.0.2")


class TestStoreTrouble:
    @pytest.fixture
    def store(self, clock):
        return FaultyStore(clock)

    def test_an_outage_keeps_limiting_on_the_host(self, guard, store):
        store.fault = "down"
        fail(guard, 5)
        with pytest.raises(RateLimitExceeded) as refusal:
            guard.attempt("alice", HOME).begin()
        assert refusal.value.decision.degraded
        assert refusal.value.decision.retry_after == HOUR

    def test_a_guess_reserved_on_the_host_ends_there_and_in_the_store(self, guard, store):
        store.fault = "down"
        with guard.attempt("alice", HOME):
            store.fault = None
        assert guard.status("alice", HOME)[5:8] == (1, 1, 1)
        store.fault = "down"
        assert guard.status("alice", HOME)[5:8] == (1, 1, 1)

    @pytest.mark.parametrize("fault", ["down", "busy", "reply lost"])
    @pytest.mark.parametrize(("right", "counted"), [(True, (0, 4, 4)), (False, (5, 5, 5))])
    def test_a_verdict_reaches_the_store_once(self, guard, store, fault, right, counted):
        fail(guard, 4)
        with guard.attempt("alice", HOME) as attempt:
            if right:
                attempt.succeeded()
            store.fault = fault
        calls, store.fault = store.calls, None
        wait_until(lambda: store.calls >= calls + 2, "the retries")
        wait_until(lambda: guard.status("alice", HOME)[5:8] == counted, "the verdict")
        assert login(guard) == (0 if right else HOUR)

    @pytest.mark.parametrize("fault", ["down", "frozen", "reply lost"])
    def test_a_failure_in_an_outage_is_not_taken_back(self, guard, store, fault, monkeypatch):
        undoings = []
        monkeypatch.setattr(backlog.sender, "later", lambda _, job, *key: undoings.append(job))
        store.fault = fault
        fail(guard, 4)
        store.thaw(apply=False)
        for job in undoings.copy():
            run_now(job(BLOCKING))
        assert guard.status("alice", HOME)[5:8] == (4, 4, 4)

    def test_a_guess_whose_reply_was_lost_is_taken_back(self, guard, store):
        store.fault = "reply lost"
        login(guard, right=True)
        store.fault = None
        assert guard.status("alice", HOME)[5:8] == (0, 0, 0)

    @pytest.mark.parametrize("policy", ["local", "allow", "deny", "raise"])
    def test_a_busy_store_refuses_briefly(self, store, policy):
        store.fault = "busy"
        assert login(LoginGuard("login", store=store, on_outage=policy)) == 1

    def test_a_block_outlasts_the_store_and_a_reset_outlasts_the_next_outage(self, guard, store):
        fail(guard, 5)
        store.fault = "down"
        assert login(guard) == HOUR
        store.fault = None
        guard.reset("alice")
        store.fault = "down"
        fail(guard, 1)

    def test_staff_hear_that_a_change_did_not_reach_the_store(self, guard, store):
        store.fault = "down"
        with pytest.raises(StoreError, match="repeat it later"):
            guard.block("alice", "2h")
        assert login(guard) == 2 * HOUR
        with pytest.raises(StoreError, match="repeat it later"):
            guard.reset("alice")
        fail(guard, 1)

    @pytest.mark.parametrize("name", ["alice@example.com", "ali\u200bce"])
    @pytest.mark.parametrize("fault", ["down", "busy"])
    def test_a_name_with_an_alias_is_refused_like_any_other(self, store, name, fault):
        guard = LoginGuard("login", account=ACCOUNTS.get, store=store, on_outage="deny")
        store.fault = fault
        with pytest.raises(RateLimitExceeded) as refusal:
            guard.attempt(name, HOME).begin()
        assert refusal.value.decision.unavailable == (fault == "down")

    def test_the_other_policies(self, store):
        store.fault = "down"
        fail(LoginGuard("login", store=store, on_outage="allow"), 10)
        with pytest.raises(RateLimitExceeded) as refusal:
            LoginGuard("login", store=store, on_outage="deny").attempt("alice", HOME).begin()
        assert refusal.value.decision.unavailable
        with pytest.raises(StoreError):
            login(LoginGuard("login", store=store, on_outage="raise"))

    @seeded
    @given(st.binary(max_size=90), st.integers(0, 200))
    def test_a_damaged_record_raises_nothing(self, junk, kept):
        guard = LoginGuard("login", store=open_store("memory://"))
        login(guard, address=CAFE, right=True)
        fail(guard, 2)

        def damage(slots, now):
            for family, slot in slots.items():
                slots[family] = mark(family, now + 10**9, 1, slot[len(family) + 10 :][:kept] + junk)

        guard.store.run(Edit(guard._keys.identify("alice", None).user, damage))
        str(guard.status("alice"))
        login(guard)
        guard.reset("alice")
        fail(guard, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"failures": "5/fortnite"}, "failures: unknown period"),
        ({"failures": None}, "failures: a rate is text"),
        ({"per_account": "0/hour"}, "at least 1"),
        ({"per_address": "5/hour token-bucket"}, "sliding log"),
        ({"block": []}, "empty list"),
        ({"failures": "unlimited"}, "failures"),
        ({"account": "email"}, "function"),
        ({"max_wait": -1}, "max_wait"),
        ({"block": ["1h", "soon"]}, "cannot read block"),
        ({"remember": 0}, "remember"),
        ({"normalize": "lower"}, "function"),
        ({"ipv6_prefix": 0}, "ipv6_prefix"),
        ({"store": "cloudflare-kv+http://:0123456789abcdef@127.0.0.1:1"}, "Durable Objects"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ConfigError, match=message):
        LoginGuard("login", **options)


def test_bad_arguments(guard):
    with pytest.raises(TypeError, match="username"):
        guard.attempt(None, HOME)
    with pytest.raises(TypeError, match="address"):
        guard.attempt("alice", (HOME, 80))


class Model:
    """The rules said again, slowly, over a plain list of every failure."""

    def __init__(self):
        self.failures, self.cleared, self.blocked, self.logged_in = [], {}, {}, {}

    def login(self, now, user, address, right):
        pair = user, address
        known = self.logged_in.get(pair, -math.inf) > now - 200
        counted = [each for each in self.failures if not each[3]]
        mine = [t for t, *who, _ in self.failures[self.cleared.get(pair, 0) :] if (*who,) == pair]
        logs = [(mine, 2, 30)]
        if not known:
            logs.append(([t for t, u, _, _ in counted if u == user], 3, 50))
            logs.append(([t for t, _, a, _ in counted if a == address], 4, 90))
        free = [times[-limit] + period for times, limit, period in logs if len(times) >= limit]
        if wait := max(now, self.blocked.get(pair, 0), *free) - now:
            return wait
        if right:
            self.cleared[pair], self.logged_in[pair] = len(self.failures), now
        else:
            self.failures.append((now, user, address, known))
            if mine and mine[-1] > now - 30:
                self.blocked[pair] = now + 40
        return 0


@seeded
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 0, 1, 10, 30, 100]),
            st.sampled_from("abc"),
            st.sampled_from([HOME, CAFE]),
            st.sampled_from([False, False, False, True]),
        ),
        min_size=20,
        max_size=60,
    )
)
def test_agrees_with_a_model(events):
    clock, model = FakeClock(idle=None), Model()
    rates = {"failures": "2/30s", "per_account": "3/50s", "per_address": "4/90s"}
    store = open_store("memory://", clock=clock)
    guard = LoginGuard("login", block=40, remember=200, store=store, **rates)
    for gap, user, address, right in events:
        clock.advance(gap)
        expected = model.login(clock.time(), user, address, right)
        assert guard.status(user, address).retry_after == expected
        assert login(guard, user, address, right) == expected


@pytest.mark.parametrize("change", ["a guess is abandoned", "an address is forgotten"])
def test_the_wait_follows_what_time_changes(store, clock, change):
    guard = LoginGuard("login", per_account="1/hour", remember="1min", store=store)
    if change == "a guess is abandoned":
        guard.attempt("alice", CAFE).begin()
    else:
        login(guard, right=True)
        fail(guard, 1, address=CAFE)
    guard.block("alice", "2min")
    clock.advance(59.5)
    assert login(guard) == 60.5
    clock.advance(0.5)
    assert login(guard) == HOUR - 60


def test_a_limiter_of_the_same_name_shares_nothing_with_the_guard(store):
    guard = LoginGuard("login", per_address="2/day", store=store)
    limiter = Limiter("login", "2/day sliding-log", store=store)
    limiter.hit(HOME)
    limiter.block(HOME, "1h")
    fail(guard, 2)
    for key in (HOME, guard._keys.identify("alice", HOME).user[1]):
        limiter.reset(key)
    status = guard.status("alice", HOME)
    assert (status.layer, status.failures, status.address_failures) == ("address", 2, 2)
    assert limiter.hit(HOME).remaining == 1
    limiter.block(HOME, "1h")
    guard.reset_address(HOME)
    assert guard.status("alice", HOME)
    assert limiter.peek(HOME).retry_after == HOUR
    store.clock.advance(HOUR)
    assert limiter.peek(HOME).remaining == 1


@pytest.mark.parametrize("typed", ["192.0.2.0/24", "192.0.2.1/garbage", "2001:db8::/0", "::1/x"])
def test_staff_cannot_give_a_network_for_an_address(guard, typed):
    with pytest.raises(ValueError, match="not an IP address"):
        guard.reset_address(typed)
    with pytest.raises(ValueError, match="not an IP address"):
        guard.block("alice", "1h", typed)


@pytest.mark.parametrize("address", ["192.0.2.1/32", "2001:db8::1/128", "2001:db8::/64"])
def test_staff_can_give_what_an_attempt_was_given(guard, address):
    guard.block("alice", "1h", address)
    assert login(guard, address=address) == HOUR


class TestWaiting:
    def test_right_passwords_sent_at_once_all_pass(self, guard):
        inside, most = [], []
        gate = threading.Barrier(20)

        def log_in(number):
            gate.wait()
            with guard.attempt("alice", HOME) as attempt:
                inside.append(number)
                most.append(len(inside))
                time.sleep(0.02)
                inside.remove(number)
                attempt.succeeded()

        with ThreadPoolExecutor(20) as pool:
            list(pool.map(log_in, range(20)))
        assert len(most) == 20
        assert max(most) <= 5

    @pytest.mark.parametrize(("right", "verified"), [(True, 20), (False, 3)])
    @pytest.mark.parametrize("layer", ["failures", "per_account", "per_address"])
    async def test_tasks_wait_in_every_layer(self, store, layer, right, verified):
        guard = LoginGuard("login", remember=None, store=store, **{layer: "3/hour"})

        async def log_in():
            with suppress(RateLimitExceeded):
                async with guard.attempt("alice", HOME) as attempt:
                    await asyncio.sleep(0.002)
                    if right:
                        attempt.succeeded()
                    return True
            return False

        assert sum(await asyncio.gather(*[log_in() for _ in range(20)])) == verified
        assert guard.status("alice", HOME).failures == (0 if right else 3)

    async def test_a_sync_attempt_never_stalls_an_event_loop(self, store):
        guard = LoginGuard("login", failures="1/hour", max_wait="1h", store=store)
        with guard.attempt("alice", HOME):
            assert login(guard) == 1
        assert sys.exc_info() == (None, None, None)


ACCOUNTS = {"alice": "alice", "alice@example.com": "alice"}


class TestAccounts:
    @pytest.fixture
    def guard(self, store):
        return LoginGuard("login", account=ACCOUNTS.get, store=store)

    def test_every_name_shares_the_accounts_count(self, guard):
        fail(guard, 3)
        fail(guard, 2, "alice@example.com")
        assert login(guard) == login(guard, "alice@example.com") == HOUR
        assert guard.status("alice") == guard.status("alice@example.com")
        guard.reset("alice")
        assert login(guard, "alice@example.com", right=True) == 0
        guard.block("alice", "2h")
        assert login(guard, "alice@example.com", CAFE) == 2 * HOUR

    @pytest.mark.parametrize("name", ["alice@example.com", "nobody@example.com"])
    def test_spellings_do_not_tell_a_real_name_from_an_unknown_one(self, guard, name):
        fail(guard, 5, name)
        assert login(guard, f"{name.upper()}\u200b") == HOUR

    async def test_the_function_may_be_async(self, store):
        async def account(name):
            return ACCOUNTS.get(name)

        guard = LoginGuard("login", account=account, store=store)
        async with guard.attempt("alice@example.com", HOME) as attempt:
            assert attempt.account == "alice"
        assert (await guard.astatus("alice")).failures == 1

    def test_a_user_in_place_of_a_username_is_an_error(self, store):
        with pytest.raises(TypeError, match="account must return a username"):
            login(LoginGuard("login", account=lambda _: object(), store=store))

    def test_a_block_that_the_release_put_on_an_email_holds(self):
        with RedisServer() as server, opened(server.url) as store:
            code = "import sys, tidegate; tidegate.LoginGuard('login', store=sys.argv[1])"
            run_released(f"{code}.block('alice@example.com', '1d')", server.url)
            guard = LoginGuard("login", account=ACCOUNTS.get, store=store)
            assert login(guard, "alice@example.com") > HOUR
            guard.reset("alice@example.com")
            assert login(guard, "alice@example.com") == 0


def test_a_guard_can_be_pickled(tmp_path):
    guard = LoginGuard("login", failures="2/hour", store=f"local://{tmp_path}")
    fail(pickle.loads(pickle.dumps(guard)), 2)
    assert login(guard) > 0
