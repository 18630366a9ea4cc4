"""What a worker tells its store: its limits, the handles that it logs, and reports for `top`."""

import os
from typing import NamedTuple

from tidegate.algorithms.meter import DAY
from tidegate.algorithms.operations import look
from tidegate.algorithms.record import Fields
from tidegate.controls.pages import USERS, Page
from tidegate.controls.replica import Send
from tidegate.runtime.cache import Cache
from tidegate.runtime.clock import SECOND
from tidegate.runtime.log import log
from tidegate.stores.base import Store

ANY_NAME = "\0"
"""Stands for the limits of a process that has too many to list."""
APP = "app"
"""The kind of entry whose name is an unnamed rule's, a NUL, and that of an app that has it."""
PROXIES = "proxies"
"""The kind of entry whose name is an app's `trusted_proxies`."""
RULE = "rule"
"""The kind of limit that a gate decides on. Its limiters have entries of their own too."""
SEAL = "seal"
"""The kind of entry whose name is a random key, by which a receipt proves its store."""
INTRODUCE_EVERY = 60 * SECOND
INTRODUCTION_LASTS = 30 * DAY
_CHECK_EVERY = 5 * SECOND
_MOST_NAMES = 800  # it leaves room on their page for ANY_NAME and the seals


class Published(NamedTuple):
    secret: str
    kind: str
    name: str
    seen: int
    facts: str


class Heartbeat:
    def __init__(self, secret: str) -> None:
        self._secret = secret
        self.unsent: Cache[tuple[Page, str], tuple[str, int]] = Cache(1000)
        """By page and key, a value and how long it lasts."""
        self._facts = {"none ": ""}  # a worker with no limits still obeys denials
        self._told: dict[str, str] = {}
        self._logged: set[str] = set()
        self._check_at = 0
        self.rules: set[str] = set()
        """The names of the rules that any worker has on the store."""
        self._seal = ""
        self.seals: set[str] = set()
        """The store's, as far as this process has seen or made them."""

    def seal(self) -> str:
        """Return the key for this process's receipts."""
        if not self._seal:  # in an outage; `sign_off` sends it, if no beat does
            label = f"{self._secret} {SEAL} {self._choose_seal()}"
            self.unsent.put((USERS, label), ("", INTRODUCTION_LASTS))
        return self._seal

    def learn_seals(self, users: Fields, now: int) -> None:
        self.seals = self.seals | {each.name for each in _parse(users, now) if each.kind == SEAL}

    def introduce(self, kind: str, name: str, facts: str) -> bool:
        """Return whether the name is new. New facts alone wait for the next check."""
        label = f"{kind} {name}"
        if label not in self._facts and len(self._facts) >= _MOST_NAMES:
            label, facts = f"{kind} {ANY_NAME}", ""
        is_new, self._facts[label] = label not in self._facts, facts
        if is_new:
            self._check_at = 0
        return is_new

    async def beat(self, send: Send, now: int) -> None:
        """Write what is due. What a StoreError holds back is due at the next beat."""
        for (page, key), (value, lasts) in self.unsent.copy().items():
            await send(page.setting({key: value}, lasts))
            self.unsent.pop((page, key), None)
        if not 0 < self._check_at - now <= _CHECK_EVERY:
            await self._renew_names(send)

    def _choose_seal(self) -> str:
        seal = min(self.seals, default=os.urandom(16).hex())
        self.seals, self._facts[f"{SEAL} {seal}"], self._seal = self.seals | {seal}, "", seal
        return seal

    async def _renew_names(self, send: Send) -> None:
        """Write only what is new, old or missing, as it is once the store has been emptied."""
        fields, now = await send(look(USERS.place))
        if not self._seal:
            self.learn_seals(fields, now)
            self._choose_seal()
        recent = USERS.entries(fields, now + INTRODUCTION_LASTS - INTRODUCE_EVERY)
        secret, own, due = self._secret, self._facts.copy(), {}
        for label, facts in own.items():
            found = recent.get(f"{secret} {label}")
            # Two deploys that disagree on the facts must not overwrite each other at every beat.
            if found is None or facts not in (found.value, self._told.get(label)):
                due[f"{secret} {label}"] = facts
        if due:
            await send(USERS.setting(due, INTRODUCTION_LASTS))
            fields, now = await send(look(USERS.place))
        self._told = own
        if len(own) == len(self._facts):  # or a name has come meanwhile
            self._check_at = now + _CHECK_EVERY
        users = _parse(fields, now)
        self.rules = {each.name for each in users if each.kind == RULE}
        for rule, clash in _clashes(users, now, secret).items():
            if f"rate {rule}" in own and clash not in self._logged:
                self._logged.add(clash)
                log.error("%s", clash)


def published(store: Store) -> list[Published]:
    """Return the limits and proxies that workers have had on `store` in the last 30 days."""
    return [each for each in _parse(*store.run(look(USERS.place))) if each.kind not in (APP, SEAL)]


def clashes(store: Store) -> list[str]:
    """Return a message for each unnamed rule that several apps have just used on `store`."""
    fields, now = store.run(look(USERS.place))
    return list(_clashes(_parse(fields, now), now, fingerprint(store)).values())


def fingerprint(store: Store) -> str:
    """Return what tells one TIDEGATE_SECRET from another."""
    return store.digests.of(ANY_NAME, "secret")[:4].hex()


def _parse(fields: Fields, now: int) -> list[Published]:
    found = []
    for label, entry in USERS.entries(fields, now).items():
        secret, kind, name = label.split(" ", 2)
        found.append(Published(secret, kind, name, entry.expires - INTRODUCTION_LASTS, entry.value))
    return found


def _clashes(users: list[Published], now: int, secret: str) -> dict[str, str]:
    apps: dict[str, set[str]] = {}
    for each in users:
        if (each.secret, each.kind) == (secret, APP) and each.seen > now - 5 * INTRODUCE_EVERY:
            rule, _, app = each.name.partition("\0")
            apps.setdefault(rule, set()).add(app)
    return {
        rule: f"the apps {' and '.join(map(repr, sorted(names)))} have the limit {rule!r} on "
        "one store, so a client's requests to one use up its allowance at the other. Name each "
        f"rule, as in Rule({min(names)!r}, RATE) or limit(RATE, name={min(names)!r}); to share the "
        "count, give them one name"
        for rule, names in apps.items()
        if len(names) > 1
    }
