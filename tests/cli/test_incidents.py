"""Finding a client that spreads out, stopping it, and undoing that."""

import json
import random
import re
import subprocess
import sys
import time
from functools import partial

import pytest

from tests.cli.test_replay import START
from tidegate import (
    ConcurrencyLimiter,
    ConfigError,
    Limiter,
    LoginGuard,
    RateLimitExceeded,
    Rule,
    control,
    header,
    network,
    observe,
    open_store,
    settle,
)
from tidegate.controls import poller
from tidegate.controls.busiest import Busiest, ranked
from tidegate.controls.handles import handle_of
from tidegate.controls.poller import controls_of
from tidegate.core.events import describe_key
from tidegate.gate import Call, Gate, Settings, Source

BROWSER = "Mozilla/5.0 (X11; Linux x86_64) Firefox/140.0"
API_KEY = header("X-API-Key", verified=True)


class Site:
    def __init__(self, *rules, **options):
        self.limits = Settings(rules, **options)
        self.store = self.limits.limits.failover.store
        self.get("192.0.2.255", "/warm")

    def get(self, address="192.0.2.1", path="/", key=None, agent=BROWSER, gate=None):
        controls_of(self.store).note_change()  # so that no test waits for the next poll
        call = Call("GET", path, address, {"x-api-key": key, "user-agent": agent})
        ticket = (gate or Gate(Source(), self.limits)).enter(call)
        ticket.close(200)
        return 200 if ticket.refusal is None else ticket.refusal.status

    def watch(self, by, name=""):
        """Return a function that gives the ranking so far."""
        control.Watch([self.store], name or None, False, "1h", by)
        Limiter("unwatched", "1/s").peek("")
        busiest = list(controls_of(self.store).watches.values())[-1]
        return lambda: ranked(busiest.rows(), by, False)


@pytest.fixture(autouse=True)
def url(tmp_path, monkeypatch):
    monkeypatch.setattr(poller._jobs, "later", lambda *_: None)  # no watch outlasts its test
    monkeypatch.setenv("TIDEGATE_STORE", url := f"local://{tmp_path}/store")
    return url


@pytest.fixture
def site():
    rules = Rule("address", "50/hour"), Rule("plan", "5/hour", key=API_KEY, path="/api")
    return Site(*rules, trusted_proxies=["10.0.0.0/8", "cloudflare"])


def spread_out(count=1000):
    """Yield requests of which 70% come from one /24. Each person sends more than any of those."""
    chance = random.Random(1)
    for _ in range(count):
        if chance.random() < 0.7:
            yield f"203.0.113.{chance.randrange(256)}", "/prices", "PriceBot/2"
        else:
            yield f"198.51.{chance.randrange(15)}.7", f"/{chance.randrange(9)}", BROWSER


FIRST = {
    "client": "203.0.113.0/24",
    "network": "203.0.113.0/24",
    "agent": "PriceBot/2",
    "path": "/prices",
}


@pytest.mark.parametrize("by", FIRST)
def test_top_and_replay_rank_a_spread_scraper_first(cli, write, site, by):
    top, lines = site.watch(by), []
    stamp = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(START))
    for address, path, agent in spread_out():
        site.get(address, path, agent=agent)
        lines.append(f'{address} - - [{stamp}] "GET {path}?t=1 HTTP/1.1" 200 5 "-" "{agent}"\n')
    first, *rest = found = top()
    assert (first.key, first.admitted) == (FIRST[by], "".join(lines).count("PriceBot"))
    assert first.admitted + sum(each.admitted for each in rest) == 1000
    if by == "client":
        assert {each.key for each in rest} == {f"198.51.{n}.7" for n in range(15)}
    policy = write("limits.toml", '[[rules]]\nname = "address"\nrate = "50/hour"')
    options = write("log", "".join(lines)), "--policy", policy, "--by", by, "--top", 99
    assert cli.json("replay", *options)["busiest"] == [each._asdict() for each in found]


