"""Putting a login guard around a view that someone else wrote."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from inspect import iscoroutinefunction
from typing import Any

from tidegate.core.exceeded import RateLimitExceeded
from tidegate.errors import ConfigError
from tidegate.gate.lookup import client_ip
from tidegate.login import LoginGuard
from tidegate.runtime.log import log

UsernameOption = str | Sequence[str] | Callable[[Any], object]
SucceededOption = int | Callable[[Any], object] | None


SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_MOST_NAMES = 4


class ViewGuard:
    """Counts each call of a view as a failed guess, unless it is shown to have succeeded."""

    def __init__(self, guard: LoginGuard, username: UsernameOption, succeeded: SucceededOption):
        if not isinstance(guard, LoginGuard):
            raise ConfigError(f"guard_view needs a LoginGuard, not {guard!r}")
        self._guard = guard
        self._username = [username] if isinstance(username, str) else username
        if not (callable(username) or (username and isinstance(username, Sequence))):
            raise ConfigError(
                "username must be the name of a field, a list of them, or a function of the "
                f"request, not {username!r}"
            )
        if not (succeeded is None or callable(succeeded) or succeeded in range(200, 400)):
            raise ConfigError(
                "succeeded must be a status such as 302, or a function of the response, "
                f"not {succeeded!r}"
            )
        self._succeeded = succeeded
        self._unproven: set[int] | None = set()
        """The statuses of the failures, until a success shows that it can recognise one."""
        # Its coroutine would pass for a success, or for a new name at each guess.
        for function in filter(iscoroutinefunction, (username, succeeded)):
            raise ConfigError(f"guard_view cannot await {function!r}; write it with a plain def")

    def names(self, request: Any, read_fields: Callable[[], tuple[Any, ...]]) -> list[str] | None:
        """Return every name that the view might read, or None if there are too many.

        `read_fields` returns the body, and then the form and the query.
        """
        if callable(self._username):
            found = [self._username(request)]
        else:
            body, *forms = read_fields()
            found = [
                name for form in forms for field in self._username for name in form.getlist(field)
            ]
            with suppress(ValueError, RecursionError, AttributeError):
                for value in map(json.loads(body).get, self._username):
                    found += value if isinstance(value, list) else [value]
        names = list(dict.fromkeys(str(name) for name in found if name not in (None, "")))
        return (names or [""]) if len(names) <= _MOST_NAMES else None

    def run(
        self,
        request: Any,
        names: list[str],
        view: Callable[[], Any],
        user: Callable[[], object],
        is_no_guess: Callable[[Any], bool] = lambda _: False,
    ) -> Any:
        """Return the view's response. `user` says who is logged in, or None."""
        before = user()
        with self.watching(), ExitStack() as stack:
            attempts = [stack.enter_context(each) for each in self.attempts(request, names)]
            response = view()
            self.judge(attempts, response, user() not in (None, before), is_no_guess(response))
        return response

    def attempts(self, request: Any, names: list[str]) -> list[Any]:
        return [self._guard.attempt(name, client_ip(request)) for name in names]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """With the wrong `succeeded`, right passwords lock a user out just as guesses do."""
        try:
            yield
        except RateLimitExceeded:
            if self._unproven:
                log.warning(
                    "the login guard %r is refusing a user, and this worker has seen no login "
                    "succeed. The view answered with status %s. If that is how it answers a right "
                    "password, give guard_view that status as succeeded=",
                    self._guard.name,
                    " or ".join(map(str, sorted(self._unproven))),
                )
                self._unproven = None
            raise

    def judge(self, attempts: list[Any], response: Any, logged_in: bool, no_guess: bool) -> None:
        succeeded = response.status_code == self._succeeded if self._succeeded else logged_in
        if callable(self._succeeded):
            succeeded = bool(self._succeeded(response))
        if succeeded:
            self._unproven = None
        elif self._unproven is not None and not no_guess:
            self._unproven.add(response.status_code)
        for attempt in attempts:
            # Among several names, a client could hide a victim's beside its own.
            if succeeded and len(attempts) == 1:
                attempt.succeeded()
            elif succeeded or no_guess:
                attempt.cancel()
