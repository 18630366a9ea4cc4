"""MySQL and SQLite. What their shared driver does for every dialect is in test_postgresql.py."""

import asyncio
import os
import random
import sqlite3
import subprocess
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote

import certifi
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stores import test_connections as on_any_server
from tests.stores.test_postgresql import block
from tests.support.host import start
from tests.support.incident import handle_an_incident
from tests.support.mysql import MySQL
from tests.support.postgresql import PASSWORD
from tests.support.processes import program, wait_until
from tests.support.stores import opened, tell, uncontrolled
from tidegate import ConfigError, Limiter, StoreError, hit_all, open_store
from tidegate.algorithms.operations import Edit
from tidegate.testing.contract import StoreContract

# The parent leaves, as a daemon's does. It deletes SQLite's log unless it sees the child's lock.
DAEMON = """
import os, sys
from tidegate import Limiter, open_store
api = Limiter("api", "5/day", store=open_store(sys.argv[1], timeout=20), on_outage="raise")
api.hit("k")
heard, tell = os.pipe()
if os.fork():
    os.read(heard, 1)
    api.store.close()
    print("closed")
else:
    api.hit("k")
    os.write(tell, b"1")
    input()
    print(api.hit("k").remaining)
"""


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """It has its key in the same file."""
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    names = ["-addext", "subjectAltName=DNS:localhost", "-keyout", path, "-out", path]
    subprocess.run([program("openssl"), *request.split(), *names], check=True, capture_output=True)
    return path


@pytest.fixture(scope="module")
def mysql(certificate):
    with MySQL(ssl_cert=certificate, ssl_key=certificate, ssl_ca=certificate) as running:
        yield running


class Table:
    """A new table on MySQL, or a new file of SQLite's."""

    def __init__(self, server, directory):
        self.server, self.path = server, directory / "app.db.tidegate"
        self.name = f"t{os.urandom(6).hex()}" if server else "tidegate"
        self.url = f"sqlite:///{directory}/app.db"
        if server:
            self.url = f"{server.url}?ssl_mode=disabled&table={self.name}"

    @contextmanager
    def transaction(self, *statements):
        cursor = (
            self.server.connect()
            if self.server
            else sqlite3.connect(self.path, timeout=20).cursor()
        )
        with closing(cursor.connection):
            for statement in statements:
                cursor.execute(statement.format(self.name))
            yield cursor
            cursor.connection.commit()

    def sql(self, statement):
        with self.transaction(statement) as cursor:
            return list(cursor.fetchall())


@pytest.fixture(params=["mysql", "sqlite"])
def table(request, tmp_path):
    return Table(request.getfixturevalue("mysql") if request.param == "mysql" else None, tmp_path)


only_mysql = pytest.mark.parametrize("table", ["mysql"], indirect=True)
only_sqlite = pytest.mark.parametrize("table", ["sqlite"], indirect=True)


def strict(store, rate="5/day"):
    return Limiter("api", rate, store=store, on_outage="raise")


@contextmanager
def hurried(url, timeout=0.4):
    """Yield a limiter with a short deadline, once its table is there."""
    with opened(url) as store:
        store.clear()
    with closing(open_store(url, timeout=timeout)) as store:
        yield on_any_server.warmed(Limiter("api", "5/day", store=uncontrolled(store)))


class TestMySQL(StoreContract):
    @pytest.fixture
    def store_url(self, mysql):
        return f"{mysql.url}?ssl_mode=disabled"


class TestSQLite(StoreContract):
    @pytest.fixture
    def store_url(self, tmp_path_factory):
        return f"sqlite:///{tmp_path_factory.getbasetemp()}/contract"


def test_four_processes_admit_exactly_the_limit(table):
    on_any_server.test_four_processes_admit_exactly_the_limit(table, "race")


def test_the_commands(table):
    handle_an_incident(table.url)


def test_many_stores_create_the_table_at_once_and_lock_in_any_order(table):
    together = threading.Barrier(8)

    def race(seed):
        chance = random.Random(seed)
        with opened(table.url) as store:
            limiters = [Limiter(name, "50/day", store=store, on_outage="raise") for name in "abc"]
            orders = [chance.sample(limiters, 3) for _ in range(10)]
            together.wait()
            return sum(bool(hit_all(*((each, "k") for each in order))) for order in orders)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(race, range(8))) == 50


