"""What is particular to ASGI or to WSGI."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import fastapi
import flask
import pytest
from asgiref.wsgi import WsgiToAsgi

from tests.web.sites import Call, Site, call_wsgi, environ_for, http_scope, let_tasks_run
from tidegate import ConfigError, LoginGuard, Rule, client_ip, header
from tidegate.web import Request, asgi, decision_for, wsgi
from tidegate.web.apps import owner_of


def test_importing_the_middleware_loads_no_framework():
    code = "import sys, tidegate.web.asgi, tidegate.web.wsgi; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"starlette", "fastapi", "flask", "werkzeug", "django", "redis"} & set(loaded)


def test_no_import_changes_a_framework():
    code = """if True:
        import fastapi, flask, starlette.applications
        from fastapi.openapi import utils
        owners = fastapi.FastAPI, flask.Flask, starlette.applications.Starlette, utils
        before = [dict(vars(owner)) for owner in owners]
        import tidegate.web.fastapi, tidegate.web.flask, tidegate.web.starlette
        print(before == [dict(vars(owner)) for owner in owners])
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


@pytest.mark.parametrize("part", ["takes part", "returns", "raises"])
async def test_what_is_owed_is_sent_before_the_lifespan_ends(monkeypatch, part):
    events, incoming = [], asyncio.Queue()

    async def app(scope, receive, send):
        if part == "raises":
            raise ValueError("only HTTP is served")
        for _ in range(2 * (part == "takes part")):
            await send({"type": (await receive())["type"] + ".complete"})

    async def note(event):
        events.append(event["type"] if isinstance(event, dict) else "sent")

    monkeypatch.setattr(asgi, "send_owed", note)
    for stage in "startup", "shutdown":
        incoming.put_nowait({"type": f"lifespan.{stage}"})
    await asgi.RateLimitMiddleware(app, "0/minute")({"type": "lifespan"}, incoming.get, note)
    assert events == ["lifespan.startup.complete", "sent", "lifespan.shutdown.complete"]


async def test_with_no_lifespan_a_wrong_option_lets_no_request_through():
    app = fastapi.FastAPI()
    app.add_middleware(asgi.RateLimitMiddleware, rules="100/minuet")
    sent = asyncio.Queue()
    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    with pytest.raises(ConfigError, match="minuet"):
        await app(scope, None, sent.put)
    assert sent.get_nowait()["status"] == 500


async def test_a_stream_is_not_buffered():
    go_on = asyncio.Event()
    start = {"type": "http.response.start", "status": 200, "trailers": True}
    rest = [{"type": "http.response.body", "body": b"%d" % n, "more_body": n < 2} for n in range(3)]
    rest.append({"type": "http.response.trailers", "headers": []})

    async def app(scope, receive, send):
        await send(start)
        await go_on.wait()
        for message in rest:
            await send(message)

    visit = Call(asgi.RateLimitMiddleware(app, "5/minute"))
    await let_tasks_run()
    assert [(b"ratelimit-limit", b"5") in message["headers"] for message in visit.sent] == [True]
    go_on.set()
    await visit.task
    assert visit.sent[1:] == rest
    assert "headers" not in start


@pytest.mark.parametrize(
    ("root", "path", "status"),
    [("/api", "/api/x", 429), ("/api", "/x", 429), ("/x", "/x/y", 200), ("/", "/x", 429)],
)
def test_root_path(root, path, status):
    site = Site("asgi", [Rule("x", "0/minute", path="/x")])
    assert site.get(path, root_path=root).status == status


def test_a_second_header_line_is_not_a_new_key():
    site = Site("asgi", [Rule("plan", "1/minute", key=header("X-API-Key", verified=True))])
    lines = [[("X-API-Key", "real"), ("x-api-key", junk)] for junk in "ab"]
    assert [site.get(headers=each).status for each in lines] == [200, 429]


async def test_outer_middleware_sees_the_route():
    app = fastapi.FastAPI()
    app.get("/items/{number}")(lambda number: number)
    app.add_middleware(asgi.RateLimitMiddleware, rules="5/minute")
    scope = http_scope("/items/1")
    await Call(app, scope).reply()
    assert scope["route"].path == "/items/{number}"


