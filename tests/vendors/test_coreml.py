"""Core ML: models that are built here, and the corpus. `test_coremltools.py` asks Apple's tools."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest

import modelfmt
from modelfmt.limits import MAX_NESTING
from modelfmt.vendors import registry
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import MemorySource
from tests.http_server import Server
from tests.support import assert_refused, modelfmt_cli, readmodel, report, shared
from tests.vendors import reading
from tests.vendors.builders import coreml as build, onnx
from tests.vendors.builders.coreml import MODEL, WEIGHTS, array, const, inline, op, tensor
from tests.vendors.builders.proto import Float, encode
from tests.vendors.test_corpus import listed
from tests.vendors.test_mutation import save

CORPUS = {name: entry for name, entry in listed("corpus-runtimes").items() if "/coreml/" in name}
SAMPLES = build.samples()


def saved(files, folder):
    return save(files, folder / "x.mlpackage").parent


def contents(path):
    files = [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]
    top = path if path.is_dir() else path.parent
    return {file.relative_to(top).as_posix(): file.read_bytes() for file in files}


def detected(data):
    format_ = registry.detect(Bundle(MemorySource(data)))
    return format_ and format_.name


def compute(stored):
    return reading.graph(encode(stored)).computation().compute


@pytest.fixture
def package(tmp_path):
    return saved(build.bundles()["functions"], tmp_path)


# The corpus


def assert_feature_agrees(tensor, found, wanted):
    name, info = tensor["name"], found["info"]
    details = info.get("features", {}).get(name, {})
    for key, value in wanted.items():
        if key == "kind":
            assert details["type"] + "Type" == value
        elif key == "image":
            sizes = [[1, 3, each["height"], each["width"]] for each in value.get("sizes", [])]
            assert details.get("shapes", []) == sizes
            default = details.get("default_shape", tensor["shape"])
            assert default == [1, 3, value["height"], value["width"]]
            assert found["preprocess"][name]["color"] == value["color_space"]
        elif key == "bounds":
            bounds = zip(info["lower_bounds"][name], tensor["upper_bound"], strict=True)
            assert [*map(list, bounds)] == value
        else:
            assert (details | tensor)[key] == value


def assert_agrees(found, expected):
    info, weights = found["info"], found.get("weights", [])
    facts = {
        "kind": info["model_type"],
        "version": info["format_version"],
        "state": info.get("state"),
        "stages": info.get("stages"),
        "label_count": len(info.get("labels", ())),
        "weight_count": len(weights),
        "weight_bytes": sum(weight["size"] for weight in weights),
        "operators": {row["op"]: row["count"] for row in found["operators"]},
        "default_model": info["name"],
    }
    for key, wanted in expected.items():
        if key in ("input", "output"):
            for ours, feature in zip(found[key], wanted, strict=True):
                assert_feature_agrees(ours, found, feature)
        elif key == "models":
            assert sorted(found[key]) == sorted(wanted)
        elif key == "submodels":
            for name, submodel in wanted.items():
                assert_agrees(found["models"][name], submodel)
        elif key not in ("source", "note", "oracle", "companions"):
            assert facts[key] == wanted


@pytest.mark.parametrize("name", CORPUS)
@pytest.mark.parametrize("compress", [False, True], ids=["plain", "compressed"])
def test_the_corpus_agrees_directly_and_packed_and_extracts_whole(tmp_path, name, compress):
    path, packed = shared(name), tmp_path / "m"
    modelfmt.pack(path, packed, compress=compress, sync=False)
    for each in (path, packed):
        assert_agrees(report("--all", "--weights", each), CORPUS[name])
        assert modelfmt.verify(each).ok
    with modelfmt.open(path) as direct, modelfmt.open(packed) as container:
        assert dict(container.models) == dict(direct.models)
        for model in direct.models:
            assert container.layers(model) == direct.layers(model)
            for weight in direct.weights(model):
                assert container.weights(model).raw(weight) == direct.weights(model).raw(weight)
    modelfmt.extract(packed, tmp_path / "back")
    assert contents(tmp_path / "back") == contents(path)
    if path.is_dir():
        assert_agrees(report("--all", "--weights", path / MODEL), CORPUS[name])


# Features and metadata


def test_every_kind_of_feature():
    sizes = {4: {1: 8, 2: 4, 3: 40, 31: {1: {1: 8, 2: -1}, 2: {1: 4, 2: 16}}}}
    inputs = {
        "count": {1: {}, 1000: 1},
        "words": {7: {3: {}}},
        "table": {6: {1: {}}},
        "listed": array(1, 4, shapes=[(1, 4), (1, 9)]),
        "any_rank": array(2, shapes=[(2,), (2, 2)]),
        "depth": sizes,
    }
    model = reading.model(encode(build.model(900, {}, inputs, {"y": {2: {}}})))
    assert [(t.dtype, t.shape, t.upper_bound, t.stride) for t in model.inputs] == [
        ("INT64", (), None, ()),
        ("STRING", (-1,), None, None),
        (None, None, None, None),
        ("FLOAT32", (1, -1), (1, 9), (-1, 4)),
        ("FLOAT32", None, None, None),
        ("FLOAT16", (1, 1, -1, -1), (1, 1, 16, -1), None),
    ]
    assert model.info["lower_bounds"] == {"listed": [1, 4], "depth": [1, 1, 4, 8]}
    assert model.info["features"] == {
        "count": {"optional": True},
        "words": {"type": "sequence"},
        "table": {"type": "dictionary"},
        "listed": {"default_shape": [1, 4], "shapes": [[1, 4], [1, 9]]},
        "any_rank": {"default_shape": [2], "shapes": [[2], [2, 2]]},
        "depth": {"type": "image", "default_shape": [1, 1, 4, 8]},
    }
    assert model.preprocess["depth"] == modelfmt.Preprocess(color="GRAY", compiled_in=True)


def test_metadata():
    entries = [{1: "com.github.apple.coremltools.version", 2: "9.0"}, {1: "task", 2: "detect"}]
    metadata = {1: "Finds cats", 2: "1.2", 3: "The lab", 4: "MIT", 100: entries}
    stored = build.model(900, {}, {"x": array(1)}, {"y": array(1)}, metadata=metadata)
    assert reading.model(encode(stored)).info == {
        "name": "main",
        "format": "coreml",
        "format_version": 9,
        "min_ios_version": "18",
        "model_type": "identity",
        "producer": "coremltools",
        "version": "9.0",
        "description": "Finds cats",
        "model_version": "1.2",
        "author": "The lab",
        "license": "MIT",
        "metadata": {"task": "detect"},
    }


@pytest.mark.parametrize(
    ("sample", "color"), [("classifier.mlmodel", "BGR"), ("program.mlmodel", "RGB")]
)
def test_an_images_scale_and_bias_are_in_the_order_of_its_channels(sample, color):
    model = reading.model(SAMPLES[sample])
    step = modelfmt.Preprocess(color=color, mean=[2, 4, 6], scale=[0.5], compiled_in=True)
    assert model.preprocess == {"photo": step}
    assert (model.inputs[0].shape, model.inputs[0].stride) == ((1, 3, 4, 6), None)


# Programs


def test_functions_are_models_that_share_weights(package):
    with modelfmt.open(package) as file:
        decode, prefill = file.models.values()
        assert (decode.entry, prefill.entry) == ("decode", "prefill")
        assert decode.info["state"] == [{"name": "cache", "dtype": "FLOAT16", "shape": [1, 4]}]
        assert (decode.mem_usage.inout, decode.mem_usage.weights) == (16 + 8 + 8, 32)
        assert decode.mem_usage.basis["weights"] == "estimated"
        assert prefill.outputs["y"].shape == (-1, 4)
        assert decode.quant_info["w.data"] == modelfmt.Quant(
            dtype="INT4", axis=1, block_size=4, scale_from="w.scale", zero_point=[0]
        )
        assert file.weights("prefill")["w.data"][0].tolist() == [0, 0, 1, 0, 2, 0, 3, 0]
        assert [layer.macs for layer in file.layers("prefill")] == [0, 32]


def test_nested_blocks_are_listed_apart_and_keep_what_they_read_alive():
    graph = reading.graph(SAMPLES["program.mlmodel"])
    found = graph.computation()
    nested = {row.op: row.macs for row in found.operators if row.nested}
    assert nested == {"const": 0, "conv": 144, "fill": 0}
    assert (found.compute.parameters, found.compute.macs) == (6, None)
    assert graph.layers()[-1].live_bytes == 4 * (72 + 48)


@pytest.mark.parametrize(
    ("type_", "x", "y", "constants", "macs"),
    [
        ("matmul", (5, 3), (5, 2), {"y": (3, 2)}, 30),
        ("conv_transpose", (1, 4, 5), (1, 6, 10), {"weight": (4, 3, 2)}, 120),
        ("scaled_dot_product_attention", (1, 5, 4), (1, 5, 2), {"key": (1, 7, 4)}, 210),
        ("gru", (5, 2, 3), (5, 2, 4), {"weight_ih": (12, 3), "weight_hh": (12, 4)}, 840),
        ("linear", (-1, 3), (-1, 2), {"weight": (2, 3)}, 6),
        ("linear", (1, -1, 3), (1, -1, 2), {"weight": (2, 3)}, None),
        ("custom_layer", (3,), (3,), {}, None),
    ],
)
def test_macs(type_, x, y, constants, macs):
    arguments = {name: inline("f32", [], *shape) for name, shape in constants.items()}
    operation = op(type_, {"y": tensor("f32", *y)}, x="x", query="x", **arguments)
    assert compute(build.program([operation], x, y)).macs == macs


def test_a_transposed_operand_is_summed_along_its_other_axis():
    arguments = {"y": inline("f32", [], 3, 2), "transpose_x": inline("bool", [1])}
    operation = op("matmul", {"y": tensor("f32", 5, 2)}, x="x", **arguments)
    assert compute(build.program([operation], (3, 5), (5, 2))).macs == 30


@pytest.mark.parametrize(
    ("type_", "shape", "macs"),
    [("reshape", (-1, 3), None), ("tile", (-1, 2, 3), None), ("relu", (-1, 2, 3), 24)],
)
def test_a_dynamic_dimension_is_the_batch_only_where_that_follows(type_, shape, macs):
    result = (*shape[:-1], 4)
    operations = [
        op(type_, {"t": tensor("f32", *shape)}, x="x"),
        op("linear", {"y": tensor("f32", *result)}, x="t", weight=inline("f32", [], 4, 3)),
    ]
    assert compute(build.program(operations, (-1, 2, 3), result)).macs == macs


@pytest.mark.parametrize(
    ("scale_shape", "offset", "expected"),
    [
        ((2, 1, 1), inline("i4", b"\x1f", 2, 1, 1), {"axis": 0, "zero_point": [-1, 1]}),
        ((2, 1, 1), inline("f32", [-1, 1], 2, 1, 1), {"axis": 0, "zero_point": [-1, 1]}),
        (
            (2, 1, 1),
            inline("f32", [0.5, 1], 2, 1, 1),
            {"axis": 0, "scheme": "float_zero_point", "parameters": {"zero_point": [0.5, 1]}},
        ),
        (
            (1, 2, 1),
            inline("i8", b"\1\2", 1, 2, 1),
            {"zero_point": [1, 2], "scheme": "blockwise", "parameters": {"scale_shape": [1, 2, 1]}},
        ),
    ],
)
def test_scales_inside_a_program_are_listed(scale_shape, offset, expected):
    arguments = {"data": inline("i8", bytes(16), 2, 4, 2), "offset": offset}
    arguments["scale"] = inline("f32", [1, 2], *scale_shape)
    operation = op("constexpr_blockwise_shift_scale", {"y": tensor("f32", 2, 4, 2)}, **arguments)
    quants = reading.model(encode(build.program([operation], (1,), (2, 4, 2)))).quant_info
    assert quants == {"y.data": modelfmt.Quant(dtype="INT8", scale=[1, 2], **expected)}


def test_indices_of_three_bits_are_read_as_bytes(tmp_path):
    blobs = build.Blobs()
    indices, table = blobs.add(b"abc", "u3", 8), inline("f32", range(8), 1, 8, 1)
    operation = op("constexpr_lut_to_dense", {"y": tensor("f32", 8)}, indices=indices, lut=table)
    path = saved(build.package(build.program([operation], (1,), (8,)), blobs), tmp_path)
    with modelfmt.open(path) as file:
        assert file.weights().raw("y.indices") == b"abc"
        assert file.models["main"].quant_info["y.indices"].parameters["table"] == list(range(8))
        with pytest.raises(modelfmt.UnsupportedFileError, match="UINT3"):
            file.weights()["y.indices"]


# Neural networks and pipelines


def test_a_networks_weights_and_their_quantization():
    data = SAMPLES["classifier.mlmodel"]
    submodel = reading.program(data).submodels[0]
    assert [(w.tensor.name, w.tensor.dtype, w.tensor.shape) for w in submodel.weights] == [
        ("conv.weights", "UINT4", (2, 3, 1, 1)),
        ("conv.bias", "UINT8", (2,)),
        ("norm.gamma", "FLOAT32", (2,)),
        ("norm.beta", "FLOAT16", (2,)),
    ]
    filters, bias = submodel.model.quant_info.values()
    assert (filters.scale, filters.axis, filters.parameters) == ((0.5, 0.25), 0, {"bias": [-1, 0]})
    assert (bias.scheme, bias.parameters) == ("lookup_table", {"table": [0.5, 1.5]})
    assert submodel.model.info["labels"] == ["cat", "dog"]
    assert submodel.graph().parameters == 12
    with modelfmt.open(data) as file:  # Reading its bits in our order would swap each pair.
        assert file.weights().raw("conv.weights") == b"\x01\x23\x45"
        with pytest.raises(modelfmt.UnsupportedFileError, match="raw"):
            file.weights()["conv.weights"]


def test_an_old_network_has_five_dimensions_inside_and_no_shapes_after_an_unknown_rule():
    convolution = {1: 2, 2: 3, 90: build.floats(range(54))}
    layers = [
        build.layer("conv", 100, convolution, "x", "a"),
        build.layer("concat", 320, {}, "aa", "b"),
        build.layer("flatten", 301, {}, "b", "y"),
        build.layer("crop", 190, {}, "b", "c"),
        build.layer("relu", 130, {}, "c", "z"),
    ]
    data = encode(
        build.model(500, {1: layers}, {"x": array(3, 5, 6)}, {"y": array(), "z": array()})
    )
    shapes = [layer.shapes[0] for layer in reading.graph(data).layers()]
    assert shapes == [(1, 1, 2, 3, 4), (1, 1, 4, 3, 4), (1, 1, 48, 1, 1), None, None]
    assert reading.model(data).outputs["y"].shape is None


def test_floats_that_are_written_one_by_one_are_only_listed():
    data = encode(build.dense(weights={1: [Float(n) for n in range(6)]}))
    assert reading.weights(data) == {"fc.weights": None, "fc.bias": build.floats([7, 8])[1]}


def test_a_weight_that_does_not_fit_its_layer_is_flat_and_has_no_macs():
    stored = build.dense(weights=build.floats(range(5)))
    found = reading.program(encode(stored))
    assert found.submodels[0].weights[0].tensor.shape == (5,)
    assert "'fc.weights': the size does not fit" in found.warnings[0]
    assert (compute(stored).macs, compute(build.dense()).macs) == (None, 6)


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        (build.model(500, {1: build.layer("n", 1999, {}, "x", "y")}, {}, {}), "layer_1999"),
        (build.model(2999, {}, {}, {}), "model_2999"),
    ],
)
def test_a_newer_type_is_listed_and_hides_the_totals(stored, name):
    assert reading.operator_rows(encode(stored)) == [(name, 1, None, False, None)]
    assert compute(stored).parameters is None


def test_a_pipeline_is_one_graph_whose_stages_name_their_weights():
    data = SAMPLES["pipeline.mlmodel"]
    model, layers = reading.model(data), reading.graph(data).layers()
    assert (model.info["stages"], model.info["labels"]) == (["pipeline", "glmClassifier"], [3, 5])
    assert [(layer.name, layer.op, layer.inputs[0], layer.macs) for layer in layers] == [
        ("first/model0/fc", "innerProduct", "x", 6),
        ("last", "glmClassifier", "y", None),
    ]
    assert list(reading.weights(data)) == ["first/model0/fc.weights", "first/model0/fc.bias"]
    assert (model.mem_usage.weights, model.mem_usage.inout) == (None, 12 + 8)


def nested_pipelines(depth):
    stored = build.dense()
    for _ in range(depth):
        stored = encode(build.pipeline([stored], {"x": array(3)}, {"y": array(2)}))
    return stored


def nested_blocks(depth):
    operation = const("y", inline("f32", [1], 1))
    for _ in range(depth):
        inner = encode(build.block([operation], ["y"]))
        operation = op("cond", {"y": tensor("f32", 1)}, [inner])
    return encode(build.program([operation], (1,), (1,)))


def nested_loops(depth):
    network = {}
    for _ in range(depth):
        network = encode({1: build.layer("loop", 615, {4: network}, [], [])})
    return encode(build.model(500, network, {}, {}))


@pytest.mark.parametrize("nested", [nested_pipelines, nested_blocks, nested_loops])
def test_nesting_is_limited(nested):
    assert reading.operator_rows(nested(MAX_NESTING))
    for depth in (MAX_NESTING + 1, 2000):
        with pytest.raises(modelfmt.UnsupportedFileError, match=f"limit of {MAX_NESTING}"):
            reading.model(nested(depth))


def test_a_long_name_cannot_be_repeated_without_end():
    custom = build.layer("n" * 10_000, 500, {20: [{30: b"1"}] * 10_000}, "x", "y")
    with pytest.raises(modelfmt.DamagedFileError, match="far more than its size"):
        reading.model(encode(build.model(500, {1: custom}, {}, {})))


# Packages


def test_a_package_comes_back_whole(package, tmp_path):
    (package / "Data/com.apple.CoreML/Metadata.json").write_text("{}")
    (package / "README.md").write_text("Notes")
    assert modelfmt_cli("pack", package, "-o", tmp_path / "m").code == 0
    assert modelfmt_cli("extract", tmp_path / "m", "-o", tmp_path / "y.mlpackage").code == 0
    assert contents(tmp_path / "y.mlpackage") == contents(package)


def test_a_package_opens_by_any_name_and_by_its_manifest(package, tmp_path):
    expected = report("--input", package)
    renamed = shutil.copytree(package, tmp_path / "renamed")
    assert report("--input", renamed) == report("--input", renamed / "Manifest.json") == expected
    assert report("--input", f"{package}/") == report("--input", package / MODEL) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved(package, encoding):
    expected, manifest = report("--input", package), package / "Manifest.json"
    manifest.write_text(manifest.read_text(), encoding, newline="\r\n")
    assert report("--input", package) == report("--input", manifest) == expected


def test_a_networks_weights_are_found_inside_a_package(tmp_path):
    with modelfmt.open(saved(build.bundles()["network"], tmp_path)) as file:
        assert file.weights()["fc.weights"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_package_on_a_server_is_outlined_in_a_few_requests(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    blobs = build.Blobs()
    constants = [
        const(name, blobs.add(bytes(1 << 18), "f32", 1 << 16)) for name in "abcdefghijklmnoy"
    ]
    files = build.package(build.program(constants, (1,), (1 << 16,)), blobs)
    with Server() as server:
        url, *_ = (server.add(f"x.mlpackage/{name}", data) for name, data in files.items())
        outline = report("--input", "--output", url)
        assert len(server.requests) < 8
        modelfmt.pack(url, tmp_path / "m", sync=False)
    assert outline == report("--input", "--output", tmp_path / "m")
    modelfmt.extract(tmp_path / "m", tmp_path / "back")
    assert contents(tmp_path / "back") == files


def test_missing_files_are_named(package, tmp_path):
    whole = report("--weights", package)["weights"]
    (package / WEIGHTS).unlink()
    outcome = readmodel("--weights", package)
    assert (outcome.json["weights"], WEIGHTS in outcome.stderr) == (whole, True)
    for command in (["verify"], ["pack", "-o", tmp_path / "m"]):
        outcome = modelfmt_cli(*command, package)
        assert outcome.code == 3
        assert f"{WEIGHTS}' is missing" in outcome.stdout + outcome.stderr
    (package / MODEL).unlink()
    assert_refused(readmodel(package), MODEL, "is missing")


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (bytes(400), "no weight starts at"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"", "truncated"),
    ],
)
def test_a_wrong_file_of_weights_is_named(package, weights, words):
    (package / WEIGHTS).write_bytes(weights)
    for flag in ("--input", "--all"):
        assert_refused(readmodel(flag, package), package / WEIGHTS, words)


def test_a_blob_of_another_size_is_refused(tmp_path):
    blobs = build.Blobs()
    stored = build.program([const("y", blobs.add(bytes(8), "f32", 3))], (1,), (3,))
    path = saved(build.package(stored, blobs), tmp_path)
    assert_refused(readmodel("--all", path), "'y' needs 12 bytes")


@pytest.mark.parametrize("path", ["../../../outside", "/outside", "C:\\outside", "..\\..\\..\\out"])
def test_a_path_that_leaves_the_package_is_refused(tmp_path, path):
    files = build.package(build.dense(), path=path)
    assert_refused(readmodel(saved(files, tmp_path)), "leaves the model's folder")
    for blobs in (build.Blobs(path), build.Blobs(f"@model_path/{path}")):
        files = build.package(build.two_functions(blobs), blobs)
        assert_refused(readmodel(saved(files, tmp_path)), "leaves the model's folder")


def test_a_link_that_leaves_the_package_is_refused(package, tmp_path):
    (package / WEIGHTS).rename(tmp_path / "outside")
    (package / WEIGHTS).symlink_to(tmp_path / "outside")
    assert_refused(readmodel(package), "leaves the model's folder")


@pytest.mark.parametrize(
    "manifest", ["", "[]", "{}", '{"itemInfoEntries": {"A": 1}, "rootModelIdentifier": "A"}']
)
def test_a_damaged_manifest_is_named(package, manifest):
    (package / "Manifest.json").write_text(manifest)
    assert_refused(readmodel(package), package / "Manifest.json", "is damaged")


def test_a_compiled_model_is_only_named(tmp_path):
    files = {"coremldata.bin": b"\xf6\1\0\0", "model.mil": b"program(1.0)", "metadata.json": b"[]"}
    folder = save(files, tmp_path / "x.mlmodelc").parent
    assert_refused(readmodel(folder), "a compiled Core ML folder")


# Detection


@pytest.mark.parametrize("sample", SAMPLES)
def test_no_part_of_a_model_is_taken_for_onnx(sample):
    data = SAMPLES[sample]
    found = Counter(detected(data[:size]) for size in range(1, len(data) + 1))
    assert found.keys() == {None, "coreml"}
    assert found[None] < 10


def test_a_model_is_found_after_a_long_description(tmp_path):
    data = encode({1: 4, 2: {100: {1: "words " * 600_000}}, 10: 1, 500: {}})
    (tmp_path / "model.onnx").write_bytes(data)
    assert report("--info", tmp_path / "model.onnx")["info"]["format"] == "coreml"


@pytest.mark.parametrize("producer", ["pytorch", "R", "R1\n", "\n\3\n\1x"])
def test_onnx_is_not_taken_for_core_ml_whatever_its_producer(producer):
    graph = {1: {1: "x", 2: "y", 4: "Relu"}}
    assert detected(encode({1: 8, 2: producer, 7: graph, 8: {2: 17}, 500: {}})) == "onnx"


def test_no_part_of_an_onnx_model_is_taken_for_core_ml():
    for data in onnx.samples().values():
        assert "coreml" not in {detected(data[:size]) for size in range(1, min(len(data), 600))}


def test_other_json_is_no_manifest():
    assert detected(json.dumps({"info": {"itemInfoEntries": 1}}).encode()) is None
    assert detected(json.dumps({"itemInfoEntries": 1, "info": {}}).encode()) is None


def test_reading_onnx_does_not_import_this_reader(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(next(iter(onnx.samples().values())))
    code = "import sys, modelfmt; modelfmt.open(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert "modelfmt.vendors.onnx" in modules
    assert "modelfmt.vendors.coreml" not in modules
