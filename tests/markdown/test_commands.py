"""`--markdown` of each command: its verdict, its exit code, and what it must not leave out."""

import json
import os
import shutil
import sys
from subprocess import run

import pytest

from modelfmt import Model, Tensor
from modelfmt.markdown import MAX_ROWS
from readmodel.main import build_parser
from tests.gates.made import container, damaged_copy
from tests.markdown.github import LOG_COMMAND, render, rows, text, texts
from tests.markdown.test_builder import hostile_texts
from tests.support import FIXTURES, assert_refused, command_line, modelfmt_cli, readmodel

BIRDS, LLM = FIXTURES / "birds.bin", FIXTURES / "llm.bin"
ONNX, TFLITE = FIXTURES / "colors.onnx", FIXTURES / "colors.tflite"
QUICKLY = ("--loops", 2, "--warmup", 0)


def call(command, *arguments):
    return readmodel(*arguments) if command == "readmodel" else modelfmt_cli(command, *arguments)


def summary(*arguments, code=0):
    """Render a summary. The exit code and standard error are the same without the flag."""
    outcome, plain = call(*arguments, "--markdown"), call(*arguments)
    assert (outcome.code, outcome.stderr) == (plain.code, plain.stderr)
    assert outcome.code == code, outcome.stderr
    body = render(outcome.stdout)
    assert text(body[0]).startswith("❌") == (code != 0)
    return body


def folds(body):
    return {text(fold[0]): fold for fold in body.findall("details")}


def model(name="m", *inputs, size=1, **info):
    tensors = [Tensor(name=each, dtype="INT8", shape=[size]) for each in inputs]
    return Model(name=name, inputs=tensors, info=info)


def test_diff_shows_what_breaks_and_folds_the_rest():
    body = summary("diff", ONNX, TFLITE, code=1)
    result = call("diff", ONNX, TFLITE, "--json").json
    breaking = sum(change["breaking"] for change in result["changes"])
    assert text(body[0]) == f"❌ diff: {len(result['changes'])} changes, {breaking} breaking"
    assert len(rows(body.find("table"))) == breaking
    assert ["colors", "input image dtype", '"FLOAT32" -> "INT8"'] in rows(body.find("table"))
    assert list(folds(body)) == [
        f"Not breaking ({len(result['changes']) - breaking})",
        f"Not compared ({len(result['not_compared'])})",
    ]


def test_diff_does_not_claim_more_than_it_compared():
    assert text(summary("diff", BIRDS, BIRDS)[0]) == "✅ diff: no change"
    body = summary("diff", FIXTURES / "birds.json", BIRDS)
    assert text(body[0]) == "✅ diff: no change in what could be compared"


def test_ten_thousand_changes_are_counted(tmp_path):
    names = [f"tensor/{index}" for index in range(10_000)]
    old = container(tmp_path / "old.bin", model("m", *names))
    new = container(tmp_path / "new.bin", model("m", *names[:1]))
    body = render(call("diff", old, new, "--markdown").stdout)
    assert "9,999 breaking" in text(body[0])
    assert f"{9999 - len(rows(body.find('table'))):,} more rows not shown." in texts(body, "p")


def test_check_puts_failures_before_passes():
    body = summary("check", BIRDS, TFLITE, "--target", "xh2", code=1)
    assert text(body[0]) == "❌ check: 1 of 2 files failed"
    [[file, name, rule, message]] = rows(body.find("table"))
    [failure] = call("check", TFLITE, "--target", "xh2", "--json").json["files"][0]["failures"]
    assert (file, name, rule, message) == (str(TFLITE), *failure.values())
    assert [row[0] for row in rows(folds(body)["Passed (1)"].find("table"))] == [str(BIRDS)]


def test_check_says_how_little_it_could_verify():
    body = summary("check", TFLITE)
    assert text(body[0]) == f"✅ check: {TFLITE} passed"
    assert rows(body.find(".//table")) == [[str(TFLITE), "only its structure was checked"]]


def test_one_file_cannot_crowd_out_the_failures_of_another(tmp_path):
    many = container(tmp_path / "a.bin", *(model(f"m{index}") for index in range(2 * MAX_ROWS)))
    body = summary("check", many, TFLITE, "--target", "xh2", code=1)
    assert str(TFLITE) in [row[0] for row in rows(body.find("table"))]


@pytest.mark.parametrize("command", ["check", "readmodel"])
def test_the_one_bad_file_of_a_large_folder_comes_first(tmp_path, command):
    for index in range(500):
        shutil.copy(TFLITE, tmp_path / f"{index:03}.tflite")
    (tmp_path / "last.tflite").write_bytes(b"")
    outcome = call(command, tmp_path, "--markdown")
    body = render(outcome.stdout)
    assert (outcome.code, text(body[0])[0]) == (3, "❌")
    assert text(body[1]).strip().startswith(f"{tmp_path / 'last.tflite'}: ")
    shown = len(rows(body.find("details/table")))
    assert texts(body, "details/p") == [f"{500 - shown} more rows not shown."]


