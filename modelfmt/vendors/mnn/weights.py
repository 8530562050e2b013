"""The arrays in an operator's parameter, and where they lie: in the file, or in its data file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_INT64
from modelfmt.model.contents import Weight
from modelfmt.model.dtypes import BITS
from modelfmt.model.names import data_file_name
from modelfmt.model.tensor import Tensor, dense_bytes
from modelfmt.vendors.mnn import schema
from modelfmt.vendors.mnn.graph import Operator, dims
from modelfmt.vendors.mnn.schema import (
    Attribute,
    Blob,
    Coding,
    Common,
    Convolution,
    Int8Parameters,
    LayerNorm,
    Loop,
    Op,
    OpType,
    Rope,
    Tag,
    TfConvolution,
)
from modelfmt.wire.flatbuffer import RawTable

OWN = ""
"""The role of a constant's one array, which goes by the name of its tensor."""

# Parameters whose weights are vectors of floats: each one's slot, in the order of a data file.
_FLOAT_VECTORS = {
    Tag.BATCH_NORM: {"slope": 1, "mean": 2, "variance": 3, "bias": 4, "a": 5, "b": 6},
    Tag.CONVOLUTION_3D: {"weight": 1, "bias": 2},
    Tag.GROUP_NORM: {"gamma": 2, "beta": 3},
    Tag.INNER_PRODUCT: {"weight": 3, "bias": 4},
    Tag.LAYER_NORM: {"gamma": LayerNorm.GAMMA, "beta": LayerNorm.BETA},
    Tag.MATMUL: {"weight": 3, "bias": 4},
    Tag.NORMALIZE: {"scale": 3},
    Tag.PRELU: {"slope": 1},
    Tag.SCALE: {"scale": 1, "bias": 2},
}
_EXTERNAL_SLOTS = {
    Tag.CONVOLUTION_3D: 3,
    Tag.GROUP_NORM: 6,
    Tag.LAYER_NORM: LayerNorm.EXTERNAL,
    Tag.SCALE: 3,
}
_INNER_PRODUCT_CODING, _QUANTIZED_BIAS = 7, 0
_CODE_WIDTHS = range(1, 9)
_GRU_PARTS = ("gate_weight", "gate_bias", "candidate_weight", "candidate_bias", "recurrent_bias")
# Parameters whose weights are blobs: the first one's slot, and their roles.
_BLOBS = {
    Tag.LSTM: (3, ["input_weight", "hidden_weight", "bias", "input_weight_codes", "input_alpha"]),
    Tag.PROPOSAL: (6, ["ratios", "scales", "anchors"]),
    Tag.SPACE_BATCH: (0, ["block_shape", "padding"]),
    Tag.RNN: (4, [f"{way}_{part}" for way in ("forward", "backward") for part in _GRU_PARTS]),
}
_BLOB_VECTORS = {Blob.FLOATS: 4, Blob.INT32S: 4, Blob.INT64S: 8, Blob.INT8S: 1, Blob.UINT8S: 1}
_ATTRIBUTE_SLOTS = {Tag.PLUGIN: 1, Tag.EXTRA: 3}
_PROJECTIONS = (Tag.FUSED_LINEAR, Tag.INDEXED_LINEAR)
_DEPTHWISE = (OpType.DEPTHWISE, OpType.DEPTHWISE_INT8, OpType.DEPTHWISE_DECONVOLUTION)


class _Place(NamedTuple):
    offset: int
    size: int
    file: str | None = None


def parts_of(op: Operator) -> Iterator[Operator]:
    """The parameters inside an operator's own, each as an operator named `<operator>.<part>`."""
    for name, tag, parameter in _inner_parameters(op):
        if parameter:
            yield Operator(f"{op.name}.{name}", op.type, tag, parameter, (), (), op.table)


def weights_of(op: Operator, default_file: str, file_sizes: dict[str, int]) -> dict[str, Weight]:
    """An operator's weights, each named by its role. It may name a data file of its own.

    `file_sizes` is raised to the bytes that the operator needs of that file.
    """
    if op.parameter is None:
        return {}
    found = _Arrays(op, op.parameter, default_file, file_sizes).all()
    return {weight.tensor.name: weight for weight in found if weight}


