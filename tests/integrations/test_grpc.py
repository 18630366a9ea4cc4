"""gRPC's four kinds of call, on both servers."""

import asyncio
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_status import rpc_status

from tests.integrations.protocols import NO_PROXY, is_free, on_grpc, until
from tidegate import Limiter, Rule, header, observe
from tidegate.integrations import current_request
from tidegate.integrations.grpc import AsyncRateLimitInterceptor, RateLimitInterceptor

KINDS = ["unary_unary", "unary_stream", "stream_unary", "stream_stream"]
Code = grpc.StatusCode


# grpcio's asyncio server leaves one behind when a sync stream is cancelled.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine 'Queue.put' was never awaited")


@pytest.fixture(scope="module", autouse=True)
def _collect_what_grpcio_left():
    yield
    gc.collect()


def sync_methods(work):
    def unary_unary(request, context):
        return work(request)

    def unary_stream(request, context):
        yield work(request)
        while request == b"endless":
            yield b"more"

    def stream_unary(requests, context):
        return b"".join(map(work, requests))

    def stream_stream(requests, context):
        return map(work, requests)

    return unary_unary, unary_stream, stream_unary, stream_stream


def async_methods(work):
    async def unary_unary(request, context):
        return work(request)

    async def unary_stream(request, context):
        yield work(request)
        while request == b"endless":
            yield b"more"

    async def stream_unary(requests, context):
        return b"".join([work(each) async for each in requests])

    async def stream_stream(requests, context):
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(work(request))

    return unary_unary, unary_stream, stream_unary, stream_stream


SERVERS = {
    "sync": (RateLimitInterceptor, sync_methods),
    "async": (AsyncRateLimitInterceptor, async_methods),
    "sync methods on async": (AsyncRateLimitInterceptor, sync_methods),
}


@pytest.fixture(params=SERVERS)
def service(request):
    interceptor, methods = SERVERS[request.param]

    @asynccontextmanager
    async def service(rules, work=bytes, config=None, address="127.0.0.1:0", prepare=None, **more):
        handlers = {
            kind: getattr(grpc, f"{kind}_rpc_method_handler")(method)
            for kind, method in zip(KINDS, methods(work), strict=True)
        }
        options = NO_PROXY + ([("grpc.service_config", json.dumps(config))] if config else [])
        async with (
            on_grpc(interceptor(rules, **more), handlers, address, prepare) as address,
            grpc.aio.insecure_channel(address, options) as channel,
        ):
            yield channel

    return service


def start(channel, kind, *request, **options):
    return getattr(channel, kind)(f"/t.Service/{kind}")(*request, timeout=60, **options)


async def call(channel, kind="unary_unary", message=b"x", **options):
    """Return the response, or else the error."""
    started = start(channel, kind, [message] if kind.startswith("stream") else message, **options)
    try:
        if kind.endswith("unary"):
            return await started
        return b"".join([each async for each in started])
    except grpc.RpcError as error:
        return error


async def test_each_kind_is_refused_with_pushback_and_retry_info(service, tidegate_clock):
    ran = []
    rules = [Rule(kind, "1/10s", path=f"/t.Service/{kind}") for kind in KINDS]
    async with service(rules, lambda message: ran.append(message) or message) as channel:
        assert [await call(channel, kind) for kind in KINDS] == [b"x"] * 4
        tidegate_clock.advance(0.25)
        for kind in KINDS:
            # With no message to write, the client cannot fail at writing to an ended call.
            refused = start(channel, kind, *([] if kind.startswith("stream") else [b"x"]))
            assert await refused.code() == Code.RESOURCE_EXHAUSTED
            assert (await refused.trailing_metadata())["grpc-retry-pushback-ms"] == "9750"
            status, info = await rpc_status.aio.from_call(refused), RetryInfo()
            assert status.details[0].Unpack(info)
            assert info.retry_delay.ToMilliseconds() == 9750
            assert status.message == "rate limit exceeded, retry in 10 seconds"
    assert len(ran) == 4


@pytest.mark.parametrize("ending", ["finished", "cancelled"])
async def test_a_slot_is_held_until_the_stream_ends(service, ending):
    arrived = threading.Event()
    rule = Rule("streams", concurrency=1)
    async with service(rule, lambda message: arrived.set() or message) as channel:
        for kind in KINDS[2:] if ending == "finished" else KINDS[1:]:
            arrived.clear()
            if kind == "unary_stream":
                stream = start(channel, kind, b"endless")
            else:
                await (stream := start(channel, kind)).write(b"x")
            await until(arrived.is_set)
            assert (await call(channel)).code() == Code.RESOURCE_EXHAUSTED
            if ending == "cancelled":
                stream.cancel()
            else:
                await stream.done_writing()
                assert await (stream if kind == "stream_unary" else stream.read()) == b"x"
            await until(lambda: is_free("streams"))


