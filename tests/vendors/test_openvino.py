"""OpenVINO IR: files built here, other people's files, and what OpenVINO itself reads."""

import random
import sys
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

import modelfmt
from modelfmt.buffers.quantization import dequantize
from modelfmt.vendors.openvino import document, quantization
from tests.http_server import Server
from tests.support import FIXTURES, assert_refused, modelfmt_cli, readmodel, report, shared
from tests.vendors.builders.openvino import Net, classifier, entries, relu, stateful, tag
from tests.vendors.test_corpus import listed
from tests.vendors.test_mutation import save, try_sample

EXPECTED = {name: each for name, each in listed("corpus-runtimes").items() if "/openvino/" in name}


@pytest.fixture
def saved(tmp_path):
    return lambda net, *extra, **options: save(net.files(*extra, **options), tmp_path)


@pytest.fixture
def described(saved):
    return lambda *net, **options: report("--all", "--weights", "--layers", saved(*net, **options))


def counts(found, *, nested=False):
    total = Counter()
    for row in found["operators"]:
        if nested or not row.get("nested"):
            total[row["op"]] += row["count"]
    return total


def summary(tensors):
    return [(tensor["name"], tensor["dtype"], tensor["shape"]) for tensor in tensors]


# Other people's files


def assert_agrees(found, expected):
    for side in ("input", "output"):
        for tensor, wanted in zip(found[side], expected[side], strict=True):
            assert tensor["name"] == wanted.get("name", "#0")
            assert (tensor["dtype"], tensor["shape"]) == (wanted["dtype"], wanted.get("shape"))
            assert tensor["format"] == f"FMT_{wanted.get('layout', 'ND')}"
            if "bounds" in wanted:
                bounds = found["info"]["lower_bounds"][tensor["name"]], tensor["upper_bound"]
                assert np.transpose(bounds).tolist() == wanted["bounds"]
    assert len(found["weights"]) == expected["weight_count"]
    assert found["mem_usage"]["weights"] == expected["weight_bytes"]
    assert counts(found) == expected["operators"]
    assert counts(found, nested=True) == expected.get("all_graphs", expected["operators"])


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("compress", [False, True])
def test_the_corpus_agrees_directly_and_packed_and_comes_back_whole(tmp_path, name, compress):
    path = shared(name)
    modelfmt.pack(path, tmp_path / "packed", compress=compress, sync=False)
    for file in (path, tmp_path / "packed"):
        assert_agrees(report("--all", "--weights", file), EXPECTED[name])
    modelfmt.extract(tmp_path / "packed", tmp_path / "back")
    for file in (path, path.with_suffix(".bin")):
        assert (tmp_path / "back" / file.name).read_bytes() == file.read_bytes()


# Inputs, outputs and state


@pytest.mark.parametrize(
    ("declared", "shape", "lower", "upper"),
    [
        ("2, 3", [2, 3], None, None),
        ("?,-1,4..4", [-1, -1, 4], [0, 0, 4], [-1, -1, 4]),
        ("..8,3", [-1, 3], [0, 3], [8, 3]),
        ("[2..8,16..]", [-1, -1], [2, 16], [8, -1]),
        ("", [], None, None),
        ("...", None, None, None),
    ],
)
def test_an_input_has_its_declared_shape(described, declared, shape, lower, upper):
    found = described(relu(shape=shape or (), declared=declared))
    assert found["input"][0]["shape"] == found["output"][0]["shape"] == shape
    assert found["input"][0].get("upper_bound") == upper
    assert found["info"].get("lower_bounds", {}).get("x") == lower


def test_a_weights_fractional_zero_point_is_listed_with_its_scheme(saved):
    net = Net()
    weight = net.dequantize(net.const([1, 2], "u8", name="w"), [0.5], [1.5])
    with modelfmt.open(saved(net.output(net.add("Add", [net.input("x", [2]), weight])))) as file:
        quant = file.model.quant_info["w"]
    assert (quant.scheme, quant.parameters) == ("float_zero_point", {"zero_point": [1.5]})


