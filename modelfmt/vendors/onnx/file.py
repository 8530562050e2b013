"""An ONNX file as a whole: what it says of itself, its one model, and that model's weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from modelfmt.errors import TruncatedFileError, at_json_path, json_step
from modelfmt.model.contents import Digest, Program, Repairs, Submodel, Weight
from modelfmt.model.memory import MemUsage, memory_with_basis, total_bytes
from modelfmt.model.model import Model
from modelfmt.model.names import data_file_name, unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, dense_bytes, with_packed_stride
from modelfmt.vendors.onnx import schema
from modelfmt.vendors.onnx.constants import Constant, entries
from modelfmt.vendors.onnx.graph import Graph, Node, Value
from modelfmt.vendors.onnx.quantization import quantization
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.protobuf import Message

_FIRST_IR_WITH_OPSETS = 3


def read(bundle: Bundle) -> Program:
    source, root = bundle.entry, Message(bundle.data)
    _require_whole(root, source.size)
    body = root.message(schema.Model.GRAPH)
    repairs = Repairs()
    main = Graph.of(body, repairs)
    graphs = main.family()
    functions = [Graph.of_function(f, repairs) for f in root.messages(schema.Model.FUNCTIONS)]
    everything = graphs + [graph for function in functions for graph in function.family()]
    values = [value for graph in everything for value in graph.values]
    _make_names_unique(values, first={*main.inputs, *main.outputs})

    contexts = _contexts(everything)
    quants = quantization(bundle, graphs, repairs)
    weights = [
        Weight(Tensor(name=v.name, dtype=v.dtype, shape=v.shape), held.size, held.offset, held.file)
        for v in values
        if v.is_weight and (held := v.constant)
    ]
    model = Model(
        name=body.text(schema.Graph.NAME) or None,
        info=_info(root, body) | _target_info(contexts),
        inputs=_io_tensors(main.inputs, quants),
        outputs=_io_tensors(main.outputs, quants),
        quant_info={value.name: quant for value, quant in quants.items()},
        mem_usage=_memory(source.size, graphs, weights, is_opaque=bool(contexts)),
    )
    # Inference does not load the graphs for training, but the file is not whole without theirs.
    sizes, digests = _data_files([*everything, *_training_graphs(root, repairs)], repairs)
    return Program([Submodel(model, weights)], sizes, repairs.warnings(), digests)


def _require_whole(root: Message, size: int) -> None:
    """Protobuf has no end mark, so a cut between two fields shows only in what is missing."""
    needs_opsets = root.integer(schema.Model.IR_VERSION) >= _FIRST_IR_WITH_OPSETS
    if not root.has(schema.Model.GRAPH) or (needs_opsets and not root.has(schema.Model.OPSETS)):
        raise TruncatedFileError(size, size + 1, at_least=True)


def _make_names_unique(values: Sequence[Value], first: set[Value]) -> None:
    """The branches of an If, and functions, each have names of their own."""
    indices = [index for index, value in enumerate(values) if value in first]
    for value, name in zip(values, unique_names([v.name for v in values], indices), strict=True):
        value.name = name


def _info(root: Message, body: Message) -> dict[str, Any]:
    opsets = {
        opset.text(schema.Opset.DOMAIN) or "ai.onnx": opset.integer(schema.Opset.VERSION)
        for opset in root.messages(schema.Model.OPSETS)
    }
    info = {
        "format": "onnx",
        "format_version": root.integer(schema.Model.IR_VERSION),
        "producer": root.text(schema.Model.PRODUCER),
        "version": root.text(schema.Model.PRODUCER_VERSION),
        "description": root.text(schema.Model.DOC) or body.text(schema.Graph.DOC),
        "domain": root.text(schema.Model.DOMAIN),
        "model_version": root.integer(schema.Model.VERSION),
        "opsets": opsets,
        "metadata": entries(root, schema.Model.METADATA),
    }
    return {key: value for key, value in info.items() if value}  # writers spell out empty fields


def _target_info(contexts: Sequence[Node]) -> dict[str, str | None]:
    attributes = {
        "target": "hardware_architecture",
        "execution_provider": "source",
        "sdk_version": "ep_sdk_version",
    }
    return {key: contexts[0].text(name) or None for key, name in attributes.items() if contexts}


def _contexts(graphs: Iterable[Graph]) -> list[Node]:
    """A compiler for an NPU leaves such a node in place of the graph that it has compiled."""
    return [node for graph in graphs for node in graph.nodes if node.op == "EPContext"]


def _training_graphs(root: Message, repairs: Repairs) -> Iterator[Graph]:
    for training in root.messages(schema.Model.TRAINING):
        for field in schema.Training.GRAPHS:
            yield from Graph.of(training.message(field), repairs).family()


def _data_files(graphs: Sequence[Graph], repairs: Repairs) -> tuple[dict[str, int], list[Digest]]:
    """The least size of each file that the graphs refer to, and the digests stated for them."""
    sizes: dict[str, int] = {}
    checksums: dict[str, list[tuple[str, Constant, bytes]]] = defaultdict(list)

    def require(location: str, size: int) -> None:
        file = data_file_name(location)
        sizes[file] = max(sizes.get(file, 0), size)
        if "\\" in location:
            repairs.add("the path has backslashes, which are read as slashes", file)

    for value in (value for graph in graphs for value in graph.values):
        if (constant := value.constant) and constant.file and constant.external:
            location, offset, checksum = constant.external
            require(location, offset + constant.size)
            if re.fullmatch("[0-9A-Fa-f]{40}", checksum):
                checksums[constant.file].append((value.name, constant, bytes.fromhex(checksum)))
            elif checksum:
                repairs.add("the checksum is not a SHA-1, and is ignored", value.name)
    # A compiled program lies in its node, or in a file that the node names.
    for node in _contexts(graphs):
        if node.integer("embed_mode", 1) == 0 and (location := node.text("ep_cache_context")):
            require(location, 1)
            if location.endswith(".xml"):  # OpenVINO's IR, whose weights lie beside it
                require(location.removesuffix(".xml") + ".bin", 0)
    return sizes, [d for file, stated in checksums.items() for d in _digests(file, stated, repairs)]


def _digests(
    file: str, stated: Sequence[tuple[str, Constant, bytes]], repairs: Repairs
) -> list[Digest]:
    """onnx.proto defines a tensor's checksum as the SHA-1 of its whole data file."""
    values = {value for _, _, value in stated}
    if len(values) == 1:
        return [Digest(f"data file {file!r}", "SHA-1", values.pop(), file=file)]
    repairs.add("its tensors state different checksums, so each is taken as the tensor's own", file)
    return [
        Digest(f"weight {name!r} in {file!r}", "SHA-1", value, held.offset or 0, held.size, file)
        for name, held, value in stated
    ]


