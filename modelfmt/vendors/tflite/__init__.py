"""TFLite (LiteRT): a FlatBuffer of subgraphs, whose tensors refer to a shared list of buffers.

A *signature* names a subgraph that an application can call. Each signature is one model, together
with every subgraph that this one calls. A file without signatures is one model, which starts at
the first subgraph. A compiler for an NPU replaces what it can with a custom operator that holds its
program.
"""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from modelfmt.errors import DamagedFileError, TruncatedFileError, at_json_path
from modelfmt.limits import MAX_INT64, WorkBudget
from modelfmt.model.contents import ReadResult, Repairs, Submodel, Weight
from modelfmt.model.graph import Value
from modelfmt.model.memory import MemUsage, memory_with_basis, sum_or_none
from modelfmt.model.model import DEFAULT_NAME, Model
from modelfmt.model.names import data_file_name, unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, with_packed_stride
from modelfmt.vendors.tflite import schema, subgraph
from modelfmt.vendors.tflite.schema import Signature
from modelfmt.vendors.tflite.subgraph import ExternalData, Operator, Subgraph, TensorValue
from modelfmt.wire import flatbuffer as fb
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import Extent, Source

_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_END_SIZE, _LONGEST_ZIP_COMMENT = 22, 0xFFFF

# These are the custom operators of Arm's Vela, of Google's Edge TPU, and of LiteRT's own compiler.
_NPU_OPERATORS = _ETHOS_U, _EDGE_TPU, _DISPATCH = "ethos-u", "edgetpu-custom-op", "DISPATCH_OP"
_STAMP_FIELD = 125  # LiteRtStamp is two C strings of this size: the chip's maker and its model
_LONGEST_C_STRING = 256


def read(bundle: Bundle) -> ReadResult:
    return _Reader(bundle).read()


