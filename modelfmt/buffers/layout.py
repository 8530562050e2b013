"""Convert between an array in a tensor's logical shape and the bytes of its buffer.

A buffer may pad its rows, order its dimensions differently, split one of them into blocks, or pack
several elements into a byte. `model.tensor` describes all of that as nested loops. A `Placement`
turns those loops into one or two strided views of the buffer, so that numpy does the copying.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from modelfmt.buffers import elements
from modelfmt.buffers.elements import Array, numpy_dtype, pack_bits, tensor_error, unpack_bits
from modelfmt.errors import DamagedFileError, SpecError, UnsupportedFileError, warn
from modelfmt.model import dtypes, tensor as geometry
from modelfmt.model.tensor import BIG_ENDIAN, INTERLEAVED_AXIS, STRIDED_FORMATS, Axis, Tensor
from modelfmt.model.values import ceil_div, integers

REPACK_ADVICE = "extract the program and pack it again, or use `edit --spec` if it is encrypted"
_BYTE = np.dtype(np.uint8)

# A program asks for the same placement at every frame, so placements are cached. The key is these
# fields rather than the tensor, because hashing a tensor's scales can take as long as the copy.
_LAYOUT_FIELDS = (
    *("name", "dtype", "shape", "stride", "block_layout", "format", "runtime_format"),
    *("upper_bound", "allocated_size"),
)
_layout_key = attrgetter(*_LAYOUT_FIELDS)

# Copying lane by lane was measured to be quicker within these bounds; see `_copy`.
_MIN_ELEMENTS = 256
_MAX_LANES = 4
_MAX_GATHERED_BYTES = 16


def to_device(tensor: Tensor, array: ArrayLike) -> memoryview:
    """Lay an array out as the device takes it, with zeros for padding.

    Args:
        tensor: The description of the buffer, usually one of a model's inputs.
        array: The elements, in the tensor's logical shape. It decides any dynamic dimensions.
            Another dtype is converted only if no value changes; use `quantize` for real values.

    Returns:
        Flat bytes of the tensor's allocated size. If the array is already laid out that way, they
        share its memory.

    Raises:
        SpecError: The array's shape or values do not suit the tensor, or its layout is unknown.
        UnsupportedFileError: numpy has no type for the tensor's dtype.
    """
    values = elements.cast_exactly(tensor, array)
    placement = _placement(_layout_key(tensor), values.shape)
    size = placement.allocated
    try:
        if placement.element_bits >= 8:
            return _scatter(values, placement, size).data
        units = _scatter(values.view(_BYTE), placement, ceil_div(size * 8, placement.unit_bits))
        return pack_bits(units, placement.unit_bits)[:size].data
    except MemoryError as error:
        raise tensor_error(tensor, f"no memory for a buffer of {size} bytes") from error


def from_device(
    tensor: Tensor,
    buffer: bytes | bytearray | memoryview | Array,
    *,
    shape: Sequence[int] | None = None,
) -> Array:
    """Read the elements out of a device's buffer.

    Args:
        tensor: The description of the buffer, usually one of a model's outputs.
        buffer: Its bytes. They have the allocated size, or they end with the last element.
        shape: The actual shape, which is needed if the tensor has dynamic dimensions.

    Returns:
        An array in the tensor's dtype and logical shape. It is a view of the buffer if strides can
        describe it, so copy it before you reuse the buffer. `dequantize` gives its real values.

    Raises:
        SpecError: The buffer's size or the shape does not suit the tensor, or its layout is
            unknown.
        UnsupportedFileError: numpy has no type for the tensor's dtype.
    """
    dtype = numpy_dtype(tensor.dtype)
    shape = _static_shape(tensor) if shape is None else integers("shape", shape)
    placement = _placement(_layout_key(tensor), shape)
    if isinstance(buffer, np.ndarray):  # an array of an ml_dtypes type has no buffer interface
        raw = buffer.ravel().view(_BYTE)
    else:
        view = memoryview(buffer)
        raw = np.frombuffer(view if view.c_contiguous else view.tobytes(), _BYTE)
    if len(raw) == placement.native_size:
        _check_not_native(tensor, placement)
    if len(raw) not in (placement.span, placement.allocated):
        expected = f"{placement.allocated} bytes"
        if placement.span != placement.allocated:
            expected += f" (allocated) or {placement.span} (up to the last element)"
        raise tensor_error(tensor, f"expected a buffer of {expected}, found {len(raw)}")
    if placement.element_bits >= 8:
        return _gather(raw, placement, shape, dtype)
    units = unpack_bits(raw, placement.unit_bits, placement.span * 8 // placement.unit_bits)
    return _gather(units, placement, shape, _BYTE).view(dtype)


def as_array(tensor: Tensor, data: memoryview) -> Array:
    """Return a weight's bytes as a read-only array: a view, if the type and the layout allow."""
    if tensor.format == BIG_ENDIAN and not (tensor.stride or tensor.block_layout):
        array = _dense_array(tensor, data).byteswap()
    elif tensor.stride or tensor.block_layout or tensor.format not in STRIDED_FORMATS:
        array = from_device(tensor, data)
    else:
        array = _dense_array(tensor, data)
    array.flags.writeable = False
    return array


