import asyncio
import inspect
import sys
import types

import pytest
from asgiref.testing import ApplicationCommunicator
from django.conf import settings
from django.conf.urls.i18n import i18n_patterns
from django.contrib.auth.models import User
from django.core import checks
from django.db import connection
from django.http import HttpResponse, StreamingHttpResponse
from django.template.backends.django import DjangoTemplates
from django.template.response import TemplateResponse
from django.test import RequestFactory, override_settings
from django.urls import include, path
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.csrf import csrf_exempt
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from tests.frameworks.layers import DJANGO_MIDDLEWARE, PEER, django_client
from tests.web.sites import Call, http_scope
from tidegate import ConfigError, Limiter, LoginGuard, Rule, client_ip, header
from tidegate.gate import reloading
from tidegate.web.django import WebSocketMiddleware, find_limits, guard_view, limit, login_guard

pytestmark = pytest.mark.usefixtures("tidegate_clock")
BACKEND = "tidegate.web.django.LoginGuardBackend"
MODEL_BACKEND = "django.contrib.auth.backends.ModelBackend"
HOSTS = {}
RULES = [Rule("imported", "1/minute")]
both_servers = pytest.mark.parametrize("is_async", [False, True], ids=["wsgi", "asgi"])


def index(request, **kwargs):
    return HttpResponse()


async def async_index(request):
    return HttpResponse()


def careless(view):
    return lambda *args, **kwargs: view(*args, **kwargs)


def names():
    return [found.name for found in find_limits()]


@both_servers
def test_an_async_view_stays_one(cleanup, is_async):
    view = limit("1/minute")(csrf_exempt(async_index))
    assert inspect.iscoroutinefunction(view)
    assert view.csrf_exempt
    assert django_client([path("", view)], cleanup, is_async).statuses(2) == [200, 429]


@both_servers
def test_a_views_automatic_cap_is_said_to_be_blind_under_wsgi(cleanup, is_async, caplog):
    view = limit(concurrency="auto", name="search")(index)
    assert django_client([path("", view)], cleanup, is_async).statuses(2) == [200, 200]
    assert caplog.text.count("'search' has concurrency='auto'") == (not is_async)


def sync_only(get_response):
    return lambda request: get_response(request)


@both_servers
def test_so_is_a_rules_and_sync_middleware_is_not_taken_for_wsgi(cleanup, is_async, caplog):
    client = django_client(
        [path("", index)],
        cleanup,
        is_async,
        MIDDLEWARE=[DJANGO_MIDDLEWARE, f"{__name__}.sync_only"],
        TIDEGATE={"rules": Rule("site", concurrency="auto")},
    )
    at_start_up = caplog.text.count("'site' has concurrency='auto'")
    assert client.statuses(2) == [200, 200]
    assert at_start_up == caplog.text.count("'site' has concurrency='auto'") == (not is_async)


@both_servers
def test_class_based_views(cleanup, is_async):
    class Sync(View):
        def get(self, request):
            return HttpResponse()

    class Async(View):
        async def get(self, request):
            return HttpResponse()

    class ByMethod(View):
        @limit("1/minute")
        async def get(self, request):
            return HttpResponse()

        @method_decorator(limit("1/minute"))
        async def post(self, request):
            return HttpResponse()

    def variants(base):
        yield limit("1/minute")(base.as_view())
        for decorator in limit("1/minute"), method_decorator(limit("1/minute"), name="dispatch"):
            yield decorator(type("Child", (base,), {})).as_view()

    views = [*variants(Sync), *variants(Async), ByMethod.as_view(), Sync.as_view()]
    client = django_client([path(str(n), view) for n, view in enumerate(views)], cleanup, is_async)
    assert names() == ["/0", "/1", "/2", "/3", "/4", "/5", "/6 get", "/6 post"]
    assert [client.statuses(2, f"/{n}") for n in range(8)] == [[200, 429]] * 7 + [[200, 200]]
    assert client.statuses(2, "/6", "POST") == [200, 429]
    assert not any(Limiter(name, "1/minute").peek(PEER) for name in names())