@pytest.mark.parametrize(
    "rt_info",
    [
        entries("model_info", mean_values="1 " * 1025),
        entries("model_info", mean_values="1 2", reverse_input_channels="True"),
        entries("conversion_parameters", scale="1 " * 1025),
    ],
    ids=["long mean", "mean of two colors", "long scale"],
)
def test_preprocessing_for_an_impossible_number_of_channels_is_left_out(saved, rt_info):
    outcome = readmodel("--all", saved(relu(), tag("rt_info", rt_info)))
    assert (outcome.code, '"mean"' in outcome.stdout) == (0, False)
    assert "cannot be used" in outcome.stderr


def breaks(tmp_path, old, new):
    for name in "ab":
        (tmp_path / name).mkdir(exist_ok=True)
    result = modelfmt.diff(save(old.files(), tmp_path / "a"), save(new.files(), tmp_path / "b"))
    return [change.key for change in result.breaking]


@pytest.mark.parametrize(
    ("wide", "narrow", "key"),
    [
        ("?", "..8", "upper_bound"),
        ("?", "2..", "lower_bounds.x"),
        ("1..8", "2..8", "lower_bounds.x"),
    ],
)
def test_diff_calls_a_narrower_input_breaking(tmp_path, wide, narrow, key):
    wide, narrow = (relu(shape=[-1], declared=declared) for declared in (wide, narrow))
    assert breaks(tmp_path, wide, narrow) == [key]
    assert breaks(tmp_path, narrow, wide) == []


def test_giving_an_output_its_first_name_breaks_no_caller(tmp_path):
    net = Net()
    net.output(net.add("ReLU", [net.input("x", (1, 3, 4, 4))], names="logits"))
    assert breaks(tmp_path, relu(), net) == []


@pytest.mark.parametrize(
    ("layout", "format_", "dim_names"),
    [
        ("[N,H,W,C]", "FMT_NHWC", None),
        ("[N,?,?,C]", "FMT_ND", ["N", None, None, "C"]),
        ("[...,H,W]", "FMT_ND", [None, None, "H", "W"]),
        ("[N,C]", "FMT_ND", None),
    ],
)
def test_layouts(described, layout, format_, dim_names):
    tensor = described(relu(layout=layout))["input"][0]
    assert (tensor["format"], tensor.get("dim_names")) == (format_, dim_names)


def test_each_output_has_a_name_of_its_own(described):
    net = Net()
    x = net.input("x", (2,), names=r"a\,b,c")
    y = net.add("ReLU", [x], names="y")
    net.output(y).output(y, output_names="again").output(x).output(net.add("Abs", [x]))
    found = described(net.output(net.const([1, 2], name="w")))
    assert (found["input"][0]["name"], found["input"][0]["alias"]) == ("a,b", "c")
    assert [t["name"] for t in found["output"]] == ["y", "again", "a,b", "#3", "#4"]
    assert [weight["name"] for weight in found["weights"]] == ["w"]


def legacy():
    net = Net()
    x = net.input("x", (2,), "f16", names=None)
    operands = [x, net.const(0, "i64")]
    net.output(net.add("Split", operands, (1,), "f16", outputs=2, name="halves", num_splits=2))
    return net.output(net.convert(x, "i64", name="whole", names="whole:0"))


def test_version_10_names_layers_and_converts_types_as_the_runtime_does(described):
    found = described(legacy(), version=10)
    assert summary(found["input"]) == [("x", "FLOAT32", [2])]
    assert summary(found["output"]) == [("halves.1", "FLOAT32", [1]), ("whole", "INT32", [2])]
    assert found["output"][1]["alias"] == "whole:0"


def scalars_and_unknown_ranks():
    net = Net()
    x, axes = net.input("x", (-1,)), net.input("axes", (-1,), "i64")
    net.output(net.add("ReduceSum", [x, net.const([0], "i64")], (), keep_dims="false"))
    net.output(net.add("ReduceSum", [x, axes], (), keep_dims="false"))
    net.output(net.add("Squeeze", [x], ()))
    return net.output(net.add("Abs", [net.add("Reshape", [x, axes], (), special_zero="false")]))


