import asyncio
import os
import random
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.postgresql import PASSWORD, PgBouncer, PostgreSQL
from tests.support.processes import free_port, wait_until
from tests.support.stores import opened, tell, workers
from tidegate import Limiter, hit_all, open_store
from tidegate.algorithms.operations import Edit
from tidegate.algorithms.record import BLOCK, BLOCKED, mark
from tidegate.errors import ConfigError, StoreError
from tidegate.testing import FakeClock
from tidegate.testing.contract import StoreContract


@pytest.fixture(scope="module")
def server():
    with PostgreSQL() as running:
        yield running


@pytest.fixture(scope="module")
def bouncer(server):
    with PgBouncer(server) as running:
        yield running


@pytest.fixture
def table():
    return f"t{os.urandom(6).hex()}"


@pytest.fixture
def url(server, table):
    return f"{server.url}?table={table}"


class TestContract(StoreContract):
    @pytest.fixture
    def store_url(self, server):
        return server.url


class TestContractThroughPgBouncer(StoreContract):
    @pytest.fixture
    def store_url(self, bouncer):
        return bouncer.url


def rows_in(server, table):
    return server.sql(f"SELECT count(*) FROM {table}")[0][0]


@contextmanager
def locked(server, table):
    with psycopg.connect(server.url) as connection:
        connection.execute(f"SELECT FROM {table} FOR UPDATE")
        yield connection


def test_clocks_an_hour_apart_change_nothing(url):
    program = """
import sys, time
real = time.time_ns
time.time_ns = lambda: real() + int(sys.argv[2]) * 10**9
from tidegate import Limiter, open_store
limiter = Limiter("api", "5/hour", store=open_store(sys.argv[1], timeout=20), on_outage="raise")
print("ready", flush=True)
for _ in sys.stdin:
    print(int(bool(limiter.hit("k"))), flush=True)
"""
    with workers(1, program, url, 0) as honest, workers(1, program, url, 3600) as ahead:
        verdicts = [int(*tell(client)) for client in [honest, ahead] * 5]
    assert verdicts == [1] * 5 + [0] * 5


def test_the_time_is_read_after_the_lock(server, url, table):
    with opened(url) as store, ThreadPoolExecutor() as pool:
        limiter = Limiter("api", "5/day", store=store)
        assert limiter.hit("k")
        with locked(server, table) as holder:
            pending = pool.submit(store.run, Edit(("api", "k"), lambda slots, now: now))
            wait_until(lambda: server.sql("SELECT FROM pg_locks WHERE NOT granted"), "the wait")
            released = holder.execute("SELECT extract(epoch FROM clock_timestamp())").fetchone()[0]
        assert pending.result() >= released * 1_000_000


def test_many_stores_create_the_table_at_once(url):
    together = threading.Barrier(12)

    def start(_):
        with opened(url) as store:
            together.wait()
            return bool(Limiter("api", "5/day", store=store, on_outage="raise").hit("k"))

    with ThreadPoolExecutor(12) as pool:
        assert sum(pool.map(start, range(12))) == 5


def test_opposite_orders_do_not_deadlock(server, url):
    def race(seed):
        chance = random.Random(seed)
        with opened(url) as store:
            limiters = [Limiter(name, "100/day", store=store, on_outage="raise") for name in "abc"]
            orders = (chance.sample(limiters, 3) for _ in range(40))
            return sum(bool(hit_all(*((each, "k") for each in order))) for order in orders)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(race, range(4))) == 100
    assert "deadlock" not in server.output()


def test_a_row_that_stays_locked_is_busy_and_no_outage(server, url, table):
    with closing(open_store(url, timeout=0.5)) as store:
        limiter = Limiter("api", "5/day", store=store, on_outage="allow")
        wait_until(lambda: not limiter.peek("k").degraded, "a connection")
        assert limiter.hit("k")
        with locked(server, table):
            refusal = limiter.hit("k")
            assert (refusal.allowed, refusal.degraded) == (False, False)
            assert limiter.hit("other").remaining == limiter.peek("k").remaining == 4
        assert limiter.hit("k").remaining == 3


def test_a_stalled_client_loses_its_locks_and_tries_again(url):
    with closing(open_store(url, timeout=0.3)) as slow, opened(url) as store:
        limiter = Limiter("api", "5/day", store=store, on_outage="raise")
        wait_until(lambda: not Limiter("api", "5/day", store=slow).peek("k").degraded, "a start")
        seen = []

        def stall_until_overtaken(slots, now):
            seen.append(len(slots) or limiter.hit("k").remaining)
            slots[BLOCK] = mark(BLOCK, now + 60_000_000, BLOCKED)

        slow.run(Edit(("api", "k"), stall_until_overtaken))
        assert seen == [4, 1]
        assert not limiter.peek("k")


def test_the_applications_rollback_undoes_nothing(server, url):
    with opened(url) as store, psycopg.connect(server.url) as application:
        limiter = Limiter("login", "3/day", store=store)
        verdicts = []
        for _ in range(4):
            with application.transaction(force_rollback=True):
                verdicts.append(bool(limiter.hit("k")))
    assert verdicts == [True, True, True, False]


