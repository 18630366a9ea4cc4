import json
import logging
import random
import uuid

import pytest

from tests.support.processes import free_port, wait_until
from tests.web.sites import CLIENT, checked
from tidegate import (
    ConfigError,
    Limiter,
    RateLimitExceeded,
    Rule,
    client_ip,
    gate,
    header,
    open_store,
)
from tidegate.gate.settings import Settings
from tidegate.testing import FakeClock
from tidegate.web import decision_for

PREFLIGHT = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
API_KEY = header("X-API-Key", verified=True)


def left(reply):
    return int(reply.headers["ratelimit-remaining"])


@pytest.mark.parametrize(
    "rate", ["5/minute", "5/minute fixed-window", "5/minute sliding-window", "5/minute burst 9"]
)
def test_no_preflight_is_refused_before_a_request_is(rate):
    chance, clock = random.Random(rate), FakeClock()
    limits = gate.Gate(gate.Source(), Settings(rate, store=open_store("memory://", clock=clock)))
    for client in (f"192.0.2.{number}" for number in range(40)):
        preflight = gate.Call("OPTIONS", "/", client, {"access-control-request-method": "PUT"})
        refusal = None
        while refusal is None:
            clock.advance(chance.choice([0, 0, 1, 20]))
            assert limits.enter(preflight).refusal is None
            refusal = limits.enter(gate.Call("PUT", "/", client)).refusal


@pytest.mark.parametrize("dear", [8, 1000])
def test_the_preflight_of_a_request_that_is_too_dear_shuts_out_no_other(dear):
    rule = Rule("all", "10/hour", cost=lambda request: int(request.path[1:]))
    limits, asks = (
        gate.Gate(gate.Source(), Settings(rule)),
        {"access-control-request-method": "PUT"},
    )

    def passes(cost):
        preflight = limits.enter(gate.Call("OPTIONS", f"/{cost}", "192.0.2.1", asks))
        call = gate.Call("PUT", f"/{cost}", "192.0.2.1")
        return preflight.refusal is None and limits.enter(call).refusal is None

    assert [passes(cost) for cost in (5, dear, 1, 4, 1)] == [True, False, True, True, False]


def test_a_bare_rate_counts_each_address_before_the_app_works(site):
    app = site("2/minute")
    assert app.statuses(3) == [200, 200, 429]
    assert app.handled == 2
    assert app.get(peer="198.51.100.8").status == 200


def test_a_refusal_by_one_rule_charges_no_other(site):
    app = site([Rule("user", "2/min"), Rule("site", "10/min", key=lambda _: "all")])
    assert app.statuses(20).count(200) == 2
    assert app.get(peer="198.51.100.8").status == 200
    assert Limiter("site", "10/min", store=app.app.settings.store).peek("all").remaining == 7


def test_costs_by_path(site):
    costs = {"/search": 5, "/search/cheap": 2, "/health": 0, "/users/{id}/export": 3}
    app = site([Rule("address", "12/minute", cost=costs)])
    paths = ["/search", "/search/cheap/x", "/users/7/export", "/health", "/searching"]
    assert [left(app.get(path)) for path in paths] == [7, 5, 2, 2, 1]
    assert app.statuses(2) + app.statuses(2, "/health") == [200, 429, 200, 200]


@pytest.mark.parametrize(
    ("path", "cost"),
    [
        *[(path, 5) for path in ("//search", "/SEARCH", "/health/../search", "/search/../health")],
        *[(path, 1) for path in ("//health", "/HEALTH", "/health/../x", "/health;x")],
        ("/health/", 0),
    ],
)
def test_no_spelling_of_a_path_buys_a_discount(site, path, cost):
    app = site([Rule("address", "10/minute", cost={"/search": 5, "/health": 0})])
    assert left(app.get(path)) == 10 - cost


