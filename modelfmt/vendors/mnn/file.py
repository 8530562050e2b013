"""An MNN file as a whole: what it says of itself, its one model, and that model's weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from modelfmt.errors import at_json_path, json_step
from modelfmt.model import dtypes
from modelfmt.model.contents import Program, Submodel, Weight
from modelfmt.model.memory import MemUsage, memory_with_basis, total_bytes
from modelfmt.model.model import Model
from modelfmt.model.names import unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, with_packed_stride
from modelfmt.vendors.mnn.graph import Graph, Operator, Value, read_graph
from modelfmt.vendors.mnn.quantization import tensor_quants, weight_quants
from modelfmt.vendors.mnn.schema import FRAMEWORKS, Attribute, ExtraInfo, Net, Subgraph
from modelfmt.vendors.mnn.weights import (
    OWN,
    is_stripped,
    is_unknown,
    parts_of,
    plugin_path,
    weights_of,
)
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.flatbuffer import FlatBuffer, RawTable

_NAMELESS_COST = 32  # of the FlatBuffer's allowance, for a tensor that is only counted


def read(bundle: Bundle) -> Program:
    source, buffer = bundle.entry, FlatBuffer(bundle.data)
    net = buffer.root()
    info = _info(buffer, net)
    graphs = _graphs(buffer, net)
    output_names = net.texts(Net.OUTPUT_NAMES)
    inputs, outputs = graphs[0].inputs(), graphs[0].outputs(output_names)
    io = list(dict.fromkeys(inputs + outputs))
    warnings = []
    if lost := set(output_names) - {value.name for value in outputs}:
        warnings.append(f"outputs that are no tensor's name are left out, such as {min(lost)!r}")
    default_file = f"{source.base_name}.weight"  # where the runtime looks for external data
    operators, file_sizes = _with_weights(buffer, graphs, default_file)
    if unknown := next(filter(is_unknown, operators), None):
        warnings.append(
            f"some operators, such as {unknown.name!r}, are newer than this reader; "
            "their weights are neither listed nor checked"
        )
        if bundle.find(default_file):
            file_sizes.setdefault(default_file, 0)
    if plugin := next(filter(None, map(plugin_path, operators)), None):
        warnings.append(
            f"its plugins load programs, such as {plugin!r}, that are neither checked nor packed, "
            "unless they are added with --attach"
        )
    is_complete = not (unknown or plugin or any(map(is_stripped, operators)))
    buffer.require(buffer.reached, -buffer.reached % 4)  # a FlatBuffer ends on a whole word
    _name_all(buffer, [value for graph in graphs for value in graph.values], io, operators)

    weights = [weight for op in operators for weight in op.weights.values()]
    quants = _quant_info(buffer, graphs, io, operators)
    if any(not (q.scale or q.scale_from or q.scheme or q.zero_point) for q in quants.values()):
        warnings.append("scales that are not finite, or do not fit their tensor, are left out")
    model = Model(
        info=info,
        inputs=map(_io_tensor, inputs),
        outputs=map(_io_tensor, outputs),
        quant_info=quants,
        mem_usage=_memory(source.size, graphs, io, weights, is_complete),
    )
    return Program([Submodel(model, weights)], file_sizes, warnings)


def _with_weights(
    buffer: FlatBuffer, graphs: Sequence[Graph], default_file: str
) -> tuple[list[Operator], dict[str, int]]:
    """All operators and their parts, given their weights; and the least size of each data file."""
    operators: list[Operator] = []
    file_sizes: dict[str, int] = {}
    for whole in (op for graph in graphs for op in graph.operators):
        for op in chain([whole], parts_of(whole)):
            buffer.charge(len(op.name) // 4)
            op.weights = weights_of(op, default_file, file_sizes)
            operators.append(op)
    return operators, file_sizes


def _info(buffer: FlatBuffer, net: RawTable) -> dict[str, Any]:
    extra = net.table(Net.EXTRA_INFO)
    return {
        "format": "mnn",
        "version": (extra.text(ExtraInfo.VERSION) or None) if extra else None,
        "source_framework": FRAMEWORKS.get(net.scalar(Net.FRAMEWORK, "B")),
        "biz_code": net.text(Net.BIZ_CODE) or None,
        "uuid": net.text(Net.UUID) or None,
        "metadata": (_metadata(buffer, extra) or None) if extra else None,
    }


def _metadata(buffer: FlatBuffer, extra: RawTable) -> dict[str, str]:
    extent = extra.extent(ExtraInfo.BUFFER)
    if extent is None or extent.size == 0:
        return {}
    attributes = FlatBuffer(buffer.data, extent).root().tables(ExtraInfo.ATTRIBUTES)
    pairs = ((entry.text(Attribute.KEY), entry.text(Attribute.TEXT)) for entry in attributes)
    return {key: text for key, text in pairs if key and text is not None}


def _graphs(buffer: FlatBuffer, net: RawTable) -> list[Graph]:
    """The main graph, then the bodies of its loops and branches."""
    names = net.texts(Net.TENSOR_NAMES)
    nameless = max(net.integer(Net.TENSOR_COUNT, "i") - len(names), 0)
    buffer.charge(nameless * _NAMELESS_COST)
    graphs = [
        read_graph(names + [""] * nameless, net.tables(Net.OPS), net.tables(Net.DESCRIPTIONS))
    ]
    for table in net.tables(Net.SUBGRAPHS):
        operators, descriptions = table.tables(Subgraph.OPS), table.tables(Subgraph.DESCRIPTIONS)
        graphs.append(read_graph(table.texts(Subgraph.TENSOR_NAMES), operators, descriptions))
    return graphs


def _name_all(
    buffer: FlatBuffer, values: Sequence[Value], io: Sequence[Value], operators: Sequence[Operator]
) -> None:
    """Give tensors and weights unique names. An operator's weight is `<operator>.<role>`."""
    index_of = {value: index for index, value in enumerate(values)}
    names = [value.name for value in values]
    places: list[tuple[Operator, str, int]] = []
    constants: set[Value] = set()
    for op in operators:
        result = op.outputs[0] if op.outputs else None
        for role in op.weights:
            if role == OWN and result and result not in constants:
                constants.add(result)
                places.append((op, role, index_of[result]))
            else:
                buffer.charge(len(op.name) // 4)
                places.append((op, role, len(names)))
                names.append(".".join(filter(None, (op.name, role))))
    names = unique_names(names, first=[index_of[value] for value in io])
    for value, name in zip(values, names, strict=False):
        value.name = name
    for op, role, index in places:
        weight = op.weights[role]
        op.weights[role] = weight._replace(tensor=replace(weight.tensor, name=names[index]))


def _quant_info(
    buffer: FlatBuffer, graphs: Sequence[Graph], io: Sequence[Value], operators: Sequence[Operator]
) -> Mapping[str, Quant]:
    # A quantized model takes and gives floats, though its description has scales for them too.
    floats = {value for value in io if not dtypes.is_integer(value.dtype)}
    quants: dict[str, Quant] = {}
    for graph in graphs:
        quants |= {v.name: quant for v, quant in tensor_quants(graph).items() if v not in floats}
    for op in operators:
        quants |= {weight.tensor.name: quant for weight, quant in weight_quants(op, buffer)}
    return quants


def _io_tensor(value: Value) -> Tensor:
    # Converters write NCHW or NHWC for any dense tensor, whatever its rank.
    is_image = value.shape is not None and len(value.shape) == 4
    is_dense = value.format in ("FMT_NCHW", "FMT_NHWC")
    format_ = value.format if value.format and (is_image or not is_dense) else "FMT_ND"
    with at_json_path(json_step(value.name)):
        tensor = Tensor(name=value.name, dtype=value.dtype, shape=value.shape, format=format_)
    return with_packed_stride(tensor) if value.format else tensor


def _memory(
    file_size: int,
    graphs: Sequence[Graph],
    io: Sequence[Value],
    weights: Sequence[Weight],
    is_complete: bool,
) -> MemUsage:
    main, *inner = graphs
    peaks = [main.workspace(without=io), *(graph.workspace() for graph in inner)]
    # Operators may share one array.
    distinct = {(w.file, w.size, w.tensor.name if w.offset is None else w.offset) for w in weights}
    inside = sum(size for file, size, _ in distinct if file is None)
    return memory_with_basis(
        kernel=(file_size - inside if inside <= file_size else None, "computed"),
        weights=(sum(size for _, size, _ in distinct) if is_complete else None, "computed"),
        inout=(total_bytes(value.size for value in io), "computed"),
        workspace=([total_bytes(peaks)], "estimated"),
    )
