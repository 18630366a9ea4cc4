"""What every web layer does alike, and then what every framework's route limits do alike."""

import asyncio
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.frameworks import layers
from tests.frameworks.layers import FRAMEWORKS, LAYERS, PEER, Route
from tests.frameworks.litestar_layer import litestar
from tests.frameworks.ninja_layers import NINJA
from tests.support.processes import free_port
from tidegate import ConfigError, Limiter, LoginGuard, Rule, client_ip, control, header, open_store
from tidegate.controls.heartbeat import clashes
from tidegate.runtime.native import COMPILED
from tidegate.stores.memory.store import MemoryStore
from tidegate.testing import FakeClock
from tidegate.testing.adapter import AdapterContract, Reply

OTHER = "198.51.100.9"
PREFLIGHT = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}


def builder(layer, cleanup):
    def build(routes=None, **options):
        plain = {path: Route() for path in ("/", "/api/search", "/apiary", "/health")}
        return layer(routes or plain, options, cleanup)

    return build


@pytest.fixture(params=[*LAYERS, *NINJA, litestar])
def build(request, cleanup, tidegate_clock):
    return builder(request.param, cleanup)


@pytest.fixture(params=FRAMEWORKS + NINJA)
def framework(request, cleanup, tidegate_clock):
    return builder(request.param, cleanup)


@pytest.fixture
def limited(framework):
    """Builds an app whose one route has these limits."""

    def build(*limits, handler=Route().handler, **options):  # noqa: B008
        return framework({"/": Route(limits, handler)}, **options)

    return build


def quota(response):
    names = ("Limit", "Remaining", "Reset", "Policy")
    return [response.headers.get(f"RateLimit-{name}") for name in names]


def test_refusal_is_the_documented_response(build):
    client = build(rules="2/minute token-bucket")
    assert quota(client.get()) == ["2", "1", "30", "2;w=60"]
    client.get()
    refused = client.get()
    assert refused.status_code == 429
    assert quota(refused) == ["2", "0", "30", "2;w=60"]
    assert refused.headers["Retry-After"] == "30"
    assert refused.headers["Cache-Control"] == "no-store"
    assert refused.headers["Content-Type"] == "application/json"
    assert refused.json() == {"error": "rate limit exceeded, retry in 30 seconds"}
    assert client.get(peer=OTHER).status_code == 200


class TestTheContract(AdapterContract):
    @pytest.fixture
    def serve(self, build):
        def start(handler, **options):
            client = build(dict.fromkeys(self.paths, Route((), lambda _: handler())), **options)

            def send(call):
                try:
                    reply = client.request(call.method, call.path, call.peer, headers=call.headers)
                except ZeroDivisionError:  # which a WSGI server would answer
                    return Reply(500, {})
                return Reply(reply.status_code, reply.headers)

            return send

        return start


def test_a_browser_is_refused_with_a_page(build):
    client = build(rules="1/hour")
    client.get()
    page = client.get(headers={"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"})
    assert (page.status_code, page.headers["Content-Type"]) == (429, "text/html; charset=utf-8")
    assert "<p>Try again in 60 minutes.</p>" in page.text


def test_a_page_on_another_origin_can_read_a_refusal_unless_it_sent_a_cookie(build):
    client, origin = build(rules="0/hour"), {"Origin": "https://app.example"}
    headers = client.get(headers=origin).headers
    assert headers["Access-Control-Allow-Origin"] == "*"
    assert "ratelimit-limit" in headers["Access-Control-Expose-Headers"].lower()
    for sent in {}, origin | {"Cookie": "a=b"}:
        assert "Access-Control-Allow-Origin" not in client.get(headers=sent).headers


def test_unknown_paths_and_bad_tokens_are_counted(build):
    client = build(rules="4/minute")
    assert client.get("/nowhere").status_code == 404
    assert client.statuses(5, "/?status=401") == [401, 401, 401, 429, 429]


def test_ipv6_is_grouped_and_no_address_is_one_key(build):
    client = build(rules="1/minute")
    peers = ["2001:db8::1", "2001:db8:0:ff::2", "2001:db8:0:100::1", "", ""]
    assert [client.get(peer=peer).status_code for peer in peers] == [200, 429, 200, 200, 429]


