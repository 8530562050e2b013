"""Writing a container, and replacing its metadata in place.

`ContainerWriter` writes segments as they come, then the metadata, and the header last.

`revise` appends new metadata and syncs it. One write then points the header at it. Until that
write, readers see the old content and ignore what was appended.
"""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from operator import attrgetter
from typing import BinaryIO, NamedTuple

from blake3 import blake3

from modelfmt.container import workers
from modelfmt.container.header import ALIGNMENT, MAX_LENGTH, Header, encode_header
from modelfmt.container.indexes import NO_INDEX, WeightIndexBuilder, WeightLocation
from modelfmt.container.integrity import check_structure
from modelfmt.container.metadata import (
    ComputationRecord,
    FileRecord,
    ModelRecord,
    Superseded,
    encode_metadata,
)
from modelfmt.container.reader import Container
from modelfmt.container.segments import LARGE_SEGMENT, SegmentWriter
from modelfmt.errors import ModelError, SpecError, TruncatedFileError, UsageError
from modelfmt.limits import repeats_too_much
from modelfmt.model.contents import Member, Overview, StoredFile
from modelfmt.model.model import Model
from modelfmt.model.names import check_file_name, check_file_names
from modelfmt.wire.atomic import blaming_disk, locked
from modelfmt.wire.locations import Buffer, PathLike
from modelfmt.wire.source import BlockReader, FileSource

_UNKNOWN_COMPUTATION = ComputationRecord()


class Piece(NamedTuple):
    """A range of a file that becomes a segment. Its dtype helps to compress it."""

    offset: int
    size: int
    dtype: str | None = None


class ContainerWriter:
    """Writes a container to a new file. Add a model's files and weights before the model."""

    def __init__(self, file: BinaryIO, *, compress: bool) -> None:
        self.segments = SegmentWriter(file, compress=compress)
        self.overview: Overview | None = None
        self._file = file
        self._models: dict[str, ModelRecord] = {}
        self._files: list[FileRecord] = []
        self._file_indices: dict[str, int] = {}
        self._piece_offsets: list[list[int]] = []  # For each file, where its segments begin in it.

    def require_new_model(self, name: str) -> None:
        if name in self._models:
            raise SpecError("models", f"expected unique names, found a duplicate of {name!r}")

    def add_model(
        self,
        model: Model,
        files: Iterable[str],
        weights: WeightIndexBuilder,
        described_by_program: bool | None = None,
        computation: ComputationRecord = _UNKNOWN_COMPUTATION,
    ) -> None:
        """Add a model. `files` are the names under which its files were added."""
        self.require_new_model(model.name)
        indices = [self._file_indices[name] for name in files]
        self._models[model.name] = ModelRecord(
            model, indices, weights.to_columns(), described_by_program, computation
        )

    def add_file(
        self,
        file: StoredFile,
        blocks: Iterable[Buffer],
        weight_ranges: Iterable[Piece] = (),
        members: Sequence[Member] = (),
    ) -> None:
        """Store a file, cut so that each of `weight_ranges` is a segment that others can share.

        A name may be added again with the same bytes, and the models then share the file. It is not
        cut again, so the first call must give the ranges of all the weights in it.
        """
        check_file_name(file.name)
        if file.name in self._file_indices:
            self._require_same_file(file, blocks)
            return
        size = file.size or 0
        pieces = _pieces(size, weight_ranges)
        if len(pieces) == 1:
            stream, is_program = BlockReader(blocks), file.role == "program"
            index = self.segments.add_from(stream, size, pieces[0].dtype, page_aligned=is_program)
            stream.finish()
            segments, digest = [index], self.segments.segment(index).digest
        else:
            segments, digest = self._add_pieces(file.name, blocks, pieces)
        format_ = file.format or None
        record = FileRecord(file.name, file.role, format_, size, digest, segments, members)
        self._file_indices[file.name] = len(self._files)
        self._files.append(record)
        self._piece_offsets.append([piece.offset for piece in pieces])

    def locate(self, file: str, offset: int | None, size: int) -> WeightLocation:
        """Return where a range of a stored file went. The range must lie within one piece."""
        index = self._file_indices[file]
        if offset is None:
            return WeightLocation(segment=NO_INDEX, size=size, file=index)
        starts = self._piece_offsets[index]
        piece = bisect_right(starts, offset) - 1
        segment, offset_in_segment = self._files[index].segments[piece], offset - starts[piece]
        return WeightLocation(segment, size, offset_in_segment, file=index, file_offset=offset)

    def finish(self) -> int:
        """Write the metadata and the header, and return the file's length."""
        check_file_names(self._file_indices)
        models, segments = list(self._models.values()), self.segments.index()
        metadata, minor = encode_metadata(models, self._files, segments, self.overview)
        header = _header_for(metadata, self.segments.align(ALIGNMENT), minor)
        self._file.write(metadata)
        self._file.truncate()  # A duplicate that was taken back may have left bytes beyond this.
        self._file.seek(0)
        self._file.write(encode_header(header))
        return header.file_length

    def _require_same_file(self, file: StoredFile, blocks: Iterable[Buffer]) -> None:
        first = self._files[self._file_indices[file.name]]
        if workers.digest_of_blocks(blocks) != first.digest:
            raise name_clash(file.name)
        if file.role == "program" and first.role != "program":
            raise UsageError(f"{file.name!r} is a program, but was added as {first.role!r} before")

    def _add_pieces(
        self, name: str, blocks: Iterable[Buffer], pieces: Sequence[Piece]
    ) -> tuple[list[int], bytes]:
        """Store a file that is cut, and return its segments and the digest of the whole."""
        hasher = blake3()
        stream = BlockReader(workers.hashed(blocks, hasher))
        segments = [
            self.segments.add(stream.take(size), dtype)
            if size <= LARGE_SEGMENT
            else self.segments.add_from(stream, size, dtype)
            for _, size, dtype in pieces
        ]
        stream.finish()
        distinct = {index: piece.size for index, piece in zip(segments, pieces, strict=True)}
        if repeats_too_much(sum(piece.size for piece in pieces), sum(distinct.values())):
            raise SpecError("", f"{name!r} repeats its weights more often than the limit")
        return segments, hasher.digest()


