import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image

import modelfmt
from modelfmt import buffers
from modelfmt.runtime.engines.calibration import read_config, split_samples
from modelfmt.runtime.engines.onnx_quantizer import entropy_ranges
from tests.runtime.models import (
    PHOTOS,
    assert_one_line,
    mixed,
    mixer_mnn,
    mixer_onnx,
    noise,
    save_config,
    save_onnx,
)
from tests.support import FIXTURES, modelfmt_cli, report, shared

ONNX = FIXTURES / "colors.onnx"


@pytest.fixture
def quantize(tmp_path):
    def call(source, *flags, target="out.bin", **config):
        file = save_config(tmp_path / "config.json", **config)
        return modelfmt_cli("quantize", source, tmp_path / target, file, *flags)

    return call


@pytest.fixture
def no_engine(monkeypatch):
    monkeypatch.delattr("modelfmt.runtime.quantize.start_engine")


@pytest.mark.parametrize(("format_", "ratio"), [("mnn", 3.2), ("onnx", 2.7)])
def test_ultraface(format_, ratio, quantize, tmp_path):
    source = shared(f"corpus/{format_}/ultraface_RFB-320.{format_}")
    photos = {"mean": [127] * 3, "width": 320, "height": 240, "path": str(shared("corpus/images"))}
    outcome = quantize(source, "--min-snr", 12, "--json", target=f"q.{format_}", **photos)
    assert (outcome.code, outcome.stderr) == (0, "")
    assert outcome.json["size_after"] == (tmp_path / f"q.{format_}").stat().st_size
    assert source.stat().st_size / outcome.json["size_after"] >= ratio
    assert (outcome.json["sample_count"], outcome.json["held_out_count"]) == (28, 6)
    assert outcome.json["cosine"].keys() == {"scores", "boxes"}


@pytest.mark.parametrize("make", [mixer_onnx, mixer_mnn])
def test_the_recorded_preprocessing_reproduces_the_recorded_cosine(make, quantize, tmp_path):
    steps = {"format": "BGR", "mean": [90, 110, 140], "center_crop_h": 0.5, "center_crop_w": 0.75}
    assert quantize(make(tmp_path / "m"), **steps).code == 0
    target, held_out = tmp_path / "out.bin", sorted(PHOTOS.iterdir())[4::5]
    with modelfmt.open(target) as file:
        model = file.model
    assert (model.preprocess["image"].color, model.preprocess["image"].crop) == ("BGR", (0.5, 0.75))
    lines = modelfmt_cli("run", target, *held_out, "--json").stdout.splitlines()
    found = np.ravel([json.loads(line)["outputs"][0]["values"] for line in lines])
    expected = np.ravel([mixed(buffers.prepare(model, photo)["image"]) for photo in held_out])
    cosine = found @ expected / np.linalg.norm(found) / np.linalg.norm(expected)
    assert model.calibration.cosine["mixed"] == pytest.approx(cosine, abs=1e-6)
    assert 0.99 < cosine < 1
    errors, signals = (np.square(v).reshape(2, -1).sum(1) for v in (found - expected, expected))
    stored = model.calibration.outputs["mixed"]
    assert stored.snr_db == pytest.approx(10 * np.log10(signals.sum() / errors.sum()), abs=0.01)
    assert stored.worst_input == held_out[np.argmin(signals / errors)].name
    assert model.quant_info


