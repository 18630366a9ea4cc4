"""The responses that stand in for the app's."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

from tidegate.algorithms.admission import NEVER
from tidegate.controls.denials import DENIAL
from tidegate.core.decision import Decision
from tidegate.core.exceeded import ProviderLimitExceeded, RateLimitExceeded
from tidegate.core.headers import whole_seconds
from tidegate.core.plans import LOGIN
from tidegate.gate.source import Source

HTML = "text/html; charset=utf-8"
JSON = "application/json"
PROBLEM = "application/problem+json"

_PROBLEM_TYPES = "https://iana.org/assignments/http-problem-types#"
_TITLES = {
    403: "Forbidden",
    429: "Too Many Requests",
    499: "Client Closed Request",
    503: "Service Unavailable",
}
_PROBLEMS = {
    429: ("quota-exceeded", "Quota Exceeded"),
    503: ("temporary-reduced-capacity", "Temporary Reduced Capacity"),
}
_UNITS = ((86_400, "day"), (3600, "hour"), (60, "minute"), (1, "second"))
_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<h1>{title}</h1>
{advice}
</html>
"""


class Refusal:
    """A response to send in place of the app's. The ticket's headers go on it too."""

    custom: Any = None
    """A framework's own response from `on_refusal`, to send in place of status and body."""
    cross_origin = for_any_origin = False

    def __init__(
        self,
        status: int,
        message: str,
        decision: Decision | None = None,
        *,
        retry_after: int | None = None,
        quota: bool = False,
    ) -> None:
        self.status = status
        self.message = message
        self.decision = decision
        self.retry_after = retry_after
        """In whole seconds, or None if no wait would help."""
        self.quota = quota
        """Whether the quota headers go with it."""
        self.content_type, self.body = JSON, _error(message)

    @property
    def status_line(self) -> str:
        return f"{self.status} {_TITLES[self.status]}"

    def status_over(self, custom_status: int) -> int:
        """A response is a 200 unless its maker thinks of it, and clients go by the status."""
        return self.status if custom_status == 200 else custom_status

    def suit(self, source: Source, native: Any, always_problem: bool) -> None:
        """Take the form that the client of a request can read."""
        accepted = source.header(native, "accept") or ""
        if always_problem or PROBLEM in accepted:
            self.content_type, self.body = PROBLEM, self._problem()
        # A browser that is loading a page asks for HTML first. Its scripts do not.
        elif accepted.startswith("text/html"):
            self.content_type, self.body = HTML, self._page()
        # The app's own CORS may lie behind the gate. A wildcard opens nothing that needs a cookie.
        self.cross_origin = bool(source.header(native, "origin"))
        self.for_any_origin = self.cross_origin and not source.header(native, "cookie")

    def replace(self, answer: object) -> None:
        """Use what `on_refusal` returned."""
        if isinstance(answer, dict | list):  # no other Mapping: aiohttp's response is one
            self.content_type, self.body = JSON, json.dumps(answer).encode()
        elif isinstance(answer, str | bytes):
            self.content_type = "text/plain; charset=utf-8"
            self.body = answer.encode() if isinstance(answer, str) else answer
        else:
            self.custom = answer
            if hasattr(answer, "status_code"):
                self.custom.status_code = self.status_over(self.custom.status_code)

    def reject_custom(self, wanted: str) -> None:
        """Raise if there is a `custom`, for an adapter that has found no way to send it."""
        if self.custom is not None:
            raise TypeError(
                f"on_refusal returned {self.custom!r}; return a dict, text, {wanted} or None"
            )

    def _problem(self) -> bytes:
        kind, title = _PROBLEMS.get(self.status, ("", _TITLES[self.status]))
        problem: dict[str, object] = {
            "type": _PROBLEM_TYPES + kind if kind else "about:blank",
            "title": title,
            "status": self.status,
            "detail": self.message,
        }
        if self.decision is not None:
            problem["violated-policies"] = [part.name for part in self.decision.parts if not part]
        return json.dumps(problem).encode()

    def _page(self) -> bytes:
        title, advice = _TITLES[self.status].capitalize(), ""
        if self.status == 429 and self.decision is not None:
            title = "Too many login attempts" if self.decision.rate.algorithm == LOGIN else title
        if seconds := self.retry_after:
            length, unit = next(each for each in _UNITS if seconds > 2 * each[0] or each[0] == 1)
            advice = f"<p>Try again in {_count(-(-seconds // length), unit)}.</p>"
        return _PAGE.format(title=title, advice=advice).encode()


def for_decision(decision: Decision, quota: bool) -> Refusal:
    if decision.plan.rates[0].algorithm == DENIAL:
        return Refusal(403, "forbidden")
    seconds = _seconds_to_wait(decision)
    if seconds is None:
        message = "this request costs more than the rate limit ever allows"
        return Refusal(429, message, decision, quota=quota)
    advice = f"retry in {_count(seconds, 'second')}"
    if decision.overloaded:
        status, message, quota = 503, f"the service is overloaded, {advice}", False
    elif decision.unavailable:
        status, message, quota = 503, f"rate limiting is unavailable, {advice}", False
    else:
        status, message = 429, f"rate limit exceeded, {advice}"
    return Refusal(status, message, decision, retry_after=seconds, quota=quota)


def for_error(error: RateLimitExceeded) -> Refusal:
    """Return the answer to a refusal that the app raised."""
    decision = getattr(error, "decision", None)  # one that came through JSON has only its message
    if decision is not None and not isinstance(error, ProviderLimitExceeded):
        return for_decision(decision, False)
    # The app ran out of someone else's allowance, which is no fault or concern of its client.
    seconds = None if decision is None else _seconds_to_wait(decision)
    message = "the service is busy" + (f", retry in {_count(seconds, 'second')}" if seconds else "")
    return Refusal(503, message, retry_after=seconds)


def client_left() -> Refusal:
    return Refusal(499, "the client left while its request waited")


def _seconds_to_wait(decision: Decision) -> int | None:
    wait = decision.outcome.wait
    return None if wait >= NEVER else max(whole_seconds(wait), 1)


def _count(number: int, unit: str) -> str:
    return f"{number} {unit}{'' if number == 1 else 's'}"


@lru_cache(256)
def _error(message: str) -> bytes:
    return json.dumps({"error": message}).encode()
