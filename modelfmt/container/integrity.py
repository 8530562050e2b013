"""The checks that are too slow for every open: of the layout, and of every byte."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, repeat

from modelfmt.container.header import ALIGNMENT
from modelfmt.container.indexes import NO_INDEX
from modelfmt.container.metadata import FileRecord, Metadata
from modelfmt.container.reader import Container, checked
from modelfmt.errors import DamagedFileError, in_part
from modelfmt.model import dtypes
from modelfmt.model.names import check_file_names
from modelfmt.model.tensor import fits_in
from modelfmt.wire.flatbuffer import checked_index
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import BLOCK_BYTES, Extent
from modelfmt.wording import join_names


def check_structure(container: Container, *, with_block_types: bool = False) -> None:
    """Raise unless the metadata is consistent and accounts for every byte of the file.

    Release 1.0 did not know the sizes of block types such as Q4_K, and wrote such weights with any
    shape. Those files must still extract, so that check is made only `with_block_types`.
    """
    _check_layout(container)
    metadata = container.metadata
    with in_part("the metadata"):
        check_file_names(file.name for file in metadata.files)
    for file in metadata.files:
        with in_part(f"file {file.name!r}"):
            container.check_file_size(file)
    _ = metadata.overview, [metadata.model(name) for name in metadata.names]  # each may raise
    _check_weights(metadata, with_block_types)


def find_damage(container: Container, advance: Callable[[int], None]) -> Iterator[str]:
    """Check every byte of the payload, and say what each damaged segment belongs to."""

    def problem(blocks: Iterable[Buffer]) -> str | None:
        try:
            for block in blocks:
                advance(len(block))
        except DamagedFileError as error:
            return error.cause
        return None

    metadata = container.metadata
    # Files go first, since reading a sound one checks its segments too.
    causes = {
        content: problem(container.file_blocks(file, thorough=True))
        for content, file in _distinct_files(metadata).items()
    }
    failed = {file: causes[file.digest, file.segments] for file in metadata.files}
    sound = {index for file, cause in failed.items() if not cause for index in file.segments}
    damaged = {
        index: cause
        for index in range(len(metadata.segments))
        if index not in sound and (cause := problem(container.segment_blocks(index, thorough=True)))
    }
    owners = _owners(container) if damaged else {}
    for index, cause in damaged.items():
        yield f"{_listing(owners, index)} is damaged: {cause}"
    for file, cause in failed.items():
        if cause and damaged.keys().isdisjoint(file.segments):
            yield f"file {file.name!r} is damaged: {cause}"
    for offset, size, digest in metadata.superseded:
        if cause := problem(checked(container.source.blocks(offset, size), digest)):
            yield f"the metadata from before an edit is damaged: {cause}"


def bytes_to_check(container: Container) -> int:
    metadata = container.metadata
    in_files = {index for file in metadata.files for index in file.segments}
    sizes = enumerate(metadata.segments.columns.get("size", ()))
    loose: int = sum(size for index, size in sizes if index not in in_files)
    files = sum(file.size for file in _distinct_files(metadata).values())
    return loose + files + sum(old.size for old in metadata.superseded)


def _distinct_files(metadata: Metadata) -> dict[tuple[bytes, Sequence[int]], FileRecord]:
    """One file for each content: what is stored once is read once, however many names it has."""
    return {(file.digest, file.segments): file for file in metadata.files}


def _check_layout(container: Container) -> None:
    metadata, header = container.metadata, container.header
    columns = metadata.segments.columns
    stored_sizes = columns.get("size", ())
    if "codec" in columns:
        stored_sizes = [segment.stored_size for segment in metadata.segments]
    extents = [
        *zip(columns.get("offset", ()), stored_sizes, strict=True),
        *((old.offset, old.size) for old in metadata.superseded),
        (header.metadata_offset, header.metadata_length),
    ]
    gaps, end = [], header.length
    for index, (offset, size) in enumerate(extents):
        if offset < end:
            raise DamagedFileError(
                f"the segments overlap or are out of order, at {offset}", part="the metadata"
            )
        if offset % ALIGNMENT or offset > header.metadata_offset:
            raise DamagedFileError(f"a segment is misplaced, at {offset}", part="the metadata")
        for start in range(end, offset, BLOCK_BYTES):
            gaps.append((index, Extent(start, min(offset - start, BLOCK_BYTES))))
        end = offset + size
    paddings = container.source.gather([extent for _, extent in gaps])
    for (index, _), padding in zip(gaps, paddings, strict=True):
        if padding != bytes(len(padding)):
            is_segment = index < len(metadata.segments)
            after = _listing(_owners(container), index) if is_segment else "the metadata"
            raise DamagedFileError("it is not zero", part=f"the padding before {after}")


def _check_weights(metadata: Metadata, with_block_types: bool) -> None:
    sizes = metadata.segments.columns.get("size", ())
    pieces: set[tuple[int, int, int]] = set()  # a file, a start in it, and the segment there
    for number, file in enumerate(metadata.files):
        starts = accumulate((sizes[index] for index in file.segments), initial=0)
        pieces.update(zip(repeat(number), starts, file.segments, strict=False))
    for model in metadata.names:
        own_files, weights = set(metadata.files_by_model[model]), metadata.weights[model]
        weights.check_order()
        for name, row in weights.rows().items():
            kind, (segment, size, offset, file_number, start) = (
                weights.description(row),
                weights.locate(row),
            )
            if file_number != NO_INDEX and file_number not in own_files:
                problem = "its file is not its model's"
            elif segment == NO_INDEX:
                continue
            elif offset + size > sizes[checked_index(segment, len(sizes))]:
                problem = "it lies outside its segment"
            elif not fits_in(kind, size) and (
                with_block_types or dtypes.kind(kind.dtype) != "block"
            ):
                problem = "its size does not fit its shape"
            elif file_number != NO_INDEX and (file_number, start - offset, segment) not in pieces:
                problem = "its segment is not in its file"
            else:
                continue
            raise DamagedFileError(problem, part=f"weight {name!r}")


def _owners(container: Container) -> dict[int, list[str]]:
    """What each segment holds: weights that fill it, then files that it is part of."""
    metadata = container.metadata
    owners = defaultdict(list)
    for model in metadata.names:
        weights = metadata.weights[model]
        of_model = f" of model {model!r}" if len(metadata.names) > 1 else ""
        for name, row in weights.rows().items():
            location = weights.locate(row)
            if location.segment == NO_INDEX:
                continue
            if (
                location.file == NO_INDEX
                or location.size == metadata.segments[location.segment].size
            ):
                owners[location.segment].append(f"weight {name!r}{of_model}")
    for file in metadata.files:
        for index in set(file.segments):
            owners[index].append(f"file {file.name!r}")
    return owners


def _listing(owners: dict[int, list[str]], index: int) -> str:
    first, *others = owners.get(index) or [f"segment {index}"]
    return f"{first} (and with it {join_names(others)})" if others else first
