"""Counts and lists as they stand in a sentence."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal

from modelfmt.errors import UsageError

_MAX_LISTED = 5


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_names(items: Sequence[object]) -> str:
    """As in `9, 11 and 13`, cut short where there are many."""
    words = [str(item) for item in items[:_MAX_LISTED]]
    if len(items) > _MAX_LISTED:
        words.append(f"{len(items) - _MAX_LISTED} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def shorten(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 3] + "..."


_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?)b|b|bytes?)?\s*", re.I | re.A)


def parse_size(size: int | str) -> int:
    """Bytes from `1048576`, `1.5MB` (decimal) or `2 GiB` (binary)."""
    match = _SIZE.fullmatch(str(size))
    if not match or ("." in match[1] and not match[2]):
        raise UsageError(f"{size!r} is not a size; write bytes, or a unit as in 512MB or 2GiB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)


def format_size(size: int | None) -> str:
    if size is None:
        return "unknown"
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            return f"{Decimal(size) / 1024**power:.1f} {unit}"  # a float could overflow
    return f"{size} B"
