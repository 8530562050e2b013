"""`--operators` and `--layers`: from a vendor's file, through a container, and from a report."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import modelfmt
from modelfmt import MemUsage, Operator
from tests.container.samples import decode_with_flatc, forge, metadata_of
from tests.support import FIXTURES, SHARED, assert_refused, modelfmt_cli, readmodel, report, shared
from tests.vendors.builders import onnx as builder, tflite

LISTING = SHARED / "corpus" / "operators.json"
COUNTS = json.loads(LISTING.read_bytes()) if LISTING.exists() else {"operators.json": {}}
KEYS = ("operators", "compute", "layers")
COLORS = FIXTURES / "colors.tflite"
WRAPPED = FIXTURES / "llm" / "decode.hmm"
STATED = {
    "info": {"name": "net"},
    "operators": [{"op": "conv", "count": 3, "target": "NPU", "custom": False, "macs": 9}],
    "compute": {"parameters": 4, "macs": 9},
}


def computed(path, *flags):
    found = report(path, "--operators", "--layers", *flags)
    return {key: found[key] for key in KEYS}


def counts(rows):
    return sum((Counter({row["op"]: row["count"]}) for row in rows), Counter())


@pytest.fixture
def dense(tmp_path):
    """x [2, 3] times w [3, 5], and then a Relu."""
    built = builder.model(
        [builder.node("MatMul", ["x", "w"], ["h"], "product"), builder.node("Relu", ["h"], ["y"])],
        [builder.info("x", builder.FLOAT, [2, 3])],
        [builder.info("y", builder.FLOAT, [2, 5])],
        {"w": np.ones((3, 5), np.float32)},
    )
    onnx.save(onnx.shape_inference.infer_shapes(built), tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


def test_the_keys_and_their_values(dense):
    row = {"count": 1, "target": None, "custom": False, "version": 21}
    layer = {"target": None, "shapes": [[2, 5]]}
    assert computed(dense) == {
        "operators": [{"op": "MatMul", "macs": 30, **row}, {"op": "Relu", "macs": 0, **row}],
        "compute": {"parameters": 15, "macs": 30},
        "layers": [
            {"name": "product", "op": "MatMul", "inputs": ["x", "w"], "outputs": ["h"], **layer}
            | {"macs": 30, "live_bytes": 24 + 40},
            {"name": "y", "op": "Relu", "inputs": ["h"], "outputs": ["y"], **layer}
            | {"macs": 0, "live_bytes": 40 + 40},
        ],
    }
    assert [key for key in report(dense, "--all") if key in KEYS] == ["operators", "compute"]
    assert list(report(dense, "--layers")) == ["info", "layers"]


def test_the_library_gives_the_same_from_a_file_and_from_its_container(dense, tmp_path):
    modelfmt.pack(dense, tmp_path / "m")
    with modelfmt.open(dense) as direct, modelfmt.open(tmp_path / "m") as packed:
        assert direct.operators()[0] == Operator(op="MatMul", count=1, macs=30, version=21)
        assert packed.operators("net") == direct.operators()
        assert packed.layers("net") == direct.layers()
        assert packed.layers()[0].inputs == ("x", "w")
        with pytest.raises(KeyError, match="other"):
            packed.operators("other")


@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")
@pytest.mark.parametrize("name", COUNTS)
def test_the_corpus_has_the_counts_of_the_makers_tools_directly_and_packed(tmp_path, name):
    path, expected = shared(f"corpus/{name}"), COUNTS[name]
    found = report(path, "--operators", "--layers", "--models")
    if expected.get("operators"):
        own_rows = [row for row in found["operators"] if not row.get("nested")]
        assert counts(own_rows) == expected["operators"]
        assert counts(found["operators"]) == expected.get("all_graphs", expected["operators"])
        assert Counter(layer["op"] for layer in found["layers"]) == expected["operators"]
    for model, operators in expected.get("models", {}).items():
        assert counts(found["models"][model]["operators"]) == operators
    modelfmt.pack(path, tmp_path / "m", sync=False)
    assert report(tmp_path / "m", "--operators", "--layers", "--models") == found


def test_what_is_unknown_is_null_when_asked_for_and_absent_from_all():
    unknown = {"operators": None, "compute": {"parameters": None, "macs": None}, "layers": None}
    assert computed(FIXTURES / "llm.bin") == unknown
    assert not report(FIXTURES / "llm.bin", "--all").keys() & KEYS


def test_weights_alone_have_parameters_and_their_container_stays_at_format_1_0(tmp_path):
    weights = {"a": np.ones((3, 5), np.float32), "b": np.ones(7, np.float16), "c": np.ones(())}
    save_file(weights, tmp_path / "w.safetensors")
    modelfmt.pack(tmp_path / "w.safetensors", tmp_path / "packed")
    with modelfmt.Writer(tmp_path / "written") as writer:
        writer.add(modelfmt.Model(), weights=weights)
    for name in ("w.safetensors", "packed", "written"):
        found = report(tmp_path / name, "--all")
        assert (found["compute"], "operators" in found) == ({"parameters": 23, "macs": None}, False)
    assert (tmp_path / "packed").read_bytes()[10] == 0


def test_layers_lie_in_a_compressed_segment_that_an_edit_keeps_and_does_not_copy(tmp_path):
    nodes = [builder.node("Relu", [f"t{n}"], [f"t{n + 1}"]) for n in range(2000)]
    ends = ([builder.info(name, builder.FLOAT, [1])] for name in ("t0", "t2000"))
    modelfmt.pack(builder.model(nodes, *ends).SerializeToString(), path := tmp_path / "m")
    before, size = computed(path), path.stat().st_size
    metadata = decode_with_flatc(metadata_of(path.read_bytes()), tmp_path)
    [model], segments = metadata["models"], metadata["segments"]
    assert model["operators"] == [{"op": "Relu", "count": 2000, "macs": 0, "version": 21}]
    assert segments["stored_size"][model["layers"]] < segments["size"][model["layers"]] / 10
    modelfmt.edit(path, set={"stage": "edited"})
    assert computed(path) == before
    assert path.stat().st_size < size + 2048
    assert modelfmt.verify(path).ok


def test_damage_to_the_layers_is_named_and_spares_the_other_sections(dense, tmp_path):
    modelfmt.pack(dense, path := tmp_path / "m")
    data = bytearray(path.read_bytes())
    metadata = decode_with_flatc(metadata_of(data), tmp_path)
    data[metadata["segments"]["offset"][metadata["models"][0]["layers"]] + 30] ^= 1
    path.write_bytes(data)
    assert report(path, "--all")["compute"]["macs"] == 30
    assert_refused(readmodel(path, "--layers"), path, "list of layers of 'net' is damaged")
    assert "list of layers of 'net'" in modelfmt.verify(path).problems[0]


@pytest.mark.parametrize("segment", [1, 99], ids=["the program", "no segment"])
def test_layers_that_point_at_something_else_are_damage(dense, tmp_path, segment):
    modelfmt.pack(dense, path := tmp_path / "m")
    data = forge(path.read_bytes(), tmp_path, lambda m: m["models"][0].update(layers=segment))
    with pytest.raises(modelfmt.DamagedFileError):
        modelfmt.open(data).layers()


def test_a_long_name_that_every_layer_repeats_is_refused_before_it_is_printed(tmp_path):
    tensors = [tflite.tensor("x" * 100_000, [1]), tflite.tensor("y", [1])]
    graph = tflite.subgraph(tensors, [0], [1], [tflite.operator([0] * 2000, [1])])
    (tmp_path / "m").write_bytes(tflite.model([graph]))
    assert_refused(readmodel(tmp_path / "m", "--layers"), "far more than its size")


# Reports and specs


def test_a_saved_report_has_them_and_gives_them_to_a_wrapped_program(dense, tmp_path):
    (tmp_path / "r.json").write_text(readmodel(dense, "--all", "--layers").stdout)
    modelfmt.pack(WRAPPED, tmp_path / "m", spec=tmp_path / "r.json")
    assert computed(tmp_path / "r.json") == computed(tmp_path / "m") == computed(dense)


def test_each_of_a_specs_models_gets_its_own(tmp_path):
    modelfmt.pack(WRAPPED, tmp_path / "m", spec={"models": {"a": {}, "net": STATED}})
    assert computed(tmp_path / "m")["operators"] is None
    assert computed(tmp_path / "m", "--model", "net")["operators"] == STATED["operators"]


def test_a_spec_does_not_overrule_a_graph(dense, tmp_path):
    modelfmt.pack(dense, tmp_path / "m", spec=STATED)
    assert computed(tmp_path / "m") == computed(dense)


def test_an_edit_says_that_it_leaves_them_alone(dense, tmp_path):
    modelfmt.pack(dense, path := tmp_path / "m")
    modelfmt.edit(path, spec=report(path, "--all"))
    with pytest.warns(modelfmt.ModelWarning, match="leaves operators"):
        modelfmt.edit(path, spec=STATED)
    assert computed(path) == computed(dense)


@pytest.mark.parametrize(
    "extra",
    [
        {"layers": 12},
        {"Layers": [{"type": "conv"}]},
        {"layers": [{"op": "conv", "shapes": [[1] * 33]}]},
        {"operators": ["Conv", "Relu"]},
        {"operators": [{"op": "Conv", "count": -1}]},
        {"operators": [{"op": "Conv", "count": 1, "custom": "no"}]},
        {"compute": "4 TOPS"},
        {"layer": 1, "operator": 2, "computer": 3},
    ],
    ids=str,
)
def test_a_spec_that_uses_the_keys_for_something_else_packs_as_in_release_1_0(tmp_path, extra):
    spec = json.dumps({"info": {"name": "net"}} | extra)
    outcome = modelfmt_cli("pack", WRAPPED, "--spec", spec, "-o", tmp_path / "m")
    assert (outcome.code, "is ignored" in outcome.stderr) == (0, True)
    assert not report(tmp_path / "m", "--all").keys() & KEYS


# Containers that store none, as those of release 1.0


def written(path, model, *, compress=False, files=None):
    with modelfmt.Writer(path, compress=compress) as writer:
        writer.add(model, files=files or {"m.tflite": COLORS})
    return path


@pytest.mark.parametrize("compress", [False, True])
def test_packing_again_fills_them_in_and_corrects_a_low_estimate(tmp_path, compress):
    with modelfmt.open(COLORS) as file:
        model = file.model
    low = replace(model.mem_usage, workspace=[1], total=None)
    old = written(tmp_path / "old", replace(model, name="n", mem_usage=low), compress=compress)
    assert computed(old)["operators"] is None
    modelfmt.pack(old, old)
    assert computed(old) == computed(COLORS)
    assert modelfmt.open(old).model.mem_usage == model.mem_usage
    modelfmt.pack(old, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == old.read_bytes()


def test_packing_again_keeps_the_memory_that_a_spec_stated(tmp_path):
    with modelfmt.open(COLORS) as file:
        stated = MemUsage(workspace=[7], weights=5, total=99, basis={"weights": "measured"})
        model = replace(file.model, mem_usage=stated)
    modelfmt.pack(written(tmp_path / "old", model), tmp_path / "new")
    memory = modelfmt.open(tmp_path / "new").model.mem_usage
    assert (memory.workspace, memory.weights, memory.total) == ((7,), 5, 99)
    assert memory.kernel == file.model.mem_usage.kernel


def test_packing_again_finds_a_programs_data_files_in_its_folder(tmp_path):
    program = builder.holding(builder.external("k", np.float32([1]), location="k.bin"))
    files = {"a/m.onnx": program.SerializeToString(), "a/k.bin": bytes(4)}
    modelfmt.pack(written(tmp_path / "old", modelfmt.Model(), files=files), tmp_path / "new")
    assert counts(computed(tmp_path / "new")["operators"]) == {"Relu": 1}


def test_packing_again_keeps_a_program_that_cannot_be_read(tmp_path):
    files = {"m.tflite": COLORS.read_bytes()[:100]}
    modelfmt.pack(written(tmp_path / "old", modelfmt.Model(), files=files), tmp_path / "new")
    assert computed(tmp_path / "new")["operators"] is None
    assert modelfmt.open(tmp_path / "new").files()["m.tflite"].read() == files["m.tflite"]
