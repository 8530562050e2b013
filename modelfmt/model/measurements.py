"""What was measured on a model: the error of its calibration, and its timings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelfmt.model.values import EMPTY, coerce_field, integer, known_values, real, text


@dataclass(frozen=True, kw_only=True, slots=True)
class Calibration:
    """How a model's quantization was chosen, and what it cost."""

    method: str | None = None
    sample_count: int | None = None
    held_out_count: int | None = None
    """The samples that were kept out of the calibration, to measure its error."""
    cosine: Mapping[str, float] = EMPTY
    """Each output's similarity to the float model's, on those samples."""
    options: Mapping[str, Any] = EMPTY

    def __post_init__(self) -> None:
        coerce_field(self, "method", text)
        coerce_field(self, "sample_count", integer)
        coerce_field(self, "held_out_count", integer)
        cosines = {output: real("cosine", value) for output, value in self.cosine.items()}
        object.__setattr__(self, "cosine", known_values("cosine", cosines))
        coerce_field(self, "options", known_values)


@dataclass(frozen=True, kw_only=True, slots=True)
class Layer:
    """One row of a profile."""

    name: str | None = None
    op: str | None = None
    time_us: float | None = None
    id: int | None = None
    uid: int | None = None
    """The layer's number in the source graph, which stays the same from one run to another."""
    target: str | None = None
    """The unit that ran it, such as NPU or CPU."""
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
    """The timing of one run, or of a series of runs."""

    name: str | None = None
    total_us: float | None = None
    context: Mapping[str, Any] = EMPTY
    """What the time depends on: `source` (simulator, device or host), `debug`, `threads`, ..."""
    statistics: Mapping[str, Any] = EMPTY
    layers: Sequence[Layer] = ()

    def __post_init__(self) -> None:
        coerce_field(self, "name", text)
        coerce_field(self, "total_us", real)
        coerce_field(self, "context", known_values)
        coerce_field(self, "statistics", known_values)
        object.__setattr__(self, "layers", tuple(self.layers))
