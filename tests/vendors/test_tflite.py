import ast
import json
import random
import re
import subprocess
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import BuiltinOperator

import modelfmt
from modelfmt import Quant
from modelfmt.loading.detection import open_store
from tests.support import FIXTURES, command_line, modelfmt_cli, shared
from tests.vendors.builders import tflite as built
from tests.vendors.builders.flat import scalar
from tests.vendors.builders.tflite import model, operator, quant, subgraph, tensor
from tests.vendors.micro_models import Net, decoding, resource_variable
from tests.vendors.reading import program
from tests.vendors.test_mutation import mutated


@pytest.mark.parametrize(
    "name", [None, "vww_96_int8", "resnet8_cifar_float", "mobilenet_v1_0.25_128_quant"]
)
def test_every_tensor_agrees_with_litert(name):
    path = shared(f"corpus/tflite/{name}.tflite") if name else FIXTURES / "colors.tflite"
    interpreter, file = Interpreter(model_path=str(path)), modelfmt.open(path)
    expected = {}
    for details in interpreter.get_tensor_details():
        parameters = details["quantization_parameters"]
        if len(scales := parameters["scales"]):
            axis = parameters["quantized_dimension"] if len(scales) > 1 else None
            dtype = np.dtype(details["dtype"]).name
            zero_point = parameters["zero_points"]
            expected[details["name"]] = Quant(
                dtype=dtype, scale=scales, zero_point=zero_point, axis=axis
            )
        if details["name"] in file.weights():
            array = interpreter.get_tensor(details["index"])
            np.testing.assert_array_equal(file.weights()[details["name"]], array, strict=True)
    assert file.model.quant_info == expected
    memory = file.model.mem_usage
    assert memory.weights == sum(array.nbytes for array in file.weights().values()) > 0
    assert memory.kernel + memory.weights == path.stat().st_size


def test_signatures_agree_with_litert():
    path = shared("corpus/tflite/multi_signature_model.tflite")
    signatures = Interpreter(model_path=str(path)).get_signature_list()
    assert {
        name: {"inputs": sorted(t.alias for t in m.inputs), "outputs": [t.alias for t in m.outputs]}
        for name, m in modelfmt.open(path).models.items()
    } == signatures


SEPARATE_IO = ["--cop-format", "COP2", "--separate-io-regions"]


@pytest.mark.parametrize(
    ("target", "more"),
    [
        ("ethos-u55-64", []),
        ("ethos-u65-512", []),
        ("ethos-u85-1024", []),
        ("ethos-u65-256", ["--cop-format", "COP2"]),
        ("ethos-u55-128", SEPARATE_IO),
        ("ethos-u85-256", SEPARATE_IO),
    ],
)
def test_target_and_memory_agree_with_vela(tmp_path, target, more):
    options = ["--accelerator-config", target, "--output-dir", tmp_path, *more]
    line = command_line("vela", FIXTURES / "colors.tflite", *options)
    summary = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    used = sum(map(float, re.findall(r"Total .* used +([\d.]+) KiB", summary)))
    found = modelfmt.open(tmp_path / "colors_vela.tflite").model
    memory, inout = found.mem_usage, 32 * 32 * 3 + 6 if more == SEPARATE_IO else 0
    assert (found.info["target"], memory.inout) == (target, inout)
    assert found.build_options == {
        "accelerator_config": target,
        "cop_format": "COP2" if more else "COP1",
        "separate_io_regions": more == SEPARATE_IO,
    }
    assert (memory.weights + sum(memory.workspace)) / 1024 == pytest.approx(used, abs=0.02)


def test_with_separate_io_what_passes_to_the_cpu_is_outside_the_arena():
    memory = modelfmt.open(built.with_separate_io()).model.mem_usage
    assert (memory.inout, memory.workspace) == (4, (100, 30))
    assert memory.basis["workspace"] == "estimated"


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("person_detect_vela", "ethos-u55-256"),
        ("mobilenet_v1_0.25_128_quant_edgetpu", "edgetpu"),
        ("qualcomm_sm8650_precompiled", "SM8650"),
        ("vww_96_int8", None),
    ],
)
def test_real_targets(name, target):
    assert modelfmt.open(shared(f"corpus/tflite/{name}.tflite")).model.info.get("target") == target


def test_scratch_tensors_of_one_offset_and_size_count_once():
    found = modelfmt.open(built.for_ethos_u()).model
    memory = found.mem_usage
    assert found.info["target"] == "ethos-u65-512"
    assert (memory.kernel, memory.weights, memory.inout, memory.workspace) == (12, 40, 0, (100,))


