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

A long list of similar messages is read several times faster through `Templates`.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar, overload

from modelfmt.errors import DamagedFileError, TruncatedFileError
from modelfmt.wire.source import PAGE_BYTES, Bytes, Extent, Pages

T = TypeVar("T")
MessageT = TypeVar("MessageT", bound="Message")

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
_REAL_LAYOUTS = {FIXED64: struct.Struct("<d"), FIXED32: struct.Struct("<f")}
_LONGEST_VARINT = 10
_DENSE_BYTES_PER_BOUND = 128  # A message has two bounds, so one of 256 bytes still counts as small.
_SHORT_KEYS = frozenset(
    number << 3 | type_ for number in range(1, 16) for type_ in (VARINT, DELIMITED)
)
_MAX_TEMPLATE_BYTES = 1024  # not counting its names and its ignored ranges
_MAX_LAYOUTS_TRIED = 16
_PARSES_BEFORE_TAILS = 1000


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
            origin = limit = 0
            while position < end:
                if position >= limit:
                    window, origin = _window(data, position, position)
                    limit = origin + len(window) - 2
                # Nearly all fields have a key of one byte, and a length or a value of one or two.
                at = position - origin
                key = window[at] if position < limit else 0
                if key in _SHORT_KEYS and (size := window[at + 1]) < 0x80:
                    if key & DELIMITED:
                        start = position + 2
                        position = start + size
                    else:
                        start, position = position + 1, position + 2
                elif key in _SHORT_KEYS and key & DELIMITED and window[at + 2] < 0x80:
                    start = position + 3
                    position = start + (size & 0x7F | window[at + 2] << 7)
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

    def extents(self, field: Field[Any]) -> list[Extent]:
        """Return where each value of a field lies, as in `node.extents(Node.input)`."""
        return [Extent(start, end - start) for start, end in self._spans(field.key)]

    def one_of(self, first: int) -> int | None:
        """Return the number of the message that is set, of a `oneof` that starts at `first`."""
        keys = [key for key in self._bounds if key >> 3 >= first and key & 7 == DELIMITED]
        return max(keys, key=lambda key: self._bounds[key][-1]) >> 3 if keys else None

    def child(self, number: int, type_: type[MessageT]) -> MessageT:
        """Return a nested message by its number, for numbers that come from a table."""
        return type_(self._data, self._spans(number << 3 | DELIMITED))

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
                layout = _REAL_LAYOUTS[wire_type]
                yield from (value for (value,) in layout.iter_unpack(data[start:end]))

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


def real(number: int, wire_type: int) -> Field[float]:
    """Declare a `float` (`FIXED32`) or a `double` (`FIXED64`)."""
    key, layout = number << 3 | wire_type, _REAL_LAYOUTS[wire_type]

    def get(message: Message) -> float:
        bounds = message._bounds.get(key)
        return layout.unpack(message._data[bounds[-2] : bounds[-1]])[0] if bounds else 0.0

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


def blob(number: int) -> Field[bytes]:
    """Declare a string or a byte string that is wanted as it is stored."""
    key = number << 3 | DELIMITED

    def get(message: Message) -> bytes:
        bounds = message._bounds.get(key)
        return bytes(message._data[bounds[-2] : bounds[-1]]) if bounds else b""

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


class Parsed(NamedTuple, Generic[T]):
    """One message as parsed for `Templates`, with the ranges in which its matches may differ."""

    result: T
    names: Sequence[Extent]
    """The values that the reader wants from each message, as bytes and in this order."""
    ignored: Sequence[Extent] = ()
    """Further ranges whose contents the result does not depend on."""
    is_reusable: bool = True
    """False if the result holds only for this message, which then does not become a template."""


class _Layout(NamedTuple):
    """One arrangement of names in a message, and the templates that have it."""

    formats: tuple[str, str]
    unpack_fixed: Callable[[Any, int], tuple[bytes, ...]]
    unpack_names: Callable[[Any, int], tuple[bytes, ...]]
    templates: dict[tuple[bytes, ...], tuple[Any, int]]
    """Maps the fixed bytes of a parsed message to its result and to where it starts."""