def test_a_scalar_is_told_from_an_unknown_rank(described):
    found = described(scalars_and_unknown_ranks())
    assert [tensor["shape"] for tensor in found["output"]] == [[], None, None, None]


def test_state_and_bodies(described):
    found = described(stateful())
    assert [tensor["name"] for tensor in found["input"]] == ["x", "flag"]
    assert found["info"]["state"] == [{"name": "total", "dtype": "FLOAT32", "shape": [1, 4]}]
    assert counts(found, nested=True) - counts(found) == dict.fromkeys(
        ("Parameter", "Const", "MatMul", "Result"), 2
    )
    assert found["compute"] == {"parameters": 16 + 4, "macs": None, "macs_at_least": 0}


def test_state_counts_once_in_the_workspace(described):
    net = Net()
    total = net.add("ReadValue", [], (100,), variable_id="total")
    total = net.add("Add", [total, net.input("x", (100,))])
    net.output(net.add("Assign", [total], variable_id="total"))
    assert described(net.output(total))["mem_usage"]["workspace"] == [400]


def test_layers_may_stand_in_any_order(described):
    net = classifier()
    in_order = described(net)
    random.Random(0).shuffle(net.layers)
    shuffled = described(net)
    assert shuffled["compute"] == in_order["compute"]
    known = set()
    for layer in shuffled["layers"]:
        assert known.issuperset(layer["inputs"])
        known.update(layer["outputs"])


# Weights and quantization


def test_weights_share_bytes_and_may_be_narrower_than_a_byte(saved):
    net = relu()
    net.const([1, 2], name="a")
    net.const([[1], [2]], name="b")
    net.const(b"\x21\x0f", "i4", (3,), name="nibbles")
    net.const(b"\xa8", "u1", (5,), name="bits")
    with modelfmt.open(saved(net)) as file:
        weights = file.weights()
        assert file.model.mem_usage.weights == 8 + 2 + 1
        assert (weights["b"].tolist(), weights["nibbles"].tolist()) == ([[1], [2]], [1, 2, -1])
        assert weights.raw("bits") == b"\xa8"


def test_a_quantized_model(described):
    found = described(classifier())
    assert found["quant_info"] == {
        "rounded": {
            "dtype": "UINT8",
            "scale": [pytest.approx(0.02)],
            "zero_point": [50],
            "axis": None,
        },
        "w": {"dtype": "UINT8", "scale": [0.5, 0.25, 2], "zero_point": [1, 2, 3], "axis": 0},
    }
    assert found["compute"] == {"parameters": 12, "macs": 12}
    assert found["mem_usage"]["workspace"] == [16 + 16]  # The decompressed weights do not count.


def quantized_weight(kind):
    net, rng = Net(), np.random.default_rng(0)
    if kind == "limits":
        codes = net.const(rng.integers(255, size=(2, 3)), "u8", name="w")
        real = net.fake_quantize(net.convert(codes), 0, 254, [[-1], [-4]], [[1], [4]], levels=255)
    else:
        codes = net.const(rng.bytes(12), "u4", (2, 3, 4), name="w")
        grid = {"tensor": (), "columns": (4,), "groups": (2, 3, 1)}[kind]
        real = net.dequantize(codes, rng.random(grid), rng.integers(16, size=grid))
    return net.output(net.add("Add", [net.input("x", real.shape), real]))


def test_scales_past_the_limit_are_named(described, monkeypatch):
    monkeypatch.setattr(quantization, "MAX_LISTED_SCALES", 5)
    quant = described(quantized_weight("groups"))["quant_info"]["w"]
    assert (quant["scale"], quant["scale_from"], quant["block_size"]) == (None, "scale", 4)


def test_integer_inputs_and_outputs_have_their_scales(saved):
    net = Net()
    x = net.convert(net.input("x", (2, 2), "i8"))
    order = net.const([1, 0], "i64")
    real = net.fake_quantize(net.add("Transpose", [x, order]), -128, 127, 0, 127.5)
    codes = net.convert(net.fake_quantize(real, -2, 61.75, 0, 255), "u8")
    net.output(net.add("Transpose", [codes, order], None, "u8")).output(real)
    with modelfmt.open(saved(net)) as file:
        x, y, real = (tensor.quant for tensor in (*file.model.inputs, *file.model.outputs))
    assert (x.scale, x.zero_point, y.scale, y.zero_point) == ((0.5,), (-128,), (0.25,), (8,))
    assert real is None


