"""CSV files that Vela itself writes."""

import csv
import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests.profiles.support import caveats, imported, profile
from tests.support import (
    FIXTURES,
    assert_refused,
    command_line,
    modelfmt_cli,
    readmodel,
    report,
    shared,
)

COLORS = FIXTURES / "colors.tflite"
SETUPS = {
    "u55": "--accelerator-config ethos-u55-128",
    "slow": "--accelerator-config ethos-u55-128 --config Arm/vela.ini --memory-mode Shared_Sram "
    "--system-config Ethos_U55_Deep_Embedded",
    "u85": "--accelerator-config ethos-u85-512",
    "legacy": "--accelerator-config ethos-u65-256 --debug-force-legacy-core",
}


class Output(NamedTuple):
    summary: object
    layers: object
    printed: str

    def figure(self, label):
        return float(re.search(rf"{label} +([\d.]+)", self.printed)[1])


def vela(model, folder, options=""):
    flags = ["--output-dir", folder, "--verbose-performance", "--verbose-cycle-estimate"]
    line = command_line("vela", model, *flags, *options.split())
    printed = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    return Output(*folder.glob("*_summary_*.csv"), *folder.glob("*_per-layer.csv"), printed)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return {key: vela(COLORS, tmp_path_factory.mktemp(key), SETUPS[key]) for key in SETUPS}


@pytest.mark.parametrize(
    ("setup", "mhz"), [("u55", 500), ("slow", 200), ("u85", 1000), ("legacy", 1000)]
)
def test_both_files_in_either_order_agree_with_what_vela_prints(outputs, setup, mhz):
    output = outputs[setup]
    run, warnings = imported(output.summary, output.layers)
    assert imported(output.layers, output.summary) == (run, warnings)
    cycles, context = output.figure("Total cycles"), run["context"]
    assert (context["source"], context["npu_clock_mhz"], warnings) == ("estimate", mhz, [])
    assert context["platform"].lower().replace("_", "-") in SETUPS[setup]
    assert int(run["statistics"]["cycles"]) == cycles  # The older compiler counts fractions.
    assert run["statistics"]["macs"] == output.figure("Neural network macs")
    assert run["total_us"] == pytest.approx(cycles / mhz, abs=1 / mhz)
    assert sum(layer["time_us"] for layer in run["layers"]) == pytest.approx(
        cycles / mhz, abs=1 / mhz
    )
    # The older compiler does not say whether any operator is on the CPU.
    assert context.get("excludes") == ("CPU operators" if setup == "legacy" else None)
    assert ": estimated at " in profile("import", output.summary).stdout


def test_the_summary_alone(outputs, tmp_path):
    run, _ = imported(shutil.copy(outputs["u55"].summary, tmp_path))
    assert (run["total_us"], run["layers"]) == (outputs["u55"].figure("Total cycles") / 500, [])
    assert run["context"]["excludes"] == "CPU operators"


def test_layers_alone_have_cycles_and_no_time(outputs, tmp_path):
    path = shutil.copy(outputs["u55"].layers, tmp_path)
    shutil.copy(outputs["slow"].summary, tmp_path)  # Its name fits, but its cycles do not.
    run, (warning,) = imported(path)
    assert "no clock" in warning
    assert "npu_clock_mhz" not in run["context"]
    assert {run["total_us"], *(layer["time_us"] for layer in run["layers"])} == {None}
    cycles = sum(layer["details"]["cycles"] for layer in run["layers"])
    assert cycles == outputs["u55"].figure("Total cycles")
    outcome = profile("compare", path, outputs["u55"].summary)
    assert (outcome.code, "no clock" in outcome.stderr) == (3, True)


def test_a_file_is_completed_by_its_neighbour_only_if_one_fits(outputs, tmp_path):
    summary, layers, _ = outputs["u55"]
    both, _ = imported(summary, layers)
    for path, other in ((summary, layers), (layers, summary)):
        run, (warning,) = imported(path)
        assert run == both | {"name": path.name}
        assert warning.startswith(other.name)
    shutil.copytree(summary.parent, tmp_path, dirs_exist_ok=True)
    shutil.copy(summary, tmp_path / "colors_summary_Other.csv")
    assert imported(tmp_path / layers.name)[0]["total_us"] is None


def test_files_of_several_compilations_find_their_partners(outputs, tmp_path):
    files = [output.layers for output in outputs.values()]
    files += [output.summary for output in outputs.values()]
    (pasted := tmp_path / "all.txt").write_text("".join(file.read_text() for file in files))
    for arguments in (files, [pasted]):
        runs = profile("import", *arguments, "--json").json["profiles"]
        cycles = [sum(layer["details"]["cycles"] for layer in run["layers"]) for run in runs]
        assert list(map(int, cycles)) == [
            output.figure("Total cycles") for output in outputs.values()
        ]
    apart = profile("import", outputs["u55"].summary, outputs["u85"].layers, "--json").json
    assert [run["total_us"] is None for run in apart["profiles"]] == [False, True]


def test_a_layer_s_steps_are_added_up_and_joined_to_the_model(outputs):
    run, _ = imported(outputs["u55"].layers, "--graph", COLORS)
    found = {layer["name"]: layer["macs"] for layer in run["layers"]}
    assert found == {"mean": 0, "logits": 18, "scores": 0}
    rows = list(csv.DictReader(outputs["u55"].layers.read_text().splitlines()))
    steps = [int(row["Op Cycles"]) for row in rows if row["Original Operator"] == "Softmax"]
    assert len(steps) > 20
    assert run["layers"][-1]["details"]["cycles"] == sum(steps)


