# Compiled by mypyc.
"""One login: reserve a guess, then end it as a failure, a success or nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Final, final

from tidegate.addresses.networks import proxy_entry
from tidegate.addresses.parsing import parse_address
from tidegate.addresses.proxy_alarm import proxy_alarm
from tidegate.algorithms.admission import Claim
from tidegate.algorithms.operations import Edit
from tidegate.algorithms.tallies import BY_FLIGHT
from tidegate.controls.denials import DENY
from tidegate.core.announce import announce, denial, is_heard
from tidegate.core.decide import obey
from tidegate.core.decision import SHORT_WAIT, Decision, from_figures
from tidegate.core.exceeded import RateLimitExceeded
from tidegate.failover.flags import REFUSED, Mode
from tidegate.login import guesses
from tidegate.login.guesses import ACCOUNT, PAIR, USER, Guess, GuessLimits, Standing
from tidegate.login.identity import LoginKeys
from tidegate.runtime.clock import SECOND, SYSTEM_CLOCK
from tidegate.runtime.io import AWAITING, BLOCKING, IO, on_event_loop, run_now

_RETRIED_FOR: Final = 900 * SECOND
_FIRST_PAUSE: Final = 5_000
_LONGEST_PAUSE: Final = 100_000


@final
class Attempt:
    """Entering reserves a guess or raises RateLimitExceeded. Leaving counts it as a failure,
    unless `succeeded` or `cancel` was called.
    """

    def __init__(
        self,
        keys: LoginKeys,
        limits: GuessLimits,
        username: object,
        address: object,
        find_account: Callable[[str], object] | None,
    ) -> None:
        self._keys, self._limits, self._failover = keys, limits, keys.failover
        self._typed = self._who = keys.identify(username, address)
        self._address = str(address).strip().partition("/")[0]
        where = self._who.address[1]
        packed = parse_address(where.partition("/")[0])
        is_known = proxy_alarm.is_client(where)
        self._proxy = "" if packed is None or is_known else proxy_entry(packed, where)
        self._is_one_client = packed is not None and not self._proxy
        self._find_account = find_account
        self._guess: Guess | None = None
        """From entering until leaving."""
        self._ending: Edit[None] | None = None
        self._mode: Mode = 0
        self._begun = False
        self.guesses = 0
        """The user's failures and guesses in flight at this address, this one included."""

    @property
    def account(self) -> str:
        """The username that the guess is counted under."""
        return self._who.username

    def succeeded(self) -> None:
        """The password was right: clear this name's failures at this address."""
        self._conclude(guesses.SUCCEEDED)

    def cancel(self) -> None:
        """The password was not judged: give the guess back."""
        self._conclude(guesses.CANCELLED)

    def begin(self) -> Attempt:
        """Enter by hand, where a `with` block does not fit. `settle` must follow."""
        return self.__enter__()

    async def abegin(self) -> Attempt:
        return await self.__aenter__()

    def settle(self) -> None:
        """Leave by hand. Does nothing the second time, or after a refusal."""
        run_now(self._end(BLOCKING))

    async def asettle(self) -> None:
        await self._end(AWAITING)

    def __enter__(self) -> Attempt:
        # A refusal is raised from here, as each frame that it passes costs a traceback entry.
        if (refusal := run_now(self._begin(BLOCKING))) is not None:
            raise RateLimitExceeded(refusal)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.settle()

    async def __aenter__(self) -> Attempt:
        if (refusal := await self._begin(AWAITING)) is not None:
            raise RateLimitExceeded(refusal)
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._end(AWAITING)

    def _conclude(self, outcome: int) -> None:
        if self._guess is None:
            raise RuntimeError("call succeeded() or cancel() inside the attempt's `with` block")
        self._guess.outcome = outcome

    async def _begin(self, io: IO) -> Decision | None:
        """Go ahead, or return the refusal."""
        if self._begun:
            raise RuntimeError("an attempt serves one login; call guard.attempt() for each")
        self._begun = True
        controls = self._failover.controls
        if controls.is_stale():
            await controls.refresh(io)
        if controls.denies(self._address):
            return denial(self._failover, DENY, self._who.address[1])
        if self._find_account is not None:
            self._who = await self._keys.account_of(io, self._typed, self._find_account)
        if controls.denies_keys:
            who, plan = self._who, self._limits.plans[PAIR]
            keys = who.user[1], who.normal, who.username  # a handle stands for the first
            if (denied := await obey(io, [Claim(plan, key, 1) for key in keys])) is not None:
                return denied
        # Guesses in flight may prove right and free their places. They take real time.
        deadline, pause = monotonic_ns() // 1000 + self._limits.max_wait, _FIRST_PAUSE
        while True:
            standing = await self._reserve(io)
            if standing.wait and self._ending is not None:
                await self._end(io)
            now = monotonic_ns() // 1000 if standing.reason == BY_FLIGHT else deadline
            # A sleep that blocks an event loop would stop the guesses that it waits for.
            if now >= deadline or (io.blocking and on_event_loop()):
                return self._enter(standing)
            await io.sleep(SYSTEM_CLOCK, now, min(now + pause, deadline))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _enter(self, standing: Standing) -> Decision | None:
        if standing.wait:
            return self._report(standing)
        self._conclude(guesses.FAILED)
        if is_heard(self._limits.plans[PAIR]):
            self._report(standing)
        return None

    async def _reserve(self, io: IO) -> Standing:
        who, failover = self._who, self._failover
        guess = Guess(self._limits, who, self._is_one_client)
        for alias in self._keys.aliases(self._typed, who):
            inspection = Edit(alias.user, partial(guesses.inspect, alias))
            found, self._mode = await failover.ask(io, inspection)
            if found is None or found.wait:
                return found or self._brief_refusal()
            guess.aliases[alias] = found
        reserve, undo = Edit(who.user, guess.reserve, _is_lockout), Edit(who.user, guess.cancel)
        counts_address = self._is_one_client and bool(self._limits.address.logs)
        if counts_address:
            reserve.then(who.address, guess.reserve_address)
            undo.then(who.address, guess.cancel)
        found, self._mode = await failover.ask(io, reserve, undo)
        if found is None:  # by the outage policy, or a busy store
            return self._brief_refusal()
        if not guess.standing.wait:
            self._guess, self.guesses = guess, guess.standing.failures
            ending = self._ending = Edit(who.user, guess.end)
            if counts_address and not found.wait and not guess.standing.remembered:
                ending.then(who.address, guess.end_address)
            for alias, named in guess.aliases.items():
                if named.failures or named.tallies[0].offences:
                    ending.then(alias.user, partial(guess.forgive, alias))
        return found

    def _brief_refusal(self) -> Standing:
        standing = Standing(self._failover.store.clock.time_ns() // 1000)
        standing.refuse(SHORT_WAIT, PAIR, "")
        return standing

    async def _end(self, io: IO) -> None:
        ending, self._ending, self._guess = self._ending, None, None
        if ending is not None:
            await self._failover.let_go(io, ending, self._mode, _RETRIED_FOR)

    def _report(self, standing: Standing) -> Decision:
        """Make the attempt's decision, and announce it."""
        plans, wait, address = self._limits.plans, standing.wait, self._who.address[1]
        plan = plans.get(standing.layer) or plans[PAIR]
        key = self._who.user[1] if standing.layer in (USER, ACCOUNT) else address
        left, flags = (0, REFUSED) if wait else (plan.capacity - self.guesses, 0)
        reset = wait or plan.meters[0].period
        decision = from_figures(plan, key, flags | self._mode, standing.now, wait, left, reset)
        if wait and self._proxy:
            proxy_alarm.suspect(address, self._proxy)
            if key != address:
                proxy_alarm.note_refusal(address)
        announce(decision)
        return decision


def _is_lockout(standing: Standing) -> bool:
    return standing.wait > 0 and standing.reason != BY_FLIGHT
