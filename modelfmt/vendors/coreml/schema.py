"""The parts of Core ML's protobuf schema that we read.

They follow `mlmodel/format/*.proto` of apple/coremltools 9.0, which is specification version 10.
A map is a repeated message of a key and a value, in no particular order.
"""

from __future__ import annotations

from modelfmt.wire import protobuf as pb

# Model.proto

FIRST_MODEL_TYPE = 200
MODEL_TYPES = {
    200: "pipelineClassifier", 201: "pipelineRegressor", 202: "pipeline", 300: "glmRegressor",
    301: "supportVectorRegressor", 302: "treeEnsembleRegressor", 303: "neuralNetworkRegressor",
    304: "bayesianProbitRegressor", 400: "glmClassifier", 401: "supportVectorClassifier",
    402: "treeEnsembleClassifier", 403: "neuralNetworkClassifier",
    404: "kNearestNeighborsClassifier", 500: "neuralNetwork", 501: "itemSimilarityRecommender",
    502: "mlProgram", 555: "customModel", 556: "linkedModel", 560: "classConfidenceThresholding",
    600: "oneHotEncoder", 601: "imputer", 602: "featureVectorizer", 603: "dictVectorizer",
    604: "scaler", 606: "categoricalMapping", 607: "normalizer", 609: "arrayFeatureExtractor",
    610: "nonMaximumSuppression", 900: "identity", 2000: "textClassifier", 2001: "wordTagger",
    2002: "visionFeaturePrint", 2003: "soundAnalysisPreprocessing", 2004: "gazetteer",
    2005: "wordEmbedding", 2006: "audioFeaturePrint", 3000: "serializedModel",
}  # fmt: skip
IOS_VERSIONS = {
    1: "11", 2: "11.2", 3: "12", 4: "13", 5: "14", 6: "15", 7: "16", 8: "17", 9: "18", 10: "26",
}  # fmt: skip


class Model(pb.Message):
    """It also has one of `MODEL_TYPES`."""

    specification_version = pb.integer(1)
    description = pb.message(2, lambda: Description)
    is_updatable = pb.integer(10)


class Description(pb.Message):
    """If it has functions, it has no features of its own."""

    input = pb.messages(1, lambda: Feature)
    output = pb.messages(10, lambda: Feature)
    state = pb.messages(13, lambda: Feature)
    functions = pb.messages(20, lambda: FunctionDescription)
    default_function_name = pb.string(21)
    metadata = pb.message(100, lambda: Metadata)


class FunctionDescription(pb.Message):
    name = pb.string(1)
    input = pb.messages(2, lambda: Feature)
    output = pb.messages(3, lambda: Feature)
    state = pb.messages(6, lambda: Feature)


class Metadata(pb.Message):
    short_description = pb.string(1)
    version_string = pb.string(2)
    author = pb.string(3)
    license = pb.string(4)
    user_defined = pb.messages(100, lambda: StringEntry)


class StringEntry(pb.Message):
    key = pb.string(1)
    value = pb.string(2)


class Pipeline(pb.Message):
    models = pb.messages(1, lambda: Model)
    names = pb.strings(2)


class WrappedPipeline(pb.Message):
    """A `PipelineClassifier` or a `PipelineRegressor`."""

    pipeline = pb.message(1, lambda: Pipeline)


class Classifier(pb.Message):
    """Most types of model that have labels keep them in these fields."""

    string_labels = pb.message(100, lambda: Strings)
    int64_labels = pb.message(101, lambda: Integers)


class TextClassifier(pb.Message):
    string_labels = pb.message(200, lambda: Strings)


# The schema has several names for a message that only wraps a list.


class Strings(pb.Message):
    values = pb.strings(1)


class Integers(pb.Message):
    values = pb.repeated(1, pb.VARINT)


class Floats(pb.Message):
    values = pb.repeated(1, pb.FIXED32)


class Bytes(pb.Message):
    values = pb.blob(1)


# FeatureTypes.proto

ARRAY_DTYPES = {
    65552: "FLOAT16", 65568: "FLOAT32", 65600: "FLOAT64", 131080: "INT8", 131104: "INT32",
}  # fmt: skip
COLOR_SPACES = {10: "GRAY", 20: "RGB", 30: "BGR", 40: "GRAY"}
GRAYSCALE_FLOAT16 = 40


