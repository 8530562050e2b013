"""A tensor that the file holds: where its bytes lie and, for scales, what they say."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_INT64, MAX_RANK
from modelfmt.model import dtypes
from modelfmt.model.names import data_file_name
from modelfmt.model.tensor import dense_bytes
from modelfmt.vendors.onnx import schema
from modelfmt.wire.protobuf import DELIMITED, FIXED32, FIXED64, VARINT, Message
from modelfmt.wire.source import Extent

_EXTERNAL = 1
# Without raw bytes, elements lie in a field for their type; most types share the one for int32.
_TYPED_FIELDS = {
    "FLOAT32": (schema.Tensor.FLOATS, FIXED32), "COMPLEX64": (schema.Tensor.FLOATS, FIXED32),
    "FLOAT64": (schema.Tensor.DOUBLES, FIXED64), "COMPLEX128": (schema.Tensor.DOUBLES, FIXED64),
    "UINT32": (schema.Tensor.UINT64S, VARINT), "UINT64": (schema.Tensor.UINT64S, VARINT),
    "INT64": (schema.Tensor.INT64S, VARINT), "STRING": (schema.Tensor.STRINGS, DELIMITED),
}  # fmt: skip
_LITERALS = {
    "value_float": ("FLOAT32", schema.Attribute.FLOAT, FIXED32),
    "value_floats": ("FLOAT32", schema.Attribute.FLOATS, FIXED32),
    "value_int": ("INT64", schema.Attribute.INT, VARINT),
    "value_ints": ("INT64", schema.Attribute.INTS, VARINT),
    "value_string": ("STRING", schema.Attribute.STRING, DELIMITED),
    "value_strings": ("STRING", schema.Attribute.STRINGS, DELIMITED),
}
_STRUCT_CODES = {
    "FLOAT16": "e", "FLOAT32": "f", "FLOAT64": "d", "INT8": "b", "UINT8": "B", "INT16": "h",
    "UINT16": "H", "INT32": "i", "UINT32": "I", "INT64": "q",
}  # fmt: skip


class Listed(NamedTuple):
    """Elements that are written one by one, in a repeated field."""

    message: Message
    field: int
    wire_type: int


class External(NamedTuple):
    """What a tensor states about its bytes in a data file."""

    location: str
    offset: int
    checksum: str


class Constant(NamedTuple):
    dtype: str | None
    shape: Sequence[int]
    size: int
    """Bytes as stored."""
    offset: int | None = None
    file: str | None = None
    listed: Listed | None = None
    external: External | None = None


def entries(message: Message, field: int) -> dict[str, str]:
    """A field of key and value pairs."""
    return {e.text(schema.Entry.KEY): e.text(schema.Entry.VALUE) for e in message.messages(field)}


def dense_constant(tensor: Message) -> Constant:
    dtype = schema.dtype_name(tensor.integer(schema.Tensor.DTYPE))
    shape = _shape(tensor, schema.Tensor.DIMS)
    expected = dense_bytes(dtype, shape)
    if tensor.integer(schema.Tensor.LOCATION) == _EXTERNAL:
        constant = _external(tensor, dtype, shape)
    elif (raw := [*tensor.extents(schema.Tensor.RAW)]) and raw[-1].size:
        constant = Constant(dtype, shape, raw[-1].size, raw[-1].offset)
    elif expected == 0:
        return Constant(dtype, shape, 0, 0)
    else:
        field = _TYPED_FIELDS.get(dtype or "", (schema.Tensor.INT32S, VARINT))
        constant = _listed(dtype, shape, Listed(tensor, *field))
    if constant.offset is not None and expected not in (None, constant.size):
        raise DamagedFileError(
            f"{tensor.text(schema.Tensor.NAME)!r} has {constant.size} bytes, "
            f"and its shape takes {expected}"
        )
    return constant


def sparse_constant(sparse: Message) -> tuple[Constant, list[Constant]]:
    """The tensor, and those of its values and indices that lie in a data file."""
    fields = (schema.SparseTensor.VALUES, schema.SparseTensor.INDICES)
    parts = [dense_constant(sparse.message(field)) for field in fields]
    size = sum(part.size for part in parts if not part.file)
    whole = Constant(parts[0].dtype, _shape(sparse, schema.SparseTensor.DIMS), size)
    return whole, [part for part in parts if part.file]


def literal_constant(attribute: Message) -> Constant | None:
    """A Constant node's number or string, or its list of them."""
    name = attribute.text(schema.Attribute.NAME)
    if name not in _LITERALS or attribute.text(schema.Attribute.REFERENCE):
        return None
    dtype, field, wire_type = _LITERALS[name]
    if not name.endswith("s"):
        shape: tuple[int, ...] = ()
    elif wire_type == FIXED32:
        shape = (sum(run.size // 4 for run in attribute.extents(field, FIXED32)),)
    else:
        items = attribute.integers(field) if wire_type == VARINT else attribute.extents(field)
        shape = (sum(1 for _ in items),)
    return _listed(dtype, shape, Listed(attribute, field, wire_type))


def listed_elements(constant: Constant, listed: Listed) -> Sequence[Any] | None:
    """What a constant holds that has no plain bytes; None where its type is not one for scales."""
    count = math.prod(constant.shape)
    if constant.dtype in ("FLOAT32", "FLOAT64"):
        numbers = listed.message.numbers(listed.field, _STRUCT_CODES[constant.dtype])
        values = list(islice(numbers, count))
        return values if len(values) == count else None
    bits = dtypes.bits(constant.dtype)
    if bits is None or listed.wire_type != VARINT:
        return None
    # Each varint holds the bits of one element, or one byte of packed elements.
    width = max(bits // 8, 1)
    words = islice(listed.message.integers(listed.field), count)
    data = b"".join((word % (1 << 8 * width)).to_bytes(width, "little") for word in words)
    return elements(constant, data) if len(data) == dense_bytes(constant.dtype, [count]) else None


def elements(constant: Constant, data: bytes) -> Sequence[Any] | None:
    """What a constant's plain bytes say; None where its type is not one for scales."""
    dtype, count = constant.dtype or "", math.prod(constant.shape)
    if dtype in _STRUCT_CODES:
        return struct.unpack(f"<{count}{_STRUCT_CODES[dtype]}", data)
    if dtype == "BFLOAT16":  # the upper half of a float32
        widened = bytearray(4 * count)
        widened[2::4], widened[3::4] = data[0::2], data[1::2]
        return struct.unpack(f"<{count}f", widened)
    if dtype == "FLOAT8_E8M0FNU":
        return [math.nan if byte == 255 else 2.0 ** (byte - 127) for byte in data]
    if dtype in ("UINT2", "UINT4"):
        return unpacked(data, dtypes.BITS[dtype])[:count]
    if dtype in ("INT2", "INT4"):
        sign = 1 << dtypes.BITS[dtype] - 1
        return [(code ^ sign) - sign for code in unpacked(data, dtypes.BITS[dtype])[:count]]
    # The zero points of 8-bit and 4-bit floats have to be zero.
    return [0] * count if dtypes.is_float(dtype) and not any(data) else None


def unpacked(data: Iterable[int], bits: int) -> list[int]:
    """Unsigned numbers that are packed into bytes, lowest bits first."""
    return [byte >> shift & (1 << bits) - 1 for byte in data for shift in range(0, 8, bits)]


def _shape(tensor: Message, field: int) -> Sequence[int]:
    shape = tuple(islice(tensor.integers(field), MAX_RANK + 1))
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise DamagedFileError(f"a constant has the shape {list(shape)}")
    return shape


def _listed(dtype: str | None, shape: Sequence[int], listed: Listed) -> Constant:
    """Numbers of a fixed width that are written as one run are plain bytes."""
    runs = listed.message.extents(listed.field, listed.wire_type)
    first = next(runs, Extent(0, 0))
    size = first.size + sum(run.size for run in runs)
    if 0 < size == first.size and listed.wire_type in (FIXED32, FIXED64):
        return Constant(dtype, shape, size, first.offset)
    return Constant(dtype, shape, size, listed=listed)


def _external(tensor: Message, dtype: str | None, shape: Sequence[int]) -> Constant:
    place = entries(tensor, schema.Tensor.EXTERNAL_DATA)
    location = place.get("location", "")
    file = data_file_name(location)
    offset, length = (_whole_number(place.get(key) or "0") for key in ("offset", "length"))
    size = length or dense_bytes(dtype, shape)
    if offset + (size or 0) > MAX_INT64:
        raise DamagedFileError(f"it refers to {size} bytes at {offset} of {file!r}")
    external = External(location, offset, place.get("checksum", ""))
    start = None if size is None else offset
    return Constant(dtype, shape, size or 0, start, file, external=external)


def _whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise DamagedFileError(f"{text[:40]!r} is no offset or length of external data")
    return int(text)