def name_clash(name: str) -> UsageError:
    return UsageError(f"two different files are named {name!r}; rename one")


def _pieces(file_size: int, ranges: Iterable[Piece]) -> list[Piece]:
    """Return these ranges and the gaps between them, in order. Ranges that overlap become one."""
    pieces: list[Piece] = []
    end = 0
    for piece in sorted((each for each in ranges if each.size), key=attrgetter("offset", "size")):
        if piece.offset > end:
            pieces.append(Piece(end, piece.offset - end))
        if piece.offset >= end:
            pieces.append(piece)
        elif piece.offset + piece.size > end:
            pieces[-1] = pieces[-1]._replace(size=piece.offset + piece.size - pieces[-1].offset)
        end = max(end, piece.offset + piece.size)
    if end < file_size or file_size == 0:
        pieces.append(Piece(end, file_size - end))
    return pieces


def _header_for(metadata: memoryview, offset: int, minor: int) -> Header:
    return Header(
        minor=minor,
        file_length=offset + len(metadata),
        metadata_offset=offset,
        metadata_length=len(metadata),
        metadata_digest=workers.digest(metadata),
    )


Revision = tuple[Mapping[str, Model], Overview | None]
"""The models that change, by their present names, and the overview that the file is to have."""


def revise(path: PathLike, change: Callable[[Container], Revision]) -> None:
    """Lock a container, call `change` with it, and store the revision that `change` returns."""
    with locked(path), open(path, "r+b", buffering=0) as file, blaming_disk(path):
        with closing(FileSource(path)) as source:
            if not os.path.samestat(os.fstat(file.fileno()), os.fstat(source.fileno())):
                raise ModelError("it was replaced as it was being opened; try again")
            container = Container(source, source.head(MAX_LENGTH))
            container.require_current_version()
            check_structure(container)
            revised = _revised_metadata(container, *change(container))
        size, stated_size = os.fstat(file.fileno()).st_size, container.header.file_length
        if size < stated_size:  # It was truncated in the meantime.
            raise TruncatedFileError(size, stated_size)
        if size > stated_size:  # An interrupted edit left a tail.
            file.truncate(stated_size)
        if revised:
            _commit(file, container.header, *revised)


def _revised_metadata(
    container: Container, models: Mapping[str, Model], overview: Overview | None
) -> tuple[memoryview, int] | None:
    """Return the new metadata and its minor version, or None if nothing would change."""
    old, header = container.metadata, container.header
    # They are compared as text, since 1, 1.0 and True are equal as values.
    before = ({name: old.model(name) for name in models}, old.overview)
    if repr(before) == repr((dict(models), overview)):
        return None
    records = [
        ModelRecord(
            models.get(name) or old.model(name),
            old.files_by_model[name],
            old.weights[name].to_columns(),
            old.described_by_program(name),
            old.computation(name),
        )
        for name in old.names
    ]
    replaced = Superseded(header.metadata_offset, header.metadata_length, header.metadata_digest)
    return encode_metadata(records, old.files, old.segments, overview, [*old.superseded, replaced])


def _commit(file: BinaryIO, old: Header, metadata: memoryview, minor: int) -> None:
    padding = bytes(-old.file_length % ALIGNMENT)
    try:
        _write_and_sync(file, old.file_length, padding + metadata)
    except BaseException:
        with suppress(OSError):
            file.truncate(old.file_length)
        raise
    header = _header_for(metadata, old.file_length + len(padding), minor)
    _write_and_sync(file, 0, encode_header(header._replace(length=old.length)))


def _write_and_sync(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    os.fsync(file.fileno())
