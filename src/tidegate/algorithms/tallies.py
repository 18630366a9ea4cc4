# Compiled by mypyc.
"""A tally of password guesses: those that failed, those in flight, and the block they earned."""

from __future__ import annotations

from functools import lru_cache
from struct import Struct
from typing import Final, final

from tidegate.algorithms import token_list
from tidegate.algorithms.meter import MAX_SPAN
from tidegate.algorithms.record import BLOCKED, LIMITED, MARK, Fields, mark, read_mark
from tidegate.algorithms.token_list import ENTRY_SIZE
from tidegate.runtime.clock import SECOND
from tidegate.runtime.packing import read_one

BY_BLOCK: Final = "blocked"
BY_FAILURES: Final = "failures"
BY_FLIGHT: Final = "in flight"

ACCOUNT_TALLY: Final = MARK + b"account"
ADDRESS_TALLY: Final = MARK + b"address"
PAIR_TALLY: Final = MARK + b"at-"
OFFENDER: Final = b"-by"
"""Follows a pair's family, in the mark that says which spelling earned its offences."""

ABANDONED_AFTER: Final = 60 * SECOND
"""A guess this old lost its worker. It counts as failed, or a crash would buy a free guess."""

_SHORTEST_MEMORY: Final = 86_400 * SECOND
_pack_head: Final = Struct("<QQHHI").pack
_unpack_head: Final = Struct("<QQHHI").unpack_from
_HEAD_SIZE: Final = 24
_RATE: Final = Struct("<IQ")
_RATE_SIZE: Final = 12


def is_pair(family: bytes) -> bool:
    return family.startswith(PAIR_TALLY) and not family.endswith(OFFENDER)


def is_tally(family: bytes) -> bool:
    return family in (ACCOUNT_TALLY, ADDRESS_TALLY) or is_pair(family)


@final
class Layer:
    """A layer's sliding logs, each a limit and a period. With none, it is never full."""

    def __init__(self, logs: list[tuple[int, int]]) -> None:
        self.logs = [log for log in logs if log[0]]
        self.packed = b"".join([_RATE.pack(*log) for log in self.logs])
        self.span = max([period for _, period in self.logs], default=0)
        self.smallest = min([limit for limit, _ in self.logs], default=1)


NO_LAYER: Final = Layer([])


@lru_cache(64)
def _stored_layer(packed: bytes) -> Layer:
    return Layer(list(_RATE.iter_unpack(packed)))


