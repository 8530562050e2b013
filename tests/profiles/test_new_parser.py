"""A new log parser is one module and one line of the registry. This module is such a parser."""

import pytest

import modelfmt
from modelfmt.model.measurements import Layer, Profile
from modelfmt.runtime import profiles
from modelfmt.runtime.profiles import Log, Parser
from tests.support import FIXTURES, modelfmt_cli


def parse(text):
    heading, *rows = text.splitlines()
    if heading != "stopwatch report":
        return Log()
    layers = [
        Layer(name=name, op=op, target=target, time_us=float(time))
        for name, op, target, time in map(str.split, rows)
    ]
    # The RKNN parser would take these versions for a mix of two releases.
    context = {"source": "device", "debug": True, "api_version": "1.0", "runtime_version": "7.2"}
    return Log(profiles=[Profile(context=context, layers=layers)])


PARSER = Parser(
    tool="stopwatch",
    title="Stopwatch",
    expects="a Stopwatch report",
    parse=parse,
    debug_option="--laps",
    cpu_only_ops=("Feed",),
)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(profiles, "PARSER_MODULES", [__name__, *profiles.PARSER_MODULES])


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "any.name"
    path.write_text("stopwatch report\nin Feed CPU 5\nconv Conv NPU 70\nout OutputOperator CPU 25")
    return path


def test_each_log_finds_its_parser_by_content(log):
    (ours,) = modelfmt_cli("profile", "import", log, "--json").json["profiles"]
    assert (ours["name"], ours["context"]["tool"]) == ("any.name", "stopwatch")
    assert [layer["time_us"] for layer in ours["layers"]] == [5, 70, 25]
    board = modelfmt_cli("profile", "import", FIXTURES / "logs/board.log", "--json").json
    assert board["profiles"][0]["context"] == {"source": "device", "debug": True}


def test_help_and_errors_name_every_tool(log):
    help_text = " ".join(modelfmt_cli("profile", "import", "--help").stdout.split())
    assert "a log of Stopwatch, onnxruntime, Vela, benchmark_model or the RKNN tools" in help_text
    log.write_text("something else")
    outcome = modelfmt_cli("profile", "import", log)
    assert "expected a Stopwatch report; or the JSON that onnxruntime" in outcome.stderr


def test_a_stored_run_is_judged_by_the_rules_of_its_own_tool(log, tmp_path):
    container = tmp_path / "model.bin"
    with modelfmt.Writer(container) as writer:
        writer.add(modelfmt.Model(name="kite"))
    for path in (log, FIXTURES / "logs/simulator.log"):
        assert modelfmt_cli("profile", "import", path, "--into", container).code == 0
    caveats = modelfmt_cli("profile", "compare", container, "--json").json["caveats"]
    messages = {caveat["rule"]: caveat["message"] for caveat in caveats}
    assert messages["debug"].startswith("the board ran with --laps on")
    assert "1 layer fell back to the CPU (OutputOperator)" in messages["cpu_fallback"]
    assert "version" not in messages
