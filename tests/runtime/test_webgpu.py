"""Work that falls to the CPU is never passed off as a backend's.

The tests that need onnxruntime-webgpu are skipped without it. `make webgpu` runs them.
"""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import modelfmt
from modelfmt.runtime.engines import Placement, Settings, onnx as engine, vulkan
from modelfmt.runtime.engines.process import EngineProcess
from modelfmt.runtime.inputs import input_shapes, sample_inputs
from modelfmt.runtime.profiles import parse_log
from modelfmt.runtime.profiles.comparison import compare
from modelfmt.runtime.profiles.ort_trace import Trace
from tests.profiles.support import imported
from tests.runtime.models import assert_one_line, save_onnx
from tests.support import FIXTURES, modelfmt_cli, report

ONNX = FIXTURES / "colors.onnx"
needs_webgpu = pytest.mark.skipif(
    "WebGpuExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs onnxruntime-webgpu; run `make webgpu`",
)


def bench(*arguments, backend="webgpu"):
    return modelfmt_cli("bench", "--loops", 3, "--warmup", 1, "--backend", backend, *arguments)


def chain(path, *ops, dtype=onnx.TensorProto.FLOAT):
    nodes = [helper.make_node(op, [f"t{i}"], [f"t{i + 1}"]) for i, op in enumerate(ops)]
    return save_onnx(path, nodes, {"t0": [4]}, {f"t{len(ops)}": [4]}, dtype=dtype)


def node(index, name, op, provider="WebGpu", **args):
    args |= {"node_index": str(index), "op_name": op, "provider": f"{provider}ExecutionProvider"}
    return {"cat": "Node", "name": f"{name}_kernel_time", "dur": 7, "args": args}


def shaders(name, *durations):
    return [{"cat": "Api", "name": name, "dur": dur, "args": {}} for dur in durations]


def trace_text(runs, *later_events):
    """Return the trace of runs, each a list of nodes. A list among them is the next one's body."""
    events = []

    def add(nodes, ending):
        start = body_start = 10 * len(events)
        for entry in nodes:
            if isinstance(entry, list):
                add(entry, "SequentialExecutor::Execute")
            else:
                events.append(entry | {"ts": body_start})
                body_start = 10 * len(events)
        events.append({"cat": "Session", "name": ending, "ts": start, "dur": 99})

    for nodes in runs:
        add(nodes, "model_run")
    return json.dumps([*events, *later_events])


def fed_session(backend):
    with modelfmt.open(ONNX) as file:
        model = file.model
    session = engine.open_session(str(ONNX), model, Settings(backend=backend))
    session.feed(sample_inputs(model, input_shapes(model, {})[0]))
    return session


# With any build of onnxruntime.


def test_the_cpus_share_is_said_and_stored(tmp_path, monkeypatch):
    placement = Placement(["Selu", "Shape", "Selu"], 4, "llvmpipe")
    monkeypatch.setattr(EngineProcess, "placement", lambda _: placement)
    file = modelfmt.pack(ONNX, tmp_path / "m.bin").file
    outcome = bench(file, "--into", file, "--json", backend="cpu")
    assert "leaves 3 of 7 layers to the CPU: Selu and Shape" in outcome.stderr
    assert "software adapter, llvmpipe, so its times say nothing about a GPU" in outcome.stderr
    (profile,) = report(file, "--profiles")["profiles"]
    for facts in (outcome.json["results"][0], profile["context"]):
        assert (facts["cpu_layers"], facts["software_adapter"]) == (3, "llvmpipe")


def test_a_backend_that_runs_nothing_gets_no_time(monkeypatch):
    monkeypatch.setattr(EngineProcess, "placement", lambda _: Placement(["Relu"], 0))
    assert_one_line(bench(ONNX, backend="cpu"), 3, ONNX, "runs none of its layers")