def test_a_free_request_still_honours_a_block(site):
    app = site([Rule("address", "1/minute", cost={"/health": 0}, block="1h")])
    assert app.statuses(2) == [200, 429]
    assert app.get("/health").headers["retry-after"] == "3600"


@pytest.mark.parametrize(
    "path",
    [
        *("/auth/é/login", "/auth/é/login/", "/auth/É/login/x", "//auth///é/login"),
        *("/x/../auth/é/login", "/auth/./é/login", "/auth/é/login/../../..", "/AUTH/é/Login"),
        *("/auth/é/login\n", "/auth;v=1/é/login", "/auth\\é\\login"),
    ],
)
def test_no_spelling_of_a_path_escapes_its_rule(site, path):
    for pattern in ("/auth/é/login", "/auth/%C3%A9/login/", "/auth/{tenant}/login"):
        assert site([Rule("auth", "0/minute", path=pattern)]).get(path).status == 429


@pytest.mark.parametrize("path", ["/", "/authors", "/auth", "/auth/a/logins", "/x/auth/a/login"])
def test_a_prefix_ends_at_a_segment_boundary(site, path):
    reply = site([Rule("auth", "0/minute", path="/auth/{tenant}/login")]).get(path)
    assert (reply.status, list(reply.headers)) == (200, ["content-type"])


def test_a_rule_has_one_counter_for_all_its_paths(site):
    app = site([Rule("items", "2/minute", path=["/items/{id}", "/items", "/things"])])
    assert [app.get(p).status for p in ("/items/1", "/things", "/items/2")] == [200, 200, 429]


def test_methods(site):
    app = site([Rule("reads", "2/minute", methods=["get"])])
    statuses = [app.get("/", method).status for method in ("GET", "POST", "HEAD", "HEAD", "POST")]
    assert statuses == [200, 200, 200, 429, 200]


@pytest.mark.filterwarnings("ignore:Unknown REQUEST_METHOD")
@pytest.mark.parametrize(
    "method",
    [
        "BATCH",
        "X_REINDEX",
        "PROPPATCH",
        "LOCK",
        "PROPFIND",
        "MKCALENDAR",
        "VERSION-CONTROL",
        "PURGE",
        "QUERY",
    ],
)
def test_extension_methods(site, method):
    app = site([Rule("extension", "0/minute", methods=method.lower())])
    assert [app.get("/", method).status, app.get().status] == [429, 200]


@pytest.mark.parametrize(
    ("pattern", "path"), [("/a,b", "/a,b"), ("/my files", "/my files"), ("/a%2C/b", "/a,/b")]
)
def test_one_path_may_hold_a_comma_or_a_space(site, pattern, path):
    assert site([Rule("a", "0/minute", path=pattern)]).get(path).status == 429


@pytest.mark.parametrize("asynchronous", [False, True])
def test_functions_of_the_request(site, asynchronous):
    def function(plain):
        async def later(request):
            return plain(request)

        return later if asynchronous else plain

    rule = Rule(
        "plan",
        function(lambda r: {"pro": "9/minute", "none": "0/minute"}[r.headers["X-Plan"]]),
        key=function(lambda r: int(r.cookies["user"])),
        cost=function(lambda r: len(r.path)),
        skip=function(lambda r: r.method == "DELETE"),
    )
    app = site([rule])
    pro = {"X-Plan": "pro", "Cookie": "theme=dark; user=7"}
    assert left(app.get("/abc", headers=pro)) == 5
    assert left(app.get("/a", peer="198.51.100.8", headers=pro)) == 3
    assert left(app.get("/a", headers={**pro, "Cookie": "user=8"})) == 7
    assert app.get(headers={**pro, "X-Plan": "none"}).status == 429
    assert app.get("/", "DELETE").status == 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": lambda _: None}, "exempt requests with skip="),
        ({"key": lambda _: object()}, "such as its id"),
        ({"cost": lambda _: -1}, "0 or more"),
    ],
)
def test_a_function_with_a_bad_answer_admits_nobody(site, options, message):
    app = site([Rule("a", **{"rate": "5/minute", **options})])
    with pytest.raises((TypeError, ValueError), match=message):
        app.get()
    assert app.handled == 0