class _Reader:
    """Reads all subgraphs once, and then describes a model for each signature."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._source = bundle, bundle.entry
        self._flatbuffer = fb.FlatBuffer(bundle.data)
        self._root = root = self._flatbuffer.root(schema.Model)
        self._budget, self._repairs = WorkBudget(self._source.size), Repairs()
        buffers = [_buffer_extent(self._source, table) for table in root.buffers]
        external_data = dict(_external_data(root))
        self._metadata: dict[str, Extent] = {}
        for entry in root.metadata:
            if extent := fb.item_at(buffers, entry.buffer):
                self._metadata[entry.name or ""] = extent
        operator_types = [(c.name, c.version, bool(c.custom_code)) for c in root.operator_codes]
        self._shared = subgraph.SharedLists(buffers, external_data, operator_types)
        self._subgraphs = [subgraph.read_subgraph(each, self._shared) for each in root.subgraphs]
        for operator in (node for graph in self._subgraphs for node in graph.nodes):
            _require_options(self._source, operator)
        self._values = [value for graph in self._subgraphs for value in graph.values]
        self._constant_bytes = sum(data.size for data in {v.data for v in self._values} if data)

    def read(self) -> ReadResult:
        signatures = list(self._root.signatures)
        entries = [signature.subgraph for signature in signatures] or [0]
        called = list(map(self._called_from, entries))
        # A subgraph that no signature is seen to call may be called in a way that we do not know.
        uncalled = sorted(set(range(len(self._subgraphs))).difference(*called))
        keys = [signature.key for signature in signatures] or [None]
        tables = self._root.subgraphs
        names = [k or tables[e].name or DEFAULT_NAME for k, e in zip(keys, entries, strict=True)]
        submodels = [
            self._submodel(name, signature, indices + uncalled)
            for name, signature, indices in zip_longest(unique_names(names), signatures, called)
        ]
        self._require_whole_archive()
        data_files: dict[str, int] = {}
        for file, extent, _ in filter(None, (value.external for value in self._values)):
            data_files[file] = max(data_files.get(file, 0), extent.end)
        return ReadResult(submodels, data_files, self._repairs.warnings())

    def _called_from(self, entry: int) -> list[int]:
        """Return this subgraph's index, and then those of all that it calls, at any depth."""
        found, seen = [entry], {entry}
        for index in found:  # breadth first: the list grows as it is walked
            operators = fb.item_at(self._subgraphs, index).nodes
            self._budget.charge(8 * len(operators))
            for callee in (callee for operator in operators for callee in operator.callees):
                if callee not in seen:
                    seen.add(callee)
                    found.append(callee)
        return found

    def _submodel(self, name: str, signature: Signature | None, indices: Sequence[int]) -> Submodel:
        subgraphs = [self._subgraphs[index] for index in indices]
        for each in subgraphs:  # models may share a subgraph, so each model pays for its own walk
            self._budget.charge(each.walk_cost())
        graph = subgraph.link(subgraphs)
        quants: dict[str, Quant] = {}
        for each in subgraphs:
            quants |= subgraph.quants_of(each, self._repairs)
        weights, weight_bytes = self._weights(graph)
        self._charge_repeats([value.name for value in (*graph.inputs, *graph.outputs)], quants)
        inputs = _io_tensors(graph, graph.inputs, signature.inputs if signature else (), quants)
        outputs = _io_tensors(graph, graph.outputs, signature.outputs if signature else (), quants)
        is_dynamic = any(-1 in (tensor.shape or ()) for tensor in inputs + outputs)
        model = Model(
            name=name,
            info=self._info(graph, weights),
            inputs=inputs,
            outputs=outputs,
            quant_info=quants,
            mem_usage=self._memory(graph, weight_bytes, is_dynamic),
            entry=signature.key if signature else None,
        )
        return Submodel(model, weights, partial(_full_graph, self._bundle, self._shared, indices))

    def _weights(self, graph: Subgraph) -> tuple[list[Weight], int]:
        """Return a model's weights and their bytes, in which shared data is counted once."""
        commands = {_ethos_operands(op)[_COMMAND_STREAM] for op in _operators(graph, _ETHOS_U)}
        weights = []
        sizes: dict[object, int] = {}
        for value in (value for each in graph.all_graphs() for value in each.values):
            for weight in subgraph.weights_of(value, self._repairs):
                if value not in commands:
                    weights.append(weight)
                    sizes.setdefault(value.external or value.data or value.name, weight.size)
        return weights, sum(sizes.values())

    def _charge_repeats(self, io_names: Sequence[str], quants: Mapping[str, Quant]) -> None:
        """Charge the budget for the names and the scales that a model's description repeats.

        In the file, an index of four bytes stands for each of them, however long it is.
        """
        names = [name for q in quants.values() for name in (q.scale_from, q.zero_point_from)]
        scales = sum(len(quants[name].scale or ()) for name in io_names if name in quants)
        self._budget.charge(sum(len(name or "") for name in (*io_names, *names)) + 4 * scales)

    def _info(self, graph: Subgraph, weights: Sequence[Weight]) -> dict[str, Any]:
        description = self._root.description or ""
        info = {
            "format": "tflite",
            "format_version": self._root.version,
            "description": description or None,
            "min_runtime_version": self._c_string(self._metadata.get("min_runtime_version")),
            "external_weights": sum(1 for weight in weights if weight.file) or None,
        }
        stamp = self._metadata.get("LiteRtStamp")
        if ethos := _operators(graph, _ETHOS_U):
            stated = self._c_string(self._metadata.get("vela_version"))
            described = re.match(r"Vela (\d[\w.]*)", description)
            info["producer"] = "Vela"
            info["version"] = stated or (described[1] if described else None)
            info["target"], _ = _stream_header(self._source, ethos[0])
        elif _operators(graph, _EDGE_TPU):
            info["target"] = "edgetpu"
        elif _operators(graph, _DISPATCH) and stamp and stamp.size >= 2 * _STAMP_FIELD:
            info["target"] = self._c_string(Extent(stamp.offset + _STAMP_FIELD, _STAMP_FIELD))
            info["target_vendor"] = self._c_string(Extent(stamp.offset, _STAMP_FIELD))
        return info

    def _c_string(self, extent: Extent | None) -> str | None:
        if extent is None:
            return None
        data = self._source.read(extent.offset, min(extent.size, _LONGEST_C_STRING))
        return data.partition(b"\0")[0].decode(errors="backslashreplace") or None

    def _memory(self, graph: Subgraph, weight_bytes: int, is_dynamic: bool) -> MemUsage:
        if _operators(graph, _ETHOS_U):
            return _ethos_memory(self._source, graph, self._planned_offsets(), weight_bytes)
        # These programs hold their own weights and plan their own memory, and show neither.
        is_opaque = bool(_operators(graph, _EDGE_TPU, _DISPATCH))
        return graph.mem_usage(
            kernel=self._source.size - self._constant_bytes,
            weights=None if is_opaque else weight_bytes,
            is_opaque=is_opaque,
            io_basis="estimated" if is_dynamic else "computed",
        )

    def _planned_offsets(self) -> dict[Value, int]:
        """Return each tensor's offset in the arena. The plan lists them after three other words."""
        plan = self._metadata.get("OfflineMemoryAllocation", Extent(0, 0))
        words = struct.unpack_from(f"<{plan.size // 4}i", self._flatbuffer.read(plan))
        return dict(zip(self._values, words[3:], strict=False))

    def _require_whole_archive(self) -> None:
        """A ZIP of labels may follow the buffers. One that starts must also end."""
        size, buffers = self._source.size, filter(None, self._shared.buffers)
        end = max([self._flatbuffer.reached, *(buffer.end for buffer in buffers)])
        if _ZIP_START in self._source.read(end, min(size - end, 256)):
            tail_size = min(size - end, _ZIP_END_SIZE + _LONGEST_ZIP_COMMENT)
            tail = self._source.read(size - tail_size, tail_size)
            if tail.rfind(_ZIP_END, 0, tail_size - _ZIP_END_SIZE + len(_ZIP_END)) < 0:
                raise TruncatedFileError(size, size + 1, at_least=True)


