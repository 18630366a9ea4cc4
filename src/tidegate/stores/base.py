"""What every store provides."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from hashlib import blake2s
from typing import ClassVar, TypeVar

from tidegate.algorithms.admission import Terms
from tidegate.algorithms.operations import Key, Operation, Outcome
from tidegate.errors import ConfigError
from tidegate.stores.clock import SYSTEM_CLOCK, Clock

T = TypeVar("T")

Shortcut = Callable[[str, int], Outcome | None]
"""Takes a key and a cost. Returns None, having changed nothing, if it needs the general path."""

DIGEST_SIZE = 16


class Store(ABC):
    """Applies operations atomically, and forgets records once they expire."""

    remote: ClassVar[bool] = False
    """Whether calls cross a network, so that they can block and `on_outage` applies."""

    exact: ClassVar[bool] = True

    path = ""
    """The directory of a store that is kept in this host's files."""

    def __init__(self, url: str, *, clock: Clock | None, timeout: float | None) -> None:
        """Check the settings and connect to nothing. Without `clock`, a server's own applies."""
        self.clock: Clock = clock or SYSTEM_CLOCK
        self.location = url.partition(":")[0] + "://"
        """Says which store this is in logs and errors, so it never holds a password."""
        secret = os.fsencode(os.environ.get("TIDEGATE_SECRET", ""))
        self._secret = blake2s(secret).digest() if secret else b""
        self._hashers: dict[str, blake2s] = {}

    @abstractmethod
    def run(self, operation: Operation[T]) -> T:
        """Apply `operation`, or raise StoreError."""

    async def arun(self, operation: Operation[T]) -> T:
        return self.run(operation)

    @abstractmethod
    def clear(self) -> None:
        """Forget every record that Tidegate wrote here, and nothing else."""

    def close(self) -> None:  # noqa: B027 - not every store holds something
        """Let go of files and connections. The next use opens them again."""

    async def aclose(self) -> None:
        self.close()

    def check(self, terms: Terms) -> None:  # noqa: B027 - exact stores honour all terms
        """Raise ConfigError if this store cannot honour `terms`."""

    def shortcut(self, terms: Terms) -> Shortcut | None:
        """Offer a faster way to decide one claim that has no patience, with no network I/O."""
        return None

    def hasher(self, name: str) -> blake2s:
        """Return the hash of a limiter's name, to be copied and fed each of its keys."""
        hasher = self._hashers.get(name)
        if hasher is None:
            encoded = name.encode(errors="surrogatepass")
            # The length keeps the name "a/b" with key "c" apart from "a" with "b/c".
            prefix = b"%d:%b" % (len(encoded), encoded)
            hasher = blake2s(prefix, digest_size=DIGEST_SIZE, key=self._secret)
            self._hashers[name] = hasher
        return hasher

    def digest(self, key: Key) -> bytes:
        """Return all that a store outside the process may see of `key`."""
        hasher = (self._hashers.get(key[0]) or self.hasher(key[0])).copy()
        hasher.update(key[1].encode("utf-8", "surrogatepass"))
        return hasher.digest()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.location}>"


def url_options(url: str, known: Collection[str]) -> dict[str, str]:
    """Return the options after a store URL's `?`, refusing any that is not `known`."""
    from urllib.parse import parse_qsl  # noqa: PLC0415 - a tenth of the time to import tidegate

    options = dict(parse_qsl(url.partition("?")[2], keep_blank_values=True))
    after_password = False
    for name in options:
        if name not in known:
            # It may be the rest of a password that has an & in it.
            hidden = "like the one after the password (in a password, write & as %26)"
            which = hidden if after_password else repr(name)
            raise ConfigError(
                f"{url.partition(':')[0]}:// has no option {which}; "
                f"its options are {', '.join(sorted(known))}"
            )
        after_password |= "password" in name
    return options
