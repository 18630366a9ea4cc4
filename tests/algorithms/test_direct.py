import random

import pytest

from tidegate import Limiter, open_store
from tidegate.testing import FakeClock

RATES = ["5/s", "7/s", "3/s sliding-log", "5/s; 9/10s fixed-window", "9/10s fixed-window; 5/s"]


@pytest.mark.parametrize("block", [None, "0.5s", "4s"])
@pytest.mark.parametrize("scheme", ["memory://", "local://{}"])
def test_the_shortcut_decides_as_the_general_path_does(scheme, block, tmp_path):
    rng, clock = random.Random(5), FakeClock()
    quick, general = (
        open_store(scheme.format(tmp_path), clock=clock),
        open_store("memory://", clock=clock),
    )
    general.shortcut = lambda terms: None
    limiters = [Limiter("api", "5/s", store=store, block=block) for store in (quick, general)]
    rate = None
    for _ in range(4000):
        clock.advance(rng.choice([0, 0, 0.01, 0.1, 0.3, rng.random()]))
        key, cost = rng.choice("ab"), rng.choice([1, 1, 1, 2, 3])
        if rng.random() < 0.05:
            rate = rng.choice(RATES)
        if rng.random() < 0.01:
            for limiter in limiters:
                limiter.block(key, 1)
        first, second = (limiter.hit(key, cost, rate=rate) for limiter in limiters)
        assert repr(first) == repr(second)
        if rng.random() < 0.2:
            limiters[0].refund(first)
            limiters[1].refund(second)
