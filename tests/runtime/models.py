"""Small models whose right answers numpy can work out."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import FIXTURES
from tests.vendors.builders import tflite
from tests.vendors.builders.flat import build, scalar

PHOTOS = FIXTURES / "photos"
MIX = np.array([[1, -1, 0.25], [0.5, 0.5, 0], [0, -0.25, 1], [-1, 0, 0], [0, 1, 0]], np.float32)


def save_onnx(path, nodes, inputs, outputs, weights=(), *, dtype=onnx.TensorProto.FLOAT, **saving):
    """`inputs` and `outputs` map names to shapes, and `weights` to arrays."""
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info(name, dtype, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, dtype, shape) for name, shape in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in dict(weights).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path, **saving)
    return path


def cast_onnx(path, source, target):
    """From `x` to `y`, which are three elements of the two ONNX types."""
    x, y = (helper.make_tensor_value_info(n, t, [3]) for n, t in (("x", source), ("y", target)))
    graph = helper.make_graph([helper.make_node("Cast", ["x"], ["y"], to=target)], "net", [x], [y])
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def cast_tflite(path, source, target):
    """The same as a TFLite CAST. Between equal types it has no operator, and `y` is `x`."""
    tensors = [tflite.tensor("x", [3], source), tflite.tensor("y", [3], target)]
    operators = [tflite.operator([0], [1])] if source != target else []
    graph = tflite.subgraph(tensors, [0], [len(operators)], operators)
    cast = {0: scalar("b", 53), 3: scalar("i", 53)}
    path.write_bytes(build({0: scalar("I", 3), 1: [cast], 2: [graph], 4: [{}]}, b"TFL3"))
    return path


def mixer_onnx(path, shape=(1, 3, 16, 16), **saving):
    """Mixes each pixel's three channels into five."""
    nodes = [helper.make_node("Conv", ["image", "mix"], ["mixed"], name="mixer")]
    outputs = {"mixed": [shape[0], 5, *shape[2:]]}
    weights = {"mix": MIX[:, :, None, None]}
    return save_onnx(path, nodes, {"image": shape}, outputs, weights, **saving)


def mixer_mnn(path, layout="NC4HW4", *, batch=1, flat=False):
    """The same, with its output in NC4HW4. `flat` reshapes it, which fixes the input's size."""
    from MNN import expr

    expr.lazy_eval(True)
    shape = [batch, 16, 16, 3] if layout == "NHWC" else [batch, 3, 16, 16]
    image = expr.placeholder(shape, getattr(expr, layout), expr.float)
    image.name = "image"
    weights = expr.const(MIX, [5, 3, 1, 1], expr.NCHW, expr.float)
    bias = expr.const(np.zeros(5, np.float32), [5], expr.NCHW, expr.float)
    mixed = expr.conv2d(expr.convert(image, expr.NC4HW4), weights, bias)
    if flat:
        mixed = expr.reshape(expr.convert(mixed, expr.NCHW), [batch, 5 * 16 * 16])
    mixed.name = "mixed"
    expr.save([mixed], str(path))
    return path


def mixed(image):
    return np.einsum("oc,nchw->nohw", MIX, image)


def save_array(path, array):
    np.save(path, array)
    return path


def noise(*shape):
    return np.random.default_rng(1).uniform(-1, 1, shape).astype(np.float32)


def save_config(path, /, **changes):
    config = {"format": "RGB", "mean": [127.5] * 3, "normal": [1 / 128] * 3, "path": str(PHOTOS)}
    path.write_text(json.dumps({**config, **changes}))
    return path


def assert_one_line(outcome, code, *words):
    assert (outcome.code, outcome.stdout) == (code, ""), outcome
    assert outcome.stderr.count("\n") == 1, outcome.stderr
    for word in words:
        assert str(word) in outcome.stderr
