"""Header fields, in whichever form a client library holds them."""

from __future__ import annotations

import re
from collections.abc import Iterable

Text = str | bytes
Fields = Iterable[tuple[Text, Text]]

_MOST_NAMES = 1024
_LONGEST_NAME = 100


class NameMatcher(dict[Text, bool]):
    """Says whether a name fits a pattern. It remembers, as every call repeats the same names."""

    def __init__(self, pattern: str) -> None:
        self._fits = re.compile(pattern, re.IGNORECASE).fullmatch

    def __missing__(self, name: Text) -> bool:
        if len(name) > _LONGEST_NAME:
            return False
        if len(self) >= _MOST_NAMES:
            self.clear()
        fits = self[name] = self._fits(as_text(name)) is not None
        return fits


def as_text(value: Text) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")


def by_name(fields: Fields) -> dict[str, str]:
    """Return the fields under lowercase names, with repeated lines joined by commas."""
    lines: dict[str, list[str]] = {}
    for name, value in fields:
        lines.setdefault(as_text(name).lower(), []).append(as_text(value).strip())
    # A proxy may repeat a line word for word, which leaves a single value a single value.
    return {name: ", ".join(dict.fromkeys(values)) for name, values in lines.items()}
