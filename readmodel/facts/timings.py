"""Where a profile's time goes."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from modelfmt.model.measurements import Profile
from modelfmt.runtime.profiles.times import format_fact, format_us, layers_us, run_us
from modelfmt.wording import pluralize
from readmodel.facts.wording import UNKNOWN, known


class Slice(NamedTuple):
    """A layer, or all the layers of one operator."""

    name: str
    detail: str
    time_us: float | None


def duration(time_us: float | None) -> str:
    if time_us is None:
        return UNKNOWN
    return f"{time_us / 1000:,.2f} ms" if time_us >= 1000 else f"{format_us(time_us)} us"


def total_time(profile: Profile) -> str:
    is_sum = profile.total_us is None and run_us(profile) is not None
    return duration(run_us(profile)) + (" (sum of layers)" if is_sum else "")


def conditions(profile: Profile) -> list[str]:
    facts = {**profile.context, **profile.statistics}
    return [f"{key} {format_fact(value)}" for key, value in facts.items()]


def by_layer(profile: Profile) -> list[Slice]:
    """In the order in which they ran."""
    return [
        Slice(
            layer.name or f"#{index if layer.id is None else layer.id}",
            known(layer.op) + (f" on {layer.target}" if layer.target else ""),
            layer.time_us,
        )
        for index, layer in enumerate(profile.layers)
    ]


def by_operator(profile: Profile) -> list[Slice]:
    groups = defaultdict(list)
    for layer in profile.layers:
        groups[known(layer.op)].append(layer)
    return slowest_first(
        [
            Slice(op, pluralize(len(layers), "layer"), layers_us(layers))
            for op, layers in groups.items()
        ]
    )


def slowest_first(slices: list[Slice]) -> list[Slice]:
    return sorted(slices, key=lambda piece: -(piece.time_us or 0))


def filled(part: float | None, whole: float) -> float:
    """How much of a bar a time takes. A file may state any number, so this clamps."""
    return min(part / whole, 1) if part and part > 0 and whole > 0 else 0
