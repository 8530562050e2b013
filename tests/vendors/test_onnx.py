import json
import random

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization as ort_quantization

import modelfmt
from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_INLINE_SCALES
from modelfmt.model.dtypes import ONNX_DTYPES
from modelfmt.model.quant import Quant, scale_shape
from modelfmt.vendors.onnx import schema as onnx_schema
from modelfmt.wire import protobuf
from tests.http_server import Server
from tests.support import modelfmt_cli, readmodel, report, shared
from tests.vendors.builders import onnx as builder, openvino
from tests.vendors.builders.onnx import FLOAT, INT8, UINT8, info, node
from tests.vendors.unmarked import Reader, lookalikes

ONNX = Reader("onnx")
SAMPLES = builder.samples()


def session_of(built):
    return onnxruntime.InferenceSession(built.SerializeToString())


def dequantized(codes, quant):
    """The real values, by our description alone."""
    grid = scale_shape(quant, codes.shape)

    def spread(values):
        array = np.reshape(values, grid if len(values) > 1 else ())
        if quant.block_size and array.ndim:
            array = array.take(np.arange(codes.shape[quant.axis]) // quant.block_size, quant.axis)
        return array

    return (codes.astype(np.float64) - spread(quant.zero_point)) * spread(quant.scale)


def test_info_and_io():
    model = ONNX.model(builder.convnet("batch"))
    assert model.info == {
        "name": "net",
        "format": "onnx",
        "format_version": 10,
        "producer": "builder",
        "version": "1.2",
        "opsets": {"ai.onnx": 17, "com.microsoft": 1},
        "metadata": {"labels": "cat,dog"},
    }
    (x,) = model.inputs
    assert (x.name, x.dtype, x.shape) == ("x", "FLOAT32", (-1, 3, 8, 8))
    assert (x.stride, x.dim_names) == ((768, 256, 32, 4), ("batch", None, None, None))
    assert (model.mem_usage.inout, model.mem_usage.workspace) == (None, None)


def test_scalars_unknown_ranks_and_what_is_no_tensor():
    floats = helper.make_tensor_type_proto(FLOAT, [2])
    table = helper.make_map_type_proto(TensorProto.INT64, floats)
    inputs = [
        info("scalar", FLOAT, []),
        info("any", FLOAT, None),
        info("odd", FLOAT, [-1, None, 0]),
        helper.make_value_info("maps", helper.make_sequence_type_proto(table)),
        helper.make_value_info("maybe", helper.make_optional_type_proto(floats)),
    ]
    assert [(t.dtype, t.shape) for t in ONNX.model(builder.model([], inputs, [])).inputs] == [
        ("FLOAT32", ()),
        ("FLOAT32", None),
        ("FLOAT32", (-1, -1, 0)),
        ("SEQUENCE<MAP<INT64,FLOAT32>>", None),
        ("OPTIONAL<FLOAT32>", None),
    ]


def test_dtype_names_are_numpys():
    codes = (set(ONNX_DTYPES) & set(helper.get_all_tensor_dtypes())) - {TensorProto.STRING}
    for code in codes:
        assert ONNX_DTYPES[code] == helper.tensor_dtype_to_np_dtype(code).name.upper()


def test_an_initializer_is_no_input_and_an_input_may_be_an_output_twice():
    x, w = info("x", FLOAT, [2]), info("w", FLOAT, [1])
    model = ONNX.model(
        builder.model([], [x, w], [info("x", FLOAT, ["n"]), x], {"w": np.float32([1])})
    )
    assert [t.name for t in model.inputs] == ["x"]
    assert [(t.name, t.shape) for t in model.outputs] == [("x", (2,)), ("x#1", (2,))]


def test_memory_where_shapes_are_stored():
    built = onnx.shape_inference.infer_shapes(builder.convnet())
    memory = ONNX.model(built).mem_usage
    assert memory.weights == sum(len(tensor.raw_data) for tensor in built.graph.initializer)
    assert memory.kernel == built.ByteSize() - memory.weights
    assert (memory.inout, memory.workspace) == (4 * (192 + 6), (2 * 4 * 256,))
    assert memory.basis["workspace"] == "estimated"


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "float16", "int8", "int64"])
def test_a_weight_has_a_place_only_where_its_bytes_are_plain(dtype):
    array = np.arange(-3, 3).reshape(2, 3).astype(dtype)
    built = builder.holding(numpy_helper.from_array(array, "raw"), builder.typed("typed", array))
    data, weights = built.SerializeToString(), ONNX.weights(built)
    assert (weights["typed"].offset is not None) == (dtype in ("float32", "float64", "complex64"))
    for tensor, size, offset, _ in weights.values():
        assert (tensor.dtype, tensor.shape) == (dtype.upper(), (2, 3))
        assert offset is None or data[offset : offset + size] == array.tobytes()
    assert ONNX.model(built).mem_usage.weights == 2 * array.nbytes


