"""A tensor's description, and the geometry of its buffer that follows from it.

The geometry treats a buffer as nested loops, each an `Axis` with a length and a step. There is one
loop for each dimension. An interleaved format such as NC4HW4 cuts one dimension into blocks: that
dimension's loop then counts blocks, and a further, innermost loop runs through one block. Overlap,
the span and the allocated size are all computed from these loops.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, SupportsIndex, overload

from modelfmt.errors import SpecError, at_json_path, unknown_name
from modelfmt.limits import MAX_INT64, MAX_RANK
from modelfmt.model import dtypes
from modelfmt.model.quant import Quant, check_against_shape
from modelfmt.model.values import ceil_div, integer, integers, round_up, text

# Exporters name a batch in many ways, such as `unk__42`, so other dimensions are told by name too.
_BATCH_NAME = "(?i).*batch.*|n|b|bs"
_OTHER_NAME = (
    "(?i)seq|len|time|frame|token|step|sample|width|height|num|count|point|node|edge|voxel"
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Tensor:
    """The description of an input, an output or a weight. What is not known is None.

    Attributes:
        name: Its name, which is unique in its model.
        dtype: An upper-case name such as `FLOAT32`. A numpy or ml_dtypes type becomes its name.
        shape: The length of each dimension, outermost first. A dynamic dimension is -1. A scalar's
            shape is empty, and None means that the rank is unknown.
        stride: The bytes between neighbours along each dimension, in the buffer that the device
            takes. A stride is -1 if it depends on a dynamic dimension.
        block_layout: The multiple to which each dimension is padded.
        format: What its dimensions mean, and how they are laid out, such as `FMT_NCHW` or
            `FMT_NC1HWC2`. The default, `FMT_ND`, names no particular order.
        mem_type: The kind of memory that holds it, in the vendor's words.
        quant: How its numbers stand for real ones.
        dim_names: The symbolic name of each dimension, or None for one that has no name.
        upper_bound: The largest shape that a dynamic tensor may take.
        allocated_size: The bytes that the runtime sets aside for it, if the file states them.
        runtime_format: The order that `stride` describes, if that differs from `format`.
        alias: The name by which a signature calls it.
        sharing_tag: Tensors with the same tag are one buffer on a device, as a KV cache is.

    Raises:
        SpecError: A value has the wrong type or rank, the stride makes elements overlap, or the
            quantization does not fit the shape.
    """

    name: str
    dtype: str | None = None
    shape: Sequence[int] | None = None
    stride: Sequence[int] | None = None
    block_layout: Sequence[int] | None = None
    format: str = "FMT_ND"
    mem_type: str | None = None
    quant: Quant | None = None
    dim_names: Sequence[str | None] | None = None
    upper_bound: Sequence[int] | None = None
    allocated_size: int | None = None
    runtime_format: str | None = None
    alias: str | None = None
    sharing_tag: str | None = None

    def __post_init__(self) -> None:
        text("name", self.name)
        text("format", self.format)
        for name, convert in _CONVERSIONS:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, convert(name, value))
        self._check_ranks()
        if _has_full_stride(self) and (loops := axes(self)):
            check_axes(self, loops)
        if self.quant is not None:
            with at_json_path("quant"):
                check_against_shape(self.quant, self.shape)
            if self.quant.dtype is None:
                object.__setattr__(self, "quant", replace(self.quant, dtype=self.dtype))

    def _check_ranks(self) -> None:
        if self.shape is not None and len(self.shape) > MAX_RANK:
            found = len(self.shape)
            raise SpecError("shape", f"expected at most {MAX_RANK} dimensions, found {found}")
        for name in ("stride", "block_layout", "dim_names", "upper_bound"):
            values = getattr(self, name)
            if values is None:
                continue
            if self.shape is None:
                raise SpecError("shape", f"expected a shape, since {name} is given")
            if len(values) != len(self.shape):
                raise SpecError(
                    name,
                    f"expected {len(self.shape)} values, the rank of shape {list(self.shape)}, "
                    f"found {len(values)}",
                )


def _dim_names(path: str, names: Sequence[str | None]) -> tuple[str | None, ...]:
    return tuple(text(path, name) if name else None for name in names)


_dimensions = partial(integers, minimum=-1)
_CONVERSIONS: Sequence[tuple[str, Callable[[str, Any], object]]] = (
    ("dtype", dtypes.name_of),
    ("shape", _dimensions),
    ("stride", _dimensions),
    ("block_layout", partial(integers, minimum=1)),
    ("mem_type", text),
    ("dim_names", _dim_names),
    ("upper_bound", _dimensions),
    ("allocated_size", integer),
    ("runtime_format", text),
    ("alias", text),
    ("sharing_tag", text),
)


class Tensors(tuple[Tensor, ...]):
    """A tuple of tensors that can also be indexed by name, as in `model.inputs["image"]`.

    A string finds the tensor of that name, or else the tensor of that alias. If there is neither,
    `KeyError` is raised. The `in` operator takes a tensor, a name or an alias.
    """

    __slots__ = ()

    @overload
    def __getitem__(self, key: SupportsIndex | str, /) -> Tensor: ...
    @overload
    def __getitem__(self, key: slice, /) -> tuple[Tensor, ...]: ...
    def __getitem__(self, key: Any, /) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        matches = [t for t in self if t.name == key] or [t for t in self if t.alias == key]
        if not matches:
            raise unknown_name("tensor", key, (tensor.name for tensor in self))
        return matches[0]

    def __contains__(self, key: object) -> bool:
        return any(key in (t, t.name, t.alias or t.name) for t in self)


# The geometry of a buffer.

# In these formats, the strides alone say where each element is.
STRIDED_FORMATS = ("FMT_ND", "FMT_NCHW", "FMT_NHWC")
BIG_ENDIAN = "FMT_BIG_ENDIAN"
"""The format of a dense weight whose numbers have their most significant byte first."""
# In these, one dimension is cut into blocks, and the index within a block varies fastest.
INTERLEAVED_AXIS = {"FMT_NC1HWC2": 1, "FMT_NC4HW4": 1, "FMT_2N": 0, "FMT_4N": 0}
_BLOCK_IN_NAME = {"FMT_NC4HW4": 4, "FMT_2N": 2, "FMT_4N": 4}
CHANNEL_AXIS = {"FMT_NCHW": 1, "FMT_NHWC": 3}
CHANNELS_LAST = (0, 2, 3, 1)
# RKNN pads each row of an input with this many channels. It cuts any other number into blocks.
PIXEL_CHANNELS = (1, 3, 4)
# For a format and a runtime format, these list the dimensions in memory, outermost first.
_RUNTIME_ORDERS = {
    ("FMT_NCHW", "FMT_NHWC"): CHANNELS_LAST,
    ("FMT_ND", "FMT_NHWC"): CHANNELS_LAST,
    ("FMT_NHWC", "FMT_NCHW"): (0, 3, 1, 2),
}


class Axis(NamedTuple):
    """One loop over a buffer. Steps are in bits, so that types under a byte need no other rule."""

    length: int
    step: int


class Sizes(NamedTuple):
    """The results of `span_bytes` and `allocated_bytes` for one shape."""

    span: int
    allocated: int


def interleaving(tensor: Tensor) -> tuple[int, int] | None:
    """Return the dimension that the tensor's format cuts into blocks, and a block's length."""
    axis = INTERLEAVED_AXIS.get(tensor.format)
    if axis is None or tensor.shape is None or axis >= len(tensor.shape):
        return None
    block = tensor.block_layout[axis] if tensor.block_layout else _BLOCK_IN_NAME.get(tensor.format)
    return None if block is None else (axis, block)


def with_packed_stride(tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Return the tensor with its `packed_stride`, or as it is if that cannot be known."""
    stride = packed_stride(tensor, order)
    if stride is None:
        return tensor
    axis, block = interleaving(tensor) or (None, 1)
    blocks = tensor.block_layout or [block if i == axis else 1 for i in range(len(stride))]
    return replace(tensor, stride=stride, block_layout=blocks)


