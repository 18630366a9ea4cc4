"""The Lua script against the Python it repeats: equal results and equal bytes on random traces."""

import random
from functools import partial

import pytest

from tests.support.redis import RedisServer
from tests.support.stores import opened
from tidegate import ConfigError
from tidegate.algorithms.admission import Claim, Terms, block
from tidegate.algorithms.corrections import Charge, Refund, forget_usage
from tidegate.algorithms.meter import MAX_COUNT, MAX_SPAN, YEAR
from tidegate.algorithms.operations import Admit, Amend, Edit, Fetched, look
from tidegate.algorithms.record import LIMITED, MARK, expiry, mark
from tidegate.errors import NewerFormatError
from tidegate.rates.parsing import ALGORITHMS, parse_rates
from tidegate.runtime.clock import SECOND
from tidegate.stores.redis.script import arguments

START = 1_800_000_000 * SECOND
PERIODS = ["1ms", "7ms", "1.5s", "13s", "min", "hour", "day", "37d", "365d", "3650d"]
CYCLES = [
    "day in America/New_York",
    "day from 2027-01-17T09:30 in Australia/Lord_Howe",
    "month from 2027-01-31 in Europe/Berlin",
    "week in America/Santiago",
    "13s from 2027-01-17",
]


class Clock:
    def __init__(self, now):
        self.now = now

    def time_ns(self):
        return self.now * 1000


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


def any_size(rng, most):
    return min(int(most ** rng.random()), most) or 1


def random_meter(rng, period, algorithm):
    while True:
        limit = rng.choice([rng.randint(0, 12), any_size(rng, 300), any_size(rng, MAX_COUNT)])
        burst = f" burst {any_size(rng, MAX_COUNT)}" if rng.random() < 0.3 else ""
        try:
            meter = parse_rates(f"{limit}/{period}{burst}", algorithm)[0].meter
        except ConfigError:
            continue
        if meter.kind != b"l" or limit < 400:
            return meter


def random_terms(rng):
    """Return versions of two limiters, which share families but differ in their numbers."""
    families = [
        (rng.choice([*PERIODS, "month", "5months", *CYCLES]), rng.choice(list(ALGORITHMS)))
        for _ in range(rng.choice([1, 1, 2, 3]))
    ]
    if rng.random() < 0.3:
        period = rng.choice(PERIODS)
        families += [(period, "token-bucket"), (period, "rolling-window")]
    if rng.random() < 0.1:
        families += [(cycle, "fixed-window") for cycle in CYCLES[:2]]
    versions = {"a": [], "b": []}
    for name in "aaabb":
        chosen = rng.sample(families, rng.randint(1, len(families)))
        meters = {m.family: m for m in (random_meter(rng, *family) for family in chosen)}
        if rng.random() < 0.03:
            meters = {b"": parse_rates("unlimited")[0].meter}
        block = tuple(any_size(rng, MAX_SPAN) for _ in range(rng.choice([0] * 12 + [1, 3])))
        versions[name].append(Terms(name, tuple(meters.values()), block, rng.random() < 0.1))
    return versions