def coding_of(op: Operator) -> RawTable | None:
    """How the operator's weights are stored in fewer bits, if they are."""
    slot = {Tag.CONVOLUTION: Convolution.CODING, Tag.INNER_PRODUCT: _INNER_PRODUCT_CODING}
    return op.parameter.table(slot[op.tag]) if op.parameter and op.tag in slot else None


def is_stripped(op: Operator) -> bool:
    """Models for benchmarks leave their filters out, and the runtime makes some up."""
    holds_filter = "weight" in op.weights or "index" in op.weights  # a sparse one has an index
    return op.tag == Tag.CONVOLUTION and len(op.inputs) == 1 and not holds_filter


def is_unknown(op: Operator) -> bool:
    """Whether the operator's parameter is one in which we cannot find the weights."""
    return op.tag > Tag.NEWEST or (op.tag in _PROJECTIONS and not any(parts_of(op)))


def plugin_path(op: Operator) -> str | None:
    """The program for an NPU that a plugin loads, from a folder that the application chooses."""
    attribute = _attributes(op).get("path") if op.tag == Tag.PLUGIN else None
    return attribute.text(Attribute.TEXT) if attribute else None


def _attributes(op: Operator) -> dict[str, RawTable]:
    """Those of a custom operator, by their keys."""
    if op.parameter is None or op.tag not in _ATTRIBUTE_SLOTS:
        return {}
    return {a.text(Attribute.KEY) or "": a for a in op.parameter.tables(_ATTRIBUTE_SLOTS[op.tag])}


def _inner_parameters(op: Operator) -> Iterator[tuple[str, int, RawTable | None]]:
    """The name, the tag and the table of each."""
    if (parameter := op.parameter) is None:
        return
    if op.tag in _PROJECTIONS:
        yield from _projections(parameter)
    elif op.tag == Tag.ROPE:
        yield "query_norm", Tag.LAYER_NORM, parameter.table(Rope.QUERY_NORM)
        yield "key_norm", Tag.LAYER_NORM, parameter.table(Rope.KEY_NORM)
    elif op.tag == Tag.LOOP:
        commands = [*parameter.tables(Loop.FIRST_COMMANDS), *parameter.tables(Loop.COMMANDS)]
        for index, command in enumerate(commands):
            if inner := command.table(Loop.OP):
                yield str(index), inner.integer(Op.TAG, "B"), inner.table(Op.PARAMETER)
    for key, attribute in _attributes(op).items():
        yield key, Tag.BLOB, attribute.table(Attribute.TENSOR)


def _projections(parameter: RawTable) -> Iterator[tuple[str, int, RawTable]]:
    """FusedLinear and IndexedLinear hold a list of convolutions, and perhaps a layer norm.

    Both are newer than MNN 3.6, whose schema we follow. So each field is known by what it holds
    and not by its slot: convolutions that state their input channels, or a norm over as many.
    """
    offsets = [slot for slot in parameter.slots() if parameter.integer(slot, "B") % 4 == 0]
    for slot in offsets:
        with suppress(DamagedFileError):  # the field is something else
            convolutions = list(parameter.tables(slot))
            commons = [table.required(Convolution.COMMON) for table in convolutions]
            channels = min((c.integer(Common.INPUT_CHANNELS, "i") for c in commons), default=0)
            if channels > 0:
                offsets.remove(slot)
                break
    else:
        return
    for index, convolution in enumerate(convolutions):
        yield str(index), Tag.CONVOLUTION, convolution
    for slot in offsets:
        with suppress(DamagedFileError):
            norm = parameter.required(slot)
            gamma = _inside(norm, LayerNorm.GAMMA, 4)
            sizes = (gamma.size,) if gamma else norm.numbers(LayerNorm.EXTERNAL, "q")[1:2]
            if sizes == (4 * channels,):
                yield "norm", Tag.LAYER_NORM, norm


