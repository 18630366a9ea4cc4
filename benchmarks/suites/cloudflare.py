"""The Cloudflare stores on a local workerd. No Python peer has them, so these are yardsticks."""

import asyncio
from itertools import count, cycle

import urllib3

from benchmarks.harness import Row, race
from tests.support.cloudflare import TOKEN, Workerd
from tidegate import Limiter, open_store

CALLS = 256
TASKS = 64


def rows():
    with Workerd() as server, asyncio.Runner() as runner:
        stores = [open_store(url, timeout=20) for url in (server.url, server.kv_url)]
        objects, kv = (
            Limiter("bench", "1000000000/day fixed-window", store=store, on_outage="raise")
            for store in stores
        )
        keys = cycle(map(str, range(TASKS)))

        def one_by_one(limiter):
            return lambda: [limiter.hit(next(keys)) for _ in range(CALLS)]

        async def together(key):
            for _ in range(CALLS // TASKS):
                await asyncio.gather(*(objects.ahit(key()) for _ in range(TASKS)))

        times = race(
            {
                "bare": _bare_writes(server, keys),
                "sync": one_by_one(objects),
                "many keys": lambda: runner.run(together(keys.__next__)),
                "one key": lambda: runner.run(together(lambda: "hot")),
                "kv": one_by_one(kv),
            },
            CALLS,
            rounds=7,
        )
        for store in stores:
            runner.run(store.aclose())

    for path, name in [
        ("Durable Objects, sync", "sync"),
        (f"Durable Objects, {TASKS} tasks on {TASKS} keys", "many keys"),
        (f"Durable Objects, {TASKS} tasks on one key", "one key"),
        (f"Workers KV, sync, {TASKS} keys", "kv"),
    ]:
        yield Row(path, times[name], "one bare write to an object", times["bare"])


def _bare_writes(server, keys):
    pool = urllib3.PoolManager(headers={"Authorization": f"Bearer {TOKEN}"})
    moments = count()

    def work():
        for _ in range(CALLS):
            at = next(moments)
            write = {"over": "", "record": "A" * 48, "at": at, "expires": at, "ownClock": True}
            request = {"write": write | {"life": 60_000, "wait": 0}}
            url = f"http://{server.address}/v1/objects/bare{next(keys)}"
            assert "record" not in pool.request("POST", url, json=request).json()

    return work
