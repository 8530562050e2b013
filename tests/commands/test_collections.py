"""A folder that is not one model stands for all the models in and below it."""

import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest

import modelfmt
from modelfmt.loading import collection
from modelfmt.vendors import file_names
from tests.support import FIXTURES, assert_refused, modelfmt_cli, readmodel, shared
from tests.vendors.builders import huggingface, safetensors
from tests.vendors.test_huggingface import LFS_POINTER, write
from tests.vendors.test_mutation import READ_FORMATS, samples, save

TFLITE = (FIXTURES / "colors.tflite").read_bytes()
CONTAINER = (FIXTURES / "birds.bin").read_bytes()


def archive():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        file.writestr("data.pkl", pickle.dumps({}))
    return data.getvalue()


NO_MODELS = {
    "photo.JPG": LFS_POINTER,
    "labels.txt": b"",
    "README": b"# Models\n",
    "notes.md": "GGUF 文件 and others are kept here.\n".encode(),
    "NOTES": b"GGUF files and others are kept here.\n",
    "settings.json": b'{"threshold": 0.5}',
    "broken.json": b'{"threshold',
    "saved.json": (FIXTURES / "birds.json").read_bytes(),
    "notes.xml": b"<annotation/>",
    "src/main.cc": b"int main() { return 0; }\n",
    "src/app": b"\x7fELF" + bytes(60),
    "src/.gitkeep": b"",
    "photos.zip": archive(),
    "test/input_0.bin": np.arange(99, dtype=np.float32).tobytes(),
    "._a.tflite": b"\0\5\x16\7",
    ".cache/old.tflite": TFLITE[:99],
}


def listed(folder, *flags, code=0):
    outcome = readmodel(folder, *flags)
    assert outcome.code == code, outcome.stderr
    lines = map(json.loads, outcome.stdout.splitlines())
    return {os.path.relpath(line["file"], folder): line for line in lines}


def test_each_model_is_listed_once_and_nothing_else_is(tmp_path):
    write(tmp_path, NO_MODELS | {"a.tflite": TFLITE, "deep/er/no-suffix": CONTAINER})
    write(tmp_path / "hf", huggingface.sharded() | {"pytorch_model.bin": archive()})
    write(tmp_path / "shards", safetensors.bundles()["sharded"])
    expected = ["a.tflite", "deep/er/no-suffix", "hf", "shards/index.json"]
    assert list(listed(tmp_path)) == expected
    assert readmodel(tmp_path).stderr == ""
    paths = [str(tmp_path / name) for name in expected]
    verified = modelfmt_cli("verify", tmp_path, "--json")
    assert [json.loads(line)["file"] for line in verified.stdout.splitlines()] == paths
    checked = modelfmt_cli("check", tmp_path, "--json")
    assert [file["file"] for file in checked.json["files"]] == paths
    assert (verified.code, checked.code) == (0, 0)
    assert modelfmt_cli("check", tmp_path, "--target", "xh2").code == 1
    assert listed(tmp_path, "--context", "2")["hf"]["info"]["kv_cache"]["bytes"] == 64


@pytest.mark.parametrize("format_", READ_FORMATS, ids=lambda format_: format_.name)
def test_a_model_of_any_format_is_one_entry_with_its_companions(tmp_path, format_):
    found = samples(format_.name).values()
    for number, files in enumerate(found):
        save(files, tmp_path / str(number))
    assert [name.split(os.sep)[0] for name in listed(tmp_path)] == sorted(
        map(str, range(len(found)))
    )


@pytest.mark.parametrize("corpus", ["corpus", "corpus-npu", "corpus-runtimes"])
def test_a_corpus_lists_no_companion_and_misses_no_model(corpus):
    folder = shared(corpus)
    expected = set(json.loads((folder / "expected.json").read_bytes()))
    for program in folder.glob("ptd/*.pte"):  # Its data file is its companion.
        expected ^= {f"ptd/{program.stem}.ptd", f"ptd/{program.name}"}
    assert set(listed(folder)) == expected


@pytest.mark.parametrize("format_", READ_FORMATS, ids=lambda format_: format_.name)
def test_a_model_is_listed_even_under_the_name_of_a_document(tmp_path, format_):
    for number, files in enumerate(samples(format_.name).values()):
        if len(files) == 1:
            [data] = files.values()
            folder = write(tmp_path / str(number), {"x.txt": data, "x.zip": data})
            assert list(listed(folder)) == ["x.txt", "x.zip"]
    assert all(map(file_names.may_be_model, (f"x{end}" for end in format_.file_suffixes())))


def test_other_models_in_a_models_folder_are_listed(tmp_path):
    pickled_index = json.dumps({"weight_map": {"w": "pytorch_model-1.bin"}}).encode()
    unlisted = {"pytorch_model.bin.index.json": pickled_index, "pytorch_model-1.bin": archive()}
    unlisted |= {"tf_model.h5": LFS_POINTER, "original/consolidated.00.pth": archive()}
    unlisted |= {"2_Dense/config.json": b"{}", "2_Dense/pytorch_model.bin": archive()}
    others = {"model.bin": CONTAINER, "tflite/deep/m.tflite": TFLITE}
    folder = write(tmp_path / "hf", huggingface.sharded() | unlisted | others)
    write(folder / "3_Dense", huggingface.single())
    write(folder / "checkpoint-5", huggingface.single() | {"optimizer.pt": archive()})
    expected = ["hf", "hf/checkpoint-5", "hf/model.bin", "hf/tflite/deep/m.tflite"]
    assert list(listed(tmp_path)) == expected
    assert modelfmt.check(tmp_path)
    (folder / "config.json").write_bytes(b"")
    assert set(listed(tmp_path, code=3)) >= set(expected)