def random_claim(rng, terms, gentle):
    most = max(terms.capacity, 1)
    if gentle and rng.random() < 0.95:
        return Claim(terms, "k", any_size(rng, max(most // 8, 1)))
    cost = rng.choice([1, 1, any_size(rng, most), rng.randint(1, most), most // 2, most])
    cost = rng.choice([cost] * 20 + [0, most + 1, 10**30])
    return Claim(terms, "k", cost, rng.choice([0, 0, 0, any_size(rng, MAX_SPAN), MAX_SPAN]))


def random_charge(rng, terms, now, gentle):
    by = any_size(rng, rng.choice([max(terms.capacity // 8, 1), 1 if gentle else MAX_COUNT]))
    if any(meter.kind == b"l" for meter in terms.meters) and rng.random() < 0.95:
        by %= 500
    at = rng.choice([0] * 5 + [now - any_size(rng, terms.meters[0].period * 2)])
    return Charge(terms, "k", rng.choice([by, by, by, -by]), at)


def random_operation(rng, current, refunds, now, gentle):
    terms = rng.choice(current)
    key, dice = (terms.name, "k"), rng.random()
    sender = rng.choice([b"sender-1", b"sender-2", b"sender-3"] * 5 + [b""])
    amend = partial(Amend, sender=sender, stamp=now)
    if dice < 0.45:
        return Admit([random_claim(rng, terms, gentle)])
    if dice < 0.6:
        return Admit([random_claim(rng, each, gentle) for each in current])
    if dice < 0.8 and refunds:
        return amend([refunds.pop(rng.choice([-1, rng.randrange(len(refunds))]))])
    if dice < 0.85:
        return amend([random_charge(rng, each, now, gentle) for each in current])
    if dice < 0.96:
        return amend([random_charge(rng, terms, now, gentle)])
    lasts = any_size(rng, YEAR)

    def leave_a_mark(fields, now):
        fields[MARK + b"x"] = mark(MARK + b"x", now + lasts, LIMITED, b"a:body\0")
        return len(fields)

    changes = [partial(block, lasts), forget_usage, leave_a_mark]
    return rng.choice([look(key), *(Edit(key, change) for change in changes)])


def in_python(operation, before, now):
    records = Fetched(dict(zip(operation.keys, before, strict=True)))
    result = operation.perform(records, now)
    return list(records.by_key.values()), result


def trace(seed):
    """Yield each step's time and operation, its records before and after, and Python's result.

    An odd seed's trace is gentle: it mostly stays within what the script does by itself.
    """
    rng, gentle = random.Random(seed), seed % 2
    start = now = rng.randrange(1_700_000_000 * SECOND, 1_900_000_000 * SECOND)
    versions = random_terms(rng)
    current = [versions["a"][0], versions["b"][0]]
    records, refunds, wait = {}, [], 0
    for _ in range(100):
        if rng.random() < (0.01 if gentle else 0.15):
            current = [rng.choice(versions[name]) for name in "ab"]
        period = rng.choice(current[0].meters).period
        leap = rng.choice([0, 0, 1, any_size(rng, period), period // 3, period, wait, wait - 1])
        leap = rng.randrange(period // 10) if gentle and rng.random() < 0.6 else leap
        back = rng.choice([any_size(rng, period), rng.randrange(period, 9 * period)])
        leap = -back if rng.random() < (0.01 if gentle else 0.05) else leap
        if start - 10 * YEAR < now + leap < start + 25 * YEAR:
            now += leap

        operation = random_operation(rng, current, refunds, now, gentle)
        before = [records.get(key, b"") for key in operation.keys]
        written, expected = in_python(operation, before, now)
        records.update(zip(operation.keys, written, strict=True))
        yield now, operation, before, written, expected
        if isinstance(operation, Admit):
            wait = expected[1][0].wait
            for claim, outcome in zip(operation.claims, expected[1], strict=True):
                if expected[0] and claim.cost and outcome.wait <= claim.patience:
                    keep = rng.choice([0, rng.randrange(claim.cost)])
                    refunds.append(Refund(claim.terms, claim.key, claim.cost, outcome, keep))


def check(server, store, operation, before, now):
    """Return the records after `operation`, having seen that Redis and Python agree on them."""
    written, expected = in_python(operation, before, now)
    where = f"{store.name_of('a', 'k')} at {now}, {type(operation).__name__} on {before}"
    store.given_clock.now = now
    assert store.run(operation) == expected, where
    for key, old, record in zip(operation.keys, before, written, strict=True):
        name = store.name_of(*key)
        assert (server.client.get(name) or b"") == record, where
        if record and record != old:
            life = max(expiry(record) - now, 0) / 1000 + 3_600_000
            assert life - 60_000 < server.client.pttl(name) <= life + 1, where
    return written


@pytest.fixture
def store(server):
    server.client.flushall()
    with opened(server.url, Clock(START)) as store:
        yield store


def terms_of(rates, algorithm="rolling-window"):
    return Terms("a", tuple(rate.meter for rate in parse_rates(rates, algorithm)))


@pytest.mark.parametrize("seed", range(8))
def test_the_script_matches_python(server, seed):
    for number in range(seed * 16, seed * 16 + 16):
        with opened(f"{server.url}?prefix={number}:", Clock(0)) as store:
            for now, operation, before, _, _ in trace(number):
                check(server, store, operation, before, now)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("rates", ["300/s", "200/s; 5000/min; 90000/month; 9000/day in Asia/Tokyo"])
def test_usual_hits_refusals_and_settlements_never_need_a_swap(server, store, algorithm, rates):
    rng, terms = random.Random(rates), terms_of(rates, algorithm)
    records, now, verdicts = [b""], START, set()
    records = check(server, store, Edit(("a", "k"), partial(block, SECOND)), records, now)
    server.client.config_resetstat()
    calls = 0
    for _ in range(300):
        now += rng.choice([1, 977, 30_011, 30_011, 200_003])
        admit = Admit([Claim(terms, "k", cost := rng.randint(2, 50))])
        admitted, (outcome,) = in_python(admit, records, now)[1]
        records = check(server, store, admit, records, now)
        verdicts.add(admitted)
        calls += 1 + admitted
        if admitted:
            refund = Refund(terms, "k", cost, outcome, rng.choice([1, cost - 1]))
            amend = Amend([rng.choice([refund, Charge(terms, "k", cost)])], rng.randbytes(8), now)
            records = check(server, store, amend, records, now)
    assert verdicts == {True, False}
    assert server.script_calls() == calls


def test_a_settlement_applies_once_and_old_senders_are_forgotten(server, store):
    records, terms = [b""], terms_of("9000/day")
    for number in range(80):
        now = START + number * 10 * SECOND
        amend = Amend([Charge(terms, "k", 1)], b"sender%02d" % number, now)
        assert arguments(amend, now)
        records = check(server, store, amend, records, now)
        assert check(server, store, amend, records, now) == records
    assert records[0].count(b"sender") == 64


@pytest.mark.parametrize("rates", [["20/s"], ["3000/s"], ["30/s", "3000/s", "2000/s; 9000/min"]])
def test_busy_keys_and_clocks_that_differ(server, store, rates):
    rng, plans = random.Random(len(rates)), list(map(terms_of, rates))
    records, now = [b""], START
    for step in range(500):
        now += rng.randrange(30_000)
        behind = rng.choice([0, 2, 5]) * SECOND if step > 350 else 0
        terms = plans[step // 40 % len(plans)]
        charge = Amend([Charge(terms, "k", 1)], b"sender-1", now)
        operation = rng.choice([Admit([Claim(terms, "k", 1)])] * 4 + [charge])
        records = check(server, store, operation, records, now - behind)


def test_a_settlement_that_empties_only_the_longest_rate(server, store):
    terms = terms_of("1000/minute", "token-bucket")
    both = Terms("a", (*terms_of("1000/10s").meters, *terms.meters))
    admit = Admit([Claim(both, "k", 10)])
    (outcome,) = in_python(admit, [b""], START)[1][1]
    records = check(server, store, admit, [b""], START)
    # By now the bucket has drained to less than is given back.
    refund = Amend([Refund(both, "k", 10, outcome, 1)], b"sender-1", START)
    check(server, store, refund, records, START + SECOND // 5)


def test_a_settlement_from_before_a_reset(server, store):
    terms = terms_of("1000/hour")
    admit = Admit([Claim(terms, "k", 10)])
    (outcome,) = in_python(admit, [b""], START)[1][1]
    records = [b""]
    for operation in admit, Edit(("a", "k"), forget_usage), admit:
        records = check(server, store, operation, records, START)
    refund = Amend([Refund(terms, "k", 10, outcome, 1)], b"sender-1", START)
    check(server, store, refund, records, START)


def test_too_many_periods(server, store):
    records = [b""]
    for seconds in range(100, 140):
        terms = terms_of(f"9/{seconds}s")
        charge = Amend([Charge(terms, "k", 1)], b"sender-1", seconds)
        for operation in Admit([Claim(terms, "k", 1)]), charge:
            records = check(server, store, operation, records, START)


@pytest.mark.parametrize("rate", ["49999991/day", "999999937/hour", "3/3650d", "5/s"])
def test_the_deepest_debt_is_capped_as_in_python(server, store, rate):
    first, second = (terms_of(each, "token-bucket") for each in (rate, f"1{rate[1:]}"))
    records, now = [b""], START
    for terms in (first, second, first):
        for by in (10**10, MAX_COUNT):
            now += 12_345
            charge = Amend([Charge(terms, "k", by)], b"sender-1", now)
            for operation in charge, Admit([Claim(terms, "k", 1)]):
                records = check(server, store, operation, records, now)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_damaged_records_heal_as_in_python(server, store, algorithm):
    rng = random.Random(algorithm)
    admit = Admit([Claim(terms_of("5/1.5s; 9/hour", algorithm), "k", 1)])
    whole = in_python(admit, [b""], START)[0][0]
    damaged = [whole[:end] for end in range(1, len(whole))] + [b"held", b"\xff" * 99, b"1!:"]
    damaged += [whole.replace(b"1.5/5", odd) for odd in (b"01./5", b"1/5/5", b"0/555", b"1/005")]
    damaged += [b"1+" + rng.randbytes(40) for _ in range(20)]
    name = store.name_of("a", "k")
    for record in damaged:
        server.client.set(name, record)
        check(server, store, admit, [record], START)
    server.client.set(name, b"2 from a later release")
    with pytest.raises(NewerFormatError, match="format 2"):
        store.run(admit)
    assert server.client.get(name) == b"2 from a later release"
    assert not store.breaker.cause
