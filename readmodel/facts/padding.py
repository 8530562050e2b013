"""How much of a tensor's buffer is padding, and along which axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from modelfmt.errors import SpecError
from modelfmt.model import dtypes
from modelfmt.model.tensor import (
    STRIDED_FORMATS,
    Axis,
    Tensor,
    allocated_bytes,
    axes,
    dense_bytes,
    interleaving,
    native_bytes,
    omits_row_padding,
)
from modelfmt.wording import format_size
from readmodel.facts.wording import UNKNOWN, percent


class Gap(NamedTuple):
    words: str
    filled: float
    """The share of the room along this axis that elements take."""


class Padding(NamedTuple):
    """In bytes. `gaps` are listed from the innermost axis in memory outwards."""

    dense: int
    allocated: int
    gaps: Sequence[Gap]

    @property
    def size(self) -> int:
        return self.allocated - self.dense

    @property
    def words(self) -> str:
        share = percent(self.size, self.allocated)
        return f"{format_size(self.size)} ({share})" if self.size else "none"


def padding_of(tensor: Tensor) -> Padding | None:
    """None where the file does not tell: for an unknown layout or type, or a dynamic shape.

    Where only the batch is dynamic, it is that of one item.
    """
    tensor = _one_item(tensor) or tensor
    dense = dense_bytes(tensor.dtype, tensor.shape)
    allocated = dense if native_bytes(tensor) else allocated_bytes(tensor)
    if dense is None or allocated is None or allocated < dense or omits_row_padding(tensor):
        return None
    laid_out = allocated_bytes(replace(tensor, allocated_size=None))
    if not laid_out or allocated == dense:
        return Padding(dense, allocated, ())
    gaps = list(_gaps(tensor, min(laid_out, allocated) * 8))
    if allocated > laid_out:
        words = f"{format_size(allocated - laid_out)} spare at the end"
        gaps.append(Gap(words, laid_out / allocated))
    return Padding(dense, allocated, gaps)


def buffer_size(tensor: Tensor) -> str:
    """With its padding, where that is known."""
    if item := _one_item(tensor):
        return f"{buffer_size(item)} each"
    dense = dense_bytes(tensor.dtype, tensor.shape)
    native = native_bytes(tensor)
    if dense and native and native != dense:
        return f"{format_size(dense)} ({format_size(native)} native)"
    allocated = allocated_bytes(tensor)
    if allocated is not None:
        return format_size(allocated)
    if dense is not None:
        return f"{format_size(dense)} dense"
    return "dynamic" if -1 in (tensor.shape or ()) else UNKNOWN


def _one_item(tensor: Tensor) -> Tensor | None:
    """The tensor at a batch of 1, if its buffer is just such items end to end."""
    shape, stride = tensor.shape or (), tensor.stride
    if not stride or shape[0] != -1 or -1 in (*shape[1:], *stride) or stride[0] < max(stride):
        return None
    blocks = tensor.block_layout or [1]
    if tensor.allocated_size is not None or tensor.format not in STRIDED_FORMATS or blocks[0] > 1:
        return None
    try:
        return replace(tensor, shape=(1, *shape[1:]), quant=None)
    except SpecError:  # strides that overlap, which only a fixed shape shows
        return None


def _gaps(tensor: Tensor, end: int) -> Iterator[Gap]:
    """Each loop has the room up to the step of the next one out, and the last up to `end` bits."""
    shape, loops = tensor.shape or (), _nested_loops(tensor, end)
    interleaved, block = interleaving(tensor) or (None, 1)
    width = dtypes.BITS[tensor.dtype or ""]
    rooms = [*(loop.step for _, loop in loops), end]
    if loops and rooms[0] > width:
        yield Gap(f"elements {rooms[0] // 8:,} B apart", width / rooms[0])
    for (axis, (length, step)), room in zip(loops, rooms[1:], strict=True):
        used, (slots, rest) = length * step, divmod(room, step)
        if axis == interleaved:
            length, slots = shape[axis], slots * block
        if (rest or axis == len(shape)) and used < room:
            place = "each block" if axis == len(shape) else f"axis {axis}"
            yield Gap(f"{place} padded from {-(-used // 8):,} B to {room // 8:,} B", used / room)
        elif length < slots:
            yield Gap(f"axis {axis} padded from {length:,} to {slots:,}", length / slots)


def _nested_loops(tensor: Tensor, end: int) -> list[tuple[int, Axis]]:
    """Innermost first, each with its axis. One of length 1 may have any stride, and is left out
    where that says nothing about the buffer."""
    loops = reversed(list(enumerate(axes(tensor) or ())))
    nested, reach = [], dtypes.BITS[tensor.dtype or ""]
    for axis, loop in sorted(loops, key=lambda item: (item[1].step, item[1].length)):
        if loop.length > 1 or reach <= loop.step <= end:
            nested.append((axis, loop))
            reach += (loop.length - 1) * loop.step
    return nested
