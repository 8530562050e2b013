"""`--infer` and `--shape`. The child's rules are tested in this process, where they are quick."""

import json
import subprocess
import sys

import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import modelfmt
from modelfmt.runtime.engines import mnn_shapes, onnx_shapes
from tests.http_server import Server
from tests.runtime.models import assert_one_line, mixer_mnn, mixer_onnx, noise, save_array
from tests.support import FIXTURES, modelfmt_cli, readmodel, report, shared
from tests.vendors.builders import mnn, onnx as builder, tflite
from tests.vendors.builders.onnx import FLOAT, info, node

DYNAMIC = ("batch", 3, "height", "width")


def save(folder, nodes, inputs, constants=None, *, output=None, functions=(), **saving):
    """`inputs` maps names to the shapes of floats, or is a finished list. The output is `y`."""
    if isinstance(inputs, dict):
        inputs = [info(name, FLOAT, shape) for name, shape in inputs.items()]
    built = builder.model(nodes, inputs, [info("y", FLOAT, output)], constants, opset=18)
    built.functions.extend(functions)
    built.opset_import.add(domain="mine", version=1)
    onnx.save(built, folder / "m.onnx", **saving)
    return folder / "m.onnx"


def flattening(folder, shape=("batch", 4, "width"), *, columns=5, **options):
    """A Reshape by a computed shape, and then a product with a matrix of 4 rows."""
    nodes = [
        node("Transpose", ["x"], ["turned"], perm=[0, 2, 1]),
        node("Shape", ["turned"], ["sizes"], end=2),
        node("ReduceProd", ["sizes"], ["rows"]),
        node("Concat", ["rows", "four"], ["target"], axis=0),
        node("Reshape", ["turned", "target"], ["flat"]),
        node("MatMul", ["flat", "w"], ["y"]),
    ]
    constants = {"four": [4], "w": noise(4, columns)}
    return save(folder, nodes, {"x": shape}, constants, **options)


def last_shape(path, **shapes):
    return onnx_shapes.infer(str(path), shapes)[-1].outputs[0].shape


# What the engines find


def test_every_shape_is_the_one_that_onnxruntime_gives_in_a_run():
    path, shape = shared("corpus/onnx/yunet_s_dynamic.onnx"), (2, 3, 96, 160)
    inferred = [step.outputs[0].shape for step in onnx_shapes.infer(str(path), {"input": shape})]
    model = onnx.load(path)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=n.output[0]) for n in model.graph.node)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert inferred == [array.shape for array in session.run(None, {"input": noise(*shape)})]


def test_onnxruntime_infers_its_own_operators(tmp_path):
    nodes = [node("FusedMatMul", ["x", "w"], ["y"], domain="com.microsoft", transB=1)]
    path = save(tmp_path, nodes, {"x": ["n", 4]}, {"w": noise(9, 4)})
    assert last_shape(path, x=(2, 4)) == (2, 9)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("NonZero", ["x"], ["y"])],
        [node("Unique", ["x"], ["y"])],
        [node("TopK", ["x", "k"], ["y", "indices"])],
        [node("Reshape", ["x", "k"], ["y"])],
        [node("RandomUniform", [], ["r"], shape=[4]), node("NonZero", ["r"], ["y"])],
        [node("Mystery", ["x"], ["y"], domain="mine")],
    ],
    ids=lambda nodes: nodes[0].op_type,
)
def test_a_shape_that_depends_on_the_data_stays_unknown(tmp_path, nodes):
    inputs = [info("x", FLOAT, ["n", 4]), info("k", TensorProto.INT64, [1])]
    shape = last_shape(save(tmp_path, nodes, inputs, output=[2, 4]), x=(1, 4), k=(1,))
    assert shape is None or -1 in shape


def test_the_stated_shapes_of_a_fixed_model_bridge_an_unknown_operator(tmp_path):
    path = save(tmp_path, [node("Mystery", ["x"], ["y"], domain="mine")], {"x": [4]}, output=[7])
    assert last_shape(path, x=(4,)) == (7,)


