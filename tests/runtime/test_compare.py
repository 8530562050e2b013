import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import helper
from PIL import Image

from modelfmt.cli import compare as cli
from modelfmt.loading.labels import parse_labels
from modelfmt.runtime.grading import Classes, Grader
from tests.markdown import github
from tests.runtime.models import (
    MIX,
    PHOTOS,
    assert_one_line,
    mixer_mnn,
    mixer_onnx,
    noise,
    save_array,
    save_config,
    save_onnx,
)
from tests.support import FIXTURES, modelfmt_cli, shared

SPEC, LABELS = FIXTURES / "colors.json", FIXTURES / "labels.txt"
ONNX, TFLITE = FIXTURES / "colors.onnx", FIXTURES / "colors.tflite"
COLORS = LABELS.read_text().split()
node = helper.make_node
pytestmark = pytest.mark.usefixtures("local_engines")


def compare(*arguments):
    return modelfmt_cli("compare", *arguments, "--json")


def linear(path, *, softmax=False, **matrices):
    """A model that multiplies its six inputs by a matrix for each output."""
    nodes, outputs, weights = [], {}, {}
    for name, matrix in matrices.items():
        nodes.append(node("MatMul", ["x", f"{name}.w"], [f"{name}.raw"]))
        nodes.append(node("Softmax" if softmax else "Identity", [f"{name}.raw"], [name]))
        outputs[name], weights[f"{name}.w"] = [1, matrix.shape[1]], np.float32(matrix)
    return save_onnx(path, nodes, {"x": [1, 6]}, outputs, weights)


@pytest.fixture
def rows(tmp_path):
    return save_array(tmp_path / "rows.npy", noise(20, 6))


def engine_scores(photos):
    """Run both fixtures on their engines, with none of our code."""
    session, interpreter = onnxruntime.InferenceSession(ONNX), Interpreter(str(TFLITE))
    interpreter.allocate_tensors()
    [source], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    for photo in photos:
        pixels = Image.open(photo).convert("RGB").resize((32, 32), Image.Resampling.BILINEAR)
        real = (np.float32(pixels)[None] - 127.5) * np.float32(1 / 127.5)
        scale, zero = source["quantization"]
        interpreter.set_tensor(
            source["index"], np.int8(np.rint(real / scale + zero).clip(-128, 127))
        )
        interpreter.invoke()
        scale, zero = result["quantization"]
        quantized = (np.float64(interpreter.get_tensor(result["index"])) - zero) * scale
        yield session.run(None, {"image": real.transpose(0, 3, 1, 2)})[0][0], quantized[0]


def test_the_figures_of_two_formats_are_those_of_their_engines(monkeypatch):
    monkeypatch.undo()  # This test starts the engines as the command does.
    photos = sorted(PHOTOS.iterdir())
    a, b = np.stack(list(engine_scores(photos)), axis=1)
    outcome = compare(ONNX, TFLITE, PHOTOS, "--spec", SPEC, "--min-agreement", 1, "--min-snr", 15)
    assert (outcome.code, outcome.stderr) == (0, "")
    [output] = outcome.json["outputs"]
    snrs = 10 * np.log10((a**2).sum(1) / ((a - b) ** 2).sum(1))
    centered = np.corrcoef((a - a.mean(0)).ravel(), (b - b.mean(0)).ravel())[0, 1]
    assert output == {
        "name": "scores",
        "name_in_b": "scores",
        "top1_agreement": (a.argmax(1) == b.argmax(1)).mean(),
        "top5_agreement": 1,
        "cosine": pytest.approx(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)),
        "centered_cosine": pytest.approx(centered),
        "snr_db": pytest.approx(10 * np.log10((a**2).sum() / ((a - b) ** 2).sum())),
        "worst_input": str(photos[snrs.argmin()]),
        "worst_snr_db": pytest.approx(snrs.min()),
        "identical": False,
        "problem": None,
    }
    assert (outcome.json["sample_count"], outcome.json["accuracy"]) == (12, None)
    assert [outcome.json[key]["engine"] for key in "ab"] == ["onnxruntime", "litert"]


