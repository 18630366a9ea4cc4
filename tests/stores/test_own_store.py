"""The driver of docs/writing-a-store.md, and what the library does for any driver."""

import asyncio
import json
import os
import pickle
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.processes import ROOT, in_fork
from tests.support.stores import uncontrolled
from tests.test_manual import EXAMPLE
from tidegate import ConfigError, Limiter, NotAppliedError, StoreError, open_store
from tidegate.stores.driver import Driver
from tidegate.testing.contract import StoreContract

DRIVER, _, ITS_TESTS = EXAMPLE.findall((ROOT / "docs/writing-a-store.md").read_text())
PACKAGE = ROOT / "examples/store"
VERSION_CHECK = "IS :version"


def python(directory, *arguments, **environment):
    command, environment = [sys.executable, *arguments], os.environ | environment
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def example():
    exec(DRIVER, names := {})

    class Unsynced(names["SQLiteDriver"]):
        def connect(self):
            super().connect()
            self.db.execute("PRAGMA synchronous = OFF")

    return Unsynced


class TestContract(StoreContract):
    @pytest.fixture
    def make_store(self, tmp_path):
        url = f"example://{tmp_path}/limits.db"
        return lambda clock: open_store(url, driver=example(), clock=clock, timeout=20)


@pytest.mark.parametrize(
    ("check", "outcome"),
    [
        (VERSION_CHECK, "4 passed"),
        (f"{VERSION_CHECK} OR 1", "4 failed"),
        (f"{VERSION_CHECK} OR :version IS NULL", "2 failed, 2 passed"),
        (f"{VERSION_CHECK} OR :version IS NOT NULL", "4 failed"),
    ],
    ids=["as it is", "no check", "none for a new key", "none for a known key"],
)
def test_the_contract_fails_a_driver_that_ignores_versions(tmp_path, check, outcome):
    assert VERSION_CHECK in DRIVER
    (tmp_path / "test_mine.py").write_text(DRIVER.replace(VERSION_CHECK, check) + ITS_TESTS)
    options = "-m", "pytest", "-q", "-k", "has_not_seen"
    assert outcome in python(tmp_path, *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout


def test_an_installed_package_adds_a_scheme(tmp_path):
    assert (PACKAGE / "tidegate_example.py").read_text() == DRIVER
    pip = ["-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", ".", PACKAGE]
    assert (done := python(tmp_path, *pip)).returncode == 0, done.stderr
    (tmp_path / "mypackage.py").write_text("import time")
    (metadata := tmp_path / "mypackage-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mypackage\nVersion: 1\n")
    schemes = "lost = mypackage:Lost\nodd = mypackage:time\n"
    (metadata / "entry_points.txt").write_text(f"[tidegate.stores]\n{schemes}")
    app = "from tidegate import Limiter; api = Limiter('api', '2/day')"
    (tmp_path / "myapp.py").write_text(app)

    def on(scheme, *arguments):
        return python(tmp_path, *arguments, TIDEGATE_STORE=f"{scheme}://limits.db?timeout=20")

    assert on("example", "-c", f"{app}; assert api.hit('alice')").stderr == ""
    status = on("example", "-m", "tidegate", "status", "api", "alice", "--app", "myapp", "--json")
    assert '"remaining": 1' in json.dumps(json.loads(status.stdout))
    assert "example://, lost://" in on("exemple", "-c", app).stderr
    assert "ConfigError: lost:// cannot load mypackage:Lost" in on("lost", "-c", app).stderr
    assert "subclass of tidegate.stores.driver.Driver" in on("odd", "-c", app).stderr


def test_the_default_store_looks_for_no_other(tmp_path):
    program = "import sys, tidegate; tidegate.Limiter('a', '1/s').hit('k'); print(*sys.modules)"
    loaded = python(tmp_path, "-c", program, TIDEGATE_STORE=f"local://{tmp_path}").stdout.split()
    assert "tidegate" in loaded
    assert not {"importlib.metadata", "tidegate.stores.driver"} & set(loaded)


def test_a_driver_is_swept(tmp_path, monkeypatch):
    monkeypatch.setattr("tidegate.stores.driver._NEW_KEYS_A_SWEEP", 2)
    path = tmp_path / "limits.db"
    with (
        closing(open_store(f"example://{path}", driver=example(), timeout=20)) as store,
        closing(sqlite3.connect(path, isolation_level=None)) as db,
    ):
        limiter = Limiter("api", "1/day", store=uncontrolled(store), on_outage="raise")
        assert limiter.hit("old")
        db.execute("UPDATE records SET expires = 0")
        assert limiter.hit("a") and limiter.hit("b")
        assert db.execute("SELECT count(*) FROM records").fetchone() == (2,)


class Dictionary(Driver):
    """Notes its calls, and raises in the one that is named `broken`."""

    def __init__(self, url, store):
        super().__init__(url, store)
        self.rows, self.calls, self.broken, self.busy = {}, [], None, threading.Lock()

    def note(self, call):
        assert self.busy.acquire(blocking=False), "two threads at once"
        threading.Event().wait(0.0005)
        self.calls.append(call)
        self.busy.release()
        if call == self.broken:
            raise OSError(f"cannot {call}")

    def connect(self):
        self.note("connect")

    def close(self):
        self.note("close")

    def get(self, key):
        self.note("get")
        return self.rows.get(key, b""), None

    def put(self, key, record, version, ttl):
        self.note("put")
        self.rows[key] = record
        return True


@pytest.fixture
def limiter():
    with closing(open_store("dictionary://", driver=Dictionary, timeout=20)) as store:
        yield Limiter("api", "5/day", store=uncontrolled(store), on_outage="raise")


@pytest.mark.parametrize(
    ("broken", "kind", "last"),
    [
        ("connect", NotAppliedError, "connect"),
        ("get", NotAppliedError, "close"),
        ("put", StoreError, "close"),
    ],
)
def test_any_exception_is_an_outage_and_only_a_write_is_in_doubt(limiter, broken, kind, last):
    limiter.store.driver.broken = broken
    with pytest.raises(StoreError, match=f"OSError: cannot {broken}") as raised:
        limiter.hit("k")
    assert (raised.type, limiter.store.driver.calls[-1]) == (kind, last)


async def test_a_write_that_was_made_stands_when_the_next_of_its_batch_is_refused():
    class Filling(Dictionary):
        most_keys = 2

        def put(self, key, record, version, ttl):
            if self.rows:
                raise NotAppliedError("the disk is full")
            return super().put(key, record, version, ttl)

    with closing(open_store("dictionary://", driver=Filling, timeout=20)) as store:
        limiter = Limiter("api", "5/day", store=uncontrolled(store), on_outage="raise")
        results = await asyncio.gather(*map(limiter.ahit, "ab"), return_exceptions=True)
    assert sorted(type(each).__name__ for each in results) == ["Decision", "NotAppliedError"]


def test_an_interrupted_call_leaves_no_reply_for_the_next(limiter, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Dictionary, "get", interrupt)
        limiter.hit("k")
    assert limiter.hit("k")
    assert limiter.store.driver.calls == ["connect", "close", "connect", "get", "put"]


def test_closing_ends_the_worker_threads(limiter):
    before = set(threading.enumerate())
    assert asyncio.run(limiter.ahit("k"))
    (worker,) = (each for each in {*threading.enumerate()} - before if "tidegate_" in each.name)
    limiter.store.close()
    worker.join(30)
    assert not worker.is_alive()


def test_it_connects_on_first_use_in_each_process_and_after_closing(limiter):
    calls = limiter.store.driver.calls
    assert calls == []
    assert limiter.hit("k") and limiter.hit("k")
    assert in_fork(lambda: limiter.hit("k") and calls.count("connect")) == 2
    limiter.store.close()
    assert limiter.peek("k")
    assert calls == ["connect", "get", "put", "get", "put", "close", "connect", "get"]


def test_one_lane_is_one_call_at_a_time_from_threads_and_loops_alike(limiter):
    def hit(number):
        return asyncio.run(limiter.ahit(str(number))) if number % 2 else limiter.hit(str(number))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(hit, range(40)))


def test_a_copy_has_the_same_driver(limiter):
    copy = pickle.loads(pickle.dumps(limiter.store))
    assert (type(copy.driver), copy.timeout) == (Dictionary, 20)


def test_credentials_are_refused_unless_the_driver_takes_them():
    with pytest.raises(ConfigError, match="takes no credentials"):
        open_store("dictionary://", driver=Dictionary, credentials=str)