def packed_stride(tensor: Tensor, order: Sequence[int] | None = None) -> tuple[int, ...] | None:
    """Return the stride that leaves no gap but the padding of `block_layout`.

    `order` lists the dimensions from outermost to innermost in memory. The result is None if the
    shape, the type or the format is unknown, or if a row would not start on a byte.
    """
    step = dtypes.bits(tensor.dtype)
    axis, block = interleaving(tensor) or (None, 1)
    if tensor.shape is None or step is None:
        return None
    if axis is None and tensor.format not in STRIDED_FORMATS:
        return None
    step *= block
    stride = [-1] * len(tensor.shape)
    for depth, i in enumerate(reversed(order or range(len(stride)))):
        mid_byte = step % 8 != 0
        if step > MAX_INT64 or (mid_byte and (depth > 0 or axis is not None)):
            return None
        stride[i] = 0 if mid_byte else step // 8  # 0 stands for elements smaller than a byte.
        if tensor.shape[i] < 0:
            break  # The strides outside a dynamic dimension are unknown.
        multiple = block if i == axis else tensor.block_layout[i] if tensor.block_layout else 1
        blocks = max(ceil_div(tensor.shape[i], multiple), 1)
        step *= blocks if i == axis else blocks * multiple
    return tuple(stride)


def axes(tensor: Tensor) -> list[Axis] | None:
    """Return the loops that visit every element, or None if the layout or shape is not fixed."""
    if tensor.shape is None or -1 in tensor.shape:
        return None
    return axes_at(tensor, tensor.shape)


