"""HTML in which every string is text unless it was made here."""

from __future__ import annotations

import html
from typing import Iterable, Union

from ...._base.text import printable


class Markup(str):
    """Text that is HTML already, and is not escaped again."""

    __slots__ = ()


Content = Union[str, None, Iterable["Content"]]


def join(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(html.escape(printable(content)))
    return Markup("".join(map(join, content or ())))


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """`name` may carry classes, as in "p.note". An underscore in an attribute becomes a hyphen."""
    name, *classes = name.split(".")
    pairs = {"class": " ".join(classes) or None, **attributes}
    listed = "".join(
        f' {key.replace("_", "-")}="{join(str(value))}"'
        for key, value in pairs.items()
        if value is not None
    )
    return Markup(f"<{name}{listed}>{join(content)}</{name}>")


def section(title: str, *content: Content) -> Markup:
    """A section with a title, or nothing if there is no content."""
    body = join(content)
    return tag("section", tag("h2", title), body) if body else Markup("")
