"""`--markdown`: a short summary for a pull request or a CI job, in GitHub's Markdown.

A command calls `add_output_flags`, does its work inside `summarize`, and describes the result:

    with markdown.summarize("diff", wanted=args.markdown) as summary:
        result = diff(args.old, args.new)
        summary.verdict("2 changes, 1 breaking", passed=result.ok)
        summary.table(("what", "change"), breaking_rows, title="Breaking")
        summary.fold("Not breaking").table(("what", "change"), other_rows)

No method takes markup, so text from a model cannot become any. Backslashes would not be enough:
GitHub finds mentions, references, emoji and math in the rendered text, everywhere but in code. So
only ordinary words and numbers are written as they are, and everything else becomes a code span.
"""

from __future__ import annotations

import io
import re
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from modelfmt.errors import describe_error
from modelfmt.terminal import printable
from modelfmt.wording import pluralize

MAX_CHARACTERS = 16_000  # so that four summaries fit in one comment, which may have 65,536
MAX_ROWS = 50  # of one list or table
_MAX_TEXT_CHARACTERS = 500  # of one cell, item or paragraph
_MAX_UNFOLDED_WARNINGS = 8
_NOTE_CHARACTERS = 60  # the room that is kept for saying what was left out
_MARKS = {True: "\N{WHITE HEAVY CHECK MARK} ", False: "\N{CROSS MARK} ", None: ""}

# A word, without the punctuation around it. A quotation or a shape such as `[1, 3]` counts as one
# word, and so does a command or a flag that one of our messages has put in backticks.
_WORD = r"""(?x)
    (?P<before> \(? )
    (?: `(?P<command> (?:--|modelfmt\ |readmodel\ ) [\w\ =.,-]+ )`
      | (?P<word> '[^']*' | "[^"]*" | (?: \[[^][]*\] | \([^()\ ]*\) | [^\ ] )+? ) )
    (?P<after> \)? (?: \.\.\. | [.,;:] )? ) (?= \ | $ )
"""
# The words that mean nothing to Markdown or to GitHub. A hyphen before a digit may make a reference
# to an issue, as in GH-12, and a repository can define others like it.
_ORDINARY = r"""(?xi)
    (?! .*[0-9a-f]{7} | .*ghsa- )                    # not a commit or a security advisory
    (?: ['"]? [^\W_]+ (?: [-'](?!\d)[^\W_]+ )* ['"]? # int8, speed-up, 'name'
      | [-+]? \d+ (?: [.,]\d+ )* [%x]?               # -1,024.5, 12%, 1.5x
      | top-[15] | -> | >= | = | \? )
"""


class Code(str):
    """A name that is shown as code even if it is an ordinary word."""

    __slots__ = ()


def add_output_flags(parser: ArgumentParser) -> None:
    """Add `--json` and `--markdown`, which exclude each other."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print the result as JSON")
    add("--markdown", action="store_true", help="print a summary for a pull request or a CI job")


@contextmanager
def summarize(command: str, *, wanted: bool = True) -> Iterator[Summary]:
    """Yield a summary to fill in, and then print it if it is `wanted`.

    The warnings that are shown meanwhile are added to it. If the work raises, a summary of the
    error is printed instead, and the error is raised again.
    """
    summary = Summary(command)
    if not wanted:
        yield summary
        return
    show_warning, shown = warnings.showwarning, []

    def record(message: Warning | str, *details: Any, **named: Any) -> None:
        shown.append(str(message))
        show_warning(message, *details, **named)

    warnings.showwarning = record
    try:
        yield summary
    except BaseException as error:
        summary = Summary(command)
        summary.paragraph(describe_error(error) or "It was interrupted.")
        raise
    finally:
        warnings.showwarning = show_warning
        summary.warn(shown)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # GitHub reads that, whatever the locale is.
        print(summary.render(), end="")


class _Block(NamedTuple):
    """A paragraph, a list or a table, as Markdown.

    Attributes:
        head: The lines that are never cut.
        rows: The first items or rows, a line each.
        length: How many items or rows there are in all.
    """

    head: str
    rows: Sequence[str] = ()
    length: int = 0

    def render(self, room: int) -> str:
        """Return the block. Its rows take at most half of `room`, so that later blocks get some."""
        text, shown = self.head, 0
        for row in self.rows:
            if len(text) + len(row) > room // 2:
                break
            text += row
            shown += 1
        return text + "\n" + _not_shown(self.length - shown, "row")


class Section:
    """Paragraphs, lists and tables. A long list or table is cut, so put what matters most first.

    A list or a table that has no rows is left out, with its title.
    """

    def __init__(self) -> None:
        self._blocks: list[_Block | _Fold] = []

    def paragraph(self, text: str) -> None:
        self._blocks.append(_Block(f"{_line(text)}\n"))

    def bullets(self, items: Iterable[str], *, title: str = "") -> None:
        if items := list(items):
            self._blocks.append(_bullets(items, title))

    def table(
        self,
        headers: Sequence[str],
        rows: Iterable[Sequence[object]],
        *,
        right: Collection[int] = (),
        title: str = "",
    ) -> None:
        """Add a table. `right` has the indices of the columns that are aligned to the right."""
        if rows := list(rows):
            rules = "".join("--:|" if index in right else "---|" for index in range(len(headers)))
            head = f"{_title(title)}{_table_row(headers)}|{rules}\n"
            self._blocks.append(_Block(head, [*map(_table_row, rows[:MAX_ROWS])], len(rows)))


class _Fold(Section):
    """A section that is hidden until its title is clicked."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def render(self, room: int) -> str:
        if not self._blocks:
            return ""
        start = f"<details><summary>{_inline(self._title, _code_element)}</summary>\n\n"
        end = "</details>\n\n"
        return start + _render_blocks(self._blocks, room - len(start) - len(end)) + end