@pytest.mark.parametrize("open_length", [-1, -2])
def test_a_negative_length_in_a_file_is_unknown(tmp_path, open_length):
    nodes = [node("Mystery", ["x"], ["y"], domain="mine")]
    dynamic = save(tmp_path, nodes, {"x": [open_length]}, output=[7])
    assert last_shape(dynamic, x=(4,)) is None
    fixed = save(tmp_path, nodes, {"x": [4]}, output=[open_length, 3])
    (result,) = onnx_shapes.infer(str(fixed), {"x": (4,)})
    assert (result.problem, result.outputs[0].shape) == (None, (-1, 3))


def test_a_range_takes_arrays_of_one_element(tmp_path):
    nodes = [node("Shape", ["x"], ["length"]), node("Range", ["zero", "length", "two"], ["y"])]
    assert last_shape(save(tmp_path, nodes, {"x": ["n"]}, {"zero": 0, "two": 2}), x=(7,)) == (4,)


def branch(*nodes):
    return builder.graph(nodes, [], [info(nodes[-1].output[0], FLOAT, None)])


@pytest.mark.parametrize(
    ("condition", "repeats", "expected"),
    [("flag", 1, ((4,), 16)), ("flag", 2, (None, 16)), ("no", 2, ((8,), 0))],
)
def test_branches_count_if_they_agree_or_only_one_can_run(tmp_path, condition, repeats, expected):
    then = branch(node("Relu", ["x"], ["inner"]), node("Neg", ["inner"], ["a"]))
    otherwise = branch(node("Concat", ["x"] * repeats, ["b"], axis=0))
    choice = node("If", [condition], ["y"], then_branch=then, else_branch=otherwise)
    inputs = [info("x", FLOAT, [4]), info("flag", TensorProto.BOOL, [])]
    path = save(tmp_path, [choice], inputs, {"no": False})
    [step] = onnx_shapes.infer(str(path), {"x": (4,), "flag": ()})
    assert (step.outputs[0].shape, step.scratch) == expected


def test_a_loop_leaves_the_workspace_unknown(tmp_path):
    body = branch(node("Relu", ["x"], ["a"]))
    path = save(tmp_path, [node("Loop", ["turns", ""], ["y"], body=body)], {"x": [4]}, {"turns": 3})
    [step] = onnx_shapes.infer(str(path), {"x": (4,)})
    assert (step.outputs[0].shape, step.scratch) == (None, None)


def test_the_tensors_inside_a_function_are_workspace(tmp_path):
    join = node("Concat", ["a", "a"], ["twice"])
    join.attribute.add(name="axis", ref_attr_name="along", type=onnx.AttributeProto.INT)
    body, opsets = [join, node("Relu", ["twice"], ["b"])], [helper.make_opsetid("", 18)]
    function = helper.make_function("mine", "Twice", ["a"], ["b"], body, opsets, ["along"])
    call = node("Twice", ["x"], ["y"], domain="mine", along=1)
    found = report("--all", "--infer", save(tmp_path, [call], {"x": [1, 5]}, functions=[function]))
    assert (found["output"][0]["shape"], found["mem_usage"]["workspace"]) == ([1, 10], [40])


def test_mnn_gives_padded_formats_and_no_shape_that_depends_on_the_data(tmp_path):
    steps = mnn_shapes.infer(str(mixer_mnn(tmp_path / "m.mnn")), {"image": (2, 3, 8, 8)})
    assert steps[-1].outputs == [("FLOAT32", (2, 5, 8, 8), "FMT_NC4HW4")]
    inputs = [mnn.input_op(0, [2, 3], layout=mnn.NCHW), mnn.input_op(1, [2], mnn.INT32, mnn.NCHW)]
    reshape = mnn.op(73, [0, 1], [2], 55, {})
    (tmp_path / "open.mnn").write_bytes(mnn.net(["x", "target", "y"], [*inputs, reshape]))
    steps = mnn_shapes.infer(str(tmp_path / "open.mnn"), {"x": (2, 3), "target": (2,)})
    assert [step.outputs[0].shape for step in steps] == [(2, 3), (2,), None]


# readmodel


