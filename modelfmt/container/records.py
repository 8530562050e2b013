"""The tables of `schema/model.fbs`, each read into a dict and written from one.

A record lists its fields in the order of their ids. Writing goes through flatc's builders, by the
field's name, and reading through `wire`, by its position; tests hold the two against flatc itself.
"""

from __future__ import annotations

import struct
import sys
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_INT64, MAX_NESTING
from modelfmt.wire.flatbuffer import RawTable

if TYPE_CHECKING:
    from flatbuffers import Builder


class Field(NamedTuple):
    read: Callable[[RawTable, int], Any]
    write: Callable[[Builder, Any], Any]
    """Gives what the table's builder takes: a scalar, or the offset of what it has built."""


class Record:
    def __init__(self, table_name: str, /, **fields: Field) -> None:
        self._table_name = table_name
        self._fields = fields
        self.field_names = tuple(fields)
        self._readers = [(name, field.read) for name, field in fields.items()]

    def read(self, table: RawTable, names: Container[str] | None = None) -> dict[str, Any]:
        """The fields that are present, of those named or of all."""
        values = {}
        for slot in table.slots():
            if slot < len(self._readers):  # else it is a later version's
                name, read = self._readers[slot]
                if names is None or name in names:
                    values[name] = read(table, slot)
        return values

    def write(self, builder: Builder, values: Mapping[str, Any]) -> int:
        """Build a table of the values that are not None."""
        built = [
            (self._adders[name], field.write(builder, value))
            for name, field in self._fields.items()
            if (value := values.get(name)) is not None
        ]
        self._builder_function("Start")(builder)
        for add, value in built:
            add(builder, value)
        return int(self._builder_function("End")(builder))

    @cached_property
    def _adders(self) -> dict[str, Any]:
        return {n: self._builder_function("Add" + n.title().replace("_", "")) for n in self._fields}

    def _builder_function(self, suffix: str) -> Any:
        from modelfmt.container import model_generated  # imports numpy, which reading does without

        return getattr(model_generated, self._table_name + suffix)


def scalar(code: str) -> Field:
    return Field(lambda table, slot: table.scalar(slot, code), lambda _, value: value)


def numbers(code: str) -> Field:
    def write(builder: Builder, values: Sequence[Any]) -> Any:
        import numpy as np

        return builder.CreateNumpyVector(np.asarray(values, dtype=code))

    return Field(lambda table, slot: table.numbers(slot, code), write)


def column(code: str) -> Field:
    """A vector that is left where it lies, to be indexed."""
    item_size = array(code).itemsize

    def read(table: RawTable, slot: int) -> Sequence[int]:
        data = table.view(slot, item_size)
        if sys.byteorder == "little":
            return data.cast(code)  # type: ignore[call-overload, no-any-return]
        swapped = array(code, data.tobytes())
        swapped.byteswap()
        return swapped

    return Field(read, numbers(code).write)


def child(record: Record) -> Field:
    """Written from a dict. Read as its table, so that the caller decodes it only on demand."""
    return Field(RawTable.table, record.write)


def children(record: Record) -> Field:
    def write(builder: Builder, items: Iterable[Mapping[str, Any]]) -> int:
        return _offsets(builder, [record.write(builder, item) for item in items])

    return Field(RawTable.tables, write)


def _offsets(builder: Builder, offsets: Sequence[int]) -> int:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())


def _write_texts(builder: Builder, texts: Iterable[str | None]) -> int:
    return _offsets(builder, [builder.CreateString(text or "") for text in texts])


_NULL, _BOOLEAN, _INTEGER, _REAL, _TEXT, _LIST, _MAP, _BIG_INTEGER = range(8)
_IN_BULK_FROM = 4096  # values in one map
_OFFSET, _INTEGER_TABLE, _REAL_TABLE = map(struct.Struct, ("<I", "<iB3xq", "<iB3xd"))


def _read_value(fields: dict[str, Any], depth: int) -> Any:
    kind = fields.get("kind", _NULL)
    if kind in (_LIST, _MAP):
        if depth > MAX_NESTING:
            raise DamagedFileError(f"a value nests more than {MAX_NESTING} deep")
        items = fields.get("items", ())
        if kind == _MAP:
            return _read_map(items, depth + 1)
        return [_read_value(VALUE.read(item), depth + 1) for item in items]
    if kind == _BIG_INTEGER:
        try:
            return int(fields.get("text", ""), 16)
        except ValueError as error:
            raise DamagedFileError("a big integer is not hexadecimal") from error
    if kind > _BIG_INTEGER:
        raise UnsupportedFileError(f"it holds a value of unknown kind {kind}; upgrade modelfmt")
    integer = fields.get("integer", 0)
    return (None, bool(integer), integer, fields.get("real", 0.0), fields.get("text", ""))[kind]


