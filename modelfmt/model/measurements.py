"""What was measured on a model: the error of its calibration, and its timings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelfmt.errors import SpecError
from modelfmt.model.values import EMPTY, FrozenMap, coerce_field, integer, known_values, real, text

ESTIMATE = "estimate"
"""The `source` of a profile that a compiler worked out without running the model."""


@dataclass(frozen=True, kw_only=True, slots=True)
class OutputAccuracy:
    """How closely one output follows the float model's. A figure that is unknown is None.

    Attributes:
        top1_agreement: For a classifier, the share of samples that get the same best class.
        top5_agreement: The share on which the float model's best class is among the five best.
        centered_cosine: The cosine similarity, once each element's mean is subtracted.
        snr_db: The power of the float model's output over that of the difference, in decibels.
        worst_input: The sample with the lowest SNR, or the one that showed `problem`.
        worst_snr_db: The SNR on that sample.
        identical: Whether the two outputs are equal, in which case there is no finite SNR.
        problem: The reason why the outputs could not be compared, or None.

    Raises:
        SpecError: A value has the wrong type, or is out of range.
    """

    top1_agreement: float | None = None
    top5_agreement: float | None = None
    centered_cosine: float | None = None
    snr_db: float | None = None
    worst_input: str | None = None
    worst_snr_db: float | None = None
    identical: bool = False
    problem: str | None = None

    def __post_init__(self) -> None:
        for name in ("top1_agreement", "top5_agreement"):
            coerce_field(self, name, _share)
        for name in ("centered_cosine", "snr_db", "worst_snr_db"):
            coerce_field(self, name, real)
        for name in ("worst_input", "problem"):
            coerce_field(self, name, text)
        object.__setattr__(self, "identical", bool(self.identical))


def _share(path: str, value: Any) -> float:
    if not 0 <= (share := real(path, value)) <= 1:
        raise SpecError(path, f"expected a share from 0 to 1, found {value!r}")
    return share


@dataclass(frozen=True, kw_only=True, slots=True)
class Calibration:
    """How a model's quantization was chosen, and how much accuracy it cost.

    Attributes:
        method: The name of the method that chose the ranges, or None if it is unknown.
        sample_count: The number of samples that were used to calibrate, or None.
        held_out_count: The number of samples that were kept aside to measure the error, or None.
        cosine: By output name, the cosine similarity to the float model on the held-out samples.
        outputs: By output name, the other figures of the error on the held-out samples.
        options: The quantizer's settings, as JSON values.

    Raises:
        SpecError: A value has the wrong type, or is out of range.
    """

    method: str | None = None
    sample_count: int | None = None
    held_out_count: int | None = None
    cosine: Mapping[str, float] = EMPTY
    outputs: Mapping[str, OutputAccuracy] = EMPTY
    options: Mapping[str, Any] = EMPTY

    def __post_init__(self) -> None:
        coerce_field(self, "method", text)
        coerce_field(self, "sample_count", integer)
        coerce_field(self, "held_out_count", integer)
        cosines = {output: real("cosine", value) for output, value in self.cosine.items()}
        object.__setattr__(self, "cosine", known_values("cosine", cosines))
        for output in self.outputs.values():
            if not isinstance(output, OutputAccuracy):
                found = type(output).__name__
                raise SpecError("outputs", f"expected an OutputAccuracy, found {found}")
        outputs = {text("outputs", name): output for name, output in self.outputs.items()}
        object.__setattr__(self, "outputs", FrozenMap(outputs))
        coerce_field(self, "options", known_values)


@dataclass(frozen=True, kw_only=True, slots=True)
class Layer:
    """One row of a profile. A value that the profiler did not give is None.

    Attributes:
        name: The layer's name.
        op: Its operator, as the profiler names it.
        time_us: The time that it took, in microseconds.
        id: Its number in this profile.
        uid: Its number in the source graph, which stays the same from one run to another.
        target: The unit that ran it, such as `NPU` or `CPU`.
        details: Anything else that the profiler said of it, as JSON values.

    Raises:
        SpecError: A value has the wrong type, or is out of range.
    """

    name: str | None = None
    op: str | None = None
    time_us: float | None = None
    id: int | None = None
    uid: int | None = None
    target: str | None = None
    details: Mapping[str, Any] = EMPTY

    def __post_init__(self) -> None:
        for name in ("name", "op", "target"):
            coerce_field(self, name, text)
        coerce_field(self, "time_us", real)
        coerce_field(self, "id", integer, -1)
        coerce_field(self, "uid", integer, -1)
        coerce_field(self, "details", known_values)


@dataclass(frozen=True, kw_only=True, slots=True)
class Profile:
    """The timing of one run of a model, or of a series of runs.

    Attributes:
        name: A label for it, or None.
        total_us: The time of one run in microseconds, or None if it is unknown.
        context: What the time depends on, such as `source` (`simulator`, `device`, `host`
            or `estimate`), `debug` and `threads`.
        statistics: Further figures, such as the spread of a series of runs.
        layers: The time of each layer, if that was measured.

    Raises:
        SpecError: A value has the wrong type, or is out of range.
    """

    name: str | None = None
    total_us: float | None = None
    context: Mapping[str, Any] = EMPTY
    statistics: Mapping[str, Any] = EMPTY
    layers: Sequence[Layer] = ()

    def __post_init__(self) -> None:
        coerce_field(self, "name", text)
        coerce_field(self, "total_us", real)
        coerce_field(self, "context", known_values)
        coerce_field(self, "statistics", known_values)
        object.__setattr__(self, "layers", tuple(self.layers))


def is_estimate(profile: Profile) -> bool:
    return profile.context.get("source") == ESTIMATE
