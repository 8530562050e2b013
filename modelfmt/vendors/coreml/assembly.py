"""Collects a Core ML model into one graph with its weights, whatever its type.

The stages of a pipeline run once each and in order, and pass features on by name. So they all add
to the same `Assembly`, and any other model is read as a pipeline of one stage.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from modelfmt.errors import UnsupportedFileError
from modelfmt.limits import MAX_NESTING, WorkBudget
from modelfmt.model.contents import Repairs, Weight
from modelfmt.model.graph import Graph, Node, Value
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.quant import Quant, finite_or_none
from modelfmt.vendors.coreml.features import Feature, Signature

ValueT = TypeVar("ValueT", bound=Value)

LOOKUP_TABLE = "lookup_table"
"""The scheme of a palettized weight, whose numbers are indices."""


class Blob(NamedTuple):
    """A program's reference to a weight: a path as it is written, and the offset of a record."""

    path: str
    offset: int


class Stage(NamedTuple):
    """One model of a pipeline, or a whole model."""

    signature: Signature
    prefix: str = ""
    """What goes before the names of its inner tensors, such as `model0/`."""
    depth: int = 0
    """The number of pipelines that enclose it."""


class Assembly:
    """Collects one function of a model while its stages are read."""

    def __init__(self, repairs: Repairs, budget: WorkBudget) -> None:
        self.repairs, self.budget = repairs, budget
        self.body = Body()
        self.features: dict[str, Value] = {}
        """The latest value of each feature."""
        self.weights: list[Weight] = []
        """The weights inside the model's own file."""
        self.blobs: dict[Value, Blob] = {}
        """The weights in other files."""
        self.quants: dict[str, Quant] = {}
        self.preprocess: dict[str, Preprocess] = {}
        self.labels: Sequence[str | int] = ()
        self.parameters: dict[object, int | None] = {}
        """The elements of each learned weight. The key is its `Blob`, or else its `Value`."""
        self.is_compressed = False
        """Whether Core ML may expand some weights when it loads them."""
        self.is_opaque = False
        """Whether a stage keeps its weights in a form that we do not read."""
        self.has_exact_ranks = True
        """False if a network gives its tensors five dimensions, which its outputs may not keep."""
        self._names: set[str] = set()

    def named(self, value: ValueT) -> ValueT:
        """Return a new value, after renaming it if its name is empty or taken."""
        while not value.name or value.name in self._names:
            value.name += f"#{len(self._names)}"
        self.budget.charge(len(value.name))  # One long name may be the prefix of many.
        self._names.add(value.name)
        return value

    def define(self, feature: Feature, *, is_state: bool = False) -> Value:
        """Give a feature a new value. An image becomes floats on its way into a model."""
        tensor = feature.tensor
        dtype = "FLOAT32" if feature.color and tensor.dtype == "UINT8" else tensor.dtype
        value = self.named(Value(tensor.name, dtype, tensor.shape, is_state=is_state))
        self.body.values.append(value)
        self.features[tensor.name] = value
        return value

    def values_of(self, features: Iterable[Feature], *, is_state: bool = False) -> list[Value]:
        """Return the latest value of each feature, and define those that have none yet."""
        return [
            self.features.get(feature.tensor.name) or self.define(feature, is_state=is_state)
            for feature in features
        ]

    def add_scaling(self, image: Feature, scale: float, bias: Sequence[float]) -> None:
        """Record that the model computes `pixel * scale + bias`, with a bias for each channel."""
        if scale and math.isfinite(scale):
            mean = finite_or_none([0.0 - each / scale for each in bias])
            step = Preprocess(color=image.color, mean=mean, scale=[scale], compiled_in=True)
            self.preprocess.setdefault(image.tensor.name, step)


class Body:
    """A graph while it is being read: a model's own, or that of a branch or a loop."""

    def __init__(self, depth: int = 0) -> None:
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.nested: list[Graph] = []
        self._depth = depth

    def inner(self) -> Body:
        if self._depth >= MAX_NESTING:
            raise UnsupportedFileError(f"its graphs nest deeper than the limit of {MAX_NESTING}")
        return Body(self._depth + 1)

    def graph(self, inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()) -> Graph:
        return Graph(self.values, self.nodes, inputs, outputs, self.nested)

    def nest(self, node: Node, graphs: Sequence[Graph]) -> None:
        """Add the graphs inside a node. Whatever they use from outside is live while it runs."""
        self.nested += graphs
        used: dict[Value | None, None] = {}
        for graph in graphs:
            used |= dict.fromkeys(graph.outputs)
            for inner in graph.nodes:
                used |= dict.fromkeys((*inner.inputs, *inner.outputs, *inner.captures))
        node.captures = [*filter(None, used)]
