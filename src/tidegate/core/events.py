"""Telling the outside about decisions: the hook, and the log of refusals."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from hashlib import blake2s
from time import monotonic

from tidegate.core.decision import REFUSED, SHADOWED, Decision

Observer = Callable[[Decision], None]

observers: list[Observer] = []
log = logging.getLogger("tidegate")

_LINES_PER_SECOND = 5
_ADDRESS = re.compile(r"[0-9]{1,3}(\.[0-9]{1,3}){3}|[0-9a-f]{0,4}(:[0-9a-f]{0,4}){2,7}(/\d{1,3})?")


def observe(observer: Observer) -> Callable[[], None]:
    """Call `observer` with each limiter's decision on every hit. Returns a function to stop."""
    observers.append(observer)
    return lambda: observers.remove(observer)


def describe_key(key: str) -> str:
    """Return what a log may show of `key`: an address as it is, anything else as a fingerprint."""
    if _ADDRESS.fullmatch(key):
        return key
    secret = blake2s(os.fsencode(os.environ.get("TIDEGATE_SECRET", ""))).digest()
    return (
        "#" + blake2s(key.encode("utf-8", "surrogatepass"), digest_size=4, key=secret).hexdigest()
    )


class _RefusalLog:
    """Spaces its lines out, so that a flood of refusals is not also a flood of logging."""

    def __init__(self, level: int, verb: str) -> None:
        self._level = level
        self._verb = verb
        self._next = 0.0
        self._skipped = 0

    def note(self, decision: Decision) -> None:
        now = monotonic()
        if now < self._next:
            self._skipped += 1
            return
        self._next = max(self._next, now - 1) + 1 / _LINES_PER_SECOND
        skipped, self._skipped = self._skipped, 0
        if log.isEnabledFor(self._level):
            more = f" ({skipped} more were not logged)" if skipped else ""
            client = describe_key(decision._key)
            log.log(self._level, "%r %s %s%s", decision.name, self._verb, client, more)


_note_refusal = _RefusalLog(logging.INFO, "refused").note
# Shadow mode is switched on to be heard from, so its lines show with no logging set up.
_note_shadow = _RefusalLog(logging.WARNING, "is in shadow mode and would have refused").note


def announce(decision: Decision) -> None:
    """Report one limiter's decision. Needed only if it would refuse, or there are observers."""
    if decision._flags & REFUSED:
        _note_refusal(decision)
    elif decision._flags & SHADOWED:
        _note_shadow(decision)
    for observer in observers:
        try:
            observer(decision)
        except Exception:
            log.exception("a decision observer failed")