async def test_expired_rows_are_swept_as_new_ones_come(table, monkeypatch):
    monkeypatch.setattr("tidegate.stores.sql._SWEEP_ROWS", 200)
    monkeypatch.setattr("tidegate.stores.driver._NEW_KEYS_A_SWEEP", 25)
    with opened(table.url) as store:
        monthly, brief = Limiter("a", "1/30days", store=store), Limiter("b", "1/s", store=store)
        assert await monthly.ahit("k")
        for minute in range(20):
            assert all(await asyncio.gather(*(brief.ahit(f"{minute} {n}") for n in range(50))))
            table.sql("UPDATE {} SET expires = expires - 60000000")
        assert table.sql("SELECT count(*) FROM {}")[0][0] < 250
        assert not await monthly.apeek("k")


def test_clear_and_a_dropped_table_both_start_afresh(table):
    with opened(table.url) as store:
        limiter = strict(uncontrolled(store))
        for forget in (store.clear, lambda: table.sql("DROP TABLE {}"), store.clear):
            assert limiter.hit("k").remaining == 4
            forget()


def test_a_locked_table_is_an_outage(table, caplog):
    with hurried(table.url) as limiter:
        with table.transaction("LOCK TABLES {} WRITE" if table.server else "BEGIN IMMEDIATE"):
            decision = limiter.hit("k")
        assert (decision.allowed, decision.degraded) == (True, True)
        assert "is locked, or the server is slow for every key" in caplog.text


@only_mysql
def test_a_locked_row_holds_up_no_other_and_no_sweep(table):
    with hurried(table.url, timeout=1) as limiter:
        key = limiter.store.digest(("api", "k"))
        assert limiter.hit("k") and limiter.hit("expired")
        table.sql("UPDATE {} SET expires = 0")
        with table.transaction(f"SELECT 1 FROM {{}} WHERE `key` = x'{key.hex()}' FOR UPDATE"):
            with limiter.store.connected() as driver:
                assert driver.transact([key], None) is False
                driver.sweep(), driver.sweep()
            assert table.sql("SELECT `key` FROM {}") == [(key,)]
        assert limiter.hit("k").remaining == 3


@only_mysql
def test_the_time_is_read_after_the_lock(table):
    waiting = "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'SELECT 1 FROM `%'"
    with opened(table.url) as store, ThreadPoolExecutor() as pool:
        assert strict(uncontrolled(store)).hit("k")
        with table.transaction("SELECT 1 FROM {} FOR UPDATE") as holder:
            pending = pool.submit(store.run, Edit(("api", "k"), block))
            wait_until(lambda: table.sql(waiting), "the wait")
            holder.execute("SELECT UNIX_TIMESTAMP(NOW(6))")
        assert pending.result() >= holder.fetchone()[0] * 1_000_000


@only_mysql
def test_a_stalled_client_loses_its_locks_and_tries_again(table):
    with hurried(table.url, timeout=0.5) as slow, opened(table.url) as store:
        limiter, seen = strict(store), []

        def stall_until_overtaken(fields, now):
            if fields:
                seen.append(seen[-1] if seen else limiter.hit("k").remaining)
            block(fields, now)

        assert limiter.hit("k")
        slow.store.run(Edit(("api", "k"), stall_until_overtaken))
        assert seen == [3, 3]
        assert not limiter.peek("k")


class TestConnectionsToMySQL:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        with MySQL() as running:
            yield running

    @pytest.mark.parametrize("failure", ["kill", "freeze"])
    def test_an_outage(self, server, failure, caplog):
        test = on_any_server.test_limits_hold_through_an_outage_under_traffic
        test(server, os.urandom(6).hex(), failure, caplog)

    def test_a_frozen_server_costs_one_deadline(self, server):
        test = on_any_server.test_a_frozen_server_costs_one_deadline
        test(server, "frozen", lambda each: each.hit("k"), True, "no reply within 0.1 s", None)

    def test_a_write_whose_reply_is_lost_is_not_sent_again(self, server):
        test = on_any_server.test_a_write_whose_reply_is_lost_is_not_sent_again
        test(server, "lost", lambda each: each.hit("k"))

    def test_a_fork(self, server):
        on_any_server.test_a_forked_child_leaves_the_parents_connections_alone(server, "fork")


