"""Writes this process's shares to KV behind its decisions, within KV's cap on writes."""

from __future__ import annotations

import threading
import time
from base64 import b64encode
from collections.abc import Callable
from functools import cached_property

from tidegate.algorithms.record import expiry
from tidegate.errors import StoreError
from tidegate.runtime.background import in_thread
from tidegate.runtime.forks import ForkSafe
from tidegate.runtime.log import log
from tidegate.stores.cloudflare.base import understanding
from tidegate.stores.cloudflare.shares import SharedCount
from tidegate.stores.cloudflare.worker_link import WorkerLink

_WRITES_A_TRIP = 48
_TRIPS_AT_ONCE = 4
# A Worker has six calls to KV in flight for a request, and each may take a second.
_SECONDS_A_WRITE = 1 / 6
_WRITE_GAP = 1.0
_LAST_ATTEMPTS = 3


class Publisher(ForkSafe):
    """A share is a running total, so a write that is refused, lost or repeated does no harm."""

    def __init__(self, link: WorkerLink, interval: float, now: Callable[[], int]) -> None:
        self._link = link
        self._interval = interval
        self._now = now
        self._last_round = float("-inf")
        self._failing = False
        self.after_fork()
        super().__init__()

    def after_fork(self) -> None:
        self.unsent: dict[SharedCount, None] = {}
        """The counts that KV lacks, those that have waited longest first."""
        self._working = False
        vars(self).pop("_round", None)

    @cached_property
    def _round(self) -> threading.Lock:
        """Made on first use, since gevent may replace the class after a fork."""
        return threading.Lock()

    def note(self, count: SharedCount) -> None:
        """Have `count`'s share written soon."""
        with self.lock:
            self.unsent[count] = None
            if not self._working:
                self._working = True  # under gevent, others run before `start` returns
                try:
                    # Not a daemon: the interpreter waits for the last counts before it exits.
                    threading.Thread(target=self._work, name="tidegate-kv", daemon=False).start()
                except RuntimeError:  # no thread to be had now; the next call tries again
                    self._working = False

    def flush(self) -> None:
        """Write what has been noted, giving up after a few attempts."""
        for _ in range(_LAST_ATTEMPTS):
            if self._write_round():
                return

    def _work(self) -> None:
        while True:
            exiting = not threading.main_thread().is_alive()
            if exiting:
                self.flush()
            elif (wait := self._last_round + self._interval - time.monotonic()) > 0:
                time.sleep(min(wait, _WRITE_GAP))
            else:
                self._write_round()
            with self.lock:
                if exiting or not self.unsent:
                    self._working = False
                    return

    def _write_round(self) -> bool:
        """Return whether all that had been noted is now written."""
        with self._round:
            if not self.unsent:
                return True
            time.sleep(max(self._last_round + _WRITE_GAP - time.monotonic(), 0))
            due = list(self.unsent)
            problem = ""
            try:
                for start in range(0, len(due), _WRITES_A_TRIP * _TRIPS_AT_ONCE):
                    if not self._write(due[start : start + _WRITES_A_TRIP * _TRIPS_AT_ONCE]):
                        problem = "KV refused a write"
            except StoreError as error:
                problem = str(error)
            self._last_round = time.monotonic()
            was_failing, self._failing = self._failing, bool(problem)
        if problem and not was_failing:
            log.warning("%s lacks counts, to be sent again: %s", self._link.location, problem)
        return not problem

    def _write(self, counts: list[SharedCount]) -> bool:
        now = self._now()
        sent = {count: (count.own, count.pieces(now)) for count in counts}
        pieces = [piece for _, share in sent.values() for piece in share.items()]
        trips = [
            in_thread("tidegate-kv", self._send, pieces[start : start + _WRITES_A_TRIP], now)
            for start in range(0, len(pieces), _WRITES_A_TRIP)
        ]
        written = {name for trip in trips if not trip.exception() for name in trip.result()}
        with self.lock:
            for count, (own, share) in sent.items():
                if written.issuperset(share):
                    self.unsent.pop(count, None)
                    if count.own != own:
                        self.unsent[count] = None
        return sum(len(trip.result()) for trip in trips) == len(pieces)

    def _send(self, pieces: list[tuple[str, bytes]], now: int) -> list[str]:
        """Return the names that were written."""
        shares = [
            {
                "name": name,
                "record": b64encode(piece).decode(),
                "life": max(expiry(piece) - now, 0) // 1000,
            }
            for name, piece in pieces
        ]
        answer = self._link.post("/v1/kv/write", {"shares": shares}, len(shares) * _SECONDS_A_WRITE)
        with understanding():
            return [name for (name, _), ok in zip(pieces, answer["written"], strict=True) if ok]