@pytest.mark.parametrize("data", [built.for_qualcomm(), built.compiled("edgetpu-custom-op")])
def test_an_opaque_program_shows_neither_weights_nor_workspace(data):
    memory = modelfmt.open(data).model.mem_usage
    assert (memory.weights, memory.workspace, memory.total) == (None, None, None)
    assert memory.at_least == len(data) + 4


def test_an_edge_tpu_file_states_its_parameters_and_scratch():
    path = shared("corpus/tflite/mobilenet_v1_0.25_128_quant_edgetpu.tflite")
    found = modelfmt.open(path).model
    memory = found.mem_usage
    assert (memory.weights, memory.workspace) == (566_912, (0,))
    assert memory.total == path.stat().st_size + 128 * 128 * 3 + 1001
    assert (memory.basis["weights"], memory.basis["workspace"]) == ("declared", "declared")
    assert (found.info["producer"], found.info.get("version")) == ("Edge TPU Compiler", None)


def test_an_edge_tpu_package_counts_all_its_executables():
    found = modelfmt.open(data := built.for_edge_tpu()).model
    memory = found.mem_usage
    assert (memory.kernel, memory.weights, memory.workspace) == (len(data) - 71, 71, (320,))
    stated = {"version": "cl/123", "edgetpu_chip": "beagle", "edgetpu_caches_parameters": True}
    assert stated.items() <= found.info.items()
    assert found.build_options == {"min_runtime_version": 14}


def test_a_partly_mapped_edge_tpu_file_adds_what_the_cpu_needs():
    tensors = [tensor(name, [160]) for name in "xay"] + [tensor("w", [160], buffer=1)]
    steps = [
        operator([0], [1], {5: built.edge_tpu_options((64, 48, 0))}),
        operator([1, 3], [2], {0: scalar("I", 1)}),
    ]
    codes = {1: [{1: "edgetpu-custom-op"}, {}]}
    data = model([subgraph(tensors, [0], [2], steps)], [bytes(160)], slots=codes)
    memory = modelfmt.open(data).model.mem_usage
    assert (memory.weights, memory.workspace[:4]) == (64 + 160, (48, 320, 0, 0))
    assert memory.total == len(data) + memory.inout + sum(memory.workspace)
    assert memory.basis["workspace"] == "estimated"


@pytest.mark.parametrize(
    "options",
    [
        built.edge_tpu_options(),
        built.edge_tpu_options(*[(1, 1, 0)] * 4),
        built.edge_tpu_options((7, 0, 0)).replace(b"DWN1", b"DWN2"),
        built.edge_tpu_options((7, 0, 0))[40:],
    ],
    ids=["no executable", "too many", "another schema", "cut"],
)
def test_an_edge_tpu_package_that_cannot_be_parsed_leaves_the_memory_unknown(options):
    found = modelfmt.open(built.compiled("edgetpu-custom-op", options)).model
    assert (found.mem_usage.weights, found.mem_usage.workspace) == (None, None)
    assert (found.info["target"], found.build_options) == ("edgetpu", None)


def test_vela_s_cpu_operators_need_their_state_beside_its_arena():
    path = shared("cases/gates/keyword_scrambled_vela.tflite")
    vela, beyond, state, scratch, persistent = modelfmt.open(path).model.mem_usage.workspace
    assert (vela, beyond, state, scratch) == (320, 0, 10_240, 2 * 64 * 4)
    assert persistent > 51 * 24 + 14 * 64  # the records of its tensors and nodes
    assert modelfmt.fit(path, memory="1KiB", parts="inout,workspace").fits is False


@pytest.mark.parametrize("more", [[], SEPARATE_IO])
def test_what_vela_leaves_to_the_cpu_is_counted_once(tmp_path, more):
    original = shared("corpus/tflite/keyword_scrambled.tflite")
    line = command_line("vela", original, "--output-dir", tmp_path, *more)
    subprocess.run(line, capture_output=True, check=True)
    memory = modelfmt.open(tmp_path / "keyword_scrambled_vela.tflite").model.mem_usage
    _, beyond, state, _, _ = memory.workspace
    assert (state, beyond > 0, memory.inout > 0) == (10_240, bool(more), bool(more))


