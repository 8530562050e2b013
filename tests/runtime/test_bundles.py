"""`.ort` files and the models inside bundles, against onnxruntime and LiteRT called by hand."""

import numpy as np
import pytest
from PIL import Image

import modelfmt
from tests.runtime.models import assert_one_line, noise, save_array
from tests.runtime.test_run import LABELS, ONNX, RED, SPEC, TFLITE, outputs, values
from tests.support import modelfmt_cli, readmodel, shared
from tests.vendors.builders import litertlm as lm, onnx, ort, task, tflite


def saved(folder, data):
    (folder / "model").write_bytes(data)
    return folder / "model"


def packed(path, **options):
    return modelfmt.pack(path, path.with_name("packed"), sync=False, **options).file


def by_litert(data, signature=None, **inputs):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=data)
    if signature:
        return list(interpreter.get_signature_runner(signature)(**inputs).values())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], *inputs.values())
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def test_an_ort_file_under_any_name_and_packed(tmp_path):
    import onnxruntime

    source, x = onnx.samples()["convnet"], noise(2, 3, 8, 8)
    path = saved(tmp_path, ort.converted(source, "ORT_ENABLE_EXTENDED"))
    (expected,) = onnxruntime.InferenceSession(source).run(None, {"x": x})
    for each in (path, packed(path, compress=True)):
        found = values(each, save_array(tmp_path / "x.npy", x))
        assert found["y"] == pytest.approx(expected, rel=1e-4)


def test_an_ort_file_of_version_4(tmp_path):
    import onnxruntime

    path, x = shared("corpus-runtimes/ort/mnist_react_native.ort"), noise(1, 28, 28)
    (expected,) = onnxruntime.InferenceSession(str(path)).run(None, {"flatten_2_input": x})
    assert values(path, save_array(tmp_path / "x.npy", x))["Identity"] == pytest.approx(expected)


def test_bench_times_both_and_the_layers_of_an_ort_file(tmp_path):
    (tmp_path / "a.ort").write_bytes(ort.converted(str(ONNX)))
    (tmp_path / "b.task").write_bytes(task.archive({"m.tflite": TFLITE.read_bytes()}))
    flags = "--loops", 2, "--layers", "--fusion", "on,off", "--json"
    found = modelfmt_cli("bench", tmp_path, *flags).json
    first, second = found["results"]
    assert (first["engine"], second["engine"], second["model"]) == (
        "onnxruntime",
        "litert",
        "m.tflite",
    )
    assert "Conv" in [layer["op"] for layer in first["layers"]]
    assert any("--fusion does not apply to ORT" in each for each in found["warnings"])


def test_a_member_has_its_own_preprocessing_and_labels(tmp_path):
    labels = tflite.output_entry(("names", tflite.SCORE_LABELS, "en"))
    metadata = tflite.authors_metadata([tflite.image_entry([1, 2, 3], [2])], [labels])
    own = tflite.pixel_classifier(metadata) + task.archive({"names": b"r\ng\nb"})
    inner = task.archive({"other.tflite": tflite.with_labels(), "m.tflite": own})
    path = saved(tmp_path, task.archive({"inner.task": inner}))
    Image.new("RGB", (1, 1), (11, 202, 33)).save(photo := tmp_path / "pixel.png")
    for each in (path, packed(path, compress=True)):
        (scores,) = outputs(each, photo, "--model", "inner.task/m.tflite").values()
        assert (scores["values"], scores["top"][0]["label"]) == ([[5, 100, 15]], "g")


def test_a_bundle_that_was_packed_with_a_spec(tmp_path):
    path = saved(tmp_path, task.archive({"m.tflite": TFLITE.read_bytes()}))
    assert (
        modelfmt_cli("pack", path, "--spec", SPEC, "--attach", LABELS, "-o", tmp_path / "m").code
        == 0
    )
    (scores,) = outputs(tmp_path / "m", RED).values()
    assert scores["top"][0]["label"] == "red"


def test_the_face_landmarker(tmp_path):
    path, x = shared("corpus-runtimes/task/face_landmarker_v2.task"), noise(1, 192, 192, 3)
    name = "face_landmarks_detector.tflite"
    expected = by_litert(bytes(modelfmt.open(path).files()[name].read()), x=x)
    found = values(path, save_array(tmp_path / "x.npy", x), "--model", name)
    for ours, theirs in zip(found.values(), expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)


def test_a_signature_of_a_section(tmp_path):
    path = shared("corpus-runtimes/litertlm/made_two_models.litertlm")
    data = bytes(modelfmt.open(path).files()["tf_lite_prefill_decode.tflite"].read())
    arrays = {"a": noise(10, 10), "b": noise(10, 10).T * 3}
    feeds = [f"{name}={save_array(tmp_path / f'{name}.npy', a)}" for name, a in arrays.items()]
    renamed = modelfmt.pack(modelfmt.Part(file=path, name="lm"), tmp_path / "m").file
    for file, folder in ((path, ""), (renamed, "lm/")):
        (found,) = values(file, *feeds, "--model", f"{folder}tf_lite_prefill_decode/sub").values()
        assert found == pytest.approx(by_litert(data, "sub", **arrays)[0])


def test_weights_in_a_section_of_their_own(tmp_path):
    path = saved(tmp_path, lm.with_weights(np.arange(20, dtype=np.float32).tobytes()))
    x = save_array(tmp_path / "x.npy", np.float32([[1, 1, 1, 1]]))
    assert values(path, x)["y"].tolist() == [[17, 18, 19, 20]]


def test_what_cannot_be_run_is_explained(tmp_path):
    def run(data):
        return modelfmt_cli("run", saved(tmp_path, data), RED)

    assert_one_line(run(lm.samples()["no_model"]), 3, "has no program to run")
    assert_one_line(run(task.archive({"m.tflite": tflite.for_edge_tpu()})), 3, "for edgetpu")
    whole = task.archive({"m.tflite": TFLITE.read_bytes(), "notes": b"some words"})
    assert_one_line(run(whole.replace(b"words", b"wards")), 3, "CRC-32")
    outcome = run(task.archive({"m.tflite": tflite.with_data_file()}))
    assert outcome.code == 3
    assert "needs 'data/w.bin'" in outcome.stderr


def test_quantize_says_what_to_do_instead(tmp_path):
    for data, words in (
        (ort.converted(str(ONNX)), "quantize the ONNX model that it was converted from"),
        (task.archive({"m.tflite": TFLITE.read_bytes()}), "LiteRT, whose converter does that"),
    ):
        outcome = modelfmt_cli("quantize", saved(tmp_path, data), tmp_path / "out", "config.json")
        assert_one_line(outcome, 3, words)


def test_infer_says_when_it_cannot_help(tmp_path):
    path = saved(tmp_path, ort.quantized())
    outcome = readmodel(path, "--infer")
    assert (outcome.code, outcome.json) == (0, readmodel(path).json)
    assert "--infer adds nothing to model 'main'" in outcome.stderr
    assert_one_line(readmodel(path, "--shape", "1,2"), 2, "only for ONNX and MNN")
    path = saved(tmp_path, task.archive({"m.tflite": TFLITE.read_bytes()}))
    assert readmodel(path, "--infer") == readmodel(path)
