"""The checks that are too slow for every open.

`check_structure` looks at the metadata and the padding, and runs before a container is edited,
extracted or verified. `find_damage` reads every byte of the payload.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate, repeat

from modelfmt.container.header import ALIGNMENT
from modelfmt.container.indexes import METADATA, NO_INDEX
from modelfmt.container.metadata import FileRecord, Metadata
from modelfmt.container.reader import Container, verified
from modelfmt.container.signatures import ED25519
from modelfmt.errors import DamagedFileError, in_part
from modelfmt.model import dtypes
from modelfmt.model.names import check_file_names
from modelfmt.model.tensor import fits_in
from modelfmt.wire.flatbuffer import checked_index
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import BLOCK_BYTES, Extent
from modelfmt.wording import join_names

SUPERSEDED = "the metadata from before an edit"  # The name of this part in error messages.


def check_structure(
    container: Container, models: Collection[str] | None = None, *, with_block_types: bool = False
) -> None:
    """Raise unless the metadata is consistent and accounts for every byte of the file.

    If `models` is given, the descriptions and weights of the other models are not looked at.

    Release 1.0 did not know the sizes of block types such as Q4_K, and wrote such weights with any
    shape. Those files must still extract, so that check is made only `with_block_types`.
    """
    _check_layout(container)
    metadata = container.metadata
    with in_part(METADATA):
        check_file_names(file.name for file in metadata.files)
    for file in metadata.files:
        with in_part(f"file {file.name!r}"):
            container.check_file_size(file)
    metadata.overview  # noqa: B018 (a description is checked as it is decoded)
    models = metadata.names if models is None else models
    for name in models:
        metadata.outline(name)
        metadata.computation(name)
        metadata.inner_quant(name)
    _check_weights(metadata, models, with_block_types)


def _check_layout(container: Container) -> None:
    """Raise unless the segments and metadata are in order and aligned, with zeros between them."""
    metadata, header, segments = container.metadata, container.header, container.metadata.segments
    ranges = [
        *zip(segments.columns.get("offset", ()), segments.stored_sizes(), strict=True),
        *((old.offset, old.size) for old in metadata.superseded),
        (header.metadata_offset, header.metadata_length),
    ]
    gaps, end = [], header.length
    for index, (offset, size) in enumerate(ranges):
        if offset < end:
            problem = f"the segments overlap or are out of order, at {offset}"
            raise DamagedFileError(problem, part=METADATA)
        if offset % ALIGNMENT or offset > header.metadata_offset:
            raise DamagedFileError(f"a segment is misplaced, at {offset}", part=METADATA)
        for start in range(end, offset, BLOCK_BYTES):
            gaps.append((index, Extent(start, min(offset - start, BLOCK_BYTES))))
        end = offset + size
    paddings = container.source.gather([extent for _, extent in gaps])
    for (index, _), padding in zip(gaps, paddings, strict=True):
        if padding != bytes(len(padding)):
            part = _name_segment(index, _contents(metadata)) if index < len(segments) else METADATA
            raise DamagedFileError("it is not zero", part=f"the padding before {part}")


def _check_weights(metadata: Metadata, models: Iterable[str], with_block_types: bool) -> None:
    sizes = metadata.segments.sizes
    pieces: set[tuple[int, int, int]] = set()  # Each is a file, an offset in it, and its segment.
    for file_index, record in enumerate(metadata.files):
        starts = accumulate((sizes[index] for index in record.segments), initial=0)
        pieces.update(zip(repeat(file_index), starts, record.segments, strict=False))
    for model in models:
        weights, model_files = metadata.weights[model], set(metadata.files_by_model[model])
        weights.check_order()
        for name, row in weights.rows().items():
            tensor = weights.tensor_type(row)
            segment, size, offset_in_segment, file, file_offset = weights.locate(row)
            if file != NO_INDEX and file not in model_files:
                problem = "its file is not its model's"
            elif segment == NO_INDEX:
                continue
            elif offset_in_segment + size > sizes[checked_index(segment, len(sizes))]:
                problem = "it lies outside its segment"
            elif not fits_in(tensor, size) and (
                with_block_types or dtypes.kind(tensor.dtype) != "block"
            ):
                problem = "its size does not fit its shape"
            elif (
                file != NO_INDEX and (file, file_offset - offset_in_segment, segment) not in pieces
            ):
                problem = "its segment is not in its file"
            else:
                continue
            raise DamagedFileError(problem, part=f"weight {name!r}")


def find_damage(container: Container, advance: Callable[[int], None]) -> Iterator[str]:
    """Check every byte of the payload, and yield a sentence for each thing that is damaged.

    `advance` is called with each number of bytes read. They add up to `bytes_to_check`.
    """

    def damage_in(blocks: Iterable[Buffer]) -> str | None:
        try:
            for block in blocks:
                advance(len(block))
        except DamagedFileError as error:
            return error.cause
        return None

    metadata = container.metadata
    # Files go first, since reading an intact one checks its segments too.
    causes = {
        content: damage_in(container.file_blocks(file, thorough=True))
        for content, file in _distinct_files(metadata).items()
    }
    intact = {index for (_, indices), cause in causes.items() if not cause for index in indices}
    damaged = {
        index: cause
        for index in range(len(metadata.segments))
        if index not in intact
        if (cause := damage_in(container.segment_blocks(index, thorough=True)))
    }
    contents = _contents(metadata) if damaged else {}
    for index, cause in damaged.items():
        yield f"{_name_segment(index, contents)} is damaged: {cause}"
    for file in metadata.files:
        cause = causes[file.digest, file.segments]
        if cause and damaged.keys().isdisjoint(file.segments):
            yield f"file {file.name!r} is damaged: {cause}"
    for old in metadata.superseded:
        if cause := damage_in(verified(container.source.blocks(old.offset, old.size), old.digest)):
            yield f"{SUPERSEDED} is damaged: {cause}"


def find_false_signatures(container: Container) -> Iterator[str]:
    """Yield a sentence for each signature that its own key did not make for this content."""
    for signature in container.signatures:
        if signature.algorithm == ED25519 and not signature.signs(container.signed_message):
            yield signature.describe_mismatch()


def bytes_to_check(metadata: Metadata) -> int:
    in_files = {index for file in metadata.files for index in file.segments}
    total = sum(size for index, size in enumerate(metadata.segments.sizes) if index not in in_files)
    total += sum(file.size for file in _distinct_files(metadata).values())
    return total + sum(old.size for old in metadata.superseded)


def _distinct_files(metadata: Metadata) -> dict[tuple[bytes, Sequence[int]], FileRecord]:
    """Return one file for each content, so that what is stored once is read once."""
    return {(file.digest, file.segments): file for file in metadata.files}


def _contents(metadata: Metadata) -> dict[int, list[str]]:
    """Return what each segment holds: first its weights, then its files, then descriptions."""
    contents = defaultdict(list)
    for model, weights in metadata.weights.items():
        of_model = f" of model {model!r}" if len(metadata.names) > 1 else ""
        for name, row in weights.rows().items():
            location = weights.locate(row)
            if location.file == NO_INDEX or metadata.segments.is_filled_by(location):
                contents[location.segment].append(f"weight {name!r}{of_model}")
    for file in metadata.files:
        for index in set(file.segments):
            contents[index].append(f"file {file.name!r}")
    for index, description in metadata.description_segments():
        contents[index].append(description)
    return contents


def _name_segment(index: int, contents: dict[int, list[str]]) -> str:
    first, *others = contents.get(index) or [f"segment {index}"]
    return f"{first} (and with it {join_names(others)})" if others else first
