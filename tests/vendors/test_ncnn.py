"""ncnn's param files and their `.bin`, against the corpus and against the `ncnn` package."""

import math
from collections import Counter

import ncnn
import numpy as np
import pytest

import modelfmt
from modelfmt import DamagedFileError, ModelWarning
from modelfmt.errors import UnknownFormatError
from modelfmt.vendors.ncnn.param import LAYER_TYPES
from tests.support import assert_refused, modelfmt_cli, readmodel, report, shared
from tests.vendors import reading
from tests.vendors.builders import openvino
from tests.vendors.builders.ncnn import (
    CLASSIFIER,
    CLASSIFIER_BIN,
    QUANTIZED,
    QUANTIZED_BIN,
    WITH_CUSTOM,
    binary_param,
    bundles,
    floats,
    padded,
    ramp,
    raw,
    tagged,
    text_param,
    words,
)
from tests.vendors.test_corpus import listed
from tests.vendors.test_mutation import save

CORPUS = {name: entry for name, entry in listed("corpus-runtimes").items() if "/ncnn/" in name}
FORMS = {"direct": None, "plain": {}, "compressed": {"compress": True}}
INPUT = "Input in 0 1 x"


@pytest.fixture
def saved(tmp_path):
    """Write a model's two files, and return the path of the first."""
    return lambda lines, data: save({"m.param": text_param(*lines), "m.bin": data}, tmp_path)