def test_the_last_of_several_unknown_steps_is_not_joined(outputs, tmp_path):
    text = outputs["u55"].layers.read_text().replace("mean_intermediate", "partial_sums")
    (path := tmp_path / "layers.csv").write_text(text)
    run, _ = imported(path, "--graph", COLORS)
    assert [layer["macs"] for layer in run["layers"]] == [None, None, 18, 0]


def test_the_compiled_model_s_one_operator_is_not_its_last_layer(outputs):
    layers = outputs["u55"].layers
    run, _ = imported(layers, "--graph", layers.with_name("colors_vela.tflite"))
    assert run["joined"] == {"layers": 0, "time_us": 0, "share": 0}


def test_comparing_estimates(outputs):
    fast, slow = outputs["u55"].layers, outputs["slow"].layers
    assert caveats(fast, slow) == {"source": False, "clock": True, "system_config": True}
    result = profile("compare", fast, slow, "--json").json
    assert re.match(r"Run B is estimated to take \S+ run A's estimated time", result["summary"][0])
    assert (result["matched_by"], result["unmatched"]) == ("name", {"a": [], "b": []})


@pytest.mark.parametrize("log", ["benchmark_model", "board", "simulator"])
def test_an_estimate_against_another_tool_is_unfair(outputs, log):
    pair = outputs["u55"].layers, FIXTURES / f"logs/{log}.log"
    for a, b in (pair, pair[::-1]):
        assert {"source": True, "tool": True}.items() <= caveats(a, b).items()
        assert "estimate" in profile("compare", a, b, "--json").json["summary"][0]


def test_a_stored_estimate_stays_one(outputs, tmp_path):
    container = tmp_path / "colors.bin"
    assert modelfmt_cli("pack", COLORS, "-o", container).code == 0
    for path in outputs["u55"][:2]:
        assert profile("import", path, "--into", container).code == 0
    (stored,) = report(container, "--profiles")["profiles"]
    assert stored["context"]["source"] == "estimate"
    for flags in (["--pretty"], ["--pretty", "--profiles"], ["--markdown"]):
        assert " us (estimate)" in readmodel(container, *flags).stdout
    assert readmodel(container, "--html", tmp_path / "page.html").code == 0
    assert " us (estimate)" in (tmp_path / "page.html").read_text("utf-8")
    measured = tmp_path / "measured.bin"
    assert modelfmt_cli("pack", COLORS, "-o", measured).code == 0
    assert profile("import", FIXTURES / "logs/benchmark_model.log", "--into", measured).code == 0
    changes = modelfmt_cli("diff", measured, container, "--json").json["not_compared"]
    kinds = {change["key"]: change["kind"] for change in changes}
    assert kinds == {"total_us": "only_old", "estimated_us": "only_new"}


def test_files_that_a_spreadsheet_saved(outputs, tmp_path):
    paths = []
    for original in outputs["u55"][:2]:
        rows = csv.reader(original.read_text().splitlines())
        lines = [";".join(re.sub(r"^(\d+)\.", r"\1,", cell) for cell in row) for row in rows]
        blanks = lines[0].count(";") - 5
        lines.insert(1, ";;;;" + "cycles;" * 2 + ";" * blanks)
        lines.append("Total;;;;" + "99;" * 2 + ";" * blanks)
        paths.append(tmp_path / original.name)
        paths[-1].write_text("\r\n".join(["Estimate;;", *lines, ";;;"]), "utf-8-sig")
    assert imported(*paths) == imported(*outputs["u55"][:2])


def test_a_file_that_is_cut_or_damaged_is_refused(outputs, tmp_path):
    summary, layers = (path.read_text().rstrip() for path in outputs["u55"][:2])
    for text, words in [
        (summary[:-1], "do not agree"),
        (summary[:-90], "cells, so the file may be cut off"),
        (summary.splitlines()[0], "no rows"),
        (summary.replace("500000000.0", "nan"), "line 2: expected a number under 'core_clock'"),
        (summary.replace("500000000.0", "0"), "do not agree"),
        (layers.rpartition("\n")[0], "% of the network's cycles"),
    ]:
        (path := tmp_path / "bad.csv").write_text(text)
        assert_refused(profile("import", path), "bad.csv", words)


def test_operators_on_the_cpu_have_no_time_and_the_estimate_says_so(tmp_path):
    output = vela(shared("corpus/tflite/keyword_scrambled.tflite"), tmp_path)
    run, (warning,) = imported(output.summary, output.layers)
    times = [layer["time_us"] for layer in run["layers"] if layer["target"] == "CPU"]
    assert times == [None] * int(output.figure("CPU operators ="))
    assert warning.endswith("estimate leaves out the 8 operators on the CPU (Svdf and Quantize)")
    text = profile("compare", output.layers, FIXTURES / "logs/board.log").stdout
    assert "run A's time leaves out CPU operators" in text


def test_a_model_that_stays_on_the_cpu_does_not_take_no_time(tmp_path):
    output = vela(shared("corpus/tflite/resnet8_cifar_float.tflite"), tmp_path)
    run, (warning,) = imported(output.summary, output.layers)
    assert (run["total_us"], len(run["layers"])) == (None, 16)
    assert "no estimate" in warning


def test_visual_wake_words():
    model = shared("corpus/tflite/vww_96_int8.tflite")
    run, _ = imported(*shared("cases/profiles").glob("vww_96_int8_*.csv"), "--graph", model)
    assert (run["total_us"], run["statistics"]["cycles"]) == (441.74, 220_870)
    assert (len(run["layers"]), run["joined"]["share"]) == (30, 1)
    assert sum(layer["macs"] for layer in run["layers"]) == 7_489_664
