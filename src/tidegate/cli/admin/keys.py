"""From a key as an operator types it, to the keys that it may be stored under."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tidegate.addresses.keys import ESCAPE, MARKS, escaped, is_address
from tidegate.addresses.parsing import typed_keys
from tidegate.controls.handles import handle_of, is_handle
from tidegate.controls.heartbeat import RULE
from tidegate.core.outline import BY_ADDRESS, Outline
from tidegate.gate.keys import header, read_network


def spellings(typed: str, outline: Outline, prefixes: Sequence[int]) -> list[str]:
    """Return the keys of this one client under a limit, with the likeliest first."""
    if own := address_keys(typed, outline, prefixes):
        return own
    if outline.key.startswith("header:"):
        typed = header(outline.key.removeprefix("header:")).normalise(typed)
    # An operator writes "key:" only before what a command would take for something else.
    value = re.sub(f"^({ESCAPE})+", "", typed)
    if value != typed and (is_address(value) or is_handle(value)):
        key = typed.removeprefix(ESCAPE)
        return [escaped(key) if outline.kind == RULE else key]
    # An app may pass an address whole, and a server on IPv6 reports its IPv4 peers as mapped.
    addresses = typed_keys(typed, [*prefixes, 128])
    addresses += [f"::ffff:{address}" for address in addresses if "." in address]
    keys = [*addresses, typed]
    if outline.kind == RULE:
        # It escapes what a header or a function gives, and a limiter of its name does not.
        keys = [*addresses, *map(escaped, keys), *([] if typed.startswith(MARKS) else [typed])]
    return list(dict.fromkeys(keys))


def address_keys(typed: str, outline: Outline, prefixes: Sequence[int]) -> list[str] | None:
    """Under a rule that counts by address or by network, return the keys that `typed` names."""
    if outline.key == BY_ADDRESS:
        return typed_keys(typed, prefixes)
    if by_network := read_network(outline.key):
        key = by_network.of(typed.strip().partition("/")[0])
        return [key] if key == typed.strip().lower() or typed_keys(typed, prefixes) else []
    return None


def handle_for(typed: str) -> str:
    """Return the handle by which a key is denied."""
    if is_handle(typed):
        return typed
    return handle_of(spellings(typed, Outline("", RULE), [])[0], by_rule=True)
