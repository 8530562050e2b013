"""`modelfmt edit`."""

import json
import shutil
import struct

import pytest

import modelfmt
from tests.container.samples import read_everything, write_small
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