def test_each_model_has_its_own_preprocessing(tmp_path):
    swapped = SPEC.read_text().replace("RGB", "BGR")
    for name, spec in (("rgb", SPEC), ("bgr", swapped)):
        assert modelfmt_cli("pack", ONNX, "--spec", spec, "-o", tmp_path / name).code == 0
    packed = compare(tmp_path / "rgb", tmp_path / "bgr", PHOTOS, "--min-agreement", 0.9)
    assert packed.code == 1
    assert packed.json["outputs"][0]["top1_agreement"] == pytest.approx(1 / 3)  # green, magenta
    stated = compare(ONNX, ONNX, PHOTOS, "--spec", SPEC, "--spec", swapped)
    assert stated.json["outputs"] == packed.json["outputs"]


def test_a_model_without_preprocessing_gets_the_others():
    outcome = compare(ONNX, TFLITE, PHOTOS, "--spec", "", "--spec", SPEC, "--min-snr", 15)
    assert outcome.code == 0
    assert outcome.stderr.count(f"{ONNX} states no preprocessing, so it gets that of") == 1


def test_steps_that_a_program_does_itself_are_not_lent():
    compiled = SPEC.read_text().replace("false", "true")
    outcome = compare(ONNX, TFLITE, PHOTOS, "--spec", "", "--spec", compiled)
    assert_one_line(outcome, 3, ONNX, "preprocessing of input 'image' is unknown", "--spec")


def test_a_warning_is_not_repeated_for_each_photo():
    spec = json.dumps({"preprocess": {"image": {"mean": [127.5], "scale": [0.008]}}})
    assert compare(ONNX, ONNX, PHOTOS, "--spec", spec).stderr.count("taking RGB") == 1


def test_two_models_of_one_container(tmp_path, rows):
    parts = [
        linear(tmp_path / f"{name}.onnx", y=np.eye(6) * k) for name, k in (("p", 1), ("q", 1.1))
    ]
    both = tmp_path / "both.bin"
    assert modelfmt_cli("pack", *parts, "-o", both).code == 0
    outcome = modelfmt_cli("compare", both, both, rows, "--model", "p", "--model", "q")
    assert outcome.stdout.startswith(f"{both} (q) against {both} (p), on 20 inputs\n")
    assert "20.0 dB" in outcome.stdout


def test_identical_models_pass_any_gate(tmp_path, rows):
    model = linear(tmp_path / "a.onnx", y=np.eye(6))
    result = compare(model, model, rows, "--min-snr", 1000, "--min-agreement", 1).json
    [output] = result["outputs"]
    assert result["ok"]
    assert (output["identical"], output["snr_db"], output["worst_input"]) == (True, None, None)


def test_arrays_and_outputs_are_transposed_between_formats(tmp_path):
    nodes = [node("MatMul", ["pixels", "mix"], ["y"])]
    shapes = {"pixels": [1, 16, 16, 3]}, {"y": [1, 16, 16, 5]}
    nhwc = save_onnx(tmp_path / "nhwc.onnx", nodes, *shapes, {"mix": MIX.T})
    images = save_array(tmp_path / "x.npy", noise(3, 16, 16, 3))
    outcome = compare(nhwc, mixer_mnn(tmp_path / "b.mnn"), images, "--min-snr", 100)
    assert (outcome.code, outcome.json["outputs"][0]["name_in_b"]) == (0, "mixed")
    assert "transposing" in outcome.stderr

    one_format = compare(nhwc, mixer_onnx(tmp_path / "nchw.onnx"), images, "--min-snr", -100)
    assert one_format.code == 1
    assert "its shapes differ, [1, 16, 16, 5] and [1, 5, 16, 16]" in one_format.stderr


