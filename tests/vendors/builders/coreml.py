"""Core ML models and packages, written by their field numbers in Apple's schema."""

import json
import struct

import numpy as np

from tests.vendors.builders.proto import Float, encode

MODEL = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"
ARRAY_DTYPES = {"f16": 65552, "f32": 65568, "i32": 131104}
MIL_DTYPES = {"bool": 1, "text": 2, "f16": 10, "f32": 11, "i8": 21, "i32": 23, "i4": 25, "u3": 39}


# Features


def array(*shape, dtype="f32", ranges=None, shapes=None):
    return {
        5: {
            1: list(shape),
            2: ARRAY_DTYPES[dtype],
            21: shapes and {1: [{1: list(each)} for each in shapes]},
            31: ranges and {1: [{1: least, 2: most} for least, most in ranges]},
        }
    }


def image(width, height, color=20):
    return {4: {1: width, 2: height, 3: color}}


def features(types):
    return [{1: name, 3: type_} for name, type_ in types.items()]


def model(type_number, body, inputs, outputs, *, state=None, metadata=None):
    state = {name: {8: {1: type_[5]}} for name, type_ in (state or {}).items()}
    description = {1: features(inputs), 10: features(outputs), 13: features(state), 100: metadata}
    return {1: 9, 2: description, type_number: body}


def pipeline(stages, inputs, outputs, names=()):
    return model(202, {1: list(stages), 2: list(names)}, inputs, outputs)


# Neural networks


def layer(name, number, parameters, inputs, outputs):
    return {1: name, 2: list(inputs), 3: list(outputs), number: parameters}


def floats(values):
    return {1: np.asarray(values, "<f4").tobytes()}


def dense(source="x", result="y", weights=None):
    """A network of one layer, from three numbers to two."""
    parameters = {1: 3, 2: 2, 20: weights or floats(range(6)), 21: floats([7, 8])}
    layers = [layer("fc", 140, parameters, [source], [result])]
    return model(500, {1: layers}, {source: array(3)}, {result: array(2)})


def classifier():
    linear = {1: [Float(0.5), Float(0.25)], 2: [Float(-1), Float(0)]}
    filters = {30: bytes([0x01, 0x23, 0x45]), 40: {1: 4, 101: linear}}
    bias = {30: b"\1\0", 40: {1: 8, 102: floats([0.5, 1.5])}}
    body = [layer("norm", 160, {1: 2, 15: floats([1, 2]), 16: {2: bytes(4)}}, ["c"], ["scores"])]
    layers = [
        layer("conv", 100, {1: 2, 2: 3, 20: [1, 1], 90: filters, 91: bias}, ["photo"], ["c"]),
        layer("repeat", 615, {1: 2, 4: {1: body}}, [], []),
    ]
    scaler = {10: Float(0.5), 20: Float(-1), 21: Float(-2), 22: Float(-3)}
    network = {1: layers, 2: {1: "photo", 10: scaler}, 100: {1: ["cat", "dog"]}}
    outputs = {"scores": {6: {2: {}}}, "label": {3: {}}}
    return model(403, network, {"photo": image(6, 4, color=30)}, outputs)


def vision_network():
    """A chain of the layers whose shapes follow from their parameters."""
    padding = {10: [{1: 1, 2: 1}] * 2}
    steps = [
        (100, {1: 1, 2: 3, 20: [1, 1], 30: [2, 2], 50: {1: padding}, 90: floats([1, 2, 3])}),
        (120, {10: [2, 2], 20: [1, 1], 32: {10: [1, 1]}}),
        (200, {10: padding}),
        (210, {1: [2, 2]}),
        (985, {1: [0, 2, 3, 1]}),
        (1280, {1: -1}),
        (1140, {1: [-1, 2]}),
        (1045, {5: 2, 6: 1, 8: floats([1, 2])}),
    ]
    layers = [layer("", *step, [f"t{n}"], [f"t{n + 1}"]) for n, step in enumerate(steps)]
    return model(500, {1: layers, 5: 1, 6: 1}, {"t0": image(6, 4)}, {"t8": array()})


# ML Programs


def tensor(dtype, *shape):
    dimensions = [{2: {}} if length < 0 else {1: {1: length}} for length in shape]
    return {1: {1: MIL_DTYPES[dtype], 2: len(shape), 3: dimensions}}


def inline(dtype, values, *shape):
    field = {"f32": 1, "i32": 2, "bool": 3, "text": 4}.get(dtype, 7)
    stored = floats(values) if dtype == "f32" else {1: values}
    return {2: tensor(dtype, *shape), 3: {1: {field: stored}}}


def op(type_, outputs, blocks=(), **arguments):
    """An operation. Each argument is the name of a value, or a value itself."""
    inputs = [
        {1: key, 2: {1: {1 if isinstance(bound, str) else 2: bound}}}
        for key, bound in arguments.items()
    ]
    return {1: type_, 2: inputs, 3: named(outputs), 4: list(blocks)}


def const(name, value):
    return {1: "const", 3: named({name: value[2]}), 5: {1: "val", 2: value}}


def named(types):
    return [{1: name, 2: type_} for name, type_ in types.items()]


