"""`modelfmt edit`."""

import json
import random
import shutil
import struct

import numpy as np
import pytest

import modelfmt
from modelfmt.container import metadata
from tests.container.samples import (
    decode_with_flatc,
    metadata_of,
    read_everything,
    with_metadata,
    write_quantized,
    write_small,
)
from tests.support import FIXTURES, assert_refused, modelfmt_cli, report


@pytest.fixture
def llm(tmp_path):
    return shutil.copy(FIXTURES / "llm.bin", tmp_path)


def edit(*arguments):
    assert modelfmt_cli("edit", *arguments) == (0, "", "")
    assert modelfmt.verify(arguments[0]).ok
    return report("--all", arguments[0])


def spec_file(tmp_path, spec):
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    return tmp_path / "spec.json"


def test_only_the_header_changes_and_metadata_is_appended(tmp_path):
    path = write_small(tmp_path / "m", compress=True)
    before, payload = path.read_bytes(), read_everything(path)[1:]
    assert edit(path, "--set", "stage=beta")["info"] == {"name": "net", "stage": "beta"}
    after = path.read_bytes()
    assert after[128 : len(before)] == before[128:]
    assert struct.unpack_from("<Q", after, 40)[0] >= len(before)
    assert read_everything(path)[1:] == payload


def test_a_change_of_type_is_a_change_and_no_change_writes_nothing(tmp_path):
    path = write_small(tmp_path / "m")
    edit(path, "--set", "flag:=1")
    assert edit(path, "--set", "flag:=true")["info"]["flag"] is True
    before = path.read_bytes()
    edit(path, "--set", "flag:=true")
    assert path.read_bytes() == before


def test_one_model_is_changed_renamed_and_unset(llm):
    found = edit(llm, "--model=decode", "--set=name=step", "--unset=device", "--unset=version")
    assert list(found["models"]) == ["prefill", "step"]
    assert found["devices"] == {"prefill": 0}
    assert "version" in found["info"]
    assert "version" not in found["models"]["step"]["info"]
    assert found["models"]["step"]["files"][0]["name"] == "decode.hmm"


def test_what_follows_from_info_follows_its_change(tmp_path):
    path = shutil.copy(FIXTURES / "birds.bin", tmp_path)
    assert "preprocess" not in edit(path, "--unset", "custom_msg", "--set", "build_option={'a': 1}")
    with modelfmt.open(path) as file:
        assert file.model.build_options == {"a": 1}


def test_a_spec_corrects_a_wrapped_layout_but_not_a_shape(llm, tmp_path):
    spec = {"output": [{"name": "logits", "stride": [4096, 2], "block_layout": [1, 2048]}]}
    assert edit(llm, "--spec", spec_file(tmp_path, spec))["output"][0]["stride"] == [4096, 2]
    spec = {"output": [{"name": "logits", "shape": [1, 10]}]}
    outcome = modelfmt_cli("edit", llm, "--spec", spec_file(tmp_path, spec))
    assert_refused(outcome, "spec.json: output[0].shape: contradicts the file")


def test_only_a_description_that_was_read_from_its_program_is_fixed(tmp_path):
    (tmp_path / "secret.rknn").write_bytes(b"CYPTRKNN" + bytes(range(99)))
    tensor = {"name": "x", "dtype": "INT8", "shape": [2, 3], "stride": [3, 1]}
    parts = [
        modelfmt.Part(name="secret", file=tmp_path / "secret.rknn", spec={"input": [tensor]}),
        modelfmt.Part(name="read", file=FIXTURES / "colors.tflite"),
    ]
    path = modelfmt.pack(parts, tmp_path / "m").file
    spec = {"input": [{"name": "x", "stride": [16, 1]}]}
    repacked = modelfmt.pack(path, tmp_path / "again", spec=spec).file
    assert report("--input", repacked)["input"][0]["stride"] == [16, 1]
    assert edit(path, "--spec", spec_file(tmp_path, spec))["input"][0]["stride"] == [16, 1]
    name = report("--input", path, "--model", "read")["input"][0]["name"]
    with pytest.raises(modelfmt.SpecError, match="contradicts the file"):
        modelfmt.edit(path, spec={"quant_info": {name: {"scale": [9]}}}, model="read")


def test_a_spec_with_models_leaves_the_others(llm, tmp_path):
    spec = {"models": {"decode": {"info": {"stage": "beta"}}}}
    found = edit(llm, "--spec", spec_file(tmp_path, spec))
    assert [model["info"].get("stage") for model in found["models"].values()] == [None, "beta"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "nothing to change"),
        (["--unset", "verison"], "'version'"),
        (["--unset", "name"], "needs a name"),
        (["--set", "name=decode"], "two models"),
        (["--set", "a=b", "--model", "x"], "'decode'"),
    ],
)
def test_usage_errors_change_nothing(llm, arguments, words):
    assert_refused(modelfmt_cli("edit", llm, *arguments), words, code=2)
    assert read_everything(llm) == read_everything(FIXTURES / "llm.bin")


@pytest.mark.parametrize(("name", "flag"), [("colors.tflite", ""), ("birds.hmm", " --spec JSON")])
def test_a_vendors_file_is_refused_with_the_command_to_use(tmp_path, name, flag):
    path = shutil.copy(FIXTURES / name, tmp_path)
    assert_refused(modelfmt_cli("edit", path, "--set", "a=b"), f"modelfmt pack {path}{flag} -o")


