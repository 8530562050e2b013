"""The arena that TFLite Micro needs for a model, found by planning it as that engine does.

The engine takes all its memory from one array, the *arena*. At its head lie the tensors and the
kernels' scratch buffers, at offsets that a greedy planner chooses so that buffers which are never
live together overlap. At its tail lies what persists: state, and the engine's own records.

The planner follows micro_allocation_info.cc and greedy_memory_planner.cc in
github.com/tensorflow/tflite-micro. docs/memory.md says how closely the results agree.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from modelfmt.limits import MAX_NESTING, WorkBudget
from modelfmt.model.graph import Value
from modelfmt.vendors.tflite import kernels
from modelfmt.vendors.tflite.kernels import POINTER, Request, aligned, size_of
from modelfmt.vendors.tflite.subgraph import Operator, Subgraph, variable_accesses
from modelfmt.wire import flatbuffer as fb

# The bytes of the engine's records on a 64-bit machine.
_INTERPRETER = 464 + 256  # what its allocators take, and a margin for alignment and other releases
_PER_SUBGRAPH, _PER_TENSOR, _PER_NODE, _PER_VARIABLE = 24, 24, 64, 48
_PER_INPUT_OR_OUTPUT, _PER_QUANTIZATION, _PER_ZERO_POINT = 72, 32, 4
# While it loads a model, it also keeps these records at the head.
_LOADING_PER_TENSOR, _LOADING_PER_BUFFER, _LOADING_PER_OPERAND = 32, 40, 256

_NEVER = -1  # The step of a buffer that no operator writes. All such buffers are live together.
_WORK_PER_ITEM = 256  # A chain of operators costs about 20 for each of its tensors and nodes.
_CLOSE = 1.25  # The most by which a figure may exceed the engine's, as a factor.
_NOTABLE_BYTES = 1 << 16  # Below this, a loose figure deserves no warning.

_GAVE_UP = (
    "the workspace is unknown, since too many tensors are live together to plan them, or the "
    "subgraphs call each other too deeply"
)
_IDLE_SUBGRAPHS = (
    "the workspace is the sum of all tensors in the subgraphs that the main one does not call, "
    "as TFLite Micro plans them; LiteRT reuses their memory, and may need far less"
)


class Arena(NamedTuple):
    """The parts of the arena in bytes, in the order of a report's `workspace`."""

    tensors: int
    """The head as it would be without scratch. The inputs and outputs are among its tensors."""
    state: int
    """Variable tensors, resource variables, and the samples that signal operators remember."""
    scratch: int
    """What the kernels' scratch buffers add to the head."""
    persistent: int
    """The engine's records of the tensors and nodes, and the kernels' tables."""


class _TooMuchWorkError(Exception):
    """The work budget ran out before a close figure was found."""


class _Buffer(NamedTuple):
    size: int
    first: int
    last: int
    offset: int | None
    """Where an offline plan puts it."""