def loaded_by_ncnn(path):
    """The network as ncnn loads it, set to compute in plain floats, or None if it refuses."""
    net = ncnn.Net()
    for option in ("fp16_storage", "fp16_packed", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    net.opt.num_threads = 1
    load_param = net.load_param_bin if path.suffix == ".bin" else net.load_param
    assert load_param(str(path)) == 0
    return None if net.load_model(str(path.with_name("m.bin"))) else net


def run_by_ncnn(path, array):
    """Each output of a model of one input."""
    net = loaded_by_ncnn(path)
    with net.create_extractor() as extractor:
        extractor.input(net.input_indexes()[0], ncnn.Mat(array).clone())
        return [np.array(extractor.extract(index)[1]) for index in net.output_indexes()]


@pytest.mark.filterwarnings("ignore:.*mobilenet_int8_hints.bin' is missing")
@pytest.mark.parametrize("options", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("name", CORPUS)
def test_the_corpus(tmp_path, name, options):
    path = original = shared(name)
    if options is not None:
        path = modelfmt.pack(path, tmp_path / "m", sync=False, **options).file
    found, expected = report(path, "--all", "--weights"), CORPUS[name]
    for side in ("input", "output"):
        wanted = [(t.get("name") or f"#{t['index']}", t.get("shape")) for t in expected[side]]
        assert [(tensor["name"], tensor["shape"]) for tensor in found[side]] == wanted
    assert {row["op"]: row["count"] for row in found["operators"]} == expected["operators"]
    assert len(found["weights"]) == expected.get("weight_count", 0)
    assert found["mem_usage"]["weights"] == expected.get("weight_bytes")
    files = [original, *(shared(f"corpus-runtimes/{n}") for n in expected.get("companions", ()))]
    assert len(modelfmt.extract(path, tmp_path / "back").files) == len(files)
    for file in files:
        assert (tmp_path / "back" / file.name).read_bytes() == file.read_bytes()


def test_mobilenet_has_the_macs_of_its_paper():
    found = report("--all", shared("corpus-runtimes/ncnn/mobilenet_int8_hints.param"))
    assert round(found["compute"]["macs"] / 1e6) == 569


# The graph


@pytest.mark.parametrize("form", [text_param, binary_param])
def test_its_inputs_outputs_and_layers_are_those_that_ncnn_finds(tmp_path, form):
    name = "m.param" if form is text_param else "m.param.bin"
    path = save({name: form(*CLASSIFIER), "m.bin": CLASSIFIER_BIN}, tmp_path)
    found, net = report("--all", "--layers", path), loaded_by_ncnn(path)
    names = [*net.input_names(), *net.output_names()]
    if form is binary_param:
        names = [f"#{index}" for index in (*net.input_indexes(), *net.output_indexes())]
    assert [tensor["name"] for tensor in (*found["input"], *found["output"])] == names
    outputs = run_by_ncnn(path, ramp(*found["input"][0]["shape"]))
    assert [tensor["shape"] for tensor in found["output"]] == [[*each.shape] for each in outputs]
    assert [row["op"] for row in found["layers"]] == [line.split()[0] for line in CLASSIFIER]
    assert found["compute"] == {"parameters": 108 + 4 + 16 + 725, "macs": 144 * 27 + 720}


def test_the_numbers_of_the_types_are_ncnns():
    numbers = {name: ncnn.layer_to_index(name) for name in LAYER_TYPES}
    assert numbers == {name: index for index, name in enumerate(LAYER_TYPES)}


def test_no_dtype_is_stated_so_the_memory_of_blobs_is_an_estimate(saved):
    found = report("--all", saved(CLASSIFIER, CLASSIFIER_BIN))
    assert {tensor["dtype"] for tensor in (*found["input"], *found["output"])} == {None}
    memory = found["mem_usage"]
    assert (memory["inout"], memory["basis"]["inout"]) == (4 * (192 + 144 + 5), "estimated")
    assert memory["weights"] == len(CLASSIFIER_BIN) - 2 * 4


@pytest.mark.parametrize(
    ("parameters", "shape"),
    [
        ("", None),
        ("0=7", (7,)),
        ("0=7 1=5", (5, 7)),
        ("0=7 1=5 2=3", (3, 5, 7)),
        ("0=7 1=5 11=2 2=3", (3, 2, 5, 7)),
        ("2=3", (3, -1, -1)),
        ("0=-1 1=32 2=1", (1, 32, -1)),
        ("0=3 1=227 2=227 -23330=4,3,7,5,3", (3, 5, 7)),
        ("-23330=5,3,7,5,1,3", (3, 5, 7)),
        ("30=4,7,5,2,3", (3, 2, 5, 7)),
        ("30=2,7,5,1,", (5, 7)),
        ("-23330=4,4,7,5,3", None),
        ("-23330=4,0,0,0,0 0=7", (7,)),
    ],
)
def test_an_inputs_shape_is_outermost_first(parameters, shape):
    assert reading.model(text_param(f"{INPUT} {parameters}")).inputs["x"].shape == shape


@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        ("ConvolutionDepthWise l 1 1 x y 0=8 1=3 6=144 7=2 30=3,4,3,8", 96 * 18),
        ("Deconvolution l 1 1 x y 0=8 1=2 3=2 6=128", 120 * 8 * 4),
        ("DeconvolutionDepthWise l 1 1 x y 0=8 1=2 6=64 7=2", 120 * 4 * 4),
        ("Convolution l 2 1 x k y 19=1 30=3,4,3,2", 24 * 36),
        ("Convolution l 1 1 x y 0=8 1=1 6=32", None),
        ("Gemm l 1 1 m y 5=1 8=9 9=6 30=2,9,5,1", 45 * 6),
        ("Gemm l 2 1 m k y 2=1 30=2,9,6,1", 54 * 5),
        ("MatMul l 2 1 m k y 30=2,9,5,1", 45 * 6),
        ("GRU l 1 1 m y 0=2 1=72 2=2", 5 * 2 * 6 * (6 + 2)),
        ("SDPA l 3 1 x m k y 30=2,9,5,1", None),
        ("Focus l 1 1 x y 30=2,9,5,1", None),
        ("ReLU l 1 1 x y", 0),
    ],
)
@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")
def test_macs(layer, macs):
    inputs = (f"{INPUT} 0=6 1=5 2=4", "Input m 0 1 m 0=6 1=5", "Input k 0 1 k 0=3 1=3 11=4 2=2")
    assert reading.graph(text_param(*inputs, layer)).nodes[-1].macs() == macs


def test_names_that_repeat_are_told_apart(saved):
    lines = (INPUT, "Bias b 1 1 x y 0=1", "Bias b 1 1 y y 0=1")
    with modelfmt.open(saved(lines, floats(1, 2))) as file:
        assert {name: w[0] for name, w in file.weights().items()} == {"b.bias": 1, "b#2.bias": 2}
        assert [tensor.name for tensor in file.model.outputs] == ["y#2"]


# The weights. A shape is that of a tagged FLOAT32 array; `R` marks a raw one.


def R(*shape):  # noqa: N802
    return raw(ramp(*shape)), shape


def I(*shape):  # noqa: E743, N802
    return tagged(ramp(*shape, dtype="int8")), shape


def P(*shape):  # noqa: N802
    return raw(ramp(*shape, dtype="uint8")), shape