def test_a_network_gives_way_to_an_address_that_sends_a_third_of_it():
    busiest = Busiest("", "client", False)
    keys = ["192.0.2.1"] * 5 + [f"192.0.2.{n}" for n in range(2, 12)]
    keys += [f"2001:db8:1:{n}00::/56" for n in range(1, 5)]
    for key in keys:
        busiest.count("api", key, key.encode(), 1, 0, 1)
    found = [each[1:3] for each in ranked(busiest.rows(), "client", False)]
    assert found[:3] == [("192.0.2.1", 5), ("2001:db8:1::/48", 4), ("192.0.2.2", 1)]


def test_top_by_network_sees_behind_keys_and_counts_a_plain_limiter_too():
    site = Site(Rule("plan", "5/hour", key=API_KEY))
    top = site.watch("network")
    for number in range(3):
        site.get(f"203.0.113.{number}", key=f"sk-{number}")
    Limiter("mail", "9/hour").hit("192.0.2.1")
    assert [each[:3] for each in top()] == [
        ("plan", "203.0.113.0/24", 3),
        ("mail", "192.0.2.0/24", 1),
    ]


def test_top_by_cost_ranks_by_what_was_charged(site):
    tokens, top = Limiter("tokens", "1000/hour"), site.watch("cost", "tokens")
    for key, cost in [("chatty", 1)] * 20 + [("heavy", 400), ("greedy", 5000)]:
        tokens.hit(key, cost)
    assert [(each.key, each.cost) for each in top()] == [
        (describe_key("heavy"), 400),
        (describe_key("chatty"), 20),
    ]


@pytest.mark.parametrize("by", ["agent", "path"])
def test_clients_text_is_cut_and_takes_bounded_room(by):
    busiest = Busiest("", by, False)
    for number in range(5000):
        text = f"{number}" + "x\U0001f600\udc80\0"[number % 4] * 9000
        busiest.count_request("api", "192.0.2.1", text, text, False, 1)
    assert len(busiest._counts) <= 4096
    assert max(len(each.shown) for each in busiest._counts.values()) == 200
    assert len(json.dumps(busiest.rows())) < 200_000


@pytest.mark.parametrize("by", ["agent", "path"])
def test_clients_text_stays_text(cli, write, tmp_path, by):
    text = "/[red]\x1b[2J\u202e<script>alert(1)</script>"
    line = {"ts": START, "ip": "::1", "method": "GET", "uri": f"{text}?token=1", "user_agent": text}
    command = "replay", write("log", json.dumps(line)), "--rate", "1/s", "--by", by
    assert cli.json(*command)["busiest"][0]["key"] == text
    assert r"/[red]\x1b[2J\u202e<script>" in cli(*command, "--html", tmp_path / "page")
    page = (tmp_path / "page").read_text()
    assert ("<script" in page, "&lt;script&gt;" in page) == (False, True)


def test_replay_by_agent_needs_agents_in_the_log(cli, write):
    log = write("log", json.dumps({"ts": START, "ip": "::1", "request": "GET /"}))
    assert "user-agent" in cli("replay", log, "--rate", "1/s", "--by", "agent", status=1)


@pytest.mark.parametrize(
    ("words", "kind", "request_"),
    [
        (["203.0.113.0/24"], "deny", {"address": "203.0.113.5"}),
        (["--agent", "PRICEbot"], "deny agent", {"agent": "Mozilla/5.0 (PriceBot/2)"}),
        (["--key", "sk-1"], "deny key", {"key": "sk-1"}),
        (["--key", "abc.def"], "deny key", {"key": "abc.def"}),
        (["--key", describe_key("abc.def")], "deny key", {"key": "abc.def"}),
    ],
)
def test_a_denial_is_a_403_that_is_seen_and_can_be_ended(cli, site, words, kind, request_):
    said = cli("deny", *words, "1h", "--reason", "[red] ticket 42")
    assert "sk-1" not in said + cli("list")
    (listed,) = cli.json("list")
    assert (listed["kind"], listed["reason"]) == (kind, "[red] ticket 42")
    assert listed["since"] == pytest.approx(time.time(), abs=600)
    assert re.search(r"\dZ +\[red\] ticket 42", cli("list"))
    tops, seen = [site.watch(by) for by in ("client", "network", "agent", "path")], []
    stop = observe(seen.append)
    try:
        assert site.get(path="/api", **request_) == 403
    finally:
        stop()
    assert [(each.name, each.allowed) for each in seen] == [("deny", False)]
    for top in tops:
        assert [(each.name, each.admitted, each.refused) for each in top()] == [("deny", 0, 1)]
    assert site.get(path="/api", key="sk-2") == 200
    cli("undeny", *words)
    assert site.get(path="/api", **request_) == 200
    assert "is not denied" in cli("undeny", *words, status=1)