def test_stacked_limits_with_a_decorator_between_that_hides_the_view(cleanup):
    view = limit("3/minute")(careless(limit("2/minute")(index)))
    assert django_client([path("", view)], cleanup).statuses(3) == [200, 200, 429]
    assert names() == ["/", "/ #2"]


def test_limits_that_no_url_shows_still_count_apart(cleanup):
    first, second = limit("2/minute")(index), limit("3/minute")(index)
    patterns = [path("", lambda request: (first if request.GET else second)(request))]
    client = django_client(patterns, cleanup)
    assert client.statuses(3, "/?a=1") + client.statuses(4) == [200, 200, 429, 200, 200, 200, 429]


def test_included_urls_count_apart_and_languages_together(cleanup):
    shop = ([path("<int:id>", limit("1/minute")(index), name="item")], "shop")
    patterns = [path(f"{name}/", include(shop, namespace=name)) for name in "ab"]
    patterns += i18n_patterns(path("page", limit("1/minute")(index)))
    middleware = ["django.middleware.locale.LocaleMiddleware"]
    client = django_client(patterns, cleanup, MIDDLEWARE=middleware, LANGUAGE_CODE="en")
    paths = ["/de/page", "/fr/page", "/a/1", "/b/1", "/b/2"]
    assert [client.get(each).status_code for each in paths] == [200, 429, 200, 200, 429]
    assert names() == ["/a/<int:id>", "/b/<int:id>", "/en/page"]


def test_a_view_may_put_a_dict_in_place_of_its_headers(cleanup):
    def view(request):
        response = HttpResponse(status=401)
        response.headers = {"WWW-Authenticate": "Basic"}
        return response

    reply = django_client([path("", limit("2/minute")(view))], cleanup, False).get()
    assert (reply.status_code, reply.headers["RateLimit-Remaining"]) == (401, "1")
    assert reply.headers["WWW-Authenticate"] == "Basic"


def test_a_view_called_with_no_url():
    view, request = limit("1/minute")(index), RequestFactory().get
    assert [view(request("/")).status_code for _ in range(2)] == [200, 429]


def test_functions_may_use_the_database_under_asgi(cleanup, users):
    def user_id(request):
        return User.objects.get(username=request.GET["user"]).pk

    client = django_client(
        [path("", limit("1/minute", key=user_id)(async_index))],
        cleanup,
        is_async=True,
        MIDDLEWARE=[DJANGO_MIDDLEWARE],
        TIDEGATE={"rules": [Rule("users", "9/minute", key=user_id)]},
    )
    assert client.statuses(2, "/?user=alice") + client.statuses(1, "/?user=bob") == [200, 429, 200]


async def test_a_waiting_view_does_not_hold_up_the_event_loop(cleanup, tidegate_clock):
    patterns = [path("", limit("1/minute", max_wait="1m")(async_index)), path("b", async_index)]
    client = django_client(patterns, cleanup, is_async=True)
    await client.arequest("GET", "/")
    waiting = asyncio.create_task(client.arequest("GET", "/"))
    while Limiter("/", "1/minute").peek(PEER).retry_after <= 60:
        await asyncio.sleep(0)
    assert not waiting.done()
    tidegate_clock.advance(60)
    assert (await waiting).status_code == 200


def test_the_decorator_reads_the_setting_without_the_middleware(cleanup):
    guard = LoginGuard("own", failures="1/hour")

    @limit("9/minute")
    def login(request):
        with guard.attempt("alice", client_ip(request)):
            return HttpResponse(client_ip(request), status=401)

    client = django_client([path("", login)], cleanup, TIDEGATE={"trusted_proxies": [PEER]})
    forwarded = {"X-Forwarded-For": "192.0.2.1"}
    assert client.get(headers=forwarded).text == "192.0.2.1"
    assert client.get(headers=forwarded).status_code == 429


def teapot(request, *_):
    return HttpResponse("Later", status=418)


@both_servers
def test_an_answer_that_is_no_response_is_named(cleanup, is_async, caplog):
    setting = {"rules": "0/minute", "on_refusal": lambda request, decision: ("Later", 429)}
    client = django_client([], cleanup, is_async, MIDDLEWARE=[DJANGO_MIDDLEWARE], TIDEGATE=setting)
    assert client.get().status_code == 500
    assert "on_refusal returned ('Later', 429); return a dict" in caplog.text