class Templates(Generic[MessageT, T]):
    """Reads long lists of messages, and parses only one of each kind.

    The messages of a list tend to be the same byte for byte, apart from the contents of their names
    and payloads. Each one that is parsed becomes a template. A later message whose other bytes all
    equal a template's has the same keys and lengths, so it is valid too and has the same result.
    Two calls of `struct` compare it and extract its names, however many fields it has.

    Few messages match if their names have many different lengths. So there is a fallback for those
    that start with their names, the `leading` fields. They are compared by their *tails*: the bytes
    after those names.
    """

    def __init__(
        self,
        type_: type[MessageT],
        parse: Callable[[MessageT], Parsed[T]],
        leading: Iterable[Field[Any]] = (),
    ) -> None:
        self._type, self._parse = type_, parse
        self._leading_keys = {field.key for field in leading}
        self._layouts: dict[int, list[_Layout]] = {}  # by a message's size and its second byte
        # Maps a message's leading keys and its tail to its result and to where it ends.
        self._tails: dict[tuple[bytes, bytes], tuple[T, int]] = {}
        self._parse_count = 0

    def read(
        self, outer: Message, field: Field[Iterable[MessageT]]
    ) -> Iterator[tuple[T, Sequence[bytes], int]]:
        """Yield each message's result, its names, and its distance in bytes from its template.

        An offset in the result is the template's, so add the distance to it. A message that had to
        be parsed has the distance 0.
        """
        data, layouts = outer._data, self._layouts
        origin = limit = 0
        for start, end in outer._spans(field.key):
            if not 2 <= end - start <= PAGE_BYTES:  # the middle of a long one may never be needed
                parsed = self._parse(self._type(data, [(start, end)]))
                yield parsed.result, _read_names(data, parsed), 0
                continue
            if end > limit:
                window, origin = _window(data, start, end)
                limit = origin + len(window)
            at = start - origin
            bucket = (end - start) << 8 | window[at + 1]
            for _, unpack_fixed, unpack_names, templates in layouts.get(bucket, ()):
                if template := templates.get(unpack_fixed(window, at)):
                    yield template[0], unpack_names(window, at), start - template[1]
                    break
            else:
                yield self._read_new(data, bytes(window[at : end - origin]), start, bucket)

    def _read_new(
        self, data: Bytes, stored: bytes, start: int, bucket: int
    ) -> tuple[T, Sequence[bytes], int]:
        """Read a message that matches no layout. If it has to be parsed, it becomes a template."""
        end = start + len(stored)
        keys, names, tail = _split_names(stored, self._leading_keys)
        if self._parse_count > _PARSES_BEFORE_TAILS and (known := self._tails.get((keys, tail))):
            return known[0], names, end - known[1]
        parsed = self._parse(self._type(data, [(start, end)]))
        self._parse_count += 1
        if parsed.is_reusable:
            formats = _struct_formats(parsed, start, end)
            if formats and (layout := self._layout(bucket, formats)):
                layout.templates[layout.unpack_fixed(stored, 0)] = parsed.result, start
            if _are_leading(parsed.names, names, start) and len(tail) <= _MAX_TEMPLATE_BYTES:
                self._tails[keys, tail] = parsed.result, end
        return parsed.result, _read_names(stored, parsed, start), 0

    def _layout(self, bucket: int, formats: tuple[str, str]) -> _Layout | None:
        """Return the layout of these formats, which is added if it is new and there is room."""
        layouts = self._layouts.setdefault(bucket, [])
        layout = next((layout for layout in layouts if layout.formats == formats), None)
        if layout is None and len(layouts) < _MAX_LAYOUTS_TRIED:
            fixed, names = map(struct.Struct, formats)
            layout = _Layout(formats, fixed.unpack_from, names.unpack_from, {})
            layouts.append(layout)
        return layout


def _read_names(data: Bytes, parsed: Parsed[Any], origin: int = 0) -> list[bytes]:
    return [bytes(data[offset - origin : offset - origin + size]) for offset, size in parsed.names]


def _split_names(stored: bytes, wanted: Container[int]) -> tuple[bytes, list[bytes], bytes]:
    """Return the keys and the values of the short names that start a message, and all the rest."""
    keys, names, position, end = [], [], 0, len(stored)
    while position + 1 < end and (key := stored[position]) in wanted:
        start, size = position + 2, stored[position + 1]
        if not 0 < size < 0x80 or start + size > end:
            break
        position = start + size
        keys.append(key)
        names.append(stored[start:position])
    return bytes(keys), names, stored[position:]


def _are_leading(extents: Sequence[Extent], names: Sequence[bytes], start: int) -> bool:
    """Whether the names that a reader wants are just those that start the message, in order."""
    ends = accumulate((2 + len(name) for name in names), initial=start)
    return [extent.end for extent in extents] == list(ends)[1:]


def _struct_formats(parsed: Parsed[Any], start: int, end: int) -> tuple[str, str] | None:
    """Return the `struct` formats of a message's fixed bytes and of its names.

    Return None if the names are out of order, or if the fixed bytes are too many for a template.
    """
    names, position = "", start
    for offset, size in parsed.names:
        if offset < position:  # `struct` can only give them in the order in which they lie
            return None
        names += f"{offset - position}x{size}s"
        position = offset + size
    fixed, position, fixed_bytes = "", start, end - start
    for offset, size in sorted([*parsed.names, *parsed.ignored]):
        fixed += f"{offset - position}s{size}x"
        position = offset + size
        fixed_bytes -= size
    return (f"{fixed}{end - position}s", names) if fixed_bytes <= _MAX_TEMPLATE_BYTES else None


def _window(data: Bytes, start: int, end: int) -> tuple[bytes | memoryview, int]:
    """Return bytes that are quick to index and include a short range, and where they start."""
    if isinstance(data, (bytes, memoryview)):
        return data, 0
    if not isinstance(data, Pages):
        return data[start:end], start
    origin = start - start % PAGE_BYTES
    if end <= origin + PAGE_BYTES:
        return data[origin : origin + PAGE_BYTES], origin
    return b"".join(data[at : at + PAGE_BYTES] for at in range(origin, end, PAGE_BYTES)), origin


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
