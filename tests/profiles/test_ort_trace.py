"""Traces that onnxruntime itself writes."""

import json
import random
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from modelfmt.errors import ModelError
from modelfmt.runtime.profiles import parse_log
from tests.profiles.support import caveats, imported, profile
from tests.support import FIXTURES, assert_refused, modelfmt_cli, shared

CNN = """cnn (float[N,3,32,32] x) => (float[N,10] y) {
    [stem] a = Conv <pads=[1,1,1,1]> (x, w1)
    [stem_relu] b = Relu(a)
    [body] c = Conv <strides=[2,2]> (b, w2)
    [body_relu] d = Relu(c)
    [pool] e = GlobalAveragePool(d)
    [flat] f = Flatten(e)
    [head] g = MatMul(f, w3)
    [bias] y = Add(g, w4)
}"""
WEIGHTS = {"w1": (16, 3, 3, 3), "w2": (32, 16, 2, 2), "w3": (32, 10), "w4": (10,)}
MACS = [16 * 27 * 32 * 32, 32 * 64 * 16 * 16, 320]
IMAGE = {"x": np.ones((1, 3, 32, 32), np.float32)}

LOOP = """looped (float[48,48] x, int64 n, bool c, int64[1] to) => (float[?] z) {
    [first] a = Relu(x)
    [loop] y = Loop(n, c, a) <body = step (int64 i, bool go, float[48,48] v)
                                       => (bool on, float[48,48] w) {
        on = Identity(go)
        [first] u = MatMul(v, v)
        w = If(go) <then_branch = t () => (float[48,48] p) { p = Sigmoid(u) },
                    else_branch = e () => (float[48,48] q) { q = Tanh(u) }>
    }>
    [flat] r = Reshape(y, to)
    [last] z = Neg(r)
}"""
STEPS = {"x": np.ones((48, 48), np.float32), "n": np.array(5), "c": np.array(True)}
STEPS["to"] = np.array([-1])
LEVELS = onnxruntime.GraphOptimizationLevel


def save(folder, graph, name="model.onnx"):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    for key, shape in WEIGHTS.items():
        if key in graph:
            model.graph.initializer.append(numpy_helper.from_array(np.ones(shape, "f"), key))
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / name)
    return folder / name


def trace(model, feeds, *, callers=1, name="trace", **settings):
    options = onnxruntime.SessionOptions()
    settings |= {"enable_profiling": True, "profile_file_prefix": str(model.parent / name)}
    for key, value in {"log_severity_level": 4, "intra_op_num_threads": 1, **settings}.items():
        setattr(options, key, value)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(feed):
        with suppress(onnxruntime.capi.onnxruntime_pybind11_state.Fail):
            session.run(None, feed)

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(run, feeds))
    return Path(session.end_profiling())


def durations(path, name):
    return [event["dur"] for event in json.loads(path.read_text()) if event["name"] == name]


@pytest.fixture
def cnn(tmp_path):
    return save(tmp_path, CNN)


def test_times_are_medians_of_the_runs_after_the_first(cnn):
    path = trace(cnn, [IMAGE] * 6, graph_optimization_level=LEVELS.ORT_DISABLE_ALL)
    run, warnings = imported(path)
    totals = durations(path, "model_run")[1:]
    assert (run["total_us"], warnings) == (statistics.median(totals), [])
    assert run["context"] == {"debug": True, "backend": "cpu", "tool": "onnxruntime"}
    figures = run["statistics"]
    assert (figures["loops"], figures["warmup"], figures["max_us"]) == (5, 1, max(totals))
    assert [x["name"] for x in run["layers"]] == [node.name for node in onnx.load(cnn).graph.node]
    for layer in run["layers"]:
        times = durations(path, f"{layer['name']}_kernel_time")[1:]
        assert (layer["time_us"], layer["target"]) == (statistics.median(times), "CPU")


def test_what_makes_the_times_doubtful_is_said(cnn):
    assert "includes warming up" in imported(trace(cnn, [IMAGE]))[1][0]
    batch = {"x": np.ones((2, 3, 32, 32), np.float32)}
    path = trace(cnn, [IMAGE, IMAGE, batch])
    assert "different shapes" in imported(path)[1][0]
    path.write_text(path.read_text().replace("CPUExecution", "CUDAExecution"))
    assert "on CUDA may be only the time to launch it" in imported(path)[1][1]
    assert caveats(path, trace(cnn, [IMAGE] * 2, name="cpu"))["backend"]
    assert_refused(profile("import", trace(cnn, [])), "never ran the model")


