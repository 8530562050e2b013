"""The header of one GGUF file: its keys, and a record for each tensor.

The layout is that of `docs/gguf.md` and `src/gguf.cpp` in github.com/ggml-org/ggml, and the types'
numbers are those of `include/ggml.h`. A header has no index, so it is walked from start to end.
Nearly all of it is the vocabulary, which is passed over without being decoded.
"""

from __future__ import annotations

import math
import struct
from bisect import bisect_right
from typing import Any, NamedTuple

from modelfmt.errors import WRAP_ADVICE, DamagedFileError, TruncatedFileError, UnsupportedFileError
from modelfmt.limits import MAX_INT64, MAX_RANK
from modelfmt.model import dtypes
from modelfmt.model.contents import Repairs, Weight
from modelfmt.model.tensor import BIG_ENDIAN, Tensor
from modelfmt.model.values import round_up
from modelfmt.wire.source import Extent, Source

MAGIC = b"GGUF"

_VERSIONS = (2, 3)  # They have the same layout. Version 1 had narrower counts, and ggml dropped it.
_DEFAULT_ALIGNMENT = 32

_TENSOR_TYPES = {
    0: "FLOAT32", 1: "FLOAT16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS",
    17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "INT8", 25: "INT16", 26: "INT32", 27: "INT64", 28: "FLOAT64", 29: "IQ1_M", 30: "BFLOAT16",
    34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip
# Several 8-bit floats go by the name E4M3, so ggml's keeps its own name and only borrows a size.
_DTYPES = {**dtypes.DTYPES, "F8_E4M3": dtypes.DTYPES["FLOAT8_E4M3"]}


class _ValueType(NamedTuple):
    name: str
    code: str = ""
    """Its character in a format of `struct`, if it has a fixed size."""


_STRING, _ARRAY = _ValueType("STRING"), _ValueType("ARRAY")
_VALUE_TYPES = (
    _ValueType("UINT8", "B"),
    _ValueType("INT8", "b"),
    _ValueType("UINT16", "H"),
    _ValueType("INT16", "h"),
    _ValueType("UINT32", "I"),
    _ValueType("INT32", "i"),
    _ValueType("FLOAT32", "f"),
    _ValueType("BOOL", "?"),
    _STRING,
    _ARRAY,
    _ValueType("UINT64", "Q"),
    _ValueType("INT64", "q"),
    _ValueType("FLOAT64", "d"),
)

# A value that is longer than this, or that has an entry for each token, is given by its length.
_MAX_LISTED_ELEMENTS = 512  # An array may have an entry for each layer.
_MAX_LISTED_BYTES = 128 << 10  # This is several times the longest chat template.
TOKENS = "tokenizer.ggml.tokens"
_VOCABULARY = {TOKENS, *(f"tokenizer.ggml.{key}" for key in ("scores", "token_type", "merges"))}

# Real files have under 100 keys, a few thousand tensors, and under a million strings in arrays.
_MAX_VALUES = 1 << 18  # The keys, and the elements of the arrays that are listed.
_MAX_TENSORS = 1 << 18
_MAX_SKIPPED_STRINGS = 1 << 24
_MAX_NAME_BYTES = 65535
_MAX_ARRAY_DEPTH = 8

_SMALLEST_READ, _LARGEST_READ = 64 << 10, 4 << 20


class Header(NamedTuple):
    version: int
    is_big_endian: bool
    metadata: dict[str, Any]
    """The keys, with values that JSON can hold. A long one is a dict with its `length`."""
    weights: list[Weight]
    has_exact_sizes: bool
    """False if a tensor has an unknown type, so that its size may include padding."""
    warnings: list[str]


class _Record(NamedTuple):
    """A tensor as the header states it, except that its shape is outermost first."""

    name: str
    shape: tuple[int, ...]
    type: int
    offset: int
    """It counts from the start of the data."""


def read_header(source: Source) -> Header:
    """Return what a file's header says, once its tensors are known to lie within the file."""
    parser, repairs = _Parser(source), Repairs()
    tensor_count, key_count = parser.unpack("QQ")
    metadata = parser.metadata(key_count, repairs)
    records = parser.records(tensor_count)
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise DamagedFileError("its general.alignment is not a positive number")
    start = round_up(parser.position, alignment)
    boundaries = sorted(record.offset for record in records)
    weights = []
    for record in records:
        dtype = _TENSOR_TYPES.get(record.type, f"GGML_TYPE_{record.type}")
        if dtype in _DTYPES:
            size = _size(record, dtype)
        else:
            size = _room(record, boundaries, source.size - start)
            repairs.add("of an unknown type, so its size may include padding", record.name)
        is_swapped = parser.is_big_endian and dtype != "INT8"
        format_ = BIG_ENDIAN if is_swapped else "FMT_ND"
        tensor = Tensor(name=record.name, dtype=dtype, shape=record.shape, format=format_)
        weights.append(Weight(tensor, size, start + record.offset))
    _check_ranges(weights, source.size)
    has_exact_sizes = all(record.type in _TENSOR_TYPES for record in records)
    return Header(
        parser.version, parser.is_big_endian, metadata, weights, has_exact_sizes, repairs.warnings()
    )


def _size(record: _Record, dtype: str) -> int:
    block = _DTYPES[dtype]
    row_length = record.shape[-1] if record.shape else 1
    if row_length % block.block_elements:
        raise DamagedFileError(f"the rows of {record.name!r} are not whole blocks of {dtype}")
    return math.prod(record.shape) // block.block_elements * block.block_bytes


def _room(record: _Record, boundaries: list[int], data_size: int) -> int:
    """Return the bytes from a tensor's start to the next tensor, or to the end of the file."""
    if 0 in record.shape:
        return 0
    following = bisect_right(boundaries, record.offset)
    end = boundaries[following] if following < len(boundaries) else data_size
    return max(end - record.offset, 1)


def _check_ranges(weights: list[Weight], file_size: int) -> None:
    end = 0
    for offset, size, name in sorted((w.offset or 0, w.size, w.tensor.name) for w in weights):
        if size and offset < end:
            raise DamagedFileError(f"its tensor {name!r} overlaps another")
        end = max(end, offset + size)
    if end > file_size:
        raise TruncatedFileError(file_size, end)


class _Parser:
    """Moves forward through a header, in the file's byte order. It starts after the version.

    The reads grow with the position, within bounds. So a server is asked only a few times, and
    little is fetched beyond the header.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._buffer, self._buffer_start = b"", 0
        self._values_left, self._strings_left = _MAX_VALUES, _MAX_SKIPPED_STRINGS
        self.position = len(MAGIC)
        version = self._read(4)
        self.is_big_endian = version.startswith(b"\0\0")
        self._byte_order = ">" if self.is_big_endian else "<"
        self.version = int.from_bytes(version, "big" if self.is_big_endian else "little")
        if self.version not in _VERSIONS:
            reason = f"it has version {self.version}, and only 2 and 3 are read; {WRAP_ADVICE}"
            raise UnsupportedFileError(reason)

    def metadata(self, count: int, repairs: Repairs) -> dict[str, Any]:
        self._count_values(count)
        metadata: dict[str, Any] = {}
        for _ in range(count):
            key = self._name()
            value = self._value(self._value_type(), may_list=key not in _VOCABULARY)
            if key in metadata:
                repairs.add("a repeated key, which llama.cpp refuses; the first value counts", key)
            metadata.setdefault(key, value)
        return metadata

    def records(self, count: int) -> list[_Record]:
        self._source.require(self.position, count)
        if count > _MAX_TENSORS:
            raise UnsupportedFileError(f"it has more than the limit of {_MAX_TENSORS:,} tensors")
        return [self._record() for _ in range(count)]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        layout = self._byte_order + layout
        return struct.unpack(layout, self._read(struct.calcsize(layout)))

    def _record(self) -> _Record:
        name = self._name()
        (rank,) = self.unpack("I")
        if rank > MAX_RANK:
            raise DamagedFileError(f"its tensor {name!r} has {rank} dimensions")
        *lengths, type_, offset = self.unpack(f"{rank}QIQ")
        if math.prod(filter(None, lengths)) > MAX_INT64:
            raise DamagedFileError(f"its tensor {name!r} has an impossible shape")
        return _Record(name, tuple(reversed(lengths)), type_, offset)

    def _name(self) -> str:
        (length,) = self.unpack("Q")
        if length > _MAX_NAME_BYTES:
            raise DamagedFileError(f"the name at offset {self.position} has {length} bytes")
        return self._text(length)

    def _value_type(self) -> _ValueType:
        (number,) = self.unpack("I")
        if number >= len(_VALUE_TYPES):
            raise DamagedFileError(f"a key has a value of the unknown type {number}")
        return _VALUE_TYPES[int(number)]

    def _value(self, type_: _ValueType, *, may_list: bool = True, depth: int = 0) -> Any:
        if type_ is _ARRAY:
            return self._array(may_list, depth + 1)
        if type_ is not _STRING:
            return _as_json(*self.unpack(type_.code))
        (length,) = self.unpack("Q")
        if length <= _MAX_LISTED_BYTES:
            return self._text(length)
        self._skip(length)
        return {"length": length}

    def _array(self, may_list: bool, depth: int) -> Any:
        if depth > _MAX_ARRAY_DEPTH:
            raise UnsupportedFileError(f"its arrays nest beyond the limit of {_MAX_ARRAY_DEPTH}")
        type_ = self._value_type()
        (length,) = self.unpack("Q")
        is_listed = may_list and length <= _MAX_LISTED_ELEMENTS
        if is_listed or type_ is _ARRAY:  # Inner arrays must be parsed to find where they end.
            self._count_values(length)
            items = [self._value(type_, may_list=is_listed, depth=depth) for _ in range(length)]
            if is_listed:
                return items
        elif type_ is _STRING:
            self._skip_strings(length)
        else:
            self._skip(length * struct.calcsize(self._byte_order + type_.code))
        return {"dtype": type_.name, "length": length}

    def _skip_strings(self, count: int) -> None:
        """Pass over an array of strings. Inspecting a language model spends its time here."""
        self._source.require(self.position, 8 * count)
        self._strings_left -= count
        if self._strings_left < 0:
            reason = f"it has more than the limit of {_MAX_SKIPPED_STRINGS:,} strings"
            raise UnsupportedFileError(reason)
        length_at = struct.Struct(f"{self._byte_order}Q").unpack_from
        while count:
            index = self._buffered(8)
            buffer, last_index = self._buffer, len(self._buffer) - 8
            while count and index <= last_index:
                index += 8 + length_at(buffer, index)[0]
                count -= 1
            self._skip(self._buffer_start + index - self.position)

    def _count_values(self, count: int) -> None:
        self._source.require(self.position, count)
        self._values_left -= count
        if self._values_left < 0:
            raise UnsupportedFileError(f"its keys hold over the limit of {_MAX_VALUES:,} values")

    def _text(self, size: int) -> str:
        return self._read(size).decode(errors="backslashreplace")

    def _read(self, size: int) -> bytes:
        index = self._buffered(size)
        self.position += size
        return self._buffer[index : index + size]

    def _skip(self, size: int) -> None:
        self._source.require(self.position, size)
        self.position += size

    def _buffered(self, size: int) -> int:
        """Bring the next bytes into the buffer, and return the index at which they start."""
        if self.position + size > self._buffer_start + len(self._buffer):
            self._source.require(self.position, size)
            wanted = max(size, min(max(3 * self.position, _SMALLEST_READ), _LARGEST_READ))
            extent = Extent(self.position, min(wanted, self._source.size - self.position))
            [self._buffer] = self._source.gather([extent])  # Unlike `read`, it fetches no more.
            self._buffer_start = self.position
        return self.position - self._buffer_start


def _as_json(number: float) -> float | str:
    """Return a number, or its name if JSON has no such number."""
    if math.isfinite(number):
        return number
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"