@final
class GuessTally:
    """One mark, read into fields. It keeps its rates, so it can be judged without the settings."""

    def __init__(self, family: bytes, fields: Fields, now: int, layer: Layer | None = None) -> None:
        self.family = family
        self.blocked_until = self.forgiven_at = self.offences = 0
        self.failed = self.flying = b""
        self.layer = NO_LAYER if layer is None else layer
        if family in fields:
            self._read(fields, now, layer)

    def refusal(self, now: int) -> tuple[int, str]:
        """Return how long another guess must wait and why."""
        if self.blocked_until:
            return max(self.blocked_until - now, self._wait(now)), BY_BLOCK
        if len(self.failed) + len(self.flying) < self.layer.smallest * ENTRY_SIZE:
            return 0, ""
        if wait := self._wait(now):
            return wait, BY_FAILURES
        for limit, period in self.layer.logs:
            if token_list.count(self.flying + token_list.after(self.failed, now - period)) >= limit:
                return SECOND, BY_FLIGHT
        return 0, ""

    def reserve(self, token: bytes, fields: Fields, now: int) -> None:
        self.flying = token_list.add(self.flying, now, token)
        self.save(fields)

    def drop(self, tokens: list[bytes], fields: Fields) -> None:
        for token in tokens:
            self.flying = token_list.remove(self.flying, token)
            self.failed = token_list.remove(self.failed, token)
        self.save(fields)

    def fail(self, token: bytes, fields: Fields, now: int, blocks: tuple[int, ...] = ()) -> None:
        """Count a failure, once. One that fills a log starts the next of `blocks`."""
        self.flying = token_list.remove(self.flying, token)
        if token not in self.failed:
            self.failed = token_list.add(self.failed, now, token)
        if blocks and not self.blocked_until and self._wait(now):
            self.blocked_until = now + blocks[min(self.offences, len(blocks) - 1)]
            if len(blocks) > 1:
                self.offences = min(self.offences + 1, len(blocks))
                self.forgiven_at = self.blocked_until + max(max(blocks), _SHORTEST_MEMORY)
        self.save(fields)

    def absorb(self, other: GuessTally) -> None:
        """Count another tally's failures and offences too, each once."""
        for time, token in token_list.entries(other.failed):
            if token not in self.failed:
                self.failed = token_list.add(self.failed, time, token)
        if other.offences > self.offences:
            self.offences, self.forgiven_at = other.offences, other.forgiven_at

    def merge(self, copy: GuessTally, fields: Fields) -> None:
        """Take in all that a copy of this tally has. A guess that failed in either has failed."""
        self.absorb(copy)
        guesses = {token: time for time, token in token_list.entries(copy.flying + self.flying)}
        self.flying = b""
        for token, time in guesses.items():
            if token not in self.failed:
                self.flying = token_list.add(self.flying, time, token)
        self.blocked_until = max(self.blocked_until, copy.blocked_until)
        self.layer = self.layer if self.layer.logs else copy.layer  # a bare block has no rates
        self.save(fields)

    def weight(self) -> int:
        if self.blocked_until:
            return BLOCKED
        used = (len(self.failed) + len(self.flying)) // ENTRY_SIZE
        limit = self.layer.smallest
        return 1 + used * (LIMITED - 1) // limit if used < limit else LIMITED

    def save(self, fields: Fields) -> None:
        layer, failed, flying = self.layer, self.failed, self.flying
        expires = token_list.last_time(failed) + layer.span if failed else 0
        if flying:
            expires = max(expires, token_list.last_time(flying) + layer.span + ABANDONED_AFTER)
        expires = max(expires, max(self.blocked_until, self.forgiven_at))
        if not expires:
            fields.pop(self.family, None)
            return
        head = _pack_head(
            self.blocked_until, self.forgiven_at, self.offences, len(layer.logs), len(failed)
        )
        body = b"".join([head, layer.packed, failed, flying])
        fields[self.family] = mark(self.family, expires, self.weight(), body)

    def _read(self, fields: Fields, now: int, layer: Layer | None) -> None:
        """Take in what still counts. Anything that would outlast its mark is damage."""
        expires, body = read_mark(fields, self.family)
        if len(body) < _HEAD_SIZE:
            return
        head: tuple[int, int, int, int, int] = _unpack_head(body)
        blocked_until, forgiven_at, offences, rate_count, failed_size = head
        failed_at = _HEAD_SIZE + rate_count * _RATE_SIZE
        flying_at = failed_at + failed_size
        if flying_at > len(body) or blocked_until > expires or forgiven_at > expires:
            return
        packed = body[_HEAD_SIZE:failed_at]
        stored = layer if layer is not None and layer.packed == packed else _stored_layer(packed)
        if stored.span > MAX_SPAN:
            return
        if layer is None:
            layer = self.layer = stored
        latest = expires - stored.span
        if blocked_until > now:
            self.blocked_until = blocked_until
        if forgiven_at > now:
            self.forgiven_at, self.offences = forgiven_at, offences
        if failed_size:
            failed = token_list.sound(body[failed_at:flying_at], latest)
            self.failed = token_list.after(failed, now - layer.span)
        if flying_at < len(body):
            reserved = token_list.sound(body[flying_at:], latest)
            self.flying = token_list.after(reserved, now - ABANDONED_AFTER)
            if len(self.flying) < len(reserved):
                abandoned = reserved[: len(reserved) - len(self.flying)]
                for guess in token_list.entries(token_list.after(abandoned, now - layer.span)):
                    self.failed = token_list.add(self.failed, *guess)

    def _wait(self, now: int) -> int:
        wait = 0
        for limit, period in self.layer.logs:
            if len(self.failed) >= limit * ENTRY_SIZE:
                oldest = read_one(self.failed, len(self.failed) - limit * ENTRY_SIZE)
                wait = max(wait, oldest + period - now)
        return wait
