"""Limits on password guesses."""

from tidegate.core.login.attempt import Attempt
from tidegate.core.login.guard import LoginGuard
from tidegate.core.login.identity import normalize_username
from tidegate.core.login.status import LoginStatus

__all__ = ["Attempt", "LoginGuard", "LoginStatus", "normalize_username"]
