"""Which scale and zero point apply to which of an array's elements."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from modelfmt.buffers.checks import check_shape, refusal
from modelfmt.buffers.elements import Array, numpy_dtype
from modelfmt.errors import SpecError
from modelfmt.model.quant import Quant, check_against_shape, scale_shape
from modelfmt.model.tensor import Tensor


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
        raise refusal(tensor, f"its scheme is {quant.scheme!r}, not a scale and a zero point")
    for name, values, holder in (
        ("scale", quant.scale, quant.scale_from),
        ("zero_point", quant.zero_point, quant.zero_point_from),
    ):
        if values is None and holder is not None:
            remedy = f"pass a copy of the tensor whose quant has those values as {name}"
            raise refusal(tensor, f"its {name} is held in {holder!r}; {remedy}")
    if quant.scale is None:
        raise refusal(tensor, "its scale is unknown; state it in a spec's quant_info")
    return quant


def _check_count(tensor: Tensor, quant: Quant, shape: tuple[int, ...]) -> None:
    check_shape(tensor, shape)
    try:
        check_against_shape(quant, shape)
    except SpecError as error:
        raise refusal(tensor, error.cause) from error