def axes_at(tensor: Tensor, shape: Sequence[int]) -> list[Axis] | None:
    """Return the loops for one shape that the tensor may take, or None if its layout is unknown.

    A stride that is not stated is taken to leave no gap but the padding of `block_layout`.
    """
    width, interleaved = dtypes.bits(tensor.dtype), interleaving(tensor)
    if width is None or (tensor.stride is None and tensor.block_layout is None):
        return None
    if interleaved is None and tensor.format not in STRIDED_FORMATS:
        return None
    axis, block = interleaved or (None, 1)
    lengths = [ceil_div(length, block) if i == axis else length for i, length in enumerate(shape)]
    steps = {
        i: width if stride == 0 and width < 8 else stride * 8
        for i, stride in enumerate(tensor.stride or ())
        if stride >= 0
    }
    if len(steps) < len(shape):
        order = _memory_order(tensor, len(shape))
        if order is None:
            return None
        steps |= _unstated_steps(tensor, lengths, steps, order, width * block)
    loops = [Axis(length, steps[i]) for i, length in enumerate(lengths)]
    return [*loops, Axis(block, width)] if interleaved else loops


def _memory_order(tensor: Tensor, rank: int) -> Sequence[int] | None:
    """Return the dimensions from outermost to innermost in memory, or None if that is unknown."""
    if tensor.runtime_format in (None, tensor.format):
        return range(rank)
    return _RUNTIME_ORDERS.get((tensor.format, tensor.runtime_format or "")) if rank == 4 else None


def _unstated_steps(
    tensor: Tensor, lengths: Sequence[int], stated: dict[int, int], order: Sequence[int], unit: int
) -> dict[int, int]:
    """Return the steps that `stride` omits, which are those outside a dynamic dimension."""
    padded = _padded_lengths(tensor, lengths)
    dynamic = [i for i in stated if (tensor.shape or ())[i] < 0]
    step = max((padded[i] * stated[i] for i in dynamic or stated), default=unit)
    steps = {}
    for i in reversed(order):
        if i not in stated:
            steps[i] = step
            step *= padded[i]
    return steps


def _padded_lengths(tensor: Tensor, lengths: Sequence[int]) -> list[int]:
    """Return the length of each dimension's loop, with the padding of `block_layout`."""
    multiples = list(tensor.block_layout or [1] * len(lengths))
    if interleaved := interleaving(tensor):
        multiples[interleaved[0]] = 1  # That loop counts whole blocks already.
    return [round_up(n, unit) for n, unit in zip(lengths, multiples, strict=True)]


def _has_full_stride(tensor: Tensor) -> bool:
    return tensor.stride is not None and -1 not in tensor.stride


def check_axes(tensor: Tensor, loops: Sequence[Axis]) -> None:
    """Raise if these loops would make two elements share bytes."""
    if any(loop.length == 0 for loop in loops):
        return
    reach = dtypes.BITS[tensor.dtype or ""]  # The bits that the loops inside this one cover.
    for loop in sorted((loop for loop in loops if loop.length > 1), key=lambda loop: loop.step):
        if loop.step < reach:
            raise SpecError(
                "stride",
                f"elements overlap in {list(tensor.stride or ())}: expected a stride of at least "
                f"{ceil_div(reach, 8)} bytes, found {loop.step // 8}",
            )
        reach += (loop.length - 1) * loop.step


def element_count(shape: Sequence[int] | None) -> int | None:
    """Return the elements of a shape, or None if its rank or a dimension is unknown."""
    return None if shape is None or min(shape, default=0) < 0 else math.prod(shape)


