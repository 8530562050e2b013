"""Finds the layers' arrays in a `.bin`, and reads their INT8 scales.

A `.bin` has no header and no index. It is the arrays of each layer in turn, each padded to four
bytes, so an array can be found only by walking over all those before it. A walk is believed only if
it ends on the last byte. The tags are from `src/modelbin.cpp` of Tencent/ncnn, release 20261020.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from modelfmt.errors import TruncatedFileError, in_file
from modelfmt.limits import MAX_INLINE_SCALES
from modelfmt.model.contents import Weight
from modelfmt.model.quant import Quant, finite_or_none
from modelfmt.model.tensor import Tensor, dense_bytes
from modelfmt.model.values import ceil_div, round_up
from modelfmt.vendors.ncnn.layers import Array
from modelfmt.wire import text
from modelfmt.wire.source import HEAD_BYTES, Source

_WORD_BYTES = 4
_DTYPES_BY_TAG = {
    0x00000000: "FLOAT32",
    0x0002C056: "FLOAT32",
    0x01306B47: "FLOAT16",
    0x01348B83: "BFLOAT16",
    0x000D4B38: "INT8",
}
_CODEBOOK_BYTES = 256 * 4  # Any other tag is followed by 256 floats, and then by indices into them.
_TAGS_TO_REGAIN_TRUST = 2


class Load(NamedTuple):
    """What one layer loads from the `.bin`."""

    name: str
    """The layer's unique name."""
    arrays: Sequence[Array]
    is_custom: bool

    def weight_name(self, array: Array) -> str:
        return f"{self.name}.{array.role}"


def walk(source: Source, file: str, loads: Sequence[Load]) -> list[dict[str, Weight]] | None:
    """Return each layer's weights by role, or None if the walk does not end on the last byte.

    A custom layer is taken to load nothing, as most do. After such a layer, or after an unknown
    tag, the position may be wrong. It is trusted again once two known tags have followed. Until
    then, passing the end of the file does not prove that the file is truncated.
    """
    found: list[dict[str, Weight]] = []
    position = tags_needed = 0
    for load in loads:
        found.append({})
        if load.is_custom:
            tags_needed = _TAGS_TO_REGAIN_TRUST
        for array in load.arrays:
            dtype: str | None = "FLOAT32"
            if array.is_tagged:
                dtype = _tag_at(source, position)
                position += _WORD_BYTES
                tags_needed = max(tags_needed - 1, 0) if dtype else _TAGS_TO_REGAIN_TRUST
            weight = _weight(load.weight_name(array), array, dtype, position)
            found[-1][array.role] = weight._replace(file=file)
            position += round_up(weight.size, _WORD_BYTES)
            if position > source.size:
                _check_download(source, max(_least_size(loads), 0 if tags_needed else position))
                return None
    if position < source.size:
        _check_download(source, position)
        return None
    return found


def _tag_at(source: Source, position: int) -> str | None:
    """Return the dtype that a tag gives, or None for a codebook.

    A tag beyond the end of the file counts as INT8, the smallest type.
    """
    if position + _WORD_BYTES > source.size:
        return "INT8"
    return _DTYPES_BY_TAG.get(int.from_bytes(source.read(position, _WORD_BYTES), "little"))


def _weight(name: str, array: Array, dtype: str | None, offset: int) -> Weight:
    *outer, columns = shape = array.shape
    if dtype is None:
        size = _CODEBOOK_BYTES + math.prod(shape)
        return Weight(Tensor(name=name, dtype="UINT8", shape=shape), size, None)
    if array.packed_bits:
        dtype, shape = "UINT8", [*outer, ceil_div(columns * array.packed_bits, 8)]
    tensor = Tensor(name=name, dtype=dtype, shape=shape)
    return Weight(tensor, dense_bytes(dtype, shape) or 0, offset)


def _least_size(loads: Sequence[Load]) -> int:
    """Return the bytes that the arrays would take if every tagged one were INT8."""
    arrays = (array for load in loads for array in load.arrays)
    return sum(_weight("", a, "INT8" if a.is_tagged else "FLOAT32", 0).size for a in arrays)


def _check_download(source: Source, least_size: int) -> None:
    """Raise if a file that could not be walked is too short, or is what a failed download left."""
    with in_file(source.name):
        text.refuse_failed_download(source.head(HEAD_BYTES))
        if source.size < least_size:
            raise TruncatedFileError(source.size, least_size, at_least=True)


def quant_from(
    source: Source, multipliers: Weight, shape: Sequence[int] = (1,), axis: int = 0
) -> Quant:
    """Return the quantization of an INT8 tensor of this shape, with its scales if they are sane."""
    count = multipliers.size // _WORD_BYTES
    if multipliers.offset is None or max(count, shape[axis]) > MAX_INLINE_SCALES:
        return Quant(dtype="INT8")
    stored = struct.unpack(f"<{count}f", source.read(multipliers.offset, multipliers.size))
    scales = finite_or_none([1 / each if each else 0.0 for each in stored])  # as ncnn takes a zero
    if scales is None:
        return Quant(dtype="INT8")
    if count == 1:
        return Quant(dtype="INT8", scale=scales, zero_point=[0])
    if len(multipliers.tensor.shape or ()) > 1:
        # A recurrent layer has one for each row of each direction.
        last = len(shape) - 1
        return Quant(dtype="INT8", scale=scales, zero_point=[0], axis=last, block_size=shape[last])
    scales = [scale for scale in scales for _ in range(shape[axis] // count)]  # one for each group
    return Quant(dtype="INT8", scale=scales, zero_point=[0] * len(scales), axis=axis)
