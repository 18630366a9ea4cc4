# Compiled by mypyc.
"""Bringing a busy event loop's queue into sight. Times are in seconds.

That queue is in front of the loop: in unread sockets and, under uvloop, in connections that it has
yet to accept. So now and then a gathering follows the loop's passes until it is idle. If that takes
long, those who arrive stand in line until the loop has run out of new ones. Its queue has then
moved into the line, where it shows like any other.
"""

from __future__ import annotations

from typing import Any, Final, final

_PASSES: Final = 6
"""A new connection takes up to five passes of the loop to reach the app."""
_SLOW_PASS: Final = 0.002
_SLOW_PASSES_UNDER_CAP: Final = 2
"""The first may be that of the portion just let through. A second is that of other work."""
_SPARED: Final = 60
"""While nobody waits, none is held back until so many have come with no rest for the loop."""
_MOST_PASSES: Final = 10_000
"""uvloop accepts one connection in a pass, and a listening socket can hold some thousands."""
_MOST_PASSES_UNDER_CAP: Final = 60


@final
class Gathering:
    """Ends after some passes that bring nobody, or that show the loop to have other work."""

    def __init__(self, loop: Any, since: float, now: float, spares: bool) -> None:
        self.loop = loop
        self.since = since
        """The earliest time at which those whom it brings may have been sent."""
        self.began = self.last_pass = now
        self.spared = _SPARED if spares else 0
        """How many more it lets pass, before it holds any."""
        self.quiet = self._slow = self._passes = 0

    def goes_on(self, took: float, is_capped: bool) -> bool:
        """Count a pass of the loop."""
        self.quiet = 0 if took > _SLOW_PASS else self.quiet + 1
        if not self.spared:
            self._slow += int(took > _SLOW_PASS)
            self._passes += 1
        if is_capped:
            has_time = self._slow < _SLOW_PASSES_UNDER_CAP and self._passes < _MOST_PASSES_UNDER_CAP
        else:
            has_time = self._slow < _PASSES and self._passes < _MOST_PASSES
        return has_time and self.quiet < _PASSES

    def next_may_last(self, took: float) -> float:
        """Estimate how long another would hold requests, by the last pass of this one."""
        return self.last_pass - self.began if self._passes >= _MOST_PASSES else _PASSES * took
