"""What a Redis URL says. No error here repeats any part of it that could be a password."""

from __future__ import annotations

import re
import ssl
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from redis.asyncio.connection import RedisSSLContext

from tidegate.errors import ConfigError
from tidegate.stores.base import url_options

Address = tuple[str, int]
"""A host and a port, or a socket's path and 0."""
Options = dict[str, Any]
"""Arguments for a redis-py connection."""

# These have the names that redis-py gives them, so that one URL serves both.
_TLS_OPTIONS = {
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_cert_reqs",
    "ssl_check_hostname",
}
_HOST = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]*))(?::([0-9]{1,5}))?")
_ESCAPE = "in a password, write ? as %3F"


@dataclass(frozen=True, repr=False)
class Settings:
    layout: str
    """"sentinel", "cluster", "unix", or empty for one server over TCP."""
    addresses: list[Address]
    service: bytes
    login: Options
    sentinel_login: Options
    prefix: bytes
    tls: ssl.SSLContext | None


def describe(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host and port else f"{host}:{port}" if port else host


def parse_url(url: str) -> Settings:
    scheme, _, rest = url.partition("://")
    protocol, _, layout = scheme.partition("+")
    secure = protocol in ("rediss", "valkeys")
    place, _, query = rest.partition("?")
    if "@" in query:
        raise ConfigError(
            f"a {scheme}:// URL cannot have an @ after its ?; {_ESCAPE}, and in an option, @ as %40"
        )
    known = {"prefix", "db", "username", "password", *(_TLS_OPTIONS if secure else ())}
    if layout == "sentinel":
        known |= {"sentinel_username", "sentinel_password"}
    options = url_options(url, known)
    credentials, _, place = place.rpartition("@")
    user, _, password = map(unquote_to_bytes, _raw(credentials).partition(b":"))
    if user and ":" not in credentials and "password" not in options:
        raise ConfigError(
            f"the {scheme}:// URL has no colon before its @; write :PASSWORD@ or USER:PASSWORD@"
        )

    hosts, _, path = place.partition("/")
    service = ""
    if layout == "unix":
        if hosts or not path:
            raise ConfigError(f"{scheme}:// needs an absolute path: {scheme}:///run/redis.sock")
        addresses, path = [(unquote(place), 0)], ""
    else:
        port = 26379 if layout == "sentinel" else 6379
        addresses = [_address(host, port, scheme) for host in hosts.split(",")]
    if layout == "sentinel":
        service, _, path = path.partition("/")
        if not service:
            raise ConfigError(f"{scheme}:// needs the service's name: {scheme}://host1,host2/NAME")
    if not layout and len(addresses) > 1:
        raise ConfigError(f"{scheme}:// takes one host; use redis+sentinel:// or redis+cluster://")
    db = options.get("db") or path.rstrip("/") or "0"
    if not re.fullmatch("[0-9]{1,9}", db):
        raise ConfigError(f"the database of a {scheme}:// URL must be a number, as in /0")
    if layout == "cluster" and int(db):
        raise ConfigError("a Cluster has only database 0; keep apps apart with ?prefix=")

    def text(option: str, default: bytes = b"") -> bytes:
        return _raw(options[option]) if option in options else default

    return Settings(
        layout,
        addresses,
        unquote_to_bytes(_raw(service)),
        {"username": text("username", user), "password": text("password", password), "db": int(db)},
        {"username": text("sentinel_username"), "password": text("sentinel_password")},
        text("prefix", b"tidegate:"),
        _tls_context(options) if secure else None,
    )


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _address(text: str, default_port: int, scheme: str) -> Address:
    match = _HOST.fullmatch(text.strip())
    if match is None or not 0 < (port := int(match[3] or default_port)) < 65536:
        raise ConfigError(
            f"cannot read a host in the {scheme}:// URL; write host, host:6379 or [::1]:6379"
        )
    return match[1] or match[2] or "localhost", port


def _tls_context(options: dict[str, str]) -> ssl.SSLContext:
    certificates = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    hostname = options.get("ssl_check_hostname", "true").lower()
    if certificates not in ("required", "none") or hostname not in ("true", "false"):
        raise ConfigError("ssl_cert_reqs is required or none; ssl_check_hostname is true or false")
    try:
        return RedisSSLContext(
            keyfile=options.get("ssl_keyfile"),
            certfile=options.get("ssl_certfile"),
            ca_certs=options.get("ssl_ca_certs"),
            cert_reqs=certificates,
            check_hostname=hostname == "true",
            password="",  # or OpenSSL would ask the terminal for an encrypted key's
        ).get()
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(
            f"cannot load ssl_ca_certs, ssl_certfile or ssl_keyfile as PEM files: {error}"
        ) from None
