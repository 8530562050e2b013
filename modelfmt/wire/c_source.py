"""Finds the arrays of bytes that C or C++ source defines, such as those that `xxd -i` writes.

Nothing is compiled, and the preprocessor's conditions are ignored, so an array in any branch is
found. The comments are removed first. Each initializer is then decoded if the words before it
declare bytes, or 32-bit words that are written out in hexadecimal. The text is cut only by regular
expressions and `str.split`, and never character by character, since one array often takes tens of
megabytes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from modelfmt.wording import shorten

# A literal or a comment that is never closed matches too, so that nothing is scanned twice.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_CHARACTER = r"'(?:[^'\\\n]|\\[^\n]\w{0,3})'"
_COMMENT = r"//[^\n]*+|/\*.*?(?:\*/|\Z)"
_NUMBER = r"(?:0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|[0-9]{1,20})[uUlL]{0,3}"
_BYTE_TYPE = re.compile(r"char|byte|int8|[us]8\b", re.IGNORECASE)
_WORD_TYPE = re.compile(r"uint32|u32\b", re.IGNORECASE)
_WORD = re.compile(r"0[xX]([0-9a-fA-F]{8})[uUlL]{0,3}\b")
_WORD_BYTES = 4

_TO_SIMPLIFY = re.compile(f"{_STRING}|{_CHARACTER}|{_COMMENT}", re.DOTALL)
_DEFINITION = re.compile(
    rf"""{_STRING}                             # skipped, since it may hold any of the following
    | \#[ \t]*+define[ \t]++(?P<macro>\w++)[ \t]++\(?(?P<macro_value>{_NUMBER})\)?[ \t]*+\n
    | =\s*+(?P<value>{_NUMBER})\s*+;           # an integer
    | =\s*+(?P<initializer>(?=")|(?:\{{\s*+){{1,2}})  # up to an array's first value
    | \]\s*+(?P<braces>\{{\s*+)                # the same in C++, which needs no equals sign
    """,
    re.DOTALL | re.VERBOSE,
)
_DECLARATOR = re.compile(r"\b(\w++)\s*+\[\s*+([^][]*+)\][^][]*+\Z")
_LAST_WORD = re.compile(r"\b\w++(?=\s*+\Z)")
_END_OF_LIST = re.compile('[}";]')
_ELEMENT = re.compile(rf"(?:\([\w :]++\)|static_cast<[\w :]++>)?\s*(\()?(-?)({_NUMBER})(?(1)\))")
_NEXT_STRING = re.compile(r'"((?:[^"\\\n]++|\\.)*+)"?\s*+', re.DOTALL)
# Python reads all other escapes as C does. `\\` is here so that what follows it is left alone.
_ODD_ESCAPE = re.compile(
    r"""\\(?:x(?![0-9a-fA-F]{2}(?![0-9a-fA-F]))[0-9a-fA-F]*|[4-7][0-7]{2}|[^0-7xabfnrtv'"])"""
)
_ESCAPES = {"\\\\": "\\\\", "\\?": "?", "\\\n": "", "\\e": "\\x1b"}

_TRUNCATED = "is truncated: it breaks off after {} bytes"
_LENGTH_SUFFIXES = ("_len", "_length", "Len", "Length")
_DECLARATION_CHARS = 400  # how far before its initializer a declaration is looked for
_CHUNK_CHARS = 1 << 20
_CACHED_ELEMENTS = 1 << 12
_LONGEST_ELEMENT_SHOWN = 40

_Decoder = Callable[[str], bytes]
"""Returns the bytes of one element of a list, or raises `ValueError`."""


class ByteArray(NamedTuple):
    """An array of bytes, as far as it could be decoded."""

    name: str
    data: bytes
    problem: str | None = None
    """Why `data` is not the whole array, as a clause that follows the array's name."""
    stated_length: int = 0
    """The length that the source states for it, if `data` has another. Otherwise 0."""
    is_cut: bool = False
    """Whether the file ends inside it."""


class _Definition(NamedTuple):
    array: ByteArray
    bound: str
    """The text between its brackets."""
    fitting_lengths: Collection[int]
    """The lengths that the source may rightly state for it."""


def byte_arrays(source: str, unnamed: str) -> list[ByteArray]:
    """Return the arrays in their order. A bare list of values is one array, named `unnamed`."""
    code = _TO_SIMPLIFY.sub(_simplified, source.replace("\r\n", "\n").replace("\r", "\n"))
    if re.match(r"\s*+0[xX]", code):  # as `xxd -i < FILE` writes it, for an `#include`
        return [ByteArray(unnamed, *_decode_list(code, 0, len(code), _byte))]
    constants: dict[str, set[int]] = defaultdict(set)
    definitions = list(_definitions(code, constants))
    return [_with_lengths_checked(definition, constants) for definition in definitions]


def _simplified(match: re.Match[str]) -> str:
    """Return a string as it is, a character as its number, and a space for a comment."""
    token = match[0]
    if token[0] == "'":
        return _character_code(token)
    return token if token[0] == '"' else " "


@lru_cache(_CACHED_ELEMENTS)
def _character_code(literal: str) -> str:
    with suppress(ValueError):
        (code,) = _unescape(literal[1:-1])
        return str(code)
    return literal.replace('"', "")


def _definitions(code: str, constants: dict[str, set[int]]) -> Iterator[_Definition]:
    """Yield each array of bytes, and add the value of each integer to `constants`."""
    position = previous_end = 0
    while match := _DEFINITION.search(code, position):
        position = match.end()
        if match["macro"]:
            constants[match["macro"]].add(_integer(match["macro_value"]))
        elif match.lastgroup:  # A string that is only skipped matches no group.
            end = match.start() + 1 if match["braces"] else match.start()
            statement = code[max(end - _DECLARATION_CHARS, previous_end) : end]
            declaration = statement[max(map(statement.rfind, ";{}")) + 1 :]
            name, bound = _declared(declaration)
            if name and match["value"]:
                if value := _integer(match["value"]):  # A length of 0 is filled in at run time.
                    constants[name].add(value)
            elif name and (decoded := _decode_array(name, declaration, code, position)):
                array, fitting_lengths, position = decoded
                yield _Definition(array, bound, fitting_lengths)
            previous_end = position


def _declared(declaration: str) -> tuple[str, str]:
    """Return the name that is declared, and the text between its brackets. Both may be empty."""
    declaration = re.sub(r"(?m)^[ \t]*#.*|\[\[[^][]*\]\]", "", declaration)
    if declarator := _DECLARATOR.search(declaration):
        return declarator[1], declarator[2].strip()
    word = _LAST_WORD.search(declaration)
    return (word[0] if word else ""), ""


def _decode_array(
    name: str, declaration: str, code: str, start: int
) -> tuple[ByteArray, Collection[int], int] | None:
    """Return an array, the lengths that may be stated for it, and the position after it.

    Return None if its elements are neither bytes nor words.
    """
    if _WORD_TYPE.search(declaration) and _WORD.match(code, start):
        array, end = _decode_braces(name, code, start, _word)
        size = len(array.data)  # The last word may be filled up with zeros.
        return array, (size // _WORD_BYTES, *range(size, size - _WORD_BYTES, -1)), end
    if not _BYTE_TYPE.search(declaration):
        return None
    if code.startswith('"', start):
        array, end = _decode_strings(name, code, start)
        size = len(array.data)  # C ends a string with a zero.
        return array, (size, size + 1), end
    array, end = _decode_braces(name, code, start, _byte)
    return array, (len(array.data),), end


def _decode_braces(name: str, code: str, start: int, decode: _Decoder) -> tuple[ByteArray, int]:
    """Return the array whose first value is at `start`, and the position after its last."""
    stop = _END_OF_LIST.search(code, start)
    end = stop.start() if stop else len(code)
    data, problem = _decode_list(code, start, end, decode)
    if stop is None or (stop[0] != "}" and not problem):
        problem = _TRUNCATED.format(len(data))
    return ByteArray(name, data, problem, is_cut=stop is None), end


def _decode_list(code: str, start: int, end: int, decode: _Decoder) -> tuple[bytes, str | None]:
    """Return the bytes up to the first element that `decode` refuses, and what is wrong with it."""
    bytes_of = lru_cache(_CACHED_ELEMENTS)(decode)  # Bytes have few distinct spellings.
    data = bytearray()
    while start < end:
        comma = code.find(",", start + _CHUNK_CHARS, end)
        stop = end if comma < 0 else comma
        elements = code[start:stop].split(",")
        if stop == end and not elements[-1].strip():  # after a trailing comma
            elements.pop()
        try:
            data += b"".join(map(bytes_of, elements))
        except ValueError as error:
            with suppress(ValueError):
                for element in elements:
                    data += bytes_of(element)
            return bytes(data), f"has {error} after {len(data)} bytes"
        start = stop + 1
    return bytes(data), None


def _byte(element: str) -> bytes:
    """Return the value of an element such as `0x1c`, `28`, `-100` or `(char)0x9c`."""
    if match := _ELEMENT.fullmatch(element.strip(" \t\n\\")):
        value = -_integer(match[3]) if match[2] else _integer(match[3])
        if -128 <= value <= 255:
            return bytes([value & 0xFF])
    raise _not_a_byte(element.strip())


def _word(element: str) -> bytes:
    """Return an element such as `0x334c4654` as it lies in a little-endian memory."""
    if match := _WORD.fullmatch(element.strip()):
        return bytes.fromhex(match[1])[::-1]
    raise ValueError(f"{shorten(element.strip(), _LONGEST_ELEMENT_SHOWN)!r}, which is not a word,")


def _integer(literal: str) -> int:
    digits = literal.rstrip("uUlL")
    if digits.isdigit():
        return int(digits, 8 if re.fullmatch("0[0-7]+", digits) else 10)
    return int(digits, 0)


def _decode_strings(name: str, code: str, position: int) -> tuple[ByteArray, int]:
    """Return the array that adjacent string literals make up, and the position after them."""
    data, problem = bytearray(), None
    while literal := _NEXT_STRING.match(code, position):
        position = literal.end()
        if problem:  # The remaining literals are passed over, to find where the array ends.
            continue
        try:
            data += _unescape(literal[1])
        except ValueError as error:
            problem = f"has {error} after {len(data)} bytes"
    if not code.startswith((";", "}", ","), position):
        problem = _TRUNCATED.format(len(data))
    return ByteArray(name, bytes(data), problem, is_cut=position == len(code)), position


def _unescape(literal: str) -> bytes:
    """Return the bytes that the inside of a literal stands for, or raise `ValueError`."""
    if "\N{REPLACEMENT CHARACTER}" in literal:  # The file's own byte was lost in decoding it.
        raise ValueError("text that is not UTF-8")
    escaped = _ODD_ESCAPE.sub(_python_escape, literal)
    return escaped.encode().decode("unicode_escape").encode("latin-1")


def _python_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape in _ESCAPES:
        return _ESCAPES[escape]
    if digits := re.fullmatch(r"\\x0*([0-9a-fA-F]{1,2})", escape):
        return f"\\x{digits[1]:0>2}"
    raise _not_a_byte(escape)


def _not_a_byte(element: str) -> ValueError:
    return ValueError(f"{shorten(element, _LONGEST_ELEMENT_SHOWN)!r}, which is not a byte,")


def _with_lengths_checked(definition: _Definition, constants: Mapping[str, set[int]]) -> ByteArray:
    """Compare an array with its declared bound, and with constants such as `NAME_len`.

    A constant has several values if it is defined in several branches. Any of them may fit.
    """
    array, bound, fitting_lengths = definition
    if array.problem:
        return array

    def constants_named(*names: str) -> dict[str, set[int]]:
        return {name: constants[name] for name in names if name in constants}

    length_names = [array.name + suffix for suffix in _LENGTH_SUFFIXES]
    statements = constants_named(*length_names, f"{array.name}_len".upper(), bound)
    if re.fullmatch(_NUMBER, bound):
        statements["its declaration"] = {_integer(bound)}
    if not statements:  # A size counts only as a last resort, since it may be that of an input.
        statements = constants_named(f"{array.name}_size", f"{array.name}Size")
    size = len(array.data)
    for subject, lengths in statements.items():
        if lengths.intersection(fitting_lengths):
            continue
        if size - 1 in lengths and array.data.find(0) == size - 1:  # `xxd -i -t` ends a text so.
            return array._replace(data=array.data[:-1])
        stated = next(iter(lengths))
        problem = f"is truncated or altered: it has {size} bytes, but {subject} says {stated}"
        return array._replace(problem=problem, stated_length=stated)
    return array
