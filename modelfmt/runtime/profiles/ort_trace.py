"""The parser for the JSON trace that onnxruntime writes with `SessionOptions.enable_profiling`.

The trace is an array of events in Chrome's trace format, each with its start `ts` and its duration
`dur` in microseconds. An event is recorded when it ends, so the nodes of a loop's body come before
the loop's own node, and all nodes come before their `model_run`. The events are written by
onnxruntime/core/framework/sequential_executor.cc, and were checked against release 1.32. WebGPU's
shaders follow all the runs, in the order in which they ran. They were checked against release 1.27.

A trace becomes one profile, which has the median time of each node over the runs after the first.
The nodes are those of the optimized graph, so `_locate` undoes the optimizers' renaming.
`modelfmt bench` reads its own traces with the same `Trace`.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import chain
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
_WEBGPU = "WEBGPU"
_OPENING = re.compile(r"\s*+\[\s*+(?=\{)")
_OWN_EVENT = re.compile(rf'"(?:session_initialization|{_RUN})"|{_NODE_SUFFIX}"')
_SEPARATOR = re.compile(r"\s*+,?\s*+")


def _parse(text: str) -> Log:
    if not _OPENING.match(text) or not _OWN_EVENT.search(text):
        return Log()
    trace = Trace(text)
    warnings = list(_warnings(trace))
    if trace.runs:
        return Log([_to_profile(trace)], warnings=warnings)
    if trace.unfinished:
        context = {"debug": True, "excludes": "the end of the run"}
        return Log([Profile(context=context, layers=trace.layers(warmup=0))], warnings=warnings)
    return Log(warnings=warnings)


def _to_profile(trace: Trace) -> Profile:
    warmup = min(1, len(trace.runs) - 1)  # The first run allocates memory and fills the caches.
    times = [run.duration for run in trace.runs[warmup:]]
    figures = {"mean": fmean(times), "min": min(times), "max": max(times), "median": median(times)}
    return Profile(
        total_us=figures["median"],
        context={"debug": True, "backend": "+".join(trace.devices or [CPU]).lower()},
        statistics={"loops": len(times), "warmup": warmup}
        | {f"{key}_us": to_number(time) for key, time in figures.items()},
        layers=trace.layers(warmup),
    )


def _warnings(trace: Trace) -> Iterator[str]:
    if trace.is_cut:
        yield "the trace is cut off"
    if not trace.runs and trace.unfinished:
        yield "no run is complete, so there is no total, and nodes may be missing"
    elif not trace.runs:
        yield "this session of onnxruntime never ran the model"
    elif trace.unfinished:
        yield "left out a run that has no end"
    if trace.failed_count:
        count = pluralize(trace.failed_count, "run")
        yield f"left out {count} in which not every node gave its output, as after a failure"
    if len(trace.runs) == 1:
        yield "it has one run, whose time includes warming up; run the session several times"
    first_nodes = {(run.nodes[0].name, run.nodes[0].shape) for run in trace.runs[1:] if run.nodes}
    if len(first_nodes) > len({name for name, _ in first_nodes}):
        yield "the runs had inputs of different shapes, and the medians mix them"
    if _WEBGPU in trace.devices and not trace.has_shader_times:
        yield "its nodes on WebGPU have no times, since it lacks shaders or its runs are not alike"
    if others := [device for device in trace.devices if device != _WEBGPU]:
        yield f"a node's time on {join_names(others)} may be only the time to launch it"


class Trace:
    """The runs in the text of a trace.

    Attributes:
        nodes: Every execution of a node, also in the body of a loop or a branch.
        devices: The targets of those nodes, other than the CPU.
        runs: The runs that succeeded, each with the nodes of the model's own graph.
        failed_count: The number of runs that ended but did not succeed.
        unfinished: The nodes that belong to no run that ended.
        is_cut: Whether the text ends before the trace does.
    """

    def __init__(self, text: str) -> None:
        events, self.is_cut = _read_events(text)
        self.nodes = [event for event in events if isinstance(event, _Node)]
        self.devices = sorted({node.target or CPU for node in self.nodes} - {CPU})
        self._shaders = [event for event in events if isinstance(event, _Shader)]
        ended, self.unfinished = _split_runs(events)
        self.runs = _successful_runs(ended)
        self.failed_count = len(ended) - len(self.runs)

    def layers(self, warmup: int) -> list[Layer]:
        """Return each node with its median time after the first `warmup` runs, in running order.

        A node that uses WebGPU only queues shaders, so it gets their time, or else none.
        """
        timed = [run.nodes for run in self.runs[warmup:]] if self.runs else [self.unfinished]
        executions: dict[_NodeKey, list[_Node]] = defaultdict(list)
        for node in chain.from_iterable(timed):
            executions[node.key].append(node)
        shader_times = self._shader_times(warmup) if self.has_shader_times else {}
        layers = []
        for nodes in executions.values():
            first, own_time = nodes[0], median(node.duration for node in nodes)
            layer = Layer(
                name=first.name,
                op=first.op,
                time_us=shader_times.get(first.key) if first.uses_webgpu else own_time,
                target=first.target,
                details={"shape": first.shape, "output_bytes": first.output_bytes},
            )
            layers.append(layer)
        return layers

    @property
    def has_shader_times(self) -> bool:
        """Whether the trace has shaders, and they can be shared out among its runs.

        A shader does not name its run, so all runs must be whole, with the same nodes and shapes.
        """
        if not self._shaders or self.is_cut or self.unfinished or self.failed_count:
            return False
        return len({frozenset((n.key, n.shape) for n in run.nodes) for run in self.runs}) == 1

    def _shader_times(self, warmup: int) -> dict[_NodeKey, float]:
        """Return each node's median GPU time in a run, unless another node has the same label."""
        run_count, timed_count = len(self.runs), len(self.runs[warmup:])
        calls: dict[tuple[str, str], list[float]] = defaultdict(list)
        for shader in self._shaders:
            calls[shader.label, shader.program].append(shader.duration)
        times: dict[str, list[float]] = defaultdict(lambda: [0.0] * timed_count)
        for (label, _), durations in calls.items():
            # This is 0 for a shader that only the first run needs, such as one that packs weights.
            per_run = len(durations) // run_count
            for index, duration in enumerate(durations[len(durations) - per_run * timed_count :]):
                times[label][index // per_run] += duration
        executions: dict[str, list[_Node]] = defaultdict(list)
        for node in self.nodes:
            if node.target == _WEBGPU:
                executions[_shader_label(node, times)].append(node)
        return {
            executions[label][-1].key: median(run_times)
            for label, run_times in times.items()
            if len(executions[label]) == run_count
        }


def _shader_label(node: _Node, known: Container[str]) -> str:
    """Return the label of a node's shaders, which is `name&op`.

    A node without a name is called `op_index` in its own events, but its label is just `&op`.
    Exporters also give nodes real names of that form, and only the `known` labels show which it is.
    """
    label = f"{node.name}&{node.op}"
    is_unnamed = node.name == f"{node.op}_{node.node_index}" and label not in known
    return f"&{node.op}" if is_unnamed else label


# Reading the events

_NodeKey = tuple[str, str]


class _Node(NamedTuple):
    """One execution of a node."""

    name: str
    node_index: str
    op: str
    target: str | None
    thread: str
    start: float
    duration: float
    shape: tuple[int, ...] | None
    output_bytes: int | None
    lacks_output: bool
    """Whether it gave no tensor. It either failed, or gives only sequences or maps."""
    uses_webgpu: bool
    """Whether it ran there, or a node in its bodies did."""

    @property
    def key(self) -> _NodeKey:
        return self.name, self.node_index


class _Span(NamedTuple):
    """An event that encloses nodes: a whole run (`_RUN`), or a pass through a graph (`_GRAPH`)."""

    name: str
    thread: str
    start: float
    duration: float


class _Shader(NamedTuple):
    """One call of a shader, timed by the GPU's clock. Its event is named `label&program`."""

    label: str
    program: str
    duration: float


_Event = _Node | _Span | _Shader


def _read_events(text: str) -> tuple[list[_Event], bool]:
    """Return the events that matter, and whether the trace is cut off.

    They are decoded one by one, since most of a large trace is figures that we do not keep.
    """
    position = text.index("{")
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
    name, category, thread = entry["name"], entry.get("cat"), str(entry.get("tid"))
    if name in (_RUN, _GRAPH):
        return _Span(name, thread, _time(entry["ts"]), _time(entry["dur"]))
    if category == "Api" and "&" in name:
        label, _, program = name.rpartition("&")
        return _Shader(label, f"{program} {entry['args'].get('cache_key')}", _time(entry["dur"]))
    if category != "Node" or not name.endswith(_NODE_SUFFIX):
        return None
    args = entry["args"]
    target = args.get("provider", "").removesuffix("ExecutionProvider").upper() or None
    outputs, size = args.get("output_type_shape"), args.get("output_size")
    return _Node(
        name=name.removesuffix(_NODE_SUFFIX),
        node_index=str(args.get("node_index")),
        op=str(args["op_name"]),
        target=target,
        thread=thread,
        start=_time(entry["ts"]),
        duration=_time(entry["dur"]),
        shape=_first_shape(outputs),
        output_bytes=None if size is None else integer("output_size", int(str(size)), 0),
        lacks_output=outputs == [],
        uses_webgpu=target == _WEBGPU,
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


# From events to runs


class _Run(NamedTuple):
    duration: float
    nodes: Sequence[_Node]


def _split_runs(events: Sequence[_Event]) -> tuple[list[_Run], list[_Node]]:
    """Return the runs that ended, and the nodes that belong to none.

    Several threads may run the session at once. A run has its own thread's nodes, and those of the
    workers that execute nodes in parallel mode. A node's time includes that of its bodies, so the
    nodes in those are dropped.
    """
    callers = {event.thread for event in events if isinstance(event, _Span) and event.name == _RUN}
    busy_workers: set[str] = set()
    pending: dict[str, list[_Node]] = defaultdict(list)
    last_graph_start: dict[str, float] = {}
    runs = []
    for event in events:
        if isinstance(event, _Node):
            node = event
            if last_graph_start.pop(node.thread, -1) >= node.start:
                bodies = _take_since(pending[node.thread], node.start)
                node = node._replace(uses_webgpu=any(n.uses_webgpu for n in (node, *bodies)))
            pending[node.thread].append(node)
            if node.thread not in callers:
                busy_workers.add(node.thread)
        elif isinstance(event, _Span) and event.name == _GRAPH:
            last_graph_start[event.thread] = event.start
        elif isinstance(event, _Span):
            nodes = _take_since(pending[event.thread], event.start)
            while busy_workers:
                nodes += pending.pop(busy_workers.pop())
            runs.append(_Run(event.duration, sorted(nodes, key=lambda node: node.start)))
    return runs, [node for nodes in pending.values() for node in nodes]


def _take_since(nodes: list[_Node], start: float) -> list[_Node]:
    """Remove and return the last nodes of a thread, which started at `start` or later."""
    count = len(nodes)
    while count and nodes[count - 1].start >= start:
        count -= 1
    taken = nodes[count:]
    del nodes[count:]
    return taken


def _successful_runs(runs: Sequence[_Run]) -> list[_Run]:
    """Return the runs that got furthest, since a trace does not say which ones failed.

    A failed run lacks the nodes after the one that failed, and usually that node's output too.
    """
    progress = [
        (len({node.key for node in run.nodes}), not any(n.lacks_output for n in run.nodes[-1:]))
        for run in runs
    ]
    furthest = max(progress, default=None)
    return [run for run, reached in zip(runs, progress, strict=True) if reached == furthest]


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
_UNNAMED = re.compile(r"(?P<op>\w+)_(?P<index>\d{1,9})")
_BLOCKED_SUFFIX = "_nchwc"  # A node that works on blocks of channels is named after its output.
_FUSED_INTO_CONV = {
    "Add", "Mul", "BatchNormalization", "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid",
    "Tanh", "Identity", "Dropout",
}  # fmt: skip
_MAX_FUSED_NODES = 8


def _locate(layers: Sequence[Layer], graph: GraphIndex) -> list[GraphLayer | None]:
    unnamed = _unnamed_nodes(layers, graph)
    return [unnamed.get(layer) or _source_node(layer, graph) for layer in layers]


def _unnamed_nodes(layers: Sequence[Layer], graph: GraphIndex) -> dict[Layer, GraphLayer]:
    """Find the nodes without names, which a trace calls by their operator and their index.

    onnxruntime counts an ONNX file's nodes in order, except for the constants. An ORT file's
    indices have gaps, so none is trusted unless each leads to an unnamed node that fits.
    """
    counted = [node for node in graph.layers if node.op != "Constant"]
    ops = {node.op for node in counted}  # Nodes of other operators are the optimizers' own.
    nodes = {}
    for layer in layers:
        match = _UNNAMED.fullmatch(layer.name or "")
        if not match or match["op"] != layer.op or layer.op not in ops:
            continue
        if layer.name in graph.by_name:
            continue
        index = int(match["index"])
        node = counted[index] if index < len(counted) else None
        if node is None or node.name not in node.outputs or not _fits(layer, node):
            return {}
        nodes[layer] = node
    return nodes


def _source_node(layer: Layer, graph: GraphIndex) -> GraphLayer | None:
    """Return the node of the model that a node of the optimized graph was made from."""
    name = layer.name or ""
    node = graph.by_name.get(name)
    is_blocked = node is None and name.endswith(_BLOCKED_SUFFIX)
    if is_blocked:
        node = _before_fused_nodes(graph.by_output.get(name.removesuffix(_BLOCKED_SUFFIX)), graph)
    elif node is None and (renamed := _RENAMED.fullmatch(name)):
        node = graph.by_name.get(renamed["name"])
    return node if node and _fits(layer, node, pads_channels=is_blocked) else None


def _fits(layer: Layer, node: GraphLayer, *, pads_channels: bool = False) -> bool:
    """Return whether the operators and the shapes agree, since another model may share names."""
    if node.op not in (layer.op, *_REPLACES.get(layer.op or "", ())):
        return False
    ran, declared = layer.details.get("shape"), node.shapes[0] if node.shapes else None
    is_reshaped = layer.op == "QLinearConv" or (node.op == "MatMul" and "Gemm" in str(layer.op))
    if not ran or not declared or is_reshaped:
        return True
    layouts = [declared]
    if len(declared) > 2:  # Some backends put the channels last.
        layouts.append([declared[0], *declared[2:], declared[1]])
    return any(_shapes_agree(ran, shape, pads_channels=pads_channels) for shape in layouts)


def _before_fused_nodes(node: GraphLayer | None, graph: GraphIndex) -> GraphLayer | None:
    """Go back from a fused node's last operator to its first. Return None if the path forks."""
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
