"""Logs in the forms of benchmark_model, which is not installed."""

import random
import subprocess
import sys

import pytest

from fixtures.make_logs import (
    BENCHMARK_LAYERS,
    benchmark_model,
    operator_tables,
    profiling_report,
    series,
)
from modelfmt.errors import UnsupportedFileError
from modelfmt.runtime.profiles import parse_log
from modelfmt.runtime.profiles.comparison import compare
from tests.profiles.support import imported, profile
from tests.support import FIXTURES, assert_refused, report, shared
from tests.vendors.builders import tflite

LOG = FIXTURES / "logs/benchmark_model.log"
LAYERS = [("MEAN", "mean", 41), ("FULLY_CONNECTED", "logits", 6), ("SOFTMAX", "scores", 3)]
GEMM = "Convolution (NHWC, QC8) GEMM"
ON_GPU = "Explicitly applied GPU delegate, and the model graph will be partially executed"


def read(*parts):
    return parse_log("\n".join(line for part in parts for line in part) + "\n", "log")


def only(*parts):
    log = read(*parts)
    (run,) = log.profiles
    assert log.warnings == []
    return run


def rows(run):
    return [(layer.op, layer.name, layer.time_us) for layer in run.layers]


def test_a_run_with_operator_profiling():
    run, warnings = imported(LOG, "--graph", FIXTURES / "colors.tflite")
    context = {"debug": True, "threads": 2, "backend": "default", "tool": "benchmark_model"}
    assert (run["total_us"], run["context"], warnings) == (52.5, context, [])
    figures = {"loops": 2000, "warmup": 900, "mean_us": 52.5, "min_us": 51, "max_us": 61}
    assert run["statistics"] == figures
    assert [(x["op"], x["name"], x["time_us"]) for x in run["layers"]] == LAYERS
    assert [(x["macs"], x["target"]) for x in run["layers"]] == [(n, "CPU") for n in (0, 18, 0)]


def test_a_run_without_it():
    run = only(benchmark_model(layers=(), mean=1.25e6))
    assert (run.total_us, run.context["debug"], run.layers) == (1_250_000, False, ())
    (caveat,) = compare(run, only(benchmark_model())).caveats
    assert caveat.message.startswith("run B ran with --enable_op_profiling on")


@pytest.mark.parametrize(
    ("line", "total"),
    [
        (
            "I tflite  : Inference timings in us: Init: 7, Warmup (avg): 9, Inference (avg): 8.5",
            8.5,
        ),
        ("Average inference timings in us: Warmup: 91.5, Init: 700, Inference: 80.25", 80.25),
        ("Average inference timings in us: Warmup: 91.5, Init: 700, no stats: 2.5e+06", 2.5e6),
        ("INFO: [benchmark_litert_model.h:70] Inference (avg):      4.03 ms (65 runs)", 4030),
    ],
)
def test_the_summary_alone_says_nothing_of_the_conditions(line, total):
    run = only([line])
    assert (run.total_us, dict(run.context)) == (total, {"tool": "benchmark_model"})


def test_litert_s_tool():
    lines = ["Replacing 3 out of 3 node(s) with delegate (LITERT_CL) node, yielding 1 partitions"]
    for count, mean in ((9, 70), (80, 54.25)):
        lines += ["INFO: Running benchmark for at least 1 iterations"]
        lines += [f"INFO: {series(count, mean)} p5=53 median=54 p95=60"]
    lines += ["INFO: [tool.h:7] Inference (avg):      0.05 ms (80 runs)"]
    # Its table also covers the allocation, which is made once in all the runs.
    layers = [("AllocateTensors", "AllocateTensors/0", 400, 1 / 400), *BENCHMARK_LAYERS]
    run = only(lines, operator_tables(layers))
    assert (run.total_us, run.context["backend"]) == (54.25, "litert_cl")
    assert (run.statistics["median_us"], run.statistics["p95_us"]) == (54, 60)
    assert rows(run) == [("AllocateTensors", "AllocateTensors/0", 1), *LAYERS]


def test_a_single_call_has_no_average():
    start = "Running benchmark for at least 1 iterations"
    assert only([start, "count=1 curr=90", start, "count=3 curr=70(all same)"]).total_us == 70


@pytest.mark.parametrize("with_start", [False, True])
@pytest.mark.parametrize("as_csv", [False, True])
def test_every_form_of_the_table(as_csv, with_start):
    layers = [(GEMM, f"Delegate/{GEMM}:1", 20, 13), ("SPLIT", "[a, b:1]:4", 7), ("ADD", "[]:5", 1)]
    run = only(profiling_report(layers, as_csv=as_csv, with_start=with_start))
    time = pytest.approx(260, abs=0.01)
    assert rows(run) == [(GEMM, layers[0][1], time), ("SPLIT", "a, b:1", 7), ("ADD", "[]:5", 1)]
    assert (run.total_us, run.layers[0].details) == (None, {"calls": 13})


def test_a_log_followed_by_its_csv_file_is_one_run():
    run = only(benchmark_model(layers=()), profiling_report(BENCHMARK_LAYERS, as_csv=True))
    assert (run.total_us, rows(run)) == (52.5, LAYERS)