async def test_expired_rows_are_swept_as_new_ones_come(server, url, table):
    clock = FakeClock(1_800_000_000)
    with opened(url, clock) as store:
        monthly, brief = Limiter("a", "1/30days", store=store), Limiter("b", "1/s", store=store)
        assert await monthly.ahit("k")
        for second in range(40):
            assert all(await asyncio.gather(*(brief.ahit(f"{second} {n}") for n in range(150))))
            clock.advance(2)
        assert rows_in(server, table) < 600
        assert not await monthly.apeek("k")


def test_a_refusal_leaves_no_row(server, url, table):
    with opened(url) as store:
        assert not Limiter("api", "0/day", store=store, on_outage="raise").hit("k")
    assert rows_in(server, table) == 0


def test_clear_forgets_only_this_table(server, url):
    with opened(url) as store, opened(f"{url}_other") as neighbour:
        ours, theirs = (Limiter("api", "1/day", store=each) for each in (store, neighbour))
        assert ours.hit("k") and theirs.hit("k")
        store.clear()
        assert ours.hit("k") and not theirs.hit("k")


def test_a_dropped_table_is_made_again(server, url, table):
    with opened(url) as store:
        limiter = Limiter("api", "5/day", store=store, on_outage="raise")
        assert limiter.hit("k")
        server.sql(f"DROP TABLE {table}")
        assert limiter.hit("k").remaining == 4


def test_a_role_with_few_rights_and_one_connection(server, url, table):
    server.sql("CREATE ROLE humble LOGIN PASSWORD 'p@ss/?#' CONNECTION LIMIT 1")
    server.sql("ALTER ROLE humble SET default_transaction_isolation = 'serializable'")
    with opened(url.replace(f"tide:{PASSWORD}", "humble:p%40ss%2F%3F%23")) as store:
        limiter = Limiter("api", "5/day", store=store, on_outage="raise")
        with pytest.raises(StoreError, match="permission denied"):
            limiter.hit("k")
        with opened(url) as owner:
            owner.clear()
        server.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO humble")
        wait_until(lambda: not Limiter("api", "5/day", store=store).peek("k").degraded, "a probe")
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(limiter.hit, map(str, range(100))))
    # Asking again and again for a connection that is refused would flood the server and its log.
    assert server.output().count("too many connections") < 10


def test_the_pool_is_bounded_across_threads_and_loops(server, url):
    with opened(f"{url}&pool_size=2&application_name=bounded") as store:
        limiter = Limiter("api", "5/day", store=store, on_outage="raise")
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda key: asyncio.run(limiter.ahit(str(key))), range(80)))
        connections = "SELECT FROM pg_stat_activity WHERE application_name = 'bounded'"
        assert 1 <= len(server.sql(connections)) <= 2
    wait_until(lambda: not server.sql(connections), "the connections to close")


def test_a_schema_a_unix_socket_and_a_second_host(server):
    server.sql("CREATE SCHEMA own")
    hosts = f"127.0.0.1:{free_port()},{quote(str(server.directory), safe='')}:{server.port}"
    with opened(f"postgres://tide:{PASSWORD}@{hosts}/postgres?table=own.Order") as store:
        assert Limiter("api", "5/day", store=store, on_outage="raise").hit("k")
    assert rows_in(server, 'own."order"') == 1


def test_a_wrong_password_is_named_and_not_shown(server):
    with (
        opened(server.url.replace(PASSWORD, "hunter2")) as store,
        pytest.raises(StoreError, match="password authentication failed") as raised,
    ):
        Limiter("api", "5/day", store=store, on_outage="raise").hit("k")
    assert "hunter2" not in f"{raised.value} {store!r}"


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("u:a@hunter2@db/app", "percent-encoded"),
        ("u:hunter2/x@db/app", "percent-encoded"),
        ("u:a/b?hunter2@db/app", "percent-encoded"),
        ("u:a@b?hunter2=c@db/app", "percent-encoded"),
        ("u:hunter2%zz@db/app", "percent-encoded"),
        ("u:hunter2/app", "malformed"),
        ("u:hunter2@db/app?tabel=x", "no option 'tabel'"),
        ("db/app&password=hunter2", "out of place"),
        ("db/app;password=hunter2", "out of place"),
        ("db/app?sslmode=require?password=hunter2", "out of place"),
        ("db/app?password=a&hunter2", "write & as %26"),
        ("db/app?ssl=require", "sslmode="),
        ("db/app?sslmode=required", "one of disable, allow, prefer, require,"),
        ("db/app?table=x;y", "letters, digits and underscores"),
        ("db/app?pool_size=0", "from 1 to 99"),
    ],
)
def test_bad_urls(rest, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        open_store(f"postgresql://{rest}")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([*"a1:[],/?=&%.@ \n\0é\ud800", "table", "host", "%ff"])))
def test_any_url_opens_or_is_a_config_error(pieces):
    with suppress(ConfigError):
        assert open_store("postgresql://" + "".join(pieces)).remote
