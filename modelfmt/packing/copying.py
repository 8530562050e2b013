"""The payload of `pack`: which files are attached, where files are cut, and the copy itself.

To *cut* a file is to store each of its weights as a segment of its own. Equal segments are stored
once, so cut files share their weights, but they can no longer be mapped in place.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from modelfmt.container import quantization
from modelfmt.container.indexes import NO_INDEX, WeightIndexBuilder, WeightLocation
from modelfmt.container.metadata import ComputationRecord
from modelfmt.container.workers import digest
from modelfmt.container.writer import ContainerWriter, Piece, name_clash
from modelfmt.errors import ModelError, UsageError, warn
from modelfmt.limits import MAX_TEXT_BYTES
from modelfmt.loading.detection import describe_file
from modelfmt.loading.store import Meter, Progress, WeightTable
from modelfmt.model.computation import Compute
from modelfmt.model.contents import role_of
from modelfmt.packing.parts import OpenPart
from modelfmt.report.computation import layers_to_json
from modelfmt.report.spec import DescribedModel
from modelfmt.vendors import registry
from modelfmt.wire.locations import Buffer, PathLike, is_same_file
from modelfmt.wire.source import BlockReader, FileSource

_COMPARED_BYTES = 1 << 20


def find_attachments(attach: PathLike | Iterable[PathLike], output: PathLike) -> dict[str, Path]:
    """Return each file to attach, by its name in the container. A folder keeps its own name."""
    found: dict[str, Path] = {}
    for given in [attach] if isinstance(attach, str | os.PathLike) else attach:
        root = Path(given)
        files = [f for f in _walk(root) if not is_same_file(f, output)] if root.is_dir() else [root]
        if not files:
            raise UsageError(f"{root}: the folder has no file to attach")
        for path in files:
            name = Path(Path(os.path.abspath(root)).name, path.relative_to(root)).as_posix()
            first = found.setdefault(name, path)
            if first != path and not is_same_file(first, path):
                raise name_clash(name)
    return found


def _walk(root: Path) -> Iterator[Path]:
    """Yield a folder's files in an order that does not depend on the file system."""
    for path in sorted(root.iterdir(), key=lambda path: path.name):
        if path.name == ".git":
            continue
        if not path.is_dir():
            yield path
        elif path.is_symlink():
            warn(f"{path} is a link to a folder, and is not attached")
        else:
            yield from _walk(path)


def copy_payload(
    parts: Sequence[OpenPart],
    attached: Mapping[str, Path],
    container: ContainerWriter,
    *,
    cut_all: bool,
    progress: Progress | None,
) -> None:
    """Add each part's files and weights to the container, then the attachments and the models."""
    meter = Meter(_bytes_to_copy(parts, attached), progress)
    cuts = _plan_cuts(parts, cut_all)
    _cut_copies_alike(cuts, parts, attached)
    # A program starts on a page. Descriptions go first, to use the padding that this leaves.
    described = [(part, found) for part in parts for found in part.models]
    computations = [_store_computation(part, found, container) for part, found in described]
    quantizations = _Quantizations(described, container, fill_page=not cut_all)
    indexes = []
    for part in parts:
        for file in part.files:
            assert part.store is not None
            name, blocks = part.packed_name(file.name), part.store.file_blocks(file.name)
            # Release 1.0 listed no members for a file that it wrapped, and its users rely on that.
            members = () if part.spec_wins else part.store.members(file.name)
            renamed = replace(file, name=name)
            container.add_file(renamed, meter.through(blocks), cuts.get(name, ()), members)
        for found in part.models:
            weights = WeightIndexBuilder()
            if found.origin is not None:
                weights = _copy_weights(part, part.weight_tables[found.origin], container, meter)
            indexes.append(weights)
    for name, path in attached.items():
        with closing(FileSource(path)) as source:
            file = describe_file(source, name, role_of(name, "other"))
            container.add_file(
                file, meter.through(source.blocks(0, source.size)), cuts.get(name, ())
            )
    records = zip(described, indexes, computations, quantizations.finish(), strict=True)
    for (part, found), weights, computation, inner_quant in records:
        files = map(part.packed_name, part.files_of(found.origin))
        by_program = part.described_by_program(found.origin)
        container.add_model(found.model, files, weights, by_program, computation, inner_quant)


def _bytes_to_copy(parts: Sequence[OpenPart], attached: Mapping[str, Path]) -> int:
    total = sum(path.stat().st_size for path in attached.values())
    for part in parts:
        total += sum(file.size or 0 for file in part.files)
        for table in part.weight_tables.values():
            total += sum(weight.size for weight in table.values() if weight.file is None)
    return total


def _plan_cuts(parts: Sequence[OpenPart], cut_all: bool) -> dict[str, list[Piece]]:
    """Return where to cut each file. Parts that share one may know of different weights in it."""
    cuts: dict[str, list[Piece]] = {
        part.packed_name(file.name): []
        for part in parts
        for file in part.files
        if cut_all or registry.by_name(file.format).weights_only
    }
    for part in parts:
        for weight in (w for table in part.weight_tables.values() for w in table.values()):
            name = weight.file and part.packed_name(weight.file)
            if weight.offset is not None and name in cuts:
                cuts[name].append(Piece(weight.offset, weight.size, weight.tensor.dtype))
    return cuts


