"""TFLite (LiteRT): a FlatBuffer of subgraphs, whose tensors refer to a shared list of buffers.

A *signature* names a subgraph that an application can call. Each signature is one model, together
with every subgraph that this one calls. A file without signatures is one model, which starts at
the first subgraph. A compiler for an NPU replaces what it can with a custom operator that holds its
program.

`subgraph` reads the tensors and operators, `accelerators` the compiled programs, and `metadata`
what the author says of the model. `arena` and `kernels` estimate the workspace.
"""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, TruncatedFileError, at_json_path
from modelfmt.limits import MAX_INT64, WorkBudget
from modelfmt.model.computation import CPU, NPU
from modelfmt.model.contents import ReadResult, Repairs, Submodel, Weight
from modelfmt.model.graph import Value
from modelfmt.model.memory import LOADING_BYTES, MemUsage, memory_with_basis
from modelfmt.model.model import DEFAULT_NAME, Model
from modelfmt.model.names import data_file_name, unique_names
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, with_packed_stride
from modelfmt.vendors.tflite import accelerators, kernels, metadata, schema, subgraph
from modelfmt.vendors.tflite.accelerators import EdgeTpuPackage
from modelfmt.vendors.tflite.arena import Arena, Planner
from modelfmt.vendors.tflite.schema import DISPATCH, EDGE_TPU, ETHOS_U, NPU_OPERATORS, Signature
from modelfmt.vendors.tflite.subgraph import (
    ExternalData,
    Operator,
    Subgraph,
    TensorValue,
    operators_named,
)
from modelfmt.wire import flatbuffer as fb
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.cursor import c_string
from modelfmt.wire.source import Bytes, Extent, Source

_ZIP_START = b"PK\x03\x04"
_VELA_DESCRIPTION = re.compile(r"Vela (?:(\d[\w.]*)|Optimised)")
_STAMP_FIELD = 125  # LiteRtStamp is two C strings of this size: the chip's maker and its model
_LONGEST_C_STRING = 256


def read(bundle: Bundle) -> ReadResult:
    return _Reader(bundle).read()


