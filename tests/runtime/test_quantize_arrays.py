"""`quantize` on .npy and .npz files, and the figures that it reports and stores."""

import json
import os
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import modelfmt
from modelfmt.runtime.engines.onnx_quantizer import _is_transformer, _prepare_transformer
from tests.runtime.models import PHOTOS, assert_one_line, mixer_mnn, mixer_onnx, noise, save_onnx
from tests.support import modelfmt_cli, readmodel, report
from tests.vendors.builders import mnn
from tests.vendors.builders.flat import build, scalar

WORDS, WIDTH = 50, 16


@pytest.fixture
def quantize(tmp_path):
    def call(source, path, *flags, target="out.bin", **config):
        (file := tmp_path / "config.json").write_text(json.dumps({"path": str(path), **config}))
        return modelfmt_cli("quantize", source, tmp_path / target, file, *flags)

    return call


def encoder_onnx(path):
    """An embedding, masked attention and a product, with one channel far larger than the rest."""
    random = np.random.default_rng(0)
    gain = np.float32([300] + [1] * (WIDTH - 1))
    weights = {name: random.normal(0, 0.25, (WIDTH, WIDTH)) / gain[:, None] for name in "qkv"}
    weights |= {"table": random.normal(size=(WORDS, WIDTH)), "gain": gain, "one": 1, "low": -3e38}
    weights |= {"out": random.normal(size=(6, WIDTH))}
    make = helper.make_node
    nodes = [
        make("Gather", ["table", "input_ids"], ["embedded"]),
        make("Mul", ["embedded", "gain"], ["x"]),
        *(make("MatMul", ["x", name], [name.upper()], name=f"project_{name}") for name in "qkv"),
        make("Transpose", ["K"], ["keys"], perm=[0, 2, 1]),
        make("MatMul", ["Q", "keys"], ["scores"]),
        make("Cast", ["attention_mask"], ["mask"], to=onnx.TensorProto.FLOAT),
        make("Sub", ["one", "mask"], ["is_padding"]),
        make("Mul", ["is_padding", "low"], ["penalty"]),
        make("Add", ["scores", "penalty"], ["masked"]),
        make("Softmax", ["masked"], ["attention"]),
        make("MatMul", ["attention", "V"], ["context"]),
        make("Flatten", ["context"], ["rows"], axis=2),
        make("Gemm", ["rows", "out"], ["tokens"], transB=1),
    ]
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [1, "length"])
        for name in ("input_ids", "attention_mask")
    ]
    outputs = [helper.make_tensor_value_info("tokens", onnx.TensorProto.FLOAT, ["length", 6])]
    tensors = [numpy_helper.from_array(np.asarray(v, np.float32), k) for k, v in weights.items()]
    graph = helper.make_graph(nodes, "encoder", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def save_sentences(folder):
    """Twenty sentences of 3 to 22 words, each in a file of its own."""
    folder.mkdir()
    for index in range(20):
        ids = np.random.default_rng(index).integers(WORDS, size=3 + index, dtype=np.int32)
        np.savez(folder / f"{index:02}.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    return folder


def run_encoder(model, folder, ids, mask):
    np.save(folder / "ids.npy", ids)
    np.save(folder / "mask.npy", mask)
    outcome = modelfmt_cli("run", model, folder / "ids.npy", folder / "mask.npy", "--json")
    return np.reshape(outcome.json["outputs"][0]["values"], (-1, 6))


def test_a_transformer_stays_accurate_and_obeys_its_mask(quantize, tmp_path):
    source, sentences = encoder_onnx(tmp_path / "m"), save_sentences(tmp_path / "sentences")
    outcome = quantize(source, sentences, "--min-snr", 20)
    assert outcome.code == 0, outcome.stderr
    assert "on 16 samples\nit is a transformer" in outcome.stdout
    described = report(target := tmp_path / "out.bin", "--all")
    assert described["info"]["inferred_for"] == {"input_ids": [1, 21], "attention_mask": [1, 21]}
    assert "preprocess" not in described
    weights = report(target, "--weights")["weights"]
    assert {each["dtype"] for each in weights if len(each["shape"]) == 2} <= {"INT8", "UINT8"}
    # No sample had any padding.
    alone = run_encoder(target, tmp_path, [7, 8, 9], [1, 1, 1])
    padded = run_encoder(target, tmp_path, [7, 8, 9, 0, 0], [1, 1, 1, 0, 0])
    np.testing.assert_allclose(padded[:3], alone, atol=1e-4)


def test_padding_is_pointed_out_and_a_skipped_product_stays_float(quantize, tmp_path):
    ids = np.random.default_rng(0).integers(WORDS, size=(20, 12))
    mask = np.arange(12) < np.arange(3, 23)[:, None] // 2
    (samples := tmp_path / "padded").mkdir()
    np.save(samples / "input_ids.npy", ids)
    np.save(samples / "attention_mask.npy", mask)
    source = encoder_onnx(tmp_path / "m")
    config = {"skip_quant_op_names": "project_v", "feature_quantize_method": "KL"}
    outcome = quantize(source, samples, "--min-snr", 20, "--json", target="out.onnx", **config)
    assert (outcome.code, "attention_mask shows padding" in outcome.stderr) == (0, True)
    assert (outcome.json["held_out_count"], outcome.json["smoothing"]) == (4, 0.8)
    nodes = {node.name: node for node in onnx.load(tmp_path / "out.onnx").graph.node}
    assert list(nodes["project_v"].input) == ["x", "v"]


def test_smoothing_keeps_the_float_function(tmp_path):
    model = onnx.load(encoder_onnx(tmp_path / "m"))
    feed = {"input_ids": np.arange(12)[None], "attention_mask": np.ones((1, 12), np.int64)}
    [expected] = ReferenceEvaluator(model).run(None, feed)
    calibrated_on = {name: array[:, :3] for name, array in feed.items()}
    _prepare_transformer(model, SimpleNamespace(feeds=lambda: [calibrated_on]), skipped=())
    smoothed = [node.op_type for node in model.graph.node if "smoothed" in node.input[-1]]
    assert smoothed == ["MatMul", "MatMul", "MatMul", "Gemm"]
    [found] = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("nodes", "is_transformer"),
    [
        ("a = MatMul(x, w)  b = Softmax(a)  c = Identity(b)  y = MatMul(c, a)", True),
        ("a = MatMul(x, w)  b = Softmax(a)  y = Einsum(b, a)", True),
        ("a = MatMul(x, w)  y = com.microsoft.MultiHeadAttention(a, a, a)", True),
        ("a = MatMul(x, w)  b = MatMul(a, a)  y = Softmax(b)", False),  # Bilinear pooling.
        ("a = MatMul(x, w)  b = MatMul(w, a)  y = Softmax(b)", False),  # A weight on the left.
        ("a = Softmax(x)  y = MatMul(a, w)", False),
        ("a = Conv(x, w)  b = Softmax(a)  y = MatMul(b, a)", False),  # As in YOLO11.
    ],
)
def test_what_is_taken_for_a_transformer(nodes, is_transformer):
    text = f"net (float x) => (float y) <float[1, 1] w = {{1}}> {{ {nodes} }}"
    assert _is_transformer(onnx.parser.parse_graph(text)) == is_transformer


@pytest.mark.parametrize(("layout", "method"), [("NHWC", None), ("NHWC", "ADMM"), ("NCHW", "KL")])
def test_mnn_calibrates_on_arrays(layout, method, quantize, tmp_path):
    images = noise(10, 16, 16, 3) * np.float32([10, 20, 40])
    np.save(samples := tmp_path / "x.npy", images if layout == "NHWC" else images.swapaxes(1, 3))
    source = mixer_mnn(tmp_path / "m", layout)
    flags = "--min-snr", 25, "--json"
    outcome = quantize(source, samples, *flags, target="out.mnn", feature_quantize_method=method)
    assert (outcome.code, outcome.json["method"]) == (0, method or "EMA")


def mixer_from(framework, path, shape, layout):
    """A 1x1 convolution on an input in `layout`, in a net that was converted from `framework`."""
    to_nc4hw4 = {0: scalar("b", layout), 1: scalar("b", mnn.NC4HW4)}
    ops = [
        mnn.input_op(0, shape, layout=layout) | {3: "x"},
        mnn.op(129, [0], [1], 66, to_nc4hw4, name="converted"),
        mnn.convolution(1, 2, (3, 5), weight=noise(15), bias=noise(5)),
    ]
    source_type = scalar("b", ["caffe", "tensorflow"].index(framework))
    path.write_bytes(build({3: ops, 6: source_type, 7: ["x", "converted", "conv"]}))
    return path


@pytest.mark.parametrize("layout", [mnn.NHWC, mnn.NC4HW4])
def test_mnn_reads_the_samples_of_a_tensorflow_model_as_nhwc(layout, quantize, tmp_path):
    images = noise(10, 6, 8, 3) * np.float32([10, 20, 40])
    images = images if layout == mnn.NHWC else np.moveaxis(images, -1, 1)
    np.save(samples := tmp_path / "x.npy", images)
    source = mixer_from("tensorflow", tmp_path / "m", [1, *images.shape[1:]], layout)
    assert quantize(source, samples, "--min-snr", 30, target="out.mnn")[::2] == (0, "")


def test_an_nhwc_input_of_mnn_need_not_have_four_axes(quantize, tmp_path):
    from MNN import expr

    expr.lazy_eval(True)
    pixels = expr.placeholder([1, 48, 3], expr.NHWC, expr.float)
    pixels.name = "pixels"
    image = expr.convert(expr.reshape(pixels, [1, 6, 8, 3], expr.NHWC), expr.NC4HW4)
    weights, bias = expr.const(noise(4, 3, 1, 1), [4, 3, 1, 1]), expr.const(noise(4), [4])
    mixed = expr.conv2d(image, weights, bias)
    mixed.name = "mixed"
    expr.save([mixed], str(source := tmp_path / "m"))
    np.save(samples := tmp_path / "x.npy", noise(10, 48, 3) * np.float32([10, 20, 40]))
    assert quantize(source, samples, "--min-snr", 30, target="out.mnn")[::2] == (0, "")


def test_mnn_calibrates_each_of_two_inputs(quantize, tmp_path):
    from MNN import expr

    expr.lazy_eval(True)
    weights, bias = expr.const(noise(4, 3, 1, 1), [4, 3, 1, 1]), expr.const(noise(4), [4])
    branches = []
    for name in ("small", "large"):
        image = expr.placeholder([1, 3, 4, 4], expr.NC4HW4, expr.float)
        image.name = name
        branches.append(expr.conv2d(image, weights, bias))
        branches[-1].name = f"from_{name}"
    expr.save(branches, str(source := tmp_path / "m"))
    np.savez(samples := tmp_path / "x.npz", large=50 * noise(10, 3, 4, 4), small=noise(10, 3, 4, 4))
    assert quantize(source, samples, "--min-snr", 25, target="out.mnn")[::2] == (0, "")
    refused = quantize(source, samples, feature_quantize_method="KL")
    assert_one_line(refused, 3, "config.json", "is not one; choose EMA")


def close_call_onnx(path):
    """Scores that share a large offset, so that eight bits cannot tell the classes apart."""
    nodes = [helper.make_node("Gemm", ["x", "weights", "bias"], ["scores"])]
    weights = {"weights": noise(8, 10), "bias": np.full(10, 500, np.float32)}
    return save_onnx(path, nodes, {"x": [1, 8]}, {"scores": [1, 10]}, weights)


def test_a_high_cosine_does_not_hide_a_changed_class(quantize, tmp_path):
    np.save(samples := tmp_path / "x.npy", noise(100, 8))
    source, target = close_call_onnx(tmp_path / "m"), tmp_path / "out.bin"
    failed = quantize(source, samples, "--min-agreement", 0.9)
    assert (failed.code, target.exists()) == (1, False)
    outcome = quantize(source, samples, "--min-cosine", 0.9999, "--json")
    assert (outcome.code, "has a top-1 agreement of only" in outcome.stderr) == (0, True)

    [figures] = outcome.json["outputs"]
    assert figures.pop("cosine") == outcome.json["cosine"]["scores"]
    stored = report(target, "--all")["calibration"]["outputs"]
    assert stored == {figures.pop("name"): {k: v for k, v in figures.items() if v is not None}}
    assert figures["worst_input"].startswith("x.npy[")
    shown = f"top-1 agreement {figures['top1_agreement']:.0%}"
    assert shown in readmodel(target, "--pretty", "--all").stdout
    readmodel(target, "--html", tmp_path / "page.html")
    assert shown in (tmp_path / "page.html").read_text()


def test_agreement_on_a_few_samples_is_said_to_be_weak(quantize, tmp_path):
    np.save(samples := tmp_path / "x.npy", noise(10, 8))
    source = close_call_onnx(tmp_path / "m")
    outcome = quantize(source, samples, "--min-agreement", 0.01, target="out.onnx")
    assert (outcome.code, "judged on only 2 held-out samples" in outcome.stderr) == (0, True)


def test_arrays_keep_a_containers_preprocessing_and_not_the_configs(quantize, tmp_path):
    spec = {"preprocess": {"image": {"color": "BGR", "mean": [1, 2, 3]}}}
    part = modelfmt.Part(file=mixer_onnx(tmp_path / "m"), spec=spec)
    source = modelfmt.pack(part, tmp_path / "float.bin").file
    np.save(samples := tmp_path / "x.npy", noise(5, 3, 16, 16))
    outcome = quantize(source, samples, format="RGB", mean=9)
    assert "without format and mean" in outcome.stderr
    stored = report(tmp_path / "out.bin", "--all")["preprocess"]
    assert stored == report(source, "--all")["preprocess"]


def test_a_file_name_that_is_not_utf8_can_be_stored(quantize, tmp_path):
    (folder := tmp_path / "samples").mkdir()
    np.save(folder / os.fsdecode(b"\xbc\xcd.npy"), noise(5, 8))
    assert quantize(close_call_onnx(tmp_path / "m"), folder).code == 0
    stored = report(tmp_path / "out.bin", "--all")["calibration"]["outputs"]["scores"]
    assert stored["worst_input"] == r"\xbc\xcd.npy[4]"


def test_bad_samples_are_named(quantize, tmp_path):
    source, sentences = encoder_onnx(tmp_path / "m"), save_sentences(tmp_path / "sentences")
    assert_one_line(quantize(source, PHOTOS, format="RGB"), 3, "it has 2 inputs", ".npz")
    assert_one_line(quantize(source, sentences / "00.npz"), 3, "00.npz", "at least two")
    assert_one_line(quantize(source, sentences, target="sentences/01.npz"), 2, "one of the inputs")
    np.savez(sentences / "07.npz", input_ids=[WORDS], attention_mask=[1])
    assert_one_line(quantize(source, sentences), 3, "on 07.npz: onnxruntime cannot run it")
    np.save(samples := tmp_path / "x.npy", np.where(np.eye(8) * np.arange(8) == 3, np.nan, 0))
    assert_one_line(quantize(close_call_onnx(tmp_path / "c"), samples), 3, "x.npy[3]", "NaN")
