import json
import os
import shutil
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

import modelfmt
from modelfmt.loading.labels import MAX_LABELS_BYTES, Labels, parse_labels
from modelfmt.runtime import arrays
from modelfmt.runtime.run import safe_stems
from tests.runtime.models import (
    PHOTOS,
    assert_one_line,
    cast_onnx,
    cast_tflite,
    mixed,
    mixer_mnn,
    mixer_onnx,
    noise,
    save_array,
    save_onnx,
)
from tests.support import FIXTURES, modelfmt_cli, shared

SPEC, LABELS = FIXTURES / "colors.json", FIXTURES / "labels.txt"
ONNX, TFLITE, RED = FIXTURES / "colors.onnx", FIXTURES / "colors.tflite", PHOTOS / "red.png"
pytestmark = pytest.mark.usefixtures("local_engines")


def outputs(*arguments):
    outcome = modelfmt_cli("run", *arguments, "--json")
    assert (outcome.code, outcome.stderr) == (0, "")
    return {output["name"]: output for output in outcome.json["outputs"]}


def values(*arguments):
    return {name: np.array(output["values"]) for name, output in outputs(*arguments).items()}


@pytest.mark.parametrize("model", [ONNX, TFLITE])
def test_float_and_int8_classifiers_are_called_alike(model, monkeypatch):
    monkeypatch.undo()  # This test starts the engine as the command does.
    photos = sorted(PHOTOS.iterdir())
    outcome = modelfmt_cli("run", model, *photos, "--spec", SPEC, "--labels", LABELS, "--json")
    runs = [json.loads(line)["outputs"][0] for line in outcome.stdout.splitlines()]
    assert [run["top"][0]["label"] for run in runs] == [p.stem.split("_")[0] for p in photos]
    assert all(len(run["top"]) == 5 and run["dtype"] == "FLOAT32" for run in runs)
    assert [np.sum(run["values"]) for run in runs] == pytest.approx([1] * 12, abs=0.02)


def test_an_array_is_quantized_and_the_result_dequantized(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    real = noise(1, 32, 32, 3) / 4 + np.float32([0.3, -0.2, 0.1])
    stored = np.rint(real * 128).astype(np.int8)
    interpreter = Interpreter(str(TFLITE))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], stored)
    interpreter.invoke()
    expected = (interpreter.get_tensor(interpreter.get_output_details()[0]["index"]) + 128.0) / 256
    # Without its batch, as doubles, in Fortran order and big-endian, it is the same array.
    odd = np.asfortranarray(real[0].astype(">f8"))
    assert (values(TFLITE, save_array(tmp_path / "x.npy", odd))["scores"] == expected).all()
    raw = modelfmt_cli("run", TFLITE, save_array(tmp_path / "q.npy", stored), "--json")
    assert raw.json["outputs"][0]["values"] == expected.tolist()
    assert "taken as quantized already" in raw.stderr


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NC4HW4"])
def test_mnn_takes_and_gives_logical_shapes(layout, tmp_path):
    image = noise(1, 3, 16, 16)
    given = save_array(tmp_path / "x.npy", np.moveaxis(image, 1, -1) if layout == "NHWC" else image)
    found = values(mixer_mnn(tmp_path / "m.mnn", layout), given)["mixed"]
    np.testing.assert_allclose(found, mixed(image), atol=1e-5)


def test_mnn_agrees_with_onnxruntime_on_ultraface(monkeypatch):
    monkeypatch.undo()  # This test starts the engines as the command does.
    step = {"color": "RGB", "mean": [127], "scale": [1 / 128], "resize": "stretch"}
    rest = shared("corpus/images/skimage_astronaut.jpg"), "--spec"
    mnn, reference = (
        values(shared(file), *rest, json.dumps({"preprocess": {"input": step}}))
        for file in ("corpus/mnn/ultraface_RFB-320.mnn", "corpus/onnx/ultraface_RFB-320.onnx")
    )
    np.testing.assert_allclose(mnn["scores"], reference["scores"], atol=1e-4)
    assert mnn["scores"][0, :, 1].max() > 0.99
    # The ONNX file decodes its boxes, and the MNN file leaves that to its caller.
    sizes = [(30, 40, [10, 16, 24]), (15, 20, [32, 48]), (8, 10, [64, 96]), (4, 5, [128, 192, 256])]
    priors = np.array(
        [
            [(x + 0.5) / columns, (y + 0.5) / rows, side / 320, side / 240]
            for rows, columns, sides in sizes
            for y, x in np.ndindex(rows, columns)
            for side in sides
        ]
    ).clip(0, 1)
    centres = priors[:, :2] + mnn["boxes"][..., :2] * 0.1 * priors[:, 2:]
    halves = priors[:, 2:] * np.exp(mnn["boxes"][..., 2:] * 0.2) / 2
    corners = np.concatenate([centres - halves, centres + halves], axis=-1)
    np.testing.assert_allclose(corners, reference["boxes"], atol=1e-3)


