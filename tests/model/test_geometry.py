from dataclasses import replace

import pytest

from modelfmt.errors import SpecError
from modelfmt.model.tensor import (
    Tensor,
    allocated_bytes,
    axes,
    axes_at,
    dense_bytes,
    packed_stride,
    span_bytes,
)


def tensor(dtype, shape, **fields):
    return Tensor(name="x", dtype=dtype, shape=shape, **fields)


@pytest.mark.parametrize(
    ("given", "order", "expected"),
    [
        (tensor("FLOAT16", (1, 1000), block_layout=(1, 128)), None, (2048, 2)),
        (tensor("INT8", (1, 3, 4, 5)), (0, 2, 3, 1), (60, 1, 15, 3)),
        (tensor("FLOAT32", (2, 5, 3, 3), format="FMT_NC4HW4"), None, (288, 144, 48, 16)),
        (tensor("INT8", (5, 3, 2, 2), format="FMT_4N"), None, (48, 16, 8, 4)),
        (tensor("INT8", (1, 3, -1, 5)), None, (-1, -1, 5, 1)),
        (tensor("INT8", (2, 0, 5)), None, (5, 5, 1)),
        (tensor("INT4", (3, 4)), None, (2, 0)),
        (tensor("INT64", ()), None, ()),
        (tensor("INT4", (3, 3)), None, None),
        (tensor("STRING", (3,)), None, None),
        (tensor("INT8", (1, 3, 2, 2), format="FMT_NC1HWC2"), None, None),
    ],
)
def test_packed_stride(given, order, expected):
    assert packed_stride(given, order) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            tensor("INT8", (1, 3, 80, 80, 85), stride=(2457600, 819200, 10240, 128, 1)),
            (1632000, 2457557, 2457600),
        ),
        (tensor("INT16", (5,), stride=(2,), block_layout=(8,)), (10, 10, 16)),
        (tensor("INT8", (1, 5, 1, 2), stride=(16, 8, 8, 4), format="FMT_NC4HW4"), (10, 13, 16)),
        (tensor("INT4", (3,), stride=(0,)), (2, 2, 2)),
        (tensor("INT8", (4,), stride=(1,), allocated_size=64), (4, 4, 64)),
        (tensor("INT8", (-1,), stride=(1,), allocated_size=64), (None, None, 64)),
        (tensor("INT8", (0, 4), stride=(4, 1)), (0, 0, 0)),
        (tensor("FLOAT32", (), stride=()), (4, 4, 4)),
        (tensor("INT8", (4,)), (4, None, None)),
    ],
)
def test_dense_span_and_allocated_sizes(given, expected):
    dense = dense_bytes(given.dtype, given.shape)
    assert (dense, span_bytes(given), allocated_bytes(given)) == expected


def test_open_strides_follow_the_actual_shape():
    given = tensor("INT8", (1, 3, -1, -1), stride=(-1, 1, -1, 3), block_layout=(1, 1, 1, 8))
    assert axes(given) is None
    assert [loop.step // 8 for loop in axes_at(given, (1, 3, 2, 5))] == [48, 1, 24, 3]
    assert axes_at(replace(given, runtime_format="FMT_NZ"), (1, 3, 2, 5)) is None


def test_elements_may_not_overlap():
    with pytest.raises(SpecError, match="at least 2000 bytes, found 1000"):
        tensor("FLOAT16", (2, 1000), stride=(1000, 2))
