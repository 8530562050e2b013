import json
import os
import shutil
import subprocess
import sys

import pytest

import modelfmt
from tests.http_server import Server
from tests.profiles.support import profile
from tests.support import (
    FIXTURES,
    assert_refused,
    command_line,
    modelfmt_cli,
    readmodel,
    report,
    run_process,
)

SIMULATOR, BOARD, TOOLKIT_2 = (
    FIXTURES / f"logs/{name}.log" for name in ("simulator", "board", "toolkit2")
)


@pytest.fixture
def container(tmp_path):
    path = tmp_path / "model.bin"
    with modelfmt.Writer(path) as writer:
        writer.add(modelfmt.Model(name="first", mem_usage=modelfmt.MemUsage(weights=1000)))
        writer.add(modelfmt.Model(name="second"))
    return path


def joined(folder, *logs):
    path = folder / "paste.log"
    path.write_text("".join(log.read_text() for log in logs))
    return path


def test_import_as_json():
    result = profile("import", TOOLKIT_2, "--json").json
    assert list(result) == ["profiles", "mem_usage", "warnings"]
    assert (result["profiles"][0]["name"], result["profiles"][0]["total_us"]) == (
        TOOLKIT_2.name,
        1060,
    )
    assert (result["mem_usage"]["total"], result["mem_usage"]["reported"]["other"]) == (
        65536,
        19200,
    )
    assert profile("import", BOARD, "--json").json["mem_usage"] is None


def test_import_as_text_keeps_names_inert(tmp_path):
    log = tmp_path / "a.log"
    log.write_text(BOARD.read_text().replace("entry", "\a\u202e...").replace("3600", "3700"))
    outcome = profile("import", log)
    assert outcome.code == 0
    assert outcome.stdout.startswith("a.log: 3,700 us (source device, debug on)\n")
    assert r"kite/\x07\u202e.../Relu_1_2" in outcome.stdout
    assert "a.log: the layers sum to 3,600 us" in outcome.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names of arbitrary bytes")
def test_a_file_name_that_is_not_text_is_escaped(tmp_path):
    log = shutil.copy(BOARD, tmp_path / os.fsdecode(b"run\xff.log"))
    assert profile("import", log, "--json").json["profiles"][0]["name"] == r"run\xff.log"


def test_a_log_is_stored_once(container, tmp_path):
    imported = profile("import", TOOLKIT_2, "--into", container, "--json").json
    stored = container.read_bytes()
    again = profile("import", shutil.copy(TOOLKIT_2, tmp_path / "copy"), "--into", container)
    assert "adds nothing" in again.stdout
    assert container.read_bytes() == stored
    shown = report(container, "--profiles", "--mem_usage")
    assert shown["profiles"] == imported["profiles"]
    memory = shown["mem_usage"]
    assert (memory["weights"], memory["workspace"], memory["total"]) == (1000, [45056], 65536)
    assert (memory["basis"]["weights"], memory["basis"]["workspace"]) == ("declared", "measured")


def test_compare_says_first_what_is_unfair():
    lines = profile("compare", SIMULATOR, BOARD).stdout.splitlines()
    assert lines[0].startswith("Unfair: the board ran with perf_debug on")
    assert "The board took 4.50x the simulator's time (3,600 against 800 us)." in lines
    assert "Uids 3 and 5 are most of the gap (2,500 of 2,800 us, 89%)." in lines
    assert "Unmatched in B:" in lines


def test_logs_pastes_containers_and_reports_compare_alike(container, tmp_path):
    for log in (SIMULATOR, BOARD):
        assert profile("import", log, "--into", container, "--model", "second").code == 0
    expected = profile("compare", SIMULATOR, "--json", BOARD).json
    assert (expected["ratio"], expected["main_layers"], expected["fair"]) == (4.5, [3, 5], False)
    saved = tmp_path / "report.json"
    saved.write_text(readmodel(container, "--all").stdout)
    for source in (container, saved):
        assert profile("compare", source, "--model", "second", "--json").json == expected
    pasted = profile("compare", joined(tmp_path, SIMULATOR, BOARD), "--json").json
    assert pasted["layers"] == expected["layers"]
    assert "holds no timings" in profile("compare", container).stderr


