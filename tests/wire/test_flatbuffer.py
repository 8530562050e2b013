"""Declared fields, read from buffers that the official builder wrote."""

import random

import pytest

from modelfmt.errors import DamagedFileError
from modelfmt.wire import flatbuffer as fb
from modelfmt.wire.source import Extent
from tests.vendors.builders.flat import build, inline, scalar, vector

RANGE = fb.StructType(Extent, fb.u64, fb.u64)


class Leaf(fb.Table):
    text = fb.string(0)


class Sample(fb.Table):
    position = fb.i8(0)
    scale = fb.f32(1, default=1.0)
    version = fb.u32.optional(2)
    names = fb.strings(3)
    shape = fb.vector(4, fb.i32)
    data = fb.lazy_vector(5, fb.f32)
    table = fb.table(6, Leaf)
    leaves = fb.tables(7, Leaf)
    choice = fb.union(8, {2: Leaf})
    extent = RANGE(10)
    extents = RANGE.vector(11)
    is_marked = fb.present(12)


FULL = {
    0: scalar("b", -3), 1: scalar("f", 0.5), 2: scalar("I", 0), 3: ["a", "b"],
    4: vector("i", [1, -1]), 5: vector("f", [2.0, 4.0]), 6: {0: "leaf"}, 7: [{0: "x"}, {}],
    8: scalar("B", 2), 9: {0: "chosen"}, 10: inline("QQ", 8, 16), 11: vector("QQ", [(1, 2)]),
    12: {},
}  # fmt: skip


def root(table):
    return fb.FlatBuffer(build(table)).root(Sample)


def values(sample):
    return [
        *(sample.position, sample.scale, sample.version, sample.names, sample.shape),
        sample.data.read(),
        sample.table and sample.table.text,
        [leaf.text for leaf in sample.leaves],
        sample.choice.text if isinstance(sample.choice, Leaf) else None,
        *(sample.extent, sample.extents, sample.is_marked),
    ]


def test_every_type_of_field_is_read():
    assert values(root(FULL)) == [
        -3, 0.5, 0, ["a", "b"], (1, -1), (2.0, 4.0), "leaf", ["x", None], "chosen", Extent(8, 16),
        [Extent(1, 2)], True,
    ]  # fmt: skip


def test_absent_fields_read_as_their_defaults():
    assert values(root({})) == [0, 1.0, None, [], (), (), None, [], None, None, [], False]


def test_a_table_has_no_public_name_that_a_field_could_hide():
    assert [name for name in dir(fb.Table) if not name.startswith("_")] == []


def test_an_unknown_member_of_a_union_is_a_raw_table():
    choice = root({8: scalar("B", 9), 9: {0: "new"}}).choice
    assert choice.slots() == [0]
    assert fb.read_as(choice, Leaf).text == "new"
    assert root({8: scalar("B", 0), 9: {}}).choice is None


def test_a_lazy_vector_is_charged_for_only_when_it_is_read():
    data = build({5: vector("f", [1.0] * 10_000)})
    sample = fb.FlatBuffer(data).root(Sample)
    for _ in range(100):
        offset, size = sample.data.extent
    assert len(sample.data) == 10_000
    assert data[offset : offset + size] == sample.data.read_bytes() == b"\0\0\x80\x3f" * 10_000
    with pytest.raises(DamagedFileError, match="far more than its size"):
        [sample.data.read() for _ in range(100)]


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_into_tables_is_checked(index):
    with pytest.raises(DamagedFileError, match=f"entry {index} of a list of 2"):
        root(FULL).leaves[index]


def test_damage_raises_only_our_error():
    rng, intact, refused = random.Random(1), build(FULL), 0
    for _ in range(2000):
        data = bytearray(intact[: rng.choice([len(intact), rng.randrange(1, len(intact))])])
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            values(fb.FlatBuffer(bytes(data)).root(Sample))
        except DamagedFileError:
            refused += 1
    assert 0 < refused < 2000
