# Compiled by mypyc.
"""One paced request, and what it holds until its last answer."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any, final

from tidegate.algorithms.admission import Claim, Outcome
from tidegate.algorithms.meter import MAX_SPAN
from tidegate.clients.fields import by_name
from tidegate.clients.library import Library
from tidegate.clients.providers import Headers, error_for, scopes_of
from tidegate.clients.tokens import Prompt, read_prompt
from tidegate.concurrency.slot import Slot
from tidegate.core.decision import Decision
from tidegate.core.refunds import settle_soon
from tidegate.core.waiting.order import Caller
from tidegate.core.waiting.queue import Name, Waiter
from tidegate.errors import StoreError
from tidegate.failover.flags import REFUSED, UNAVAILABLE, UNCHARGED, Mode
from tidegate.runtime.io import IO, on_event_loop
from tidegate.runtime.native import mypyc_attr
from tidegate.stores.base import Store

Step = tuple[list[Claim], list[Outcome], Mode]
"""Claims that were tried together. The first only looks for a pause."""


@final
@mypyc_attr(free_list_len=1)
class Call:
    """Times are in microseconds on the store's clock."""

    def __init__(
        self, library: Library, request: Any, store: Store, rank: Caller, caller: str
    ) -> None:
        self.library = library
        self.request = request
        self.store = store
        self.rank = rank
        """Its priority and tenant, and its time of arrival, which a retry keeps."""
        self.caller = caller
        """The host and credential, concealed, which is what a pause applies to."""
        self.key = self.own_key = ""
        self.is_graphql = self.reads_body = False
        self.cost = self.tokens = self.attempt = 0
        self.share = ""
        """The part of the token budget that it may use, as an override, if not all of it."""
        self.deadline = -1
        self.short_since = -1
        """Since when it has been first in the line for tokens, and found too few."""
        self.left_cold = -1
        """When it left, if it probably has to open a connection."""
        # What this attempt was charged: in the queue if it waited, as it left, and in tokens.
        self.place: Decision | None = None
        self.passed: Step | None = None
        self.charge: Decision | None = None
        self.slot: Slot | None = None
        self.waiter: Waiter | None = None
        self._prompt: Prompt | None = None

    def now(self) -> int:
        now: int = self.store.clock.time_ns()
        return now // 1000

    def patience(self) -> int:
        return MAX_SPAN if self.deadline < 0 else max(self.deadline - self.now(), 0)

    async def sleep(self, io: IO, wait: int) -> None:
        now = self.now()
        await io.sleep(self.store.clock, now, now + wait)

    def begin_attempt(self) -> None:
        """What an earlier attempt was charged stands."""
        self.place = self.passed = self.charge = None

    def stand_in(self, io: IO, line: Name | None, served: bool = True) -> bool:
        """Move to a line, or out of all. Returns False if it was there already."""
        if (waiter := self.waiter) is not None:
            if waiter.line.name == line:
                return False
            waiter.line.serve(waiter, served)
            waiter.leave()
        self.waiter, self.short_since = None, -1
        if line is not None:
            self.waiter = Waiter(io, self.store.clock, self.rank, self.patience())
            self.waiter.join(line, self.tokens or self.cost)
        return True

    def check(self, claim: Claim, wait: int, mode: Mode = 0) -> None:
        """Raise if the call cannot wait that long for `claim`."""
        if mode & UNAVAILABLE or wait > self.patience():
            outcome = Outcome(wait, b"", self.now(), b"", (0, 0, wait))
            self.require(Decision(claim, outcome, REFUSED | UNCHARGED | mode))

    def require(self, decision: Decision) -> Decision:
        if not decision.allowed:
            raise error_for(self.headers())(decision)
        return decision

    def give_back(self, everything: bool) -> None:
        """Refund its tokens, and with `everything`, its share of the rate."""
        charges, self.charge = [self.charge], None
        if everything:
            claims, outcomes, mode = self.passed or ([], [], 0)
            taken = [Decision(c, outcomes[i], mode) for i, c in enumerate(claims) if c.cost]
            # One that did not fit is in shadow, and was not charged.
            charges = [self.place, *[x for x in taken if x.outcome.wait <= x.claim.patience]]
            self.place = self.passed = None
        with suppress(StoreError):  # a failing store must not cost a response
            for charge in filter(None, charges):
                settle_soon(charge, 0)

    def failed(self, error: object) -> None:
        """A server that we only stopped waiting for may still serve the call."""
        if type(error) not in self.library.timeouts:
            self.give_back(False)
        self.charge = None

    def release(self) -> None:
        """Free its slot, without blocking an event loop."""
        slot, self.slot = self.slot, None
        if slot is not None and self.store.remote and on_event_loop():
            asyncio.get_running_loop().run_in_executor(None, slot.release)
        elif slot is not None:
            slot.release()

    def headers(self) -> Headers:
        return by_name(self.library.address(self.request)[2])

    def prompt(self) -> Prompt:
        if self._prompt is None:
            _, path, body = self.library.contents(self.request)
            self._prompt = read_prompt(path, body)
        return self._prompt

    def model(self) -> str:
        """Where we cannot read the model, as in a form, a user's key function stands for it."""
        return self.prompt().model or self.own_key

    def scopes(self) -> list[str]:
        method, path, _ = self.library.contents(self.request)
        return scopes_of(method, path, self.model())


@final
class Ending:
    """A response keeps this, to free its call's slot as it is closed, or else as it is dropped."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __call__(self) -> None:
        self._call.release()

    def __del__(self) -> None:
        if self._call.slot is not None:  # a dropped `with` block leaves in the same careful way
            self._call.slot.__exit__(GeneratorExit, None, None)
