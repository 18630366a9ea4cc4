import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidegate.cli.replay.formats import LineReader

NOON = 1_791_633_600_000_000  # 2026-10-10T12:00:00Z
HEADERS = ("x-forwarded-for", "user-agent", "x-api-key")
COMMON = '192.0.2.1 - - [10/Oct/2026:12:00:00 +0000] "GET /a?q=1 HTTP/1.1" 200 5'
NGINX = {
    "time_iso8601": "2026-10-10T14:00:00+02:00",
    "remote_addr": "192.0.2.1",
    "request": "GET /a?q=1 HTTP/1.1",
    "status": "200",
}
CADDY = {
    "ts": 1791633600.0,
    "request": {"remote_ip": "192.0.2.1", "method": "GET", "uri": "/a?q=1", "headers": {}},
    "status": 200,
}


def nginx(without=None, **fields):
    return json.dumps({k: v for k, v in {**NGINX, **fields}.items() if k != without})


@pytest.mark.parametrize(
    "line",
    [
        COMMON,
        COMMON + ' "-" "-"',
        f"  {COMMON}  ",
        f"example.com:443 {COMMON}",
        COMMON.replace("12:00:00 +0000", "06:30:00 -0530"),
        COMMON.replace("10/Oct/2026:12:00:00 +0000", "2026-10-10T12:00:00+00:00"),
        COMMON.replace("Oct", "OCT"),
        COMMON.replace("- -", '- ""'),
        COMMON.replace("- -", "- Ann Lee"),
        COMMON.replace("- -", r"- x [01/Jan/2020:00:00:00 +0000] \"GET /b HTTP/1.1\" 404"),
        COMMON.replace("q=1", r"q=\"1\""),
        COMMON.replace(" HTTP/1.1", ""),
        nginx(),
        nginx(status=200),
        nginx("request", request_method="GET", request_uri="/a?q=1"),
        nginx("request", method="GET", uri="/a"),
        nginx("time_iso8601", time_local="10/Oct/2026:12:00:00 +0000"),
        nginx("time_iso8601", msec="1791633600.000"),
        nginx("time_iso8601", time="2026-10-10T12:00:00Z"),
        json.dumps(CADDY),
        json.dumps({**CADDY, "ts": 1791633600000}),
        json.dumps({**CADDY, "ts": "2026/10/10 12:00:00"}),
    ],
)
def test_every_spelling_is_the_same_request(line):
    expected = (NOON, "192.0.2.1", "GET", "/a", 200, (None, None, None))
    assert LineReader(HEADERS).read(line) == expected


@pytest.mark.parametrize("peer", ["2001:db8::1", "::1", "192.0.2.1:5000", "unix:", "host.example"])
def test_the_peer_is_kept_as_logged(peer):
    assert LineReader().read(COMMON.replace("192.0.2.1", peer))[1] == peer


def test_headers_are_read_where_the_format_has_them():
    read = LineReader(HEADERS).read
    assert read(COMMON + ' "-" "curl" "10.0.0.1"')[5] == ("10.0.0.1", "curl", None)
    assert read(nginx(http_x_api_key="k", http_user_agent=""))[5] == (None, None, "k")
    sent = {"X-Forwarded-For": ["10.0.0.1", "10.0.0.2"], "X-Api-Key": ["REDACTED"]}
    line = json.dumps({**CADDY, "request": {**CADDY["request"], "headers": sent}})
    assert read(line)[5] == ("10.0.0.1,10.0.0.2", None, None)


@pytest.mark.parametrize(
    "line",
    [
        COMMON[:50],
        COMMON.replace("10/Oct", "32/Oct"),
        COMMON.replace("GET /a?q=1 HTTP/1.1", "-"),
        COMMON.replace("GET /a?q=1 HTTP/1.1", r"\x16\x03\x01"),
        '{"level": "info", "ts": 1791633600.0, "msg": "serving initial configuration"}',
        nginx(remote_addr=["192.0.2.1"]),
        nginx("time_iso8601", msec="nan"),
        nginx("remote_addr"),
        '{"a":' * 100_000,
        "a " * 500_000,
        "a - " + " [" * 500_000,
        'a - - [10/Oct/2026:12:00:00 +0000] "GET ' + "\\" * 1_000_000,
    ],
    ids=lambda line: line[:60],
)
def test_what_records_no_request_is_unreadable(line):
    assert LineReader(HEADERS).read(line) is None


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
lines = st.one_of(
    st.builds(
        lambda at, cut, text: COMMON[:at] + text + COMMON[at + cut :],
        st.integers(0, len(COMMON)),
        st.integers(0, 5),
        st.text(max_size=5),
    ),
    st.builds(lambda name, value: nginx(**{name: value}), st.sampled_from(list(NGINX)), values),
    st.builds(
        lambda name, value: json.dumps({**CADDY, "request": {**CADDY["request"], name: value}}),
        st.sampled_from(list(CADDY["request"])),
        values,
    ),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(lines)
def test_any_line_is_a_request_or_unreadable(line):
    request = LineReader(HEADERS).read(line)
    assert request is None or list(map(type, request)) == [int, str, str, str, int, tuple]