@pytest.mark.parametrize(("offset", "state"), [(32, ()), (-1, (0, 48))])
def test_state_is_added_to_vela_s_arena_only_if_it_has_no_place_there(offset, state):
    tensors = [tensor("stream", [4], buffer=1), tensor("flash", [4], buffer=1)]
    tensors += [tensor("scratch", [96]), tensor("state", [40]) | {5: scalar("B", 1)}]
    graph = subgraph(tensors, [], [], [operator([0, 1, 2, 2, 3], [])])
    plan = {"OfflineMemoryAllocation": np.int32([0, 1, 4, -1, -1, 0, offset]).tobytes()}
    data = model([graph], [b"COP1"], custom="ethos-u", metadata=plan)
    assert modelfmt.open(data).model.mem_usage.workspace[:3] == (96, *state)


def test_a_file_that_vela_left_wholly_on_the_cpu_says_so():
    path = shared("cases/gates/resnet8_cifar_float_vela.tflite")
    with pytest.warns(modelfmt.ModelWarning, match="Vela left every operator on the CPU"):
        found = modelfmt.open(path).model
    assert (found.info["producer"], found.info.get("target")) == ("Vela", None)
    assert [node.target for node in graph_of(path.read_bytes()).nodes] == ["CPU"] * 16


def test_the_converter_s_record_is_in_info_and_build_options():
    found = modelfmt.open(built.with_conversion_metadata()).model
    assert {
        "tensorflow_version": "2.19.0",
        "converter_api_version": 2,
        "source_model_type": "KERAS_MODEL",
        "source_model_hash": "0000000000000abc",
        "reduced_precision_support": "fp16accfp32",
    }.items() <= found.info.items()
    assert ast.literal_eval(found.info["build_option"]) == {
        "model_optimization_modes": ["PTQ_FLOAT16", "BLOCK_SPARSITY", 9],
        "allow_custom_ops": True,
        "enable_select_tf_ops": False,
        "force_select_tf_ops": False,
        "sparsity_block_sizes": [[1, 4]],
    }


def test_a_real_converter_s_record():
    found = modelfmt.open(shared("corpus-micro/hello_world_int8.tflite")).model
    assert found.info["tensorflow_version"] == "2.11.0"
    assert list(found.build_options["model_optimization_modes"]) == ["PTQ_FULL_INTEGER"]


def test_a_converter_s_record_that_cannot_be_read_is_left_out():
    data = built.compiled(None, metadata={"CONVERSION_METADATA": b"\xff" * 8})
    with pytest.warns(modelfmt.ModelWarning, match="'CONVERSION_METADATA': metadata that cannot"):
        assert modelfmt.open(data).model.build_options is None


def test_a_signature_has_the_subgraphs_that_it_calls_and_no_others():
    file = modelfmt.open(built.two_signatures())
    assert [(m.name, m.entry) for m in file.models.values()] == [("plain",) * 2, ("loop",) * 2]
    assert file.model.inputs["pixels"].name == "x"
    assert (list(file.weights()), list(file.weights("loop"))) == ([], ["x#2"])


def test_missing_and_repeated_names():
    tensors = [
        tensor("a", [1], buffer=1),
        tensor("a", [1]),
        tensor(None, [1], quant=quant([2], [0])),
    ]
    file = modelfmt.open(model([subgraph(tensors, [1], [2, 2])], [b"\7"]))
    assert [t.name for t in file.model.inputs + file.model.outputs] == ["a", "#2", "#2#1"]
    assert [t.quant.scale for t in file.model.outputs] == [(2,), (2,)]
    assert list(file.weights()) == ["a#0"]


def test_memory_is_estimated_at_the_stored_size_of_a_dynamic_dimension():
    tensors = [tensor("x", [1, 5], signature=[1, -1]), tensor("y", [1])]
    tensors += [tensor(f"t{size}", [size]) for size in (100, 20, 3)]
    steps = [([0], [2]), ([2, -1], [3]), ([3], [4]), ([4], [1])]
    found = modelfmt.open(model([subgraph(tensors, [0], [1], [operator(*s) for s in steps])])).model
    assert (found.inputs[0].shape, found.inputs[0].stride) == ((1, -1), (-1, 1))
    assert (found.mem_usage.workspace[0], found.mem_usage.basis["inout"]) == (112 + 32, "estimated")


def test_an_empty_shape_is_unknown_where_the_converter_tells_it_from_a_scalar():
    def read(has_rank):
        tensors = [tensor("x", []) | {8: has_rank}, tensor("y", []), tensor("w", [], buffer=1)]
        file = modelfmt.open(model([subgraph(tensors, [0], [1])], [b"\7"]))
        found = file.model
        assert (found.inputs[0].shape, file.weights()["w"].shape) == ((), ())
        return found.outputs[0].shape, found.mem_usage.inout

    assert read(scalar("B", 1)) == (None, None)
    assert read(None) == ((), 2)


