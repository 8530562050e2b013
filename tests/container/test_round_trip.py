"""What is written is what is read."""

import copy
import gc
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given, strategies as st

import modelfmt
from modelfmt import Model, Quant, Tensor, Writer
from modelfmt.buffers.elements import numpy_dtype
from modelfmt.model.dtypes import BITS
from tests import strategies
from tests.container.samples import PROGRAM, small_weights

both_ways = pytest.mark.parametrize("compress", [False, True], ids=["plain", "compressed"])


def write(path, model=None, *, compress=False, **parts):
    with Writer(path, compress=compress, sync=False) as writer:
        writer.add(model or Model(), **parts)
    return path


def noise(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


@pytest.mark.filterwarnings("ignore::modelfmt.ModelWarning")  # its values are arbitrary
@given(strategies.models())
def test_any_model_reads_back_equal_and_with_its_types(tmp_path_factory, model):
    path = write(tmp_path_factory.getbasetemp() / "any.bin", model)
    with modelfmt.open(path) as file:
        assert repr(file.model) == repr(model)
    assert pickle.loads(pickle.dumps(model)) == copy.deepcopy(model) == model


@both_ways
@pytest.mark.parametrize("dtype", BITS)
def test_every_dtype_and_shape(tmp_path, dtype, compress):
    rng, arrays = np.random.default_rng(1), {}
    for shape in [(), (0,), (3, 0, 2), (7,), (3, 3), (33, 40)]:
        size = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
        codes = rng.integers(0, 2 if dtype == "BOOL" else min(2 ** BITS[dtype], 9), size, np.uint8)
        arrays[f"first{shape}"] = codes.view(numpy_dtype(dtype)).reshape(shape)
        arrays[f"again{shape}"] = arrays[f"first{shape}"]
    with modelfmt.open(write(tmp_path / "m", weights=arrays, compress=compress)) as file:
        assert list(file.weights()) == list(arrays)
        for name, array in arrays.items():
            found = file.weights()[name]
            assert (found.dtype, found.shape) == (array.dtype, array.shape)
            assert found.tobytes() == array.tobytes()
            assert not found.flags.writeable
    assert modelfmt.verify(tmp_path / "m").ok


def test_arrays_in_any_memory_order_are_stored_by_value(tmp_path):
    base = np.arange(24, dtype=np.int32).reshape(4, 6)
    arrays = {"T": base.T, "T2": base.T + 1, "step": base[::2, ::-1], "list": [1.5, 2.5]}
    arrays |= {"big": base.astype(">i4"), "big2": (base + 1).astype(">i4")}
    with modelfmt.open(write(tmp_path / "m", weights=arrays)) as file:
        for name, array in arrays.items():
            np.testing.assert_array_equal(file.weights()[name], array)


def test_four_bit_weights_are_packed_lowest_bits_first(tmp_path):
    array = np.array([1, -2, 7], ml_dtypes.int4)
    with modelfmt.open(write(tmp_path / "m", weights={"w": array})) as file:
        assert bytes(file.weights().raw("w")) == b"\xe1\x07"


def test_described_bytes_are_stored_as_given(tmp_path):
    quant = Quant(scale=[0.5], zero_point=[1])
    padded = Tensor(name="p", dtype="INT8", shape=(2, 3), stride=(4, 1), quant=quant)
    foreign = Tensor(name="q", dtype="Q4_K", shape=(256,))
    weights = {"p": (padded, bytes([1, 2, 3, 0, 4, 5, 6, 0])), "q": (foreign, b"block".ljust(144))}
    with modelfmt.open(write(tmp_path / "m", weights=weights)) as file:
        assert file.weights()["p"].tolist() == [[1, 2, 3], [4, 5, 6]]
        assert file.weights().tensor("p") == padded
        assert file.weights().tensor("q") == foreign
        assert bytes(file.weights().raw("q")) == b"block".ljust(144)
        with pytest.raises(modelfmt.UnsupportedFileError, match=r"weight 'q'.*Q4_K"):
            file.weights()["q"]


def test_a_block_type_of_the_wrong_size_fails_verify_but_still_extracts(tmp_path):
    weights = {"q": (Tensor(name="q", dtype="Q4_K", shape=(256,)), b"abc")}
    with pytest.warns(modelfmt.ModelWarning, match="found 3 bytes"):
        path = write(tmp_path / "m", weights=weights)
    assert modelfmt.verify(path).problems == (
        "weight 'q' is damaged: its size does not fit its shape",
    )
    assert modelfmt.extract(path, tmp_path / "out", metadata=True).files
    assert modelfmt.open(path).weights().raw("q") == b"abc"


def test_a_weights_scale_does_not_silently_replace_another(tmp_path):
    weight = Tensor(name="x", dtype="INT8", shape=[1], quant=Quant(scale=[2]))
    with pytest.raises(modelfmt.SpecError, match=r"weights\.x: its quant contradicts"):
        write(
            tmp_path / "m", Model(quant_info={"x": Quant(scale=[1])}), weights={"x": (weight, b"1")}
        )


@given(st.lists(st.text(max_size=4), unique=True, max_size=30), st.text(max_size=4))
def test_a_name_is_found_by_search_alone(tmp_path_factory, names, other):
    weights = {name: np.array(index) for index, name in enumerate(names)}
    with modelfmt.open(write(tmp_path_factory.getbasetemp() / "n.bin", weights=weights)) as file:
        assert [int(file.weights()[name]) for name in names] == list(range(len(names)))
        assert (other in file.weights()) == (other in names)


def test_views_are_aligned_and_outlive_the_file(tmp_path):
    path = write(
        tmp_path / "m", files={"kernel": PROGRAM}, weights={"a": noise(9), "b": noise(1 << 18)}
    )
    with modelfmt.open(path) as file:
        small, large, program = *file.weights().values(), file.files()["kernel"]
        view = program.read()
        assert np.shares_memory(large, file.weights()["b"])
    del file
    gc.collect()
    assert small.ctypes.data % 64 == program.offset % 16384 == large.ctypes.data % 4096 == 0
    np.testing.assert_array_equal(large, noise(1 << 18))
    assert view == path.read_bytes()[program.offset :][: program.size] == PROGRAM
    assert program.digest == blake3(PROGRAM).hexdigest()


@both_ways
def test_equal_content_is_stored_once(tmp_path, compress):
    weights, files = {"a": noise(400_000), "tiny": noise(8)}, {"kernel": noise(9000, 5).tobytes()}
    one = write(tmp_path / "one", files=files, weights=weights, compress=compress)
    with Writer(tmp_path / "two", compress=compress) as writer:
        writer.add(Model(name="prefill"), files=files, weights=weights)
        writer.add(Model(name="decode"), files=files, weights={"b": weights["a"].view(np.int32)})
    assert (tmp_path / "two").stat().st_size < one.stat().st_size + 1024
    with modelfmt.open(tmp_path / "two") as file:
        assert file.weights("decode")["b"].tobytes() == weights["a"].tobytes()
        assert list(file.files()) == list(file.files("decode")) == ["kernel"]
    assert modelfmt.verify(tmp_path / "two").ok


@both_ways
def test_the_same_input_gives_the_same_bytes(tmp_path, compress):
    weights = small_weights() | {"large": noise(900_000)}
    (tmp_path / "kernel").write_bytes(PROGRAM)
    first = write(tmp_path / "a", files={"k": PROGRAM}, weights=weights, compress=compress)
    second = write(
        tmp_path / "b",
        files={"k": tmp_path / "kernel"},
        weights=iter(weights.items()),
        compress=compress,
    )
    assert first.read_bytes() == second.read_bytes()


@both_ways
def test_a_generator_may_reuse_its_buffer(tmp_path, compress):
    def refilled():
        buffer = np.empty(700_000, np.float32)
        for seed in range(4):
            buffer[:] = noise(len(buffer), seed)
            yield f"w{seed}", buffer

    with modelfmt.open(write(tmp_path / "m", weights=refilled(), compress=compress)) as file:
        for seed in range(4):
            np.testing.assert_array_equal(file.weights()[f"w{seed}"], noise(700_000, seed))


def test_reading_ahead_blames_only_the_weight_that_is_damaged(tmp_path):
    weights = {f"w{seed}": noise(100_000, seed) for seed in range(8)}
    data = bytearray(write(tmp_path / "m", weights=weights, compress=True).read_bytes())
    data[len(data) * 9 // 16] ^= 1
    (tmp_path / "m").write_bytes(data)
    with modelfmt.open(tmp_path / "m") as file:
        for name in [*weights, *reversed(weights)]:
            if name == "w4":
                with pytest.raises(modelfmt.DamagedFileError, match="'w4'"):
                    file.weights()[name]
            else:
                np.testing.assert_array_equal(file.weights()[name], weights[name])


def test_compression_reaches_the_entropy_of_the_exponents(tmp_path):
    array = noise(1 << 20).astype(ml_dtypes.bfloat16)
    assert write(tmp_path / "m", weights={"w": array}, compress=True).stat().st_size < 0.68 * 2**21


def test_a_weight_that_would_hardly_shrink_stays_a_view(tmp_path):
    with modelfmt.open(write(tmp_path / "m", weights={"bias": noise(512)}, compress=True)) as file:
        assert np.shares_memory(file.weights()["bias"], file.weights()["bias"])


def test_roles(tmp_path):
    with Writer(tmp_path / "m") as writer:
        writer.add(Model(), files={"table.dat": b"1", "net.hmm": b"2"}, program="net.hmm")
        writer.attach("labels.txt", b"cat\n")
        writer.attach("NOTES", b"")
    with modelfmt.open(tmp_path / "m") as file:
        assert [(f.name, f.role, f.format) for f in file.files().values()] == [
            ("net.hmm", "program", "hmm"),
            ("table.dat", "data", "dat"),
            ("labels.txt", "labels", "txt"),
            ("NOTES", "other", None),
        ]
        assert list(file.files("main")) == ["net.hmm", "table.dat"]
        assert file.files()["NOTES"].read() == b""


def test_unknown_names_are_key_errors_that_list_the_known(tmp_path):
    with modelfmt.open(write(tmp_path / "m", weights={"w": noise(1)})) as file:
        for lookup in (lambda: file.models["x"], lambda: file.weights("x")):
            with pytest.raises(KeyError, match="'main'"):
                lookup()
        assert file.weights().get("x") is None


def _digests(file):
    return {name: blake3(array.tobytes()).digest() for name, array in file.weights().items()}


@both_ways
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_a_forked_child_share_an_open_file(tmp_path, compress):
    weights = {f"w{seed}": noise(600_000, seed) for seed in range(6)}
    expected = {name: blake3(array.tobytes()).digest() for name, array in weights.items()}
    path = write(tmp_path / "m", weights=weights, compress=compress)
    with modelfmt.open(path) as file, ThreadPoolExecutor(6) as threads:
        assert list(threads.map(_digests, [file] * 6)) == [expected] * 6
    if not hasattr(os, "fork"):
        return
    with modelfmt.open(path) as file:
        file.weights()["w0"], file.weights()["w1"]  # so that the parent's threads are at work
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(_digests(file) != expected), daemon=True
        )
        child.start()
        child.join(60)
        assert child.exitcode == 0