@pytest.mark.parametrize(
    ("layout", "method"),
    [("NCHW", "KL"), ("NCHW", "ADMM"), ("NHWC", "ADMM"), (None, "KL")],
)
def test_calibration_sees_the_photos_as_recorded(layout, method, quantize, tmp_path):
    """The widest range shows the channel order, the mean, the crop and which photos were used."""
    (tmp_path / "photos").mkdir()
    for number in range(5):
        pixels = np.full((32, 32, 3), [0, 0, 255], np.uint8)
        if number < 4:
            pixels[8:24, 8:24] = np.random.default_rng(number).integers(0, 101, (16, 16, 3))
            pixels[8:24, 8:24, 2] += 128
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number}.png")
    source = mixer_mnn(tmp_path / "m", layout) if layout else mixer_onnx(tmp_path / "m")
    steps = {"format": "BGR", "mean": [128, 0, 0], "normal": 1, "center_crop_h": 0.5}
    outcome = quantize(
        source, path="photos", center_crop_w=0.5, feature_quantize_method=method, **steps
    )
    assert outcome.code == 0, outcome.stderr
    described = report(tmp_path / "out.bin", "--all")
    assert described["calibration"]["method"] == (method if layout else "Entropy")
    scales = [entry["scale"][0] for entry in described["quant_info"].values()]
    assert max(scales) * 127 == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize(
    ("make", "target", "used"),
    [(mixer_onnx, "q.onnx", "MovingAverage"), (mixer_mnn, "q.mnn", "EMA")],
)
def test_a_moving_average(make, target, used, quantize, tmp_path):
    outcome = quantize(make(tmp_path / "m"), "--json", target=target, feature_quantize_method="EMA")
    assert (outcome.json["method"], outcome.json["smoothing"]) == (used, None)
    assert 0.5 < outcome.json["cosine"]["mixed"] < 1


def save_photos(folder, order):
    """Five noisy photos: a dark one, one with a bright pixel, two more, and one to hold out."""
    photos = np.random.default_rng(0).gamma(4, 6, (5, 32, 32, 3)).astype(np.uint8)
    photos[0] //= 40
    photos[1, 0, 0] = 255
    folder.mkdir()
    for name, index in enumerate([*order, 4]):
        Image.fromarray(photos[index]).save(folder / f"{name}.png")
    return {"path": str(folder), "mean": 0, "normal": 1}


def scales(file):
    return {name: entry["scale"] for name, entry in report(file, "--all")["quant_info"].items()}


@pytest.mark.parametrize(
    ("make", "method"),
    [(mixer_onnx, "KL"), (mixer_onnx, "EMA"), (mixer_mnn, "EMA"), (mixer_mnn, "ADMM")],
)
def test_the_order_of_the_photos_does_not_matter(make, method, quantize, tmp_path):
    source = make(tmp_path / "m.onnx") if make is mixer_onnx else make(tmp_path / "m.mnn", "NCHW")
    for name, order in (("a", [0, 1, 2, 3]), ("b", [3, 2, 1, 0])):
        photos = save_photos(tmp_path / name, order)
        quantize(source, target=name + source.suffix, feature_quantize_method=method, **photos)
    assert scales(tmp_path / f"a{source.suffix}") == scales(tmp_path / f"b{source.suffix}")


def test_kl_clips_an_outlier_that_min_max_keeps(quantize, tmp_path):
    source = mixer_onnx(tmp_path / "m", (1, 3, 32, 32))
    photos, found = save_photos(tmp_path / "photos", range(4)), {}
    for method in (None, "KL"):
        outcome = quantize(source, target="out.onnx", feature_quantize_method=method, **photos)
        assert outcome[::2] == (0, "")
        (found[method],) = scales(tmp_path / "out.onnx")["image_QuantizeLinear_Output"]
    assert found[None] == pytest.approx(1)
    assert 0.25 < found["KL"] < 0.6


def test_the_entropy_search():
    random = np.random.default_rng(0)
    bell = random.normal(size=100_000).astype(np.float32)
    tensors = [
        ("bell", bell * 1e-9),
        ("bell", bell),
        ("bell", np.float32([40, np.inf, np.nan])),
        ("even", random.uniform(-1, 3, 100_000)),
        ("saturated", (bell * 4).clip(0, 6)),
        ("constant", np.float32([-2, -2])),
        ("zero", np.zeros(4)),
        ("empty", np.zeros(0)),
    ]
    ranges = entropy_ranges(lambda: tensors)
    assert ranges == entropy_ranges(lambda: reversed(tensors))
    low, high = ranges.pop("bell")
    assert 3 < -low <= high < 8
    assert ranges.pop("even") == pytest.approx((-1, 3), abs=0.01)
    assert ranges == {"saturated": (0, 6), "constant": (-2, 0)}


@pytest.mark.usefixtures("no_engine")
@pytest.mark.parametrize("bits", [2, 4, 7])
def test_mnn_is_not_asked_for_fewer_bits(bits, quantize, tmp_path):
    outcome = quantize(mixer_mnn(tmp_path / "m"), quant_bits=bits)
    assert_one_line(outcome, 3, "config.json", f"quant_bits: expected 8, found {bits}")


