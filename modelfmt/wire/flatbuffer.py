"""A FlatBuffers reader that trusts nothing.

The official Python reader has no verifier, and takes 150 ms to import. This one checks each offset
as it follows it. A format's reader declares the fields that it needs, each with its *slot*, which
is the field's id in the vendor's schema, and reads them as attributes:

    from modelfmt.wire import flatbuffer as fb

    class Tensor(fb.Table):
        shape = fb.vector(0, fb.i32)
        name = fb.string(3)
        quantization = fb.table(4, Quantization)
        scale = fb.f32(7, default=1.0)

    tensor = fb.FlatBuffer(data).root(Tensor)

A field is read from the buffer each time that it is used. An absent field reads as its default, as
None, or as an empty vector. Bytes of a string that are not UTF-8 read as `\\xNN`, so that two such
names stay distinct. `RawTable` reads a table whose type is not known in advance.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

from modelfmt.errors import DamagedFileError, TruncatedFileError
from modelfmt.limits import WorkBudget
from modelfmt.wire.source import Bytes, Extent

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
TableT = TypeVar("TableT", bound="Table")

_LAYOUTS = {code: struct.Struct("<" + code) for code in "?bBhHiIqQfd"}
_UOFFSET: Callable[[bytes | memoryview], tuple[int]] = _LAYOUTS["I"].unpack
_SOFFSET = _LAYOUTS["i"].unpack
_NOWHERE = Extent(0, 0)

# Reading a byte costs the `WorkBudget` 1. These costs come on top of the bytes that are read.
_TABLE_COST = 32
TENSOR_COST = 128  # A format's reader charges this for each tensor that it describes.


class FlatBuffer:
    """The FlatBuffer that lies in `extent` of `data`, by default all of it.

    All positions, also those that are returned, count from the start of `data`. Offsets may point
    at one object many times, so all reading is charged to `budget`.
    """

    __slots__ = ("_vtables", "budget", "data", "end", "reached", "start")

    def __init__(self, data: Bytes, extent: Extent | None = None) -> None:
        self.data = data
        self.start, self.end = (extent.offset, extent.end) if extent else (0, len(data))
        if self.end > len(data):
            raise TruncatedFileError(len(data), self.end, at_least=True)
        self.reached = self.start
        """The end of the furthest object seen so far."""
        self.budget = WorkBudget(self.end - self.start)
        self._vtables: dict[int, tuple[int, ...]] = {}

    def root(self, table_type: type[TableT]) -> TableT:
        return table_type(self, self.follow(self.start))

    def require(self, position: int, size: int) -> None:
        """Raise an error unless these bytes lie inside the buffer."""
        end = position + size
        if position < self.start or end > self.end:
            if position >= self.start and self.end == len(self.data):
                raise TruncatedFileError(self.end, end, at_least=True)
            raise DamagedFileError(f"an offset points outside its data, at {position}")
        if end > self.reached:
            self.reached = end

    def take(self, position: int, size: int) -> bytes | memoryview:
        """Return a few bytes, checked but free of charge."""
        if position < self.start or position + size > self.reached:
            self.require(position, size)
        return self.data[position : position + size]

    def read(self, extent: Extent) -> bytes | memoryview:
        """Return the bytes of an extent that has been checked, and charge for them."""
        self.budget.charge(extent.size)
        return self.data[extent.offset : extent.end]

    def follow(self, reference: int) -> int:
        """Return the position that the offset at `reference` points to."""
        return reference + _UOFFSET(self.take(reference, 4))[0]

    def items(self, reference: int, item_size: int) -> bytes | memoryview:
        """Return the bytes of the vector or string that the offset at `reference` points to.

        It does without `follow` and `read` for speed, since opening a container is mostly this.
        """
        data, end = self.data, reference + 4
        if end <= self.end:
            end += _UOFFSET(data[reference:end])[0]
        start = end
        if end <= self.end:
            end += _UOFFSET(data[start - 4 : start])[0] * item_size
        if end > self.reached:
            self.require(reference, end - reference)
        self.budget.charge(end - start)
        return data[start:end]

    def text(self, reference: int) -> str:
        """Return the string that the offset at `reference` points to."""
        return str(self.items(reference, 1), "utf-8", "backslashreplace")

    def vtable(self, position: int) -> tuple[int, ...]:
        """Return a table's size, then each slot's offset in the table, or 0 if it is absent."""
        entries = self._vtables.get(position)
        if entries is None:
            (size,) = _LAYOUTS["H"].unpack(self.take(position, 2))
            if size < 4 or size % 2:
                raise DamagedFileError(f"no table is described at {position}")
            self.budget.charge(size)
            entries = struct.unpack(f"<{size // 2 - 1}H", self.take(position + 2, size - 2))
            self._vtables[position] = entries
        return entries


class Table:
    """The base of a declared table. It has no public name that could clash with a field's."""

    __slots__ = ("_buffer", "_position", "_vtable")

    def __init__(self, buffer: FlatBuffer, position: int) -> None:
        buffer.budget.charge(_TABLE_COST)
        self._buffer = buffer
        self._position = position
        self._vtable = buffer.vtable(position - _SOFFSET(buffer.take(position, 4))[0])
        buffer.require(position, self._vtable[0])

    def _locate(self, slot: int) -> int:
        """Return the position of a field, or 0 if it is absent."""
        offset = self._vtable[slot + 1] if slot + 1 < len(self._vtable) else 0
        return offset and self._position + offset

    def _extent(self, slot: int, item_size: int) -> Extent:
        """Return where the items of a vector lie, checked but not read."""
        if not (position := self._locate(slot)):
            return _NOWHERE
        buffer = self._buffer
        start = buffer.follow(position) + 4  # The vector's length comes before its items.
        size = _UOFFSET(buffer.take(start - 4, 4))[0] * item_size
        buffer.require(start, size)
        return Extent(start, size)


