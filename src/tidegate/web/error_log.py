"""Keeping refusals from being reported as crashes, in an app that our middleware wraps."""

from __future__ import annotations

import sys
from collections import defaultdict
from importlib import import_module
from typing import Any

from tidegate.core.exceeded import RateLimitExceeded
from tidegate.gate.lookup import ticket_of


def keep_from_error_log(app: Any) -> None:
    """Flask or Quart would make a 500 of each RateLimitExceeded, and report it as a crash."""
    app = getattr(app, "__self__", app)
    if not isinstance(handlers := getattr(app, "error_handler_spec", None), defaultdict):
        return
    if hasattr(app, "asgi_app"):
        handlers[None][None].setdefault(RateLimitExceeded, _leave_to_middleware)
    else:
        import_module("tidegate.web.flask.serving").answer_refusals(app)


def _leave_to_middleware(error: RateLimitExceeded) -> tuple[str, int]:
    quart = sys.modules["quart"]
    if ticket := ticket_of(quart.request if quart.has_request_context() else quart.websocket):
        ticket.overruling = error
    return "", 429