def block(operations, outputs):
    return {2: list(outputs), 3: list(operations)}


def function(name, inputs, operations, outputs):
    blocks = {1: "CoreML8", 2: block(operations, outputs)}
    return {1: name, 2: {1: named(inputs), 2: "CoreML8", 3: blocks}}


class Blobs:
    """A file of weights, as `data`."""

    def __init__(self, path="@model_path/weights/weight.bin"):
        self.path, self.data = path, struct.pack("<II56x", 0, 2)

    def add(self, data, dtype, *shape):
        """Append a weight, and return the value that refers to it."""
        self.data += bytes(-len(self.data) % 64)
        offset = len(self.data)
        self.data += struct.pack("<IIQQ40x", 0xDEADBEEF, 0, len(data), offset + 64) + data
        return {2: tensor(dtype, *shape), 5: {1: self.path, 2: offset}}


def program(operations, x, y):
    """A program from the floats `x` to the floats `y`, which have these shapes."""
    main = function("main", {"x": tensor("f32", *x)}, operations, ["y"])
    ranges = [(1, 8) if n < 0 else (n, n) for n in x] if -1 in x else None
    inputs = {"x": array(*map(abs, x), ranges=ranges)}
    return model(502, {2: main}, inputs, {"y": array(*(() if -1 in y else y))})


def two_functions(blobs):
    """`prefill` and the default `decode`, which has state. They share a matrix of four bits."""
    data = blobs.add(bytes(range(16)), "i4", 4, 8)
    scale = blobs.add(np.arange(1, 9, dtype="<f2").tobytes(), "f16", 4, 2)
    matrix = op(
        "constexpr_blockwise_shift_scale", {"w": tensor("f16", 4, 8)}, data=data, scale=scale
    )

    def linear(rows):
        return op("linear", {"y": tensor("f16", rows, 4)}, x="x", weight="w")

    decode = [matrix, linear(1), op("write_state", {}, input="cache", data="y")]
    cache = {5: {1: tensor("f16", 1, 4)}}
    functions = [
        function("prefill", {"x": tensor("f16", -1, 8)}, [matrix, linear(-1)], ["y"]),
        function("decode", {"x": tensor("f16", 1, 8), "cache": cache}, decode, ["y"]),
    ]
    described = [
        {
            1: "prefill",
            2: features({"x": array(4, 8, dtype="f16", ranges=[(2, 64), (8, 8)])}),
            3: features({"y": array(dtype="f16")}),
        },
        {
            1: "decode",
            2: features({"x": array(1, 8, dtype="f16")}),
            3: features({"y": array(1, 4, dtype="f16")}),
            6: features({"cache": {8: {1: array(1, 4, dtype="f16")[5]}}}),
        },
    ]
    return {1: 9, 2: {20: described, 21: "decode"}, 502: {2: functions}}


def image_program():
    """It scales an image, and then convolves it in one branch of a condition."""
    pixels, result = tensor("f32", 1, 3, 4, 6), tensor("f32", 1, 2, 4, 6)
    filters = const("w", inline("f32", range(6), 2, 3, 1, 1))
    branches = [
        block([filters, op("conv", {"c": result}, x="biased", weight="w")], ["c"]),
        block([op("fill", {"f": result})], ["f"]),
    ]
    operations = [
        op("mul", {"scaled": pixels}, x="photo", y=inline("f32", [0.5])),
        op("add", {"biased": pixels}, x="scaled", y=inline("f32", [-1, -2, -3], 1, 3, 1, 1)),
        op("cond", {"y": result}, branches, pred=inline("bool", [1])),
    ]
    main = function("main", {"photo": pixels}, operations, ["y"])
    return model(502, {2: main}, {"photo": image(6, 4)}, {"y": array(1, 2, 4, 6)})


def package(stored, blobs=None, path="com.apple.CoreML/model.mlmodel"):
    items = {"A": {"name": "model.mlmodel", "path": path}}
    if blobs:
        items["B"] = {"name": "weights", "path": "com.apple.CoreML/weights"}
    manifest = {"fileFormatVersion": "1.0.0", "itemInfoEntries": items, "rootModelIdentifier": "A"}
    files = {"Manifest.json": json.dumps(manifest, indent=4).encode(), MODEL: encode(stored)}
    return files | ({WEIGHTS: blobs.data} if blobs else {})


def samples():
    last = model(400, {101: {1: [3, 5]}}, {"y": array(2)}, {"class": {1: {}}})
    inner = pipeline([dense()], {"x": array(3)}, {"y": array(2)})
    nested = pipeline([inner, last], {"x": array(3)}, {"class": {1: {}}}, ["first", "last"])
    return {
        "classifier.mlmodel": encode(classifier()),
        "network.mlmodel": encode(vision_network()),
        "pipeline.mlmodel": encode(nested),
        "program.mlmodel": encode(image_program()),
    }


def bundles():
    blobs = Blobs()
    stored = two_functions(blobs)
    return {
        "functions": package(stored, blobs),
        "inner": {"model.mlmodel": encode(stored), "weights/weight.bin": blobs.data},
        "network": package(dense()),
    }