def as_stored(array: Array) -> tuple[str, memoryview]:
    """Return our name for an array's dtype, and its bytes: dense, little-endian and packed."""
    name = elements.dtype_name(array.dtype)
    if name is None:
        raise SpecError("", f"expected an array of numbers, found dtype {array.dtype}")
    flat = np.ascontiguousarray(array, numpy_dtype(name)).reshape(-1).view(np.uint8)
    return name, (pack_bits(flat, dtypes.BITS[name]) if dtypes.BITS[name] < 8 else flat).data


def _dense_array(tensor: Tensor, data: memoryview) -> Array:
    dtype, shape = numpy_dtype(tensor.dtype), tensor.shape
    if shape is None or -1 in shape:
        raise UnsupportedFileError("its shape is not known")
    bits, count = dtypes.BITS[tensor.dtype or ""], math.prod(shape)
    if len(data) != dtypes.byte_size(tensor.dtype, count):
        raise DamagedFileError(f"its {len(data)} bytes do not fit its shape")
    if bits < 8:
        data = np.ascontiguousarray(unpack_bits(np.frombuffer(data, np.uint8), bits, count)).data
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError as error:  # it has no elements, but the product of its dimensions overflows
        raise UnsupportedFileError(f"numpy has no array of shape {list(shape)}") from error


def _static_shape(tensor: Tensor) -> tuple[int, ...]:
    if tensor.shape is None:
        raise _unknown_layout(tensor)
    if -1 in tensor.shape:
        raise tensor_error(tensor, f"shape {list(tensor.shape)} is dynamic; pass the actual shape=")
    return tuple(tensor.shape)


def _check_not_native(tensor: Tensor, placement: Placement) -> None:
    """Refuse a buffer that has the size of the NPU's native layout, or warn if it may be either.

    We read that layout only if the caller states it: it pads its planes, and no file says where.
    """
    order = (tensor.runtime_format or tensor.format).removeprefix("FMT_")
    remedy = 'pass a copy of the tensor with format="FMT_NC1HWC2", and its stride and block_layout'
    if placement.native_size != placement.span:
        found = f"{placement.native_size}, the size of its native NC1HWC2 layout"
        problem = f"expected {placement.span} bytes of {order}, found {found}"
        raise tensor_error(tensor, f"{problem}; to read that, {remedy}")
    if tensor.runtime_format is None:  # it is an output, so the device has filled the buffer
        warn(
            f"tensor {tensor.name!r} has the same size in {order} and in its native NC1HWC2 "
            f"layout; taking {order}. To confirm that, pass a copy of the tensor with "
            f"allocated_size=None; for the native layout, {remedy}"
        )


class Region(NamedTuple):
    """A part of an array whose elements are evenly spaced in the buffer.

    Attributes:
        part: The index that selects it from the array.
        shape: The shape that the part is given. A dimension that is split into blocks becomes two.
        offset: Where the part starts in the buffer, in the placement's units.
        strides: The step along each dimension of `shape`, in the same units.
    """

    part: tuple[slice | EllipsisType, ...]
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]