class Feature(pb.Message):
    name = pb.string(1)
    type = pb.message(3, lambda: FeatureType)


class FeatureType(pb.Message):
    int64 = pb.message(1, lambda: pb.Message)
    double = pb.message(2, lambda: pb.Message)
    string = pb.message(3, lambda: pb.Message)
    image = pb.message(4, lambda: ImageType)
    array = pb.message(5, lambda: ArrayType)
    dictionary = pb.message(6, lambda: pb.Message)
    sequence = pb.message(7, lambda: FeatureType)  # Its item types have the numbers above.
    state = pb.message(8, lambda: StateType)
    is_optional = pb.integer(1000)


class ArrayType(pb.Message):
    shape = pb.repeated(1, pb.VARINT)
    data_type = pb.integer(2)
    enumerated_shapes = pb.message(21, lambda: EnumeratedShapes)
    shape_range = pb.message(31, lambda: ShapeRange)


class EnumeratedShapes(pb.Message):
    shapes = pb.messages(1, lambda: Integers)


class ShapeRange(pb.Message):
    size_ranges = pb.messages(1, lambda: SizeRange)


class SizeRange(pb.Message):
    lower_bound = pb.integer(1)
    upper_bound = pb.integer(2)  # It is negative if there is no limit.


class ImageSize(pb.Message):
    width = pb.integer(1)
    height = pb.integer(2)


class ImageType(ImageSize):
    color_space = pb.integer(3)
    enumerated_sizes = pb.message(21, lambda: EnumeratedSizes)
    size_range = pb.message(31, lambda: ImageSizeRange)


class EnumeratedSizes(pb.Message):
    sizes = pb.messages(1, lambda: ImageSize)


class ImageSizeRange(pb.Message):
    width = pb.message(1, lambda: SizeRange)
    height = pb.message(2, lambda: SizeRange)


class StateType(pb.Message):
    array = pb.message(1, lambda: ArrayType)


# MIL.proto

MIL_DTYPES = {
    1: "BOOL", 2: "STRING", 10: "FLOAT16", 11: "FLOAT32", 12: "FLOAT64", 13: "BFLOAT16",
    21: "INT8", 22: "INT16", 23: "INT32", 24: "INT64", 25: "INT4", 31: "UINT8", 32: "UINT16",
    33: "UINT32", 34: "UINT64", 35: "UINT4", 36: "UINT2", 37: "UINT1", 38: "UINT6", 39: "UINT3",
    40: "FLOAT8_E4M3FN", 41: "FLOAT8_E5M2",
}  # fmt: skip


class Program(pb.Message):
    functions = pb.messages(2, lambda: FunctionEntry)


class FunctionEntry(pb.Message):
    key = pb.string(1)
    value = pb.message(2, lambda: Function)


class Function(pb.Message):
    inputs = pb.messages(1, lambda: NamedValueType)
    opset = pb.string(2)
    block_specializations = pb.messages(3, lambda: BlockEntry)


class BlockEntry(pb.Message):
    key = pb.string(1)
    value = pb.message(2, lambda: Block)


class Block(pb.Message):
    inputs = pb.messages(1, lambda: NamedValueType)
    outputs = pb.strings(2)
    operations = pb.messages(3, lambda: Operation)


class Operation(pb.Message):
    type = pb.string(1)
    inputs = pb.messages(2, lambda: ArgumentEntry)
    outputs = pb.messages(3, lambda: NamedValueType)
    blocks = pb.messages(4, lambda: Block)
    attributes = pb.messages(5, lambda: ValueEntry)


class ArgumentEntry(pb.Message):
    key = pb.string(1)
    value = pb.message(2, lambda: Argument)


class Argument(pb.Message):
    bindings = pb.messages(1, lambda: Binding)


class Binding(pb.Message):
    name = pb.string(1)
    value = pb.message(2, lambda: Value)


class ValueEntry(pb.Message):
    key = pb.string(1)
    value = pb.message(2, lambda: Value)


class NamedValueType(pb.Message):
    name = pb.string(1)
    type = pb.blob(2)  # A `ValueType`. Most are repeats, which need not be parsed again.


class ValueType(pb.Message):
    tensor = pb.message(1, lambda: TensorType)


