"""A compiler's build options, in their three forms: a Python literal, its values, and JSON.

A report holds them as a Python literal in a string, because the clients of Houmo's `readhmm` expect
that. The literal is the original. It is parsed only when someone asks for the values.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from operator import is_
from typing import Any

from modelfmt.errors import SpecError
from modelfmt.limits import MAX_NESTING
from modelfmt.model.values import FrozenList, FrozenMap, python_literal

_SCALARS = frozenset((bool, int, float, str, type(None)))


class ParsedOptions(FrozenMap[Any]):
    """Options that keep the literal they were read from, so that a copy keeps its spelling."""

    literal: str | None = None

    @cached_property
    def json(self) -> dict[str, Any]:
        return {_key_text(key): as_json(item) for key, item in self.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"literal": self.literal}


def parse(literal: object) -> ParsedOptions | None:
    """Return the options in a literal, or None unless it is the literal of a dict."""
    return _parse(literal) if isinstance(literal, str) else None


@lru_cache(maxsize=2)  # A model's copies, and the models of one build, share one literal.
def _parse(literal: str) -> ParsedOptions | None:
    if not isinstance(values := python_literal(literal), dict):
        return None
    try:
        options = ParsedOptions(_read_only(values, 0))
    except SpecError:
        return None
    options.literal = literal
    return options


def to_literal(options: Mapping[str, Any]) -> str:
    """Return options as a literal: the one that they were parsed from, if there is one."""
    if isinstance(options, ParsedOptions) and options.literal is not None:
        return options.literal
    literal = repr(_read_only(options, 0))
    if parse(literal) is None:
        raise SpecError("build_options", "expected values that a Python literal can hold")
    return literal


def _read_only(value: Any, depth: int) -> Any:
    """Return a read-only copy. Unlike `freeze`, this keeps tuples, bytes and keys of any type."""
    if type(value) in _SCALARS:
        return value
    if hasattr(value, "tolist"):  # a numpy scalar or array
        value = value.tolist()
    if isinstance(value, (set, frozenset)):  # Its order would change from run to run.
        value = sorted(value, key=repr)
    is_sequence = isinstance(value, (list, tuple))
    if not is_sequence and not isinstance(value, Mapping):
        return value
    if depth >= MAX_NESTING:
        raise SpecError("build_options", f"expected at most {MAX_NESTING} levels of nesting")
    if not is_sequence:
        return FrozenMap({key: _read_only(item, depth + 1) for key, item in value.items()})
    items = [_read_only(item, depth + 1) for item in value]
    return tuple(items) if isinstance(value, tuple) else FrozenList(items)


def as_json(value: Any) -> Any:
    """Return options in JSON's types. A value that JSON cannot hold becomes its Python text."""
    if isinstance(value, int):  # Python refuses to print a very long one in decimal.
        return hex(value) if value.bit_length() > 4096 else value
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, (list, tuple)):
        items = list(map(as_json, value))  # The copy is kept only if it differs, to save memory.
        return value if type(value) is FrozenList and all(map(is_, items, value)) else items
    if isinstance(value, ParsedOptions):
        return value.json
    if isinstance(value, Mapping):
        return {_key_text(key): as_json(item) for key, item in value.items()}
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)


def _key_text(key: object) -> str:
    return str(as_json(key))
