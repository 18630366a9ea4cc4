"""Two copies of a login's record, each with guesses that the other has not heard of."""

import random

import pytest

from tidegate.algorithms import token_list
from tidegate.algorithms.merging import impose
from tidegate.algorithms.record import dump
from tidegate.algorithms.tallies import ACCOUNT_TALLY, GuessTally, Layer
from tidegate.runtime.clock import SECOND

START = 1_800_000_000 * SECOND
LAYER = Layer([(100, 3600 * SECOND)])


def tokens(entries):
    return sorted(token for _, token in token_list.entries(entries))


@pytest.mark.parametrize("seed", range(20))
def test_each_guess_counts_once_and_a_failure_outranks_a_flight(seed):
    rng, copies, failed, flying = random.Random(seed), [{}, {}], set(), set()
    for second in range(30):
        now, token = START + second * SECOND, rng.randbytes(8)
        for fields in rng.sample(copies, rng.randint(1, 2)):
            tally = GuessTally(ACCOUNT_TALLY, fields, now, LAYER)
            step, seen = rng.choice([(tally.fail, failed), (tally.reserve, flying)])
            step(token, fields, now)
            seen.add(token)
    impose(dump(copies[1]), copies[0], now)
    merged = GuessTally(ACCOUNT_TALLY, copies[0], now)
    assert (tokens(merged.failed), tokens(merged.flying)) == (
        sorted(failed),
        sorted(flying - failed),
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_block_in_one_copy_and_a_failure_in_the_other_both_stay(order):
    blocked, failed = {}, {}
    block = GuessTally(ACCOUNT_TALLY, blocked, START)
    block.blocked_until = START + 60 * SECOND
    block.save(blocked)
    GuessTally(ACCOUNT_TALLY, failed, START, LAYER).fail(b"a guess.", failed, START)
    own, other = [blocked, failed][::order]
    impose(dump(other), own, START)
    merged = GuessTally(ACCOUNT_TALLY, own, START + SECOND)
    assert (merged.blocked_until, tokens(merged.failed)) == (block.blocked_until, [b"a guess."])