@pytest.mark.parametrize("extensions", [{"websocket.http.response": {}}, None])
async def test_websocket_handshakes(extensions):
    async def app(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})

    async def connect():
        scope = http_scope(type="websocket", extensions=extensions)
        del scope["method"]
        visit = Call(limited, scope, body=())
        visit.incoming.put_nowait({"type": "websocket.connect"})
        await visit.task
        return visit.sent

    limited = asgi.RateLimitMiddleware(app, "1/hour")
    (accept,), refusal = await connect(), await connect()
    assert (b"ratelimit-remaining", b"0") in accept["headers"]
    if extensions:
        assert [(message["type"], message.get("status")) for message in refusal] == [
            ("websocket.http.response.start", 429),
            ("websocket.http.response.body", None),
        ]
        assert b"retry-after" in dict(refusal[0]["headers"])
    else:
        assert [message["type"] for message in refusal] == ["websocket.close"]


def fail_to_log_in(request):
    with LoginGuard("login", failures="1/hour").attempt("alice", client_ip(request)):
        return "wrong password"


@pytest.mark.parametrize("placing", ["added", "wrapped", "mounted"])
async def test_a_login_refusal_gets_past_starlettes_error_page(placing):
    app = inner = fastapi.FastAPI()

    @inner.get("/")
    async def login(request: fastapi.Request):
        return fail_to_log_in(request)

    if placing == "mounted":
        app = fastapi.FastAPI()
        app.mount("/", inner)
    if placing == "wrapped":
        app = asgi.RateLimitMiddleware(app, "9/minute")
    else:
        app.add_middleware(asgi.RateLimitMiddleware, rules="9/minute")
    first, second = await Call(app).reply(), await Call(app).reply()
    assert (first.status, second.status) == (200, 429)
    assert "retry-after" in second.headers
    assert "ratelimit-limit" not in second.headers


def test_a_login_refusal_gets_past_flasks_error_page():
    app = flask.Flask(__name__)
    app.get("/")(lambda: fail_to_log_in(flask.request))
    app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, "9/minute")
    first, second = call_wsgi(app, environ_for()), call_wsgi(app, environ_for())
    assert (first.status, second.status) == (200, 429)
    assert "retry-after" in second.headers
    assert "ratelimit-limit" not in second.headers


@pytest.mark.filterwarnings("error")
async def test_a_wsgi_app_behind_the_asgi_middleware():
    app = flask.Flask(__name__)
    app.get("/")(lambda: "ok")
    visit = Call(asgi.RateLimitMiddleware(WsgiToAsgi(app), "9/min"), http_scope(http_version="1.1"))
    await visit.task
    assert (b"ratelimit-remaining", b"8") in visit.sent[0]["headers"]


def test_a_wsgi_body_is_left_as_it_is():
    body = [b"ok"]

    def app(environ, start_response):
        start_response("200 OK", [])
        return body

    limited = wsgi.RateLimitMiddleware(app, "2/hour")
    environ = environ_for()
    assert [limited(environ, lambda *_: None) is body for _ in range(3)] == [True, True, False]


def test_a_wsgi_generator_starts_late_streams_and_is_closed():
    events = []

    def app(environ, start_response):
        try:
            start_response("200 OK", [])
            for chunk in (b"a", b"b"):
                events.append(chunk)
                yield chunk
        finally:
            events.append("closed")

    limited = wsgi.RateLimitMiddleware(app, [Rule("a", "2/minute", count="failures")])
    body = limited(
        environ_for(), lambda _, lines: events.append(dict(lines)["RateLimit-Remaining"])
    )
    chunks = iter(body)
    assert (next(chunks), events) == (b"a", ["2", b"a"])
    body.close()
    assert events == ["2", b"a", "closed"]


async def test_a_task_that_outlives_its_request_still_knows_the_client():
    kept = []

    async def app(scope, receive, send):
        kept.append(scope)
        await send({"type": "http.response.start", "status": 200})

    async def send(message):
        pass

    headers = [(b"x-forwarded-for", b"192.0.2.7")]
    scope = {"type": "http", "path": "/", "client": ("10.0.0.1", 5000), "headers": headers}
    await asgi.RateLimitMiddleware(app, "5/day", trusted_proxies=["10.0.0.1"])(scope, None, send)
    assert (client_ip(kept[0]), decision_for(kept[0]).remaining) == ("192.0.2.7", 4)