class Planner:
    """Plans the models of one file. If its work budget runs out, an arena may be unknown."""

    def __init__(self, subgraphs: Sequence[Subgraph]) -> None:
        self._subgraphs = subgraphs
        count = sum(len(graph.values) + len(graph.nodes) for graph in subgraphs)
        self._budget = WorkBudget(count, per_byte=_WORK_PER_ITEM)
        self.loading_shortfall = 0
        """The most extra bytes that the engine needs to load any of the arenas planned so far."""
        self.warnings: set[str] = set()

    def plan(self, indices: Sequence[int], offsets: Mapping[Value, int]) -> Arena | None:
        """Return the arena for the subgraphs at `indices`, or None if it is unknown.

        The first of them is the entry. `offsets` has the tensors that an offline plan has placed.
        """
        try:
            return self._plan(indices, offsets)
        except kernels.UnknownSizeError:
            return None
        except _TooMuchWorkError:
            self.warnings.add(_GAVE_UP)
            return None

    def _plan(self, indices: Sequence[int], offsets: Mapping[Value, int]) -> Arena:
        graphs = [self._subgraphs[index] for index in sorted(indices)]
        entry = self._subgraphs[indices[0]]
        values = [value for graph in graphs for value in graph.values]
        requests = {node: kernels.request_of(node) for graph in graphs for node in graph.nodes}
        lifetimes = _Lifetimes(self._subgraphs, indices[0], self._budget)

        handles = {y for node in requests if node.op == "VAR_HANDLE" for y in node.outputs}
        resized = dict(pair for node in requests for pair in kernels.resized_outputs(node).items())
        state = sum(request.state for request in requests.values())
        planned = {}
        for value in values:
            if value.is_state and value not in offsets:
                state += aligned(size_of(value))
            elif not (value.is_constant or value in handles):
                size_in_file = size_of if lifetimes.is_used(value) else _unused_size
                if size := resized.get(value) or size_in_file(value):
                    place = offsets.get(value)
                    planned[value] = _Buffer(aligned(size), *lifetimes.of(value), place)
        tensors = list(planned.values())
        scratch = [
            _Buffer(aligned(size), *lifetimes.of(node), None)
            for node, request in requests.items()
            for size in request.scratch
        ]
        head = _lay_out(tensors + scratch, self._budget)
        without_scratch = min(_lay_out(tensors, self._budget), head) if scratch else head
        idle = (graph for graph in graphs if graph not in lifetimes.walked)
        idle_values = (v for graph in idle for v in graph.values if v in planned)
        if head > _NOTABLE_BYTES and sum(planned[v].size for v in idle_values) * _CLOSE > head:
            self.warnings.add(_IDLE_SUBGRAPHS)

        variables = _variable_sizes(graphs)
        state += sum(variables)
        persistent = _persistent_bytes(entry, graphs, requests) + _PER_VARIABLE * len(variables)
        loading = _loading_bytes(len(values) + len(scratch), len(tensors) + len(scratch), requests)
        excess, limit = max(loading - head, 0), _loading_limit(head + state + persistent)
        persistent += min(excess, limit)
        self.loading_shortfall = max(self.loading_shortfall, excess - limit)
        return Arena(without_scratch, state, head - without_scratch, aligned(persistent))


class _Lifetimes:
    """The first and the last step at which each tensor, and each node's scratch, is live.

    Each node takes a step, and the subgraphs that it calls take theirs within it. Calls that are
    recursive, or too many to follow, raise `_TooMuchWorkError`.
    """

    def __init__(self, subgraphs: Sequence[Subgraph], entry: int, budget: WorkBudget) -> None:
        self._subgraphs, self._budget = subgraphs, budget
        self._first: dict[Value | Operator | None, int] = {}
        self._last: dict[Value | Operator | None, int] = {}
        self._now = 0
        self.walked: set[Subgraph] = set()
        self._walk(entry, depth=0)

    def of(self, owner: Value | Operator) -> tuple[int, int]:
        return self._first.get(owner, _NEVER), self._last.get(owner, _NEVER)

    def is_used(self, value: Value) -> bool:
        return value in self._last

    def _walk(self, index: int, depth: int) -> None:
        """Mark one run of a subgraph."""
        graph = fb.item_at(self._subgraphs, index)
        if depth > MAX_NESTING or not self._budget.try_charge(graph.walk_cost()):
            raise _TooMuchWorkError
        self.walked.add(graph)
        self._write(graph.inputs)
        for node in graph.nodes:
            self._now += 1
            self._write((node, *node.outputs))
            for callee in node.callees:
                self._now += 1
                self._walk(callee, depth + 1)
            for owner in (node, *node.inputs, *node.outputs):
                self._last[owner] = self._now
        self._write(graph.outputs)

    def _write(self, owners: Iterable[Value | Operator | None]) -> None:
        for owner in owners:
            self._first.setdefault(owner, self._now)
            self._last[owner] = self._now


