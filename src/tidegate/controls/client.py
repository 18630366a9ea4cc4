"""One client of a limit, as an operator names it, and what has been done about it."""

from __future__ import annotations

from collections.abc import Container

from tidegate.addresses.keys import SPACES, escaped
from tidegate.algorithms.record import Key
from tidegate.controls.changes import ALL, override_at
from tidegate.controls.handles import describe_key, is_full_handle, is_handle
from tidegate.controls.pages import BLOCKS, EVERYONE, HANDLES, OVERRIDES, Book
from tidegate.errors import ConfigError
from tidegate.runtime.io import BLOCKING, run_now
from tidegate.stores.base import Store
from tidegate.stores.digests import known_digest


class UnknownHandleError(ConfigError):
    pass


class Client:
    """`typed` is ALL, a handle, or a key whose records are at `places`, the likeliest first."""

    def __init__(
        self, store: Store, name: str, typed: str, places: list[Key], by_rule: bool = False
    ) -> None:
        self.store, self.name, self.typed = store, name, typed
        if typed is ALL:
            self.shown, self.places = "", [(EVERYONE, name)]
        elif is_handle(typed):
            self.shown = typed
            label = f"{typed} {name}"
            found = HANDLES.page_of(label).read(store).get(label)
            digests = [found.value] if found else self._in(BLOCKS) + self._in(OVERRIDES)
            self.places = [known_digest(bytes.fromhex(digest)) for digest in digests]
        else:
            self.shown, self.places = describe_key(places[0][1], by_rule), places
        if not self.places:
            raise UnknownHandleError(
                f"neither the log nor `tidegate top` has shown {typed} under {name!r} in the last "
                "week; check the name, run `top` while the client is active, or give its key"
            )

    def override(self, places: list[Key], rate: str, length: int, reason: str = "") -> None:
        name, shown = self.name, self.shown
        run_now(override_at(BLOCKING, self.store, places, name, shown, rate, length, reason))

    def lift(self) -> bool:
        """End its override, and return whether it had one."""
        places = self.overridden()
        self.override(places, "", 0)
        return bool(places)

    def overridden(self) -> list[Key]:
        """Return the records that it has an override for.

        An earlier release stored one in each form that a rule can give a key, under a short handle.
        """
        forms = [*self.places]
        for key in (key for name, key in self.places if name == self.name):
            forms += [(self.name, space + form) for space in SPACES for form in (key, escaped(key))]
        own = {self.store.digest(place).hex() for place in forms}
        found = self._in(OVERRIDES, own)
        return [known_digest(bytes.fromhex(digest)) for digest in found]

    def _in(self, book: Book, own: Container[str] = ()) -> list[str]:
        """Return the digests that are listed as this client, or are among its own."""
        found = []
        for digest, entry in book.read(self.store).items():
            name, shown, *_ = entry.value.split("\t")
            # A full handle tells this client from one whose real key is a form of this one's.
            is_own = digest in own and not is_full_handle(shown)
            if name == self.name and (shown == self.shown or is_own):
                found.append(digest)
        return found
