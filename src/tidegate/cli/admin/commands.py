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
from tidegate.core.addresses import is_network, typed_keys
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
    _report(catalog, _targets(catalog, name, key, address), name, key, address, as_json)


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
    targets = _targets(catalog, name, key, address)
    recorded = any(_is_recorded(target, key, address) for target in targets)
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
    targets = [each for each in _targets(catalog, name, key, address) if each.can_block(key)]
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


def _targets(catalog: Catalog, name: str, key: str, address: str | None) -> list[Target]:
    """Return those of the limits with this name that can take the key."""
    named = catalog.targets(name)
    if address is not None:
        named = [target for target in named if isinstance(target, Logins)]
        if not named:
            raise ConfigError(f"--address is for login guards; for {name!r}, give it as KEY")
        if not (there := [target for target in named if typed_keys(address, target.prefixes)]):
            if is_network(address):
                raise _network_error(catalog, named, name, address)
            raise ConfigError(f"--address {address!r} is not an IP address")
        return there
    targets = [target for target in named if target.takes(key)]
    if is_network(key):
        # An app may count by networks of its own, but only a record shows that it does.
        targets = [t for t in targets if typed_keys(key, t.prefixes) or _is_recorded(t, key, None)]
        if not targets:
            raise _network_error(catalog, named, name, key)
    if not targets:
        raise ConfigError(f"rule {name!r} counts by address, and {key!r} is not one")
    return targets


def _network_error(catalog: Catalog, named: list[Target], name: str, typed: str) -> ConfigError:
    lengths = sorted({prefix for target in named for prefix in target.prefixes})
    hint = "" if catalog.knows_names else ". If you changed ipv6_prefix, give --policy or --app"
    return ConfigError(
        f"{typed!r} is a network, and {name!r} takes one address or an IPv6 "
        f"{' or '.join(f'/{length}' for length in lengths)}. To refuse a network, add it to "
        f"`deny` in the policy or the middleware{hint}"
    )


def _is_recorded(target: Target, key: str, address: str | None) -> bool:
    return any(finding.recorded for finding in target.status(key, address))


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
    findings = [(finding, target) for target in targets for finding in target.status(key, address)]
    certain = [(f, t) for f, t in findings if f.reason and not (f.depends_on_plan or t.shadow)]
    findings = certain or findings
    longest = max(finding.retry_after for finding, _ in findings)
    found, target = max(
        (pair for pair in findings if pair[0].retry_after >= longest - _TOGETHER),
        key=lambda pair: (pair[0].reason is not None, pair[0].recorded),
    )
    shadow, location = target.shadow, target.store.location
    allowed = True if shadow or found.reason is None else None if found.depends_on_plan else False
    if as_json:
        show_json(
            {
                "name": name,
                "key": found.key,
                "store": location,
                "allowed": allowed,
                "depends_on_plan": found.depends_on_plan,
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
        return "allowed so far, but it depends on the plan" if found.depends_on_plan else "allowed"
    refused = "allowed in shadow mode, but would be refused" if shadow else "refused"
    when = f"until {found.until} ({span(found.retry_after)} from now)" if found.until else "always"
    if found.depends_on_plan:
        mode = "allowed in shadow mode; otherwise it " if shadow else ""
        return f"{mode}depends on the plan: {found.reason} {when}, if that still applies"
    return f"{refused} {when}: {found.reason}"
