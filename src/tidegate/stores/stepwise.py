"""All or nothing across keys, on stores with no transaction across them: charge, then give back.

This may briefly refuse too much. It never admits too much.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

from tidegate.algorithms.operations import Admit, Claim, Operation, Outcome, Read, Refund
from tidegate.errors import NewerFormatError, StoreBusyError, StoreError

T = TypeVar("T")
_Steps = Generator[Operation[Any], Any, T]


def run_stepwise(
    run: Callable[[Operation[Any]], Any], operation: Operation[T], *, one_server: bool = False
) -> T:
    """Apply `operation` through `run`, which is only ever given operations on one key.

    If a step fails, the earlier ones are given back, so `run` should fail at once for a server that
    is known to be down. With `one_server` they are not: asking it again would double the wait.
    """
    if len(operation.keys) == 1:
        return cast("T", run(operation))
    steps = _admit(cast("Admit", operation).claims, one_server)
    try:
        step = next(steps)
        while True:
            try:
                result = run(step)
            except StoreError as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as finished:
        return cast("T", finished.value)


async def arun_stepwise(
    arun: Callable[[Operation[Any]], Awaitable[Any]],
    operation: Operation[T],
    *,
    one_server: bool = False,
) -> T:
    if len(operation.keys) == 1:
        return cast("T", await arun(operation))
    steps = _admit(cast("Admit", operation).claims, one_server)
    try:
        step = next(steps)
        while True:
            try:
                result = await arun(step)
            except StoreError as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as finished:
        return cast("T", finished.value)


def _admit(claims: Sequence[Claim], one_server: bool) -> _Steps[tuple[bool, list[Outcome]]]:
    admitted = True
    outcomes = []
    refunds = []
    try:
        for claim in claims:
            terms, key, cost, patience = claim
            outcome = None if admitted else (yield from _look(claim))
            if outcome is None:
                fits, (outcome,) = yield Admit((claim,))
                admitted = admitted and fits
                if cost and outcome[0] <= patience:
                    refunds.append(Refund(terms, key, cost, outcome))
            outcomes.append(outcome)
    except StoreError as error:
        if not one_server or isinstance(error, StoreBusyError | NewerFormatError):
            yield from _give_back(refunds)
        raise
    if admitted:
        return True, outcomes
    yield from _give_back(refunds)
    return False, [(wait, spared, now, spared) for wait, _, now, spared in outcomes]


def _look(claim: Claim) -> _Steps[Outcome | None]:
    """Weigh a claim without charging it. Return None if its refusal has a block to write."""
    alone = Admit((claim,))
    record, now = yield Read(alone.keys[0])
    _, (_, (outcome,)) = alone.apply((record,), now)
    return outcome if outcome[3] == record else None


def _give_back(refunds: list[Refund]) -> _Steps[None]:
    # The refusal stands whatever happens here: an outage policy must not turn it into a pass.
    with suppress(StoreError):
        for refund in refunds:
            with suppress(StoreBusyError):
                yield refund
