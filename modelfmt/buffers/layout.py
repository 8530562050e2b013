"""Between an array in a tensor's logical shape and the bytes of its buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from modelfmt.buffers.checks import exactly, refusal
from modelfmt.buffers.elements import Array, numpy_dtype, pack_bits, unpack_bits
from modelfmt.buffers.placement import Placement, Region, place, unknown_layout
from modelfmt.errors import warn
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import integers

_BYTE = np.dtype(np.uint8)
# Measured bounds within which copying lane by lane is quicker; see `_copy`.
_MIN_ELEMENTS = 256
_MAX_LANES = 4
_MAX_GATHERED_BYTES = 16


def to_device(tensor: Tensor, array: ArrayLike) -> memoryview:
    """The buffer that holds `array` as the device takes it: of the allocated size, zero-padded.

    Where the array already is that buffer, the result shares its memory. Dynamic dimensions are
    the array's. Values are never changed; `quantize` turns real ones into the tensor's own.
    """
    values = exactly(tensor, array)
    placement = place(tensor, values.shape)
    try:
        return _laid_out(values, placement).data
    except MemoryError as error:
        raise refusal(tensor, f"no memory for a buffer of {placement.allocated} bytes") from error


def from_device(
    tensor: Tensor,
    buffer: bytes | bytearray | memoryview | Array,
    *,
    shape: Sequence[int] | None = None,
) -> Array:
    """The elements in `buffer`, in the tensor's dtype and logical shape.

    The result is a view of the buffer where strides can describe it, and else a copy. `shape` is
    for a tensor with dynamic dimensions.
    """
    dtype = numpy_dtype(tensor.dtype)
    shape = _static_shape(tensor) if shape is None else integers("shape", shape)
    placement = place(tensor, shape)
    raw = _bytes_of(buffer)
    if len(raw) == placement.native:
        _check_not_native(tensor, placement)
    if len(raw) not in (placement.span, placement.allocated):
        expected = f"{placement.allocated} bytes"
        if placement.span != placement.allocated:
            expected += f" (allocated) or {placement.span} (up to the last element)"
        raise refusal(tensor, f"expected a buffer of {expected}, found {len(raw)}")
    if placement.width >= 8:
        return _gather(raw, placement, shape, dtype)
    count = placement.span * 8 // placement.unit
    return _gather(unpack_bits(raw, placement.unit, count), placement, shape, _BYTE).view(dtype)


def _check_not_native(tensor: Tensor, placement: Placement) -> None:
    """Refuse a buffer that has the size of the native layout, or warn if it may be either.

    We do not read that layout unasked: it pads its planes, and no file says where.
    """
    order = (tensor.runtime_format or tensor.format).removeprefix("FMT_")
    remedy = 'pass a copy of the tensor with format="FMT_NC1HWC2", and its stride and block_layout'
    if placement.native != placement.span:
        raise refusal(
            tensor,
            f"expected {placement.span} bytes of {order}, found {placement.native}, the size of "
            f"its native NC1HWC2 layout; to read that, {remedy}",
        )
    if tensor.runtime_format is None:  # an output: only there does the device fill the buffer
        warn(
            f"tensor {tensor.name!r} has the same size in {order} and in its native NC1HWC2 "
            f"layout; taking {order}. To confirm that, pass a copy of the tensor with "
            f"allocated_size=None; for the native layout, {remedy}"
        )


def _static_shape(tensor: Tensor) -> tuple[int, ...]:
    if tensor.shape is None:
        raise unknown_layout(tensor)
    if -1 in tensor.shape:
        raise refusal(tensor, f"shape {list(tensor.shape)} is dynamic; pass the actual shape=")
    return tuple(tensor.shape)


def _bytes_of(buffer: bytes | bytearray | memoryview | Array) -> Array:
    if isinstance(buffer, np.ndarray):  # those of ml_dtypes have no buffer interface
        return buffer.ravel().view(_BYTE)
    view = memoryview(buffer)
    return np.frombuffer(view if view.c_contiguous else view.tobytes(), _BYTE)


def _laid_out(values: Array, placement: Placement) -> Array:
    if placement.width >= 8:
        return _scatter(values, placement, placement.allocated)
    count = -(-placement.allocated * 8 // placement.unit)
    units = _scatter(values.view(_BYTE), placement, count)
    return pack_bits(units, placement.unit)[: placement.allocated]


def _scatter(values: Array, placement: Placement, count: int) -> Array:
    """`count` of the placement's units, one to a byte, with the values in their places."""
    if placement.gapless and placement.row_major and values.flags.c_contiguous:
        return values.ravel().view(_BYTE)
    units = (np.empty if placement.gapless else np.zeros)(count, _BYTE)
    for region in placement.regions:
        part = values[region.part].reshape(region.shape)
        if placement.unit == 1:
            part = np.unpackbits(part[..., None], -1, placement.width, bitorder="little")
        _copy(_view(units, placement, region, values.dtype), part)
    return units


def _gather(
    units: Array, placement: Placement, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    parts = [_view(units, placement, region, dtype) for region in placement.regions]
    if placement.unit == 1:
        parts = [np.packbits(part, -1, bitorder="little")[..., 0] for part in parts]
    if len(parts) == 1:
        return parts[0].reshape(shape)
    values = np.empty(shape, dtype)
    for region, part in zip(placement.regions, parts, strict=True):
        values[region.part].reshape(region.shape)[...] = part
    return values


def _view(units: Array, placement: Placement, region: Region, dtype: np.dtype[Any]) -> Array:
    """A region of the buffer. Where the units are bits, a last axis holds each element's."""
    shape, strides = region.shape, region.strides
    if placement.unit == 1:
        shape, strides = (*shape, placement.width), (*strides, 1)
    return np.ndarray(shape, dtype, units, region.offset, strides)


def _copy(target: Array, source: Array) -> None:
    """numpy loops innermost where the target's step is least, which is slow for a few channels.

    Such an axis is copied lane by lane instead.
    """
    if target.size > _MIN_ELEMENTS and target.itemsize in target.strides:
        axis = target.strides.index(target.itemsize)
        lanes, gathered = target.shape[axis], source.strides[axis] != source.itemsize
        short = lanes <= _MAX_LANES or (gathered and lanes * target.itemsize <= _MAX_GATHERED_BYTES)
        if short and not _merges_outward(target, source, axis):
            for lane in range(lanes):
                index = (slice(None),) * axis + (lane,)
                target[index] = source[index]
            return
    target[...] = source


def _merges_outward(target: Array, source: Array, axis: int) -> bool:
    """Whether another axis continues this one in both arrays, so that numpy makes one of them."""
    length = target.shape[axis]
    next_steps = (target.strides[axis] * length, source.strides[axis] * length)
    return next_steps in zip(target.strides, source.strides, strict=True)