def _io_tensors(values: Sequence[Value], quants: Mapping[Value, Quant]) -> list[Tensor]:
    tensors = []
    # A graph may give one tensor as any number of outputs. Only the first has what can be long.
    for value, name in zip(values, unique_names([value.name for value in values]), strict=True):
        with at_json_path(json_step(name)):
            tensor = Tensor(
                name=name,
                dtype=value.dtype,
                shape=value.shape,
                dim_names=value.dim_names if name == value.name else None,
                quant=quants.get(value) if name == value.name else None,
            )
        tensors.append(with_packed_stride(tensor))
    return tensors


def _memory(
    file_size: int, graphs: Sequence[Graph], weights: Sequence[Weight], *, is_opaque: bool
) -> MemUsage:
    main, *inner = graphs
    io = {*main.inputs, *main.outputs}
    peaks = [main.workspace(without=io), *(graph.workspace() for graph in inner)]
    stored = sum(weight.size for weight in weights if not weight.file)
    # Tied weights may be one range of a data file.
    distinct = {(w.file, w.offset, w.size) if w.file else w.tensor.name: w for w in weights}
    loaded = total_bytes(map(_loaded_bytes, distinct.values()))
    return memory_with_basis(
        kernel=(None if is_opaque else file_size - stored, "computed"),
        weights=(None if is_opaque else loaded, "computed"),
        inout=(total_bytes(value.size for value in io), "computed"),
        workspace=(None if is_opaque else [total_bytes(peaks)], "estimated"),
    )


def _loaded_bytes(weight: Weight) -> int | None:
    """A runtime expands what is stored sparse, or as varints."""
    dense = dense_bytes(weight.tensor.dtype, weight.tensor.shape)
    return weight.size if dense is None else dense
