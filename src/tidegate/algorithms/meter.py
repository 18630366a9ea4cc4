"""What the five algorithms have in common.

Times are whole microseconds since the Unix epoch. An algorithm's state is a *slot*: a text label
that names the rate, then little-endian 64-bit integers. An empty slot is a key never seen.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from struct import Struct
from typing import ClassVar

FORMAT = b"1"
SECOND = 1_000_000
YEAR = 365 * 86_400 * SECOND

# These bounds keep every count and time below 2**53, where Redis scripts are still exact.
MAX_COUNT = 10**15 - 1
MAX_SPAN = 30 * YEAR
HORIZON = 100 * YEAR


class Meter(ABC):
    """One algorithm at one rate."""

    __slots__ = (
        "_pack",
        "_unpack",
        "capacity",
        "family",
        "label",
        "limit",
        "past_label",
        "period",
        "size",
    )

    kind: ClassVar[bytes]
    fields: ClassVar[int]

    def __init__(self, limit: int, period: int, burst: int) -> None:
        self.limit = limit
        self.period = period
        self.capacity = burst
        seconds = (b"%d.%06d" % divmod(period, SECOND)).rstrip(b"0").rstrip(b".")
        # Slots of one family hold the same usage, whatever the numbers after it.
        self.family = FORMAT + self.kind + seconds
        numbers = b"/%d" % limit if burst == limit else b"/%d/%d" % (limit, burst)
        self.label = self.family + numbers + b":"
        # Bytes start with `label` exactly when they sort between it and this: the quickest test.
        self.past_label = self.family + numbers + b";"
        self.size = len(self.label) + 8 * self.fields
        self._pack = Struct(f"<{len(self.label)}s{self.fields}Q").pack
        self._unpack: Callable[[bytes], tuple[int, ...]]
        self._unpack = Struct(f"<{len(self.label)}x{self.fields}Q").unpack

    def __reduce__(self) -> tuple[type[Meter], tuple[int, int, int]]:
        return type(self), (self.limit, self.period, self.capacity)

    @abstractmethod
    def step(self, slot: bytes, now: int, cost: int) -> tuple[int, bytes]:
        """Return 0 and the charged slot, or the wait until `cost` fits and the slot unchanged.

        `cost` is from 1 to `capacity`. A cost that fits at one time fits at every later one.
        """

    @abstractmethod
    def status(self, slot: bytes, now: int) -> tuple[int, int]:
        """Return the largest cost that passes now, and the wait until the allowance is whole."""

    @abstractmethod
    def expires(self, slot: bytes) -> int:
        """Return the time from which `slot` means the same as an empty one."""

    @abstractmethod
    def adjust(self, slot: bytes, now: int, by: int) -> bytes:
        """Add `by` to the usage whether or not it fits, stopping at no usage."""

    @abstractmethod
    def refund(self, slot: bytes, now: int, cost: int, charged: bytes) -> bytes:
        """Take back what still counts of the hit that produced the slot `charged`."""

    def adopt(self, other: Meter, slot: bytes, now: int) -> bytes:
        """Carry over the usage that `other`, a meter of the same family, wrote."""
        return self.label + slot[len(other.label) :]

    def wrote(self, record: bytes) -> bool:
        """Return whether `record` is one undamaged slot of this very rate."""
        return len(record) == self.size and self.label < record < self.past_label
