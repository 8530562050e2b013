import json
import struct

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import modelfmt
from modelfmt.model.dtypes import BITS
from modelfmt.vendors.safetensors import DTYPES
from tests.support import assert_refused, modelfmt_cli, readmodel, report, shared
from tests.vendors.builders.safetensors import by_hand, samples


@pytest.mark.parametrize("name", ["jfk-codes", "silero_vad_16k"])
def test_weights_equal_the_librarys_directly_and_packed(tmp_path, name):
    path = shared(f"corpus/safetensors/{name}.safetensors")
    modelfmt.pack(path, tmp_path / "m")
    for location in (path, tmp_path / "m"):
        with modelfmt.open(location) as ours, safetensors.safe_open(path, "numpy") as theirs:
            assert list(ours.weights()) == theirs.keys()
            for key, array in ours.weights().items():
                np.testing.assert_array_equal(array, theirs.get_tensor(key), strict=True)
                assert location == path or array.ctypes.data % 64 == 0


@pytest.mark.parametrize(("code", "dtype"), DTYPES.items())
def test_every_dtype_is_one_that_the_library_takes_at_that_size(code, dtype):
    size = BITS[dtype]
    data = by_hand({"w": {"dtype": code, "shape": [8], "data_offsets": [0, size]}}, bytes(size))
    assert safetensors.deserialize(data)[0][1]["dtype"] == code
    array = modelfmt.open(data).weights()["w"]
    assert (array.dtype.name.upper(), array.shape) == (dtype, (8,))


def test_metadata_and_four_bit_values():
    assert modelfmt.open(samples()["plain"]).model.info["metadata"] == {"format": "pt"}
    assert modelfmt.open(samples()["four_bits"]).weights()["w"].tolist() == [[0.5, 1], [1.5, 2]]


@pytest.mark.parametrize("blank", [b" ", b" " * 7, b"\r\n\t " * 1000])
def test_blanks_around_the_header_are_allowed_as_by_the_library(blank):
    header = blank.join([b"", b"{", b'"w":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}', b""])
    data = struct.pack("<Q", len(header)) + header + b"ab"
    assert (
        modelfmt.open(data).weights()["w"].tobytes() == safetensors.deserialize(data)[0][1]["data"]
    )


@pytest.fixture
def index(tmp_path):
    save_file({"z": np.arange(3.0)}, tmp_path / "one.safetensors")
    save_file({"a": np.arange(2)}, tmp_path / "two.safetensors")
    weight_map = {"z": "one.safetensors", "a": "two.safetensors"}
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": weight_map}), "utf-16")
    return tmp_path / "index.json"


def test_a_sharded_model_is_read_and_packed_by_its_index(index, tmp_path):
    modelfmt.pack(index, tmp_path / "m")
    assert report("--weights", index) == report("--weights", tmp_path / "m")
    with modelfmt.open(tmp_path / "m") as file:
        assert {n: a.tolist() for n, a in file.weights().items()} == {"a": [0, 1], "z": [0, 1, 2]}
        assert len(file.files()) == 3
        for name, stored in file.files().items():
            assert stored.read() == (tmp_path / name).read_bytes()


def test_an_index_may_hold_what_python_writes_for_a_number_that_is_none(index):
    metadata = {"total_size": 40, "loss": float("nan")}
    index.write_text(json.dumps(json.loads(index.read_bytes()) | {"metadata": metadata}))
    found = report("--mem_usage", index)
    assert found["info"]["metadata"] == {"total_size": 40, "loss": "NaN"}
    assert (found["mem_usage"]["weights"], found["mem_usage"]["basis"]["weights"]) == (
        40,
        "computed",
    )


def test_an_index_of_pickled_shards_is_not_called_damaged(tmp_path):
    (tmp_path / "index.json").write_text('{"weight_map": {"w": "pytorch_model-1.bin"}}')
    (tmp_path / "pytorch_model-1.bin").write_bytes(b"PK\3\4" + bytes(60))
    with pytest.raises(modelfmt.UnsupportedFileError, match="shard is not safetensors"):
        modelfmt.open(tmp_path / "index.json")


