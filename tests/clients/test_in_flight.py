"""The cap on calls in flight, and who goes first."""

import asyncio
import gc
import json
import random
import warnings
from importlib import import_module

import aiohttp
import httpx
import pytest
import requests

from tests.clients.test_bodies import Forbidding
from tests.support.processes import free_port, wait_until
from tests.support.redis import RedisServer
from tests.web.sites import let_tasks_run
from tidegate import ConcurrencyLimiter, ConfigError, ProviderLimitExceeded, open_store
from tidegate.clients.aiohttp import PacedMiddleware
from tidegate.clients.httpx import AsyncPacedTransport, PacedTransport
from tidegate.clients.requests import PacedAdapter
from tidegate.core.waiting.queue import lines
from tidegate.testing import FakeClock

ONE = {"concurrency": 1, "max_wait": 0}


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_every_ending_frees_the_slot(client, provider, method):
    provider.script = [(204, {}), (500, {}), (429, {"Retry-After": "0"}), (302, {"Location": "/"})]
    provider.script += [(200, {}), (429, {"Retry-After": "9"})]
    call = client(concurrency=1, max_wait=5, key="k")
    with pytest.raises((httpx.ConnectError, OSError)):
        call(f"http://127.0.0.1:{free_port()}", method)
    assert [call(provider.url, method) for _ in range(3)] == [204, 500, 200]
    with pytest.raises(ProviderLimitExceeded):
        call(provider.url, method)
    assert call(provider.url, method, {"X-API-Key": "another"}) == 200


@pytest.mark.parametrize("ending", ["read", "close"])
@pytest.mark.parametrize("status", [200, 403, 404])
async def test_a_streamed_response_holds_its_slot(clock, status, ending):
    with Forbidding(bytes(3_000_000), "chunked", status) as server, requests.Session() as session:
        server.handle_error = lambda *_: None
        session.trust_env = False
        session.mount("http://", PacedAdapter(**ONE))
        blocking = httpx.Client(transport=PacedTransport(**ONE))
        awaiting = httpx.AsyncClient(transport=AsyncPacedTransport(**ONE))
        other = aiohttp.ClientSession(middlewares=[PacedMiddleware(**ONE)])
        request = httpx.Request("GET", server.url)

        def check_it_is_held():
            with pytest.raises(ProviderLimitExceeded, match="in flight"):
                blocking.get(server.url)

        async with awaiting, other:
            response = session.get(server.url, stream=True)
            check_it_is_held()
            assert response.content if ending == "read" else response.close() is None
            response = blocking.send(request, stream=True)
            check_it_is_held()
            getattr(response, ending)()
            response = await awaiting.send(request, stream=True)
            check_it_is_held()
            await getattr(response, f"a{ending}")()
            response = await other.get(server.url)
            check_it_is_held()
            await response.read() if ending == "read" else response.close()
        assert blocking.get(server.url).status_code == status
        blocking.close()


@pytest.mark.parametrize("library", ["requests", "httpx2", "httpx"])
def test_a_stream_that_is_dropped_frees_its_slot(clock, library):
    with Forbidding(bytes(3_000_000), "chunked", 404) as server:
        server.handle_error = lambda *_: None
        if library == "requests":
            client = requests.Session()
            client.trust_env = False
            client.mount("http://", PacedAdapter(**ONE))
            request = requests.Request("GET", server.url).prepare()
        else:
            module = import_module(library)
            paced = import_module(f"tidegate.clients.{library}").PacedTransport
            client = module.Client(transport=paced(transport=module.HTTPTransport(), **ONE))
            request = module.Request("GET", server.url)
        with client, warnings.catch_warnings(action="ignore", category=ResourceWarning):
            response = client.send(request, stream=True)
            body = response.raw if library == "requests" else response.iter_bytes()
            del response
            with pytest.raises(ProviderLimitExceeded, match="in flight"):
                client.send(request)
            del body
            if library == "httpx":  # whose responses are in a cycle of their own
                gc.collect()
            slots = ConcurrencyLimiter("outbound unlimited in flight", 1)
            wait_until(lambda: not slots.in_use(server.url.split("/")[2]), "the slot")
            assert client.send(request).status_code == 404


def test_one_paced_adapter_around_another_frees_both_slots(clock):
    with Forbidding(b"gone", "chunked", 404) as server, requests.Session() as client:
        client.trust_env = False
        client.mount("http://", PacedAdapter(adapter=PacedAdapter(**ONE), key="all", **ONE))
        assert [client.get(server.url).text for _ in range(2)] == ["gone"] * 2


class Crowd:
    """Calls named by their priority, their tenant and a number."""

    def __init__(self, *rate, **options):
        self.clock, self.sent, self.reply = FakeClock(0, idle=None), [], asyncio.Event()
        self.options = {
            "store": open_store("memory://", clock=self.clock),
            "transport": httpx.MockTransport(self.serve),
            "priority": lambda request: "-01".index(request.url.path[1]) - 1,
            "tenant": lambda request: request.url.path[2],
            **options,
        }
        self.client = httpx.AsyncClient(transport=AsyncPacedTransport(*rate, **self.options))

    async def serve(self, request):
        self.sent.append(request.url.path[1:])
        await self.reply.wait()
        return httpx.Response(200, json={"usage": {"total_tokens": 1000}})

    async def call(self, *names):
        body = json.dumps({"model": "m", "max_tokens": 990})
        calls = [self.client.post(f"http://api.test/{name}", content=body) for name in names]
        tasks = [asyncio.create_task(call) for call in calls]
        await let_tasks_run()
        return tasks

    async def finish(self, tasks):
        self.reply.set()
        while not all(task.done() for task in tasks):
            await let_tasks_run()
            self.clock.advance(0.01)
        await asyncio.gather(*tasks)