@pytest.mark.parametrize("packing", [None, {}, {"share": True}, {"compress": True}])
def test_external_data_runs_however_it_is_packed(packing, tmp_path):
    (tmp_path / "source").mkdir()
    saving = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    file = mixer_onnx(tmp_path / "source" / "m.onnx", **saving)
    if packing is not None:
        file = modelfmt.pack(file, tmp_path / "m.bin", **packing).file
        shutil.rmtree(tmp_path / "source")
    image = noise(1, 3, 16, 16)
    found = values(file, save_array(tmp_path / "x.npy", image))["mixed"]
    np.testing.assert_allclose(found, mixed(image), atol=1e-5)


def test_a_container_brings_its_preprocessing_and_labels(tmp_path):
    parts = [modelfmt.Part(file=f, spec=SPEC, name=n) for n, f in (("a", ONNX), ("b", TFLITE))]
    file = modelfmt.pack(parts, tmp_path / "m.bin", attach=LABELS, set={"target": "xh2"}).file
    assert modelfmt_cli("run", file, RED).stdout.splitlines()[2].split()[::2] == ["0", "red"]
    assert modelfmt_cli("run", file, RED, "--model", "b", "--json").json["engine"] == "litert"


def test_a_container_that_does_not_describe_its_program_runs_too(tmp_path):
    with modelfmt.Writer(tmp_path / "m.bin") as writer:
        writer.add(modelfmt.Model(name="bare"), files={"program": ONNX})
    image = save_array(tmp_path / "x.npy", noise(1, 3, 32, 32))
    assert values(tmp_path / "m.bin", image)["scores"].sum() == pytest.approx(1)


@pytest.mark.parametrize(("name", "expected"), [("add", 5), ("mul", 6), ("sub", 1)])
def test_each_signature_runs_by_its_entry(name, expected, tmp_path):
    part = modelfmt.Part(file=shared("corpus/tflite/multi_signature_model.tflite"), name="ops")
    file = modelfmt.pack(part, tmp_path / "m.bin").file
    with modelfmt.open(file) as opened:
        aliases = sorted(tensor.alias for tensor in opened.models[f"ops/{name}"].inputs)
    arrays = [save_array(tmp_path / f"{n}.npy", np.full((10, 10), float(n))) for n in (3, 2)]
    words = [f"{alias}={array}" for alias, array in zip(aliases, arrays, strict=True)]
    (found,) = values(file, *words, "--model", f"ops/{name}").values()
    assert (found == expected).all()


@pytest.fixture
def divider(tmp_path):
    nodes = [
        helper.make_node("Div", ["a", "b=c"], ["../ratio"]),
        helper.make_node("Neg", ["a"], ["file"]),
    ]
    shapes = {"a": [2], "b=c": [2]}, {"../ratio": [2], "file": [2]}
    a, b = (save_array(tmp_path / f"{n}.npy", v) for n, v in (("a", [6.0, 1]), ("b", [3.0, 0])))
    return save_onnx(tmp_path / "m.onnx", nodes, *shapes), a, b


def test_inputs_go_by_name_or_position_and_json_stays_strict(divider):
    model, a, b = divider
    ratio = outputs(model, f"b=c={b}", a)["../ratio"]
    assert (ratio["values"], ratio["max"], ratio["top"]) == ([2, None], 2, None)
    assert_one_line(modelfmt_cli("run", model, a), 2, "'b=c'", "[2]")
    assert_one_line(modelfmt_cli("run", model, a, b, a), 2, "too many")
    assert_one_line(modelfmt_cli("run", model, f"a={a}", f"a={b}"), 2, "twice")
    assert_one_line(modelfmt_cli("run", model, f"z={a}", b), 2, "no input is named 'z'")