def test_inputs_are_matched_by_name(tmp_path):
    nodes, outputs = [node("Sub", ["p", "q"], ["y"])], {"y": [1, 3]}
    a = save_onnx(tmp_path / "a.onnx", nodes, {"p": [1, 3], "q": [1, 3]}, outputs)
    b = save_onnx(tmp_path / "b.onnx", nodes, {"q": [1, 3], "p": [1, 3]}, outputs)
    np.savez(tmp_path / "x.npz", q=noise(4, 3), p=noise(4, 3) * 3)
    outcome = compare(a, b, tmp_path / "x.npz")
    assert (outcome.stderr, outcome.json["outputs"][0]["identical"]) == ("", True)
    (split := tmp_path / "split").mkdir()
    for name, array in np.load(tmp_path / "x.npz").items():
        np.save(split / name, array)
    assert compare(a, b, split).json == outcome.json
    other = linear(tmp_path / "other.onnx", y=np.eye(6))
    assert_one_line(compare(a, other, tmp_path / "x.npz"), 3, other, "cannot feed both")
    assert_one_line(compare(a, b, "p=p.npy", "q=q.npy"), 2, "one .npz")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("qrp", ["p", "q", "r"]),
        ("uvw", ["w", "u", "v"]),
        ("uv", [None] * 3),
        ("qr", [None, "q", "r"]),
    ],
)
def test_outputs_are_matched_by_name_or_else_by_position_and_shape(tmp_path, rows, names, expected):
    p, q, r = np.eye(6), noise(6, 2), noise(6, 2) + 1
    a = linear(tmp_path / "a.onnx", p=p, q=q, r=r)
    b = linear(tmp_path / "b.onnx", **dict(zip(names, (q, r, p), strict=False)))
    outcome = compare(a, b, rows, "--min-snr", 100)
    assert [output["name_in_b"] for output in outcome.json["outputs"]] == expected
    assert outcome.code == (None in expected)
    assert ("no output of B matches it" in outcome.stderr) == (None in expected)
    assert ("by position" in outcome.stderr) == (names == "uvw")


@pytest.mark.parametrize(
    ("matrix", "problem"),
    [(np.eye(6, 7), "its shapes differ, [1, 6] and [1, 7]"), (np.eye(6) * np.nan, "gives NaN")],
)
def test_outputs_that_cannot_be_compared_fail_a_gate(tmp_path, rows, matrix, problem):
    a, b = linear(tmp_path / "a.onnx", y=np.eye(6)), linear(tmp_path / "b.onnx", y=matrix)
    outcome = compare(a, b, rows, "--min-agreement", 0)
    assert (outcome.code, outcome.json["ok"]) == (1, False)
    assert problem in outcome.json["failures"][0]
    assert f"on {rows}[0]" in outcome.stderr


def test_logits_are_not_turned_into_probabilities(tmp_path, rows):
    a = linear(tmp_path / "a.onnx", y=np.eye(6))
    b = linear(tmp_path / "b.onnx", y=np.eye(6), softmax=True)
    outcome = compare(a, b, rows, "--min-snr", 10)
    assert (outcome.code, outcome.json["outputs"][0]["top1_agreement"]) == (1, 1)
    assert "holds probabilities in only one model" in outcome.stderr


def test_of_several_outputs_only_one_with_labels_is_a_classifiers(tmp_path, rows):
    model = linear(tmp_path / "a.onnx", features=noise(6, 9), logits=np.eye(6))
    outcome = compare(model, model, rows, "--min-agreement", 0.5)
    assert (outcome.code, "no output is a classifier's" in outcome.stderr) == (1, True)
    labelled = compare(model, model, rows, "--min-agreement", 0.5, "--labels", LABELS)
    assert [output["top1_agreement"] for output in labelled.json["outputs"]] == [None, 1]
    assert "add --min-snr for 'features'" in labelled.stderr


def test_the_best_element_of_an_embedding_passes_no_gate(tmp_path, rows):
    model = linear(tmp_path / "a.onnx", embedding=np.eye(6))
    outcome = compare(model, model, rows, "--min-agreement", 0.5)
    assert (outcome.code, outcome.json["outputs"][0]["top1_agreement"]) == (1, None)
    labelled = compare(model, model, rows, "--min-agreement", 0.5, "--labels", LABELS)
    assert (labelled.code, labelled.stderr) == (0, "")


@pytest.mark.parametrize("name", ["y", "logits"])
def test_a_gate_says_when_it_assumes_a_classifier(tmp_path, rows, name):
    model = linear(tmp_path / "a.onnx", **{name: np.eye(6)})
    outcome = compare(model, model, rows, "--min-agreement", 1)
    assert (outcome.code, "for a classifier's" in outcome.stderr) == (0, name == "y")


@pytest.mark.parametrize(
    ("models", "integers", "scale"),
    [
        ((TFLITE, ONNX), np.full((32, 32, 3), [40, -25, 10], np.int8), 1 / 128),
        ((ONNX, TFLITE), np.full((32, 32, 3), [1, 0, 0], np.int8).T, 1),
    ],
)
def test_integers_mean_to_b_what_they_mean_to_a(tmp_path, models, integers, scale):
    as_integers = save_array(tmp_path / "q.npy", integers)
    as_floats = save_array(tmp_path / "r.npy", integers * scale)
    found, expected = (compare(*models, x).json["outputs"][0] for x in (as_integers, as_floats))
    assert found["snr_db"] == expected["snr_db"]