@pytest.mark.parametrize("level", ["DISABLE_ALL", "ENABLE_BASIC", "ENABLE_EXTENDED", "ENABLE_ALL"])
def test_fused_and_renamed_nodes_get_the_macs_of_their_source(cnn, level):
    path = trace(cnn, [IMAGE] * 3, graph_optimization_level=getattr(LEVELS, f"ORT_{level}"))
    run, _ = imported(path, "--graph", cnn)
    assert [layer["macs"] for layer in run["layers"] if layer["macs"]] == MACS
    joined = [layer["time_us"] for layer in run["layers"] if layer["macs"] is not None]
    assert (run["joined"]["layers"], run["joined"]["time_us"]) == (len(joined), sum(joined))
    assert run["joined"]["share"] == sum(joined) / sum(x["time_us"] for x in run["layers"])
    assert all(x["macs"] is None for x in run["layers"] if x["op"].startswith("Reorder"))


def test_nodes_without_names_are_joined_by_their_index(tmp_path):
    unnamed = re.sub(r"\[[a-z_]+\] (?=\w =)", "", CNN)
    constant = "k = Constant <value=float {2}> () x2 = Mul(x, k) a = Conv"
    model = save(tmp_path, unnamed.replace("a = Conv", constant).replace("(x, w1)", "(x2, w1)"))
    path = trace(model, [IMAGE] * 2, graph_optimization_level=LEVELS.ORT_DISABLE_ALL)
    run, _ = imported(path, "--graph", model)
    assert ([x["macs"] for x in run["layers"] if x["macs"]], run["joined"]["share"]) == (MACS, 1)
    fused = trace(model, [IMAGE] * 2, name="f", graph_optimization_level=LEVELS.ORT_ENABLE_EXTENDED)
    macs = {x["op"]: x["macs"] for x in imported(fused, "--graph", model)[0]["layers"]}
    assert (macs["FusedConv"], macs["GlobalAveragePool"]) == (None, 0)
    for other in (save(tmp_path, unnamed, "shifted.onnx"), save(tmp_path, CNN, "named.onnx")):
        assert imported(path, "--graph", other)[0]["joined"]["layers"] == 0


def test_a_bench_at_another_size_does_not_get_the_model_s_macs(cnn, tmp_path):
    larger, container = save(tmp_path, CNN.replace("32,32]", "64,64]"), "x.onnx"), tmp_path / "m"
    assert modelfmt_cli("pack", cnn, "-o", container).code == 0
    assert modelfmt_cli("bench", larger, "--layers", "--loops", 2, "--into", container).code == 0
    result = profile("compare", container, container, "--json").json
    assert [x["a_macs"] for x in result["layers"] if x["a_macs"]] == MACS[2:]


def test_another_model_with_the_same_names_is_not_joined(cnn, tmp_path):
    other = save(tmp_path, CNN.replace("32,32]", "64,64]"), "other.onnx")
    for level in (LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL):
        path = trace(cnn, [IMAGE] * 2, graph_optimization_level=level)
        run, _ = imported(path, "--graph", other)
        assert [layer["macs"] for layer in run["layers"] if layer["macs"]] == MACS[2:]


def test_a_container_matches_renamed_layers_through_its_model(cnn, tmp_path):
    container = tmp_path / "model.bin"
    assert modelfmt_cli("pack", cnn, "-o", container).code == 0
    plain = trace(cnn, [IMAGE] * 3, name="plain", graph_optimization_level=LEVELS.ORT_DISABLE_ALL)
    fused = trace(cnn, [IMAGE] * 3, name="fused")
    assert "stored 2 runs" in profile("import", plain, fused, "--into", container).stdout
    result = profile("compare", container, "--json").json
    assert result == profile("compare", plain, fused, "--graph", cnn, "--json").json
    pairs = {x["name"]: (x["a_macs"], x["b_macs"], x["b_target"]) for x in result["layers"]}
    assert [pairs[name] for name in ("stem", "body", "head")] == [(n, n, "CPU") for n in MACS]
    assert (result["a"]["joined"]["share"], result["fair"]) == (1, True)
    assert "stem_relu" in [layer["name"] for layer in result["unmatched"]["a"]]
    text = profile("compare", container).stdout
    assert "Joined to the model: 8 of 8 layers, 100% of their time" in text
    assert f"{MACS[0]:,}" in text


def test_a_trace_against_bench_and_against_a_board(cnn, tmp_path):
    container, path = tmp_path / "model.bin", trace(cnn, [IMAGE] * 3)
    assert modelfmt_cli("pack", cnn, "-o", container).code == 0
    assert modelfmt_cli("bench", container, "--layers", "--loops", 3, "--into", container).code == 0
    result = profile("compare", container, path, "--graph", cnn, "--json").json
    assert sorted(x["a_macs"] for x in result["layers"] if x["a_macs"]) == sorted(MACS)
    assert "run A comes from modelfmt bench" in profile("compare", container, path).stdout
    assert "cpu_fallback" not in caveats(container, path)
    assert caveats(path, FIXTURES / "logs/board.log")["tool"]


