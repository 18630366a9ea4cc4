"""Deciding a hit with no patience straight from a record, for the stores' shortcuts."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tidegate.algorithms.admission import Terms, weigh
from tidegate.algorithms.record import BLOCK, dump, load, read_mark, split

Step = Callable[[bytes, int, int], tuple[int, bytes]]
"""From a record, the time and a cost that can fit, to the wait and the record to keep."""

_MOST_BLOCKED = 1024
_LONGEST_BLOCKED = 256


class Direct(NamedTuple):
    """`usual` takes an empty record, or one between the two labels. `general` takes any."""

    usual: Step
    label: bytes
    past_label: bytes
    general: Step


def direct_steps(terms: Terms) -> Direct:
    meters = terms.meters
    # A blocked key's record stands still under a flood, and so does the answer for it.
    blocked: dict[bytes, tuple[int, int, int]] = {}

    def general(record: bytes, now: int, cost: int) -> tuple[int, bytes]:
        if blocked and len(record) <= _LONGEST_BLOCKED and (known := blocked.get(record)):
            known_cost, until, passes_at = known
            if known_cost == cost and now < until:
                return passes_at - now, record
        wait, spared, charged = weigh(terms, record, now, cost, 0, terms.block)
        if not wait:
            return 0, charged
        if BLOCK in spared and len(spared) <= _LONGEST_BLOCKED:
            if len(blocked) >= _MOST_BLOCKED:
                blocked.clear()
            blocked[spared] = cost, read_mark(load(spared, now), BLOCK)[0], now + wait
        return wait, spared

    def several(record: bytes, now: int, cost: int) -> tuple[int, bytes]:
        """Step each slot of a record that holds these rates and nothing else."""
        longest = 0
        charged = {}
        for slot in split(record):
            for meter in meters:
                if meter.label < slot < meter.past_label:
                    wait, charged[meter.family] = meter.step(slot, now, cost)
                    if wait > longest:
                        longest = wait
                    break
            else:
                return general(record, now, cost)
        if len(charged) < len(meters) or (longest and terms.block):
            return general(record, now, cost)
        return longest, record if longest else dump(charged)

    if len(meters) > 1:
        return Direct(several, b"", b"\xff", general)
    meter = meters[0]
    return Direct(general if terms.block else meter.step, meter.label, meter.past_label, general)