def test_one_tensor_given_twice_keeps_both_aliases():
    graph = subgraph([tensor("x", [1])], [0, 0], [])
    data = model([graph], signatures=[built.signature("f", 0, [("a", 0), ("b", 0)])])
    assert [t.alias for t in modelfmt.open(data).model.inputs] == ["a", "b"]


def test_signatures_that_share_a_buffer_each_count_it():
    graphs = [subgraph([tensor("w", [4], buffer=1)], [], [0]) for _ in range(2)]
    data = model(graphs, [b"abcd"], signatures=[built.signature("f", 0), built.signature("g", 1)])
    memories = [found.mem_usage for found in modelfmt.open(data).models.values()]
    assert [(memory.kernel, memory.weights) for memory in memories] == [(len(data) - 4, 4)] * 2


def model_warnings(caught):
    return [str(warning.message) for warning in caught if warning.category is modelfmt.ModelWarning]


def test_odd_quantization():
    many = 65_537
    blockwise = {4: scalar("B", 2), 5: {0: scalar("i", 0), 1: scalar("i", -1), 2: scalar("i", 32)}}
    tensors = [
        tensor("bias", [2], quant=quant([1, 2], [0, 0], axis=3)),
        tensor("broken", [1], quant=quant([float("inf")], [0])),
        tensor("blocks", [2, 64], quant=blockwise),
        tensor("wide", [many], quant=quant([0.5] * many, [3] * many)),
    ]
    with pytest.warns(modelfmt.ModelWarning) as caught:
        file = modelfmt.open(model([subgraph(tensors, [], [])] * 2))
    axis, scales = model_warnings(caught)
    assert "axis 0 is assumed" in axis
    assert "not finite" in scales
    quants = file.model.quant_info
    assert (quants["bias"].axis, quants["broken"].scale, quants["wide"].scale) == (0, None, None)
    assert quants["blocks"] == Quant(
        dtype="INT8", zero_point=[0], axis=1, block_size=32, scale_from="bias"
    )
    assert set(file.weights()[quants["wide"].scale_from]) == {0.5}
    assert set(file.weights()[quants["wide"].zero_point_from]) == {3}


@pytest.mark.parametrize("scales", [[1], [1, 2]])
def test_a_repaired_axis_is_one_that_litert_refuses(scales):
    def with_axis(axis):
        bias = tensor("bias", [2], quant=quant(scales, [0] * len(scales), axis))
        return model([subgraph([bias], [0], [0])])

    Interpreter(model_content=with_axis(0))
    assert modelfmt.verify(with_axis(0)).ok
    with pytest.raises(ValueError, match="quantized_dimension"):
        Interpreter(model_content=with_axis(3))
    with pytest.warns(modelfmt.ModelWarning, match="LiteRT refuses this file"):
        modelfmt.open(with_axis(3))


def test_a_real_file_with_many_wrong_axes_warns_once():
    with pytest.warns(modelfmt.ModelWarning, match="LiteRT refuses this file") as caught:
        modelfmt.open(shared("corpus/tflite/person_detect.tflite"))
    assert len(model_warnings(caught)) == 1


def test_a_constant_that_does_not_fit_its_shape_is_warned_of():
    with pytest.warns(modelfmt.ModelWarning, match="do not fit their shape"):
        modelfmt.open(model([subgraph([tensor("w", [4], buffer=1)], [], [])], [b"abc"]))


def save_with_data_file(folder, size=80, **options):
    (folder / "data").mkdir()
    (folder / "data/w.bin").write_bytes(np.arange(20, dtype="<f4").tobytes()[:size])
    (folder / "m.tflite").write_bytes(built.with_data_file(**options))
    return folder / "m.tflite"


def test_external_buffers_are_packed_and_run_in_litert_once_extracted(tmp_path):
    modelfmt.pack(save_with_data_file(tmp_path), tmp_path / "m", compress=True)
    with modelfmt.open(tmp_path / "m") as file:
        assert file.weights()["w"].tolist() == [[16, 17, 18, 19]]
        assert (file.model.mem_usage.weights, file.model.info["external_weights"]) == (16, 1)
    modelfmt.extract(tmp_path / "m", tmp_path / "back")
    compiled = CompiledModel.from_file(str(tmp_path / "back/m.tflite"))
    inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    inputs[0].write(np.ones(4, np.float32))
    compiled.run_by_index(0, inputs, outputs)
    assert outputs[0].read(4, np.float32).tolist() == [17, 18, 19, 20]
    np.save(tmp_path / "x.npy", np.ones((1, 4), np.float32))
    ran = modelfmt_cli("run", tmp_path / "m", tmp_path / "x.npy", "--json").json
    assert ran["outputs"][0]["values"] == [[17, 18, 19, 20]]