@pytest.mark.parametrize("count", [5, 6])
def test_numbered_folders_that_may_be_off_by_one_get_a_warning(tmp_path, count):
    model = linear(tmp_path / "a.onnx", y=np.eye(6))
    for index in range(count):
        (folder := tmp_path / "val" / str(index)).mkdir(parents=True)
        save_array(folder / "x.npy", np.eye(6)[index])
    outcome = compare(model, model, tmp_path / "val")
    assert outcome.json["accuracy"]["b"]["top1"] == 1
    assert ("background class" in outcome.stderr) == (count == 5)


def sort_photos(root, folder_of):
    for photo in PHOTOS.iterdir():
        folder = root / folder_of(photo.stem)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder)
    return root


def test_accuracy_counts_only_the_folders_that_name_a_class(tmp_path):
    moved = {"red_pale": "Blue", "cyan": "misc", "cyan_pale": "misc"}
    root = sort_photos(tmp_path / "val", lambda stem: moved.get(stem, stem.split("_")[0].title()))
    (root / "notes.txt").write_text("no photo")
    (root / "Red" / "again").symlink_to(root)
    outcome = compare(ONNX, TFLITE, root, "--spec", SPEC, "--labels", LABELS)
    accuracy = outcome.json["accuracy"]
    assert (outcome.json["sample_count"], accuracy["sample_count"]) == (12, 10)
    assert (accuracy["a"]["top1"], accuracy["b"]["top1"]) == (0.9, 0.9)
    assert accuracy["unmatched_folders"] == ["misc"]
    assert "the accuracy leaves out: misc" in outcome.stderr
    assert "no photo or array: notes.txt" in outcome.stderr


@pytest.mark.parametrize(
    ("labels_of_b", "matrix_of_b", "problem"),
    [
        (["background", *COLORS], np.eye(6, 7, 1), "shapes differ"),
        (COLORS[::-1], np.eye(6)[::-1], "different orders"),
    ],
)
def test_each_model_is_graded_by_its_own_labels(tmp_path, labels_of_b, matrix_of_b, problem):
    for name, labels, matrix in (("a", COLORS, np.eye(6)), ("b", labels_of_b, matrix_of_b)):
        model = linear(tmp_path / "m.onnx", y=matrix)
        (file := tmp_path / "labels.txt").write_text("\n".join(labels))
        assert modelfmt_cli("pack", model, "--attach", file, "-o", tmp_path / name).code == 0
    for color, row in zip(COLORS, np.eye(6, dtype=np.float32), strict=True):
        (tmp_path / "val" / color).mkdir(parents=True)
        save_array(tmp_path / "val" / color / "x.npy", row)
    result = compare(tmp_path / "a", tmp_path / "b", tmp_path / "val").json
    assert result["accuracy"]["a"] == result["accuracy"]["b"] == {"top1": 1, "top5": 1}
    assert problem in result["outputs"][0]["problem"]


SYNSETS = (
    "n01440764 tench, Tinca tinca\nn02012849 crane\nn03126707 crane\nn02099601 golden retriever"
)


@pytest.mark.parametrize(
    ("labels", "folders", "expected"),
    [
        (SYNSETS, "n03126707 n01440764-tench n09999999", [2, 0, None]),
        (SYNSETS, "Golden_Retriever tinca-tinca tench crane", [3, 0, 0, None]),
        (SYNSETS, "000 3 misc", [0, 3, None]),
        ("A\na\nB\nc", "a A b", [1, 0, 2]),
        ("1\n2\n3\n4", "1 2 0", [0, 1, None]),
        ("missile\nprojectile, missile\nx\ny", "missile projectile", [0, 1]),
        (None, "1 2 3 4", [None] * 4),
        (None, "2", [None]),
    ],
)
def test_how_a_folder_names_a_class(labels, folders, expected):
    classes = Classes(4, labels and parse_labels("labels.txt", labels))
    matched = Grader("y", folders.split(), classes, classes).matched
    assert [matched.get(folder, [None])[0] for folder in folders.split()] == expected


