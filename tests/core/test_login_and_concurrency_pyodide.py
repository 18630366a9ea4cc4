"""Logins and slots in real Pyodide, which has no threads."""

import subprocess

from tests.support.processes import ROOT, TOOLS, program

LAUNCHER = """
const pyodide = await (await import("pyodide")).loadPyodide();
pyodide.mountNodeFS("/app", process.argv[1]);
await pyodide.runPythonAsync(process.argv[2]);
process.exit(0);
"""

PROGRAM = """
import asyncio, sys
sys.dont_write_bytecode = True
sys.path.insert(0, "/app")
from tidegate import ConcurrencyLimiter, LoginGuard, open_store
from tidegate.algorithms import leases
from tidegate.algorithms.operations import Edit
from tidegate.testing import FakeClock

clock = FakeClock(idle=None)
store = open_store("memory://", clock=clock)
limiter = ConcurrencyLimiter("jobs", 1, lease=0.1, store=store)
async with limiter.slot("k"):
    clock.advance(1)
    while not store.run(Edit(("jobs", "k"), leases.in_use)):
        await asyncio.sleep(0.01)
    waiter = asyncio.ensure_future(limiter.aacquire("k", timeout=None))
    await asyncio.sleep(0.01)
print("waited", bool(await waiter))

guard = LoginGuard("login", store=store)
for _ in range(5):
    async with guard.attempt("\u00c9ve", "2001:db8::1"):
        pass
print((await guard.astatus("\u00e9ve")).reason)
"""


def test_a_slot_is_renewed_and_a_login_is_blocked():
    command = [program("node"), "--input-type=module", "-e", LAUNCHER, ROOT / "src", PROGRAM]
    ended = subprocess.run(command, cwd=TOOLS, capture_output=True, text=True, timeout=100)
    assert ended.stdout == "waited True\nblocked\n", ended.stderr[-2000:]
