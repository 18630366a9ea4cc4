import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidegate.cli.replay.formats import NO_RESPONSE, LineReader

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
TRAEFIK = {
    "ClientAddr": "192.0.2.1:40001",
    "ClientHost": "192.0.2.1",
    "DownstreamStatus": 200,
    "OriginStatus": 0,
    "RequestMethod": "GET",
    "RequestPath": "/a?q=1",
    "StartUTC": "2026-10-10T12:00:00.000000123Z",
    "time": "2026-10-10T12:00:07Z",
}
HAPROXY = (
    "192.0.2.1:40001 [10/Oct/2026:12:00:00.000] web~ api/one 0/0/1/2/+3 200 99 - - ---- "
    '1/1/0/0/0 0/0 {shop.example|a b} "GET /a?q=1 HTTP/1.1"'
)
ALB = (
    "h2 2026-10-10T12:00:07.000000Z app/shop/0a1b 192.0.2.1:40001 10.0.0.5:80 0.001 7.0 0.000 200 "
    '502 40 99 "GET /a?q=1 HTTP/2.0" "-" TLS_AES_128_GCM_SHA256 TLSv1.3 arn:aws:group "Root=1-a-b" '
    '"shop.example" "arn:aws:acm" 0 2026-10-10T12:00:00.000000Z "forward" "-" "-" "10.0.0.5:80"'
)
CLOUDFRONT = "2026-10-10\t12:00:00\tAMS1-C1\t99\t192.0.2.1\tGET\td1.example\t/a\t200\t-\t-\tq=1"
ENVOY = '[2026-10-10T12:00:00.000Z] "GET /a?q=1 HTTP/2" 200 - 0 5 3 2 "192.0.2.1" "-" "id" "a" "b"'
ISTIO = (
    '[2026-10-10T12:00:00.000Z] "GET /a HTTP/1.1" 0 UT,DC via_upstream - "-" 0 5 3 - "-" "curl/8" '
    '"id" "shop:80" "10.0.0.5:80" inbound|80|| 127.0.0.6:5000 10.0.0.5:80 192.0.2.1:4000 - default'
)
ENVOY_JSON = {
    "start_time": "2026-10-10T12:00:00.000Z",
    "method": "GET",
    "path": "/a?q=1",
    "response_code": 200,
    "downstream_remote_address": "192.0.2.1",
}
UVICORN = 'INFO:     192.0.2.1:40001 - "GET /a?q=1 HTTP/1.1" 200 OK'
PREFIXES = [
    "2026-10-10T12:00:09.123456789Z ",
    "[pod/web-7d4b9/nginx] 2026-10-10T12:00:09.123456789Z ",
    "2026-10-10T12:00:09.123456789Z stdout F ",
    "shop.example ",
    "10.0.0.5 ",
    "caddy-1  | ",
    "<190>1 2026-10-10T12:00:09Z web1 nginx - - - ",
    "2026-10-10 12:00:09 - ",
]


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
        f"Oct  9 12:00:00 web1 nginx[7]: {COMMON}",
        f"web-1  | {COMMON}",
        f"198.51.100.66, {COMMON}",
        f"198.51.100.66,{COMMON}",
        COMMON.replace("- -", "- | 192.0.2.66 - x"),
        json.dumps(TRAEFIK),
        HAPROXY,
        f"Oct 10 12:00:03 edge haproxy[812]: {HAPROXY}",
        f"2026-10-10T12:00:03.1+00:00 edge haproxy[812]: {HAPROXY}",
        ALB,
        CLOUDFRONT,
        *(prefix + each for prefix in PREFIXES for each in (COMMON, json.dumps(CADDY), HAPROXY)),
        COMMON.replace("- -", "ident -"),
        ENVOY,
        f"envoy-1  | {ENVOY}",
        ENVOY.replace(" 200 - ", ' 200 - via_upstream - "-" '),
        json.dumps(ENVOY_JSON),
        f"2026-10-10T12:00:00.000000123Z {UVICORN}",
        f"web-1  | 2026-10-10T12:00:00.000000123Z {UVICORN}",
        f"2026-10-10 12:00:00,000 {UVICORN}",
    ],
)
def test_every_spelling_is_the_same_request(line):
    expected = (NOON, "192.0.2.1", "GET", "/a", 200, (None, None, None))
    assert LineReader(HEADERS).read(line) == expected


