"""The rows of the long lists: weights, quantization and files."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from modelfmt.loading.store import Store
from modelfmt.model.quant import Quant
from modelfmt.wording import join_names
from readmodel.facts.wording import UNKNOWN, dimensions, known

QUANT_HEADERS = ("dtype", "granularity", "scale", "zero point")

_shape_text = lru_cache(maxsize=1024)(dimensions)  # many weights, few shapes


class WeightRow(NamedTuple):
    name: str
    dtype: str
    shape: str
    size: int


def weight_rows(store: Store, model: str) -> list[WeightRow]:
    return [
        WeightRow(name, known(weight.tensor.dtype), _shape_text(weight.tensor.shape), weight.size)
        for name, weight in store.weights(model).items()
    ]


def bytes_by_dtype(weights: Iterable[WeightRow]) -> list[tuple[str, int]]:
    sizes: Counter[str] = Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.size
    return sizes.most_common()


def quant_cells(quant: Quant) -> tuple[str, str, str, str]:
    """One for each of `QUANT_HEADERS`."""
    return (
        known(quant.dtype),
        _granularity(quant),
        _range(quant.scale, quant.scale_from, ".6g"),
        _range(quant.zero_point, quant.zero_point_from, "d"),
    )


def quant_traits(quant: Quant | None) -> list[str]:
    """The same, as it stands beside an input or an output."""
    if quant is None:
        return []
    _, granularity, scale, zero_point = quant_cells(quant)
    is_plain = quant.axis is None and quant.scheme is None
    return [*([] if is_plain else [granularity]), f"scale {scale}", f"zero point {zero_point}"]


def file_users(store: Store) -> dict[str, str]:
    """The models that list each file, in words."""
    users = defaultdict(list)
    for model in store.names:
        for file in store.files(model):
            users[file].append(model)
    return {file: join_names(models) for file, models in users.items()}


def _granularity(quant: Quant) -> str:
    if quant.scheme is not None:
        return ", ".join([quant.scheme, *(f"{k}={v}" for k, v in quant.parameters.items())])
    if quant.block_size is not None:
        return f"blocks of {quant.block_size} on axis {quant.axis}"
    if quant.axis is not None:
        return f"{len(quant.scale):,} on axis {quant.axis}" if quant.scale else f"axis {quant.axis}"
    return "per tensor" if quant.scale else UNKNOWN


def _range(values: Sequence[float] | None, held_in: str | None, style: str) -> str:
    if not values:
        return UNKNOWN if held_in is None else f"in {held_in}"
    low, high = min(values), max(values)
    return f"{low:{style}}" if low == high else f"{low:{style}} to {high:{style}}"