async def test_a_page_for_refused_requests_does_not_fail_a_refused_handshake(cleanup):
    sent, connecting = asyncio.Queue(), asyncio.Queue()
    connecting.put_nowait({"type": "websocket.connect"})
    django_client([], cleanup, TIDEGATE={"rules": "0/minute", "on_refusal": teapot})
    scope = {"type": "websocket", "path": "/", "headers": [], "client": (PEER, 1)}
    scope["extensions"] = {"websocket.http.response": {}}
    await WebSocketMiddleware(None)(scope, connecting.get, sent.put)
    assert sent.get_nowait()["status"] == 429


@both_servers
def test_on_refusal_may_return_a_template_that_uses_the_database(cleanup, users, is_async):
    def page(request, decision):
        template = DjangoTemplates({"NAME": "", "DIRS": [], "APP_DIRS": False, "OPTIONS": {}})
        context = {"users": User.objects.filter(username="alice")}
        return TemplateResponse(request, template.from_string("{{ users.0 }}"), context)

    setting = {"rules": "0/minute", "on_refusal": page}
    client = django_client([], cleanup, is_async, TIDEGATE=setting, MIDDLEWARE=[DJANGO_MIDDLEWARE])
    refused = client.get()
    assert (refused.status_code, refused.text) == (429, "alice")


def test_the_setting_takes_dotted_paths(cleanup):
    setting = {"rules": f"{__name__}.RULES", "on_refusal": f"{__name__}.teapot"}
    client = django_client(
        [path("", index)], cleanup, TIDEGATE=setting, MIDDLEWARE=[DJANGO_MIDDLEWARE]
    )
    assert client.statuses(2) == [200, 418]
    assert names() == ["imported"]


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"TIDEGATE": "100/minute"}, "E001", "dict"),
        ({"TIDEGATE": {"rule": "1/minute"}}, "E001", "'rules'"),
        ({"TIDEGATE": {"RULES": "1/minute"}}, "E001", "'rules'"),
        ({"TIDEGATE": {"rules": "5/fortnite"}}, "E001", "fortnite"),
        ({"TIDEGATE": {"rules": "no.such.rules"}}, "E001", "no.such.rules"),
        ({"TIDEGATE": {"login": {"failure": "1/hour"}}}, "E001", "'failures'"),
        ({"TIDEGATE": {"rules": "1/minute"}, "MIDDLEWARE": []}, "E002", "MIDDLEWARE"),
        ({"AUTHENTICATION_BACKENDS": [BACKEND, MODEL_BACKEND], "MIDDLEWARE": []}, "E002", "MIDD"),
        ({"TIDEGATE": {"login": {}}}, "E003", "first"),
        ({"AUTHENTICATION_BACKENDS": [MODEL_BACKEND, BACKEND]}, "E003", "first"),
        ({"AUTHENTICATION_BACKENDS": [BACKEND]}, "E004", "ModelBackend"),
        ({"RATELIMIT_ENABLE": False}, "E005", "docs/migrating.md"),
        (
            {"MIDDLEWARE": [DJANGO_MIDDLEWARE, "corsheaders.middleware.CorsMiddleware"]},
            "W001",
            "above",
        ),
    ],
)
def test_system_checks(cleanup, monkeypatch, changes, code, words):
    monkeypatch.delitem(sys.modules, "django_ratelimit", raising=False)
    django_client([], cleanup, MIDDLEWARE=[DJANGO_MIDDLEWARE])
    assert checks.run_checks(tags=["tidegate"]) == []
    with override_settings(**changes):
        (problem,) = checks.run_checks(tags=["tidegate"])
    assert problem.id == f"tidegate.{code}"
    assert words in str(problem)


def test_system_checks_cover_the_views(cleanup):
    django_client([path("", limit("1/minute", key=header("X-Key"))(index))], cleanup)
    (problem,) = checks.run_checks(tags=["tidegate"])
    assert "x-key" in problem.msg


