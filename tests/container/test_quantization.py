"""Bulky quantization lies in the payload: small, exact, checked, and read only if it is needed."""

import json
import pickle
import random
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import zstandard
from blake3 import blake3
from hypothesis import given, settings, strategies as st

import modelfmt
from modelfmt import DamagedFileError, Model, Quant
from modelfmt.container import quantization
from tests.container.samples import (
    decode_with_flatc,
    forge,
    int4_onnx,
    metadata_of,
    write_quantized,
)
from tests.http_server import Server
from tests.support import assert_refused, readmodel, report, shared

pytestmark = pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")  # for odd scales

FILLER = {"filler": Quant(scale=[1] * 300, axis=0)}  # It makes any model's quantization bulky.


def write(path, quants, weights=()):
    with modelfmt.Writer(path, sync=False) as writer:
        writer.add(Model(quant_info=quants), weights=weights)
    return path


def assert_packs_small_and_exactly(program, path, **options):
    size = len(program) if isinstance(program, bytes) else program.stat().st_size
    assert modelfmt.pack(program, path, sync=False, **options).size <= 1.15 * size
    assert repr(modelfmt.open(path).model) == repr(modelfmt.open(program).model)
    assert modelfmt.verify(path).ok
    modelfmt.pack(path, again := path.with_name("again"), sync=False, **options)
    assert again.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["vww_96_int8.tflite", "person_detect.tflite"])
def test_a_model_for_a_microcontroller_stays_small(tmp_path, name):
    assert_packs_small_and_exactly(shared(f"corpus/tflite/{name}"), tmp_path / "m")


@pytest.mark.parametrize("options", [{}, {"share": True}, {"compress": True}], ids=str)
@pytest.mark.parametrize("scale_type", [np.float32, np.float16])
def test_a_model_of_int4_blocks_stays_small_and_so_do_its_edits(tmp_path, scale_type, options):
    assert_packs_small_and_exactly(int4_onnx(scale_type), path := tmp_path / "m", **options)
    before = path.stat().st_size
    modelfmt.edit(path, set={"stage": "beta"})
    assert path.stat().st_size - before < 10_000


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_scales_take_their_own_width_or_nothing_if_a_weight_holds_them(tmp_path, dtype):
    scales = np.random.default_rng(0).uniform(0.01, 1, 20_000).astype(dtype)
    quants = {"w": Quant(scale=scales, axis=0)}
    for weights in ({}, {"w.scale": scales}):
        path = write(tmp_path / "m", quants, weights)
        assert path.stat().st_size < scales.nbytes + 2000
        assert modelfmt.open(path).model.quant_info == quants


def test_a_million_equal_scales_are_within_the_limit_of_compression(tmp_path):
    quants = {"w": Quant(scale=(0.5,) * 10**6, zero_point=(8,) * 10**6, axis=0)}
    assert write(tmp_path / "m", quants).stat().st_size < 15_000
    assert modelfmt.open(tmp_path / "m").model.quant_info == quants


@st.composite
def quants(draw):
    width, bits = draw(st.sampled_from([16, 32, 64])), draw(st.sampled_from([3, 7, 8, 16, 31, 63]))
    reals = st.floats(width=width, allow_nan=False, allow_infinity=False)
    zeros = st.integers(draw(st.sampled_from([0, -(2**bits)])), 2**bits - 1)
    scale = draw(st.none() | st.lists(reals, min_size=1, max_size=20))
    count = len(scale) if scale else draw(st.integers(0, 2))
    return Quant(
        scale=scale,
        zero_point=draw(st.none() | st.lists(zeros, min_size=count, max_size=count)),
        axis=draw(st.integers(-2, 2)),
        scale_from=draw(st.none() | st.text(max_size=2)),
        parameters=draw(st.dictionaries(st.text(max_size=2), st.booleans() | reals | zeros)),
    )


@settings(max_examples=60)
@given(st.dictionaries(st.text(max_size=3), quants(), max_size=4))
def test_any_quantization_comes_back_exactly(tmp_path_factory, given_quants):
    path = write(tmp_path_factory.mktemp("quant") / "m", given_quants | FILLER)
    assert repr(modelfmt.open(path).model.quant_info) == repr(given_quants | FILLER)


