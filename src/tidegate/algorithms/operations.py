"""The changes a store applies atomically, each a pure function of the records and the time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from tidegate.algorithms.admission import Terms, weigh
from tidegate.algorithms.record import (
    BLOCK,
    BLOCKED,
    Slots,
    dump,
    load,
    mark,
    read_mark,
    slot_for,
)

T = TypeVar("T")

Key = tuple[str, str]
"""A limiter's name, and the key within it."""

Claim = tuple[Terms, str, int, int]
"""Terms, key, cost, and the longest wait to reserve rather than refuse."""

Outcome = tuple[int, bytes, int, bytes]
"""A claim's wait, its record afterwards, the store's time, and its record without the charge."""


class Operation(ABC, Generic[T]):
    """A store reads `keys`, reads its clock, calls `apply`, and writes the records that differ.

    An empty record is one that is absent. A store may call `apply` more than once.
    """

    __slots__ = ("keys",)
    keys: Sequence[Key]

    @abstractmethod
    def apply(self, records: Sequence[bytes], now: int) -> tuple[Sequence[bytes], T]:
        """Return the new records, one for each key, and the result for the caller."""


class Admit(Operation[tuple[bool, list[Outcome]]]):
    """Charge all the claims or none. This is the only operation on more than one key.

    The keys are distinct. A shadow claim that does not fit is left uncharged and stops nothing.
    """

    __slots__ = ("claims",)

    def __init__(self, claims: Sequence[Claim]) -> None:
        self.claims = claims
        keys: list[Key] = []
        self.keys = keys
        for terms, key, _, _ in claims:
            keys.append((terms.name, key))

    def apply(
        self, records: Sequence[bytes], now: int
    ) -> tuple[list[bytes], tuple[bool, list[Outcome]]]:
        admitted = True
        written = []
        outcomes = []
        for index, (terms, _, cost, patience) in enumerate(self.claims):
            wait, spared, charged = weigh(terms, records[index], now, cost, patience, terms.block)
            if wait > patience and not terms.shadow:
                admitted = False
            written.append(charged)
            outcomes.append((wait, charged, now, spared))
        if not admitted:
            written = [outcome[3] for outcome in outcomes]
            outcomes = [(wait, spared, now, spared) for wait, _, _, spared in outcomes]
        return written, (admitted, outcomes)


class Read(Operation[tuple[bytes, int]]):
    """Return a record and the store's time."""

    __slots__ = ()

    def __init__(self, key: Key) -> None:
        self.keys = (key,)

    def apply(
        self, records: Sequence[bytes], now: int
    ) -> tuple[Sequence[bytes], tuple[bytes, int]]:
        return records, (records[0], now)


class Forget(Operation[None]):
    """Delete a record, whatever it holds."""

    __slots__ = ()

    def __init__(self, key: Key) -> None:
        self.keys = (key,)

    def apply(self, records: Sequence[bytes], now: int) -> tuple[Sequence[bytes], None]:
        return (b"",), None


class Edit(Operation[T]):
    """Let `change` alter one record's live slots in place. It must have no other effect."""

    __slots__ = ("change",)

    def __init__(self, key: Key, change: Callable[[Slots, int], T]) -> None:
        self.keys = (key,)
        self.change = change

    def apply(self, records: Sequence[bytes], now: int) -> tuple[Sequence[bytes], T]:
        slots = load(records[0], now)
        result = self.change(slots, now)
        return (dump(slots),), result


class Block(Operation[None]):
    """Refuse a key for `duration`. A longer block that is running stays."""

    __slots__ = ("duration",)

    def __init__(self, key: Key, duration: int) -> None:
        self.keys = (key,)
        self.duration = duration

    def apply(self, records: Sequence[bytes], now: int) -> tuple[Sequence[bytes], None]:
        slots = load(records[0], now)
        slots[BLOCK] = mark(BLOCK, max(now + self.duration, read_mark(slots, BLOCK)[0]), BLOCKED)
        return (dump(slots),), None


class Adjust(Operation[None]):
    """Add to or take from the usage of every rate."""

    __slots__ = ("by", "terms")

    def __init__(self, terms: Terms, key: str, by: int) -> None:
        self.keys = ((terms.name, key),)
        self.terms = terms
        self.by = by

    def apply(self, records: Sequence[bytes], now: int) -> tuple[Sequence[bytes], None]:
        slots = load(records[0], now)
        for meter in self.terms.meters:
            slots[meter.family] = meter.adjust(slot_for(meter, slots, now), now, self.by)
        return (dump(slots),), None


class Refund(Operation[None]):
    """Undo the charge that gave `outcome`, as far as that cannot let too much through."""

    __slots__ = ("cost", "outcome", "terms")

    def __init__(self, terms: Terms, key: str, cost: int, outcome: Outcome) -> None:
        self.keys = ((terms.name, key),)
        self.terms = terms
        self.cost = cost
        self.outcome = outcome

    def apply(self, records: Sequence[bytes], now: int) -> tuple[Sequence[bytes], None]:
        wait, charged, then, spared = self.outcome
        if records[0] == charged:
            # A shortcut reports the record from before its usage was carried over to a new rate.
            return (weigh(self.terms, spared, then, self.cost, 0, 0)[1],), None
        if wait and now < then + wait:
            # Later reservations were timed from this one, so its place stays empty.
            return records, None
        slots = load(records[0], now)
        receipts = load(charged, now)
        for meter in self.terms.meters:
            if meter.family in slots and meter.family in receipts:
                slot = slot_for(meter, slots, now)
                slots[meter.family] = meter.refund(slot, now, self.cost, receipts[meter.family])
        return (dump(slots),), None