@pytest.mark.parametrize("packing", [None, "unpacked", "tiled"])
def test_a_short_data_file_is_found_however_it_is_arranged(tmp_path, packing):
    path = save_with_data_file(tmp_path, 79, packing=packing)
    assert "found 79 bytes, expected 80" in modelfmt.verify(path).problems[0]
    (weight,) = program(path.read_bytes()).submodels[0].weights
    assert weight.offset == (None if packing == "tiled" else 64)


@pytest.mark.parametrize("options", [{"name": None}, {"id_": 8}])
def test_a_data_file_that_has_no_name_is_warned_of(options):
    with pytest.warns(modelfmt.ModelWarning, match="a file that it does not name"):
        assert list(modelfmt.open(built.with_data_file(**options)).weights()) == ["w"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"name": "../w.bin"}, "leaves the model's folder"), ({"offset": 2**63}, "damaged")],
)
def test_an_impossible_external_buffer_is_refused(options, cause):
    with pytest.raises(modelfmt.ModelError, match=cause):
        modelfmt.open(built.with_data_file(**options))


def test_a_weight_that_is_not_plain_is_listed_and_cannot_be_read(tmp_path):
    data = model([subgraph([tensor("words", [1], built.STRING, buffer=1)], [], [])], [b"abc"])
    modelfmt.pack(data, tmp_path / "m", share=True)
    for location in (data, tmp_path / "m"):
        with modelfmt.open(location) as file, pytest.raises(modelfmt.ModelError, match="'words'"):
            file.weights()["words"]


@pytest.mark.parametrize(
    "build", [built.with_outside_buffer, built.with_labels, built.for_qualcomm]
)
def test_what_lies_after_the_flatbuffer_must_be_whole(build):
    assert modelfmt.verify(build()).ok
    with pytest.raises(modelfmt.DamagedFileError, match="TFLite file is truncated"):
        modelfmt.open(build()[:-1])


def test_a_zip_is_looked_for_after_the_outside_buffers_and_not_in_them():
    graph = subgraph([tensor("w", [8], buffer=1)], [], [0])
    data = model([graph], [{1: scalar("Q", 384), 2: scalar("Q", 8)}]).ljust(384) + b"PK\3\4data"
    assert modelfmt.open(data).weights()["w"].tobytes() == b"PK\3\4data"
    labels = built.with_labels().removeprefix(built.two_signatures())
    with pytest.raises(modelfmt.DamagedFileError, match="truncated"):
        modelfmt.open(built.with_outside_buffer() + labels[:-1])


@pytest.mark.parametrize("length", range(8, 26))
def test_a_tail_too_short_for_an_archives_end_is_truncated(length):
    with pytest.raises(modelfmt.DamagedFileError, match="truncated"):
        modelfmt.open(built.with_outside_buffer() + b"PK\3\4PK\5\6".ljust(length, b"\0"))


def test_a_text_mode_transfer_is_named():
    data = shared("corpus/tflite/vww_96_int8.tflite").read_bytes().replace(b"\n", b"\r\n")
    with pytest.raises(modelfmt.DamagedFileError, match="text-mode"):
        modelfmt.open(data)


def endless_references():
    long, many = tensor("n" * 10_000, [1]), 2_000
    wide = tensor("wide", [many], quant=quant([1] * many, [0]))
    blockwise = tensor("b", [1], quant={4: scalar("B", 2), 5: {2: scalar("i", 1)}})
    named = subgraph([], [], [], name="n" * 10_000)
    return {
        "tensor": model([subgraph([long] * many, [], [])]),
        "output's name": model([subgraph([long], [], [0] * many)]),
        "output's scales": model([subgraph([wide], [], [0] * many)]),
        "holder of scales": model([subgraph([long] + [blockwise] * many, [], [])]),
        "subgraph's name": model([named], signatures=[built.signature(None, 0)] * many),
    }


@pytest.mark.parametrize("what", endless_references())
def test_what_is_referred_to_endlessly_is_refused(what):
    with pytest.raises(modelfmt.DamagedFileError, match="far more than its size"):
        modelfmt.open(endless_references()[what])


