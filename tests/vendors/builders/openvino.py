"""Small models in OpenVINO IR, written layer by layer."""

from typing import NamedTuple
from xml.sax.saxutils import quoteattr

import numpy as np

NUMPY_TYPES = {"f16": "<f2", "f32": "<f4", "i8": "i1", "u8": "u1", "i32": "<i4", "i64": "<i8"}


class Port(NamedTuple):
    layer: int
    id: int
    shape: tuple
    dtype: str


def tag(name, /, *children, **attributes):
    stated = {key: value for key, value in attributes.items() if value is not None}
    listed = "".join(f" {key}={quoteattr(str(value))}" for key, value in stated.items())
    return f"<{name}{listed}>{''.join(children)}</{name}>" if children else f"<{name}{listed}/>"


def entries(name, /, **values):
    """A group of `rt_info`."""
    return tag(name, *(tag(key, value=value) for key, value in values.items()))


def _port(port_id, shape, layout=None, **attributes):
    dims = (tag("dim", str(length)) for length in shape)
    rt_info = [tag("rt_info", tag("attribute", name="layout", version=0, layout=layout))]
    return tag("port", *dims, *(rt_info if layout else []), id=port_id, **attributes)


class Net:
    """A graph. A body is a `Net` that is given the weights of its model."""

    def __init__(self, weights=None):
        self.layers, self.edges = [], []
        self.weights = bytearray() if weights is None else weights

    def add(self, op, inputs, shape=None, dtype="f32", *, outputs=1, name=None, **options):
        """Add a layer and return its last output. Options that are not taken here are its data."""
        layer, shape = len(self.layers), inputs[0].shape if shape is None else shape
        precision = {"f16": "FP16", "f32": "FP32"}.get(dtype, dtype.upper())
        port = {key: options.pop(key, None) for key in ("names", "layout")}
        ids = range(len(inputs), len(inputs) + outputs)
        attributes = {"version": options.pop("version", "opset1")}
        attributes["output_names"] = options.pop("output_names", None)
        children = [
            *(tag(key, body.graph()) for key, body in options.pop("bodies", {}).items()),
            tag("data", **options),
            tag("input", *(_port(i, source.shape) for i, source in enumerate(inputs))),
            tag("output", *(_port(i, shape, precision=precision, **port) for i in ids)),
        ]
        name = name or f"{op}_{layer}"
        self.layers.append(tag("layer", *children, id=layer, name=name, type=op, **attributes))
        for index, source in enumerate(inputs):
            ends = {"from-layer": source.layer, "from-port": source.id, "to-layer": layer}
            self.edges.append(tag("edge", **ends, **{"to-port": index}))
        return Port(layer, len(inputs) + outputs - 1, tuple(shape), dtype)

    def declare(self, op, shape, dtype, declared=None, **options):
        port = self.add(op, [], shape, dtype, element_type=dtype, SHAPE="", **options)
        declared = ",".join(map(str, shape)) if declared is None else declared
        self.layers[-1] = self.layers[-1].replace('SHAPE=""', f'shape="{declared}"')
        return port

    def input(self, name, shape, dtype="f32", **options):
        return self.declare("Parameter", shape, dtype, name=name, **{"names": name, **options})

    def const(self, values, dtype="f32", shape=None, **options):
        """Add a constant, given as numbers or as packed bytes. Equal ones share their bytes."""
        if not isinstance(values, bytes):
            array = np.array(values, NUMPY_TYPES[dtype])
            values, shape = array.tobytes(), array.shape if shape is None else shape
        if values not in self.weights:
            self.weights += values
        place = {"offset": self.weights.index(values), "size": len(values)}
        return self.declare("Const", shape, dtype, **place, **options)

    def weight(self, *shape, **options):
        values = np.random.default_rng(len(self.layers)).normal(size=shape)
        return self.const(values, **options)

    def convert(self, port, dtype="f32", **options):
        return self.add("Convert", [port], None, dtype, destination_type=dtype, **options)

    def dequantize(self, port, scale, zero_point=None):
        port = self.convert(port)
        if zero_point is not None:
            port = self.add("Subtract", [port, self.const(zero_point)])
        return self.add("Multiply", [port, self.const(scale, name="scale")])

    def fake_quantize(self, port, *limits, levels=256, **options):
        return self.add("FakeQuantize", [port, *map(self.const, limits)], levels=levels, **options)

    def output(self, port, **options):
        self.add("Result", [port], outputs=0, **options)
        return self

    def graph(self):
        return tag("layers", "\n".join(self.layers)) + tag("edges", "\n".join(self.edges))

    def xml(self, *extra, version=11):
        net = tag("net", self.graph(), *extra, name="net", version=version)
        return f'<?xml version="1.0"?>\n{net}\n'

    def files(self, *extra, **options):
        return {"m.xml": self.xml(*extra, **options).encode(), "m.bin": bytes(self.weights)}


def relu(name="x", shape=(1, 3, 4, 4), dtype="f32", **options):
    net = Net()
    return net.output(net.add("ReLU", [net.input(name, shape, dtype, **options)], None, dtype))


def classifier():
    """A product of rounded activations and 8-bit weights, with a scale for each of 3 classes."""
    net = Net()
    image = net.input("image", (1, 1, 2, 2), layout="[N,C,H,W]")
    rounded = net.fake_quantize(image, -1, 4.1, -1, 4.1, name="rounded")
    flat = net.add("Reshape", [rounded, net.const([1, 4], "i64")], (1, 4), special_zero="false")
    codes = net.const(np.arange(12).reshape(3, 4), "u8", name="w")
    matrix = net.dequantize(codes, [[0.5], [0.25], [2]], [[1], [2], [3]])
    options = {"transpose_a": "false", "transpose_b": "true", "names": "scores"}
    return net.output(net.add("MatMul", [flat, matrix], (1, 3), **options))


def stateful():
    """A running total of the rows that either branch of an If gives."""
    net = Net()
    x, flag = net.input("x", (-1, 4), declared="1..8,4"), net.input("flag", (), "boolean")
    bodies = {key: Net(net.weights) for key in ("then_body", "else_body")}
    for body in bodies.values():
        operands = [body.input("x", (-1, 4)), body.const(np.eye(4), name="w")]
        body.output(body.add("MatMul", operands))
    rows = net.add("If", [flag, x], (-1, 4), bodies=bodies, version="opset8")
    state = {"variable_id": "total", "version": "opset6"}
    total = net.add("ReadValue", [net.const([[1, 2, 3, 4]])], **state)
    row = net.add("ReduceSum", [rows, net.const([0], "i64")], (1, 4), keep_dims="true")
    total = net.add("Add", [total, row], names="sum")
    net.add("Assign", [total], **state)
    return net.output(total)


def samples():
    options = entries("cli_parameters", mean_values="x[1,2,3]", scale_values="[255]")
    return {"legacy": relu().xml(tag("meta_data", options), version=10).encode()}


def bundles():
    model_info = entries("model_info", labels="a b c", scale_values=255, resize_type="crop")
    return {
        "classifier": classifier().files(tag("rt_info", model_info)),
        "stateful": stateful().files(),
    }
