"""What we know about particular operators: which tensors they quantize, and what they multiply.

This covers the default domain and `com.microsoft`, which holds onnxruntime's own operators.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from modelfmt.model.graph import Product
from modelfmt.vendors.onnx.graph import DEFAULT_DOMAIN, Graph, Node

KNOWN_DOMAINS = (None, "com.microsoft")
_STANDARD_DOMAINS = (None, "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")
RESULT = -1


class Role(NamedTuple):
    """A quantized tensor of a node, its scale and its zero point, each as the index of an input."""

    tensor: int
    """`RESULT` stands for the first output."""
    scale: int
    zero_point: int
    axis: int | None = None
    """The tensor's axis along which the scales lie, if there are several."""


_UNARY = (Role(0, 1, 2), Role(RESULT, 3, 4))
_BINARY = (Role(0, 1, 2), Role(3, 4, 5), Role(RESULT, 6, 7))
_ROLES: dict[str, Sequence[Role]] = {
    "QLinearConv": (Role(0, 1, 2), Role(3, 4, 5, axis=0), Role(RESULT, 6, 7)),
    "QLinearMatMul": (Role(0, 1, 2, axis=-2), Role(3, 4, 5, axis=-1), Role(RESULT, 6, 7, axis=-2)),
    "QLinearAdd": _BINARY,
    "QLinearMul": _BINARY,
    "QLinearAveragePool": _UNARY,
    "QLinearGlobalAveragePool": _UNARY,
    "QLinearLeakyRelu": _UNARY,
    "QLinearReduceMean": _UNARY,
    "QLinearSigmoid": _UNARY,
    "QLinearSoftmax": _UNARY,
    "QLinearWhere": (Role(1, 2, 3), Role(4, 5, 6), Role(RESULT, 7, 8)),
    "QAttention": (Role(0, 3, 6), Role(1, 4, 7, axis=-1)),
    "QEmbedLayerNormalization": [Role(2 + i, 8 + i, 13 + i) for i in range(5)],
    "DynamicQuantizeLSTM": (Role(1, 8, 9), Role(2, 10, 11)),
    "DynamicQuantizeMatMul": (Role(1, 2, 3, axis=-1),),
    "MatMulIntegerToFloat": (Role(0, 2, 4, axis=-2), Role(1, 3, 5, axis=-1)),
}

# These multiply integers and take no scales; a later Mul applies them.
# Each is listed with the axis of its weights along which those scales lie.
INTEGER_PRODUCTS = {"MatMulInteger": -1, "ConvInteger": 0}

# These take an int32 bias at this index. Its scale is the product of the operands' scales.
BIASES = {"QLinearConv": 8, "QGemm": 6}

# These move or pick the elements of their first input, which keep their quantization.
DATA_MOVEMENT = frozenset({
    "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
    "MaxPool", "NhwcMaxPool", "Reshape", "Slice", "SpaceToDepth", "Squeeze", "Tile", "Transpose",
    "Unsqueeze",
})  # fmt: skip

# Each convolution is listed with the index of its filter.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3}
# Any other operator with such a name multiplies matrices in a way that we do not count.
_MULTIPLIES = "Conv|MatMul|Gemm|Attention|Einsum|LSTM|GRU|RNN"


def quantized_roles(node: Node) -> Sequence[Role]:
    match node.op:
        case "QuantizeLinear":
            return [Role(RESULT, 1, 2, node.integer("axis", 1))]
        case "DequantizeLinear":
            return [Role(0, 1, 2, node.integer("axis", 1))]
        case "GatherBlockQuantized":
            return [Role(0, 2, 3, node.integer("quantize_axis", 1))]
        case "QGemm":
            columns = 0 if node.integer("transB") else 1
            return [Role(0, 1, 2), Role(3, 4, 5, columns), Role(RESULT, 7, 8)]
        case "QLinearConcat":
            operands = [Role(i, i + 1, i + 2) for i in range(2, len(node.inputs), 3)]
            return [*operands, Role(RESULT, 0, 1)]
    return _ROLES.get(node.op, ())


def describe_nodes(main: Graph, opsets: Mapping[str, int], functions: Sequence[Graph]) -> Graph:
    """Fill in the fields that only operator counts and layers need, and return the main graph."""
    function_names = {function.proto.name for function in functions}
    for graph in main.all_graphs():
        for node, proto in zip(graph.nodes, graph.proto.node, strict=True):
            node.name = proto.name or None
            node.version = opsets.get(node.domain or DEFAULT_DOMAIN)
            node.is_custom = node.domain not in _STANDARD_DOMAINS
            is_known = node.domain in KNOWN_DOMAINS and node.op not in function_names
            node.products = _products(node) if is_known else None
    return main


def _products(node: Node) -> Sequence[Product] | None:
    result, left, right = node.output(), node.input(0), node.input(1)
    if node.op in _CONVOLUTIONS:
        return [Product(result, node.input(_CONVOLUTIONS[node.op]), slice(1, None))]
    match node.op:
        case "ConvTranspose":
            return [Product(left, right, slice(1, None))]
        case "Gemm" | "FusedGemm" | "QGemm":
            weights = node.input(3) if node.op == "QGemm" else right
            return [Product(result, weights, slice(1, 2) if node.integer("transB") else slice(1))]
        case "MatMul" if right and right.is_constant and len(right.shape or ()) > 1:
            return [Product(result, right, slice(-2, -1))]  # the shape of `left` may be missing
        case "MatMul" | "MatMulInteger" | "QLinearMatMul" | "MatMulNBits" | "MatMulIntegerToFloat":
            return [Product(result, left, slice(-1, None))]
    is_understood = node.domain is None or quantized_roles(node)
    return () if is_understood and not re.search(_MULTIPLIES, node.op) else None
