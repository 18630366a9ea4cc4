"""Writing denials and overrides, so that every worker takes them up."""

from __future__ import annotations

from tidegate.algorithms.meter import MAX_SPAN
from tidegate.algorithms.record import Key
from tidegate.controls.handles import describe_key
from tidegate.controls.pages import EVERYONE, OVERRIDES, Book, check_text, new_version
from tidegate.controls.poller import controls_of
from tidegate.errors import ConfigError
from tidegate.rates.parsing import Duration, parse_duration
from tidegate.runtime.io import IO
from tidegate.stores.base import Store


class _Everyone(str):
    """It is told from a key by identity, so that no client can send it."""


ALL = _Everyone("all clients")


def length_of(duration: Duration | None) -> int:
    """With no duration, a change stands until it is lifted."""
    return MAX_SPAN if duration is None else parse_duration(duration)


def check_exact(store: Store) -> Store:
    if not store.exact:
        raise ConfigError(
            f"{store.location} is approximate, so it cannot be controlled at run time"
        )
    return store


async def change(
    io: IO, store: Store, book: Book, key: str, value: str, length: int, reason: str = ""
) -> bool:
    """Set an entry, or with a `length` of 0 remove it. Return whether it was there."""
    page = book.page_of(key)
    setting = page.setting({key: value}, length, reason=check_text(reason, "a reason"))
    found = await check_exact(store).perform(io, setting)
    if found < 0:
        raise ConfigError(
            f"the store holds as many {book.title} as it can (see the manual for the bound), so "
            "nothing was changed; lift some first"
        )
    # Even if nothing changed, as an earlier try may have failed between these two writes.
    await store.perform(io, new_version(page, length))
    controls_of(store).note_change()
    return bool(found)


async def set_override(io: IO, store: Store, name: str, key: str, rate: str, length: int) -> bool:
    """Override a limiter's key or ALL, or with a `length` of 0 lift that."""
    controls = controls_of(store)
    if key is ALL:
        return await override_at(io, store, [(EVERYONE, name)], name, "", rate, length)
    places = [(name, form) for form in await controls.forms_of(io, name, key)]
    shown = describe_key(key, name in controls.rule_names)
    return await override_at(io, store, places, name, shown, rate, length)


async def override_at(
    io: IO,
    store: Store,
    places: list[Key],
    name: str,
    shown: str,
    rate: str,
    length: int,
    reason: str = "",
) -> bool:
    value, found = "\t".join([name, shown, " ".join(rate.split())]), False
    for place in places:
        digest = store.digest(place).hex()
        found |= await change(io, store, OVERRIDES, digest, value, length, reason)
    return found
