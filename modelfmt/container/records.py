"""The tables of `schema/model.fbs`, and the dataclasses that they store.

The schema is parsed when this module is imported, so no field is listed here. A `TableSchema` reads
one table into a dict, and an `Encoder` writes one. Reading goes by a field's id, through the
bounds-checked reader in `wire`. Writing goes by its name, through flatc's generated builders.

A dataclass is stored in the table of the same name, and each of its fields in the field of the same
name. To store something new, add it to the dataclass and to the schema, and run `make generate`.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import re
import struct
import sys
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice, product, repeat
from typing import Any, NamedTuple, TypeVar

from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_INT64, MAX_NESTING
from modelfmt.model import build_options
from modelfmt.model.memory import BASES, PARTS, MemUsage, declared_total
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import FrozenMap
from modelfmt.wire.flatbuffer import RawTable
from modelfmt.wire.locations import read_schema

Dataclass = TypeVar("Dataclass")

_SCALARS = "bool byte ubyte short ushort int uint long ulong float double"
_STRUCT_CODES = dict(zip(_SCALARS.split(), "?bBhHiIqQfd", strict=True))
_FIELD = re.compile(r"(\w+): (\[?)(\w+)\]?(?: = (\S+))?\s+\((.*)\)")
_ATTRIBUTE = re.compile(r'(\w+): "?([\w.]+)')


class Field(NamedTuple):
    """A field's declaration. The top of the schema explains the attributes."""

    name: str
    type: str  # For a vector, the type of its elements. For an enum, its underlying type.
    is_vector: bool
    default: Any  # What an absent scalar means. It is None for an optional one.
    minor_version: int
    keyed_by: str | None
    read: Callable[[RawTable, int], Any]

    @property
    def holds_tables(self) -> bool:
        return self.type in TABLES and self.type != "Value"


class TableSchema:
    """A table's declaration. `fields` are in the order of their ids."""

    def __init__(self, name: str, fields: Sequence[Field]) -> None:
        self.name = name
        self.fields = {field.name: field for field in fields}
        self.defaults = {field.name: field.default for field in fields if field.default is not None}
        self._readers = [(field.name, field.read) for field in fields]

    def read(self, table: RawTable | None, names: Container[str] | None = None) -> dict[str, Any]:
        """Return the fields that the table has, or only those among `names`.

        A nested table is returned as a `RawTable`, so that the caller can decode it on demand.
        """
        if table is None:
            return {}
        values = {}
        for slot in table.slots():
            if slot < len(self._readers):  # A later version may have more fields.
                name, read = self._readers[slot]
                if names is None or name in names:
                    values[name] = read(table, slot)
        return values


def _parse_schema(text: str) -> dict[str, TableSchema]:
    """Return the schema's tables by name. Only the syntax that our schema uses is understood."""
    text = re.sub("//.*", "", text)
    enums = dict(re.findall(r"enum (\w+) : (\w+)", text))
    schemas = {}
    for table, table_attributes, body in re.findall(r"table (\w+)(.*)\{([^}]*)\}", text):
        fields: list[Field] = []
        for declaration in body.split(";")[:-1]:
            match = _FIELD.fullmatch(declaration.strip())
            attributes = dict(_ATTRIBUTE.findall(match[5])) if match else {}
            if not match or attributes.get("id") != str(len(fields)):
                raise ValueError(f"expected field {len(fields)} of {table}, found {declaration!r}")
            name, bracket, type_, stated_default = match.group(1, 2, 3, 4)
            is_vector, type_ = bool(bracket), enums.get(type_) or type_
            is_scalar = type_ in _STRUCT_CODES and not is_vector
            default = json.loads(stated_default or "0") if is_scalar else None
            minor_version = int(attributes.get("since", "1.0").removeprefix("1."))
            keyed_by = attributes.get("keyed_by")
            read = _reader(type_, is_vector, table, "columns" in table_attributes)
            fields.append(Field(name, type_, is_vector, default, minor_version, keyed_by, read))
        schemas[table] = TableSchema(table, fields)
    return schemas


