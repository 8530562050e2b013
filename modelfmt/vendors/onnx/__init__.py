"""ONNX: a protobuf message that holds one graph, whose nodes may hold further graphs.

Large tensors may lie in data files beside it. A model that was compiled for an accelerator has
nodes that hold programs, in place of the parts that were compiled.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from typing import Any

from modelfmt.errors import ModelError, TruncatedFileError, at_json_path, json_step
from modelfmt.model.contents import Digest, ReadResult, Repairs, Submodel, Weight
from modelfmt.model.graph import make_names_unique
from modelfmt.model.memory import MemUsage, take_parts
from modelfmt.model.model import Model
from modelfmt.model.names import data_file_name, unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, with_packed_stride
from modelfmt.vendors.onnx import schema
from modelfmt.vendors.onnx.graph import (
    COMPILED_OPS,
    CONTEXT_OP,
    DEFAULT_DOMAIN,
    Graph,
    Parser,
    ProtoGraph,
    Value,
    as_dict,
)
from modelfmt.vendors.onnx.quantization import QuantSearch, may_be_quantized
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.protobuf import leading_fields
from modelfmt.wire.source import Bytes, Extent

_FIRST_IR_WITH_OPSETS = 3
_NEWEST_IR_VERSION = 63  # far beyond any that exists
_FIELDS_SEEN = 32
_NAME_BYTES_SEEN = 64
_LEADING_KEYS = {
    *(schema.Model.ir_version.key, schema.Model.model_version.key, schema.Model.domain.key),
    *(schema.Model.producer_name.key, schema.Model.producer_version.key),
    *(schema.Model.doc_string.key, schema.Model.graph.key, schema.Model.opset_import.key),
}


def read(bundle: Bundle) -> ReadResult:
    root, parser = _root(bundle), Parser()
    body, repairs = root.graph, parser.repairs
    main = ProtoGraph(body, parser)
    functions = [ProtoGraph(function, parser) for function in root.functions]
    submodel = describe(bundle, main, functions, _info(root, body), repairs)
    graphs = _with_nested([main, *functions]) + _training_graphs(root, parser)
    sizes, digests = _data_files(bundle, graphs, repairs)
    return ReadResult([submodel], sizes, repairs.warnings(), digests, data_files_cover_weights=True)


def describe(
    bundle: Bundle,
    main: Graph,
    functions: Sequence[Graph],
    info: Mapping[str, Any],
    repairs: Repairs,
) -> Submodel:
    """Return the model that has these graphs. The reader of `.ort` files uses this too."""
    graphs = _with_nested([main, *functions])
    values = [value for graph in graphs for value in graph.values]
    make_names_unique(values, first=main.io())

    programs = [node for graph in graphs for node in graph.nodes_of(COMPILED_OPS)]
    search = QuantSearch(bundle, main.all_graphs(), repairs)
    memory = _memory(main, bundle.entry.size, values, is_opaque=bool(programs))
    if _calls_a_function(main, functions):
        memory = take_parts(memory, MemUsage(), ["workspace"])
    model = Model(
        info=info,
        inputs=_io_tensors(main.inputs, search.quants),
        outputs=_io_tensors(main.outputs, search.quants),
        quant_info={value.name: quant for value, quant in search.quants.items()},
        mem_usage=memory,
    )
    if programs:
        from modelfmt.vendors.onnx import compiled  # few files need it

        model = compiled.with_programs(model, main, programs, repairs)

    @cache
    def described_graph() -> Graph:
        from modelfmt.vendors.onnx import operators  # few reports need it

        opsets = model.info.get("opsets", {})
        return operators.describe(main, functions, opsets, search.scale_of.values())

    return Submodel(model, _Weights(values), described_graph)


def read_outline(bundle: Bundle) -> ReadResult:
    """Describe only the inputs and outputs, and skip the nodes and constants that do not name them.

    Every node and constant is still checked, and every data file is found. If a skipped part could
    change the description, this falls back to `read`.
    """
    root = _root(bundle)
    body = root.graph
    parser = Parser(only={info.name for info in chain(body.input, body.output)})
    main = ProtoGraph(body, parser)
    graphs = _with_nested([main, *(ProtoGraph(function, parser) for function in root.functions)])
    graphs += _training_graphs(root, parser)
    if main.may_have(COMPILED_OPS) or not _is_self_contained(main):
        return read(bundle)
    model = Model(
        info=_info(root, body),
        inputs=_io_tensors(main.inputs, {}),
        outputs=_io_tensors(main.outputs, {}),
    )
    sizes, digests = _data_files(bundle, graphs, parser.repairs)
    return ReadResult([Submodel(model)], sizes, parser.repairs.warnings(), digests)


def _is_self_contained(main: ProtoGraph) -> bool:
    """Whether the inputs and outputs need no name, dtype or quantization from other tensors."""
    io = main.io()
    has_own_names = len({value.name for value in io if value.name}) == len(io)
    return has_own_names and all(value.dtype for value in io) and not may_be_quantized(main)


def _root(bundle: Bundle) -> schema.Model:
    root, file_size = schema.Model(bundle.data), bundle.entry.size
    # Protobuf has no end mark, so truncation between two fields shows only in what is missing.
    has_opsets = root.has(schema.Model.opset_import) or root.ir_version < _FIRST_IR_WITH_OPSETS
    if not (root.has(schema.Model.graph) and has_opsets):
        raise TruncatedFileError(file_size, file_size + 1, at_least=True)
    return root


def _with_nested(graphs: Iterable[Graph]) -> list[Graph]:
    return [graph for outermost in graphs for graph in outermost.all_graphs()]


def _training_graphs(root: schema.Model, parser: Parser) -> list[Graph]:
    """Inference does not load these, but their data files belong to the model."""
    protos = (
        proto for each in root.training_info for proto in (each.initialization, each.algorithm)
    )
    return _with_nested(ProtoGraph(proto, parser) for proto in protos)


class _Weights(Sequence[Weight]):
    """A model's weights. Most reports do not list them, so each is made only when it is taken."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._values = [value for value in values if value.is_weight]

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Weights(self._values[index])
        name, constant = self._values[index].name, self._values[index].constant
        tensor = Tensor(name=name, dtype=constant.dtype, shape=constant.shape)
        return Weight(tensor, constant.stored_size, constant.offset, constant.file)