class Placement(NamedTuple):
    """Where the elements of an array of one shape lie in a tensor's buffer.

    Attributes:
        regions: The parts of the array. An array without elements has none.
        element_bits: The width of an element.
        unit_bits: The width of the unit in which offsets and strides count. It is usually 8. For a
            type under a byte it is `element_bits`, or 1 if the elements are not aligned to that.
            While a buffer is copied, each unit has a whole byte.
        span: The bytes from the first element to the end of the last.
        allocated: The bytes of the whole buffer.
        native_size: The tensor's bytes in the NPU's native layout, if the NPU uses another layout.
        is_gapless: Whether the elements fill the whole buffer.
        is_row_major: Whether they lie as they do in a C-contiguous array.
    """

    regions: tuple[Region, ...]
    element_bits: int
    unit_bits: int
    span: int
    allocated: int
    native_size: int | None
    is_gapless: bool
    is_row_major: bool


@lru_cache(maxsize=1024)
def _placement(layout_key: tuple[Any, ...], shape: tuple[int, ...]) -> Placement:
    """Return where the elements of an array of this shape go, and raise if that is not known."""
    tensor = Tensor(**dict(zip(_LAYOUT_FIELDS, layout_key, strict=True)))
    elements.check_shape(tensor, shape)
    if geometry.omits_row_padding(tensor):
        problem = "its stride leaves out the padding of its rows, as release 1.0 did for RKNN"
        raise tensor_error(tensor, f"{problem}; {REPACK_ADVICE}")
    loops = geometry.axes_at(tensor, shape)
    if loops is None:
        raise _unknown_layout(tensor)
    subject = f"shape {list(shape)}"
    try:
        geometry.check_axes(tensor, loops)
    except SpecError as error:
        raise tensor_error(tensor, f"{subject} is too large; {error.problem}") from error
    span, allocated = geometry.sizes_at(tensor, shape, loops)
    if span > allocated:
        raise tensor_error(tensor, f"{subject} needs {span} bytes; {allocated} are allocated")
    if native_size := geometry.native_bytes(tensor):
        allocated = span
    bits = dtypes.BITS[tensor.dtype or ""]
    if max(allocated * 8, math.prod(filter(None, shape)) * bits) > sys.maxsize:
        raise tensor_error(tensor, f"{subject} in {allocated} bytes is too large for an array")
    is_aligned = bits >= 8 or all(loop.step % bits == 0 for loop in loops if loop.length > 1)
    unit_bits = min(bits, 8) if is_aligned else 1
    regions = () if 0 in shape else tuple(_regions(tensor, shape, loops, unit_bits))
    is_gapless = math.prod(shape) * bits == allocated * 8
    is_row_major = len(regions) == 1 and _is_row_major(regions[0], bits // unit_bits)
    return Placement(
        regions, bits, unit_bits, span, allocated, native_size, is_gapless, is_row_major
    )


def _unknown_layout(tensor: Tensor) -> SpecError:
    if tensor.stride is None and tensor.block_layout is None:
        cause = "it has neither a stride nor a block_layout"
    elif tensor.format in INTERLEAVED_AXIS:
        cause = f"{tensor.format} needs a dimension to interleave, and a block_layout"
    elif tensor.format in STRIDED_FORMATS:
        cause = f"no stride follows from runtime_format {tensor.runtime_format!r}"
    else:
        cause = f"this release does not know format {tensor.format!r}"
    return tensor_error(tensor, f"its layout on the device is unknown: {cause}; state it in a spec")


def _regions(
    tensor: Tensor, shape: tuple[int, ...], loops: list[Axis], unit_bits: int
) -> Iterator[Region]:
    """Yield one region, and a second if a dimension is split into blocks and the last is short."""

    def region(part: Sequence[slice], offset: int, loops: list[Axis]) -> Region:
        # A loop of length one never takes its step, which may be any number.
        strides = tuple(loop.step // unit_bits if loop.length > 1 else 0 for loop in loops)
        lengths = tuple(loop.length for loop in loops)
        return Region((*part, ...), lengths, offset // unit_bits, strides)

    if (interleaved := geometry.interleaving(tensor)) is None:
        yield region((), 0, loops)
        return
    axis, block = interleaved
    # One loop goes across the blocks, and the last goes through the elements within a block.
    before, across, after, within = loops[:axis], loops[axis], loops[axis + 1 : -1], loops[-1]
    if block == 1 or shape[axis] <= block or across.step == block * within.step:
        step = across.step if block == 1 else within.step  # the two loops amount to one
        yield region((), 0, [*before, Axis(shape[axis], step), *after])
        return
    whole_blocks, rest = divmod(shape[axis], block)
    outer = [slice(None)] * axis
    head, tail = [*outer, slice(whole_blocks * block)], [*outer, slice(-rest, None)]
    yield region(head, 0, [*before, Axis(whole_blocks, across.step), within, *after])
    if rest:
        yield region(tail, whole_blocks * across.step, [*before, Axis(rest, within.step), *after])


def _is_row_major(region: Region, element_units: int) -> bool:
    return all(
        length == 1 or stride == element_units * math.prod(region.shape[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(region.shape, region.strides, strict=True))
    )


def _scatter(values: Array, placement: Placement, unit_count: int) -> Array:
    """Return a buffer of `unit_count` units, one to a byte, with the values in their places."""
    if placement.is_gapless and placement.is_row_major and values.flags.c_contiguous:
        return values.ravel().view(_BYTE)
    units = np.empty(unit_count, _BYTE) if placement.is_gapless else np.zeros(unit_count, _BYTE)
    for region in placement.regions:
        part = values[region.part].reshape(region.shape)
        if placement.unit_bits == 1:
            part = np.unpackbits(part[..., None], -1, placement.element_bits, bitorder="little")
        _copy(_view(units, placement, region, values.dtype), part)
    return units


def _gather(
    units: Array, placement: Placement, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    """Reverse `_scatter`: return the values that a buffer of units holds."""
    parts = [_view(units, placement, region, dtype) for region in placement.regions]
    if placement.unit_bits == 1:
        parts = [np.packbits(part, -1, bitorder="little")[..., 0] for part in parts]
    if len(parts) == 1:
        return parts[0].reshape(shape)
    values = np.empty(shape, dtype)
    for region, part in zip(placement.regions, parts, strict=True):
        values[region.part].reshape(region.shape)[...] = part
    return values


def _view(units: Array, placement: Placement, region: Region, dtype: np.dtype[Any]) -> Array:
    """Return a view of a region. If the units are bits, each element's bits form a last axis."""
    shape, strides = region.shape, region.strides
    if placement.unit_bits == 1:
        shape, strides = (*shape, placement.element_bits), (*strides, 1)
    return np.ndarray(shape, dtype, units, region.offset, strides)


def _copy(target: Array, source: Array) -> None:
    """Do `target[...] = source`, but avoid the case in which numpy is slow.

    numpy's innermost loop runs along the axis on which the target's elements are adjacent. If that
    axis holds only a few channels, it is quicker to copy each of them, a lane, by itself.
    """
    if target.size > _MIN_ELEMENTS and target.itemsize in target.strides:
        axis = target.strides.index(target.itemsize)
        lanes, is_gathered = target.shape[axis], source.strides[axis] != source.itemsize
        max_gathered_lanes = _MAX_GATHERED_BYTES // target.itemsize
        is_short = lanes <= _MAX_LANES or (is_gathered and lanes <= max_gathered_lanes)
        # If another axis continues this one in both arrays, numpy makes one long loop of the two.
        next_steps = (target.strides[axis] * lanes, source.strides[axis] * lanes)
        if is_short and next_steps not in zip(target.strides, source.strides, strict=True):
            for lane in range(lanes):
                index = (slice(None),) * axis + (lane,)
                target[index] = source[index]
            return
    target[...] = source