def _read_map(items: Iterable[RawTable], depth: int = 0) -> dict[str, Any]:
    return {item.get("key", ""): _read_value(item, depth) for item in map(VALUE.read, items)}


def _classify(value: Any) -> tuple[int, str, Any]:
    """A value's kind, the field of `Value` that holds it, and what that field holds."""
    match value:
        case bool():
            return _BOOLEAN, "integer", int(value)
        case int() if -MAX_INT64 - 1 <= value <= MAX_INT64:
            return _INTEGER, "integer", value
        case int():
            return _BIG_INTEGER, "text", hex(value)
        case float():
            return _REAL, "real", value
        case str():
            return _TEXT, "text", value
        case list() | tuple():
            return _LIST, "items", value
        case None:
            return _NULL, "integer", None
    return _MAP, "items", value


def _members(values: Any) -> Iterable[tuple[str | None, Any]]:
    return zip(repeat(None), values) if isinstance(values, (list, tuple)) else values.items()


def _write_value(builder: Builder, value: Any, key: str | None = None) -> int:
    kind, field, content = _classify(value)
    if field == "items":
        content = _offsets(builder, [_write_value(builder, v, k) for k, v in _members(content)])
    return VALUE.write(builder, {"key": key, "kind": kind, field: content})


def _write_map(builder: Builder, values: Mapping[str, Any]) -> int:
    if next(islice(_descendants(values), _IN_BULK_FROM, None), False):
        return _BulkValues().write(builder, values)
    return _offsets(builder, [_write_value(builder, item, key) for key, item in values.items()])


def _descendants(values: Any) -> Iterator[bool]:
    """True for each value at any depth."""
    for _, value in _members(values):
        yield True
        if _classify(value)[1] == "items":
            yield from _descendants(value)


class _BulkValues:
    """Lays out a large tree of `Value` tables in one block, many times as fast as flatc's builder.

    Each table has the offset of its vtable at 0, its kind at 4, and its content at 8. One with a
    key has that at 16. Offsets point forward, so each is filled in when its target is appended.
    """

    def __init__(self) -> None:
        self._data = bytearray()
        self._vtables: dict[tuple[str, bool], int] = {}
        for field, has_key in product(("integer", "real", "text", "items"), (False, True)):
            self._vtables[field, has_key] = len(self._data)
            places = {"key": 16 * has_key, "kind": 4, field: 8}
            slots = [places.get(name, 0) for name in VALUE.field_names]
            size = 4 + 2 * len(slots)
            self._data += struct.pack(f"<{size // 2}H", size, 16 + 4 * has_key, *slots)

    def write(self, builder: Builder, values: Mapping[str, Any]) -> int:
        start = self._vector(values)
        self._data += bytes(-len(self._data) % 8)
        builder.Prep(8, len(self._data))
        # The builder counts from its end, and puts four bytes of length before the block.
        return int(builder.CreateByteVector(self._data)) - 4 - start

    def _vector(self, values: Any) -> int:
        data = self._data
        start = slot = len(data)
        data += len(values).to_bytes(4, "little") + bytes(4 * len(values))
        for key, value in _members(values):
            kind, field, content = _classify(value)
            data += bytes(len(data) % 8)
            table, slot = len(data), slot + 4
            _OFFSET.pack_into(data, slot, table - slot)
            number = content or 0 if field == "integer" else content if field == "real" else 0
            layout = _REAL_TABLE if field == "real" else _INTEGER_TABLE
            data += layout.pack(table - self._vtables[field, key is not None], kind, number)
            if key is not None:
                data += _OFFSET.pack(4)
                self._string(key)
            if field in ("text", "items"):
                target = self._string(content) if field == "text" else self._vector(content)
                _OFFSET.pack_into(data, table + 8, target - table - 8)
        return start

    def _string(self, text: str) -> int:
        start, encoded = len(self._data), text.encode()
        self._data += _OFFSET.pack(len(encoded)) + encoded + bytes(4 - len(encoded) % 4)
        return start


