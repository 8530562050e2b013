import shutil
from unittest.mock import Mock

import pytest
from onnx import helper

import modelfmt
from modelfmt.runtime.engines.process import EngineProcess
from modelfmt.runtime.inputs import input_shapes, sample_inputs
from tests.runtime.models import PHOTOS, assert_one_line, mixer_mnn, mixer_onnx, save_onnx
from tests.support import FIXTURES, modelfmt_cli, report, shared
from tests.vendors.builders import huggingface
from tests.vendors.test_huggingface import write

ONNX, TFLITE = FIXTURES / "colors.onnx", FIXTURES / "colors.tflite"


def bench(*arguments):
    return modelfmt_cli("bench", "--loops", 6, *arguments)


def test_models_take_turns_and_are_held_to_the_first(monkeypatch):
    turns = []

    def time(process, loops, warmup):
        turns.append((process.runnable.engine.format, loops, warmup))
        return [400 if process.runnable.engine.format == "onnx" else 100] * loops

    monkeypatch.setattr(EngineProcess, "time", time)
    first, second = bench(ONNX, TFLITE, "--warmup", 3, "--json").json["results"]
    assert turns == [("onnx", 5, 3), ("tflite", 5, 3), ("onnx", 1, 1), ("tflite", 1, 1)]
    assert (first["speedup"], first["exceeds_noise"], first["fps"]) == (1, None, 2500)
    assert (second["speedup"], second["exceeds_noise"], second["loops"]) == (4, True, 6)


def test_a_signature_is_timed_without_copying_its_tensors():
    from modelfmt.runtime.engines import Settings, litert

    file = shared("cases/engines/tflite_sig.tflite")
    with modelfmt.open(file) as opened:
        model = opened.model
    engine = litert.open_session(str(file), model, Settings())
    engine.feed(sample_inputs(model, input_shapes(model, {})[0]))
    engine._native = native = Mock(wraps=engine._native)
    engine.time(loops=2, warmup=0)
    assert model.entry
    assert [name for name, *_ in native.method_calls] == ["Invoke", "Invoke"]


def test_a_folder_means_its_models_by_content(tmp_path):
    (tmp_path / "below").mkdir()
    shutil.copy(ONNX, tmp_path / "a.ort")
    mixer_mnn(tmp_path / "below" / "b")
    for file in (FIXTURES / "birds.bin", FIXTURES / "colors.json", PHOTOS / "red.png"):
        shutil.copy(file, tmp_path)
    (tmp_path / "cut.tflite").write_bytes(TFLITE.read_bytes()[:300])
    outcome = bench(tmp_path, "--json")
    assert (outcome.code, outcome.stderr) == (0, "")
    assert [result["engine"] for result in outcome.json["results"]] == ["onnxruntime", "mnn"]
    for result in outcome.json["results"]:
        assert 0 < result["min_us"] <= result["median_us"] <= result["p95_us"] <= result["max_us"]
    npu, cut = outcome.json["skipped"]
    assert "xh2" in npu["reason"]
    assert "truncated" in cut["reason"]
    assert_one_line(bench(PHOTOS), 3, "holds no model")


def test_a_folders_models_are_found_as_a_collections_are(tmp_path):
    others = {"vocab.json": b'{"file": 1, "input": 2}', "training_args.bin": b"\1\2"}
    models = {"z.onnx": ONNX, "a/m.onnx": ONNX, ".old.onnx": ONNX}
    models = {name: path.read_bytes() for name, path in models.items()}
    write(tmp_path, huggingface.sharded() | others | models)
    outcome = bench(tmp_path, "--json")
    assert (outcome.code, outcome.stderr) == (0, "")
    timed = [result["file"] for result in outcome.json["results"]]
    assert timed == [str(tmp_path / "z.onnx"), str(tmp_path / "a/m.onnx")]
    assert [skipped["file"] for skipped in outcome.json["skipped"]] == [str(tmp_path)]
    assert outcome.json["notes"] == [f"{tmp_path}: left out 3 files of no model format"]