def test_weights_on_one_range_are_hashed_once(monkeypatch):
    hashed = []
    monkeypatch.setattr("modelfmt.container.workers.digest", lambda data: hashed.append(1) or b"d")
    tensors = [tensor(f"w{index}", [4], buffer=1) for index in range(50)]
    table = open_store(model([subgraph(tensors, [], [])], [b"abcd"])).weights("main")
    assert (list(map(table.digest, table)), hashed) == ([b"d"] * 50, [1])


def graph_of(data, index=0):
    return program(data).submodels[index].graph()


def operator_counts(graph, with_nested=False):
    counts = Counter()
    for row in graph.computation().operators:
        if with_nested or not row.nested:
            counts[row.op] += row.count
    return counts


def test_operator_counts_agree_with_litert():
    expected = json.loads(shared("corpus/operators.json").read_text())
    names = [name for name in expected if name.startswith("tflite/")]
    assert len(names) == 10
    for name in names:
        data, wanted = shared(f"corpus/{name}").read_bytes(), expected[name]
        graphs = {each.model.name: each.graph() for each in program(data).submodels}
        default = next(iter(graphs.values()))
        assert operator_counts(default) == wanted["operators"], name
        for signature, counts in wanted.get("models", {}).items():
            assert operator_counts(graphs[signature]) == counts
        everywhere = wanted.get("all_graphs", wanted["operators"])
        assert operator_counts(default, with_nested=True) == everywhere, name


def test_every_builtin_operator_has_litert_s_name():
    codes = {name: code for name, code in vars(BuiltinOperator).items() if name.isupper()}
    tables = [{0: scalar("b", min(code, 127)), 3: scalar("i", code)} for code in codes.values()]
    steps = [operator([], [], {0: scalar("I", index)}) for index in range(len(codes) + 1)]
    graph = graph_of(
        model([subgraph([], [], [], steps)], slots={1: [*tables, {3: scalar("i", 999)}]})
    )
    assert [node.op for node in graph.nodes] == [*codes, "TFLITE_999"]
    assert graph.nodes[-1].macs() is None


@pytest.mark.parametrize(
    ("name", "macs"),
    [
        ("mobilenet_v1_0.25_128_quant", 13_570_304),
        ("vww_96_int8", 7_489_664),
        ("resnet8_cifar_float", 12_501_632),
        ("keyword_scrambled", 21_056),
        ("person_detect_vela", None),
    ],
)
def test_macs_of_real_models(name, macs):
    assert (
        graph_of(shared(f"corpus/tflite/{name}.tflite").read_bytes()).computation().compute.macs
        == macs
    )


def chain(shapes, *steps):
    """Each step is an operator's name, inputs, output and options. Tensor 0 is the input."""
    tensors = [tensor("", [abs(n) for n in shape], signature=shape) for shape in shapes]
    codes = [{3: scalar("i", getattr(BuiltinOperator, step[0]))} for step in steps]
    operators = [
        operator(inputs, [output], {0: scalar("I", index), 4: options})
        for index, (_, inputs, output, options) in enumerate(steps)
    ]
    return graph_of(model([subgraph(tensors, [0], [], operators)], slots={1: codes}))


@pytest.mark.parametrize(
    ("op", "shapes", "inputs", "options", "macs"),
    [
        ("TRANSPOSE_CONV", [[1, 4, 4, 5], [7, 3, 3, 5], [1, 8, 8, 7]], [-1, 1, 0], None, 80 * 63),
        ("CONV_3D", [[1, 4, 4, 4, 5], [3, 3, 3, 5, 7], [1, 2, 2, 2, 7]], [0, 1], None, 56 * 135),
        ("BATCH_MATMUL", [[2, 3, 5], [2, 5, 7], [2, 3, 7]], [0, 1], None, 42 * 5),
        ("BATCH_MATMUL", [[2, 5, 3], [2, 5, 7], [2, 3, 7]], [0, 1], {0: scalar("B", 1)}, 42 * 5),
        ("CONV_2D", [[-1, 4, 4, 5], [7, 1, 1, 5], [-1, 4, 4, 7]], [0, 1], None, 112 * 5),
        ("CONV_2D", [[1, -1, 4, 5], [7, 1, 1, 5], [1, -1, 4, 7]], [0, 1], None, None),
        ("CONV_2D", [[1], [1], [1]], [], None, None),
        ("SVDF", [[2, 5], [6, 5], [2, 3], [6, 4]], [0, 1, 3], None, 2 * (30 + 24)),
        ("RNN", [[2, 5], [3, 5], [2, 3], [3, 3]], [0, 1, 3], None, 2 * (15 + 9)),
        ("LSTM", [[2, 5], [12, 8], [2, 3]], [0, 2, 1, -1, 2], None, 2 * 96),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", [[1, -1, 5], [3, 5], [1, -1, 3]], [0, 1], None, None),
        (
            "UNIDIRECTIONAL_SEQUENCE_LSTM",  # with no input gate, and with a projection
            [[2, 9, 5], [4, 5], [2, 9, 3], [4, 3], [3, 4]],
            [0, -1, 1, 1, 1, -1, 3, 3, 3, *[-1] * 7, 4],
            None,
            18 * (3 * 20 + 3 * 12 + 12),
        ),
        (
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            [[2, 9, 5], [4, 5], [2, 9, 8], [4, 4]],
            [0, *([1] * 4 + [3] * 4 + [-1] * 9) * 2],
            None,
            18 * 2 * 4 * (20 + 16),
        ),
    ],
)
def test_macs_of_one_operator(op, shapes, inputs, options, macs):
    assert chain(shapes, (op, inputs, 2, options)).computation().compute.macs == macs


