import asyncio
import subprocess
import sys

import pytest

from tidegate import Limiter, open_store
from tidegate.testing import FakeClock, fresh_store

APP = "from tidegate import Limiter\napi = Limiter('api', '1/day')\n"
WITH_PYTEST = """
import pytest
from app import api
@pytest.fixture(scope="module", autouse=True)
def signed_in(): assert api.hit("k")
def test_one(): assert api.hit("k") and not api.hit("k")
def test_two(): assert api.hit("k")
def test_clock(tidegate_clock):
    api.hit("k")
    tidegate_clock.advance(86_400)
    assert api.hit("k")
"""
WITH_UNITTEST = """
import unittest
from app import api
from tidegate.testing import fresh_store
class Tests(unittest.TestCase):
    def setUp(self): self.enterContext(fresh_store())
    def test_one(self): self.assertTrue(api.hit("k") and not api.hit("k"))
    def test_two(self): self.assertTrue(api.hit("k"))
"""


@pytest.mark.parametrize(
    ("runner", "suite"), [("pytest", WITH_PYTEST), ("unittest", WITH_UNITTEST)]
)
def test_a_users_suite_passes_twice_in_a_row(tmp_path, runner, suite):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "test_app.py").write_text(suite)
    for _ in range(2):
        done = subprocess.run([sys.executable, "-m", runner], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_fresh_store_is_undone_and_leaves_named_stores_alone():
    default, named = Limiter("a", "1/day"), Limiter("b", "1/day", store=open_store("memory://"))
    assert default.hit("k") and named.hit("k")
    with fresh_store():
        inner = Limiter("a", "1/day")
        assert default.hit("k") and not inner.hit("k") and not named.hit("k")
        assert default.hit("other")
    assert not default.hit("k") and inner.hit("other")


def test_a_wait_that_nobody_ends_moves_the_clock():
    clock = FakeClock(0, idle=0.01)
    limiter = Limiter("api", "1/hour", store=open_store("memory://", clock=clock))
    limiter.throttle("k")
    limiter.throttle("k")
    assert clock.time() == 3600
    asyncio.run(limiter.athrottle("k"))
    assert clock.time() == 7200
    asyncio.run(asyncio.to_thread(limiter.throttle, "k"))
    assert clock.time() == 10_800
