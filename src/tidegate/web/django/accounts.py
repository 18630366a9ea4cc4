"""Finding the account that a name reaches, so that all of its names share one count."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asgiref.sync import sync_to_async
from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core import exceptions
from django.db import Error as DatabaseError

from tidegate.login import Attempt, LoginGuard

_SHARED = "shared by several accounts: "
_BY_USERNAME_ONLY = {
    "tidegate.web.django.LoginGuardBackend",
    "django.contrib.auth.backends.ModelBackend",
    "django.contrib.auth.backends.AllowAllUsersModelBackend",
}
# A name that the database cannot look up reaches no account.
_NOT_FOUND = (
    exceptions.ObjectDoesNotExist,
    exceptions.MultipleObjectsReturned,
    exceptions.ValidationError,
    exceptions.ImproperlyConfigured,
    exceptions.SynchronousOnlyOperation,
    DatabaseError,
    ValueError,
)


class AccountFinder:
    """A guard's `account`, which may use the ORM whichever way the request is served."""

    def __init__(self, find: Callable[[str], Any] | None) -> None:
        self._find = find or _account_of

    def __call__(self, name: str) -> Any:
        return self._find(name)

    async def acall(self, name: str) -> Any:
        return await sync_to_async(self._find)(name)


def conclude(guard: LoginGuard, attempt: Attempt, user: Any) -> bool:
    """End an attempt that `user` passed. Returns whether it was counted under that user's name."""
    username, counted = str(user.get_username()), guard.normalize(attempt.account)
    # If the count is another user's too, a login to one's own account must not clear it.
    is_shared = attempt.account.startswith(_SHARED)
    if not is_shared and (attempt.guesses > 1 or username != counted):
        is_shared = has_namesake(guard, counted, username)
    if is_shared:
        attempt.cancel()
    else:
        attempt.succeeded()
    return guard.normalize(username) == counted


def has_namesake(guard: LoginGuard, counted: str, username: str) -> bool:
    """Return whether guesses at another user than `username` count under the name `counted`."""
    like = _usernames(**{f"{get_user_model().USERNAME_FIELD}__iexact": counted})
    return counted in map(guard.normalize, set(like) - {username})


def _account_of(name: str) -> str | None:
    model, found = get_user_model(), set[str]()
    with suppress(*_NOT_FOUND):
        found.add(str(model._default_manager.get_by_natural_key(name).get_username()))
    if "@" in name and not _BY_USERNAME_ONLY.issuperset(settings.AUTHENTICATION_BACKENDS):
        found.update(_owners_of_email(model, name))
    if len({username.lower() for username in found}) > 1:
        return _SHARED + name.lower()
    return min(found, default=None)


def _owners_of_email(model: Any, email: str) -> list[str]:
    if apps.is_installed("allauth.account"):
        # Anyone can add an address, so whoever has verified it comes first, as in allauth.
        listed = apps.get_model("account", "EmailAddress").objects.filter(email=email.lower())
        for addresses in listed.filter(verified=True), listed:
            if owners := _usernames(pk__in=addresses.values("user_id")):
                return owners
    with suppress(exceptions.FieldError):
        return _usernames(**{f"{model.get_email_field_name()}__iexact": email})
    return []


def _usernames(**lookup: object) -> list[str]:
    model = get_user_model()
    with suppress(*_NOT_FOUND):
        found = model._default_manager.filter(**lookup)
        return list(map(str, found.values_list(model.USERNAME_FIELD, flat=True)[:10]))
    return []
