"""Small MNN files, built table by table. The numbers are slots and enums of MNN's schema."""

import struct

from tests.vendors.builders.flat import build, scalar, vector

FLOAT32, INT32, UINT8, INT8 = 1, 3, 4, 6
NCHW, NHWC, NC4HW4, NHWC4 = range(4)
CONVOLUTION, DEPTHWISE, DECONVOLUTION, CONV_INT8 = 12, 13, 17, 513
INT8_TO_FLOAT, FLOAT_TO_INT8 = 514, 517


def op(type_, inputs, outputs, tag=None, parameter=None, *, name=None, data_file=None):
    return {
        0: vector("i", inputs),
        1: scalar("B", tag),
        2: parameter,
        3: name,
        4: vector("i", outputs),
        5: scalar("i", type_),
        7: data_file,
    }


def input_op(index, dims, dtype=None, layout=None):
    parameter = {0: vector("i", dims), 1: scalar("i", dtype), 2: scalar("b", layout)}
    return op(34, None, [index], 21, parameter)


def relu(source, result):
    return op(69, [source], [result], 51, {0: scalar("f", 0)})


def blob(dims, *, layout=NCHW, dtype=FLOAT32, floats=None, ints=None, external=None):
    return {
        0: vector("i", dims),
        1: scalar("b", layout),
        2: scalar("i", dtype),
        5: vector("i", ints),
        7: vector("f", floats),
        9: vector("q", external),
    }


def const(index, dims, **contents):
    return op(11, None, [index], 7, blob(dims, **contents))


def convolution(source, result, channels, *, type_=CONVOLUTION, data_file=None, **parts):
    """A 1x1 convolution between `channels`, which are its input's and its output's."""
    parameter = {
        0: {10: scalar("i", channels[1]), 11: scalar("i", channels[0])},
        1: vector("f", parts.get("weight")),
        2: vector("f", parts.get("bias")),
        3: parts.get("coding"),
        4: parts.get("int8"),
        6: vector("q", parts.get("external")),
    }
    return op(type_, [source], [result], 9, parameter, name="conv", data_file=data_file)


def coding(kind, buffer=None, alpha=None, *, lowest=None, pairs=None, bits=None):
    return {
        0: buffer,
        1: vector("f", alpha),
        2: scalar("i", kind),
        4: scalar("f", 1),
        7: scalar("i", bits),
        8: scalar("i", lowest),
        9: scalar("i", pairs),
    }


def cast(type_, source, result, scales, zero_point=None):
    return op(type_, [source], [result], 74, {3: vector("f", scales), 6: scalar("b", zero_point)})


def description(index, *, scale=None, zero=0, shape=None):
    quantization = {0: scalar("f", scale), 1: scalar("f", zero), 4: scalar("i", INT8)}
    return {0: shape and blob(shape), 1: scalar("i", index), 4: scale and quantization}


def net(names, ops, *, outputs=None, descriptions=None, subgraphs=None):
    return build(
        {
            0: "biz",
            1: descriptions,
            2: {2: "3.1.0"},
            3: ops,
            4: outputs,
            6: scalar("b", 3),
            7: names,
            10: subgraphs,
        }
    )


def one_convolution(*, descriptions=None, **parts):
    """From two channels to three."""
    ops = [input_op(0, [1, 2, 4, 4]), convolution(0, 1, (2, 3), **parts), relu(1, 2)]
    return net(["x", "inner", "y"], ops, descriptions=descriptions)


def old_int8():
    int8 = {0: bytes(range(6)), 1: vector("i", [7, 8, 9]), 2: vector("f", [0.5, 0.25, 0.125])}
    ops = [
        input_op(0, [1, 2, 4, 4]),
        cast(FLOAT_TO_INT8, 0, 1, [4, 4]),
        convolution(1, 2, (2, 3), type_=CONV_INT8, int8=int8),
        cast(INT8_TO_FLOAT, 2, 3, [1, 2, 3], -5),
    ]
    return net(["x", "x_int8", "y_int8", "y"], ops)


def new_int8():
    return one_convolution(
        coding=coding(4, bytes(range(6)), [1, 2, 4], lowest=-127),
        bias=[0, 0, 0],
        descriptions=[description(index, scale=0.5, zero=-3) for index in range(3)],
    )


def with_subgraph():
    body = {0: "body", 3: ["x", "k"], 4: [input_op(0, [1]), const(1, [2], floats=[3, 4])]}
    ops = [input_op(0, [-1, 8], INT32, NHWC), const(1, [2], floats=[1, 2]), op(600, [0, 1], [2])]
    return net(["x", "k", "y"], ops, outputs=["y"], subgraphs=[body])


def fused_linear(*, external=False):
    """Two projections from two channels, after a layer norm. Externally, 72 bytes."""
    if external:
        parts = [{"external": [offset, 24, 0]} for offset in (0, 24)]
        norm = {5: vector("q", [56, 8, 8])}
    else:
        parts, norm = [{"weight": range(6)}] * 2, {2: vector("f", [1, 2])}
    convolutions = [convolution(0, 1, (2, 3), **part)[2] for part in parts]
    parameter = {0: convolutions, 1: scalar("B", 0), 2: scalar("B", 1), 3: norm}
    fused = op(307, [0], [1, 2], 103, parameter, name="qk")
    return net(["x", "q", "k"], [input_op(0, [1, 2, 1, 1]), fused])


def samples():
    return {
        "float": one_convolution(weight=range(6), bias=[1, 2, 3]),
        "static": one_convolution(
            weight=range(6), descriptions=[description(i, shape=[1, 3, 4, 4]) for i in (1, 2)]
        ),
        "half": one_convolution(coding=coding(3, struct.pack("<6e", *range(6)))),
        "coded": one_convolution(coding=coding(1, bytes(20), [-1, 0.5] * 3, lowest=-8, pairs=3)),
        "old_int8": old_int8(),
        "new_int8": new_int8(),
        "fused": fused_linear(),
        "subgraph": with_subgraph(),
    }


def bundles():
    program = one_convolution(external=[0, 24, 12])
    return {
        "external": {"m.mnn": program, "m.mnn.weight": struct.pack("<9f", *range(9))},
        "external_fused": {"m.mnn": fused_linear(external=True), "m.mnn.weight": bytes(range(72))},
    }
