"""How closely one model's outputs follow a reference's: the figures, and the gates on them.

`compare` and `quantize` give each pair of outputs to a `Tally`, one input at a time, and get an
`OutputFigures` for each output. A tally keeps sums and means, so its memory does not grow with the
number of inputs. `Gates` says which figures fall short, and `figures_table` lays them out.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from modelfmt.buffers.elements import Array, dtype_name, widened
from modelfmt.errors import UsageError

_PROBABILITY_TOLERANCE = 0.01
_UNIT_LENGTH_TOLERANCE = 0.01
_MIN_EMBEDDING_WIDTH = 32  # A few logits can have a length of one by chance.
_EMBEDDING_NAME = re.compile(r"embed|feature|hidden|pooler|latent|descriptor", re.I)
_SCORES_NAME = re.compile(r"logit|class|score|prob|pred", re.I)


@dataclass(frozen=True, kw_only=True)
class OutputFigures:
    """How one output differs from the reference's. A figure that cannot be known is None.

    Attributes:
        name: The output's name in the reference.
        top1_agreement: For a classifier, the share of inputs that get the same best class.
        top5_agreement: For a classifier with more than five classes, the share of inputs on which
            the reference's best class is among the other model's five best.
        cosine: The cosine similarity, as if the outputs of all inputs made one long vector.
        centered_cosine: The same, after subtracting each element's mean over the inputs. It is 0
            if only one of the outputs varies with the input, and None if neither does.
        snr_db: The power of the reference over that of the difference, in decibels. It is
            infinite if the outputs are identical.
        worst_input: The input with the lowest SNR, or the one that showed `problem`.
        worst_snr_db: The SNR on that input.
        problem: The reason why the outputs cannot be compared, in which case there are no figures.
    """

    name: str
    top1_agreement: float | None = None
    top5_agreement: float | None = None
    cosine: float | None = None
    centered_cosine: float | None = None
    snr_db: float | None = None
    worst_input: str | None = None
    worst_snr_db: float | None = None
    problem: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return strict JSON, in which an infinite SNR is null and `identical` tells why."""
        fields = asdict(self).items()
        finite = {key: None if value in (math.inf, -math.inf) else value for key, value in fields}
        return {**finite, "identical": self.snr_db == math.inf}


class Tally:
    """The running comparison of one output.

    The output is a classifier's if it has one row of scores for each item of its batch, and either
    `names_classes` is true or the reference's scores are probabilities. Set `names_classes` if
    there are labels for it, or if `is_presumed_classifier` is true of it.
    """

    def __init__(self, name: str, *, names_classes: bool) -> None:
        self.name = name
        self._count = 0
        self._products = np.zeros(3)
        self._noise = 0.0
        self._centered = _CenteredProducts()
        self._agreement = _Agreement(needs_probabilities=not names_classes)
        self._worst_input: str | None = None
        self._worst_snr = math.inf
        self._problem: str | None = None

    @np.errstate(all="ignore")
    def add(self, input_name: str, expected: Array | None, found: Array | None) -> None:
        """Count one input. `expected` is the reference's output, and both hold real values."""
        if self._problem:
            return
        if expected is None or found is None:
            self._problem, self._worst_input = "one model gives no array for it", input_name
            return
        if problem := _find_problem(expected, found):
            self._problem, self._worst_input = problem, input_name
            return
        found = found.reshape(expected.shape)
        a, b = _to_doubles(expected), _to_doubles(found)
        products, noise = _products(a, b), float(np.square(a - b).sum())
        self._count += 1
        self._products += products
        self._noise += noise
        if not np.isfinite([*self._products, self._noise]).all():
            self._problem, self._worst_input = "its values are too large to square", input_name
            return
        self._centered.add(a, b)
        self._agreement.add(score_rows(expected), b)
        if (snr := _decibels(products[1], noise)) < self._worst_snr:
            self._worst_input, self._worst_snr = input_name, snr

    def figures(self) -> OutputFigures:
        """Return the figures over all the inputs so far."""
        if self._problem or not self._count:
            problem = self._problem or "there are no inputs"
            return OutputFigures(name=self.name, problem=problem, worst_input=self._worst_input)
        return OutputFigures(
            name=self.name,
            top1_agreement=self._agreement.share(1),
            top5_agreement=self._agreement.share(5),
            cosine=_cosine(self._products),
            centered_cosine=self._centered.cosine(),
            snr_db=_decibels(self._products[1], self._noise),
            worst_input=self._worst_input,
            worst_snr_db=None if self._worst_input is None else self._worst_snr,
        )


def _find_problem(expected: Array, found: Array) -> str | None:
    """Return the reason why two outputs cannot be compared. Dimensions of one do not matter."""
    if dtype_name(expected.dtype) is None or dtype_name(found.dtype) is None:
        return "it does not hold numbers"
    if expected.squeeze().shape != found.squeeze().shape:
        return f"its shapes differ, {list(expected.shape)} and {list(found.shape)}"
    if np.iscomplexobj(expected) != np.iscomplexobj(found):
        return "it is complex in only one model"
    for model, array in (("the reference", expected), ("the other model", found)):
        if not np.isfinite(widened(array)).all():
            return f"{model} gives NaN or infinity"
    return None


