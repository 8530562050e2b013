"""What an IR computes: the MACs of its layers, and its learned parameters.

The order of each operator's inputs follows OpenVINO's specification of its opsets, up to opset 17.
"""

from __future__ import annotations

import math
import re
from collections.abc import Container, Sequence

from modelfmt.limits import MAX_INT64
from modelfmt.model import dtypes
from modelfmt.model.graph import Product, Value, count_elements, matrix_product
from modelfmt.model.tensor import at_batch_of_one, element_count
from modelfmt.vendors.openvino.graph import REARRANGING, Body, Layer, Port

_NEWEST_OPSET = 17
# Old files give these a version such as `experimental`, though the runtime has them.
_ADOPTED = "ExperimentalDetectron.*|GRUCell|RNNCell|Proposal"


def describe(main: Body, quantized: Container[Port]) -> Body:
    """Fill in what only operator counts and layers need, and return the main graph."""
    _assume_batch_of_one(main)
    layers = [layer for body in main.all_graphs() for layer in body.nodes]
    for layer in layers:
        layer.is_custom = layer.domain is not None and not re.fullmatch(_ADOPTED, layer.op)
        layer.products = _products(layer)
    main.parameters = _count_parameters(layers, quantized)
    return main


# A dynamic batch

# For these operators, a dynamic first dimension of the result is the batch of the operands.
_KEEPS_BATCH = re.compile(
    r"\w*Convolution\w*|\w*Pool|MatMul|(GRU|LSTM|RNN)(Cell|Sequence)|ScaledDotProductAttention|"
    r"Reduce\w+|Concat|(Variadic)?Split|DepthToSpace|SpaceToDepth|ShuffleChannels|Interpolate|"
    "BatchNormInference|GroupNormalization|LRN|MVN|NormalizeL2|(?i:(Log)?Softmax)|"
    "Convert|FakeQuantize|Gather|Select|"
    "Add|Subtract|Multiply|Divide|Power|Maximum|Minimum|SquaredDifference|"
    "Abs|Clamp|Elu|Erf|Exp|Gelu|HSigmoid|HSwish|HardSigmoid|Log|Mish|Negative|(?i:P?ReLU)|Selu|"
    "Sigmoid|SoftPlus|Sqrt|Swish|Tanh"
)


def _assume_batch_of_one(main: Body) -> None:
    """If only the batch is dynamic, give each tensor the shape that follows from a batch of one.

    A dynamic dimension has no name, and an inner one need not be the batch. So each is worked out
    from its layer's operands, and stays unknown where that is not certain.
    """
    if any(port.shape is None or -1 in at_batch_of_one(port.shape, None) for port in main.inputs):
        return
    batched = {port for port in main.inputs if element_count(port.shape) is None}
    for port in batched:
        port.shape = at_batch_of_one(port.shape or (), None)
    for layer in main.nodes:
        operands = [port for port in layer.inputs if port]
        unknown = [port for port in layer.outputs if port.shape and port.shape.count(-1) == 1]
        if not unknown or any(element_count(port.shape) is None for port in operands):
            continue
        batches = {port.shape[0] for port in operands if port in batched and port.shape}
        for port in unknown:
            shape = port.shape or ()
            length = _dynamic_length(layer, shape, batches)
            if length is not None and length <= MAX_INT64:
                port.shape = tuple(length if each < 0 else each for each in shape)
                if shape[0] < 0:
                    batched.add(port)


def _dynamic_length(layer: Layer, shape: Sequence[int], batches: set[int]) -> int | None:
    """Return the length of a result's only dynamic dimension, or None if it is not certain.

    `batches` has the first dimension of each operand in which that dimension was dynamic.
    """
    data = layer.input(0)
    if layer.domain or data is None:
        return None
    if layer.op in REARRANGING:
        others = -math.prod(shape)
        return math.prod(data.shape or ()) // others if others else None
    # If one of these changes no other axis, it works along the first.
    if layer.op in ("Concat", "Split", "VariadicSplit") and shape[1:] == (data.shape or ())[1:]:
        return None
    keeps_batch = _KEEPS_BATCH.fullmatch(layer.op)
    return min(batches) if keeps_batch and shape[0] < 0 and len(batches) == 1 else None