def test_copies_and_branches_are_no_work_of_a_backend():
    session = fed_session("cpu")
    session.settings = Settings(backend="cuda")
    body = [node(0, "copy", "MemcpyToHost", "CUDA"), node(1, "selu", "Selu", "CPU")]
    session._trace = lambda runs: Trace(trace_text([[body * 2, node(0, "loop", "Loop", "CUDA")]]))
    assert session.placement() == Placement(["Selu"], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked")
@pytest.mark.parametrize(
    ("types", "expected"), [([4], "device 0"), ([4, 2], None), ([1], None), ([], None)]
)
def test_the_adapter_is_software_only_if_every_device_is(monkeypatch, types, expected):
    devices = [vulkan._DeviceProperties(type=t, name=b"device %d" % i) for i, t in enumerate(types)]
    monkeypatch.setattr(vulkan, "_devices", lambda: devices)
    assert vulkan.software_adapter() == expected


def test_a_layer_on_the_gpu_has_the_time_of_its_shaders_or_none():
    run = [
        node(0, "a&b", "Conv"),
        node(1, "Relu_1", "Relu"),  # has no name
        node(2, "Add_2", "Add"),  # has this name
        node(3, "Exp_3", "Exp"),  # cannot be told from the next
        node(4, "Exp_4", "Exp"),
        node(5, "copy", "MemcpyToHost"),
        node(6, "Selu_6", "Selu", "CPU"),
        [node(0, "inner", "Neg"), node(8, "Abs_8", "Abs")],
        node(7, "loop", "Loop", "CPU"),
        node(8, "Abs_8", "Abs"),  # cannot be told from the one in the loop
    ]
    text = trace_text(
        [run] * 3,
        *shaders("a&b&Conv&Transpose", 5000),
        *shaders("a&b&Conv&Im2Col", 900, 900, 10, 10, 20, 20),
        *shaders("a&b&Conv&MatMul", 900, 100, 200),
        *shaders("&Relu&Relu", 900, 2, 4),
        *shaders("Add_2&Add&Add", 900, 5, 5),
        *shaders("&Exp&Exp", *[1] * 6),
        *shaders("inner&Neg&Neg", 1, 1, 1),
        *shaders("&Abs&Abs", *[1] * 6),
    )
    log = parse_log(text, "trace")
    times = [layer.time_us for layer in log.profiles[0].layers]
    assert (times, log.warnings) == ([180, 3, 5, None, None, None, 7, None, None], [])


def test_shaders_that_cannot_be_shared_among_the_runs_give_no_times():
    def run(length):
        return [node(0, name, "Exp", output_type_shape=[{"float": [length]}]) for name in "ab"]

    calls = [*shaders("a&Exp&Exp", 1, 2, 3), *shaders("b&Exp&Exp", 1, 2, 3)]
    for text in [
        trace_text([run(4)] * 3),
        trace_text([run(4)] * 3, *calls)[:-9],
        trace_text([run(4), run(4)[:1], run(4)], *calls),
        trace_text([run(8), run(4), run(4)], *calls),
    ]:
        log = parse_log(text, "trace")
        assert [layer.time_us for layer in log.profiles[0].layers] == [None, None]
        assert "nodes on WebGPU have no times" in log.warnings[-1]


def test_a_gap_is_not_traced_to_layers_without_times():
    def profile_of(*providers):
        run = [node(index, f"n{index}", "Exp", name) for index, name in enumerate(providers)]
        return parse_log(trace_text([run] * 2), "trace").profiles[0]

    slow = replace(profile_of("CPU", "CPU"), total_us=999)
    assert "layers have no times" in compare(slow, profile_of("WebGpu", "WebGpu")).summary()[1]
    assert "outside the timed layers" in compare(slow, profile_of("CPU", "WebGpu")).summary()[1]


# With onnxruntime-webgpu.


@needs_webgpu
def test_webgpu_computes_what_the_cpu_does():
    on_cpu, on_gpu = map(fed_session, ("cpu", "webgpu"))
    on_cpu.call()
    on_gpu.call()
    np.testing.assert_allclose(on_gpu.outputs()[0], on_cpu.outputs()[0], atol=1e-4)


@needs_webgpu
def test_an_imported_trace_has_the_times_of_the_shaders(tmp_path):
    model, options = chain(tmp_path / "m", "Relu", "Exp"), onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = onnxruntime.InferenceSession(model, options, providers=["WebGpuExecutionProvider"])
    for _ in range(2):
        session.run(None, {"t0": np.ones(4, np.float32)})
    path = tmp_path / session.end_profiling()
    last_times = {event["name"]: event["dur"] for event in json.loads(path.read_text())}
    run, _ = imported(path)
    expected = [last_times.get(name) for name in ("&Relu&Relu", "&Exp&Exp")]
    assert [layer["time_us"] for layer in run["layers"]] == expected


@needs_webgpu
def test_a_model_that_webgpu_cannot_run_is_refused(tmp_path):
    doubles = chain(tmp_path / "m", "Relu", dtype=onnx.TensorProto.DOUBLE)
    assert_one_line(bench(doubles), 3, "the webgpu backend runs none of its layers")


@needs_webgpu
def test_a_layer_that_webgpu_lacks_is_named(tmp_path):
    outcome = bench(chain(tmp_path / "m", "Relu", "Selu", "Exp"), "--layers", "--json")
    assert "leaves 1 of 3 layers to the CPU: Selu" in outcome.stderr
    (result,) = outcome.json["results"]
    targets = {layer["op"]: layer["target"] for layer in result["layers"]}
    assert (targets["Relu"], targets["Selu"], result["cpu_layers"]) == ("WEBGPU", "CPU", 1)
    assert "gives no time for" in outcome.json["notes"][0]


@needs_webgpu
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has its drivers from Vulkan")
def test_without_an_adapter_nothing_is_timed(tmp_path, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path))
    assert_one_line(bench(ONNX), 3, "adapter")
