"""The payload of `pack`'s inputs, on its way into the new container."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from modelfmt.container.weight_index import NONE, Place, WeightList
from modelfmt.container.writer import ContainerWriter, NewFile, Piece, WrittenFile
from modelfmt.errors import about, naming
from modelfmt.loading.meter import Meter
from modelfmt.loading.store import Store, WeightTable
from modelfmt.packing.parts import OpenPart


def bytes_to_copy(opened: Sequence[OpenPart]) -> int:
    total = 0
    for part in opened:
        total += sum(file.size or 0 for file in part.files)
        for table in part.weight_tables.values():
            total += sum(w.size for w in map(table.facts, range(len(table))) if w.file is None)
    return total


def plan_cuts(opened: Sequence[OpenPart], *, everywhere: bool) -> dict[str, list[Piece]]:
    """Where to cut each file. Parts that share one may each know of different weights in it."""
    cuts: dict[str, list[Piece]] = {
        part.packed_name(file.name): []
        for part in opened
        for file in part.files
        if everywhere or file.format == "safetensors"
    }
    for part in opened:
        for table in part.weight_tables.values():
            for kind, size, file, offset in map(table.facts, range(len(table))):
                if offset is not None and file and (name := part.packed_name(file)) in cuts:
                    cuts[name].append(Piece(offset, size, kind.dtype))
    return cuts


def copy_part(
    part: OpenPart, cuts: Mapping[str, list[Piece]], container: ContainerWriter, meter: Meter
) -> None:
    store = part.store
    if store is None:
        for _, model in part.models:
            container.add_model(model, [], WeightList())
        return
    written = {}
    for name, role, format_, size, *_ in part.files:
        blocks = meter.through(store.file_blocks(name))
        packed = part.packed_name(name)
        file = NewFile(packed, role, format_ or None, size or 0, blocks, cuts.get(packed, ()))
        written[name] = container.add_file(file)
    for origin, model in part.models:
        weights = WeightList()
        if origin is not None:
            weights = _copy_weights(store, part.weight_tables[origin], written, container, meter)
        container.add_model(model, [written[name] for name in part.files_of(origin)], weights)


def _copy_weights(
    store: Store,
    table: WeightTable,
    files: Mapping[str, WrittenFile],
    container: ContainerWriter,
    meter: Meter,
) -> WeightList:
    weights = WeightList()
    for name, row in table.rows().items():
        kind, size, file, offset = table.facts(row)
        if offset is None:
            place = Place(NONE, size, file=NONE if file is None else files[file].number)
        elif file is not None:
            place = files[file].place(offset, size)
        else:
            with naming(store.source.name), about(f"weight {name!r}"):
                data = table.read(row)
            place = Place(container.segments.add(data, kind.dtype), size)
            meter.advance(size)
        weights.add(name, weights.kind(kind), place)
    return weights
