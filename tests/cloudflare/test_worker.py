"""The Worker by itself, through its HTTP interface."""

import os
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import urllib3
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cloudflare import TOKEN, Workerd
from tests.support.processes import wait_until

WRITE = {
    "over": "",
    "record": "YQ==",
    "at": 1000,
    "ownClock": True,
    "expires": 2000,
    "life": 60_000,
    "wait": 10_000,
}
SHARE = {"name": "a:b", "record": "YQ==", "life": 0}


def send(server, path, json=None, *, authorization=f"Bearer {TOKEN}", method="POST", **options):
    headers = {} if authorization is None else {"Authorization": authorization}
    with urllib3.PoolManager(retries=False) as http:
        url = f"http://{server.address}{path}"
        return http.request(method, url, json=json, headers=headers, **options)


@pytest.fixture
def name():
    return os.urandom(6).hex()


@pytest.fixture
def swap(faulty, name):
    def call(turn=None, **changes):
        request = {"write": WRITE | changes} | ({"turn": turn} if turn else {})
        return send(faulty, f"/v1/objects/{name}", request).json()

    return call


@pytest.mark.parametrize("path", ["/v1/objects/a", "/v1/kv/read", "/v1/kv/write", "/"])
@pytest.mark.parametrize(
    "authorization", [None, "", "Bearer", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0"]
)
def test_a_missing_or_wrong_token_is_refused(workerd, path, authorization):
    assert send(workerd, path, {}, authorization=authorization).status == 401


@pytest.mark.parametrize("secret", [None, ""])
def test_without_its_secret_the_worker_refuses_everything(secret):
    with Workerd(token=secret) as server:
        for authorization in (None, "Bearer", "Bearer undefined", f"Bearer {TOKEN}"):
            assert send(server, "/v1/objects/a", {}, authorization=authorization).status == 403


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/objects/", {}),
        ("/v1/objects/a/b", {}),
        ("/v1/objects/" + "a" * 161, {}),
        ("/v1/objects/a", []),
        ("/v1/objects/a", {"turn": 5}),
        ("/v1/objects/a", {"write": None}),
        ("/v1/objects/a", {"write": {}}),
        *(("/v1/objects/a", {"write": WRITE | {field: None}}) for field in WRITE),
        ("/v1/objects/a", {"write": WRITE | {"record": "not base64"}}),
        ("/v1/objects/a", {"write": WRITE | {"record": "A" * 1_400_004}}),
        ("/v1/objects/a", {"write": WRITE | {"life": 10**15}}),
        ("/v1/objects/a", {"write": WRITE | {"wait": 10_001}}),
        ("/v1/objects/a", {"write": WRITE | {"at": -1}}),
        ("/v1/kv/read", {"prefix": ""}),
        ("/v1/kv/write", {"shares": [SHARE] * 101}),
        ("/v1/kv/write", {"shares": [SHARE | {"record": "A" * 1004}]}),
        ("/v1/kv/write", {"shares": [None]}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_requests_out_of_bounds_are_refused(workerd, path, body):
    response = send(workerd, path, body)
    assert (response.status, list(response.json())) == (400, ["error"])


def test_only_posts_of_a_stated_and_bounded_length_are_read(workerd):
    assert send(workerd, "/v1/objects/a", method="GET").status == 405
    assert send(workerd, "/v1/objects/a", body=b"{").status == 400
    assert send(workerd, "/v1/objects/a", body=iter([b"{}"])).status == 411
    assert send(workerd, "/v1/objects/a", body=b" " * 1_500_001).status == 413
    assert send(workerd, "/v2/objects/a", {}).status == 404


_fields = st.sampled_from([*WRITE, *SHARE, "write", "turn", "shares", "prefix", "constructor"])
_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_fields, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.sampled_from(["/v1/objects/fuzz", "/v1/kv/read", "/v1/kv/write"]), _values)
def test_any_json_is_served_or_refused_with_a_reason(workerd, path, body):
    assert send(workerd, path, body).status in (200, 400)


def test_a_write_needs_the_current_version_unless_that_has_lapsed(swap):
    first = swap()
    lost = swap(record="Yg==")
    assert (lost["record"], lost["version"]) == ("YQ==", first["version"])
    assert "record" not in swap(lost["turn"], over=lost["version"], record="Yg==")
    assert "record" not in swap(at=2000, expires=3000)


@pytest.mark.parametrize("error", [-3_600_000, 3_600_000])
def test_a_write_worked_out_for_another_time_is_sent_back(faulty, swap, name, error):
    now = send(faulty, f"/v1/objects/{name}", {}).json()["now"]
    answer = swap(ownClock=False, at=now + error)
    assert answer["record"] == "" and answer["turn"]


def test_a_turn_that_is_never_used_passes_on(swap):
    swap()
    abandoned = swap()
    after = swap(over=abandoned["version"])
    assert "record" not in after
    assert after["now"] - abandoned["now"] >= 490


def test_the_wait_and_the_queue_are_bounded(faulty, swap, name):
    swap()
    with ThreadPoolExecutor(160) as pool:
        # Nobody uses their turn, so two a second leave the queue, and it fills long before 10 s.
        losers = [pool.submit(swap) for _ in range(160)]
        next(loser for loser in as_completed(losers) if "busy" in loser.result())
        assert sum(not loser.done() for loser in losers) > 64
        assert swap(wait=1) == {"busy": True}
        for loser in as_completed(losers):
            if turn := loser.result().get("turn"):
                send(faulty, f"/v1/objects/{name}", {"turn": turn})


def test_an_alarm_deletes_the_record_only_after_its_last_life(faulty, swap, name):
    first = swap(life=200)
    second = swap(at=2000, life=800)
    wait_until(lambda: faulty.control(f"inspect/{name}") == {"keys": 0, "alarm": None}, "the alarm")
    after = send(faulty, f"/v1/objects/{name}", {}).json()
    assert first["version"] and after["version"] == ""
    assert after["now"] >= second["now"] + 800


def test_reading_stores_nothing(faulty, name):
    assert send(faulty, f"/v1/objects/{name}", {}).json()["record"] == ""
    assert faulty.control(f"inspect/{name}") == {"keys": 0, "alarm": None}