def test_paths_methods_and_costs(build):
    client = build(
        rules=[
            Rule("address", "10/minute", cost={"/api/search": 5, "/health": 0}),
            Rule("writes", "1/minute", path="/api", methods=["POST"]),
        ]
    )
    assert client.statuses(2, "/api/search", "POST") == [200, 429]
    assert client.post("/apiary").headers["RateLimit-Remaining"] == "4"
    assert client.get("/api/search").status_code == 429
    assert client.statuses(11, "/health") == [200] * 11


def test_plans_by_header_with_sync_and_async_functions(build):
    async def plan_for(request):
        return "3/minute" if request.headers.get("X-API-Key") == "pro" else "1/minute"

    client = build(
        rules=[
            Rule("address", "100/minute", skip=lambda request: client_ip(request) == OTHER),
            Rule("plan", plan_for, key=header("X-API-Key")),
        ]
    )
    assert client.statuses(4, headers={"X-API-Key": "pro"}) == [200, 200, 200, 429]
    assert client.statuses(2, headers={"X-API-Key": "free"}) == [200, 429]
    assert client.statuses(2) == [200, 429]


def test_header_formats(build):
    headers = build(rules="2/minute token-bucket", headers=["draft-7", "legacy"]).get().headers
    assert headers["RateLimit"] == "limit=2, remaining=1, reset=30"
    assert headers["X-RateLimit-Remaining"] == "1"
    assert "RateLimit-Limit" not in headers


@pytest.mark.parametrize("cost", [1, 5])
def test_preflights_outlast_requests_by_one(build, cost):
    client = build(rules=Rule("all", f"{2 * cost}/minute", cost=cost))
    for status in 200, 200, 429:
        assert client.request("OPTIONS", "/", headers=PREFLIGHT).status_code == 200
        assert client.post().status_code == status
    assert client.statuses(1, "/", "OPTIONS", headers=PREFLIGHT) == [429]


@pytest.mark.parametrize(
    ("extra", "body"),
    [({}, b"{}"), ({"Cookie": "a=b"}, b""), ({"Authorization": "a"}, b""), ({"X-Key": "a"}, b"")],
    ids=["body", "cookie", "authorization", "key"],
)
def test_a_request_dressed_as_a_preflight_gets_no_second_allowance(build, extra, body):
    client = build(rules=[Rule("all", "1/minute"), Rule("plan", "9/minute", key=header("X-Key"))])
    assert client.post().status_code == 200
    assert client.statuses(1, "/", "OPTIONS", headers=PREFLIGHT | extra, content=body) == [429]


def test_a_routes_counts_outlast_a_change_of_its_rate(limited):
    assert limited({"rate": "3/hour"}).statuses(3) == [200] * 3
    assert limited({"rate": "4/hour"}).statuses(2) == [200, 429]


def test_a_rule_that_is_named_as_a_bare_rate_takes_over_its_counts(build):
    assert build(rules="3/hour").statuses(3) == [200] * 3
    assert build(rules=Rule("3/hour", "4/hour")).statuses(2) == [200, 429]


def test_apps_with_different_bare_rates_count_apart(build):
    assert build(rules="100/hour").statuses(5) == [200] * 5
    assert build(rules="2/hour").statuses(3) == [200, 200, 429]


@pytest.mark.parametrize(("policy", "statuses"), [("allow", [200, 200]), ("deny", [503, 503])])
def test_store_outage(build, policy, statuses):
    rules = [Rule("api", "1/minute", on_outage=policy)]
    assert build(rules=rules, store=f"redis://127.0.0.1:{free_port()}").statuses(2) == statuses


def test_policy_file(build, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text('[[rules]]\nname = "api"\nrate = "1/minute"\npath = "/api"\n')
    client = build(policy=policy)
    assert client.statuses(2, "/api/search") + client.statuses(2) == [200, 429, 200, 200]


def test_a_bad_rate_fails_before_any_request(build):
    with pytest.raises(ConfigError, match="fortnite"):
        app = build(rules="5/fortnite").app
        receive = partial(asyncio.sleep, 0, {"type": "lifespan.startup"})
        asyncio.run(app({"type": "lifespan"}, receive, asyncio.Queue().put))


def guarded_login(failures):
    guard = LoginGuard("login", failures=failures)

    def login(query):
        with guard.attempt("alice", PEER):
            return 401

    return login


def test_a_refused_login_is_a_429_without_quota_headers(build):
    client = build({"/": Route(handler=guarded_login("2/15min"))}, rules="100/minute")
    assert client.statuses(2) == [401, 401]
    refused = client.get()
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "3600")
    assert quota(refused) == [None] * 4