MATRICES = [(4, 6), R(4), (4, 3), R(4), (4, 5), R(4), (6, 4), R(6)]
LAYERS = {
    "BatchNorm 0=3": [R(3)] * 4,
    "Bias 0=3": [R(3)],
    "Convolution 0=2 1=3 11=1 5=1 6=30": [(2, 5, 1, 3), R(2)],
    "Convolution 0=3 1=1 6=9 8=102": [I(3, 3, 1, 1), R(3), R(1), R(1)],
    "Convolution 0=2 1=1 5=1 6=2 19=1": [],
    "Convolution1D 0=2 1=3 5=1 6=30": [(2, 5, 3), R(2)],
    "Convolution3D 0=2 1=3 11=2 21=1 6=60": [(2, 5, 1, 2, 3)],
    "ConvolutionDepthWise 0=4 1=3 6=72 7=2 8=101": [I(4, 2, 3, 3), R(2), R(1), R(1)],
    "ConvolutionDepthWise 0=4 1=3 5=1 6=36 7=4 8=2": [I(4, 1, 3, 3), R(4), R(1), R(1)],
    "ConvolutionDepthWise1D 0=4 1=3 6=12 7=4": [(4, 1, 3)],
    "ConvolutionDepthWise3D 0=2 1=2 6=16 7=2": [(2, 1, 2, 2, 2)],
    "Deconvolution 0=2 1=2 5=1 6=24 19=1": [(2, 3, 2, 2), R(2)],
    "Deconvolution 0=2 1=2 6=24 28=1": [],
    "Deconvolution1D 0=2 1=2 6=12": [(2, 3, 2)],
    "Deconvolution3D 0=2 1=1 6=6 19=1": [(2, 3, 1, 1, 1)],
    "DeconvolutionDepthWise 0=2 1=2 6=8 7=2": [(2, 1, 2, 2)],
    "DeconvolutionDepthWise1D 0=2 1=2 6=4 7=2": [(2, 1, 2)],
    "DeconvolutionDepthWise3D 0=2 1=1 5=1 6=2 7=2": [(2, 1, 1, 1, 1), R(2)],
    "DeformableConv2D 0=2 1=1 5=1 6=6": [(2, 3, 1, 1), R(2)],
    "Dequantize 1=3": [R(1), R(3)],
    "Embed 0=3 1=5 2=1 3=15 18=2": [I(5, 3), R(3), R(1)],
    "Gemm 4=1 6=1 7=2 8=3 9=4 10=3": [(2, 4), (2, 3)],
    "Gemm 2=1 4=1 7=2 9=4 18=2": [I(4, 2), R(2)],
    "Gemm 3=1 5=1 6=1 8=3 9=4 10=4 18=2": [I(3, 4), (1, 3), R(1)],
    "Gemm 5=1 6=1 8=3 9=4 10=-1": [(4, 3)],
    "Gemm 3=1 5=1 8=3 9=40 18=610": [P(3, 30), R(3, 2), R(40)],
    "GroupNorm 0=2 1=4": [R(4)] * 2,
    "GroupNorm 0=2 1=4 3=0": [],
    "GRU 0=2 1=60 2=2": [(2, 6, 5), (2, 4, 2), (2, 6, 2)],
    "InnerProduct 0=2 1=1 2=6 8=2": [I(2, 3), R(2), R(2), R(1)],
    "InstanceNorm 0=3": [R(3)] * 2,
    "LayerNorm 0=3": [R(3)] * 2,
    "LayerNorm 0=3 2=0": [],
    "LSTM 0=2 1=60 3=3": [(1, 12, 5), (1, 4, 3), (1, 12, 2), (1, 2, 3)],
    "LSTM 0=2 1=80 2=2 8=2": [I(2, 8, 5), (2, 4, 2), I(2, 8, 2), R(2, 8), R(2, 8)],
    "MemoryData 0=2 1=3 11=4 2=5": [R(5, 4, 3, 2)],
    "MemoryData 0=2 1=3 21=0": [(3, 2)],
    "MemoryData 0=5 21=3": [P(5)],
    "MemoryData": [],
    "MultiHeadAttention 0=4 2=24 3=3 4=5": MATRICES,
    "MultiHeadAttention 0=4 2=16 18=2": [I(4, 4), R(4)] * 4 + [R(4)] * 3 + [R(1)],
    "MultiHeadAttention 0=4 2=16 18=410": [P(4, 2), R(4)] * 4 + [R(4, 1)] * 4 + [R(4)] * 4,
    "Normalize 3=3": [R(3)],
    "Padding 6=3": [R(3)],
    "Padding 0=1": [],
    "PReLU 0=3": [R(3)],
    "Quantize 1=3": [R(1)],
    "Requantize 0=2 2=3": [R(2), R(1), R(3)],
    "RMSNorm 0=3": [R(3)],
    "RNN 0=2 1=10": [(1, 2, 5), (1, 1, 2), (1, 2, 2)],
    "Scale 0=3 1=1": [R(3)] * 2,
    "Scale 0=-233 1=1": [],
}


