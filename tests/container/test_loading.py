"""`weights.load()`, `modelfmt.numpy` and `modelfmt.torch`, against safetensors and single reads."""

import itertools
import random
import struct
import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import xxhash

import modelfmt
import modelfmt.numpy
from modelfmt import DamagedFileError, Model, ModelError, ModelWarning, Tensor
from modelfmt.container import indexes
from tests.container.samples import decode_with_flatc, forge, metadata_of
from tests.format.test_version_1 import V1
from tests.support import FIXTURES, shared
from tests.vendors.test_corpus import listed

each_way = pytest.mark.parametrize(
    ("compress", "backend"), [*itertools.product([False, True], ["mmap", "pread"])]
)


def arrays(scale=1):
    """Weights of every kind. With a `scale` of 1,000, the file is mapped and checked by threads."""
    rng = np.random.default_rng(0)
    embedding = rng.normal(size=(9 * scale, 40)).astype(np.float32)
    return {
        "embed": embedding,
        "bfloat": rng.normal(size=(5 * scale, 64)).astype(ml_dtypes.bfloat16),
        "head": embedding,
        "transposed": embedding[:8].T,
        "float8": rng.normal(size=7).astype(ml_dtypes.float8_e4m3fn),
        "int4": np.array([[-8, 7, 1]], ml_dtypes.int4),
        "scalar": np.array(3, np.int64),
        "empty": np.zeros((0, 4), np.float16),
        "zeros": np.zeros(8, np.int32),
        "other zeros": np.zeros((2, 2), np.float64),
        "真": np.array([True, False]),
    }


def facts(weights):
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in weights.items()]


@each_way
@pytest.mark.parametrize("scale", [1, 1000])
def test_arrays_come_back_and_each_can_be_written_alone(tmp_path, scale, compress, backend):
    given, path = arrays(scale), tmp_path / "m"
    modelfmt.numpy.save_file(given, path, {"format": "np"}, compress=compress)
    before = path.read_bytes()
    loaded, again = (modelfmt.numpy.load_file(path, backend=backend) for _ in range(2))
    for name, array in loaded.items():
        assert facts({name: array}) == facts({name: given[name]})
        array[...] = np.ones((), array.dtype)
    assert (list(loaded), facts(again)) == (list(given), facts(given))
    with modelfmt.open(path) as file:
        assert facts(file.weights()) == facts(file.weights().load()) == facts(given)
        assert file.model.info["metadata"] == {"format": "np"}
    assert path.read_bytes() == before
    assert facts(modelfmt.numpy.load_file(before)) == facts(given)


def test_equal_weights_are_stored_once_and_a_loaded_file_can_be_replaced(tmp_path):
    given, path = arrays(1000), tmp_path / "m"
    modelfmt.numpy.save_file(given, path)
    assert path.stat().st_size < 1.05 * (given["embed"].nbytes + given["bfloat"].nbytes)
    loaded = modelfmt.numpy.load_file(path)
    loaded["head"] += 1
    modelfmt.numpy.save_file(loaded, path)
    assert facts(modelfmt.numpy.load_file(path)) == facts(given | {"head": given["head"] + 1})
    assert loaded["embed"].tobytes() == given["embed"].tobytes()


def test_the_checksums_are_the_xxh3_of_the_stored_bytes(tmp_path):
    modelfmt.numpy.save_file(arrays(1000), tmp_path / "m", compress=True)
    data = (tmp_path / "m").read_bytes()
    segments = decode_with_flatc(metadata_of(data), tmp_path)["segments"]
    ranges = zip(segments["offset"], segments["stored_size"], strict=True)
    expected = [xxhash.xxh3_64_intdigest(data[start : start + size]) for start, size in ranges]
    assert (segments["checksums"], data[10]) == (expected, 1)


def test_only_loading_is_content_with_a_checksum(tmp_path):
    modelfmt.numpy.save_file({"w": np.arange(1 << 16, dtype=np.uint8)}, tmp_path / "m")
    data = (tmp_path / "m").read_bytes()

    def with_checksum(container, value):
        def change(metadata):
            metadata["segments"]["checksums"] = [value]

        return forge(container, tmp_path, change)

    assert "weight 'w' is damaged" in modelfmt.verify(with_checksum(data, 1)).problems[0]
    altered = data[:128] + b"!" + data[129:]
    matching = with_checksum(altered, xxhash.xxh3_64_intdigest(altered[128 : 128 + (1 << 16)]))
    assert "weight 'w' is damaged" in modelfmt.verify(matching).problems[0]
    assert modelfmt.numpy.load_file(matching)["w"][0] == ord("!")
    for command in (
        lambda: modelfmt.pack(matching, tmp_path / "again"),
        lambda: modelfmt.extract(matching, tmp_path, weights=True),
        lambda: modelfmt.diff(data, matching),
    ):
        with pytest.raises(DamagedFileError, match="weight 'w' is damaged"):
            command()


def one_by_one(location):
    with modelfmt.open(location) as file:
        return dict(file.weights())


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("has_checksums", [False, True])
def test_no_changed_byte_and_no_cut_is_loaded_as_data(
    tmp_path, monkeypatch, compress, has_checksums
):
    monkeypatch.setattr(indexes, "_CHECKSUMS_FROM_BYTES", 0 if has_checksums else 1 << 30)
    given = {name: arrays()[name] for name in ("embed", "head", "int4", "empty")}
    given["ramp"] = np.arange(300, dtype=np.int32)
    modelfmt.numpy.save_file(given, path := tmp_path / "m", compress=compress)
    data, rng = path.read_bytes(), random.Random(0)
    assert data[10] == has_checksums
    for position, byte in enumerate(data):
        changed = bytes([byte ^ rng.choice([1, 2, 16, 128, 255])])
        load = rng.choice([modelfmt.numpy.load_file, one_by_one])
        with pytest.raises(DamagedFileError):
            load(data[:position])
        damaged = data[:position] + changed + data[position + 1 :]
        assert not modelfmt.verify(damaged).ok
        try:
            assert facts(load(damaged)) == facts(given), position
        except ModelError:
            continue


