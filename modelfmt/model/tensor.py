"""A tensor's description, and an ordered set of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, SupportsIndex, overload

from modelfmt.errors import SpecError, at_json_path, unknown_name
from modelfmt.limits import MAX_INT64, MAX_RANK
from modelfmt.model import dtypes
from modelfmt.model.quant import Quant, check_against_shape
from modelfmt.model.values import integer, integers, text


@dataclass(frozen=True, kw_only=True, slots=True)
class Tensor:
    """An input, an output or a weight. What is not known is None; a dynamic dimension is -1."""

    name: str
    dtype: str | None = None
    """An upper-case name such as `FLOAT32`. A numpy or ml_dtypes type is turned into its name."""
    shape: Sequence[int] | None = None
    """Outermost first. A scalar's is empty; None is an unknown rank."""
    stride: Sequence[int] | None = None
    """Bytes between neighbours along each dimension, in the buffer that the device takes."""
    block_layout: Sequence[int] | None = None
    """The multiple to which each dimension is padded."""
    format: str = "FMT_ND"
    mem_type: str | None = None
    quant: Quant | None = None
    dim_names: Sequence[str | None] | None = None
    upper_bound: Sequence[int] | None = None
    """The largest shape that a dynamic tensor may take."""
    allocated_size: int | None = None
    """The bytes that the runtime sets aside, where the file states them."""
    runtime_format: str | None = None
    """The order that `stride` describes, where it is not that of `format`."""
    alias: str | None = None
    """The name by which a signature calls it."""
    sharing_tag: str | None = None
    """Tensors of one tag are one buffer on a device, as a KV cache is."""

    def __post_init__(self) -> None:
        text("name", self.name)
        text("format", self.format)
        for name, convert in _CONVERSIONS:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, convert(name, value))
        self._check_ranks()
        check_stride(self)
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
    """Tensors in order, found by position, by name or by alias."""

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


