"""Element types, by their upper-case numpy or ml_dtypes names."""

from __future__ import annotations

import sys

from modelfmt.errors import SpecError
from modelfmt.model.values import text

_NAMES_BY_BITS = {
    2: "INT2 UINT2",
    4: "INT4 UINT4 FLOAT4_E2M1FN",
    6: "FLOAT6_E2M3FN FLOAT6_E3M2FN",
    8: "BOOL INT8 UINT8 FLOAT8_E3M4 FLOAT8_E4M3 FLOAT8_E4M3FN FLOAT8_E4M3FNUZ "
    "FLOAT8_E4M3B11FNUZ FLOAT8_E5M2 FLOAT8_E5M2FNUZ FLOAT8_E8M0FNU",
    16: "INT16 UINT16 FLOAT16 BFLOAT16",
    32: "INT32 UINT32 FLOAT32",
    64: "INT64 UINT64 FLOAT64 COMPLEX64",
    128: "COMPLEX128",
}
BITS = {name: width for width, names in _NAMES_BY_BITS.items() for name in names.split()}

# ONNX's TensorProto.DataType, which other formats borrow.
ONNX_DTYPES = {
    1: "FLOAT32", 2: "UINT8", 3: "INT8", 4: "UINT16", 5: "INT16", 6: "INT32", 7: "INT64",
    8: "STRING", 9: "BOOL", 10: "FLOAT16", 11: "FLOAT64", 12: "UINT32", 13: "UINT64",
    14: "COMPLEX64", 15: "COMPLEX128", 16: "BFLOAT16", 17: "FLOAT8_E4M3FN",
    18: "FLOAT8_E4M3FNUZ", 19: "FLOAT8_E5M2", 20: "FLOAT8_E5M2FNUZ", 21: "UINT4", 22: "INT4",
    23: "FLOAT4_E2M1FN", 24: "FLOAT8_E8M0FNU", 25: "UINT2", 26: "INT2",
    27: "FLOAT6_E2M3FN", 28: "FLOAT6_E3M2FN",
}  # fmt: skip


def bits(dtype: str | None) -> int | None:
    """The width of an element; None where it is not fixed, or this release does not know it."""
    return BITS.get(dtype or "")


def is_float(dtype: str | None) -> bool:
    return dtype in BITS and "FLOAT" in dtype


def is_integer(dtype: str | None) -> bool:
    return dtype in BITS and "INT" in dtype


def integer_range(dtype: str | None) -> range | None:
    """The values that an integer type holds; None for any other type."""
    if dtype is None or not is_integer(dtype):
        return None
    count = 1 << BITS[dtype]
    return range(count) if dtype.startswith("U") else range(-count // 2, count // 2)


def name_of(path: str, dtype: object) -> str:
    """Our name for a dtype that a caller gave as text, or as a numpy dtype or scalar type."""
    numpy = sys.modules.get("numpy")  # whoever has one of its dtypes has imported it
    if isinstance(dtype, str) or numpy is None:
        return canonical(text(path, dtype))
    is_scalar_type = isinstance(dtype, type) and issubclass(dtype, numpy.generic)
    if is_scalar_type or isinstance(dtype, numpy.dtype):
        found = numpy.dtype(dtype)
        name: str = "STRING" if found.kind in "SUT" else found.name.upper()
        if name in BITS or name == "STRING":
            return name
    raise SpecError(path, f"expected text, or a numpy dtype that a tensor has, found {dtype!r}")


def canonical(dtype: str) -> str:
    """`int8` is `INT8`; a name that this release does not know stays as it came."""
    return dtype.upper() if dtype.upper() in BITS else dtype
