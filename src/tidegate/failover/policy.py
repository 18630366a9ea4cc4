# Compiled by mypyc.
"""A store under an outage policy. Every caller reaches its store through one of these."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from time import monotonic_ns
from types import MethodType
from typing import Any, Final, TypeVar, final
from weakref import WeakSet

from tidegate.algorithms.admission import OFFENCES, Claim, Outcome
from tidegate.algorithms.corrections import Charge, Correction
from tidegate.algorithms.merging import impose
from tidegate.algorithms.operations import Admit, Amend, Edit, Fetched, Operation, Verdict
from tidegate.algorithms.record import BLOCK, dump, expiry, load
from tidegate.controls.poller import controls_of
from tidegate.errors import (
    ConfigError,
    NewerFormatError,
    NotAppliedError,
    StoreBusyError,
    StoreError,
)
from tidegate.failover.backlog import backlog_for
from tidegate.failover.default_store import default_store, on_default, shared_store
from tidegate.failover.flags import BUSY, DEGRADED, UNAVAILABLE, UNCHARGED, Mode
from tidegate.runtime.background import HAS_THREADS
from tidegate.runtime.clock import SECOND
from tidegate.runtime.io import BLOCKING, IO, run_now
from tidegate.runtime.log import log
from tidegate.runtime.native import mypyc_attr
from tidegate.stores.base import Store
from tidegate.stores.host import HostStore
from tidegate.stores.host_records import HostRecords

T = TypeVar("T")

POLICIES: Final = ("local", "allow", "deny", "raise")

_UNDONE_WITHIN: Final = 60 * SECOND
_told_of_newer_format: Final[WeakSet[Store]] = WeakSet()


def check_policy(policy: object) -> str:
    if not isinstance(policy, str) or policy not in POLICIES:
        raise ConfigError(f"on_outage must be one of {', '.join(POLICIES)}, not {policy!r}")
    return policy


def exact_failover(user: str, store: object, on_outage: object) -> Failover:
    failover = Failover(store, on_outage)
    if not failover.store.exact:
        raise ConfigError(
            f"{user} needs exact counts, and {failover.store.location} is approximate; "
            "use Durable Objects (cloudflare+https://) or another exact store"
        )
    return failover


@final
@mypyc_attr(weakrefs=True)
class Failover:
    """If the store fails, the policy decides (`admit`, `ask`), the change is delivered later
    (`amend`, `let_go`), or the failure is raised (`command`). Results come with their mode.
    """

    def __init__(self, store: object, on_outage: object = "local") -> None:
        self.on_outage = check_policy(on_outage)
        if store is None:
            self.store = default_store()
            on_default.add(self)
        else:
            self.store = store if isinstance(store, Store) else shared_store(store)

    @property
    def store(self) -> Store:
        return self._store

    @store.setter
    def store(self, store: Store) -> None:
        self._store = store
        self.controls = controls_of(store)
        self.remote = store.remote
        self._shared = store.shared
        self._known = store.known
        self._direct: HostRecords | None = None
        """Where `store.run` leads, if compiled code can go straight there."""
        if isinstance(store, HostStore) and store.run == MethodType(HostStore.run, store):
            self._direct = store.records
        self._backlog = backlog_for(store)
        self._owed = self._backlog.owed
        self._fallback = self._backlog.fallback
        if os.name == "posix" and HAS_THREADS:  # elsewhere, workers share no host store
            self.controls.replica.host = self._fallback

    def admit_now(self, admit: Admit) -> tuple[Verdict, Mode]:
        """Decide hits, blocking if the store is remote."""
        try:
            return self._at_hand(admit) or run_now(self.send(BLOCKING, admit)), 0
        except StoreError as error:
            return self._admit_without_store(admit, error)

    async def admit(self, io: IO, admit: Admit) -> tuple[Verdict, Mode]:
        try:
            return self._at_hand(admit) or await self.send(io, admit), 0
        except StoreError as error:
            return self._admit_without_store(admit, error)

    async def ask(
        self, io: IO, edit: Edit[T], undo: Edit[None] | None = None
    ) -> tuple[T | None, Mode]:
        """Read, or take a place. The result is None if the policy or a busy store refuses.

        If the store may have given the place without its caller hearing so, `undo` follows.
        """
        if self.remote and (refusal := self._at_hand(edit)) is not None:
            return refusal, 0
        try:
            return await self.send(io, edit), 0
        except BaseException as error:
            if undo is not None and (len(edit.steps) > 1 or not self._surely_missed(error)):
                self._backlog.add_edit(self._store, undo, _UNDONE_WITHIN)
            if not isinstance(error, StoreError):
                raise
            return self._decide(edit, error)

    async def read(self, io: IO, edit: Edit[T]) -> tuple[T, Mode]:
        """Ask a question whose answer cannot be a refusal."""
        result, mode = await self.ask(io, edit)
        if result is None:
            kind, state = (StoreBusyError, "busy") if mode & BUSY else (StoreError, "down")
            raise kind(f"store {self._store.location} is {state}")
        return result, mode

    async def let_go(self, io: IO, ending: Edit[Any], mode: Mode, lasts: int) -> None:
        """End a place that was taken in `mode`: now, or else within `lasts` microseconds.

        The ending must be harmless to repeat.
        """
        if mode:
            self.on_this_host(ending)
        try:
            await self.send(io, ending)
        except BaseException as error:
            self._backlog.add_edit(self._store, ending, lasts)
            if not isinstance(error, StoreError):
                raise
            if not mode and not isinstance(error, StoreBusyError):
                self.on_this_host(ending)

    def let_go_later(self, ending: Edit[Any], mode: Mode, lasts: int) -> None:
        if mode:
            self.on_this_host(ending)
        self._backlog.add_edit(self._store, ending, lasts)

    async def amend(self, io: IO, corrections: Sequence[Correction], owed: bool = True) -> bool:
        """Make corrections exactly once: now, or when the store is back. Return as `Amend` does.

        Unless they are `owed` for a charge that was made, the policy says whether they are kept.
        """
        amend = Amend(corrections)
        try:
            if self._owed:
                await self._backlog.catch_up(io, self._store, amend.keys)
            if self.remote and self._store.exact:
                amend = self._backlog.seal(corrections)
            taken = await self.send(io, amend)
        except BaseException as error:
            failed = isinstance(error, StoreError) and not isinstance(error, StoreBusyError)
            kept = owed or not failed or self.on_outage == "local"
            try:
                if failed:  # first, since the host's count starts with what is already owed
                    self.on_this_host(Amend(corrections))
            finally:
                if not kept or isinstance(error, NewerFormatError):
                    self._backlog.acknowledge(amend)
                elif amend.sender:
                    self._backlog.keep(self._store, amend)
                else:
                    self.amend_later(corrections)
            if not isinstance(error, StoreError) or (not owed and self._raises(error)):
                raise
            return True
        if amend.sender:
            self._backlog.acknowledge(amend)
        return taken

    def owes(self, corrections: Sequence[Correction]) -> bool:
        """Return whether the store may have yet to hear of any of these."""
        return any(each.key in self._owed for each in corrections)

    def amend_later(self, corrections: Sequence[Correction]) -> None:
        if self._store.exact:
            self._backlog.add(self._store, corrections)

    async def command(self, io: IO, edit: Edit[T], name: str) -> T:
        """Make a change that is meant for every host, so that a store's failure is raised."""
        try:
            return await self.send(io, edit)
        except StoreError as error:
            if isinstance(error, StoreBusyError) or self._raises(error):
                raise
            unsure = f"the {name} may not have reached {self._store.location}; repeat it later"
            if self.on_this_host(edit):
                unsure = f"done on this host for the length of the outage, but {unsure}"
            raise StoreError(f"{unsure} ({error})") from error

    async def reset(self, io: IO, edit: Edit[T], name: str = "reset") -> T:
        """Make a command that also clears what outages have counted on this host."""
        result = await self.command(io, edit, name)
        if self._store.shared:
            self._fallback.repeat(edit)
        return result

    def on_this_host(self, operation: Operation[Any]) -> bool:
        """Run `operation` where on_outage="local" counts. Returns whether that is the policy."""
        if self.on_outage == "local":
            self._fallback.run(operation)
        return self.on_outage == "local"

    async def send(self, io: IO, operation: Operation[T]) -> T:
        """Run `operation` on the store, after what its keys are owed, with no policy."""
        store, asked, refused = self._store, monotonic_ns(), False
        try:
            if self._owed:
                await self._backlog.catch_up(io, store, operation.keys)
            result = await store.perform(io, operation) if self.remote else store.run(operation)
            refused = self._note_if_refusal(operation, result, asked)
        finally:
            if self.remote and not (refused or isinstance(operation, Admit)):
                self._known.distrust(operation.keys)
        return result

    def _at_hand(self, operation: Operation[T]) -> T | None:
        """Return a result that takes no waiting: a server's last refusal, or this host's word."""
        if self.remote:
            return self._known.recall(operation, monotonic_ns())
        if self._direct is None or self._owed:
            return None
        result = self._direct.run(operation)
        self._note_if_refusal(operation, result, 1)
        return result

    def _note_if_refusal(self, operation: Operation[T], result: T, asked: int) -> bool:
        refused = self._shared and operation.is_refusal(result)
        if refused:
            self._known.note_refusal(operation.keys, asked)
        return refused

    def _decide(self, operation: Operation[T], error: StoreError) -> tuple[T | None, Mode]:
        """Return the policy's result, or None in a mode that refuses."""
        store = self._store
        if isinstance(error, StoreBusyError):
            return None, BUSY
        if self._raises(error):
            raise error
        if isinstance(error, NewerFormatError) and store not in _told_of_newer_format:
            _told_of_newer_format.add(store)
            log.error("on_outage applies to some keys of %s: %s", store.location, error)
        if self.on_outage == "deny":
            return None, DEGRADED | UNAVAILABLE
        if self.on_outage == "allow":
            nothing = Fetched(dict.fromkeys(operation.keys, b""))
            return operation.perform(nothing, self._fallback.now()), DEGRADED
        return self._fallback.run(operation), DEGRADED

    def _admit_without_store(self, admit: Admit, error: StoreError) -> tuple[Verdict, Mode]:
        claims = admit.claims
        verdict, mode = self._decide(admit, error)
        if verdict is None:
            wait = SECOND // 20 if mode & BUSY else SECOND
            refusals = [Outcome(wait, b"", self._fallback.now(), b"") for _ in claims]
            return (all(claim.terms.shadow for claim in claims), refusals), mode
        if self.on_outage != "local":
            return verdict, mode | UNCHARGED
        if not admit.peek and self._store.exact and not isinstance(error, NewerFormatError):
            # A hit that the store may have counted is not sent again.
            charged = verdict[0] and self._surely_missed(error)
            for claim, outcome in zip(claims, verdict[1], strict=True):
                if charged and claim.cost and outcome.wait <= claim.patience:
                    self.amend_later([Charge(claim.terms, claim.key, claim.cost, outcome.now)])
                self._owe_new_block(claim, outcome)
        return verdict, mode

    def _owe_new_block(self, claim: Claim, outcome: Outcome) -> None:
        """A block can outlast the usage that started it, so the store is told of it too."""
        fields = load(outcome.spared, outcome.now) if claim.terms.blocks and outcome.wait else {}
        if expiry(fields.get(BLOCK, b"")) - outcome.now in claim.terms.blocks:
            marks = dump({family: fields.get(family, b"") for family in (BLOCK, OFFENCES)})
            block: Edit[None] = Edit((claim.terms.name, claim.key), partial(impose, marks))
            self._backlog.add_edit(self._store, block, expiry(marks) - outcome.now)

    def _surely_missed(self, error: BaseException) -> bool:
        refused = isinstance(error, (NotAppliedError, StoreBusyError, NewerFormatError))
        return refused or (isinstance(error, StoreError) and not self.remote)

    def _raises(self, error: StoreError) -> bool:
        # A later release's record on this very host is a mistake in a deploy, and no outage.
        mistake = isinstance(error, NewerFormatError) and not self.remote
        return self.on_outage == "raise" or mistake
