"""A protobuf reader that trusts nothing, and steps over whatever it is not asked for.

A format's reader declares the fields that it needs by their numbers, and reads them as attributes:

    from modelfmt.wire import protobuf as pb

    class Tensor(pb.Message):
        dims = pb.repeated(1, pb.VARINT)
        name = pb.string(8)

    tensor = Tensor(data)

A message is a run of fields. Each starts with a *key*, which holds the field's number and its wire
type. Creating a message only notes where its values lie; a value is decoded each time it is used.
Nothing in the data is referred to twice, so the work is bounded by its size.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar, overload

from modelfmt.errors import DamagedFileError, TruncatedFileError
from modelfmt.wire.source import PAGE_BYTES, Bytes, Extent, Pages

T = TypeVar("T")
MessageT = TypeVar("MessageT", bound="Message")

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
_LONGEST_VARINT = 10
_SMALL = 1024
_DENSE_BYTES_PER_BOUND = 128  # A message has two bounds.
_SHORT_KEYS = frozenset(
    number << 3 | type_ for number in range(1, 16) for type_ in (VARINT, DELIMITED)
)


class Message:
    """The base of a declared message. An absent field reads as its default, or as empty.

    As in protobuf itself, the last value of a scalar counts, the parts of a message that is written
    several times are merged, and a field with an unexpected wire type is an unknown field.
    """

    __slots__ = ("_bounds", "_data")

    STOP_AT: ClassVar[Container[int]] = ()
    """Reading stops at a field with one of these numbers. Use it to skip a long, unpacked list."""

    def __init__(self, data: Bytes, spans: Iterable[tuple[int, int]] | None = None) -> None:
        """Index the message between each start and end in `spans`, or in all of `data`."""
        self._data = data
        self._bounds: dict[int, list[int]] = {}  # by key: a start and an end for each value
        bounds, stop_at = self._bounds, self.STOP_AT
        for position, end in [(0, len(data))] if spans is None else spans:
            # An access to `data` may be slow, so a small message within a page is fetched at once.
            is_small = end - position < _SMALL and position // PAGE_BYTES == end // PAGE_BYTES
            origin, fetched = position, data[position:end] if is_small else b""
            while position < end:
                head = fetched[position - origin : position - origin + 2]
                if len(head) == 2 and head[1] < 0x80 and head[0] in _SHORT_KEYS:
                    key = head[0]  # most fields have a key and a length or a value of one byte each
                    if key & 7 == DELIMITED:
                        start, position = position + 2, position + 2 + head[1]
                    else:
                        start, position = position + 1, position + 2
                else:
                    key, start, position = _read_field(data, position)
                if position > end:
                    if spans is None:
                        raise TruncatedFileError(end, position, at_least=True)
                    raise DamagedFileError(f"the field at {start} overruns its message")
                if key >> 3 in stop_at:
                    return
                if key in bounds:
                    bounds[key] += start, position
                else:
                    bounds[key] = [start, position]

    def has(self, field: Field[Any]) -> bool:
        """Whether a field is present, as in `model.has(Model.graph)`."""
        return field.key in self._bounds

    def has_any(self, keys: Iterable[int]) -> bool:
        return not self._bounds.keys().isdisjoint(keys)

    def _spans(self, key: int) -> Iterable[tuple[int, int]]:
        bounds = self._bounds.get(key)
        if bounds is None:
            return ()
        if len(bounds) == 2:
            return ((bounds[0], bounds[1]),)
        return zip(bounds[::2], bounds[1::2], strict=True)


class Field(property, Generic[T]):
    """A declared field. It is a `property`, for which a type checker knows the value's type."""

    def __init__(self, key: int, getter: Callable[[Message], T]) -> None:
        super().__init__(getter)
        self.key = key

    if TYPE_CHECKING:

        @overload  # type: ignore[override, no-overload-impl]
        def __get__(self, message: None, owner: type, /) -> Self: ...
        @overload
        def __get__(self, message: Message, owner: type, /) -> T: ...


