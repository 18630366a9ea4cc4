from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from tests.web.sites import CLIENT, Site, environ_for, http_scope
from tidegate import ConfigError, LoginGuard, RateLimitExceeded, client_ip
from tidegate.addresses.networks import Networks
from tidegate.addresses.parsing import address_key, typed_keys
from tidegate.addresses.proxy_alarm import proxy_alarm
from tidegate.gate import Call, Source
from tidegate.gate.proxies import Proxies
from tidegate.runtime.setup_faults import fault_listeners

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PROXY = "10.0.0.1"
EDGE, FRONT_END = "172.70.1.1", "35.191.3.4"
XFF = "X-Forwarded-For"


def seen(site, peer, headers, port=None, **options):
    found = []
    app = site(None, lambda carrier: found.append(client_ip(carrier)), **options)
    app.get(peer=peer, headers=headers, **({} if port is None else {"port": port}))
    return found[0]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("192.0.2.1:51234", "192.0.2.1"),
        ("[2001:DB8:0:1ff::1]:443", "2001:db8:0:100::/56"),
        ("fe80::1%eth0", "fe80::/56"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("64:ff9b::c000:201", "192.0.2.1"),
        ("2002:c000:201::1", "192.0.2.1"),
        ("::1", "::1"),
        *[(junk, "unknown") for junk in ("", "_hidden", "1.2.3", "01.2.3.4", "[::1", "a\0b", "é")],
    ],
)
def test_spellings_of_an_address(text, key):
    assert address_key(text) == address_key(key) == key


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("192.0.2.1/32", ["192.0.2.1"]),
        ("::ffff:192.0.2.1/128", ["192.0.2.1"]),
        ("2001:db8::1/128", ["2001:db8::/56", "2001:db8::/64"]),
        (" 2001:DB8::/64", ["2001:db8::/64"]),
        ("unknown", ["unknown"]),
        *[(wide, []) for wide in ("192.0.2.0/24", "2001:db8::/32", "2002:c000::/32", "::/0")],
        *[(junk, []) for junk in ("192.0.2.1/", "192.0.2.1/x", "192.0.2.1/56", "192.0.2.1/128")],
    ],
)
def test_a_typed_address_is_one_client(text, keys):
    assert typed_keys(text, [56, 64]) == keys


def test_forwarding_headers_are_ignored_until_a_proxy_is_declared(site):
    app = site("2/minute")
    assert [app.get(headers={XFF: f"192.0.2.{n}"}).status for n in range(3)] == [200, 200, 429]


