"""A FlatBuffers reader that trusts nothing.

The official Python reader has no verifier, and takes 150 ms to import. This one checks each offset
as it follows it. A *slot* is a field's id in its schema, and a *code* is a `struct` format.
Bytes of a string that are not UTF-8 read as `\\xNN`, so that two such names stay distinct.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from modelfmt.errors import DamagedFileError, TruncatedFileError
from modelfmt.wire.source import Bytes, Extent

_LAYOUTS = {code: struct.Struct("<" + code) for code in "?bBhHiIqQfd"}
_UOFFSET = _LAYOUTS["I"].unpack
_SOFFSET = _LAYOUTS["i"].unpack

# Offsets may point at one object many times, so a small buffer can describe a huge tree. Reading is
# therefore charged by the byte, and an honest buffer is read only a few times over.
_READS_PER_BYTE = 8
_FREE_READS = 1 << 20
_TABLE_COST = 32
TENSOR_COST = 128  # what a reader charges for making a description, whatever it read for it


class FlatBuffer:
    """The FlatBuffer that lies in `extent` of `data`, by default all of it.

    All positions, those returned too, count from the start of `data`.
    """

    __slots__ = ("_allowance", "_vtables", "data", "end", "reached", "start")

    def __init__(self, data: Bytes, extent: Extent | None = None) -> None:
        self.data = data
        self.start, self.end = (extent.offset, extent.end) if extent else (0, len(data))
        if self.end > len(data):
            raise TruncatedFileError(len(data), self.end, at_least=True)
        self.reached = self.start
        """The end of the furthest object seen so far."""
        self._allowance = (self.end - self.start) * _READS_PER_BYTE + _FREE_READS
        self._vtables: dict[int, tuple[int, ...]] = {}

    def root(self) -> Table:
        return Table(self, self.follow(self.start))

    def require(self, position: int, size: int) -> None:
        end = position + size
        if position < self.start or end > self.end:
            raise self._outside(position, end)
        if end > self.reached:
            self.reached = end

    def take(self, position: int, size: int) -> bytes | memoryview:
        if position < self.start or position + size > self.reached:
            self.require(position, size)
        return self.data[position : position + size]

    def charge(self, cost: int) -> None:
        self._allowance -= cost
        if self._allowance < 0:
            raise DamagedFileError("it describes far more than its size can hold")

    def follow(self, position: int) -> int:
        target: int = position + _UOFFSET(self.take(position, 4))[0]
        return target

    def vector(self, position: int, item_size: int) -> Extent:
        size = _UOFFSET(self.take(position, 4))[0] * item_size
        self.require(position + 4, size)
        return Extent(position + 4, size)

    def items(self, reference: int, item_size: int) -> bytes | memoryview:
        """The bytes of the vector or string that the offset at `reference` points to.

        Opening a container is mostly this, so it follows and measures without calling the above.
        """
        data, end = self.data, reference + 4
        if end <= self.end:
            end += _UOFFSET(data[reference:end])[0]
        start = end
        if end <= self.end:
            end += _UOFFSET(data[start - 4 : start])[0] * item_size
        if end > self.reached:
            self.require(reference, end - reference)
        self.charge(end - start)
        return data[start:end]

    def read(self, extent: Extent) -> bytes | memoryview:
        self.charge(extent.size)
        return self.data[extent.offset : extent.end]

    def vtable(self, position: int) -> tuple[int, ...]:
        """A table's size, then where each slot lies in it; 0 for one that is absent."""
        entries = self._vtables.get(position)
        if entries is None:
            (size,) = _LAYOUTS["H"].unpack(self.take(position, 2))
            if size < 4 or size % 2:
                raise DamagedFileError(f"no table is described at {position}")
            self.charge(size)
            entries = struct.unpack(f"<{size // 2 - 1}H", self.take(position + 2, size - 2))
            self._vtables[position] = entries
        return entries

    def _outside(self, position: int, end: int) -> DamagedFileError:
        if position >= self.start and self.end == len(self.data):
            return TruncatedFileError(self.end, end, at_least=True)
        return DamagedFileError(f"an offset points outside its data, at {position}")


