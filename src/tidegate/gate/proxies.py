# Compiled by mypyc.
"""Finding the client behind trusted proxies."""

from __future__ import annotations

import os
import re
from typing import Any, Final, final

from tidegate.addresses.networks import WORKERS, Networks, proxy_entry
from tidegate.addresses.parsing import (
    DEFAULT_IPV6_PREFIX,
    UNKNOWN,
    check_ipv6_prefix,
    group_address,
    parse_address,
)
from tidegate.addresses.proxy_alarm import (
    how_to_declare,
    how_to_forward,
    proxy_alarm,
)
from tidegate.errors import ConfigError
from tidegate.gate.source import Source
from tidegate.runtime.cache import Cache
from tidegate.runtime.log import log

HIDDEN: Final = "hidden:"
"""The peer of a request from another host, once the server has replaced it from a header.

If an address follows, the peer may also be that very address, and have named itself in the header.
"""

TOKEN: Final = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

_VARIABLE: Final = "TIDEGATE_TRUSTED_PROXIES"
_MOST_HOPS: Final = 32
_LONGEST_HOP: Final = 100
_THIS_HOST: Final = ("loopback", "unix", "127.", "::1")
_CHAIN_TAIL: Final = 4096
_PAIR: Final = re.compile(r'[ \t]*([^=;" \t]+)=(?:"([^"\\]*)"|([^;" \t]*))[ \t]*(?:;|$)')


@final
class Client:
    """An address that a request came from or through, and what the settings say of it."""

    def __init__(self, address: str, key: str) -> None:
        self.address = address
        self.key = key
        self.claimed = ""
        """The address after HIDDEN."""
        self.trusted = False
        self.allowed = False
        self.denied = False
        self.proxy_entry = ""
        """If it looks like a proxy, what `trusted_proxies` would call it."""
        self.advice = ""
        """If it does, what to tell the operator when it is refused."""
        self.is_one_client = False
        """If it does, whether the settings show that it is none, as a login guard needs to know."""
        self.forwarding: Client | None = None
        """If it does, the same address as it forwards someone else's request."""


