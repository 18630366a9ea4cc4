"""What the commands know of a limit: from the workers, which publish it, or from the app."""

import json
from typing import Any, Final, NamedTuple
from weakref import WeakSet

from tidegate.controls.poller import controls_of
from tidegate.rates.parsing import DEFAULT_ALGORITHM

BY_ADDRESS: Final = "client_ip"
BY_FUNCTION: Final = "a function"

live_limits: WeakSet[object] = WeakSet()
"""The limits in this process, for a command to find once it has imported an app."""


class Outline(NamedTuple):
    """A limit's settings, with no client's key among them. What is not known is left empty."""

    name: str
    kind: str
    """RULE, or for a limit that the app calls itself RATE, CONCURRENCY or LOGIN."""
    rate: str = ""
    """As it was written, or BY_FUNCTION."""
    algorithm: str = DEFAULT_ALGORITHM
    slots: int | str | None = None
    """A number, or BY_FUNCTION."""
    guesses: tuple[tuple[str, str | None], ...] = ()
    """A login guard's rates, by option."""
    key: str = ""
    """What a rule counts by: BY_ADDRESS, BY_FUNCTION or a header's label. For a login guard,
    BY_FUNCTION if it has its own `normalize`."""
    ipv6_prefix: int = 0
    cost: int = 1
    shadow: bool = False
    covers: str = ""
    options: str = ""

    def dumps(self) -> str:
        usual = self._field_defaults
        return json.dumps({k: v for k, v in self._asdict().items() if v != usual.get(k, v)})


def read_outline(name: str, kind: str, text: str) -> Outline:
    """Undo `dumps`. A store may hold a bare name, or fields that this release does not know."""
    fields = json.loads(text or "{}")
    fields["guesses"] = tuple(map(tuple, fields.get("guesses", ())))
    return Outline(name, kind, **{k: fields[k] for k in Outline._field_defaults if k in fields})


def publish(limit: Any, outline: Outline) -> None:
    """Let the commands find a limiter or guard. A later outline replaces an earlier one."""
    limit.outline = outline
    live_limits.add(limit)
    controls_of(limit.store).introduce(outline.name, outline.kind, outline.dumps())
