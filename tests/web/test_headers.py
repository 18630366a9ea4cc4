import json
import pickle

import http_sf
import pydantic
import pytest
import starlette.responses
import werkzeug

from tidegate import ConfigError, Limiter, LoginGuard, Rule, hit_all
from tidegate.core.exceeded import ProviderLimitExceeded


def quota(reply):
    return {name: value for name, value in reply.headers.items() if "ratelimit" in name}


def test_the_default_refusal(site):
    app = site("2/minute")
    app.statuses(2)
    reply = app.get()
    assert reply.body == b'{"error": "rate limit exceeded, retry in 60 seconds"}'
    assert reply.headers == {
        "retry-after": "60",
        "ratelimit-limit": "2",
        "ratelimit-remaining": "0",
        "ratelimit-reset": "60",
        "ratelimit-policy": "2;w=60",
        "cache-control": "no-store",
        "content-type": "application/json",
        "content-length": str(len(reply.body)),
    }


DRAFT_6 = {
    "ratelimit-limit": "100",
    "ratelimit-remaining": "98",
    "ratelimit-reset": "900",
    "ratelimit-policy": "100;w=900",
}
DRAFT_7 = {"ratelimit": "limit=100, remaining=98, reset=900", "ratelimit-policy": "100;w=900"}
DRAFT_8 = {"ratelimit": '"api";r=98;t=900', "ratelimit-policy": '"api";q=100;w=900'}
LEGACY = {
    "x-ratelimit-limit": "100",
    "x-ratelimit-remaining": "98",
    "x-ratelimit-reset": "1800000900",
}


@pytest.mark.parametrize(
    ("formats", "expected"),
    [
        ("draft-6", DRAFT_6),
        ("draft-7", DRAFT_7),
        ("draft-8", DRAFT_8),
        ("legacy", LEGACY),
        (["draft-6", "draft-7", "legacy"], DRAFT_6 | DRAFT_7 | LEGACY),
        (["draft-8", "draft-6"], DRAFT_6 | DRAFT_8),
        (None, {}),
    ],
)
def test_formats(site, formats, expected):
    app = site([Rule("api", "100/15min")], headers=formats)
    app.get()
    assert quota(app.get()) == expected


@pytest.mark.parametrize("formats", ["draft-6", None])
def test_waiting_as_told_works(site, formats):
    app = site("1/10s", headers=formats)
    app.get()
    app.clock.advance(0.4)
    assert app.get().headers["retry-after"] == "10"
    app.clock.advance(10)
    assert app.get().status == 200


def test_a_cost_that_can_never_fit_says_so(site):
    reply = site([Rule("api", "3/minute", cost=4)]).get()
    assert (reply.status, reply.headers["ratelimit-remaining"]) == (429, "3")
    assert "retry-after" not in reply.headers
    assert "costs more than" in json.loads(reply.body)["error"]


def test_the_tightest_limit_is_reported_and_no_quota_is_listed_twice(site):
    app = site([Rule("a", "100/minute; 5/hour"), Rule("b", "5/s; 10/100ms burst 20")])
    assert quota(app.get()) == {
        "ratelimit-limit": "5",
        "ratelimit-remaining": "4",
        "ratelimit-reset": "3600",
        "ratelimit-policy": "5;w=3600, 100;w=60",
    }


def test_any_name_makes_a_valid_structured_field(site):
    rules = [Rule('50% "é" \\', "2/s; 9/day"), Rule("b", "10/100ms burst 20")]
    headers = site(rules, headers="draft-8").get().headers
    name = '50% "%C3%A9" \\'
    assert http_sf.parse(headers["ratelimit"].encode(), tltype="list") == [
        (f"{name}-1s", {"r": 1, "t": 1})
    ]
    assert http_sf.parse(headers["ratelimit-policy"].encode(), tltype="list") == [
        (f"{name}-1s", {"q": 2, "w": 1}),
        (f"{name}-86400s", {"q": 9, "w": 86400}),
        ("b", {"q": 100, "w": 1, "tidegate-burst": 20}),
    ]


