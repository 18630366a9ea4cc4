"""What pacing needs from an HTTP library, and the options that every paced client takes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Protocol, TypedDict

from tidegate.clients.advice import Classify
from tidegate.clients.fields import Fields, Text
from tidegate.clients.tokens import Usage, UsageReader
from tidegate.rates.parsing import Duration
from tidegate.runtime.io import IO
from tidegate.stores.base import Store

LONGEST_ERROR = 65_536
"""The most bytes of a response that are read before the caller asks for them."""


class PacingOptions(TypedDict, total=False):
    key: str | Callable[[Any], str] | None
    cost: int | Callable[[Any], int]
    credential: Callable[[Any], str | None] | None
    concurrency: int | None
    tokens: str | None
    estimate: Callable[[Any], int] | None
    usage: Usage | None
    classify: Classify | None
    max_wait: Duration | None
    priority: int | Callable[[Any], int]
    tenant: str | Callable[[Any], str | None] | None
    max_pause: Duration
    retries: int
    retry_methods: Collection[str]
    name: str | None
    store: str | Store | None
    on_outage: str | None


class Library(Protocol):
    timeouts: tuple[type[Exception], ...]
    """The errors of a send that stopped waiting for an answer."""

    def address(self, request: Any) -> tuple[Text, Text, Fields]:
        """Return the request's `host:port`, its path with any query, and its headers."""

    def contents(self, request: Any) -> tuple[str, str, bytes | None]:
        """Return the request's method, its path, and its body unless sending uses that up."""

    def answer(self, response: Any) -> tuple[int, Fields]:
        """Return the response's status and its headers."""

    async def peek(self, io: IO, response: Any) -> bytes:
        """Return the decoded body, or about LONGEST_ERROR of it at most, and leave it unread."""

    async def tap(self, response: Any, reader: UsageReader) -> None:
        """Show `reader` the body as the caller reads it."""

    def on_close(self, response: Any, callback: Callable[[], object]) -> None:
        """Call back once the body is read or closed. Keep `callback` out of reference cycles."""

    async def discard(self, io: IO, response: Any) -> None:
        """Let go of a response that the caller will not see."""

    def forbid_retry(self, response: Any) -> None:
        """Tell an SDK that it is no use to send this request again."""
        return  # only httpx has SDKs that listen