@only_mysql
def test_the_servers_own_settings_do_not_apply(table):
    odd = {"sql_mode": "'ORACLE,EMPTY_STRING_IS_NULL'", "completion_type": 2, "sql_safe_updates": 1}
    with table.transaction(*(f"SET GLOBAL {name} = {odd[name]}" for name in odd)) as admin:
        try:
            with opened(table.url) as store:
                assert [strict(store).hit("k").remaining for _ in range(2)] == [4, 3]
                store.clear()
        finally:
            for name in odd:
                admin.execute(f"SET GLOBAL {name} = DEFAULT")


@only_mysql
def test_a_login_that_outlasts_its_callers_serves_a_later_one(table, monkeypatch):
    monkeypatch.setattr("tidegate.stores.remote._SHORTEST_TO_CONNECT", 30)
    logins, may_log_in = [], threading.Event()

    def slowly():
        logins.append(may_log_in.wait(30))
        return PASSWORD

    with closing(open_store(table.url, timeout=0.01, credentials=slowly)) as store:
        store.breaker.cause = "an outage"
        for _ in range(2):
            with pytest.raises(StoreError, match="while connecting"):
                store.erase()
        may_log_in.set()
        store.breaker.cause = ""
        store.erase()
    assert logins == [True]


def test_a_connection_that_the_server_closed_is_not_noticed(mysql):
    mysql.sql(f"CREATE USER cut IDENTIFIED BY '{PASSWORD}'", "GRANT ALL ON app.* TO cut")
    its = "SELECT 1 FROM information_schema.processlist WHERE user = 'cut'"
    with opened(mysql.url.replace("tide:", "cut:") + "?table=cut") as store:
        limiter = strict(uncontrolled(store))
        assert limiter.hit("k")
        mysql.sql("KILL USER cut")
        wait_until(lambda: not mysql.sql(its), "the connection to end")
        assert limiter.hit("k").remaining == 3


def test_a_user_who_may_not_create_the_table_is_told_what_to_create(mysql):
    password = "pä@ss/?#%"
    mysql.sql(f"CREATE USER humble IDENTIFIED BY '{password}'", "GRANT SELECT ON app.* TO humble")
    url = f"mysql://humble@127.0.0.1:{mysql.port}/app?table=Order"
    with (
        closing(open_store(url, timeout=30, credentials=lambda: password)) as store,
        pytest.raises(StoreError, match="CREATE command denied") as raised,
    ):
        strict(store).hit("k")
    mysql.sql(str(raised.value).rpartition("on it: ")[2])
    mysql.sql("GRANT SELECT, INSERT, UPDATE, DELETE ON `Order` TO humble")
    with opened(url.replace("humble", f"humble:{quote(password)}")) as store:
        assert strict(store).hit("k")
        with store.connected() as driver:
            driver.sweep()
        store.clear()


def test_a_wrong_password_is_named_and_not_shown(mysql):
    with (
        opened(mysql.url.replace(PASSWORD, "hunter2")) as store,
        pytest.raises(StoreError, match="Access denied") as raised,
    ):
        strict(store).hit("k")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)[-1:]) + repr(store)