@pytest.mark.parametrize(
    ("name", "flag", "macs"),
    [
        ("onnx/ultraface_RFB-320.onnx", "--infer", 100_418_560),
        ("onnx/mobilenet_v2_0.35_128_5class.onnx", "--infer", 18_947_072),
        ("onnx/yunet_s_dynamic.onnx", "--shape=1,3,320,320", 86_056_000),
        ("onnx/mnist.onnx", "--infer", 786_560),
        ("onnx/onnx_test_qlinearconv.onnx", "--infer", 49),
        ("mnn/bench_MobileNetV2_224.mnn", "--infer", 300_775_552),
        ("mnn/mnist-8.mnn", "--infer", 786_560),
        ("mnn/ultraface_RFB-320.mnn", "--infer", 100_418_560),
        ("mnn/ultraface_slim-320-quant-ADMM.mnn", "--infer", 81_410_560),
    ],
)
def test_the_corpus_has_totals(name, flag, macs):
    found = report("--all", flag, shared(f"corpus/{name}"))
    assert (found["compute"]["macs"], found["mem_usage"]["total"] > 0) == (macs, True)


def test_shapes_memory_macs_and_layers_follow_from_a_shape(tmp_path):
    found = report("--all", "--layers", "--shape", "x=2,4,3", flattening(tmp_path))
    assert found["info"]["inferred_for"] == {"x": [2, 4, 3]}
    assert (found["input"][0]["shape"], found["input"][0]["stride"]) == ([2, 4, 3], [48, 12, 4])
    assert (found["output"][0]["shape"], found["compute"]["macs"]) == ([6, 5], 6 * 5 * 4)
    assert (found["mem_usage"]["inout"], found["mem_usage"]["workspace"]) == (216, [96 + 16 + 96])
    assert found["layers"][4]["shapes"] == [[6, 4]]


def test_a_named_dimension_has_one_length_in_all_inputs(tmp_path):
    inputs = dict.fromkeys("ab", ("batch", "length"))
    path = save(tmp_path, [node("Add", ["a", "b"], ["y"])], inputs)
    assert report("--shape", "a=2,7", path)["info"]["inferred_for"] == {"a": [2, 7], "b": [2, 7]}
    assert_one_line(readmodel("--shape", "2,7", path), 2, "needs a name", "--shape a=")
    refused = readmodel("--shape", "a=2,7", "--shape", "b=2,5", path)
    assert_one_line(refused, 2, "Add 'y' does not work with 'a' [2, 7] and 'b' [2, 5]")


@pytest.mark.parametrize(
    ("shape", "needed"),
    [(DYNAMIC, "image=1,3,HEIGHT,WIDTH"), (("frames", 3, 4, None), "image=FRAMES,3,4,?")],
)
def test_only_a_batch_has_a_default(tmp_path, shape, needed):
    outcome = readmodel("--all", "--infer", mixer_onnx(tmp_path / "m.onnx", shape))
    assert (outcome.code, outcome.json["mem_usage"]["total"]) == (0, None)
    assert f"--shape {needed}" in outcome.stderr


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ("photo=1,3,8,8", "no input is named 'photo'; there is 'image'"),
        ("1,3,8", "expected shape [-1, 3, -1, -1]"),
        ("image=1,4,8,8", "found [1, 4, 8, 8]"),
        ("1,3,999999,999999", "over the limit"),
        ("1,3,-1,8", "'1,3,-1,8' is not a shape"),
    ],
)
def test_a_wrong_shape_is_a_usage_error(tmp_path, shape, words):
    path = mixer_onnx(tmp_path / "m.onnx", DYNAMIC)
    assert_one_line(readmodel("--shape", shape, path), 2, words)
    for command in (["fit"], ["check"], ["pack", "-o", tmp_path / "out"]):
        assert_one_line(modelfmt_cli(*command, path, "--shape", shape), 2, words)
    assert not (tmp_path / "out").exists()


def test_a_shape_that_a_fixed_reshape_cannot_take_is_refused(tmp_path):
    path = save(tmp_path, [node("Reshape", ["x", "to"], ["y"])], {"x": ["n", 4]}, {"to": [1, 4]})
    assert_one_line(readmodel("--shape", "3,4", path), 2, "Reshape 'y' does not work")


