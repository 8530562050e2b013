"""A model's outputs as real values, and what can be said of them briefly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from modelfmt import buffers
from modelfmt.buffers.elements import Array, dtype_name, widened
from modelfmt.errors import warn
from modelfmt.model.model import Model
from modelfmt.runtime.running.labels import Labels, fitting

TOP = 5


class Guess(NamedTuple):
    number: int
    label: str | None
    score: float


@dataclass(frozen=True)
class Output:
    name: str
    values: Array
    top: Sequence[Guess] = ()
    """A classifier's best classes, for the first item of the batch."""

    @property
    def dtype(self) -> str:
        return dtype_name(self.values.dtype) or "STRING"

    def statistics(self) -> dict[str, float | None]:
        """Of the finite values."""
        numbers = self.values if self.values.dtype.kind in "biuf" else np.empty(0)
        finite = numbers[np.isfinite(numbers)]
        if not finite.size:
            return dict.fromkeys(("min", "max", "mean"))
        mean = _finite(finite.mean(dtype=np.float64).item())
        return {"min": finite.min().item(), "max": finite.max().item(), "mean": mean}

    def to_json(self) -> dict[str, Any]:
        top = [{"index": g.number, "label": g.label, "score": _finite(g.score)} for g in self.top]
        return {
            "name": self.name,
            "dtype": self.dtype,
            "shape": list(self.values.shape),
            **self.statistics(),
            "top": top or None,
            "values": _json_values(self.values),
        }


def real_outputs(model: Model, arrays: Sequence[Array | None]) -> list[Output]:
    outputs = []
    for tensor, array in zip(model.outputs, arrays, strict=True):
        if array is None:
            warn(f"output {tensor.name!r} is not an array, and is left out")
        elif dtype_name(array.dtype) is None:
            outputs.append(Output(tensor.name, _strings(array)))
        else:
            outputs.append(Output(tensor.name, widened(buffers.dequantize(tensor, array))))
    return outputs


def with_top_classes(outputs: Sequence[Output], labels: Sequence[Labels]) -> list[Output]:
    """A row of scores is a classifier's if it is the only output, or if labels fit it."""
    ranked = []
    for output in outputs:
        scores = _scores(output.values)
        names = None if scores is None else fitting(labels, len(scores))
        if scores is not None and (names or len(outputs) == 1):
            if labels and not names:
                warn(_misfit(labels[0], output.name, len(scores)))
            output = replace(output, top=_best(scores, names))
        ranked.append(output)
    return ranked


def _scores(values: Array) -> Array | None:
    """From [classes], [batch, classes] or the like with further dimensions of one."""
    if values.dtype.kind not in "iuf" or not values.size:
        return None
    row: Array = (values[0] if values.ndim > 1 else values).squeeze()
    return row if row.ndim == 1 and (row.dtype.kind == "f" or row.itemsize == 1) else None


def _best(scores: Array, labels: Labels | None) -> list[Guess]:
    order = np.argsort(-scores.astype(np.float64), kind="stable")[:TOP].tolist()  # NaN sorts last
    return [Guess(i, labels.by_index.get(i) if labels else None, scores[i].item()) for i in order]


def _misfit(labels: Labels, output: str, classes: int) -> str:
    hint = "; is a first line for the background missing?" if labels.classes == classes - 1 else ""
    return (
        f"{labels.file} has {labels.classes} labels and output {output!r} has {classes} classes, "
        f"so they are not used{hint}"
    )


def _strings(array: Array) -> Array:
    """Engines give objects, which only a pickle could save."""
    items = [
        item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item)
        for item in array.flat
    ]
    return np.array(items, dtype=str).reshape(array.shape)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _json_values(values: Array) -> Any:
    """Strict JSON has no NaN or infinity, and a complex number becomes a pair."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        values = values.astype(object)
        values[~finite] = None
    return values.tolist()
