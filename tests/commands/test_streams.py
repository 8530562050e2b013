"""Standard input as a model or a spec, and standard output as the place for a report."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import modelfmt
from modelfmt.cli.main import COMMANDS, command_parser
from modelfmt.terminal import INPUT_FLAGS
from tests.support import FIXTURES, Outcome, assert_refused, command_line, modelfmt_cli, readmodel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs bash, /dev/fd and /proc")

SPEC = '{"info": {"owner": "vision"}}'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "colors.tflite", "m.tflite")
    modelfmt.pack("m.tflite", "m.bin")
    return tmp_path


def shell(script):
    path = os.path.dirname(command_line("readmodel")[0]) + os.pathsep + os.environ["PATH"]
    done = subprocess.run(
        ["bash", "-c", script],
        env={**os.environ, "PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


@pytest.mark.parametrize(
    "script",
    [
        "cat m.bin | readmodel - --all",
        "readmodel - --all < m.bin",
        "cat m.bin | readmodel /dev/stdin --all",
        "readmodel --all <(cat m.bin)",
        "{ echo title; cat m.bin; } > both; { read; readmodel - --all; } < both",
        "readmodel m.bin --all | readmodel - --all",
    ],
)
def test_a_model_from_standard_input(script):
    found, expected = shell(script).json, readmodel("m.bin", "--all").json
    assert (found["info"], found["input"]) == (expected["info"], expected["input"])


@pytest.mark.parametrize("command", ["verify -", "check -", "fit -", "diff m.bin -"])
def test_a_gate_reads_a_pipe(command):
    outcome = shell(f"cat m.bin | modelfmt {command}")
    assert outcome.code == 0, outcome
    assert shell(f"head -c 900 m.bin | modelfmt {command}").code == 3


def test_pack_and_extract_read_a_pipe(folder):
    script = "cat m.tflite | modelfmt pack - -o n.bin && cat n.bin | modelfmt extract - -o out"
    assert shell(script).code == 0
    assert (folder / "out/stdin").read_bytes() == (folder / "m.tflite").read_bytes()


def test_a_large_model_in_a_pipe_is_not_held_in_memory():
    script = "{ cat m.bin; head -c 300M /dev/zero; } | (ulimit -v 200000; readmodel -)"
    assert shell(script).json == readmodel("m.bin").json


@pytest.mark.parametrize("command", ["pack m.tflite -o m.bin", "edit m.bin"])
@pytest.mark.parametrize("script", ["modelfmt {} --spec '{}'", "modelfmt {} --spec - <<< '{}'"])
def test_a_spec_inline_or_from_standard_input(command, script):
    assert shell(script.format(command, SPEC)).code == 0
    assert readmodel("m.bin").json["info"]["owner"] == "vision"


@pytest.mark.parametrize("spec", ['{"input": "%s"}', '{"info": "%s', '"info": "%s"}'])
def test_an_error_does_not_quote_an_inline_spec(spec):
    outcome = modelfmt_cli("edit", "m.bin", "--spec", spec % ("x" * 10_000))
    assert_refused(outcome, "--spec: ")
    assert len(outcome.stderr) < 200


@pytest.mark.parametrize(
    "command",
    [
        "readmodel - /dev/stdin",
        "modelfmt diff - -",
        "modelfmt pack a=- --spec - -o n.bin",
        "modelfmt check - --policy -",
        "modelfmt profile compare - -",
    ],
)
def test_standard_input_is_read_only_once(command):
    assert_refused(shell(f"{command} < m.bin"), "only once", code=2)


def test_every_flag_that_may_read_standard_input_is_listed():
    """Add a new flag that names a file to `terminal.INPUT_FLAGS`, or else to `never_stdin`."""
    never_stdin = {"attach", "into"}
    parsers = [command_parser(name) for name in COMMANDS]
    for parser in parsers:  # The list grows by the parsers of actions such as `profile import`.
        for action in parser._actions:
            parsers += action.choices.values() if isinstance(action.choices, dict) else ()
    metavars = ("JSON", "FILE", "PATH", "PUBLIC.pem")
    actions = [action for parser in parsers for action in parser._actions]
    flags = {a.dest for a in actions if a.option_strings and a.metavar in metavars}
    assert flags - never_stdin == set(INPUT_FLAGS)


def test_standard_input_cannot_be_edited():
    assert_refused(shell("modelfmt edit - --set a=b < m.bin"), "cannot be edited", code=2)


def test_closed_standard_input_is_empty():
    assert_refused(shell("modelfmt pack - -o n.bin <&-"), "empty")


@pytest.mark.parametrize(
    "path", ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", "link", "log"]
)
def test_a_report_is_appended_to_a_log(folder, path):
    os.symlink("/dev/stdout", "link")
    shell(f"echo before > log; {{ readmodel m.bin --save_json {path}; echo after; }} >> log")
    first, *report, last = (folder / "log").read_text().splitlines()
    assert (first, last) == ("before", "after")
    assert json.loads("".join(report)) == readmodel("m.bin", "--all").json


@pytest.mark.parametrize("words", ["/dev/stderr 2>> log", "/dev/fd/7 7>> log"])
def test_another_stream_leaves_standard_output_as_it_is(folder, words):
    outcome = shell(f"echo before > log; readmodel m.bin --html {words}")
    assert outcome.json == readmodel("m.bin").json
    assert (folder / "log").read_text().lower().startswith("before\n<!doctype html>")


def test_standard_output_is_one_document():
    assert readmodel("m.bin", "--html", "-").stdout.rstrip().endswith("</html>")
    lines = readmodel("m.bin", "missing", "--save_json", "-").stdout.splitlines()
    assert [json.loads(line)["file"] for line in lines] == ["m.bin", "missing"]
    assert_refused(readmodel("m.bin", "--html", "-", "--save_json", "/dev/stdout"), "both", code=2)
    assert_refused(readmodel("m.bin", "--pretty", "--save_json", "-"), "--pretty", code=2)


@pytest.mark.parametrize("words", ["- >>", "/dev/stdout >>", "log >>", "/dev/fd/7 7>>", "log <"])
def test_no_container_replaces_a_redirected_file(folder, words):
    shutil.copy("m.bin", "log")
    assert_refused(shell(f"modelfmt pack m.tflite --set a=b -o {words} log"), "stream")
    assert (folder / "log").read_bytes() == (folder / "m.bin").read_bytes()


def test_a_replaced_file_keeps_its_owner_group_and_permissions():
    if os.geteuid() != 0:
        pytest.skip("only root may give a file away")
    os.chown("m.bin", 1234, 5678)
    os.chmod("m.bin", 0o640)
    modelfmt.pack("m.tflite", "m.bin")
    status = os.stat("m.bin")
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 5678, 0o640)
