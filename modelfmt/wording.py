"""Counts, lists and sizes as they are written for people."""

from __future__ import annotations

import re
from collections.abc import Sequence

from modelfmt.errors import UsageError

_MAX_LISTED = 5
_SIZE = r"(?ai)\s*(\d{1,20})(?:\.(\d{1,20}))?\s*(?:([kmgt])(i?)b|b|bytes?)?\s*"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_names(items: Sequence[object]) -> str:
    """Join items as in `9, 11 and 13`. Of a long list, only the first few are named."""
    words = [str(item) for item in items[:_MAX_LISTED]]
    if len(items) > _MAX_LISTED:
        words.append(f"{len(items) - _MAX_LISTED} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def shorten(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 3] + "..."


def parse_size(size: int | str) -> int:
    """Return the bytes that `1048576`, `1.5MB` (decimal) or `2 GiB` (binary) stands for."""
    match = re.fullmatch(_SIZE, str(size))
    whole, decimals, prefix, binary = match.groups("") if match else ("", "", "", "")
    if not whole or (decimals and not prefix):
        raise UsageError(f"{size!r} is not a size; write bytes, or a unit as in 512MB or 2GiB")
    unit = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
    return int(int(whole + decimals) * unit // 10 ** len(decimals))


def format_size(size: int | None) -> str:
    """Return a number of bytes in binary units, such as `1.5 MiB`."""
    from decimal import Decimal  # It is slow to import, and printing JSON does not need it.

    if size is None:
        return "unknown"
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            return f"{Decimal(size) / 1024**power:.1f} {unit}"  # A float could overflow.
    return f"{size} B"