def test_a_cut_missing_or_outside_shard_is_named(index, tmp_path):
    shard = tmp_path / "two.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_refused(readmodel(index), shard, "truncated")
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(readmodel(index), shard, "LFS")
    shard.unlink()
    assert_refused(readmodel(index), shard, "No such file")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/i.json").write_text('{"weight_map": {"z": "../one.safetensors"}}')
    assert_refused(readmodel(tmp_path / "inner/i.json"), "leaves the model's folder")


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "U8", "shape": [3], "data_offsets": [0, 4]},
        {"dtype": "U8", "shape": [3], "data_offsets": [1, 4]},
        {"dtype": "U8", "shape": [-1], "data_offsets": [0, 4]},
        {"dtype": "U8", "shape": ["4"], "data_offsets": [0, 4]},
        {"dtype": "U8", "shape": [4]},
        None,
    ],
)
def test_what_the_library_refuses_is_refused(entry):
    data = by_hand({"w": entry}, bytes(4))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    with pytest.raises(modelfmt.DamagedFileError, match="safetensors file is damaged"):
        modelfmt.open(data)


@pytest.mark.parametrize("flags", [[], ["--compress"]])
def test_bytes_after_the_last_tensor_get_a_warning_and_are_packed(tmp_path, flags):
    path, array = tmp_path / "m.safetensors", np.arange(6, dtype=np.float32).reshape(2, 3)
    save_file({"w": array}, path)
    path.write_bytes(data := path.read_bytes() + b"signed\r\nby\r\nsomeone\r\n")
    with pytest.warns(modelfmt.ModelWarning, match="21 bytes after the last tensor"):
        np.testing.assert_array_equal(modelfmt.open(data).weights()["w"], array, strict=True)
    outcome = modelfmt_cli("pack", path, "-o", tmp_path / "m", *flags)
    assert (outcome.code, outcome.stderr.count("warning")) == (0, 1)
    with modelfmt.open(tmp_path / "m") as file:
        assert file.files()[path.name].read() == data


@pytest.mark.parametrize("line_feeds", [1, 2, 50])
def test_a_copy_in_text_mode_is_not_taken_for_trailing_bytes(line_feeds):
    size = 4 * line_feeds
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    with pytest.raises(modelfmt.DamagedFileError):
        modelfmt.open(by_hand({"w": entry}, b"\0\n\1\2" * line_feeds).replace(b"\n", b"\r\n"))


def test_what_is_odd_about_a_shard_gets_a_warning_that_names_it(index, tmp_path):
    shard = tmp_path / "one.safetensors"
    save_file({"z": np.arange(3.0), "extra": np.arange(1)}, shard)
    shard.write_bytes(shard.read_bytes() + b"!")
    trailing, unlisted = modelfmt_cli("verify", index, "--json").json["warnings"]
    assert trailing.startswith("'one.safetensors': found 1 byte after the last tensor")
    assert unlisted.startswith("'extra': not in the index")


@pytest.mark.parametrize("length", [100_000_001, 5 << 32])
def test_a_header_over_the_limit_is_named(tmp_path, length):
    data = struct.pack("<Q", length) + b'{"w":{"dtype":"U8"'
    with pytest.raises(safetensors.SafetensorError, match="too large"):
        safetensors.deserialize(data)
    (tmp_path / "m").write_bytes(data)
    assert_refused(readmodel(tmp_path / "m"), "safetensors header", f"{length:,}", "100,000,000")


def test_no_length_of_header_is_taken_for_the_start_of_another_format():
    """Several formats are first tried by one or two bytes, such as `<`, `{` or a space."""
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    for length in [*range(len(header), 1024), 0x3C00, 0x3700, 0xFEFF, 0xFFFE, 0xBFBBEF]:
        data = length.to_bytes(8, "little") + header.ljust(length) + b"!"
        with modelfmt.open(data) as file:
            assert (file.format, bytes(file.weights()["w"])) == ("safetensors", b"!")
