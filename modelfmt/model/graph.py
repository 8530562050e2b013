"""A model's graph in any format, and what follows from it: memory, operator counts and MACs.

A reader makes a `Value` for each tensor, a `Node` for each operator, and a `Graph` of them. It may
subclass all three to keep what only its format has. It then works in two stages.

1. Every report needs the memory, so `read` gives each node only its `op`, `inputs` and `outputs`.
   It calls `make_names_unique`, which renames values in place, and `Graph.mem_usage`.
2. Few reports need more. The reader passes a function as `Submodel.graph`, which fills in the other
   fields of each node and the graph's `parameters`, and returns the graph. It may be called many
   times, while the file is open. A reader that takes its memory figures from the file builds the
   whole graph in that function. If the file names its operators but not their tensors, the graph
   has no values.

A small file can describe a great deal of work by referring to one thing many times. A reader
charges such repeats to a `limits.WorkBudget`, for example a graph that several models share.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, Self

from modelfmt.limits import MAX_INT64
from modelfmt.model.computation import (
    NPU,
    Computation,
    Compute,
    GraphLayer,
    Operator,
    uncounted_operators,
)
from modelfmt.model.memory import MemUsage, memory_with_basis, sum_or_none
from modelfmt.model.names import unique_names
from modelfmt.model.tensor import at_batch_of_one, dense_bytes, element_count

_NODES_SAMPLED = 16
_dense_bytes = lru_cache(maxsize=1024)(dense_bytes)  # a large graph has few distinct shapes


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
        return None if self.shape is None else _dense_bytes(self.dtype, tuple(self.shape))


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
        return element_count(lengths)


def matrix_product(output: Value | None, left: Value | None, *, is_transposed: bool) -> Product:
    """Return a product whose left operand may be transposed. Transposing a vector does nothing."""
    is_matrix = left is not None and len(left.shape or ()) > 1
    return Product(output, left, slice(-2, -1) if is_transposed and is_matrix else slice(-1, None))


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
        if not self.products:
            return None if self.products is None else 0
        return _credible(sum_or_none(product.macs(batch_name) for product in self.products))


@dataclass(slots=True, eq=False, repr=False)
class Graph:
    """Nodes in the order in which they run, and the values that this graph defines."""

    values: Sequence[Value]
    nodes: Sequence[Node]
    inputs: Sequence[Value] = ()
    outputs: Sequence[Value] = ()
    nested: Sequence[Self] = ()
    """The bodies of its loops and branches. The main graph may list them all, at any depth."""
    parameters: int | None = None
    """The elements of the model's learned weights, with those of nested graphs.

    It is None if a compiled program hides some. Readers work it out with `count_elements`.
    """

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
        """Return the most that `live_bytes` reaches, or None if a size is unknown."""
        without = set(without)
        # Many files store no inner shapes. A look at the first nodes then spares the whole walk.
        for node in self.nodes[:_NODES_SAMPLED]:
            for value in filter(None, node.outputs):
                is_counted = not value.is_constant and value not in without
                if is_counted and value.size is None and value in self.values:
                    return None
        live = self.live_bytes(without=without)
        return None if None in live else max(filter(None, live), default=0)

    def live_bytes(self, *, without: Iterable[Value] = ()) -> list[int | None]:
        """Return the bytes that are live while each node runs, or None where a size is unknown.

        A graph without nodes has one entry, for its state.
        """
        steps = max(len(self.nodes), 1)
        excluded = set(without)
        byte_changes, unknown_changes = [0] * (steps + 1), [0] * (steps + 1)
        for value, (first, last) in self.lifetimes().items():
            if value not in excluded:
                size = value.size
                changes, amount = (unknown_changes, 1) if size is None else (byte_changes, size)
                changes[first] += amount
                changes[last + 1] -= amount
        totals = zip(accumulate(byte_changes[:steps]), accumulate(unknown_changes), strict=False)
        return [None if unknown else size for size, unknown in totals]

    def lifetimes(self) -> dict[Value, tuple[int, int]]:
        """Return the indices of the first and the last node during which each value is live.

        A value is live from the first node that uses it to the last. An input is live from the
        start, an output to the end, and state throughout. Constants and unused values are left out.
        """
        end = max(len(self.nodes) - 1, 0)
        first: dict[Value | None, int] = dict.fromkeys(self.inputs, 0)
        last: dict[Value | None, int] = dict(first)
        for step, node in enumerate(self.nodes):
            for used in (*node.inputs, *node.outputs, *node.captures):
                first.setdefault(used, step)
                last[used] = step
        last.update(dict.fromkeys(self.outputs, end))
        return {
            value: (0, end) if value.is_state else (first[value], last[value])
            for value in self.values
            if (value in first or value.is_state) and not value.is_constant
        }

    def computation(self) -> Computation:
        """Return the operators, in the order in which they first appear, and the totals."""
        batch_name = self.batch_name()
        groups: dict[tuple[str, str | None, str | None, bool], list[Node]] = defaultdict(list)
        for graph in self.all_graphs():
            is_nested = graph is not self
            for node in graph.nodes:
                groups[node.op, node.domain, node.target, is_nested].append(node)
        operators, known_macs = [], 0
        for (op, domain, target, is_nested), nodes in groups.items():
            macs = [node.macs(batch_name) for node in nodes]
            known_macs += 0 if is_nested else sum(filter(None, macs))
            versions = {node.version for node in nodes}
            operator = Operator(
                op=op,
                count=len(nodes),
                target=target,
                custom=any(node.is_custom for node in nodes),
                macs=_credible(sum_or_none(macs)),
                domain=domain,
                version=max((each for each in versions if each and each > 0), default=None),
                nested=is_nested,
            )
            operators.append(operator)
        is_total = not uncounted_operators(operators)
        total = _credible(known_macs)
        compute = Compute(
            parameters=_credible(self.parameters),
            macs=total if is_total else None,
            macs_at_least=None if is_total else total,
        )
        return Computation(tuple(operators), compute)

    def layers(self) -> list[GraphLayer]:
        """Return this graph's nodes in the order in which they run, without nested graphs."""
        batch_name = self.batch_name()
        live = self.live_bytes() if self.values else [None] * len(self.nodes)
        layers = []
        for node, live_bytes in zip(self.nodes, live, strict=False):
            outputs = list(filter(None, node.outputs))
            hides_tensors = node.target == NPU and node.products is None  # a compiled program
            layer = GraphLayer(
                name=node.name or (outputs[0].name if outputs else None) or None,
                op=node.op,
                target=node.target,
                inputs=tuple(value.name for value in node.inputs if value),
                outputs=tuple(value.name for value in outputs),
                shapes=tuple(None if v.shape is None else tuple(v.shape) for v in outputs),
                macs=node.macs(batch_name),
                live_bytes=None if hides_tensors else _credible(live_bytes),
            )
            layers.append(layer)
        return layers

    def batch_name(self) -> str | None:
        """Return the name of the inputs' batch, if that is their only dynamic dimension."""
        names: set[str] = set()
        for value in self.inputs:
            if value.shape is None or -1 in at_batch_of_one(value.shape, value.dim_names):
                return None
            dynamic_axes = (axis for axis, length in enumerate(value.shape) if length < 0)
            names.update(value.dim_names[axis] if value.dim_names else "" for axis in dynamic_axes)
        return (names.pop() or None) if len(names) == 1 else None


def count_elements(values: Iterable[Value]) -> int | None:
    """Return the elements of some values in all, or None if a shape is unknown."""
    return sum_or_none(element_count(value.shape) for value in values)


def _credible(figure: int | None) -> int | None:
    """Return None for a figure so large that only a damaged file could give it."""
    return figure if figure is not None and figure <= MAX_INT64 else None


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
