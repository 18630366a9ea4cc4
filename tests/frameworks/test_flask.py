import dataclasses
import functools
import itertools
from unittest import mock

import pytest
from flask import Blueprint, Flask, abort, g, request
from flask.views import MethodView

from tests.frameworks.layers import PEER, Client
from tidegate import ConfigError, Limiter, LoginGuard, RateLimitExceeded, client_ip
from tidegate.web.flask import RateLimit, exempt, find_limits, limit
from tidegate.web.wsgi import RateLimitMiddleware

pytestmark = pytest.mark.usefixtures("tidegate_clock")


@pytest.fixture
def app():
    limit("1/minute")  # the first one in a process extends Flask
    return Flask("shop")


@pytest.fixture
def client(app):
    return Client(app, asgi=False)


def new_view():
    def index():
        return ""

    return index


def tidy(view):
    return functools.wraps(view)(careless(view))


def careless(view):
    def wrapper(*args, **kwargs):
        return view(*args, **kwargs)

    return wrapper


def decorate(*decorators):
    return functools.reduce(lambda view, each: each(view), reversed(decorators), new_view())


@pytest.mark.parametrize("other", [tidy, careless])
@pytest.mark.parametrize("order", [*itertools.permutations(range(4))], ids=str)
def test_no_order_of_decorators_turns_a_limit_off(app, client, order, other):
    shared = limit("3/minute", key=lambda request: "all")
    decorators = [app.route("/"), limit("2/minute"), shared, other]
    decorate(*(decorators[position] for position in order))
    assert client.statuses(3) == [200, 200, 429]
    assert client.statuses(2, peer="192.0.2.1") == [200, 429]


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_exempt_in_any_order(app, client, order):
    RateLimit(app, rules="1/minute", deny=["192.0.2.1"])
    decorate(*([app.route("/"), exempt, tidy][position] for position in order))
    assert client.statuses(3) == [200] * 3
    assert client.get(peer="192.0.2.1").status_code == 403


def test_one_function_limited_under_one_url_and_free_under_another(app, client):
    view = new_view()
    app.add_url_rule("/limited", "limited", limit("1/minute")(view))
    app.add_url_rule("/free", "free", view)
    assert client.statuses(2, "/limited") + client.statuses(2, "/free") == [200, 429, 200, 200]


def test_the_urls_of_one_endpoint_share_a_counter(app, client):
    decorate(app.route("/a"), app.route("/b"), limit("1/minute"))
    assert client.statuses(1, "/a") + client.statuses(1, "/b") == [200, 429]
    assert not Limiter("shop:index", "1/minute").peek(PEER)


def test_blueprints(app, client):
    RateLimit(app, rules="5/minute")
    parent, child, free = (Blueprint(name, __name__) for name in ("parent", "child", "free"))
    limit("1/minute")(parent)
    exempt(free)
    for blueprint in parent, child, free:
        blueprint.get("/")(new_view())
    parent.add_url_rule("/open", "open", exempt(new_view()))
    free.add_url_rule("/own", "own", limit("1/minute")(new_view()))
    parent.register_blueprint(child, url_prefix="/child")
    app.register_blueprint(parent)
    app.register_blueprint(free, url_prefix="/free")
    found = [rule.name for rule in find_limits(app)]
    assert found[1:] == ["shop:parent.index", "shop:parent.child.index", "shop:free.own"]
    for path in "/", "/child/", "/free/own":
        assert client.statuses(2, path) == [200, 429]
    assert client.statuses(6, "/open") == client.statuses(6, "/free/") == [200] * 6


def test_class_based_views(app, client):
    class Listed(MethodView):
        decorators = (limit("1/minute"),)

        def get(self):
            return ""

    @limit("1/minute")
    class Decorated(MethodView):
        async def get(self):
            return ""

    class ByMethod(MethodView):
        @limit("2/minute")
        def get(self):
            return ""

        @limit("1/minute")
        async def post(self):
            return ""

    for view in Listed, Decorated, ByMethod:
        app.add_url_rule(f"/{view.__name__}", view_func=view.as_view(view.__name__))
    assert client.statuses(2, "/Listed") == client.statuses(2, "/Decorated") == [200, 429]
    assert client.statuses(2, "/ByMethod", "POST") == [200, 429]
    assert client.statuses(3, "/ByMethod") == [200, 200, 429]
    assert not Limiter("shop:ByMethod post", "1/minute").peek(PEER)


def test_a_factory_makes_apps_with_their_own_config():
    extension, blueprint = RateLimit(rules="9/minute"), Blueprint("api", __name__)
    blueprint.get("/")(limit("1/minute")(new_view()))

    def create(name, **config):
        app = Flask(name)
        app.config.update(config)
        extension.init_app(app)
        app.register_blueprint(blueprint)
        return Client(app, asgi=False)

    assert create("a", TIDEGATE_HEADERS="legacy").get().headers["X-RateLimit-Limit"] == "1"
    assert create("b").get().headers["RateLimit-Limit"] == "1"
    assert create("c", TIDEGATE_ENABLED=False).statuses(12) == [200] * 12
    with pytest.raises(ConfigError, match=r"TIDEGATE_HEADER.*TIDEGATE_HEADERS"):
        create("d", TIDEGATE_HEADER="legacy")


def test_rules_come_before_the_apps_hooks_and_route_limits_after(app, client):
    @app.before_request
    def authenticate():
        g.user = request.args.get("user", type=int) or abort(401)

    RateLimit(app, rules="4/minute")
    decorate(app.route("/"), limit("1/minute", key=lambda request: g.user))
    paths = ["/?user=1", "/?user=1", "/?user=2", "/", "/"]
    assert [client.get(path).status_code for path in paths] == [200, 429, 200, 401, 429]


