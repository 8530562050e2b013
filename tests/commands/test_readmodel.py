"""`readmodel`: readhmm's flags and ours, and what it says of bad input."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from modelfmt.cli.main import COMMANDS
from tests.support import (
    FIXTURES,
    assert_refused,
    command_line,
    modelfmt_cli,
    readmodel,
    report,
    run_process,
)

BIRDS, LLM = FIXTURES / "birds.bin", FIXTURES / "llm.bin"
STANDING = ["info", "input", "output", "quant_info", "mem_usage"]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(path):
    with open(path) as file:
        return json.load(file)


@pytest.mark.parametrize("section", [*STANDING, "models", "weights", "files", "profiles"])
def test_each_flag_adds_its_section_to_info(section):
    found = report(f"--{section}", BIRDS)
    assert set(found) == {"info", section}
    assert report(BIRDS, f"--{section.replace('_', '-')}") == found


def test_all():
    assert list(report("--all", BIRDS)) == [*STANDING, "preprocess", "files", "models"]
    assert list(report("--all", LLM)) == [*STANDING, "files", "models", "devices"]
    assert report("--all", BIRDS)["models"] == {}
    assert list(report("--all", "--models", BIRDS)["models"]) == ["birds"]


def test_models_have_the_sections_asked_for():
    found = report("--models", "--input", "--model", "decode", LLM)
    assert {name: list(model) for name, model in found["models"].items()} == {
        "prefill": ["info", "input"],
        "decode": ["info", "input"],
    }
    assert found["input"] == found["models"]["decode"]["input"]
    assert_refused(readmodel("--model", "x", LLM), "'prefill', 'decode'", code=2)


def test_help_version_and_usage():
    assert readmodel("-v") == readmodel("--version") == (0, "readmodel 1.1.0\n", "")
    assert "--quant_info" in readmodel("-h").stdout
    assert "pack" in modelfmt_cli("--help").stdout
    assert_refused(readmodel(), "model.bin", code=2)
    assert_refused(readmodel("--inp", BIRDS), "--inp", code=2)
    assert_refused(modelfmt_cli("pakc"), "pack", code=2)
    assert_refused(modelfmt_cli(), "COMMAND", code=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_of_each_subcommand_has_an_example(command):
    assert f"\n  modelfmt {command} " in modelfmt_cli(command, "--help").stdout


def test_several_files_give_json_lines_and_a_failure_stops_none():
    outcome = readmodel(BIRDS, "--output", "absent.bin", LLM)
    first, failed, last = map(json.loads, outcome.stdout.splitlines())
    assert outcome.code == 3
    assert first == {"file": str(BIRDS)} | report("--output", BIRDS)
    assert failed == {"file": "absent.bin", "error": "absent.bin: No such file or directory"}
    assert last["info"]["name"] == "prefill"


def test_save_json_saves_all_and_prints_what_was_asked():
    shutil.copy(BIRDS, "model.bin")
    for _ in range(2):
        assert list(report("--save_json", "out.json", "--mem_usage")) == ["info", "mem_usage"]
        assert saved("out.json") == report("--all")
    for arguments, path in [
        (["--save_json", "model.bin"], "model.bin.json"),
        ([LLM, "--save-json"], "llm.bin.json"),
        (["--save_json", "--input", BIRDS], "birds.bin.json"),
        (["--save_json", "notes", LLM], "notes"),
        (["--save_json=plain"], "plain"),
        (["--save_json", "UPPER.JSON"], "UPPER.JSON"),
    ]:
        report(*arguments)
        assert "mem_usage" in saved(path)


def test_save_json_of_several_files(tmp_path):
    assert readmodel(BIRDS, LLM, "--save_json").code == 0
    assert saved("llm.bin.json") == report("--all", LLM)
    assert readmodel("--save_json", "both.json", BIRDS, LLM).code == 0
    lines = (tmp_path / "both.json").read_text().splitlines()
    assert [json.loads(line)["file"] for line in lines] == [str(BIRDS), str(LLM)]


@pytest.mark.parametrize("flag", ["--save_json", "--html"])
@pytest.mark.parametrize("name", ["llm.bin", "birds.hmm", "colors.onnx", "birds.json"])
def test_neither_a_model_nor_the_file_being_read_is_overwritten(tmp_path, name, flag):
    shutil.copy(FIXTURES / name, name)
    read = name if name.endswith(".json") else BIRDS
    assert_refused(readmodel(flag, name, read), name, "not overwritten", code=2)
    assert (tmp_path / name).read_bytes() == (FIXTURES / name).read_bytes()


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def zip_of(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"\xd5\x0a")
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", ["empty"]),
        (LFS, ["LFS"]),
        (LFS.decode().replace("\n", "\r\n").encode("utf-16"), ["LFS"]),
        (b"\n\n<!DOCTYPE html>\n<html>", ["HTML"]),
        (b"\xef\xbb\xbf<HTML><body>Sign in", ["HTML"]),
        (BIRDS.read_bytes()[:9000], ["truncated", 9000, BIRDS.stat().st_size]),
        (b"GGUF\1\0\0\0", ["GGUF", "pack FILE --spec"]),
        (b"CYPTRKNN" + bytes(99), ["encrypted RKNN"]),
        (b"RKNX" + bytes(99), ["RKNN3"]),
        (b"LITERTLM" + bytes(99), ["LiteRT-LM"]),
        (b"PK\x03\x04" + bytes(99), ["ZIP"]),
        (b"IMOD\0\1\0\0" + bytes(248), ["Ascend", "pack FILE --spec"]),
        (b"PICO" + bytes(252), ["HiSilicon"]),
        (b"PICO\nNANO\n", ["unknown format"]),
        (b"ftrt" + bytes(99), ["TensorRT"]),
        (b'\x0d\0\0\0{"stride":32}ptrt' + bytes(99), ["TensorRT"]),
        (b'\x0d\0\0\0{"stride":32}data' + bytes(99), ["unknown format"]),
        (b"\xda\xee\xb3\x36" + bytes(99), ["RKLLM"]),
        (zip_of("dlc.metadata", "model", "model.params"), ["Qualcomm DLC"]),
        (zip_of("model", "README"), ["a ZIP"]),
        (b"hello\n", ["unknown format"]),
    ],
    ids=range(21),
)
def test_bad_input_is_named(tmp_path, content, words):
    (tmp_path / "m.bin").write_bytes(content)
    assert_refused(readmodel("--all", "m.bin"), "m.bin: ", *words)
    assert_refused(modelfmt_cli("verify", "m.bin"), "m.bin: ", *words)
    assert_refused(modelfmt_cli("pack", "m.bin", "-o", "out"), "m.bin: ", *words)


def test_a_folder_a_missing_file_and_a_pipe(tmp_path):
    assert_refused(readmodel(tmp_path), tmp_path, "folder")
    assert_refused(readmodel("a\x1b[2Jb"), r"a\x1b[2Jb: No such file")
    assert_refused(modelfmt_cli("pack", BIRDS, "-o", "no/such/m.bin"), "no/such/m.bin")
    assert_refused(modelfmt_cli("pack", BIRDS, "-o", tmp_path), "folder")
    if hasattr(os, "mkfifo"):
        os.mkfifo("pipe")
        assert_refused(readmodel("pipe"), "pipe")


def test_verify_says_what_it_could_check():
    assert "every byte" in modelfmt_cli("verify", BIRDS).stdout
    assert "only the structure" in modelfmt_cli("verify", FIXTURES / "colors.tflite").stdout
    outcome = modelfmt_cli("verify", "absent", BIRDS, "--json")
    assert [json.loads(line)["ok"] for line in outcome.stdout.splitlines()] == [False, True]
    assert outcome.code == 3


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes")
def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(command_line("readmodel", BIRDS), stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal_only():
    assert run_process("modelfmt", "verify", BIRDS).stderr == ""
    screen, terminal = os.openpty()
    line = command_line("modelfmt", "pack", BIRDS, "-o", "out.bin")
    subprocess.run(line, stderr=terminal, check=True, env={**os.environ, "TERM": "xterm"})
    assert b"pack" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("name", ["birds.bin", "colors.tflite", "colors.onnx"])
def test_printing_json_imports_nothing_heavy(name):
    script = "import sys, readmodel.main as m; m.main(sys.argv[1:]); print(*sys.modules)"
    line = [sys.executable, "-c", script, "--all", "--weights", FIXTURES / name]
    imported = set(subprocess.check_output(line, text=True).splitlines()[-1].split())
    assert not imported & {"numpy", "rich", "jsonschema", "flatbuffers", "onnx", "socket"}
    assert {name for name in imported if name.startswith("readmodel.")} == {"readmodel.main"}


def test_the_page_and_the_report_cannot_be_one_file():
    assert_refused(readmodel(BIRDS, "--save_json", "a.json", "--html", "./a.json"), "both", code=2)


@pytest.mark.skipif(sys.platform == "win32", reason="needs preexec_fn")
@pytest.mark.parametrize(
    ("closed", "arguments", "code"),
    [
        (1, ["readmodel", BIRDS], 0),
        (2, ["readmodel", "missing.bin"], 3),
        (2, ["modelfmt", "extract", BIRDS, "-o", "back", "--weights"], 0),
    ],
)
def test_a_closed_stream_changes_neither_the_other_nor_the_exit_code(closed, arguments, code):
    assert run_process(*arguments, preexec_fn=lambda: os.close(closed)) == (code, "", "")
