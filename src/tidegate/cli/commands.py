"""The `tidegate` command."""

from __future__ import annotations

import json
from typing import Any

import click

from tidegate.cli.admin.check import check
from tidegate.cli.admin.denials import deny, undeny
from tidegate.cli.admin.incident import list_in_force, override, stores, top
from tidegate.cli.admin.one_client import block, reset, status, unblock
from tidegate.cli.output import printable
from tidegate.cli.replay.command import replay
from tidegate.cli.serve.command import serve
from tidegate.errors import ConfigError, StoreError
from tidegate.runtime.log import log
from tidegate.runtime.native import COMPILED

_BUILD = "compiled" if COMPILED else "plain Python"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ConfigError, StoreError, ModuleNotFoundError, OSError) as error:
            failure = click.ClickException(printable(error))
        except click.ClickException as error:
            failure = error
        if as_json:
            click.echo(json.dumps({"error": failure.format_message()}))
        raise failure


@click.group(
    cls=_Commands,
    commands=[
        check,
        status,
        reset,
        block,
        unblock,
        top,
        deny,
        undeny,
        override,
        list_in_force,
        stores,
        replay,
        serve,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tidegate", message=f"%(prog)s, version %(version)s ({_BUILD})")
@click.pass_context
def tidegate(context: click.Context) -> None:
    """Choose rate limits, see who is hitting you, and act without a deploy."""
    if context.invoked_subcommand != serve.name:
        # The library's log speaks of live requests and outage policies, which a command has not.
        log.disabled = True
        context.call_on_close(lambda: setattr(log, "disabled", False))