@pytest.mark.parametrize(
    ("trusted", "peer", "lines", "client"),
    [
        (["10.0.0.0/8"], PROXY, ["6.6.6.6, 192.0.2.1, 10.0.0.2"], "192.0.2.1"),
        (["10.0.0.0/8"], PROXY, ["6.6.6.6", "192.0.2.1:5001", "10.0.0.2"], "192.0.2.1"),
        (["10.0.0.0/8"], "::ffff:10.0.0.1", ["[2001:db8::1]:443"], "2001:db8::/56"),
        (["10.0.0.0/8"], CLIENT, ["6.6.6.6"], CLIENT),
        (["10.0.0.0/8"], PROXY, [], PROXY),
        (["10.0.0.0/8"], PROXY, ["10.0.0.3, 10.0.0.2"], "10.0.0.3"),
        (["10.0.0.0/8"], PROXY, ["6.6.6.6, junk"], "unknown"),
        (["10.0.0.0/8"], PROXY, ["6.6.6.6," + "10.0.0.2," * 40 + PROXY], "unknown"),
        (["10.0.0.0/8"], PROXY, ["x" * 1_000_000 + ", 192.0.2.1"], "192.0.2.1"),
        (["10.0.0.0/8"], None, ["192.0.2.1"], "unknown"),
        (["::ffff:10.0.0.0/104"], PROXY, ["192.0.2.1"], "192.0.2.1"),
        ("private, Loopback", "::1", ["192.0.2.1, fd00::1"], "192.0.2.1"),
        (["unix"], None, ["192.0.2.1"], "192.0.2.1"),
        (["unix"], None, ["6.6.6.6, "], "unknown"),
        (["unix"], "unknown", ["6.6.6.6"], "unknown"),
        (2, CLIENT, ["6.6.6.6, 192.0.2.1, 203.0.113.9"], "192.0.2.1"),
        (2, None, ["192.0.2.1"], "192.0.2.1"),
        (1, CLIENT, [], CLIENT),
        ("cloudflare", EDGE, ["6.6.6.6, 192.0.2.1"], "192.0.2.1"),
        ("cloudflare", "2606:4700::1", ["6.6.6.6, 2a06:98c0:3600::103"], "2a06:98c0:3600::/56"),
        ("cloudflare", CLIENT, ["6.6.6.6"], CLIENT),
        ("google", FRONT_END, ["6.6.6.6,192.0.2.1,34.120.0.9"], "192.0.2.1"),
        ("google, private", PROXY, [f"6.6.6.6,192.0.2.1,34.120.0.9, {FRONT_END}"], "192.0.2.1"),
        ("google, cloudflare", FRONT_END, [f"192.0.2.1,{EDGE},34.120.0.9"], "192.0.2.1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_client_behind_proxies(site, trusted, peer, lines, client):
    assert seen(site, peer, [(XFF, line) for line in lines], trusted_proxies=trusted) == client


@pytest.mark.parametrize(
    ("value", "client"),
    [
        ('for=192.0.2.1;proto=https, For="[2001:db8::1]:443", for=10.0.0.2', "2001:db8::/56"),
        ('for="6.6.6.6, for=192.0.2.1', "192.0.2.1"),
        ('for=192.0.2.1;host="x,for=6.6.6.6;a="', "192.0.2.1"),
        ('by=x; for="192.0.2.1:_port"', "192.0.2.1"),
        ("for=6.6.6.6, for=_hidden", "unknown"),
        ("for=6.6.6.6, proto=https", "unknown"),
        ("for=192.0.2.1;for=6.6.6.6", "unknown"),
    ],
)
def test_forwarded(site, value, client):
    headers = {"Forwarded": value, XFF: "6.6.6.6"}
    assert seen(site, PROXY, headers, trusted_proxies="private", proxy_header="Forwarded") == client


def test_only_the_named_header_is_read(site):
    options = {"trusted_proxies": [PROXY], "proxy_header": "CF-Connecting-IP"}
    assert seen(site, PROXY, {"CF-Connecting-IP": "192.0.2.1"}, **options) == "192.0.2.1"
    assert seen(site, PROXY, {XFF: "6.6.6.6"}, **options) == PROXY
    assert seen(site, CLIENT, {"CF-Connecting-IP": "6.6.6.6"}, **options) == CLIENT


def asgi_site(*args, **options):
    return Site("asgi", *args, **options)


def test_an_underscored_header_is_another_header():
    lines = [(XFF, "192.0.2.1"), ("X_Forwarded_For", "6.6.6.6")]
    assert seen(asgi_site, PROXY, lines, trusted_proxies=[PROXY]) == "192.0.2.1"


def under_uvicorn(peer, chain, allowed_ips, reached, **options):
    """Return the client that an app sees behind uvicorn's own reading of the header, or 403."""
    found = []
    site = asgi_site(None, lambda scope: found.append(client_ip(scope)), **options)
    site.app = ProxyHeadersMiddleware(site.app, allowed_ips)
    headers = {XFF.lower(): chain, "x-real-ip": "192.0.2.9"}
    status = site.get(peer=peer, port=77, headers=headers, server=(reached, 80)).status
    return found[0] if found else status


@pytest.mark.parametrize("allowed_ips", ["127.0.0.1", "*", ""])
@pytest.mark.parametrize("port", ["", ":77", ":0", ": 5"])
@pytest.mark.parametrize(
    ("options", "chain", "client"),
    [
        ({}, "6.6.6.6{}", "127.0.0.1"),
        ({"trusted_proxies": 0}, "6.6.6.6{}", "127.0.0.1"),
        ({"trusted_proxies": "loopback"}, "6.6.6.6{}, 192.0.2.1", "192.0.2.1"),
        ({"trusted_proxies": ["loopback", PROXY]}, f"6.6.6.6{{}}, 192.0.2.1, {PROXY}", "192.0.2.1"),
        ({"trusted_proxies": 2}, f"6.6.6.6{{}}, 192.0.2.1, {PROXY}", "192.0.2.1"),
        ({"trusted_proxies": "loopback", "proxy_header": "X-Real-IP"}, "6.6.6.6{}", "192.0.2.9"),
    ],
)
def test_what_uvicorn_makes_of_the_header_changes_nothing(
    options, chain, client, port, allowed_ips
):
    found = under_uvicorn("127.0.0.1", chain.format(port), allowed_ips, "127.0.0.1", **options)
    assert found == client


@pytest.mark.parametrize(
    ("trusted", "peer", "chain", "allowed_ips", "client"),
    [
        (None, PROXY, "6.6.6.6", "*", "unknown"),
        ("private", PROXY, "6.6.6.6, 192.0.2.1", "*", "192.0.2.1"),
        ("private", PROXY, "192.0.2.1:5001", "private", "192.0.2.1"),
        ("loopback", PROXY, "6.6.6.6", "*", "unknown"),
        # A client with no proxy names its own address and port, to pass for a replaced peer.
        ("private", CLIENT, f"{CLIENT}, 6.6.6.6", "127.0.0.1", CLIENT),
        ("private", CLIENT, f"{CLIENT}:77, 6.6.6.6", "127.0.0.1", 403),
        (0, CLIENT, "6.6.6.6:5", "*", 403),
    ],
)
def test_a_peer_on_another_host_that_uvicorn_may_have_replaced(
    trusted, peer, chain, allowed_ips, client
):
    allowed_ips = allowed_ips.replace("private", PROXY)
    assert under_uvicorn(peer, chain, allowed_ips, "10.9.9.9", trusted_proxies=trusted) == client


def test_allowing_an_undeclared_proxy_exempts_nobody_behind_it(site):
    app = site("1/minute", allow="127.0.0.0/8")
    assert app.statuses(2, peer="127.0.0.1") == [200, 200]
    assert app.statuses(2, peer="127.0.0.1", headers={XFF: "192.0.2.1"}) == [200, 429]


def test_ipv6_is_grouped(site):
    peers = ["2001:db8:0:1::1", "2001:db8:0:2::1"]
    for options, second in (({}, 429), ({"ipv6_prefix": 64}, 200)):
        app = site("1/minute", **options)
        assert [app.get(peer=peer).status for peer in peers] == [200, second]


def test_allow_and_deny(site):
    app = site(
        "0/minute", allow=["192.0.2.0/24", "2001:db8::1"], deny="192.0.2.66", trusted_proxies=1
    )
    clients = ["192.0.2.1", "::ffff:192.0.2.66", "2001:db8::1", "2001:db8::2", "junk"]
    replies = [app.get(headers={XFF: client}) for client in clients]
    assert [reply.status for reply in replies] == [200, 403, 200, 429, 429]
    assert "retry-after" not in replies[1].headers
    assert app.handled == 2


@pytest.mark.parametrize(("peer", "fix"), [(PROXY, PROXY), (None, "unix")])
def test_an_undeclared_proxy_is_logged_once_with_the_fix(site, caplog, peer, fix):
    app = site("9/minute")
    app.get(peer=peer)
    app.get(peer=CLIENT, headers={XFF: "192.0.2.1"})
    assert not caplog.records
    app.statuses(3, peer=peer, headers={XFF: "192.0.2.1"})
    assert [f'trusted_proxies="{fix}"' in line for line in caplog.messages] == [True]


def test_client_ip_takes_any_request_with_no_middleware():
    import starlette.requests
    import werkzeug

    scope, environ = http_scope(headers={XFF: "6.6.6.6"}), environ_for()
    requests = [scope, environ, starlette.requests.Request(scope), werkzeug.Request(environ)]
    assert [client_ip(request) for request in requests] == [CLIENT] * 4
    with pytest.raises(TypeError, match="expected a web framework's request"):
        client_ip("192.0.2.1")


@SEEDED
@given(st.text(' ,;="\\[]:.0123456789for_%\0é'), st.ip_addresses(v=4))
def test_nothing_that_a_client_writes_changes_what_its_proxy_appends(junk, address):
    for name, entry in (("x-forwarded-for", "{}"), ("forwarded", 'for="{}:80";proto=http')):
        proxies = Proxies("unix", name)
        request = Call("GET", "/", "", {name: f"{junk}, {entry.format(address)}"})
        assert proxies.client(Source(), request).key == str(address)
        alone = proxies.client(Source(), Call("GET", "/", "", {name: junk})).key
        assert address_key(alone) == alone


@SEEDED
@given(st.ip_addresses(v=4), st.integers(0, 32), st.integers(0, 31))
def test_networks_agree_with_the_standard_library(address, prefix, bit):
    network = ip_network((address, prefix), strict=False)
    neighbour = ip_address(int(address) ^ 1 << bit)
    assert (str(neighbour) in Networks(network, "allow")) == (neighbour in network)


@SEEDED
@given(
    st.lists(st.tuples(st.integers(0, 2**16 - 1), st.integers(0, 16)), max_size=8),
    st.integers(0, 2**16 - 1),
    st.sampled_from([("198.18.0.0", 16, 0), ("2001:db8::", 112, 0), ("2001:db8::", 60, 52)]),
)
def test_overlapping_networks_agree_with_the_standard_library(entries, probe, place):
    base, prefix, shift = ip_address(place[0]), *place[1:]
    networks = [ip_network((base + (n << shift), prefix + bits), False) for n, bits in entries]
    address = base + (probe << shift)
    expected = any(address in network for network in networks)
    assert (str(address) in Networks(networks, "deny")) == expected


@pytest.mark.parametrize(
    ("value", "client"),
    [
        ("2001:db8:2::1:52384", "2001:db8:2::/56"),
        ("2001:db8:2:0:0:0:0:1:443", "2001:db8:2::/56"),
        ("192.0.2.1:443", "192.0.2.1"),
    ],
)
def test_cloudfront_viewer_address(site, value, client):
    header = "CloudFront-Viewer-Address"
    assert seen(site, PROXY, {header: value}, trusted_proxies=1, proxy_header=header) == client


def test_the_environment_declares_proxies_unless_the_code_does(site, monkeypatch):
    monkeypatch.setenv("TIDEGATE_TRUSTED_PROXIES", "cloudflare, 10.0.0.0/8")
    headers = {XFF: f"192.0.2.1, {EDGE}"}
    assert seen(site, PROXY, headers) == "192.0.2.1"
    assert client_ip(environ_for(peer=PROXY, headers=headers)) == "192.0.2.1"
    assert seen(site, PROXY, headers, trusted_proxies=0) == PROXY
    monkeypatch.setenv("TIDEGATE_TRUSTED_PROXIES", "nginx")
    with pytest.raises(ConfigError, match="TIDEGATE_TRUSTED_PROXIES cannot hold 'nginx'"):
        site("1/minute")


@pytest.fixture
def errors(caplog):
    proxy_alarm.quiet_until = 0.0
    proxy_alarm.advice.clear()
    return lambda: [each.message for each in caplog.records if each.levelname == "ERROR"]


@pytest.mark.parametrize(
    ("trusted", "peer", "chain", "fix"),
    [
        (None, "127.0.0.1", None, "TIDEGATE_TRUSTED_PROXIES=loopback"),
        (None, None, None, 'trusted_proxies="unix"'),
        (None, PROXY, CLIENT, f'trusted_proxies="{PROXY}"'),
        (None, "100.64.3.3", CLIENT, 'trusted_proxies="100.64.0.0/10"'),
        (None, EDGE, CLIENT, 'trusted_proxies="cloudflare"'),
        (None, FRONT_END, CLIENT, 'trusted_proxies="google"'),
        ("loopback", "::1", None, "proxy_set_header X-Forwarded-For"),
        ("loopback", "::1", f"{CLIENT}, {EDGE}", 'trusted_proxies="loopback,cloudflare"'),
        (1, CLIENT, f"192.0.2.1, {PROXY}", "trusted_proxies=2"),
        (None, CLIENT, "192.0.2.1", None),
        ("loopback", "::1", PROXY, None),
        (0, PROXY, None, None),
    ],
)
def test_refusing_a_likely_proxy_is_an_error_with_the_fix(site, errors, trusted, peer, chain, fix):
    app, faults = site("1/minute", trusted_proxies=trusted), []
    request = {"peer": peer, "headers": {XFF: chain} if chain else {}}
    app.get(**request)
    assert not errors()
    fault_listeners.append(faults.append)
    try:
        assert app.statuses(3, **request) == [429] * 3
    finally:
        fault_listeners.remove(faults.append)
    assert [fix in line for line in errors()] == ([True] if fix else [])
    assert len(faults) == (3 if fix else 0)


@pytest.mark.parametrize("layer", ["failures", "per_account"])
def test_so_is_a_guard_that_refuses_one(errors, layer):
    guard = LoginGuard("login", store="memory://", **{layer: "1/hour"})
    guard.reset("alice")
    guard.attempt("alice", EDGE).begin().settle()
    with pytest.raises(RateLimitExceeded):
        guard.attempt("alice", EDGE).begin()
    assert ['trusted_proxies="cloudflare"' in line for line in errors()] == [True]


@pytest.mark.parametrize(
    ("trusted", "peer", "chain", "is_known"),
    [
        (0, PROXY, None, True),
        (1, PROXY, None, False),
        (1, PROXY, "10.1.2.3", True),
        ("loopback", "::1", PROXY, True),
        ("loopback", PROXY, None, True),
        (None, PROXY, None, False),
        ("loopback", "::1", None, False),
        ("loopback", "::1", f"{CLIENT}, {PROXY}", False),
        ("loopback", PROXY, CLIENT, False),
    ],
)
def test_the_settings_can_show_that_a_private_address_is_one_client(
    site, trusted, peer, chain, is_known
):
    found = seen(site, peer, {XFF: chain} if chain else {}, trusted_proxies=trusted)
    assert proxy_alarm.is_client(found) == is_known


def test_an_address_is_no_longer_one_client_once_it_forwards(site):
    for headers, is_known in ({}, True), ({XFF: CLIENT}, False):
        found = seen(site, PROXY, headers, trusted_proxies="loopback")
        assert (found, proxy_alarm.is_client(found)) == (PROXY, is_known)