class TensorType(pb.Message):
    data_type = pb.integer(1)
    rank = pb.integer(2)  # It is -1 if it is unknown.
    dimensions = pb.messages(3, lambda: Dimension)


class Dimension(pb.Message):
    constant = pb.message(1, lambda: ConstantDimension)
    unknown = pb.message(2, lambda: UnknownDimension)


class ConstantDimension(pb.Message):
    size = pb.integer(1)


class UnknownDimension(pb.Message):
    is_variadic = pb.integer(1)


class Value(pb.Message):
    type = pb.blob(2)  # A `ValueType`, as above.
    immediate = pb.message(3, lambda: ImmediateValue)
    blob = pb.message(5, lambda: BlobFileValue)


class ImmediateValue(pb.Message):
    tensor = pb.message(1, lambda: TensorValue)
    list = pb.message(3, lambda: ListValue)


class ListValue(pb.Message):
    values = pb.messages(1, lambda: Value)


class TensorValue(pb.Message):
    floats = pb.message(1, lambda: Floats)
    ints = pb.message(2, lambda: Integers)
    bools = pb.message(3, lambda: Integers)
    strings = pb.message(4, lambda: Strings)
    long_ints = pb.message(5, lambda: Integers)
    bytes = pb.message(7, lambda: Bytes)


class BlobFileValue(pb.Message):
    file_name = pb.string(1)
    offset = pb.integer(2)


# NeuralNetwork.proto

FIRST_LAYER_TYPE = 100
LAYER_TYPES = {
    100: "convolution", 120: "pooling", 130: "activation", 140: "innerProduct", 150: "embedding",
    160: "batchnorm", 165: "mvn", 170: "l2normalize", 175: "softmax", 180: "lrn", 190: "crop",
    200: "padding", 210: "upsample", 211: "resizeBilinear", 212: "cropResize", 220: "unary",
    230: "add", 231: "multiply", 240: "average", 245: "scale", 250: "bias", 260: "max", 261: "min",
    270: "dot", 280: "reduce", 290: "loadConstant", 300: "reshape", 301: "flatten", 310: "permute",
    320: "concat", 330: "split", 340: "sequenceRepeat", 345: "reorganizeData", 350: "slice",
    400: "simpleRecurrent", 410: "gru", 420: "uniDirectionalLSTM", 430: "biDirectionalLSTM",
    500: "custom", 600: "copy", 605: "branch", 615: "loop", 620: "loopBreak", 625: "loopContinue",
    635: "rangeStatic", 640: "rangeDynamic", 660: "clip", 665: "ceil", 670: "floor", 680: "sign",
    685: "round", 700: "exp2", 710: "sin", 715: "cos", 720: "tan", 730: "asin", 735: "acos",
    740: "atan", 750: "sinh", 755: "cosh", 760: "tanh", 770: "asinh", 775: "acosh", 780: "atanh",
    790: "erf", 795: "gelu", 815: "equal", 820: "notEqual", 825: "lessThan", 827: "lessEqual",
    830: "greaterThan", 832: "greaterEqual", 840: "logicalOr", 845: "logicalXor", 850: "logicalNot",
    855: "logicalAnd", 865: "modBroadcastable", 870: "minBroadcastable", 875: "maxBroadcastable",
    880: "addBroadcastable", 885: "powBroadcastable", 890: "divideBroadcastable",
    895: "floorDivBroadcastable", 900: "multiplyBroadcastable", 905: "subtractBroadcastable",
    920: "tile", 925: "stack", 930: "gather", 935: "scatter", 940: "gatherND", 945: "scatterND",
    950: "softmaxND", 952: "gatherAlongAxis", 954: "scatterAlongAxis", 960: "reverse",
    965: "reverseSeq", 975: "splitND", 980: "concatND", 985: "transpose", 995: "sliceStatic",
    1000: "sliceDynamic", 1005: "slidingWindows", 1015: "topK", 1020: "argMin", 1025: "argMax",
    1040: "embeddingND", 1045: "batchedMatmul", 1065: "getShape", 1070: "loadConstantND",
    1080: "fillLike", 1085: "fillStatic", 1090: "fillDynamic", 1100: "broadcastToLike",
    1105: "broadcastToStatic", 1110: "broadcastToDynamic", 1120: "squeeze", 1125: "expandDims",
    1130: "flattenTo2D", 1135: "reshapeLike", 1140: "reshapeStatic", 1145: "reshapeDynamic",
    1150: "rankPreservingReshape", 1155: "constantPad", 1170: "randomNormalLike",
    1175: "randomNormalStatic", 1180: "randomNormalDynamic", 1190: "randomUniformLike",
    1195: "randomUniformStatic", 1200: "randomUniformDynamic", 1210: "randomBernoulliLike",
    1215: "randomBernoulliStatic", 1220: "randomBernoulliDynamic", 1230: "categoricalDistribution",
    1250: "reduceL1", 1255: "reduceL2", 1260: "reduceMax", 1265: "reduceMin", 1270: "reduceSum",
    1275: "reduceProd", 1280: "reduceMean", 1285: "reduceLogSum", 1290: "reduceSumSquare",
    1295: "reduceLogSumExp", 1313: "whereNonZero", 1315: "matrixBandPart", 1320: "lowerTriangular",
    1325: "upperTriangular", 1330: "whereBroadcastable", 1350: "layerNormalization",
    1400: "NonMaximumSuppression", 1450: "oneHot", 1455: "cumSum", 1460: "clampedReLU",
    1461: "argSort", 1465: "pooling3d", 1466: "globalPooling3d", 1470: "sliceBySize",
    1471: "convolution3d",
}  # fmt: skip