@pytest.mark.parametrize("peer", ["2001:db8::1", "::1", "192.0.2.1:5000", "unix:", "host.example"])
def test_the_peer_is_kept_as_logged(peer):
    for prefix in ("", "shop.example ", PREFIXES[0]):
        assert LineReader().read(prefix + COMMON.replace("192.0.2.1", peer))[1] == peer


@pytest.mark.parametrize("line", [ALB, HAPROXY], ids=["alb", "haproxy"])
def test_a_port_is_no_part_of_an_ipv6_address(line):
    assert LineReader().read(line.replace("192.0.2.1:40001", "2001:db8::1:443"))[1] == "2001:db8::1"


def test_a_request_with_no_response_has_a_status_all_the_same():
    for line, none in ((ALB, " - "), (HAPROXY, " -1 "), (CLOUDFRONT, "\t000\t")):
        assert LineReader().read(line.replace(f"{none[0]}200{none[0]}", none))[4] == NO_RESPONSE


def test_envoy_has_the_peer_after_its_forwarders_and_istio_at_the_end():
    read = LineReader(HEADERS).read
    forwarded = read(ENVOY.replace('"192', '"203.0.113.9,10.0.0.9, 192'))
    assert (forwarded[1], forwarded[5][0]) == ("192.0.2.1", "203.0.113.9,10.0.0.9")
    assert read(ISTIO) == (NOON, "192.0.2.1:4000", "GET", "/a", NO_RESPONSE, (None, "curl/8", None))


def test_cloudfront_columns_follow_the_heading():
    read = LineReader(HEADERS).read
    assert read("#Version: 1.0") == ""
    assert read("#Fields: c-ip date time cs-uri-stem cs-method sc-status cs(User-Agent)") == ""
    row = "192.0.2.1\t2026-10-10\t12:00:00\t/%2561\tPUT\t404\tcurl"
    assert read(row) == (NOON, "192.0.2.1", "PUT", "/%61", 404, (None, "curl", None))


def test_fields_can_be_named_at_any_depth():
    line = {"at": 1791633600, "net": {"peer": "192.0.2.1"}, "http.verb": "GET", "to": "/a?q"}
    line |= {"response": 401, "status": "done", "id": "k"}
    fields = "time=at address=net.peer method=http.verb path=to status=response header:X-API-Key=id"
    request = LineReader(HEADERS, fields.split()).read(json.dumps(line))
    assert request == (NOON, "192.0.2.1", "GET", "/a", 401, (None, None, "k"))


def test_headers_are_read_where_the_format_has_them():
    read = LineReader(HEADERS).read
    assert read(COMMON + ' "-" "curl" "10.0.0.1"')[5] == ("10.0.0.1", "curl", None)
    assert read(nginx(http_x_api_key="k", http_user_agent=""))[5] == (None, None, "k")
    assert read(json.dumps({**TRAEFIK, "request_X-Api-Key": "k"}))[5] == (None, None, "k")
    assert read(ALB.replace('2.0" "-"', '2.0" "a b"'))[5] == (None, "a b", None)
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
        *(nginx("time_iso8601", time=each) for each in (0.003, "0.003", 12, "20261010120000")),
        nginx("remote_addr"),
        '{"a":' * 100_000,
        "a " * 500_000,
        "a: " * 300_000,
        ":" * 1_000_000,
        "a - " + " [" * 500_000,
        'a - - [10/Oct/2026:12:00:00 +0000] "GET ' + "\\" * 1_000_000,
    ],
    ids=lambda line: line[:60],
)
def test_what_records_no_request_is_unreadable(line):
    assert LineReader(HEADERS).read(line).startswith(("it ", "its "))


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
    if not isinstance(request, str):
        assert all(map(isinstance, request, (int, str, str, str, int | None, tuple)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('[{"time": 1800000000}]', "JSON array"),
        ("[", "JSON array"),
        (UVICORN, "has no time"),
        (ENVOY.replace("192.0.2.1", "-"), "has no address"),
        ('{"time": 1800000000,}', "not one whole JSON object"),
        ('{"time": "15.01.2027 08:00", "ip": "::1", "request": "GET /"}', "its time is"),
        ('{"time": 1800000000, "ip": "::1", "request": "GET /", "status": "n/a"}', "its status is"),
        ("01/15/2027\t08:00:00\tLHR\t5\t::1\tGET\tx\t/\t200", "its time is"),
    ],
)
def test_the_reason_for_an_unreadable_line_names_the_cause(line, cause):
    assert cause in LineReader().read(line)