@pytest.mark.parametrize(
    ("op", "given", "made", "rows"),
    [
        ("RESHAPE", [-1, 10, 4], [-1, 40], 1),
        ("RESHAPE", [-1, 10, 4], [-1, 4], 10),
        ("RESHAPE", [-1, 10, 4], [-1, -1, 4], None),
        ("TRANSPOSE", [-1, 10, 4], [10, -1, 4], 10),
        ("CONCATENATION", [-1, 4], [-1, 8], 1),
        ("CONCATENATION", [-1, 4], [-1, 4], None),
        ("WHERE", [-1, 4], [-1, 2], None),
        ("GATHER", [1, 4], [-1, 4], None),
    ],
)
def test_a_dynamic_dimension_is_known_only_if_it_follows_from_the_batch(op, given, made, rows):
    shapes = [given, made, [7, made[-1]], [-1, 7]]
    steps = (op, [0, 0], 1, None), ("FULLY_CONNECTED", [1, 2], 3, None)
    assert chain(shapes, *steps).computation().compute.macs == (rows and rows * 7 * made[-1])


def test_a_dilated_convolution_with_a_dynamic_batch_has_the_shapes_that_litert_finds():
    net = Net(random.Random(0))
    x = net.input([1, 8, 12, 3], "FLOAT32")
    block, margins = net.integers([2, 3]), net.integers([[0, 0], [0, 0]])
    x = net.op("SPACE_TO_BATCH_ND", [x, block, margins], net.like(x, [1, 4, 4, 3]))
    inputs = [x, net.zeros([5, 3, 3, 3], "FLOAT32"), net.zeros([5], "FLOAT32")]
    x = net.op("CONV_2D", inputs, net.like(x, [1, 4, 4, 5]), "Conv2D", strideW=1, strideH=1)
    net.op("BATCH_TO_SPACE_ND", [x, block, margins], net.like(x, [1, 8, 12, 5]))
    for table in (table for table in net.graph.tensors if not table.buffer):
        table.shapeSignature = [-1, *table.shape[1:]]
    interpreter, graph = Interpreter(model_content=net.save()), graph_of(net.save())
    interpreter.allocate_tensors()
    expected = [tuple(details["shape"]) for details in interpreter.get_tensor_details()]
    assert [tuple(value.shape) for value in graph.values] == expected[: len(graph.values)]
    assert graph.computation().compute.macs == 8 * 12 * 5 * 27


@pytest.mark.parametrize(("dtype", "parameters"), [("UINT8", None), ("FLOAT32", 64)])
def test_a_custom_operator_may_hide_weights_in_bytes(dtype, parameters):
    net = Net(random.Random(0))
    x, data = net.input([8], "INT8"), np.zeros(64, dtype.lower()).tobytes()
    net.op("NeutronGraph", [x, net.tensor([64], dtype, data=data)], net.like(x))
    assert graph_of(net.save()).parameters == parameters


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("corpus/tflite/mobilenet_v1_0.25_128_quant", 467_593),
        ("corpus-micro/sine_float", (16 + 16) + (256 + 16) + (16 + 1)),
        ("corpus-micro/trained_lstm", 4 * 20 * (28 + 20 + 1) + 560 * 10 + 10),
        ("corpus/tflite/person_detect_vela", None),
        ("cases/gates/partial_edgetpu", None),
    ],
)
def test_parameters_of_real_models(name, parameters):
    assert graph_of(shared(f"{name}.tflite").read_bytes()).parameters == parameters


