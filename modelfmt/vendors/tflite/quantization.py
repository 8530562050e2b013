"""A tensor's quantization: scales of its own, or other tensors that hold them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from modelfmt.limits import MAX_INLINE_SCALES
from modelfmt.model.contents import Weight
from modelfmt.model.quant import Quant, finite_or_none
from modelfmt.model.tensor import Tensor
from modelfmt.vendors.tflite import schema
from modelfmt.wire.flatbuffer import RawTable, checked_index

_AXIS_REPAIRED = (
    "some tensors of rank 1 state a quantization axis that they do not have, so axis 0 is assumed; "
    "LiteRT refuses this file"
)


def read_quant(
    table: RawTable, name: str, dtype: str, rank: int, names: Sequence[str], warnings: list[str]
) -> Quant | None:
    """`names` are those of the subgraph's tensors, some of which may hold the scales.

    What has to be repaired is added to `warnings`.
    """
    tag = table.integer(schema.Quantization.DETAILS_TAG, "B")
    if tag and (details := table.table(schema.Quantization.DETAILS)):
        return _detailed_quant(tag, details, dtype, rank, names)
    scales = table.extent(schema.Quantization.SCALE, 4)
    if scales is None or scales.size == 0:
        return None
    axis = table.integer(schema.Quantization.AXIS, "i")
    if axis and rank == 1:  # old converters gave a bias the axis of its filter
        axis = 0
        warnings.append(_AXIS_REPAIRED)
    held_in = (weight.tensor.name for weight in long_vectors(table, name))
    scale_from, zero_point_from = next(held_in, None), next(held_in, None)
    zero_points = () if zero_point_from else table.numbers(schema.Quantization.ZERO_POINT, "q")
    scale = None if scale_from else finite_or_none(table.numbers(schema.Quantization.SCALE, "f"))
    if not (scale or scale_from):
        warnings.append("scales that are not finite numbers are reported as unknown")
    return Quant(
        dtype=dtype,
        scale=scale,
        zero_point=zero_points or None,
        axis=axis if scales.size > 4 else None,
        scale_from=scale_from,
        zero_point_from=zero_point_from,
    )


def long_vectors(table: RawTable, name: str) -> Iterator[Weight]:
    """Scales, then zero points, that are too many for a report. They lie in the file as arrays."""
    for suffix, slot, dtype, width in (
        ("scale", schema.Quantization.SCALE, "FLOAT32", 4),
        ("zero_point", schema.Quantization.ZERO_POINT, "INT64", 8),
    ):
        extent = table.extent(slot, width)
        if extent is None or extent.size // width <= MAX_INLINE_SCALES:
            return
        tensor = Tensor(name=f"{name}#{suffix}", dtype=dtype, shape=[extent.size // width])
        yield Weight(tensor, extent.size, extent.offset)


def _detailed_quant(
    tag: int, details: RawTable, dtype: str, rank: int, names: Sequence[str]
) -> Quant:
    if tag not in (schema.Details.BLOCKWISE, schema.Details.MULTI_AXIS):
        return Quant(dtype=dtype, scheme="tflite_custom")
    scales = details.integer(schema.Details.SCALES, "i")
    zero_points = details.integer(schema.Details.ZERO_POINTS, "i")
    block_size = details.integer(schema.Details.BLOCK_SIZE, "i")
    dimensions = details.numbers(schema.Details.DIMENSIONS, "i")
    along_last_axis = tag == schema.Details.BLOCKWISE and not dimensions
    scheme, key = (
        ("tflite_blockwise", "block_shape")
        if tag == schema.Details.BLOCKWISE
        else ("tflite_multi_axis", "quantized_dimensions")
    )
    return Quant(
        dtype=dtype,
        scale_from=names[checked_index(scales, len(names))],
        zero_point=[0] if zero_points < 0 else None,
        zero_point_from=None if zero_points < 0 else names[checked_index(zero_points, len(names))],
        axis=rank - 1 if along_last_axis else None,
        block_size=block_size if along_last_axis else None,
        scheme=None if along_last_axis else scheme,
        parameters={} if along_last_axis else {"block_size": block_size, key: dimensions},
    )
