"""How much of a tensor's buffer is padding, and which axes cause it.

Think of a buffer as written by nested loops, one for each axis, and one more for the blocks of an
interleaved format. A loop has room up to the step of the loop around it. Any room that it does not
fill is a *gap*, and the gaps together account for all the padding.
"""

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
from readmodel.viewmodel import UNKNOWN, format_percent


class Gap(NamedTuple):
    """Unused room along one axis. `filled` is the fraction of the room that is used."""

    description: str
    filled: float


class Padding(NamedTuple):
    """The difference between a tensor's elements and its buffer.

    Attributes:
        dense: The bytes that the elements would take without padding.
        allocated: The bytes of the buffer.
        gaps: Where the padding lies, from the innermost axis in memory outwards.
    """

    dense: int
    allocated: int
    gaps: Sequence[Gap]

    @property
    def size(self) -> int:
        return self.allocated - self.dense

    @property
    def description(self) -> str:
        percent = format_percent(self.size, self.allocated)
        return f"{format_size(self.size)} ({percent})" if self.size else "none"


def padding_of(tensor: Tensor) -> Padding | None:
    """Return a tensor's padding, or None if its layout, its dtype or its shape is not known.

    If only the batch is dynamic, the result is the padding of one item of the batch.
    """
    tensor = _one_batch_item(tensor) or tensor
    dense = dense_bytes(tensor.dtype, tensor.shape)
    # The size of a vendor's native layout says nothing about padding in the stated layout.
    allocated = dense if native_bytes(tensor) else allocated_bytes(tensor)
    if dense is None or allocated is None or allocated < dense or omits_row_padding(tensor):
        return None
    layout_bytes = allocated_bytes(replace(tensor, allocated_size=None))
    if not layout_bytes or allocated == dense:
        return Padding(dense, allocated, ())
    gaps = list(_find_gaps(tensor, min(layout_bytes, allocated) * 8))
    if allocated > layout_bytes:
        spare = format_size(allocated - layout_bytes)
        gaps.append(Gap(f"{spare} spare at the end", layout_bytes / allocated))
    return Padding(dense, allocated, gaps)


def buffer_size(tensor: Tensor) -> str:
    """Return the size of a tensor's buffer as text. It includes the padding, if that is known."""
    if item := _one_batch_item(tensor):
        return f"{buffer_size(item)} each"
    dense = dense_bytes(tensor.dtype, tensor.shape)
    native = native_bytes(tensor)
    if dense and native and native != dense:
        return f"{format_size(dense)} ({format_size(native)} native)"
    if (allocated := allocated_bytes(tensor)) is not None:
        return format_size(allocated)
    if dense is not None:
        return f"{format_size(dense)} dense"
    return "dynamic" if -1 in (tensor.shape or ()) else UNKNOWN


def _one_batch_item(tensor: Tensor) -> Tensor | None:
    """Return the tensor at a batch of 1, if its batch is dynamic and the items lie end to end."""
    shape, stride = tensor.shape or (), tensor.stride
    if not stride or shape[0] != -1 or -1 in (*shape[1:], *stride) or stride[0] < max(stride):
        return None
    blocks = tensor.block_layout or [1]
    if tensor.allocated_size is not None or tensor.format not in STRIDED_FORMATS or blocks[0] > 1:
        return None
    try:
        return replace(tensor, shape=(1, *shape[1:]), quant=None)
    except SpecError:  # the strides overlap, which can be seen only once the shape is fixed
        return None


def _find_gaps(tensor: Tensor, buffer_bits: int) -> Iterator[Gap]:
    """Yield the gaps from the innermost loop outwards. All steps and rooms are in bits."""
    shape, loops = tensor.shape or (), _nested_loops(tensor, buffer_bits)
    interleaved_axis, block_length = interleaving(tensor) or (None, 1)
    element_bits = dtypes.BITS[tensor.dtype or ""]
    element_room, *loop_rooms = [*(loop.step for _, loop in loops), buffer_bits]
    if loops and element_room > element_bits:
        yield Gap(f"elements {element_room // 8:,} B apart", element_bits / element_room)
    for (axis, loop), room in zip(loops, loop_rooms, strict=True):
        length, used = loop.length, loop.length * loop.step
        slots, remainder = divmod(room, loop.step)
        if axis == interleaved_axis:  # count elements, not blocks
            length, slots = shape[axis], slots * block_length
        is_block_loop = axis == len(shape)
        if (remainder or is_block_loop) and used < room:  # this gap is no whole number of slots
            what = "each block" if is_block_loop else f"axis {axis}"
            sizes = f"from {(used + 7) // 8:,} B to {room // 8:,} B"
            yield Gap(f"{what} padded {sizes}", used / room)
        elif length < slots:
            yield Gap(f"axis {axis} padded from {length:,} to {slots:,}", length / slots)


def _nested_loops(tensor: Tensor, buffer_bits: int) -> list[tuple[int, Axis]]:
    """Return the loops, innermost first, each with the number of its axis.

    A loop of length 1 may have any step. It is left out unless its step could be a real one, which
    is beyond what the inner loops span and within the buffer.
    """
    loops = reversed(list(enumerate(axes(tensor) or ())))
    nested, inner_span = [], dtypes.BITS[tensor.dtype or ""]
    for axis, loop in sorted(loops, key=lambda item: (item[1].step, item[1].length)):
        if loop.length > 1 or inner_span <= loop.step <= buffer_bits:
            nested.append((axis, loop))
            inner_span += (loop.length - 1) * loop.step
    return nested