def test_normalizing_an_image_is_not_quantization(described):
    net = Net()
    net.output(net.dequantize(net.input("x", (1, 4, 4, 3), "u8"), 1 / 128, 128))
    assert described(net)["quant_info"] == {}


def test_a_zero_point_between_two_levels_is_not_rounded(described):
    net = Net()
    rounded = net.fake_quantize(net.input("x", (2,)), -1, 1, -1, 1, name="rounded")
    quant = described(net.output(net.add("Abs", [rounded])))["quant_info"]["rounded"]
    assert (quant["scheme"], quant["parameters"]) == ("float_zero_point", {"zero_point": [127.5]})


def test_the_outline_is_that_of_the_whole_report(saved):
    path = saved(classifier(), tag("rt_info", entries("model_info", scale_values=2)))
    outline, whole = report("--info", "--input", "--output", path), report("--all", path)
    assert all(outline[key] == whole[key] for key in ("info", "input", "output"))


# Operators


@pytest.mark.parametrize(
    ("op", "operands", "result", "macs"),
    [
        ("Convolution", [(1, 3, 8, 8), (4, 3, 3, 3)], (1, 4, 6, 6), 144 * 27),
        ("GroupConvolution", [(1, 4, 8, 8), (2, 3, 2, 3, 3)], (1, 6, 6, 6), 216 * 18),
        ("ConvolutionBackpropData", [(1, 3, 4, 4), (3, 5, 2, 2)], (1, 5, 8, 8), 48 * 20),
        ("GroupConvolutionBackpropData", [(1, 4, 4), (2, 2, 3, 2)], (1, 6, 8), 16 * 6),
        ("MatMul", [(2, 3, 4), (4, 5)], (2, 3, 5), 30 * 4),
        ("LSTMCell", [(2, 3), (2, 5), (2, 5), (20, 3), (20, 5)], (2, 5), 2 * 160),
        ("GRUSequence", [(1, 7, 3), (1, 1, 5), (1,), (1, 15, 3), (1, 15, 5)], (1, 1, 7, 5), 840),
        ("ScaledDotProductAttention", [(2, 3, 4), (2, 5, 4), (2, 5, 6)], (2, 3, 6), 30 * 10),
        ("Einsum", [(2, 3), (3, 4)], (2, 4), None),
        ("Convert", [(2, 3)], (2, 3), 0),
    ],
)
def test_macs(described, op, operands, result, macs):
    net = Net()
    inputs = [net.input(f"x{index}", shape) for index, shape in enumerate(operands)]
    assert described(net.output(net.add(op, inputs, result)))["compute"]["macs"] == macs


@pytest.mark.parametrize(("op", "macs"), [("Reshape", 6 * 20), ("Concat", None), ("Tile", None)])
def test_a_dynamic_dimension_is_one_only_if_it_is_the_batch(described, op, macs):
    net = Net()
    x = net.add("ReLU", [net.input("x", (-1, 6, 4) if op == "Reshape" else (-1, 4))])
    rows = net.add(op, [x, x if op == "Concat" else net.const([2, 1], "i64")], (-1, 4))
    found = described(net.output(net.add("MatMul", [rows, net.weight(4, 5)], (-1, 5))))
    assert found["compute"]["macs"] == macs
    assert found["output"][0]["shape"] == [-1, 5]


def test_an_extension_is_custom_and_hides_what_it_computes(described):
    net = Net()
    operands = [net.input("text", (1,), "string"), net.const(list(b"vocabulary"), "u8")]
    found = described(net.output(net.add("Tokenizer", operands, version="extension")))
    assert [row["op"] for row in found["operators"] if row["custom"]] == ["Tokenizer"]
    assert (found["compute"]["parameters"], found["compute"]["macs"]) == (None, None)


