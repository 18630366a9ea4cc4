# Compiled by mypyc.
"""The changes a login makes to its two records: the user's and the address's.

A user's record has the account's tally, a tally for each address that guessed, and the addresses
that logged in. So one change covers them all, and support staff can reach them all. Addresses
appear there only as tags. Ending a guess twice is the same as ending it once.
"""

from __future__ import annotations

import os
from hashlib import blake2s
from typing import Final, NamedTuple, final

from tidegate.algorithms import token_list
from tidegate.algorithms.record import LIMITED, MARK, Fields, mark, read_mark
from tidegate.algorithms.tallies import (
    ACCOUNT_TALLY,
    ADDRESS_TALLY,
    BY_BLOCK,
    OFFENDER,
    PAIR_TALLY,
    GuessTally,
    Layer,
    is_pair,
)
from tidegate.core.plans import Plan
from tidegate.login.identity import Identity

USER: Final = "user"
PAIR: Final = "pair"
ACCOUNT: Final = "account"
ADDRESS: Final = "address"

FAILED: Final = 0
SUCCEEDED: Final = 1
CANCELLED: Final = 2

MOST_PAIRS: Final = 256
MOST_REMEMBERED: Final = 32

_REMEMBERED: Final = MARK + b"known"
_SIGNED: Final = b"\xff\x00"
"""Begins a token that says which spelling guessed. Those of earlier releases are only random."""


class GuessLimits(NamedTuple):
    pair: Layer
    account: Layer
    address: Layer
    blocks: tuple[int, ...]
    remember: int
    max_wait: int
    plans: dict[str, Plan]


@final
class Standing:
    """What a record says. If several layers refuse, it speaks for the longest wait."""

    def __init__(self, now: int, remembered: bool = False) -> None:
        self.now = now
        self.remembered = remembered
        self.wait = 0
        self.layer = self.reason = ""
        self.failures = 0
        """After `reserve`, these include the guesses in flight."""
        self.account_failures = self.blocked_pairs = 0
        self.tallies: tuple[GuessTally, ...] = ()
        """After `inspect`, the pairs' and then the account's."""

    def refuse(self, wait: int, layer: str, reason: str) -> None:
        if wait > self.wait:
            self.wait, self.layer, self.reason = wait, layer, reason

    def judge(self, layer: str, tally: GuessTally) -> None:
        wait, reason = tally.refusal(self.now)
        self.refuse(wait, layer, reason)

    def judge_user(self, pairs: list[GuessTally], account: GuessTally) -> None:
        # Only support staff block an account, and that holds at remembered addresses too.
        if account.blocked_until and self.remembered:
            self.refuse(account.blocked_until - self.now, USER, BY_BLOCK)
        elif account.blocked_until:
            self.judge(USER, account)
        for pair in pairs:
            self.judge(PAIR, pair)
        if not self.remembered:
            self.judge(ACCOUNT, account)


@final
class Guess:
    """One guess, as changes to a user's record and to an address's.

    All spellings of a name share its tallies, but a success vouches only for its own, as `Alice`
    and `alice` may be two people. So a guess's token is signed with its spelling.
    """

    def __init__(self, limits: GuessLimits, who: Identity, is_one_client: bool) -> None:
        self._limits = limits
        self._who = who
        self._family = _pair(who.tag)
        self._is_one_client = is_one_client
        self._token = b""
        self.outcome = CANCELLED
        self.standing = Standing(0)
        """What `reserve` last found. At a remembered address, only the pair's tally counts."""
        self.aliases: dict[Identity, Standing] = {}
        """What the name's other records hold, which counts here too."""

    def reserve(self, fields: Fields, now: int) -> Standing:
        """Hold a place in the pair's and the account's tallies, or in neither."""
        limits = self._limits
        pair = GuessTally(self._family, fields, now, limits.pair)
        account = GuessTally(ACCOUNT_TALLY, fields, now, limits.account)
        remembered = _is_remembered(self._who, fields, now)
        for alias in self.aliases.values():
            pair.absorb(alias.tallies[0])
            account.absorb(alias.tallies[1])
            remembered |= alias.remembered
        standing = self.standing = Standing(now, remembered and limits.remember > 0)
        standing.judge_user([pair], account)
        if not standing.wait:
            self._token = self._token or _sign(_SIGNED + os.urandom(4), self._who)
            _make_room(pair, fields, now)
            pair.reserve(self._token, fields, now)
            if limits.account.logs and not standing.remembered:
                account.reserve(self._token, fields, now)
        standing.failures = token_list.count(pair.failed) + token_list.count(pair.flying)
        return standing

    def reserve_address(self, fields: Fields, now: int) -> Standing:
        """Follow `reserve`. If that refused, the wait must still satisfy the address."""
        user, standing = self.standing, Standing(now)
        standing.refuse(user.wait, user.layer, user.reason)
        if not user.remembered:
            tally = GuessTally(ADDRESS_TALLY, fields, now, self._limits.address)
            standing.judge(ADDRESS, tally)
            if not standing.wait:
                tally.reserve(self._token, fields, now)
        return standing

    def end(self, fields: Fields, now: int) -> None:
        """Apply the outcome to the user's record."""
        limits = self._limits
        if self.outcome == FAILED:
            pair = GuessTally(self._family, fields, now, limits.pair)
            _make_room(pair, fields, now)
            pair.fail(self._token, fields, now, limits.blocks)
            if pair.offences and pair.blocked_until:
                self._note_offender(pair, fields)
            if limits.account.logs and not self.standing.remembered:
                account = GuessTally(ACCOUNT_TALLY, fields, now, limits.account)
                account.fail(self._token, fields, now)
            return
        self.forgive(self._who, fields, now)
        self.cancel(fields, now)
        if self.outcome == SUCCEEDED and limits.remember and self._is_one_client:
            known = token_list.remove(_remembered(fields, now), self._who.home)
            known = token_list.add(known, now + limits.remember, self._who.home)
            known = known[-MOST_REMEMBERED * token_list.ENTRY_SIZE :]
            fields[_REMEMBERED] = mark(
                _REMEMBERED, token_list.last_time(known), LIMITED // 2, known
            )

    def end_address(self, fields: Fields, now: int) -> None:
        if self.outcome == FAILED:
            address = GuessTally(ADDRESS_TALLY, fields, now, self._limits.address)
            address.fail(self._token, fields, now)
        else:
            self.cancel(fields, now)

    def cancel(self, fields: Fields, now: int) -> None:
        """Give the guess back, in either record, unless it went ahead without the store."""
        if self.outcome == FAILED:
            return
        for family in (self._family, ACCOUNT_TALLY, ADDRESS_TALLY):
            if self._token and self._token in fields.get(family, b""):
                GuessTally(family, fields, now).drop([self._token], fields)

    def forgive(self, who: Identity, fields: Fields, now: int) -> None:
        """After a success, clear its own failures from the pair. A block stays."""
        family = _pair(who.tag)
        if self.outcome == SUCCEEDED and fields.get(family):
            pair = GuessTally(family, fields, now)
            if read_mark(fields, family + OFFENDER)[1] in (b"", who.spelling):
                pair.forgiven_at = pair.offences = 0
                fields.pop(family + OFFENDER, None)
            pair.drop([self._token, *self._own_failures(pair)], fields)

    def _own_failures(self, pair: GuessTally) -> list[bytes]:
        if not pair.failed:
            return []
        names = [self._who, *self.aliases]
        return [
            token
            for _, token in token_list.entries(pair.failed)
            if token[:2] != _SIGNED or any(token == _sign(token[:6], who) for who in names)
        ]

    def _note_offender(self, pair: GuessTally, fields: Fields) -> None:
        family, offender = self._family + OFFENDER, self._who.spelling
        alone = len(self._own_failures(pair)) == token_list.count(pair.failed)
        if not alone or read_mark(fields, family)[1] not in (b"", offender):
            offender = b"several"
        fields[family] = mark(family, pair.forgiven_at, LIMITED, offender)


