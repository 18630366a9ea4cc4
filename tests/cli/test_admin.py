import os
import subprocess
import sys
import time
from datetime import datetime

import httpx
import pytest

from tests.support.processes import free_port
from tests.support.redis import RedisServer
from tests.web.sites import checked
from tidegate import ConcurrencyLimiter, Limiter, LoginGuard, Rule, header, open_store
from tidegate.clients.httpx import PacedTransport
from tidegate.controls.poller import controls_of
from tidegate.gate import Call
from tidegate.gate.settings import Settings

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


@pytest.fixture
def app(monkeypatch):
    """Return the options for an app that holds just the given settings, limiters and guards."""

    def app(*found):
        monkeypatch.setattr("tidegate.cli.admin.catalog.find_in_app", lambda _: list(found))
        return "--app", "main:app"

    return app


def passes(settings, peer="192.0.2.1", **headers):
    return checked(settings, Call("GET", "/", peer, headers)).refusal is None


def admitted(policy, peer, method="GET", path="/", headers=None):
    return checked(Settings(policy=policy), Call(method, path, peer, headers)).refusal is None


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
        ("192.0.2.1", "192.0.2.1/32"),
        ("2001:db8::1", "2001:db8::1/128"),
    ],
)
def test_status_reset_and_block_in_any_spelling(cli, policy, source, peer, typed):
    assert admitted(policy, peer)
    assert cli.json("status", "site", typed, *source)["usage"][0]["remaining"] == 1
    assert admitted(policy, peer)
    status = cli.json("status", "site", typed, *source)
    assert (status["allowed"], status["reason"]) == (False, "over the limit of 2/hour")
    assert datetime.fromisoformat(status["until"]).timestamp() == pytest.approx(
        time.time() + 3600, abs=60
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
    assert all(admitted(*preflight) for _ in range(2))
    assert cli.json("status", "site", "192.0.2.1", *source)["allowed"]
    assert [admitted(*preflight) for _ in range(2)] == [True, False]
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
    fail_logins(LoginGuard("a", store=url), "b", "192.0.2.1", 1)
    assert "not an IP" in cli("reset", "a", "b", "--address", "x", "--store", url, status=1)
    assert "login guard" in cli("reset", "site", "b", "--address", "::1", "--store", url, status=1)
    assert "--all alone" in cli("reset", "site", "--all", "--store", url, status=2)
    assert "--all alone" in cli("reset", "--store", url, status=2)
    assert "did you mean 'site'" in cli("reset", "stie", "::1", "--store", url, status=1)
    assert cli("reset", "site", "::1", "--store", url).startswith("There was nothing")


EVERY_ACTION = [(verb, "site", "192.0.2.1") for verb in ("status", "reset", "block")]
EVERY_ACTION.append(("reset", "--all", "--yes"))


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
        assert "--yes" in cli("reset", "--all", "--store", server.url, status=1)
        assert cli.json("status", "api", "alice", "--store", server.url)["recorded"]
        cli("reset", "--all", "--yes", "--store", server.url)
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


def test_a_rule_and_a_guard_of_one_name_each_take_their_own_keys(cli, app, url):
    settings, guard = Settings([Rule("login", "1/hour")], store=url), LoginGuard("login", store=url)
    source = app(settings, guard)
    fail_logins(guard, "alice", "192.0.2.1", 5)
    assert passes(settings)
    assert "blocked" in cli.json("status", "login", "alice", *source)["reason"]
    cli("reset", "login", "alice", *source)
    assert guard.status("alice")
    assert "1/hour" in cli.json("status", "login", "192.0.2.1", *source)["reason"]
    cli("block", "login", "bob", *source)
    assert not guard.status("bob")
    cli("reset", "login", "192.0.2.1", *source)
    assert passes(settings)
    assert guard.status("alice", "192.0.2.1").address_failures == 0
    cli("block", "login", "192.0.2.2", *source)
    assert not passes(settings, "192.0.2.2")
    assert "`deny`" in cli("block", "login", "192.0.2.0/24", *source, status=1)


def test_a_refusal_is_shown_with_its_own_store_and_mode(cli, app, url):
    settings = Settings([Rule("login", "1/day", key=lambda _: "alice", shadow=True)], store=url)
    guard = LoginGuard("login", store=f"{url}-2")
    assert passes(settings)
    guard.block("alice", "1h")
    found = cli.json("status", "login", "alice", *app(settings, guard))
    assert (found["allowed"], found["shadow"], found["store"]) == (False, False, f"{url}-2")


@pytest.mark.parametrize("network", ["192.0.2.0/24", "192.0.2.0/255.255.255.0", "2001:db8::/32"])
def test_a_network_is_an_error_that_points_to_deny(cli, policy, source, url, network):
    assert admitted(policy, "192.0.2.0")
    fail_logins(LoginGuard("a", store=url), "b", "192.0.2.1", 1)
    for command in ("status", "reset", "block"):
        for name in ("site", "keys"):
            assert "`deny`" in cli(command, name, network, *source, status=1)
        assert "`deny`" in cli(command, "a", "b", "--address", network, "--store", url, status=1)
    assert [admitted(policy, "192.0.2.0") for _ in range(2)] == [True, False]


def test_junk_after_an_address_is_not_the_address(cli, policy, source):
    assert admitted(policy, "10.0.0.1")
    assert "is not one" in cli("block", "site", "10.0.0.1/garbage", *source, status=1)
    assert admitted(policy, "10.0.0.1")


def test_the_ipv6_group_is_the_one_that_the_app_counts_by(cli, app, url):
    settings = Settings([Rule("site", "1/hour")], store=url, ipv6_prefix=64)
    guard = LoginGuard("login", per_address="5/day", store=url)
    source = app(settings, guard)
    assert passes(settings, "2001:db8::1")
    fail_logins(guard, "alice", "2001:db8::/64", 5)
    assert "IPv6 /64" in cli("block", "site", "2001:db8::/56", *source, status=1)
    for name in ("site", "login"):
        assert not cli.json("status", name, "2001:db8::1", *source)["allowed"]
        assert cli.json("reset", name, "2001:db8::/64", "--store", url)["reset"]
    cli("reset", "login", "alice", "--address", "2001:db8::1", *source)
    assert guard.status("alice", "2001:db8::/64")


def test_an_app_may_count_by_networks_of_its_own(cli, app, url):
    settings = Settings([Rule("net", "1/hour", key=lambda r: r.header("net"))], store=url)
    limiter = Limiter("mail", "1/hour", store=url)
    source = app(settings, limiter)
    assert passes(settings, net="192.0.2.0/24")
    assert cli.json("reset", "net", "192.0.2.0/24", *source)["reset"]
    for name in ("net", "mail"):
        cli("block", name, "key:192.0.2.0/24", *source)
    assert not passes(settings, net="192.0.2.0/24")
    assert not limiter.hit("192.0.2.0/24")


@pytest.mark.parametrize("key", [lambda request: request.header("ip"), header("IP", verified=True)])
@pytest.mark.parametrize(
    ("value", "typed"),
    [
        ("192.0.2.9", "192.0.2.9"),
        ("192.0.2.9", "key:192.0.2.9"),
        ("::ffff:192.0.2.9", "192.0.2.9"),
        ("2001:db8::9", "[2001:DB8::9]:443"),
        ("192.0.2.9/login", "192.0.2.9/login"),
        ("key:x", "key:x"),
        (None, "192.0.2.1"),
    ],
)
def test_a_function_or_a_header_may_give_an_address(cli, app, url, key, value, typed):
    settings = Settings([Rule("ra", "1/hour", key=key)], store=url)
    for source in (app(settings), ("--store", url)):
        assert passes(settings, ip=value)
        assert cli.json("status", "ra", typed, *source)["allowed"] is False
        cli("reset", "ra", typed, *source)
        cli("block", "ra", typed, *source)
        assert cli.json("status", "ra", typed, *source)["reason"] == "blocked"
        assert not passes(settings, ip=value)
        assert passes(settings, ip=str(source))
        cli("reset", "ra", typed, *source)


def test_status_does_not_guess_the_plan(cli, app, url):
    settings = Settings([Rule("plan", lambda request: request.header("plan"))], store=url)
    source = app(settings)

    def verdict(*source):
        found = cli.json("status", "plan", "192.0.2.1", *source)
        text = cli("status", "plan", "192.0.2.1", *source)
        assert ("depends on the plan" in text) == found["depends_on_plan"]
        assert ("refused" in text) == (found["allowed"] is False)
        return found["allowed"], found["depends_on_plan"], found["reason"]

    unsure = None, True, "over the limit of 2/hour"
    assert passes(settings, plan="2/hour")
    assert verdict(*source) == (True, True, None)
    assert passes(settings, plan="2/hour")
    assert verdict(*source) == unsure
    assert passes(settings, plan="100/day")
    assert verdict(*source) == verdict("--store", url) == unsure
    assert cli.json("block", "plan", "192.0.2.1", "1min", *source)["retry_after"] <= 60
    assert verdict(*source) == (False, False, "blocked")


def test_a_limiter_has_plans_once_a_call_brings_its_own_rate(cli, app, url):
    limiter = Limiter("api", "1/hour; 9/day", store=url)
    limiter.hit("alice")
    assert cli.json("status", "api", "alice", *app(limiter))["allowed"] is False
    limiter.hit("alice", rate="100/day")
    assert cli.json("status", "api", "alice", *app(limiter))["allowed"] is None


def test_check_says_which_limit_is_in_which_store(cli, app, url):
    settings, guard = Settings("1/hour", store=url), LoginGuard("login", store="memory://")
    text = cli("check", *app(settings, guard))
    assert text.splitlines()[-1].split()[-1] == "memory://"
    limits = cli.json("check", *app(settings, guard))["limits"]
    assert [limit["store"] for limit in limits] == [url, "memory://"]


def test_bare_check_lists_what_the_app_would(cli, app, url):
    rules = [
        Rule("site", "5/hour", concurrency=2, methods="POST", max_wait="2s"),
        Rule("plan", lambda _: "9/day", key=header("X-Key", verified=True), shadow=True),
    ]
    settings, mail = Settings(rules, store=url), Limiter("mail", "3/day", store=url)
    guard = LoginGuard("login", failures="2/hour", per_account=None, store=url)
    mail.hit("alice")
    published = cli.json("check", "--store", url)["limits"]
    assert [tuple(limit.values())[:5] for limit in published] == [
        ("login", "failures 2/hour; per_address 100/day", "username and address", "logins", ""),
        ("mail", "3/day", "given by the app", "calls in the app", ""),
        ("plan", "by a function", "header:x-key", "/", "shadow"),
        ("site", "5/hour; 2 at once", "client_ip", "POST /", "max_wait 2s"),
    ]
    defined = cli.json("check", *app(settings, mail, guard))["limits"]
    assert sorted(defined, key=lambda limit: limit["name"]) == published


def test_bare_check_shows_both_budgets_of_a_paced_client(cli, url):
    server = httpx.MockTransport(lambda _: httpx.Response(200))
    paced = PacedTransport("60/minute", tokens="900/hour", name="ai", store=url, transport=server)
    httpx.Client(transport=paced).post("https://api.example", json={"model": "m"})
    limits = {each["name"]: each["limit"] for each in cli.json("check", "--store", url)["limits"]}
    assert limits == {"ai": "60/61s leaky-bucket", "ai tokens": "900/hour"}


def test_commands_know_a_rule_from_its_workers_alone(cli, url):
    rules = [
        Rule("site", "3/hour", cost=2, shadow=True),
        Rule("keys", "1/hour", key=header("Authorization", verified=True)),
    ]
    settings = Settings(rules, store=url, ipv6_prefix=64)
    assert passes(settings, "2001:db8::1", authorization="Bearer x")
    found = cli.json("status", "site", "2001:db8::2", "--store", url)
    assert (found["key"], found["shadow"]) == ("2001:db8::/64", True)
    assert found["reason"] == "over the limit of 3/hour"
    assert cli.json("status", "site", "192.0.2.9", "--store", url)["usage"][0]["remaining"] == 3
    assert cli.json("status", "keys", "bearer  x", "--store", url)["allowed"] is False


def test_no_command_passes_for_a_worker(cli, policy, url, write):
    Limiter("keys", "7/day", store=url).hit("k")
    before = cli.json("check", "--store", url)
    cli("check", policy, "--request", "GET /")
    for action in ("status", "block", "reset"):
        cli(action, "site", "192.0.2.1", "--policy", policy)
    cli("override", "site", "--all", "9/hour", "--policy", policy)
    assert cli.json("check", "--store", url) == before


def test_a_name_that_was_stored_without_an_outline_is_listed_and_acted_on(cli, url):
    limiter = Limiter("api", "1/hour", store=url)
    controls_of(limiter.store).introduce("api", "rate")
    limiter.hit("alice")
    (listed,) = cli.json("check", "--store", url)["limits"]
    assert (listed["name"], listed["limit"]) == ("api", "")
    assert (
        cli.json("status", "api", "alice", "--store", url)["reason"] == "over the limit of 1/hour"
    )
    cli("reset", "api", "alice", "--store", url)
    assert limiter.hit("alice")


def test_a_name_among_too_many_to_list_is_acted_on(cli, url):
    *_, last = (Limiter(f"tenant {number}", "1/hour", store=url) for number in range(1001))
    assert last.hit("alice")
    assert cli.json("status", last.name, "alice", "--store", url)["allowed"] is False
    assert cli.json("reset", last.name, "alice", "--store", url)["reset"]
    assert last.hit("alice")
    assert all(each["name"].isprintable() for each in cli.json("check", "--store", url)["limits"])


def test_check_names_two_apps_that_share_a_bare_rule(cli, url):
    for name in ("shop", "blog"):
        limiter = Limiter("100/minute", "100/minute", store=open_store(url))
        controls_of(limiter.store).introduce_app("100/minute", name)
        limiter.hit("k")
    error = cli("check", "--store", url, status=1)
    assert all(word in error for word in ("shop", "blog", "Name each rule"))


@pytest.mark.parametrize(("name", "status"), [(None, 1), ("shared", 0)])
def test_check_names_two_apps_that_limit_a_route_of_one_name(cli, url, name, status):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    from tidegate.web.fastapi import limit

    for package in ("shop", "blog"):
        app = FastAPI()

        def login():
            return "ok"

        login.__module__ = f"{package}.views"
        app.post("/login", dependencies=[limit("3/hour", name=name, store=url)])(login)
        assert TestClient(app).post("/login").status_code == 200
    said = cli("check", "--store", url, status=status)
    assert ("'blog' and 'shop' have the limit 'POST /login'" in said) == (name is None)