def with_packed_stride(tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """The tensor laid out with no gap but its blocks' padding; see `packed_stride`."""
    stride = packed_stride(tensor, order)
    if stride is None:
        return tensor
    axis, block = interleaving(tensor) or (None, 1)
    blocks = tensor.block_layout or [block if i == axis else 1 for i in range(len(stride))]
    return replace(tensor, stride=stride, block_layout=blocks)


STRIDED_FORMATS = ("FMT_ND", "FMT_NCHW", "FMT_NHWC")
# In these, one dimension is cut into blocks, and the index within a block varies fastest.
INTERLEAVED_AXIS = {"FMT_NC1HWC2": 1, "FMT_NC4HW4": 1, "FMT_2N": 0, "FMT_4N": 0}
_BLOCK_IN_NAME = {"FMT_NC4HW4": 4, "FMT_2N": 2, "FMT_4N": 4}
CHANNEL_AXIS = {"FMT_NCHW": 1, "FMT_NHWC": 3}
CHANNELS_LAST = (0, 2, 3, 1)
# RKNN pads each row of an input with this many channels. It cuts any other number into blocks.
PIXEL_CHANNELS = (1, 3, 4)
# Of a format and a runtime format: the dimensions from outermost to innermost in memory.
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
    """In bytes; see `span_bytes` and `allocated_bytes`."""

    span: int
    allocated: int


def interleaving(tensor: Tensor) -> tuple[int, int] | None:
    """The dimension that the tensor's format interleaves, and the length of a block."""
    axis = INTERLEAVED_AXIS.get(tensor.format)
    if axis is None or tensor.shape is None or axis >= len(tensor.shape):
        return None
    block = tensor.block_layout[axis] if tensor.block_layout else _BLOCK_IN_NAME.get(tensor.format)
    return None if block is None else (axis, block)


def packed_stride(tensor: Tensor, order: Sequence[int] | None = None) -> tuple[int, ...] | None:
    """The stride that leaves no gap but the padding of `block_layout`.

    `order` lists the dimensions from outermost to innermost in memory. None where no stride can
    say it: for an unknown shape, type or format, or rows that do not start on a byte.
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
        stride[i] = 0 if mid_byte else step // 8
        if tensor.shape[i] < 0:
            break
        multiple = block if i == axis else tensor.block_layout[i] if tensor.block_layout else 1
        blocks = max(-(-tensor.shape[i] // multiple), 1)
        step *= blocks if i == axis else blocks * multiple
    return tuple(stride)


def axes(tensor: Tensor) -> list[Axis] | None:
    """The loops that visit every element: one a dimension, and last the one within a block.

    None where the layout is unknown or depends on a dynamic dimension.
    """
    if tensor.shape is None or -1 in tensor.shape:
        return None
    return axes_at(tensor, tensor.shape)


def axes_at(tensor: Tensor, shape: Sequence[int]) -> list[Axis] | None:
    """The loops for one shape that the tensor may take; None where its layout is unknown.

    A stride that is not stated leaves no gap but the padding of `block_layout`.
    """
    width, interleaved = dtypes.bits(tensor.dtype), interleaving(tensor)
    if width is None or (tensor.stride is None and tensor.block_layout is None):
        return None
    if interleaved is None and tensor.format not in STRIDED_FORMATS:
        return None
    axis, block = interleaved or (None, 1)
    lengths = [-(-length // block) if i == axis else length for i, length in enumerate(shape)]
    steps = {
        i: width if stride == 0 and width < 8 else stride * 8
        for i, stride in enumerate(tensor.stride or ())
        if stride >= 0
    }
    if len(steps) < len(shape):
        order = _memory_order(tensor, len(shape))
        if order is None:
            return None
        steps |= _open_steps(tensor, lengths, steps, order, width * block)
    loops = [Axis(length, steps[i]) for i, length in enumerate(lengths)]
    return [*loops, Axis(block, width)] if interleaved else loops


def _memory_order(tensor: Tensor, rank: int) -> Sequence[int] | None:
    if tensor.runtime_format in (None, tensor.format):
        return range(rank)
    return _RUNTIME_ORDERS.get((tensor.format, tensor.runtime_format or "")) if rank == 4 else None


def _open_steps(
    tensor: Tensor, lengths: Sequence[int], stated: dict[int, int], order: Sequence[int], unit: int
) -> dict[int, int]:
    """The steps that are not stated. They lie outside the dynamic dimension that they depend on."""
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
    """The length of each dimension's loop, with the padding of `block_layout`."""
    multiples = list(tensor.block_layout or [1] * len(lengths))
    if interleaved := interleaving(tensor):
        multiples[interleaved[0]] = 1  # that loop counts whole blocks already
    return [-(-n // multiple) * multiple for n, multiple in zip(lengths, multiples, strict=True)]


def check_stride(tensor: Tensor) -> None:
    """Raise if two elements would share bytes."""
    if _has_full_stride(tensor) and (loops := axes(tensor)):
        check_axes(tensor, loops)


def _has_full_stride(tensor: Tensor) -> bool:
    return tensor.stride is not None and -1 not in tensor.stride


def check_axes(tensor: Tensor, loops: Sequence[Axis]) -> None:
    if any(loop.length == 0 for loop in loops):
        return
    reach = dtypes.BITS[tensor.dtype or ""]
    for loop in sorted((loop for loop in loops if loop.length > 1), key=lambda loop: loop.step):
        if loop.step < reach:
            raise SpecError(
                "stride",
                f"elements overlap in {list(tensor.stride or ())}: expected a stride of at least "
                f"{_whole_bytes(reach)} bytes, found {loop.step // 8}",
            )
        reach += (loop.length - 1) * loop.step


def dense_bytes(dtype: str | None, shape: Sequence[int] | None) -> int | None:
    """The bytes of the elements alone."""
    if shape is None or min(shape, default=0) < 0:
        return None
    return dtypes.byte_size(dtype, math.prod(shape))


def span_bytes(tensor: Tensor) -> int | None:
    """The bytes from the first element to the end of the last."""
    loops = axes(tensor)
    return None if loops is None else sizes_at(tensor, tensor.shape or (), loops).span


def allocated_bytes(tensor: Tensor) -> int | None:
    """The bytes of a whole buffer: as the file states, else with all the padding of the layout."""
    loops = axes(tensor)
    if loops is None:
        return tensor.allocated_size
    return sizes_at(tensor, tensor.shape or (), loops).allocated


def sizes_at(tensor: Tensor, shape: Sequence[int], loops: Sequence[Axis]) -> Sizes:
    """The sizes of a buffer for one shape, whose loops `axes_at` gave."""
    span = padded = 0
    if 0 not in shape:
        width = dtypes.BITS[tensor.dtype or ""]
        last = sum((loop.length - 1) * loop.step for loop in loops)
        lengths = _padded_lengths(tensor, [loop.length for loop in loops[: len(shape)]])
        if interleaved := interleaving(tensor):
            axis, block = interleaved
            last -= -shape[axis] % block * width  # the last block may be part empty
            lengths.append(block)
        span = _whole_bytes(last + width)
        extents = (length * loop.step for length, loop in zip(lengths, loops, strict=True))
        padded = max(span, _whole_bytes(max(extents, default=0)))
    return Sizes(span, padded if tensor.allocated_size is None else tensor.allocated_size)


def native_bytes(tensor: Tensor) -> int | None:
    """`allocated_size`, where it is the size of another layout than the one in `stride`.

    An RKNN image has two forms. Its stride describes the dense one, which the runtime converts to
    or from, and its allocated size is that of the NPU's native one. The description alone shows
    this, so it is recognised in a report or in a container of any release too: the image is stated
    to be dense and without blocks, and yet it has a size of its own. A `runtime_format` that
    repeats `format` says that there is only one form.
    """
    shape = tensor.shape or ()
    if tensor.allocated_size is None or tensor.block_layout != (1, 1, 1, 1) or min(shape) < 1:
        return None
    if tensor.format not in CHANNEL_AXIS or tensor.runtime_format == tensor.format:
        return None
    is_dense = tensor.stride and tensor.stride == packed_stride(tensor, _memory_order(tensor, 4))
    is_one_pixel = math.prod(shape) == shape[CHANNEL_AXIS[tensor.format]]  # alike in any layout
    return tensor.allocated_size if is_dense and not is_one_pixel else None


def omits_row_padding(tensor: Tensor) -> bool:
    """Whether this is an RKNN input as release 1.0 described it, with its padding at the end."""
    native = native_bytes(tensor)
    if native is None or tensor.shape is None or tensor.runtime_format != "FMT_NHWC":
        return False
    return tensor.shape[1] in PIXEL_CHANNELS and native != span_bytes(tensor)


def fits_in(tensor: Tensor, size: int) -> bool:
    """Whether a weight of this description can be `size` bytes, as far as we can tell."""
    if tensor.stride is not None:
        span = span_bytes(tensor) if _has_full_stride(tensor) else None
        return span is None or size in (span, allocated_bytes(tensor))
    is_dense = tensor.block_layout is None and tensor.format in STRIDED_FORMATS
    return not is_dense or dense_bytes(tensor.dtype, tensor.shape) in (size, None)


def _whole_bytes(bit_count: int) -> int:
    return -(-bit_count // 8)