def test_a_denied_key_is_refused_by_slots_routes_and_mounted_apps(cli):
    outer = Site(Rule("plan", "5/hour", key=API_KEY, skip=lambda _: True))
    route = Gate(Source(), outer.limits, [Rule("route", concurrency=2, key=API_KEY)])
    cli("deny", "--key", "sk-1")
    assert [outer.get(key=key, gate=route) for key in ("sk-1", "sk-2")] == [403, 200]
    inner = Gate(Source(), Settings([Rule("plan", "5/hour", key=API_KEY)]))
    call = Call("GET", "/", "192.0.2.1", {"x-api-key": "sk-1"})
    assert inner.enter(call, Gate(Source(), outer.limits).enter(call)).refusal.status == 403


def test_a_key_that_no_limit_has_met_as_it_is_spelled_gets_a_warning(cli):
    site = Site(Rule("plan", "5/hour", key=header("Authorization", verified=True)))
    Gate(Source(), site.limits).enter(Call("GET", "/", "192.0.2.1", {"authorization": "Bearer x"}))
    warned = ["No limit has" in cli("deny", "--key", key) for key in ("x", "bearer x", "Bearer x")]
    assert warned == [True, True, False]


@pytest.mark.parametrize("denied", [{"key": "alice"}, {"key": "ALICE"}, {"network": "192.0.2.1"}])
def test_a_denied_login_is_a_denial_like_any_other(site, denied):
    guard, top = LoginGuard("login"), site.watch("client")
    control.deny(**denied)
    with pytest.raises(RateLimitExceeded, match="denied"), guard.attempt("ALICE", "192.0.2.1"):
        pass
    assert [(each.name, each.refused) for each in top()] == [("deny", 1)]
    with guard.attempt("bob", "192.0.2.2") as attempt:
        attempt.succeeded()


@pytest.mark.parametrize(
    "options", [{}, {"max_wait": "1s"}, {"shadow": True}, {"count": "failures", "block": "1h"}]
)
@pytest.mark.parametrize("rate", [{"rate": "1/hour"}, {"rate": "1/hour", "concurrency": 1}])
def test_a_denied_key_is_charged_nothing_under_any_kind_of_rule(rate, options):
    site = Site(Rule("address", "9/hour"), Rule("plan", key=API_KEY, **rate, **options))
    control.deny(key="sk-1")
    assert [site.get(key="sk-1") for _ in range(10)] == [403] * 10
    control.undeny(key="sk-1")
    assert site.get(key="sk-1") == 200


def test_a_log_with_no_readable_line_is_told_the_fault_of_its_requests(cli, write):
    log = write("log", 'INFO:     Started\nINFO:     192.0.2.1:5 - "GET / HTTP/1.1" 200 OK\n')
    assert "has no time" in cli("replay", log, "--rate", "1/s", status=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"network": "192.0.2.1", "key": "k"},
        {"agent": " "},
        {"agent": "a\nb"},
        {"key": ""},
        {"key": "#0123abcd"},
        {"key": "k", "reason": "a\tb"},
        {"key": "k", "reason": "x" * 201},
    ],
)
def test_what_cannot_be_denied_changes_nothing(site, options):
    with pytest.raises(ConfigError):
        control.deny(**options)
    assert control.in_force() == []


@pytest.mark.parametrize(
    "words",
    ["0.0.0.0/0", "2000::/3", "10.1.2.3", "104.16.0.0/12", "--agent Mozilla", "--agent iPhone"],
)
def test_a_denial_that_would_shut_everyone_out_needs_a_yes(cli, site, words):
    assert "--yes" in cli("deny", *words.split(), status=1)
    assert cli.json("list") == []
    cli("deny", *words.split(), "--yes")
    assert len(cli.json("list")) == 1