def _lay_out(buffers: Sequence[_Buffer], budget: WorkBudget) -> int:
    """Return the bytes that some buffers span, once each is at the lowest offset that is free.

    Buffers with an offline offset are placed first, and then the others from largest to smallest.
    Those of equal size are placed in reverse order. If the budget runs out, the remaining buffers
    are stacked on top. That gives an upper bound, which is used only if a lower bound is close.
    """
    order = sorted(buffers, key=lambda buffer: (buffer.offset is not None, buffer.size))[::-1]
    live_at: dict[int, list[tuple[int, int]]] = defaultdict(list)
    starting_at: dict[int, list[tuple[int, int]]] = defaultdict(list)
    top = 0
    for index, (size, first, last, offset) in enumerate(order):
        steps = range(first, last + 1)
        taken = live_at[first].copy()
        for step in steps[1:]:
            taken += starting_at.get(step, ())
        if not budget.try_charge(len(steps) + len(taken)):
            at_most = _stacked(order[index:], top)
            if at_most > _CLOSE * max(top, _peak(buffers)):
                raise _TooMuchWorkError
            return at_most
        if offset is None:
            offset = _lowest_gap(taken, size)
        place = offset, offset + size
        starting_at[first].append(place)
        for step in steps:
            live_at[step].append(place)
        top = max(top, offset + size)
    return top


def _lowest_gap(taken: Iterable[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in sorted(taken):
        if start - offset >= size:
            break
        if end > offset:
            offset = end
    return offset


def _stacked(buffers: Iterable[_Buffer], top: int) -> int:
    for size, _, _, offset in buffers:
        top = top + size if offset is None else max(top, offset + size)
    return top


def _peak(buffers: Iterable[_Buffer]) -> int:
    """Return the most bytes that are live at one step, apart from those of an offline plan."""
    changes: dict[int, int] = defaultdict(int)
    for size, first, last, offset in buffers:
        if offset is None:
            changes[first] += size
            changes[last + 1] -= size
    return max(accumulate(changes[step] for step in sorted(changes)), default=0)


def _unused_size(value: Value) -> int:
    """A tensor that nothing uses takes room too, but it need not have a known size."""
    try:
        return size_of(value)
    except kernels.UnknownSizeError:
        return 0


def _variable_sizes(graphs: Iterable[Subgraph]) -> list[int]:
    """Return the bytes of each resource variable, which are those of what is assigned to it."""
    sizes: dict[Hashable, int] = {}
    for variable, value, _ in variable_accesses(graphs):
        sizes[variable] = max(sizes.get(variable, 0), aligned(size_of(value)) if value else 0)
    return list(sizes.values())


def _persistent_bytes(
    entry: Subgraph, graphs: Iterable[Subgraph], requests: Mapping[Operator, Request]
) -> int:
    total = _INTERPRETER + sum(_PER_SUBGRAPH + _PER_TENSOR * len(each.values) for each in graphs)
    for node, request in requests.items():
        total += _PER_NODE + kernels.RECORD_BYTES.get(node.op, 0)
        total += request.persistent + POINTER * len(request.scratch)
    for value in (*entry.inputs, *entry.outputs):
        total += _PER_INPUT_OR_OUTPUT
        if scales := kernels.scale_count(value):
            total += _PER_QUANTIZATION + _PER_ZERO_POINT * scales
    return total


def _loading_bytes(tensors: int, buffers: int, requests: Mapping[Operator, Request]) -> int:
    """Return the most that the engine needs at the head, to prepare a node or to make its plan."""
    preparing = (
        _LOADING_PER_OPERAND * len({*node.inputs, *node.outputs}) + request.loading
        for node, request in requests.items()
    )
    return max([_LOADING_PER_TENSOR * tensors + _LOADING_PER_BUFFER * buffers, *preparing])


def _loading_limit(arena_bytes: int) -> int:
    """Return the most bytes that are added to an arena whose head is too small for loading.

    The limit keeps the estimate within 25% plus 2 KiB of what the engine reports after loading.
    Any further need is reported separately, as `Planner.loading_shortfall`.
    """
    return arena_bytes // 6 + 1536