def test_branches_keep_their_constants_apart():
    data = SAMPLES["branching"]
    held = [np.frombuffer(data, "f", 2, w.offset).tolist() for w in ONNX.weights(data).values()]
    assert sorted(held) == [[1, 2], [3, 4]]


def test_sparse_tensors_and_the_constants_of_functions_are_weights():
    built = builder.holding()
    values, places = builder.typed("sparse", np.float32([5])), builder.typed("", np.int64([7]))
    built.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [4, 4]))
    constant = node("Constant", [], ["k"], value=numpy_helper.from_array(np.int8([1, 2])))
    built.functions.append(helper.make_function("local", "F", [], ["k"], [constant], []))
    found = {name: (w.tensor.shape, w.offset is None) for name, w in ONNX.weights(built).items()}
    assert found == {"sparse": ((4, 4), True), "k": ((2,), False)}


def test_external_data_is_found_where_onnx_puts_it(tmp_path):
    built = builder.convnet()
    arrays = {tensor.name: tensor.raw_data for tensor in built.graph.initializer}
    path = tmp_path / "m.onnx"
    onnx.save(built, path, save_as_external_data=True, location="m.data", size_threshold=0)
    data = (tmp_path / "m.data").read_bytes()
    assert list(ONNX.program(path).data_files) == ["m.data"]
    assert {n: data[w.offset : w.offset + w.size] for n, w in ONNX.weights(path).items()} == arrays
    assert ONNX.model(path).mem_usage.kernel == path.stat().st_size
    (tmp_path / "m.data").write_bytes(data[:-1])
    with pytest.raises(DamagedFileError, match=r"m\.data: truncated"):
        modelfmt.open(path)


@pytest.mark.parametrize("location", ["d/a", "./d/a", "d//a", "d\\a", "e/../d/a"])
def test_a_data_files_name_is_normalised(location):
    program = ONNX.program(builder.holding(builder.external("w", np.ones(3), location=location)))
    assert list(program.data_files) == ["d/a"]
    assert program.submodels[0].weights[0][1:] == (24, 0, "d/a")


@pytest.mark.parametrize(
    "location", ["../a", "d/../../a", "/a", "..\\a", "C:\\a", "s3://b/a", ".."]
)
def test_a_data_file_outside_the_folder_is_refused(location):
    with pytest.raises(UnsupportedFileError, match="leaves the model's folder"):
        ONNX.program(builder.holding(builder.external("w", np.ones(3), location=location)))


@pytest.mark.parametrize(
    "place", [{"location": ""}, {"offset": -1}, {"offset": "9" * 5000}, {"length": 23}]
)
def test_a_senseless_place_is_damage(place):
    tensor = builder.external("w", np.ones(3), **{"location": "a", **place})
    with pytest.raises(DamagedFileError, match="ONNX file is damaged"):
        ONNX.program(builder.holding(tensor))