@pytest.mark.parametrize(
    "prefix",
    [
        "03-09 08:15:{second:02}.120  4711  4711 I tflite  : ",
        "I/tflite  ( 4711): ",
        "\x1b[32m2025-03-09 08:15:{second:02}.120 4711-4711/org.example I/tflite: ",
        "> ",
    ],
)
def test_through_logcat_among_other_programs_lines(prefix):
    lines = []
    for second, line in enumerate(benchmark_model()):
        lines += [prefix.format(second=second) + line.removeprefix("INFO: ") + "\r"]
        lines += ["03-09 08:15:00.121   300   310 D wifi    : scan count=3 first=1, 12% done"]
    assert only(lines) == only(benchmark_model())


def test_a_paste_that_starts_inside_the_initialization_s_tables():
    assert rows(only(list(profiling_report(BENCHMARK_LAYERS))[1:])) == LAYERS


def test_the_python_version_of_litert_s_tool():
    model = shared("corpus/tflite/vww_96_int8.tflite")
    command = [
        sys.executable,
        "-m",
        "ai_edge_litert.tools.benchmark_litert_model",
        "--model",
        model,
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    (result,) = (line for line in lines if line.startswith("Inference (avg)"))
    assert only(lines).total_us == pytest.approx(1000 * float(result.split()[2]))


def test_a_paste_that_lost_its_tabs():
    assert only(" ".join(line.split()) for line in benchmark_model()) == only(benchmark_model())


def test_a_delegate_s_node_is_not_the_layer_that_it_ends_with(tmp_path):
    layers = [BENCHMARK_LAYERS[0], ("TfLiteGpuDelegateV2", "[scores]:3", 30)]
    inside = operator_tables([("DelegateOpInvoke", "Delegate/softmax:0", 25)])
    lines = [*benchmark_model(layers, 75, [ON_GPU]), "Delegate internal: ", *inside]
    (path := tmp_path / "gpu.log").write_text("\n".join(lines))
    result = profile("compare", LOG, path, "--graph", FIXTURES / "colors.tflite", "--json").json
    assert [layer["name"] for layer in result["layers"]] == ["mean"]
    (node,) = result["unmatched"]["b"]
    assert (node["name"], node["target"], node["macs"]) == ("[scores]:3", "GPU", None)
    assert result["b"]["joined"] == {"layers": 1, "time_us": 41, "share": 41 / 71}
    messages = [caveat["message"] for caveat in result["caveats"] if caveat["unfair"]]
    assert messages == [
        "in run B, 1 layer fell back to the CPU (MEAN) and took 41 us",
        "backend is default for run A and gpu for run B",
    ]


def test_a_delegate_that_took_no_node():
    message = "Though NNAPI delegate is explicitly applied, the model graph will not be executed"
    log = read(benchmark_model(messages=[message]))
    assert log.profiles[0].context["backend"] == "default"
    assert log.warnings == ["the NNAPI delegate was asked for, but ran no part of the model"]


def test_a_compiled_model_says_where_its_operator_ran(tmp_path):
    (model := tmp_path / "compiled.tflite").write_bytes(tflite.for_edge_tpu())
    (layer,) = report(model, "--layers")["layers"]
    lines = benchmark_model([(layer["op"], f"[{layer['name']}]:0", 50)])
    (path := tmp_path / "npu.log").write_text("\n".join(lines))
    assert "target" not in imported(path)[0]["layers"][0]
    assert imported(path, "--graph", model)[0]["layers"][0]["target"] == "NPU"


def test_a_loop_s_body_is_counted_once():
    body = operator_tables([("ADD", "[sum]:0", 4, 10)])
    lines = benchmark_model([("WHILE", "[loop]:0", 50)])
    run = only(lines, ["Subgraph (index: 1, name: body) profile:"], body)
    assert rows(run) == [("WHILE", "loop", 50)]


def test_several_runs_and_one_that_failed():
    failed = [*benchmark_model(layers=(), mean=7), "ERROR: Benchmarking failed."]
    log = read(benchmark_model(), failed, benchmark_model((), 30, [ON_GPU]), benchmark_model())
    found = [(run.name, run.total_us, run.context["backend"]) for run in log.profiles]
    assert found == [("log#1", 52.5, "default"), ("log#2", 30, "gpu"), ("log#3", 52.5, "default")]
    assert log.warnings == ["run 2: benchmark_model failed, so its times are left out"]


def test_the_warm_up_is_never_taken_for_the_result(tmp_path):
    text = LOG.read_text()
    (path := tmp_path / "cut.log").write_text(text[: text.index("count=2000")])
    assert_refused(profile("import", path), "ends before its result")


def test_a_log_that_is_cut_anywhere_gives_no_wrong_time():
    text = LOG.read_text()
    for end in random.Random(0).sample(range(len(text)), 600):
        try:
            log = parse_log(text[:end], "log")
        except UnsupportedFileError:
            continue
        (run,) = log.profiles
        times = [layer.time_us for layer in run.layers]
        assert (run.total_us, times) == (52.5, [41, 6, 3][: len(times)])
        assert len(times) == 3 or log.warnings


def test_a_cut_table_with_no_total_is_not_taken_for_a_run():
    log = read(list(operator_tables(BENCHMARK_LAYERS, as_csv=True))[:3])
    assert "incomplete" in log.warnings[0]
    assert not compare(log.profiles[0], only(benchmark_model())).to_json()["fair"]


def test_a_row_that_cannot_be_read_is_reported():
    log = read(line.replace("0.006", "x") for line in benchmark_model())
    assert rows(log.profiles[0]) == LAYERS[::2]
    assert log.warnings[0].startswith("left out rows that cannot be read, at line")