class Summary(Section):
    """A command's summary: its verdict, its own blocks, its warnings and its folds, in that order.

    Until it is given a verdict, it says that the command failed.
    """

    def __init__(self, command: str) -> None:
        super().__init__()
        self._command = command
        self._warnings: dict[str, None] = {}
        self._folds: list[_Fold] = []
        self.verdict("could not finish", passed=False)

    def verdict(self, text: str, *, passed: bool | None) -> None:
        """Set the heading. `passed` is None if nothing was judged, and then it gets no mark."""
        self._heading = f"### {_MARKS[passed]}{_inline(f'{self._command}: {text}')}\n\n"

    def warn(self, messages: Iterable[str]) -> None:
        """Add warnings. Each is listed once, and they are folded only if there are many."""
        self._warnings |= dict.fromkeys(messages)

    def fold(self, title: str) -> Section:
        """Return a new folded section. It is left out if it stays empty."""
        self._folds.append(_Fold(title))
        return self._folds[-1]

    def render(self) -> str:
        """Return the Markdown. It ends with a blank line, so another summary may follow it."""
        blocks = [*self._blocks]
        if len(self._warnings) > _MAX_UNFOLDED_WARNINGS:
            blocks.append(fold := _Fold(f"Warnings ({len(self._warnings):,})"))
            fold.bullets(self._warnings)
        elif self._warnings:
            blocks.append(_bullets([*self._warnings], "Warnings"))
        blocks += self._folds
        return self._heading + _render_blocks(blocks, MAX_CHARACTERS - len(self._heading))


def _render_blocks(blocks: Sequence[_Block | _Fold], room: int) -> str:
    """Return as many blocks as fit in `room` characters, and a count of the others."""
    text = ""
    for index, block in enumerate(blocks):
        left = room - len(text) - _NOTE_CHARACTERS
        rendered = block.render(left)
        if len(rendered) > left:
            return text + _not_shown(len(blocks) - index, "section")
        text += rendered
    return text


def _not_shown(number: int, noun: str) -> str:
    return f"*{pluralize(number, f'more {noun}')} not shown.*\n\n" if number else ""


def _title(text: str) -> str:
    return f"#### {_inline(text)}\n\n" if text else ""


def _bullets(items: Sequence[str], title: str) -> _Block:
    return _Block(_title(title), [f"- {_line(item)}\n" for item in items[:MAX_ROWS]], len(items))


def _table_row(cells: Sequence[object]) -> str:
    # A table is split into cells before its code spans are found, so a bar in one needs escaping.
    texts = ("" if cell is None else _inline(cell).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(texts)} |\n"


def _line(text: str) -> str:
    """Return text for the start of a line, where `1.` would begin a list and `>=` a quotation."""
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=>))", r"\1\\", _inline(text))


def _code_span(text: str) -> str:
    """Return text as code, between runs of backticks that differ in length from any in it."""
    taken = set(map(len, re.findall("`+", text)))
    ticks = "`" * next(length for length in count(1) if length not in taken)
    return f"{ticks} {text} {ticks}" if taken else f"{ticks}{text}{ticks}"


def _code_element(text: str) -> str:
    """Return text as code for the title of a fold, which is HTML and not Markdown."""
    from html import escape

    return f"<code>{escape(text)}</code>"


def _abridge(text: str) -> str:
    """Cut the middle out of a long text. A message starts with a file, and ends with the reason."""
    if len(text) <= _MAX_TEXT_CHARACTERS:
        return text
    kept = (_MAX_TEXT_CHARACTERS - len("...")) // 2
    return f"{text[:kept]}...{text[-kept:]}"


def _inline(value: object, as_code: Callable[[str], str] = _code_span) -> str:
    """Return a value as one line of bounded length, with all but its ordinary words as code."""
    from modelfmt.wire.urls import without_credentials

    # Escaping is slow on a huge text and may lengthen it, so it is cut both before and after.
    text = _abridge(printable(_abridge(without_credentials(str(value))))).strip()
    if isinstance(value, Code) and text:
        return as_code(text)

    def protect(match: re.Match[str]) -> str:
        if match["word"] and re.fullmatch(_ORDINARY, match["word"]):
            return match[0]
        return match["before"] + as_code(match["command"] or match["word"]) + match["after"]

    return re.sub(_WORD, protect, text)