# Metadata


@pytest.mark.parametrize("mean", ["[1,2,3]", "(1.0, 2.0, 3.0)", "other[9],x[1,2,3]"])
def test_the_converters_preprocessing_is_compiled_in(saved, mean):
    options = {"mean_values": mean, "scale": "4.0", "input_model": "/home/someone/net.onnx"}
    options |= {"output": "model/Softmax", "output_dir": "DIR", "k": r"C:\a\b", "silent": "True"}
    metadata = tag("MO_version", value="2021.4"), entries("cli_parameters", **options)
    with modelfmt.open(saved(relu(), tag("meta_data", *metadata), version=10)) as file:
        model = file.model
    step = modelfmt.Preprocess(mean=[1, 2, 3], scale=[0.25], compiled_in=True)
    assert model.preprocess == {"x": step}
    assert list(model.build_options) == ["mean_values", "scale", "output", "silent"]
    assert model.build_options["silent"] is True
    assert (model.info["version"], model.info["source_model"]) == ("2021.4", "net.onnx")


@pytest.mark.parametrize("embedded", [False, True])
def test_the_preprocessing_of_model_info_is_for_the_host_unless_embedded(saved, embedded):
    stated = {"mean_values": "1 2 3", "scale_values": 2, "reverse_input_channels": "YES"}
    stated |= {"resize_type": "fit_to_window_letterbox", "pad_value": 114, "labels": "cat dog"}
    rt_info = tag("rt_info", entries("model_info", **stated, embedded_processing=embedded))
    with modelfmt.open(saved(relu(), rt_info)) as file:
        step, labels = file.model.preprocess["x"], file.model.info["labels"]
    assert (step.mean, step.scale, step.compiled_in) == ((1, 2, 3), (0.5,), embedded)
    expected = ("BGR", None, None) if embedded else ("RGB", "letterbox", (114,))
    assert (step.color, step.resize, step.pad_value, labels) == (*expected, ["cat", "dog"])


@pytest.mark.parametrize("scale", ["0", "nan", "many"])
def test_preprocessing_that_cannot_be_used_is_left_out(saved, scale):
    rt_info = tag("rt_info", entries("model_info", scale_values=scale))
    outcome = readmodel("--all", saved(relu(), rt_info))
    assert "preprocess" not in outcome.json
    assert "left out" in outcome.stderr


# The files, as users have them


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "gbk"])
def test_any_encoding_and_line_end_reads_the_same(tmp_path, encoding):
    xml = relu("输入图像").xml().replace("?>", "?>\n<!--" + " A licence.\n" * 100 + "-->")
    clean = report("--all", save({"m.xml": xml.encode()}, tmp_path))
    other = report("--all", save({"m.xml": xml.replace("\n", "\r\n").encode(encoding)}, tmp_path))
    assert clean["input"][0]["name"] == "输入图像"
    assert {**other, "files": None} == {**clean, "files": None}


def test_names_may_be_in_capitals(tmp_path):
    files = {name.upper(): data for name, data in classifier().files().items()}
    assert modelfmt.verify(save(files, tmp_path)).ok


def test_a_missing_bin_is_named_and_a_spec_still_wraps_the_xml(tmp_path):
    path = save({"m.xml": classifier().xml().encode()}, tmp_path)
    outcome = readmodel("--all", path)
    assert "missing data file 'm.bin'" in outcome.stderr
    assert outcome.json["quant_info"]["w"]["scale_from"] == "scale"
    assert modelfmt_cli("verify", path).code == 3
    with pytest.warns(modelfmt.ModelWarning):
        modelfmt.pack(path, tmp_path / "packed", spec={"info": {"name": "mine"}})
    assert report("--info", tmp_path / "packed")["info"]["name"] == "mine"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64, "Git LFS"),
        (b"<!DOCTYPE html><html>" + b" " * 999, "HTML page"),
    ],
)
def test_a_bin_that_is_not_the_weights_is_named(tmp_path, content, words):
    path = save({**classifier().files(), "m.bin": content}, tmp_path)
    assert_refused(readmodel("--input", path), "m.bin", words)