@pytest.mark.parametrize(("typed", "denials"), [("n\n", 0), ("y\n", 1)])
def test_at_a_terminal_it_asks(cli, site, monkeypatch, typed, denials):
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True, raising=False)
    cli("deny", "0.0.0.0/0", status=1 - denials, typed=typed)
    assert len(control.in_force()) == denials


def test_status_shows_a_denial_and_until_when(cli, site, write):
    cli("deny", "203.0.113.0/24", "2h", "--reason", "scraper")
    found = cli.json("status", "address", "203.0.113.5")
    assert (found["allowed"], found["reason"]) == (False, "denied")
    assert found["retry_after"] == pytest.approx(7200, abs=600)
    text = cli("status", "address", "203.0.113.5")
    assert re.search(r"Denied as 203.0.113.0/24 .*: scraper\n.* until 20.*: denied", text)
    assert cli.json("status", "address", "203.0.114.5")["allowed"]
    policy = write("limits.toml", 'deny = ["192.0.2.0/24"]\nrules = "1/hour"')
    assert cli.json("status", "192.0.2.1", "--policy", policy)["denials"]


def test_status_of_a_key_alone_covers_every_limit(cli, site):
    Limiter("tokens", "100/day").hit("sk-1", 60)
    site.get(path="/api", key="sk-1")
    cli("override", "tokens", "sk-1", "--scale", "2")
    assert all(each["allowed"] for each in cli.json("status", "sk-1")["limits"])
    cli("block", "plan", "sk-1")
    for key in ("sk-1", describe_key("sk-1")):
        found = cli.json("status", key)
        assert [(x["name"], x["reason"], x["override"]) for x in found["limits"]] == [
            ("plan", "blocked", None),
            ("tokens", None, "x2"),
        ]
    assert re.search(
        r"(?s)tokens sk-1: allowed\nAn override gives it x2.*200/day +60", cli("status", "sk-1")
    )
    cli("deny", "--key", "sk-1")
    assert cli("status", "sk-1").startswith("Denied as key #")
    assert "has shown" in cli("status", "#" + "0" * 16, status=1)


def test_reset_voids_what_was_charged_or_settled_before_it(cli):
    tokens = Limiter("tokens", "1000/month")
    settled, unsettled = tokens.hit("k", 100).receipt, tokens.hit("k", 100)
    settle(settled, 300)
    assert [cli.json("reset", "tokens", "k")["reset"] for _ in range(2)] == [True, False]
    tokens.hit("k", 100)
    settle(settled, 300)
    tokens.refund(unsettled)
    assert tokens.usage("k")[0].used == 100


def test_unblock_keeps_the_usage(cli, site):
    assert [site.get(path="/api", key="sk-1") for _ in range(3)] == [200] * 3
    cli("block", "plan", "sk-1", "--reason", "unpaid")
    assert [each["reason"] for each in cli.json("list")] == ["unpaid"]
    assert cli.json("unblock", "plan", "sk-1")["usage"][0]["used"] == 3
    assert [site.get(path="/api", key="sk-1") for _ in range(3)] == [200, 200, 429]
    assert cli.json("list") == []


@pytest.mark.parametrize("options", [{}, {"count": "failures"}])
def test_a_rule_does_not_block_again_what_was_unblocked(cli, options):
    site = Site(Rule("plan", "1/minute", block="1h", **options))
    Gate(Source(), site.limits).enter(Call("GET", "/", "192.0.2.1")).close(401)
    for blocked_for in 3600, 0:
        assert site.get("192.0.2.1") == 429
        assert cli.json("status", "plan", "192.0.2.1")["blocked_for"] == pytest.approx(
            blocked_for, abs=60
        )
        cli("unblock", "plan", "192.0.2.1")


