"""The login guard: its settings, and what support staff can do with it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

from tidegate.addresses.parsing import (
    DEFAULT_IPV6_PREFIX,
    address_key,
    check_ipv6_prefix,
    typed_keys,
)
from tidegate.algorithms.corrections import forget_usage
from tidegate.algorithms.operations import Edit
from tidegate.algorithms.record import Key
from tidegate.algorithms.tallies import Layer
from tidegate.core.outline import BY_FUNCTION, Outline, publish
from tidegate.core.plans import LOGIN, Plan, check_name
from tidegate.errors import ConfigError
from tidegate.failover.policy import exact_failover
from tidegate.login import guesses
from tidegate.login.attempt import Attempt
from tidegate.login.guesses import ACCOUNT, ADDRESS, PAIR, GuessLimits, Standing
from tidegate.login.identity import Identity, LoginKeys, normalize_username
from tidegate.login.status import LoginStatus, make_status
from tidegate.rates.parsing import Duration, Rate, parse_blocks, parse_duration, parse_rates
from tidegate.runtime.io import AWAITING, BLOCKING, IO, run_now
from tidegate.stores.base import Store


class LoginGuard:
    """Limits password guesses, counting each one before the password is looked at.

    `failures` counts one username at one address, and starts `block`; a list of blocks grows with
    each offence. `per_address` and `per_account` spare a user who logged in at that address within
    `remember`. None turns any of these but `failures` off. `account` returns the username of the
    account that a name reaches, or None.
    """

    def __init__(
        self,
        name: str,
        *,
        failures: str = "5/15min",
        block: Duration | Sequence[Duration] | None = "1h",
        per_address: str | None = "100/day",
        per_account: str | None = "50/hour",
        remember: Duration | None = "30d",
        account: Callable[[str], str | Awaitable[str | None] | None] | None = None,
        normalize: Callable[[str], str] | None = None,
        max_wait: Duration = "5s",
        ipv6_prefix: int = DEFAULT_IPV6_PREFIX,
        store: str | Store | None = None,
        on_outage: str = "local",
    ) -> None:
        self.name = check_name(name)
        for option, function in ("account", account), ("normalize", normalize):
            if function is not None and not callable(function):
                raise ConfigError(f"{option} must be a function of a name, not {function!r}")
        self.account = account
        self.normalize = normalize or normalize_username
        self.ipv6_prefix = check_ipv6_prefix(ipv6_prefix)
        self.rates = {PAIR: _parse_layer("failures", failures)}
        """The rates of each layer that is switched on."""
        if per_account is not None:
            self.rates[ACCOUNT] = _parse_layer("per_account", per_account)
        if per_address is not None:
            self.rates[ADDRESS] = _parse_layer("per_address", per_address)
        memory = 0 if remember is None else parse_duration(remember, "remember")
        self._times = parse_blocks(block), memory, parse_duration(max_wait, "max_wait", zero=True)
        rates = ("failures", failures), ("per_account", per_account), ("per_address", per_address)
        key = "" if self.normalize is normalize_username else BY_FUNCTION
        self.outline = Outline(name, LOGIN, guesses=rates, key=key, ipv6_prefix=ipv6_prefix)
        self._open(store, on_outage)

    @property
    def store(self) -> Store:
        return self._failover.store

    def attempt(self, username: str, address: str | None) -> Attempt:
        """Return one login, for `with` or `async with` around the password check."""
        return Attempt(self._keys, self._limits, username, address, self.account)

    def status(self, username: str, address: str | None = None) -> LoginStatus:
        """Say whether the user is refused at `address`, or at any address, and why."""
        return run_now(self._status(BLOCKING, username, address))

    async def astatus(self, username: str, address: str | None = None) -> LoginStatus:
        return await self._status(AWAITING, username, address)

    def address_status(self, address: str) -> LoginStatus:
        """Say what `per_address` has counted against an address."""
        return run_now(self._address_status(BLOCKING, address))

    async def aaddress_status(self, address: str) -> LoginStatus:
        return await self._address_status(AWAITING, address)

    def reset(self, username: str, address: str | None = None) -> None:
        """Forget the user's failures and block at `address`, or everywhere."""
        run_now(self._reset(BLOCKING, username, address))

    async def areset(self, username: str, address: str | None = None) -> None:
        await self._reset(AWAITING, username, address)

    def reset_address(self, address: str) -> None:
        """Forget what `per_address` has counted against an address."""
        run_now(self._failover.reset(BLOCKING, Edit(self._typed_address(address), forget_usage)))

    async def areset_address(self, address: str) -> None:
        await self._failover.reset(AWAITING, Edit(self._typed_address(address), forget_usage))

    def block(self, username: str, duration: Duration, address: str | None = None) -> None:
        """Refuse the user at `address`, or everywhere. A longer block that is running stays."""
        run_now(self._block(BLOCKING, username, duration, address))

    async def ablock(self, username: str, duration: Duration, address: str | None = None) -> None:
        await self._block(AWAITING, username, duration, address)

    def record_of(self, username: str) -> Key:
        """Return where the store keeps the account that `username` reaches."""
        return run_now(self._identities(BLOCKING, username, None))[0].user

    def with_store(self, store: str | Store | None, on_outage: str = "local") -> Self:
        """Return a guard with the same settings on another store."""
        guard = copy(self)
        guard._open(store, on_outage)
        return guard

    def __getstate__(self) -> dict[str, Any]:
        opened = ("_failover", "_keys", "_limits")
        return {name: value for name, value in vars(self).items() if name not in opened}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(*self._opened_with)

    def __repr__(self) -> str:
        return f"LoginGuard({self.name!r})"

    def _open(self, store: str | Store | None, on_outage: str) -> None:
        self._opened_with = store, on_outage
        self._failover = failover = exact_failover("LoginGuard", store, on_outage)
        self._keys = LoginKeys(self.name, failover, self.normalize, self.ipv6_prefix)
        pair, account, address = (
            Layer([(rate.limit, rate.meter.period) for rate in self.rates.get(layer, ())])
            for layer in (PAIR, ACCOUNT, ADDRESS)
        )
        plans = {
            layer: Plan(self.name, (first._replace(algorithm=LOGIN),), failover, (), False)
            for layer, (first, *_) in self.rates.items()
        }
        for plan in plans.values():
            plan.space = self._keys.space
        self._limits = GuessLimits(pair, account, address, *self._times, plans)
        publish(self, self.outline)

    def _typed_address(self, address: str) -> Key:
        """Staff who mistype an address must not get the one that all unknown addresses share."""
        where = address_key(address, self.ipv6_prefix)
        # An IPv6 group from `client_ip` has the middleware's prefix, which may not be ours.
        prefix = int(where.partition("/")[2] or 128)
        if address.strip() and not typed_keys(address, [prefix]):
            raise ValueError(f"{address[:80]!r} is not an IP address; write one such as 192.0.2.1")
        return self._keys.space, where

    async def _identities(self, io: IO, username: str, address: str | None) -> list[Identity]:
        """Return the account that a name reaches, and then the name's other records."""
        typed = self._keys.identify(username, address)
        if address is not None:
            self._typed_address(address)
        who = await self._keys.account_of(io, typed, self.account) if self.account else typed
        return [who, *self._keys.aliases(typed, who)]

    async def _status(self, io: IO, username: str, address: str | None) -> LoginStatus:
        found, modes = [], 0
        for who in await self._identities(io, username, address):
            inspection = partial(guesses.inspect, None if address is None else who)
            standing, mode = await self._failover.read(io, Edit(who.user, inspection))
            found.append(standing)
            modes |= mode
        user = max(found, key=lambda each: (each.wait, each.failures, each.account_failures))
        there, mode = Standing(0), 0
        if address is not None and ADDRESS in self.rates:
            there, mode = await self._failover.read(io, Edit(who.address, guesses.inspect_address))
        return make_status(user, there, bool(modes | mode))

    async def _address_status(self, io: IO, address: str) -> LoginStatus:
        inspection = Edit(self._typed_address(address), guesses.inspect_address)
        there, mode = await self._failover.read(io, inspection)
        return make_status(Standing(0), there, bool(mode))

    async def _reset(self, io: IO, username: str, address: str | None) -> None:
        for who in await self._identities(io, username, address):
            change = partial(guesses.reset, None if address is None else who)
            await self._failover.reset(io, Edit(who.user, change))

    async def _block(self, io: IO, username: str, duration: Duration, address: str | None) -> None:
        length = parse_duration(duration)
        who = (await self._identities(io, username, address))[0]
        change = partial(guesses.block, None if address is None else who, length)
        await self._failover.command(io, Edit(who.user, change), "block")


def _parse_layer(option: str, text: str) -> tuple[Rate, ...]:
    try:
        rates = parse_rates(text, "sliding-log")
    except ConfigError as error:
        raise ConfigError(f"{option}: {error}") from None
    for rate in rates:
        if rate.algorithm != "sliding-log" or not rate.limit or rate.unlimited:
            raise ConfigError(
                f"{option} cannot be {rate.text!r}: a login limit is a sliding log of at least "
                "1, such as '5/15min' or '100/30d'"
            )
    return rates
