"""The middleware that applies the rules in the TIDEGATE setting, to requests and WebSockets."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import currentframe
from io import BytesIO
from traceback import walk_stack
from typing import Any
from urllib.parse import urlsplit

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.apps import apps
from django.conf import settings
from django.contrib.staticfiles import finders
from django.core.exceptions import SuspiciousFileOperation
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.wsgi import WSGIHandler
from django.utils._os import safe_join

from tidegate.gate.gate import NOT_EXEMPT, UNLESS_NAMED, Gate
from tidegate.gate.protocols import ASGISource
from tidegate.runtime.io import AWAITING, BLOCKING, run_now
from tidegate.web.asgi import App, Layer, Receive, Send
from tidegate.web.django import conf, serving
from tidegate.web.django.source import off_the_loop


class RateLimitMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        conf.site()  # so that a wrong setting stops the server from starting
        # Only the handler that builds it shows the server, as ASGI runs sync middleware too.
        if WSGIHandler.__init__.__code__ in (each.f_code for each, _ in walk_stack(currentframe())):
            conf.gate().warn_of_hidden_queue()
        self._static = urlsplit(settings.STATIC_URL or "").path.rstrip("/") + "/"

    def __call__(self, request: Any) -> Any:
        is_static = self._static != "/" and request.path.startswith(self._static)
        exempt = UNLESS_NAMED if is_static and self._names_a_file(request) else NOT_EXEMPT
        io, view = AWAITING if self._is_async else BLOCKING, partial(self.get_response, request)
        response = serving.serve(io, request, conf.gate(), view, False, exempt)
        return response if self._is_async else run_now(response)

    def process_exception(self, request: Any, exception: Exception) -> Any:
        return serving.refuse(request, exception)

    def _names_a_file(self, request: Any) -> bool:
        """Any other request under STATIC_URL may reach a view that takes every path."""
        name, root = request.path.removeprefix(self._static), settings.STATIC_ROOT
        with suppress(SuspiciousFileOperation, ValueError):
            paths = [safe_join(root, name)] if root else []
            if not any(map(os.path.isfile, paths)) and apps.is_installed(finders.__package__):
                paths = [finders.find(name) or ""]
            return request.method in ("GET", "HEAD") and any(map(os.path.isfile, paths))
        return False


class _Handshakes(ASGISource):
    def request(self, native: Any, ticket: Any) -> Any:
        request = ASGIRequest({**native, "method": "GET"}, BytesIO())
        vars(request).update({name: native[name] for name in ("user", "session") if name in native})
        return request

    def awaitable(self, function: Any) -> Any:
        return off_the_loop(function)


class WebSocketMiddleware(Layer):
    """Applies the rules to the handshakes of Channels, which pass through no Django middleware."""

    in_use = False

    def __init__(self, app: App) -> None:
        super().__init__(app, Gate(_Handshakes(), conf.site()))
        WebSocketMiddleware.in_use = True

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        await (self.app if scope["type"] == "http" else super().__call__)(scope, receive, send)
