import math
import random

import numpy as np
import pytest

from modelfmt import Tensor, buffers
from modelfmt.model.tensor import with_packed_stride
from modelfmt.wording import format_size
from readmodel.padding import buffer_size, padding_of


def tensor(dtype="INT8", **fields):
    return Tensor(name="t", dtype=dtype, **fields)


@pytest.mark.parametrize(
    ("described", "size", "words"),
    [
        (tensor(shape=[1, 6], stride=[6, 1]), 0, []),
        (tensor(shape=[], stride=[]), 0, []),
        (tensor(shape=[0, 5], stride=[8, 1]), 0, []),
        (
            tensor(shape=[1, 3, 80, 80, 85], stride=[2457600, 819200, 10240, 128, 1]),
            2_457_600 - 1_632_000,
            ["axis 4 padded from 85 to 128"],
        ),
        (
            tensor(shape=[1, 10], stride=[16, 1], block_layout=[4, 16]),
            54,
            ["axis 1 padded from 10 to 16", "axis 0 padded from 1 to 4"],
        ),
        (tensor(shape=[2, 1], stride=[16, 1]), 30, ["axis 1 padded from 1 to 16"]),
        (tensor(shape=[4], stride=[2]), 4, ["elements 2 B apart"]),
        (tensor("INT16", shape=[2, 3], stride=[7, 2]), 2, ["axis 1 padded from 6 B to 7 B"]),
        (tensor("INT4", shape=[2, 5], stride=[4, 0]), 3, ["axis 1 padded from 5 to 8"]),
        (tensor(shape=[1, 4], stride=[4, 1], allocated_size=64), 60, ["60 B spare at the end"]),
        (
            with_packed_stride(tensor(shape=[1, 3, 2, 2], format="FMT_NC4HW4")),
            4,
            ["axis 1 padded from 3 to 4"],
        ),
    ],
)
def test_padding_is_put_down_to_its_axes(described, size, words):
    padding = padding_of(described)
    assert (padding.size, [gap.description for gap in padding.gaps]) == (size, words)


@pytest.mark.parametrize(
    ("described", "size"),
    [
        (tensor(shape=[1, 6]), "6 B dense"),
        (tensor(shape=[2, -1], stride=[-1, 1]), "dynamic"),
        (tensor(shape=[-1, 2, 6], stride=[12, 1, 1]), "dynamic"),
        (tensor(shape=[-1, 6], stride=[6, 1], allocated_size=60), "60 B"),
        (tensor("MX9", shape=[1, 6], stride=[6, 1]), "unknown"),
        (tensor(), "unknown"),
    ],
)
def test_padding_that_the_file_does_not_tell_is_unknown(described, size):
    assert (padding_of(described), buffer_size(described)) == (None, size)


def test_the_gaps_account_for_all_of_the_padding():
    chance = random.Random(7)
    for _ in range(500):
        format_ = chance.choice(["FMT_ND", "FMT_NC1HWC2", "FMT_4N"])
        shape = [chance.choice([1, 1, 2, 3, 7]) for _ in range(4)]
        blocks = [chance.choice([1, 1, 2, 4]) for _ in range(4)]
        dtype = chance.choice(["INT8", "FLOAT32"])
        described = tensor(dtype, shape=shape, block_layout=blocks, format=format_)
        padding = padding_of(with_packed_stride(described))
        padded = math.prod(math.ceil(n / b) * b for n, b in zip(shape, blocks, strict=True))
        filled = pytest.approx(math.prod(shape) / padded)
        assert math.prod(gap.filled for gap in padding.gaps) == filled, described
        assert padding.dense / padding.allocated == filled


def test_a_blocked_tensor_without_a_stride_has_the_size_of_its_buffer():
    chance = random.Random(3)
    for _ in range(200):
        described = tensor(
            shape=[chance.choice([1, 2, 3, 7]) for _ in range(4)],
            block_layout=[chance.choice([1, 2, 4]) for _ in range(4)],
            format=chance.choice(["FMT_ND", "FMT_NCHW", "FMT_NC1HWC2", "FMT_4N"]),
            stride=chance.choice([None, [-1] * 4]),
        )
        size = len(buffers.to_device(described, np.zeros(described.shape, np.int8)))
        padding = padding_of(described)
        assert (padding.allocated, buffer_size(described)) == (size, format_size(size))
        assert math.prod(gap.filled for gap in padding.gaps) == pytest.approx(padding.dense / size)


def test_the_size_of_a_native_layout_is_not_shown_as_padding():
    output = with_packed_stride(tensor(shape=[1, 5, 4, 4], format="FMT_NCHW", allocated_size=512))
    assert (buffer_size(output), padding_of(output).description) == ("80 B (512 B native)", "none")


def test_a_dynamic_batch_is_shown_for_one_item():
    batch = tensor(shape=[-1, 6], stride=[8, 1])
    assert (buffer_size(batch), padding_of(batch).description) == ("8 B each", "2 B (25%)")