def test_saved_outputs_stay_in_their_folder(divider, tmp_path):
    assert modelfmt_cli("run", *divider, "-o", tmp_path / "out").code == 0
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == ["_._ratio.npy", "file.npy"]
    assert np.load(tmp_path / "out" / "file.npy").tolist() == [-6, -1]
    assert modelfmt_cli("run", *divider, "-o", tmp_path / "out.npz").code == 0
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["_._ratio"].tolist() == [2, np.inf]


def test_an_input_is_never_saved_over(tmp_path):
    image = save_array(tmp_path / "x.npy", noise(1, 3, 32, 32))
    assert_one_line(modelfmt_cli("run", ONNX, image, "-o", image), 2, "one of the inputs")
    assert np.load(image).shape == (1, 3, 32, 32)


def test_nor_is_a_data_file(tmp_path):
    saving = {"save_as_external_data": True, "location": "w.npy", "size_threshold": 0}
    model, image = mixer_onnx(tmp_path / "m.onnx", **saving), noise(1, 3, 16, 16)
    words = save_array(tmp_path / "x.npy", image), "-o", tmp_path / "w.npy"
    assert_one_line(modelfmt_cli("run", model, *words), 2, "one of the inputs")


def test_safe_stems():
    names = ["a/b", "A:b", "", "..", "NUL", "x" * 300, "-rf"]
    assert safe_stems(names) == ["a_b", "A_b_1", "_", "_.", "_NUL", "x" * 100, "_rf"]


def test_text_goes_in_and_out(tmp_path):
    nodes, shapes = [helper.make_node("Identity", ["x"], ["y"])], ({"x": [2]}, {"y": [2]})
    model = save_onnx(tmp_path / "m.onnx", nodes, *shapes, dtype=onnx.TensorProto.STRING)
    outcome = modelfmt_cli("run", model, save_array(tmp_path / "x.npy", ["\x1b[2J", "b"]))
    assert outcome.stdout == "y: STRING [2]  \\x1b[2J, b\n"


