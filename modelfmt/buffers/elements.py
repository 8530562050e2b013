"""Element types as numpy knows them, and the packing of those that are under a byte."""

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
    if name not in dtypes.BITS:
        raise UnsupportedFileError(f"numpy has no type for elements of dtype {name or 'unknown'}")
    if hasattr(np, name.lower()):
        native: np.dtype[Any] = np.dtype(name.lower())
        return native.newbyteorder("<")
    import ml_dtypes

    extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name.lower()))
    return extended


@lru_cache(maxsize=64)  # numpy works a type's name out anew each time
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """Our name for a numpy type; None for one that has no fixed, portable bytes."""
    name = dtype.name.upper()
    return name if name in dtypes.BITS else None


@cache
def integer_range(name: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of BOOL."""
    count = 2 if name == "BOOL" else 1 << dtypes.BITS[name]
    return (-count // 2, count // 2 - 1) if dtypes.kind(name) == "int" else (0, count - 1)


def widened(array: Array) -> Array:
    """The same values in a type of numpy's own; those of ml_dtypes lack many operations."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if dtypes.is_integer(dtype_name(array.dtype)) else np.float32)


def pack_bits(codes: Array, width: int) -> NDArray[np.uint8]:
    """Elements that numpy holds one to a byte, packed `width` bits each, lowest bits first."""
    flat = np.ascontiguousarray(codes).reshape(-1).view(np.uint8)
    if 8 % width:
        bits = np.unpackbits(flat[:, None], axis=1, count=width, bitorder="little")
        return np.packbits(bits, bitorder="little")
    per_byte, mask = 8 // width, (1 << width) - 1
    if spare := -len(flat) % per_byte:
        flat = np.concatenate([flat, np.zeros(spare, np.uint8)])
    # Each byte's elements are read as one word, since numpy is slow on every other byte.
    words: Array = flat.view(f"<u{per_byte}") & int.from_bytes(bytes([mask] * per_byte))
    for doubling in range((per_byte - 1).bit_length()):
        words |= words >> ((8 - width) << doubling)
    return words.astype(np.uint8)


def unpack_bits(packed: NDArray[np.uint8], width: int, count: int) -> NDArray[np.uint8]:
    """The first `count` elements, one to a byte, as ml_dtypes holds them."""
    if 8 % width:
        bits = np.unpackbits(packed, count=count * width, bitorder="little").reshape(count, width)
        return np.packbits(bits, axis=1, bitorder="little").reshape(count)
    per_byte, mask = 8 // width, (1 << width) - 1
    words = packed.astype(f"<u{per_byte}")
    for doubling in range((per_byte - 1).bit_length()):
        words |= words << ((8 - width) << doubling)
    words &= int.from_bytes(bytes([mask] * per_byte))
    return words.view(np.uint8)[:count]


def tensor_error(tensor: Tensor, problem: str) -> SpecError:
    return SpecError("", f"tensor {tensor.name!r}: {problem}")


def check_shape(tensor: Tensor, shape: Sequence[int]) -> None:
    """Raise unless the tensor may take this shape."""
    if tensor.shape is None or shape == tensor.shape:
        return
    if len(shape) != len(tensor.shape) or any(
        stated not in (-1, length) for stated, length in zip(tensor.shape, shape, strict=True)
    ):
        raise tensor_error(tensor, f"expected shape {list(tensor.shape)}, found {list(shape)}")
    bounds = tensor.upper_bound or ()
    if any(0 <= bound < length for bound, length in zip(bounds, shape, strict=False)):
        raise tensor_error(
            tensor, f"expected a shape of at most {list(bounds)}, found {list(shape)}"
        )


def numbers(tensor: Tensor, data: ArrayLike) -> Array:
    array = np.asarray(data)
    if dtype_name(array.dtype) is None:
        raise tensor_error(tensor, f"expected an array of numbers, found one of {array.dtype}")
    return array


def exactly(tensor: Tensor, data: ArrayLike) -> Array:
    """The data in the tensor's dtype, provided that no value changes."""
    dtype = numpy_dtype(tensor.dtype)
    if type(data) is np.ndarray and data.dtype == dtype:
        return data
    array = numbers(tensor, data)
    found = dtype_name(array.dtype)
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if found == tensor.dtype:
        return array.astype(dtype, copy=False)
    array = widened(array)
    expected = f"expected {tensor.dtype} values, found {found}"
    if dtype.kind != "c" and array.dtype.kind == "c":
        raise tensor_error(tensor, expected)
    if dtypes.is_integer(tensor.dtype) or tensor.dtype == "BOOL":
        if array.dtype.kind == "f":
            raise tensor_error(tensor, f"{expected}; buffers.quantize converts real values")
        low, high = integer_range(tensor.dtype or "")
        least, most = int(array.min()), int(array.max())
        if least < low or most > high:
            raise tensor_error(
                tensor, f"{expected} from {least} to {most}, outside {low} to {high}"
            )
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        back = widened(converted) if array.dtype.kind == "c" else widened(converted).real
        if not np.array_equal(back.astype(array.dtype), array, equal_nan=True):
            raise tensor_error(
                tensor, f"{expected} that would be rounded; buffers.quantize does that"
            )
    return converted
