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
import sys
from array import array
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from modelfmt.container import freeform
from modelfmt.errors import DamagedFileError
from modelfmt.model import build_options
from modelfmt.model.memory import BASES, PARTS, MemUsage, declared_total
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import FrozenMap
from modelfmt.wire import flatbuffer as fb
from modelfmt.wire.flatbuffer import RawTable
from modelfmt.wire.locations import Buffer, read_schema

Dataclass = TypeVar("Dataclass")
_Reader = Callable[[RawTable], Any]

_SCALAR_NAMES = "bool byte ubyte short ushort int uint long ulong float double"
_SCALARS = {
    name: fb.ScalarType(code, 0)
    for name, code in zip(_SCALAR_NAMES.split(), "?bBhHiIqQfd", strict=True)
}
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
    read: _Reader

    @property
    def holds_tables(self) -> bool:
        """Whether it holds tables that store dataclasses, which free-form values do not."""
        return self.type in TABLES and self.type != "Value"

    @property
    def is_offset(self) -> bool:
        """Whether its table holds the offset of its content, rather than the content itself."""
        return self.is_vector or self.type not in _SCALARS

    @property
    def item_size(self) -> int:
        """The bytes of one value of its type. For a string or a table, that is an offset."""
        return _SCALARS[self.type].size if self.type in _SCALARS else 4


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
                    values[name] = read(table)
        return values

    def locate(self, buffer: fb.FlatBuffer, table: int) -> dict[str, int]:
        """Return where the strings, vectors and tables of the table at this position lie."""
        vtable = table - int.from_bytes(buffer.take(table, 4), "little", signed=True)
        offsets = zip(self.fields.values(), buffer.vtable(vtable)[1:], strict=False)
        return {f.name: buffer.follow(table + at) for f, at in offsets if at and f.is_offset}


def _parse_schema(text: str) -> dict[str, TableSchema]:
    """Return the schema's tables by name. Only the syntax that our schema uses is understood."""
    text = re.sub("//.*", "", text)
    enums = dict(re.findall(r"enum (\w+) : (\w+)", text))
    schemas = {}
    for table_name, table_attributes, body in re.findall(r"table (\w+)(.*)\{([^}]*)\}", text):
        fields = []
        for slot, declaration in enumerate(body.split(";")[:-1]):
            match = _FIELD.fullmatch(declaration.strip())
            attributes = dict(_ATTRIBUTE.findall(match[5])) if match else {}
            if not match or attributes.get("id") != str(slot):
                raise ValueError(f"expected field {slot} of {table_name}, found {declaration!r}")
            name, bracket, type_, stated_default = match.group(1, 2, 3, 4)
            is_vector, type_ = bool(bracket), enums.get(type_) or type_
            is_scalar = type_ in _SCALARS and not is_vector
            zero = "false" if type_ == "bool" else "0"
            default = json.loads(stated_default or zero) if is_scalar else None
            minor_version = int(attributes.get("since", "1.0").removeprefix("1."))
            keyed_by = attributes.get("keyed_by")
            read = _reader(slot, type_, is_vector, table_name, "columns" in table_attributes)
            fields.append(Field(name, type_, is_vector, default, minor_version, keyed_by, read))
        schemas[table_name] = TableSchema(table_name, fields)
    return schemas


def _reader(slot: int, type_: str, is_vector: bool, table_name: str, has_columns: bool) -> _Reader:
    """Return the function that reads one field of the table `table_name`."""
    if scalar := _SCALARS.get(type_):
        if not is_vector:
            return scalar(slot).fget
        if has_columns:
            return partial(_read_column, slot, scalar)
        if type_ == "ubyte":
            return lambda table: bytes(table.view(slot))
        return fb.vector(slot, scalar).fget
    if type_ == "string":
        return (fb.strings(slot) if is_vector else fb.string(slot)).fget
    read: _Reader = (fb.tables if is_vector else fb.table)(slot, RawTable).fget
    if type_ != "Value":
        return read
    if table_name == "Value":  # `freeform.decode` descends into its items, and limits the depth.
        return lambda table: map(VALUE.read, read(table))
    if is_vector:
        return lambda table: freeform.decode_map(map(VALUE.read, read(table)))
    return lambda table: freeform.decode(VALUE.read(read(table)))