# MACs

# Each is listed with the index of its filter, and the first of the axes that make one kernel.
_CONVOLUTIONS = {
    "BinaryConvolution": (1, 1),
    "Convolution": (1, 1),
    "DeformableConvolution": (2, 1),
    "GroupConvolution": (1, 2),
}
_TRANSPOSED_CONVOLUTIONS = {"ConvolutionBackpropData": 1, "GroupConvolutionBackpropData": 2}
# Each is listed with the index of its input weights, which its recurrent weights follow.
_RECURRENT = {
    "GRUCell": 2, "RNNCell": 2, "LSTMCell": 3, "GRUSequence": 3, "RNNSequence": 3,
    "LSTMSequence": 4,
}  # fmt: skip
# An operator with such a name multiplies matrices, whether or not we can count that.
_MULTIPLIES = re.compile("Attention|Einsum|MatMul|QSAPrepare")


def _products(layer: Layer) -> Sequence[Product] | None:
    """Return a layer's products, or None if it may have some that we cannot count exactly."""
    op, data, result = layer.op, layer.input(0), layer.output()
    if layer.is_custom or (layer.version or 0) > _NEWEST_OPSET:
        return None
    if op in _CONVOLUTIONS:
        index, first_axis = _CONVOLUTIONS[op]
        return [Product(result, layer.input(index), slice(first_axis, None))]
    if op in _TRANSPOSED_CONVOLUTIONS:
        return [Product(data, layer.input(1), slice(_TRANSPOSED_CONVOLUTIONS[op], None))]
    if op == "MatMul":
        is_transposed = layer.data.get("transpose_a", "").lower() in ("true", "1")
        return [matrix_product(result, data, is_transposed=is_transposed)]
    if op in _RECURRENT:
        return [Product(_rows(data), layer.input(_RECURRENT[op] + i)) for i in (0, 1)]
    if op == "ScaledDotProductAttention":  # Each query meets each key, and then each value.
        return [Product(_rows(result), layer.input(i), slice(-2, None)) for i in (1, 2)]
    return None if _MULTIPLIES.search(op) else ()


def _rows(port: Port | None) -> Value | None:
    """Return a tensor that has an element for each vector along the last axis of this one."""
    return Value("", shape=port.shape[:-1]) if port and port.shape else None


# Parameters

# From this index on, an operator's inputs are not data but settings, such as limits or scales.
_FIRST_SETTING = {
    "FakeConvert": 1, "FakeQuantize": 1, "Interpolate": 1, "NonMaxSuppression": 2, "OneHot": 0,
    "Pad": 1, "Power": 1, "Range": 0, "ShapeOf": 0,
}  # fmt: skip
_NEVER_LEARNED = ("BOOL", "INT32", "INT64", "STRING", "UINT32", "UINT64")


def _count_parameters(layers: Sequence[Layer], quantized: Container[Port]) -> int | None:
    """Return the elements of the constants that layers use as data, or None if some are hidden.

    A single number is taken for a constant of a formula, and shared bytes count once.
    """
    data = set()
    for layer in reversed(layers):
        operands = layer.inputs[: _FIRST_SETTING.get(layer.op)]
        constants = [port for port in operands if port and port.is_constant]
        if layer.is_custom and any(dtypes.bits(port.dtype) == 8 for port in constants):
            return None  # It may unpack these bytes in a way of its own, as a tokenizer does.
        result = layer.output()
        if not (result and result.is_constant):
            data.update(constants)
        elif constants and result in data:
            # It decompresses a weight, which is larger than its scales and its table of values.
            data.add(max(constants, key=lambda port: element_count(port.shape) or 0))
    learned = {
        port.extent: port
        for layer in layers
        for port in layer.outputs
        if port.extent and port in data and element_count(port.shape) != 1
        if port in quantized or port.dtype not in _NEVER_LEARNED
    }
    return count_elements(learned.values())