class NeuralNetwork(pb.Message):
    layers = pb.messages(1, lambda: Layer)
    preprocessing = pb.messages(2, lambda: Preprocessing)
    has_exact_arrays = pb.integer(5)
    has_images_of_rank_4 = pb.integer(6)


class Preprocessing(pb.Message):
    feature_name = pb.string(1)
    scaler = pb.message(10, lambda: ImageScaler)


class ImageScaler(pb.Message):
    channel_scale = pb.real(10, pb.FIXED32)
    blue_bias = pb.real(20, pb.FIXED32)
    green_bias = pb.real(21, pb.FIXED32)
    red_bias = pb.real(22, pb.FIXED32)
    gray_bias = pb.real(30, pb.FIXED32)


class Layer(pb.Message):
    """It also has one of `LAYER_TYPES`, which holds its parameters."""

    name = pb.string(1)
    input = pb.strings(2)
    output = pb.strings(3)
    output_tensor = pb.messages(5, lambda: Tensor)


class Tensor(pb.Message):
    dim_value = pb.repeated(2, pb.VARINT)


class WeightParams(pb.Message):
    float_value = pb.repeated(1, pb.FIXED32)
    float16_value = pb.blob(2)
    raw_value = pb.blob(30)
    int8_raw_value = pb.blob(31)
    quantization = pb.message(40, lambda: Quantization)


class Quantization(pb.Message):
    number_of_bits = pb.integer(1)
    linear = pb.message(101, lambda: LinearQuantization)
    lookup_table = pb.message(102, lambda: Floats)


class LinearQuantization(pb.Message):
    scale = pb.repeated(1, pb.FIXED32)
    bias = pb.repeated(2, pb.FIXED32)


class Convolution(pb.Message):
    output_channels = pb.integer(1)
    kernel_channels = pb.integer(2)
    groups = pb.integer(10)
    kernel_size = pb.repeated(20, pb.VARINT)
    stride = pb.repeated(30, pb.VARINT)
    dilation = pb.repeated(40, pb.VARINT)
    valid = pb.message(50, lambda: ValidPadding)
    same = pb.message(51, lambda: pb.Message)
    is_deconvolution = pb.integer(60)
    weights = pb.message(90, lambda: WeightParams)
    bias = pb.message(91, lambda: WeightParams)
    output_shape = pb.repeated(100, pb.VARINT)


class Pooling(pb.Message):
    kernel_size = pb.repeated(10, pb.VARINT)
    stride = pb.repeated(20, pb.VARINT)
    valid = pb.message(30, lambda: ValidPadding)
    same = pb.message(31, lambda: pb.Message)
    complete = pb.message(32, lambda: ValidCompletePadding)
    is_global = pb.integer(60)


class ValidPadding(pb.Message):
    padding = pb.message(1, lambda: BorderAmounts)


class ValidCompletePadding(pb.Message):
    padding = pb.repeated(10, pb.VARINT)


class BorderAmounts(pb.Message):
    amounts = pb.messages(10, lambda: EdgeSizes)


