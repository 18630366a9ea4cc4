import asyncio

import pytest
from aiohttp import WSServerHandshakeError, test_utils, web

from tidegate import Limiter, Rule, client_ip
from tidegate.controls.heartbeat import clashes
from tidegate.gate import invocation_gate
from tidegate.web.aiohttp import RateLimitMiddleware

pytestmark = pytest.mark.filterwarnings("error::aiohttp.web.NotAppKeyWarning")


def app_with(view, rules, **options):
    app = web.Application(middlewares=[RateLimitMiddleware(rules, **options)])
    app.router.add_get("/", view)
    return app


def client_of(app):
    return test_utils.TestClient(test_utils.TestServer(app))


async def address(request):
    return web.Response(text=client_ip(request))


async def test_a_body_that_is_read_after_the_handler_returns_holds_the_slot():
    async def chunks():
        yield b"first"
        await finish.wait()

    async def view(request):
        return web.Response(body=chunks())

    finish = asyncio.Event()
    async with client_of(app_with(view, Rule("a", concurrency=1))) as client:
        streaming = await client.get("/")
        assert (await client.get("/")).status == 429
        finish.set()
        assert await streaming.read() == b"first"
        while (await client.get("/")).status != 200:
            await asyncio.sleep(0.005)


async def test_a_websocket_holds_its_slot_and_the_next_handshake_is_refused():
    async def view(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.receive()
        return socket

    async with (
        client_of(app_with(view, Rule("a", concurrency=1))) as client,
        client.ws_connect("/"),
    ):
        with pytest.raises(WSServerHandshakeError, match="429"):
            await client.ws_connect("/")


async def test_aiohttps_own_errors_count_and_a_refusal_may_be_its_response():
    def on_refusal(request, decision):
        return web.Response(text=request.query_params["q"])

    app = app_with(address, Rule("a", "1/day", count="failures"), on_refusal=on_refusal)
    async with client_of(app) as client:
        replies = [await client.get(path) for path in ("/", "/missing", "/?q=a%26b")]
        assert [reply.status for reply in replies] == [200, 404, 429]
        assert replies[1].headers["RateLimit-Remaining"] == "0"
        assert (await replies[2].text(), "Retry-After" in replies[2].headers) == ("a&b", True)


async def test_a_custom_refusal_that_cannot_be_sent_is_an_error(caplog):
    app = app_with(address, "0/day", on_refusal=lambda request, decision: ("Later", 429))
    async with client_of(app) as client:
        assert (await client.get("/")).status == 500
    assert "on_refusal returned ('Later', 429); return a dict" in caplog.text


async def test_a_sub_app_follows_the_proxies_and_every_forwarded_line_is_read():
    app = app_with(address, Rule("outer", "9/day"), trusted_proxies="loopback")
    app.add_subapp("/sub", app_with(address, Rule("inner", "5/day")))
    lines = [("X-Forwarded-For", "192.0.2.66"), ("X-Forwarded-For", "192.0.2.1")]
    async with client_of(app) as client:
        reply = await client.get("/sub/", headers=lines)
        assert (await reply.text(), reply.headers["RateLimit-Remaining"]) == ("192.0.2.1", "4")
    assert Limiter("outer", "9/day").peek("192.0.2.1").remaining == 8


@pytest.mark.parametrize("adapter", [RateLimitMiddleware, invocation_gate])
def test_two_packages_with_one_bare_rate_are_told_so(adapter, tidegate_store):
    for package in "shop", "blog":
        eval("adapter('9/hour')", {"__name__": f"{package}.main", "adapter": adapter})
    Limiter("any", "1/second").hit("so that the store is told")
    assert ["'blog' and 'shop'" in each for each in clashes(tidegate_store)] == [True]