class Tables(Generic[TableT]):
    """A vector of tables, each read when it is asked for. An index may come from the file."""

    __slots__ = ("_buffer", "_references", "_table_type")

    def __init__(self, buffer: FlatBuffer, extent: Extent, table_type: type[TableT]) -> None:
        self._buffer = buffer
        self._references = range(extent.offset, extent.end, 4)
        self._table_type = table_type

    def __len__(self) -> int:
        return len(self._references)

    def __getitem__(self, index: int) -> TableT:
        reference = self._references[checked_index(index, len(self._references))]
        return self._table_type(self._buffer, self._buffer.follow(reference))

    def __iter__(self) -> Iterator[TableT]:
        for reference in self._references:
            yield self._table_type(self._buffer, self._buffer.follow(reference))


class LazyVector(Generic[T]):
    """A vector of numbers that is known to lie inside the buffer, but has not been read."""

    __slots__ = ("_buffer", "_item_type", "extent")

    def __init__(self, buffer: FlatBuffer, extent: Extent, item_type: ScalarType[T]) -> None:
        self._buffer = buffer
        self._item_type = item_type
        self.extent = extent
        """Where its items lie. An absent vector has `Extent(0, 0)`."""

    def __len__(self) -> int:
        return self.extent.size // self._item_type.size

    def read(self) -> tuple[T, ...]:
        return struct.unpack(f"<{len(self)}{self._item_type.code}", self._buffer.read(self.extent))

    def read_bytes(self) -> bytes:
        return bytes(self._buffer.read(self.extent))


def checked_index(index: int, count: int) -> int:
    """Return an index that comes from a file, if it is valid for a list of `count` entries."""
    if not 0 <= index < count:
        raise DamagedFileError(f"it refers to entry {index} of a list of {count}")
    return index


def item_at(items: Sequence[T], index: int) -> T:
    """Return the item at an index that comes from a file."""
    return items[checked_index(index, len(items))]


class Field(Protocol[T_co]):
    """A declared field. It is a `property`, for which a type checker knows the value's type."""

    def __get__(self, table: Table, owner: type | None = None, /) -> T_co: ...
    def fget(self, table: Table, /) -> T_co: ...


def _field(getter: Callable[[Table], T]) -> Field[T]:
    return cast("Field[T]", property(getter))


class ScalarType(Generic[T]):
    """A type of number. Call it to declare a field of that type: `f32(7, default=1.0)`."""

    def __init__(self, code: str, zero: T) -> None:
        self.code = code
        """Its format character in the `struct` module."""
        self.size = _LAYOUTS[code].size
        self._zero = zero

    def __call__(self, slot: int, *, default: T | None = None) -> Field[T]:
        return self._declare(slot, self._zero if default is None else default)

    def optional(self, slot: int) -> Field[T | None]:
        """Declare a field that reads as None if it is absent."""
        return self._declare(slot, None)

    def _declare(self, slot: int, default: Any) -> Field[Any]:
        unpack, size = _LAYOUTS[self.code].unpack, self.size

        def get(table: Table) -> Any:
            position = table._locate(slot)
            return unpack(table._buffer.take(position, size))[0] if position else default

        return _field(get)