def test_the_apps_own_headers_stay_unless_they_would_be_repeated(site):
    theirs = [("RateLimit-Limit", "9000"), ("Cache-Control", "public")]
    headers = site("2/minute", app_headers=theirs).get().headers
    assert (headers["ratelimit-limit"], headers["cache-control"]) == ("2", "public")


@pytest.mark.parametrize(
    ("options", "headers"),
    [({"on_refusal": "problem+json"}, {}), ({}, {"Accept": "application/problem+json"})],
)
def test_problem_details(site, options, headers):
    app = site([Rule("day", "1/day"), Rule("loose", "9/day")], **options)
    app.get()
    reply = app.get(headers=headers)
    assert reply.headers["content-type"] == "application/problem+json"
    assert json.loads(reply.body) == {
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Quota Exceeded",
        "status": 429,
        "detail": "rate limit exceeded, retry in 86400 seconds",
        "violated-policies": ["day"],
    }


@pytest.mark.parametrize("form", ["json", "text", "response"])
def test_a_custom_refusal_keeps_the_headers(site, form):
    async def on_refusal(request, decision):
        text = f"{decision.name} {request.path}"
        response = starlette.responses.Response if app.kind == "asgi" else werkzeug.Response
        return {"json": {"slow": text}, "text": text, "response": response(text, 420)}[form]

    app = site("1/minute", on_refusal=on_refusal)
    app.get()
    reply = app.get("/x")
    assert reply.status == (420 if form == "response" else 429)
    assert reply.body == (b'{"slow": "1/minute /x"}' if form == "json" else b"1/minute /x")
    assert (reply.headers["retry-after"], reply.headers["ratelimit-limit"]) == ("60", "1")


@pytest.mark.parametrize(("elapsed", "reset"), [(0, "10"), (0.000001, "10"), (9.5, "1")])
def test_the_reset_of_an_admitted_request_rounds_up(site, elapsed, reset):
    rule = Rule("api", "5/10s sliding-log", cost={"/free": 0})
    app = site([rule], headers=["draft-6", "draft-7", "legacy"])
    app.clock.advance(0.25)
    app.get()
    app.clock.advance(elapsed)
    headers = app.get("/free").headers
    assert headers["ratelimit-reset"] == reset
    assert headers["ratelimit"].endswith(f"reset={reset}")
    assert headers["x-ratelimit-reset"] == "1800000011"


def test_openai_headers_speak_for_each_limit(site):
    rules = [
        Rule("requests", "1/6min sliding-log"),
        Rule("Input tokens", "1000/minute token-bucket", cost=127),
        Rule("trial", "5/minute", shadow=True),
    ]
    app = site(rules, app_headers=[("X-RateLimit-Limit-Requests", "theirs")], headers="openai")
    assert quota(app.get()) == {
        "x-ratelimit-limit-requests": "1",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "6m0s",
        "x-ratelimit-limit-input-tokens": "1000",
        "x-ratelimit-remaining-input-tokens": "873",
        "x-ratelimit-reset-input-tokens": "7.62s",
    }
    refused = app.get().headers
    assert (refused["retry-after"], refused["x-ratelimit-remaining-input-tokens"]) == ("360", "873")


@pytest.mark.parametrize(
    ("rate", "cost", "reset"),
    [
        ("1/s", 0, "0s"),
        ("3000/s", 1, "1ms"),
        ("1/s", 1, "1s"),
        ("1000/minute", 999, "59.94s"),
        ("1/90s", 1, "1m30s"),
        ("1/day", 1, "24h0m0s"),
    ],
)
def test_openai_durations(tidegate_clock, rate, cost, reset):
    decision = Limiter("a", rate, algorithm="token-bucket").hit("k", cost)
    assert decision.headers("openai")["x-ratelimit-reset-a"] == reset