def test_a_named_file_that_fails_does_not_cost_the_others_their_times(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "x"], ["y"])]
    failing = save_onnx(tmp_path / "m.onnx", nodes, {"x": ["n", 3]}, {"y": None})
    outcome = bench(failing, TFLITE)
    assert outcome.code == 3
    assert all(word in outcome.stderr for word in ("m.onnx", "cannot run it", "x=1,3", "--shape"))
    assert "colors.tflite" in outcome.stdout


def test_fusion_changes_the_layers_and_is_stored(tmp_path):
    file = modelfmt.pack(ONNX, tmp_path / "m.bin").file
    assert bench(file, "--fusion", "On,off", "--layers", "--into", file).code == 0
    fused, unfused = report(file, "--profiles")["profiles"]
    ops = ["Conv", "Relu", "GlobalAveragePool", "Flatten", "Softmax"]
    assert [layer["op"] for layer in unfused["layers"]] == ops
    assert unfused["layers"][0]["details"]["output_bytes"] == 6 * 30 * 30 * 4
    assert "Relu" not in [layer["op"] for layer in fused["layers"]]
    assert fused["total_us"] == fused["statistics"]["median_us"]
    assert fused["context"].pop("engine_version")
    context = {"source": "host", "engine": "onnxruntime", "threads": 1, "backend": "cpu"}
    assert fused["context"] == {**context, "fusion": True}
    assert str(tmp_path) not in str(fused)
    assert "fusion is on" in modelfmt_cli("profile", "compare", file).stdout


def test_the_target_is_checked_before_anything_is_timed(monkeypatch):
    monkeypatch.delattr(EngineProcess, "load")
    assert_one_line(bench(ONNX, "--into", ONNX), 3, "only a container")
    assert_one_line(bench(ONNX, TFLITE, "--into", FIXTURES / "llm.bin"), 2, "one FILE")
    assert_one_line(bench(ONNX, "--into", FIXTURES / "llm.bin", "--model", "x"), 2, "'x'")


def test_what_an_engine_lacks_is_said(tmp_path):
    outcome = bench(mixer_mnn(tmp_path / "m"), TFLITE, "--fusion", "on,off", "--layers", "--json")
    mnn, litert = outcome.json["results"]
    assert [layer["op"] for layer in mnn["layers"]] == ["Convolution"]
    assert litert["layers"] == []
    for lack in ("--fusion does not apply to MNN", "--layers does not apply to LiteRT"):
        assert lack in outcome.stderr
        assert lack in " ".join(outcome.json["warnings"])


def test_a_backend_is_never_replaced_silently(tmp_path):
    results = bench(TFLITE, "--backend", "cpu,Reference", "--json").json["results"]
    assert [result["backend"] for result in results] == ["cpu", "reference"]
    assert_one_line(bench(ONNX, "--backend", "azure"), 2, "no backend 'azure'", "cpu")
    assert_one_line(bench(mixer_mnn(tmp_path / "m"), "--backend", "cuda"), 2, "no backend 'cuda'")


def test_dynamic_dimensions(tmp_path):
    file = mixer_onnx(tmp_path / "m.onnx", ("n", 3, "h", "w"))
    assert "took image=1,3,224,224" in bench(file).stdout
    found = bench(file, "--shape", "image=2x3x8x9", "--layers", "--fusion", "off", "--json").json
    assert (found["results"][0]["shapes"], found["notes"]) == ({"image": [2, 3, 8, 9]}, [])
    assert found["results"][0]["layers"][0]["details"]["output_bytes"] == 2 * 5 * 8 * 9 * 4
    assert_one_line(bench(file, "--shape", "image=1,4,8,8"), 2, "[-1, 3, -1, -1]")
    assert_one_line(bench(file, "--shape", "imag=1,3,8,8"), 2, "no input is named 'imag'")
    assert_one_line(bench(file, "--shape", "image=9999,3,9999,9999"), 3, "elements")


@pytest.mark.parametrize(
    "flag",
    ["--loops=0", "--warmup=-1", "--threads=0", "--fusion=yes", "--shape=1,3", "--shape=image=1,0"],
)
def test_bad_flags(flag):
    assert_one_line(modelfmt_cli("bench", ONNX, flag), 2)