@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_loads_as_many_bytes_as_in_ncnn(saved, layer):
    type_, _, parameters = layer.partition(" ")
    arrays = [a if isinstance(a[0], bytes) else (tagged(ramp(*a)), a) for a in LAYERS[layer]]
    lines = (INPUT, f"{type_} l 1 1 x y {parameters}", "Bias last 1 1 y z 0=1")
    data = b"".join(stored for stored, _ in arrays) + floats(9)
    assert loaded_by_ncnn(saved(lines, data[:-1])) is None
    path = saved(lines, data)
    assert loaded_by_ncnn(path)
    with modelfmt.open(path) as file:
        *found, last = file.weights().values()
        assert [array.shape for array in found] == [shape for _, shape in arrays]
        assert all((array == ramp(*array.shape)).all() for array in found)
        assert last == [9]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_weights_are_those_that_ncnn_computes_with(saved, dtype):
    lines = (INPUT, "Convolution c 1 1 x y 0=3 1=3 11=1 6=45")
    path, image = saved(lines, tagged(ramp(45, dtype=dtype))), ramp(5, 1, 3)
    with modelfmt.open(path) as file:
        weight = file.weights()["c.weight"]
        assert weight.dtype.name == dtype
        ours = np.tensordot(weight.astype("float32"), image, 3)
    assert run_by_ncnn(path, image)[0].ravel() == pytest.approx(ours)


def test_scales_are_the_inverse_of_ncnns_multipliers(saved):
    path, image = saved(QUANTIZED, QUANTIZED_BIN), np.full((3, 1, 1), 4, "float32")
    with modelfmt.open(path) as file:
        quants = file.model.quant_info
        first, second = (
            file.weights()[name][..., 0, 0] * np.array(quants[name].scale)[:, None]
            for name in ("conv.weight", "grouped.weight")
        )
    assert {name: quant.scale for name, quant in quants.items()} == {
        "conv.weight": (1 / 2, 1 / 4, 1 / 8, 1 / 16),
        "a": (1 / 4,),
        "grouped.weight": (1 / 2, 1 / 2, 1 / 8, 1 / 8),
    }
    groups = (first @ image.ravel()).reshape(2, 2).repeat(2, axis=0)
    assert run_by_ncnn(path, image)[0].ravel() == pytest.approx((second * groups).sum(axis=1))


@pytest.mark.parametrize(
    ("weight", "multiplier", "scale"),
    [("int8", 0, (0,)), ("int8", math.inf, (0,)), ("int8", math.nan, None), ("float32", 2, "none")],
)
def test_unusual_scales(saved, weight, multiplier, scale):
    data = tagged(ramp(4, dtype=weight)) + floats(multiplier, 1)
    with modelfmt.open(saved((INPUT, "InnerProduct l 1 1 x y 0=1 2=4 8=2"), data)) as file:
        quant = file.model.quant_info.get("l.weight")
        assert (quant.scale if quant else "none") == scale


def test_a_recurrent_layer_has_a_scale_for_each_row_of_each_direction(saved):
    data = I(2, 1, 3)[0] + tagged(ramp(2)) + I(2, 1, 1)[0] + floats(2, 4, 8, 16)
    with modelfmt.open(saved((INPUT, "RNN l 1 1 x y 0=1 1=6 2=2 8=2"), data)) as file:
        quant = file.model.quant_info["l.weight_xc"]
        assert (quant.scale, quant.axis, quant.block_size) == ((1 / 2, 1 / 4), 2, 3)


def test_a_weight_with_a_codebook_is_only_listed(saved):
    data = words(256) + raw(ramp(256)) + padded(bytes(6))
    path = saved((INPUT, "InnerProduct l 1 1 x y 0=2 2=6"), data)
    assert loaded_by_ncnn(path)
    (weight,) = report("--weights", path)["weights"]
    assert (weight["shape"], weight["offset"]) == ([2, 3], None)
    assert modelfmt.verify(modelfmt.pack(path, path.with_name("packed"), share=True).file).ok


