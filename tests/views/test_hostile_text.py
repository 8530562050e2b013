"""Whatever a model calls things, a terminal only ever gets text."""

import json
import os
import shutil

import pytest

from modelfmt.cli.main import COMMANDS
from tests.support import FIXTURES, modelfmt_cli, readmodel
from tests.views.samples import (
    HTML,
    RICH,
    SPELT_OUT,
    TEXT,
    assert_inert,
    write_hostile,
    write_hostile_graph,
    write_hostile_weights,
)

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs control codes in file names")

SHOWN = f"{SPELT_OUT} {RICH} {HTML}"

# Each prints hostile text: of a model, of a file's name, or of the command line.
USES = [
    "pack {old} -o {out}",
    "pack {old} {old} -o {out}",
    "pack {opaque} --spec {spec} -o {out}",
    "extract {old} -o {out}",
    "extract {old} {text} -o {out}",
    "verify {old} {damaged}",
    "edit {new} --spec {spec}",
    "edit {new} --unset a --model {text}",
    "diff {old} {new}",
    "check {old} --target other --max-memory 1",
    "check {old} --policy {spec}",
    "fit {old} {new} --memory 1",
    "profile import {log}",
    "profile import {log} --into {new}",
    "profile compare {old} {new}",
]


@pytest.fixture
def names(hostile, tmp_path):
    paths = {
        key: tmp_path / f"{key}\x1b[2J\u202e[red]"
        for key in ("old", "new", "damaged", "opaque", "spec", "log", "out")
    }
    shutil.copy(hostile, paths["old"])
    write_hostile(paths["new"], length=5)
    paths["damaged"].write_bytes(hostile.read_bytes().replace(b"attached", b"attacked"))
    paths["opaque"].write_bytes(bytes(range(256)))
    paths["spec"].write_text(json.dumps({"input": [{"name": TEXT}] * 2, TEXT: 1}))
    log = (FIXTURES / "logs/board.log").read_text().replace("kite/", "\u202e\x07[b]")
    paths["log"].write_text(log, encoding="utf-8")
    return paths | {"text": TEXT}


@pytest.mark.parametrize("use", USES)
def test_tables_and_errors_of_modelfmt(use, names):
    _, stdout, stderr = modelfmt_cli(*(word.format(**names) for word in use.split()))
    assert_inert(stdout + stderr)
    assert "\\u202e" in stdout + stderr


@pytest.mark.parametrize(
    "use",
    [
        "run {model} {photo} --spec {spec} --labels {labels}",
        "bench {model} --layers --loops 2 --warmup 0",
        "quantize {model} {out} {config}",
    ],
)
def test_tables_of_the_commands_that_run_a_model(use, tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    names = {key: tmp_path / key for key in ("model", "labels", "out", "config")}
    names |= {"photo": FIXTURES / "photos/red.png", "spec": FIXTURES / "colors.json"}
    model = onnx.load(FIXTURES / "colors.onnx")
    last = model.graph.node[-1]
    last.name = last.output[0] = model.graph.output[0].name = TEXT
    onnx.save(model, names["model"])
    names["labels"].write_text("\x1b[2J\u202e\n" * 6, encoding="utf-8")
    config = {"format": "RGB", "mean": [127.5] * 3, "normal": [1 / 127.5] * 3}
    config |= {"width": 32, "height": 32, "path": str(FIXTURES / "photos")}
    names["config"].write_text(json.dumps(config))
    code, stdout, stderr = modelfmt_cli(*(word.format(**names) for word in use.split()))
    assert code == 0, stderr
    assert_inert(stdout + stderr)
    assert SHOWN in stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_the_usage_error_of_every_command(command):
    outcome = modelfmt_cli(command, f"--{TEXT}", TEXT)
    assert outcome.code != 0
    assert_inert(outcome.stdout + outcome.stderr)


@pytest.mark.parametrize("use", ["{old} --model {text}", "{opaque}", "{spec}", "{out} {spec}"])
def test_errors_of_readmodel(use, names):
    outcome = readmodel("--pretty", *(word.format(**names) for word in use.split()))
    assert_inert(outcome.stdout + outcome.stderr)
    assert outcome.code != 0
    assert "\\u202e" in outcome.stderr


def test_pretty_shows_every_text_as_it_is(names, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    outcome = readmodel("--pretty", "--all", "--weights", names["old"])
    assert outcome.code == 0, outcome.stderr
    assert_inert(outcome.stdout)
    assert "\N{SMILING FACE WITH OPEN MOUTH AND SMILING EYES}" not in outcome.stdout
    assert "".join(f"0{SHOWN}".split()) in "".join(outcome.stdout.split())


@pytest.mark.parametrize(
    ("flag", "heading", "expected"),
    [
        ("--operators", "Operators ·", f"{SHOWN} {SHOWN} custom"),  # a type and its domain
        ("--operators", "Placement", f"on the {SPELT_OUT} {RICH}"),  # a target
        ("--operators", "Warning", f"custom operators: 3 {SPELT_OUT} {RICH}"),
        ("--layers", "Layers ·", f"at layer 1 ({SPELT_OUT} {RICH}"),
        ("--layers", "Layers ·", "ipt>&lt;"),  # the end of a layer's name
    ],
)
def test_pretty_shows_the_names_of_a_graph_as_text(tmp_path, flag, heading, expected):
    outcome = readmodel("--pretty", flag, write_hostile_graph(tmp_path / "graph.json"))
    assert_inert(outcome.stdout + outcome.stderr)
    assert "".join(expected.split()) in "".join(outcome.stdout.partition(heading)[2].split())


def test_pretty_wraps_no_command_of_a_ci_runner_to_the_start_of_a_line(tmp_path):
    report = tmp_path / "report.json"
    report.write_text(json.dumps({"info": {"description": f"{'a' * 50} ::error::{'b' * 20}"}}))
    lines = [line.strip() for line in readmodel("--pretty", report).stdout.splitlines()]
    assert rf":\x3aerror::{'b' * 20}" in lines


def test_pretty_shows_the_layers_of_weights_alone_as_text(tmp_path):
    outcome = readmodel("--pretty", write_hostile_weights(tmp_path / "w.bin"))
    assert_inert(outcome.stdout + outcome.stderr)
    assert "".join(f"{SHOWN}.{{0..1}}".split()) in "".join(outcome.stdout.split())