class EdgeSizes(pb.Message):
    start = pb.integer(1)
    end = pb.integer(2)


class Padding(pb.Message):
    padding = pb.message(10, lambda: BorderAmounts)


class ConstantPad(pb.Message):
    amounts = pb.repeated(2, pb.VARINT)
    pads_to_size = pb.integer(3)


class Upsample(pb.Message):
    factors = pb.repeated(1, pb.VARINT)


class Concat(pb.Message):
    """`concatND` has the first field, and `concat` the second."""

    axis = pb.integer(1)
    joins_sequences = pb.integer(100)


class FlattenTo2D(pb.Message):
    axis = pb.integer(1)


class Squeeze(pb.Message):
    axes = pb.repeated(1, pb.VARINT)
    squeezes_all = pb.integer(2)


class Axes(pb.Message):
    """A reduction. `transpose` and `expandDims` have only the first field."""

    axes = pb.repeated(1, pb.VARINT)
    keeps_dimensions = pb.integer(2)
    reduces_all = pb.integer(3)


class Convolution3D(pb.Message):
    output_channels = pb.integer(1)
    input_channels = pb.integer(2)
    groups = pb.integer(10)
    kernel_depth = pb.integer(20)
    kernel_height = pb.integer(21)
    kernel_width = pb.integer(22)
    weights = pb.message(60, lambda: WeightParams)
    bias = pb.message(61, lambda: WeightParams)
    is_deconvolution = pb.integer(86)


class InnerProduct(pb.Message):
    """The two kinds of embedding have the same fields."""

    input_channels = pb.integer(1)
    output_channels = pb.integer(2)
    weights = pb.message(20, lambda: WeightParams)
    bias = pb.message(21, lambda: WeightParams)


class BatchedMatMul(pb.Message):
    transpose_a = pb.integer(1)
    transpose_b = pb.integer(2)
    input_channels = pb.integer(5)
    output_channels = pb.integer(6)
    weights = pb.message(8, lambda: WeightParams)
    bias = pb.message(9, lambda: WeightParams)


class Scale(pb.Message):
    bias_shape = pb.repeated(4, pb.VARINT)
    bias = pb.message(5, lambda: WeightParams)


class Shaped(pb.Message):
    """A layer whose first field is the shape of its weights or result. It may be one length."""

    shape = pb.repeated(1, pb.VARINT)


SHAPED_WEIGHTS = {
    "batchnorm": {15: "gamma", 16: "beta", 17: "mean", 18: "variance"},
    "bias": {2: "bias"},
    "layerNormalization": {3: "gamma", 4: "beta"},
    "loadConstant": {2: "data"},
    "loadConstantND": {2: "data"},
    "scale": {2: "scale"},
}


class Activation(pb.Message):
    prelu = pb.message(25, lambda: ActivationWeights)
    parametric_softplus = pb.message(71, lambda: ActivationWeights)


class ActivationWeights(pb.Message):
    alpha = pb.message(1, lambda: WeightParams)
    beta = pb.message(2, lambda: WeightParams)


class Recurrent(pb.Message):
    """A simple recurrent layer, a GRU or an LSTM. Only an LSTM has `directions`."""

    input_size = pb.integer(1)
    output_size = pb.integer(2)
    directions = pb.messages(20, lambda: pb.Message)


# Each kind of weight is listed with the number of its first gate. The other gates follow in order.
SIMPLE_RECURRENT_WEIGHTS = {"WeightMatrix": 30, "RecursionMatrix": 31, "BiasVector": 32}
GRU_GATES = ("updateGate", "resetGate", "outputGate")
GRU_WEIGHTS = {"WeightMatrix": 30, "RecursionMatrix": 50, "BiasVector": 70}
LSTM_GATES = ("inputGate", "forgetGate", "blockInput", "outputGate")
LSTM_WEIGHTS = {"WeightMatrix": 1, "RecursionMatrix": 20, "BiasVector": 40}
PEEPHOLE_GATES = ("inputGate", "forgetGate", "outputGate")
PEEPHOLE_WEIGHTS = {"PeepholeVector": 60}

# The fields that hold the networks inside a layer.
NESTED_NETWORKS = {"branch": (1, 2), "loop": (3, 4)}


class Custom(pb.Message):
    weights = pb.messages(20, lambda: WeightParams)
