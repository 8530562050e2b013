"""A picture of the file from its first byte to its last, and the files that it holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from modelfmt.loading.store import CONTAINER, REPORT, Store
from modelfmt.wording import format_size
from readmodel.facts.listings import file_users
from readmodel.facts.wording import known, left_out, percent
from readmodel.html.markup import Content, Html, key, note, rect, table, tag, value
from readmodel.html.regions import KINDS, Run, merged

_FINEST = 1 / 240  # of the file; about four pixels
_MAX_FILES = 200
_DIGEST_DIGITS = 12


def file_cards(store: Store, model: str | None) -> list[Html]:
    if store.format == REPORT or store.source.size == 0:
        return []
    has_list = store.format == CONTAINER or len(store.files()) > 1
    return [tag("div.card", _map(store), _files(store, model) if has_list else None)]


def _map(store: Store) -> list[Html | None]:
    size = store.source.size
    runs = merged(store.regions(), size * _FINEST)
    totals = sum((run.sizes for run in runs), Counter[str]())
    legend = (
        tag(
            "li",
            (key(kind, label), " ", tag("b", format_size(totals[kind])), " "),
            tag("small", percent(totals[kind], size)),
        )
        for kind, label in KINDS.items()
        if totals[kind]
    )
    rects = (_stripes(run, size) for run in runs)
    caveat = "Only weights that are stored as plain arrays are marked; all else counts as program."
    return [
        tag("svg.map", rects, role="img", aria_label="the file from start to end"),
        tag("p.spread.axis", tag("span", "0"), tag("span", f"{size:,} bytes")),
        tag("ul.legend", legend),
        None if store.format == CONTAINER else note(caveat),
    ]


def _stripes(run: Run, file_size: int) -> Iterator[Html]:
    """Where a run mixes kinds, each takes its share of the width."""
    at = run.start
    for kind, size in run.sizes.items():
        what = f"{KINDS[kind]} ({run.name})" if run.name else KINDS[kind]
        tooltip = f"{what}: {format_size(size)} in bytes {run.start:,} to {run.end:,}"
        yield rect(kind, at / file_size, size / file_size, tooltip=tooltip)
        at += size


def _files(store: Store, model: str | None) -> list[Html]:
    files, users = list(store.files(model).values()), file_users(store)
    rows: list[list[Content]] = [
        [
            file.name,
            file.role,
            value(known(file.format)),
            users.get(file.name, ""),
            "missing" if file.size is None else format_size(file.size),
            "" if file.offset is None else f"{file.offset:,}",
            file.digest and tag("code", file.digest[:_DIGEST_DIGITS], title=file.digest),
        ]
        for file in files[:_MAX_FILES]
    ]
    headers = ("file", "role", "format", "used by", "size", "offset", "blake3")
    content = [table(headers, rows, figures=(4, 5, 6))] if rows else []
    if len(files) > _MAX_FILES:
        content.append(note(left_out(len(files) - _MAX_FILES, "file", "--files")))
    return content
