"""onnxruntime's `.ort`, against the ONNX files that it converts and against its own answers."""

import pytest

import modelfmt
from modelfmt import DamagedFileError, ModelWarning, UnsupportedFileError
from tests.support import FIXTURES, report, shared
from tests.vendors import reading
from tests.vendors.builders import onnx
from tests.vendors.builders.ort import (
    FLOAT,
    branching,
    converted,
    graph,
    node,
    quantized,
    rare_constants,
    session,
    tensor,
    tensor_type,
)
from tests.vendors.test_corpus import assert_agrees, listed

CORPUS = {
    name: entry
    for name, entry in listed("corpus-runtimes").items()
    if name.endswith((".ort", "expected.json"))
}
FORMS = {"direct": None, "plain": {}, "compressed": {"compress": True}}
ONNX_CORPUS = [name for name in listed("corpus") if name.endswith((".onnx", "expected.json"))]


def counts(rows):
    return {row["op"]: sum(r["count"] for r in rows if r["op"] == row["op"]) for row in rows}


@pytest.mark.parametrize("options", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("name", CORPUS)
def test_the_corpus(tmp_path, name, options):
    path = original = shared(name)
    if options is not None:
        path = modelfmt.pack(path, tmp_path / "m", sync=False, **options).file
    found, expected = report(path, "--all", "--weights"), CORPUS[name]
    assert_agrees(found, expected)
    assert found["info"]["format_version"] == int(expected["version"])
    assert counts([r for r in found["operators"] if not r.get("nested")]) == expected["operators"]
    assert counts(found["operators"]) == expected.get("all_graphs", expected["operators"])
    assert len(found["weights"]) == expected["weight_count"]
    assert found["mem_usage"]["weights"] == expected["weight_bytes"]
    modelfmt.extract(path, tmp_path / "back")
    assert (tmp_path / "back" / original.name).read_bytes() == original.read_bytes()


def assert_same_model(source):
    with modelfmt.open(source) as before, modelfmt.open(converted(source)) as after:
        assert (after.format, after.model.inputs) == ("ort", before.model.inputs)
        assert after.model.outputs == before.model.outputs
        assert after.model.quant_info == before.model.quant_info
        assert after.model.info.get("metadata") == before.model.info.get("metadata")
        old, new = (modelfmt.to_report(file)["compute"] for file in (before, after))
        assert new["parameters"] == old["parameters"]
        assert old["macs"] in (None, new["macs"])
        ours, theirs = after.weights(), before.weights()
        for weight in modelfmt.to_report(before, weights=True)["weights"]:
            if weight["offset"] is not None:
                assert ours.raw(weight["name"]) == theirs.raw(weight["name"])


@pytest.mark.parametrize("name", ONNX_CORPUS)
def test_a_converted_file_of_the_corpus_is_the_same_model(name):
    assert_same_model(str(shared(name)))


@pytest.mark.parametrize("name", ["convnet", "quantized_io", "per_axis", "packed_matmul"])
def test_a_converted_file_is_the_same_model(name):
    assert_same_model(onnx.samples()[name])


def test_fused_nodes_keep_their_macs_and_run_in_order():
    source = str(FIXTURES / "colors.onnx")
    with modelfmt.open(converted(source, "ORT_ENABLE_EXTENDED")) as file:
        assert "FusedConv" in [layer.op for layer in file.layers()]
        ready = {*file.weights(), *(tensor.name for tensor in file.model.inputs)}
        for layer in file.layers():
            assert ready >= set(layer.inputs)
            ready.update(layer.outputs)
        assert modelfmt.to_report(file)["compute"] == report(source, "--all")["compute"]


def test_a_node_runs_after_those_that_feed_its_branches():
    data = branching()
    layers = reading.graph(data).layers()
    # While the If runs, it has c, relu and y.
    assert [(layer.op, layer.live_bytes) for layer in layers] == [("Relu", 17), ("If", 17)]
    assert sorted(reading.weights(data).values()) == [b"12345678", b"abcdefgh"]
    assert reading.model(data).inputs["c"].shape == ()


def test_dimensions_scales_and_the_opsets_in_use():
    model = reading.model(quantized())
    (x,), (y,) = model.inputs, model.outputs
    assert (x.shape, x.dim_names) == ((-1, 2), ("batch", None))
    assert (y.shape, y.dim_names) == ((-1, 2), None)
    assert (x.quant.scale, x.quant.axis) == ((0.5, 2.0), 1)
    assert (model.info["format_version"], model.info["opsets"]) == (5, {"ai.onnx": 17})


def test_other_types_and_constants():
    model = reading.model(rare_constants())
    assert (model.inputs[0].shape, model.outputs[0].dtype) == (None, "MAP<INT64,SEQUENCE<FLOAT32>>")
    assert reading.weights(rare_constants()) == {"words": None, "e": b"", "sparse": None}
    assert model.mem_usage.weights == 400 + len("catmouse")


def holding(*constants, nodes=(), version="6"):
    return session(graph([*nodes], [], [], initializers=constants), version)


def test_an_external_initializer_is_only_listed():
    with pytest.warns(ModelWarning, match="'w': .* a file that it does not name"):
        file = modelfmt.open(holding(tensor("w", FLOAT, [1000], external=0)))
    assert file.model.mem_usage.weights == 4000
    with pytest.raises(UnsupportedFileError, match="elsewhere"):
        file.weights().raw("w")


def test_an_initializer_that_is_defined_twice_is_read_with_a_warning():
    twice = holding(tensor("w", FLOAT, [1], bytes(4)), tensor("w", FLOAT, [2], bytes(8)))
    with pytest.warns(ModelWarning, match="'w': defined more than once; the last definition"):
        assert modelfmt.open(twice).weights()["w"].shape == (2,)


def test_a_dimension_below_minus_one_is_read_with_a_warning():
    data = session(graph([], ["x"], ["x"], {"x": tensor_type(FLOAT, [-2, 3])}))
    with pytest.warns(ModelWarning, match="'x': a dimension below -1 is read as unknown"):
        assert modelfmt.open(data).model.inputs[0].shape == (-1, 3)


def test_a_newer_version_is_read_with_a_warning():
    with pytest.warns(ModelWarning, match="'7': this version is read as if it were version 6"):
        assert modelfmt.open(holding(version="7")).model.info["format_version"] == 7


def nest(depth, fan_out=1):
    inner = graph([], [], [])
    for _ in range(depth):
        inner = graph([node("If", [], [], body=inner)] * fan_out, [], [])
    return session(inner)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (holding(tensor("w", FLOAT, [2], bytes(7))), "'w' has 7 bytes, and its shape takes 8"),
        (holding(tensor("w", FLOAT, [-1])), "has the shape"),
        (holding(nodes=[node("A", ["b"], ["a"]), node("B", ["a"], ["b"])]), "its own result"),
        (session(graph([], ["x"], [], {"x": tensor_type(FLOAT, [1] * 33)})), "limit of 32"),
        (session(None), "no graph"),
        (nest(40), "nest deeper than the limit"),
        (nest(30, fan_out=2), "far more than its size can hold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_model_is_refused(data, words):
    with pytest.raises((DamagedFileError, UnsupportedFileError), match=f"ORT file.*{words}"):
        modelfmt.open(data)


def test_a_download_that_is_cut_anywhere_is_truncated():
    data = converted(onnx.samples()["convnet"])
    for size in range(8, len(data) - 8, 7):
        with pytest.raises(DamagedFileError, match="ORT file is truncated"):
            modelfmt.open(data[:size])
