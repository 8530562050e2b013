"""Between a weight's stored bytes and an array."""

from __future__ import annotations

import math

import numpy as np

from modelfmt.buffers.elements import Array, dtype_name, numpy_dtype, pack_bits, unpack_bits
from modelfmt.errors import DamagedFileError, SpecError, UnsupportedFileError
from modelfmt.model import dtypes
from modelfmt.model.tensor import STRIDED_FORMATS, Tensor


def as_array(kind: Tensor, data: memoryview) -> Array:
    """Read-only, and a view of `data` where the type and the layout allow."""
    if kind.stride or kind.block_layout or kind.format not in STRIDED_FORMATS:
        from modelfmt.buffers.layout import from_device

        array = from_device(kind, data)
    else:
        array = _dense(kind, data)
    array.flags.writeable = False
    return array


def as_stored(array: Array) -> tuple[str, memoryview]:
    """An array's dtype by our name, and its elements dense, little-endian and packed."""
    name = dtype_name(array.dtype)
    if name is None:
        raise SpecError("", f"expected an array of numbers, found dtype {array.dtype}")
    flat = np.ascontiguousarray(array, numpy_dtype(name)).reshape(-1).view(np.uint8)
    return name, (pack_bits(flat, dtypes.BITS[name]) if dtypes.BITS[name] < 8 else flat).data


def _dense(kind: Tensor, data: memoryview) -> Array:
    dtype, shape = numpy_dtype(kind.dtype), kind.shape
    if shape is None or -1 in shape:
        raise UnsupportedFileError("its shape is not known")
    width, count = dtypes.BITS[kind.dtype or ""], math.prod(shape)
    if len(data) != (count * width + 7) // 8:
        raise DamagedFileError(f"its {len(data)} bytes do not fit its shape")
    if width < 8:
        data = np.ascontiguousarray(unpack_bits(np.frombuffer(data, np.uint8), width, count)).data
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError as error:  # no elements, but dimensions whose product overflows
        raise UnsupportedFileError(f"numpy has no array of shape {list(shape)}") from error