def test_a_limit_that_would_be_idle_says_where_it_belongs():
    class Form(View):
        def form_valid(self, form): ...
        def get_queryset(self): ...
        def setup(self, request): ...

    for target in include([]), [path("", index)], path("", index), type("Mixin", (), {}):
        with pytest.raises(ConfigError, match=r"put it on a view.*path="):
            limit("1/minute")(target)
    for method in Form.form_valid, Form.get_queryset, Form.setup:
        with pytest.raises(ConfigError, match=f"{method.__name__}; put it on the class"):
            limit("1/minute")(method)


def test_a_view_that_returns_nothing_frees_its_slot():
    view = limit(concurrency=1)(lambda request: None)
    assert [view(RequestFactory().get("/")) for _ in range(2)] == [None, None]


def test_limit_without_its_parentheses_says_so():
    with pytest.raises(ConfigError, match="parentheses"):
        limit(index)(RequestFactory().get("/"))


async def test_a_client_that_leaves_a_stream_frees_its_slot(cleanup):
    async def chunks():
        yield b"first"
        await asyncio.Event().wait()

    @limit(concurrency=1)
    async def stream(request):
        return StreamingHttpResponse(chunks())

    app = django_client([path("", stream)], cleanup, is_async=True).app
    scope = {"type": "http", "method": "GET", "path": "/", "client": (PEER, 1)}
    for _ in range(2):
        server = ApplicationCommunicator(app, scope)
        await server.send_input({"type": "http.request"})
        assert (await server.receive_output(30))["status"] == 200
        assert (await server.receive_output(30))["body"] == b"first"
        await server.send_input({"type": "http.disconnect"})
        await server.wait(30)


def test_a_caught_refusal_still_rolls_back_an_atomic_request(cleanup, users, monkeypatch):
    @limit("9/minute")
    def view(request):
        User.objects.create_user("half-made")
        Limiter("none", "0/minute").throttle("")

    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    assert django_client([path("", view)], cleanup).statuses(1) == [429]
    assert not User.objects.filter(username="half-made").exists()


def by_host(get_response):
    def middleware(request):
        request.urlconf = HOSTS.get(request.get_host(), settings.ROOT_URLCONF)
        return get_response(request)

    return middleware


def test_a_requests_own_urlconf_has_its_own_counters(cleanup, monkeypatch):
    other = types.ModuleType("other")
    other.urlpatterns = [path("", limit("1/minute")(index))]
    monkeypatch.setitem(HOSTS, "other", other)
    client = django_client(other.urlpatterns, cleanup, MIDDLEWARE=[f"{__name__}.by_host"])
    assert client.statuses(2, headers={"Host": "other"}) == client.statuses(2) == [200, 429]
    assert not any(Limiter(name, "1/minute").peek(PEER) for name in ("/", "other:/"))


async def test_a_peer_that_uvicorn_took_from_another_header_is_not_believed(cleanup):
    options = {"rules": "1/minute", "trusted_proxies": ["loopback"], "proxy_header": "X-Real-IP"}
    site = django_client([], cleanup, True, TIDEGATE=options, MIDDLEWARE=[DJANGO_MIDDLEWARE])
    site.app = ProxyHeadersMiddleware(site.app)
    statuses = []
    for forged in "192.0.2.1", "192.0.2.2":
        headers = {"X-Real-IP": PEER, "X-Forwarded-For": forged}
        statuses.append((await site.arequest("GET", "/", "127.0.0.1", headers=headers)).status_code)
    assert statuses == [404, 429]


@both_servers
def test_a_guard_alone_answers_429_and_follows_the_sites_proxies(cleanup, is_async):
    guard = LoginGuard("own", failures="1/hour")

    def log_in(request):
        with guard.attempt("alice", client_ip(request)):
            return HttpResponse(client_ip(request), status=401)

    client = django_client([path("", log_in)], cleanup, is_async, TIDEGATE={"trusted_proxies": 1})
    wrong, refused = (client.get(headers={"X-Forwarded-For": "198.51.100.7"}) for _ in range(2))
    assert wrong.text == "198.51.100.7"
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "3600")