class _Build(NamedTuple):
    """What a file states about one step of its build: the conversion or the compilation."""

    info: dict[str, Any]
    options: dict[str, Any]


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
        # The models share one reader of it, so that its budget bounds what they repeat.
        extent = self._metadata.get(metadata.NAME)
        self._by_author = fb.FlatBuffer(bundle.data, extent) if extent else None
        operator_types = [(c.name, c.version, bool(c.custom_code)) for c in root.operator_codes]
        self._shared = subgraph.SharedLists(buffers, external_data, operator_types)
        self._subgraphs = [subgraph.read_subgraph(each, self._shared) for each in root.subgraphs]
        self._operators = [node for graph in self._subgraphs for node in graph.nodes]
        for operator in self._operators:
            _require_options(self._source, operator)
        self._values = [value for graph in self._subgraphs for value in graph.values]
        self._constant_bytes = sum(data.size for data in {v.data for v in self._values} if data)
        self._planner = Planner(self._subgraphs)
        self._packages: dict[Extent, EdgeTpuPackage | None] = {}
        described = _VELA_DESCRIPTION.match(root.description or "")
        self._vela_version = self._text("vela_version") or (described[1] if described else None)
        self._is_from_vela = bool(described or self._vela_version)
        has_program = any(operator.op in NPU_OPERATORS for operator in self._operators)
        self._is_compiled = has_program or self._is_from_vela

    def read(self) -> ReadResult:
        signatures = list(self._root.signatures)
        entries = [signature.subgraph for signature in signatures] or [0]
        called = list(map(self._called_from, entries))
        # An operator that we do not know may call the remaining subgraphs, so each model gets them.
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
        warnings = [*self._repairs.warnings(), *sorted(self._planner.warnings)]
        if shortfall := self._loading_shortfall():
            warnings.append(
                f"TFLite Micro needs up to {shortfall} bytes more than the workspace while it "
                "loads this file, whose tensors are small"
            )
        return ReadResult(submodels, data_files, warnings)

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
        if self._is_from_vela and not operators_named(graph, ETHOS_U):
            self._repairs.add("Vela left every operator on the CPU, so the NPU is not used", name)
        conversion, compilation = self._conversion, self._compilation(graph)
        self._budget.charge(len(repr((conversion, compilation))))  # each model repeats them
        memory = self._memory(graph, indices, weight_bytes, is_dynamic)
        stated = metadata.describe(self._by_author, indices[0], inputs, outputs, self._repairs)
        model = Model(
            name=name,
            info=self._info(weights) | conversion.info | compilation.info | stated.info,
            build_options=conversion.options | compilation.options or None,
            inputs=inputs,
            outputs=outputs,
            quant_info=quants,
            mem_usage=memory,
            preprocess=stated.preprocess,
            entry=signature.key if signature else None,
        )
        full_graph = partial(_full_graph, self._bundle, self._shared, indices, self._is_compiled)
        return Submodel(model, weights, full_graph)

    def _weights(self, graph: Subgraph) -> tuple[list[Weight], int]:
        """Return a model's weights and their bytes, in which shared data is counted once."""
        commands = set(map(accelerators.command_stream, operators_named(graph, ETHOS_U)))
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

    # How the file was built

    def _info(self, weights: Sequence[Weight]) -> dict[str, Any]:
        return {
            "format": "tflite",
            "format_version": self._root.version,
            "description": self._root.description or None,
            "min_runtime_version": self._text("min_runtime_version"),
            "reduced_precision_support": self._text("reduced_precision_support"),
            "external_weights": sum(1 for weight in weights if weight.file) or None,
            LOADING_BYTES: self._loading_shortfall(),
        }

    @cached_property
    def _conversion(self) -> _Build:
        if extent := self._metadata.get("CONVERSION_METADATA"):
            try:
                return _read_conversion(self._bundle.data, extent)
            except DamagedFileError:  # no runtime reads it, so the model is still sound
                self._repairs.add(metadata.UNREADABLE, "CONVERSION_METADATA")
        return _Build({}, {})

    def _compilation(self, graph: Subgraph) -> _Build:
        info: dict[str, Any] = {}
        options: dict[str, Any] = {}
        ethos, stamp = operators_named(graph, ETHOS_U), self._metadata.get("LiteRtStamp")
        if ethos or self._is_from_vela:
            info = {"producer": "Vela", "version": self._vela_version}
        if ethos:
            stated = accelerators.vela_options(self._source, ethos[0])
            info["target"] = stated.accelerator_config if stated else ETHOS_U
            options = stated._asdict() if stated else {}
        elif packages := self._edge_tpu_packages(graph):
            info["target"] = "edgetpu"
            if package := packages[0]:
                info["producer"] = "Edge TPU Compiler"
                info["version"] = package.compiler_version
                info["edgetpu_chip"] = package.chip
                info["edgetpu_caches_parameters"] = package.caches_parameters
                options["min_runtime_version"] = package.min_runtime_version
        elif operators_named(graph, DISPATCH) and stamp and stamp.size >= 2 * _STAMP_FIELD:
            info["target"] = self._c_string(Extent(stamp.offset + _STAMP_FIELD, _STAMP_FIELD))
            info["target_vendor"] = self._c_string(Extent(stamp.offset, _STAMP_FIELD))
        return _Build(info, options)

    def _edge_tpu_packages(self, graph: Subgraph) -> list[EdgeTpuPackage | None]:
        """Return each distinct program of a model's Edge TPU operators."""
        nodes = operators_named(graph, EDGE_TPU)
        extents = dict.fromkeys(node.table.custom_options_extent() for node in nodes)
        for extent in extents.keys() - self._packages.keys():
            self._packages[extent] = accelerators.edge_tpu_package(self._flatbuffer, extent)
        return [self._packages[extent] for extent in extents]

    def _text(self, metadata_name: str) -> str | None:
        return self._c_string(self._metadata.get(metadata_name))

    def _c_string(self, extent: Extent | None) -> str | None:
        if extent is None:
            return None
        data = self._source.read(extent.offset, min(extent.size, _LONGEST_C_STRING))
        return c_string(data) or None

    # Memory

    def _memory(
        self, graph: Subgraph, indices: Sequence[int], weight_bytes: int, is_dynamic: bool
    ) -> MemUsage:
        if operators_named(graph, ETHOS_U):
            plan = partial(self._planner.plan, indices)
            return accelerators.ethos_memory(self._source, graph, weight_bytes, self._offsets, plan)
        packages = self._edge_tpu_packages(graph)
        # A program that we cannot see into holds its own weights and plans its own memory.
        is_opaque = None in packages or bool(operators_named(graph, DISPATCH))
        parameter_bytes = sum(package.parameter_bytes for package in packages if package)
        kernel = self._source.size - self._constant_bytes - parameter_bytes
        weights = None if is_opaque else weight_bytes + parameter_bytes
        workspace = (None, "unknown") if is_opaque else self._workspace(graph, indices, packages)
        return memory_with_basis(
            kernel=(kernel if kernel >= 0 else None, "computed"),  # weights may overlap
            weights=(weights, "declared" if packages else "computed"),
            inout=(graph.io_bytes(), "estimated" if is_dynamic else "computed"),
            workspace=workspace,
        )

    def _workspace(
        self, graph: Subgraph, indices: Sequence[int], packages: Sequence[EdgeTpuPackage | None]
    ) -> tuple[Sequence[int] | None, str]:
        """Return the Edge TPU's scratch if there is one, then the CPU's arena, and their basis."""
        scratch = [package.scratch_bytes for package in packages if package]
        declared = [sum(scratch)] if scratch else []
        if declared and sum(len(each.nodes) for each in graph.all_graphs()) == 1:
            return declared, "declared"
        arena = self._arena(indices)
        return None if arena is None else [*declared, *arena], "estimated"

    def _arena(self, indices: Sequence[int]) -> Arena | None:
        """Return the arena of the model that has these subgraphs.

        TFLite Micro plans the whole file, whichever signature is wanted. A file with a builtin
        operator that it lacks is for LiteRT, which allocates each signature's tensors separately.
        """
        if "COMPRESSION_METADATA" in self._metadata:  # kernels unpack such weights into scratch
            return None
        if self._is_for_micro:
            return self._whole_arena
        return self._planner.plan(indices, self._offsets)

    def _loading_shortfall(self) -> int | None:
        """Return the extra bytes that TFLite Micro needs to load the models planned so far."""
        return (self._planner.loading_shortfall or None) if self._is_for_micro else None

    @cached_property
    def _is_for_micro(self) -> bool:
        return all(node.is_custom or node.op in kernels.RECORD_BYTES for node in self._operators)

    @cached_property
    def _whole_arena(self) -> Arena | None:
        return self._planner.plan(range(len(self._subgraphs)), self._offsets)

    @cached_property
    def _offsets(self) -> dict[Value, int]:
        """The tensors' offsets in an offline plan, which follow a header of three words."""
        plan = self._metadata.get("OfflineMemoryAllocation", Extent(0, 0))
        words = struct.unpack_from(f"<{plan.size // 4}i", self._flatbuffer.read(plan))
        pairs = zip(self._values, words[3:], strict=False)
        return {value: offset for value, offset in pairs if offset >= 0}

    def _require_whole_archive(self) -> None:
        """A ZIP of labels may follow the buffers. If it has no end, the file is truncated."""
        size, buffers = self._source.size, filter(None, self._shared.buffers)
        end = max([self._flatbuffer.reached, *(buffer.end for buffer in buffers)])
        if _ZIP_START in self._source.read(end, min(size - end, 256)):
            from modelfmt.wire.archive import END_MAGIC, END_SIZE, read_tail  # few files need it

            tail = read_tail(self._source, end)
            if not 0 <= tail.find(END_MAGIC) <= len(tail) - END_SIZE:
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