@pytest.mark.parametrize(
    "name",
    ["BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "INT4", "UINT4"],
)
def test_onnx_types_that_numpy_lacks(name, tmp_path):
    narrow, wide = getattr(onnx.TensorProto, name), onnx.TensorProto.FLOAT
    numbers = [1, 6, 3 if name == "UINT4" else -3]
    given = save_array(tmp_path / "x.npy", numbers)
    for types in ((narrow, wide), (wide, narrow)):
        assert values(cast_onnx(tmp_path / "m.onnx", *types), given)["y"].tolist() == numbers


@pytest.mark.parametrize(
    "types",
    [(0, 18), (18, 0), (0, 17), (17, 0), (20, 0), (21, 21), (22, 22)],
    ids=["to bfloat16", "bfloat16", "to int4", "int4", "uint4", "e4m3fn", "e5m2"],
)
def test_tflite_types_that_numpy_lacks(types, tmp_path):
    numbers = [1, 6, 3 if types[0] == 20 else -3]
    given = save_array(tmp_path / "x.npy", numbers)
    (found,) = values(cast_tflite(tmp_path / "m.tflite", *types), given).values()
    assert found.tolist() == numbers


@pytest.mark.parametrize("name", ["io_bfloat16", "out_float8e4m3fn", "out_fp8_scaled"])
def test_narrow_floats_give_real_values(name, tmp_path):
    ones = save_array(tmp_path / "x.npy", np.ones(2))
    assert values(shared(f"cases/engines/onnx_{name}.onnx"), ones)["y"].tolist() == [1, 1]


def test_an_input_with_a_default_may_be_given(tmp_path):
    nodes, shapes = [helper.make_node("Mul", ["x", "gain"], ["y"])], {"x": [2], "gain": [1]}
    model = save_onnx(tmp_path / "m.onnx", nodes, shapes, {"y": [2]}, {"gain": np.float32([0.5])})
    x, gain = save_array(tmp_path / "x.npy", [2.0, 4]), save_array(tmp_path / "g.npy", [3.0])
    assert values(model, x)["y"].tolist() == [1, 2]
    assert values(model, f"gain={gain}", x)["y"].tolist() == [6, 12]
    runs = modelfmt_cli("run", model, x, x, f"gain={gain}", "--json").stdout.splitlines()
    assert [json.loads(run)["outputs"][0]["values"] for run in runs] == [[6, 12]] * 2
    assert_one_line(modelfmt_cli("run", model, x, f"gain={x}"), 3, "'gain'", "[1]")
    assert_one_line(modelfmt_cli("run", model, x, f"gian={gain}"), 2, "'x', 'gain'")
    assert_one_line(modelfmt_cli("run", model, x, f"gain={gain}", "-o", gain), 2, "of the inputs")
    with modelfmt.open(model) as file:
        assert [tensor.name for tensor in file.model.inputs] == ["x"]


def test_bad_arrays_are_named(tmp_path):
    file = tmp_path / "x.npy"
    np.save(file, np.array([{}]), allow_pickle=True)
    assert_one_line(modelfmt_cli("run", ONNX, file), 3, file, "pickled")
    np.save(file, noise(1, 32, 32, 3))
    assert_one_line(modelfmt_cli("run", ONNX, file), 3, file, "[1, 3, 32, 32]", "[1, 32, 32, 3]")
    whole = file.read_bytes()
    for length in (0, 7, 40, 200):
        file.write_bytes(whole[:length])
        assert_one_line(modelfmt_cli("run", ONNX, file), 3, file)
    assert "found 72 bytes of values, expected 12288" in modelfmt_cli("run", ONNX, file).stderr
    assert_one_line(modelfmt_cli("run", ONNX, LABELS), 3, LABELS, "not a photo")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_npy_is_read(version, tmp_path):
    image = noise(1, 3, 16, 16)
    with open(tmp_path / "x.npy", "wb") as stream:
        np.lib.format.write_array(stream, image, version)
    found = values(mixer_onnx(tmp_path / "m.onnx"), tmp_path / "x.npy")["mixed"]
    np.testing.assert_allclose(found, mixed(image), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1 << 28,), "<f4"), ((1 << 62, 1 << 62), "<f4"), ((-1,), "<f4"), ((1 << 40,), "<U0")],
)
def test_a_header_that_lies_allocates_nothing(shape, dtype, tmp_path):
    with open(file := tmp_path / "x.npy", "wb") as stream:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
        stream.write(bytes(64))
    tracemalloc.start()
    try:
        assert_one_line(modelfmt_cli("run", ONNX, file), 3, file, "truncated or damaged")
        assert tracemalloc.get_traced_memory()[1] < 1 << 27
    finally:
        tracemalloc.stop()


def test_an_array_that_is_cut_while_it_is_read_is_refused(tmp_path, monkeypatch):
    file, read_header = save_array(tmp_path / "x.npy", noise(1, 3, 256, 256)), arrays._read_header

    def cut_once_measured(stream, size):
        os.truncate(file, 20_000)
        return read_header(stream, size)

    model = mixer_onnx(tmp_path / "m.onnx", (1, 3, 256, 256))
    monkeypatch.setattr(arrays, "_read_header", cut_once_measured)
    assert_one_line(modelfmt_cli("run", model, file), 3, file, "truncated")


def test_unknown_preprocessing_gets_a_spec_that_works():
    refusal = modelfmt_cli("run", TFLITE, RED)
    assert_one_line(refusal, 3, TFLITE, "--spec")
    spec = refusal.stderr.partition("--spec ")[2].strip("'\n")
    assert outputs(TFLITE, RED, "--spec", spec)["scores"]["top"][0]["index"] == 0


def test_a_wrapped_program_names_its_chip():
    assert_one_line(modelfmt_cli("run", FIXTURES / "birds.bin", RED), 3, "birds.bin", "for xh2")
    assert_one_line(modelfmt_cli("run", FIXTURES / "birds.json", RED), 3, "no program")


