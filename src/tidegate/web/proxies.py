"""Finding the client behind trusted proxies."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from tidegate.core.addresses import (
    DEFAULT_IPV6_PREFIX,
    LOOPBACK,
    PRIVATE,
    check_ipv6_prefix,
    group_address,
    parse_address,
)
from tidegate.errors import ConfigError
from tidegate.web.networks import Network, Networks

if TYPE_CHECKING:
    from tidegate.web.request import Request

log = logging.getLogger("tidegate")

FORWARDING_HEADERS = ("x-forwarded-for", "forwarded", "x-real-ip")
CHAIN_TAIL = 4096
"""How much of a forwarding header's end is ever looked at."""

TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

_MOST_HOPS = 32
_LONGEST_NODE = 100
_REMEMBERED_NODES = 16_384
_NEARBY = Networks([*LOOPBACK, *PRIVATE], "private")
_PAIR = re.compile(r'[ \t]*([^=;" \t]+)=(?:"([^"\\]*)"|([^;" \t]*))[ \t]*(?:;|$)')


@dataclass(slots=True)
class Node:
    """What the settings say of one address."""

    address: str
    key: str
    trusted: bool = False
    nearby: bool = False
    """Whether it could be a proxy of the operator's own."""
    listed: bool = False
    """Whether it is in `allow` or `deny`."""
    denied: bool = False


class Proxies:
    """Turns a request into the node that stands for its client."""

    def __init__(
        self,
        trusted: Network | Iterable[Network] | int | None = None,
        header: str = "X-Forwarded-For",
        ipv6_prefix: int = DEFAULT_IPV6_PREFIX,
        allow: Network | Iterable[Network] | None = None,
        deny: Network | Iterable[Network] | None = None,
    ) -> None:
        if isinstance(trusted, str) and trusted.strip().isdecimal():
            trusted = int(trusted)
        if isinstance(trusted, int):
            if trusted is True or not 0 <= trusted <= _MOST_HOPS:
                raise ConfigError(
                    f"trusted_proxies={trusted!r} would let clients choose their own address; give "
                    f"your proxies' networks, or how many there are in a row (at most {_MOST_HOPS})"
                )
            self._hops, trusted = trusted, None
        else:
            self._hops = 0
        self._trusted = Networks(trusted, "trusted_proxies")
        self.declared = bool(self._hops or self._trusted)
        self._header = check_header_name(header, "proxy_header").replace("_", "-")
        self._single = self._header not in ("x-forwarded-for", "forwarded")
        if self._header != "x-forwarded-for" and not self.declared:
            raise ConfigError(
                f"proxy_header={header!r} is read only from trusted proxies; "
                "name them with trusted_proxies"
            )
        self.ipv6_prefix = check_ipv6_prefix(ipv6_prefix)
        self._allow = Networks(allow, "allow")
        self._deny = Networks(deny, "deny")
        self.describe = lru_cache(_REMEMBERED_NODES)(self._describe)
        self._unknown = self._describe("unknown")
        # Having replaced a loopback peer from X-Forwarded-For, uvicorn hides that it was trusted.
        self._sees_past_rewrite = self._header != "x-forwarded-for" and (
            self._describe("127.0.0.1").trusted or self._describe("::1").trusted
        )
        self._warned = False

    def client(self, request: Request) -> Node:
        peer, describe = request.peer, self.describe
        node = describe(peer) if len(peer) <= _LONGEST_NODE else self._unknown
        if node.trusted or self._hops:
            return self._walk(request.forwarded(self._header), node)
        if self._sees_past_rewrite and request.peer_is_in_chain():
            if request.peer_was_rewritten():
                return self._walk(request.forwarded(self._header), node)
            # With a port, a rewritten peer looks like a real one. Believe neither source.
            return node if node.denied else self._unknown
        if node.nearby and not self._warned and request.was_forwarded():
            self._warn(request, node)
        return node

    def _walk(self, chain: str, node: Node) -> Node:
        """Step leftwards from the peer, and stop at the first hop that is not a trusted proxy."""
        if not chain or chain.isspace():
            return node
        hops = _forwarded_hops(chain) if self._header == "forwarded" else _listed_hops(chain)
        for count, text in enumerate(hops, 1):
            node = self.describe(text) if 0 < len(text) <= _LONGEST_NODE else self._unknown
            if self._single or (count == self._hops if self._hops else not node.trusted):
                break
            if count == _MOST_HOPS:
                return self._unknown
        return node

    def _describe(self, text: str) -> Node:
        packed = parse_address(text)
        key = group_address(packed, self.ipv6_prefix)
        if packed is not None:
            denied = packed in self._deny
            listed = denied or packed in self._allow
            return Node(text, key, packed in self._trusted, packed in _NEARBY, listed, denied)
        if text:
            return Node(text, key)
        denied = self._deny.unix
        return Node(text, key, self._trusted.unix, True, denied or self._allow.unix, denied)

    def _warn(self, request: Request, node: Node) -> None:
        if request.peer_was_rewritten():
            return
        self._warned = True
        log.warning(
            "forwarded requests arrive from %s, which is not a trusted proxy, so all of its "
            "clients share one limit. If it is your proxy, add %r to trusted_proxies.",
            node.key if request.peer else "a Unix socket",
            node.key if request.peer else "unix",
        )


def check_header_name(name: str, option: str) -> str:
    """Return `name` in lower case."""
    if not (isinstance(name, str) and TOKEN.fullmatch(name.strip())):
        raise ConfigError(f"{option} needs a header's name, such as 'X-Real-IP', not {name!r}")
    if name.startswith("HTTP_"):
        raise ConfigError(
            f"{option} needs the header's name as it is sent: "
            f"{name[5:].replace('_', '-').title()!r}, not {name!r}"
        )
    return name.strip().lower()


def _listed_hops(chain: str) -> Iterator[str]:
    comma = ","
    while comma:
        chain, comma, hop = chain.rpartition(",")
        yield hop.strip()


def _forwarded_hops(chain: str) -> Iterator[str]:
    """Read RFC 7239 from the right, where a quote that the client left open cannot reach."""
    end = start = len(chain)
    quotes = 0
    while start >= 0:
        comma = chain.rfind(",", 0, start)
        quotes += chain.count('"', comma + 1, start)
        start = comma
        if quotes % 2 == 0 or comma < 0:
            yield _forwarded_for(chain[comma + 1 : end])
            end = comma


def _forwarded_for(element: str) -> str:
    found = []
    position = 0
    element = element.rstrip()
    while match := _PAIR.match(element, position):
        if match[1].lower() == "for":
            found.append(match[2] or match[3] or "")
        position = match.end()
    return found[0] if len(found) == 1 and position == len(element) else ""