boolean = ScalarType("?", False)
i8, i32, i64 = (ScalarType(code, 0) for code in "biq")
u8, u16, u32, u64 = (ScalarType(code, 0) for code in "BHIQ")
f32, f64 = (ScalarType(code, 0.0) for code in "fd")


class StructType(Generic[T]):
    """A struct without padding, which is read by calling `make` with its members."""

    def __init__(self, make: Callable[..., T], *members: ScalarType[Any]) -> None:
        self._make = make
        self._layout = struct.Struct("<" + "".join(member.code for member in members))

    def __call__(self, slot: int) -> Field[T | None]:
        """Declare a field that holds one such struct, inline."""

        def get(table: Table) -> T | None:
            if not (position := table._locate(slot)):
                return None
            return self._make(*self._layout.unpack(table._buffer.take(position, self._layout.size)))

        return _field(get)

    def vector(self, slot: int) -> Field[list[T]]:
        """Declare a vector of such structs."""

        def get(table: Table) -> list[T]:
            position = table._locate(slot)
            data = table._buffer.items(position, self._layout.size) if position else b""
            return [self._make(*members) for members in self._layout.iter_unpack(data)]

        return _field(get)


def present(slot: int) -> Field[bool]:
    """Declare a field of any type, of which only its presence matters."""
    return _field(lambda table: table._locate(slot) != 0)


def string(slot: int) -> Field[str | None]:
    def get(table: Table) -> str | None:
        position = table._locate(slot)
        return table._buffer.text(position) if position else None

    return _field(get)


def strings(slot: int) -> Field[list[str]]:
    def get(table: Table) -> list[str]:
        extent, buffer = table._extent(slot, 4), table._buffer
        buffer.budget.charge(extent.size)
        return list(map(buffer.text, range(extent.offset, extent.end, 4)))

    return _field(get)


def vector(slot: int, item_type: ScalarType[T]) -> Field[tuple[T, ...]]:
    """Declare a vector of numbers, which is read whole."""
    code, size = item_type.code, item_type.size

    def get(table: Table) -> tuple[T, ...]:
        if not (position := table._locate(slot)):
            return ()
        data = table._buffer.items(position, size)
        return struct.unpack(f"<{len(data) // size}{code}", data)

    return _field(get)


def lazy_vector(slot: int, item_type: ScalarType[T]) -> Field[LazyVector[T]]:
    """Declare a vector of numbers whose length and extent can be had without reading it."""
    size = item_type.size
    return _field(lambda table: LazyVector(table._buffer, table._extent(slot, size), item_type))


def table(slot: int, table_type: type[TableT]) -> Field[TableT | None]:
    """Declare a nested table. In a recursive schema, declare a `RawTable` and use `read_as`."""

    def get(table: Table) -> TableT | None:
        position, buffer = table._locate(slot), table._buffer
        return table_type(buffer, buffer.follow(position)) if position else None

    return _field(get)


def tables(slot: int, table_type: type[TableT]) -> Field[Tables[TableT]]:
    return _field(lambda table: Tables(table._buffer, table._extent(slot, 4), table_type))


def union(slot: int, members: Mapping[int, type[Table]]) -> Field[Table | None]:
    """Declare a union, whose tag lies in `slot` and whose table lies in the next.

    It reads as the type that `members` gives for the tag, or as a `RawTable` for any other tag.
    """

    def get(table: Table) -> Table | None:
        tag_position, position, buffer = table._locate(slot), table._locate(slot + 1), table._buffer
        if tag_position and position and (tag := buffer.take(tag_position, 1)[0]):
            return members.get(tag, RawTable)(buffer, buffer.follow(position))
        return None

    return _field(get)


def read_as(table: Table, table_type: type[TableT]) -> TableT:
    """Return the same table as another type, which may be `RawTable`."""
    return table_type(table._buffer, table._position)


class RawTable(Table):
    """A table that is read by slot numbers, as in `i32(slot).fget(table)`."""

    __slots__ = ()

    def slots(self) -> list[int]:
        """Return the slots that are present."""
        return [slot for slot, offset in enumerate(self._vtable[1:]) if offset]

    def view(self, slot: int, item_size: int = 1) -> memoryview:
        """Return a vector's bytes, without a copy."""
        position = self._locate(slot)
        return memoryview(self._buffer.items(position, item_size) if position else b"")