def test_what_mnn_passes_over_is_said_and_not_recorded(quantize, tmp_path):
    options = {"feature_quantize_method": "EMA", "weight_clamp_value": 7, "batch_size": 4}
    outcome = quantize(mixer_mnn(tmp_path / "m"), "--json", **options)
    assert "weight_clamp_value 7 does not apply to the method EMA" in outcome.stderr
    assert "batch_size leaves 2 of the 10 photos unused" in outcome.stderr
    record = report(tmp_path / "out.bin", "--all")["calibration"]
    assert (record["sample_count"], "weight_clamp_value" in record["options"]) == (8, False)


def test_a_poor_result_is_a_warning_where_there_is_no_gate(quantize, tmp_path):
    source = mixer_mnn(tmp_path / "m", "NCHW")
    outcome = quantize(source, target="out.mnn", feature_clamp_value=1, mean=0)
    assert (outcome.code, "'mixed' has an SNR of only" in outcome.stderr) == (0, True)


@pytest.mark.parametrize(
    ("batch", "method", "taken"), [(8, "KL", 1), (8, "EMA", 1), (1, "EMA", 5), (1, "ADMM", 10)]
)
def test_a_batch_that_mnn_cannot_change(batch, method, taken, quantize, tmp_path):
    source = mixer_mnn(tmp_path / "m", "NHWC", batch=batch, flat=True)
    outcome = quantize(source, feature_quantize_method=method, batch_size=5)
    assert outcome.code == 3
    assert f"MNN calibrates at batch {taken}, and this model needs {batch}" in outcome.stderr
    assert "Reshape error" in outcome.stderr
    assert not (tmp_path / "out.bin").exists()


@pytest.mark.parametrize("method", ["KL", "EMA"])
def test_a_fixed_batch_that_calibrates(method, quantize, tmp_path):
    sources = mixer_onnx(tmp_path / "a", (4, 3, 16, 16)), mixer_mnn(tmp_path / "b", "NCHW", batch=4)
    for source in sources:
        assert quantize(source, "--min-cosine", 0.9, feature_quantize_method=method).code == 0
        assert report(tmp_path / "out.bin", "--input")["input"][0]["shape"] == [4, 3, 16, 16]


def test_a_bias_that_stops_scales_per_channel_gets_one_per_tensor(quantize, tmp_path):
    nodes = [
        helper.make_node("Flatten", ["image"], ["flat"]),
        helper.make_node("Gemm", ["flat", "weights", "bias"], ["y"]),
    ]
    weights = {"weights": noise(48, 4), "bias": noise(1, 4)}
    source = save_onnx(tmp_path / "m", nodes, {"image": [1, 3, 4, 4]}, {"y": [1, 4]}, weights)
    assert quantize(source, "--min-cosine", 0.95, target="out.onnx").code == 0