async def test_the_address_of_a_request_in_aiohttp_and_tornado():
    from aiohttp import test_utils, web
    from tornado.httpserver import HTTPServer
    from tornado.netutil import bind_sockets
    from tornado.web import Application, RequestHandler

    def describe(request):
        return f"{client_ip(request)} {header('X-Key')(request)} {decision_for(request)}"

    async def index(request):
        return web.Response(text=describe(request))

    class Index(RequestHandler):
        def get(self):
            self.write(describe(self.request))

    sockets, tornado = bind_sockets(0, "127.0.0.1"), HTTPServer(Application([("/", Index)]))
    tornado.add_sockets(sockets)
    app = web.Application()
    app.router.add_get("/", index)
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:
        for port in client.port, sockets[0].getsockname()[1]:
            headers = {"X-Key": "k", "X-Forwarded-For": "192.0.2.1"}
            reply = await client.session.get(f"http://127.0.0.1:{port}", headers=headers)
            assert await reply.text() == "127.0.0.1 k None"
    tornado.stop()


async def test_a_guard_in_quart_is_a_429_that_a_browser_may_read():
    import quart

    app = quart.Quart(__name__)

    @app.get("/")
    async def login():
        return fail_to_log_in(quart.request)

    @app.after_request
    async def allow_all(response):
        response.headers["Access-Control-Allow-Origin"] = "*"
        return response

    limited = asgi.RateLimitMiddleware(app, "9/minute")
    scope = http_scope(http_version="1.1", scheme="http", headers={"host": "app"})
    first, second = await Call(limited, scope).reply(), await Call(limited, scope).reply()
    assert (first.status, second.status) == (200, 429)
    assert second.headers["access-control-allow-origin"] == "*"
    assert int(second.headers["content-length"]) == len(second.body)


async def test_a_request_that_fails_or_is_cancelled_leaves_nothing_behind():
    async def app(scope, receive, send):
        if scope["path"] == "/hang":
            await asyncio.Event().wait()
        raise KeyError

    limited = asgi.RateLimitMiddleware(app, [Rule("a", "9/s", concurrency=1, count="successes")])
    call = Call(limited, http_scope("/hang"))
    await let_tasks_run()
    call.task.cancel()
    await asyncio.wait([call.task])
    with pytest.raises(KeyError):
        await limited(http_scope(), None, None)
    assert sys.exception() is None


def test_rules_requests_and_middleware_can_be_subclassed_and_mocked():
    class Hourly(Rule):
        def __init__(self, name):
            super().__init__(name, "1/hour", key=self.by_user)

        def by_user(self, request):
            request.user_id = 7
            with mock.patch.object(request, "header", return_value="alice"):
                return request.header("x-user") if isinstance(request, Request) else None

    class Mine(wsgi.RateLimitMiddleware):
        def __call__(self, environ, start_response):
            return super().__call__(environ, start_response)

    limited, environ = Mine(flask.Response(), [Hourly("a")]), environ_for()
    assert [call_wsgi(limited, environ).status for _ in range(2)] == [200, 429]
    assert decision_for(environ).key == "alice"


def test_an_app_with_a_bare_rate_says_which_app_it_is():
    api, router = fastapi.FastAPI(), fastapi.APIRouter()
    router.get("/")(fail_to_log_in)
    api.include_router(router)
    api.add_middleware(asgi.RateLimitMiddleware, rules="5/hour")
    for each in api.build_middleware_stack(), flask.Flask("shop").wsgi_app, fail_to_log_in:
        name = owner_of(each)
        assert name == ("shop" if hasattr(each, "__self__") else __name__.split(".")[0])


def test_an_app_of_another_framework_is_known_by_the_package_that_wraps_it():
    bottle = SimpleNamespace(routes=[SimpleNamespace(rule="/")], router=object())
    assert owner_of(bottle) == __name__.split(".")[0]
