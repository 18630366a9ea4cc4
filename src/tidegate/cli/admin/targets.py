"""The client that `status`, `reset`, `block`, `unblock` or `override` acts on."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tidegate.addresses.keys import SPACES, without_space
from tidegate.addresses.parsing import (
    DEFAULT_IPV6_PREFIX,
    UNKNOWN,
    address_key,
    is_network,
    typed_keys,
)
from tidegate.algorithms import admission, leases
from tidegate.algorithms.corrections import forget_usage
from tidegate.algorithms.operations import Edit, look
from tidegate.algorithms.record import Fields, Key
from tidegate.cli.admin.catalog import Catalog, Limit
from tidegate.cli.admin.keys import address_keys, spellings
from tidegate.cli.admin.standing import Standing, limit_standing, login_standing
from tidegate.controls.changes import ALL
from tidegate.controls.client import Client
from tidegate.controls.handles import is_handle
from tidegate.controls.heartbeat import RULE
from tidegate.controls.pages import EVERYONE, OVERRIDES
from tidegate.core.outline import BY_FUNCTION
from tidegate.core.plans import CONCURRENCY, LOGIN
from tidegate.errors import ConfigError
from tidegate.login import LoginGuard, guesses
from tidegate.login.status import make_status
from tidegate.runtime.clock import SECOND

T = TypeVar("T")


class Target(Client):
    """A client of a rule, a limiter or a concurrency limiter."""

    def __init__(self, limit: Limit, prefixes: list[int], typed: str) -> None:
        outline = self.outline = limit.outline
        keys, by_rule = spellings(typed, outline, prefixes), outline.kind == RULE
        places = [(outline.name, key) for key in keys]
        super().__init__(limit.store, outline.name, typed, places, by_rule)
        only_slots = outline.kind == CONCURRENCY or (outline.slots is not None and not outline.rate)
        self.can_block = not only_slots
        self.records = dict.fromkeys(self.places, typed)
        """With the key to show for each. A rule counts some of a client's requests apart."""
        if typed is not ALL and not is_handle(typed):
            keys = [space + key for space in (SPACES if by_rule else [""]) for key in keys]
            self.records = {(self.name, key): key for key in keys}

    def standings(self) -> list[Standing]:
        return [
            limit_standing(self.outline, key, *self.store.run(look(place)), *self._override(place))
            for place, key in self.records.items()
        ]

    def is_recorded(self) -> bool:
        return any(standing.recorded for standing in self.standings())

    def reset(self) -> None:
        self._edit(forget_usage)
        self._edit(leases.free_all)

    def block(self, length: int) -> None:
        self._edit(partial(admission.block, length))

    def unblock(self) -> None:
        self._edit(admission.unblock)

    def _edit(self, change: Callable[[Fields, int], T]) -> list[T]:
        """The likeliest record comes last, so that its block is the longest, and is shown."""
        return [self.store.run(Edit(place, change)) for place in reversed(self.records)]

    def _override(self, place: Key) -> tuple[str | None, bool]:
        """Return a record's override, if it has one, and whether that is for all clients."""
        client = (place[0], without_space(place[1])) if self.outline.kind == RULE else place
        for owner in (place, client, (EVERYONE, self.name)) if self.store.exact else ():
            digest = self.store.digest(owner).hex()
            if entry := OVERRIDES.page_of(digest).read(self.store).get(digest):
                return entry.value.rpartition("\t")[2], owner[0] == EVERYONE
        return None, False


