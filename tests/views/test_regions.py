from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

import modelfmt
from modelfmt.loading.detection import open_store
from readmodel.page import merge_regions
from tests.support import FIXTURES, modelfmt_cli


def pieces(path):
    """The file's bytes, cut as its map says."""
    data = path.read_bytes()
    with open_store(str(path)) as store:
        regions = store.regions()
    assert (regions[0].start, regions[-1].end) == (0, len(data))
    assert all(before.end == after.start for before, after in pairwise(regions))
    return [(purpose, name, data[start:end]) for start, end, purpose, name in regions]


@pytest.mark.parametrize("flags", [None, [], ["--share"]], ids=["vendor", "packed", "shared"])
def test_weights_are_marked_where_their_bytes_lie(tmp_path, flags):
    path = FIXTURES / "colors.tflite"
    with modelfmt.open(path) as file:
        weights = {name: array.tobytes() for name, array in file.weights().items()}
    if flags is not None:
        assert modelfmt_cli("pack", path, "-o", tmp_path / "m.bin", *flags).code == 0
        path = tmp_path / "m.bin"
    found = pieces(path)
    assert {name: data for purpose, name, data in found if purpose == "weights"} == weights
    program = sum(len(data) for purpose, _, data in found if purpose in ("program", "weights"))
    assert program == (FIXTURES / "colors.tflite").stat().st_size


def test_an_edited_container_shows_each_of_its_parts(tmp_path):
    path = tmp_path / "m.bin"
    with modelfmt.Writer(path, compress=True) as writer:
        files = {"net.hmm": b"program", "table": b"data"}
        writer.add(modelfmt.Model(), files=files, weights={"w": np.ones(50_000, "float32")})
        writer.attach("labels.txt", b"cat")
    (before,) = [data for purpose, _, data in pieces(path) if purpose == "metadata"]
    assert modelfmt_cli("edit", path, "--set", "target=xh2").code == 0
    path.write_bytes(path.read_bytes() + b"torn")
    found = pieces(path)
    assert not any(any(data) for purpose, _, data in found if purpose == "padding")
    parts = {purpose: data for purpose, _, data in found}
    assert parts["header"].startswith(b"\x89MFT")
    assert b"xh2" in parts["metadata"]
    assert len(parts["weights"]) < 1000
    expected = {"program": b"program", "data": b"data", "attachment": b"cat", "unlisted": b"torn"}
    assert parts.items() >= (expected | {"superseded": before}).items()


def test_merging_bounds_the_runs_and_loses_no_byte(many_weights):
    size = many_weights.stat().st_size
    with open_store(str(many_weights)) as store:
        runs = merge_regions(store.regions(), size / 100)
    assert len(runs) <= 201
    totals = sum((run.bytes_by_purpose for run in runs), Counter())
    assert (totals.total(), totals["weights"]) == (size, 99_999 * 4 + 2048)