def test_other_formats_are_unchanged_but_refuse_a_shape_that_they_cannot_honour(tmp_path):
    spec = {"input": [{"name": "x", "dtype": "INT8", "shape": [-1, 4]}]}
    (tmp_path / "m.json").write_text(json.dumps(spec))
    (tmp_path / "m.tflite").write_bytes(next(iter(tflite.samples().values())))
    for path in (tmp_path / "m.json", tmp_path / "m.tflite"):
        assert readmodel("--all", "--infer", path) == readmodel("--all", path)
    assert_one_line(readmodel("--shape", "2,4", tmp_path / "m.json"), 2, "only for ONNX and MNN")


def test_a_missing_engine_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("modelfmt.runtime.inference.find_spec", lambda _: None)
    assert_one_line(readmodel("--infer", mixer_mnn(tmp_path / "m.mnn")), 3, "the 'mnn' extra")


def test_without_the_flag_no_engine_is_imported():
    script = "import sys, readmodel.main as m; m.main(sys.argv[1:]); print(*sys.modules)"
    line = [sys.executable, "-c", script, "--all", FIXTURES / "colors.onnx"]
    assert not {"numpy", "modelfmt.runtime"} & {*subprocess.check_output(line, text=True).split()}


@pytest.mark.parametrize("compress", [None, True], ids=["vendor", "container"])
def test_a_url_is_inferred_without_fetching_its_weights(tmp_path, monkeypatch, compress):
    monkeypatch.setenv("no_proxy", "*")
    external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    path = flattening(tmp_path, columns=1 << 19, **external)  # 8 MiB, after the Reshape's constant
    if compress:
        modelfmt.pack(path, path := tmp_path / "m.bin", compress=True)
    with Server() as server:
        urls = {file: server.add(file.name, file.read_bytes()) for file in tmp_path.iterdir()}
        found = report("--output", "--shape", "2,4,3", urls[path])
        assert (found["output"][0]["shape"], server.body_bytes < 2 << 20) == ([6, 1 << 19], True)


# pack and the gates


def test_a_packed_model_has_its_figures_and_stays_dynamic(tmp_path):
    source, packed = flattening(tmp_path, output=["rows", 5]), tmp_path / "m.bin"
    assert modelfmt_cli("pack", source, "--shape", "2,4,3", "-o", packed).code == 0
    found, plain = report("--all", "--layers", packed), report("--all", source)
    assert (found["input"], found["output"]) == (plain["input"], plain["output"])
    assert (found["info"]["inferred_for"], found["compute"]["macs"]) == ({"x": [2, 4, 3]}, 120)
    assert found["layers"][-1]["shapes"] == [[6, 5]]

    ran = modelfmt_cli("run", packed, save_array(tmp_path / "x.npy", noise(3, 4, 7)))
    assert (ran.code, "[21, 5]" in ran.stdout) == (0, True)
    assert modelfmt_cli("diff", source, packed).code == 0
    modelfmt.edit(packed, spec={"input": plain["input"], "output": plain["output"]})

    assert "inferred for 'x' [2, 4, 3]" in modelfmt.fit(packed, memory="1MB").assumptions[-1]
    checked = modelfmt_cli("check", packed, "--max-memory", "1MB")
    assert (checked.code, "MACs are for 'x' [2, 4, 3]" in checked.stderr) == (0, True)
    assert modelfmt_cli("check", packed, "--max-memory", "1MB", "--shape", "99,4,999").code == 1
    assert report("--input", "--infer", packed)["input"][0]["shape"] == [2, 4, 3]


def test_the_outputs_of_a_fixed_model_are_stored_and_break_nothing(tmp_path):
    source, packed = flattening(tmp_path, (2, 4, 3), output=["rows", 5]), tmp_path / "m.bin"
    spec = json.dumps(report("--all", source))
    assert modelfmt_cli("pack", source, "--infer", "--spec", spec, "-o", packed).code == 0
    assert report("--output", packed)["output"][0]["shape"] == [6, 5]
    assert [modelfmt.diff(source, packed).ok, modelfmt.diff(packed, source).ok] == [True, True]


