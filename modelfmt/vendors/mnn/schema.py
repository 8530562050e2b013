"""The tables of MNN, with the fields that we read.

They follow `schema/default/*.fbs` of github.com/alibaba/MNN, as release 3.6.1 reads and writes
them. Each class has its upstream name. The arrays of weights are named by their roles.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

from modelfmt.wire import flatbuffer as fb

T = TypeVar("T")

_DTYPES = {
    1: "FLOAT32", 2: "FLOAT64", 3: "INT32", 4: "UINT8", 5: "INT16", 6: "INT8", 7: "STRING",
    8: "COMPLEX64", 9: "INT64", 10: "BOOL", 11: "INT8", 12: "UINT8", 13: "INT32", 14: "BFLOAT16",
    15: "INT16", 16: "UINT16", 17: "UINT16", 18: "COMPLEX128", 19: "FLOAT16",
}  # fmt: skip
FORMATS = {0: "FMT_NCHW", 1: "FMT_NHWC", 2: "FMT_NC4HW4", 3: "FMT_NHWC4"}
FRAMEWORKS = {0: "caffe", 1: "tensorflow", 2: "tflite", 3: "onnx", 4: "torch"}
USAGES = {0: "INFERENCE", 1: "TRAIN", 2: "INFERENCE_STATIC"}
FORWARD_TYPES = dict(
    enumerate(("CPU", "METAL", "CUDA", "OPENCL", "AUTO", "NNAPI", "OPENGLES", "VULKAN"))
)
_DT_FLOAT, _NC4HW4 = 1, 2

# The enum OpType, as runs of consecutive values.
_OP_TYPE_RUNS = {
    0: """AbsVal QuantizedAdd ArgMax AsString InstanceNorm BatchToSpaceND Copy BinaryOp Bnll
        Cast Concat Const Convolution ConvolutionDepthwise Crop CropAndResize ImageProcess
        Deconvolution DeconvolutionDepthwise Dequantize DetectionOutput Dropout Eltwise ELU
        Unique Exp ExpandDims Fill Flatten Im2Col Gather GatherV2 Im2Seq InnerProduct Input
        Interp Log LRN LSTM MatMul MoE NonMaxSuppression NonMaxSuppressionV2 Normalize Pack
        Padding Permute Pooling Power PReLU PriorBox Proposal QuantizedAvgPool
        QuantizedBiasAdd QuantizedConcat QuantizedDepthwiseConv2D QuantizedLogistic
        RasterAndInterpolate QuantizedMaxPool Texture RasterDiff QuantizedReshape
        QuantizedSoftmax QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin Reduction ReLU ReLU6
        RequantizationRange Requantize Reshape Resize RNN ROIPooling Scale Selu Seq2Out Shape
        Sigmoid Size Slice SliceTf Softmax SpaceToBatchND SpatialProduct Col2Im Segment
        Squeeze StridedSlice CastLike StringSplit StringToNumber TanH TfQuantizedConv2D
        Threshold Tile TopKV2 Transpose UnaryOp Unpack Where Moments RNNSequenceGRU
        BatchMatMul Unsqueeze CosineSimilarity DepthToSpace SpaceToDepth ReverseSequence
        Pooling3D Convolution3D MatrixBandPart GatherND DetectionPostProcess UnravelIndex
        ScatterNd OneHot BroadcastTo Dilation2D Interp3D""",
    128: """Raster ConvertTensor ArgMin LinSpace RandomUniform TensorArray TensorArraySize
        TensorArrayRead TensorArrayWrite TensorArrayGather TensorArrayScatter TensorArraySplit
        TensorArrayConcat LSTMBlockCell Reverse ROIAlign RandomNormal TensorArrayInsert
        TensorArrayErase EyeLike CumSum Det CumProd ScatterElements GatherElements Svd
        Histogram DynamicQuant Stft""",
    256: """Plugin Select ZerosLike Broastcast SetDiff1D ReluGrad Identity PoolGrad SoftmaxGrad
        Conv2DBackPropFilter TrainableParam BatchNorm ConvTranspose3D ZeroGrad""",
    299: "Attention FmhaV2 Fmhca SeqLen2Spatial SplitGeLU GroupNorm LinearAttention RoPE",
    512: "Extra ConvInt8 Int8ToFloat DepthwiseConvInt8",
    517: "FloatToInt8 EltwiseInt8",
    600: "While If",
    603: "LayerNorm GridSample",
}
OP_TYPES = {
    code: name
    for first, names in _OP_TYPE_RUNS.items()
    for code, name in enumerate(names.split(), first)
}


def dtype_name(code: int) -> str | None:
    return _DTYPES.get(code, f"MNN_{code}") if code else None


def _group(declare: Callable[[int], fb.Field[T]], **slots: int) -> fb.Field[dict[str, T]]:
    """Declare several fields of one type, which are read together as a dictionary."""
    fields = {name: declare(slot) for name, slot in slots.items()}
    group = property(lambda table: {name: field.fget(table) for name, field in fields.items()})
    return cast("fb.Field[dict[str, T]]", group)


_floats = partial(fb.lazy_vector, item_type=fb.f32)


class Blob(fb.Table):
    dims = fb.lazy_vector(0, fb.i32)
    data_format = fb.u8(1)
    data_type = fb.i32(2, default=_DT_FLOAT)
    uint8s = fb.lazy_vector(3, fb.u8)
    int8s = fb.lazy_vector(4, fb.i8)
    int32s = fb.lazy_vector(5, fb.i32)
    int64s = fb.lazy_vector(6, fb.i64)
    float32s = _floats(7)
    external = fb.vector(9, fb.i64)


_blob = partial(fb.table, table_type=Blob)


class Attribute(fb.Table):
    text = fb.string(0)
    key = fb.string(3)
    tensor = _blob(6)


class Input(fb.Table):
    dims = fb.lazy_vector(0, fb.i32)
    data_type = fb.i32(1, default=_DT_FLOAT)
    data_format = fb.u8(2, default=_NC4HW4)


class Convolution2DCommon(fb.Table):
    kernel_x = fb.i32(2, default=1)
    kernel_y = fb.i32(3, default=1)
    group = fb.i32(9, default=1)
    output_count = fb.i32(10)
    input_count = fb.i32(11)


class IDSTQuan(fb.Table):
    """Weights that are stored in fewer bits, as codes with scales."""

    PLAIN_FLOAT16, PLAIN_INT8 = 3, 4  # any other `type` packs indices into a table of values

    buffer = fb.lazy_vector(0, fb.u8)
    alpha = _floats(1)
    type = fb.i32(2)
    quant_scale = fb.f32(4)
    scale_in = fb.f32(5)
    scale_out = fb.f32(6)
    bits = fb.i32(7)
    lowest_code = fb.i32(8)
    read_type = fb.i32(9)
    has_scale_int = fb.boolean(10)
    shape_int32 = fb.boolean(11)
    index = fb.lazy_vector(13, fb.u32)
    half_alpha = fb.lazy_vector(14, fb.u16)
    is_alpha_half = fb.boolean(15)


class QuantizedFloatParam(fb.Table):
    """The parameters of an operator that computes in int8."""

    weight = fb.lazy_vector(0, fb.i8)
    bias = fb.lazy_vector(1, fb.i32)
    scale = _floats(2)
    tensor_scale = fb.vector(3, fb.f32)
    zero_point = fb.i8(6)
    output_zero_point = fb.i8(7)
    float_zeros = fb.vector(12, fb.f32)


class Convolution2D(fb.Table):
    common = fb.table(0, Convolution2DCommon)
    weight = _floats(1)
    bias = _floats(2)
    coding = fb.table(3, IDSTQuan)
    symmetric_quan = fb.table(4, QuantizedFloatParam)
    external = fb.vector(6, fb.i64)


class EltwiseInt8(fb.Table):
    inputs = _group(lambda slot: fb.table(slot, QuantizedFloatParam), first=1, second=2)
    output = fb.table(3, QuantizedFloatParam)


class QuantizedParam(fb.Table):
    zero_point = fb.i32(0)
    scale = fb.f32(1)


class TfQuantizedConv2D(fb.Table):
    bias = fb.lazy_vector(0, fb.i32)
    weight = fb.lazy_vector(3, fb.u8)
    quants = _group(
        lambda slot: fb.table(slot, QuantizedParam), bias=9, weight=11, input=12, output=14
    )


class QuantizedBiasAdd(fb.Table):
    bias = fb.lazy_vector(0, fb.i32)


class FloatWeights(fb.Table):
    """The base of the parameters whose weights are `arrays` of floats, in a data file's order."""

    arrays: fb.Field[dict[str, fb.LazyVector[float]]]