def write_many(path, count):
    with modelfmt.Writer(path, sync=False) as writer:
        for number in range(count):
            model = modelfmt.Model(name=f"m{number}", info={"list": [number, {"real": 0.5}]})
            writer.add(model, weights={"w": np.int32([number])})
    return path


def test_each_edit_adds_as_much_as_the_first_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    path, rng, sizes = write_many(tmp_path / "m", 5), random.Random(0), []
    serials = {}
    for serial in range(300):
        name = f"m{rng.randrange(5)}"
        modelfmt.edit(path, set={"serial": serial}, model=name)
        serials[name] = serial
        sizes.append(path.stat().st_size)
    assert sizes[-1] - sizes[-101] < 1.05 * (sizes[150] - sizes[50])
    assert len(decode_with_flatc(metadata_of(path.read_bytes()), tmp_path)["superseded"]) <= 3
    assert {n: m.info["serial"] for n, m in modelfmt.open(path).models.items()} == serials
    assert modelfmt.verify(path).ok


def test_an_edit_does_not_give_damaged_old_metadata_a_new_digest(tmp_path):
    path = write_small(tmp_path / "m", edited=True)
    data = bytearray(path.read_bytes())
    data[data.index(b"conv.weight")] ^= 1
    path.write_bytes(data)
    assert_refused(modelfmt_cli("edit", path, "--set", "a=b"), "from before an edit is damaged")
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    "change", [{"set": {"a": 1}, "model": "m40"}, {"spec": {"models": {"m40": {"info": {"a": 1}}}}}]
)
def test_the_models_that_an_edit_leaves_alone_are_not_decoded(tmp_path, monkeypatch, change):
    path, decoded, read = write_many(tmp_path / "m", 50), [], metadata.read_dataclass
    monkeypatch.setattr(metadata, "read_dataclass", lambda *a: decoded.append(a) or read(*a))
    modelfmt.edit(path, **change)
    assert 0 < len(decoded) < 10
    assert [n for n, model in modelfmt.open(path).models.items() if "a" in model.info] == ["m40"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v1/*.bin")), ids=lambda path: path.stem)
def test_an_edit_of_a_file_from_release_1_0_keeps_all_else_and_its_version(tmp_path, path):
    def decoded(data):
        document = decode_with_flatc(metadata_of(data), tmp_path)
        return data[10], {key: value for key, value in document.items() if key != "superseded"}

    copy = tmp_path / "m"
    copy.write_bytes(path.read_bytes())
    for name in modelfmt.open(path).models:
        modelfmt.edit(copy, set={"passing": [1, 2.5]}, model=name)
        modelfmt.edit(copy, unset="passing", model=name)
    assert modelfmt.verify(copy).ok
    assert decoded(copy.read_bytes()) == decoded(path.read_bytes())


def test_an_edit_of_mutated_metadata_succeeds_or_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    path, rng, refused = write_many(tmp_path / "m", 2), random.Random(0), 0
    original = path.read_bytes()
    for _ in range(400):
        mutated = bytearray(metadata_of(original))
        mutated[rng.randrange(len(mutated))] = rng.choice([0, 1, 4, 127, 128, 255])
        path.write_bytes(data := with_metadata(original, bytes(mutated)))
        try:
            modelfmt.edit(path, set={"a": 1})
        except modelfmt.ModelError:
            refused += 1
            assert path.read_bytes() == data
    assert 50 < refused < 350


def test_a_spec_changes_an_inner_scale_and_later_edits_keep_it(tmp_path):
    path = write_quantized(tmp_path / "m")
    expected = report("--quant_info", path)["quant_info"]
    before = path.read_bytes()
    edit(path, "--spec", spec_file(tmp_path, report("--all", path)))
    assert path.read_bytes() == before

    changes = {"w": {"scale": [2.0] * 16}, "new": {"scale": [3.0]}}
    edit(path, "--spec", spec_file(tmp_path, {"quant_info": changes}))
    expected["w"] |= changes["w"]
    expected["new"] = {"dtype": None, "scale": [3.0], "zero_point": None, "axis": None}
    assert list(edit(path, "--set", "a=b")["quant_info"].items()) == list(expected.items())
    (table,) = decode_with_flatc(metadata_of(path.read_bytes()), tmp_path)["models"]
    assert [quant["tensor"] for quant in table["quant_info"]] == ["w", "x", "new"]
    repacked = modelfmt.pack(path, tmp_path / "again").file
    assert report("--quant_info", repacked)["quant_info"] == expected


def test_an_inner_tensor_that_a_spec_makes_an_output_has_its_scales_in_the_metadata(tmp_path):
    path = write_quantized(tmp_path / "m")
    modelfmt.edit(path, spec={"output": [{"name": "w", "dtype": "INT8", "shape": [16, 2]}]})
    (table,) = decode_with_flatc(metadata_of(path.read_bytes()), tmp_path)["models"]
    assert [quant["tensor"] for quant in table["quant_info"]] == ["w", "x"]
    assert modelfmt.open(path).model.outputs[0].quant.scale[0] == 1 / 64
