"""HTML in which everything is text unless it was built here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple, TypeAlias

from modelfmt.terminal import printable
from readmodel.facts.wording import UNKNOWN, clipped


class Html(str):
    """Markup, which is not escaped again."""

    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


class Span(NamedTuple):
    """A stretch of a bar."""

    kind: str
    size: float
    tooltip: str = ""


def inert(text: str) -> str:
    """Control codes and changes of direction are spelt out, as in a terminal."""
    return printable(clipped(text))


def join(*content: Content) -> Html:
    parts = []
    for item in content:
        if isinstance(item, str):
            parts.append(item if isinstance(item, Html) else escape(inert(item)))
        elif item is not None:
            parts.append(join(*item))
    return Html("".join(parts))


def tag(selector: str, *content: Content, **attributes: object) -> Html:
    """`tag("p.note", text, aria_label=...)`: a name, then its classes, as in CSS."""
    name, *classes = selector.split(".")
    stated = {"class": " ".join(classes) or None, **attributes}
    pairs = "".join(
        f' {key.replace("_", "-")}="{escape(inert(str(value)))}"'
        for key, value in stated.items()
        if value is not None
    )
    is_void = name in ("input", "meta")
    return Html(f"<{name}{pairs}>" + ("" if is_void else f"{join(*content)}</{name}>"))


def value(text: str, selector: str = "span") -> Html:
    return tag(selector + ".unknown" * (text == UNKNOWN), text)


def note(words: str) -> Html:
    """A sentence of ours, with its `commands` set as code."""
    pieces = enumerate(words.split("`"))
    return tag("p.note", (tag("code", piece) if index % 2 else piece for index, piece in pieces))


def chips(items: Iterable[str]) -> Html:
    return tag("ul.chips", (tag("li", item) for item in items))


def key(kind: str, label: str) -> Html:
    """An entry of a legend."""
    return tag("span.key", tag("svg", rect(kind, 0, 1), aria_hidden="true"), label)


def rect(
    kind: str, left: float, width: float, top: float = 0, height: float = 1, tooltip: str = ""
) -> Html:
    """In shares of its picture. As attributes, since the page's policy forbids inline styles."""
    box = {"x": left, "y": top, "width": width, "height": height}
    sides = {side: f"{share:.3%}" for side, share in box.items()}
    return tag(f"rect.{kind}", tag("title", tooltip) if tooltip else None, **sides)


def bar(spans: Sequence[Span], scale: float) -> Html:
    """Only a picture of figures that stand beside it."""
    rects, start = [], 0.0
    for kind, size, tooltip in spans:
        if size > 0:
            rects.append(rect(kind, start / scale, size / scale, tooltip=tooltip))
            start += size
    return tag("svg.bar", rects, aria_hidden="true")


def table(
    headers: Sequence[str], rows: Iterable[Sequence[Content]], *, figures: Sequence[int] = ()
) -> Html:
    """The first column holds names; those numbered in `figures` are aligned as numbers."""
    looks = [".figure" if i in figures else "" if i else ".name" for i in range(len(headers))]

    def line(cell: str, cells: Sequence[Content]) -> Html:
        return tag("tr", (tag(cell + look, c) for look, c in zip(looks, cells, strict=True)))

    body = tag("tbody", (line("td", row) for row in rows))
    return tag("div.scroll", tag("table", tag("thead", line("th", headers)), body))