def _float_weights(name: str, external: int | None = None, **arrays: int) -> type[FloatWeights]:
    """Declare a parameter of which only the weights are read. Each field is given by its slot."""
    stated = () if external is None else fb.vector(external, fb.i64)
    return type(name, (FloatWeights,), {"arrays": _group(_floats, **arrays), "external": stated})


class InnerProduct(FloatWeights):
    arrays = _group(_floats, weight=3, bias=4)
    coding = fb.table(7, IDSTQuan)


class LayerNorm(FloatWeights):
    arrays = _group(_floats, gamma=2, beta=3)
    external = fb.vector(5, fb.i64)


class MatMul(FloatWeights):
    transpose_a = fb.boolean(1)
    arrays = _group(_floats, weight=3, bias=4)


class BatchMatMulParam(fb.Table):
    transpose_a = fb.boolean(0)


class LSTM(fb.Table):
    blobs = _group(
        _blob, input_weight=3, hidden_weight=4, bias=5, input_weight_codes=6, input_alpha=7
    )


class Proposal(fb.Table):
    blobs = _group(_blob, ratios=6, scales=7, anchors=8)


class SpaceBatch(fb.Table):
    blobs = _group(_blob, block_shape=0, padding=1)


class RNNParam(fb.Table):
    blobs = _group(
        _blob,
        forward_gate_weight=4, forward_gate_bias=5, forward_candidate_weight=6,
        forward_candidate_bias=7, forward_recurrent_bias=8,
        backward_gate_weight=9, backward_gate_bias=10, backward_candidate_weight=11,
        backward_candidate_bias=12, backward_recurrent_bias=13,
    )  # fmt: skip


