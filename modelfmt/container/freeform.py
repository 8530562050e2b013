"""Free-form values, such as a model's `info`, which are anything that JSON can hold.

Such a value is stored as a tree of the schema's `Value` tables. This module says which field holds
each type of value. `records` reads and builds the tables, unless they are very many: `BulkWriter`
then lays them out.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice, product, repeat
from typing import Any

from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_INT64, MAX_NESTING

_NULL, _BOOLEAN, _INTEGER, _REAL, _TEXT, _LIST, _MAP, _BIG_INTEGER = range(8)  # `ValueKind`
_BULK_ABOVE_VALUES = 4096
_OFFSET, _INTEGER_TABLE, _REAL_TABLE = map(struct.Struct, ("<I", "<iB3xq", "<iB3xd"))


def decode_map(items: Iterable[dict[str, Any]], depth: int = 0) -> dict[str, Any]:
    return {item.get("key", ""): decode(item, depth) for item in items}


def decode(fields: dict[str, Any], depth: int = 0) -> Any:
    """Return the value that a table's fields stand for. Each of its `items` is such a dict too."""
    value_type = fields.get("kind", _NULL)
    if value_type in (_LIST, _MAP):
        if depth > MAX_NESTING:
            raise DamagedFileError(f"a value nests more than {MAX_NESTING} deep")
        items = fields.get("items", ())
        if value_type == _MAP:
            return decode_map(items, depth + 1)
        return [decode(item, depth + 1) for item in items]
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


def classify(value: Any) -> tuple[int, str, Any]:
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


def members(values: Any) -> Iterable[tuple[str | None, Any]]:
    """Return the keys and values of a map. The members of a list have None for a key."""
    return zip(repeat(None), values) if isinstance(values, list | tuple) else values.items()


def is_large(values: Mapping[str, Any]) -> bool:
    """Return whether a map has enough values, at any depth, to be written by `BulkWriter`."""
    return len(list(islice(_walk(values), _BULK_ABOVE_VALUES + 1))) > _BULK_ABOVE_VALUES


def _walk(values: Any) -> Iterator[Any]:
    """Yield each value of a list or a map, at any depth."""
    for _, value in members(values):
        yield value
        _, field, content = classify(value)
        if field == "items":
            yield from _walk(content)


class BulkWriter:
    """Lays out a large tree of `Value` tables in one block, without flatc's builder.

    Build options can hold 500,000 values, and the builder takes seven times as long on them. Small
    maps still go through the builder. This layout has fixed vtables and more padding, so using it
    for them would change the bytes and the digest of every container that is packed again.

    Each table has the offset of its vtable at byte 0, its type at 4, its content at 8, and its key,
    if it has one, at 16. Offsets point forward, so each is filled in when its target is appended.
    """

    def __init__(self, field_names: Collection[str]) -> None:
        """`field_names` are those of the table `Value`, in the order of their ids."""
        self._data = bytearray()
        self._vtables: dict[tuple[str, bool], int] = {}
        for field, has_key in product(("integer", "real", "text", "items"), (False, True)):
            self._vtables[field, has_key] = len(self._data)
            positions = {"key": 16 if has_key else 0, "kind": 4, field: 8}
            slots = [positions.get(name, 0) for name in field_names]
            size = 4 + 2 * len(slots)
            self._data += struct.pack(f"<{size // 2}H", size, 20 if has_key else 16, *slots)

    def write(self, builder: Any, values: Mapping[str, Any]) -> int:
        """Add a map to flatc's builder, and return the offset of its vector."""
        start = self._vector(values)
        self._data += bytes(-len(self._data) % 8)
        builder.Prep(8, len(self._data))
        # The builder counts from its end, and puts four bytes of length before the block.
        return int(builder.CreateByteVector(self._data)) - 4 - start

    def _vector(self, values: Any) -> int:
        data = self._data
        start = slot = len(data)
        data += _OFFSET.pack(len(values)) + bytes(4 * len(values))
        for key, value in members(values):
            value_type, field, content = classify(value)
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
