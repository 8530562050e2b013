"""A TFLite file as a whole: its buffers and metadata, and a model for each signature."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, TruncatedFileError
from modelfmt.limits import MAX_INT64
from modelfmt.model.contents import Program, Submodel, Weight
from modelfmt.model.memory import MemUsage, memory_with_basis, total_bytes
from modelfmt.model.model import DEFAULT_NAME, Model
from modelfmt.model.names import data_file_name, unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor
from modelfmt.vendors.tflite import accelerators, schema
from modelfmt.vendors.tflite.accelerators import DISPATCH, EDGE_TPU, ETHOS_U
from modelfmt.vendors.tflite.subgraph import ExternalBuffer, Subgraph, tensor_names
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.flatbuffer import FlatBuffer, RawTable, checked_index
from modelfmt.wire.source import Extent, Source

_NO_SIGNATURE = "<placeholder signature>"  # what LiteRT's compiler writes where there was none
_ZIP_START, _ZIP_END, _ZIP_END_WITHIN = b"PK\x03\x04", b"PK\x05\x06", 22 + 0xFFFF

_Aliases = Mapping[int, Sequence[str | None]]
"""By tensor index. A graph may give one tensor as several outputs, each under its own alias."""


class _Signature(NamedTuple):
    key: str | None
    subgraph: int
    input_aliases: _Aliases
    output_aliases: _Aliases


def read(bundle: Bundle) -> Program:
    return _File(bundle.entry).program()


class _File:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._flatbuffer = FlatBuffer(source.data())
        self._root = root = self._flatbuffer.root()
        self._buffers = [self._buffer(table) for table in root.tables(schema.Model.BUFFERS)]
        self._external = dict(self._external_buffers())
        self._metadata = dict(self._metadata_entries())
        codes = [
            code.text(schema.OperatorCode.CUSTOM_CODE)
            for code in root.tables(schema.Model.OPERATOR_CODES)
        ]
        self._graphs: list[Subgraph] = []
        tensor_count = 0
        for table in root.tables(schema.Model.SUBGRAPHS):
            self._graphs.append(Subgraph(table, self._buffers, self._external, codes, tensor_count))
            tensor_count += len(self._graphs[-1])
        for operator in (operator for graph in self._graphs for operator in graph.operators):
            source.require(*operator.large_options())
            if operator.custom_code == DISPATCH:
                accelerators.require_bytecode(source, operator)
        constants = {graph.data(i) for graph in self._graphs for i in range(len(graph))}
        self._constant_bytes = sum(extent.size for extent in constants if extent)

    def program(self) -> Program:
        signatures = [_signature(table) for table in self._root.tables(schema.Model.SIGNATURES)]
        signatures = signatures or [_Signature(None, 0, {}, {})]
        called = [self._called_from(signature.subgraph) for signature in signatures]
        # What no signature is seen to call may yet be called, in a way that we do not know.
        uncalled = sorted(set(range(len(self._graphs))).difference(*called))
        names = unique_names(
            [s.key or self._graphs[s.subgraph].stored_name() or DEFAULT_NAME for s in signatures]
        )
        submodels = [
            self._submodel(name, signature, [self._graphs[i] for i in indices + uncalled])
            for name, signature, indices in zip(names, signatures, called, strict=True)
        ]
        self._require_whole_archive()
        file_sizes: dict[str, int] = {}
        for graph in self._graphs:
            for file, extent, _ in filter(None, map(graph.external, range(len(graph)))):
                file_sizes[file] = max(file_sizes.get(file, 0), extent.end)
        warnings = [warning for graph in self._graphs for warning in graph.warnings]
        return Program(submodels, file_sizes, warnings)

    def _buffer(self, table: RawTable) -> Extent | None:
        extent, offset = table.extent(schema.Buffer.DATA), table.integer(schema.Buffer.OFFSET, "Q")
        if offset > 1:  # large models keep their buffers after the FlatBuffer
            extent = Extent(offset, table.integer(schema.Buffer.SIZE, "Q"))
            self._source.require(*extent)
        return extent if extent and extent.size else None

    def _external_buffers(self) -> Iterable[tuple[int, ExternalBuffer]]:
        """By their ids. Left out are those whose group names no file, and the id 0 of none."""
        groups, slots = self._root.tables(schema.Model.EXTERNAL_GROUPS), schema.ExternalBuffer
        for table in self._root.tables(schema.Model.EXTERNAL_BUFFERS):
            id_, group = table.integer(slots.ID, "I"), table.integer(slots.GROUP, "I")
            extent = Extent(table.integer(slots.OFFSET, "Q"), table.integer(slots.LENGTH, "Q"))
            if extent.end > MAX_INT64:
                raise DamagedFileError(f"it refers to external data up to {extent.end}")
            if id_ and group < len(groups) and (file := groups[group].text(slots.FILE)):
                is_packed = table.text(slots.PACKING) not in (None, "", "unpacked")
                yield id_, ExternalBuffer(data_file_name(file), extent, is_packed)

    def _metadata_entries(self) -> Iterable[tuple[str, Extent]]:
        for entry in self._root.tables(schema.Model.METADATA):
            index = checked_index(entry.integer(schema.Metadata.BUFFER, "I"), len(self._buffers))
            if extent := self._buffers[index]:
                yield entry.text(schema.Metadata.NAME) or "", extent

    def _called_from(self, entry: int) -> list[int]:
        """The subgraph, then all that it calls."""
        found, seen = [entry], {entry}
        for index in found:
            operators = self._graphs[checked_index(index, len(self._graphs))].operators
            self._flatbuffer.charge(8 * len(operators))
            for callee in (callee for operator in operators for callee in operator.callees):
                if callee not in seen:
                    seen.add(callee)
                    found.append(callee)
        return found

    def _submodel(self, name: str, signature: _Signature, graphs: Sequence[Subgraph]) -> Submodel:
        # Signatures may share subgraphs, so this work is not bounded by having read them once.
        self._flatbuffer.charge(sum(32 + 8 * graph.complexity() for graph in graphs))
        entry, *callees = graphs
        names = tensor_names(entry, callees)
        quants: dict[str, Quant] = {}
        weights: list[Weight] = []
        stored: dict[object, int] = {}
        for graph, own_names in zip(graphs, names, strict=True):
            quants |= graph.quant_info(own_names)
            ethos = accelerators.operators([graph], ETHOS_U)
            code = {accelerators.ethos_operands(op).command_stream for _, op in ethos}
            for index, weight in graph.weights(own_names):
                if index not in code:
                    weights.append(weight)
                    place = graph.external(index) or graph.data(index) or own_names[index]
                    stored.setdefault(place, weight.size)
        self._charge_repeats([names[0][i] for i in entry.inputs + entry.outputs], quants)
        inputs = _io_tensors(entry, entry.inputs, names[0], signature.input_aliases, quants)
        outputs = _io_tensors(entry, entry.outputs, names[0], signature.output_aliases, quants)
        is_dynamic = any(-1 in (tensor.shape or ()) for tensor in inputs + outputs)
        model = Model(
            name=name,
            info=self._info(graphs, weights),
            inputs=inputs,
            outputs=outputs,
            quant_info=quants,
            mem_usage=self._memory(graphs, sum(stored.values()), is_dynamic),
            entry=signature.key,
        )
        return Submodel(model, weights)

    def _charge_repeats(self, io: Sequence[str], quants: Mapping[str, Quant]) -> None:
        """An index of four bytes can stand for a long name, or for a long list of scales."""
        holders = [name for q in quants.values() for name in (q.scale_from, q.zero_point_from)]
        scales = (len(quants[name].scale or ()) for name in io if name in quants)
        self._flatbuffer.charge(sum(len(name or "") for name in (*io, *holders)) + 4 * sum(scales))

    def _info(self, graphs: Sequence[Subgraph], weights: Sequence[Weight]) -> dict[str, Any]:
        description = self._root.text(schema.Model.DESCRIPTION) or ""
        runtime = accelerators.c_string(self._source, self._metadata.get("min_runtime_version"))
        return {
            "format": "tflite",
            "format_version": self._root.scalar(schema.Model.VERSION, "I"),
            "description": description or None,
            "min_runtime_version": runtime,
            "external_weights": sum(1 for weight in weights if weight.file) or None,
            **accelerators.target_info(self._source, graphs, self._metadata, description),
        }

    def _memory(self, graphs: Sequence[Subgraph], weights: int, is_dynamic: bool) -> MemUsage:
        if accelerators.operators(graphs, ETHOS_U):
            plan = self._metadata.get("OfflineMemoryAllocation")
            self._flatbuffer.charge(plan.size if plan else 0)
            return accelerators.ethos_memory(self._source, graphs, plan, weights)
        entry, *callees = graphs
        peaks = [entry.workspace(without=entry.io), *(graph.workspace() for graph in callees)]
        # These programs hold their own weights and plan their own memory, and show neither.
        is_opaque = bool(accelerators.operators(graphs, EDGE_TPU, DISPATCH))
        return memory_with_basis(
            kernel=(self._source.size - self._constant_bytes, "computed"),
            weights=(None if is_opaque else weights, "computed"),
            inout=(entry.io_bytes(), "estimated" if is_dynamic else "computed"),
            workspace=(None if is_opaque else [total_bytes(peaks)], "estimated"),
        )

    def _require_whole_archive(self) -> None:
        """A ZIP of labels may follow the buffers. One that starts must also end."""
        size = self._source.size
        end = max([self._flatbuffer.reached, *(buffer.end for buffer in self._buffers if buffer)])
        if _ZIP_START in self._source.read(end, min(size - end, 256)):
            tail = min(size - end, _ZIP_END_WITHIN)
            if self._source.read(size - tail, tail).rfind(_ZIP_END, 0, tail - 18) < 0:
                raise TruncatedFileError(size, size + 1, at_least=True)


def _signature(table: RawTable) -> _Signature:
    def aliases(slot: int) -> _Aliases:
        found: dict[int, list[str | None]] = {}
        for entry in table.tables(slot):
            index = entry.integer(schema.Signature.TENSOR, "I")
            found.setdefault(index, []).append(entry.text(schema.Signature.ALIAS))
        return found

    key = table.text(schema.Signature.KEY)
    return _Signature(
        None if key == _NO_SIGNATURE else key,
        table.integer(schema.Signature.SUBGRAPH, "I"),
        aliases(schema.Signature.INPUTS),
        aliases(schema.Signature.OUTPUTS),
    )


def _io_tensors(
    graph: Subgraph,
    indices: Sequence[int],
    names: Sequence[str],
    aliases: _Aliases,
    quants: Mapping[str, Quant],
) -> list[Tensor]:
    unused = {index: iter(own) for index, own in aliases.items()}
    own_names = unique_names([names[index] for index in indices])
    tensors = []
    for index, name in zip(indices, own_names, strict=True):
        alias = next(unused[index], None) if index in unused else None
        alias = None if alias == name else alias
        tensors.append(graph.io_tensor(index, name, alias, quants.get(names[index])))
    return tensors