def test_a_bin_that_is_too_long_gets_a_warning(tmp_path):
    outcome = readmodel("--input", save({**classifier().files(), "m.bin": bytes(999)}, tmp_path))
    assert (outcome.code, "may be another model's" in outcome.stderr) == (0, True)


def test_a_server_gives_the_same_report(described):
    local = described(classifier())
    with Server() as server:
        url, _ = (server.add(name, data) for name, data in classifier().files().items())
        assert report("--all", "--weights", "--layers", url) == local


def test_packing_does_not_overwrite_the_bin(saved):
    path = saved(classifier())
    assert modelfmt_cli("pack", path, "-o", path.with_suffix(".bin")).code != 0
    assert path.with_suffix(".bin").read_bytes() == classifier().weights


def test_an_old_version_is_named_and_can_be_wrapped(tmp_path):
    path = save({"m.xml": relu().xml(version=7).encode()}, tmp_path)
    assert_refused(readmodel("--input", path), "OpenVINO IR", "version 7", "--spec")
    with pytest.warns(modelfmt.ModelWarning, match="wrapped"):
        modelfmt.pack(path, tmp_path / "packed", spec={"info": {"name": "old"}})
    assert modelfmt.verify(tmp_path / "packed").ok


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("?>", '?><!DOCTYPE net [<!ENTITY a "aaaa">]>', "DOCTYPE"),
        ("?>", '?><!DOCTYPE other [<!ENTITY a "aaaa">]>', "DOCTYPE"),
        ('name="w"', 'name="&a;"', "undefined entity"),
        ("<layers>", "<a>" * 99 + "</a>" * 99 + "<layers>", "limit of 32 levels"),
        ("</edges>", "</edge>", "mismatched tag"),
        ("</net>", "", "truncated"),
        ('size="12"', 'size="11"', "layer 'w' has 11 bytes"),
        ('size="12"', 'size="-1"', "not a whole number"),
        ('shape="3,4"', 'shape="3,?"', "dynamic shape"),
        ('shape="3,4"', f'shape="{"1," * 40}1"', "limit of 32 dimensions"),
        ("<dim>3</dim>", f"<dim>{'9' * 5000}</dim>", "has the dimension"),
        ('from-layer="0"', 'from-layer="99"', "no edge joins"),
        ('from-layer="0" from-port="0"', 'from-layer="5" from-port="5"', "its own output"),
        ('<layer id="1"', '<layer id="0"', "id of another"),
        ('levels="256"', 'levels="1"', "fewer than 2 levels"),
        ('type="Result"', 'type="Abs"', "no Result"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_xml_is_refused_with_its_cause(tmp_path, old, new, words):
    files = classifier().files()
    files["m.xml"] = files["m.xml"].replace(old.encode(), new.encode())
    assert_refused(readmodel("--all", save(files, tmp_path)), "m.xml", words)


def test_a_long_name_cannot_be_repeated_without_end(saved):
    net = Net()
    x = net.input("x" * 100_000, (1,))
    path = saved(net.output(net.add("Concat", [x] * 1000, (1000,))))
    assert_refused(readmodel("--layers", path), "far more than its size")


def test_too_many_elements_are_refused(saved, monkeypatch):
    monkeypatch.setattr(document, "MAX_ELEMENTS", 50)
    assert_refused(readmodel("--all", saved(classifier())), "limit of 50 XML elements")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "unknown format"),
        ('<net version="1.16" junctionCornerDetail="5"/>', "unknown format"),
        ('<network version="11"/>', "unknown format"),
        ('<NET VERSION="11"/>', "unknown format"),
        ('<!DOCTYPE eagle SYSTEM "eagle.dtd"><eagle><net name="GND"/></eagle>', "unknown format"),
        ('<!DOCTYPE net-config SYSTEM "a.dtd"><net-config/>', "unknown format"),
        ('<!DOCTYPE html><html><net version="11">', "HTML page"),
    ],
)
def test_other_markup_is_not_taken_for_an_ir(tmp_path, content, words):
    assert_refused(readmodel("--all", save({"m.xml": content.encode()}, tmp_path)), words)


