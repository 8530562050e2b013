import json
import math
import shutil
from contextlib import ExitStack

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

from modelfmt.errors import UnsupportedFileError
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import Meter
from modelfmt.runtime.engines import onnx_folding, onnx_layers
from modelfmt.runtime.layer_errors import (
    MAX_INPUTS,
    LayerError,
    check_rankable,
    choose_inputs,
    rank_layers,
)
from modelfmt.runtime.program import open_runnable
from tests.runtime.models import save_config, save_onnx
from tests.support import FIXTURES, modelfmt_cli

IMAGE = (1, 3, 8, 8)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The child's modules write to the current folder.


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.4, shape).astype(np.float32)


def samples(**shapes):
    return [
        {name: normal([seed, index], *shape) for index, (name, shape) in enumerate(shapes.items())}
        for seed in range(4)
    ]


def convolutions(path="a.onnx", *, bad=None, named=True, opset=17, **saving):
    """Four blocks of Conv, BatchNormalization and Relu. Block `bad` quantizes badly.

    Its first channel is huge, and sets the range for the others. The next block ignores that one,
    so the rounded tensor has a fine SNR of its own.
    """
    nodes, weights, source = [], {}, "x"
    for index in range(4):
        filters, gain = normal(index, 8, 8 if index else 3, 1, 1), np.ones(8, np.float32)
        if index == bad:
            gain[0] = 100
        if index - 1 == bad:
            filters[:, 0] = 0
        statistics = {
            "gain": gain,
            "shift": gain / (4 + index),
            "mean": 0 * gain,
            "variance": gain**0,
        }
        statistics = {f"{name}{index}": array for name, array in statistics.items()}
        weights |= {f"filters{index}": filters, **statistics}
        for op, name, result, constants in (
            ("Conv", "conv", "sums", [f"filters{index}"]),
            ("BatchNormalization", "norm", "normal", statistics),
            ("Relu", "relu", "y", []),
        ):
            name = f"{name}{index}" if named else None
            nodes.append(helper.make_node(op, [source, *constants], [f"{result}{index}"], name))
            source = f"{result}{index}"
    save_onnx(path, nodes, {"x": IMAGE}, {source: [1, 8, 8, 8]}, weights)
    model = onnx.load(path)
    model.opset_import[0].version = opset
    onnx.save(model, path, **saving)
    return path


def products(path="a.onnx"):
    """Two inputs, and two pairs of MatMul and Add. Folding makes a Gemm of each pair."""
    nodes = [
        helper.make_node("Mul", ["x", "gate"], ["gated"], "gating"),
        helper.make_node("MatMul", ["gated", "w0"], ["product0"], "dense0"),
        helper.make_node("Add", ["product0", "b0"], ["sum0"], "bias0"),
        helper.make_node("Tanh", ["sum0"], ["hidden"], "tanh"),
        helper.make_node("MatMul", ["hidden", "w1"], ["product1"], "dense1"),
        helper.make_node("Add", ["product1", "b1"], ["y"], "bias1"),
    ]
    weights = {"w0": normal(0, 6, 6), "b0": normal(1, 6), "w1": normal(2, 6, 6), "b1": normal(3, 6)}
    return save_onnx(path, nodes, {"x": [1, 5, 6], "gate": [1, 5, 6]}, {"y": [1, 5, 6]}, weights)


IMAGES, SEQUENCES = samples(x=IMAGE), samples(x=(1, 5, 6), gate=(1, 5, 6))


class Reader:
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def quantize(source, feeds, *, skip=(), fold=True, **options):
    """Quantize with onnxruntime, after our folding or without it."""
    if fold or skip:
        folding = onnx_folding.fold(source)
        assert set(skip) <= set(folding.names)
        source, skip = (
            (folding.path, folding.folded_names(skip)) if fold else (folding.unfolded_path, skip)
        )
        source = shutil.copy(source, "prepared.onnx")
    quantization.quantize_static(source, "b.onnx", Reader(feeds), nodes_to_exclude=skip, **options)
    return "b.onnx"


def rank(a, b, feeds):
    assert onnx_layers.find_obstacle(a, b, a) is None
    ranking = onnx_layers.Ranking(a, b, feeds)
    return {layer.name: layer for layer in map(ranking.measure, range(len(ranking.layers)))}


