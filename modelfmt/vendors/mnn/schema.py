"""The slots of MNN's tables, and the numbers of its enums and of its union of parameters."""

_DTYPES = {
    1: "FLOAT32", 2: "FLOAT64", 3: "INT32", 4: "UINT8", 5: "INT16", 6: "INT8", 7: "STRING",
    8: "COMPLEX64", 9: "INT64", 10: "BOOL", 11: "INT8", 12: "UINT8", 13: "INT32", 14: "BFLOAT16",
    15: "INT16", 16: "UINT16", 17: "UINT16", 18: "COMPLEX128", 19: "FLOAT16",
}  # fmt: skip
FORMATS = {0: "FMT_NCHW", 1: "FMT_NHWC", 2: "FMT_NC4HW4", 3: "FMT_NHWC4"}
FRAMEWORKS = {0: "caffe", 1: "tensorflow", 2: "tflite", 3: "onnx", 4: "torch"}


def dtype_name(code: int) -> str | None:
    return _DTYPES.get(code, f"MNN_{code}") if code else None


class Net:
    BIZ_CODE, DESCRIPTIONS, EXTRA_INFO, OPS, OUTPUT_NAMES, BACKEND, FRAMEWORK = range(7)
    TENSOR_NAMES, TENSOR_COUNT, USAGE, SUBGRAPHS, UUID = range(7, 12)


class ExtraInfo:
    BUFFER, NAME, VERSION = range(3)
    # The buffer is a FlatBuffer of its own, with a list of attributes.
    ATTRIBUTES = 3


class Attribute:
    TEXT, KEY, TENSOR = 0, 3, 6


class Loop:
    COMMANDS, FIRST_COMMANDS = 6, 7
    # Within each command:
    OP = 0


class Rope:
    QUERY_NORM, KEY_NORM = 4, 5


class LayerNorm:
    GAMMA, BETA, EXTERNAL = 2, 3, 5


class Subgraph:
    TENSOR_NAMES, OPS, DESCRIPTIONS = range(3, 6)


class Op:
    INPUTS, TAG, PARAMETER, NAME, OUTPUTS, TYPE, FORMAT, DATA_FILE = range(8)


class OpType:
    CONST, DEPTHWISE, DECONVOLUTION, DEPTHWISE_DECONVOLUTION, INPUT = 11, 13, 17, 18, 34
    TRAINABLE = 266
    CONV_INT8, INT8_TO_FLOAT, DEPTHWISE_INT8, FLOAT_TO_INT8 = 513, 514, 515, 517


class Tag:
    BATCH_NORM, BLOB, CONVOLUTION, INNER_PRODUCT, INPUT, LSTM, MATMUL = 5, 7, 9, 20, 21, 24, 25
    NORMALIZE, PRELU, SCALE, TF_CONVOLUTION, RNN, INT8_PARAMETERS = 27, 32, 58, 67, 72, 74
    PLUGIN, PROPOSAL, QUANTIZED_BIAS, SPACE_BATCH, EXTRA, LOOP = 30, 34, 36, 63, 78, 92
    ELTWISE_INT8, CONVOLUTION_3D, LAYER_NORM, GROUP_NORM, ROPE = 76, 80, 88, 95, 102
    FUSED_LINEAR, INDEXED_LINEAR = 103, 104
    NEWEST = INDEXED_LINEAR


class Input:
    DIMS, DTYPE, FORMAT = range(3)


class Blob:
    DIMS, FORMAT, DTYPE, UINT8S, INT8S, INT32S, INT64S, FLOATS, STRINGS, EXTERNAL = range(10)


class Description:
    BLOB, TENSOR, NAME, REGIONS, QUANTIZATION = range(5)
    # Within its quantization:
    SCALE, ZERO, MINIMUM, MAXIMUM, DTYPE = range(5)


class Convolution:
    COMMON, WEIGHT, BIAS, CODING, INT8_PARAMETERS, SPARSITY, EXTERNAL = range(7)


class Common:
    KERNEL_X, KERNEL_Y, GROUPS, OUTPUT_CHANNELS, INPUT_CHANNELS = 2, 3, 9, 10, 11


class Coding:
    """IDSTQuan: weights that are stored in fewer bits."""

    BUFFER, ALPHA, KIND, _, FACTOR, INPUT_SCALE, OUTPUT_SCALE, BITS, MINIMUM = range(9)
    PAIRS, RUNS_IN_INT8, HAS_WIDE_SHAPE, INDEX, HALF_ALPHA, ALPHA_IS_HALF = 9, 10, 11, 13, 14, 15
    # Its kinds; the others are packed indices into a table of values.
    PLAIN_FLOAT16, PLAIN_INT8 = 3, 4


class Int8Parameters:
    """QuantizedFloatParam: what an operator needs that computes in int8."""

    WEIGHT, BIAS, MULTIPLIER, TENSOR_SCALE = range(4)
    ZERO_POINT, OUTPUT_ZERO_POINT, FLOAT_ZEROS = 6, 7, 12


class EltwiseInt8:
    INPUTS, OUTPUT = (1, 2), 3


class TfConvolution:
    BIAS, WEIGHT = 0, 3
    BIAS_QUANT, WEIGHT_QUANT, INPUT_QUANT, OUTPUT_QUANT = 9, 11, 12, 14
    # Within each of those:
    ZERO_POINT, SCALE = 0, 1