def test_a_limit_with_no_parentheses_fails_the_checks(cleanup):
    django_client([path("a", limit(index))], cleanup)
    (error,) = checks.run_checks(tags=["tidegate"])
    assert "/a needs its parentheses" in error.msg


def test_the_login_guard_follows_a_reloaded_policy(cleanup, tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "_LOOK_EVERY", 0)
    monkeypatch.setattr(reloading, "HAS_THREADS", False)
    policy = tmp_path / "limits.toml"
    policy.write_text("ipv6_prefix = 64")
    django_client([], cleanup, TIDEGATE={"policy": policy, "reload": True})
    assert login_guard() is login_guard()
    assert login_guard().ipv6_prefix == 64
    policy.write_text("ipv6_prefix = 48\n")
    assert login_guard().ipv6_prefix == 48


def test_a_policys_rules_go_with_num_proxies(cleanup, tmp_path):
    policy = tmp_path / "limits.toml"
    policy.write_text('[[rules]]\nname = "site"\nrate = "1/hour"')
    django_client([], cleanup, TIDEGATE={"policy": policy}, REST_FRAMEWORK={"NUM_PROXIES": 1})
    assert names() == ["site"]


def test_a_function_that_would_never_be_awaited_is_an_error():
    async def answer(_):
        return False

    for options in {"username": answer}, {"username": "name", "succeeded": answer}:
        with pytest.raises(ConfigError, match="plain def"):
            guard_view(index, LoginGuard("own"), **options)
    with pytest.raises(ConfigError, match="plain def"):
        limit("1/hour", count=answer)


@both_servers
def test_static_files_are_free_unless_a_rule_names_their_path(cleanup, tmp_path, is_async):
    for name in "a.css", "film":
        (tmp_path / name).write_text("served")
    rules = [Rule("all", "3/hour"), Rule("films", "1/hour", path="/static/film")]
    client = django_client(
        [path("<path:anything>", index)],
        cleanup,
        is_async,
        MIDDLEWARE=[DJANGO_MIDDLEWARE],
        STATIC_ROOT=tmp_path,
        TIDEGATE={"rules": rules, "deny": "192.0.2.1"},
    )
    assert client.statuses(4, "/static/a.css") == [200] * 4
    assert client.statuses(2, "/static/film") == [200, 429]
    assert client.get("/static/a.css", peer="192.0.2.1").status_code == 403
    for other in "/static/none", "/static/%2e%2e/a.css":
        assert "RateLimit-Limit" in client.get(other).headers
    assert client.post("/static/a.css").status_code == 429


async def test_websockets_follow_the_setting_behind_their_middleware(cleanup):
    async def consumer(scope, receive, send):
        await send({"type": "websocket.accept"})

    async def connect(peer):
        call = Call(app, http_scope(type="websocket", peer=peer, query_string=b"room=a"), body=())
        call.incoming.put_nowait({"type": "websocket.connect"})
        await call.task
        return call.sent[0]["type"].removeprefix("websocket.")

    rule = Rule("rooms", "1/hour", key=lambda request: request.GET["room"])
    django_client([], cleanup, TIDEGATE={"rules": rule, "deny": "192.0.2.1"})
    app = WebSocketMiddleware(consumer)
    assert [await connect(each) for each in ("192.0.2.1", PEER, PEER)] == [
        "close",
        "accept",
        "close",
    ]


def test_a_check_says_if_websockets_are_left_open(cleanup, monkeypatch):
    router = types.SimpleNamespace(application_mapping={"websocket": None})
    monkeypatch.setitem(sys.modules, "channels", types.SimpleNamespace(router=router))
    monkeypatch.setattr(WebSocketMiddleware, "in_use", False)
    settings = {"TIDEGATE": {"deny": PEER}, "ASGI_APPLICATION": "channels.router"}
    django_client([], cleanup, MIDDLEWARE=[DJANGO_MIDDLEWARE], **settings)
    assert [each.id for each in checks.run_checks(tags=["tidegate"])] == ["tidegate.W002"]
    WebSocketMiddleware(router)
    assert checks.run_checks(tags=["tidegate"]) == []