def test_a_custom_layer_without_weights_does_not_stop_the_walk(saved):
    found = report("--all", "--weights", saved(WITH_CUSTOM, CLASSIFIER_BIN))
    assert [row["op"] for row in found["operators"] if row["custom"]] == ["Focus"]
    assert len(found["weights"]) == 8
    assert found["compute"] == {"parameters": 853, "macs": None, "macs_at_least": 4608}


@pytest.mark.parametrize(
    ("lines", "data", "reason"),
    [
        (WITH_CUSTOM, floats(1.5, 2.5) + CLASSIFIER_BIN, "a custom layer, such as 'focus'"),
        (WITH_CUSTOM, tagged(ramp(3)) + CLASSIFIER_BIN, "a custom layer"),
        (CLASSIFIER, CLASSIFIER_BIN + bytes(4), "another model"),
    ],
    ids=["raw", "tagged", "longer"],
)
def test_weights_that_cannot_be_walked_are_one_blob(saved, lines, data, reason):
    with pytest.warns(ModelWarning, match=reason):
        file = modelfmt.open(saved(lines, data))
    with file:
        assert {name: w.tobytes() for name, w in file.weights().items()} == {"weights": data}
        assert modelfmt.to_report(file)["compute"]["parameters"] is None


# Files that are missing, cut or saved otherwise


def test_without_its_bin_it_reads_and_packs_but_does_not_verify(tmp_path):
    path = save({"m.param": text_param(*CLASSIFIER)}, tmp_path)
    outcome = readmodel("--all", path)
    assert "'m.bin' is missing" in outcome.stderr
    assert outcome.json["mem_usage"]["weights"] is None
    assert outcome.json["compute"]["parameters"] == 853
    verified = modelfmt_cli("verify", path)
    assert verified.code != 0
    assert "'m.bin' is missing" in verified.stdout + verified.stderr
    packed = modelfmt_cli("pack", path, "-o", tmp_path / "packed")
    assert (packed.code, "'m.bin' is missing" in packed.stderr) == (0, True)


@pytest.mark.parametrize("is_beside", [False, True], ids=["alone", "beside another"])
@pytest.mark.parametrize(
    "files",
    [bundles()["classifier"], bundles()["binary"], openvino.bundles()["classifier"]],
    ids=["param", "param.bin", "xml"],
)
def test_an_attached_bin_is_packed_as_the_weights(tmp_path, files, is_beside):
    whole = save(files, tmp_path / "other")
    beside = {"m.bin": b"stale"} if is_beside else {}
    path = save({whole.name: files[whole.name], **beside}, tmp_path)
    outcome = modelfmt_cli("pack", path, "--attach", whole.parent / "m.bin", "-o", tmp_path / "a")
    assert (outcome.code, "is packed in place of" in outcome.stderr) == (0, is_beside)
    modelfmt.pack(whole, tmp_path / "b")
    attached, plain = (report(tmp_path / name, "--all", "--weights") for name in "ab")
    assert attached == plain
    assert attached["weights"]
    assert [(file["name"], file["role"]) for file in attached["files"][1:]] == [("m.bin", "data")]


def test_a_model_without_weights_needs_no_bin(tmp_path):
    files = {"m.param": text_param(INPUT, "ReLU r 1 1 x y")}
    assert modelfmt.verify(save(files, tmp_path)).ok
    packed = modelfmt.pack(save(files | {"m.bin": b""}, tmp_path), tmp_path / "packed")
    assert packed.files == ("m.param", "m.bin")


@pytest.mark.parametrize(
    "names", [("a.ncnn.param", "a.ncnn.bin"), ("A.PARAM", "A.BIN"), ("a.proto", "a.bin")]
)
def test_the_bin_has_the_same_stem(tmp_path, names):
    files = dict(zip(names, (text_param(*CLASSIFIER), CLASSIFIER_BIN), strict=True))
    with modelfmt.open(save(files, tmp_path)) as file:
        assert len(file.weights()) == 8


def test_a_param_named_as_a_bin_is_not_its_own_weights(tmp_path):
    with pytest.warns(ModelWarning, match="missing"):
        modelfmt.open(save({"m.bin": binary_param(*CLASSIFIER)}, tmp_path)).close()


