"""Settling a hit from elsewhere, by its receipt or by a copy of its decision."""

import base64
import copy
import json
import os
import pickle
import random
import zlib
from contextlib import suppress

import pytest

from tests.support.dynamodb import DynamoDB
from tests.support.mysql import MySQL
from tests.support.processes import wait_until
from tests.support.redis import RedisServer
from tests.support.stores import FaultyStore, opened, servers, tell, workers  # noqa: F401
from tests.web.sites import CLIENT, call_wsgi, environ_for
from tidegate import Limiter, Rule, StoreError, asettle, hit_all, open_store, settle
from tidegate.algorithms import corrections
from tidegate.algorithms.operations import Edit, look
from tidegate.core.decision import join
from tidegate.core.receipts import read_receipt
from tidegate.failover.backlog import backlog_for
from tidegate.rates.parsing import ALGORITHMS
from tidegate.testing import FakeClock
from tidegate.web import decision_for, wsgi

DAY = 86_400
FORMS = {
    "receipt": lambda decision: decision.receipt,
    "pickle": lambda decision: pickle.loads(pickle.dumps(decision)),
    "deepcopy": copy.deepcopy,
    "a copy's receipt": lambda decision: copy.deepcopy(copy.deepcopy(decision)).receipt,
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def used(limiter, key="k"):
    return limiter.usage(key)[0].used


@pytest.fixture
def limiter(tidegate_clock):
    return Limiter("tokens", "1000/30d")


@each_form
@pytest.mark.parametrize("actual", [0, 40, 100, 700])
def test_only_the_first_settlement_acts(limiter, form, actual):
    limiter.hit("k", 200)
    decision = limiter.hit("k", 100)
    first, second = form(decision), form(decision)
    assert settle(first, actual)
    for again in first, second, decision:
        settle(again, 5)
        limiter.refund(again)
    assert used(limiter) == 200 + actual


@each_form
@pytest.mark.parametrize("taken_first", [True, False])
def test_the_decision_itself_may_be_first(limiter, form, taken_first):
    decision = limiter.hit("k", 100)
    other = form(decision) if taken_first else None
    settle(decision, 40)
    settle(other or form(decision), 5)
    assert used(limiter) == 40


@each_form
async def test_a_refund(limiter, form):
    refunded = form(limiter.hit("k", 100))
    await limiter.arefund(refunded)
    await asettle(refunded, 50)
    assert used(limiter) == 0


@pytest.mark.parametrize(
    "rate", [*[f"900/day {each}" for each in ALGORITHMS], "900/month", "900/week in Asia/Tokyo"]
)
def test_a_receipt_settles_as_its_decision_does(tidegate_clock, rate):
    limiter, rng = Limiter("tokens", rate), random.Random(rate)
    for _ in range(40):
        cost, actual = rng.randrange(200), rng.randrange(200)
        here, there = limiter.hit("here", cost), limiter.hit("there", cost).receipt
        tidegate_clock.advance(rng.choice([0, 96, 9600, DAY]))
        settle(here, actual)
        settle(there, actual)
        assert used(limiter, "there") == used(limiter, "here")


@each_form
def test_a_requests_decision_of_several_limits(tidegate_clock, form):
    kept = []

    def app(environ, start_response):
        kept.append(form(decision_for(environ)))
        start_response("200 OK", [])
        return []

    rules = [Rule("requests", "9/hour"), Rule("tokens", "1000/hour", cost=400)]
    requests, tokens = Limiter("requests", "9/hour"), Limiter("tokens", "1000/hour")
    for _ in range(2):
        call_wsgi(wsgi.RateLimitMiddleware(app, rules), environ_for())
    with pytest.raises(ValueError, match="no limit named 'tokns'"):
        settle(kept[0], {"requests": 5, "tokns": 1})
    settle(kept[0], 10)
    tokens.refund(kept[1])
    assert (used(requests, CLIENT), used(tokens, CLIENT)) == (2, 10)


def test_each_limit_is_settled_once_by_itself(limiter):
    spend = Limiter("spend", "1000/month")
    receipt = hit_all((limiter, "k", 100), (spend, "k", 100)).receipt
    settle(receipt, {"tokens": 1})
    settle(receipt, 2)
    assert (used(limiter), used(spend)) == (1, 2)


def test_what_charged_nothing_has_nothing_to_settle(limiter):
    for decision in limiter.hit("k", 5000), limiter.peek("k"), limiter.hit("k", rate="unlimited"):
        settle(decision.receipt, 50)
    assert used(limiter) == 0


def test_a_receipt_is_short_and_holds_no_key(limiter):
    receipt = limiter.hit("sk-live-" + "secret" * 99).receipt
    assert len(receipt) < 250 and receipt.replace("-", "").replace("_", "").isalnum()
    assert b"secret" not in zlib.decompress(base64.urlsafe_b64decode(receipt[2:] + "==="))


def test_a_damaged_receipt_changes_nothing(limiter):
    receipt = limiter.hit("k", 100).receipt
    places = range(len(receipt) - 1)  # the last character may have spare bits
    damaged = [receipt[:at] + "AB"[receipt[at] == "A"] + receipt[at + 1 :] for at in places]
    damaged += [receipt[:at] for at in places] + [receipt + "AAAA", receipt * 999, "é", "sk-live-1"]
    for text in damaged:
        with suppress(ValueError):  # compressed text has spare bits too, in places that vary
            if read_receipt(text) == read_receipt(receipt):
                continue
        with pytest.raises(ValueError, match=r"damaged|altered") as raised:
            settle(text, 1)
        assert "sk-live" not in str(raised.value)
    assert used(limiter) == 100


def test_a_receipt_is_for_its_own_store_and_secret(tmp_path, monkeypatch):
    url = f"local://{tmp_path}/app"
    limiter = Limiter("tokens", "1000/day", store=url)
    receipt = limiter.hit("k", 100).receipt
    for other in None, f"local://{tmp_path}/other":
        with pytest.raises(ValueError, match="was not charged on"):
            settle(receipt, 1, store=other)
    with pytest.raises(ValueError, match="was not charged on memory://"):
        issuer = Limiter("tokens", "9/day", store=open_store("memory://"))
        settle(issuer.hit("k").receipt, 1, store=open_store("memory://"))
    with monkeypatch.context() as patch:
        patch.setenv("TIDEGATE_SECRET", "another")
        with pytest.raises(ValueError, match="another TIDEGATE_SECRET"):
            settle(receipt, 1, store=url)
    assert used(limiter) == 100
    settle(receipt, 1, store=url)
    assert used(limiter) == 1


def test_a_receipt_knows_its_store_by_what_it_holds_and_not_by_its_url():
    with RedisServer() as server, opened(server.url) as store:
        limiter = Limiter("tokens", "1000/30d", store=store)
        receipt = limiter.hit("k", 100).receipt
        server.client.execute_command("ACL", "SETUSER", "batch", "on", ">pw", "~*", "+@all")
        same = f"valkey://batch:pw@localhost:{server.port}/0"
        for url in f"{same}?prefix=other:", f"redis://localhost:{server.port}/1":
            with opened(url) as other, pytest.raises(ValueError, match="was not charged on"):
                settle(receipt, 1, store=other)
        with opened(same) as batch:
            assert settle(receipt, 2, store=batch)
        assert used(limiter) == 2
        store.close()
        server.client.flushall()  # as on another host, where the same URL names another server
        with opened(server.url) as other, pytest.raises(ValueError, match="was not charged on"):
            settle(receipt, 500, store=other)
        assert not server.client.keys()


def altered(receipt, change):
    """Do what anyone can where there is no TIDEGATE_SECRET."""
    body = zlib.decompress(base64.urlsafe_b64decode(receipt[2:] + "===")).decode()
    seal, text = body.split(" ", 1)
    rows = change(json.loads(text)[1])
    text = json.dumps([None, *rows], separators=(",", ":"))
    body = zlib.compress(f"{','.join([seal] * len(rows))} {text}".encode())
    return "r1" + base64.urlsafe_b64encode(body).decode().rstrip("=")


ALTERATIONS = {
    "a higher cost": lambda row: [[*row[:3], 900, *row[4:]]],
    "a new number": lambda row: [[row[0], row[1] + 1, *row[2:]]],
    "a second line": lambda row: [row, [row[0], row[1] + 1, *row[2:]]],
}


@pytest.mark.parametrize("change", ALTERATIONS.values(), ids=ALTERATIONS)
@pytest.mark.parametrize("fault", [None, "down"])
def test_an_altered_receipt_changes_nothing_though_there_is_no_secret(processes, change, fault):
    app, job, _ = processes
    limiter = Limiter("tokens", "1000/month", store=app)
    limiter.hit("k", 800)
    receipt, job.fault = limiter.hit("k", 100).receipt, fault
    assert altered(receipt, lambda row: [row]) == receipt
    if fault:
        with pytest.raises(StoreError, match="settle it again"):
            settle(altered(receipt, change), 0, store=job)
        job.thaw()
    with pytest.raises(ValueError, match="altered"):
        settle(altered(receipt, change), 0, store=job)
    assert used(limiter) == 900
    settle(receipt, 0, store=job)
    assert used(limiter) == 800


def test_a_flood_of_keys_does_not_let_a_receipt_act_again(tmp_path):
    store = open_store(f"local://{tmp_path}?max_keys=200", clock=FakeClock(1e9, idle=None))
    limiter = Limiter("tokens", "1000/month", store=store)
    limiter.hit("k", 500)
    limiter.refund(receipt := limiter.hit("k", 100).receipt)
    store.clock.advance(2 * DAY)
    for number in range(3000):
        limiter.hit(str(number), 400)
    limiter.refund(receipt)
    assert used(limiter) == 500


def test_a_repeat_after_a_reset_does_nothing(limiter):
    settle(receipt := limiter.hit("k", 100).receipt, 700)
    limiter.reset("k")
    settle(receipt, 700)
    assert used(limiter) == 0


@pytest.mark.parametrize("form", [copy.copy, FORMS["receipt"]], ids=["decision", "receipt"])
@pytest.mark.parametrize("gap", [0, 1])
@pytest.mark.parametrize("actual", [0, 1])
@pytest.mark.parametrize("rate", [*[f"900/day {each}" for each in ALGORITHMS], "900/month"])
def test_only_a_hit_since_the_last_reset_is_refunded(tidegate_clock, rate, actual, gap, form):
    limiter, hits = Limiter("tokens", rate), []
    for _ in range(3):
        limiter.reset("k")
        tidegate_clock.advance(gap)
        hits.append(form(limiter.hit("k", 100)))
        tidegate_clock.advance(gap)
    for earlier in hits[:2]:
        settle(earlier, actual)
        assert used(limiter) == 100
    settle(hits[2], actual)
    assert used(limiter) == actual


def test_settled_receipts_take_almost_no_room_whatever_their_order(limiter):
    receipts = [limiter.hit(key).receipt for _ in range(200) for key in "kj"] * 2
    random.Random(0).shuffle(receipts)
    for receipt in receipts:
        settle(receipt, 2)
    assert used(limiter) == used(limiter, "j") == 400
    assert sum(map(len, limiter.store.run(look(("tokens", "k")))[0].values())) < 130


def test_half_of_a_large_batch_settles_once_in_any_order():
    rng, fields = random.Random(0), {}
    serials = rng.sample(range(14_000), 7000)
    for serial in serials:
        fields[corrections.RECEIPTS] = corrections.Once(serial, 10**9 + serial).use(fields, 0)
        assert 0 < len(fields[corrections.RECEIPTS]) < 7200
    settled = set(serials)
    for serial in rng.sample(range(14_200), 500):
        once = corrections.Once(serial, 10**9 + serial)
        once.use(fields, 0)
        assert (once.was_first, once.was_too_old) == (serial not in settled, False)


def test_a_record_that_is_full_of_gaps_refuses_its_oldest_receipts(limiter, tidegate_clock):
    receipts = []
    for _ in range(4):
        receipts += [limiter.hit("k", 1).receipt for _ in range(corrections.GROUP)][:1]
        tidegate_clock.advance(1)
    settle(receipts[1], 20)
    until = int(tidegate_clock.time() + 7 * DAY) * 10**6
    runs = [corrections._RUN.pack(until, n, n, 1) for n in range(corrections.MOST_RUNS - 1)]

    def add_runs(fields, now):
        fields[corrections.RECEIPTS] += b"".join(runs)

    limiter.store.run(Edit(("tokens", "k"), add_runs))
    settle(receipts[3], 20)
    for receipt in receipts[:2]:
        with pytest.raises(ValueError, match="too old"):
            settle(receipt, 500)
    settle(receipts[2], 20)
    assert used(limiter) == 4 * corrections.GROUP + 3 * 19


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_numbers_its_receipts_apart(tmp_path):
    limiter = Limiter("tokens", "1000/30d", store=f"local://{tmp_path}")
    limiter.refund(limiter.hit("k", 100).receipt)
    child = os.fork()
    try:
        settle(limiter.hit("k", 100).receipt, 1, store=limiter.store)
    finally:
        if not child:
            os._exit(0)
    os.waitpid(child, 0)
    assert used(limiter) == 2


def test_a_receipt_of_two_stores_settles_all_that_is_named_or_nothing(tmp_path):
    near, far = [Limiter(n, "1000/30d", store=f"local://{tmp_path}/{n}") for n in ("near", "far")]
    receipt = join([near.hit("k", 100), far.hit("k", 100)]).receipt
    for each in near, far:
        with pytest.raises(ValueError, match="apart, by name"):
            settle(receipt, 1, store=each.store)
    assert (used(near), used(far)) == (100, 100)
    for each in near, far:
        settle(receipt, {each.name: 1}, store=each.store)
    assert (used(near), used(far)) == (1, 1)


def test_a_copy_needs_its_store_named(tmp_path):
    limiter = Limiter("tokens", "1000/day", store=f"local://{tmp_path}")
    copied = copy.deepcopy(limiter.hit("k", 100))
    with pytest.raises(ValueError, match="Give store="):
        settle(copied, 1)
    settle(copied, 1, store=limiter.store)
    assert used(limiter) == 1


@pytest.mark.parametrize("kind", ["memory", "local"])
def test_a_receipt_is_good_for_a_week_and_leaves_nothing_behind(tmp_path, kind):
    clock = FakeClock(1e9, idle=None)
    store = open_store(f"local://{tmp_path}" if kind == "local" else "memory://", clock=clock)
    limiter = Limiter("tokens", "1000/30d", store=store)
    prompt, late = limiter.hit("k", 100).receipt, limiter.hit("k", 100).receipt
    clock.advance(7 * DAY - 1)
    settle(prompt, 1, store=store)
    clock.advance(1)
    for receipt in prompt, late:
        with pytest.raises(ValueError, match="too old"):
            settle(receipt, 1, store=store)
    assert used(limiter) == 101
    assert len(store.run(look(("tokens", "k")))[0]) == 1


@pytest.fixture
def processes(tmp_path):
    """Three ways to one server, each with a backlog and a fault of its own."""
    clock = FakeClock(1_800_000_000, idle=None)
    server = open_store(f"local://{tmp_path}", clock=clock)
    stores = [FaultyStore(clock) for _ in range(3)]
    for store in stores:
        store.server, store._controls = server, server
    return stores


def introduce(job, limiter):
    """Let a job see the store's seal, without which it can check no receipt in an outage."""
    settle(limiter.hit("someone else").receipt, 1, store=job)


def drained(stores):
    wait_until(lambda: not any(backlog_for(store).owed for store in stores), "the backlogs")


@pytest.mark.parametrize("fault", ["down", "busy", "reply lost", "frozen"])
def test_settlements_act_once_through_an_outage(processes, fault):
    app, *jobs = processes
    limiter = Limiter("tokens", "100000/month; 9000/hour", store=app)
    receipts = [limiter.hit("k", 100).receipt for _ in range(40)]
    for job in jobs:
        introduce(job, limiter)
        job.fault = fault
        assert not any(settle(each, 5 * at, store=job) for at, each in enumerate(receipts))
    for job in jobs:
        job.thaw()
    drained(jobs)
    assert [each.used for each in limiter.usage("k")] == [5 * sum(range(40))] * 2


@pytest.mark.parametrize("job_is_first", [True, False])
def test_a_hit_made_in_an_outage_is_settled_whichever_arrives_first(processes, job_is_first):
    app, job, _ = processes
    limiter = Limiter("tokens", "100000/month; 9000/hour", store=app)
    introduce(job, limiter)
    app.fault = job.fault = "down"
    for receipt in [limiter.hit("k", 100).receipt for _ in range(5)]:
        settle(receipt, 7, store=job)
    for store in (job, app) if job_is_first else (app, job):
        store.thaw()
        drained([store])
    assert [each.used for each in limiter.usage("k")] == [35, 35]


def test_a_hit_that_is_still_owed_at_a_reset_is_forgotten_with_the_rest(processes):
    app, staff = (Limiter("tokens", "1000/month", store=each) for each in processes[:2])
    app.hit("k", 10)
    app.store.fault = "down"
    decision = app.hit("k", 100)
    app.store.clock.advance(1)
    staff.reset("k")
    staff.hit("k", 500)
    app.store.thaw()
    drained([app.store])
    assert used(staff) == 500
    app.refund(decision)
    drained([app.store])
    assert used(staff) == 500


def test_a_worker_that_starts_in_an_outage_issues_good_receipts(processes):
    app, job, _ = processes
    limiter, app.fault = Limiter("tokens", "1000/month", store=app), "down"
    receipt, job.fault = limiter.hit("k", 100).receipt, "down"
    with pytest.raises(StoreError, match="settle it again"):
        settle(receipt, 7, store=job)
    job.thaw()
    with pytest.raises(ValueError, match="started in an outage"):
        settle(receipt, 7, store=job)
    app.thaw()
    app.clock.advance(2)
    limiter.hit("k")
    assert settle(receipt, 7, store=job)
    assert used(limiter) == 8


def test_a_settlement_that_outwaits_its_receipt_is_logged(processes, caplog):
    app, job, _ = processes
    limiter = Limiter("tokens", "1000/30d", store=app)
    introduce(job, limiter)
    receipt, job.fault = limiter.hit("k", 100).receipt, "down"
    assert not settle(receipt, 7, store=job)
    job.clock.advance(8 * DAY)
    job.thaw()
    wait_until(lambda: "too late" in caplog.text, "the warning")
    assert used(limiter) == 100


def test_a_month_counts_an_outage_that_is_spent_on_an_unlimited_plan(processes):
    app = processes[0]
    limiter = Limiter("tokens", "1000/month", store=app)
    limiter.hit("k", 10)
    before, app.fault = limiter.hit("k", 100, rate="unlimited"), "down"
    limiter.hit("k", 200, rate="unlimited")
    settle(before, 400)
    app.thaw()
    drained([app])
    assert used(limiter) == 610


def test_a_receipt_and_a_decision_in_one_process_do_not_shadow_each_other(processes):
    app = processes[0]
    limiter = Limiter("tokens", "1000/month", store=app)
    decision, receipt = limiter.hit("k", 100), limiter.hit("k", 100).receipt
    app.fault = "down"
    settle(decision, 1)
    held = backlog_for(app)._next(("tokens", "k"))
    settle(receipt, 2, store=app)
    sealed = [each for debt in list(backlog_for(app).owed.values()) for each in list(debt.ready)]
    assert held in sealed and len({each.sender for each in sealed}) == 2
    app.thaw()
    drained([app])
    assert used(limiter) == 3


JOB = """
import sys, time
from tidegate import open_store, settle
from tidegate.failover.backlog import backlog_for
store = open_store(sys.argv[1], timeout=30)
print("ready", flush=True)
input()
for number, receipt in enumerate(sys.argv[2:]):
    settle(receipt, {"tokens": number, "spend": 9 * number}, store=store)
while backlog_for(store).owed:
    time.sleep(0.01)
print("done", flush=True)
"""


@pytest.fixture(params=["local", "redis", "postgresql", "memcached", "sqlite", MySQL, DynamoDB])
def url(request, servers, tmp_path):  # noqa: F811
    if isinstance(request.param, str):
        yield f"sqlite:///{tmp_path}/db" if request.param == "sqlite" else servers(request.param)
    else:
        with request.param() as server:
            yield server.url


def test_processes_race_to_settle(url):
    with opened(url) as store:
        limiters = [Limiter(name, "90000/30d", store=store) for name in ("tokens", "spend")]
        receipts = [hit_all(*[(each, "k", 100) for each in limiters]).receipt for _ in range(30)]
        with workers(2, JOB, url, *receipts) as jobs:
            assert tell(jobs) == ["done\n"] * 2
        assert list(map(used, limiters)) == [435, 9 * 435]
