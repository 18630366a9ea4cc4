"""What a store has yet to hear about one key. Times are the store's, as far as they are known."""

from __future__ import annotations

from typing import Any

from tidegate.algorithms.corrections import Charge, Correction, Refund
from tidegate.algorithms.meter import HORIZON, Meter
from tidegate.algorithms.operations import Amend, Fetched, Operation
from tidegate.algorithms.record import Key, expiry

_Span = tuple[bytes, int]
"""A rate's label, and a number that costs share if they lapse at about the same moment."""

_MOST_AT_A_TIME = 64
"""So that no amendment holds its record for long."""


class Debt:
    __slots__ = ("_sums", "ready", "unsent")

    def __init__(self) -> None:
        self.ready: dict[Operation[Any], int] = {}
        """What is to be sent as it is, in order, and when each would no longer matter."""
        self.unsent: list[Correction] = []
        self._sums: dict[_Span, Charge] = {}
        """The charges among `unsent` that later costs can still join."""

    def __len__(self) -> int:
        return len(self.ready) + len(self.unsent)

    def add_sealed(self, amend: Amend, now: int) -> int:
        """Return the number of new entries, as `add` does."""
        for correction in amend.corrections:
            _date(correction, now)
        self.ready[amend] = max(map(_matters_until, amend.corrections))
        return 1

    def add(self, correction: Correction, now: int, has_room: bool) -> int:
        """Return the number of new entries. Without room, only a cost that joins a sum is kept."""
        size = len(self)
        _date(correction, now)
        if correction.once is not None:  # it may turn out not to be the first, so it joins no sum
            self.unsent += [correction] if has_room else []
        elif isinstance(correction, Charge) and correction.by > 0:
            for meter in correction.meters:
                self._add_cost(meter, correction, has_room)
        elif not (isinstance(correction, Refund) and self._subtract(correction)) and has_room:
            self.unsent.append(correction)
            if isinstance(correction, Charge):  # a reward does not apply to later costs
                self._sums.clear()
        return len(self) - size

    def take_unsent(self) -> list[Correction]:
        taken, self.unsent = self.unsent[:_MOST_AT_A_TIME], self.unsent[_MOST_AT_A_TIME:]
        self._sums.clear()
        return taken

    def drop_lapsed(self, now: int) -> int:
        """Return how many unsent entries had stopped counting."""
        size = len(self)
        self.unsent = [each for each in self.unsent if _matters_until(each) > now]
        self._sums = {span: each for span, each in self._sums.items() if _matters_until(each) > now}
        return size - len(self)

    def paid_into(self, key: Key, record: bytes, now: int) -> bytes:
        """Return what `record` will be once all this is sent. What it has heard is not repeated."""
        records = Fetched({key: record})
        for operation in (*self.ready, Amend(self.unsent)):
            operation.perform(records, now)
        return records.read(*key)

    def cost(self) -> int:
        """Return the most that is owed under any one rate."""
        sealed = [each for one in self.ready if isinstance(one, Amend) for each in one.corrections]
        by_rate = {b"": 0}
        for each in sealed + self.unsent:
            for meter in each.meters if isinstance(each, Charge) else ():
                by_rate[meter.label] = by_rate.get(meter.label, 0) + getattr(each, "by", 0)
        return max(by_rate.values())

    def _add_cost(self, meter: Meter, charge: Charge, has_room: bool) -> None:
        span = _span(meter, charge.at)
        if total := self._sums.get(span):
            total.by, total.at = total.by + charge.by, max(total.at, charge.at)
        elif has_room:
            total = self._sums[span] = Charge(charge.terms, charge.key[1], charge.by, charge.at)
            total.meters = (meter,)
            self.unsent.append(total)

    def _subtract(self, refund: Refund) -> bool:
        """Take a refund from the sums that its hit went into, if they are all still here."""
        back = refund.cost - refund.keep
        spans = [_span(meter, refund.outcome.now) for meter in refund.terms.meters]
        if not all(span in self._sums and self._sums[span].by >= back for span in spans):
            return False
        for span in spans:
            self._sums[span].by -= back
        return True


def _span(meter: Meter, at: int) -> _Span:
    return meter.label, meter.lapse(at, 1) // meter.grain


def _date(correction: Correction, now: int) -> None:
    """A charge that arrives late counts as of the time when it was made."""
    if isinstance(correction, Charge):
        correction.at = correction.at or now


def _matters_until(correction: Correction) -> int:
    if correction.once is not None:
        return (
            correction.once.until + HORIZON
        )  # the store says if it is too late, and that is logged
    if isinstance(correction, Refund):
        return expiry(correction.outcome.record)
    assert isinstance(correction, Charge)
    at, cost = correction.at, abs(correction.by) or 1
    # In a bucket, a cost counts until all that was there before it has drained too.
    return max(
        max(meter.lapse(at, cost), at + meter.period * meter.capacity // max(meter.limit, 1))
        for meter in correction.meters
    )