def _buffer_extent(source: Source, table: schema.Buffer) -> Extent | None:
    extent = table.data.extent
    if table.offset > 1:  # large models keep their buffers after the FlatBuffer
        extent = Extent(table.offset, table.size)
        source.require(*extent)
    return extent if extent.size else None


def _external_data(root: schema.Model) -> Iterator[tuple[int, ExternalData]]:
    """Yield each external buffer with its id, unless that is 0 or its group names no file."""
    groups = root.external_groups
    for table in root.external_buffers:
        extent = Extent(table.offset, table.size)
        if extent.end > MAX_INT64:
            raise DamagedFileError(f"it refers to external data up to {extent.end}")
        if table.id and table.group < len(groups) and (file := groups[table.group].file):
            is_packed = table.packing not in (None, "", "unpacked")
            yield table.id, ExternalData(data_file_name(file), extent, is_packed)


def _io_tensors(
    graph: Subgraph,
    values: Sequence[TensorValue],
    aliases: Iterable[schema.Alias],
    quants: Mapping[str, Quant],
) -> list[Tensor]:
    """A graph may give one tensor as several outputs, each with its own name and alias."""
    unused_aliases: dict[Value | None, list[str | None]] = defaultdict(list)
    for entry in reversed(list(aliases)):
        owner = graph.values[entry.tensor] if entry.tensor < len(graph.values) else None
        unused_aliases[owner].append(entry.name)
    tensors = []
    for value, name in zip(values, unique_names([value.name for value in values]), strict=True):
        alias = unused_aliases[value].pop() if unused_aliases[value] else None
        alias = None if alias == name else alias
        shape, quant = value.table.shape_signature or value.shape, quants.get(value.name)
        with at_json_path(name):
            tensor = Tensor(name=name, dtype=value.dtype, shape=shape, alias=alias, quant=quant)
        tensors.append(with_packed_stride(tensor))
    return tensors


def _full_graph(bundle: Bundle, shared: subgraph.SharedLists, indices: Sequence[int]) -> Subgraph:
    """Return a model's graph with its targets and products.

    The graph is read again, so that an open file need not keep it and no two models share nodes.
    """
    tables = fb.FlatBuffer(bundle.data).root(schema.Model).subgraphs
    graph = subgraph.link([subgraph.read_subgraph(tables[index], shared) for index in indices])
    subgraph.set_dynamic_shapes(graph)
    is_compiled = bool(_operators(graph, *_NPU_OPERATORS))
    for node in (node for each in graph.all_graphs() for node in each.nodes):
        node.products = subgraph.products_of(node)
        if is_compiled:
            node.target = "NPU" if node.op in _NPU_OPERATORS else "CPU"
    return graph


# Programs for NPUs

_ETHOS_PRODUCTS = {0: "u55", 1: "u65", 2: "u85"}
# A COP1 command stream opens with a tag and the NPU's configuration. A COP2 stream has two lengths
# and then marked metadata: the configuration, and a 2 if inputs and outputs lie outside the arena.
_COP1, _CONFIGURATION_TAG = struct.Struct("<4sB3xI"), 1
_COP2, _SEPARATE_IO = struct.Struct("<4s24x4s8xI4xI"), 2
# An Ethos-U operator takes its command stream, its constants and two arenas before its inputs.
_COMMAND_STREAM, _SCRATCH = 0, slice(2, 4)
_FLEX_INT, _FLEX_UINT, _FLEX_MAP = 1, 2, 9


