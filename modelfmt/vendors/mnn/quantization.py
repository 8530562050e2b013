"""MNN's quantization. New files describe each tensor; old ones keep scales in int8 operators."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from modelfmt.limits import MAX_INLINE_SCALES
from modelfmt.model import dtypes
from modelfmt.model.contents import Weight
from modelfmt.model.quant import Quant, finite_or_none
from modelfmt.vendors.mnn import schema
from modelfmt.vendors.mnn.graph import Graph, Operator, Value
from modelfmt.vendors.mnn.schema import (
    Coding,
    Convolution,
    Description,
    EltwiseInt8,
    Int8Parameters,
    OpType,
    Tag,
    TfConvolution,
)
from modelfmt.vendors.mnn.weights import coding_of
from modelfmt.wire.flatbuffer import FlatBuffer, RawTable
from modelfmt.wire.source import Extent

OFFSET_SCHEME = "mnn_offset"
"""`real = q * scale + offset`, with one of each for every equal run of the elements."""
MULTIPLIER_SCHEME = "mnn_multiplier"
"""Only `input scale * weight scale / output scale` is stored, for each output channel."""

_CHANNELS = 1


def tensor_quants(graph: Graph) -> dict[Value, Quant]:
    quants = {
        v: quant for v in graph.values if v.quantization and (quant := _described(v.quantization))
    }
    for op in graph.operators:
        for values, quant in _operands(op):
            # An operator may know that its result is int8, and only the next one by what scale.
            if values and quant and not (values[0] in quants and quants[values[0]].scale):
                quants[values[0]] = quant
    return quants


def weight_quants(op: Operator, buffer: FlatBuffer) -> Iterator[tuple[Weight, Quant]]:
    weight, parameter = op.weights.get("weight"), op.parameter
    if weight is None or parameter is None or dtypes.is_float(weight.tensor.dtype):
        return
    if op.tag == Tag.TF_CONVOLUTION:
        for role, slot in (
            ("weight", TfConvolution.WEIGHT_QUANT),
            ("bias", TfConvolution.BIAS_QUANT),
        ):
            held = op.weights.get(role)
            if held and (quant := _tf(parameter, slot, held.tensor.dtype)):
                yield held, quant
    elif (coding := coding_of(op)) and (alpha := op.weights.get("alpha")):
        yield weight, _coded(op, coding, weight, alpha, buffer)
    elif multiplier := op.weights.get("multiplier"):
        parameters = {"multiplier_from": multiplier.tensor.name}
        yield weight, Quant(dtype="INT8", scheme=MULTIPLIER_SCHEME, parameters=parameters)


def _described(table: RawTable) -> Quant | None:
    dtype = schema.dtype_name(table.integer(Description.DTYPE, "i"))
    scale, zero = (table.scalar(slot, "f", 0.0) for slot in (Description.SCALE, Description.ZERO))
    return _affine([scale], [zero], dtype if dtypes.is_integer(dtype) else "INT8")


def _operands(op: Operator) -> Iterator[tuple[Sequence[Value], Quant | None]]:
    """What an operator says about the first of some of its inputs or outputs."""
    parameter = op.parameter
    if parameter is None:
        return
    if op.tag == Tag.INT8_PARAMETERS and op.type == OpType.FLOAT_TO_INT8:
        yield op.outputs, _by_channel(parameter, inverse=True)
    elif op.tag == Tag.INT8_PARAMETERS and op.type == OpType.INT8_TO_FLOAT:
        yield op.inputs, _by_channel(parameter)
    elif op.tag == Tag.ELTWISE_INT8:
        for index, slot in enumerate(EltwiseInt8.INPUTS):
            yield op.inputs[index : index + 1], _by_channel(parameter.table(slot))
        yield op.outputs, _by_channel(parameter.table(EltwiseInt8.OUTPUT), inverse=True)
    elif op.tag == Tag.TF_CONVOLUTION:
        yield op.inputs, _tf(parameter, TfConvolution.INPUT_QUANT, "UINT8")
        yield op.outputs, _tf(parameter, TfConvolution.OUTPUT_QUANT, "UINT8")
    elif op.tag == Tag.CONVOLUTION and (int8 := parameter.table(Convolution.INT8_PARAMETERS)):
        coding = coding_of(op)
        for values, scale_slot, zero_slot in (
            (op.inputs, Coding.INPUT_SCALE, Int8Parameters.ZERO_POINT),
            (op.outputs, Coding.OUTPUT_SCALE, Int8Parameters.OUTPUT_ZERO_POINT),
        ):
            zero = [int8.integer(zero_slot, "b")]
            if coding:
                yield values, _affine([coding.scalar(scale_slot, "f", 0.0)], zero)
            elif op.type in (OpType.CONV_INT8, OpType.DEPTHWISE_INT8):
                yield values, Quant(dtype="INT8", zero_point=zero)


def _by_channel(table: RawTable | None, *, inverse: bool = False) -> Quant | None:
    """`inverse` where the file stores what a real number is multiplied by."""
    if table is None:
        return None
    scales = table.numbers(Int8Parameters.TENSOR_SCALE, "f")
    if inverse:  # a channel that was always zero has the factor 0
        scales = tuple(1 / scale if scale else 0.0 for scale in scales)
    zeros = table.numbers(Int8Parameters.FLOAT_ZEROS, "f")
    return _affine(scales, zeros or [table.integer(Int8Parameters.ZERO_POINT, "b")])


def _tf(parameter: RawTable, slot: int, dtype: str | None) -> Quant | None:
    table = parameter.table(slot)
    if table is None:
        return None
    scale = table.scalar(TfConvolution.SCALE, "f", 0.0)
    return _affine([scale], [table.integer(TfConvolution.ZERO_POINT, "i")], dtype)


def _affine(
    scales: Sequence[float], zeros: Sequence[float], dtype: str | None = "INT8"
) -> Quant | None:
    """An activation's parameters; None where they were never set. MNN's zero points are floats."""
    if not any(scales):
        return None
    if len(set(scales)) == len(set(zeros)) == 1:  # old files repeat one scale for each channel
        scales, zeros = scales[:1], zeros[:1]
    axis = _CHANNELS if len(scales) > 1 else None
    usable = len(zeros) in (1, len(scales)) and all(abs(zero) < 1 << 32 for zero in zeros)
    if not usable or len(scales) > MAX_INLINE_SCALES or not finite_or_none(scales):
        return Quant(dtype=dtype, axis=axis)
    if all(zero == int(zero) for zero in zeros):
        return Quant(dtype=dtype, scale=scales, zero_point=list(map(int, zeros)), axis=axis)
    offsets = [-zeros[index % len(zeros)] * scale for index, scale in enumerate(scales)]
    parameters = {"offset": offsets}
    return Quant(dtype=dtype, scale=scales, axis=axis, scheme=OFFSET_SCHEME, parameters=parameters)


def _coded(
    op: Operator, coding: RawTable, weight: Weight, alpha: Weight, buffer: FlatBuffer
) -> Quant:
    """`alpha` has a scale for each run of the weights, or a pair: lowest value and scale."""
    lowest = coding.integer(Coding.MINIMUM, "i")
    factor = coding.scalar(Coding.FACTOR, "f", 0.0)
    is_earliest = coding.integer(Coding.KIND, "i") == Coding.PLAIN_INT8 and not (lowest or factor)
    if is_earliest or coding.integer(Coding.RUNS_IN_INT8, "B"):
        factor = 1.0
    paired = is_earliest or coding.integer(Coding.PAIRS, "i") != 0
    runs = math.prod(alpha.tensor.shape or ()) // (2 if paired else 1)
    values = finite_or_none([value * factor for value in _listed(alpha, runs, buffer)])
    grid = _grid(op, weight, runs)
    fields: dict[str, Any] = {"dtype": weight.tensor.dtype, **(grid or {})}
    if not paired and grid is not None and (values or factor == 1):
        scale_from = None if values else alpha.tensor.name
        return Quant(**fields, scale=values, zero_point=[0], scale_from=scale_from)
    # The code that a pair's first value stands for. A positive one marks that as code 0.
    origin = min(lowest or -128, 0)
    if values is None:
        parameters = {"runs": runs, "paired": paired, "origin": origin if paired else None}
        parameters["factor"] = factor if factor != 1 and math.isfinite(factor) else None
        return Quant(
            **fields, scale_from=alpha.tensor.name, scheme=OFFSET_SCHEME, parameters=parameters
        )
    scales, offsets = values, [0.0]
    if paired:
        scales = values[1::2]
        offsets = [
            value - origin * scale for value, scale in zip(values[::2], scales, strict=False)
        ]
    return Quant(**fields, scale=scales, scheme=OFFSET_SCHEME, parameters={"offset": offsets})


def _listed(alpha: Weight, runs: int, buffer: FlatBuffer) -> Sequence[float]:
    if alpha.file or alpha.offset is None or not 0 < runs <= MAX_INLINE_SCALES:
        return ()
    layout = "<e" if alpha.tensor.dtype == "FLOAT16" else "<f"
    data = buffer.read(Extent(alpha.offset, alpha.size))
    return [value for (value,) in struct.iter_unpack(layout, data)]


def _grid(op: Operator, weight: Weight, runs: int) -> dict[str, int] | None:
    """The axis and the blocks that so many equal runs of a filter amount to, if there are such."""
    shape = weight.tensor.shape
    if runs == 1:
        return {}
    if shape is None or len(shape) != 4 or op.type == OpType.DECONVOLUTION:
        return None
    blocks, rest = divmod(runs, shape[0])
    if rest or blocks == 0:
        return None
    if blocks == 1:
        return {"axis": 0}
    is_matrix = tuple(shape[2:]) == (1, 1) and shape[1] % blocks == 0
    return {"axis": 1, "block_size": shape[1] // blocks} if is_matrix else None
