"""Writing a new container: its segments as they come, then the metadata, and the header last."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple

from blake3 import blake3

from modelfmt.container import quantization, workers
from modelfmt.container.header import ALIGNMENT, Header, encode_header
from modelfmt.container.indexes import NO_INDEX, WeightIndexBuilder, WeightLocation
from modelfmt.container.metadata import ComputationRecord, FileRecord, ModelRecord, encode_metadata
from modelfmt.container.segments import LARGE_SEGMENT, SegmentWriter
from modelfmt.errors import SpecError, UsageError
from modelfmt.limits import repeats_too_much
from modelfmt.model.contents import Member, Overview, StoredFile
from modelfmt.model.model import Model
from modelfmt.model.names import check_file_name, check_file_names
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import BlockReader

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
        inner_quant: Sequence[int] | None = None,
    ) -> None:
        """Add a model. `files` are the names under which its files were added.

        `inner_quant` are the segments of its bulky quantization, if the caller has seen to that.
        """
        self.require_new_model(model.name)
        indices, columns = [self._file_indices[name] for name in files], weights.to_columns()
        if inner_quant is None:
            inner_quant = self._add_inner_quant(model, columns or {})
        outline = quantization.outline_of(model) if inner_quant else model
        self._models[model.name] = ModelRecord(
            outline, indices, columns, described_by_program, computation, inner_quant or None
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
        header = header_for(metadata, self.segments.align(ALIGNMENT), minor)
        self._file.write(metadata)
        self._file.truncate()  # A duplicate that was taken back may have left bytes beyond this.
        self._file.seek(0)
        self._file.write(encode_header(header))
        return header.file_length

    def _add_inner_quant(self, model: Model, weights: Mapping[str, Any]) -> list[int]:
        """Store a model's inner quantization if it is bulky, and return its segments."""

        def digest_of(row: int) -> bytes | None:
            segment = self.segments.segment(weights["segment"][row])
            return segment.digest if segment.size == weights["size"][row] else None

        data = quantization.encode(model, weights.get("size", ()), digest_of)
        return [self.segments.add_raw(data)] if data else []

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


def header_for(metadata: memoryview, offset: int, minor: int) -> Header:
    """Return the header of a file that ends with this metadata."""
    return Header(
        minor=minor,
        file_length=offset + len(metadata),
        metadata_offset=offset,
        metadata_length=len(metadata),
        metadata_digest=workers.digest(metadata),
    )
