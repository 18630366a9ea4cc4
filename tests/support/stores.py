"""Every exact store by URL, and worker processes to race on one.

Import `shared_url` or `exact_url`, with `servers`, into a test module to run it on each store.
"""

import asyncio
import atexit
import logging
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.cloudflare import Workerd
from tests.support.memcached import Memcached
from tests.support.postgresql import PostgreSQL
from tests.support.processes import ROOT
from tests.support.redis import RedisServer, cluster
from tidegate import open_store
from tidegate.algorithms.operations import Operation
from tidegate.controls.poller import controls_of
from tidegate.errors import NotAppliedError, StoreBusyError, StoreError
from tidegate.stores.remote import RemoteStore

# Many tests end in an outage, and each backlog would be reported as the process exits.
atexit.register(logging.disable)


@contextmanager
def _cluster():
    with cluster() as nodes:
        yield nodes[0]


SERVERS = {
    "redis": RedisServer,
    "redis-cluster": _cluster,
    "postgresql": PostgreSQL,
    "memcached": Memcached,
    "cloudflare": Workerd,
}

PATIENT = 30
"""A deadline that a loaded machine does not miss, so that no test sees an outage by accident."""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Return a function from a store's kind to its URL. Each server starts once, when asked for."""
    urls = {"memory": "memory://", "local": f"local://{tmp_path_factory.mktemp('store')}"}
    with ExitStack() as stack:

        def url_of(kind):
            if kind not in urls:
                urls[kind] = stack.enter_context(SERVERS[kind]()).url
            return urls[kind]

        yield url_of


@pytest.fixture(params=["local", *SERVERS])
def shared_url(request, servers):
    """A store that processes share. It is not emptied between tests."""
    return servers(request.param)


@pytest.fixture(params=["memory", "local", *SERVERS])
def exact_url(request, servers):
    return servers(request.param)


@contextmanager
def opened(url, clock=None):
    store = open_store(url, clock=clock, timeout=PATIENT)
    try:
        yield store
    finally:
        store.close()


def uncontrolled(store):
    """Switch run-time control off, for a test that counts a server's calls or orders them."""
    controls_of(store).live = False
    return store


@contextmanager
def opened_for_counting(url):
    """Yield a store whose only calls and keys are the test's own."""
    with opened(url) as store:
        yield uncontrolled(store)


def left_after_both_hits(limiter):
    """Hit from a thread and from a task, close the store, and return what remains."""
    limiter.hit("k")
    left = asyncio.run(limiter.ahit("k")).remaining
    limiter.store.close()
    return left


@contextmanager
def workers(count, program, *arguments):
    """Yield Python processes that run `program`, once each has printed its first line."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with ExitStack() as stack:
        processes = []
        for _ in range(count):
            processes.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.stdout.readline() == "ready\n"
        yield processes


def tell(processes):
    """Send each process the line it is waiting for, and return the line that each answers."""
    for process in processes:
        print(file=process.stdin, flush=True)
    return [process.stdout.readline() for process in processes]


class FaultyStore(RemoteStore):
    """A server in memory. Its `fault` is "down", "failing", "busy", "reply lost", "frozen" or None.

    A failing one answers one more call, and is then down. A frozen one keeps its calls, and `thaw`
    applies them. The calls of run-time control are counted apart.
    """

    def __init__(self, clock):
        super().__init__("faulty://", clock=clock, timeout=None)
        self.server = open_store("memory://", clock=clock)
        self.fault = None
        self.calls = self.control_calls = 0
        self._controls = open_store("memory://", clock=clock)
        self._frozen = []

    def perform(self, io, operation):
        return self.exchange(io, operation)  # with no breaker to delay the end of a fault

    async def exchange(self, io, operation):
        fault = self.fault
        if operation.keys[0][0].startswith("\0"):
            self.control_calls += 1
            if fault:
                raise NotAppliedError(fault)
            return self._controls.run(operation)
        self.calls += 1
        if fault == "failing":
            fault, self.fault = None, "down"
        if fault == "busy":
            raise StoreBusyError(fault)
        if fault == "down":
            raise NotAppliedError(fault)
        if fault == "frozen":
            self._frozen.append(operation)
            raise StoreError(fault)
        result = self.server.run(operation)
        if fault:
            raise StoreError(fault)
        for key in operation.keys:
            self.known.note(self.known.of(*key), *self.server.run(Raw(key)))
        return result

    def thaw(self, apply=True):
        self.fault = None
        frozen, self._frozen = self._frozen, []
        for operation in frozen if apply else ():
            self.server.run(operation)

    def erase(self):
        self.server.clear()


class Raw(Operation):
    """Return a record byte for byte, with the time. Given a `record`, write that first."""

    def __init__(self, key, record=None):
        self.key, self.record = key, record

    @property
    def keys(self):
        return [self.key]

    def perform(self, records, now):
        before = records.read(*self.key)
        if self.record not in (None, before):
            records.write(*self.key, before, self.record)
        return records.read(*self.key), now