def _to_doubles(array: Array) -> Array:
    """Return an array as doubles, in at least one dimension. A complex number becomes a pair."""
    if np.iscomplexobj(array):
        array = np.stack([array.real, array.imag], axis=-1)
    return np.atleast_1d(widened(array)).astype(np.float64)


def _products(a: Array, b: Array, weights: Array | float = 1.0) -> Array:
    """Return the dot product of two arrays, and then the squared norm of each."""
    weighted = a * weights
    return np.array([np.vdot(weighted, b), np.vdot(weighted, a), np.vdot(b * weights, b)])


def _cosine(products: Array) -> float:
    dot, first, second = products.tolist()
    if not (first and second):  # The result is 1 if both vectors are zero, and else 0.
        return float(first == second)
    return max(-1.0, min(1.0, float(dot) / (math.sqrt(first) * math.sqrt(second))))


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if signal else -math.inf


class _CenteredProducts:
    """The products of two outputs' deviations from each element's mean, by Welford's method.

    An output's shape may depend on the input, as a sequence's length does. Each element's mean is
    then taken over the inputs that have that element.
    """

    def __init__(self) -> None:
        self._products = np.zeros(3)
        # For each rank, an array holds every element's count and its mean in each model.
        self._moments: dict[int, Array] = {}

    def add(self, a: Array, b: Array) -> None:
        moments = self._moments.get(a.ndim, np.zeros((3, *[0] * a.ndim)))
        growth = np.maximum(np.subtract(a.shape, moments.shape[1:]), 0)
        if growth.any():
            moments = np.pad(moments, [(0, length) for length in (0, *growth)])
        self._moments[a.ndim] = moments
        counts, mean_a, mean_b = moments[:, *map(slice, a.shape)]
        counts += 1
        step_a, step_b = a - mean_a, b - mean_b
        self._products += _products(step_a, step_b, 1 - 1 / counts)
        mean_a += step_a / counts
        mean_b += step_b / counts

    def cosine(self) -> float | None:
        return _cosine(self._products) if self._products.any() else None


class _Agreement:
    """How often the reference's best class is among the other model's best one, and best five."""

    def __init__(self, *, needs_probabilities: bool) -> None:
        self._needs_probabilities = needs_probabilities
        self._is_classifier = True
        self._classes = 0
        self._rows = 0
        self._hits = {1: 0, 5: 0}

    def add(self, expected: Array | None, found: Array) -> None:
        if expected is None or not self._are_scores(expected):
            self._is_classifier = False
            return
        self._classes = expected.shape[1]
        self._rows += len(expected)
        ranks = class_ranks(found.reshape(expected.shape), expected.argmax(axis=1))
        for k in self._hits:
            self._hits[k] += int(np.count_nonzero(ranks < k))

    def _are_scores(self, rows: Array) -> bool:
        if not self._is_classifier or self._classes not in (0, rows.shape[1]):
            return False
        return not self._needs_probabilities or are_probabilities(rows)

    def share(self, k: int) -> float | None:
        if not self._is_classifier or self._classes <= k:
            return None
        return self._hits[k] / self._rows


def score_rows(values: Array) -> Array | None:
    """Return an output as `[batch, classes]`, or None if it cannot be a classifier's scores.

    Scores are floats or bytes, and there are at least two. Dimensions of one are ignored.
    """
    values = np.atleast_2d(widened(values))
    is_byte = values.dtype.kind in "iu" and values.itemsize == 1
    if not (values.dtype.kind == "f" or is_byte) or not values.size:
        return None
    return values.reshape(len(values), -1) if values[0].squeeze().ndim == 1 else None


def are_probabilities(rows: Array) -> bool:
    """Return whether no score is negative, and those of each row add up to one."""
    sums = rows.sum(axis=1, dtype=np.float64)
    return bool(rows.min() >= 0 and np.abs(sums - 1).max() <= _PROBABILITY_TOLERANCE)


def is_presumed_classifier(name: str, values: Array | None, *, output_count: int) -> bool:
    """Return whether a row of scores is taken for a classifier's even without labels.

    It is if the model has no other output, and nothing shows the row to be an embedding.
    """
    return output_count == 1 and not is_embedding(name, values)


@np.errstate(all="ignore")
def is_embedding(name: str, values: Array | None) -> bool:
    """Return whether an output's name, or its rows' unit length, shows it to be an embedding."""
    rows = None if values is None else score_rows(values)
    if rows is None or is_named_as_scores(name):
        return False
    lengths = np.linalg.norm(rows.astype(np.float64), axis=1)
    is_normalized = np.allclose(lengths, 1, rtol=0, atol=_UNIT_LENGTH_TOLERANCE)
    # Scores that single out one class have a length of one too, but none of them is negative.
    if is_normalized and rows.shape[1] >= _MIN_EMBEDDING_WIDTH and rows.min() < 0:
        return True
    return bool(_EMBEDDING_NAME.search(name))