def _operators(graph: Subgraph, *names: str) -> list[Operator]:
    return [node for each in graph.all_graphs() for node in each.nodes if node.op in names]


def _ethos_operands(operator: Operator) -> list[TensorValue]:
    operands = [value for value in operator.inputs if isinstance(value, TensorValue)]
    if len(operands) < _SCRATCH.stop:
        raise DamagedFileError("an ethos-u operator lacks its command stream or scratch")
    return operands


def _stream_header(source: Source, operator: Operator) -> tuple[str, bool]:
    """Return the NPU's name, and whether the inputs and outputs lie outside the arena."""
    offset, size = _ethos_operands(operator)[_COMMAND_STREAM].data or (0, 0)
    head = source.read(offset, min(size, _COP2.size)).ljust(_COP2.size, b"\0")
    match _COP1.unpack_from(head), _COP2.unpack(head):
        case (b"COP1", tag, configuration), _ if tag == _CONFIGURATION_TAG:
            has_separate_io = False
        case _, (b"COP2", b"VEUM", configuration, regions):
            has_separate_io = regions == _SEPARATE_IO
        case _:
            configuration, has_separate_io = 0, False
    product = _ETHOS_PRODUCTS.get(configuration >> 28) if configuration else None
    macs_per_cycle = 1 << (configuration & 15)
    return f"ethos-{product}-{macs_per_cycle}" if product else "ethos-u", has_separate_io


def _ethos_memory(
    source: Source, graph: Subgraph, offsets: Mapping[Value, int], weight_bytes: int
) -> MemUsage:
    """Return the memory as Vela planned it. Unless IO is separate, all tensors lie in its arena."""
    operators = _operators(graph, _ETHOS_U)
    operands = list(map(_ethos_operands, operators))
    streams = {each[_COMMAND_STREAM].data for each in operands}
    scratch = [value for each in operands for value in each[_SCRATCH]]
    arenas = {(offsets.get(value), value.size): value.size for value in scratch}
    inout: tuple[int | None, str] = (0, "declared")
    between: int | None = 0  # what passes from one operator to the next, outside the arena
    _, has_separate_io = _stream_header(source, operators[0])
    if has_separate_io:
        inout = (graph.io_bytes(), "computed")
        counted = {*scratch, *graph.io()}
        peaks = (g.peak_bytes(without=counted.intersection(g.values)) for g in graph.all_graphs())
        between = sum_or_none(peaks)
    workspace = [size for size in (*arenas.values(), between) if size != 0]
    return memory_with_basis(
        kernel=(sum(stream.size for stream in streams if stream), "declared"),
        weights=(weight_bytes, "declared"),
        inout=inout,
        workspace=(workspace, "estimated" if between else "declared"),
    )


def _require_options(source: Source, operator: Operator) -> None:
    """Check that the file holds all of an operator's options, which may be a compiled program."""
    options = operator.table.custom_options
    source.require(operator.table.large_options_offset, operator.table.large_options_size)
    if operator.op == _DISPATCH:  # its program lies last, so truncation takes it first
        members = _flexbuffer_integers(options.read_bytes())
        source.require(members.get("bytecode_offset", 0), members.get("bytecode_size", 0))


def _flexbuffer_integers(data: bytes) -> dict[str, int]:
    """Return the integers in a map of FlexBuffers, the schemaless kind of FlatBuffers.

    The last bytes are the root's offset, type and width. A map's values are preceded by the offset
    of its keys, their width and their count, and are followed by a byte each for their types.
    """

    def number(position: int, width: int) -> int:
        if width not in (1, 2, 4, 8) or not 0 <= position <= len(data) - width:
            raise DamagedFileError("an operator's options point outside themselves")
        return int.from_bytes(data[position : position + width], "little")

    def follow(position: int, width: int) -> int:
        return position - number(position, width)

    if len(data) < 3 or data[-2] >> 2 != _FLEX_MAP:
        return {}
    values, width = follow(len(data) - 2 - data[-1], data[-1]), 1 << (data[-2] & 3)
    keys, key_width = follow(values - 3 * width, width), number(values - 2 * width, width)
    count = number(values - width, width)
    members = {}
    for index in range(count):
        if number(values + count * width + index, 1) >> 2 in (_FLEX_INT, _FLEX_UINT):
            start = follow(keys + index * key_width, key_width)
            key = data[start : start + _LONGEST_C_STRING].partition(b"\0")[0]
            members[key.decode(errors="backslashreplace")] = number(values + index * width, width)
    return members