def _cut_copies_alike(
    cuts: dict[str, list[Piece]], parts: Sequence[OpenPart], attached: Mapping[str, Path]
) -> None:
    """Give a copy of a cut file the same cuts, so that all of its segments are stored already.

    `pack hf/model.safetensors --attach hf`, for example, packs one file under two names. A copy is
    recognised by its size and its first bytes. A file that only looks like one loses no byte by
    being cut, since segments are shared by their digests.
    """
    files: dict[str, tuple[int, Callable[[], Iterator[Buffer]]]] = {
        name: (path.stat().st_size, partial(_blocks_at, path)) for name, path in attached.items()
    }
    for part in parts:
        for file in part.files:
            name = part.packed_name(file.name)
            if name in cuts and part.store:
                files[name] = (file.size or 0, partial(part.store.file_blocks, file.name))
            else:  # it has to stay whole, even if it is attached as well
                files.pop(name, None)

    def fingerprint(name: str) -> tuple[int, bytes]:
        size, blocks = files[name]
        return size, digest(BlockReader(blocks()).take(min(size, _COMPARED_BYTES)))

    cut = {name: size for name, (size, _) in files.items() if cuts.get(name)}
    whole = {name: size for name, (size, _) in files.items() if name not in cut}
    common_sizes = set(cut.values()) & set(whole.values())
    originals = {fingerprint(name): cuts[name] for name in cut if cut[name] in common_sizes}
    for name in (name for name, size in whole.items() if size in common_sizes):
        cuts[name] = originals.get(fingerprint(name), [])


def _blocks_at(path: Path) -> Iterator[Buffer]:
    with closing(FileSource(path)) as source:
        yield from source.blocks(0, source.size)


def _copy_weights(
    part: OpenPart, table: WeightTable, container: ContainerWriter, meter: Meter
) -> WeightIndexBuilder:
    """List a model's weights. Those inside a file are stored already, and the rest are copied."""
    weights = WeightIndexBuilder()
    for name, weight in table.items():
        if weight.file is not None:
            location = container.locate(part.packed_name(weight.file), weight.offset, weight.size)
        elif weight.offset is None:
            location = WeightLocation(segment=NO_INDEX, size=weight.size)
        else:
            segment = container.segments.add(table.read(name), weight.tensor.dtype)
            location = WeightLocation(segment=segment, size=weight.size)
            meter.advance(weight.size)
        weights.add(name, weights.add_tensor_type(weight.tensor), location)
    return weights


def _store_computation(
    part: OpenPart, found: DescribedModel, container: ContainerWriter
) -> ComputationRecord:
    """Write a model's layers as a segment, which neither an edit nor a report has to read."""
    model, computation, segment = found.model.name, part.computation(found), None
    if (layers := layers_to_json(computation.layers())) is not None:
        data = json.dumps(layers, separators=(",", ":")).encode()
        if len(data) <= MAX_TEXT_BYTES:
            segment = container.segments.add_compressed(data)
        else:
            warn(f"the layers of {model!r} exceed {MAX_TEXT_BYTES:,} bytes, and are not listed")
    compute = None if computation.compute == Compute() else computation.compute
    return ComputationRecord(computation.operators, compute, segment)


class _Quantizations:
    """Stores the models' bulky quantization in two steps, around the rest of the payload.

    With `fill_page`, what fits before the next page is written at once. `finish` adds the rest.
    """

    def __init__(
        self,
        models: Iterable[tuple[OpenPart, DescribedModel]],
        container: ContainerWriter,
        *,
        fill_page: bool,
    ) -> None:
        self._segments = container.segments
        self._encoded = [_encode_quantization(part, found) for part, found in models]
        self._heads: dict[bytes, tuple[int, int]] = {}  # Each is a segment, and its size.
        for data in dict.fromkeys(filter(None, self._encoded)) if fill_page else ():
            if head := data[: self._segments.room_before_page()]:
                self._heads[data] = (self._segments.add_raw(head), len(head))

    def finish(self) -> list[list[int]]:
        """Return each model's segments."""
        return [self._add_rest(data) if data else [] for data in self._encoded]

    def _add_rest(self, data: bytes) -> list[int]:
        if data not in self._heads:
            return [self._segments.add_raw(data)]
        head, size = self._heads[data]
        return [head] if size == len(data) else [head, self._segments.add_raw(data[size:])]


def _encode_quantization(part: OpenPart, found: DescribedModel) -> bytes | None:
    if not found.model.quant_info:
        return None
    if found.origin is None:
        return quantization.encode(found.model, (), lambda row: None)
    table = part.weight_tables[found.origin]
    names = list(table)

    def digest_of(row: int) -> bytes | None:
        with suppress(ModelError):  # The error comes again, in its place, as the weight is copied.
            return table.digest(names[row])
        return None

    return quantization.encode(found.model, [table[name].size for name in names], digest_of)
