"""`.ort` files: as onnxruntime converts them, and by the slots of the schema for rarer ones."""

import tempfile
from pathlib import Path

from tests.vendors.builders.flat import build, scalar, vector

FLOAT, INT8, INT64, STRING, BOOL = 1, 3, 7, 8, 9


def converted(onnx_model, level="ORT_DISABLE_ALL"):
    """`onnx_model` is a path or bytes."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath = str(path := Path(folder, "m.ort"))
        onnxruntime.InferenceSession(onnx_model, options, providers=["CPUExecutionProvider"])
        return path.read_bytes()


def tensor_type(dtype, shape=None):
    """A dimension is a number, a name, or None if it is unknown."""

    def dimension(length):
        if isinstance(length, str):
            return {0: {0: scalar("b", 2), 2: length}}
        return {0: {} if length is None else {0: scalar("b", 1), 1: scalar("q", length)}}

    stated = None if shape is None else {0: [*map(dimension, shape)]}
    return {1: scalar("B", 1), 2: {0: scalar("i", dtype), 1: stated}}


def tensor(name, dtype, shape, data=None, *, strings=None, external=None):
    fields = {0: name, 2: vector("q", shape), 3: scalar("i", dtype), 4: data, 5: strings}
    return fields | {6: scalar("q", external)}


def node(op, inputs, outputs, **attributes):
    """An attribute is an integer or a graph."""
    listed = [
        {0: name, 7: value} if isinstance(value, dict) else {0: name, 4: scalar("q", value)}
        for name, value in attributes.items()
    ]
    return {5: op, 8: inputs, 9: outputs, 10: listed}


def graph(nodes, inputs, outputs, types=None, initializers=(), sparse=()):
    declared = [{0: name, 2: type_} for name, type_ in (types or {}).items()]
    return {0: [*initializers], 1: declared, 2: nodes, 5: inputs, 6: outputs, 7: [*sparse]}


def session(main, version="6"):
    opsets = [{0: "com.microsoft", 1: scalar("q", 1)}, {0: "", 1: scalar("q", 17)}]
    return build({0: version, 1: {1: opsets, 2: "builder", 7: main}}, b"ORTM")


def branching():
    """The If is stored before the node whose result its branches read."""
    pair = tensor_type(FLOAT, [2])

    def branch(data):
        weight = tensor("k", FLOAT, [2], data)
        nodes = [node("Add", ["relu", "k"], ["sum"])]
        return graph(nodes, [], ["sum"], {"relu": pair, "sum": pair}, [weight])

    nodes = [
        node("If", ["c"], ["y"], then_branch=branch(b"12345678"), else_branch=branch(b"abcdefgh")),
        node("Relu", ["x"], ["relu"]),
    ]
    types = {"c": tensor_type(BOOL, []), "x": pair, "relu": pair, "y": pair}
    return session(graph(nodes, ["c", "x"], ["y"], types))


def quantized():
    nodes = [node("DequantizeLinear", ["x", "scale", ""], ["y"], axis=1)]
    types = {"x": tensor_type(INT8, ["batch", 2]), "y": tensor_type(FLOAT, [None, 2])}
    scale = tensor("scale", FLOAT, [2], b"\0\0\0\x3f\0\0\0\x40")
    return session(graph(nodes, ["x", "scale"], ["y"], types, [scale]), "5")


def rare_constants():
    sequence = {1: scalar("B", 2), 2: {0: tensor_type(FLOAT)}}
    types = {
        "x": tensor_type(FLOAT),
        "y": {1: scalar("B", 3), 2: {0: scalar("i", INT64), 1: sequence}},
    }
    sparse = {
        0: tensor("sparse", FLOAT, [1], bytes(4)),
        1: tensor("", INT64, [1], bytes(8)),
        2: vector("q", [10, 10]),
    }
    constants = [tensor("words", STRING, [2], strings=["cat", "mouse"]), tensor("e", FLOAT, [0])]
    nodes = [node("Mystery", ["x", "sparse", "words"], ["y"])]
    return session(graph(nodes, ["x"], ["y"], types, constants, [sparse]), "4")


def samples():
    return {builder.__name__: builder() for builder in (branching, quantized, rare_constants)}
