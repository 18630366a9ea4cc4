import os
import subprocess
import sys
import time
from datetime import datetime

import pytest

from tests.support.processes import free_port
from tests.support.redis import RedisServer
from tidegate import ConcurrencyLimiter, Limiter, LoginGuard, open_store
from tidegate.web.engine import Engine
from tidegate.web.request import Request

RULES = """
trusted_proxies = ["10.0.0.0/8"]
deny = ["198.51.100.0/24"]

[[rules]]
name = "site"
rate = "2/hour"
cost = { "/health" = 0 }

[[rules]]
name = "keys"
rate = "1/hour sliding-log"
key = "header:X-API-Key"
path = "/api"
methods = ["POST"]
"""


@pytest.fixture
def url(tmp_path):
    return f"local://{tmp_path}/store"


@pytest.fixture
def policy(write, url):
    return write("policy.toml", f'store = "{url}"\n{RULES}')


@pytest.fixture(params=["--policy", "--store"])
def source(request, policy, url):
    return request.param, policy if request.param == "--policy" else url


def admitted(policy, peer, method="GET", path="/", headers=None):
    return Engine(policy=policy).check(Request(method, path, peer, headers)) is None


def fail_logins(guard, username, address, count):
    for _ in range(count):
        with guard.attempt(username, address):
            pass


@pytest.mark.parametrize(
    ("peer", "typed"),
    [
        ("192.0.2.1", " 192.0.2.1:443"),
        ("192.0.2.1", "::FFFF:192.0.2.1"),
        ("2001:db8::1", "[2001:0DB8:0:0::ffff]:80"),
        ("2001:db8::1", "2001:db8::/56"),
    ],
)
def test_status_reset_and_block_in_any_spelling(cli, policy, source, peer, typed):
    assert admitted(policy, peer)
    assert cli.json("status", "site", typed, *source)["usage"][0]["remaining"] == 1
    assert admitted(policy, peer)
    status = cli.json("status", "site", typed, *source)
    assert (status["allowed"], status["reason"]) == (False, "over the limit of 2/hour")
    assert datetime.fromisoformat(status["until"]).timestamp() == pytest.approx(
        time.time() + 1800, abs=60
    )
    assert cli("reset", "site", typed, *source).startswith("Reset")
    assert admitted(policy, peer)
    assert "blocked" in cli("block", "site", typed, "2d", *source)
    assert not admitted(policy, peer, path="/health")
    assert cli.json("status", "site", typed, *source)["retry_after"] > 86_400
    assert cli.json("reset", "site", typed, *source)["reset"]
    assert admitted(policy, peer)


@pytest.mark.parametrize("key", ["sk-1", "abc.def", "[red]\x1b[2J"])
def test_a_key_from_a_header(cli, policy, source, key):
    assert admitted(policy, "192.0.2.1", "POST", "/api", {"x-api-key": key})
    text = cli("status", "keys", key, *source)
    assert "over the limit of 1/hour sliding-log" in text
    assert "\x1b" not in text
    cli("reset", "keys", key, *source)
    assert admitted(policy, "192.0.2.1", "POST", "/api", {"x-api-key": key})


def test_a_client_whose_preflights_are_refused(cli, policy, source):
    preflight = policy, "192.0.2.1", "OPTIONS", "/", {"access-control-request-method": "PUT"}
    assert [admitted(*preflight) for _ in range(3)] == [True, True, False]
    assert cli.json("status", "site", "192.0.2.1", *source)["key"] == "preflight:192.0.2.1"
    cli("reset", "site", "192.0.2.1", *source)
    assert admitted(*preflight)


def test_logins_with_the_store_alone(cli, url):
    guard = LoginGuard("login", failures="2/hour", per_address="3/day", store=url)
    fail_logins(guard, "Alice", "192.0.2.1", 2)
    fail_logins(guard, "bob", "192.0.2.1", 1)
    assert "blocked" in cli.json("status", "login", "ALICE", "--store", url)["reason"]
    assert cli.json("status", "login", "alice", "--address", "192.0.2.2", "--store", url)["allowed"]
    cli("reset", "login", "alice", "--store", url)
    assert "this address" in cli.json("status", "login", "192.0.2.1", "--store", url)["reason"]
    cli("reset", "login", "192.0.2.1", "--store", url)
    assert guard.status("alice", "192.0.2.1")
    cli("block", "login", "carol", "--store", url)
    assert not guard.status("carol", "192.0.2.9")


