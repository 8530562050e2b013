"""Samples read from .npy and .npz files, which numpy itself writes."""

import random
import tracemalloc
import zipfile

import numpy as np
import pytest

from modelfmt import Tensor
from modelfmt.errors import ModelError, ModelWarning, SpecError
from modelfmt.runtime import arrays
from modelfmt.runtime.arrays import ArrayFile, find_array_files, has_file_per_input

TEXT = [Tensor(name=name, dtype="INT64", shape=[-1, -1]) for name in ("ids", "mask")]


def one_input(shape):
    return [Tensor(name="x", dtype="FLOAT32", shape=shape)]


def counting(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("stated", "stored", "count", "shape"),
    [
        ([1, 3, 4], (1, 3, 4), 1, (1, 3, 4)),
        ([1, 3, 4], (3, 4), 1, (1, 3, 4)),
        ([1, 3, 4], (5, 3, 4), 5, (1, 3, 4)),
        ([1, 3, 4], (5, 1, 3, 4), 5, (1, 3, 4)),
        ([2, 4], (6, 4), 3, (2, 4)),
        ([-1, -1], (5, 7), 5, (1, 7)),
        ([-1, -1], (1, 5, 7), 1, (5, 7)),
        ([-1], (7,), 1, (7,)),
        ([-1], (5, 7), 5, (7,)),
        ([], (), 1, ()),
        ([], (5,), 5, ()),
        (None, (5, 7), 1, (5, 7)),
    ],
)
def test_a_file_holds_one_sample_or_a_stack(tmp_path, save, order, stated, stored, count, shape):
    path, values = tmp_path / "samples", counting(*stored)
    with open(path, "wb") as stream:
        save(stream, np.asarray(values, order=order))
    samples = ArrayFile(path, one_input(stated))
    assert len(samples) == count
    found = np.array([sample.arrays[0] for sample in samples])
    np.testing.assert_array_equal(found, values.reshape(count, *shape), strict=True)


def test_an_npz_gives_each_input_its_array_by_name(tmp_path):
    path, ids = tmp_path / "text.npz", np.arange(6, dtype=">i4").reshape(2, 3)
    np.savez(path, mask=ids > 2, labels=[0, 1], ids=ids)
    with pytest.warns(ModelWarning, match="text.npz: left out what is no input .*labels"):
        first, second = ArrayFile(path, TEXT)
    assert (first.name, second.name) == (f"{path}[0]", f"{path}[1]")
    converted = second.converted(TEXT)
    assert [array.tolist() for array in converted] == [[[3, 4, 5]], [[1, 1, 1]]]
    assert {array.dtype for array in converted} == {np.dtype(np.int64)}


def test_a_folder_with_a_file_for_each_input_reads_like_an_npz(tmp_path):
    np.save(tmp_path / "ids.npy", [[1, 2], [3, 4]])
    assert not has_file_per_input(tmp_path, TEXT)
    np.save(mask := tmp_path / "mask.npy", [[1, 1], [1, 0]])
    assert has_file_per_input(tmp_path, TEXT)
    _, second = ArrayFile(tmp_path, TEXT)
    assert [array.tolist() for array in second.arrays] == [[[3, 4]], [[1, 0]]]
    mask.write_bytes(mask.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"mask\.npy: .*truncated"):
        ArrayFile(tmp_path, TEXT)


def test_first_axes_that_differ_are_no_batch(tmp_path):
    np.savez(path := tmp_path / "graph.npz", ids=np.ones((5, 2), int), mask=np.ones((3, 2), int))
    [sample] = ArrayFile(path, TEXT)
    assert (sample.name, [array.shape for array in sample.arrays]) == (str(path), [(5, 2), (3, 2)])


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"ids": [[1]], "masks": [[1]]}, "an array named 'mask', found 'ids' and 'masks'"),
        ({}, "an array named 'ids', found none"),
        ({"ids": [[[1]]] * 3, "mask": [[[1]]] * 2}, "found 3 of 'ids' and 2 of 'mask'"),
        ({"ids": [[[[1]]]], "mask": [[1]]}, r"'ids': expected shape \[-1, -1\], found \[1, 1, 1,"),
        ({"ids": np.ones((0, 2)), "mask": np.ones((0, 2))}, "samples, found 0"),
        ({"ids": np.ones((1 << 40, 0)), "mask": np.ones((1 << 40, 0))}, f"found {1 << 40}"),
        ({"ids": np.array([[1], [1, 2]], object), "mask": [[1]]}, "pickled objects"),
        ({"ids": [[0.5]], "mask": [[1]]}, "'ids': it is INT64"),
    ],
)
def test_arrays_that_do_not_suit_the_model_are_refused(tmp_path, stored, message):
    np.savez(path := tmp_path / "bad.npz", **stored)
    with pytest.raises(ModelError, match=message) as caught:
        [sample.converted(TEXT) for sample in ArrayFile(path, TEXT)]
    assert caught.value.file == str(path)


def test_a_npy_cannot_feed_two_inputs(tmp_path):
    np.save(path := tmp_path / "ids.npy", [[1]])
    with pytest.raises(SpecError, match="takes 'ids' and 'mask'; save them under those names"):
        ArrayFile(path, TEXT)


def test_compression_without_a_bound_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "x.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", b"")
    with pytest.raises(ModelError, match="not compressed as numpy does it"):
        ArrayFile(path, one_input([1]))


def test_memory_is_that_of_one_sample(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "x.npz", np.zeros((256, 1 << 14), np.float32))
    tracemalloc.start()
    count = sum(1 for _ in ArrayFile(path, one_input([1, -1])))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 256
    assert peak < 1 << 20
    monkeypatch.setattr(arrays, "MAX_SAMPLE_BYTES", 1000)
    with pytest.raises(ModelError, match="over the limit"):
        list(ArrayFile(path, one_input([1, -1])))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, save):
    path, generator = tmp_path / "x.npz", random.Random(0)
    with open(path, "wb") as stream:
        save(stream, counting(3, 4))
    intact, refused = path.read_bytes(), 0
    for position in range(len(intact)):
        changed = intact[:position] + generator.randbytes(1) + intact[position + 1 :]
        for damaged in (intact[:position], changed):
            path.write_bytes(damaged)
            try:
                list(ArrayFile(path, one_input([1, 4])))
            except ModelError as error:
                refused += error.file == str(path)
    assert refused > len(intact)


def test_a_folder_gives_its_arrays_in_order(tmp_path):
    for name in ("b.NPZ", "a.npy", "._a.npy", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "c.npy").mkdir()
    assert [path.name for path in find_array_files(tmp_path)] == ["a.npy", "b.NPZ"]