def test_an_index_is_no_class_of_models_that_count_differently():
    assert Grader("y", ["0", "1"], Classes(1000, None), Classes(1001, None)).matched == {}


def test_bad_inputs_name_themselves(tmp_path):
    root = sort_photos(tmp_path / "val", lambda stem: "all")
    bad = root / "all" / "green.png"
    bad.write_bytes(bad.read_bytes()[:60])
    (empty := tmp_path / "empty").mkdir()
    for given, words in (
        (root, [bad]),
        (empty, [empty, "empty"]),
        (tmp_path / "no.png", ["no.png"]),
    ):
        outcome = compare(ONNX, ONNX, given, "--spec", SPEC, "--min-snr", 0)
        assert_one_line(outcome, 3, *words)


def test_an_engines_failure_names_the_input(tmp_path, monkeypatch):
    monkeypatch.undo()  # Only a child process reports its failures.
    nodes = [node("Gather", ["table", "x"], ["y"])]
    weights, int64 = {"table": np.arange(3)}, onnx.TensorProto.INT64
    model = save_onnx(tmp_path / "a.onnx", nodes, {"x": [1]}, {"y": [1]}, weights, dtype=int64)
    indices = save_array(tmp_path / "x.npy", np.array([[0], [7]]))
    assert_one_line(compare(model, model, indices), 3, model, f"on {indices}[1]")


def test_markdown_has_the_verdict_first_and_keeps_names_as_text(tmp_path, rows):
    name = "<b>@all|#1"
    a, b = (linear(tmp_path / f"{k}.onnx", **{name: np.eye(6) * k}) for k in (1, 2))
    outcome = modelfmt_cli("compare", a, b, rows, "--min-snr", 20, "--markdown")
    page = github.render(outcome.stdout)
    assert outcome.code == 1
    assert "falls short of" in github.text(page[0])
    assert github.rows(page.find("table"))[0][:2] == [name, "100.0%"]


def test_layers_are_ranked_in_every_form_of_the_result(tmp_path, monkeypatch):
    results, run_once = [], cli.compare

    def remembered(*arguments, **options):
        results[:] = results or [run_once(*arguments, **options)]
        return results[0]

    monkeypatch.setattr(cli, "compare", remembered)  # Ranking is slow, and one result serves all.
    int8, config = tmp_path / "int8.onnx", save_config(tmp_path / "config.json")
    assert modelfmt_cli("quantize", ONNX, int8, config).code == 0
    arguments = ["compare", ONNX, int8, PHOTOS, "--spec", SPEC, "--layers"]
    result = modelfmt_cli(*arguments, "--json").json
    snrs = [layer["snr_db"] for layer in result["layers"] if not layer["identical"]]
    assert (result["sample_count"], result["layer_sample_count"]) == (12, 8)
    assert len(snrs) > 1
    assert snrs == sorted(snrs)

    names = [layer["name"] for layer in result["layers"]]
    lines = modelfmt_cli(*arguments).stdout.splitlines()
    assert [line.split()[0] for line in lines[-len(names) :]] == names
    page = github.render(modelfmt_cli(*arguments, "--markdown").stdout)
    assert [row[0] for row in github.rows(page.find("details/table"))] == names


def test_layers_of_another_format_are_refused():
    assert_one_line(
        compare(ONNX, TFLITE, PHOTOS, "--spec", SPEC, "--layers"), 3, TFLITE, "--layers"
    )


def test_a_detector_whose_conversion_leaves_its_boxes_undecoded():
    a, b = (shared(f"corpus/{kind}/ultraface_RFB-320.{kind}") for kind in ("onnx", "mnn"))
    spec = json.dumps({"preprocess": {"input": {"color": "RGB", "mean": [127], "scale": [0.0078]}}})
    photo = shared("corpus/images/skimage_astronaut.jpg")
    outcome = compare(a, b, photo, "--spec", spec, "--min-snr", 40)
    snrs = {output["name_in_b"]: output["snr_db"] for output in outcome.json["outputs"]}
    assert (outcome.code, len(outcome.json["failures"])) == (1, 1)
    assert snrs["scores"] > 80
    assert snrs["boxes"] == pytest.approx(-8.32, abs=0.01)  # as the two engines alone give it
