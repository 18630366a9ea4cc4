"""Writes this process's shares to KV behind its decisions, within KV's cap on writes."""

from __future__ import annotations

import threading
import time
from base64 import b64encode
from collections.abc import Callable

from tidegate.algorithms.record import expiry
from tidegate.errors import StoreError
from tidegate.stores.cloudflare.link import Link
from tidegate.stores.cloudflare.shares import Tally
from tidegate.stores.cloudflare.swaps import understanding
from tidegate.stores.events import log
from tidegate.stores.forks import ForkSafe

_SHARES_A_TRIP = 100
_LAST_ATTEMPTS = 3
_WRITE_GAP = 1.0


class Publisher(ForkSafe):
    """A share is a running total, so a write that is refused, lost or repeated does no harm."""

    def __init__(self, link: Link, interval: float, now: Callable[[], int]) -> None:
        self._link = link
        self._interval = interval
        self._now = now
        self._last_round = float("-inf")
        self._failing = False
        self.after_fork()
        super().__init__()

    def after_fork(self) -> None:
        self.unsent: set[Tally] = set()
        self._thread: threading.Thread | None = None
        self._round = threading.Lock()

    def note(self, tally: Tally) -> None:
        """Have `tally`'s share written soon."""
        with self.lock:
            self.unsent.add(tally)
            if self._thread is None:
                # Not a daemon: the interpreter waits for the last counts before it exits.
                self._thread = threading.Thread(target=self._work, name="tidegate-kv", daemon=False)
                self._thread.start()

    def flush(self) -> None:
        """Write what is unsent, giving up after a few attempts."""
        for _ in range(_LAST_ATTEMPTS):
            if self.unsent:
                self._write_round()

    def _work(self) -> None:
        while True:
            while threading.main_thread().is_alive() and self.unsent:
                if (wait := self._last_round + self._interval - time.monotonic()) > 0:
                    time.sleep(min(wait, _WRITE_GAP))
                else:
                    self._write_round()
            exiting = not threading.main_thread().is_alive()
            if exiting:
                self.flush()
            with self.lock:
                if exiting or not self.unsent:
                    self._thread = None
                    return

    def _write_round(self) -> None:
        with self._round:
            time.sleep(max(self._last_round + _WRITE_GAP - time.monotonic(), 0))
            with self.lock:
                due = list(self.unsent)
            problem = ""
            try:
                for start in range(0, len(due), _SHARES_A_TRIP):
                    if not self._write(due[start : start + _SHARES_A_TRIP]):
                        problem = "KV refused a write"
            except StoreError as error:
                problem = str(error)
            self._last_round = time.monotonic()
            if problem and not self._failing:
                log.warning("%s lacks counts, to be sent again: %s", self._link.location, problem)
            self._failing = bool(problem)

    def _write(self, tallies: list[Tally]) -> bool:
        now = self._now()
        sent = {tally: tally.own for tally in tallies}
        shares = [
            {
                "name": tally.name,
                "record": b64encode(own).decode(),
                "life": max(expiry(own) - now, 0) // 1000,
            }
            for tally, own in sent.items()
        ]
        answer = self._link.post("/v1/kv/write", {"shares": shares})
        with understanding(), self.lock:
            for (tally, own), written in zip(sent.items(), answer["written"], strict=True):
                if tally.own == own and (written or 0 < expiry(own) <= now):
                    self.unsent.discard(tally)
            return all(answer["written"])