def test_slots(cli, write, url):
    policy = write("slots.toml", f'store = "{url}"\n[[rules]]\nname = "jobs"\nconcurrency = 1')
    with ConcurrencyLimiter("jobs", 1, store=url).slot("192.0.2.1"):
        assert "all slots are in use" in cli("status", "jobs", "192.0.2.1", "--policy", policy)
    assert "cannot block" in cli("block", "jobs", "192.0.2.1", "--policy", policy, status=1)


def test_mistakes_are_errors(cli, policy, url):
    assert admitted(policy, "192.0.2.1")
    for command in ("status", "reset", "block"):
        assert "did you mean 'site'" in cli(command, "stie", "::1", "--policy", policy, status=1)
        assert "is not one" in cli(command, "site", "192.0.2.300", "--policy", policy, status=1)
        assert "private to each" in cli(command, "a", "b", "--store", "memory://", status=1)
    assert "'soon'" in cli("block", "a", "b", "soon", "--store", url, status=1)
    assert "not an IP" in cli("reset", "a", "b", "--address", "x", "--store", url, status=1)
    assert "--all alone" in cli("reset", "site", "--all", "--store", url, status=2)
    assert "--all alone" in cli("reset", "--store", url, status=2)
    assert cli("reset", "stie", "::1", "--store", url).startswith("There was nothing")


EVERY_ACTION = [(verb, "site", "192.0.2.1") for verb in ("status", "reset", "block")]
EVERY_ACTION.append(("reset", "--all"))


def test_no_command_creates_a_local_store(cli, source, tmp_path):
    for action in EVERY_ACTION:
        assert "there is no store" in cli(*action, *source, status=1)
    assert "not created yet" in cli("check", *source)
    assert not (tmp_path / "store").exists()


def test_a_store_that_is_down_is_an_error_whatever_the_outage_policy(cli, write):
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    policy = write("down.toml", f'store = "{url}"\non_outage = "allow"\n{RULES}')
    for action in [*EVERY_ACTION, ("check",)]:
        for source in (("--policy", policy), ("--store", url)):
            error = cli(*action, *source, status=1)
            assert "127.0.0.1" in error
            assert "hunter2" not in error


def test_reset_all_leaves_other_data(cli):
    with RedisServer() as server:
        server.client.set("session:1", "theirs")
        store = open_store(server.url, timeout=10)
        Limiter("api", "5/hour", store=store).hit("alice")
        store.close()
        assert "(reachable)" in cli("check", "--store", server.url)
        assert cli.json("status", "api", "alice", "--store", server.url)["recorded"]
        cli("reset", "--all", "--store", server.url)
        assert server.client.keys() == [b"session:1"]


def test_check_lists_what_covers_a_request(cli, policy):
    def covering(request, *more):
        found = cli.json("check", policy, "--request", request, *more)["request"]
        return [tuple(rule.values()) for rule in found["rules"]] or found["verdict"]

    assert [limit["name"] for limit in cli.json("check", policy)["limits"]] == ["site", "keys"]
    assert covering("/health") == [("site", 0, "192.0.2.1")]
    assert covering("post https://example.com/%61pi/x?y", "-H", "X-API-Key: k")[1:] == [
        ("keys", 1, "header:x-api-key")
    ]
    assert covering("/", "--address", "10.0.0.1", "-H", "X-Forwarded-For: 192.0.2.9") == [
        ("site", 1, "192.0.2.9")
    ]
    assert covering("/", "--address", "198.51.100.1") == "403, by deny"
    assert "POST /api from 192.0.2.1" in cli("check", policy, "--request", "POST /api")


def test_check_names_the_file_the_entry_and_the_fix(cli, write):
    policy = write("bad.toml", RULES.replace("methods", "method"))
    error = cli("check", "--policy", policy, status=1)
    assert f"{policy}: rule 'keys': unknown entry 'method'; did you mean 'methods'?" in error


@pytest.mark.parametrize(("missing", "extra"), [("click", "cli"), ("uvicorn", "serve")])
def test_a_missing_extra_is_named(missing, extra):
    code = f"import sys; sys.modules[{missing!r}] = None; import tidegate.cli.entry as e; e.main()"
    command = [sys.executable, "-c", code, "serve", "--policy", os.devnull]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"tidegate[{extra}]" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_block_is_shown_under_the_key_as_it_was_typed(cli, policy, source):
    assert admitted(policy, "192.0.2.1")
    found = cli.json("block", "site", "192.0.2.2", *source)
    assert (found["key"], found["reason"]) == ("192.0.2.2", "blocked")


def test_a_dead_store_is_one_error_with_no_word_of_an_outage_policy(cli, caplog):
    assert cli("status", "a", "b", "--store", f"redis://127.0.0.1:{free_port()}", status=1)
    assert not caplog.records