def test_a_skipped_operator_stays_in_float_once_it_is_fused(quantize, tmp_path):
    nodes = [
        helper.make_node("Conv", ["image", "kernel"], ["mixed"]),
        helper.make_node("Flatten", ["mixed"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["y"]),
    ]
    weights = {"kernel": noise(3, 3, 1, 1), "weights": noise(48, 4), "bias": noise(4)}
    source = save_onnx(tmp_path / "m", nodes, {"image": [1, 3, 4, 4]}, {"y": [1, 4]}, weights)
    assert quantize(source, target="out.onnx", skip_quant_op_names="product").code == 0
    stored = report(tmp_path / "out.onnx", "--weights")["weights"]
    dtypes = {weight["name"]: weight["dtype"] for weight in stored}
    assert (dtypes["weights"], dtypes["kernel_quantized"]) == ("FLOAT32", "INT8")
    everything = quantize(source, skip_quant_op_names=["mixed", "flat", "product"])
    assert_one_line(everything, 3, "quantized nothing", "skip_quant_op_names")


def test_a_container_keeps_its_name_info_and_labels(quantize, tmp_path):
    part, labels = modelfmt.Part(file=ONNX, name="hue"), FIXTURES / "labels.txt"
    facts = {"team": "vision", "device": 1}
    source = modelfmt.pack(part, tmp_path / "m.bin", attach=labels, set=facts, compress=True).file
    outcome = quantize(source, used_image_num=8, weight_quantize_method="ADMM")
    assert "weight_quantize_method ADMM does not apply" in outcome.stderr
    assert "MinMax on 8 photos" in outcome.stdout
    with modelfmt.open(tmp_path / "out.bin") as file:
        assert (file.model.name, file.model.info["team"], file.model.device) == ("hue", "vision", 1)
    found = modelfmt_cli("run", tmp_path / "out.bin", PHOTOS / "cyan.png", "--json").json
    assert found["outputs"][0]["top"][0]["label"] == "cyan"
    assert_one_line(quantize(tmp_path / "out.bin", target="again.bin"), 3, "quantized already")


@pytest.mark.parametrize(
    ("gate", "words"),
    [
        (("--min-cosine", 1), "the cosine of 'mixed' does not reach 1"),
        (("--min-snr", 90), "'mixed' has an SNR of"),
        (("--min-agreement", 0.1), "no output is a classifier's"),
    ],
)
def test_a_failed_gate_leaves_the_destination(gate, words, quantize, tmp_path):
    (tmp_path / "out.bin").write_bytes(b"old")
    outcome = quantize(mixer_mnn(tmp_path / "m"), *gate, "--json")
    assert (outcome.code, outcome.json["ok"]) == (1, False)
    assert words in outcome.stderr
    assert words in outcome.json["failures"][0]
    assert (tmp_path / "out.bin").read_bytes() == b"old"
    assert {path.name for path in tmp_path.iterdir()} == {"m", "out.bin", "config.json"}


def test_another_size_is_a_warning_only_where_the_engine_resizes(quantize, tmp_path):
    size, words = {"width": 24, "height": 20}, "24x20, is not the model's, 16x16"
    resized = quantize(mixer_mnn(tmp_path / "a"), **size)
    assert (resized.code, "warning" in resized.stderr, words in resized.stderr) == (0, True, True)
    assert_one_line(quantize(mixer_mnn(tmp_path / "b", flat=True), **size), 3, words, "Reshape")
    assert_one_line(quantize(mixer_onnx(tmp_path / "c"), **size), 3, words)
    dynamic = mixer_onnx(tmp_path / "d", ("n", 3, "h", "w"))
    assert_one_line(quantize(dynamic), 3, "expected width and height")
    assert quantize(dynamic, **size)[::2] == (0, "")
    assert report(tmp_path / "out.bin", "--all")["preprocess"]["image"]["size"] == [20, 24]


@pytest.mark.parametrize("make", [mixer_onnx, mixer_mnn])
def test_a_misspelt_operator_is_not_passed_over(make, quantize, tmp_path):
    assert_one_line(quantize(make(tmp_path / "m"), skip_quant_op_names=["mixr"]), 2, "'mixr'")


@pytest.mark.usefixtures("no_engine")
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"format": "YUV"}, 'format: expected one of "GRAY", "RGB", "BGR", "RGBA", "BGRA"'),
        ({"format": "GRAY"}, "GRAY does not suit"),
        ({"path": "nowhere"}, "'nowhere' is missing"),
        ({"path": None}, "expected a key 'path'"),
        ({"mean": [1, 2]}, "mean: expected 1 or 3 values"),
        ({"normal": 0}, "normal: expected"),
        ({"width": 1e9}, "16384"),
        ({"center_crop_h": 224}, "center_crop_h: "),
        ({"mean": [0, "nan", 0]}, "mean[1]: expected a number"),
        ({"height": True}, "height: expected a whole number"),
        ({"feature_quantize_method": "best"}, '"KL", "ADMM", "EMA"'),
        ({"input_type": "sequence"}, "input_type: expected"),
        ({"MEAN": 3}, "two spellings"),
    ],
)
def test_a_bad_config_stops_before_the_engine(config, words, quantize):
    assert_one_line(quantize(ONNX, **config), 3, "config.json", words)


@pytest.mark.usefixtures("no_engine")
def test_bad_photos_stop_before_the_engine(quantize, tmp_path):
    folder = tmp_path / "pictures"
    folder.mkdir()
    assert_one_line(quantize(ONNX, path="pictures"), 3, folder, "empty")
    shutil.copy(PHOTOS / "red.png", folder)
    assert_one_line(quantize(ONNX, path="pictures"), 3, folder, "at least two")
    for damaged in (b"", (PHOTOS / "red.png").read_bytes()[:200]):
        (folder / "z.PNG").write_bytes(damaged)
        assert_one_line(quantize(ONNX, path="pictures"), 3, "z.PNG")


