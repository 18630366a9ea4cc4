# Compiled by mypyc.
"""The pacing policy that every client library shares."""

from __future__ import annotations

import random
import re
from collections.abc import Collection
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import monotonic_ns
from typing import Any, Final, final

from tidegate.algorithms.admission import Claim
from tidegate.algorithms.meter import MAX_SPAN
from tidegate.algorithms.operations import Edit
from tidegate.clients.advice import Advice, Reply, classified, read_advice
from tidegate.clients.call import Call, Ending
from tidegate.clients.callers import caller_in, caller_of, conceal, host_of
from tidegate.clients.deadlines import current_deadline
from tidegate.clients.fields import MAY_REFUSE, as_text, by_name, may_advise
from tidegate.clients.library import Library, PacingOptions
from tidegate.clients.pauses import PAUSE, add_pause
from tidegate.clients.providers import ALL, ANY, Headers, sdk_attempt
from tidegate.clients.schedule import Schedule
from tidegate.clients.tokens import UsageReader, model_in
from tidegate.core.decision import Decision
from tidegate.core.limiter import Limiter
from tidegate.core.plans import check_cost, check_key
from tidegate.core.refunds import settle_over
from tidegate.core.waiting.order import Caller
from tidegate.core.waiting.paced import check_options
from tidegate.core.waiting.throttle import read_patience
from tidegate.errors import ConfigError, StoreError
from tidegate.rates.parsing import parse_duration
from tidegate.runtime.clock import SECOND
from tidegate.runtime.io import BLOCKING, IO, run_now
from tidegate.runtime.log import log

_IDEMPOTENT: Final = ("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY")
_FUNCTIONS: Final = ("credential", "estimate", "usage", "classify")
_JSON: Final = re.compile(r"application/(?:[^;]+\+)?json *(?:;|$)")
_MOST_DOUBLINGS: Final = 6
_SHORTEST_SECRET: Final = 8
_LOGGED_PAUSE: Final = 30 * SECOND
"""A silent pause this long would look like a hang."""