def _read_column(slot: int, item_type: fb.ScalarType[int], table: RawTable) -> Sequence[int]:
    """Return a vector that can be indexed where it lies, without decoding it."""
    data, code = table.view(slot, item_type.size), item_type.code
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
            # The nested class has its table's name, and the module of `cls` defines or imports it.
            nested_class = getattr(sys.modules[cls.__module__], field.type)
            values[name] = _read_nested(nested_class, field, value)
    defaults = schema.defaults.items()
    return {name: value for name, value in defaults if name in names} | values


def _read_nested(cls: type, field: Field, tables: Any) -> Any:
    if not field.is_vector:
        return read_dataclass(cls, tables)
    rows = (_read_arguments(cls, table) for table in tables)
    if field.keyed_by is None:
        return tuple(_instantiate(cls, row) for row in rows)
    if field.keyed_by in _init_fields(cls):  # Otherwise only the table has the key as a field.
        return FrozenMap({row.get(field.keyed_by, ""): _instantiate(cls, row) for row in rows})
    return FrozenMap({row.pop(field.keyed_by, ""): _instantiate(cls, row) for row in rows})


def _instantiate(cls: type[Dataclass], arguments: dict[str, Any]) -> Dataclass:
    if cls is Tensor:
        arguments.setdefault("name", "")  # A weight's tensor type has none.
    elif cls is MemUsage:
        codes = {part: arguments.pop(f"{part}_basis") for part in (*PARTS, "total")}
        # A basis from a later version is unknown to us, so its figure counts as an estimate.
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


class Built(NamedTuple):
    """Refers to a table or a vector that is already in an `Encoder`, in place of its value."""

    offset: int


class Encoder:
    """Builds one FlatBuffer, and notes the oldest minor version that has every field in it."""

    def __init__(self, expected_size: int) -> None:
        import flatbuffers  # It imports numpy, which reading does without.

        self.builder = flatbuffers.Builder(expected_size)
        self.minor_version = 0

    def include(self, data: Buffer) -> Callable[[int], Built]:
        """Copy in a FlatBuffer, and return a function that turns a position in it into `Built`."""
        padded = bytes(data) + bytes(-len(data) % 8)
        self.builder.Prep(8, len(padded))
        # The builder counts from its end, and puts four bytes of length before the block.
        start = self.builder.CreateByteVector(padded) - 4
        return lambda position: Built(start - position)

    def table(self, schema: TableSchema, values: Any) -> int:
        """Build a table from a dataclass or from a dict, and return its offset. None is omitted."""
        if isinstance(values, Built):
            return values.offset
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
        if isinstance(value, Built):
            return value.offset
        builder = self.builder
        match field.type, field.is_vector:
            case "Value", False:
                return self._value(value)
            case "Value", True if freeform.is_large(value):
                return freeform.BulkWriter(VALUE.fields).write(builder, value)
            case "Value", True:
                return self._items(value)
            case "string", False:
                return builder.CreateString(value)
            case "string", True:
                return self._vector([builder.CreateString(text or "") for text in value])
            case name, False:
                return self.table(TABLES[name], value) if name in TABLES else value
            case "ubyte", True:
                return builder.CreateByteVector(bytes(value))
            case name, True if name in _SCALARS:
                import numpy as np

                return builder.CreateNumpyVector(np.asarray(value, _SCALARS[name].code))
        if field.keyed_by:
            value = (stored_fields(item) | {field.keyed_by: key} for key, item in value.items())
        return self._vector([self.table(TABLES[field.type], item) for item in value])

    def _value(self, value: Any, key: str | None = None) -> int:
        value_type, field, content = freeform.classify(value)
        contents = {"kind": value_type}
        if field == "items":
            content = self._items(content)
        if key is not None:
            contents = {"key": self.builder.CreateString(key), **contents}
        contents[field] = self.builder.CreateString(content) if field == "text" else content
        return self._finish_table(VALUE, contents)

    def _items(self, values: Any) -> int:
        return self._vector([self._value(value, key) for key, value in freeform.members(values)])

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