@pytest.mark.usefixtures("no_engine")
def test_bad_arguments_stop_before_the_engine(quantize, tmp_path):
    source = mixer_onnx(tmp_path / "m.onnx")
    assert_one_line(quantize(source, target="m.onnx"), 2, "one of the inputs")
    assert_one_line(quantize(source, target="config.json"), 2, "one of the inputs")
    mixer_mnn(tmp_path / "other.bin")
    assert_one_line(quantize(source, target="other.bin"), 2, "not a container")
    assert_one_line(quantize(source, target="m.MNN"), 2, "does not convert")
    assert_one_line(quantize(source, target="no/m.bin"), 3, "does not exist")
    assert_one_line(quantize(source, "--min-cosine", "nan"), 2, "--min-cosine")
    assert_one_line(quantize(source, "--min-agreement", 95), 2, "--min-agreement")
    assert_one_line(quantize(FIXTURES / "colors.tflite"), 3, "only ONNX and MNN")


def test_a_config_as_people_save_it(tmp_path, monkeypatch):
    for folder in ("configs/a/b", "here"):
        (tmp_path / folder).mkdir(parents=True)
    file = tmp_path / "configs" / "c.json"
    stated = {"Format": "rgb ", "MEAN": 5, "Path": "a\\b", "Feature_Quantize_Method": "admm"}
    stated |= {"width": "16", "batch_size": 2.0, "height": None, "debug": False}
    file.write_text(json.dumps(stated, indent=1), encoding="utf-16", newline="\r\n")
    monkeypatch.chdir(tmp_path / "here")
    config = read_config(str(file))
    assert (config.preprocess.color, config.preprocess.mean) == ("RGB", (5, 5, 5))
    assert json.dumps(config.options) == '{"feature_quantize_method": "ADMM", "batch_size": 2}'
    assert (config.width, config.height) == (16, None)
    assert config.path == tmp_path / "configs/a/b"
    Path("a/b").mkdir(parents=True)
    assert read_config(str(file)).path == Path("a/b")


def test_a_misspelt_key_gets_a_hint(tmp_path):
    with pytest.warns(modelfmt.ModelWarning, match="'normals'.*is it 'normal'"):
        read_config(str(save_config(tmp_path / "c.json", normals=[1])))


def test_one_sample_in_five_is_held_out(tmp_path):
    config = read_config(str(save_config(tmp_path / "c.json")))
    assert split_samples(11, config) == ([0, 1, 2, 3, 5, 6, 7, 8, 10], [4, 9])
    assert split_samples(3, config) == ([0, 1], [2])
    assert split_samples(100, config._replace(sample_limit=5)) == ([0, 1, 2, 3, 5], [4, 9])


@pytest.mark.parametrize(
    ("name", "color", "words"),
    [("bench_MobileNetV2_224", "RGB", "has no weight"), ("mnist-8", "GRAY", "cannot resize")],
)
def test_the_size_is_blamed_only_where_the_model_runs_at_its_own(tmp_path, name, color, words):
    stated = {"format": color, "width": 100, "height": 100, "path": str(PHOTOS)}
    (file := tmp_path / "sized.json").write_text(json.dumps(stated))
    outcome = modelfmt_cli("quantize", shared(f"corpus/mnn/{name}.mnn"), tmp_path / "q.bin", file)
    assert outcome.code == 3
    assert words in outcome.stderr


@pytest.mark.parametrize(
    "make", [mixer_mnn, lambda path: mixer_onnx(path, ("batch", 3, "height", "width"))]
)
def test_the_result_has_its_figures(make, quantize, tmp_path):
    assert quantize(make(tmp_path / "m"), width=16, height=16).code == 0
    found = report("--all", tmp_path / "out.bin")
    assert found["info"]["inferred_for"] == {"image": [1, 3, 16, 16]}
    assert found["compute"]["macs"] == 5 * 3 * 16 * 16
    assert modelfmt.check(tmp_path / "out.bin", max_memory="1MB").ok
