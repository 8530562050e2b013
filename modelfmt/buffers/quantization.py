"""Between real values and a tensor's own, with the arithmetic of ONNX's QuantizeLinear."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from modelfmt.buffers.elements import (
    Array,
    check_shape,
    dtype_name,
    exactly,
    integer_range,
    numbers,
    numpy_dtype,
    tensor_error,
    widened,
)
from modelfmt.errors import SpecError
from modelfmt.model import dtypes
from modelfmt.model.quant import Quant, check_against_shape, scale_shape
from modelfmt.model.tensor import Tensor

# From here on float32 has steps of one: adding it rounds half to even, and leaves the integer in
# the low bits.
_ROUNDER = np.float32(1.5 * 2**23)


@np.errstate(all="ignore")  # overflow and NaN have defined results
def quantize(tensor: Tensor, array: ArrayLike) -> Array:
    """Real values in the tensor's dtype: `clip(rint(f32(x) / f32(scale)) + zero_point)`.

    NaN becomes the least value. A float tensor takes the values as they are, rounded to its
    dtype, and an integer tensor that is not quantized takes integers as they are.
    """
    dtype = numpy_dtype(tensor.dtype)
    real = numbers(tensor, array)
    if real.dtype.kind == "c" or real.size == 0:
        return exactly(tensor, real)
    if not is_quantized(tensor):
        return _unscaled(tensor, real, dtype)
    shape, scale, zero_point = scaling(tensor, real.shape)
    scaled = np.divide(widened(real).reshape(shape), scale, dtype=np.float32)
    store = _as_floats if dtypes.is_float(tensor.dtype) else _as_integers
    return store(scaled, zero_point, tensor.dtype or "").reshape(real.shape)


def dequantize(tensor: Tensor, array: ArrayLike) -> Array:
    """The real values, `(q - zero_point) * scale`, as float32.

    The values of a tensor that is not quantized are returned as they are.
    """
    stored = numbers(tensor, array)
    if not is_quantized(tensor):
        return stored
    if stored.dtype != numpy_dtype(tensor.dtype):
        if dtypes.is_integer(tensor.dtype) and dtypes.is_float(found := dtype_name(stored.dtype)):
            raise tensor_error(
                tensor, f"expected {tensor.dtype} values, found {found}: real already?"
            )
        stored = exactly(tensor, stored)
    shape, scale, zero_point = scaling(tensor, stored.shape)
    real = stored.reshape(shape).astype(np.float32 if zero_point is None else zero_point.dtype)
    if zero_point is not None:
        real -= zero_point
        real = real.astype(np.float32, copy=False)
    real *= scale
    return real.reshape(stored.shape)


def is_quantized(tensor: Tensor) -> bool:
    """A scale on a float of 16 bits or more is left from the compiler's insides, and unused."""
    narrow_float = dtypes.is_float(tensor.dtype) and dtypes.BITS[tensor.dtype or ""] <= 8
    return tensor.quant is not None and (narrow_float or dtypes.is_integer(tensor.dtype))


def _unscaled(tensor: Tensor, real: Array, dtype: np.dtype[Any]) -> Array:
    if real.dtype == dtype:
        return real
    real = widened(real)
    if dtypes.is_float(tensor.dtype) or dtype.kind == "c":
        return real.astype(dtype)
    if real.dtype.kind == "f":
        raise tensor_error(
            tensor,
            f"it is {tensor.dtype} and no quantization is known, so real values cannot be "
            "converted; pass integers, or state its scale and zero point in a spec's quant_info",
        )
    return exactly(tensor, real)


def _as_integers(scaled: Array, zero_point: Array | None, name: str) -> Array:
    dtype, (low, high) = numpy_dtype(name), integer_range(name)
    if math.isnan(scaled.max()):  # far quicker than np.fmax, and seldom true
        scaled[np.isnan(scaled)] = -np.inf
    if dtypes.BITS[name] in (8, 16) and (zero_point is None or zero_point.ndim == 0):
        shift = 0 if zero_point is None else int(zero_point)
        if low <= shift <= high:
            scaled.clip(low - shift, high - shift, out=scaled)
            return _rounded_by_addition(scaled, dtype, shift)
    np.rint(scaled, out=scaled)
    if dtype.itemsize > 2:
        scaled = scaled.astype(np.float64)  # float32 cannot hold the limits
    if zero_point is not None:
        scaled += zero_point
    stored: Array = scaled.clip(low, high, out=scaled).astype(dtype)
    if dtype.itemsize == 8:  # nor can float64 hold this limit: it rounds up
        stored[scaled == high] = high
    return stored