@pytest.mark.parametrize(
    "settings", [{}, {"execution_mode": onnxruntime.ExecutionMode.ORT_PARALLEL}, {"callers": 3}]
)
def test_the_bodies_of_loops_and_branches_are_counted_once(tmp_path, settings):
    path = trace(save(tmp_path, LOOP), [STEPS] * 8, **settings)
    run, warnings = imported(path)
    assert [layer["op"] for layer in run["layers"]] == ["Relu", "Loop", "Reshape", "Neg"]
    assert (run["statistics"]["loops"], warnings) == (7, [])
    if "callers" not in settings:
        loop = statistics.median(durations(path, "loop_kernel_time")[1:])
        assert run["layers"][1]["time_us"] == loop


def test_bench_counts_a_loop_s_body_once(tmp_path):
    graph = LOOP.replace(", int64 n, bool c, int64[1] to", "").replace("Reshape(y, to)", "Abs(y)")
    constants = "n = Constant <value=int64 {5}> () c = Constant <value=bool {1}> () [first] a"
    model = save(tmp_path, graph.replace("[first] a", constants).replace("[?]", "[48,48]"))
    (result,) = modelfmt_cli("bench", model, "--layers", "--loops", 2, "--json").json["results"]
    layers = [(layer["id"], layer["op"]) for layer in result["layers"]]
    assert layers == list(enumerate(["Relu", "Loop", "Abs", "Neg"]))


@pytest.mark.parametrize(
    "graph", [LOOP, LOOP.replace("[last] z = Neg(r)", "").replace("r =", "z =")]
)
def test_failed_runs_are_left_out_even_if_they_are_most(tmp_path, graph):
    failing = STEPS | {"to": np.array([7])}
    path = trace(save(tmp_path, graph), [STEPS, failing, failing, failing, STEPS])
    run, (warning,) = imported(path)
    assert run["total_us"] == durations(path, "model_run")[-1]
    assert warning.startswith("left out 3 runs")


def test_a_trace_that_a_crash_cut_off(cnn, tmp_path):
    whole = trace(cnn, [IMAGE] * 4)
    text, totals = whole.read_text(), durations(whole, "model_run")
    first_node_end = text.index("\n", text.index("_kernel_time"))
    for end in random.Random(0).sample(range(first_node_end, len(text) - 2), 150):
        log = parse_log(text[:end], "cut")
        count = sum("model_run" in line and "{}}" in line for line in text[:end].splitlines())
        expected = statistics.median(totals[1:count] or totals[:1]) if count else None
        assert (log.profiles[0].total_us, log.warnings[0]) == (expected, "the trace is cut off")
    (cut := tmp_path / "cut.json").write_text(text[: first_node_end + 40])
    assert caveats(cut, whole)["total"]


def test_a_large_trace(cnn):
    path = trace(cnn, [IMAGE] * 1500, graph_optimization_level=LEVELS.ORT_DISABLE_ALL)
    assert path.stat().st_size > 4_000_000
    run, _ = imported(path)
    assert (run["statistics"]["loops"], len(run["layers"])) == (1499, 8)


def test_a_trace_that_was_saved_again(cnn, tmp_path):
    path = trace(cnn, [IMAGE] * 3)
    expected = imported(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), "utf-16")
    assert imported(path) == expected


def test_a_damaged_trace(cnn):
    path = trace(cnn, [IMAGE] * 2)
    text = path.read_text()
    for damaged, words in [
        (text.replace('"Node",', '"Node"', 1), "not valid JSON: Expecting ',' delimiter at line 4"),
        (text.replace('"dur" :', '"dur" :-1'), "the event at line 4 is not valid"),
        (text + text, "text follows the end of the trace"),
    ]:
        path.write_text(damaged)
        assert_refused(profile("import", path), path.name, words)


def test_any_value_in_any_place_is_read_or_refused(cnn):
    text = trace(cnn, [IMAGE] * 2).read_text()
    values = [None, "x", -1, 1e400, 10**400, [], [[]], [{"float": [1e400]}], {}, True, "\ud800"]
    generator, outcomes = random.Random(1), set()
    for _ in range(400):
        events = json.loads(text)
        event = generator.choice(events)
        place = generator.choice([event, event["args"] or event])
        place[generator.choice(sorted(place))] = generator.choice(values)
        try:
            outcomes.add(len(parse_log(json.dumps(events), "t").profiles))
        except ModelError:
            outcomes.add("refused")
    assert outcomes == {1, "refused"}


def test_a_real_model_s_macs_are_all_joined(tmp_path):
    (model := tmp_path / "mnist.onnx").write_bytes(shared("corpus/onnx/mnist.onnx").read_bytes())
    path = trace(model, [{"Input3": np.ones((1, 1, 28, 28), np.float32)}] * 2)
    run, _ = imported(path, "--graph", model)
    assert [x["macs"] for x in run["layers"] if x["macs"]] == [156_800, 627_200, 2_560]
