"""A protobuf reader that trusts nothing, and steps over whatever it is not asked for.

A message is a run of fields. Each starts with a *key*, which holds the field's number and how its
value is written. Nothing is referred to twice, so work is bounded by the size of the data.
"""

from __future__ import annotations

import struct
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, TruncatedFileError
from modelfmt.wire.source import Bytes, Extent

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
_LONGEST_VARINT = 10
_SHORT_VARINT_KEYS = frozenset(number << 3 | VARINT for number in range(1, 16))
_SHORT_DELIMITED_KEYS = frozenset(number << 3 | DELIMITED for number in range(1, 16))


class Field(NamedTuple):
    number: int
    wire_type: int
    value: Extent


def leading_fields(data: Bytes, extent: Extent) -> Iterator[Field]:
    """The fields of what may be no message, or a cut one: the last may reach past the data's end.

    They stop without an error at the first bytes that are no field.
    """
    position, end = extent.offset, min(extent.end, len(data))
    while position < end:
        try:
            key, start, position = _field(data, position)
        except DamagedFileError:
            return
        if position > extent.end and extent.end != len(data):
            return
        yield Field(key >> 3, key & 7, Extent(start, position - start))


class Message:
    """One message. An absent field reads as its default, as None, or as an empty list.

    As in protobuf itself, the last of a repeated scalar counts, the parts of a repeated message
    are merged, and a field of another wire type than expected is an unknown field.
    """

    __slots__ = ("_data", "_fields")

    def __init__(
        self,
        data: Bytes,
        parts: Iterable[tuple[int, int]] | None = None,
        until: Container[int] = (),
    ) -> None:
        """`parts` is all of `data` by default. Reading stops at a field numbered in `until`."""
        self._data = data
        self._fields: dict[int, list[int]] = {}  # by key: a start and an end for each value
        for position, size in [Extent(0, len(data))] if parts is None else parts:
            end = position + size
            while position < end:
                key, start, position = _field(data, position)
                if position > end:
                    if parts is None:
                        raise TruncatedFileError(end, position, at_least=True)
                    raise DamagedFileError(f"the field at {start} overruns its message")
                if key >> 3 in until:
                    return
                self._fields.setdefault(key, []).extend((start, position))

    def has(self, number: int, wire_type: int = DELIMITED) -> bool:
        return number << 3 | wire_type in self._fields

    def integer(self, number: int, default: int = 0) -> int:
        bounds = self._fields.get(number << 3 | VARINT)
        return _signed(_varint(self._data, bounds[-2])[0]) if bounds else default

    def text(self, number: int) -> str:
        bounds = self._fields.get(number << 3 | DELIMITED)
        return (
            str(self._data[bounds[-2] : bounds[-1]], "utf-8", "backslashreplace") if bounds else ""
        )

    def texts(self, number: int) -> list[str]:
        spans = self._spans(number, DELIMITED)
        return [str(self._data[start:end], "utf-8", "backslashreplace") for start, end in spans]

    def message(self, number: int) -> Message:
        return Message(self._data, self.extents(number))

    def messages(self, number: int, *, until: Container[int] = ()) -> Iterator[Message]:
        for start, end in self._spans(number, DELIMITED):
            yield Message(self._data, [(start, end - start)], until)

    def extents(self, number: int, wire_type: int = DELIMITED) -> Iterator[Extent]:
        """Where a field's values lie, in order: packed runs, and single ones of `wire_type`."""
        return (Extent(start, end - start) for start, end in self._runs(number, wire_type))

    def integers(self, number: int) -> Iterator[int]:
        """A repeated varint, packed or not."""
        for start, end in self._runs(number, VARINT):
            position = start
            while position < end:
                value, position = _varint(self._data, position)
                if position > end:
                    raise DamagedFileError(f"the numbers at {start} end inside one")
                yield _signed(value)

    def numbers(self, number: int, code: str) -> Iterator[Any]:
        """A repeated number of fixed width, packed or not, by its `struct` code."""
        layout = struct.Struct("<" + code)
        for run in self.extents(number, FIXED32 if layout.size == 4 else FIXED64):
            if run.size % layout.size:
                raise DamagedFileError(f"the numbers at {run.offset} end inside one")
            yield from (value for (value,) in layout.iter_unpack(self._data[run.offset : run.end]))

    def _runs(self, number: int, wire_type: int) -> Iterable[tuple[int, int]]:
        singles = self._spans(number, wire_type)
        if wire_type == DELIMITED or not self.has(number):
            return singles
        return sorted([*self._spans(number, DELIMITED), *singles])

    def _spans(self, number: int, wire_type: int) -> Iterable[tuple[int, int]]:
        bounds = self._fields.get(number << 3 | wire_type)
        if bounds is None:
            return ()
        if len(bounds) == 2:
            return ((bounds[0], bounds[1]),)
        return zip(bounds[::2], bounds[1::2], strict=True)


def _field(data: Bytes, position: int) -> tuple[int, int, int]:
    """The key of the field at `position`, and where its value starts and ends."""
    head = data[position : position + 2]
    if len(head) == 2 and head[1] < 0x80:  # most fields have a key and a number of one byte each
        if head[0] in _SHORT_DELIMITED_KEYS:
            return head[0], position + 2, position + 2 + head[1]
        if head[0] in _SHORT_VARINT_KEYS:
            return head[0], position + 1, position + 2
    key, start = _varint(data, position)
    wire_type = key & 7
    if 0 < key >> 3 < 1 << 29:
        if wire_type == DELIMITED:
            size, start = _varint(data, start)
            return key, start, start + size
        if wire_type == VARINT:
            return key, start, _varint(data, start)[1]
        if wire_type in _FIXED_SIZES:
            return key, start, start + _FIXED_SIZES[wire_type]
    raise DamagedFileError(f"no field starts at {position}")


def _varint(data: Bytes, position: int) -> tuple[int, int]:
    """A number of seven bits a byte, lowest first, and where it ends."""
    try:
        if (value := data[position]) < 0x80:
            return value, position + 1
        value &= 0x7F
        for index in range(1, _LONGEST_VARINT):
            byte = data[position + index]
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, position + index + 1
    except IndexError as error:
        raise TruncatedFileError(len(data), len(data) + 1, at_least=True) from error
    raise DamagedFileError(f"the number at {position} has no end")


def _signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)