class Repeated:
    """The values of a repeated field, packed or not. They are decoded only as they are iterated."""

    __slots__ = ("_key", "_message", "wire_type")

    def __init__(self, message: Message, key: int) -> None:
        self._message = message
        self._key = key
        self.wire_type = key & 7

    def extents(self) -> Iterator[Extent]:
        """Yield where each single value and each packed run lies, in order."""
        return (Extent(start, end - start) for start, end in self._runs())

    def __iter__(self) -> Iterator[Any]:
        """Yield integers, floats or bytes, according to the wire type."""
        data, wire_type = self._message._data, self.wire_type
        for start, end in self._runs():
            if wire_type == VARINT:
                position = start
                while position < end:
                    value, position = _varint(data, position)
                    if position > end:
                        raise DamagedFileError(f"the numbers at {start} end inside one")
                    yield _signed(value)
            elif wire_type == DELIMITED:
                yield data[start:end]
            elif (end - start) % _FIXED_SIZES[wire_type]:
                raise DamagedFileError(f"the numbers at {start} end inside one")
            else:
                layout = "<f" if wire_type == FIXED32 else "<d"
                yield from (value for (value,) in struct.iter_unpack(layout, data[start:end]))

    def _runs(self) -> Iterable[tuple[int, int]]:
        singles, packed_key = self._message._spans(self._key), self._key & ~7 | DELIMITED
        if self.wire_type == DELIMITED or packed_key not in self._message._bounds:
            return singles
        return sorted([*self._message._spans(packed_key), *singles])


def integer(number: int, *, default: int = 0) -> Field[int]:
    """Declare an `int32`, an `int64` or an enum."""
    key = number << 3 | VARINT

    def get(message: Message) -> int:
        if not (bounds := message._bounds.get(key)):
            return default
        start, end = bounds[-2:]
        data = message._data
        return data[start] if end - start == 1 else _signed(_varint(data, start)[0])

    return Field(key, get)


def string(number: int) -> Field[str]:
    """Declare a string. Bytes that are not UTF-8 read as `\\xNN`, so that names stay distinct."""
    key = number << 3 | DELIMITED

    def get(message: Message) -> str:
        if bounds := message._bounds.get(key):
            return str(message._data[bounds[-2] : bounds[-1]], "utf-8", "backslashreplace")
        return ""

    return Field(key, get)


def strings(number: int) -> Field[list[str]]:
    key = number << 3 | DELIMITED

    def get(message: Message) -> list[str]:
        data, spans = message._data, message._spans(key)
        return [str(data[start:end], "utf-8", "backslashreplace") for start, end in spans]

    return Field(key, get)


def repeated(number: int, wire_type: int) -> Field[Repeated]:
    """Declare a list of integers (`VARINT`), floats, doubles or byte strings (`DELIMITED`)."""
    key = number << 3 | wire_type
    return Field(key, lambda message: Repeated(message, key))


def message(number: int, get_type: Callable[[], type[MessageT]]) -> Field[MessageT]:
    """Declare a nested message. Its type is given as `lambda: Graph`, since types may recurse."""
    key = number << 3 | DELIMITED
    return Field(key, lambda outer: get_type()(outer._data, outer._spans(key)))


def messages(number: int, get_type: Callable[[], type[MessageT]]) -> Field[Iterable[MessageT]]:
    """Declare a repeated message. Each one is read when the iteration reaches it."""
    key = number << 3 | DELIMITED

    def get(outer: Message) -> Iterable[MessageT]:
        if not (bounds := outer._bounds.get(key)):
            return ()
        message_type, data = get_type(), outer._data
        # If small messages fill the start of a paged file, copy that part: bytes are quicker.
        if isinstance(data, Pages) and bounds[-1] < len(bounds) * _DENSE_BYTES_PER_BOUND:
            data = data.prefix(bounds[-1] + 2 * _LONGEST_VARINT)
        return (message_type(data, (span,)) for span in outer._spans(key))

    return Field(key, get)


class RawField(NamedTuple):
    key: int
    value: Extent


def leading_fields(data: Bytes, extent: Extent) -> Iterator[RawField]:
    """Yield the fields of data that may be truncated, or no message at all, for detection.

    The last field may reach past the end of the data. The first bytes that are not a field end the
    iteration without an error.
    """
    position, end = extent.offset, min(extent.end, len(data))
    while position < end:
        try:
            key, start, position = _read_field(data, position)
        except DamagedFileError:
            return
        if position > extent.end and extent.end != len(data):
            return
        yield RawField(key, Extent(start, position - start))


def _read_field(data: Bytes, position: int) -> tuple[int, int, int]:
    """Return the key of the field at `position`, and where its value starts and ends."""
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
    """Return a number that is stored seven bits a byte, lowest first, and where it ends."""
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
