"""The child process, with a stand-in for onnxruntime that misbehaves on demand."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.runtime.models import PHOTOS, assert_one_line, mixer_mnn, noise, save_array, save_config
from tests.support import FIXTURES, ROOT, command_line, modelfmt_cli, run_process

MODEL = FIXTURES / "colors.onnx"
RUN = ("run", MODEL, PHOTOS / "red.png", "--spec", FIXTURES / "colors.json")


def with_engine(folder, source):
    (folder / "onnxruntime.py").write_text(source)
    (folder / "tmp").mkdir()
    path = os.pathsep.join([str(folder), str(ROOT)])
    return {**os.environ, "PYTHONPATH": path, "TMPDIR": str(folder / "tmp")}


def test_an_abort_is_one_line(tmp_path):
    source = "import os; os.write(1, b'\\x1b[31mcheck failed\\nin conv\\n'); os.abort()"
    outcome = run_process("modelfmt", *RUN, env=with_engine(tmp_path, source))
    assert_one_line(outcome, 3, MODEL, "onnxruntime crashed", "check failed; in conv")
    assert "\x1b" not in outcome.stderr
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import os; os.write(1, b'no layer \\xc8\\xeb\\xff'); os.abort()", r"\xc8\xeb\xff"),
        ("b'no layer \\xff'.decode()", r"no layer \xff"),
        ("print('[1:02:03] @ 9: Check failed: w\\n[1:02:03] @ 10: done'); 1 / 0", "failed: w\n"),
        ("print('Calibrate: 12.50 %Reshape error'); 1 / 0", "by zero; Reshape error"),
    ],
)
def test_the_engines_own_words_are_kept(source, words, tmp_path):
    assert_one_line(run_process("modelfmt", *RUN, env=with_engine(tmp_path, source)), 3, words)


def with_standard_input(file, *arguments):
    with open(file, "rb") as stream:
        command = command_line("modelfmt", *arguments)
        return subprocess.run(command, stdin=stream, capture_output=True, text=True)


def test_the_model_may_come_on_standard_input(tmp_path):
    model, config = tmp_path / "m.onnx", save_config(tmp_path / "config.json")
    model.write_bytes(MODEL.read_bytes())
    assert "scores" in with_standard_input(model, "run", "-", *RUN[2:]).stdout
    assert "litert" in with_standard_input(FIXTURES / "colors.tflite", "bench", "-").stdout
    assert "wrote" in with_standard_input(model, "quantize", "-", tmp_path / "q.bin", config).stdout
    assert "another DST" in with_standard_input(model, "quantize", "-", model, config).stderr
    assert model.read_bytes() == MODEL.read_bytes()


def test_telemetry_is_off_before_the_engine_is_imported(tmp_path):
    source = "import os; raise RuntimeError('off=' + os.environ['ORT_DISABLE_TELEMETRY'])"
    environment = {**with_engine(tmp_path, source), "ORT_DISABLE_TELEMETRY": "0"}
    assert_one_line(run_process("modelfmt", *RUN, env=environment), 3, "off=1")


def test_the_parent_imports_no_engine(tmp_path):
    model, config = mixer_mnn(tmp_path / "m"), save_config(tmp_path / "config.json")
    commands = [
        RUN,
        ("bench", FIXTURES / "colors.tflite", "--loops", 1),
        ("quantize", model, tmp_path / "q.bin", config),
    ]
    code = (
        "import sys; from modelfmt.cli.main import main\n"
        f"assert not any(map(main, {[list(map(str, command)) for command in commands]}))\n"
        "print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    imported = set(done.stdout.split())
    assert "modelfmt.runtime.engines.process" in imported
    assert not imported & {"onnx", "onnxruntime", "ai_edge_litert", "MNN", "_tools"}
    assert "modelfmt.runtime.engines.worker" not in imported


def test_chatter_reaches_neither_stream(tmp_path):
    image = save_array(tmp_path / "x.npy", noise(1, 3, 16, 16))
    outcome = run_process("modelfmt", "run", mixer_mnn(tmp_path / "m.mnn"), image, "--json")
    assert (outcome.json["engine"], outcome.stderr) == ("mnn", "")


@pytest.mark.parametrize(
    ("package", "extra"), [("onnxruntime", "onnx"), ("ai_edge_litert", "litert"), ("MNN", "mnn")]
)
def test_a_missing_engine_gives_its_install_command(package, extra, tmp_path, monkeypatch):
    files = {"onnx": MODEL, "litert": FIXTURES / "colors.tflite", "mnn": mixer_mnn(tmp_path / "m")}
    monkeypatch.setitem(sys.modules, package, None)
    assert_one_line(modelfmt_cli("bench", files[extra]), 3, f"pip install '.[{extra}]'")


def test_so_does_a_broken_one(tmp_path):
    outcome = run_process("modelfmt", *RUN, env=with_engine(tmp_path, "import its_native_part"))
    assert_one_line(outcome, 3, "pip install '.[onnx]'", "its_native_part")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_busy_engine_does_not_outlive_us(name, tmp_path):
    note = tmp_path / "pid"
    # PyDLL keeps Python's lock during the call, as MNN's quantizer does.
    source = (
        f"import ctypes, os, pathlib; pathlib.Path({str(note)!r}).write_text(str(os.getpid()))\n"
        "ctypes.PyDLL(None).sleep(90)"
    )
    with subprocess.Popen(
        command_line("modelfmt", *RUN),
        env=with_engine(tmp_path, source),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        wait_for(lambda: note.exists() and note.read_text())
        parent.send_signal(signal.Signals[name])
        assert b"Traceback" not in parent.communicate()[1]
    wait_for(lambda: not is_running(note.read_text()))
    assert name == "SIGKILL" or not list((tmp_path / "tmp").iterdir())
