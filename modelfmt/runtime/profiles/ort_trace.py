"""The parser for the JSON trace that onnxruntime writes with `SessionOptions.enable_profiling`.

The trace is an array of events in Chrome's trace format, each with its start `ts` and its duration
`dur` in microseconds. An event is recorded when it ends, so the nodes of a loop's body come before
the loop's own node, and all nodes come before their `model_run`. The events are written by
onnxruntime/core/framework/sequential_executor.cc, and were checked against release 1.32.

A trace becomes one profile, which has the median time of each node over the runs after the first.
The nodes are those of the optimized graph, so `_locate` undoes the optimizers' renaming.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError
from modelfmt.limits import MAX_INT64
from modelfmt.model.computation import CPU, GraphLayer
from modelfmt.model.measurements import Layer, Profile
from modelfmt.model.values import integer, real
from modelfmt.runtime.profiles import Log, Parser
from modelfmt.runtime.profiles.joining import GraphIndex
from modelfmt.runtime.profiles.logtext import to_number
from modelfmt.wording import join_names, pluralize

_NODE_SUFFIX = "_kernel_time"
_RUN = "model_run"
_GRAPH = "SequentialExecutor::Execute"  # one pass through the model's graph, or through a body
_OPENING = re.compile(r"\s*+\[\s*+(?=\{)")
_OWN_EVENT = re.compile(rf'"(?:session_initialization|{_RUN})"|{_NODE_SUFFIX}"')
_SEPARATOR = re.compile(r"\s*+,?\s*+")


def _parse(text: str) -> Log:
    opening = _OPENING.match(text)
    if not opening or not _OWN_EVENT.search(text):
        return Log()
    events, is_cut = _read_events(text, opening.end())
    runs, unfinished = _split_runs(events)
    warnings = ["the trace is cut off"] if is_cut else []
    if not runs:
        if not unfinished:
            return Log(warnings=[*warnings, "this session of onnxruntime never ran the model"])
        context = {"debug": True, "excludes": "the end of the run"}
        warnings.append("no run is complete, so there is no total, and nodes may be missing")
        return Log([Profile(context=context, layers=_layers([unfinished]))], warnings=warnings)
    if unfinished:
        warnings.append("left out a run that has no end")
    usual = _usual_runs(runs)
    if odd_count := len(runs) - len(usual):
        count = pluralize(odd_count, "run")
        warnings.append(f"left out {count} with an unusual number of nodes, as after a failure")
    profile = _to_profile(usual)
    return Log([profile], warnings=[*warnings, *_warnings(profile, usual)])


# Reading the events


class _Event(NamedTuple):
    """What we keep of an event. Only a node has the fields from `op` on."""

    name: str
    thread: str
    start: float
    duration: float
    op: str | None = None
    node_index: str | None = None
    target: str | None = None
    shape: tuple[int, ...] | None = None


def _read_events(text: str, position: int) -> tuple[list[_Event], bool]:
    """Return the events that matter, and whether the trace is cut off.

    They are decoded one by one, since most of a large trace is figures that we do not keep.
    """
    decoder = json.JSONDecoder(strict=False)  # onnxruntime does not escape tabs in names.
    events = []
    while not text.startswith("]", position):
        try:
            entry, end = decoder.raw_decode(text, position)
            if event := _to_event(entry):
                events.append(event)
        except json.JSONDecodeError as error:
            if text.find('"cat"', error.pos) < 0:  # Every event has this key.
                return events, True
            raise DamagedFileError(f"not valid JSON: {error.msg} at line {error.lineno}") from error
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            line = 1 + text.count("\n", 0, position)
            raise DamagedFileError(f"the event at line {line} is not valid") from error
        position = next(_SEPARATOR.finditer(text, end)).end()
    if text[position + 1 :].strip():
        raise DamagedFileError("text follows the end of the trace; give each trace as its own file")
    return events, False


def _to_event(entry: Any) -> _Event | None:
    name = entry["name"]
    is_node = entry.get("cat") == "Node" and name.endswith(_NODE_SUFFIX)
    if not is_node and name not in (_RUN, _GRAPH):
        return None
    thread, start, duration = str(entry.get("tid")), _time(entry["ts"]), _time(entry["dur"])
    if not is_node:
        return _Event(name, thread, start, duration)
    args = entry["args"]
    return _Event(
        name.removesuffix(_NODE_SUFFIX),
        thread,
        start,
        duration,
        op=str(args["op_name"]),
        node_index=str(args.get("node_index")),
        target=args.get("provider", "").removesuffix("ExecutionProvider").upper() or None,
        shape=_first_shape(args.get("output_type_shape")),
    )


def _time(value: Any) -> float:
    time = real("time", value)
    if not 0 <= time <= MAX_INT64:
        raise ValueError("the time is out of range")
    return time


def _first_shape(outputs: Any) -> tuple[int, ...] | None:
    """Return the first shape in a list such as `[{"float": [1, 8, 28, 28]}]`."""
    if not outputs:
        return None
    (shape,) = outputs[0].values()
    return tuple(integer("shape", length, -1) for length in shape)


# From events to a profile


class _Run(NamedTuple):
    duration: float
    nodes: Sequence[_Event]


def _split_runs(events: Sequence[_Event]) -> tuple[list[_Run], list[_Event]]:
    """Return the complete runs, and the nodes that belong to none.

    Several threads may run the session at once. A run has its own thread's nodes, and those of the
    workers that execute nodes in parallel mode. A node's time includes that of its bodies, so the
    nodes in those are dropped.
    """
    callers = {event.thread for event in events if event.name == _RUN and event.op is None}
    busy_workers: set[str] = set()
    pending: dict[str, list[_Event]] = defaultdict(list)
    last_graph_start: dict[str, float] = {}
    runs = []
    for event in events:
        if event.op is not None:
            if last_graph_start.pop(event.thread, -1) >= event.start:
                _take_since(pending[event.thread], event.start)
            pending[event.thread].append(event)
            if event.thread not in callers:
                busy_workers.add(event.thread)
        elif event.name == _GRAPH:
            last_graph_start[event.thread] = event.start
        else:
            nodes = _take_since(pending[event.thread], event.start)
            while busy_workers:
                nodes += pending.pop(busy_workers.pop())
            runs.append(_Run(event.duration, sorted(nodes, key=lambda node: node.start)))
    return runs, [node for nodes in pending.values() for node in nodes]


def _take_since(nodes: list[_Event], start: float) -> list[_Event]:
    """Remove and return the last nodes of a thread, which started at `start` or later."""
    count = len(nodes)
    while count and nodes[count - 1].start >= start:
        count -= 1
    taken = nodes[count:]
    del nodes[count:]
    return taken


def _usual_runs(runs: Sequence[_Run]) -> list[_Run]:
    """Return the runs that have the most common number of nodes. A failed run has fewer."""
    counts = Counter(len(run.nodes) for run in runs)
    usual = max(counts, key=lambda count: (counts[count], count))
    return [run for run in runs if len(run.nodes) == usual]


def _to_profile(runs: Sequence[_Run]) -> Profile:
    timed = runs[1:] or runs  # The first run allocates memory and fills the caches.
    times = [run.duration for run in timed]
    figures = {"mean": fmean(times), "min": min(times), "max": max(times), "median": median(times)}
    return Profile(
        total_us=median(times),
        context={"debug": True},
        statistics={"loops": len(timed), "warmup": len(runs) - len(timed)}
        | {f"{key}_us": to_number(time) for key, time in figures.items()},
        layers=_layers([run.nodes for run in timed]),
    )


def _layers(runs: Sequence[Sequence[_Event]]) -> list[Layer]:
    """Return each node with its median time, in the order in which they first ran."""
    firsts: dict[tuple[str, str | None], _Event] = {}
    times: dict[tuple[str, str | None], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for number, nodes in enumerate(runs):
        for node in nodes:
            firsts.setdefault((node.name, node.node_index), node)
            times[node.name, node.node_index][number] += node.duration
    return [
        Layer(
            name=node.name,
            op=node.op,
            time_us=median(times[key].values()),
            target=node.target,
            details={"shape": node.shape},
        )
        for key, node in firsts.items()
    ]


def _warnings(profile: Profile, runs: Sequence[_Run]) -> Iterator[str]:
    if len(runs) == 1:
        yield "it has one run, whose time includes warming up; run the session several times"
    first_nodes = {(run.nodes[0].name, run.nodes[0].shape) for run in runs[1:] if run.nodes}
    if len(first_nodes) > len({name for name, _ in first_nodes}):
        yield "the runs had inputs of different shapes, and the medians mix them"
    if devices := sorted({layer.target or CPU for layer in profile.layers} - {CPU}):
        yield f"a node's time on {join_names(devices)} may be only the time to launch it"


# Finding the optimized graph's nodes in the model's own

# What the optimizers in onnxruntime/core/optimizer add to the name of a node that they replace.
_RENAMED = re.compile(
    r"(?:fused )?(?P<name>.+?)"
    r"(?:/(?:MatMulAdd|MatMulScale|MatmulTranspose|GemmTranspose)Fusion/?){0,4}"
    r"(?:_token_\d+){0,4}",
    re.S,
)
# Each operator that they make, and the operators that it may stand for.
_REPLACES = {
    "Gemm": ("MatMul",),
    "FusedConv": ("Conv",),
    "FusedGemm": ("Gemm", "MatMul"),
    "FusedMatMul": ("MatMul",),
    "QLinearConv": ("Conv",),
    "QLinearMatMul": ("MatMul",),
    "QGemm": ("Gemm",),
}
_BLOCKED_SUFFIX = "_nchwc"  # A node that works on blocks of channels is named after its output.
_FUSED_INTO_CONV = {
    "Add", "Mul", "BatchNormalization", "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid",
    "Tanh", "Identity", "Dropout",
}  # fmt: skip
_MAX_FUSED_NODES = 8


def _locate(layers: Sequence[Layer], graph: GraphIndex) -> list[GraphLayer | None]:
    return [_source_node(layer, graph) for layer in layers]


def _source_node(layer: Layer, graph: GraphIndex) -> GraphLayer | None:
    """Return the node of the model that a node of the optimized graph was made from."""
    name, shape = layer.name or "", layer.details.get("shape")
    node = graph.by_name.get(name)
    is_blocked = node is None and name.endswith(_BLOCKED_SUFFIX)
    if is_blocked:
        node = _before_fused_nodes(graph.by_output.get(name.removesuffix(_BLOCKED_SUFFIX)), graph)
    elif node is None and (renamed := _RENAMED.fullmatch(name)):
        node = graph.by_name.get(renamed["name"])
    if node is None or node.op not in (layer.op, *_REPLACES.get(layer.op or "", ())):
        return None
    # The names may fit and the model still be another, but these two change a node's shape.
    is_reshaped = layer.op == "QLinearConv" or (node.op == "MatMul" and "Gemm" in str(layer.op))
    if shape and not is_reshaped and node.shapes and node.shapes[0]:
        return node if _shapes_agree(shape, node.shapes[0], pads_channels=is_blocked) else None
    return node


def _before_fused_nodes(node: GraphLayer | None, graph: GraphIndex) -> GraphLayer | None:
    """Go back from a fused node's last operator to its first, as long as the way is clear."""
    for _ in range(_MAX_FUSED_NODES):
        if node is None or node.op not in _FUSED_INTO_CONV:
            return node
        producers = filter(None, map(graph.by_output.get, node.inputs))
        sources = [producer for producer in producers if producer.op != "Constant"]
        node = sources[0] if len(sources) == 1 else None
    return None


def _shapes_agree(ran: Any, declared: Sequence[int], *, pads_channels: bool) -> bool:
    if not isinstance(ran, Sequence) or len(ran) != len(declared):
        return False
    axes = (axis for axis in range(len(ran)) if not (pads_channels and axis == 1))
    return all(declared[axis] in (ran[axis], -1) for axis in axes)


PARSER = Parser(
    tool="onnxruntime",
    title="onnxruntime",
    expects="the JSON that onnxruntime writes with enable_profiling",
    parse=_parse,
    debug_option="enable_profiling",
    locate=_locate,
)
