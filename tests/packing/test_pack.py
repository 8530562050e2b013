"""`modelfmt pack` and `extract`, as a user runs them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from ai_edge_litert.interpreter import Interpreter
from ml_dtypes import bfloat16

import modelfmt
from tests.container.samples import metadata_of, small_weights, write_small
from tests.support import FIXTURES, assert_refused, modelfmt_cli, report, run_process

LLM = FIXTURES / "llm"
TFLITE, ONNX = FIXTURES / "colors.tflite", FIXTURES / "colors.onnx"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pack(*arguments):
    outcome = modelfmt_cli("pack", *arguments, "-o", "out.bin")
    assert (outcome.code, outcome.stderr) == (0, "")
    assert modelfmt.verify("out.bin").ok
    return report("--all", "out.bin")


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("flags", [[], ["--share"], ["--compress"]])
def test_two_opaque_programs_and_a_tokenizer_go_in_and_come_out(tmp_path, flags):
    found = pack(
        *(LLM / "prefill.hmm", "--spec", LLM / "prefill.json", *flags),
        *(LLM / "decode.hmm", f"--spec={LLM / 'decode.json'}", "--attach", LLM / "tokenizer"),
    )
    assert found["devices"] == {"prefill": 0, "decode": 1}
    assert [file["name"] for file in found["models"]["decode"]["files"]] == ["decode.hmm"]
    assert found["models"]["decode"]["input"][0]["shape"] == [1, 1]
    assert modelfmt_cli("extract", "out.bin", "-o", "back").code == 0
    originals = {n: data for n, data in files_in(LLM).items() if n[-5:] != ".json" or "/" in n}
    assert files_in(tmp_path / "back") == originals


def test_the_fixtures_are_what_pack_writes_today(tmp_path):
    pack(FIXTURES / "birds.hmm", "--spec", FIXTURES / "birds.json")
    assert (tmp_path / "out.bin").read_bytes() == (FIXTURES / "birds.bin").read_bytes()


def test_the_only_spec_is_the_only_files_wherever_it_stands():
    found = pack("--spec", FIXTURES / "birds.json", FIXTURES / "birds.hmm")
    assert (found["models"], found["files"][0]["name"]) == ({}, "birds.hmm")


@pytest.mark.parametrize("flags", [[], ["--compress"]])
def test_litert_runs_the_packed_program(flags):
    def scores(**model):
        interpreter = Interpreter(**model)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, np.full((1, 32, 32, 3), [90, -20, 5], np.int8))
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist()

    pack(TFLITE, *flags)
    with modelfmt.open("out.bin") as file:
        program = bytes(file.files()["colors.tflite"].read())
    assert scores(model_content=program) == scores(model_path=str(TFLITE))


def test_names():
    shutil.copy(TFLITE, "other.tflite")
    assert list(pack(TFLITE, "other.tflite")["models"]) == ["colors", "other"]
    assert list(pack(f"a={TFLITE}", f"b={FIXTURES / 'llm.bin'}")["models"]) == [
        "a",
        "b/prefill",
        "b/decode",
    ]
    found = pack(f"a={TFLITE}", f"b={TFLITE}")
    assert [file["name"] for file in found["files"]] == ["colors.tflite"]
    shutil.copy(TFLITE, "lr=0.1.tflite")
    assert pack("lr=0.1.tflite")["files"][0]["name"] == "lr=0.1.tflite"


def test_usage_errors_write_nothing(tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(ONNX, "in/colors.tflite")
    shutil.copy(TFLITE, "in/Colors.TFLITE")
    for arguments, words in [
        ([], "nothing to pack"),
        ([TFLITE, ONNX], "two models are named 'colors'"),
        ([TFLITE, "--attach", "in/colors.tflite"], "two different files"),
        ([TFLITE, "--attach", "in/Colors.TFLITE"], "one file on disk"),
        (["--spec", "s.json", TFLITE, ONNX], "no FILE of its own"),
        ([TFLITE, "--set", "core_num=two"], "whole number"),
        ([TFLITE, "--set", "device=-1"], "at least 0"),
        ([TFLITE, "--set", "a:={"], "JSON"),
        ([TFLITE, "--set", "a"], "KEY=VALUE"),
        ([TFLITE, "--set", "a=b", "--model", "x"], "'colors'"),
    ]:
        assert_refused(modelfmt_cli("pack", *arguments, "-o", "out.bin"), words, code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_an_input_is_never_overwritten_unless_it_is_a_container(tmp_path):
    shutil.copy(TFLITE, "m.tflite")
    assert_refused(modelfmt_cli("pack", "m.tflite", "-o", "m.tflite"), "inputs", code=2)
    assert (tmp_path / "m.tflite").read_bytes() == TFLITE.read_bytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("first.onnx", ONNX.read_bytes()),
        ("renamed.bin", TFLITE.read_bytes()),
        ("cut.bin", ONNX.read_bytes()[:200]),
        ("named_only", b"GGUF"),
        ("opaque.HMM", b"a program"),
        ("unfinished.hef", bytes(64)),
        ("kernel.bin", (FIXTURES / "birds.hmm").read_bytes()),
        ("weights.bin", np.arange(16, dtype=np.float32).tobytes()),
        ("m.onnx.data", bytes(64)),
        ("report.json", (FIXTURES / "birds.json").read_bytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_is_no_container_is_not_replaced(name, content):
    Path(name).write_bytes(content)
    assert_refused(modelfmt_cli("pack", "-o", name, ONNX), name, "not a container", code=2)
    assert Path(name).read_bytes() == content


def test_a_container_or_a_placeholder_is_replaced():
    old = (FIXTURES / "birds.bin").read_bytes()
    damaged = [old[:5], old[:999], b"?" + old[1:], old.replace(b"\n", b"\r\n")]
    for content in (old, *damaged, b"", b"to do\n", "to do".encode("utf-16"), bytes(4096)):
        Path("out.bin").write_bytes(content)
        assert pack(ONNX)["files"][0]["name"] == ONNX.name


def test_set_gives_text_but_for_counts_and_json():
    settings = ["version=1.10", "core_num=2", "device=3", 'tags:=["a", 1]', "note=a=b"]
    found = pack(FIXTURES / "llm.bin", "--model", "decode", *(f"--set={s}" for s in settings))
    info = found["models"]["decode"]["info"]
    assert [info[k] for k in ("version", "core_num", "tags", "note")] == [
        "1.10",
        2,
        ["a", 1],
        "a=b",
    ]
    assert found["devices"] == {"prefill": 0, "decode": 3}
    assert "tags" not in found["info"]


def test_an_unknown_file_needs_a_spec_and_a_spec_does_not_excuse_damage(tmp_path):
    assert_refused(modelfmt_cli("pack", FIXTURES / "birds.hmm", "-o", "o"), "--spec")
    for content, word in [
        (b"", "empty"),
        (b"<html>", "HTML"),
        (TFLITE.read_bytes()[:-99], "trunc"),
    ]:
        (tmp_path / "m.hmm").write_bytes(content)
        outcome = modelfmt_cli("pack", "m.hmm", "--spec", FIXTURES / "birds.json", "-o", "o")
        assert_refused(outcome, word)
    (tmp_path / "m.hmm").write_bytes(b"RKNX" + bytes(99))
    assert pack("m.hmm", "--spec", FIXTURES / "birds.json")["files"][0]["format"] == "rknn3"


def batch_sizes(tmp_path):
    model = onnx.load(ONNX)
    rng = np.random.default_rng(0)
    for index in range(4):
        array = rng.standard_normal(100_000, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"w{index}"))
    for batch in (1, 2, 4):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch
        onnx.save(model, tmp_path / f"b{batch}.onnx")
    return [tmp_path / f"b{batch}.onnx" for batch in (1, 2, 4)]


def test_shared_weights_are_stored_once_and_programs_still_extract(tmp_path):
    programs = batch_sizes(tmp_path)
    found = pack(*programs, "--share")
    assert (tmp_path / "out.bin").stat().st_size < 1.05 * programs[0].stat().st_size
    assert [file["offset"] for file in found["files"]] == [None] * 3
    modelfmt.extract("out.bin", "back")
    assert files_in(tmp_path / "back") == {path.name: path.read_bytes() for path in programs}


def test_repacking_gives_what_packing_afresh_does(tmp_path):
    programs = batch_sizes(tmp_path)
    pack(*programs)
    for options in ({"compress": True}, {"share": True}, {}):
        modelfmt.edit("out.bin", set={"passing": 1})
        modelfmt.edit("out.bin", unset=["passing"])
        modelfmt.pack("out.bin", "out.bin", **options)
        modelfmt.pack(programs, "afresh.bin", **options)
        assert (tmp_path / "out.bin").read_bytes() == (tmp_path / "afresh.bin").read_bytes()


def test_repacking_keeps_weights_that_are_part_of_no_file(tmp_path):
    modelfmt.pack(write_small(tmp_path / "m", compress=True), "out.bin")
    assert (tmp_path / "out.bin").read_bytes() == write_small(tmp_path / "plain").read_bytes()


def test_extract_weights_and_metadata(tmp_path):
    path = write_small(tmp_path / "m", compress=True)
    outcome = modelfmt_cli("extract", path, "--weights", "--metadata", "-o", "x", "--json")
    assert len(outcome.json["files"]) == 2
    assert (tmp_path / "x/metadata.fb").read_bytes() == metadata_of(path.read_bytes())
    arrays = safetensors.numpy.load_file("x/weights.safetensors")
    assert {n: (a.dtype, a.shape, a.tobytes()) for n, a in arrays.items()} == {
        n: (a.dtype, a.shape, a.tobytes()) for n, a in small_weights().items()
    }
    modelfmt_cli("extract", path, "-o", "y", "--weights", "bias")
    assert list(safetensors.numpy.load_file("y/weights.safetensors")) == ["bias"]


def test_extract_by_file_folder_or_model(tmp_path):
    modelfmt_cli("extract", FIXTURES / "llm.bin", "decode", "-o", "x", "tokenizer")
    assert set(files_in(tmp_path / "x")) == {
        "decode.hmm",
        "tokenizer/merges.txt",
        "tokenizer/vocab.json",
    }
    outcome = modelfmt_cli("extract", FIXTURES / "llm.bin", "nothing", "-o", "x")
    assert_refused(outcome, "'prefill.hmm'", code=2)


def test_extract_follows_no_link_out_and_spares_the_file_being_read(tmp_path):
    (tmp_path / "x").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "x/tokenizer").symlink_to(tmp_path / "elsewhere")
    assert_refused(modelfmt_cli("extract", FIXTURES / "llm.bin", "-o", "x"), "link")
    assert files_in(tmp_path) == {}
    shutil.copy(FIXTURES / "birds.bin", "birds.hmm")
    assert_refused(modelfmt_cli("extract", "birds.hmm", "-o", "."), "being read", code=2)


def test_external_data_is_packed_with_its_model(tmp_path):
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(onnx.load(ONNX), "m.onnx", **options)
    found = pack("m.onnx", "--compress")
    assert [(f["name"], f["role"]) for f in found["files"]] == [
        ("m.onnx", "program"),
        ("m.data", "data"),
    ]
    modelfmt.extract("out.bin", "back")
    assert onnx.load("back/m.onnx").graph.initializer == onnx.load("m.onnx").graph.initializer
    data = (tmp_path / "m.data").read_bytes()
    (tmp_path / "m.data").write_bytes(data[:-1])
    assert_refused(modelfmt_cli("verify", "m.onnx"), "m.data", "truncated", len(data))
    (tmp_path / "m.data").unlink()
    outcome = modelfmt_cli("pack", "m.onnx", "-o", "o")
    assert (outcome.code, "'m.data' is missing" in outcome.stderr) == (3, True)


def export(folder, factor, **options):
    """An ONNX model that multiplies by `factor`. All have the same names and sizes."""
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [4]) for n in "xy")
    weight = onnx.numpy_helper.from_array(np.full(4, factor, np.float32), "w")
    node = onnx.helper.make_node("Mul", ["x", "w"], ["y"])
    graph = onnx.helper.make_graph([node], "g", [x], [y], [weight])
    opsets = [onnx.helper.make_opsetid("", 17)]
    Path(folder).mkdir()
    path = f"{folder}/model.onnx"
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path, **options)
    return path


@pytest.mark.parametrize("flags", [[], ["--compress"]])
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("in_containers", [False, True])
def test_exports_of_one_name_each_get_a_folder_and_run(tmp_path, flags, external, in_containers):
    options = {"save_as_external_data": external, "location": "m.data", "size_threshold": 0}
    factors = {"det": 2, "cls": 3}
    inputs = {name: export(name, factors[name], **options) for name in factors}
    originals = files_in(tmp_path)
    if in_containers:
        inputs = {name: modelfmt.pack(path, f"{name}.bin").file for name, path in inputs.items()}
    pack(*(f"{name}={path}" for name, path in inputs.items()), TFLITE, *flags)
    modelfmt.extract("out.bin", "back")
    assert files_in(tmp_path / "back") == originals | {TFLITE.name: TFLITE.read_bytes()}
    np.save("x.npy", np.ones(4, np.float32))
    for name, factor in factors.items():
        outcome = modelfmt_cli("run", "out.bin", "x.npy", "--model", name, "-o", "y.npz")
        assert outcome.code == 0, outcome.stderr
        with np.load("y.npz") as outputs, modelfmt.open("out.bin") as file:
            assert outputs["y"].tolist() == file.weights(name)["w"].tolist() == [factor] * 4


def test_folders_are_safe_distinct_and_keep_their_labels():
    parts = []
    for index, name in enumerate(["../x", "a/b", "A_B", "..", "kept"]):
        with modelfmt.Writer(f"{index}.bin") as writer:
            file = "a_b/kernel" if name == "kept" else "Kernel" if index else "kernel"
            writer.add(modelfmt.Model(), files={file: b"code"})
            writer.attach(f"{name}.txt" if name == "kept" else "labels.txt", name.encode())
        parts.append(modelfmt.Part(name=name, file=f"{index}.bin"))
    packed = modelfmt.pack(parts, "out.bin")
    programs = ["_x/kernel", "a_b-2/Kernel", "A_B-3/Kernel", "model/Kernel", "a_b/kernel"]
    assert list(packed.files[::2]) == programs
    with modelfmt.open("out.bin") as file:
        assert list(file.files("a/b")) == ["a_b-2/Kernel", "a_b-2/labels.txt"]


def test_a_name_may_be_a_file_in_one_input_and_a_folder_in_another():
    for name, file in (("a", "data"), ("b", "data/w")):
        with modelfmt.Writer(f"{name}.bin") as writer:
            writer.add(modelfmt.Model(name=name), files={file: b"code"})
    assert modelfmt.pack(["a.bin", "b.bin"], "out.bin").files == ("a/data", "b/data/w")


@pytest.mark.parametrize("flags", [[], ["--share"], ["--compress"]])
@pytest.mark.parametrize("name", ["model.safetensors", "b1.onnx"])
def test_an_attached_copy_of_a_model_is_stored_once(tmp_path, flags, name):
    folder = tmp_path / "hf"
    folder.mkdir()
    batch_sizes(tmp_path)[0].rename(folder / "b1.onnx")
    with modelfmt.open(folder / "b1.onnx") as file:
        weights = {f"w{index}": np.array(file.weights()[f"w{index}"]) for index in range(4)}
    (folder / "b1.onnx").rename(folder / name)
    if name == "model.safetensors":
        safetensors.numpy.save_file(weights, folder / name)
    shutil.copy(folder / name, folder / "copy")
    pack(folder / name, *flags)
    alone = Path("out.bin").stat().st_size
    for inputs in ([folder / name, "--attach", folder], ["out.bin"]):
        pack(*inputs, *flags)
        assert Path("out.bin").stat().st_size < alone + 2000
    modelfmt.extract("out.bin", "back")
    assert files_in(tmp_path / "back/hf") == files_in(folder)


def test_a_writer_stores_equal_files_once():
    content = np.random.default_rng(0).bytes(2 << 20)
    for compress in (False, True):
        with modelfmt.Writer("out.bin", compress=compress) as writer:
            writer.attach("before", content)
            writer.add(modelfmt.Model(), files={"program": content, "data": content})
        assert Path("out.bin").stat().st_size < 1.05 * len(content)


def test_progress_ends_at_its_total():
    calls = []
    modelfmt.pack(FIXTURES / "llm.bin", "out.bin", progress=lambda *call: calls.append(call))
    assert calls[-1] == (4096 + 51,) * 2
    assert json.dumps(modelfmt.verify("out.bin", progress=lambda *c: calls.append(c)).to_json())
    assert calls[-1] == (4096 + 51,) * 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("flag", ["--share", "--compress"])
def test_inputs_that_know_different_weights_of_one_file_share_it(order, flag):
    with modelfmt.Writer("wrapped.bin") as writer:
        writer.add(modelfmt.Model(name="wrapped"), files={ONNX.name: ONNX})
    pack(*["wrapped.bin", f"read={ONNX}"][::order], flag)
    with modelfmt.open("out.bin") as packed, modelfmt.open(ONNX) as original:
        assert packed.files("wrapped")[ONNX.name].read() == ONNX.read_bytes()
        np.testing.assert_equal(dict(packed.weights("read")), dict(original.weights()))


def test_a_program_does_not_silently_keep_an_earlier_role():
    writer = modelfmt.Writer("out.bin")
    writer.attach("kernel", b"code")
    with pytest.raises(ValueError, match="'kernel' is a program, but was added as 'other'"):
        writer.add(modelfmt.Model(), files={"kernel": b"code"})


@pytest.mark.parametrize(
    "array", [np.array(1.5, np.float32), np.arange(8, dtype=np.int8)[::2], np.ones(2, bfloat16)]
)
def test_a_weight_may_be_a_tensor_with_any_array(array):
    tensor = modelfmt.Tensor(name="w", dtype=array.dtype.name, shape=array.shape)
    with modelfmt.Writer("out.bin") as writer:
        writer.add(modelfmt.Model(), weights={"w": (tensor, array)})
    with modelfmt.open("out.bin") as file:
        assert file.weights()["w"].tolist() == array.tolist()


def test_models_whose_names_would_be_one_file_each_get_their_weights():
    names = ["a/b", "a_b", "A_B", "plain", "模" * 150, "模" * 151]
    with modelfmt.Writer("out.bin") as writer:
        for index, name in enumerate(names):
            writer.add(modelfmt.Model(name=name), weights={"w": np.array([index])})
    paths = modelfmt.extract("out.bin", "back", weights=True).files
    assert [safetensors.numpy.load_file(path)["w"][0] for path in paths] == list(range(len(names)))
    assert Path(paths[3]).name == "plain.safetensors"


def test_extracted_weights_never_replace_a_shard_being_read():
    shards = {"a": "weights.safetensors", "b": "other.safetensors"}
    for name, shard in shards.items():
        safetensors.numpy.save_file({name: np.ones(2)}, shard)
    Path("index.json").write_text(json.dumps({"weight_map": shards}))
    outcome = modelfmt_cli("extract", "index.json", "--weights", "-o", ".")
    assert_refused(outcome, "weights.safetensors", "being read", code=2)


def test_a_content_with_many_names_is_verified_once_and_damaged_under_each():
    with modelfmt.Writer("out.bin") as writer:
        writer.add(modelfmt.Model(), files=dict.fromkeys("abc", b"content"))
    steps = []
    assert modelfmt.verify("out.bin", progress=lambda *step: steps.append(step)).ok
    assert steps == [(7, 7)]
    (problem,) = modelfmt.verify(
        Path("out.bin").read_bytes().replace(b"content", b"Content")
    ).problems
    assert all(f"file '{name}'" in problem for name in "abc")


def test_a_word_after_two_hyphens_is_a_file_whatever_it_looks_like():
    shutil.copy(TFLITE, "--spec")
    assert modelfmt_cli("pack", "-o", "out.bin", "--", ONNX, "--spec").code == 0


@pytest.mark.parametrize(("output", "shown"), [("new/", "new/: "), ("", "'': ")])
def test_an_output_that_can_only_be_a_folder_is_refused(tmp_path, output, shown):
    assert_refused(modelfmt_cli("pack", ONNX, "-o", output), shown, "folder")
    assert not files_in(tmp_path)


def test_more_inputs_than_the_soft_limit_on_open_files():
    resource = pytest.importorskip("resource")
    limits = (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    outcome = run_process(
        "modelfmt",
        *("pack", "--json", "-o", "out.bin", *(f"m{n}={TFLITE}" for n in range(40))),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits),
    )
    assert len(outcome.json["models"]) == 40


def test_a_warning_points_at_the_callers_line(tmp_path):
    with pytest.warns(modelfmt.ModelWarning, match="FLAOT32") as caught:
        modelfmt.pack([], tmp_path / "m", spec={"input": [{"name": "x", "dtype": "FLAOT32"}]})
    assert [warning.filename for warning in caught] == [__file__]
