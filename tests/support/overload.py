"""Services under an automatic cap, in simulated time. Arrivals do not wait for replies."""

import asyncio
import gc
import heapq
import math
import random
from collections import deque
from contextlib import contextmanager
from itertools import count
from time import monotonic
from types import SimpleNamespace
from unittest import mock

from tidegate import ConcurrencyLimiter
from tidegate.concurrency import auto
from tidegate.concurrency.cap import Cap
from tidegate.concurrency.onset import Overload
from tidegate.core.waiting.order import Caller
from tidegate.core.waiting.queue import Waiter, lines
from tidegate.runtime.clock import SYSTEM_CLOCK
from tidegate.runtime.io import AWAITING, BLOCKING

_names = count()


def engage(name, on_trial=False):
    """Give a real limit a cap of 10 that is probing with room for 3, and gives no time to wait."""
    overload = Overload(10**6, 5 / 10**6, 9000.0, 0.5, 0, 0)
    cap = auto.auto_slots(name).cap = Cap(overload, monotonic(), on_trial, 0)
    cap._probe_room, cap._to_time = 3, 10**9
    return cap


class _Bell:
    def __init__(self, ring):
        self.set = ring


class Request:
    def __init__(self, route, arrived, priority, then):
        self.route, self.arrived, self.priority, self.then = route, arrived, priority, then
        self.latency = self.waiter = self.slot = self.seen = None
        self.refused = False
        self.delay = 0


class Loop:
    """An event loop. In each pass it accepts, reads, and then runs what was ready before.

    asyncio accepts every new connection in one pass, and uvloop accepts one.
    """

    def __init__(self, accepts=math.inf, keep_alive=True, overhead=0.0001, background=0):
        self.accepts, self.keep_alive = accepts, keep_alive
        self.overhead, self.background = overhead, background
        self.simulation = None
        self.idle_connections = self.spent = 0
        self._unaccepted, self._ready, self._busy = deque(), deque(), False

    def receive(self, arrive):
        if self.idle_connections and self.keep_alive:
            self.idle_connections -= 1
            self.call_soon(arrive)
        else:
            self._unaccepted.append(arrive)
            self.call_soon(lambda: None)

    def call_soon(self, action, *arguments):
        self._ready.append((action, arguments))
        if not self._busy:
            self._busy = True
            self.simulation.after(0, self._pass)

    def call_later(self, seconds, action, *arguments):
        self.simulation.after(seconds, lambda: self.call_soon(action, *arguments))

    def _pass(self):
        for _ in range(min(self.accepts, len(self._unaccepted))):
            self.call_soon(self.call_soon, self._unaccepted.popleft())
        batch, self._ready = self._ready, deque()
        self.simulation.after(self.background + 0.00001, lambda: self._step(batch))

    def _step(self, batch):
        self.spent = 0
        while batch and not self.spent:
            action, arguments = batch.popleft()
            action(*arguments)
        if self.spent:
            self.simulation.after(self.spent, lambda: self._step(batch))
        elif self._ready or self._unaccepted:
            self._pass()
        else:
            self._busy = False