@pytest.mark.parametrize("lines", [CLASSIFIER, WITH_CUSTOM], ids=["plain", "custom"])
def test_a_bin_cut_anywhere_is_truncated(saved, lines):
    for length in (*range(0, len(CLASSIFIER_BIN), 101), len(CLASSIFIER_BIN) - 1):
        path = saved(lines, CLASSIFIER_BIN[:length])
        with pytest.raises(DamagedFileError, match=f"truncated.*found {length} bytes") as caught:
            modelfmt.open(path)
        assert caught.value.file == str(path.with_suffix(".bin"))


def test_a_git_lfs_pointer_is_no_bin(saved):
    path = saved(QUANTIZED, b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64)
    assert_refused(readmodel(path), "m.bin", "git lfs pull")


@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")
@pytest.mark.parametrize("form", [text_param, binary_param])
def test_a_param_cut_anywhere_is_truncated(tmp_path, form):
    data = form(*CLASSIFIER)
    for length in range(7, len(data.rstrip(b"\n"))):
        path = save({"m.param": data[:length], "m.bin": CLASSIFIER_BIN}, tmp_path)
        with pytest.raises(DamagedFileError, match="truncated"):
            modelfmt.open(path)


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "gbk": lambda text: text.encode("gbk"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "spacing": lambda text: ("\n" + text.replace(" ", "\t").replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "terminated": lambda text: text.encode() + b"\0",
}


@pytest.mark.parametrize("encode", SAVED_AS.values(), ids=SAVED_AS)
def test_text_saved_otherwise_reads_like_a_clean_one(saved, encode):
    path = saved([line.replace("scores", "分类结果") for line in CLASSIFIER], CLASSIFIER_BIN)
    clean = report("--input", "--output", "--layers", "--weights", path)
    path.write_bytes(encode(path.read_text("utf-8")))
    assert report("--input", "--output", "--layers", "--weights", path) == clean


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (text_param(INPUT).replace(b"1 1\n", b"2000000 1\n"), "from 1 to 1,000,000"),
        (text_param(INPUT, "ReLU r 1 1 x y").replace(b"2 2", b"2 1"), "1 blobs, but has 2"),
        (text_param(f"{INPUT} 32=1"), "invalid parameter, '32=1'"),
        (text_param(f"{INPUT} 0=1.5"), "no integer as its parameter 0"),
        (text_param(INPUT, "Bias b 1 1 x y 0=-4"), r"'b' gives its bias the shape \[-4\]"),
        (text_param(INPUT, "Convolution c 1 1 x y 0=2 1=3 6=20"), "20 is no multiple of 2 x 3 x 3"),
        (words(7767517, 1, 1, 16, 0, 1, 5, -233), "a blob that is not among the 1"),
        (words(7767517, 1, 1, 16, 0, 1, 0, 40, 1, -233), "invalid id 40"),
    ],
    ids=range(8),
)
def test_damage_is_named(data, cause):
    with pytest.raises(DamagedFileError, match=cause):
        modelfmt.open(data)


def test_layers_after_the_stated_count_are_ignored_as_ncnn_does():
    data = text_param(INPUT, "ReLU r 1 1 x y") + b"ReLU s 1 1 y z\n"
    with pytest.warns(ModelWarning, match="ignores the 1 line"), modelfmt.open(data) as file:
        assert Counter(row.op for row in file.layers()) == {"Input": 1, "ReLU": 1}


def test_files_with_the_same_magic_are_not_taken_for_it(tmp_path):
    pnnx = save({"m.pnnx.param": text_param("pnnx.Input in 0 1 0 #0=(1,3)f32")}, tmp_path)
    assert_refused(readmodel(pnnx), "PNNX's own graph", ".ncnn.param")
    with pytest.raises(UnknownFormatError):
        modelfmt.open(b"7767517\n7767518\n7767519\n7767520\n")


@pytest.mark.parametrize(
    ("sample", "entry"), [("classifier", "m.param"), ("binary", "m.param.bin")]
)
def test_its_bin_points_at_the_param_beside_it(tmp_path, sample, entry):
    path = save(bundles()[sample], tmp_path)
    assert_refused(readmodel(tmp_path / "m.bin"), "unknown format", f"ncnn model {entry!r}")
    path.write_text("notes")
    assert_refused(readmodel(tmp_path / "m.bin"), "unknown format", "can wrap it")


def test_openvinos_bin_points_at_its_xml(tmp_path):
    path = save(next(iter(openvino.bundles().values())), tmp_path)
    assert_refused(readmodel(path.with_suffix(".bin")), f"OpenVINO IR model {path.name!r}")
