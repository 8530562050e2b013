"""A tensor's geometry at one shape, as the strided blocks that numpy can copy."""

from __future__ import annotations

import math
import sys
from functools import lru_cache
from operator import attrgetter
from types import EllipsisType
from typing import Any, NamedTuple

from modelfmt.buffers.checks import check_shape, refusal
from modelfmt.errors import SpecError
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
        raise refusal(tensor, f"{problem}; {REPACK}")
    loops = axes_at(tensor, shape)
    if loops is None:
        raise unknown_layout(tensor)
    try:
        check_axes(tensor, loops)
    except SpecError as error:
        raise refusal(tensor, f"shape {list(shape)} is too large; {error.problem}") from error
    span, allocated = sizes_at(tensor, shape, loops)
    if span > allocated:
        raise refusal(tensor, f"shape {list(shape)} needs {span} bytes; {allocated} are allocated")
    if native := native_bytes(tensor):
        allocated = span
    width = dtypes.BITS[tensor.dtype or ""]
    if max(allocated * 8, math.prod(filter(None, shape)) * width) > sys.maxsize:
        raise refusal(tensor, f"shape {list(shape)} in {allocated} bytes is too large for an array")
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
    return refusal(tensor, f"its layout on the device is unknown: {cause}; state it in a spec")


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
