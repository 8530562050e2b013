"""Between an array in a tensor's logical shape and the bytes of its buffer."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from modelfmt.buffers.elements import (
    Array,
    check_shape,
    dtype_name,
    exactly,
    numpy_dtype,
    pack_bits,
    tensor_error,
    unpack_bits,
)
from modelfmt.errors import DamagedFileError, SpecError, UnsupportedFileError, warn
from modelfmt.model import dtypes
from modelfmt.model.tensor import (
    INTERLEAVED_AXIS,
    STRIDED_FORMATS,
    Axis,
    Tensor,
    axes_at,
    check_axes,
    interleaving,
    native_bytes,
    omits_row_padding,
    sizes_at,
)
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
        raise tensor_error(
            tensor, f"no memory for a buffer of {placement.allocated} bytes"
        ) from error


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
        raise tensor_error(tensor, f"expected a buffer of {expected}, found {len(raw)}")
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
        raise tensor_error(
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
        raise tensor_error(tensor, f"shape {list(tensor.shape)} is dynamic; pass the actual shape=")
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


REPACK = "take the program out with `modelfmt extract`, and pack it again"
_FIELDS = (
    "name", "dtype", "shape", "stride", "block_layout", "format", "runtime_format", "upper_bound",
    "allocated_size",
)  # fmt: skip
_fields_of = attrgetter(*_FIELDS)


class Region(NamedTuple):
    """The elements `array[part]`, reshaped to `shape`, lie evenly spaced from `offset` on."""

    part: tuple[slice | EllipsisType, ...]
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]


class Placement(NamedTuple):
    regions: tuple[Region, ...]
    unit: int
    """The bits that offsets and strides count in: a byte, a smaller element, or one bit."""
    width: int
    """The bits of an element."""
    span: int
    allocated: int
    native: int | None
    """The bytes of the same tensor in the device's native layout, which this is not."""
    gapless: bool
    """Whether the elements fill the allocated bytes."""
    row_major: bool
    """Whether they lie as in a C-contiguous array."""


def place(tensor: Tensor, shape: tuple[int, ...]) -> Placement:
    """Where the elements of an array of this shape go. Raises where that is not known."""
    # A loop asks the same at every frame. The tensor is no key: hashing its scales takes long.
    return _place(_fields_of(tensor), shape)


@lru_cache(maxsize=1024)
def _place(fields: tuple[Any, ...], shape: tuple[int, ...]) -> Placement:
    tensor = Tensor(**dict(zip(_FIELDS, fields, strict=True)))
    check_shape(tensor, shape)
    if omits_row_padding(tensor):
        problem = "its stride leaves out the padding of its rows, as release 1.0 did for RKNN"
        raise tensor_error(tensor, f"{problem}; {REPACK}")
    loops = axes_at(tensor, shape)
    if loops is None:
        raise unknown_layout(tensor)
    try:
        check_axes(tensor, loops)
    except SpecError as error:
        raise tensor_error(tensor, f"shape {list(shape)} is too large; {error.problem}") from error
    span, allocated = sizes_at(tensor, shape, loops)
    if span > allocated:
        raise tensor_error(
            tensor, f"shape {list(shape)} needs {span} bytes; {allocated} are allocated"
        )
    if native := native_bytes(tensor):
        allocated = span
    width = dtypes.BITS[tensor.dtype or ""]
    if max(allocated * 8, math.prod(filter(None, shape)) * width) > sys.maxsize:
        raise tensor_error(
            tensor, f"shape {list(shape)} in {allocated} bytes is too large for an array"
        )
    blocks = [] if 0 in shape else _blocks(tensor, shape, loops)
    steps = [loop.step for loop in loops if loop.length > 1]
    unit = 8 if width >= 8 else width if math.gcd(width, *steps) == width else 1
    return Placement(
        regions=tuple(_region(block, unit) for block in blocks),
        unit=unit,
        width=width,
        span=span,
        allocated=allocated,
        native=native,
        gapless=math.prod(shape) * width == allocated * 8,
        row_major=len(blocks) == 1 and _is_row_major(blocks[0].loops, width),
    )


def unknown_layout(tensor: Tensor) -> SpecError:
    if tensor.stride is None and tensor.block_layout is None:
        cause = "it has neither a stride nor a block_layout"
    elif tensor.format in INTERLEAVED_AXIS:
        cause = f"{tensor.format} needs a dimension to interleave, and a block_layout"
    elif tensor.format in STRIDED_FORMATS:
        cause = f"no stride follows from runtime_format {tensor.runtime_format!r}"
    else:
        cause = f"this release does not know format {tensor.format!r}"
    return tensor_error(tensor, f"its layout on the device is unknown: {cause}; state it in a spec")


class _Block(NamedTuple):
    """A `Region`, still in bits."""

    part: tuple[slice, ...]
    offset: int
    loops: list[Axis]


def _blocks(tensor: Tensor, shape: tuple[int, ...], loops: list[Axis]) -> list[_Block]:
    """One block, unless an interleaved dimension ends in a short one, which a buffer may cut."""
    interleaved = interleaving(tensor)
    if interleaved is None:
        return [_Block((), 0, loops)]
    axis, size = interleaved
    before, across, after, within = loops[:axis], loops[axis], loops[axis + 1 : -1], loops[-1]
    length = shape[axis]
    if size == 1 or length <= size or across.step == size * within.step:
        step = across.step if size == 1 else within.step
        return [_Block((), 0, [*before, Axis(length, step), *after])]
    whole, rest = divmod(length, size)
    head, tail = ((slice(None),) * axis + (s,) for s in (slice(length - rest), slice(-rest, None)))
    blocks = [_Block(head, 0, [*before, Axis(whole, across.step), within, *after])]
    if rest:
        blocks.append(_Block(tail, whole * across.step, [*before, Axis(rest, within.step), *after]))
    return blocks


def _region(block: _Block, unit: int) -> Region:
    # The step of a loop of one is never taken, and may be any number.
    strides = tuple(loop.step // unit if loop.length > 1 else 0 for loop in block.loops)
    shape = tuple(loop.length for loop in block.loops)
    return Region((*block.part, ...), shape, block.offset // unit, strides)


def _is_row_major(loops: list[Axis], width: int) -> bool:
    for loop in reversed(loops):
        if loop.length > 1 and loop.step != width:
            return False
        width *= loop.length
    return True


def as_array(kind: Tensor, data: memoryview) -> Array:
    """Read-only, and a view of `data` where the type and the layout allow."""
    if kind.stride or kind.block_layout or kind.format not in STRIDED_FORMATS:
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
