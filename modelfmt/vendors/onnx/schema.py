"""The field numbers of onnx.proto, message by message."""

from modelfmt.model.dtypes import ONNX_DTYPES


def dtype_name(code: int) -> str | None:
    return ONNX_DTYPES.get(code, f"ONNX_{code}") if code else None


class Model:
    IR_VERSION, PRODUCER, PRODUCER_VERSION, DOMAIN, VERSION, DOC, GRAPH, OPSETS = range(1, 9)
    METADATA, TRAINING, FUNCTIONS = 14, 20, 25


class Training:
    GRAPHS = (1, 2)  # the initialization and the algorithm


class Opset:
    DOMAIN, VERSION = 1, 2


class Entry:
    KEY, VALUE = 1, 2


class Graph:
    NODES, NAME, INITIALIZERS, SPARSE_INITIALIZERS = 1, 2, 5, 15
    DOC, INPUTS, OUTPUTS, VALUE_INFO, ANNOTATIONS = range(10, 15)


class Annotation:
    TENSOR, PARAMETERS = 1, 2


class Function:
    NODES, DEFAULTS = 7, 11


class Node:
    INPUTS, OUTPUTS, NAME, OP, ATTRIBUTES, DOC, DOMAIN = range(1, 8)


class Attribute:
    NAME, FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS, TENSORS, GRAPHS = range(1, 12)
    REFERENCE, SPARSE_TENSOR, SPARSE_TENSORS = 21, 22, 23


class ValueInfo:
    NAME, TYPE = 1, 2


class Type:
    TENSOR, SEQUENCE, MAP, OPAQUE, SPARSE_TENSOR, OPTIONAL = 1, 4, 5, 7, 8, 9
    # Within each of those:
    ELEMENT, SHAPE = 1, 2
    MAP_KEY, MAP_VALUE = 1, 2


class Shape:
    DIMENSIONS = 1
    # Within a dimension:
    LENGTH, SYMBOL = 1, 2


class Tensor:
    DIMS, DTYPE, _, FLOATS, INT32S, STRINGS, INT64S, NAME, RAW, DOUBLES, UINT64S = range(1, 12)
    EXTERNAL_DATA, LOCATION = 13, 14


class SparseTensor:
    VALUES, INDICES, DIMS = 1, 2, 3