def test_an_output_without_a_shape_is_stored_with_the_dimensions_that_vary(tmp_path):
    source, packed = mixer_mnn(tmp_path / "m.mnn", batch=-1), tmp_path / "m.bin"
    assert modelfmt_cli("pack", source, "--infer", "-o", packed).code == 0
    assert report("--output", packed)["output"][0]["shape"] == [-1, 5, 16, 16]
    ran = modelfmt_cli("run", packed, save_array(tmp_path / "x.npy", noise(3, 3, 16, 16)))
    assert (ran.code, "[3, 5, 16, 16]" in ran.stdout) == (0, True)


def test_a_declared_figure_stays_unless_the_shape_outgrows_it(tmp_path):
    modelfmt.pack(flattening(tmp_path), tmp_path / "m", spec={"mem_usage": {"workspace": [5000]}})
    found = [report("--all", "--shape", shape, tmp_path / "m") for shape in ("1,4,1", "1,4,1000")]
    assert [each["mem_usage"]["workspace"] for each in found] == [[5000], [32016]]


def test_a_target_from_a_spec_does_not_stop_inference(tmp_path):
    source, spec = mixer_mnn(tmp_path / "m.mnn"), '{"info": {"target": "phone"}}'
    assert modelfmt_cli("pack", source, "--spec", spec, "--infer", "-o", tmp_path / "m").code == 0
    assert report("--operators", tmp_path / "m")["compute"]["macs"] == 5 * 3 * 16 * 16


def test_the_gates_say_which_flag_would_answer(tmp_path):
    fixed, dynamic = mixer_mnn(tmp_path / "m.mnn"), mixer_onnx(tmp_path / "m.onnx", DYNAMIC)
    assert "use --infer," in modelfmt.fit(fixed).problems[0]
    assert "use --infer --shape image=...," in modelfmt.fit(dynamic).problems[0]
    [failure] = modelfmt.check(fixed, policy={"max_macs": 4000}).files[0].failures
    assert failure.message.endswith("; use --infer")
    (tmp_path / "policy.json").write_text('{"max_macs": 4000, "max_memory": "1MB"}')
    assert modelfmt_cli("check", fixed, "--infer", "--policy", tmp_path / "policy.json").code == 0
    assert modelfmt_cli("fit", fixed, dynamic, "--memory", "1MB", "--shape", "1,3,16,16").code == 0


def test_no_gate_passes_on_a_shape_that_depends_on_the_data(tmp_path):
    nodes = [node("NonZero", ["x"], ["where"]), node("Cast", ["where"], ["y"], to=FLOAT)]
    path = save(tmp_path, nodes, {"x": [4]})
    outcome = modelfmt_cli("fit", path, "--infer", "--memory", "1GB")
    assert (outcome.code, "NonZero 'where' depend on the data" in outcome.stderr) == (1, True)
    assert "--infer" not in outcome.stdout


def test_a_report_for_one_shape_is_not_broken_by_its_own_model(tmp_path):
    path, saved, packed = flattening(tmp_path), tmp_path / "saved.json", tmp_path / "m.bin"
    assert readmodel(path, "--shape", "1,4,6", "--save_json", saved).code == 0
    assert modelfmt_cli("pack", path, "--shape", "2,4,6", "-o", packed).code == 0
    assert modelfmt.diff(saved, path).ok
    assert modelfmt.diff(saved, packed).ok
    assert not modelfmt.diff(saved, flattening(tmp_path, columns=6, output=["rows", 6])).ok
    fixed = flattening(tmp_path, (1, 4, 6))
    assert readmodel(fixed, "--infer", "--save_json", saved).code == 0
    assert "input" in {change.section for change in modelfmt.diff(packed, saved).breaking}


def test_a_model_that_mnn_cannot_load_is_named_as_such(tmp_path):
    (tmp_path / "m.mnn").write_bytes(mnn.samples()["fused"])
    outcome = modelfmt_cli("fit", tmp_path / "m.mnn", "--infer")
    assert (outcome.code, "it cannot load the model" in outcome.stderr) == (3, True)