@pytest.mark.parametrize(
    "limit",
    [{"rate": "1/s"}, {"concurrency": 1}, {"tokens": "1000/s"}],
    ids=lambda limit: next(iter(limit)),
)
async def test_priorities_go_first_and_tenants_take_turns(limit):
    crowd = Crowd(**limit)
    await crowd.finish(await crowd.call("0a0", "0a1", "0a2", "0a3", "0b1", "0b2", "1c1"))
    assert crowd.sent[:2] == ["0a0", "1c1"]
    assert [set(crowd.sent[2:4]), set(crowd.sent[4:6])] == [{"0a1", "0b1"}, {"0a2", "0b2"}]


@pytest.mark.parametrize("concurrency", [None, 1])
@pytest.mark.parametrize(("batch", "person", "share"), [("-", "0", 18), ("0", "1", 19)])
async def test_a_batch_leaves_tokens_and_its_slot_to_calls_that_outrank_it(
    batch, person, share, concurrency
):
    crowd = Crowd(tokens="20,100/hour", concurrency=concurrency)
    await crowd.finish(await crowd.call(*[f"{batch}a"] * share))
    queued = await crowd.call(*[f"{batch}a"] * 50)
    await crowd.finish(await crowd.call(f"{person}b"))
    assert crowd.clock.time() < 60
    assert crowd.sent == [f"{batch}a"] * share + [f"{person}b"]
    for task in queued:
        task.cancel()


@pytest.mark.parametrize("algorithm", ["", "token-bucket", "fixed-window", "sliding-window"])
@pytest.mark.parametrize(
    ("priority", "cost", "calls"), [(0, 100, 10), (-1, 100, 9), (-1, 950, 1), (1, 100, 10)]
)
def test_the_share_of_tokens_for_a_priority(clock, algorithm, priority, cost, calls):
    def count_calls(priority, cost):
        transport = PacedTransport(
            transport=httpx.MockTransport(lambda _: httpx.Response(200)),
            tokens=f"1000/hour {algorithm}",
            estimate=lambda _: cost,
            priority=priority,
            max_wait=0,
        )
        for sent in range(20):
            try:
                httpx.Client(transport=transport).post("http://api.test/", json={})
            except ProviderLimitExceeded:
                return sent
        return None

    assert count_calls(priority, cost) == calls
    assert count_calls(0, 50) == (1000 - calls * cost) // 50


async def test_a_call_too_far_back_in_the_line_for_tokens_raises_at_once():
    crowd = Crowd("1/s", tokens="1,000,000/minute", max_wait="5s")
    tasks = await crowd.call(*["0a"] * 12)
    assert all(isinstance(task.exception(), ProviderLimitExceeded) for task in tasks[7:])
    await asyncio.gather(crowd.finish(tasks[:5]), *tasks[5:], return_exceptions=True)
    assert len(crowd.sent) == 5


@pytest.mark.parametrize("seed", range(6))
async def test_every_limit_holds_through_pauses_and_cancellations(seed):
    async def serve(request):
        now = crowd.clock.time()
        assert now >= max(pauses) and len(flying) < 3
        times.append(now)
        flying.add(request)
        try:
            await crowd.clock.asleep(at := round(now * 1e6), at + chance.randrange(400_000))
        finally:
            flying.remove(request)
        if chance.random() < 0.1:
            pauses.append(crowd.clock.time() + 0.999)
            return httpx.Response(200, headers={"RateLimit": '"all";r=0;t=1'})
        return httpx.Response(200)

    chance, times, flying, pauses, tasks = random.Random(seed), [], set(), [0], []
    limits = {"tokens": "12/3s", "estimate": lambda _: 1, "concurrency": 3, "name": "api"}
    crowd = Crowd("10/s", transport=httpx.MockTransport(serve), **limits)
    for _ in range(40):
        tasks += await crowd.call(chance.choice("-01") + chance.choice("ab"))
        crowd.clock.advance(chance.choice([0, 0.01, 0.3]))
        if chance.random() < 0.2:
            tasks.pop(chance.randrange(len(tasks))).cancel()
    await crowd.finish(tasks)
    await let_tasks_run()
    for most, period in (10, 1), (12, 3):
        assert all(b - a >= period for a, b in zip(times, times[most:], strict=False))
    assert not [name for name, _ in lines if name.startswith(("api", "server pause"))]
    slots = ConcurrencyLimiter("api in flight", 3, store=crowd.options["store"])
    assert slots.in_use("api.test m") == 0


async def test_the_cap_holds_on_a_network_store_and_cancelled_calls_free_their_slots():
    with RedisServer() as redis:
        store = open_store(redis.url, timeout=10)
        crowd = Crowd(concurrency=2, store=store, name="api")
        tasks = await crowd.call(*[f"0a{number}" for number in range(6)])
        for sent in (2, 4):
            while len(crowd.sent) < sent:
                await asyncio.sleep(0.005)
            assert (
                await ConcurrencyLimiter("api in flight", 2, store=store).ain_use("api.test") == 2
            )
            assert len(crowd.sent) == sent
            for name in crowd.sent[-2:]:
                tasks[int(name[2])].cancel()
        crowd.reply.set()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.get_running_loop().shutdown_default_executor()
        assert len(crowd.sent) == 6
        store.close()


@pytest.mark.parametrize("most", [0, -1, True, 1.5, "4", "auto"])
def test_the_cap_is_a_whole_number(most):
    with pytest.raises(ConfigError, match="concurrency must be a whole number"):
        PacedTransport(concurrency=most)
