"""Finding the limits that decorators have put on a Flask or Django view."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPMethod
from typing import Any

from tidegate.errors import ConfigError
from tidegate.web.routes import Declared

HANDLERS = tuple(method.lower() for method in HTTPMethod)


def mark(wrapper: object, declared: Declared) -> None:
    # Each limit has an attribute of its own, so that decorators which copy them lose none.
    setattr(wrapper, f"_tidegate_limit_{id(declared)}", declared)


def check_view(view: object) -> None:
    if not callable(view):
        raise ConfigError(
            f"limit(...) decorates a view, not {type(view).__name__}; check that it has its "
            'parentheses, as in @limit("3/hour")'
        )


def layers(view: Any) -> list[Any]:
    """Return a view and the functions that its decorators wrap, the outermost first."""
    found = [view]
    for layer in found:
        found += [inner for inner in _wrapped_by(layer) if inner not in found]
    return found


def limits_on(view: Any) -> list[Declared]:
    """Return the limits that a function's decorators enforce, the innermost first."""
    marks = (
        mark for layer in layers(view)[::-1] for mark in getattr(layer, "__dict__", {}).values()
    )
    return list(dict.fromkeys(mark for mark in marks if isinstance(mark, Declared)))


def label_limits(
    label: str, view: Any, view_class: type | None, handlers: Iterable[str] = HANDLERS
) -> dict[Declared, str]:
    """Label a view's limits by its route, and those on a class's handlers by the handler too."""
    labels = dict.fromkeys(limits_on(view), label)
    for name in ("dispatch", "dispatch_request", *handlers):
        for base in view_class.__mro__ if view_class else ():
            for declared in limits_on(vars(base).get(name)):
                labels.setdefault(declared, label if "dispatch" in name else f"{label} {name}")
    return labels


def _wrapped_by(layer: Any) -> list[Any]:
    if hasattr(layer, "__wrapped__"):
        return [layer.__wrapped__]
    # A decorator that does without functools.wraps still holds its view in a closure.
    inner = []
    if inspect.isfunction(layer) and layer.__code__.co_flags & inspect.CO_VARARGS:
        for cell in layer.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                inner.append(cell.cell_contents)
    return [each for each in inner if inspect.isfunction(each)]