async def test_a_client_with_a_retry_policy_waits_for_the_pushback(service, tidegate_clock):
    # Its own backoff is past the deadline, so only the pushback can bring a second attempt.
    policy = {"maxAttempts": 2, "initialBackoff": "900s", "maxBackoff": "900s"}
    policy |= {"backoffMultiplier": 1, "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}
    config = {"methodConfig": [{"name": [{"service": "t.Service"}], "retryPolicy": policy}]}
    attempts, now = [], asyncio.get_running_loop().time

    def hear(decision):
        attempts.append((decision.allowed, now()))
        if not decision:
            tidegate_clock.advance(decision.retry_after)

    stop = observe(hear)
    try:
        async with service("1/50ms", config=config) as channel:
            assert [await call(channel, kind) for kind in KINDS[:2]] == [b"x"] * 2
    finally:
        stop()
    assert [allowed for allowed, _ in attempts] == [True, False, True]
    assert attempts[2][1] - attempts[1][1] >= 0.045


@pytest.mark.parametrize("rule", [Rule("never", "1/day", cost=2), Rule("far", "1/30days")])
async def test_a_wait_that_pushback_cannot_give_stops_the_retries(service, rule):
    async with service(rule) as channel:
        await call(channel)
        assert (await call(channel)).trailing_metadata()["grpc-retry-pushback-ms"] == "-1"


async def test_health_checks_are_free_and_unknown_methods_stay_unknown(service):
    def add_health(server):
        kind = health.aio if isinstance(server, grpc.aio.Server) else health
        health_pb2_grpc.add_HealthServicer_to_server(kind.HealthServicer(), server)

    async with service("0/day", prepare=add_health) as channel:
        stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        assert (await stub.Check(request)).status == health_pb2.HealthCheckResponse.SERVING
        assert await channel.unary_unary("/t.Service/x")(b"").code() == Code.UNIMPLEMENTED
        assert (await call(channel)).code() == Code.RESOURCE_EXHAUSTED


async def test_a_refusal_raised_in_a_stream_ends_it(service):
    def work(message):
        Limiter("outbound", "0/day").throttle("", timeout=0)

    async with service("9/day", work, on_refusal=lambda *_: "buy more") as channel:
        refused = await call(channel, "unary_stream")
    assert (refused.code(), refused.details()) == (Code.RESOURCE_EXHAUSTED, "buy more")


@pytest.mark.parametrize("ending", ["finished", "cancelled", "failed"])
async def test_a_stream_that_calls_back_holds_its_slot_and_no_thread(ending):
    senders = []

    def watch(request, context, send):
        senders.append(send)
        send(threading.current_thread().name.encode())
        if ending == "failed":
            context.abort(Code.NOT_FOUND, "no such thing")

    watch.experimental_non_blocking = True
    watch.experimental_thread_pool = ThreadPoolExecutor(1, "own")
    rules = [Rule("streams", concurrency=1), Rule("failures", "9/day", count="failures")]
    methods = {"unary_stream": grpc.unary_stream_rpc_method_handler(watch)}
    async with (
        on_grpc(RateLimitInterceptor(rules), methods) as address,
        grpc.aio.insecure_channel(address, NO_PROXY) as channel,
    ):
        stream = start(channel, "unary_stream", b"x")
        assert await stream.read() == b"own_0"
        if ending != "failed":
            assert (await call(channel, "unary_stream")).code() == Code.RESOURCE_EXHAUSTED
            stream.cancel() if ending == "cancelled" else senders[0](None)
        codes = {"finished": Code.OK, "cancelled": Code.CANCELLED, "failed": Code.NOT_FOUND}
        assert await stream.code() == codes[ending]
        await until(lambda: is_free("streams"))
    watch.experimental_thread_pool.shutdown()
    assert Limiter("failures", "9/day").peek("127.0.0.1").remaining == 8 + (ending == "finished")


async def test_a_failure_that_a_sync_handler_cannot_report_earns_no_refund():
    def log_in(request, context):
        context.set_code(Code.UNAUTHENTICATED)
        return b""

    interceptor = AsyncRateLimitInterceptor(Rule("log-in", "1/day", count="failures"))
    methods = {"unary_unary": grpc.unary_unary_rpc_method_handler(log_in)}
    async with (
        on_grpc(interceptor, methods) as address,
        grpc.aio.insecure_channel(address, NO_PROXY) as channel,
    ):
        codes = [(await call(channel)).code() for _ in range(2)]
    assert codes == [Code.UNAUTHENTICATED, Code.RESOURCE_EXHAUSTED]


async def test_functions_see_the_message_and_a_second_line_makes_no_new_key(service):
    key = header("x-key", verified=True)
    rule = Rule("bytes", "5/day", key=key, cost=lambda request: len(request.arguments))
    async with service(rule) as channel:
        assert await call(channel, message=b"abc", metadata=[("x-key", "k")]) == b"abc"
        refused = await call(channel, message=b"abc", metadata=[("x-key", "new"), ("x-key", "k")])
    assert refused.code() == Code.RESOURCE_EXHAUSTED


async def test_a_proxy_on_a_unix_socket_names_the_client_in_its_last_line(
    service, tmp_path_factory
):
    def work(message):
        return current_request().client_ip.encode()

    address = f"unix:{tmp_path_factory.mktemp('g')}/s"
    lines = [("x-forwarded-for", "192.0.2.66"), ("x-forwarded-for", "192.0.2.1")]
    async with service("9/day", work, address=address, trusted_proxies="unix") as channel:
        assert await call(channel, "unary_stream", metadata=lines) == b"192.0.2.1"