def test_scale_halves_each_plan_and_a_rate_for_all_only_lowers(cli, site):
    plans = Limiter("plans")

    def limits():
        site.get()
        return [plans.hit(rate, rate=rate).limit for rate in ("6/hour", "500/hour")]

    assert limits() == [6, 500]
    cli("override", "plans", "--all", "--scale", "0.5", "1h")
    assert limits() == [3, 250]
    cli("override", "plans", "--all", "100/hour")
    assert limits() == [6, 100]
    assert cli.json("status", "plans", "6/hour")["usage"][0]["what"] == "6/hour"
    assert "cannot read the scale" in cli("override", "plans", "k", "--scale", "half", status=1)
    assert cli("override", "plans", "k", "5/s", "1h", "--scale", "2", status=2)


@pytest.mark.parametrize("by_command", [True, False])
def test_lifting_one_key_leaves_one_whose_short_handle_was_the_same(cli, site, by_command):
    for key in ("sk-live-13065", "sk-live-40682"):
        cli("override", "plan", key, "9/hour")
    if by_command:
        cli("override", "plan", "sk-live-13065", "--lift")
    else:
        assert control.lift("plan", "sk-live-13065")
    assert [each.key for each in control.in_force()] == [describe_key("sk-live-40682")]


def test_a_key_that_looks_like_a_handle_can_be_told_from_it(cli, site):
    cli("override", "plan", "sk-1", "9/hour")
    twin = describe_key("sk-1")
    cli("block", "plan", f"key:{twin}")
    assert [site.get(path="/api", key=key) for key in (twin, "sk-1")] == [429, 200]
    cli("deny", "--key", f"key:{twin}")
    assert [site.get(path="/api", key=key) for key in (twin, "sk-1")] == [403, 200]


def test_an_override_is_listed_once_and_covers_what_a_rule_counts_apart(cli, site):
    site.get(path="/api", key="abc.def")
    for name, key in ("address", "192.0.2.9"), ("plan", "sk-1"), ("plan", "abc.def"):
        cli("override", name, key, "9/hour")
    assert len(cli.json("list")) == 3
    site.get()
    inner = Gate(Source(), Settings([Rule("address", "1/hour")]))
    call = Call("GET", "/", "192.0.2.9")
    parts = inner.enter(call, Gate(Source(), site.limits).enter(call)).decision.parts
    assert [(part.key, part.limit) for part in parts] == [("192.0.2.9", 9), ("nested:192.0.2.9", 9)]
    plain = Limiter("mail", "1/hour")
    plain.override("bob", "9/hour")
    assert plain.peek("nested:bob").limit == 1


@pytest.mark.parametrize("key", [network(24), "network(24)", "network:24", "Network(24, 48)"])
def test_a_rule_can_count_by_network(cli, key):
    site = Site(Rule("net", "2/hour", key=key), Rule("keys", "99/hour", key=header("X-API-Key")))
    for start in ("203.0.113.", "2001:db8:1:ff00::"):
        assert [site.get(f"{start}{n}") for n in range(3)] == [200, 200, 429]
    assert site.get("2001:db8:1::1") == 429
    assert [site.get(each) for each in ("203.0.114.1", "2001:db8:2::1")] == [200, 200]
    for typed in ("203.0.113.77", "203.0.113.0/24"):
        found = cli.json("status", "net", typed)
        assert (found["key"], found["allowed"]) == ("203.0.113.0/24", False)
    for typed in ("203.0.0.0/16", "203.0.113.0/28", "sk-1"):
        assert cli("reset", "net", typed, status=1)
    cli("override", "net", "203.0.113.5", "9/hour")
    assert (site.get("203.0.113.6"), cli.json("list")[0]["key"]) == (200, "203.0.113.0/24")


def test_a_policy_can_count_by_network(cli, write):
    rule = '[[rules]]\nname = "net"\nrate = "1/hour"\nkey = "network(16, 64)"'
    options = "--request", "/", "--address", "2001:db8:0:1::1"
    found = cli.json("check", write("limits.toml", rule), *options)
    assert found["request"]["rules"][0]["key"] == "2001:db8:0:1::/64"
    assert "1 to 32" in cli("check", write("bad.toml", rule.replace("16", "48")), status=1)