class LoginTarget(Target):
    """A user of a login guard, at one address or at all. Or an address, for `per_address`."""

    def __init__(self, limit: Limit, prefixes: list[int], typed: str, address: str | None) -> None:
        outline = self.outline = limit.outline
        options: dict[str, Any] = dict(outline.guesses)
        options["ipv6_prefix"] = outline.ipv6_prefix or DEFAULT_IPV6_PREFIX
        guard = limit.original or LoginGuard(outline.name, store=limit.store, **options)
        guard = self._guard = guard.with_store(limit.store, "raise")

        def groups(text: str) -> list[str]:
            # The guard keeps the grouping of an address that comes from `client_ip`.
            keys = typed_keys(text, prefixes)
            return [address_key(key, guard.ipv6_prefix) for key in keys if key != UNKNOWN]

        Client.__init__(self, limit.store, outline.name, typed, [guard.record_of(typed)])
        self.records = dict.fromkeys(self.places, typed)
        self._at = [None] if address is None else groups(address) or [UNKNOWN]
        self._addresses = groups(typed) if address is None else []
        self.can_block = not self._addresses
        is_username = not (self._addresses or is_handle(typed))
        if is_username and outline.key == BY_FUNCTION and limit.original is None:
            raise ConfigError(
                f"the guard {self.name!r} has its own `normalize`, without which no user can be "
                "found; give --app"
            )

    def standings(self) -> list[Standing]:
        if is_handle(self.typed):
            accounts = self._edit(partial(guesses.inspect, None))
            statuses = [make_status(each, guesses.Standing(0), False) for each in accounts]
        else:
            statuses = [self._guard.status(self.typed, address) for address in self._at]
        return [login_standing(self.typed, status) for status in statuses] + [
            login_standing(f"address {each}", self._guard.address_status(each))
            for each in self._addresses
        ]

    def reset(self) -> None:
        if is_handle(self.typed):
            self._edit(partial(guesses.reset, None))
            return
        for address in self._at:
            self._guard.reset(self.typed, address)
        for each in self._addresses:
            self._guard.reset_address(each)

    def block(self, length: int) -> None:
        if is_handle(self.typed):
            self._edit(partial(guesses.block, None, length))
            return
        for address in self._at:
            self._guard.block(self.typed, length / SECOND, address)

    def unblock(self) -> None:
        """A user who kept the failures would be locked out again at once."""
        self.reset()


def find_targets(catalog: Catalog, name: str, key: str, address: str | None = None) -> list[Target]:
    """Return `key`, or the user at `address`, under each limit of this name that can count it."""
    targets: list[Target] = []
    for limit in catalog.named(name):
        prefixes = sorted({limit.outline.ipv6_prefix, *catalog.prefixes} - {0})
        if limit.outline.kind == LOGIN:
            target: Target = LoginTarget(limit, prefixes, key, address)
        else:
            target = Target(limit, prefixes, key)
        objection = _objection(target, prefixes, address)
        # An app may count by networks, or give a limiter a rule's name. Only a record shows that.
        if objection is None or (address is None and target.is_recorded()):
            targets.append(target)
    if not targets:
        raise ConfigError(objection)
    return targets


def _objection(target: Target, prefixes: list[int], address: str | None) -> str | None:
    """Say why a limit cannot have such a client, if it cannot."""
    name, typed = target.name, target.typed if address is None else address
    if address is not None and (target.outline.kind != LOGIN or is_handle(target.typed)):
        return "--address goes with a login guard and a username; else give the address as KEY"
    own = address_keys(typed, target.outline, prefixes)
    if own or typed is ALL or is_handle(typed) or typed_keys(typed, prefixes):
        return None
    if is_network(typed):
        lengths = " or ".join(f"/{length}" for length in prefixes)
        return (
            f"{typed!r} is a network, and {name!r} takes one address or an IPv6 {lengths}. "
            "To refuse a network, use the command `deny`"
        )
    if address is not None:
        return f"--address {address!r} is not an IP address"
    return None if own is None else f"rule {name!r} counts by address, and {typed!r} is not one"


def find_everywhere(catalog: Catalog, key: str) -> dict[str, list[Target]]:
    """Return `key` under each name whose limits can count it."""
    catalog.in_use()
    found = {}
    for name in dict.fromkeys(limit.outline.name for limit in catalog.limits):
        with suppress(ConfigError):
            found[name] = find_targets(catalog, name, key)
    return found