@pytest.mark.parametrize(
    ("arguments", "code", "verdict"),
    [
        ([BIRDS, "--memory", "8MiB"], 0, "✅ fit: the unshared total fits in 8.0 MiB per device"),
        ([LLM, "--memory", "1", "--shared"], 1, "❌ fit: the shared total does not fit in 1 B"),
        ([FIXTURES / "v1/minimal.bin", "--memory", "1GiB"], 1, "❌ fit: the unshared total is not"),
        ([LLM], 0, "fit: the unshared total is 58.3 MiB on device 0 and 50.3 MiB on device 1"),
        ([TFLITE], 0, "fit: the unshared total is 8.6 KiB on device 0"),
    ],
)
def test_fit_gives_its_verdict_with_every_problem_and_assumption(arguments, code, verdict):
    body = summary("fit", *arguments, code=code)
    result = call("fit", *arguments, "--json").json
    assert text(body[0]).startswith(verdict)
    assert texts(body, "ul/li") == result["problems"] + result["assumptions"]


def test_fit_says_in_its_verdict_that_it_left_parts_out():
    body = summary("fit", TFLITE, "--memory", "1MiB", "--parts", "workspace,inout")
    assert text(body[0]).endswith("per device, counting only inout and workspace")


def test_bench_says_whether_a_speed_up_is_noise():
    pytest.importorskip("onnxruntime")
    body = summary("bench", ONNX, "--fusion", "on,off", "--layers", *QUICKLY)
    ratio = rows(body.find("table"))[1][-2]
    verdict = f"{ONNX} fusion=off runs at {ratio} the speed of {ONNX} fusion=on"
    assert text(body[0]) == f"bench: {verdict} (too few loops to judge)"
    assert texts(body, "ul/li") == ["2 loops after 0 to warm up, on 1 thread"]
    times = [float(row[1]) for row in rows(body.find("details/table"))]
    assert times == sorted(times, reverse=True)


def test_bench_fails_for_one_file_and_still_shows_the_other(tmp_path):
    pytest.importorskip("onnxruntime")
    body = summary("bench", ONNX, tmp_path / "absent.onnx", *QUICKLY, code=3)
    assert "absent.onnx: No such file" in text(body[1])
    assert [row[0] for row in rows(body.find("table"))] == [str(ONNX)]


def test_readmodel_opens_with_the_main_facts():
    body = summary("readmodel", TFLITE)
    assert text(body[0]) == f"readmodel: {TFLITE} (tflite, 1016 B, 1 model)"
    facts = dict(rows(body.find("table")))
    assert facts["Input"] == "INT8 [1, 32, 32, 3] (image)"
    assert facts["Memory"] == "8.6 KiB (estimated)"
    assert list(folds(body)) == ["Inputs", "Outputs", "Memory", "Operators"]


def test_readmodel_lists_the_models_of_a_file_unless_one_is_chosen():
    table = folds(summary("readmodel", LLM))["Models"].find("table")
    assert [row[0] for row in rows(table)] == ["prefill", "decode"]
    body = summary("readmodel", LLM, "--model", "decode")
    assert texts(body, "table//th") == ["Model", "decode"]
    assert "Models" not in folds(body)


SECTION_FLAGS = [a.option_strings[0] for a in build_parser()._actions if a.dest == "sections"]


@pytest.mark.parametrize("flag", sorted(set(SECTION_FLAGS) - {"--all"}))
@pytest.mark.parametrize("path", [BIRDS, TFLITE], ids=["container", "tflite"])
def test_each_section_flag_gives_one_fold(path, flag):
    assert len(folds(summary("readmodel", path, flag))) == 1


def test_a_long_section_is_cut_with_its_true_count(tmp_path):
    path = container(tmp_path / "m.bin", model(**{f"key{index}": index for index in range(1000)}))
    fold = folds(summary("readmodel", path, "--info"))["Info"]
    hidden = len(readmodel(path, "--info").json["info"]) - len(rows(fold.find("table")))
    assert texts(fold, "p") == [f"{hidden} more rows not shown."]


def test_readmodel_gives_a_row_and_the_warnings_of_each_file():
    old = FIXTURES / "v1/programs.bin"
    body = summary("readmodel", TFLITE, old)
    assert [row[1] for row in rows(body.find("table"))] == ["tflite", "modelfmt"]
    assert rows(body.find("table"))[0][4:] == ["8.6 KiB", "memory estimated"]
    for warned in (body, summary("readmodel", old)):
        [warning] = texts(warned, "ul/li")
        assert warning.startswith(f"{old}: ")
        assert "its operators are not stored" in warning