def rearranged(xml, rng):
    """Return valid XML with a few changes. Changing bytes seldom gets past the parser."""
    root = ElementTree.fromstring(xml)
    elements = list(root.iter())
    words = ["", "0", "1", "-1", "9" * 18, "?", "...", "0,3", "u8", "nf4", "f16", "extension"]
    words += ["Const", "Parameter", "Result", "Assign", "ReadValue", "Convert", "FakeQuantize"]
    words += ["Multiply", "Reshape", "Squeeze", "Concat", "Convolution", "LSTMCell"]
    for element in rng.choices(elements, k=3):
        if len(element) and rng.random() < 0.3:
            del element[rng.randrange(len(element))]
        elif element.attrib:
            element.set(rng.choice(list(element.attrib)), rng.choice(words))
        else:
            element.text = rng.choice(words[1:5])
    return ElementTree.tostring(root)


def test_any_valid_xml_gives_a_model_or_a_clear_error():
    rng = random.Random(0)
    nets = [classifier(), stateful(), legacy(), *map(quantized_weight, ("groups", "limits"))]
    outcomes = set()
    for net in rng.choices(nets, k=300):
        files = net.files(version=rng.choice([10, 11]))
        outcomes.add(try_sample({**files, "m.xml": rearranged(files["m.xml"], rng)}))
    assert outcomes == {True, False}


# OpenVINO itself


@pytest.fixture(scope="module")
def ov():
    """The package. It reports each import to its maker, unless its telemetry cannot be imported."""
    sys.modules["openvino_telemetry"] = None
    return pytest.importorskip("openvino")


def assert_reads_as_openvino(ov, path):
    theirs = ov.Core().read_model(path)
    with modelfmt.open(path) as file:
        tensors = (*file.model.inputs, *file.model.outputs)
        for tensor, port in zip(tensors, (*theirs.inputs, *theirs.outputs), strict=True):
            shape = port.partial_shape
            lengths = (each.get_length() if each.is_static else -1 for each in shape)
            assert tensor.shape == (tuple(lengths) if shape.rank.is_static else None)
            assert tensor.dtype == port.element_type.to_dtype().name.upper()
            assert not port.names or port.any_name == tensor.name
        constants = (op for op in theirs.get_ops() if op.get_type_name() == "Constant")
        weights = file.weights()
        assert {bytes(weights.raw(name)) for name in weights} == {
            op.data.tobytes() for op in constants
        }


@pytest.mark.parametrize(
    ("build", "version"), [(classifier, 11), (legacy, 10), (scalars_and_unknown_ranks, 11)]
)
def test_openvino_reads_the_same(ov, saved, build, version):
    assert_reads_as_openvino(ov, saved(build(), version=version))


@pytest.mark.parametrize("kind", ["tensor", "columns", "groups", "limits"])
def test_weights_dequantize_to_what_openvino_computes(ov, saved, kind):
    path = saved(quantized_weight(kind))
    with modelfmt.open(path) as file:
        codes, quant = file.weights()["w"], file.model.quant_info["w"]
        ours = dequantize(
            modelfmt.Tensor(name="w", dtype=quant.dtype, shape=codes.shape, quant=quant), codes
        )
    compiled = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert ours == pytest.approx(compiled(np.zeros(codes.shape, np.float32))[0], abs=1e-5)


def test_a_model_that_openvino_converts_keeps_its_figures(ov, tmp_path):
    source = FIXTURES / "colors.tflite"
    model = ov.Core().read_model(source)
    model.set_rt_info("a\1b", ["my group", "a key"])
    ov.save_model(model, tmp_path / "m.xml", compress_to_fp16=False)
    assert_reads_as_openvino(ov, tmp_path / "m.xml")
    found, original = report("--all", tmp_path / "m.xml"), report("--all", source)
    assert found["compute"]["macs"] == original["compute"]["macs"]
    assert found["info"]["metadata"]["my group"] == {"a key": r"a\x01b"}
    assert found["info"]["version"] == ov.__version__