def test_a_denied_key_is_refused_by_limiters_in_the_app_and_keeps_its_usage(site):
    tokens = Limiter("tokens", "100/day", block="1h")
    reserved = tokens.hit("sk-1", 30)
    control.deny(key="sk-1")
    assert not (tokens.hit("sk-1", 0) or tokens.peek("sk-1"))
    assert not ConcurrencyLimiter("jobs", 1).acquire("sk-1")
    with pytest.raises(RateLimitExceeded) as raised:
        tokens.throttle("sk-1")
    gate, call = Gate(Source(), site.limits), Call("GET", "/", "192.0.2.1")
    assert gate.refuse(call, gate.enter(call), raised.value).status == 403
    settle(reserved, 50)
    assert control.undeny(key="sk-1")
    assert tokens.hit("sk-1").remaining == 49


def test_top_by_cost_follows_settlements_from_any_worker(site):
    tokens, top = Limiter("tokens", "9000/hour"), site.watch("cost")
    settle(tokens.hit("modest", 500), 5)
    for receipt in [tokens.hit("heavy", 10).receipt] * 2:
        settle(receipt, 700)
    assert [each.cost for each in top()] == [700, 5]


@pytest.mark.parametrize("key", ["whale", "key:whale"])
def test_top_by_cost_sees_a_batch_job_that_makes_no_hits(site, key):
    tokens = Limiter("tokens", "900000/day")
    receipt = tokens.hit(key, 90_000).receipt
    watch = control.Watch([site.store], None, False, "1h", "cost")
    job = f"import tidegate; assert tidegate.settle({receipt!r}, 1200)"
    subprocess.run([sys.executable, "-c", job], check=True)
    watch._ends = 0  # the job reported as it ended
    (found,) = watch.clients()
    assert found == ("tokens", describe_key(key), 0, 0, 1200)
    control.deny(key=found.key)
    assert not tokens.hit(key)


LOOKALIKES = ["bob", "key:bob", "nested:bob", "preflight:bob", "abc.def", "key:abc.def"]
LOOKALIKES += ["key:key:abc.def", "nested:abc.def", "12:34:56", "key:12:34:56"]


@pytest.mark.parametrize("name", ["plan", "mail"])
@pytest.mark.parametrize("key", LOOKALIKES)
def test_a_real_key_never_acts_on_another(cli, name, key):
    site, mail = Site(Rule("plan", "2/hour", key=API_KEY)), Limiter("mail", "2/hour")

    def refused():
        site.get()
        if name == "mail":
            return [each for each in LOOKALIKES if not mail.hit(each)]
        return [each for each in LOOKALIKES if site.get(key=each) != 200]

    cli("deny", "--key", key)
    assert refused() == [key]
    cli("undeny", "--key", key)
    cli("block", name, key)
    assert [each.key for each in control.in_force()] in ([handle_of(key)], [key])
    assert refused() == [key]
    cli("reset", name, key)
    assert set(LOOKALIKES) - set(refused()) == {key}
    cli("override", name, key, "9/hour")
    assert set(LOOKALIKES) - set(refused()) == {key}


@pytest.mark.parametrize("key", ["12:34", "abc.def"])
@pytest.mark.parametrize("in_the_app", [True, False])
def test_a_limiter_finds_the_clients_of_a_rule_by_their_own_keys(tmp_path, key, in_the_app):
    url = f"local://{tmp_path}/limits"
    own = open_store(url)
    site = Site(Rule("plan", "3/hour", key=API_KEY, store=own))
    assert site.get(key=key) == 200
    plan = Limiter("plan", "3/hour", store=own if in_the_app else open_store(url))
    assert plan.usage(key)[0].used == plan.usage(f"key:{key}")[0].used == 1
    plan.block(key, "1h")
    assert site.get(key=key) == 429
    assert plan.unblock(key)
    plan.adjust(key, 1)
    assert [site.get(key=key) for _ in range(2)] == [200, 429]
    for override in plan.override, partial(control.override, "plan", store=plan.store):
        override(key, "9/hour")
        assert plan.usage(key)[0].remaining == 6
        assert len(control.in_force(store=own)) == 1
        assert plan.lift(key)
    plan.reset(key)
    assert site.get(key=key) == 200