def worst(layers):
    return min(layers.values(), key=lambda layer: layer.snr_db)


def snr(a, b, feeds):
    """Run both models as they are written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = (onnxruntime.InferenceSession(path, options) for path in (a, b))
    x, y = (np.array([each.run(None, feed)[0] for feed in feeds], float) for each in sessions)
    return 10 * math.log10(np.sum(x**2) / np.sum((x - y) ** 2))


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_the_bad_layer_is_worst_and_the_next_does_not_inherit_its_error(bad):
    a = convolutions(bad=bad)
    layers = rank(a, quantize(a, IMAGES, per_channel=True), IMAGES)
    assert list(layers) == ["conv0", "conv1", "conv2", "conv3"]
    culprit = layers.pop(f"conv{bad}")
    assert culprit.skip == (f"conv{bad}", f"conv{bad + 1}")
    assert culprit.snr_db < worst(layers).snr_db - 15
    assert culprit.snr_db == pytest.approx(snr(a, "b.onnx", IMAGES), abs=0.5)
    assert culprit.activation_snr_db > 30  # A dropped Relu's clipping is no error.


def test_weights_count():
    weights = {"fine": normal(0, 6, 6), "coarse": normal(1, 6, 6)}
    weights["fine"][:, 0], weights["coarse"][0] = 0, 100  # The large weights meet only zeros.
    nodes = [
        helper.make_node("MatMul", ["x", "fine"], ["hidden"], "first"),
        helper.make_node("MatMul", ["hidden", "coarse"], ["y"], "second"),
    ]
    a, feeds = save_onnx("a.onnx", nodes, {"x": [9, 6]}, {"y": [9, 6]}, weights), samples(x=(9, 6))
    layer = worst(rank(a, quantize(a, feeds), feeds))
    assert (layer.name, layer.skip) == ("second", ("second",))
    assert layer.snr_db < 15 < 30 < layer.activation_snr_db
    step = 100 / 127
    noise = weights["coarse"] - np.round(weights["coarse"] / step) * step
    expected = 20 * math.log10(np.linalg.norm(weights["coarse"]) / np.linalg.norm(noise))
    assert layer.weight_snr_db == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize(
    ("build", "feeds"),
    [
        (convolutions, IMAGES),
        (lambda: convolutions(named=False, opset=11), IMAGES),
        (products, SEQUENCES),
    ],
    ids=["named", "unnamed", "fused"],
)
def test_skipping_a_layers_names_leaves_none_of_its_error(build, feeds, fold):
    a = build()
    layers = rank(a, quantize(a, feeds, fold=fold), feeds)
    assert len(layers) >= 3
    for layer in layers.values():
        assert (layer.problem, layer.skip[0]) == (None, layer.name)
        assert layer.name not in rank(a, quantize(a, feeds, skip=layer.skip, fold=fold), feeds)


def test_fused_and_unnamed_nodes_go_by_the_float_models_names():
    a = products()
    assert list(rank(a, quantize(a, SEQUENCES), SEQUENCES)) == ["gating", "dense0", "dense1"]
    a = convolutions(named=False)
    assert list(rank(a, quantize(a, IMAGES), IMAGES)) == ["sums0", "sums1", "sums2", "sums3"]
    assert onnx_folding.fold(convolutions()).folded_names(["norm2"]) == ["conv2"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation_type": quantization.QuantType.QInt16},
        dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8),
        {"extra_options": {"ActivationSymmetric": True, "AddQDQPairToWeight": True}},
        {"extra_options": {"UseQDQContribOps": True, "DedicatedQDQPair": True}},
    ],
    ids=["default", "int16", "uint8", "symmetric", "contrib"],
)
def test_the_errors_of_a_model_from_onnxruntime_add_up_to_its_own(options):
    a = convolutions()
    layers = rank(a, quantize(a, IMAGES, fold=False, **options), IMAGES)
    noise = sum(10 ** (-layer.snr_db / 10) for layer in layers.values())
    assert -10 * math.log10(noise) == pytest.approx(snr(a, "b.onnx", IMAGES), abs=2)


@pytest.mark.parametrize("float_weights", [False, True])
def test_a_smoothed_layer_is_measured_with_its_scaling(float_weights):
    """As SmoothQuant does, scale an input down and the weights up, under new names."""
    a = save_onnx(
        "a.onnx",
        [helper.make_node("MatMul", ["x", "w"], ["y"], "dense")],
        {"x": [9, 6]},
        {"y": [9, 6]},
        {"w": normal(0, 6, 6)},
    )
    model, feeds = onnx.load(a), samples(x=(9, 6))
    factors = np.arange(1, 7, dtype=np.float32)
    scaled = {"down": 1 / factors, "up": normal(0, 6, 6) * factors[:, None]}
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in scaled.items())
    model.graph.node[0].input[:] = "even", "up"
    model.graph.node.insert(0, helper.make_node("Mul", ["x", "down"], ["even"], "smooth"))
    onnx.save(model, "smooth.onnx")
    options = {
        "op_types_to_quantize": ["MatMul"],
        "extra_options": {"AddQDQPairToWeight": float_weights},
    }
    b = quantize("smooth.onnx", feeds, fold=False, **options)
    [layer] = rank(a, b, feeds).values()
    assert (layer.name, layer.skip) == ("dense", ("dense",))
    assert layer.snr_db == pytest.approx(snr(a, b, feeds), abs=0.01)


def test_a_layer_whose_tensor_the_float_model_lacks_is_not_measured():
    a = convolutions()
    model = onnx.load(quantize(a, IMAGES))
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["renamed" if name == "y1" else name for name in names]
    onnx.save(model, "b.onnx")
    layers = rank(a, "b.onnx", IMAGES)
    assert layers.pop("conv1").problem == "the float model has no tensor 'renamed'"
    assert all(layer.snr_db > 25 for layer in layers.values())


def test_a_layer_that_the_engine_refuses_is_not_measured():
    a = convolutions()
    model = onnx.load(quantize(a, IMAGES))
    next(node for node in model.graph.node if node.input[0] == "y1").input[1] = "no_such_scale"
    onnx.save(model, "b.onnx")
    layers = rank(a, "b.onnx", IMAGES)
    assert "no_such_scale" in layers.pop("conv1").problem
    assert all(layer.snr_db > 25 for layer in layers.values())


def test_a_quantized_branch_is_not_measured():
    def save(path, *nodes):
        result = helper.make_tensor_value_info("result", onnx.TensorProto.FLOAT, [6])
        body = helper.make_graph(nodes, "body", [], [result])
        branch = helper.make_node(
            "If", ["yes"], ["y"], "choice", then_branch=body, else_branch=body
        )
        weights = {"yes": np.array(True), "step": np.array(0.1, np.float32)}
        return save_onnx(path, [branch], {"x": [6]}, {"y": [6]}, weights)

    a = save("a.onnx", helper.make_node("Identity", ["x"], ["result"]))
    b = save(
        "b.onnx",
        helper.make_node("QuantizeLinear", ["x", "step"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "step"], ["result"]),
    )
    assert "only the main graph" in rank(a, b, samples(x=[6]))["choice"].problem


def test_a_layer_that_makes_an_output_infinite_is_not_measured():
    nodes = [
        helper.make_node("Mul", ["x", "x"], ["square"], "squaring"),
        helper.make_node("Reciprocal", ["square"], ["y"], "inverse"),
    ]
    a, feeds = save_onnx("a.onnx", nodes, {"x": [9, 6]}, {"y": [9, 6]}), samples(x=(9, 6))
    [layer] = rank(a, quantize(a, feeds), feeds).values()
    assert layer.snr_db is None
    assert "output 'y'" in layer.problem


def test_a_class_index_is_judged_only_if_no_output_holds_floats():
    model = onnx.load(products())
    model.graph.node.append(helper.make_node("ArgMax", ["y"], ["best"], "choice", axis=2))
    model.graph.output.append(helper.make_tensor_value_info("best", onnx.TensorProto.INT64, None))
    onnx.save(model, "both.onnx")
    del model.graph.output[0]
    onnx.save(model, "index.onnx")
    plain, both, index = (
        rank(a, quantize(a, SEQUENCES), SEQUENCES) for a in ("a.onnx", "both.onnx", "index.onnx")
    )
    assert both["dense0"].snr_db == pytest.approx(plain["dense0"].snr_db)
    assert index["dense0"].snr_db not in (None, plain["dense0"].snr_db)


def test_unnamed_nodes_that_share_a_bias_are_measured():
    """onnxruntime copies the bias for each, under names that the float model does not have."""
    nodes = [helper.make_node("Gemm", [x, "w" + y, "bias"], [y]) for x, y in ("ab", "bc", "cd")]
    weights = {"w" + y: normal(ord(y), 6, 6) for y in "bcd"} | {"bias": normal(0, 6)}
    a, feeds = save_onnx("a.onnx", nodes, {"a": [9, 6]}, {"d": [9, 6]}, weights), samples(a=(9, 6))
    layers = rank(a, quantize(a, feeds, fold=False), feeds)
    assert {name: layer.problem for name, layer in layers.items()} == dict.fromkeys("bcd")


def test_unsuitable_pairs_are_refused():
    a, other = convolutions(), products("other.onnx")
    b = quantize(a, IMAGES, fold=False)
    model, wider = onnx.load(a), "wider.onnx"
    model.graph.initializer[0].dims[0] = 16
    onnx.save(model, wider)
    quantization.quantize_dynamic(other, "dynamic.onnx")
    for first, second, words in [
        (a, a, "nothing in it is quantized"),
        (b, a, "give the float model first"),
        (b, b, "quantized too"),
        (other, b, "do not match"),
        (wider, b, "do not match"),
        (other, "dynamic.onnx", "QDQ form"),
    ]:
        assert words in onnx_layers.find_obstacle(first, second, first)


@pytest.fixture
def runnable():
    with ExitStack() as cleanup:

        def call(path):
            store = cleanup.enter_context(open_store(str(path)))
            return cleanup.enter_context(open_runnable(store, store.names[0]))

        yield call


def test_the_check_names_the_file(runnable):
    colors = runnable(FIXTURES / "colors.onnx")
    with pytest.raises(UnsupportedFileError, match=r"colors\.tflite.*two ONNX models.*TFLite"):
        check_rankable(colors, runnable(FIXTURES / "colors.tflite"))
    with pytest.raises(UnsupportedFileError, match=r"colors\.onnx.*nothing in it is quantized"):
        check_rankable(colors, colors)


def test_from_external_data_to_a_container_and_back_to_the_config(runnable, tmp_path):
    (tmp_path / "float").mkdir()
    external = {"save_as_external_data": True, "size_threshold": 0, "location": "weights"}
    a = convolutions("float/a.onnx", bad=1, named=False, **external)
    config = save_config(tmp_path / "config.json")
    assert modelfmt_cli("quantize", a, "b.bin", config).code == 0
    endless, progress = iter(lambda: [IMAGES[0]["x"]], None), []
    meter = Meter(MAX_INPUTS, lambda done, total: progress.append(done))
    layers = rank_layers(runnable(a), runnable("b.bin"), endless, meter)
    assert [layer.problem for layer in layers] == [None] * 4
    assert layers[0].skip == ("sums1", "sums2")
    assert layers == sorted(layers, key=lambda layer: layer.snr_db)
    assert progress[-1] == MAX_INPUTS
    assert sorted(file.name for file in (tmp_path / "float").iterdir()) == ["a.onnx", "weights"]

    save_config(config, skip_quant_op_names=layers[0].skip)
    assert modelfmt_cli("quantize", a, "mixed.onnx", config).code == 0
    assert snr(a, "mixed.onnx", IMAGES[:1]) > layers[0].snr_db + 15


def test_inputs_are_chosen_evenly():
    assert choose_inputs("abc") == ["a", "b", "c"]
    assert choose_inputs(range(10 * MAX_INPUTS)) == list(range(0, 10 * MAX_INPUTS, 10))


def test_json_is_strict():
    layer = LayerError("pad", "Pad", ("pad",), snr_db=math.inf, activation_snr_db=math.inf)
    found = json.loads(json.dumps(layer.to_json(), allow_nan=False))
    assert (found["snr_db"], found["identical"], found["skip"]) == (None, True, ["pad"])
