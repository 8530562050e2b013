"""A model's graph in any format, and what follows from it: memory, operator counts and MACs.

A reader makes a `Value` for each tensor, a `Node` for each operator, and a `Graph` of them. It may
subclass all three to keep what only its format has. It then works in two stages.

1. Every report needs the memory, so `read` gives each node only its `op`, `inputs` and `outputs`.
   It calls `make_names_unique`, which renames values in place, and `Graph.mem_usage`.
2. Few reports need more. The reader passes a function as `Submodel.graph`, which fills in the other
   fields of each node and returns the graph. It may be called many times, while the file is open.
   A reader that takes its memory figures from the file builds the whole graph in that function.

A small file can describe a great deal of work by referring to one thing many times. A reader
charges such repeats to a `limits.WorkBudget`, for example a graph that several models share.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

from modelfmt.model.memory import MemUsage, memory_with_basis, sum_or_none
from modelfmt.model.names import unique_names
from modelfmt.model.tensor import dense_bytes


@dataclass(slots=True, eq=False, repr=False)
class Value:
    """A tensor. None stands for a dtype or a rank that is unknown, and -1 for such a dimension."""

    name: str
    dtype: str | None = None
    shape: Sequence[int] | None = None
    dim_names: Sequence[str] | None = None
    is_constant: bool = False
    is_state: bool = False
    """It keeps its contents from one run to the next, so it is live throughout."""

    @property
    def size(self) -> int | None:
        """Its bytes in memory. A format that pads its tensors overrides this."""
        return dense_bytes(self.dtype, self.shape)


class Product(NamedTuple):
    """A convolution or a matrix product, described just enough to count its MACs.

    Each element of `tensor` takes as many MACs as `operand` has elements along `axes`.

    - A convolution with an OHWI or OIHW filter is `Product(output, filter, slice(1, None))`.
    - A matrix product is `Product(output, left, slice(-1, None))`.
    - A transposed convolution is counted by its input, whose elements each meet a whole kernel.

    If the filter is not a value of the graph, make a `Value` that only has a shape.
    """

    tensor: Value | None
    operand: Value | None
    axes: slice = slice(None)

    def macs(self, batch_name: str | None = None) -> int | None:
        """Return the MACs, or None if a shape is unknown. The named batch counts as 1."""
        tensor, operand = self.tensor, self.operand
        if tensor is None or operand is None or tensor.shape is None or not operand.shape:
            return None
        lengths = [*tensor.shape, *operand.shape[self.axes]]
        for axis, name in enumerate(tensor.dim_names or ()):
            if name == batch_name:
                lengths[axis] = 1
        return None if min(lengths, default=0) < 0 else math.prod(lengths)


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """An operator. Among its inputs and outputs, None stands for an optional one that is absent."""

    op: str
    """Its type, under the name that the format gives it."""
    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    captures: Sequence[Value] = ()
    """The values of this graph that the node's nested graphs read without being given them."""

    # The second stage fills in the rest.
    name: str | None = None
    domain: str | None = None
    version: int | None = None
    target: str | None = None
    """`NPU` or `CPU`, if the file was compiled for an accelerator and shows the split."""
    is_custom: bool = False
    products: Sequence[Product] | None = ()
    """None if it may multiply matrices in a way that we cannot see, as a compiled program does."""

    def macs(self, batch_name: str | None = None) -> int | None:
        if self.products is None:
            return None
        return sum_or_none(product.macs(batch_name) for product in self.products)


class OperatorCount(NamedTuple):
    """The nodes of one type and target. Those of nested graphs are counted apart."""

    op: str
    domain: str | None
    version: int | None
    target: str | None
    is_custom: bool
    is_nested: bool
    nodes: int
    macs: int | None
    """For one run of each node. None if any of them is unknown."""