def test_a_refused_login_needs_no_extension_and_passes_the_apps_hooks(app, client):
    guard = LoginGuard("login", failures="1/hour")
    app.register_error_handler(Exception, lambda error: ("", 500))
    app.after_request(lambda response: response.headers.set("X-Hook", "ran") or response)

    @app.post("/")
    def login():
        with guard.attempt("alice", client_ip(request)):
            return "", 401

    assert client.post().status_code == 401
    refused = client.post()
    assert (refused.status_code, refused.headers["X-Hook"]) == (429, "ran")


@pytest.mark.parametrize("handled", [RateLimitExceeded, 429])
def test_the_apps_own_handler_of_refusals_wins(app, client, handled):
    decorate(app.route("/"), limit("1/minute"))
    app.register_error_handler(handled, lambda error: ("Slow down", 429))
    client.get()
    refused = client.get()
    assert (refused.text, refused.headers["Retry-After"]) == ("Slow down", "60")


def test_a_slot_is_freed_in_flasks_test_client_and_when_errors_propagate(app):
    app.testing = True
    app.get("/")(limit(concurrency=1)(lambda: str(1 / int(request.args["by"]))))
    client = app.test_client()
    with pytest.raises(ZeroDivisionError):
        client.get("/?by=0")
    assert [client.get("/?by=1").status_code for _ in range(2)] == [200, 200]


def test_limit_without_its_parentheses_says_so():
    with pytest.raises(ConfigError, match="parentheses"):
        limit(new_view())()


def test_under_the_wsgi_middleware_a_limit_inherits_its_settings(app, client):
    app.wsgi_app = RateLimitMiddleware(app.wsgi_app, rules="9/minute", headers="legacy")
    decorate(app.route("/"), limit("1/minute"))
    answers = [client.get() for _ in range(2)]
    assert [each.status_code for each in answers] == [200, 429]
    assert [each.headers["X-RateLimit-Limit"] for each in answers] == ["1", "1"]
    assert [found.name for found in find_limits(app)] == ["9/minute", "shop:index"]


def test_exempting_a_view_frees_no_other_that_shares_a_decorator(app, client):
    def requires(check):
        return lambda view: lambda *args, **kwargs: check() or view(*args, **kwargs)

    logged_in = requires(lambda: None)
    RateLimit(app, rules="1/minute")
    app.add_url_rule("/free", "free", exempt(logged_in(new_view())))
    app.add_url_rule("/other", "other", logged_in(new_view()))
    assert client.statuses(2, "/free") + client.statuses(2, "/other") == [200, 200, 200, 429]


def test_an_app_with_no_limits_may_have_any_kind_of_view(app, client):
    @dataclasses.dataclass
    class Unhashable:
        def __call__(self):
            return ""

    app.get("/")(functools.update_wrapper(Unhashable(), new_view()))
    assert client.get().status_code == 200


def test_an_app_with_no_limits_keeps_its_config_to_itself(app, client):
    app.config["TIDEGATE_URL"] = "x"
    app.get("/")(new_view())
    assert (client.get().status_code, app.extensions) == (200, {})


def test_a_limit_that_no_route_shows_holds_from_the_first_request(app, client):
    views = {"hidden": limit("1/minute")(new_view())}
    app.get("/")(lambda: views["hidden"]())
    answers = [client.get() for _ in range(2)]
    assert [(r.status_code, r.headers["RateLimit-Limit"]) for r in answers] == [
        (200, "1"),
        (429, "1"),
    ]


def test_an_interrupted_request_frees_its_slot(app):
    class Timeout(BaseException):
        pass

    @app.get("/")
    @limit(concurrency=1)
    def index():
        raise Timeout

    for _ in range(2):
        with pytest.raises(Timeout):
            app.test_client().get("/")


def test_a_limited_copy_that_another_view_calls_leaves_the_route_alone(app, client):
    limited = limit("1/hour")(app.get("/report")(new_view()))
    app.add_url_rule("/mail", "mail", lambda: limited() + "sent")
    assert client.statuses(2, "/report") + client.statuses(2, "/mail") == [200, 200, 200, 429]


def test_a_limit_on_an_error_handler_is_bound_once(app, client):
    app.errorhandler(404)(limit("3/hour")(lambda error: ("", 404)))
    client.get()
    with mock.patch("tidegate.gate.settings.RuleSet") as rule_set:
        assert client.statuses(3) == [404, 404, 429]
    assert not rule_set.called


def test_an_apps_own_cors_headers_stand(app, client):
    origin = "https://app.example"
    RateLimit(app, rules="0/hour")
    app.after_request(lambda r: r.headers.set("Access-Control-Allow-Origin", origin) or r)
    refused = client.get(headers={"Origin": origin})
    assert (refused.status_code, refused.headers["Access-Control-Allow-Origin"]) == (429, origin)


def test_a_view_may_put_a_dict_in_place_of_its_headers(app, client):
    @app.get("/")
    @limit("2/minute")
    def index():
        response = app.make_response(("", 401))
        response.headers = {"WWW-Authenticate": "Basic"}  # as httpbin does
        return response

    reply = client.get()
    assert (reply.status_code, reply.headers["RateLimit-Remaining"]) == (401, "1")
    assert reply.headers["WWW-Authenticate"] == "Basic"