def inspect(who: Identity | None, fields: Fields, now: int) -> Standing:
    """Say how a user stands at one address, or at the worst of them if `who` is None."""
    pairs = [GuessTally(family, fields, now) for family in _pairs(who, fields)]
    account = GuessTally(ACCOUNT_TALLY, fields, now)
    standing = Standing(now, who is not None and _is_remembered(who, fields, now))
    standing.judge_user(pairs, account)
    standing.failures = sum(token_list.count(pair.failed) for pair in pairs)
    standing.account_failures = token_list.count(account.failed)
    standing.blocked_pairs = sum(pair.blocked_until > 0 for pair in pairs)
    standing.tallies = (*pairs, account)
    return standing


def inspect_address(fields: Fields, now: int) -> Standing:
    tally, standing = GuessTally(ADDRESS_TALLY, fields, now), Standing(now)
    standing.judge(ADDRESS, tally)
    standing.failures = token_list.count(tally.failed)
    return standing


def reset(who: Identity | None, fields: Fields, now: int) -> None:
    """Clear one pair, or all of them and the account. Remembered addresses stay."""
    starts = (PAIR_TALLY, ACCOUNT_TALLY) if who is None else (_pair(who.tag),)
    for family in [family for family in fields if family.startswith(starts)]:
        del fields[family]


def block(who: Identity | None, duration: int, fields: Fields, now: int) -> None:
    tally = GuessTally(ACCOUNT_TALLY if who is None else _pair(who.tag), fields, now)
    tally.blocked_until = max(tally.blocked_until, now + duration)
    _make_room(tally, fields, now)
    tally.save(fields)


def blocked_until(fields: Fields, now: int) -> int:
    """Return when a user's last block ends, at any address, or 0."""
    return max([tally.blocked_until for tally in inspect(None, fields, now).tallies])


def _sign(start: bytes, who: Identity) -> bytes:
    """Nobody can choose a name that signs as another does, since `start` is random."""
    return start + blake2s(start + who.spelling).digest()[:2]


def _pair(tag: bytes) -> bytes:
    return PAIR_TALLY + tag.hex().encode()


def _pairs(who: Identity | None, fields: Fields) -> list[bytes]:
    if who is not None:
        return [_pair(who.tag)]
    return [each for each in fields if is_pair(each)]


def _make_room(pair: GuessTally, fields: Fields, now: int) -> None:
    """In a full record, the pair with the most guesses left gives way to a new one."""
    if len(fields) >= MOST_PAIRS and pair.family not in fields:
        others = _pairs(None, fields)
        if len(others) >= MOST_PAIRS:
            lightest = min(others, key=lambda family: GuessTally(family, fields, now).weight())
            del fields[lightest]
            fields.pop(lightest + OFFENDER, None)


def _remembered(fields: Fields, now: int) -> bytes:
    return token_list.after(token_list.read(fields, _REMEMBERED), now)


def _is_remembered(who: Identity, fields: Fields, now: int) -> bool:
    """Earlier releases remembered the tag alone."""
    known = _remembered(fields, now) if _REMEMBERED in fields else b""
    return bool(known) and (who.home in known or who.tag in known)