class Table:
    """One table. An absent field reads as its default, as None, or as an empty list."""

    __slots__ = ("_buffer", "_vtable", "position")

    def __init__(self, buffer: FlatBuffer, position: int) -> None:
        buffer.charge(_TABLE_COST)
        self._buffer = buffer
        self.position = position
        self._vtable = buffer.vtable(position - _SOFFSET(buffer.take(position, 4))[0])
        buffer.require(position, self._vtable[0])

    def has(self, slot: int) -> bool:
        return self._field(slot) != 0

    def slots(self) -> list[int]:
        """Those that are present."""
        return [slot for slot, offset in enumerate(self._vtable[1:]) if offset]

    def scalar(self, slot: int, code: str, default: Any = None) -> Any:
        position = self._field(slot)
        if not position:
            return default
        layout = _LAYOUTS[code]
        return layout.unpack(self._buffer.take(position, layout.size))[0]

    def integer(self, slot: int, code: str, default: int = 0) -> int:
        return int(self.scalar(slot, code, default))

    def struct(self, slot: int, codes: str) -> tuple[Any, ...] | None:
        """A struct that lies inline, such as `"QQ"`."""
        position = self._field(slot)
        if not position:
            return None
        return struct.unpack("<" + codes, self._buffer.take(position, struct.calcsize("<" + codes)))

    def text(self, slot: int) -> str | None:
        position = self._field(slot)
        return (
            str(self._buffer.items(position, 1), "utf-8", "backslashreplace") if position else None
        )

    def table(self, slot: int) -> Table | None:
        position = self._target(slot)
        return Table(self._buffer, position) if position else None

    def required(self, slot: int) -> Table:
        table = self.table(slot)
        if table is None:
            raise DamagedFileError("a table that it needs is missing")
        return table

    def view(self, slot: int, item_size: int = 1) -> memoryview:
        """A vector's bytes, without a copy."""
        position = self._field(slot)
        return memoryview(self._buffer.items(position, item_size) if position else b"")

    def extent(self, slot: int, item_size: int = 1) -> Extent | None:
        """Where a vector's items lie. They are checked to be there, and not read."""
        position = self._target(slot)
        return self._buffer.vector(position, item_size) if position else None

    def blob(self, slot: int) -> bytes:
        return bytes(self.view(slot))

    def numbers(self, slot: int, code: str) -> tuple[Any, ...]:
        size = _LAYOUTS[code].size
        data = self.view(slot, size)
        return struct.unpack(f"<{len(data) // size}{code}", data)

    def structs(self, slot: int, codes: str) -> list[tuple[Any, ...]]:
        return list(struct.iter_unpack("<" + codes, self.view(slot, struct.calcsize("<" + codes))))

    def texts(self, slot: int) -> list[str]:
        extent = self.extent(slot, 4) or Extent(0, 0)
        self._buffer.charge(extent.size)
        positions = range(extent.offset, extent.end, 4)
        return [
            str(self._buffer.items(position, 1), "utf-8", "backslashreplace")
            for position in positions
        ]

    def tables(self, slot: int) -> Tables:
        return Tables(self._buffer, self.extent(slot, 4) or Extent(0, 0))

    def _field(self, slot: int) -> int:
        offset = self._vtable[slot + 1] if slot + 1 < len(self._vtable) else 0
        return offset and self.position + offset

    def _target(self, slot: int) -> int:
        position = self._field(slot)
        return position and self._buffer.follow(position)


class Tables:
    """A vector of tables, each read when it is asked for. An index may come from the file."""

    __slots__ = ("_buffer", "_extent")

    def __init__(self, buffer: FlatBuffer, extent: Extent) -> None:
        self._buffer = buffer
        self._extent = extent

    def __len__(self) -> int:
        return self._extent.size // 4

    def __getitem__(self, index: int) -> Table:
        position = self._extent.offset + 4 * checked_index(index, len(self))
        return Table(self._buffer, self._buffer.follow(position))

    def __iter__(self) -> Iterator[Table]:
        for position in range(self._extent.offset, self._extent.end, 4):
            yield Table(self._buffer, self._buffer.follow(position))


def checked_index(index: int, count: int) -> int:
    if not 0 <= index < count:
        raise DamagedFileError(f"it refers to entry {index} of a list of {count}")
    return index
