"""Joining the layers of a run to those of a model's graph, which know their MACs and placement.

A runtime fuses, splits and renames layers, so many have no counterpart. A layer is joined only if
its name leads to exactly one layer of the graph, its operator fits, and no other layer of the run
leads there too. The order of the rows plays no part, and a similar name is not enough. If a tool
names layers in its own way, its parser has a `Locator` that leads from those names to the graph.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modelfmt.model.computation import GraphLayer
from modelfmt.model.measurements import Layer, Profile
from modelfmt.runtime.profiles.times import format_us, layers_us
from modelfmt.wording import pluralize


def join(profile: Profile, graph: Sequence[GraphLayer], locate: Locator) -> Join:
    """Join a run to a graph. A layer whose target the run does not state takes the graph's."""
    located = locate(profile.layers, GraphIndex(graph))
    claims = Counter(map(id, located))
    layers, joined = [], {}
    for layer, node in zip(profile.layers, located, strict=True):
        if node is None or claims[id(node)] > 1:
            layers.append(layer)
        else:
            placed = replace(layer, target=layer.target or node.target)
            layers.append(placed)
            joined[placed] = node
    return Join(replace(profile, layers=layers), joined)


class Join(NamedTuple):
    """A run, and the graph's layer for each of its layers that has one."""

    profile: Profile
    nodes: Mapping[Layer, GraphLayer]

    @property
    def time_us(self) -> float | None:
        """The time of the joined layers, or None if the run's layers have no times."""
        return None if layers_us(self.profile.layers) is None else layers_us(self.nodes) or 0

    @property
    def share(self) -> float | None:
        """The fraction of the layers' time that was joined."""
        total = layers_us(self.profile.layers)
        return (self.time_us or 0) / total if total else None

    def macs(self, layer: Layer) -> int | None:
        node = self.nodes.get(layer)
        return node.macs if node else None

    def name(self, layer: Layer) -> str | None:
        """Return the name that a layer has in the graph, or its own if it is not joined."""
        return self.nodes.get(layer, layer).name

    def describe(self) -> str:
        count = f"{len(self.nodes):,} of {pluralize(len(self.profile.layers), 'layer')}"
        if self.share is None:
            return f"Joined to the model: {count}."
        part, whole = format_us(self.time_us or 0), format_us(layers_us(self.profile.layers) or 0)
        percent = int(100 * self.share)  # It is rounded down, so that 100% means all.
        return f"Joined to the model: {count}, {percent}% of their time ({part} of {whole} us)."

    def to_json(self) -> dict[str, Any]:
        return {"layers": len(self.nodes), "time_us": self.time_us, "share": self.share}


class GraphIndex:
    """A graph's layers by their names and by their outputs. An ambiguous name is left out."""

    def __init__(self, layers: Sequence[GraphLayer]) -> None:
        self.layers = layers
        self.by_name = _unambiguous((layer.name, layer) for layer in layers)
        self.by_output = _unambiguous((name, layer) for layer in layers for name in layer.outputs)


def _unambiguous(pairs: Iterable[tuple[str | None, GraphLayer]]) -> dict[str, GraphLayer]:
    named = [(name, layer) for name, layer in pairs if name]
    counts = Counter(name for name, _ in named)
    return {name: layer for name, layer in named if counts[name] == 1}


Locator = Callable[[Sequence[Layer], GraphIndex], Sequence[GraphLayer | None]]
"""Returns the graph's layer, or None, for each layer of a run."""


def locate_by_name(layers: Sequence[Layer], graph: GraphIndex) -> list[GraphLayer | None]:
    """Find the layers that have the same name and the same operator in the graph."""
    nodes = (graph.by_name.get(layer.name or "") for layer in layers)
    pairs = zip(layers, nodes, strict=True)
    return [node if node and same_operator(layer.op, node.op) else None for layer, node in pairs]


def same_operator(a: str | None, b: str | None) -> bool:
    """Return whether two operators differ at most in spelling, as `Conv2D` and `CONV_2D` do."""
    return a is not None and b is not None and _letters(a) == _letters(b)


def _letters(op: str) -> str:
    return re.sub(r"[\W_]", "", op).casefold()