def test_a_little_quantization_stays_in_the_metadata_at_format_1_0(tmp_path):
    assert write(tmp_path / "m", {"w": Quant(scale=[1, 2], axis=0)}).read_bytes()[10] == 0
    assert write(tmp_path / "m", FILLER).read_bytes()[10] == 1


def test_a_model_outlives_its_file_as_an_immutable_value(tmp_path):
    with modelfmt.open(path := write_quantized(tmp_path / "m")) as file:
        model = file.model
        assert file.weights().tensor("w").quant is model.quant_info["w"]
    path.write_bytes(b"")
    assert list(model.quant_info) == ["w", "x", "bias"]
    assert {model: 1}[pickle.loads(pickle.dumps(model))] == 1
    with pytest.raises(TypeError, match="read-only"):
        model.quant_info["w"] = Quant()


@pytest.mark.parametrize("compress", [False, True])
def test_a_model_can_be_asked_for_after_its_file_is_closed(tmp_path, compress):
    expected = modelfmt.open(path := write_quantized(tmp_path / "m", compress=compress)).model
    with modelfmt.open(path) as file:
        models, weights = file.models, file.weights()
    file.close()
    path.write_bytes(b"")
    assert weights.tensor("w").quant == expected.quant_info["w"]
    assert file.model == models["net"] == expected
    assert modelfmt.from_report(modelfmt.to_report(file)) == expected


def test_closing_neither_fails_on_damage_nor_downloads(tmp_path):
    data = (path := write_quantized(tmp_path / "m")).read_bytes()
    path.write_bytes(data.replace(zstandard.FRAME_HEADER, bytes(4)))
    with modelfmt.open(path) as file:
        assert file.weights()["w"].all()
    modelfmt.pack(int4_onnx(), path, sync=False)
    with Server() as server:
        with modelfmt.open(server.add("m.bin", path.read_bytes())):
            requests = len(server.requests)
        assert len(server.requests) == requests


def test_the_specification_is_enough_to_find_a_scale(tmp_path):
    data = write_quantized(tmp_path / "m").read_bytes()
    metadata = decode_with_flatc(metadata_of(data), tmp_path)
    (model,), segments = metadata["models"], metadata["segments"]
    assert [quant["tensor"] for quant in model["quant_info"]] == ["x"]
    frame = b"".join(
        data[segments["offset"][index] :][: segments["size"][index]]
        for index in model["inner_quant"]
    )
    content = zstandard.decompress(frame)
    end = 4 + int.from_bytes(content[:4], "little")
    document = json.loads(content[4:end])
    assert document["tensors"]["x"] is None
    assert document["tensors"]["w"]["scale"] == {"dtype": "FLOAT32", "weight": 1}
    borrowed = modelfmt.open(data).weights().raw("w.scale")
    assert document["borrowed_digest"] == blake3(borrowed).hexdigest()
    assert document["tensors"]["bias"]["scale"] == {"dtype": "FLOAT64", "count": 256}
    planes = np.frombuffer(content[end:][: 256 * 8], np.uint8).reshape(8, 256)
    assert planes.T.tobytes() == (np.arange(256) % 5 + 0.1).tobytes()


def test_the_inputs_cost_no_more_of_a_url_than_a_small_model_does(tmp_path):
    def cost(matrices, flag):
        modelfmt.pack(int4_onnx(matrices=matrices), tmp_path / "m", sync=False)
        with Server() as server:
            report(flag, server.add("m.bin", (tmp_path / "m").read_bytes()))
            return len(server.requests), server.body_bytes

    (few_requests, few_bytes), (requests, body_bytes) = cost(1, "--input"), cost(12, "--input")
    assert requests == few_requests
    assert body_bytes < few_bytes + 5000


def test_what_does_not_show_it_does_not_read_it(tmp_path):
    path = write_quantized(tmp_path / "m")
    expected = report("--input", "--mem_usage", path)
    path.write_bytes(path.read_bytes().replace(zstandard.FRAME_HEADER, bytes(4)))
    assert report("--input", "--mem_usage", path) == expected
    assert "0.25" in readmodel("--pretty", path).stdout
    with Server() as server:  # A local file would be verified first.
        url = server.add("m.bin", path.read_bytes())
        assert modelfmt.fit(url, memory=1 << 30).to_json()["ok"] is False  # Its memory is unknown.
    modelfmt.edit(path, set={"a": 1}, spec={"info": {"b": 2}})
    assert_refused(readmodel("--quant_info", path), path, "the quantization of 'net' is damaged")
    assert "the quantization of 'net' is damaged" in modelfmt.verify(path).problems[0]