def test_route_limit_alone(limited):
    client = limited({"rate": "2/minute token-bucket"})
    assert quota(client.get()) == ["2", "1", "30", "2;w=60"]
    assert quota(client.get("/?status=404")) == ["2", "0", "60", "2;w=60"]
    refused = client.get()
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "30")
    assert quota(refused) == ["2", "0", "30", "2;w=60"]
    assert client.get(peer=OTHER).status_code == 200


def test_a_bad_route_limit_fails_where_it_is_written(limited):
    with pytest.raises(ConfigError, match="fortnite"):
        limited({"rate": "5/fortnite"})


def test_a_refusal_raised_in_a_limited_route_needs_no_middleware(limited):
    outbound = Limiter("outbound", "1/minute")
    client = limited(
        {"rate": "9/minute"}, handler=lambda query: outbound.throttle("", timeout=0) and 200
    )
    assert client.get().status_code == 200
    refused = client.get()
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "60")


@pytest.mark.parametrize(("app_rate", "route_rate"), [(100, 5), (5, 100)])
def test_headers_are_written_once_for_the_tighter_limit(limited, app_rate, route_rate):
    client = limited(
        {"rate": f"{route_rate}/minute token-bucket"}, rules=f"{app_rate}/minute token-bucket"
    )
    assert quota(client.get())[:3] == ["5", "4", "12"]
    assert client.statuses(4) == [200] * 4
    assert quota(client.get())[:3] == ["5", "0", "12"]


def test_the_first_charge_stands_when_a_route_refuses(framework):
    client = framework({"/": Route(({"rate": "1/hour"},)), "/b": Route()}, rules="10/minute")
    assert client.statuses(3) == [200, 429, 429]
    assert client.get("/b").headers["RateLimit-Remaining"] == "6"


def test_route_limits_inherit_proxies_headers_allow_and_store(limited, tidegate_store):
    options = {"trusted_proxies": [PEER], "headers": "legacy", "allow": [OTHER]}
    store = open_store("memory://")
    client = limited({"rate": "1/hour", "name": "export"}, rules="9/minute", store=store, **options)
    first = client.get(headers={"X-Forwarded-For": "192.0.2.1"})
    assert (first.headers["X-RateLimit-Limit"], quota(first)[0]) == ("1", None)
    assert client.statuses(2, headers={"X-Forwarded-For": "192.0.2.2"}) == [200, 429]
    assert client.statuses(2, peer=OTHER) == [200, 200]
    assert not Limiter("export", "1/hour", store=store).peek("192.0.2.1")


def test_handlers_with_one_name_count_apart(framework):
    routes = {path: Route(({"rate": "2/minute"},)) for path in ("/a", "/b")}
    client = framework(routes)
    assert client.statuses(3, "/a") == client.statuses(3, "/b") == [200, 200, 429]


def test_the_counter_belongs_to_the_route_and_not_the_url(framework):
    client = framework({"/items/{id}": Route(({"rate": "1/minute"},))})
    assert [client.get(f"/items/{id}").status_code for id in (1, 2)] == [200, 429]


def test_workers_agree_whatever_order_requests_come_in(framework):
    routes = {path: Route(({"rate": "9/hour"}, {"rate": "1/hour"})) for path in ("/a", "/b")}
    assert framework(routes).statuses(1, "/a") == [200]
    other_worker = framework(routes)
    assert other_worker.statuses(1, "/b") + other_worker.statuses(1, "/a") == [200, 429]


def test_a_name_shares_one_counter_among_routes(framework):
    routes = {path: Route(({"rate": "1/minute", "name": "mail"},)) for path in ("/a", "/b")}
    client = framework(routes)
    assert client.statuses(1, "/a") + client.statuses(1, "/b") == [200, 429]


def test_stacked_limits_of_one_period_count_apart(limited):
    client = limited({"rate": "4/minute"}, {"rate": "3/minute"})
    assert client.statuses(4) == [200, 200, 200, 429]