@each_way
def test_damage_in_a_large_file_names_the_weight(tmp_path, compress, backend):
    modelfmt.numpy.save_file(arrays(1000), path := tmp_path / "m", compress=compress)
    data = bytearray(path.read_bytes())
    data[struct.unpack_from("<Q", data, 40)[0] - 100_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamagedFileError, match="weight 'bfloat' is damaged") as caught:
        modelfmt.numpy.load_file(path, backend=backend)
    assert caught.value.file == str(path)
    if not compress:
        with modelfmt.open(path, verify=False) as file:
            assert facts(file.weights().load()) != facts(arrays(1000))


def test_a_file_that_is_cut_while_it_is_open_is_not_mapped(tmp_path):
    modelfmt.numpy.save_file(arrays(1000), path := tmp_path / "m")
    with modelfmt.open(path) as file:
        weights = file.weights()
        path.write_bytes(path.read_bytes()[:5000])
        with pytest.raises(DamagedFileError, match="truncated"):
            weights.load()


def test_segments_that_overlap_are_refused_since_their_arrays_would_too(tmp_path):
    modelfmt.numpy.save_file({"a": np.zeros(16, "u1"), "b": np.zeros(8, "u1")}, tmp_path / "m")

    def overlap(metadata):
        metadata["segments"]["offset"] = [128, 128]

    with pytest.raises(DamagedFileError, match="segments overlap"):
        modelfmt.numpy.load_file(forge((tmp_path / "m").read_bytes(), tmp_path, overlap))


@pytest.mark.parametrize(("size", "count", "compress"), [(1, 2000, False), (4, 300, True)])
def test_a_weight_that_is_repeated_without_end_is_refused(tmp_path, size, count, compress):
    modelfmt.numpy.save_file({"w": np.zeros(size << 20, "u1")}, tmp_path / "m", compress=compress)

    def repeat(metadata):
        weights = metadata["models"][0]["weights"]
        weights |= {key: weights[key] * count for key in ("kind", "segment", "size")}
        weights["names"] = list(b"".join(b"%04d" % row for row in range(count)))
        weights["name_ends"] = list(range(4, 4 * count + 1, 4))
        weights["sorted_rows"] = list(range(count))

    with pytest.raises(modelfmt.UnsupportedFileError, match="more often than the limit"):
        modelfmt.numpy.load_file(forge((tmp_path / "m").read_bytes(), tmp_path, repeat))


def test_a_block_type_is_named(tmp_path):
    block = (Tensor(name="q", dtype="Q8_0", shape=[32]), bytes(34))
    with modelfmt.Writer(tmp_path / "m") as writer:
        writer.add(Model(), weights={"q": block})
    with pytest.raises(modelfmt.UnsupportedFileError, match=r"weight 'q'.*Q8_0"):
        modelfmt.numpy.load_file(tmp_path / "m")


def test_a_weight_that_is_not_a_plain_array_is_left_out_with_a_warning():
    with pytest.warns(ModelWarning, match="left out .*_shape'.* as plain arrays"):
        assert len(modelfmt.numpy.load_file(shared("corpus/onnx/mnist.onnx"))) == 6


def assert_loads_as_single_reads_do(path):
    with warnings.catch_warnings(action="ignore"), modelfmt.open(path) as file:
        for weights in map(file.weights, file.models):
            expected, lacks_type = {}, False
            for name in weights:
                try:
                    expected[name] = weights[name]
                except modelfmt.UnsupportedFileError as error:
                    lacks_type |= "numpy has no" in error.cause or "not known" in error.cause
            if lacks_type:
                with pytest.raises(modelfmt.UnsupportedFileError):
                    weights.load()
                continue
            loaded = weights.load()
            assert list(loaded) == list(expected)
            for name, array in loaded.items():
                assert facts({name: array}) == facts({name: expected[name]})
                assert array.flags.aligned
                array[...] = np.ones((), array.dtype)


@pytest.mark.parametrize("path", sorted(V1.glob("*.bin")), ids=lambda path: path.stem)
def test_files_of_release_1_0(path):
    assert_loads_as_single_reads_do(path)


@pytest.mark.parametrize("name", listed("corpus") | listed("corpus-runtimes"))
def test_every_format_loads_directly_and_packed(tmp_path, name):
    assert_loads_as_single_reads_do(shared(name))
    if "mobilenet_int8_hints" not in name:  # It has no weights to pack.
        with warnings.catch_warnings(action="ignore"):
            modelfmt.pack(shared(name), tmp_path / "m", sync=False)
        assert_loads_as_single_reads_do(tmp_path / "m")


def test_it_loads_what_safetensors_does(tmp_path):
    given = {name: a for name, a in arrays(1000).items() if name not in ("int4", "float8")}
    safetensors.numpy.save_file({n: a.copy() for n, a in given.items()}, tmp_path / "m")
    theirs = safetensors.numpy.load_file(tmp_path / "m")
    assert sorted(facts(modelfmt.numpy.load_file(tmp_path / "m"))) == sorted(facts(theirs))


def test_a_wrong_backend_is_named():
    with pytest.raises(KeyError, match="backend"):
        modelfmt.numpy.load_file(FIXTURES / "llm.bin", backend="map")