@dataclass(slots=True, eq=False, repr=False)
class Graph:
    """Nodes in the order in which they run, and the values that this graph defines."""

    values: Sequence[Value]
    nodes: Sequence[Node]
    inputs: Sequence[Value] = ()
    outputs: Sequence[Value] = ()
    nested: Sequence[Self] = ()
    """The bodies of its loops and branches. The main graph may list them all, at any depth."""

    def all_graphs(self) -> list[Self]:
        """Return this graph and then each one below it, once even if it is shared or recursive."""
        graphs, seen = [self], {self}
        for graph in graphs:  # breadth first: the list grows as it is walked
            for inner in graph.nested:
                if inner not in seen:
                    seen.add(inner)
                    graphs.append(inner)
        return graphs

    def walk_cost(self) -> int:
        """Return what one walk over the graph costs a `WorkBudget`, without nested graphs."""
        operands = sum(1 + len(node.inputs) + len(node.outputs) for node in self.nodes)
        return 8 * (4 + len(self.values) + len(self.inputs) + len(self.outputs) + operands)

    def mem_usage(
        self,
        *,
        kernel: int | None,
        weights: int | None,
        is_opaque: bool = False,
        io_basis: str = "computed",
    ) -> MemUsage:
        """Return the model's memory, given the bytes of its code and of its weights.

        The workspace is the sum of each graph's peak. It is unknown if the graph `is_opaque`,
        which means that it holds a compiled program that plans its own memory. A negative `kernel`
        is unknown too: it is what remains of a file whose weights overlap.
        """
        workspace = None
        if not is_opaque:
            peaks = [graph.peak_bytes() for graph in self.all_graphs()[1:]]
            workspace = [sum_or_none([self.peak_bytes(without=self.io()), *peaks])]
        return memory_with_basis(
            kernel=(None if kernel and kernel < 0 else kernel, "computed"),
            weights=(weights, "computed"),
            inout=(self.io_bytes(), io_basis),
            workspace=(workspace, "estimated"),
        )

    def io(self) -> set[Value]:
        return {*self.inputs, *self.outputs}

    def io_bytes(self) -> int | None:
        return sum_or_none(value.size for value in self.io())

    def peak_bytes(self, *, without: Iterable[Value] = ()) -> int | None:
        """Return the most that `live_bytes` reaches."""
        live = self.live_bytes(without=without)
        return None if live is None else max(live)

    def live_bytes(self, *, without: Iterable[Value] = ()) -> list[int] | None:
        """Return the bytes that are live while each node runs, or None if a size is unknown.

        A value is live from the first node that uses it to the last. Constants do not count.
        A graph without nodes has one entry, for its state.
        """
        steps = max(len(self.nodes), 1)
        first: dict[Value | None, int] = {}
        last: dict[Value | None, int] = {}
        for step, node in enumerate(self.nodes):
            for used in (*node.inputs, *node.outputs, *node.captures):
                first.setdefault(used, step)
                last[used] = step
        excluded = set(without)
        changes = [0] * (steps + 1)
        for value in self.values:
            if value.is_state:
                first[value], last[value] = 0, steps - 1
            if value in first and not value.is_constant and value not in excluded:
                if (size := value.size) is None:
                    return None
                changes[first[value]] += size
                changes[last[value] + 1] -= size
        return list(accumulate(changes[:steps]))

    def operator_counts(self) -> list[OperatorCount]:
        """Return a row for each type and target, in the order in which they first appear."""
        batch_name = self.batch_name()
        rows: dict[tuple[str, str | None, int | None, str | None, bool, bool], list[int | None]]
        rows = defaultdict(list)
        for graph in self.all_graphs():
            is_nested = graph is not self
            for node in graph.nodes:
                key = (node.op, node.domain, node.version, node.target, node.is_custom, is_nested)
                rows[key].append(node.macs(batch_name))
        return [OperatorCount(*key, len(macs), sum_or_none(macs)) for key, macs in rows.items()]

    def macs(self) -> int | None:
        """Return the MACs of one run, or None if any are unknown.

        How often a nested graph runs is never known, so any MACs in one make the total unknown.
        """
        rows = self.operator_counts()
        if any(row.is_nested and row.macs != 0 for row in rows):
            return None
        return sum_or_none(row.macs for row in rows)

    def batch_name(self) -> str | None:
        """Return the name of the inputs' first dimension, if no other of theirs is dynamic."""
        names = set()
        for value in self.inputs:
            if value.shape is None or -1 in value.shape[1:]:
                return None
            if -1 in value.shape:
                names.add(value.dim_names[0] if value.dim_names else "")
        return (names.pop() or None) if len(names) == 1 else None


def make_names_unique(values: Sequence[Value], first: Collection[Value]) -> None:
    """Rename values whose names are missing or repeated, as they may be across nested graphs.

    When names clash, a value in `first`, the model's inputs and outputs, keeps its name.
    """
    names = [value.name for value in values]
    if all(names) and len(set(names)) == len(names):
        return
    index_of = {value: index for index, value in enumerate(values)}
    unique = unique_names(names, first=[index_of[value] for value in first])
    for value, name in zip(values, unique, strict=True):
        value.name = name