TEXT = Field(RawTable.text, lambda builder, text: builder.CreateString(text))
TEXTS = Field(RawTable.texts, _write_texts)
BYTES = Field(RawTable.view, lambda builder, data: builder.CreateByteVector(bytes(data)))
MAP = Field(lambda table, slot: _read_map(table.tables(slot)), _write_map)
ANY = Field(lambda table, slot: _read_value(VALUE.read(table.required(slot)), 0), _write_value)
BOOL, UBYTE, INT, LONG, ULONG, DOUBLE = map(scalar, "?BiqQd")
LONGS, ULONGS, DOUBLES = map(numbers, "qQd")

# fmt: off
VALUE: Record = Record(
    "Value", key=TEXT, kind=UBYTE, integer=LONG, real=DOUBLE, text=TEXT,
    items=Field(RawTable.tables, lambda _, offset: offset),
)
TENSOR = Record(
    "Tensor", name=TEXT, dtype=TEXT, shape=LONGS, stride=LONGS, block_layout=LONGS, format=TEXT,
    mem_type=TEXT, dim_names=TEXTS, upper_bound=LONGS, allocated_size=ULONG, runtime_format=TEXT,
    alias=TEXT, sharing_tag=TEXT,
)
QUANT = Record(
    "Quant", tensor=TEXT, dtype=TEXT, scale=DOUBLES, zero_point=LONGS, axis=INT, block_size=ULONG,
    scale_from=TEXT, zero_point_from=TEXT, scheme=TEXT, parameters=MAP,
)
MEM_USAGE = Record(
    "MemUsage", kernel=ULONG, weights=ULONG, inout=ULONG, workspace=ULONGS, total=ULONG,
    kernel_basis=UBYTE, weights_basis=UBYTE, inout_basis=UBYTE, workspace_basis=UBYTE,
    total_basis=UBYTE,
)
PREPROCESS = Record(
    "Preprocess", input=TEXT, color=TEXT, mean=DOUBLES, scale=DOUBLES, compiled_in=BOOL,
    resize=TEXT, size=LONGS, crop=DOUBLES, pad_value=DOUBLES, layout=TEXT, yuv_format=TEXT,
    yuv_matrix=TEXT, yuv_range=TEXT,
)
CALIBRATION = Record(
    "Calibration", method=TEXT, sample_count=ULONG, held_out_count=ULONG, cosine=MAP, options=MAP,
)
LAYER = Record(
    "Layer", name=TEXT, op=TEXT, time_us=DOUBLE, id=LONG, uid=LONG, target=TEXT, details=MAP,
)
PROFILE = Record(
    "Profile", name=TEXT, total_us=DOUBLE, context=MAP, statistics=MAP, layers=children(LAYER),
)
WEIGHT_INDEX = Record(
    "WeightIndex", names=BYTES, name_ends=column("I"), sorted_rows=column("I"),
    kinds=children(TENSOR), kind=column("I"), segment=column("I"), size=column("Q"),
    offset=column("Q"), file=column("I"), file_offset=column("Q"),
)
MODEL = Record(
    "Model", name=TEXT, info=MAP, build_options=MAP, inputs=children(TENSOR),
    outputs=children(TENSOR), quant_info=children(QUANT), vendor_quant_info=ANY,
    mem_usage=child(MEM_USAGE), preprocess=children(PREPROCESS), calibration=child(CALIBRATION),
    profiles=children(PROFILE), device=ULONG, entry=TEXT, files=numbers("I"),
    weights=child(WEIGHT_INDEX), described_by_program=BOOL,
)
FILE = Record(
    "File", name=TEXT, role=TEXT, format=TEXT, size=ULONG, digest=BYTES, segments=numbers("I"),
)
SEGMENT_INDEX = Record(
    "SegmentIndex", offset=column("Q"), size=column("Q"), digests=BYTES, codec=column("B"),
    stored_size=column("Q"), chunk_size=column("I"), element_width=column("B"),
    stored_digests=BYTES,
)
SUPERSEDED = Record("Superseded", offset=ULONG, size=ULONG, digest=BYTES)
OVERVIEW = Record("Overview", sections=TEXTS, model=child(MODEL))
CONTAINER = Record(
    "Container", models=children(MODEL), files=children(FILE), segments=child(SEGMENT_INDEX),
    superseded=children(SUPERSEDED), overview=child(OVERVIEW),
)
# fmt: on