@pytest.mark.parametrize(
    ("victim", "forged"),
    [(CLIENT, CLIENT), ("2001:db8::1", "2001:db8::/56"), (None, "unknown")],
)
def test_a_header_cannot_spend_the_allowance_of_an_address(site, victim, forged):
    app = site([Rule("plan", "1/minute", key=API_KEY)])
    for value in (forged, f"key:{forged}", f"preflight:{forged}"):
        assert app.statuses(2, peer="203.0.113.1", headers={"X-API-Key": value}) == [200, 429]
    assert app.statuses(2, peer=victim) == [200, 429]
    assert app.get("/", "OPTIONS", peer=victim, headers=PREFLIGHT).status == 200


def test_one_credential_has_one_allowance_however_it_is_spelled(site):
    app = site([Rule("token", "1/minute", key=header("Authorization", verified=True))])
    values = ["Bearer abc", "bearer  abc ", "Bearer ABC"]
    assert [app.get(headers={"Authorization": v}).status for v in values] == [200, 429, 200]


def test_logs_show_addresses_and_never_a_credential(site, caplog):
    caplog.set_level(logging.INFO, "tidegate")
    app = site([Rule("plan", "0/minute", key=API_KEY, block="1s")])
    # Lines are spaced out, and earlier tests may have used up this second's.
    for headers, line in ({"X-API-Key": "s3cret"}, "#"), ({}, CLIENT):
        wait_until(
            lambda h=headers, line=line: app.get(headers=h) and f"refused {line}" in caplog.text,
            "a line",
        )
    assert "s3cret" not in caplog.text


def test_key_functions_may_return_an_id_or_the_address():
    user = uuid.uuid4()
    for function, key in ((lambda _: user, str(user)), (lambda r: client_ip(r), CLIENT)):
        request = gate.Call("GET", "/", CLIENT)
        assert checked(Settings([Rule("a", "1/s", key=function)]), request).decision.key == key


@pytest.mark.parametrize(
    ("count", "counted"),
    [("failures", 401), ("successes", 302), (lambda status: status == 503, 503)],
)
def test_counting_by_the_response(site, count, counted):
    answers = [status for status in (302, 401, 503) if status != counted] * 3 + [counted] * 2
    app = site([Rule("a", "2/minute", count=count)], lambda _: answers.pop(0))
    assert [left(app.get()) for _ in range(8)] == [2] * 6 + [1, 0]
    assert app.get().status == 429


@pytest.mark.parametrize("cost", [1, 400])
def test_a_success_is_refunded_though_the_app_has_read_its_decision(site, cost):
    skipped = Rule("b", "1000/hour", cost=cost, skip=lambda _: True)
    rules = [Rule("a", "2/hour", count="failures"), skipped]
    app = site(rules, lambda carrier: decision_for(carrier) and 200)
    assert app.statuses(4) == [200] * 4


def test_an_app_that_raises_has_answered_500(site):
    app = site([Rule("a", "1/minute", count="failures")], lambda _: 1 / 0)
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            app.get()


def test_only_settled_charges_start_a_block():
    clock = FakeClock(idle=None)
    rule = Rule("a", "2/minute", count="failures", block="1h", algorithm="sliding-log")
    settings = Settings([rule], store=open_store("memory://", clock=clock))

    def begin():
        ticket = checked(settings, gate.Call("POST", "/", CLIENT))
        return ticket.refusal.retry_after if ticket.refusal else ticket

    first, second = begin(), begin()
    first.close(401)
    assert begin() == 60
    second.close(200)
    begin().close()  # leaving before any response earns no refund
    assert begin() == 3600
    clock.advance(600)
    assert begin() == 3000
    settings.limits.all[0].limiter.reset(CLIENT)
    assert [begin().refusal, begin().refusal, begin()] == [None, None, 60]