def test_parameters_are_learned_weights_each_counted_once():
    net = Net(random.Random(0))
    x, half = net.input([1, 8], "FLOAT32"), net.tensor([8, 8], "FLOAT16", data=bytes(128))
    tied = net.like(half)
    net.graph.tensors[tied.index].buffer = net.graph.tensors[half.index].buffer
    for stored in (half, tied):
        weights = net.op("DEQUANTIZE", [stored], net.like(x, [8, 8]))
        x = net.op("FULLY_CONNECTED", [x, weights, net.zeros([8], "FLOAT32")], net.like(x))
    x = net.op("MUL", [x, net.zeros([], "FLOAT32")], net.like(x))
    x = net.op("PADV2", [x, net.integers([[0, 0]] * 2), net.zeros([1], "FLOAT32")], net.like(x))
    net.op("ADD", [net.reshape(x, [2, 4]), net.zeros([4], "FLOAT32")], net.like(x, [2, 4]))
    net.zeros([100], "FLOAT32")  # nothing uses it
    assert graph_of(net.save()).parameters == 64 + 2 * 8 + 4


@pytest.mark.parametrize(("is_overwritten", "parameters"), [(True, 0), (False, 6)])
def test_the_first_value_of_a_variable_is_a_weight_unless_it_is_state(is_overwritten, parameters):
    net = Net(random.Random(0))
    resource_variable(net, "CALL_ONCE", net.input([2, 3], "FLOAT32"))
    if not is_overwritten:
        net.graph.operators.pop()
    assert graph_of(net.save()).parameters == parameters


def test_compressed_weights_count_as_they_are_unpacked():
    net = Net(random.Random(0))
    decoding(net, "TFLM_DECODE", net.input([4, 8], "INT8"))
    assert graph_of(net.save()).parameters == 32


def test_only_a_compiled_file_says_where_its_operators_run():
    graph = graph_of(shared("cases/gates/keyword_scrambled_vela.tflite").read_bytes())
    assert {
        (row.op, row.target, row.custom): row.count for row in graph.computation().operators
    } == {
        ("ethos-u", "NPU", True): 6,
        ("SVDF", "CPU", False): 7,
        ("QUANTIZE", "CPU", False): 1,
    }
    partial = graph_of(shared("cases/gates/partial_edgetpu.tflite").read_bytes())
    placed = [("edgetpu-custom-op", "NPU"), ("TRANSPOSE", "CPU"), ("RELU", "CPU")]
    assert [(node.op, node.target) for node in partial.nodes] == placed
    assert {node.target for node in graph_of(built.two_signatures()).nodes} == {None}


def test_each_signature_has_its_own_graph_however_often_it_is_asked_for():
    plain, loop = program(built.two_signatures()).submodels
    for _ in range(2):
        names = [[value.name for value in each.values] for each in loop.graph().all_graphs()]
        assert names == [["x", "y"], ["x#2"]]
        assert not plain.graph().nested


def test_the_graph_of_a_damaged_file_is_made_or_clearly_refused():
    rng, originals, made = random.Random(0), list(built.samples().values()), 0
    for _ in range(1000):
        data = mutated(rng.choice(originals), rng)
        with suppress(modelfmt.ModelError):
            for submodel in program(data).submodels if data[4:8] == b"TFL3" else ():
                made += len(submodel.graph().computation().operators)
    assert made > 100


def test_overlapping_buffers_leave_the_size_of_the_code_unknown():
    buffers = [{1: scalar("Q", offset), 2: scalar("Q", 4000)} for offset in (1000, 1004)]
    tensors = [tensor("a", [4000], buffer=1), tensor("b", [4000], buffer=2)]
    data = model([subgraph(tensors, [], [0, 1])], buffers).ljust(5004, b"\0")
    memory = program(data).submodels[0].model.mem_usage
    assert (memory.kernel, memory.weights) == (None, 8000)


def test_velas_arena_is_not_live_memory_and_its_operator_hides_its_own():
    layers = graph_of(shared("cases/gates/keyword_scrambled_vela.tflite").read_bytes()).layers()
    assert {layer.live_bytes for layer in layers if layer.target == "NPU"} == {None}
    state = 10_240
    assert all(state < layer.live_bytes < state + 320 for layer in layers if layer.target == "CPU")