def test_external_scales_are_listed_if_they_are_there_and_else_named(tmp_path):
    path = tmp_path / "m.onnx"
    built = builder.dequantizing(np.int8([[1, 2]]), np.float32([0.5, 2]))
    onnx.save(built, path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert ONNX.model(path).quant_info["q"].scale == (0.5, 2)
    (tmp_path / "m.data").unlink()
    quant = ONNX.model(path).quant_info["q"]
    assert (quant.scale, quant.scale_from, quant.axis) == (None, "scale", 1)


def test_a_precompiled_graph_gives_its_target_and_its_file():
    attributes = {"embed_mode": 0, "ep_cache_context": "./npu.bin", "hardware_architecture": "v73"}
    context = node("EPContext", ["x"], ["y"], domain="com.microsoft", **attributes)
    program = ONNX.program(
        builder.model([context], [info("x", FLOAT, [1])], [info("y", FLOAT, [1])])
    )
    model = program.submodels[0].model
    assert (model.info["target"], list(program.data_files)) == ("v73", ["npu.bin"])
    assert (model.mem_usage.weights, model.mem_usage.workspace) == (None, None)


def test_a_context_says_how_it_was_built_without_the_builders_paths():
    stated = {"source": "QNN", "ep_sdk_version": "2.31", "embed_mode": 1, "notes": "for the demo"}
    model = ONNX.model(builder.context(onnx_model_filename="C:\\work\\net.onnx", **stated))
    keys = ("execution_provider", "sdk_version", "source_model", "notes")
    assert [model.info[key] for key in keys] == ["QNN", "2.31", "net.onnx", "for the demo"]
    assert model.build_options == {"embed_mode": 1}
    bare = ONNX.model(builder.context(notes='{"cache_dir": "/home/me"}'))
    assert ("notes" in bare.info, bare.build_options) == (False, None)


@pytest.mark.parametrize("padding", [0, 3 << 20], ids=["whole", "in pages"])
def test_messages_that_share_a_template_keep_their_own_names_and_bytes(tmp_path, padding):
    built = builder.repetitive(200)
    built.doc_string = " " * padding
    data = built.SerializeToString()
    (tmp_path / "m").write_bytes(data)
    [found] = ONNX.program(tmp_path / "m").submodels
    assert [
        (n.op, n.name or "", [v.name for v in n.inputs], [v.name for v in n.outputs])
        for n in found.graph().nodes
    ] == [(n.op_type, n.name, n.input, n.output) for n in built.graph.node]
    tensors = {tensor.name: tensor for tensor in built.graph.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for n in built.graph.node if n.op_type == "Constant"}
    assert {w.tensor.name: data[w.offset : w.offset + w.size] for w in found.weights} == {
        name: numpy_helper.to_array(tensor).tobytes() for name, tensor in tensors.items()
    }


def nearly_alike(rng, count):
    """A model whose messages differ in a byte or two, and whose names have many lengths."""
    names = ["x"]

    def new_name():
        names.append(f"{len(names)}{'_' * rng.choice([0, 0, 1, rng.randrange(140)])}")
        return names[-1]

    def tensor(name):
        array = np.full(rng.choice([(2, 3), (3, 2)]), rng.randrange(3), rng.choice("fi"))
        place = {"location": rng.choice("ab"), "offset": rng.randrange(10, 99)}
        raw, typed = numpy_helper.from_array(array, name), builder.typed(name, array)
        return rng.choice([raw, raw, typed, builder.external(name, array, **place)])

    weights, nodes, shapes = [tensor(new_name()) for _ in range(count // 4)], [], []
    for _ in range(count):
        inputs = rng.choices([*names[-3:], *names[-3:], ""], k=rng.randrange(3))
        op, fields = rng.choice(["Add", "Mul", "Constant"]), {"value": tensor("")}
        if op != "Constant":
            settings = {"i": rng.randrange(2), "f": rng.choice([0.5, 2.0]), "s": rng.choice("ab")}
            fields = dict(rng.sample(sorted(settings.items()), rng.randrange(2)))
            shapes.append(info("", rng.choice([FLOAT, INT8]), [rng.randrange(3)]))
        outputs = [new_name() for _ in range(1 if op == "Constant" else rng.randint(1, 2))]
        name, doc_string = rng.choice([None, "n", names[-1]]), rng.choice([None, None, "a", "b"])
        nodes.append(node(op, inputs, outputs, name, doc_string, **fields))
        if op != "Constant":
            shapes[-1].name = outputs[0]
    constants = {each.name: each for each in weights}
    return builder.model(nodes, [info("x", FLOAT, [1])], [], constants, value_info=shapes)


@pytest.mark.parametrize("padding", [0, 3 << 20], ids=["whole", "in pages"])
def test_messages_that_are_nearly_alike_are_never_confused(tmp_path, padding):
    built = nearly_alike(random.Random(padding), 4000)
    built.doc_string = " " * padding
    (tmp_path / "m").write_bytes(data := built.SerializeToString())
    [found] = ONNX.program(tmp_path / "m").submodels
    graph, tensors = found.graph(), {tensor.name: tensor for tensor in built.graph.initializer}
    for ours, theirs in zip(graph.nodes, built.graph.node, strict=True):
        sides = [[v.name if v else "" for v in side] for side in (ours.inputs, ours.outputs)]
        assert [ours.op, ours.name or ""] == [theirs.op_type, theirs.name]
        assert sides == [theirs.input, theirs.output]
        if theirs.op_type == "Constant":
            tensors[theirs.output[0]] = theirs.attribute[0].t
        else:
            stated = {name: (a.i, a.f, a.s.encode()) for name, a in ours.attributes.items()}
            assert stated == {a.name: (a.i, a.f, a.s) for a in theirs.attribute}
    values = {value.name: (value.dtype, value.shape) for value in graph.values}
    for declared in built.graph.value_info:
        type_ = declared.type.tensor_type
        shape = tuple(dimension.dim_value for dimension in type_.shape.dim)
        assert values[declared.name] == (ONNX_DTYPES[type_.elem_type], shape)
    assert len(found.weights) == len(tensors)
    for tensor, size, offset, file in found.weights:
        stored = tensors[tensor.name]
        assert (tensor.dtype, list(tensor.shape)) == (ONNX_DTYPES[stored.data_type], stored.dims)
        if place := {entry.key: entry.value for entry in stored.external_data}:
            assert (file, str(offset)) == (place["location"], place["offset"])
        elif not stored.int32_data:
            assert data[offset : offset + size] == numpy_helper.to_array(stored).tobytes()


@pytest.mark.parametrize("store", [numpy_helper.from_array, lambda a, name: builder.typed(name, a)])
@pytest.mark.parametrize("scale_type", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("code_type", [np.int8, np.uint16, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("grid", "attributes"),
    [((), {}), ((3,), {"axis": 0}), ((5,), {"axis": -1}), ((3, 3), {"block_size": 2})],
)
def test_qdq_agrees_with_onnxs_evaluator(store, scale_type, code_type, grid, attributes):
    rng = np.random.default_rng(0)
    lowest = -8 if ml_dtypes.iinfo(code_type).min else 0
    codes, zeros = (rng.integers(lowest, 8, shape).astype(code_type) for shape in ((3, 5), grid))
    scales = (rng.integers(1, 9, grid) / 8).astype(scale_type)
    built = builder.dequantizing(codes, scales, zeros, store=store, **attributes)
    quant = ONNX.model(built).quant_info["q"]
    assert quant.dtype == np.dtype(code_type).name.upper()
    (expected,) = ReferenceEvaluator(built).run(None, {})
    np.testing.assert_array_equal(dequantized(codes, quant), expected.astype(np.float64))


def test_floats_of_one_byte_are_codes():
    codes, zero = (np.array(x, ml_dtypes.float8_e4m3fn) for x in ([1, 2], 0))
    quants = ONNX.model(builder.dequantizing(codes, np.float32(2), zero)).quant_info
    assert quants == {"q": Quant(dtype="FLOAT8_E4M3FN", scale=[2], zero_point=[0])}


def test_quantized_io_is_seen_through_operators_that_only_move_it():
    model = ONNX.model(SAMPLES["quantized_io"])
    assert model.inputs[0].quant == Quant(dtype="INT8", scale=[0.5], zero_point=[-3])
    assert model.outputs[0].quant == Quant(dtype="UINT8", scale=[0.25], zero_point=[0])
    assert set(model.quant_info) == {"x", "turned", "codes", "y"}


def test_scales_are_followed_through_copies():
    nodes = [
        node("Constant", [], ["shared"], value_floats=[0.5, 2.0]),
        node("Identity", ["shared"], ["scale"]),
        node("Cast", ["wide"], ["zero"], to=INT8),
        node("QuantizeLinear", ["x", "scale", "zero"], ["y"], axis=0),
    ]
    io = [info("x", FLOAT, [2])], [helper.make_empty_tensor_value_info("y")]
    quants = ONNX.model(builder.model(nodes, *io, {"wide": np.int64([1, -1])})).quant_info
    assert quants == {"y": Quant(dtype="INT8", scale=[0.5, 2], zero_point=[1, -1], axis=0)}


def test_scales_that_are_inputs_are_named():
    inputs = [info("x", UINT8, [2, 3]), info("s", FLOAT, [3]), info("z", UINT8, [3])]
    nodes = [node("DequantizeLinear", ["x", "s", "z"], ["y"])]
    quants = ONNX.model(builder.model(nodes, inputs, [info("y", FLOAT, [2, 3])])).quant_info
    assert quants == {"x": Quant(dtype="UINT8", axis=1, scale_from="s", zero_point_from="z")}


@pytest.mark.parametrize("count", [MAX_INLINE_SCALES, MAX_INLINE_SCALES + 1])
def test_too_many_scales_are_named(count):
    built = builder.dequantizing(np.ones((1, count), np.int8), np.ones(count, np.float32))
    quant = ONNX.model(built).quant_info["q"]
    assert (quant.scale is None) == (quant.scale_from == "scale") == (count > MAX_INLINE_SCALES)


def test_scales_that_many_nodes_share_are_not_listed_without_end():
    nodes = [node("DequantizeLinear", [f"q{i}", "s"], [f"y{i}"]) for i in range(2000)]
    quants = ONNX.model(builder.model(nodes, [], [], {"s": np.ones(50_000, np.float32)})).quant_info
    assert sum(len(quant.scale or ()) for quant in quants.values()) < 500_000
    assert all(quant.scale or quant.scale_from == "s" for quant in quants.values())


@pytest.mark.parametrize("zero_points", [True, False])
def test_matmul_nbits_agrees_with_onnxruntime(zero_points):
    built = builder.packed_matmul(zero_points=zero_points)
    quant = ONNX.model(built).quant_info["w"]
    assert (quant.dtype, quant.scheme) == ("UINT4", "MatMulNBits")
    assert quant.parameters == {"bits": 4, "K": 48, "N": 2, "block_size": 16}
    packed = numpy_helper.to_array(built.graph.initializer[0])
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(6, 16).astype(int)
    real = (codes - np.c_[list(quant.zero_point)]) * np.c_[list(quant.scale)]
    (expected,) = session_of(built).run(None, {"x": np.eye(48, dtype=np.float32)})
    np.testing.assert_allclose(real.reshape(2, 48).T, expected, atol=1e-5)


class Calibration(ort_quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = [{"x": np.random.default_rng(2).normal(size=(1, 3, 8, 8)).astype("f")}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("style", ["QDQ", "QOperator", "dynamic"])
def test_weights_from_onnxruntimes_quantizer_come_back(tmp_path, style, per_channel):
    built, source, path = builder.convnet(), tmp_path / "f.onnx", tmp_path / "q.onnx"
    onnx.save(built, source)
    if style == "dynamic":
        ort_quantization.quantize_dynamic(source, path, per_channel=per_channel)
    else:
        format_ = ort_quantization.QuantFormat[style]
        ort_quantization.quantize_static(
            source, path, Calibration(), format_, per_channel=per_channel
        )
    model = ONNX.model(path)
    stored = {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    for tensor in built.graph.initializer:
        if (style, tensor.name) != ("dynamic", "b"):
            name = f"{tensor.name}_quantized"
            quant = model.quant_info[name]
            error = dequantized(stored[name], quant) - numpy_helper.to_array(tensor)
            assert np.abs(error).max() <= max(quant.scale) * 0.51
    assert model.inputs[0].quant is model.outputs[0].quant is None
    assert all("INT" in quant.dtype for quant in model.quant_info.values())
    if style == "dynamic":
        assert model.quant_info["x_quantized"].scale_from == "x_scale"


def test_operand_roles_are_those_of_onnxruntimes_schemas():
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    checked = set()
    for schema in get_all_operator_schema():
        names = [operand.name for operand in schema.inputs]
        if schema.domain not in ("", "com.microsoft") or not schema.name.startswith("QLinear"):
            continue
        if schema.name == "QLinearConcat":
            names[2:] = ["A", "A_scale", "A_zero_point", "B", "B_scale", "B_zero_point"]
        scales = [name for name in names if name.endswith("_scale")]
        nodes = [node(schema.name, names, ["result"], domain=schema.domain)]
        quants = ONNX.model(builder.model(nodes, [], [])).quant_info
        assert sorted(quant.scale_from for quant in quants.values()) == sorted(scales)
        for name, quant in quants.items():
            stem = quant.scale_from.removesuffix("_scale").lower()
            assert quant.zero_point_from.lower() == f"{stem}_zero_point"
            assert name.lower() == stem or name == "result"
        checked.add(schema.name)
    assert len(checked) >= 12


def test_graphs_may_not_nest_without_end():
    def delimited(key, data):
        size = len(data)
        return bytes([key, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + data

    graph = b""
    for _ in range(3000):
        graph = delimited(0x0A, b"\x22\x02If" + delimited(0x2A, delimited(0x32, graph)))
    with pytest.raises(UnsupportedFileError, match="nest deeper"):
        ONNX.program(b"\x08\x02" + delimited(0x3A, graph))


def test_bytes_that_do_not_fit_their_shape_are_damage():
    tensor = TensorProto(name="w", data_type=FLOAT, dims=[1 << 40], raw_data=bytes(4))
    with pytest.raises(DamagedFileError, match="'w' has 4 bytes"):
        ONNX.program(builder.holding(tensor))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_cut_file_is_known_and_reported_as_truncated(name):
    data = SAMPLES[name]
    graph = onnx.load_from_string(data).graph.SerializeToString()
    start = data.index(graph)
    for size in range(start, start + len(graph) + 1):
        assert ONNX.matches(data[:size])
        with pytest.raises(DamagedFileError, match="ONNX file is truncated"):
            ONNX.program(data[:size])


def test_a_file_is_known_without_a_producer_or_without_nodes():
    for built in (builder.convnet(), builder.model([], [info("x", FLOAT, [1])], [])):
        built.ClearField("producer_name")
        assert ONNX.matches(built.SerializeToString())


def test_other_files_are_not_taken_for_onnx():
    assert not any(ONNX.matches(data) for data in lookalikes(b"\x08", b"\x08\x07"))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_mutated_file_is_read_or_refused(name):
    assert 0 < ONNX.refused_share(SAMPLES[name]) < 1


def test_the_corpus_agrees_with_onnx_and_onnxruntime():
    expected = json.loads(shared("corpus/expected.json").read_text())
    for name in (name for name in expected if name.startswith("onnx/")):
        path = shared(f"corpus/{name}")
        model, weights, data = ONNX.model(path), ONNX.weights(path), path.read_bytes()
        for side, tensors in (("input", model.inputs), ("output", model.outputs)):
            found = [{"name": t.name, "shape": list(t.shape), "dtype": t.dtype} for t in tensors]
            assert found == expected[name][side]
        for tensor in onnx.load(path).graph.initializer:
            array, weight = numpy_helper.to_array(tensor), weights[tensor.name]
            assert weight.tensor.shape == array.shape
            if not tensor.int64_data:
                assert data[weight.offset : weight.offset + weight.size] == array.tobytes()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_is_found_by_content_and_its_report_passes_the_schema(tmp_path, name):
    (tmp_path / "m").write_bytes(SAMPLES[name])
    assert report(tmp_path / "m", "--all", "--weights")["info"]["format"] == "onnx"


def _apart(name="k"):
    return builder.external(name, np.float32([1, 2]), location="k.bin", offset=8)


def _sparse_apart():
    return helper.make_sparse_tensor(_apart(), numpy_helper.from_array(np.int64([0, 3])), [4])


def _graph_apart():
    return builder.graph([], [], [info("k", FLOAT, [2])], {"k": _apart()})


def _context_apart(name="k.bin"):
    return node("EPContext", [], ["c"], domain="com.microsoft", embed_mode=0, ep_cache_context=name)


ATTRIBUTES_APART = {
    "tensor": _apart(),
    "tensors": [_apart()],
    "sparse": _sparse_apart(),
    "sparses": [_sparse_apart()],
    "graph": _graph_apart(),
    "graphs": [_graph_apart()],
}


def _assert_travels_with_its_file(built, folder, needed=16):
    path, data = folder / "m.onnx", folder / "k.bin"
    path.write_bytes(built.SerializeToString())
    data.write_bytes(bytes(needed))
    assert modelfmt.pack(path, folder / "packed").files == ("m.onnx", "k.bin")
    assert modelfmt.verify(path).ok
    data.write_bytes(bytes(needed - 1))
    assert "truncated" in modelfmt.verify(path).problems[0]


@pytest.mark.parametrize("value", ATTRIBUTES_APART.values(), ids=ATTRIBUTES_APART)
@pytest.mark.parametrize("place", ["node", "function", "default", "initialization", "algorithm"])
def test_a_data_file_is_found_wherever_an_attribute_can_stand(tmp_path, place, value):
    built, holder = builder.holding(), node("Custom", [], ["out"], domain="other", setting=value)
    if place == "node":
        built.graph.node.append(holder)
    elif place == "function":
        built.functions.add(name="F", node=[holder])
    elif place == "default":
        built.functions.add(name="F", attribute_proto=holder.attribute)
    else:
        built.training_info.add(**{place: builder.graph([holder], [], [])})
    _assert_travels_with_its_file(built, tmp_path)


def test_a_compiled_program_is_found_in_a_function_and_may_not_be_empty(tmp_path):
    built = builder.holding()
    built.functions.add(name="F", node=[_context_apart()])
    _assert_travels_with_its_file(built, tmp_path, needed=1)


def test_openvinos_weights_travel_with_the_graph_that_a_context_names():
    built = builder.model([_context_apart("ir/net.xml")], [], [])
    assert list(ONNX.program(built).data_files) == ["ir/net.xml", "ir/net.bin"]


@pytest.mark.parametrize(
    ("xml", "needs_weights"),
    [(openvino.relu().xml(), False), (openvino.classifier().xml(), True), ("<net", True)],
    ids=["no constants", "constants", "unreadable"],
)
def test_only_an_ir_without_constants_may_lack_its_weights(tmp_path, xml, needs_weights):
    onnx.save(builder.model([_context_apart("net.xml")], [], []), path := tmp_path / "m.onnx")
    (tmp_path / "net.xml").write_text(xml)
    outcome = modelfmt_cli("verify", path)
    assert (outcome.code != 0, "net.bin" in outcome.stderr) == (needs_weights, needs_weights)
    (tmp_path / "net.bin").write_bytes(bytes(100))
    assert modelfmt.pack(path, tmp_path / "packed").files == ("m.onnx", "net.xml", "net.bin")


def test_a_data_file_reaches_at_least_to_a_tensor_of_unknown_size(tmp_path):
    tensor = _apart()
    tensor.data_type = 99
    _assert_travels_with_its_file(builder.holding(tensor), tmp_path, needed=8)


def test_what_only_training_loads_is_not_counted_as_weights():
    built = builder.holding()
    built.training_info.add(algorithm=_graph_apart())
    assert (ONNX.weights(built), ONNX.model(built).mem_usage.weights) == ({}, 0)


def test_a_function_whose_default_lies_apart_is_extracted_whole(tmp_path):
    constant = node("Constant", [], ["k"])
    constant.attribute.add(name="value", ref_attr_name="k", type=onnx.AttributeProto.TENSOR)
    body, opsets = [constant, node("Add", ["x", "k"], ["y"])], [helper.make_opsetid("", 21)]
    default = helper.make_attribute("k", _apart())
    io = [info("x", FLOAT, [2])], [info("y", FLOAT, [2])]
    built = builder.model([node("F", ["x"], ["y"], domain="f")], *io)
    built.opset_import.add(domain="f", version=1)
    built.functions.append(
        helper.make_function("f", "F", ["x"], ["y"], body, opsets, [], [default])
    )
    (tmp_path / "m.onnx").write_bytes(built.SerializeToString())
    (tmp_path / "k.bin").write_bytes(np.float32([0, 0, 1, 2]).tobytes())
    modelfmt.pack(tmp_path / "m.onnx", tmp_path / "packed")
    modelfmt.extract(tmp_path / "packed", tmp_path / "out")
    session = onnxruntime.InferenceSession(tmp_path / "out/m.onnx")
    assert session.run(None, {"x": np.float32([10, 20])})[0].tolist() == [11, 22]


@pytest.mark.parametrize(
    "literal",
    [
        {"value_int": 3},
        {"value_ints": [4, 300, -1]},
        {"value_float": 0.5},
        {"value_floats": [0.5, 2.0]},
        {"value_string": "a"},
        {"value_strings": ["a", "bc"]},
    ],
    ids=str,
)
def test_a_literal_constant_takes_no_workspace_and_has_the_shape_that_onnx_infers(literal):
    constant = node("Constant", [], ["k"], **literal)
    inner = builder.model([constant, node("Shape", ["k"], ["y"])], [], [info("y", 7, [1])])
    assert ONNX.model(inner).mem_usage.workspace == (0,)
    bare = builder.model([constant], [], [helper.make_empty_tensor_value_info("k")])
    inferred = onnx.shape_inference.infer_shapes(bare).graph.output[0].type.tensor_type
    [output] = ONNX.model(bare).outputs
    assert output.dtype == ONNX_DTYPES[inferred.elem_type]
    assert list(output.shape) == [dimension.dim_value for dimension in inferred.shape.dim]


def _annotated(scale, **parameters):
    io = [info("x", UINT8, [2])], [info("y", UINT8, [2])]
    built = builder.model([node("Identity", ["x"], ["y"])], *io, {"s": scale, "z": np.uint8(3)})
    annotation = built.graph.quantization_annotation.add(tensor_name="x")
    for key, value in {"SCALE_TENSOR": "s", "ZERO_POINT_TENSOR": "z", **parameters}.items():
        annotation.quant_parameter_tensor_names.add(key=key, value=value)
    return built


def test_an_annotation_gives_quantization_but_no_axis():
    model = ONNX.model(_annotated(np.float32(0.5)))
    assert model.inputs[0].quant == Quant(dtype="UINT8", scale=[0.5], zero_point=[3])
    assert model.quant_info["x"] == model.quant_info["y"]
    several = ONNX.model(_annotated(np.float32([0.5, 2]))).quant_info["x"]
    assert (several.scale, several.axis, several.scale_from) == (None, None, "s")


def _read_with_scales(first, second):
    nodes = [node("DequantizeLinear", ["q", name], [f"by_{name}"]) for name in "ab"]
    constants = {"a": np.float32(first), "b": np.float32(second)}
    return builder.model(nodes, [info("q", INT8, [2])], [], constants)


def _defined_twice():
    built = builder.holding(_apart())
    built.graph.initializer.append(numpy_helper.from_array(np.float32([1]), "k"))
    return built


REPAIRED = {
    "axis": builder.dequantizing(np.int8([1, 2]), np.float32([1, 2]), axis=1),
    "not finite": builder.dequantizing(np.int8([1, 2]), np.float32("nan")),
    "zero points": builder.dequantizing(
        np.int8([[1, 2]]), np.float32([1, 2]), np.int8([1, 2, 3]), axis=1
    ),
    "several ways": _read_with_scales(1, 2),
    "missing tensor": _annotated(np.float32(0.5), ZERO_POINT_TENSOR="gone"),
    "more than once": _defined_twice(),
    "below -1": builder.model([], [info(name, FLOAT, [-2]) for name in "abcdefgh"], []),
    "backslashes": builder.holding(builder.external("k", np.float32([1]), location="a\\b")),
}


@pytest.mark.parametrize("words", REPAIRED)
def test_each_kind_of_repair_gives_one_warning(words):
    [warning] = ONNX.program(REPAIRED[words]).warnings
    assert words in warning


def test_sound_files_give_no_warning():
    sound = [*SAMPLES.values(), _read_with_scales(2, 2)]
    assert [warning for built in sound for warning in ONNX.program(built).warnings] == []


def test_the_file_of_a_definition_that_is_replaced_is_still_needed():
    assert ONNX.program(_defined_twice()).data_files == {"k.bin": 16}


def test_declared_fields_are_those_of_onnx_proto():
    inner = {
        "Dimension": onnx.TensorShapeProto.Dimension,
        "TensorType": onnx.TypeProto.Tensor,
        "ContainerType": onnx.TypeProto.Sequence,
        "MapType": onnx.TypeProto.Map,
        "ConstantAttribute": onnx.AttributeProto,
        "TensorAnnotation": onnx.TensorAnnotation,
    }
    checked = 0
    for name, declared in vars(onnx_schema).items():
        if isinstance(declared, type) and issubclass(declared, protobuf.Message):
            upstream = (inner.get(name) or getattr(onnx, f"{name}Proto")).DESCRIPTOR.fields_by_name
            for key, field in vars(declared).items():
                if isinstance(field, protobuf.Field):
                    key = key.removesuffix("_stored").removeprefix("constant_")
                    assert field.key >> 3 == upstream[key].number
                    checked += 1
    assert checked > 70


def _quantizing(*nodes, **constants):
    quantize = node("QuantizeLinear", ["x", "scale", "zero"], ["y"])
    io = [info("x", FLOAT, [1])], [info("y", INT8, [1])]
    return builder.model([*nodes, quantize], *io, constants)


def test_a_literal_scale_with_too_many_bytes_is_not_listed():
    literal = node("Constant", [], ["scale"], value_floats=[0.5, 0.25])
    data = _quantizing(literal, zero=np.int8(0)).SerializeToString()
    # The list becomes a `value_float` whose one packed field holds two floats.
    half, quarter = np.float32(0.5).tobytes(), np.float32(0.25).tobytes()
    stored = b"\x0a\x0cvalue_floats\x3d" + half + b"\x3d" + quarter
    damaged = b"\x0a\x0bvalue_float\x12\x88\x00" + half + quarter
    assert data.count(stored) == 1
    quant = ONNX.model(data.replace(stored, damaged)).quant_info["y"]
    assert (quant.scale, quant.scale_from) == (None, "scale")


@pytest.mark.parametrize(("stored", "listed"), [(100, (100,)), (200, None)])
def test_a_zero_point_that_a_cast_wraps_is_not_listed(stored, listed):
    cast = node("Cast", ["wide"], ["zero"], to=INT8)
    built = _quantizing(cast, scale=np.float32(1), wide=np.int32(stored))
    [zero] = session_of(built).run(None, {"x": np.zeros(1, np.float32)})[0]
    assert (zero == stored) == bool(listed)
    assert ONNX.model(built).quant_info["y"].zero_point == listed


def test_every_view_gives_the_size_of_the_model_with_its_data_file(tmp_path):
    built = builder.holding(numpy_helper.from_array(np.zeros(1 << 18, np.float32), "w"))
    onnx.save(built, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert "1.0 MiB" in readmodel("--pretty", tmp_path).stdout
    with Server() as server:
        url = server.add("m.onnx", path.read_bytes())
        server.add("m.data", (tmp_path / "m.data").read_bytes())
        for location in (path, url):
            title = readmodel("--pretty", location).stdout.partition("1 model")[0]
            assert "1.0 MiB" in title
