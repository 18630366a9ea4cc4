"""Sets of addresses and networks."""

from __future__ import annotations

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_interface

from tidegate.core.addresses import LOOPBACK, PRIVATE, parse_address
from tidegate.errors import ConfigError

Network = str | IPv4Address | IPv6Address | IPv4Network | IPv6Network

_NAMED = {"loopback": LOOPBACK, "private": PRIVATE}


class Networks:
    """Answers whether it holds an address with one look-up for each prefix length in it."""

    def __init__(self, entries: Network | Iterable[Network] | None, option: str) -> None:
        self.unix = False
        """Whether it holds the peers of a Unix socket, which have no address."""
        self._prefixes: dict[int, dict[int, set[int]]] = {4: {}, 16: {}}
        for entry in _spellings(entries, option):
            if entry == "unix":
                self.unix = True
                continue
            for text in _NAMED.get(entry, (entry,)):
                packed, host_bits = _parse_network(text, option)
                prefixes = self._prefixes[len(packed)].setdefault(host_bits, set())
                prefixes.add(int.from_bytes(packed) >> host_bits)

    def __bool__(self) -> bool:
        return self.unix or any(self._prefixes.values())

    def __contains__(self, packed: bytes) -> bool:
        for host_bits, prefixes in self._prefixes[len(packed)].items():
            if int.from_bytes(packed) >> host_bits in prefixes:
                return True
        return False


def _spellings(entries: Network | Iterable[Network] | None, option: str) -> list[str]:
    if entries is None:
        return []
    if isinstance(entries, Network):
        entries = [entries]
    if not isinstance(entries, Iterable):
        raise ConfigError(f"{option} must be a list such as ['10.0.0.0/8'], not {entries!r}")
    # Commas let a list come straight from an environment variable.
    return [text for entry in entries for text in str(entry).lower().replace(",", " ").split()]


def _parse_network(text: str, option: str) -> tuple[bytes, int]:
    try:
        interface = ip_interface(text)
    except ValueError:
        raise ConfigError(
            f"{option} cannot hold {text!r}; write an address, a network such as '10.0.0.0/8', "
            "'loopback', 'private' or 'unix'"
        ) from None
    network = interface.network
    if int(interface.ip) != int(network.network_address):
        raise ConfigError(
            f"{text!r} in {option} is ambiguous; write '{network}' for the network, "
            f"or '{interface.ip}' for the one address"
        )
    host_bits = network.max_prefixlen - network.prefixlen
    # An IPv4 address carried in IPv6 is looked up as IPv4, so it has to be kept that way.
    packed = parse_address(str(interface.ip))
    if packed is None or host_bits > 8 * len(packed):
        packed = network.network_address.packed
    return packed, host_bits