def _reader(type_: str, is_vector: bool, table: str, has_columns: bool) -> Callable[..., Any]:
    """Return the function that reads a field of this type, given a `RawTable` and a slot."""
    if code := _STRUCT_CODES.get(type_):
        if not is_vector:
            return lambda table, slot: table.scalar(slot, code)
        if has_columns:
            return partial(_read_column, code, struct.calcsize(code))
        if type_ == "ubyte":
            return lambda table, slot: bytes(table.view(slot))
        return lambda table, slot: table.numbers(slot, code)
    if type_ == "string":
        return RawTable.texts if is_vector else RawTable.text
    if type_ != "Value" or table == "Value":
        return RawTable.tables if is_vector else RawTable.table
    if is_vector:
        return lambda table, slot: _read_map(table.tables(slot), 0)
    return lambda table, slot: _read_value(VALUE.read(table.required(slot)), 0)


def _read_column(code: str, item_size: int, table: RawTable, slot: int) -> Sequence[int]:
    """Return a vector that can be indexed where it lies, without decoding it."""
    data = table.view(slot, item_size)
    if sys.byteorder == "little" or code == "B":
        return data.cast(code)  # type: ignore[call-overload, no-any-return]
    swapped = array(code, data.tobytes())
    swapped.byteswap()
    return swapped


TABLES = _parse_schema(read_schema("model.fbs"))
VALUE = TABLES["Value"]
NEWEST_MINOR = max(f.minor_version for schema in TABLES.values() for f in schema.fields.values())


def read_dataclass(cls: type[Dataclass], table: RawTable) -> Dataclass:
    """Return the instance of `cls` that a table stores."""
    return _instantiate(cls, _read_arguments(cls, table))


def _read_arguments(cls: type, table: RawTable) -> dict[str, Any]:
    """Return a table's fields, with its nested tables decoded into dataclasses."""
    schema = TABLES[cls.__name__]
    # A model's build options and entry follow from its info. They are there for other readers.
    names = _init_fields(cls) - {"build_options", "entry"} if cls is Model else schema.fields
    values = schema.read(table, names)
    for name, value in values.items():
        field = schema.fields[name]
        if field.holds_tables:
            values[name] = _read_nested(vars(sys.modules[cls.__module__])[field.type], field, value)
    defaults = schema.defaults.items()
    return {name: value for name, value in defaults if name in names} | values


def _read_nested(cls: type, field: Field, tables: Any) -> Any:
    if not field.is_vector:
        return read_dataclass(cls, tables)
    rows = (_read_arguments(cls, table) for table in tables)
    if field.keyed_by is None:
        return tuple(_instantiate(cls, row) for row in rows)
    # The key may be a field of the dataclass too, or only of the table.
    take = dict.get if field.keyed_by in _init_fields(cls) else dict.pop
    return FrozenMap({take(row, field.keyed_by, ""): _instantiate(cls, row) for row in rows})


def _instantiate(cls: type[Dataclass], arguments: dict[str, Any]) -> Dataclass:
    if cls is Tensor:
        arguments.setdefault("name", "")  # The description of a weight has none.
    elif cls is MemUsage:
        codes = {part: arguments.pop(f"{part}_basis") for part in (*PARTS, "total")}
        # Of a basis from a later version, we can only say that the figure may not be exact.
        arguments["basis"] = {
            part: BASES[code] if code < len(BASES) else "estimated" for part, code in codes.items()
        }
    try:
        return cls(**arguments)
    except TypeError as error:
        raise DamagedFileError(f"a {cls.__name__} lacks a field that it needs") from error


def stored_fields(instance: Any) -> dict[str, Any]:
    """Return what a dataclass's table is to hold. Nested dataclasses are left as they are.

    Raises:
        TypeError: The dataclass has a field that the schema lacks.
    """
    # A caller's subclass is stored as the class of ours that it extends.
    cls = next((c for c in type(instance).__mro__ if c.__name__ in TABLES), type(instance))
    schema = TABLES[cls.__name__]
    values = {name: getattr(instance, name) for name in _init_fields(cls)}
    if isinstance(instance, Tensor):
        del values["quant"]  # It is stored in the model's `quant_info`.
    elif isinstance(instance, MemUsage):
        values["total"] = declared_total(instance)
        values |= {f"{part}_basis": BASES.index(word) for part, word in values.pop("basis").items()}
    elif isinstance(instance, Model):
        values["build_options"] = build_options.as_json(instance.build_options)
    if missing := values.keys() - schema.fields.keys():
        raise TypeError(f"table {schema.name} of schema/model.fbs lacks {sorted(missing)}")
    for name, default in _omitted_defaults(cls).items():
        if name in values and values[name] == default:
            del values[name]
    return values