class RoPEParam(fb.Table):
    norms = _group(lambda slot: fb.table(slot, LayerNorm), query_norm=4, key_norm=5)


class Plugin(fb.Table):
    attributes = fb.tables(1, Attribute)


class Extra(fb.Table):
    attributes = fb.tables(3, Attribute)


class RegionCommand(fb.Table):
    op = fb.table(0, fb.Table)  # an Op, which is declared below


class LoopParam(fb.Table):
    commands = fb.tables(6, RegionCommand)
    init_commands = fb.tables(7, RegionCommand)


class Projections(fb.RawTable):
    """FusedLinear or IndexedLinear. Both are newer than 3.6.1, so their slots are unknown."""


# The members of the union OpParameter that we read, by their tags.
PARAMETERS: dict[int, type[fb.Table]] = {
    7: Blob, 9: Convolution2D, 20: InnerProduct, 21: Input, 24: LSTM, 25: MatMul, 30: Plugin,
    34: Proposal, 36: QuantizedBiasAdd, 63: SpaceBatch, 67: TfQuantizedConv2D, 72: RNNParam,
    73: BatchMatMulParam, 74: QuantizedFloatParam, 76: EltwiseInt8, 78: Extra, 88: LayerNorm,
    92: LoopParam, 102: RoPEParam, 103: Projections, 104: Projections,
    5: _float_weights("BatchNorm", slope=1, mean=2, variance=3, bias=4, a=5, b=6),
    27: _float_weights("Normalize", scale=3),
    32: _float_weights("PRelu", slope=1),
    58: _float_weights("Scale", scale=1, bias=2, external=3),
    80: _float_weights("Convolution3D", weight=1, bias=2, external=3),
    95: _float_weights("GroupNorm", gamma=2, beta=3, external=6),
}  # fmt: skip
NEWEST_TAG = max(PARAMETERS)


class Op(fb.Table):
    inputs = fb.vector(0, fb.i32)
    parameter_tag = fb.u8(1)
    parameter = fb.union(1, PARAMETERS)
    name = fb.string(3)
    outputs = fb.vector(4, fb.i32)
    type = fb.i32(5)
    external_path = fb.string(7)


class TensorQuantInfo(fb.Table):
    scale = fb.f32(0)
    zero = fb.f32(1)
    type = fb.i32(4)


class TensorDescribe(fb.Table):
    blob = _blob(0)
    index = fb.i32(1)
    quant_info = fb.table(4, TensorQuantInfo)


class SubGraphProto(fb.Table):
    tensor_names = fb.strings(3)
    ops = fb.tables(4, Op)
    descriptions = fb.tables(5, TensorDescribe)


class ExtraInfo(fb.Table):
    buffer = fb.lazy_vector(0, fb.u8)  # a FlatBuffer of its own, whose root is an Extra
    version = fb.string(2)


class Net(fb.Table):
    biz_code = fb.string(0)
    descriptions = fb.tables(1, TensorDescribe)
    extra_info = fb.table(2, ExtraInfo)
    ops = fb.tables(3, Op)
    output_names = fb.strings(4)
    forward_type = fb.u8(5)
    source_type = fb.u8.optional(6)
    tensor_names = fb.strings(7)
    tensor_count = fb.i32(8)
    usage = fb.u8(9)
    subgraphs = fb.tables(10, SubGraphProto)
    uuid = fb.string(11)

    # Detection looks at these fields as they are stored, without following them.
    offsets = _group(
        fb.u32.optional,
        biz_code=0, descriptions=1, extra_info=2, ops=3, output_names=4, tensor_names=7,
        subgraphs=10, uuid=11,
    )  # fmt: skip
    enums = _group(fb.u8, backend=5, source_type=6, usage=9)
    tensor_name_offsets = fb.lazy_vector(7, fb.u32)


def nhwc_inputs(net: Net) -> set[str]:
    """Return the names of the inputs, of any rank, whose last axis MNN takes for the channels."""
    names = net.tensor_names
    return {
        fb.item_at(names, index)
        for op in net.ops
        if isinstance(op.parameter, Input) and FORMATS.get(op.parameter.data_format) == "FMT_NHWC"
        for index in op.outputs
    }
