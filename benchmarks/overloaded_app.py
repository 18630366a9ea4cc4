"""A FastAPI app with one scarce thing behind each route. LIMIT names its protection."""

import asyncio
import fcntl
import os
import random
import threading
import time
from array import array

import anyio
from fastapi import Depends, FastAPI

from tidegate import Rule
from tidegate.web.asgi import RateLimitMiddleware

QUERY, BLOCKING_CALL, COMPUTATION = 0.05, 0.2, 0.005


def rank(request):
    return int("x-paying" in request.headers)


def everyone(request):
    return "all"


RULES = {
    "auto": Rule("overload", concurrency="auto", priority=rank),
    "cap": Rule("guess", concurrency=15, key=everyone),
    "rate": Rule("guess", "19/100ms", algorithm="token-bucket", key=everyone),
}


def book_shared_connection():
    """Return how long a query takes at a pool of 10 that all workers share, as behind PgBouncer."""
    with open(os.environ["POOL_FILE"], "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        now, free_at = time.monotonic(), array("d", file.read() or [0] * 10)
        first = free_at.index(min(free_at))
        free_at[first] = max(free_at[first], now) + QUERY * random.uniform(0.9, 1.1)
        file.seek(0)
        file.write(free_at)
    return free_at[first] - now


def make():
    app, pool = FastAPI(), anyio.CapacityLimiter(10)

    @app.get("/pool/{connections}")
    async def query(connections: int):
        pool.total_tokens = connections
        async with pool:
            await asyncio.sleep(QUERY * random.uniform(0.9, 1.1))

    @app.get("/shared/{connections}")
    async def shared_query(connections: int):
        pool.total_tokens = connections
        async with pool:
            await asyncio.sleep(book_shared_connection())

    @app.get("/threads")
    def block():
        time.sleep(BLOCKING_CALL)  # on one of anyio's 40 threads

    connections = threading.Semaphore(10)

    def session():
        with connections:
            yield

    # Without max_concurrency, FastAPI's threads all come to wait for a connection, for ever.
    @app.get("/sessions", dependencies=[Depends(session, max_concurrency=10)])
    def sync_query():
        time.sleep(QUERY)

    @app.get("/loop")
    async def compute():
        done = time.perf_counter() + COMPUTATION
        while time.perf_counter() < done:
            pass

    @app.get("/render")
    async def render():
        await asyncio.sleep(QUERY)
        await compute()

    @app.get("/wait/{seconds}")
    async def wait(seconds: float):
        await asyncio.sleep(seconds)

    if rule := RULES.get(os.environ["LIMIT"]):
        app.add_middleware(RateLimitMiddleware, rules=[rule], store="memory://")
    return app