@pytest.mark.parametrize("order", [1, -1])
def test_a_refusal_by_one_stacked_limit_charges_no_other(limited, order):
    client = limited(
        *[{"rate": "3/minute", "key": lambda request: "all"}, {"rate": "2/hour"}][::order]
    )
    assert client.statuses(6) == [200, 200, 429, 429, 429, 429]
    assert client.statuses(2, peer=OTHER) == [200, 429]


def test_stacked_limits_are_one_step_of_the_store(limited):
    steps = []

    class Counting(MemoryStore):
        def run(self, operation):
            steps.append(len(operation.keys))
            return super().run(operation)

    store = Counting("memory://", clock=None, timeout=None)
    client = limited(*({"rate": rate, "store": store} for rate in ("9/hour", "1/minute", "1/hour")))
    client.get()
    steps.clear()
    refused = client.get()
    assert (steps, refused.status_code) == ([3], 429)
    assert int(refused.headers["Retry-After"]) > 3000


@pytest.mark.parametrize("options", [{}, {"rules": "9/minute"}], ids=["alone", "middleware"])
def test_a_denial_is_the_same_from_a_routes_limit(limited, options):
    control.deny(PEER)
    denied = limited({"rate": "1/minute", "key": lambda request: "all"}, **options).get()
    assert (denied.status_code, denied.json()) == (403, {"error": "forbidden"})


def calls_in_a_request(client):
    """Count the functions of the gate and the adapters that start or resume, in any thread."""
    calls = []

    def note(frame, event, _):
        if event == "call" and re.search(r"tidegate.(web|gate)", frame.f_code.co_filename):
            calls.append(frame.f_code.co_qualname)

    client.statuses(2)
    threading.setprofile(note)
    sys.setprofile(note)
    try:
        assert client.get().status_code == 200
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return calls


@pytest.mark.skipif(COMPILED, reason="a profiler cannot see compiled calls")
@pytest.mark.parametrize(
    ("layer", "for_a_rule", "for_a_route"),
    [
        (layers.asgi, 30, None),
        (layers.wsgi, 28, None),
        (layers.starlette, 33, 38),
        (layers.fastapi, 33, 38),
        (layers.flask, 31, 33),
        (layers.django, 24, 26),
        (layers.rest_framework, 24, 38),
        (NINJA[0], 24, 32),
    ],
)
def test_the_calls_that_one_request_makes(layer, for_a_rule, for_a_route, cleanup):
    build = builder(layer, cleanup)
    calls = calls_in_a_request(build(rules="9/minute"))
    assert 0 < len(calls) <= for_a_rule, calls
    if for_a_route is not None:
        calls = calls_in_a_request(build({"/": Route(({"rate": "9/minute"},))}))
        assert 0 < len(calls) <= for_a_route, calls


def test_route_functions_get_the_frameworks_request(limited):
    async def tenant(request):
        query = next(
            filter(None, (getattr(request, n, 0) for n in ("query_params", "args", "GET")))
        )
        return query["tenant"]

    client = limited({"rate": "4/minute", "key": tenant, "cost": lambda request: 2})
    assert client.statuses(3, "/?tenant=a") == client.statuses(3, "/?tenant=b") == [200, 200, 429]


def test_route_methods_and_skip(limited):
    def is_staff(request):
        return request.headers.get("X-Staff") == "yes"

    client = limited({"rate": "1/minute", "methods": ["POST"], "skip": is_staff})
    assert client.statuses(2) + client.statuses(2, method="POST") == [200, 200, 200, 429]
    assert client.post(headers={"X-Staff": "yes"}).status_code == 200


def test_a_route_keyed_on_a_header_needs_an_address_limit(limited):
    by_key = {"rate": "1/minute", "key": header("X-API-Key")}
    assert limited(by_key).get(headers={"X-API-Key": "a"}).status_code == 500
    assert limited({"rate": "9/minute", "key": client_ip}, by_key).statuses(
        2, headers={"X-API-Key": "b"}
    ) == [200, 429]
    assert limited(by_key, rules="9/minute").statuses(2, headers={"X-API-Key": "c"}) == [200, 429]


