"""What `bench` finds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelfmt.model.measurements import Layer, Profile
from modelfmt.report.sections import profile_to_json
from modelfmt.runtime.benching.samples import Shape, format_shape
from modelfmt.runtime.timing import Timing, exceeds_noise, speedup


@dataclass(frozen=True, kw_only=True)
class Result:
    """One model under one set of settings."""

    file: str
    model: str
    variant: str
    """The settings that tell it from the model's other results, if it has any."""
    context: Mapping[str, Any]
    shapes: Mapping[str, Shape]
    open_inputs: Sequence[str]
    """Those whose shape the model does not fix."""
    timing: Timing
    layers: Sequence[Layer]

    @property
    def name(self) -> str:
        return f"{self.file} {self.variant}".rstrip()

    def to_profile(self) -> Profile:
        shapes = " ".join(format_shape(name, self.shapes[name]) for name in self.open_inputs)
        return Profile(
            name=f"{self.context['engine']} {self.variant}".rstrip(),
            total_us=self.timing.median_us,
            context={**self.context, "shapes": shapes or None},
            statistics=self.timing.to_json(),
            layers=self.layers,
        )


class Skipped(NamedTuple):
    file: str
    reason: str
    was_named: bool
    """False for a file that was found in a folder."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    results: Sequence[Result]
    skipped: Sequence[Skipped]
    notes: Sequence[str]
    """What we chose for the user."""
    warnings: Sequence[str]
    """What was asked for, and could not be done."""

    def against_first(self, result: Result) -> tuple[float | None, bool | None]:
        """The speed-up, and whether it exceeds the noise."""
        first = self.results[0]
        if result is first:
            return 1.0, None
        return speedup(result.timing, first.timing), exceeds_noise(result.timing, first.timing)

    def to_json(self) -> dict[str, Any]:
        return {
            "results": list(map(self._result_to_json, self.results)),
            "skipped": [{"file": entry.file, "reason": entry.reason} for entry in self.skipped],
            "notes": list(self.notes),
            "warnings": list(self.warnings),
        }

    def _result_to_json(self, result: Result) -> dict[str, Any]:
        ratio, is_real = self.against_first(result)
        return {
            "name": result.name,
            "file": result.file,
            "model": result.model,
            **{key: value for key, value in result.context.items() if key != "source"},
            "shapes": {name: list(shape) for name, shape in result.shapes.items()},
            **result.timing.to_json(),
            "speedup": ratio,
            "exceeds_noise": is_real,
            "layers": profile_to_json(result.to_profile())["layers"],
        }