def _info(root: schema.Model, body: schema.Graph) -> dict[str, Any]:
    info = {
        "name": body.name,
        "format": "onnx",
        "format_version": root.ir_version,
        "producer": root.producer_name,
        "version": root.producer_version,
        "description": root.doc_string or body.doc_string,
        "domain": root.domain,
        "model_version": root.model_version,
        "opsets": {opset.domain or DEFAULT_DOMAIN: opset.version for opset in root.opset_import},
        "metadata": as_dict(root.metadata_props),
    }
    return {key: value for key, value in info.items() if value}  # writers spell out empty fields


def _io_tensors(values: Sequence[Value], quants: Mapping[Value, Quant]) -> list[Tensor]:
    tensors = []
    for value, name in zip(values, unique_names([value.name for value in values]), strict=True):
        # A graph may list one tensor as many outputs. Only the first gets the long fields.
        fields: dict[str, Any] = {}
        if name == value.name:
            fields = {"dim_names": value.dim_names, "quant": quants.get(value)}
        with at_json_path(json_step(name)):
            tensor = Tensor(name=name, dtype=value.dtype, shape=value.shape, **fields)
        tensors.append(with_packed_stride(tensor))
    return tensors


def _memory(main: Graph, file_size: int, values: Iterable[Value], *, is_opaque: bool) -> MemUsage:
    if is_opaque:
        return main.mem_usage(kernel=None, weights=None, is_opaque=True)
    stored = loaded = 0
    external: dict[object, int] = {}  # tied weights may be one range of a data file
    for value in values:
        if value.is_weight and (constant := value.constant):
            size = value.size  # a runtime expands sparse tensors and varints
            if size is None:
                size = constant.stored_size
            if constant.file:
                external[constant.file, constant.offset, constant.stored_size] = size
            else:
                stored += constant.stored_size
                loaded += size
    return main.mem_usage(kernel=file_size - stored, weights=loaded + sum(external.values()))


def _calls_a_function(main: Graph, functions: Iterable[Graph]) -> bool:
    """Whether a node calls a local function, whose inner tensors have no stored shapes."""
    callees = {function.callee for function in functions}
    nodes = (node for graph in main.all_graphs() for node in graph.nodes)
    return bool(callees) and any((node.domain, node.op) in callees for node in nodes)