@pytest.mark.parametrize("options", [{}, {"rules": "100/minute"}], ids=["alone", "middleware"])
class TestSettling:
    def test_counting_successes_only(self, limited, options):
        def handler(query):
            return int(query.get("status", 200))

        client = limited({"rate": "1/minute", "count": "successes"}, handler=handler, **options)
        assert client.statuses(2, "/?status=400") == [400, 400]
        assert client.statuses(2, "/?status=crash") == [500, 500]
        assert client.statuses(2) == [200, 429]

    def test_a_slot_is_held_until_the_stream_ends(self, limited, options):
        streaming, finish = threading.Event(), threading.Event()

        def chunks():
            yield b"a"
            streaming.set()
            assert finish.wait(30)
            yield b"b"

        answers = iter([chunks(), 200, 200])
        client = limited({"concurrency": 1}, handler=lambda query: next(answers), **options)
        with ThreadPoolExecutor() as pool:
            first = pool.submit(client.get)
            assert streaming.wait(30)
            refused = client.get()
            preflight = client.request("OPTIONS", "/", headers=PREFLIGHT)
            finish.set()
        assert preflight.status_code == 429
        assert (refused.status_code, first.result().content) == (429, b"ab")
        assert client.get().status_code == 200

    def test_a_slot_is_freed_by_an_error(self, limited, options):
        client = limited({"concurrency": 1}, **options)
        assert client.statuses(2, "/?status=crash") + client.statuses(2) == [500, 500, 200, 200]


def test_max_wait_delays_a_request_instead_of_refusing_it(limited, tidegate_clock):
    client = limited({"rate": "1/second", "max_wait": "2s"})
    started = tidegate_clock.time()
    assert client.statuses(3) == [200] * 3
    assert tidegate_clock.time() - started == 2


def test_on_refusal_replaces_a_routes_response_too(limited):
    def on_refusal(request, decision):
        return {"limit": decision.name, "client": client_ip(request)}

    client = limited({"rate": "1/minute", "name": "own"}, on_refusal=on_refusal)
    client.get()
    refused = client.get()
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "60")
    assert refused.json() == {"limit": "own", "client": PEER}


def test_one_switch_turns_everything_off(limited):
    assert limited({"rate": "1/hour"}, rules="1/hour", enabled=False).statuses(3) == [200] * 3


def test_a_route_limit_may_not_take_a_rules_name(limited):
    client = limited({"rate": "5/hour", "name": "api"}, rules=[Rule("api", "9/hour")])
    assert client.get().status_code == 500


class DistantStore(MemoryStore):
    """Counts the calls that would hold up an event loop if they crossed a network."""

    remote = True
    blocking_calls = 0

    def run(self, operation):
        self.blocking_calls += asyncio._get_running_loop() is not None
        return super().run(operation)

    async def perform(self, io, operation):
        return self.run(operation) if io.blocking else super().run(operation)


@pytest.mark.parametrize("options", [{}, {"rules": "9/minute"}], ids=["alone", "middleware"])
def test_no_call_to_a_network_store_blocks_an_event_loop(limited, options):
    store = DistantStore("memory://", clock=None, timeout=None)
    limits = [{"rate": "5/hour", "count": "failures", "concurrency": 1}, {"rate": "2/hour"}]
    if options:
        client = limited(*limits, store=store, **options)
    else:
        client = limited(*(each | {"store": store} for each in limits))
    assert client.statuses(1, "/?status=crash") + client.statuses(2) == [500, 200, 429]
    assert store.blocking_calls == 0


@pytest.mark.parametrize("layer", [layers.flask, layers.fastapi])
def test_versions_of_one_app_with_other_routes_raise_no_alarm(layer, cleanup, tmp_path):
    clock, login = FakeClock(), {"/login": Route([{"rate": "99/hour"}])}
    stores = [open_store(f"local://{tmp_path}", clock=clock) for _ in range(2)]
    apps = [
        layer({path: Route(), **login}, {"rules": "99/hour", "store": store}, cleanup)
        for path, store in zip(["/cart", "/basket"], stores, strict=True)
    ]
    for _ in range(8):
        assert [app.get("/login").status_code for app in apps] == [200, 200]
        clock.advance(120)
    assert not clashes(stores[0])
    for store in stores:
        store.close()
