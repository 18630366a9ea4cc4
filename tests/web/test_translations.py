"""What is pasted from another rate limiter works, or fails at start-up."""

import inspect

import fastapi
import flask
import flask_limiter
import flask_limiter.util
import pytest
import slowapi
import slowapi.util
from django_ratelimit.decorators import ratelimit

from tests.web.sites import CLIENT, Call, http_scope
from tidegate import ConfigError, Rule
from tidegate.gate.routes import LimitOptions, RouteLimit
from tidegate.gate.settings import Options, Settings
from tidegate.web.asgi import RateLimitMiddleware
from tidegate.web.flask import RateLimit


def options_of(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters}


def test_every_option_of_theirs_is_ours_or_points_to_the_manual():
    app_wide = options_of(slowapi.Limiter, flask_limiter.Limiter) - {"app"}
    decorators = (slowapi.Limiter.shared_limit, flask_limiter.Limiter.shared_limit, ratelimit)
    per_route = options_of(*decorators, slowapi.Limiter.limit, flask_limiter.Limiter.limit)
    for make, theirs, ours in (
        (Settings, app_wide, Options),
        (RouteLimit, per_route - {"self", "rate"}, LimitOptions),
        (lambda rate, **more: Rule("a", rate, **more), per_route - {"self", "rate"}, LimitOptions),
    ):
        for name in theirs - ours.__annotations__.keys():
            with pytest.raises(ConfigError, match=f"no option '{name}'; .*docs/migrating.md"):
                make("1/s", **{name: None})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": lambda: "user"}, r"takes \(\); write lambda request:"),
        ({"key": lambda group, request: "user"}, r"takes \(group, request\)"),
        ({"rate": lambda: "1/s"}, "rate function is given the request"),
        ({"rate": lambda key: "1/s"}, "rate function is given the request"),
        ({"key": lambda group, request=None: "user"}, "lambda request:"),
        ({"count": lambda response: response.status_code == 200}, "lambda status:"),
        ({"skip": lambda: True}, "skip function"),
        ({"cost": lambda: 1}, "cost function"),
        ({"concurrency": lambda: 1}, "concurrency function"),
        ({"count": lambda: True}, "lambda status:"),
        ({"key": "user_or_ip"}, "docs/migrating.md"),
        ({"rate": (5, 60)}, "a rate is text"),
        ({"algorithm": "moving-window"}, "sliding-log"),
        ({"block": False}, "shadow=True"),
        ({"block": True}, "leave block=True out"),
    ],
)
def test_a_function_or_value_of_theirs_says_what_to_write(options, message):
    with pytest.raises(ConfigError, match=message):
        RouteLimit(**{"rate": "1/s", **options})


@pytest.mark.parametrize("handler", [slowapi._rate_limit_exceeded_handler, lambda limit: None])
def test_their_handlers_of_a_refusal(handler):
    with pytest.raises(ConfigError, match="lambda request, decision:"):
        Settings("1/s", on_refusal=handler)


@pytest.mark.parametrize(
    "key",
    [
        slowapi.util.get_remote_address,
        slowapi.util.get_ipaddr,
        flask_limiter.util.get_remote_address,
        "ip",
    ],
)
def test_their_address_keys_follow_our_proxies(site, key):
    app = site([Rule("a", "1/minute", key=key)], trusted_proxies=[CLIENT])
    answers = [app.get(headers={"X-Forwarded-For": f"192.0.2.{n}"}) for n in (1, 2, 2)]
    assert [answer.status for answer in answers] == [200, 200, 429]


async def test_a_key_function_for_starlettes_request_works_in_a_rule(tidegate_clock):
    def key(request: fastapi.Request):
        return f"{request.state.user} {request.client.host} {request.url.path}"

    app = RateLimitMiddleware(fastapi.Response(), [Rule("a", "1/minute", key=key)])
    answers = [await Call(app, http_scope(state={"user": user})).reply() for user in "abb"]
    assert [answer.status for answer in answers] == [200, 200, 429]


def test_functions_that_only_look_wrong_are_taken(site):
    def inject(function):
        def wrapper(*args):
            return function(*args, plan="1/minute")

        wrapper.__wrapped__ = function
        return wrapper

    rule = Rule(
        "a", inject(lambda request, plan: plan), key=lambda request, extra=1: "k", count=bool
    )
    assert site([rule]).statuses(2) == [200, 429]


def test_flask_limiters_settings_are_left_to_it_while_it_is_in_use():
    app = flask.Flask("shop")
    app.config["RATELIMIT_ENABLED"] = False  # as Flask-AppBuilder sets it
    RateLimit(app, rules="0/hour")
    assert app.test_client().get("/").status_code == 429