def test_a_collection_of_one_is_still_json_lines(tmp_path):
    write(tmp_path, {"a.tflite": TFLITE})
    assert list(listed(tmp_path, "--all")) == ["a.tflite"]
    assert modelfmt_cli("verify", tmp_path, "--json").stdout.count("\n") == 1
    assert_refused(readmodel(tmp_path, "--html", tmp_path / "x.html"), "one MODEL", code=2)


def test_pretty_gives_a_row_for_each_model(tmp_path):
    write(tmp_path, {"a\x1b[2J.tflite": TFLITE, "b.onnx": b""})
    write(tmp_path / "hf", huggingface.single())
    outcome = readmodel(tmp_path, "--pretty")
    title, _, first, failed, folder = outcome.stdout.splitlines()
    assert (outcome.code, title) == (3, f"{tmp_path}/: 2 models, and 1 that cannot be read")
    assert first.split()[:2] == [r"a\x1b[2J.tflite", "tflite"]
    assert failed.split(maxsplit=1) == ["b.onnx", "cannot be read"]
    size = sum(map(len, huggingface.single().values()))
    assert (
        " ".join(folder.split()) == f"hf huggingface {size} B 40 at least 2.1 KiB LlamaForCausalLM"
    )
    assert "Inputs" in readmodel(tmp_path, "--pretty", "--input").stdout


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("cut", TFLITE[:99], "truncated"),
        ("cut.TFLITE", TFLITE[:3], "unknown format"),
        ("cut.bin", CONTAINER[:3], "truncated"),
        ("zeros.bin", bytes(99), "unknown format"),
        ("empty.gguf", b"", "empty"),
        ("empty.xml", b"", "empty"),
        ("pointer.onnx", LFS_POINTER, "git lfs pull"),
        ("pointer.cc", LFS_POINTER, "git lfs pull"),
        ("page.rknn", b"<!DOCTYPE html>", "HTML page"),
        ("lost.onnx.data", b"\1\2\3", "unknown format"),
        ("model.safetensors.index.json", b'{"meta', "truncated"),
        ("engine", b"ftrt" + bytes(99), "TensorRT"),
        ("houmo.hmm", b"\1\2\3", "readhmm"),
        ("pytorch_model.bin", archive(), "save the weights as safetensors"),
        ("lost.mlpackage/Data/notes.txt", b"", "manifest"),
        ("hf/config.json", b"", "truncated"),
        ("hf/model.safetensors", huggingface.single()["model.safetensors"][:-1], "truncated"),
        ("hf/model.gguf", b"GGUF\3\0\0\0", "truncated"),
        ("hf/onnx/model.onnx", LFS_POINTER, "git lfs pull"),
        ("cut.txt", TFLITE[:99], "truncated"),
    ],
)
def test_no_gate_passes_over_what_may_be_a_model(tmp_path, name, data, words):
    write(tmp_path / "hf", huggingface.single())
    write(tmp_path, {"good.tflite": TFLITE, name: data})
    [error] = (line["error"] for line in listed(tmp_path, code=3).values() if "error" in line)
    assert words in error
    assert [modelfmt_cli(gate, tmp_path).code for gate in ("verify", "check")] == [3, 3]
    assert not modelfmt.check(tmp_path)


def test_what_cannot_be_read_fails_a_gate(tmp_path, monkeypatch):
    write(tmp_path, {"good.tflite": TFLITE, "locked/a.tflite": TFLITE})
    (tmp_path / "dangling").symlink_to("gone")
    os.mkfifo(tmp_path / "pipe")
    scandir = os.scandir

    def refuse(path):  # Permissions would not stop root.
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    problems = [file.problems for file in modelfmt.check(tmp_path).files]
    assert problems == [("No such file or directory",), (), ("Permission denied",)]


def test_a_folder_without_a_model_is_an_error(tmp_path):
    write(tmp_path, NO_MODELS)
    for outcome in (readmodel(tmp_path), *(modelfmt_cli(g, tmp_path) for g in ("verify", "check"))):
        assert_refused(outcome, tmp_path, "no model in or below it")
    assert not modelfmt.check([FIXTURES / "birds.bin", tmp_path])


def test_links_are_followed_once_and_never_upwards(tmp_path):
    write(tmp_path, {"zoo/v2/a.tflite": TFLITE, "far/b.tflite": TFLITE, "above.tflite": TFLITE})
    for link, target in {"latest": "v2", "v2/loop": "..", "up": "..", "far": "../far"}.items():
        (tmp_path / "zoo" / link).symlink_to(target)
    assert list(listed(tmp_path / "zoo")) == ["far/b.tflite", "v2/a.tflite"]


def test_a_huge_tree_is_refused(tmp_path, monkeypatch):
    write(tmp_path, {"a.tflite": TFLITE, "b/c.jpg": b"", "b/d.jpg": b""})
    monkeypatch.setattr(collection, "MAX_FILES", 3)
    assert_refused(modelfmt_cli("verify", tmp_path), "limit of 3 files")


def test_all_else_says_what_to_do_with_a_collection(tmp_path):
    zoo = write(tmp_path / "zoo", {"a.tflite": TFLITE})
    for words in (["fit"], ["diff", zoo], ["pack", "-o", tmp_path / "m.bin"]):
        assert_refused(modelfmt_cli(*words, zoo), zoo, "give the path of a model in it")
    for function in (modelfmt.open, modelfmt.verify):
        with pytest.raises(modelfmt.ModelError, match="give the path of a model in it"):
            function(zoo)
