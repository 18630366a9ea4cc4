"""`hit` on the two stores that need no server, for each algorithm."""

from benchmarks.harness import against_fastest, each, race
from benchmarks.peers import memory_peers
from tidegate import Limiter, open_store
from tidegate.core.rates import ALGORITHMS
from tidegate.testing import fresh_store

KEYS = [f"10.0.{number >> 8}.{number & 255}" for number in range(10_000)]


def rows():
    for store, target in (("memory", 3), ("local", 1.2)):
        for algorithm in ALGORITHMS:
            with fresh_store() as local:
                limiter = Limiter(
                    "api",
                    "100/minute",
                    algorithm=algorithm,
                    store=local if store == "local" else open_store("memory://"),
                )
                hits = {"tidegate": limiter.hit, **memory_peers(algorithm, 100)}
                times = race({name: each(hit, KEYS) for name, hit in hits.items()}, len(KEYS), 21)
            yield against_fastest(f"`hit`, `{store}://`, {algorithm}", times, target)
    # More keys than local:// remembers the digests of.
    many = [f"10.{number >> 16}.{number >> 8 & 255}.{number & 255}" for number in range(200_000)]
    with fresh_store():
        hits = {
            "tidegate": Limiter("api", "100/day").hit,
            **memory_peers("token-bucket", 100, "day"),
        }
        times = race({name: each(hit, many) for name, hit in hits.items()}, len(many), 3)
    yield against_fastest("`hit`, `local://`, token-bucket, 200,000 keys in turn", times)