@final
class Pacer:
    """Sends each request in its turn, and obeys the answer."""

    def __init__(self, library: Library, rate: Any, options: Any) -> None:
        _check(options)
        self._library = library
        self._address, self._answer = library.address, library.answer
        self._key, self._cost = options.get("key"), options.get("cost", 1)
        self._priority, self._tenant = options.get("priority", 0), options.get("tenant")
        self._credential = options.get("credential")
        self._classify = options.get("classify")
        self._estimate, self._usage = options.get("estimate"), options.get("usage")
        self._max_wait = read_patience(options.get("max_wait"), "max_wait")
        self._max_pause = parse_duration(options.get("max_pause", "1h"), "max_pause")
        self._retries: int = options.get("retries", 3)
        methods = options.get("retry_methods", _IDEMPOTENT)
        self._retry_methods = {method.strip().upper() for method in methods}
        self._lent = isinstance(rate, Limiter)
        self._counts_tokens = options.get("tokens") is not None
        self.schedule = Schedule(rate, options)

    def describe(self, request: object) -> Call:
        authority, sent_to, fields = self._address(request)
        target = as_text(sent_to)
        if self._credential is None:
            host, caller, secrets = caller_in(authority, fields, target)
        else:
            own = self._credential(request)
            host, caller, secrets = caller_of(authority, (str(own),) if own else ())
        priority, tenant = self._priority, self._tenant
        rank = Caller(
            priority if isinstance(priority, int) else priority(request),
            tenant if tenant is None or isinstance(tenant, str) else tenant(request),
        )
        call = Call(self._library, request, self.schedule.failover.store, rank, caller)
        call.is_graphql = "graphql" in target and "graphql" in target.partition("?")[0]
        call.reads_body = call.is_graphql or self._classify is not None

        key, cost = self._key, self._cost
        if key is None:
            call.key = host
        else:
            text = key if isinstance(key, str) else check_key(key(request))
            call.own_key = "" if isinstance(key, str) else text
            # A user's own limiter sees the user's own keys, unless they give a credential away.
            leaks = any(len(secret) >= _SHORTEST_SECRET and secret in text for secret in secrets)
            call.key = text if self._lent and not leaks else conceal(text)
        call.cost = cost if isinstance(cost, int) else check_cost(cost(request))

        patience, end = self._max_wait, current_deadline.get()
        if end is not None:
            patience = min(patience, max(end - monotonic_ns() // 1000, 0))
        if patience < MAX_SPAN:
            call.deadline = call.now() + patience
        return call

    def send_now(self, request: object, send: Any, sending: ContextVar[Any] | None = None) -> Any:
        """Send, blocking. `sending` holds the call meanwhile, for a sender that retries it."""
        call = self.describe(request)
        token = None if sending is None else sending.set((self, call))
        try:
            return run_now(self.send(BLOCKING, call, send))
        finally:
            if sending is not None and token is not None:
                sending.reset(token)

    async def send(self, io: IO, call: Call, send: Any) -> Any:
        """Return the response that `send(request)` gives."""
        request = call.request
        if self._counts_tokens:
            prompt, estimate = call.prompt(), self._estimate
            call.tokens = prompt.tokens if estimate is None else check_cost(estimate(request))
            call.key = f"{call.key} {prompt.model}" if prompt.model else call.key
            # Priority cannot bring back spent tokens, so a call that may be outranked leaves some.
            if call.rank.priority < 0:
                call.share = "x0.9"
            elif call.rank.priority == 0 and callable(self._priority):
                call.share = "x0.95"
        response: Any = None
        try:
            while True:
                await self.schedule.turn(io, call)
                try:
                    response = send(request) if io.blocking else await send(request)
                except Exception as error:
                    call.failed(error)
                    raise
                status, fields = self._answer(response)
                unusual = call.reads_body or call.left_cold >= 0 or call.charge is not None
                if not (unusual or may_advise(status, fields)):
                    break
                if (wait := await self._weigh(io, call, response)) < 0:
                    break
                refused, response = response, None
                await self._library.discard(io, refused)
                call.release()
                await call.sleep(io, wait)
                call.attempt += 1
            if call.slot is not None:
                self._library.on_close(response, Ending(call))
            return response
        except BaseException as error:
            failure = error
        call.release()
        if response is not None:
            await self._library.discard(io, response)
        raise failure

    async def _weigh(self, io: IO, call: Call, response: object) -> int:
        """Obey the response. Returns the wait before a retry, or -1 if it is the call's result."""
        status, fields = self._answer(response)
        headers, body = by_name(fields), b""
        kind = headers.get("content-type", "").lower()
        if status in MAY_REFUSE or (call.reads_body and (status >= 400 or _JSON.match(kind))):
            body = await self._library.peek(io, response)
        advice = await self.obey(io, call, status, headers, Reply(call.request, response, body))
        if call.left_cold >= 0 and call.passed is not None:
            await self.schedule.recount(io, call, call.passed)
        # The usage in the reply to a call that spends nothing is that of earlier work.
        if call.charge is not None and (self._usage or call.prompt().tokens):
            path, asked = self._library.contents(call.request)[1], call.prompt()
            least = 0 if self._usage else advice.provider.keeps(path, asked.sent, asked.max_tokens)
            settle = partial(_settle, io, call.charge, least)
            await self._library.tap(response, UsageReader(kind, self._usage, settle))
        return self._wait_to_retry(call, advice, response)

    async def obey(
        self, io: IO, call: Call, status: int, headers: Headers, reply: Reply | None = None
    ) -> Advice:
        """Share the pause that a response asks for, and give back what the call did not spend."""
        attempt = min(call.attempt + (sdk_attempt(call.headers()) or 0), _MOST_DOUBLINGS)
        body = "" if reply is None else reply.text
        advice = read_advice(status, headers, call.now() / SECOND, body, attempt, call.is_graphql)
        if self._classify is not None and reply is not None:
            advice = classified(self._classify, reply, advice)
        if advice.wait or advice.refill or not headers.keys().isdisjoint(ANY.watched):
            await self._pause(io, call, headers, advice)
        if status >= 300 or advice.refused or advice.free:
            call.give_back(advice.free)
        return advice

    async def _pause(self, io: IO, call: Call, headers: Headers, advice: Advice) -> None:
        method, path, _ = self._library.contents(call.request)
        scopes = advice.provider.paused(method, path, headers, advice.spent)
        if not scopes:
            by_model = self._counts_tokens or advice.by_model or model_in(path) != ""
            scopes = [f"model {call.model()}" if by_model and call.model() else ALL]
        for seconds, budget in [(advice.wait or 0.0, 0), (advice.refill, advice.budget)]:
            wait = round(min(seconds * SECOND, float(self._max_pause)))
            if wait >= _LOGGED_PAUSE and not budget:
                host = host_of(self._address(call.request)[0])
                log.warning("calls to %s pause for %.0f seconds", host, wait / SECOND)
            for scope in scopes if wait else []:
                pause = Edit((PAUSE, call.caller), partial(add_pause, scope, wait, budget))
                with suppress(StoreError):  # a failing store must not cost a response
                    await self.schedule.failover.command(io, pause, "pause")

    def _wait_to_retry(self, call: Call, advice: Advice, response: object) -> int:
        """Return the wait before the request is sent again, or -1 if this response stands."""
        if not (advice.refused or advice.hopeless):
            return -1
        headers = call.headers()
        status = self._answer(response)[0]
        # An SDK sends these again by itself.
        in_sdk = sdk_attempt(headers) is not None and (status == 429 or status >= 500)
        asked = (advice.wait or 0.0) * SECOND
        # A retry at the end of a pause that was cut short would only be refused again.
        if advice.hopeless or (advice.stated and asked > self._max_pause):
            if in_sdk:
                self._library.forbid_retry(response)
            return -1
        method, _, body = self._library.contents(call.request)
        safe = advice.retry
        if safe is None:
            safe = in_sdk or method in self._retry_methods or "idempotency-key" in headers
        if body is None or not safe or (call.attempt >= self._retries and not in_sdk):
            return -1
        wait = round(min(asked, float(self._max_pause)))
        call.check(Claim(self.schedule.pause, call.caller, 0), wait)
        if in_sdk:
            return -1
        # Calls that were refused together would return together, to be refused again. The jitter
        # gives way to the deadline, and the wait does not.
        jitter = random.randrange((SECOND << min(call.attempt, _MOST_DOUBLINGS)) // 4)
        return wait + min(jitter, max(call.patience() - wait, 0) // 2)


async def _settle(io: IO, charge: Decision, least: int, used: int) -> None:
    with suppress(StoreError):  # a failing store must not cost a reply
        await settle_over(io, charge, max(least, used))


def _check(options: Any) -> None:
    for option, value in options.items():
        if option not in PacingOptions.__annotations__:
            raise TypeError(f"a paced client has no option {option!r}")
        if option in _FUNCTIONS and not (value is None or callable(value)):
            raise ConfigError(f"{option} must be a function, not {type(value).__name__}")
    key, retries = options.get("key"), options.get("retries", 0)
    cost, priority = options.get("cost", 1), options.get("priority", 0)
    check_options("" if key is None else key, cost, priority, options.get("tenant"))
    if options.get("tokens") is None and (options.get("estimate") or options.get("usage")):
        raise ConfigError("estimate and usage need a budget, such as tokens='90,000/minute'")
    if type(retries) is not int or retries < 0:
        raise ConfigError(f"retries must be a whole number, 0 or more, not {retries!r}")
    if (most := options.get("concurrency")) is not None and (type(most) is not int or most < 1):
        raise ConfigError(f"concurrency must be a whole number, 1 or more, not {most!r}")
    methods = options.get("retry_methods", ())
    listed = isinstance(methods, Collection) and not isinstance(methods, str)
    if not (listed and all(isinstance(method, str) for method in methods)):
        raise ConfigError(f"retry_methods must be a list such as ['GET', 'POST'], not {methods!r}")
