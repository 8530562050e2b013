"""Parses Python literals, in time and memory that are in proportion to their values.

`ast.literal_eval` first builds a syntax tree, which takes 500 bytes for each character of a dense
literal. This parser uses it only for the strings and numbers that have an unusual spelling.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from modelfmt.limits import MAX_LITERAL_CHARS

# White space, line continuations and comments.
_GAP = r"(?:[ \t\f\r\n]+|\\\r?\n|\#[^\r\n]*)*+"
# A prefix such as `rb`, and then a string in triple or in single quotation marks.
_STRING = "[A-Za-z]{0,2}(?:" + "|".join(
    [rf"{q}{{3}}(?:[^\\{q}]+|\\.|{q}(?!{q}{q}))*+{q}{{3}}" for q in "'\""]
    + [rf"{q}(?!{q}{q})(?:[^\\{q}\r\n]+|\\\r?.)*+{q}" for q in "'\""]
) + ")"  # fmt: skip
# A name or a number. It has up to four signs, as in -1e-3+2e-3j.
_WORD = rf"(?:[-+]{_GAP})?[\w.]++(?:{_GAP}[-+]{_GAP}[\w.]++){{0,3}}"
# Punctuation, adjacent strings, `set()`, a word, any other character, or the end of the text.
_TOKEN = rf"(?s){_GAP}([][(){{}},:]|(?:{_STRING}{_GAP})++|set{_GAP}\({_GAP}\)|{_WORD}|.|\Z)"
# An integer, a real number or a string that needs no evaluation.
_PLAIN = r"""(-?(?:0|[1-9][0-9]*))|(-?[0-9]+\.[0-9]*)|'([^'\\\r\n]*)'|"([^"\\\r\n]*)\""""

_END = ""
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_MAX_DEPTH = 200  # as in Python's own parser


def parse(source: str) -> Any:
    """Return the value of a literal, or None if `source` is not one or is too long."""
    if len(source) > MAX_LITERAL_CHARS or "\0" in source:
        return None
    try:
        source.encode()  # Python refuses source text with a lone surrogate.
        return _Parser(source).group(_END, 0)
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError):
        return None


class _Parser:
    """A recursive-descent parser. It evaluates each distinct scalar token only once."""

    def __init__(self, source: str) -> None:
        self._tokens: Iterator[str] = (match[1] for match in re.finditer(_TOKEN, source))
        self._match_plain = re.compile(_PLAIN).fullmatch
        self._scalars: dict[str, Any] = {"True": True, "False": False, "None": None}

    def group(self, closer: str, depth: int) -> Any:
        """Parse the items up to `closer`. The whole text is parsed as if it were in parentheses."""
        if depth > _MAX_DEPTH:
            raise ValueError("too many nested brackets")
        items, separators, tokens, scalars = [], [], self._tokens, self._scalars
        while (token := next(tokens)) != closer:
            if token in scalars:
                items.append(scalars[token])
            elif token in _CLOSERS:
                items.append(self.group(_CLOSERS[token], depth + 1))
            else:
                items.append(scalars.setdefault(token, self._scalar(token)))
            if (token := next(tokens)) == closer:
                break
            if token not in (",", ":"):
                raise ValueError("expected a separator")
            separators.append(token)
        if closer == "}" and (not items or separators[:1] == [":"]):
            if "," in separators[::2] or ":" in separators[1::2]:
                raise ValueError("expected keys with their values")
            return dict(zip(items[::2], items[1::2], strict=True))
        if ":" in separators or (closer == _END and not items):
            raise ValueError("expected a value")
        if closer in ("]", "}"):
            return items if closer == "]" else set(items)
        return items[0] if items and not separators else tuple(items)

    def _scalar(self, token: str) -> Any:
        if plain := self._match_plain(token):
            whole, real, single_quoted, double_quoted = plain.groups("")
            return int(whole) if whole else float(real) if real else single_quoted or double_quoted
        if not re.match(f"(?s){_STRING}", token):
            return _evaluate(token)
        # Strings that stand side by side are one.
        pieces = re.findall(f"(?s)({_STRING}){_GAP}", token)
        values = {piece: _evaluate(piece) for piece in set(pieces)}
        return values[pieces[0]][:0].join(map(values.get, pieces))


def _evaluate(token: str) -> Any:
    import ast
    import warnings

    if token == _END or re.match("(?i)r?fr?['\"]", token):  # an f-string may hold any expression
        raise ValueError("expected a value")
    # An escape such as '\d' warns. Silencing is not thread-safe, so it is kept for that case.
    with warnings.catch_warnings(action="ignore") if "\\" in token else nullcontext():
        return ast.literal_eval(f"({token})")
