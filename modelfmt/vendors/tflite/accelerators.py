"""What a compiler for an NPU leaves in a TFLite file: a custom operator that holds its program."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError
from modelfmt.model.memory import MemUsage, memory_with_basis, total_bytes
from modelfmt.vendors.tflite.subgraph import Operator, Subgraph
from modelfmt.wire.flexbuffer import root_integers
from modelfmt.wire.source import Extent, Source

ETHOS_U, EDGE_TPU, DISPATCH = "ethos-u", "edgetpu-custom-op", "DISPATCH_OP"

_ETHOS_PRODUCTS = {0: "u55", 1: "u65", 2: "u85"}
# A command stream of the first kind opens with a tag and the NPU's configuration. One of the second
# has two lengths, then marked metadata: the configuration, and a 2 where IO has regions of its own.
_COP1, _CONFIGURATION_TAG = struct.Struct("<4sB3xI"), 1
_COP2, _SEPARATE_IO = struct.Struct("<4s24x4s8xI4xI"), 2
_STAMP_FIELD = 125  # LiteRtStamp is two C strings of this size: the chip's maker and its model


class EthosU(NamedTuple):
    """The tensors that a Vela operator takes before its inputs. Their names vary; places do not."""

    command_stream: int
    constants: int
    scratch: int
    fast_scratch: int


class _StreamHeader(NamedTuple):
    configuration: int | None = None
    has_separate_io: bool = False


def operators(graphs: Sequence[Subgraph], *codes: str) -> list[tuple[Subgraph, Operator]]:
    return [(graph, op) for graph in graphs for op in graph.operators if op.custom_code in codes]


def ethos_operands(operator: Operator) -> EthosU:
    if len(operator.operands) < len(EthosU._fields):
        raise DamagedFileError("an ethos-u operator lacks its command stream or scratch")
    return EthosU(*operator.operands[: len(EthosU._fields)])


def target_info(
    source: Source, graphs: Sequence[Subgraph], metadata: Mapping[str, Extent], description: str
) -> dict[str, Any]:
    if ethos := operators(graphs, ETHOS_U):
        version = re.match(r"Vela (\d[\w.]*)", description)
        return {
            "producer": "Vela",
            "version": c_string(source, metadata.get("vela_version")) or (version and version[1]),
            "target": _ethos_target(_stream_header(source, *ethos[0]).configuration),
        }
    if operators(graphs, EDGE_TPU):
        return {"target": "edgetpu"}
    stamp = metadata.get("LiteRtStamp")
    if operators(graphs, DISPATCH) and stamp and stamp.size >= 2 * _STAMP_FIELD:
        maker, chip = (
            c_string(source, Extent(stamp.offset + start, _STAMP_FIELD))
            for start in (0, _STAMP_FIELD)
        )
        return {"target": chip, "target_vendor": maker}
    return {}


def require_bytecode(source: Source, operator: Operator) -> None:
    """A dispatch operator's program lies after the FlatBuffer, where a download is cut first."""
    options = root_integers(operator.custom_options())
    source.require(options.get("bytecode_offset", 0), options.get("bytecode_size", 0))


def ethos_memory(
    source: Source, graphs: Sequence[Subgraph], plan: Extent | None, weights: int | None
) -> MemUsage:
    """Memory as Vela planned it. Unless they were set apart, all tensors live inside the arena."""
    ethos, offsets = operators(graphs, ETHOS_U), _planned_offsets(source, plan)
    streams, arenas = set(), {}
    scratch: dict[Subgraph, list[int]] = {graph: [] for graph in graphs}
    for graph, operator in ethos:
        operands = ethos_operands(operator)
        streams.add(graph.data(operands.command_stream))
        for index in (operands.scratch, operands.fast_scratch):
            place = graph.first_tensor + index
            offset = offsets[place] if place < len(offsets) else None
            arenas[offset, graph.size(index)] = graph.size(index)
            scratch[graph].append(index)
    inout: tuple[int | None, str] = (0, "declared")
    between: int | None = 0  # what passes from one operator to the next, outside the arena
    if _stream_header(source, *ethos[0]).has_separate_io:
        entry = graphs[0]
        inout = (entry.io_bytes(), "computed")
        scratch[entry] += entry.io
        between = total_bytes(graph.workspace(without=scratch[graph]) for graph in graphs)
    workspace = [size for size in (*arenas.values(), between) if size != 0]
    return memory_with_basis(
        kernel=(sum(stream.size for stream in streams if stream), "declared"),
        weights=(weights, "declared"),
        inout=inout,
        workspace=(workspace, "estimated" if between else "declared"),
    )


def c_string(source: Source, extent: Extent | None) -> str | None:
    if extent is None:
        return None
    data = source.read(extent.offset, min(extent.size, 256))
    return data.partition(b"\0")[0].decode(errors="backslashreplace") or None


def _stream_header(source: Source, graph: Subgraph, operator: Operator) -> _StreamHeader:
    offset, size = graph.data(ethos_operands(operator).command_stream) or (0, 0)
    head = source.read(offset, min(size, _COP2.size)).ljust(_COP2.size, b"\0")
    match _COP1.unpack_from(head), _COP2.unpack(head):
        case (b"COP1", tag, configuration), _ if tag == _CONFIGURATION_TAG:
            return _StreamHeader(configuration)
        case _, (b"COP2", b"VEUM", configuration, regions):
            return _StreamHeader(configuration, regions == _SEPARATE_IO)
    return _StreamHeader()


def _ethos_target(configuration: int | None) -> str:
    if configuration and (product := _ETHOS_PRODUCTS.get(configuration >> 28)):
        return f"ethos-{product}-{1 << (configuration & 15)}"
    return "ethos-u"


def _planned_offsets(source: Source, plan: Extent | None) -> Sequence[int]:
    """OfflineMemoryAllocation: three words of header, then an arena offset for every tensor."""
    if plan is None:
        return ()
    return struct.unpack_from(f"<{plan.size // 4}i", source.read(*plan))[3:]
