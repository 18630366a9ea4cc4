"""`tidegate status`, `reset` and `block`."""

from __future__ import annotations

import math

import click

from tidegate.cli import options
from tidegate.cli.admin.catalog import Catalog
from tidegate.cli.admin.live import live_store
from tidegate.cli.admin.targets import Finding, Logins, Target
from tidegate.cli.output import Listing, say, show_json, show_listings
from tidegate.cli.wording import span
from tidegate.core.addresses import UNKNOWN, address_key
from tidegate.core.rates import parse_duration
from tidegate.errors import ConfigError

_TOGETHER = 1.0

_address = click.option(
    "--address", metavar="IP", help="For a login guard: the user at this address only."
)


@click.command()
@click.argument("name")
@click.argument("key")
@_address
@options.sources
@options.as_json
def status(name: str, key: str, address: str | None, as_json: bool, **sources: str | None) -> None:
    """Say whether a client is refused, why, and until when.

    NAME is a rule, a limiter or a login guard. KEY is an address in any spelling, a header's value,
    a username, or whatever key the app uses. Nothing is charged.

    \b
    Examples:
      tidegate status api 203.0.113.7 --policy limits.toml
      tidegate status login alice --app main:app
    """
    catalog = Catalog(**sources)
    _report(catalog, _targets(catalog, name, address), name, key, address, as_json)


@click.command()
@click.argument("name", required=False)
@click.argument("key", required=False)
@_address
@click.option("--all", "everything", is_flag=True, help="Forget every client under every limit.")
@options.sources
@options.as_json
def reset(
    name: str | None,
    key: str | None,
    address: str | None,
    everything: bool,
    as_json: bool,
    **sources: str | None,
) -> None:
    """Forget a client's usage and lift its block.

    NAME and KEY are as for status. --all clears Tidegate's records and no other data in the store.

    \b
    Examples:
      tidegate reset login alice --app main:app
      tidegate reset --all --store redis://cache
    """
    if everything and name is None and address is None:
        return _reset_all(Catalog(**sources), as_json)
    if everything or name is None or key is None:
        raise click.UsageError("give NAME and KEY, or --all alone")
    catalog = Catalog(**sources)
    targets = _targets(catalog, name, address)
    recorded = any(finding.recorded for finding in _findings(targets, key, address))
    for target in targets:
        target.reset(key, address)
    if not as_json:
        say(f"Reset {name} {key}." if recorded else "There was nothing to reset.")
    return _report(catalog, targets, name, key, address, as_json, was_recorded=recorded)


@click.command()
@click.argument("name")
@click.argument("key")
@click.argument("duration", default="1h")
@_address
@options.sources
@options.as_json
def block(
    name: str, key: str, duration: str, address: str | None, as_json: bool, **sources: str | None
) -> None:
    """Refuse a client for a time.

    NAME and KEY are as for status. DURATION is 1h unless given, and a longer block that is running
    stays. reset lifts it.

    \b
    Example:
      tidegate block api 203.0.113.7 15min --policy limits.toml
    """
    parse_duration(duration)
    catalog = Catalog(**sources)
    targets = [target for target in _targets(catalog, name, address) if target.can_block(key)]
    if not targets:
        raise ConfigError(
            f"{name!r} cannot block {key!r}: a concurrency limit blocks nobody, and a login guard "
            "only users; block it under a rate limit"
        )
    for target in targets:
        target.block(key, address, duration)
    _report(catalog, targets, name, key, address, as_json)
    if not (catalog.knows_names or as_json):
        say("", "The name was not checked. --policy or --app would check it.")


def _targets(catalog: Catalog, name: str, address: str | None) -> list[Target]:
    targets = catalog.targets(name)
    if address is None:
        return targets
    if address_key(address) == UNKNOWN and address != UNKNOWN:
        raise ConfigError(f"--address {address!r} is not an IP address")
    if guards := [target for target in targets if isinstance(target, Logins)]:
        return [*guards]
    raise ConfigError(f"--address is for login guards; for {name!r}, give the address as KEY")


def _findings(targets: list[Target], key: str, address: str | None) -> list[Finding]:
    return [finding for target in targets for finding in target.status(key, address)]


def _reset_all(catalog: Catalog, as_json: bool) -> None:
    stores = [live_store(store) for store in catalog.stores()]
    for store in stores:
        store.clear()
        if not as_json:
            say(f"Cleared all of Tidegate's records in {store.location}.")
    if as_json:
        show_json({"cleared": [store.location for store in stores]})


def _report(
    catalog: Catalog,
    targets: list[Target],
    name: str,
    key: str,
    address: str | None,
    as_json: bool,
    was_recorded: bool | None = None,
) -> None:
    """Show the record with the longest wait. A key may have one under each of its spellings.

    `block` writes them all, moments apart, so of those that end together the plainest is shown.
    """
    findings = _findings(targets, key, address)
    longest = max(finding.retry_after for finding in findings)
    found = max(
        (finding for finding in findings if finding.retry_after >= longest - _TOGETHER),
        key=lambda finding: (finding.reason is not None, finding.recorded),
    )
    shadow = all(target.shadow for target in targets)
    location = targets[0].store.location
    if as_json:
        show_json(
            {
                "name": name,
                "key": found.key,
                "store": location,
                "allowed": shadow or found.reason is None,
                "reason": found.reason,
                "retry_after": found.retry_after if found.retry_after < math.inf else None,
                "until": found.until,
                "shadow": shadow,
                "recorded": found.recorded,
                "usage": [usage._asdict() for usage in found.usage],
                **({} if was_recorded is None else {"reset": was_recorded}),
            }
        )
        return
    say(f"{name} {found.key}: {_verdict(found, shadow)}", f"Store: {location}")
    if not (found.recorded or was_recorded):
        doubts = "the key" if catalog.knows_names else "the name, the key"
        say(f"Nothing is recorded. If that is a surprise, check {doubts} and TIDEGATE_SECRET.")
    rows = [
        (what, used, "" if left is None else left, span(whole) if whole else "")
        for what, used, left, whole in found.usage
    ]
    show_listings([Listing("Usage", ("Counted", "Used", "Remaining", "Whole again in"), rows)])


def _verdict(found: Finding, shadow: bool) -> str:
    if found.reason is None:
        return "allowed"
    refused = "allowed in shadow mode, but would be refused" if shadow else "refused"
    when = f"until {found.until} ({span(found.retry_after)} from now)" if found.until else "always"
    return f"{refused} {when}: {found.reason}"
