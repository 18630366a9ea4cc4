# Compiled by mypyc.
"""Who is logging in, and from where."""

from __future__ import annotations

import re
from collections.abc import Callable
from inspect import isawaitable
from typing import Final, final
from unicodedata import normalize

from tidegate.addresses.parsing import address_key
from tidegate.algorithms.token_list import TOKEN_SIZE
from tidegate.failover.policy import Failover
from tidegate.runtime.io import IO

_LONGEST_USERNAME: Final = 1024
# Control characters, the blank of Braille, and what Unicode calls Default_Ignorable_Code_Point.
_INVISIBLE: Final = re.compile(
    r"[\x00-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    r"\u202a-\u202e\u2060-\u206f\u2800\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb"
    r"\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]+"
)


def normalize_username(username: str) -> str:
    """Make spellings equal that differ only in Unicode form, case, or what cannot be seen."""
    plain = username.isascii() and username.isprintable()
    return _fold(username if plain else _INVISIBLE.sub("", username))


def _fold(username: str) -> str:
    # Normalising can take quadratic time, and no real name is cut short by this.
    name = username.strip()[:_LONGEST_USERNAME]
    if name.isascii():
        return name.lower()
    # Folding can undo the normal form and the reverse, so both are done again.
    return normalize("NFKC", normalize("NFKC", name).casefold()).casefold().strip()


@final
class Identity:
    """The keys of one username at one address."""

    def __init__(self, keys: LoginKeys, username: str, where: str, normal: object) -> None:
        if not isinstance(normal, str):
            raise TypeError(f"normalize must return a str, not {type(normal).__name__}")
        digests = keys.failover.store.digests
        digest = digests.of(keys.name, normal)
        user = "user " + digest.hex()
        self.username = username
        self.normal = normal
        self.user = keys.space, user
        """Names the user's record by a digest, so that not even memory:// holds a username."""
        self.address = keys.space, where
        place = digests.of(keys.name, user + where)
        self.tag = place[:TOKEN_SIZE]
        """Stands for the address within the user's record."""
        if username != normal:
            digest = digests.of(keys.name, username[:_LONGEST_USERNAME])
            place = digests.of(keys.name, digest.hex() + where)
        self.spelling = digest
        """Stands for this very name. Another with the same record may be someone else's."""
        self.home = place[-TOKEN_SIZE:]
        """Stands for a login under this very name at this address."""


@final
class LoginKeys:
    """How one guard names its records."""

    def __init__(
        self, name: str, failover: Failover, normalize: Callable[[str], object], ipv6_prefix: int
    ) -> None:
        self.name = name
        # No limiter's name holds a NUL, so one of the same name shares no record with the guard.
        self.space = f"{name}\0login"
        self.failover = failover
        self.normalize = normalize
        self._folds = normalize == normalize_username
        self.ipv6_prefix = ipv6_prefix

    def identify(self, username: object, address: object) -> Identity:
        if not isinstance(username, str):
            raise TypeError(f"a username must be a str, not {type(username).__name__}")
        if address is not None and not isinstance(address, str):
            raise TypeError(f"an address must be a str or None, not {type(address).__name__}")
        where = address_key(address, self.ipv6_prefix)
        return Identity(self, username, where, self.normalize(username))

    def aliases(self, typed: Identity, account: Identity) -> list[Identity]:
        """Return the other records that may hold guesses at this name.

        They date from before the name reached the account, or from Tidegate 0.1, in which an
        invisible character made a new name.
        """
        found = [] if typed.normal == account.normal else [typed]
        if self._folds and (folded := _fold(typed.username)) != typed.normal:
            found.append(Identity(self, typed.username, typed.address[1], folded))
        return found

    async def account_of(self, io: IO, typed: Identity, find: Callable[[str], object]) -> Identity:
        """Return the identity of the account that a name reaches, or `typed` if it reaches none."""
        if not io.blocking:
            find = getattr(find, "acall", find)  # Django's has a form for each kind of caller
        # Spellings that share an unknown name's count must share a real one's too.
        for spelling in dict.fromkeys([typed.username, typed.normal]):
            account = find(spelling)
            if isawaitable(account) and not io.blocking:
                account = await account
            if isinstance(account, str):
                return Identity(self, account, typed.address[1], self.normalize(account))
            if account is not None:
                raise TypeError(
                    f"account must return a username or None, not {type(account).__name__}; "
                    "if it is an async function, use `async with` and the async methods"
                )
        return typed