@pytest.mark.parametrize(
    ("file", "chip"),
    [
        ("tflite/person_detect_vela.tflite", "ethos-u55-256"),
        ("tflite/mobilenet_v1_0.25_128_quant_edgetpu.tflite", "edgetpu"),
        ("tflite/qualcomm_sm8650_precompiled.tflite", "Qualcomm SM8650"),
        ("rknn/v2_lprnet_int8_rk3588.rknn", "rk3588"),
        ("bmodel/scrfd_500m_cv186x.bmodel", "CV186X"),
    ],
)
def test_npu_programs_name_their_chip_packed_or_not(file, chip, tmp_path):
    file = shared(f"corpus/{file}")
    for location in (file, modelfmt.pack(file, tmp_path / "m.bin", sync=False).file):
        assert_one_line(modelfmt_cli("run", location, RED), 3, location, f"compiled for {chip}")


def with_zip(path, members):
    shutil.copy(TFLITE, path)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_an_embedding_has_no_best_classes(tmp_path):
    nodes = [helper.make_node("Identity", ["x"], ["embedding"])]
    model = save_onnx(tmp_path / "m.onnx", nodes, {"x": [1, 6]}, {"embedding": [1, 6]})
    row = save_array(tmp_path / "x.npy", noise(1, 6))
    assert outputs(model, row)["embedding"]["top"] is None
    assert len(outputs(model, row, "--labels", LABELS)["embedding"]["top"]) == 5


def test_labels_come_from_a_tflite_zip(tmp_path):
    members = {"vocab.txt": "a\n" * 6, "labels.txt": LABELS.read_text().encode("utf-16")}
    file = with_zip(tmp_path / "m.tflite", members)
    assert outputs(file, RED, "--spec", SPEC)["scores"]["top"][0]["label"] == "red"


@pytest.mark.parametrize(
    ("labels", "warning"),
    [("a\n" * 5, "background"), ("a" * (MAX_LABELS_BYTES + 1), "too large")],
    ids=["one short", "huge"],
)
def test_unfit_labels_are_left_out(labels, warning, tmp_path):
    file = with_zip(tmp_path / "m.tflite", {"labels.txt": labels})
    outcome = modelfmt_cli("run", file, RED, "--spec", SPEC, "--json")
    assert outcome.json["outputs"][0]["top"][0]["label"] is None
    assert warning in outcome.stderr


@pytest.mark.parametrize(
    ("source", "names", "classes"),
    [
        ("cat\r\n\r\nbig dog \r\n\r\n", {0: "cat", 2: "big dog"}, 3),
        ("0  cat\n2: dog\n", {0: "cat", 2: "dog"}, 3),
        ("20 km/h\n30 km/h", {0: "20 km/h", 1: "30 km/h"}, 2),
        ("0\n1\n", {0: "0", 1: "1"}, 2),
    ],
)
def test_forms_of_labels(source, names, classes):
    assert parse_labels("", source) == Labels("", names, classes)


def test_a_photo_fills_both_planes_or_the_advice_is_for_yuv(tmp_path):
    planes = {"x.y": [1, 4, 4], "x.uv": [1, 2, 2, 2]}

    def tensors(suffix):
        kind = onnx.TensorProto.UINT8
        return [helper.make_tensor_value_info(n + suffix, kind, s) for n, s in planes.items()]

    nodes = [helper.make_node("Identity", [name], [f"{name}'"]) for name in planes]
    graph = helper.make_graph(nodes, "planes", tensors(""), tensors("'"))
    file, opsets = tmp_path / "yuv.onnx", [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), file)
    advised = modelfmt_cli("run", file, RED).stderr.partition("--spec ")[2].strip("'\n")
    assert json.loads(advised)["preprocess"]["x"]["yuv_format"] == "YUV420SP"
    found = values(file, RED, "--spec", advised)
    assert found["x.uv'"][..., 0].max() < 128 < found["x.uv'"][..., 1].min()  # red: low U, high V
    chroma = save_array(tmp_path / "uv.npy", np.zeros(planes["x.uv"], np.uint8))
    outcome = modelfmt_cli("run", file, f"x.uv={chroma}", RED, "--spec", advised)
    assert_one_line(outcome, 2, "'x.uv' is given twice")  # The photo must not replace the array.


def test_a_scale_that_only_a_spec_states_is_applied(tmp_path):
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.INT8, [2])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "same", *ports)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.array([1, 2], np.float32))
    spec = json.dumps({"quant_info": {"x": {"scale": [0.5]}, "y": {"scale": [2]}}})
    assert values(tmp_path / "m.onnx", tmp_path / "x.npy", "--spec", spec)["y"].tolist() == [4, 8]