class _Arrays:
    def __init__(
        self, op: Operator, parameter: RawTable, default_file: str, file_sizes: dict[str, int]
    ) -> None:
        self._op = op
        self._parameter = parameter
        self._default_file = default_file
        self._file_sizes = file_sizes

    def all(self) -> Iterator[Weight | None]:
        tag, parameter = self._op.tag, self._parameter
        if tag == Tag.BLOB:
            yield self._blob(OWN, parameter)
        elif tag == Tag.CONVOLUTION:
            yield from self._convolution()
        elif tag == Tag.TF_CONVOLUTION:
            yield _vector("weight", "UINT8", _inside(parameter, TfConvolution.WEIGHT, 1))
            yield _vector("bias", "INT32", _inside(parameter, TfConvolution.BIAS, 4))
        elif tag == Tag.QUANTIZED_BIAS:
            yield _vector("bias", "INT32", _inside(parameter, _QUANTIZED_BIAS, 4))
        elif tag in _BLOBS:
            first, roles = _BLOBS[tag]
            for slot, role in enumerate(roles, first):
                if blob := parameter.table(slot):
                    yield self._blob(role, blob)
        elif tag in _FLOAT_VECTORS:
            outside = self._outside(parameter, _EXTERNAL_SLOTS.get(tag))
            for role, slot in _FLOAT_VECTORS[tag].items():
                yield _vector(role, "FLOAT32", next(outside, None) or _inside(parameter, slot, 4))
            if coding := coding_of(self._op):
                yield from self._coded(coding, outside)

    def _blob(self, role: str, blob: RawTable) -> Weight | None:
        inside = (_inside(blob, slot, width) for slot, width in _BLOB_VECTORS.items())
        place = next(self._outside(blob, Blob.EXTERNAL), None) or next(filter(None, inside), None)
        if place is None:
            return None
        dtype, shape = schema.dtype_name(blob.integer(Blob.DTYPE, "i", 1)), dims(blob, Blob.DIMS)
        if dtype in ("INT64", "BOOL") and place.size == dense_bytes("INT32", shape):
            dtype = "INT32"  # which is what the runtime computes them in
        return _weight(role, dtype, shape, place)

    def _convolution(self) -> Iterator[Weight | None]:
        parameter = self._parameter
        outside = self._outside(parameter, Convolution.EXTERNAL)
        if coding := coding_of(self._op):
            yield from self._coded(coding, outside)
        else:
            place = next(outside, None) or _inside(parameter, Convolution.WEIGHT, 4)
            yield self._filter("FLOAT32", place)
        bias = next(outside, None) or _inside(parameter, Convolution.BIAS, 4)
        yield _vector("bias", "FLOAT32", bias)
        if coding:
            index = next(outside, None) or _inside(coding, Coding.INDEX, 4)
            yield _vector("index", "UINT32", index)
            yield self._filter("FLOAT32", _inside(parameter, Convolution.WEIGHT, 4))
        if int8 := parameter.table(Convolution.INT8_PARAMETERS):
            yield self._filter("INT8", _inside(int8, Int8Parameters.WEIGHT, 1))
            yield _vector("int32_bias", "INT32", _inside(int8, Int8Parameters.BIAS, 4))
            yield _vector("multiplier", "FLOAT32", _inside(int8, Int8Parameters.MULTIPLIER, 4))

    def _coded(self, coding: RawTable, outside: Iterator[_Place | None]) -> Iterator[Weight | None]:
        codes = next(outside, None) or _inside(coding, Coding.BUFFER, 1)
        kind = coding.integer(Coding.KIND, "i")
        if kind in (Coding.PLAIN_FLOAT16, Coding.PLAIN_INT8):
            yield self._filter("FLOAT16" if kind == Coding.PLAIN_FLOAT16 else "INT8", codes)
        elif codes:
            shape = self._filter_shape(None)
            bits = _code_bits(coding, codes.size, shape)
            tensor = Tensor(name="weight", dtype=f"INT{bits}", shape=shape)
            yield Weight(tensor, codes.size, None, codes.file)
        if coding.integer(Coding.ALPHA_IS_HALF, "B"):
            dtype, inside = "FLOAT16", _inside(coding, Coding.HALF_ALPHA, 2)
        else:
            dtype, inside = "FLOAT32", _inside(coding, Coding.ALPHA, 4)
        yield _vector("alpha", dtype, next(outside, None) or inside)

    def _filter(self, dtype: str, place: _Place | None) -> Weight | None:
        if place is None:
            return None
        count = place.size * 8 // BITS[dtype]
        return _weight("weight", dtype, self._filter_shape(count) or [count], place)

    def _filter_shape(self, count: int | None) -> Sequence[int] | None:
        """As ONNX has it. The input channels are often not stated, but follow from the count."""
        is_convolution = self._op.tag == Tag.CONVOLUTION
        common = self._parameter.table(Convolution.COMMON) if is_convolution else None
        if common is None:
            return None
        kernel = [common.integer(slot, "i", 1) for slot in (Common.KERNEL_Y, Common.KERNEL_X)]
        outputs = common.integer(Common.OUTPUT_CHANNELS, "i")
        groups = common.integer(Common.GROUPS, "i", 1)
        if min(outputs, groups, *kernel) < 1:
            return None
        if count is not None:
            inputs, rest = divmod(count, outputs * math.prod(kernel))
        elif self._op.type in _DEPTHWISE:
            inputs, rest = 1, 0
        else:
            inputs, rest = common.integer(Common.INPUT_CHANNELS, "i"), groups - 1
        if rest or inputs < 1:
            return None
        if self._op.type == OpType.DECONVOLUTION:
            return None if outputs % groups else [inputs * groups, outputs // groups, *kernel]
        return [outputs, inputs, *kernel]

    def _outside(self, table: RawTable, slot: int | None) -> Iterator[_Place | None]:
        """Arrays that follow each other in the data file: an offset is stored, then their sizes."""
        numbers = () if slot is None else table.numbers(slot, "q")
        if len(numbers) < 2:
            return
        if min(numbers) < 0 or sum(numbers) > MAX_INT64:
            raise DamagedFileError(f"it refers to external data at {list(numbers[:8])}")
        file = data_file_name(self._op.table.text(Op.DATA_FILE) or self._default_file)
        offset = numbers[0]
        if any(numbers[1:]):
            self._file_sizes[file] = max(self._file_sizes.get(file, 0), sum(numbers))
        for size in numbers[1:]:
            yield _Place(offset, size, file) if size else None
            offset += size


def _code_bits(coding: RawTable, size: int, shape: Sequence[int] | None) -> int:
    """New files state it. In older ones it shows in the codes' size, or in the lowest code."""
    if (stated := coding.integer(Coding.BITS, "i")) in _CODE_WIDTHS:
        return stated
    # The rank, two dimensions and a count come before a table of all values, and then the codes.
    header = 10 if coding.integer(Coding.HAS_WIDE_SHAPE, "B") else 6
    for bits in _CODE_WIDTHS:
        if shape and size == header + 2**bits + (math.prod(shape) * bits + 7) // 8:
            return bits
    lowest = coding.integer(Coding.MINIMUM, "i")
    # Of a table that holds only the values in use, all that is known is that they are int8.
    return max((-lowest - 1).bit_length() + 1, 2) if -128 <= lowest < 0 else 8


def _inside(table: RawTable, slot: int, width: int) -> _Place | None:
    extent = table.extent(slot, width)
    return _Place(*extent) if extent and extent.size else None


def _vector(role: str, dtype: str, place: _Place | None) -> Weight | None:
    return _weight(role, dtype, [place.size * 8 // BITS[dtype]], place) if place else None


def _weight(role: str, dtype: str | None, shape: Sequence[int], place: _Place) -> Weight:
    """Bytes that do not fit the shape, as with NC4HW4's padding, are not plain."""
    offset = place.offset if dense_bytes(dtype, shape) == place.size else None
    return Weight(Tensor(name=role, dtype=dtype, shape=shape), place.size, offset, place.file)
