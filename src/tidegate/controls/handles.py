# Compiled by mypyc.
"""How a key is shown to people, since it may be a secret."""

from __future__ import annotations

import os
import re
from _blake2 import blake2s  # `hashlib` would load OpenSSL

from tidegate.addresses.keys import MARKS, escaped, is_address

_ADDRESS = r"([0-9]{1,3}(\.[0-9]{1,3}){3}|[0-9a-f]{0,4}(:[0-9a-f]{0,4}){2,7})(/\d{1,3})?"
# Overrides and blocks that an earlier release stored are listed under handles of 8 digits.
_HANDLE = r"#([0-9a-f]{8}){1,2}"


def is_handle(text: str) -> bool:
    return re.fullmatch(_HANDLE, text) is not None


def is_full_handle(text: str) -> bool:
    """Return whether it has the 64 bits that make it one client's alone."""
    return is_handle(text) and len(text) == 17


def handle_of(key: str, by_rule: bool = False) -> str:
    """Hash a key as a rule would store it: the same under every limit, and unlike any other."""
    if not ((by_rule and key.startswith(MARKS)) or is_address(key)):
        key = escaped(key)
    secret = blake2s(os.fsencode(os.environ.get("TIDEGATE_SECRET", ""))).digest()
    encoded = key.encode("utf-8", "surrogatepass")
    return "#" + blake2s(encoded, digest_size=8, key=secret).hexdigest()


def forms_under_a_rule(key: str) -> list[str]:
    """Return the keys that a rule, and a limiter of its name, keep one client under.

    An address means only itself. Whoever sends it as a key is another client.
    """
    is_plain = key.startswith(MARKS) or escaped(key) == key or is_address(key)
    return [key] if is_plain else [key, escaped(key)]


def describe_key(key: str, by_rule: bool = False) -> str:
    """Return what a log may show of `key`: an address as it is, anything else as a handle.

    `by_rule` says that it is the key of a rule's decision, which the rule may have escaped.
    """
    return key if re.fullmatch(_ADDRESS, key) else handle_of(key, by_rule)
