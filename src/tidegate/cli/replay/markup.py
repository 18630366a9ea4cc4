"""Building HTML and SVG as a tree, in which text can never become markup."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from tidegate.cli.output import printable


def element(tag: str, /, *content: Element | str | int, **attributes: object) -> Element:
    """Write `class_` for "class" and `text_anchor` for "text-anchor". Text precedes children."""
    node = Element(tag)
    for name, value in attributes.items():
        text = f"{value:.1f}" if isinstance(value, float) else str(value)
        node.set(name.rstrip("_").replace("_", "-"), text)
    node.text = "".join(printable(part) for part in content if not isinstance(part, Element))
    node.extend(part for part in content if isinstance(part, Element))
    return node
