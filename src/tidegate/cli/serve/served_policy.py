"""The policy that the service follows, held to what a gateway can enforce."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from tidegate.cli.policies import policy_settings
from tidegate.errors import ConfigError
from tidegate.gate.reloading import LivePolicy
from tidegate.gate.settings import Settings
from tidegate.runtime.log import log
from tidegate.stores.memory.store import MemoryStore


def served_policy(
    path: str, last_good: str, store: str | None, workers: int
) -> LivePolicy[Settings]:
    """`last_good` keeps a copy of the file, for workers that start while it is bad."""

    def load() -> Settings:
        text = None
        with suppress(OSError):
            text = Path(path).read_bytes()
        settings = policy_settings(path, store)
        _check(settings, path, workers)
        draft = Path(f"{last_good}.{os.getpid()}")
        try:
            if text == Path(path).read_bytes():
                draft.write_bytes(text)
                draft.replace(last_good)
        except OSError as error:
            log.warning("cannot keep a copy of the policy: %s", error)
        return settings

    policy = LivePolicy(path, load)
    try:
        policy.start(load())
    except ConfigError:
        if not os.path.exists(last_good):
            raise
        policy.stale = True
        policy.start(policy_settings(last_good, store))
    return policy


def _check(settings: Settings, path: str, workers: int) -> None:
    for limit in settings.limits.all:
        rule = limit.rule
        if rule.counts or limit.limiter is None or limit.slots:
            option = "count" if rule.counts else "concurrency"
            raise ConfigError(
                f"{path}: rule {rule.name!r} has {option}, which needs the response, and "
                "a gateway never tells that; leave it out, or use the middleware"
            )
        if isinstance(limit.limiter.store, MemoryStore) and workers > 1:
            raise ConfigError(
                "with memory://, each worker would allow the whole limit; "
                "use another store, or --workers 1"
            )
