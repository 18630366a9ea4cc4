"""The login guard as an authentication backend, and around a view."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from inspect import signature
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.conf import settings
from django.contrib import auth
from django.core.exceptions import BadRequest, PermissionDenied
from django.db import transaction
from django.db.models.signals import post_save
from django.views.decorators.debug import sensitive_variables

from tidegate.core.exceeded import RateLimitExceeded
from tidegate.errors import StoreError
from tidegate.gate.lookup import ticket_of
from tidegate.gate.ticket import Ticket
from tidegate.login import Attempt, LoginGuard
from tidegate.runtime.log import log
from tidegate.web.django import accounts, conf
from tidegate.web.django.decorator import served
from tidegate.web.django.serving import current_ticket
from tidegate.web.logins import SAFE_METHODS, SucceededOption, UsernameOption, ViewGuard

_VERIFIED_BY = "_tidegate_verified_by"


class LoginGuardBackend:
    """Goes first in AUTHENTICATION_BACKENDS, and runs the others inside one guarded attempt.

    Django signals failures but not successes, so only their caller can know how an attempt ends.
    """

    guards_logins = True

    def authenticate(self, request: Any = None, **credentials: Any) -> Any:
        if (username := _username(credentials)) is None:
            return None
        guard = conf.login_guard()
        with _refusal_kept(request) as address, guard.attempt(username, address) as attempt:
            for path, backend in _accepting(credentials):
                if (user := backend.authenticate(request, **credentials)) is not None:
                    return _verified(user, path, attempt, address)
        # Otherwise Django would go on to ask the other backends, with no guard.
        raise PermissionDenied

    async def aauthenticate(self, request: Any = None, **credentials: Any) -> Any:
        if (username := _username(credentials)) is None:
            return None
        with _refusal_kept(request) as address:
            async with conf.login_guard().attempt(username, address) as attempt:
                for path, backend in _accepting(credentials):
                    verify = getattr(backend, "aauthenticate", sync_to_async(backend.authenticate))
                    if (user := await verify(request, **credentials)) is not None:
                        return await sync_to_async(_verified)(user, path, attempt, address)
        raise PermissionDenied

    # Keeps passwords out of Django's error reports.
    authenticate = sensitive_variables("credentials")(authenticate)
    aauthenticate = sensitive_variables("credentials")(aauthenticate)

    def get_user(self, user_id: Any) -> Any:
        """Serve sessions that name this backend, as those of `force_login` do."""
        users = (
            backend.get_user(user_id) for _, backend in _others() if hasattr(backend, "get_user")
        )
        return next((user for user in users if user is not None), None)

    async def aget_user(self, user_id: Any) -> Any:
        return await sync_to_async(self.get_user)(user_id)


def guard_view(
    view: Callable[..., Any],
    guard: LoginGuard,
    *,
    username: UsernameOption,
    succeeded: SucceededOption = None,
) -> Callable[..., Any]:
    """Guard a view that checks a secret without `authenticate()`, such as a second factor."""
    view_guard = ViewGuard(guard, username, succeeded)
    blocking_view = async_to_sync(view) if iscoroutinefunction(view) else view

    def guarded(request: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(blocking_view, request, *args, **kwargs)
        if request.method in SAFE_METHODS or not conf.current().enabled:
            return call()

        def user() -> object:
            return getattr(request, "session", {}).get(auth.SESSION_KEY)

        names = view_guard.names(request, lambda: (request.body, request.POST, request.GET))
        if names is None:
            raise BadRequest("The request names too many users.")
        return view_guard.run(request, names, call, user)

    # The view's marks, such as csrf_exempt, carry over, but not the mark of an async view.
    marks = getattr(view, "__dict__", {}).items()
    vars(guarded).update(mark for mark in marks if "coroutine" not in mark[0])
    return served(update_wrapper(guarded, view, updated=()))  # type: ignore[no-any-return]


def _others() -> Iterator[tuple[str, Any]]:
    for path in settings.AUTHENTICATION_BACKENDS:
        backend = auth.load_backend(path)
        if not isinstance(backend, LoginGuardBackend):
            yield path, backend


def _accepting(credentials: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for path, backend in _others():
        try:
            signature(backend.authenticate).bind(None, **dict.fromkeys(credentials))
        except TypeError:
            continue
        yield path, backend


@contextmanager
def _refusal_kept(request: Any) -> Iterator[str | None]:
    """Yield the client's address. A refusal is left for the middleware, and not raised."""
    ticket = current_ticket.get()
    if hasattr(request, "META"):
        # Some callers of `authenticate` pass a copy of the request, so the middleware knows best.
        ticket = ticket or ticket_of(request) or Ticket()
        if ticket.client is None:
            conf.gate().meet(request, ticket)
    try:
        yield ticket.client.address if ticket and ticket.client else None
    except RateLimitExceeded as error:
        if ticket is not None:
            ticket.overruling = error


def _verified(user: Any, path: str, attempt: Attempt, address: str | None) -> Any:
    guard = conf.login_guard()
    if not accounts.conclude(guard, attempt, user):
        # Some backend knows the user by a name that we could not look up. A block still holds.
        with guard.attempt(str(user.get_username()), address) as own:
            accounts.conclude(guard, own, user)
    setattr(user, _VERIFIED_BY, path)
    return user


def _username(credentials: dict[str, Any]) -> str | None:
    """Return the name to guard, or None if there is none, as with a bare token."""
    if not conf.current().enabled:
        return None
    for field in ("username", auth.get_user_model().USERNAME_FIELD, "email"):
        if credentials.get(field) is not None:
            return str(credentials[field])
    if "password" not in credentials:
        return None
    others = (value for name, value in credentials.items() if name != "password")
    return str(next((value for value in others if isinstance(value, str | int)), ""))


def _note_new_password(instance: Any, created: bool, using: str, **_: Any) -> None:
    """Django has no signal for a reset, but a user holds the new password while it is saved."""
    if not created and getattr(instance, "_password", None) is not None and is_guarded():
        transaction.on_commit(partial(_forgive, str(instance.get_username())), using)


def _forgive(username: str) -> None:
    """Guesses at an old password tell nothing of the new one. A block by staff stays."""
    guard = conf.login_guard()
    try:
        is_locked_out = guard.status(username).layer not in (None, "user")
        # A backend that ignores case may have tried those guesses on a namesake too.
        if is_locked_out and not accounts.has_namesake(guard, guard.normalize(username), username):
            guard.reset(username)
    except StoreError as error:
        log.warning("a user with a new password may still be locked out: %s", error)


def is_guarded() -> bool:
    first = settings.AUTHENTICATION_BACKENDS[:1]
    is_first = any(isinstance(auth.load_backend(path), LoginGuardBackend) for path in first)
    return is_first and conf.current().enabled


def _name_the_real_backend(request: Any, user: Any, **_: Any) -> None:
    """Django credits a login to this backend. The session should name the one that did the work."""
    path = getattr(user, _VERIFIED_BY, None)
    credited = getattr(request, "session", {}).get(auth.BACKEND_SESSION_KEY)
    if path and credited and isinstance(auth.load_backend(credited), LoginGuardBackend):
        request.session[auth.BACKEND_SESSION_KEY] = user.backend = path


auth.signals.user_logged_in.connect(_name_the_real_backend)
post_save.connect(_note_new_password)