def has_known_layout(tensor: Tensor) -> bool:
    """Whether we can find a weight's elements. A device may keep them in an order of its own."""
    return tensor.format in (*STRIDED_FORMATS, *INTERLEAVED_AXIS, BIG_ENDIAN) or bool(tensor.stride)


def dense_bytes(dtype: str | None, shape: Sequence[int] | None) -> int | None:
    """Return the bytes of the elements without any padding, or None if that is unknown."""
    count = element_count(shape)
    return None if count is None else dtypes.byte_size(dtype, count)


def span_bytes(tensor: Tensor) -> int | None:
    """Return the bytes from the first element to the end of the last, or None if unknown."""
    loops = axes(tensor)
    return None if loops is None else sizes_at(tensor, tensor.shape or (), loops).span


def allocated_bytes(tensor: Tensor) -> int | None:
    """Return the size of a whole buffer: as the file states it, or else with all its padding."""
    loops = axes(tensor)
    if loops is None:
        return tensor.allocated_size
    return sizes_at(tensor, tensor.shape or (), loops).allocated


def sizes_at(tensor: Tensor, shape: Sequence[int], loops: Sequence[Axis]) -> Sizes:
    """Return the sizes of a buffer for one shape, given the loops that `axes_at` found for it."""
    span = padded = 0
    if 0 not in shape:
        width = dtypes.BITS[tensor.dtype or ""]
        last = sum((loop.length - 1) * loop.step for loop in loops)
        lengths = _padded_lengths(tensor, [loop.length for loop in loops[: len(shape)]])
        if interleaved := interleaving(tensor):
            axis, block = interleaved
            unused_in_last_block = -shape[axis] % block
            last -= unused_in_last_block * width
            lengths.append(block)
        span = ceil_div(last + width, 8)
        extents = (length * loop.step for length, loop in zip(lengths, loops, strict=True))
        padded = max(span, ceil_div(max(extents, default=0), 8))
    return Sizes(span, padded if tensor.allocated_size is None else tensor.allocated_size)


def native_bytes(tensor: Tensor) -> int | None:
    """Return `allocated_size` if it is the size of a layout other than the one in `stride`.

    An RKNN image has two forms, and the runtime converts between them. Its stride describes the
    dense form, and its allocated size is that of the NPU's native form.

    Such an image is stated to be dense and without blocks, and yet has an allocated size. This test
    needs only the description, so it also works on a report, or on a container of any release. A
    `runtime_format` that equals `format` says that there is only one form.
    """
    shape = tensor.shape or ()
    if tensor.allocated_size is None or tensor.block_layout != (1, 1, 1, 1) or min(shape) < 1:
        return None
    if tensor.format not in CHANNEL_AXIS or tensor.runtime_format == tensor.format:
        return None
    is_dense = tensor.stride and tensor.stride == packed_stride(tensor, _memory_order(tensor, 4))
    is_one_pixel = math.prod(shape) == shape[CHANNEL_AXIS[tensor.format]]  # Any layout fits.
    return tensor.allocated_size if is_dense and not is_one_pixel else None


def at_batch_of_one(
    shape: Sequence[int], dim_names: Sequence[str | None] | None
) -> tuple[int, ...]:
    """Return a shape in which a dynamic batch is 1. Its other dynamic dimensions stay -1.

    A batch is named as one, or is the first of several dimensions and has no other known name.
    """

    def is_batch(axis: int) -> bool:
        name = (dim_names[axis] if dim_names else None) or ""
        leads = axis == 0 and len(shape) > 1
        return bool(re.fullmatch(_BATCH_NAME, name) or (leads and not re.search(_OTHER_NAME, name)))

    return tuple(1 if n < 0 and is_batch(axis) else n for axis, n in enumerate(shape))


def omits_row_padding(tensor: Tensor) -> bool:
    """Return whether release 1.0 described this RKNN input, and put its padding at the end."""
    native = native_bytes(tensor)
    if native is None or tensor.shape is None or tensor.runtime_format != "FMT_NHWC":
        return False
    return tensor.shape[1] in PIXEL_CHANNELS and native != span_bytes(tensor)


def fits_in(tensor: Tensor, size: int) -> bool:
    """Return whether a weight of this description can be `size` bytes, as far as is known."""
    if tensor.stride is not None:
        span = span_bytes(tensor) if _has_full_stride(tensor) else None
        return span is None or size in (span, allocated_bytes(tensor))
    is_dense = tensor.block_layout is None and tensor.format in STRIDED_FORMATS
    return not is_dense or dense_bytes(tensor.dtype, tensor.shape) in (size, None)
