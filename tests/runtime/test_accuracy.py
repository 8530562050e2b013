"""The figures of `compare` and `quantize`, against their definitions computed all at once."""

import json
import math

import ml_dtypes
import numpy as np
import pytest

from modelfmt.errors import UsageError
from modelfmt.runtime.accuracy import Gates, OutputFigures, Tally, figures_table, is_embedding


def figures(expected, found, *, names_classes=True):
    tally = Tally("y", names_classes=names_classes)
    for index, pair in enumerate(zip(expected, found, strict=True)):
        tally.add(f"input {index}", *pair)
    return tally.figures()


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("seed", range(5))
def test_streamed_figures_equal_their_definitions(seed):
    random = np.random.default_rng(seed)
    a = random.normal(size=(40, 1, 12)) + random.normal(size=12) * 0.5 + 1e4
    b = a + random.normal(size=a.shape)
    found = figures(a, b)
    best = a.argmax(-1)
    snrs = 10 * np.log10((a**2).sum((1, 2)) / ((a - b) ** 2).sum((1, 2)))
    assert found.top1_agreement == (best == b.argmax(-1)).mean()
    assert found.top5_agreement == (np.argsort(-b)[..., :5] == best[..., None]).any(-1).mean()
    assert found.cosine == pytest.approx(cosine(a, b), abs=1e-12)
    assert found.centered_cosine == pytest.approx(cosine(a - a.mean(0), b - b.mean(0)))
    assert found.snr_db == pytest.approx(10 * np.log10((a**2).sum() / ((a - b) ** 2).sum()))
    assert found.worst_input == f"input {snrs.argmin()}"
    assert found.worst_snr_db == pytest.approx(snrs.min())


def test_the_centered_cosine_exposes_a_constant_output():
    random = np.random.default_rng(0)
    usual = random.normal(size=100) * 10
    a = usual + random.normal(size=(30, 100))
    found = figures(a, [usual] * 30)
    assert found.cosine > 0.99
    assert found.centered_cosine == 0


def test_one_input_has_no_centered_cosine():
    assert figures([np.array([1.0, 2])], [np.array([1.0, 3])]).centered_cosine is None


def test_an_element_is_centered_over_the_inputs_that_have_it():
    random = np.random.default_rng(0)
    padded = random.normal(size=(2, 6, 1, 5, 3))
    lengths = [2, 5, 1, 4, 5, 3]
    a, b = ([x[:, :n] for x, n in zip(each, lengths, strict=True)] for each in padded.copy())
    for index, length in enumerate(lengths):
        padded[:, index, :, length:] = np.nan
    centered = np.nan_to_num(padded - np.nanmean(padded, axis=1, keepdims=True))
    assert figures(a, b).centered_cosine == pytest.approx(cosine(*centered))


def test_ties_are_broken_as_argmax_breaks_them():
    a, b = np.random.default_rng(0).integers(0, 3, (2, 50, 4, 9), np.uint8)
    best, five_best = a.argmax(-1), np.argsort(-np.int64(b), kind="stable")[..., :5]
    found = figures(a, b)
    assert found.top1_agreement == (best == b.argmax(-1)).mean()
    assert found.top5_agreement == (five_best == best[..., None]).any(-1).mean()
    assert figures(a, a).top1_agreement == 1


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("sentence_embedding", np.arange(5.0), True),
        ("pooler_output", np.arange(5.0), True),
        ("683", np.tile([0.125, -0.125], 32), True),
        ("683", np.tile([1.0, -1], 32), False),
        ("683", np.eye(64)[3], False),
        ("683", np.array([0.6, -0.8]), False),
        ("features/logits", np.arange(5.0), False),
    ],
)
def test_which_rows_are_embeddings(name, row, expected):
    assert is_embedding(name, row) == expected


@pytest.mark.parametrize(
    ("output", "names_classes", "is_classifier"),
    [
        (np.float32([[1, 2, 3]]), True, True),
        (np.uint8([[[[1]], [[2]]]]), True, True),
        (np.array([1, 2], ml_dtypes.bfloat16), True, True),
        (np.float32([[1, 2, 3]]), False, False),
        (np.float32([[0.25, 0.75], [1, 0]]), False, True),
        (np.int64([[1, 2, 3]]), True, False),
        (np.float32([[1]]), True, False),
        (np.float32(1), True, False),
        (np.ones((1, 2, 3)), True, False),
        (np.ones((1, 0)), True, False),
        (np.complex64([[1j, 2]]), True, False),
    ],
)
def test_which_outputs_are_a_classifiers(output, names_classes, is_classifier):
    found = figures([output], [output], names_classes=names_classes)
    assert found.top1_agreement == (1 if is_classifier else None)
    assert found.top5_agreement is None
    assert found.snr_db == math.inf


@pytest.mark.parametrize(("scale", "identical"), [(1, True), (0, False)])
def test_an_infinite_snr_is_strict_json(scale, identical):
    found = figures([np.ones(3) * scale], [np.ones(3)])
    document = json.loads(json.dumps(found.to_json(), allow_nan=False))
    assert (document["snr_db"], document["identical"]) == (None, identical)
    assert bool(Gates(min_snr=-100).failures([found])) != identical


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (np.full((2, 3), np.nan), "the other model gives NaN or infinity"),
        (np.ones((3, 2)), "its shapes differ, [2, 3] and [3, 2]"),
        (None, "one model gives no array for it"),
        (np.full((2, 3), "a"), "it does not hold numbers"),
        (np.full((2, 3), 1e200), "its values are too large to square"),
    ],
)
def test_one_bad_output_leaves_no_figures_and_fails_every_gate(bad, problem):
    good = np.ones((2, 3))
    found = figures([good] * 3, [good, bad, good])
    assert found == OutputFigures(name="y", problem=problem, worst_input="input 1")
    for gates in (Gates(min_agreement=0), Gates(min_snr=-100)):
        assert gates.failures([found]) == [f"output 'y' cannot be compared on input 1: {problem}"]
    assert Gates().failures([found]) == []


def test_a_gate_that_cannot_be_evaluated_fails():
    image = np.ones((1, 4, 4))
    assert (
        "no output is a classifier's"
        in Gates(min_agreement=0).failures([figures([image], [image])])[0]
    )
    assert "there are no inputs" in Gates(min_snr=0).failures([figures([], [])])[0]
    assert Gates(min_snr=0).failures([]) == ["there is no output to compare"]


def test_a_failure_never_shows_a_figure_that_would_pass():
    output = OutputFigures(name="y", top1_agreement=0.8999, snr_db=12.345)
    assert Gates(min_agreement=0.9, min_snr=20).failures([output]) == [
        "output 'y' has a top-1 agreement of 0.8999, below 0.9",
        "output 'y' has an SNR of 12.3 dB, below 20 dB",
    ]
    assert Gates(min_agreement=0.8999, min_snr=12.345).failures([output]) == []


@pytest.mark.parametrize(
    "limit", [{"min_agreement": 95}, {"min_agreement": math.nan}, {"min_snr": math.nan}]
)
def test_a_limit_out_of_range_is_refused(limit):
    with pytest.raises(UsageError, match="takes"):
        Gates(**limit)


def test_the_table_leaves_out_empty_columns():
    output = OutputFigures(name="y", top1_agreement=0.9999, cosine=1, snr_db=math.inf)
    assert figures_table([output]) == (
        ["output", "top-1", "cosine", "SNR"],
        [["y", "99.9%", "1.000000", "identical"]],
    )