def test_a_damaged_scale_is_found_even_where_weights_go_unchecked(tmp_path):
    data = write_quantized(tmp_path / "m").read_bytes()
    damaged = data.replace(struct.pack("<f", 3 / 64), struct.pack("<f", 5 / 64))
    with pytest.raises(DamagedFileError, match="the weights that hold its numbers"):
        modelfmt.to_report(modelfmt.open(damaged, verify=False))


def test_printing_it_imports_no_numpy(tmp_path):
    modelfmt.pack(int4_onnx(matrices=1), path := tmp_path / "m", sync=False)
    script = "import sys, readmodel.main as m; m.main(sys.argv[1:]); print('numpy' in sys.modules)"
    command = [sys.executable, "-c", script, "--all", path]
    assert subprocess.check_output(command, text=True).endswith("}\nFalse\n")


def forged(path, monkeypatch, frame):
    """A container with right digests, whose inner quantization is these bytes."""
    monkeypatch.setattr(quantization, "encode", lambda *arguments: frame)
    return write(path, {}, {"odd": np.zeros(3, np.uint8), "large": np.zeros(1 << 16, np.uint8)})


def frame_of(tensors, numbers=b"", borrowed=b""):
    text = json.dumps({"tensors": tensors, "borrowed_digest": blake3(borrowed).hexdigest()})
    return zstandard.compress(struct.pack("<I", len(text)) + text.encode() + numbers)


def scale(**place):
    return {"t": {"scale": {"dtype": "FLOAT16", **place}}}


FORGERIES = {
    "not a zstd frame": b"text",
    "a size that is allowed": zstandard.compress(bytes(1 << 20)),
    "does not declare": zstandard.ZstdCompressor(write_content_size=False).compress(b"x"),
    "does not list": frame_of([]),
    "its tensors": frame_of({"t": 1}),
    "no type": frame_of(scale(dtype="INT8", count=1), b"1"),
    "not as many": frame_of(scale(count=2**60)),
    "at least 0": frame_of(scale(count=-1)),
    "entry 2 of a list of 2": frame_of(scale(weight=2)),
    "more numbers than its size allows": frame_of(scale(weight=1), borrowed=bytes(1 << 16)),
    "a weight of 3 bytes": frame_of(scale(weight=0), borrowed=bytes(3)),
    "finite": frame_of(scale(count=1), b"\x00\x7c"),
    "one value where there is no axis": frame_of(scale(count=2), bytes(4)),
    "not an object": frame_of({"t": {"parameters": [1]}}),
    "valid Unicode": frame_of({"\ud800": {}}),
}


@pytest.mark.parametrize("words", FORGERIES)
def test_impossible_content_under_right_digests_is_damage(tmp_path, monkeypatch, words):
    path = forged(tmp_path / "m", monkeypatch, FORGERIES[words])
    assert_refused(readmodel("--all", path), path, "the quantization of 'main' is damaged", words)
    assert words in modelfmt.verify(path).problems[0]


def test_repeating_a_segment_does_not_raise_the_limit_on_its_numbers(tmp_path, monkeypatch):
    frame = frame_of(scale(count=1 << 22), bytes(1 << 23))
    data = forged(tmp_path / "m", monkeypatch, frame).read_bytes()

    def repeat(metadata):
        metadata["models"][0]["inner_quant"] *= 1000

    with pytest.raises(DamagedFileError, match="far more than its size can hold"):
        modelfmt.to_report(modelfmt.open(forge(data, tmp_path, repeat)))


def test_any_json_value_in_any_field_gives_a_model_or_damage(tmp_path, monkeypatch):
    values = [None, True, -1, 1, 2**70, 0.5, "", "FLOAT16", [], [[]], {}, {"a": None}]
    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        place = {"dtype": "FLOAT16", "count": 1}
        entry = {"scale": place}
        owner, keys = rng.choice([(place, ["dtype", "count", "weight"]), (entry, Quant.__slots__)])
        owner[rng.choice(keys)] = rng.choice(values)
        path = forged(tmp_path / "m", monkeypatch, frame_of({"t": entry}, b"\x00\x3c"))
        outcomes.add(code := readmodel("--all", path).code)
        assert modelfmt.verify(path).ok == (code == 0)
    assert outcomes == {0, 3}
