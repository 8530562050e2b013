"""Long lists, which the page holds as data and its script shows a page at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from modelfmt.loading.store import Store
from modelfmt.wording import format_size
from readmodel.facts import listings, timings
from readmodel.facts.subjects import Subject
from readmodel.facts.wording import known, percent
from readmodel.html.markup import Html, chips, inert, join, note, tag

# A figure is its text and the number by which it sorts.
Cell: TypeAlias = str | tuple[str, float | None]
Row: TypeAlias = tuple[str, tuple[Cell, ...]]


def weight_listing(store: Store, subjects: Sequence[Subject]) -> Html | None:
    names = [subject.model.name for subject in subjects if subject.members]
    weights = {name: listings.weight_rows(store, name) for name in names}
    sizes = listings.bytes_by_dtype(weight for rows in weights.values() for weight in rows)
    total = sum(size for _, size in sizes)

    def rows(subject: Subject) -> Iterator[Row]:
        for name, dtype, shape, size in weights[subject.model.name]:
            yield name, (dtype, shape, (format_size(size), size))

    shares = chips(f"{dtype} {format_size(size)} {percent(size, total)}" for dtype, size in sizes)
    listing = _listing("weights", "weights", ("dtype", "shape", "size"), subjects, rows)
    return listing and tag("div.card", shares, listing)


def quant_listing(subjects: Sequence[Subject]) -> Html | None:
    def rows(subject: Subject) -> Iterator[Row]:
        for name, quant in subject.model.quant_info.items():
            yield name, listings.quant_cells(quant)

    listing = _listing("quant_info", "tensors", listings.QUANT_HEADERS, subjects, rows)
    return listing and tag("div.card", note("`real = (q - zero_point) * scale`"), listing)


def layer_listing(subjects: Sequence[Subject]) -> Html | None:
    def rows(subject: Subject) -> Iterator[Row]:
        for profile in subject.model.profiles:
            for name, operator, time in timings.by_layer(profile):
                yield name, (known(profile.name), operator, (timings.duration(time), time))

    listing = _listing("profiles", "layers", ("profile", "operator", "time"), subjects, rows)
    return listing and tag("div.card", listing)


def _listing(
    section: str,
    noun: str,
    headers: Sequence[str],
    subjects: Sequence[Subject],
    rows_of: Callable[[Subject], Iterable[Row]],
) -> Html | None:
    """Rows that differ in name alone share their other cells, which keeps the page small."""
    subjects = [subject for subject in subjects if section in subject.sections]
    names, kind_of_row = [], []
    kinds: dict[tuple[Cell, ...], int] = {}
    for subject in subjects:
        owner = (subject.title,) if len(subjects) > 1 else ()
        for name, cells in rows_of(subject):
            names.append(inert(name))
            kind_of_row.append(kinds.setdefault(owner + cells, len(kinds)))
    if not names:
        return None
    data = {
        "noun": noun,
        "headers": ["name", *["model"] * (len(subjects) > 1), *headers],
        "names": names,
        "kinds": [[inert(c) if isinstance(c, str) else c for c in cells] for cells in kinds],
        "kindOfRow": kind_of_row,
    }
    # Without "<" nothing can end the script element, or start a comment in it.
    encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    fallback = note(f"This list needs script; `readmodel --{section}` prints it as JSON.")
    script = tag("script", Html(encoded), type="application/json")
    return tag("div.listing", join(script, tag("noscript", fallback)))