def test_a_shadow_rule_refuses_nobody_delays_nobody_and_writes_no_header(site):
    shadow = Rule("trial", "1/minute", shadow=True, max_wait="1h", concurrency=1)
    seen = []
    app = site([shadow], lambda carrier: seen.append(decision_for(carrier).would_refuse))
    assert [list(app.get().headers) for _ in range(2)] == [["content-type"]] * 2
    assert seen == [False, True]
    headers = site([shadow, Rule("real", "5/minute")]).get().headers
    assert (headers["ratelimit-limit"], headers["ratelimit-policy"]) == ("5", "5;w=60")


def test_a_refusal_that_the_app_raises_has_no_quota_headers(site):
    limiter = Limiter("login", "1/hour", store=open_store("memory://", clock=FakeClock()))
    limiter.hit("alice")

    def handler(_):
        raise RateLimitExceeded(limiter.hit("alice"))

    reply = site("100/minute", handler).get()
    assert (reply.status, reply.headers["retry-after"]) == (429, "3600")
    assert not [name for name in reply.headers if "ratelimit" in name]


def test_nested_middleware_counts_each_rule_once_and_writes_each_header_once(site):
    app = site("3/minute")
    store = app.app.settings.store
    app.app = type(app.app)(app.app, "100/minute", store=store, trusted_proxies=1)
    forwarded = {"X-Forwarded-For": "192.0.2.1"}
    assert [left(app.get(headers=forwarded)) for _ in range(3)] == [2, 1, 0]
    assert [app.get(headers=forwarded).status, app.get().status] == [429, 200]


@pytest.mark.parametrize(
    ("policies", "statuses"),
    [
        (["allow"], [200, 200]),
        (["allow", "local"], [200, 429]),
        (["allow", "deny", "local"], [503, 503]),
    ],
)
def test_the_strictest_outage_policy_decides(site, policies, statuses):
    rules = [Rule(policy, "1/hour", on_outage=policy, count="successes") for policy in policies]
    app = site(rules, store=f"redis://127.0.0.1:{free_port()}")
    replies = [app.get(), app.get()]
    assert [reply.status for reply in replies] == statuses
    if statuses[0] == 503:
        assert "unavailable" in json.loads(replies[0].body)["error"]
        assert "retry-after" in replies[0].headers
        assert "ratelimit-limit" not in replies[0].headers


def test_switched_off(site):
    assert site("0/minute", deny=[CLIENT], enabled=False).get().status == 200


def test_thousands_of_header_rules_are_each_compared_with_their_own_guard(monkeypatch):
    compared, guards = [], Rule.guards
    monkeypatch.setattr(Rule, "guards", lambda *pair: compared.append(pair) or guards(*pair))
    rules = [
        Rule(f"{kind}-{n}", "1/s", path=f"/{n}", key=key)
        for n in range(3000)
        for kind, key in (("address", client_ip), ("plan", header("X-API-Key")))
    ]
    assert len(Settings(rules, store="memory://").limits.match("GET", "/2999").costs) == 2
    assert len(compared) == 3000


