"""A request that asks for several things at once, as a GraphQL operation does: all or none."""

from __future__ import annotations

from typing import Any

from tidegate.algorithms.admission import Claim
from tidegate.gate.claims import Demand, SlotClaim, pace
from tidegate.gate.matching import Match, RuleSet
from tidegate.gate.source import Source
from tidegate.gate.ticket import Ticket
from tidegate.runtime.io import IO

MOST_PARTS = 1000
"""Each may call a rule's functions and bring a key of its own, all before it can be refused."""


class Batch:
    """The parts of a request, each with the rules that cover it."""

    def __init__(self, rules: RuleSet, source: Source, parts: list[Any]) -> None:
        self._source = source
        self._parts = [(part, rules.match(*source.target(part))) for part in parts]
        covering = {bound: cost for _, match in self._parts for bound, cost in match.costs}
        self.match = Match(list(covering.items()))
        self.is_too_large = len(parts) > MOST_PARTS and not all(x.rule.shadow for x in covering)

    async def ask(self, io: IO, ticket: Ticket, whole: Demand) -> None:
        """Make one claim on each counter, for the parts' costs together, and one on each slot."""
        on_rates: dict[tuple[str, str], Claim] = {}
        on_slots: dict[tuple[object, ...], SlotClaim] = {}
        lowest = whole.callers
        for part, match in self._parts[:MOST_PARTS]:
            demand = Demand(match, whole.space, False)
            await demand.ask(io, self._source, part, ticket)
            for name, caller in demand.callers.items():
                lowest[name] = min(lowest.get(name, caller), caller, key=lambda x: x.priority)
            for claim in demand.claims:
                joint = on_rates.setdefault((claim.terms.name, claim.key), claim)
                if joint is not claim:
                    joint.cost += claim.cost
                    # A rate function may answer by the part, and their order is the client's.
                    joint.terms = min(joint, claim, key=pace).terms
            for slot in demand.slots:
                on_slots[slot[1:]] = min(on_slots.get(slot[1:], slot), slot)  # the lowest cap
        whole.claims, whole.slots = list(on_rates.values()), list(on_slots.values())
