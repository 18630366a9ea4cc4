"""The exceptions Tidegate raises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidegate.core.decision import Decision


class ConfigError(ValueError):
    """A setting is wrong. The message names the cause and the fix."""


class StoreError(Exception):
    """The store could not be used."""


class StoreBusyError(StoreError):
    """The store answers, but could not settle a change in time. This is not an outage."""


class NewerFormatError(StoreError):
    """A record was written by a later release, so it is left alone."""


class RateLimitExceeded(Exception):  # noqa: N818
    """A refusal, in a place where there is no value to return it in."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        name, wait = self.decision.name, self.decision.retry_after
        if wait == float("inf"):
            return f"rate limit {name!r} can never admit this cost"
        return f"rate limit {name!r} exceeded, retry in {wait:.3f} seconds"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import of an optional library into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"no module named {error.name!r}: install Tidegate with its {extra!r} extra, "
            f"tidegate[{extra}]",
            name=error.name,
        ) from error