def test_what_is_remembered_about_paths_is_bounded():
    limits = Settings([Rule(f"r{n}", "1/s", path=f"/{n}") for n in range(200)]).limits
    first = limits.match("GET", "/0")
    assert limits.match("GET", "/0") is first
    for number in range(5000):
        costs = limits.match("GET", f"/{number % 200}/{number}").costs
        assert [limit.rule.name for limit, _ in costs] == [f"r{number % 200}"]
    assert limits.match("GET", "/0") is not first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": "5/fortnite"}, "rule 'a': unknown period 'fortnite'"),
        ({"rate": None}, "needs a rate"),
        ({"rate": 0}, "a rate is text"),
        ({"key": "user"}, "'header:NAME'"),
        ({"key": "header:HTTP_X_API_KEY"}, "'X-Api-Key'"),
        ({"cost": 1.5}, "whole number"),
        ({"cost": {"/a": -1}}, "whole number"),
        ({"cost": {"search": 5}}, "start with a slash"),
        ({"path": "/api/*"}, "is a prefix"),
        ({"path": "/users/<int:id>"}, "'{name}'"),
        ({"path": "/users/:id"}, "'{name}'"),
        ({"path": "/files/{rest:path}"}, "prefix already"),
        ({"path": []}, "path must be"),
        *[({"path": f"/a{gap}/b"}, "looks like several") for gap in (", ", ",", " ", ";", "|")],
        ({"cost": {"/a, /b": 2}}, "looks like several"),
        *[({"methods": every}, "leave it out") for every in ("*", "ALL", ["any"], "")],
        ({"methods": ["GET", "PSOT"]}, "'PSOT' is not an HTTP method; did you mean 'POST'"),
        *[({"methods": slip}, "did you mean") for slip in ("GTE", "DELET", "OPTION", "PATH")],
        ({"methods": "GET|POST"}, "not an HTTP method"),
        ({"methods": "UNSAFE"}, "not an HTTP method"),
        ({"skip": True}, "function of the request"),
        ({"count": "errors"}, "'failures'"),
        ({"max_wait": -1}, "max_wait"),
        ({"concurrency": 0}, "1 or more"),
        ({"rate": None, "concurrency": 1, "block": "1h"}, "apply to a rate"),
        ({"on_outage": "open"}, "on_outage"),
    ],
)
def test_a_bad_rule_is_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        Rule("a", **{"rate": "1/s", **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": "5/fortnite"}, "fortnite"),
        ({"rules": 100}, "list of Rule"),
        ({"rules": [Rule("a", "1/s"), Rule("a", "2/s")]}, "two rules are named 'a'"),
        ({"rules": [Rule("a", "1/s", store="memory://")], "store": "local://"}, "another store"),
        ({"trusted_proxy": []}, "no option 'trusted_proxy'"),
        ({"trusted_proxies": True}, "choose their own address"),
        ({"trusted_proxies": ["*"]}, "cannot hold"),
        ({"allow": ["10.0.0.1/8"]}, "write '10.0.0.0/8'"),
        ({"proxy_header": "X-Real-IP"}, "name them with trusted_proxies"),
        ({"ipv6_prefix": 0}, "ipv6_prefix"),
        ({"headers": "draft-9"}, "draft-8"),
        ({"headers": ["draft-7", "draft-8"]}, "choose one"),
        ({"on_refusal": "html"}, "on_refusal"),
        (
            {
                "rules": [Rule("a", "1/min", max_wait=1)],
                "store": "cloudflare-kv+http://:t@127.0.0.1",
            },
            "Durable Objects",
        ),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        Settings(**options)


@pytest.mark.parametrize(
    ("address_rule", "guarded"),
    [
        ({}, True),
        ({"path": "/{version}", "methods": ["GET", "POST"]}, True),
        ({"path": "/api/v1"}, False),
        ({"methods": ["GET"]}, False),
        ({"shadow": True}, False),
        ({"rate": "unlimited"}, False),
        ({"path": ["/other", "/API"]}, True),
        ({"key": lambda _: "all"}, False),
    ],
)
def test_a_header_key_needs_an_address_rule_over_the_same_requests(address_rule, guarded):
    plan = Rule("plan", "5/s", key=header("X-API-Key"), path="/api", methods=["POST"])
    rules = [plan, Rule("address", **{"rate": "9/s", **address_rule})]
    if guarded:
        assert len(Settings(rules).rules) == 2
    else:
        with pytest.raises(ConfigError, match=r"rule 'plan'.*verified=True"):
            Settings(rules)