@pytest.mark.parametrize("address", ["198.51.100.7", "2001:db8::/56", "unknown"])
def test_what_a_limiter_does_to_an_address_misses_a_key_that_looks_like_it(address):
    site, plan = Site(Rule("plan", "1/hour", key=API_KEY)), Limiter("plan", "1/hour")
    plan.block(address, "1h")
    assert site.get(key=address) == 200
    plan.override(address, "9/hour")
    control.override("plan", address, "9/hour")
    plan.reset(address)
    assert site.get(key=address) == 429
    plan.reset(f"key:{address}")
    assert site.get(key=address) == 200


def test_a_limiter_of_its_own_keeps_every_key_apart(site):
    mail = Limiter("mail", "2/hour")
    mail.hit("key:12:34")
    mail.reset("12:34")
    assert [mail.usage(key)[0].used for key in ("12:34", "key:12:34")] == [0, 1]


def test_a_user_is_not_guessed_at_without_the_guards_normalize(cli):
    guard = LoginGuard("login", normalize=str.strip)
    guard.attempt("Bob", "192.0.2.1").begin().settle()
    assert "give --app" in cli("block", "login", "Bob", status=1)
    assert cli.json("status", "login", "192.0.2.1")["usage"][0]["used"] == 1
    assert "give --app" in cli("reset", "login", "Bob", status=1)


def test_each_key_has_its_own_handle_and_the_same_one_everywhere(site):
    keys, mail = LOOKALIKES[:-2], Limiter("mail", "2/hour")
    top = site.watch("client")
    for key in keys:
        control.deny(key=f"key:{key}!")
        assert (site.get(path="/api", key=key), bool(mail.hit(key))) == (200, True)
        assert not mail.hit(f"key:{key}!")
    for name, form in ("plan", "{}"), ("mail", "{}"), ("deny", "key:{}!"):
        handles = {describe_key(form.format(key)) for key in keys}
        assert {each.key for each in top() if each.name == name} == handles
        assert len(handles) == len(keys)


def test_denying_a_key_that_poses_as_an_address_spares_that_address(cli, site):
    top = site.watch("client", "plan")
    site.get(path="/api", key="198.51.100.7")
    cli("deny", "--key", top()[0].key)
    assert [site.get(path="/api", key="198.51.100.7"), site.get("198.51.100.7")] == [403, 200]
    cli("block", "plan", "key:198.51.100.8")
    assert [site.get(path="/api", key="198.51.100.8"), site.get("198.51.100.8", "/api")] == [
        429,
        200,
    ]


def test_a_rule_is_known_as_one_when_a_limiter_shares_its_name(cli, site):
    Limiter("plan", "5/hour").peek("")
    cli("block", "plan", "abc.def")
    assert site.get(path="/api", key="abc.def") == 429


@pytest.mark.parametrize("by", ["client", "cost"])
def test_replay_ranks_as_top_does_with_refusals_refunds_and_denials(cli, write, by):
    rules = Rule("all", "9/hour", cost=2), Rule("failed", "2/hour", count="failures", path="/a")
    site = Site(*rules, deny=["192.0.2.3"])
    policy = """deny = ["192.0.2.3"]
    [[rules]]\nname = "all"\nrate = "9/hour"\ncost = 2
    [[rules]]\nname = "failed"\nrate = "2/hour"\ncount = "failures"\npath = "/a"
    """
    top, chance, lines = site.watch(by), random.Random(2), []
    for _ in range(60):
        ip, uri = f"192.0.{chance.randrange(6)}.3", chance.choice(["/a", "/b"])
        status = chance.choice([200, 401])
        Gate(Source(), site.limits).enter(Call("GET", uri, ip)).close(status)
        lines.append(json.dumps({"ts": START, "ip": ip, "request": f"GET {uri}", "status": status}))
    options = write("log", "\n".join(lines)), "--policy", write("limits.toml", policy)
    found = cli.json("replay", *options, "--by", by, "--top", 99)["busiest"]
    assert sorted(tuple(each.values()) for each in found) == sorted(top())