def _data_files(
    bundle: Bundle, graphs: Sequence[Graph], repairs: Repairs
) -> tuple[dict[str, int], list[Digest]]:
    """Return the least size of each file that the graphs refer to, and the digests they state."""
    sizes: dict[str, int] = {}
    digests: dict[str, list[Digest]] = defaultdict(list)

    def require(location: str, size: int) -> None:
        file = data_file_name(location)
        sizes[file] = max(sizes.get(file, 0), size)
        if "\\" in location:
            repairs.add("the path has backslashes, which are read as slashes", file)

    for value in (value for graph in graphs for value in graph.values):
        if (constant := value.constant) and (file := constant.file):
            stated, size = constant.external_data, constant.stored_size
            require(stated["location"], int(stated.get("offset") or 0) + size)
            if re.fullmatch("[0-9A-Fa-f]{40}", checksum := stated.get("checksum", "")):
                what, sha1 = f"weight {value.name!r} in {file!r}", bytes.fromhex(checksum)
                digests[file].append(Digest(what, "SHA-1", sha1, constant.offset or 0, size, file))
            elif checksum:
                repairs.add("the checksum is not a SHA-1, and is ignored", value.name)
    # A compiled program lies either in its node or in a file that the node names.
    contexts = (node for graph in graphs for node in graph.nodes_of([CONTEXT_OP]))
    apart = (n.text("ep_cache_context") for n in contexts if n.integer("embed_mode", 1) == 0)
    for location in dict.fromkeys(filter(None, apart)):
        require(location, 1)
        if weights := _openvino_weights(bundle, data_file_name(location)):
            require(weights, 0)
    return sizes, [each for file in digests for each in _file_digests(file, digests[file], repairs)]


def _openvino_weights(bundle: Bundle, program: str) -> str | None:
    """Return the name of the `.bin` that belongs to a program, if the program is an OpenVINO IR.

    Return None if that file is missing and the IR has no constants, since it then needs none.
    """
    if not program.endswith(".xml"):
        return None
    from modelfmt.vendors import openvino  # few files need it

    weights = program.removesuffix(".xml") + ".bin"
    with suppress(ModelError, OSError):  # An IR that cannot be read may have constants.
        if not bundle.find(weights):
            described = openvino.read_outline(Bundle(bundle.open(program)))
            return weights if described.data_files else None
    return weights


def _file_digests(file: str, stated: list[Digest], repairs: Repairs) -> list[Digest]:
    """onnx.proto defines a tensor's checksum as the SHA-1 of its whole data file."""
    if len({digest.value for digest in stated}) == 1:
        return [Digest(f"data file {file!r}", "SHA-1", stated[0].value, file=file)]
    repairs.add("its tensors state different checksums, so each is taken as the tensor's own", file)
    return stated


# Detection


def matches(bundle: Bundle) -> bool:
    """ONNX has no magic, and many files parse as protobuf, so this looks for further signs.

    A model starts with its IR version. It then has a graph that starts with a node, or a graph and
    an opset. A file that is truncated before those must at least name its producer.
    """
    head = bundle.head
    if len(head) < 2 or head[0] != schema.Model.ir_version.key:
        return False
    if not 1 <= head[1] <= _NEWEST_IR_VERSION:
        return False
    data = bundle.data
    fields: dict[int, Extent] = {}
    for key, value in islice(leading_fields(data, Extent(0, len(data))), _FIELDS_SEEN):
        if key not in _LEADING_KEYS:
            break
        fields.setdefault(key, value)
    graph, opset = fields.get(schema.Model.graph.key), fields.get(schema.Model.opset_import.key)
    if graph and (_starts_with_node(data, graph) or (opset and _is_opset(data, opset))):
        return True
    producer = fields.get(schema.Model.producer_name.key)
    if producer is None or producer.end > len(data):
        return False
    return any(value.end > len(data) for value in fields.values()) and _is_name(data, producer)


def _starts_with_node(data: Bytes, graph: Extent) -> bool:
    node = _first_value(data, graph, schema.Graph.node.key)
    tensor = node and _first_value(data, node, schema.Node.input.key, schema.Node.output.key)
    return bool(tensor and _is_name(data, tensor))


def _is_opset(data: Bytes, opset: Extent) -> bool:
    keys = [field.key for field in islice(leading_fields(data, opset), 3)]
    domain, version = schema.OperatorSetId.domain.key, schema.OperatorSetId.version.key
    return keys in ([version], [domain, version])


def _first_value(data: Bytes, message: Extent, *keys: int) -> Extent | None:
    """Return where the value of a message's first field lies, if it has one of these keys."""
    field = next(leading_fields(data, message), None)
    return field.value if field and field.key in keys else None


def _is_name(data: Bytes, extent: Extent) -> bool:
    seen = data[extent.offset : min(extent.end, extent.offset + _NAME_BYTES_SEEN, len(data))]
    name = str(seen, "utf-8", "replace")
    # The last character may be incomplete.
    return bool(name) and name.isprintable() and "\ufffd" not in (name[:-1] or name)