class Simulation:
    """A route is a function of the simulation and of what to call when the request has ended.

    With no `loop`, each request has a thread. Without `in_rule`, the app has its own limiter.
    """

    def __init__(self, seed, loop=None, in_rule=True):
        self.random = random.Random(seed)
        self._clock = SimpleNamespace(now=0.0)
        self.loop = loop
        if loop:
            loop.simulation = self
        with self._running():
            self._limiter = ConcurrencyLimiter(f"simulation {next(_names)}", "auto")
        self.slots = self._limiter.auto
        self.slots.is_for_requests = in_rule
        self.requests = []
        self._events, self._order, self._lines = [], count(), {}

    @property
    def now(self):
        return self._clock.now

    def another_worker(self):
        """Return one with its own cap. This one runs its events, and reports on its requests."""
        worker = Simulation(self.random.random())
        worker._clock, worker.after, worker.requests = self._clock, self.after, self.requests
        return worker

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def send(self, route, rate, start=0, end=math.inf, priority=0):
        """`rate` is a second's requests, or a function of the time that gives them."""

        def arrive():
            if self.now < end:
                self.request(route, priority)
                plan()

        def plan():
            self.after(self.random.expovariate(rate(self.now) if callable(rate) else rate), arrive)

        self.after(start, plan)

    def request(self, route, priority=0, then=None):
        request = Request(route, self.now, priority, then)
        self.requests.append(request)
        if self.loop:
            self.loop.receive(lambda: self._arrive(request))
        else:
            self._arrive(request)

    def loop_clients(self, route, number):
        """Each sends its next request as soon as it has a reply."""

        def send():
            self.request(route, then=send)

        for _ in range(number):
            self.after(0, send)

    def start_tasks(self, route, seconds, pause, batch):
        """Again and again, a task works for `seconds`, starts some others, and awaits a pause."""

        def step():
            self.loop.spent += seconds
            for _ in range(batch):
                self.requests.append(request := Request(route, self.now, 0, None))
                self.loop.call_soon(self._arrive, request)
            self.loop.call_later(pause, step) if pause else self.loop.call_soon(step)

        self.loop.call_soon(step)

    def soon(self, action, *arguments):
        if self.loop:
            self.loop.call_soon(action, *arguments)
        else:
            self.after(0, lambda: action(*arguments))

    def _arrive(self, request):
        request.slot = self._limiter.slot_for("all", None, 0, Caller(request.priority))
        request.seen = self.now
        self.slots.enter(request.slot, AWAITING if self.loop else BLOCKING)
        self._go_on(request, False)

    def _go_on(self, request, is_last):
        """Do as `AutoSlot.take` does, with this clock's timers."""
        if self.loop:
            self.loop.spent += self.loop.overhead / 2
        if request.slot.is_held:
            request.delay = self.now - request.seen
            request.route(self, lambda: self._finish(request))
        elif is_last:
            request.refused = True
            self._finish(request)
        else:
            cap = self.slots.cap
            is_last = cap is not None and not cap.on_trial
            waiter = Waiter(BLOCKING, SYSTEM_CLOCK, request.slot.caller, 0)
            waiter.item, request.waiter = request.slot, waiter
            waiter.join(self.slots.line, 1)

            def wake():
                if request.waiter is waiter:
                    request.waiter = None
                    waiter.leave()
                    self._go_on(request, is_last)

            def listen():
                waiter._bell = _Bell(lambda: listen() if waiter.waiting else self.soon(wake))

            def time_out():
                if request.waiter is not waiter:
                    return
                if is_last or (self.slots.cap and not self.slots.cap.on_trial):
                    self.soon(wake)
                else:  # it would only leave, and come back to the same place
                    self.after(0.25, time_out)

            listen()
            self.after(cap.grace(request.priority) if is_last else 0.25, time_out)
            if waiter.line.order.size == 1:
                self.slots.stir(waiter.line)
                self._poll(waiter.line)

    def _poll(self, line):
        if line.order.size:
            self.soon(lambda: line.order.size and self.slots.stir(line))
            self.after(0.05, lambda: self._poll(line))

    def _finish(self, request):
        if not request.refused:
            request.latency = self.now - request.arrived
        request.slot.release()
        if self.loop:
            self.loop.idle_connections += 1
        if request.then:
            request.then()

    @contextmanager
    def _running(self):
        asyncio._set_running_loop(self.loop)
        gc.disable()  # which would go through every request so far, again and again
        try:
            with mock.patch.multiple(auto, monotonic=lambda: self.now, time=lambda: self.now):
                yield
        finally:
            gc.enable()
            asyncio._set_running_loop(None)

    def run(self, until):
        lines.update(self._lines)
        with self._running():
            while self._events and self._events[0][0] < until:
                self._clock.now, _, action = heapq.heappop(self._events)
                action()
        ours = [name for name in lines if name[0].startswith("simulation")]
        self._lines = {name: lines.pop(name) for name in ours}
        return self

    def refused(self, start=0, end=math.inf, priority=None):
        """Return the share of those that arrived in a period."""
        sent = [r for r in self.requests if start <= r.arrived < end]
        sent = [r for r in sent if priority in (None, r.priority)]
        return sum(r.refused for r in sent) / len(sent)

    def served(self, route, start, end):
        """Return how many ended in each second of a period, and their p99."""
        done = [r for r in self.requests if r.route is route and r.latency is not None]
        latencies = sorted(r.latency for r in done if start <= r.arrived + r.latency < end)
        return len(latencies) / (end - start), latencies[len(latencies) * 99 // 100]


def about(mean, spread=0.1):
    """Return a log-normal duration."""
    return lambda rng: rng.lognormvariate(math.log(mean) - spread**2 / 2, spread)


def unlimited(duration):
    """Return a route that takes any number at once."""
    return lambda simulation, done: simulation.after(duration(simulation.random), done)


class Pool:
    """Connections or threads, which are given out in order."""

    def __init__(self, size, duration):
        self.size, self.duration = size, duration
        self._busy, self._waiting = 0, deque()

    def __call__(self, simulation, done):
        self._waiting.append(done)
        self._start(simulation)

    def _start(self, simulation):
        while self._waiting and self._busy < self.size:
            self._busy += 1

            def end(done=self._waiting.popleft()):  # noqa: B008
                self._busy -= 1
                done()
                self._start(simulation)

            simulation.after(self.duration(simulation.random), end)


class Shared:
    """A database that divides its cores among all its queries."""

    def __init__(self, cores, duration):
        self.cores, self.duration = cores, duration
        self._queries, self._order = [], count()
        self._progress = self._since = self._speed = self._plan = 0

    def __call__(self, simulation, done):
        self._advance(simulation)
        due = self._progress + self.duration(simulation.random)
        heapq.heappush(self._queries, (due, next(self._order), done))
        self._replan(simulation)

    def _advance(self, simulation):
        self._progress += (simulation.now - self._since) * self._speed
        self._since = simulation.now

    def _replan(self, simulation):
        self._plan = plan = next(self._order)

        def end():
            if self._plan == plan:
                self._advance(simulation)
                heapq.heappop(self._queries)[2]()
                self._replan(simulation)

        if self._queries:
            self._speed = min(1, self.cores / len(self._queries))
            simulation.after((self._queries[0][0] - self._progress) / self._speed, end)


def computing(duration, query=0):
    """Return a route that blocks the loop, at once or after awaiting a query."""

    def route(simulation, done):
        def compute():
            seconds = duration(simulation.random)
            simulation.loop.spent += seconds
            simulation.after(seconds, done)

        if query:
            # A timer or a socket completes a future in one pass, and its task runs in the next.
            simulation.after(query, lambda: simulation.soon(simulation.soon, compute))
        else:
            compute()

    return route