@pytest.mark.parametrize(
    ("url", "outcome"),
    [
        ("mysql+pymysql://{login}@{ip}/app?charset=utf8mb4", "TLS"),
        ("mariadb+mariadbconnector://{login}@{ip}/app?ssl_disabled=true", "plain"),
        ("mysql+mysqldb://{login}@/app?unix_socket={socket}&ssl_mode=DISABLED", "plain"),
        ("mysql://{login}@{quoted_socket}/app?conn_max_age=600&ssl-mode=REQUIRED", "TLS"),
        ("mysql2://{login}@{ip}/app?ssl=true&ssl_mode=disabled", "TLS"),
        ("mysql://{login}@{name}/app?ssl-ca={pem}&ssl_cert={pem}&ssl_key={pem}", "TLS"),
        ("mysql://{login}@{ip}/app?ssl_ca={pem}&ssl_check_hostname=false", "TLS"),
        ("mysql://{login}@{ip}/app?ssl_ca={pem}", "mismatch"),
        ("mysql://{login}@{ip}/app?ssl_ca={pem}&ssl_verify_cert=True", "TLS"),
        ("mysql://{login}@{ip}/app?ssl_ca={pem}&sslmode=verify-identity", "mismatch"),
        ("mysql://{login}@{name}/app?ssl_ca={strangers}&ssl=1", "certificate verify failed"),
        ("mysql://{login}@{name}/app?sslaccept=strict", "certificate verify failed"),
        ("mysql://{login}@{name}/app?sslaccept=strict&sslcert={pem}", "TLS"),
    ],
)
def test_the_url_that_an_app_already_has(mysql, certificate, url, outcome):
    places = {"ip": f"127.0.0.1:{mysql.port}", "name": f"localhost:{mysql.port}"}
    places |= {"socket": mysql.socket, "quoted_socket": quote(str(mysql.socket), safe="")}
    places["strangers"] = certifi.where()
    with opened(url.format(login=f"tide:{PASSWORD}", pem=certificate, **places)) as store:
        try:
            assert strict(uncontrolled(store), "99/s").hit("k")
            with store.connected() as driver:
                seen = "TLS" if driver.ask("SHOW STATUS LIKE 'Ssl_cipher'", 30)[0][1] else "plain"
        except StoreError as error:
            seen = str(error)
    assert seen == outcome if outcome in ("TLS", "plain") else outcome in seen


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://u:a@hunter2@db/app", "percent-encoded"),
        ("mysql://u:a?hunter2@db/app", "percent-encoded"),
        ("mysql://u:hunter2/app", "malformed"),
        ("mysql://u:hunter2@db", "/database"),
        ("mysql://db:3306/app?password=a@hunter2/b", "malformed"),
        ("mysql://u:hunter2@db/app?tabel=x", "no option 'tabel'"),
        ("mysql://db/app?table=a`b", "letters, digits and underscores"),
        ("mysql://db/app?ssl_mode=sure", "one of DISABLED"),
        ('mysql://db/app?ssl={"rejectUnauthorized":true}', "true or false"),
        ("sqlite://", "memory://"),
        ("sqlite:///:memory:", "memory://"),
        ("sqlite://limits.db", "sqlite:///relative"),
        ("sqlite:///file:limits?mode=memory&uri=true", "no option 'mode'"),
    ],
)
def test_bad_urls(url, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        open_store(url)
    assert "hunter2" not in str(raised.value)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(["mysql://", "mysql://db/", "sqlite:///"]),
    st.lists(st.sampled_from([*"a1:[]/?=&%.@ \n\0é\ud800", "table", "ssl", "%ff", "%00"])),
)
def test_any_url_opens_or_is_a_config_error(scheme, pieces):
    with suppress(ConfigError):
        assert open_store(scheme + "".join(pieces)).remote


def test_a_relative_path_is_from_where_the_store_was_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opened("sqlite+aiosqlite:///new/a%20b.db?check_same_thread=false") as store:
        monkeypatch.chdir("/")
        assert strict(store).hit("k")
    with opened(store.location) as again:
        assert (strict(again).hit("k").remaining, again.identity) == (3, store.identity)
    assert os.listdir(tmp_path / "new") == ["a b.db.tidegate"]


@only_sqlite
def test_a_hit_inside_the_apps_own_transaction(table, tmp_path):
    with opened(table.url) as store, closing(sqlite3.connect(tmp_path / "app.db")) as app:
        app.executescript("CREATE TABLE users (name); BEGIN; INSERT INTO users VALUES ('alice')")
        assert strict(store).hit("k")
        app.rollback()
        assert strict(store).hit("k").remaining == 3
        assert app.execute("PRAGMA journal_mode").fetchone() == ("delete",)


@only_sqlite
def test_a_lock_that_changes_hands_is_no_outage(table, monkeypatch):
    with (
        hurried(table.url, timeout=0.1) as limiter,
        table.transaction("BEGIN IMMEDIATE") as rival,
        limiter.store.connected() as driver,
    ):
        ask = driver.ask

        def after_a_rivals_commit(script, seconds):
            rival.execute("INSERT INTO tidegate VALUES (randomblob(16), 0, '')")
            rival.execute("COMMIT").execute("BEGIN IMMEDIATE")
            return ask(script, seconds)

        monkeypatch.setattr(driver, "ask", after_a_rivals_commit)
        assert driver.transact([bytes(16)], None) is False


@only_sqlite
def test_a_forked_child_keeps_sharing_the_file_once_its_parent_has_gone(table):
    with start(DAEMON, table.url) as daemon, opened(table.url) as store:
        assert daemon.stdout.readline() == "closed\n"
        assert strict(store).hit("k").remaining == 2
        assert tell([daemon]) == ["1\n"]
