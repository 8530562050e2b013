"""What the parsers of text have in common: lines, loggers' prefixes and spreadsheets' numbers."""

from __future__ import annotations

import re
from collections.abc import Sequence

from modelfmt.wording import join_names

NUMBER = r"\d{1,15}(?:\.\d{1,15})?(?:e[-+]?\d{1,2})?"

_INVISIBLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00\ufeff\u200b]")  # colours, NULs, BOMs
_GROUPED_BY_COMMAS = re.compile(r"[1-9]\d{0,2}(?:(?P<mark>[,' ])\d{3})+(?:[.,]\d+)?")
_GROUPED_BY_POINTS = re.compile(r"[1-9]\d{0,2}(?:(?P<mark>[.' ])\d{3})+(?:[.,]\d+)?")


def split_lines(log: str) -> list[str]:
    """Return a log's lines, without what a terminal would not show."""
    return re.split(r"\r*\n|\r", _INVISIBLE.sub("", log).replace("\xa0", " "))


class Prefix:
    """The text that a logger puts before each line, as learned from one example."""

    def __init__(self, example: str) -> None:
        # A logger's prefixes differ only in their numbers, and in the padding of those numbers.
        parts = [r"\d++" if p.isdigit() else re.escape(p) for p in re.findall(r"\d+|\S", example)]
        self._pattern = re.compile("".join(rf"\s*+{part}" for part in parts))

    def strip(self, line: str) -> str:
        match = self._pattern.match(line)
        return line[match.end() :] if match else line


def plain_number(cell: str, delimiter: str) -> str:
    """Turn a spreadsheet's 1,404 into 1404, and its 3,15 into 3.15.

    A spreadsheet separates cells with `;` in the locales that group thousands with a point.
    """
    pattern = _GROUPED_BY_POINTS if delimiter == ";" else _GROUPED_BY_COMMAS
    if grouped := pattern.fullmatch(cell):
        cell = cell.replace(grouped["mark"], "")
    return cell.replace(",", ".") if re.fullmatch(r"\d+,\d+(?:[eE][-+]?\d+)?", cell) else cell


def to_number(text: str | float) -> int | float:
    """Return a whole number as an `int`, so that JSON shows it as the log did."""
    value = float(text)
    return int(value) if value.is_integer() else value


def at_lines(numbers: Sequence[int]) -> str:
    return f"at {'line' if len(numbers) == 1 else 'lines'} {join_names(numbers)}"
