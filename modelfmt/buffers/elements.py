"""Element types in numpy, checks of a caller's array, and the packing of types under a byte.

numpy lacks bfloat16, the float8 types and all types under a byte. Their arrays use the types of
ml_dtypes, which holds every element in at least one byte. In a buffer, small elements are packed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from modelfmt.errors import SpecError, UnsupportedFileError
from modelfmt.model import dtypes
from modelfmt.model.tensor import Tensor

Array: TypeAlias = NDArray[Any]


@cache
def numpy_dtype(name: str | None) -> np.dtype[Any]:
    """Return the little-endian numpy type for one of our dtype names."""
    if name not in dtypes.BITS:
        raise UnsupportedFileError(f"numpy has no type for elements of dtype {name or 'unknown'}")
    if hasattr(np, name.lower()):
        return np.dtype(name.lower()).newbyteorder("<")
    import ml_dtypes

    extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name.lower()))
    return extended


@lru_cache(maxsize=64)  # numpy computes a type's name each time that it is asked for
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """Return our name for a numpy type, or None if its elements have no fixed, portable bytes."""
    return dtype.name.upper() if dtype.name.upper() in dtypes.BITS else None


@cache
def integer_range(name: str) -> tuple[int, int]:
    """Return the least and the greatest value of an integer type, or of BOOL."""
    values = dtypes.integer_range(name) or range(2)
    return values[0], values[-1]


def widened(array: Array) -> Array:
    """Return the values in one of numpy's own types. Those of ml_dtypes lack many operations."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if dtypes.is_integer(dtype_name(array.dtype)) else np.float32)


def tensor_error(tensor: Tensor, problem: str) -> SpecError:
    """Return the error for an array, a buffer or a photo that does not suit a tensor."""
    return SpecError("", f"tensor {tensor.name!r}: {problem}")


def check_shape(tensor: Tensor, shape: Sequence[int]) -> None:
    """Raise unless the tensor may take this shape. A dynamic dimension may have an upper bound."""
    if tensor.shape is None or shape == tensor.shape:
        return
    pairs = zip(tensor.shape, shape, strict=False)
    if len(shape) != len(tensor.shape) or any(stated not in (-1, found) for stated, found in pairs):
        raise tensor_error(tensor, f"expected shape {list(tensor.shape)}, found {list(shape)}")
    bounds = list(tensor.upper_bound or ())
    if any(0 <= bound < length for bound, length in zip(bounds, shape, strict=False)):
        raise tensor_error(tensor, f"expected a shape of at most {bounds}, found {list(shape)}")


def as_numbers(tensor: Tensor, data: ArrayLike) -> Array:
    """Return the data as an array, and raise if it holds anything but numbers."""
    array = np.asarray(data)
    if dtype_name(array.dtype) is None:
        raise tensor_error(tensor, f"expected an array of numbers, found one of {array.dtype}")
    return array


def cast_exactly(tensor: Tensor, data: ArrayLike) -> Array:
    """Return the data in the tensor's dtype, and raise if that would change any value."""
    dtype = numpy_dtype(tensor.dtype)
    if type(data) is np.ndarray and data.dtype == dtype:
        return data
    array = as_numbers(tensor, data)
    found = dtype_name(array.dtype)
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if found == tensor.dtype:  # only the byte order may differ
        return array.astype(dtype, copy=False)
    array = widened(array)
    problem = f"expected {tensor.dtype} values, found {found}"
    if dtype.kind != "c" and array.dtype.kind == "c":
        raise tensor_error(tensor, problem)
    if dtypes.is_integer(tensor.dtype) or tensor.dtype == "BOOL":
        if array.dtype.kind == "f":
            raise tensor_error(tensor, f"{problem}; buffers.quantize converts real values")
        low, high = integer_range(tensor.dtype or "")
        least, most = int(array.min()), int(array.max())
        if least < low or most > high:
            raise tensor_error(tensor, f"{problem} from {least} to {most}, outside {low} to {high}")
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        back = widened(converted) if array.dtype.kind == "c" else widened(converted).real
        if np.array_equal(back.astype(array.dtype), array, equal_nan=True):
            return converted
    raise tensor_error(tensor, f"{problem} that would be rounded; buffers.quantize does that")


def pack_bits(codes: Array, width: int) -> NDArray[np.uint8]:
    """Pack elements that are held one to a byte into `width` bits each, lowest bits first."""
    flat = np.ascontiguousarray(codes).reshape(-1).view(np.uint8)
    if 8 % width:  # elements cross the boundaries of bytes
        bits = np.unpackbits(flat[:, None], axis=1, count=width, bitorder="little")
        return np.packbits(bits, bitorder="little")
    per_byte, mask = 8 // width, (1 << width) - 1
    if padding := -len(flat) % per_byte:
        flat = np.concatenate([flat, np.zeros(padding, np.uint8)])
    # numpy is slow on strided bytes. So the elements of each packed byte are read as one word,
    # and shifted together into its lowest byte: first in pairs, and then in pairs of pairs.
    words: Array = flat.view(f"<u{per_byte}") & int.from_bytes(bytes([mask] * per_byte))
    for doubling in range((per_byte - 1).bit_length()):
        words |= words >> ((8 - width) << doubling)
    return words.astype(np.uint8)


def unpack_bits(packed: NDArray[np.uint8], width: int, count: int) -> NDArray[np.uint8]:
    """Reverse `pack_bits`: return the first `count` elements, one to a byte."""
    if 8 % width:
        bits = np.unpackbits(packed, count=count * width, bitorder="little").reshape(count, width)
        return np.packbits(bits, axis=1, bitorder="little").reshape(count)
    per_byte, mask = 8 // width, (1 << width) - 1
    words = packed.astype(f"<u{per_byte}")
    for doubling in range((per_byte - 1).bit_length()):
        words |= words << ((8 - width) << doubling)
    words &= int.from_bytes(bytes([mask] * per_byte))
    return words.view(np.uint8)[:count]
