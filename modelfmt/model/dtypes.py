"""Element types. Users see their upper-case names; this table says what the names mean."""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from modelfmt.errors import SpecError
from modelfmt.model.values import text

Kind = Literal["bool", "int", "uint", "float", "complex", "block"]


class DType(NamedTuple):
    """A type stores `block_elements` elements in `block_bytes` bytes: INT4 stores two in one.

    A type of kind `block` keeps scales inside each block, so a single element has no `bits`.
    """

    kind: Kind
    bits: int | None
    block_elements: int
    block_bytes: int


def _element(kind: Kind, bits: int) -> DType:
    count = next(count for count in (1, 2, 4, 8) if count * bits % 8 == 0)
    return DType(kind, bits, count, count * bits // 8)


def _blocks(block_elements: int, **block_bytes: int) -> dict[str, DType]:
    return {name: DType("block", None, block_elements, size) for name, size in block_bytes.items()}


_INTEGER_BITS = (2, 4, 8, 16, 32, 64)
_FLOAT8_LAYOUTS = (
    "E3M4",
    "E4M3",
    "E4M3FN",
    "E4M3FNUZ",
    "E4M3B11FNUZ",
    "E5M2",
    "E5M2FNUZ",
    "E8M0FNU",
)

# Element types are named as in numpy and ml_dtypes, and block types as in ggml.
DTYPES = {
    "BOOL": _element("bool", 8),
    **{f"INT{bits}": _element("int", bits) for bits in _INTEGER_BITS},
    **{f"UINT{bits}": _element("uint", bits) for bits in _INTEGER_BITS},
    "FLOAT4_E2M1FN": _element("float", 4),
    **{f"FLOAT6_{layout}": _element("float", 6) for layout in ("E2M3FN", "E3M2FN")},
    **{f"FLOAT8_{layout}": _element("float", 8) for layout in _FLOAT8_LAYOUTS},
    "BFLOAT16": _element("float", 16),
    **{f"FLOAT{bits}": _element("float", bits) for bits in (16, 32, 64)},
    **{f"COMPLEX{bits}": _element("complex", bits) for bits in (64, 128)},
    **_blocks(32, Q4_0=18, Q4_1=20, Q5_0=22, Q5_1=24, Q8_0=34, Q8_1=36, IQ4_NL=18, MXFP4=17),
    **_blocks(64, NVFP4=36, Q2_0=18),
    **_blocks(128, Q1_0=18),
    **_blocks(256, Q2_K=84, Q3_K=110, Q4_K=144, Q5_K=176, Q6_K=210, Q8_K=292, TQ1_0=54, TQ2_0=66),
    **_blocks(256, IQ1_S=50, IQ1_M=56, IQ2_XXS=66, IQ2_XS=74, IQ2_S=82),
    **_blocks(256, IQ3_XXS=98, IQ3_S=110, IQ4_XS=136),
}
BITS = {name: dtype.bits for name, dtype in DTYPES.items() if dtype.bits}
"""The width of each type whose elements can be addressed one by one."""

# ONNX's TensorProto.DataType, which other formats borrow.
ONNX_DTYPES = {
    1: "FLOAT32", 2: "UINT8", 3: "INT8", 4: "UINT16", 5: "INT16", 6: "INT32", 7: "INT64",
    8: "STRING", 9: "BOOL", 10: "FLOAT16", 11: "FLOAT64", 12: "UINT32", 13: "UINT64",
    14: "COMPLEX64", 15: "COMPLEX128", 16: "BFLOAT16", 17: "FLOAT8_E4M3FN",
    18: "FLOAT8_E4M3FNUZ", 19: "FLOAT8_E5M2", 20: "FLOAT8_E5M2FNUZ", 21: "UINT4", 22: "INT4",
    23: "FLOAT4_E2M1FN", 24: "FLOAT8_E8M0FNU", 25: "UINT2", 26: "INT2",
    27: "FLOAT6_E2M3FN", 28: "FLOAT6_E3M2FN",
}  # fmt: skip
_STRUCT_CODES = {
    "FLOAT16": "e", "FLOAT32": "f", "FLOAT64": "d", "INT8": "b", "UINT8": "B", "INT16": "h",
    "UINT16": "H", "INT32": "i", "UINT32": "I", "INT64": "q",
}  # fmt: skip


def kind(name: str | None) -> Kind | None:
    """Return the kind of a type, or None for a name that the table does not have."""
    dtype = DTYPES.get(name or "")
    return dtype.kind if dtype else None


def bits(name: str | None) -> int | None:
    """Return the width of an element, or None if it is not fixed or the type is unknown."""
    return BITS.get(name or "")


def byte_size(name: str | None, count: int) -> int | None:
    """Return the bytes that `count` elements take with no padding, or None for an unknown type."""
    dtype = DTYPES.get(name or "")
    if dtype is None:
        return None
    if dtype.kind == "block":
        return -(-count // dtype.block_elements) * dtype.block_bytes
    return -(-count * dtype.block_bytes // dtype.block_elements)


def is_float(name: str | None) -> bool:
    return kind(name) == "float"


def is_wide_float(name: str | None) -> bool:
    """Return whether a type is a float of over 8 bits. Narrower floats are used with scales."""
    return is_float(name) and (bits(name) or 0) > 8


def is_integer(name: str | None) -> bool:
    return kind(name) in ("int", "uint")


def integer_range(name: str | None) -> range | None:
    """Return the values that an integer type holds, or None for any other type."""
    if not is_integer(name):
        return None
    count = 1 << BITS[name or ""]
    return range(count) if kind(name) == "uint" else range(-count // 2, count // 2)


def decode(name: str | None, data: bytes, count: int) -> Sequence[Any] | None:
    """Return the `count` scales or zero points in some bytes, without the help of numpy.

    Return None if the bytes are not that many, or of a type that such numbers do not have.
    """
    if name is None or len(data) != byte_size(name, count):
        return None
    if name in _STRUCT_CODES:
        return struct.unpack(f"<{count}{_STRUCT_CODES[name]}", data)
    if name == "BFLOAT16":  # the upper half of a float32
        widened = bytearray(4 * count)
        widened[2::4], widened[3::4] = data[0::2], data[1::2]
        return struct.unpack(f"<{count}f", widened)
    if name == "FLOAT8_E8M0FNU":
        return [math.nan if byte == 255 else 2.0 ** (byte - 127) for byte in data]
    if is_integer(name) and (width := BITS[name]) < 8:  # packed with the lowest bits first
        sign = 1 << width - 1 if kind(name) == "int" else 0
        codes = [byte >> shift & (1 << width) - 1 for byte in data for shift in range(0, 8, width)]
        return [(code ^ sign) - sign for code in codes[:count]]
    # The zero points of 8-bit and 4-bit floats have to be zero.
    return [0] * count if is_float(name) and not any(data) else None


def name_of(path: str, dtype: object) -> str:
    """Return our name for a dtype that a caller gave as text, or as a numpy dtype or type."""
    numpy = sys.modules.get("numpy")  # whoever has one of its dtypes has imported it
    if isinstance(dtype, str) or numpy is None:
        return canonical(text(path, dtype))
    is_scalar_type = isinstance(dtype, type) and issubclass(dtype, numpy.generic)
    if is_scalar_type or isinstance(dtype, numpy.dtype):
        with suppress(TypeError):  # an abstract type, such as numpy.floating, has no dtype
            found = numpy.dtype(dtype)
            name: str = "STRING" if found.kind in "SUT" else found.name.upper()
            if name in BITS or name == "STRING":
                return name
    raise SpecError(path, f"expected text, or a numpy dtype that a tensor has, found {dtype!r}")


def canonical(name: str) -> str:
    """Return `INT8` for `int8`. A name that is not an element type stays as it came."""
    return name.upper() if name.upper() in BITS else name
