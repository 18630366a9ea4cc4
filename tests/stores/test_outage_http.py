"""What HTTP clients see while Redis is killed or frozen, and after it returns."""

import asyncio
from contextlib import closing

import httpx
import pytest

from tests.support.redis import RedisServer
from tidegate import Rule, open_store
from tidegate.web.asgi import RateLimitMiddleware

DURING = {"allow": [200, 200, 200], "deny": [503, 503, 503], "local": [200, 200, 429]}


async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b""})


@pytest.mark.parametrize(("start", "end"), [("kill", "start"), ("freeze", "thaw")])
async def test_each_policy_through_the_middleware(start, end, monkeypatch, caplog):
    monkeypatch.setattr("tidegate.stores.breaker.PROBE_INTERVAL", 0.2)
    rules = [Rule(policy, "2/hour", path=f"/{policy}", on_outage=policy) for policy in DURING]
    rules.append(Rule("spent", "2/hour", path="/spent"))
    with RedisServer() as server, closing(open_store(server.url, timeout=1)) as store:
        transport = httpx.ASGITransport(RateLimitMiddleware(app, rules=rules, store=store))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:

            async def statuses(path, requests=3):
                return [(await client.get(f"/{path}")).status_code for _ in range(requests)]

            assert await statuses("spent") == [200, 200, 429]
            getattr(server, start)()
            assert {policy: await statuses(policy) for policy in DURING} == DURING
            assert await statuses("spent") == [429, 429, 429]
            getattr(server, end)()
            async with asyncio.timeout(30):
                while await statuses("deny", 1) == [503]:
                    await asyncio.sleep(0.02)
            assert await statuses("deny", 2) == [200, 429]
    assert (caplog.text.count("is down"), caplog.text.count("is back")) == (1, 1)
