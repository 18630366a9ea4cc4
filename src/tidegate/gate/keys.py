"""What a rule counts by: the keys that users name, and those that their functions return."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any
from uuid import UUID

from tidegate.addresses.keys import NetworkOfClient, escaped
from tidegate.addresses.parsing import check_ipv6_prefix, network_key
from tidegate.errors import ConfigError
from tidegate.gate.lookup import client_ip, readable, ticket_of
from tidegate.gate.mistakes import MIGRATING
from tidegate.gate.proxies import check_header_name
from tidegate.gate.source import Source

_NETWORK = re.compile(r"network(?::|\()/?(\d{1,3})(?:,/?(\d{1,3}))?\)?", re.ASCII)
# Other limiters' key functions that mean what `client_ip` does.
_ADDRESS_FUNCTIONS = (
    "slowapi.util.get_remote_address",
    "slowapi.util.get_ipaddr",
    "flask_limiter.util.get_remote_address",
)


class HeaderKey:
    """A key function that reads one request header. `header` makes it."""

    def __init__(self, name: str, verified: bool) -> None:
        self.name = check_header_name(name, "header()")
        self.verified = verified

    def __call__(self, request: Any) -> str | None:
        return self.read(*readable(request))

    def read(self, source: Source, native: Any) -> str | None:
        return self.normalise(source.header(native, self.name) or "") or None

    @property
    def label(self) -> str:
        return f"header:{self.name}"

    def normalise(self, value: str) -> str:
        if self.name != "authorization":
            return value.strip()
        # Apps accept "bearer  x" for "Bearer x", which must not be a second allowance.
        words = value.split()
        return " ".join([words[0].title(), *words[1:]] if len(words) > 1 else words)

    def __repr__(self) -> str:
        return f"header({self.name!r}{', verified=True' if self.verified else ''})"


def header(name: str, *, verified: bool = False) -> HeaderKey:
    """Key a rule by a request header. Requests without it are keyed by their address.

    Anyone can invent a header, so the rule needs an address rule over the same requests, unless
    `verified` says that something in front of the app has checked or set it.
    """
    return HeaderKey(name, verified)


class NetworkKey:
    """A key function that gives the client's network. `network` makes it."""

    def __init__(self, ipv4_prefix: int, ipv6_prefix: int) -> None:
        if type(ipv4_prefix) is not int or not 1 <= ipv4_prefix <= 32:
            raise ConfigError(
                f"network() takes an IPv4 prefix from 1 to 32, such as 24, not {ipv4_prefix!r}"
            )
        self._prefixes = ipv4_prefix, check_ipv6_prefix(ipv6_prefix)

    def __call__(self, request: Any) -> str:
        client = getattr(ticket_of(request), "client", None)
        return NetworkOfClient(self.of(client_ip(request) if client is None else client.address))

    def of(self, address: str) -> str:
        return network_key(address, *self._prefixes)

    def __repr__(self) -> str:
        return f"network{self._prefixes}"


def network(ipv4_prefix: int = 24, ipv6_prefix: int = 48) -> NetworkKey:
    """Key a rule by the client's network, so that all of its addresses share one allowance."""
    return NetworkKey(ipv4_prefix, ipv6_prefix)


def read_network(text: str) -> NetworkKey | None:
    """Read "network(24)", "network(24, 64)" or "network:24". Other text gives None."""
    found = _NETWORK.fullmatch(text.replace(" ", "").lower())
    return found and network(*map(int, filter(None, found.groups())))


def custom_key(key: object, option: str = "key") -> str:
    """Return the counter's key for what a key function returned."""
    if not isinstance(key, str):
        if not isinstance(key, int | UUID):
            raise TypeError(
                f"a {option} function must return a str, an int, a UUID or None, not "
                f"{type(key).__name__}; return something that identifies it, such as its id"
            )
        key = str(key)
    return escaped(key)


def key_function(key: object, option: str) -> Callable[[Any], Any]:
    if callable(key):
        path = f"{getattr(key, '__module__', '')}.{getattr(key, '__name__', '')}"
        return client_ip if path in _ADDRESS_FUNCTIONS else key
    kind, _, name = key.partition(":") if isinstance(key, str) else ("", "", "")
    if kind.strip().lower() in ("client_ip", "ip") and not name:
        return client_ip
    if kind.strip().lower() == "header" and name:
        return header(name)
    if isinstance(key, str) and (by_network := read_network(key)):
        return by_network
    raise ConfigError(
        f"{option} must be 'client_ip', 'header:NAME', 'network(24)' or a function, "
        f"not {key!r}; {MIGRATING}"
    )
