"""The limiter, and the calls that span several."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tidegate.algorithms import admission
from tidegate.algorithms.corrections import Charge, forget_usage
from tidegate.algorithms.operations import Edit
from tidegate.controls.changes import length_of, set_override
from tidegate.core.announce import count_correction
from tidegate.core.decide import adecide, claims_of, decide, hit, plan_in_force
from tidegate.core.decision import Decision
from tidegate.core.outline import BY_FUNCTION, Outline, publish
from tidegate.core.plans import RATE, Plans, check_key, check_name
from tidegate.core.refunds import refund_over, settle_over
from tidegate.core.usage import Usage, read_usage
from tidegate.core.waiting.paced import Paced
from tidegate.core.waiting.throttle import read_patience, throttle
from tidegate.errors import ConfigError
from tidegate.failover.policy import Failover
from tidegate.rates.overrides import parse_override
from tidegate.rates.parsing import (
    DEFAULT_ALGORITHM,
    Duration,
    Rate,
    parse_blocks,
    parse_duration,
    too_many_periods,
)
from tidegate.runtime.io import AWAITING, BLOCKING, IO, run_now
from tidegate.stores.base import Store


class Limiter:
    """Counts hits by key against a rate. One object serves all threads and event loops.

    `name` identifies the counters in the store, and the limit in headers, logs and metrics.
    With no `rate`, each call brings its own.
    `block` starts a block of that length at a key's first refusal, and a list has a length for each
    offence. `shadow` reports what would be refused, and admits it.
    """

    def __init__(
        self,
        name: str,
        rate: str | None = None,
        *,
        algorithm: str = DEFAULT_ALGORITHM,
        store: str | Store | None = None,
        block: Duration | Sequence[Duration] | None = None,
        on_outage: str = "local",
        shadow: bool = False,
    ) -> None:
        self._name = check_name(name)
        blocks = parse_blocks(block)
        if not isinstance(shadow, bool):
            raise ConfigError(f"shadow must be True or False, not {shadow!r}")
        self._failover = Failover(store, on_outage)
        self.plans = Plans(name, rate, algorithm, self._failover, blocks, shadow)
        """For the layers that are built on a limiter."""
        self._remake = partial(
            Limiter.__init__,
            name=name,
            rate=rate,
            algorithm=algorithm,
            store=store,
            block=block,
            on_outage=on_outage,
            shadow=shadow,
        )
        publish(self, Outline(name, RATE, rate or BY_FUNCTION, algorithm, shadow=shadow))

    @property
    def name(self) -> str:
        return self._name

    @property
    def rates(self) -> tuple[Rate, ...]:
        return self.plans.usual.rates if self.plans.usual else ()

    @property
    def store(self) -> Store:
        return self._failover.store

    def hit(self, key: str, cost: int = 1, *, rate: str | None = None) -> Decision:
        """Decide and charge in one atomic step. `rate` overrides the limiter's for this call."""
        return hit(self.plans, key, cost, rate)

    async def ahit(self, key: str, cost: int = 1, *, rate: str | None = None) -> Decision:
        return await adecide([self.plans.claim(key, cost, rate)])

    def peek(self, key: str, cost: int = 1, *, rate: str | None = None) -> Decision:
        """Say whether that hit would pass, and charge nothing."""
        return hit(self.plans, key, cost, rate, True)

    async def apeek(self, key: str, cost: int = 1, *, rate: str | None = None) -> Decision:
        return await adecide([self.plans.claim(key, cost, rate)], True)

    def usage(self, key: str, *, rate: str | None = None) -> list[Usage]:
        """Return what `key` has used of each rate, in order, and charge nothing."""
        return run_now(read_usage(BLOCKING, self.plans, key, rate))

    async def ausage(self, key: str, *, rate: str | None = None) -> list[Usage]:
        return await read_usage(AWAITING, self.plans, key, rate)

    def throttle(
        self,
        key: str,
        cost: int = 1,
        *,
        rate: str | None = None,
        timeout: Duration | None = None,
        priority: int = 0,
        tenant: str | None = None,
    ) -> Decision:
        """Sleep until admitted. A higher `priority` goes first, and within one, tenants take turns.

        Raises RateLimitExceeded if that takes longer than `timeout`: at once, where it is foreseen.
        """
        return run_now(throttle(BLOCKING, self.plans, key, cost, rate, timeout, priority, tenant))

    async def athrottle(
        self,
        key: str,
        cost: int = 1,
        *,
        rate: str | None = None,
        timeout: Duration | None = None,
        priority: int = 0,
        tenant: str | None = None,
    ) -> Decision:
        return await throttle(AWAITING, self.plans, key, cost, rate, timeout, priority, tenant)

    def reserve(
        self, key: str, cost: int = 1, *, rate: str | None = None, timeout: Duration | None = None
    ) -> Decision:
        """Book a turn without waiting for it. The decision's `delay` is the seconds until then.

        It is refused, and charges nothing, if that turn would be past `timeout`.
        """
        return decide([self.plans.claim(key, cost, rate, read_patience(timeout))])

    async def areserve(
        self, key: str, cost: int = 1, *, rate: str | None = None, timeout: Duration | None = None
    ) -> Decision:
        return await adecide([self.plans.claim(key, cost, rate, read_patience(timeout))])

    def paced(
        self,
        key: str | Callable[..., str] = "",
        cost: int | Callable[..., int] = 1,
        *,
        rate: str | None = None,
        timeout: Duration | None = None,
        priority: int | Callable[..., int] = 0,
        tenant: str | Callable[..., str | None] | None = None,
    ) -> Paced:
        """Return `throttle` as a decorator and as a `with` or `async with` block.

        On a decorator, all but `rate` and `timeout` may be functions of the call's arguments.
        """
        return Paced(self.plans, rate, timeout, key, cost, priority, tenant)

    def refund(self, decision: Decision | str) -> None:
        """Undo one admitted hit, once. Does nothing if its window has ended."""
        run_now(refund_over(BLOCKING, decision, self.store))

    async def arefund(self, decision: Decision | str) -> None:
        await refund_over(AWAITING, decision, self.store)

    def adjust(self, key: str, by: int, *, rate: str | None = None) -> None:
        """Add a penalty (positive, may go into debt) or a reward (negative, never past full)."""
        run_now(self._adjust(BLOCKING, key, by, rate))

    async def aadjust(self, key: str, by: int, *, rate: str | None = None) -> None:
        await self._adjust(AWAITING, key, by, rate)

    def block(self, key: str, duration: Duration) -> None:
        """Refuse `key` for a time. A longer block that is running stays."""
        run_now(self._block(BLOCKING, key, duration))

    async def ablock(self, key: str, duration: Duration) -> None:
        await self._block(AWAITING, key, duration)

    def unblock(self, key: str) -> bool:
        """End the block of `key` and keep its usage. Return whether it was blocked."""
        return run_now(self._unblock(BLOCKING, key))

    async def aunblock(self, key: str) -> bool:
        return await self._unblock(AWAITING, key)

    def reset(self, key: str) -> None:
        """Forget the usage of `key`, and its block."""
        run_now(self._reset(BLOCKING, key))

    async def areset(self, key: str) -> None:
        await self._reset(AWAITING, key)

    def override(self, key: str, rate: str, duration: Duration | None = None) -> None:
        """Give `key` a rate in place of the code's own, everywhere, for a time or until `lift`.

        "x0.5" as the rate multiplies the client's own.
        `tidegate.control.ALL` as the key stands for every client.
        """
        run_now(self._override(BLOCKING, key, rate, duration))

    async def aoverride(self, key: str, rate: str, duration: Duration | None = None) -> None:
        await self._override(AWAITING, key, rate, duration)

    def lift(self, key: str) -> bool:
        """End the override of `key`, and return whether it had one."""
        return run_now(set_override(BLOCKING, self.store, self._name, check_key(key), "", 0))

    async def alift(self, key: str) -> bool:
        return await set_override(AWAITING, self.store, self._name, check_key(key), "", 0)

    def __getstate__(self) -> dict[str, object]:
        """A copy is made afresh from the same settings, and so counts in the same store."""
        return {name: value for name, value in vars(self).items() if name not in _REMADE}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._remake(self)

    def __repr__(self) -> str:
        return f"Limiter({self._name!r}, {'; '.join(map(str, self.rates)) or None!r})"

    async def _adjust(self, io: IO, key: str, by: int, rate: str | None) -> None:
        if not isinstance(by, int) or isinstance(by, bool):
            raise ValueError(f"an adjustment must be a whole number, not {by!r}")
        charges = []
        for form in await self._forms(io, key):
            plan = await plan_in_force(io, self.plans.claim(form, 0, rate))
            charges.append(Charge(plan, form, by))
        count_correction(plan, form, by)
        if not await self._failover.amend(io, charges, owed=False):
            raise too_many_periods(self._name)

    async def _block(self, io: IO, key: str, duration: Duration) -> None:
        block = partial(admission.block, parse_duration(duration))
        for form in await self._forms(io, key):
            await self._failover.command(io, Edit((self._name, form), block), "block")

    async def _unblock(self, io: IO, key: str) -> bool:
        edits = [Edit((self._name, form), admission.unblock) for form in await self._forms(io, key)]
        return any([await self._failover.reset(io, edit, "unblock") for edit in edits])

    async def _reset(self, io: IO, key: str) -> None:
        for form in await self._forms(io, key):
            await self._failover.reset(io, Edit((self._name, form), forget_usage))

    async def _forms(self, io: IO, key: str) -> list[str]:
        return await self._failover.controls.forms_of(io, self._name, check_key(key))

    async def _override(self, io: IO, key: str, rate: str, duration: Duration | None) -> None:
        parse_override(rate)
        await set_override(io, self.store, self._name, check_key(key), rate, length_of(duration))


_REMADE = ("_failover", "plans")

Hit = tuple[Limiter, str] | tuple[Limiter, str, int] | tuple[Limiter, str, int, str | None]


def hit_all(*hits: Hit) -> Decision:
    """Hit several limiters on one store, so that all are charged or none is."""
    return decide(claims_of(hits))


async def ahit_all(*hits: Hit) -> Decision:
    return await adecide(claims_of(hits))


def settle(
    decision: Decision | str | None,
    cost: int | Mapping[str, int],
    *,
    store: str | Store | None = None,
) -> bool:
    """Correct an admitted hit to its real `cost`: one number for every limit, or numbers by name.

    A lower cost gives back only what still counts. A higher one is charged now, and may go into
    debt. Only the first settle or refund of a limit's hit acts. If the store is down, the
    correction is sent on its return, and the result is False.

    In place of the decision, any process can give its `receipt`, and `store` if not the default.
    """
    return run_now(settle_over(BLOCKING, decision, cost, store))


async def asettle(
    decision: Decision | str | None,
    cost: int | Mapping[str, int],
    *,
    store: str | Store | None = None,
) -> bool:
    """The same, and it completes even if its task is cancelled."""
    return await settle_over(AWAITING, decision, cost, store)