def test_a_warning_on_standard_error_is_in_the_summary_once(tmp_path):
    policy = tmp_path / "policy.json"
    policy.write_text(json.dumps({"forbidden_ops": ["SOFTMAXX"]}))
    arguments = ("check", TFLITE, "--policy", policy)
    [line] = call(*arguments).stderr.splitlines()
    assert texts(summary(*arguments), "ul/li") == [line.removeprefix("modelfmt: warning: ")]


@pytest.mark.parametrize("fault", ["absent", "empty", "truncated", "altered", "empty folder"])
@pytest.mark.parametrize("command", ["diff", "check", "fit", "bench", "readmodel"])
def test_a_bad_file_gives_a_failing_summary_that_says_why(tmp_path, command, fault):
    good, bad = container(tmp_path / "good.bin", model()), tmp_path / "bad.bin"
    if fault == "altered" and command != "readmodel":  # It reads no payload.
        damaged_copy(good, bad)
    elif fault == "empty folder":
        bad.mkdir()
    elif fault != "absent":
        bad.write_bytes(good.read_bytes()[: 0 if fault == "empty" else 100])
    arguments = (command, good, bad) if command == "diff" else (command, bad)
    plain = call(*arguments)
    assert plain.code != 0
    body = summary(*arguments, code=plain.code)
    assert plain.stderr.splitlines()[0].partition(": ")[2] in text(body)


def test_an_invalid_policy_gives_a_failing_summary(tmp_path):
    (tmp_path / "policy.json").write_text('{"@octocat <b>": 1}')
    body = summary("check", BIRDS, "--policy", tmp_path / "policy.json", code=3)
    assert "@octocat <b>" in text(body[1])


@pytest.mark.skipif(os.name != "posix", reason="needs control codes in file names")
def test_text_from_models_files_and_policies_stays_text(tmp_path):
    for index, hostile in enumerate(hostile_texts(seed=9, count=25)):
        name = hostile.replace("\ud800", "").replace("\0", "") + "!"
        folder = tmp_path / str(index)
        folder.mkdir()
        old, new = (folder / f"{name.replace('/', '')}{end}" for end in ("", ".bin"))
        container(old, model(name, name, target=name, **{name: name}), model("other"))
        container(new, model(name, name, size=2, target=f"{name}2"))
        policy = tmp_path / "policy.json"
        policy.write_text(json.dumps({"targets": [name], "required_options": {name: name}}))
        summary("diff", old, new, code=1)
        summary("check", folder, "--policy", policy, code=1)
        summary("fit", old, new, "--memory", 1, code=1)
        summary("readmodel", old, "--all")
        summary("readmodel", folder)


@pytest.mark.parametrize(
    "arguments",
    [
        ("diff", BIRDS, BIRDS, "--json"),
        *((command, BIRDS, "--json") for command in ("check", "fit", "bench")),
        ("readmodel", BIRDS, "--pretty"),
    ],
)
def test_only_one_form_can_be_asked_for(arguments):
    assert_refused(call(*arguments, "--markdown"), "--markdown", "not allowed with", code=2)


@pytest.mark.parametrize("arguments", [("--save_json", "-"), ("--html", "-"), (LLM, "--input")])
def test_readmodel_refuses_what_a_summary_cannot_go_with(arguments):
    outcome = readmodel(BIRDS, "--markdown", *arguments)
    assert outcome.code == 2
    assert "--markdown" in text(render(outcome.stdout)[1])


def test_a_summary_is_utf8_in_any_locale():
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    command = command_line("modelfmt", "check", BIRDS, "--markdown")
    assert run(command, env=environment, capture_output=True).stdout.decode().startswith("### ✅")


def test_printing_json_imports_no_markdown():
    script = "import sys; from readmodel.main import main; main(sys.argv[1:]); print(*sys.modules)"
    printed = run([sys.executable, "-c", script, BIRDS], capture_output=True, text=True).stdout
    assert "readmodel.main" in printed
    assert "markdown" not in printed


LOG_COMMANDS = ["::error::x", " ::add-mask::x", "a ##[error]x", "###[error]", "##vso[task.a]x"]


@pytest.mark.skipif(os.name != "posix", reason="needs colons in file names")
@pytest.mark.parametrize("name", [*LOG_COMMANDS, f"{'a' * 70} ::error::{'b' * 20}"])
def test_no_form_but_json_gives_a_command_to_a_ci_runner(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    old = container(tmp_path / name, model(name, name, target=name)).name
    new = container(tmp_path / "new.bin", model(name, "other", target="other"))
    for arguments in (
        ("check", old, "--target", "other"),
        ("diff", old, new),
        ("fit", old, "--memory", 1),
        ("check", f"{old}.absent"),
    ):
        for outcome in (call(*arguments), call(*arguments, "--markdown")):
            assert outcome.code in (1, 3)
            assert not LOG_COMMAND.search(outcome.stdout + outcome.stderr)
    assert readmodel(old, "--input").json["input"][0]["name"] == name