@final
class Proxies:
    """Turns a request into its client."""

    def __init__(
        self,
        trusted_proxies: object = None,
        proxy_header: object = "X-Forwarded-For",
        ipv6_prefix: object = DEFAULT_IPV6_PREFIX,
        allow: object = None,
        deny: object = None,
    ) -> None:
        trusted, header = trusted_proxies, proxy_header
        self._in_code = trusted is not None
        option = "trusted_proxies" if self._in_code else _VARIABLE
        if not self._in_code:
            trusted = os.environ.get(_VARIABLE)
        if isinstance(trusted, str) and trusted.strip().isdecimal():
            trusted = int(trusted)
        self._hops = _check_hops(trusted, option)
        self.trusted = Networks(None if isinstance(trusted, int) else trusted, option)
        self.declared = bool(self._hops or self.trusted)
        self._no_proxy = isinstance(trusted, int) and not self._hops
        local = [entry for entry in self.trusted.entries if entry.startswith(_THIS_HOST)]
        self._on_other_hosts = len(local) < len(self.trusted.entries)
        self._google = "google" in self.trusted.entries
        self.header = check_header_name(header, "proxy_header").replace("_", "-")
        self._single = self.header not in ("x-forwarded-for", "forwarded")
        if self.header != "x-forwarded-for" and not self.declared:
            raise ConfigError(
                f"proxy_header={header!r} is read only from trusted proxies; "
                "name them with trusted_proxies"
            )
        self.ipv6_prefix = check_ipv6_prefix(ipv6_prefix)
        self._allow = Networks(allow, "allow")
        self._deny = Networks(deny, "deny")
        self._clients: Cache[str, Client] = Cache(16_384)
        self._unknown = Client(UNKNOWN, UNKNOWN)
        self._forger = Client(UNKNOWN, UNKNOWN)
        self._forger.denied = True
        self._not_forwarded = how_to_forward(self.header)
        self._warned = False

    def client(self, source: Source, native: Any) -> Client:
        client = peer = self.describe(source.peer(native) or "")
        if peer.claimed and not self._hops and (self.declared or self._no_proxy):
            client = self._by_either_reading(source, native, peer)
        elif peer.trusted or self._hops:
            client = self._walk(source.forwarded(native, self.header), peer)
        elif peer.proxy_entry:
            proxy_alarm.advise(peer.key, peer.advice)
            if peer.forwarding is not None and source.was_forwarded(native):
                self._warn(peer)
                client = peer.forwarding
        if client.proxy_entry:
            # Where proxies are given by number, the peer is one even if it forwards nothing.
            is_counted_proxy = self._hops > 0 and client is peer
            proxy_alarm.vouch(client.key, client.is_one_client and not is_counted_proxy)
        return client

    def within(self, source: Source, native: Any, outer: Client) -> Client:
        """Return the client for an inner layer, which follows the outer one's proxies if it can."""
        if self._in_code and self.declared:
            return self.client(source, native)
        client = self.describe(outer.address)
        return (client.forwarding or client) if outer.forwarding is outer else client

    def describe(self, address: str) -> Client:
        client = self._clients.get(address)
        if client is not None:
            return client
        if len(address) > _LONGEST_HOP:
            return self._unknown
        client = self._new_client(address)
        if client.advice:
            # Allowing an undeclared proxy must not allow everyone behind it.
            twin = client.forwarding = self._new_client(address)
            twin.allowed, twin.forwarding = False, twin
        client.is_one_client = (self.declared or self._no_proxy) and not client.trusted
        return self._clients.put(address, client)

    def _new_client(self, address: str) -> Client:
        packed = parse_address(address)
        client = Client(address, group_address(packed, self.ipv6_prefix))
        if packed is not None:
            client.trusted = self.trusted.holds(packed) and packed != WORKERS
            client.denied, client.allowed = self._deny.holds(packed), self._allow.holds(packed)
            client.proxy_entry = proxy_entry(packed, client.key)
        elif not address:
            client.trusted = self.trusted.unix
            client.denied, client.allowed = self._deny.unix, self._allow.unix
            client.proxy_entry = "unix"
        elif address.startswith(HIDDEN):
            # The server was told to believe this peer, so it is taken for a declared one.
            client.trusted = self._on_other_hosts
            client.claimed = address.removeprefix(HIDDEN)
            client.denied = bool(client.claimed) and client.claimed in self._deny
            client.proxy_entry = "private"
        if client.proxy_entry and not (client.trusted or self._no_proxy):
            client.advice = how_to_declare(self._setting_with(client.proxy_entry), self._in_code)
        return client

    def _by_either_reading(self, source: Source, native: Any, peer: Client) -> Client:
        """Return the client of a request whose peer may or may not have been replaced.

        The two readings differ only if the client wrote the entry, and then neither is believed.
        """
        direct = self.describe(peer.claimed)
        found = self._walk(source.forwarded(native, self.header), direct)
        agree = direct.trusted or (peer.trusted and found.key == direct.key)
        return found if agree else self._forger

    def _setting_with(self, entry: str) -> str:
        if self._hops:
            return str(self._hops + (2 if entry == "google" else 1))
        return ",".join([*self.trusted.entries, entry])

    def _walk(self, chain: str, peer: Client) -> Client:
        """Step leftwards from the peer, and stop at the first hop that is not a trusted proxy."""
        if not chain or chain.isspace():
            if peer.proxy_entry:
                proxy_alarm.advise(peer.key, self._not_forwarded)
            return peer
        if len(chain) > _CHAIN_TAIL:
            chain = chain[-_CHAIN_TAIL:]
        hop, end, count = peer, len(chain), 0
        while end >= 0:
            if count == _MOST_HOPS:
                return self._unknown
            count += 1
            # Google's front end writes the load balancer's own address after the client's.
            is_balancer = self._google and hop.proxy_entry == "google"
            address, end = self._hop_before(chain, end)
            is_entry = bool(address) and not address.startswith(HIDDEN)
            hop = self.describe(address) if is_entry else self._unknown
            is_proxy = count < self._hops or hop.trusted or is_balancer
            if self._single or not is_proxy:
                break
        if hop.proxy_entry:
            # A private address that starts the chain forwarded for nobody: it is a client.
            suspect = end >= 0 or hop.proxy_entry in ("cloudflare", "google")
            proxy_alarm.advise(hop.key, hop.advice if suspect else "")
            if suspect:
                return hop.forwarding or hop
        return hop

    def _hop_before(self, chain: str, end: int) -> tuple[str, int]:
        """Return the address that ends at `end`, and where the hop to its left ends."""
        comma = chain.rfind(",", 0, end)
        if self.header == "forwarded":
            # RFC 7239 is read from the right, where a quote that the client left open cannot reach.
            quotes = chain.count('"', comma + 1, end)
            while quotes % 2 and comma >= 0:
                start, comma = comma, chain.rfind(",", 0, comma)
                quotes += chain.count('"', comma + 1, start)
            return _forwarded_for(chain[comma + 1 : end]), comma
        address = chain[comma + 1 : end].strip()
        if self.header == "cloudfront-viewer-address":
            # It always ends in a port, and puts no brackets around IPv6.
            return address.rpartition(":")[0] or address, comma
        return address, comma

    def _warn(self, peer: Client) -> None:
        """Say at the first forwarded request, before anyone is refused, what is missing."""
        if not self._warned:
            self._warned = True
            unnamed = "another host" if peer.address else "a Unix socket"
            log.warning(
                "forwarded requests arrive from %s, which is not a trusted proxy, so all of its "
                "clients share one limit. %s",
                unnamed if peer.key == UNKNOWN else peer.key,
                peer.advice,
            )


_defaults: Final[Cache[str, Proxies]] = Cache(1)


def default_proxies() -> Proxies:
    """Return the settings where no gate gives any: those of the environment."""
    setting = os.environ.get(_VARIABLE, "")
    return _defaults.get(setting) or _defaults.put(setting, Proxies())


def check_header_name(name: object, option: str) -> str:
    """Return `name` in lower case."""
    if not (isinstance(name, str) and TOKEN.fullmatch(name.strip())):
        raise ConfigError(f"{option} needs a header's name, such as 'X-Real-IP', not {name!r}")
    if name.startswith("HTTP_"):
        raise ConfigError(
            f"{option} needs the header's name as it is sent: "
            f"{name[5:].replace('_', '-').title()!r}, not {name!r}"
        )
    return name.strip().lower()


def _check_hops(trusted: object, option: str) -> int:
    if trusted is True or (isinstance(trusted, int) and not 0 <= trusted <= _MOST_HOPS):
        raise ConfigError(
            f"{option}={trusted!r} would let clients choose their own address; give "
            f"your proxies' networks, or how many there are in a row (at most {_MOST_HOPS})"
        )
    return int(trusted) if isinstance(trusted, int) else 0


def _forwarded_for(element: str) -> str:
    found: list[str] = []
    position = 0
    element = element.rstrip()
    while match := _PAIR.match(element, position):
        if match[1].lower() == "for":
            found.append(match[2] or match[3] or "")
        position = match.end()
    return found[0] if len(found) == 1 and position == len(element) else ""