def _rounded_by_addition(scaled: Array, dtype: np.dtype[Any], shift: int) -> Array:
    """`rint(scaled) + shift` where that fits `dtype`, in one pass fewer over the floats."""
    scaled += _ROUNDER
    stored = scaled.view(np.int32).astype(dtype)
    stored += shift  # wraps back what the cast wrapped
    return stored


def _as_floats(scaled: Array, zero_point: Array | None, name: str) -> Array:
    import ml_dtypes

    if zero_point is not None:
        scaled += zero_point
    limits = ml_dtypes.finfo(numpy_dtype(name))  # type: ignore[no-untyped-call]
    stored: Array = scaled.clip(float(limits.min), float(limits.max)).astype(numpy_dtype(name))
    return stored


class Scaling(NamedTuple):
    """Parameters that broadcast to an array once it is reshaped to `shape`."""

    shape: tuple[int, ...]
    scale: Array
    zero_point: Array | None
    """None where all are 0. In float64 for a type that float32 cannot hold."""


def scaling(tensor: Tensor, shape: tuple[int, ...]) -> Scaling:
    """How an array of this shape is scaled. Raises where the tensor's quantization does not say."""
    found = _listed(_Same(tensor), shape)
    quant = tensor.quant
    if quant is None or quant.block_size is None or found.shape != shape or not found.scale.ndim:
        return found
    # The last block is short, so no reshaping lines the blocks up: each element gets its own.
    axis = quant.axis or 0
    block_of = np.arange(shape[axis]) // quant.block_size
    zero_point = found.zero_point
    if zero_point is not None and zero_point.ndim:
        zero_point = zero_point.take(block_of, axis)
    return Scaling(shape, found.scale.take(block_of, axis), zero_point)


class _Same:
    """A cache key that stands for one very tensor: hashing many scales is as slow as the work."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.tensor is self.tensor


@lru_cache(maxsize=64)
def _listed(key: _Same, shape: tuple[int, ...]) -> Scaling:
    """The parameters as the tensor lists them. Whole blocks get an axis of their own."""
    tensor, quant = key.tensor, _affine(key.tensor)
    scale = np.array(quant.scale, np.float32)
    grid: tuple[int, ...] = ()
    if len(scale) > 1:
        _check_count(tensor, quant, shape)
        grid, axis = scale_shape(quant, shape), (quant.axis or 0) % len(shape)
        if quant.block_size and shape[axis] % quant.block_size == 0:
            shape = (*shape[:axis], grid[axis], quant.block_size, *shape[axis + 1 :])
            grid = (*grid[: axis + 1], 1, *grid[axis + 1 :])
    points, zero_point = quant.zero_point or (), None
    if any(points):
        dtype = np.float64 if numpy_dtype(tensor.dtype).itemsize > 2 else np.float32
        shared = len(set(points)) == 1
        zero_point = np.array(points[0], dtype) if shared else np.array(points, dtype).reshape(grid)
    return Scaling(shape or (1,), scale.reshape(grid), zero_point)  # numpy unwraps 0-d results


def _affine(tensor: Tensor) -> Quant:
    """The tensor's quantization, provided that the formula applies and its numbers are here."""
    quant = tensor.quant or Quant()
    if quant.scheme is not None:
        raise tensor_error(tensor, f"its scheme is {quant.scheme!r}, not a scale and a zero point")
    for name, values, holder in (
        ("scale", quant.scale, quant.scale_from),
        ("zero_point", quant.zero_point, quant.zero_point_from),
    ):
        if values is None and holder is not None:
            remedy = f"pass a copy of the tensor whose quant has those values as {name}"
            raise tensor_error(tensor, f"its {name} is held in {holder!r}; {remedy}")
    if quant.scale is None:
        raise tensor_error(tensor, "its scale is unknown; state it in a spec's quant_info")
    return quant


def _check_count(tensor: Tensor, quant: Quant, shape: tuple[int, ...]) -> None:
    check_shape(tensor, shape)
    try:
        check_against_shape(quant, shape)
    except SpecError as error:
        raise tensor_error(tensor, error.cause) from error