def test_choosing_among_several_runs(tmp_path):
    paste = joined(tmp_path, SIMULATOR, TOOLKIT_2, BOARD)
    assert profile("compare", paste, "--runs", 3, 1, "--json").json["gap_us"] == -2800
    last = profile("compare", SIMULATOR, paste, "--json")
    assert last.json["b"]["name"] == "paste.log#3"
    assert "taking the last" in last.stderr
    undecided = profile("compare", paste)
    assert undecided.code == 2
    assert "pick two with --runs" in undecided.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "ACTION"),
        (["import", "missing.log"], 3, "missing.log"),
        (["import", __file__], 3, "test_command.py: found no timings"),
        (["import", BOARD, "--model", "x"], 2, "--into"),
        (["import", BOARD, "--into", SIMULATOR], 3, "only a container"),
        (["compare", BOARD], 2, "give another file"),
        (["compare", BOARD, "missing.log"], 3, "missing.log"),
        (["compare", BOARD, BOARD, "--runs", 0, 1], 2, "there is no run 0"),
    ],
)
def test_errors(arguments, code, words):
    outcome = profile(*arguments)
    assert (outcome.code, outcome.stdout) == (code, "")
    assert words in outcome.stderr


def test_a_cut_container_is_not_read_as_a_log(container):
    container.write_bytes(container.read_bytes()[:-9])
    assert "truncated" in profile("compare", container, BOARD).stderr


@pytest.mark.skipif(not os.path.exists("/dev/stdin"), reason="needs /dev/stdin")
def test_a_log_from_a_pipe():
    arguments = ("profile", "compare", SIMULATOR, "/dev/stdin", "--json")
    assert run_process("modelfmt", *arguments, input=BOARD.read_text()).json["ratio"] == 4.5


def compare_with_piped(data, *flags, name="-"):
    command = command_line("modelfmt", "profile", "compare", SIMULATOR, name, *flags)
    return subprocess.run(command, input=data, capture_output=True)


@pytest.mark.parametrize("name", ["-", "/dev/stdin"] if os.path.exists("/dev/stdin") else ["-"])
def test_a_log_a_container_or_a_report_from_a_pipe(name, container):
    assert profile("import", BOARD, "--into", container).code == 0
    as_report = json.dumps(report(container, "--all")).encode("utf-16")
    for data in (BOARD.read_text().encode("utf-16"), container.read_bytes(), as_report):
        assert json.loads(compare_with_piped(data, "--json", name=name).stdout)["ratio"] == 4.5


def test_errors_name_the_pipe(container):
    for data, flags, code, words in [
        (container.read_bytes()[:-9], [], 3, "-: truncated"),
        (container.read_bytes(), [], 3, "-: it holds no timings"),
        (container.read_bytes(), ["--model", "third"], 2, "no model of - is named 'third'"),
        (b"", [], 3, "-: the file is empty"),
        (b"hello", [], 3, "-: found no timings"),
    ]:
        done = compare_with_piped(data, *flags)
        assert done.returncode == code
        assert words in done.stderr.decode()


def test_only_the_slowest_unmatched_layers_are_printed(tmp_path):
    def saved(*ids):
        layers = [{"id": i, "name": f"layer-{i}.", "op": "Conv", "time_us": i} for i in ids]
        return json.dumps({"info": {}, "profiles": [{"total_us": sum(ids), "layers": layers}]})

    (a := tmp_path / "a.json").write_text(saved(1))
    (b := tmp_path / "b.json").write_text(saved(*range(1, 41)))
    unmatched = profile("compare", a, b).stdout.partition("Unmatched in B:")[2]
    assert [n for n in range(41) if f"layer-{n}." in unmatched] == list(range(31, 41))
    assert unmatched.endswith("and 29 more, which --json lists\n")


def test_a_text_file_at_a_url_is_refused_as_such():
    with Server() as server:
        url = server.add("board.log", BOARD.read_bytes())
        for arguments in (
            ["profile", "import", url],
            ["profile", "compare", SIMULATOR, url],
            ["check", FIXTURES / "birds.bin", "--policy", url],
        ):
            assert_refused(modelfmt_cli(*arguments), url, "only a model can be a URL")
