"""Reads an ncnn model: a param file that lists its layers, and a `.bin` that holds their weights.

The param file does not name the `.bin`, which by custom has the same stem. It states no dtype for
any blob, and shapes only if a tool has added them as hints. `param` parses the file, `layers` knows
each type of layer, and `weights` walks the `.bin`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from modelfmt.model.contents import ReadResult, Submodel, Weight, blob_weight
from modelfmt.model.graph import Graph, Node, Value, count_elements
from modelfmt.model.model import Model
from modelfmt.model.names import unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import EMPTY
from modelfmt.vendors.ncnn import layers, param, weights
from modelfmt.vendors.ncnn.param import matches as matches
from modelfmt.vendors.ncnn.weights import Load
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Source
from modelfmt.wording import shorten


class _Contents(NamedTuple):
    """What a `.bin` holds, as far as that is known."""

    weights: Sequence[Weight] = ()
    size: int | None = None
    quants: Mapping[str, Quant] = EMPTY
    is_accounted_for: bool = False
    """Whether it is known to hold the arrays of the built-in layers, and nothing else."""
    warnings: Sequence[str] = ()


def read(bundle: Bundle) -> ReadResult:
    network = param.parse(bundle)
    graph = _graph(network)
    names = unique_names([layer.name for layer in network.layers])
    loads = [
        Load(name, layers.arrays_of(layer), layer.is_custom)
        for name, layer in zip(names, network.layers, strict=True)
    ]
    file, source = _find_bin(bundle)
    problems = []
    if source:
        contents = _read_bin(source, file, graph, loads)
    else:
        has_arrays = any(load.arrays for load in loads)
        has_custom = any(load.is_custom for load in loads)
        size = None if has_arrays or has_custom else 0
        contents = _Contents(size=size, is_accounted_for=not has_custom)
        if has_arrays:
            problems.append(f"its data file {file!r} is missing, so it is a graph without weights")
    memory = graph.mem_usage(kernel=bundle.entry.size, weights=contents.size, io_basis="estimated")
    model = Model(
        info={"format": "ncnn"},
        inputs=[Tensor(name=value.name, shape=value.shape) for value in graph.inputs],
        outputs=[Tensor(name=value.name, shape=value.shape) for value in graph.outputs],
        quant_info=contents.quants,
        mem_usage=memory,
    )
    describe = cache(partial(_describe, graph, network, loads, contents.is_accounted_for))
    return ReadResult(
        [Submodel(model, contents.weights, describe)],
        data_files={file: 0} if source else {},
        warnings=[*network.warnings, *contents.warnings],
        problems=problems,
    )


def _graph(network: param.Network) -> Graph:
    """Return the graph. Its blobs count as FLOAT32, which only the estimates of memory rely on."""
    names = unique_names(network.blob_names)
    indices = {index for layer in network.layers for index in (*layer.inputs, *layer.outputs)}
    values = {i: Value(names[i] if names else f"#{i}", "FLOAT32") for i in sorted(indices)}
    nodes = []
    inputs: list[Value] = []
    for layer in network.layers:
        outputs = [values[index] for index in layer.outputs]
        for value, shape in zip(outputs, layers.output_shapes(layer), strict=True):
            value.shape, value.is_constant = shape, layer.type == "MemoryData"
        if layer.type == "Input":
            inputs += outputs
        nodes.append(Node(layer.type, [values[index] for index in layer.inputs], outputs))
    consumed = {value for node in nodes for value in node.inputs}
    unconsumed = [value for value in values.values() if value not in consumed]
    return Graph([*values.values()], nodes, [*dict.fromkeys(inputs)], unconsumed)


def _find_bin(bundle: Bundle) -> tuple[str, Source | None]:
    """Return the name of the `.bin` for `m.param` or `m.param.bin`, and the file if it is there."""
    own_name = bundle.entry.base_name
    stem = re.sub(r"(?i)(\.param)?\.\w+$", "", own_name)
    names = [f"{stem}.bin"]
    if not own_name[len(stem) :].islower():
        names.append(f"{stem}.BIN")
    if own_name.lower() == names[0].lower():  # The param file itself has that name.
        names = [f"{stem}.weights.bin"]
    for name in names:
        if source := bundle.find(name):
            return name, source
    return names[0], None


def _read_bin(source: Source, file: str, graph: Graph, loads: Sequence[Load]) -> _Contents:
    by_layer = weights.walk(source, file, loads)
    if by_layer is None:
        reason = "it may belong to another model, or layers may have been cut off"
        if custom := next((load for load in loads if load.is_custom), None):
            reason = f"a custom layer, such as {shorten(custom.name, 60)!r}, may have its own"
        warning = f"{file!r} does not hold just the layers' weights, so it is one blob; {reason}"
        blob = blob_weight("weights", source.size, 0)._replace(file=file)
        return _Contents([blob], source.size, warnings=[warning])
    quants: dict[str, Quant] = {}
    io = graph.io()
    for node, load, by_role in zip(graph.nodes, loads, by_layer, strict=True):
        quants.update(_layer_quants(source, node, load, by_role, io))
    listed = [weight for by_role in by_layer for weight in by_role.values()]
    return _Contents(listed, sum(weight.size for weight in listed), quants, is_accounted_for=True)


def _layer_quants(
    source: Source, node: Node, load: Load, by_role: Mapping[str, Weight], io: Collection[Value]
) -> Iterator[tuple[str, Quant]]:
    """Yield the quantization of a layer's weights and blobs, by their names.

    The model's own inputs and outputs have none, since it takes and gives floats. Nor has a weight
    that is stored as floats, which ncnn quantizes as it loads them.
    """
    blobs = {layers.INPUT: node.inputs, layers.OUTPUT: node.outputs}
    for array in load.arrays:
        multipliers = by_role[array.role]
        if array.scales_of in blobs:
            blob = next(iter(blobs[array.scales_of]), None)
            if blob and blob not in io:
                yield blob.name, weights.quant_from(source, multipliers)
        elif array.scales_of and (tensor := by_role[array.scales_of].tensor).dtype == "INT8":
            shape = tensor.shape or ()
            yield tensor.name, weights.quant_from(source, multipliers, shape, array.axis)


def _describe(
    graph: Graph, network: param.Network, loads: Sequence[Load], knows_all_arrays: bool
) -> Graph:
    """Fill in the fields that only operator counts and layers need."""
    learned: list[Value] = []
    for node, layer, load in zip(graph.nodes, network.layers, loads, strict=True):
        node.name, node.is_custom = layer.name, layer.is_custom
        node.products = layers.products_of(layer, load.arrays, node)
        constants = [
            Value(load.weight_name(array), shape=array.shape, is_constant=True)
            for array in load.arrays
            if array.is_learned
        ]
        node.inputs = [*node.inputs, *constants]
        learned += constants
    graph.parameters = count_elements(learned) if knows_all_arrays else None
    return graph
