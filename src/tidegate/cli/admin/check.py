"""`tidegate check`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from tidegate.addresses.parsing import parse_address
from tidegate.cli import options
from tidegate.cli.admin.catalog import Catalog, Limit, live_store
from tidegate.cli.output import Listing, answer
from tidegate.cli.policies import path_of
from tidegate.controls.heartbeat import ANY_NAME, clashes
from tidegate.core.outline import BY_FUNCTION
from tidegate.core.plans import AUTO, LOGIN
from tidegate.errors import ConfigError
from tidegate.gate import Call, Gate, Source, Ticket
from tidegate.gate.keys import NetworkKey
from tidegate.rates.parsing import DEFAULT_ALGORITHM
from tidegate.stores.base import Store
from tidegate.stores.local.directory import DATA_FILE
from tidegate.stores.local.store import LocalStore

_REACHABLE = "reachable"


@click.command()
@click.argument("file", metavar="[POLICY]", required=False)
@click.option("--request", metavar="'[METHOD] PATH'", help="List the rules that cover a request.")
@click.option("--address", metavar="IP", default="192.0.2.1", help="The peer of that request.")
@click.option(
    "--header", "-H", "headers", metavar="'NAME: VALUE'", multiple=True, help="A header of it."
)
@options.sources
def check(
    file: str | None, request: str | None, address: str, headers: Sequence[str], **sources: Any
) -> None:
    """Validate a policy, reach its store, and list the limits.

    With no policy or app, it lists the limits that workers have used on the store. Nothing is
    charged. The exit status is 1 if anything is wrong or the store does not answer.

    \b
    Examples:
      tidegate check limits.toml
      tidegate check limits.toml --request 'POST /api/orders' --address 203.0.113.7
    """
    if file and sources["policy"]:
        raise click.UsageError(f"two policies were given; for a request, write --request {file!r}")
    catalog = Catalog(sources["store"], file or sources["policy"], sources["app"])
    coverage = None if request is None else _cover(catalog, request, address, headers)
    states = {store: reach(store) for store in catalog.stores}
    stores = [{"store": store.location, "state": state} for store, state in states.items()]
    if by_workers := not catalog.has_code and stores[0]["state"].startswith(_REACHABLE):
        catalog.check_secret(catalog.stores[0])
    is_known = catalog.has_code or by_workers
    found = [each for each in catalog.limits if each.outline.name != ANY_NAME] if is_known else []
    limits = list(map(_describe, found))
    cautions = [caution for store in catalog.stores for caution in store.cautions()]
    enabled = all(settings.enabled for settings in catalog.settings)
    headings = ["Name", "Limit", "Key", "Covers", "Options", *(["Store"] if stores[1:] else [])]
    rows = [tuple(limit.values())[: len(headings)] for limit in limits]
    title = "Valid limits" if catalog.has_code else "Limits that workers have used in 30 days"
    said: list[str | Listing] = [] if enabled else ["The rules are off, by enabled = false."]
    said += ["Store: {store} ({state})".format_map(store) for store in stores]
    said += [*(f"Warning: {caution}." for caution in cautions), Listing(title, headings, rows)]
    if coverage:
        rows = [tuple(rule.values()) for rule in coverage["rules"]]
        said += ["{method} {path} from {client}: {verdict}".format_map(coverage)]
        said += [Listing("", ("Rule", "Cost", "Counted by"), rows)]
    document = {"enabled": enabled, "stores": stores, "warnings": cautions, "limits": limits}
    answer({**document, "request": coverage}, *said)


def reach(store: Store) -> str:
    """Say what state `store` is in, or raise what is wrong with it."""
    if not store.shared:
        return "private to each process"
    live = live_store(store)
    if isinstance(live, LocalStore):
        with suppress(PermissionError):  # another user's, as the read below will say
            if not (os.path.exists(live.path) and DATA_FILE in os.listdir(live.path)):
                return "not created yet"
    for clash in clashes(live):
        raise ConfigError(clash)
    return _REACHABLE if live.location == store.location else f"{_REACHABLE} as {live.location}"


def _describe(limit: Limit) -> dict[str, str]:
    outline = limit.outline
    sizes = [f"{option} {rate}" for option, rate in outline.guesses if rate]
    if outline.rate:
        algorithm = "" if outline.algorithm == DEFAULT_ALGORITHM else f" ({outline.algorithm})"
        sizes.append(("by a function" if outline.rate == BY_FUNCTION else outline.rate) + algorithm)
    if outline.slots is not None:
        words = {BY_FUNCTION: "slots by a function", AUTO: "an automatic cap"}
        sizes.append(words.get(str(outline.slots), f"{outline.slots} at once"))
    key, covers = outline.key, outline.covers
    if outline.kind == LOGIN:
        key, covers = "username and address", "logins"
    elif sizes and not key:
        key, covers = "given by the app", "calls in the app"
    fields = outline.name, "; ".join(sizes), key, covers, outline.options, limit.store.location
    return dict(zip(("name", "limit", "key", "covers", "options", "store"), fields, strict=True))


def _cover(catalog: Catalog, line: str, peer: str, header_lines: Sequence[str]) -> dict[str, Any]:
    method, _, target = line.strip().rpartition(" ")
    method, path = method.strip().upper() or "GET", path_of(target)
    if not path.startswith("/") or " " in method:
        raise click.UsageError(f"write --request like 'GET /api/items', not {line!r}")
    if parse_address(peer) is None:
        raise click.UsageError(f"--address {peer!r} is not an IP address")
    if not all(":" in text for text in header_lines):
        raise click.UsageError("write --header like 'X-API-Key: secret'")
    if not catalog.settings:
        raise click.UsageError("--request needs a policy, or an app that has the middleware")
    pairs = (text.split(":", 1) for text in header_lines)
    headers = {name.strip().lower(): value.strip() for name, value in pairs}
    call, source = Call(method, path, peer, headers), Source()
    rules: dict[str, object] = {}  # by name, as finding an app's limits may build them twice
    verdict, client = "no rule covers it", peer
    for settings in catalog.settings:
        Gate(source, settings).meet(call, ticket := Ticket())
        client = ticket.client_ip
        if ticket.client and (ticket.client.denied or ticket.client.allowed):
            verdict = "403, by deny" if ticket.client.denied else "exempt, by allow"
            continue
        for bound, cost in settings.limits.match(method, path).costs:
            key = BY_FUNCTION if "key" in bound.rule.functions else client
            if isinstance(bound.rule.key, NetworkKey) and ticket.client:
                key = bound.rule.key.of(ticket.client.address)
            if bound.header and bound.header.read(source, call):
                key = bound.header.label
            shown_cost = "by a function" if callable(bound.rule.cost) else cost
            rules[bound.rule.name] = {"name": bound.rule.name, "cost": shown_cost, "key": key}
    found = {"method": method, "path": path, "client": client, "rules": [*rules.values()]}
    return {**found, "verdict": "limited" if rules else verdict}