def is_named_as_scores(name: str) -> bool:
    """Return whether an output's name says that it is a classifier's."""
    return bool(_SCORES_NAME.search(name))


def class_ranks(rows: Array, classes: Array | int) -> Array:
    """Return the rank of a class in each row of scores, where the best has rank 0.

    Of classes that tie, as they often do in eight bits, the first ranks higher. That is the class
    which `argmax` gives to the model's user.
    """
    columns = np.broadcast_to(classes, len(rows))[:, None]
    own = np.take_along_axis(rows, columns, axis=1)
    is_earlier = np.arange(rows.shape[1]) < columns
    return np.asarray(np.where(is_earlier, rows >= own, rows > own).sum(axis=1))


@dataclass(frozen=True, kw_only=True)
class Gates:
    """The least top-1 agreement and SNR that outputs may have. None sets no limit.

    Raises:
        UsageError: A limit is out of range.
    """

    min_agreement: float | None = None
    min_snr: float | None = None

    def __post_init__(self) -> None:
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            expected = "a share from 0 to 1, such as 0.95"
            raise UsageError(f"--min-agreement takes {expected}, not {self.min_agreement:g}")
        if self.min_snr is not None and not math.isfinite(self.min_snr):
            raise UsageError(f"--min-snr takes decibels, such as 20, not {self.min_snr}")

    @property
    def are_set(self) -> bool:
        return self.min_agreement is not None or self.min_snr is not None

    def failures(self, outputs: Sequence[OutputFigures]) -> list[str]:
        """Return a sentence for each way in which the outputs fail. What is unknown fails too."""
        if not self.are_set:
            return []
        if not outputs:
            return ["there is no output to compare"]
        failures = [failure for output in outputs for failure in self._failures_of(output)]
        is_unjudged = all(each.top1_agreement is None and not each.problem for each in outputs)
        if self.min_agreement is not None and is_unjudged:
            problem = "no output is a classifier's, so --min-agreement cannot be met"
            failures.append(f"{problem}; use --min-snr, or give the model its labels")
        return failures

    def _failures_of(self, output: OutputFigures) -> list[str]:
        if output.problem:
            return [describe_problem(output)]
        limits = (
            ("a top-1 agreement", output.top1_agreement, self.min_agreement, ""),
            ("an SNR", output.snr_db, self.min_snr, " dB"),
        )
        return [
            f"output {output.name!r} has {figure} of {_format_below(value, least)}{unit}, "
            f"below {least:g}{unit}"
            for figure, value, least, unit in limits
            if value is not None and least is not None and value < least
        ]


def _format_below(value: float, limit: float) -> str:
    """Return a value in three digits, or in full if those would round it up to the limit."""
    short = f"{value:.3g}"
    return short if float(short) < limit else str(value)


def describe_problem(output: OutputFigures) -> str:
    """Return a sentence on an output that has a `problem`."""
    where = f" on {output.worst_input}" if output.worst_input else ""
    return f"output {output.name!r} cannot be compared{where}: {output.problem}"


def figures_table(outputs: Sequence[OutputFigures]) -> tuple[list[str], list[list[str]]]:
    """Return the headers and the rows of a table of outputs, without its empty columns."""
    columns = {
        "output": [each.name for each in outputs],
        "top-1": [format_share(each.top1_agreement) for each in outputs],
        "top-5": [format_share(each.top5_agreement) for each in outputs],
        "cosine": [_format_cosine(each.cosine) for each in outputs],
        "centered": [_format_cosine(each.centered_cosine) for each in outputs],
        "SNR": ["unknown" if each.problem else format_snr(each.snr_db) for each in outputs],
        "worst input": [_format_worst(each) for each in outputs],
    }
    filled = {header: cells for header, cells in columns.items() if any(cells)}
    return list(filled), [list(row) for row in zip(*filled.values(), strict=True)]


def format_share(share: float | None) -> str:
    """Return a share as a percentage, which is never rounded up to 100%."""
    if share is None:
        return ""
    return f"{share if share == 1 else min(share, 0.999):.1%}"


def _format_cosine(cosine: float | None) -> str:
    return "" if cosine is None else f"{cosine:.6f}"


def format_snr(snr: float | None) -> str:
    """Return an SNR for a table, where an unknown one is left empty."""
    if snr is None:
        return ""
    return "identical" if snr == math.inf else f"{snr:z.1f} dB"


def _format_worst(output: OutputFigures) -> str:
    if output.worst_snr_db is None:
        return output.worst_input or ""
    return f"{output.worst_input} ({format_snr(output.worst_snr_db)})"