@cache
def _init_fields(cls: Any) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(cls) if field.init)


@cache
def _omitted_defaults(cls: type) -> dict[str, Any]:
    """Return the defaults that need not be stored, since the constructor supplies them again.

    Leaving them out keeps a file at the oldest version that can hold it. Format 1.0 did store its
    empty vectors of tables, and so do we, to write the same bytes.
    """
    parameters = inspect.signature(cls).parameters
    return {
        name: parameters[name].default
        for name, field in TABLES[cls.__name__].fields.items()
        if name in parameters and field.default is None
        if field.minor_version > 0 or not field.holds_tables
    }


class Encoder:
    """Builds one FlatBuffer, and notes the oldest minor version that has every field in it."""

    def __init__(self, expected_size: int) -> None:
        import flatbuffers  # It imports numpy, which reading does without.

        self.builder = flatbuffers.Builder(expected_size)
        self.minor_version = 0

    def table(self, schema: TableSchema, values: Any) -> int:
        """Build a table from a dataclass or from a dict, and return its offset. None is omitted."""
        if not isinstance(values, dict):
            values = stored_fields(values)
        contents = {}
        for name, field in schema.fields.items():
            value = values.get(name)
            if value is not None and (field.default is None or value != field.default):
                contents[name] = self._content(field, value)
                self.minor_version = max(self.minor_version, field.minor_version)
        return self._finish_table(schema, contents)

    def _content(self, field: Field, value: Any) -> Any:
        """Build what a field points to, and return its offset. A scalar is returned as it is."""
        builder = self.builder
        match field.type, field.is_vector:
            case "Value", False:
                return self._value(value)
            case "Value", True:
                is_large = next(islice(_walk(value), _BULK_FROM_VALUES, None), False)
                return _BulkValues().write(builder, value) if is_large else self._items(value)
            case "string", False:
                return builder.CreateString(value)
            case "string", True:
                return self._vector([builder.CreateString(text or "") for text in value])
            case name, False:
                return self.table(TABLES[name], value) if name in TABLES else value
            case "ubyte", True:
                return builder.CreateByteVector(bytes(value))
            case name, True if name in _STRUCT_CODES:
                import numpy as np

                return builder.CreateNumpyVector(np.asarray(value, _STRUCT_CODES[name]))
        if field.keyed_by:
            value = (stored_fields(item) | {field.keyed_by: key} for key, item in value.items())
        return self._vector([self.table(TABLES[field.type], item) for item in value])

    def _value(self, value: Any, key: str | None = None) -> int:
        value_type, field, content = _classify(value)
        contents = {"kind": value_type}
        if field == "items":
            content = self._items(content)
        if key is not None:
            contents = {"key": self.builder.CreateString(key), **contents}
        contents[field] = self.builder.CreateString(content) if field == "text" else content
        return self._finish_table(VALUE, contents)

    def _items(self, values: Any) -> int:
        return self._vector([self._value(value, key) for key, value in _members(values)])

    def _vector(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def _finish_table(self, schema: TableSchema, contents: Mapping[str, Any]) -> int:
        _generated(schema.name, "start")(self.builder)
        for name, content in contents.items():
            _generated(schema.name, f"add_{name}")(self.builder, content)
        return int(_generated(schema.name, "end")(self.builder))


@cache
def _generated(table: str, action: str) -> Any:
    """Return one of flatc's functions: `TensorAddMemType` for `Tensor` and `add_mem_type`."""
    from modelfmt.container import model_generated

    return getattr(model_generated, table + "".join(map(str.capitalize, action.split("_"))))


# A free-form value is anything that JSON can hold. It is stored as a tree of `Value` tables, whose
# field `kind` has one of these types.
_NULL, _BOOLEAN, _INTEGER, _REAL, _TEXT, _LIST, _MAP, _BIG_INTEGER = range(8)


def _read_map(items: Iterable[RawTable], depth: int) -> dict[str, Any]:
    return {item.get("key", ""): _read_value(item, depth) for item in map(VALUE.read, items)}


def _read_value(fields: dict[str, Any], depth: int) -> Any:
    value_type = fields.get("kind", _NULL)
    if value_type in (_LIST, _MAP):
        if depth > MAX_NESTING:
            raise DamagedFileError(f"a value nests more than {MAX_NESTING} deep")
        items = fields.get("items", ())
        if value_type == _MAP:
            return _read_map(items, depth + 1)
        return [_read_value(VALUE.read(item), depth + 1) for item in items]
    if value_type == _BIG_INTEGER:
        try:
            return int(fields.get("text", ""), 16)
        except ValueError as error:
            raise DamagedFileError("a big integer is not hexadecimal") from error
    if value_type > _BIG_INTEGER:
        problem = f"it holds a value of unknown kind {value_type}"
        raise UnsupportedFileError(f"{problem}; upgrade modelfmt")
    integer, real, text = fields.get("integer", 0), fields.get("real", 0.0), fields.get("text", "")
    return {_BOOLEAN: bool(integer), _INTEGER: integer, _REAL: real, _TEXT: text}.get(value_type)


def _classify(value: Any) -> tuple[int, str, Any]:
    """Return a value's type, the field of `Value` that holds it, and that field's content."""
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
            return _NULL, "integer", 0
    return _MAP, "items", value


def _members(values: Any) -> Iterable[tuple[str | None, Any]]:
    """Return the keys and values of a map. The members of a list have None for a key."""
    return zip(repeat(None), values) if isinstance(values, list | tuple) else values.items()


def _walk(values: Any) -> Iterator[bool]:
    """Yield True for each value at any depth, so that they can be counted up to a limit."""
    for _, value in _members(values):
        yield True
        if _classify(value)[1] == "items":
            yield from _walk(value)


_BULK_FROM_VALUES = 4096
_OFFSET, _INTEGER_TABLE, _REAL_TABLE = map(struct.Struct, ("<I", "<iB3xq", "<iB3xd"))


class _BulkValues:
    """Lays out a large tree of `Value` tables in one block, without flatc's builder.

    Build options can hold 500,000 values, and the builder takes seven times as long on them. Small
    maps still go through it: this layout has fixed vtables and more padding, so it would change the
    bytes, and with them the digest, of every container that is packed again.

    Each table has the offset of its vtable at byte 0, its type at 4, its content at 8, and its key,
    if it has one, at 16. Offsets point forward, so each is filled in when its target is appended.
    """

    def __init__(self) -> None:
        self._data = bytearray()
        self._vtables: dict[tuple[str, bool], int] = {}
        for field, has_key in product(("integer", "real", "text", "items"), (False, True)):
            self._vtables[field, has_key] = len(self._data)
            positions = {"key": 16 if has_key else 0, "kind": 4, field: 8}
            slots = [positions.get(name, 0) for name in VALUE.fields]
            size = 4 + 2 * len(slots)
            self._data += struct.pack(f"<{size // 2}H", size, 20 if has_key else 16, *slots)

    def write(self, builder: Any, values: Mapping[str, Any]) -> int:
        start = self._vector(values)
        self._data += bytes(-len(self._data) % 8)
        builder.Prep(8, len(self._data))
        # The builder counts from its end, and puts four bytes of length before the block.
        return int(builder.CreateByteVector(self._data)) - 4 - start

    def _vector(self, values: Any) -> int:
        data = self._data
        start = slot = len(data)
        data += _OFFSET.pack(len(values)) + bytes(4 * len(values))
        for key, value in _members(values):
            value_type, field, content = _classify(value)
            data += bytes(-len(data) % 8)
            table, slot = len(data), slot + 4
            _OFFSET.pack_into(data, slot, table - slot)
            is_number = field in ("integer", "real")
            layout = _REAL_TABLE if field == "real" else _INTEGER_TABLE
            vtable = self._vtables[field, key is not None]
            data += layout.pack(table - vtable, value_type, content if is_number else 0)
            if key is not None:
                data += _OFFSET.pack(4)
                self._string(key)
            if not is_number:
                target = self._string(content) if field == "text" else self._vector(content)
                _OFFSET.pack_into(data, table + 8, target - table - 8)
        return start

    def _string(self, text: str) -> int:
        start, encoded = len(self._data), text.encode()
        self._data += _OFFSET.pack(len(encoded)) + encoded + bytes(4 - len(encoded) % 4)
        return start