def _read_conversion(data: Bytes, extent: Extent) -> _Build:
    root, build = fb.FlatBuffer(data, extent).root(schema.ConversionMetadata), _Build({}, {})
    if environment := root.environment:
        model_type, model_hash = environment.model_type, environment.model_hash
        build.info.update(
            tensorflow_version=environment.tensorflow_version or None,
            converter_api_version=environment.api_version or None,
            source_model_type=schema.MODEL_TYPES.get(model_type, model_type or None),
            source_model_hash=f"{model_hash:016x}" if model_hash else None,
        )
    if options := root.options:
        modes = [schema.OPTIMIZATION_MODES.get(mode, mode) for mode in options.optimization_modes]
        build.options.update(
            model_optimization_modes=modes,
            allow_custom_ops=options.allow_custom_ops,
            enable_select_tf_ops=options.enable_select_tf_ops,
            force_select_tf_ops=options.force_select_tf_ops,
        )
        if blocks := [list(block.values) for block in options.sparsity_block_sizes]:
            build.options["sparsity_block_sizes"] = blocks
    return build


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


def _full_graph(
    bundle: Bundle, shared: subgraph.SharedLists, indices: Sequence[int], is_compiled: bool
) -> Subgraph:
    """Return a model's graph with its targets, products and parameters.

    The graph is read again, so that an open file need not keep it and no two models share nodes.
    """
    tables = fb.FlatBuffer(bundle.data).root(schema.Model).subgraphs
    graph = subgraph.link([subgraph.read_subgraph(tables[index], shared) for index in indices])
    graph.parameters = subgraph.count_parameters(graph)
    subgraph.set_dynamic_shapes(graph, bundle.data)
    for node in (node for each in graph.all_graphs() for node in each.nodes):
        node.products = subgraph.products_of(node)
        if is_compiled:
            node.target = NPU if node.op in NPU_OPERATORS else CPU
    # The other tensors lie within Vela's arenas, which must not count as live memory too.
    areas = set(accelerators.scratch_areas(graph))
    graph.values = [value for value in graph.values if value not in areas]
    return graph


def _require_options(source: Source, operator: Operator) -> None:
    """Check that the file holds all of an operator's options, which may be a compiled program."""
    options = operator.table.custom_options
    source.require(operator.table.large_options_offset, operator.table.large_options_size)
    if operator.op == DISPATCH:  # its program lies last, so truncation takes it first
        members = schema.read_flex_map(options.read_bytes()).integers
        source.require(members.get("bytecode_offset", 0), members.get("bytecode_size", 0))
