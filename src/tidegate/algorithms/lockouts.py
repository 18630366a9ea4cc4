"""Quick answers for guesses that are refused, which is nearly all of a password flood."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tidegate.algorithms import guesses
from tidegate.algorithms.guesses import NO_REFUSAL, Policy, Refusal, Standing
from tidegate.algorithms.ledger import ENTRY_SIZE
from tidegate.algorithms.operations import Edit, Key
from tidegate.algorithms.record import load
from tidegate.algorithms.tally import Rates

Lockouts = dict[tuple[bytes, bytes], Standing]
"""One policy's refusals, by the record and the tag that they were worked out for."""

_MOST_LOCKOUTS = 1024
_LONGEST_RECORD = 8192


class Reservation(Edit[Standing]):
    """`guesses.reserve`. A refused user's record stands still, and so does the end of the wait."""

    __slots__ = ("_lockouts", "_tag")

    def __init__(
        self, key: Key, policy: Policy, tag: bytes, token: bytes, lockouts: Lockouts
    ) -> None:
        self.keys = (key,)
        self.change = partial(guesses.reserve, policy, tag, token)
        self._tag = tag
        self._lockouts = lockouts

    def apply(self, records: Sequence[bytes], now: int) -> tuple[Sequence[bytes], Standing]:
        record, tag, lockouts = records[0], self._tag, self._lockouts
        # Only a tally can refuse, and most users who log in have none.
        if not guesses.has_tally(record) or len(record) > _LONGEST_RECORD:
            return super().apply(records, now)
        # All the addresses that a record does not mention get the same answer.
        case = record, tag if guesses.mentions(record, tag) else b""
        if known := lockouts.get(case):
            wait, layer, reason = known.refusal
            if 0 <= now - known.now < wait:
                return records, Standing(Refusal(known.now + wait - now, layer, reason), False, now)
        written, standing = super().apply(records, now)
        # Time alone can end a remembered address, or turn a guess in flight into a failure.
        steady = standing.refusal.wait and not standing.remembered
        if steady and not guesses.any_in_flight(tag, load(record, now), now):
            if len(lockouts) >= _MOST_LOCKOUTS:
                lockouts.clear()
            lockouts[case] = standing
        return written, standing


class AddressCheck(Edit[Standing]):
    """`guesses.inspect_address`, for its refusal alone. A short record cannot hold a full log."""

    __slots__ = ("_full_size",)

    def __init__(self, key: Key, rates: Rates) -> None:
        self.keys = (key,)
        self.change = partial(guesses.inspect_address, rates)
        self._full_size = rates.smallest * ENTRY_SIZE

    def apply(self, records: Sequence[bytes], now: int) -> tuple[Sequence[bytes], Standing]:
        if len(records[0]) < self._full_size:
            return records, Standing(NO_REFUSAL, False, now)
        return super().apply(records, now)
