"""What each byte of a file is for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from modelfmt.loading.store import Region

# In the order of the legend.
KINDS = {
    "header": "header",
    "program": "program",
    "weights": "weights",
    "data": "data files",
    "attachment": "attachments",
    "padding": "padding",
    "superseded": "metadata from before an edit",
    "metadata": "metadata",
    "unlisted": "unlisted",
}


class Run(NamedTuple):
    """One region, or neighbours that are each too small to draw."""

    start: int
    end: int
    sizes: Counter[str]
    """Its bytes by kind."""
    name: str


def merged(regions: Iterable[Region], smallest: float) -> list[Run]:
    """At most two runs for each `smallest` bytes, and one more."""
    runs: list[Run] = []
    for start, end, kind, name in regions:
        last = runs[-1] if runs else None
        if last and end - start < smallest and last.end - last.start < smallest:
            last.sizes[kind] += end - start
            runs[-1] = Run(last.start, end, last.sizes, name if name == last.name else "")
        else:
            runs.append(Run(start, end, Counter({kind: end - start}), name))
    return runs