def test_a_decision_writes_its_own_headers(tidegate_clock):
    wide, narrow = Limiter("wide", "9/hour"), Limiter("narrow", "1/minute")
    expected = {
        "RateLimit-Limit": "1",
        "RateLimit-Remaining": "0",
        "RateLimit-Reset": "60",
        "RateLimit-Policy": "1;w=60, 9;w=3600",
    }
    assert hit_all((wide, "k"), (narrow, "k")).headers() == expected
    refused = hit_all((wide, "k"), (narrow, "k"))
    assert refused.headers() == expected | {"Retry-After": "60"}
    assert pickle.loads(pickle.dumps(refused)).headers() == refused.headers()
    assert refused.headers(None) == {"Retry-After": "60"}
    assert "Retry-After" not in narrow.hit("k", 2).headers(["draft-8", "legacy"])
    with pytest.raises(ConfigError, match="openai"):
        refused.headers("open-ai")


def test_an_unlimited_rate_writes_no_quota_even_when_blocked(site):
    formats = ["draft-6", "openai"]
    app = site([Rule("plan", "unlimited", key=lambda _: "k")], headers=formats)
    assert quota(app.get()) == {}
    Limiter("plan", "unlimited", store=app.app.settings.store).block("k", "1h")
    refused = app.get()
    assert (refused.status, refused.headers["retry-after"], quota(refused)) == (429, "3600", {})
    beside = site([Rule("plan", "unlimited"), Rule("all", "5/minute")], headers=formats).get()
    assert beside.headers["ratelimit-policy"] == "5;w=60"
    assert "x-ratelimit-limit-plan" not in beside.headers


@pytest.mark.parametrize(("given", "sent"), [(200, 429), (302, 302)])
@pytest.mark.parametrize("bare", [False, True], ids=["response", "app"])
def test_a_custom_refusal_is_never_a_success(site, given, sent, bare):
    def on_refusal(request, decision):
        kind = starlette.responses.Response if app.kind == "asgi" else werkzeug.Response
        response = kind("Slow down", given)
        return response.__call__ if bare else response

    app = site("0/minute", on_refusal=on_refusal)
    assert app.get()[::2] == (sent, b"Slow down")


class Problem(pydantic.BaseModel):
    status_code: int = 429


@pytest.mark.parametrize("answer", [("Later", 429), Problem(), False], ids=repr)
def test_a_custom_refusal_that_cannot_be_sent_is_an_error(site, answer):
    app = site("0/minute", on_refusal=lambda request, decision: answer)
    with pytest.raises(TypeError, match=r"on_refusal returned .+; return a dict, text") as raised:
        app.get()
    assert repr(answer) in str(raised.value)


def test_a_browser_that_a_login_guard_refuses_gets_a_page(site, tidegate_clock):
    guard = LoginGuard("login", failures="1/hour")

    def log_in(carrier):
        with guard.attempt("<alice>", "192.0.2.1"):
            return 401

    app, browser = site("3/minute", log_in), {"Accept": "text/html,*/*;q=0.8"}
    app.get()
    page, script, by_rule = app.get(headers=browser), app.get(), app.get(headers=browser)
    assert (page.status, page.headers["content-type"]) == (429, "text/html; charset=utf-8")
    assert b"Try again in 60 minutes" in page.body
    assert b"alice" not in page.body
    assert script.headers["content-type"] == "application/json"
    assert b"login attempts" in page.body and b"Too many requests" in by_rule.body


def test_a_providers_limit_is_not_our_clients_fault(site, tidegate_clock):
    provider = Limiter("api.provider.example", "1/minute")
    provider.hit("")

    def call_out(carrier):
        raise ProviderLimitExceeded(provider.hit(""))

    app = site("9/minute", call_out, on_refusal=lambda request, decision: "Slow down")
    reply = app.get(headers={"Accept": "application/problem+json"})
    assert (reply.status, reply.headers["retry-after"], quota(reply)) == (503, "60", {})
    assert json.loads(reply.body)["detail"] == "the service is busy, retry in 60 seconds"
    assert b"provider" not in reply.body


def test_a_refusal_that_on_refusal_makes_a_500_is_sent_once(site):
    from flask import Response as WSGIResponse
    from starlette.responses import Response as ASGIResponse

    app = site("0/minute", on_refusal=lambda request, decision: own("Later", 500))
    own = ASGIResponse if app.kind == "asgi" else WSGIResponse
    assert (app.get().status, app.get().body) == (500, b"Later")
