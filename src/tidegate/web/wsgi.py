"""Rate limiting for any WSGI app."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tidegate.gate.gate import Gate
from tidegate.gate.protocols import WSGI
from tidegate.gate.rules import Rules
from tidegate.gate.settings import Options, Settings
from tidegate.gate.source import KEY
from tidegate.web.apps import owner_of
from tidegate.web.error_log import keep_from_error_log
from tidegate.web.wsgi_exchange import WSGIExchange, admit


class RateLimitMiddleware:
    """Decides on each request before `app` sees it."""

    def __init__(
        self, app: WSGIApplication, rules: Rules | None = None, **options: Unpack[Options]
    ) -> None:
        self.app = app
        self.settings = Settings(rules, **options)
        self.settings.belong_to(owner_of(app))
        self._gate = Gate(WSGI, self.settings)
        self._gate.warn_of_hidden_queue()
        keep_from_error_log(app)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        ticket = environ.get(KEY)
        if ticket is None or not ticket.is_open:
            return WSGIExchange(self._gate, environ, start_response).serve(self.app)
        # An open ticket is that of a layer further out, which also ends the request.
        return admit(self._gate, ticket, self.app, environ, start_response)
