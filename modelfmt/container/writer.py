"""Writes a container: segments as they come, then the metadata, then the header."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from blake3 import blake3

from modelfmt.container.digests import digest, digest_of_blocks, hashed
from modelfmt.container.header import ALIGNMENT, Header, encode_header
from modelfmt.container.metadata import FileRecord, ModelRecord, encode_metadata, minor_version
from modelfmt.container.segment_writer import SegmentWriter
from modelfmt.container.weight_index import NONE, Place, WeightList
from modelfmt.errors import SpecError, UsageError
from modelfmt.limits import repeats_too_much
from modelfmt.model.contents import Overview, StoredFile
from modelfmt.model.model import Model
from modelfmt.model.names import check_file_name, check_file_names
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import Stream


class Piece(NamedTuple):
    """A range of a file that becomes a segment."""

    offset: int
    size: int
    dtype: str | None = None


class ContainerWriter:
    def __init__(self, file: BinaryIO, *, compress: bool) -> None:
        self.segments = SegmentWriter(file, compress=compress)
        self.overview: Overview | None = None
        self._file = file
        self._models: dict[str, ModelRecord] = {}
        self._files: list[FileRecord] = []
        self._file_numbers: dict[str, int] = {}
        self._piece_starts: list[list[int]] = []  # for each file, where each segment begins in it

    def require_new_model(self, name: str) -> None:
        if name in self._models:
            raise SpecError("models", f"expected unique names, found a duplicate of {name!r}")

    def add_model(
        self,
        model: Model,
        files: Iterable[str],
        weights: WeightList,
        described_by_program: bool | None = None,
    ) -> None:
        """Add a model whose files, given by name, and weights have been stored."""
        self.require_new_model(model.name)
        numbers = [self._file_numbers[name] for name in files]
        record = ModelRecord(model, numbers, weights.record(), described_by_program)
        self._models[model.name] = record

    def add_file(
        self, file: StoredFile, blocks: Iterable[Buffer], cuts: Iterable[Piece] = ()
    ) -> None:
        """Store a file. Each of `cuts` gets a segment of its own, which other files can share.

        One name may come again with the same bytes: models then share the file. It keeps the cuts
        of the first time, so those must already serve all of its weights.
        """
        check_file_name(file.name)
        if file.name in self._file_numbers:
            self._require_same(file, blocks)
            return
        size = file.size or 0
        pieces = list(_pieces(size, cuts))
        if len(pieces) == 1:
            stream, mapped = Stream(blocks), file.role == "program"
            only = self.segments.add_blocks(
                stream.blocks(size), size, pieces[0].dtype, mapped=mapped
            )
            stream.finish()
            segments, whole = [only], self.segments.digest(only)
        else:
            segments, whole = self._add_pieces(file.name, blocks, pieces)
        self._file_numbers[file.name] = len(self._files)
        self._files.append(
            FileRecord(file.name, file.role, file.format or None, size, whole, segments)
        )
        self._piece_starts.append([piece.offset for piece in pieces])

    def place(self, file: str, offset: int | None, size: int) -> Place:
        """Return where a range of a stored file went. No cut may run through it."""
        number = self._file_numbers[file]
        if offset is None:
            return Place(NONE, size, file=number)
        starts = self._piece_starts[number]
        piece = bisect_right(starts, offset) - 1
        segment = self._files[number].segments[piece]
        return Place(segment, size, offset - starts[piece], number, offset)

    def finish(self) -> int:
        """Complete the file, and give its length."""
        check_file_names(self._file_numbers)
        models = list(self._models.values())
        metadata = encode_metadata(models, self._files, self.segments.index(), self.overview)
        offset = self.segments.align(ALIGNMENT)
        length = offset + self._file.write(metadata)
        self._file.truncate(length)  # a repeat that was taken back may have reached further
        self._file.seek(0)
        header = Header(length, offset, len(metadata), digest(metadata), minor_version(models))
        self._file.write(encode_header(header))
        return length

    def _require_same(self, file: StoredFile, blocks: Iterable[Buffer]) -> None:
        first = self._files[self._file_numbers[file.name]]
        if digest_of_blocks(blocks) != first.digest:
            raise name_clash(file.name)
        if file.role == "program" and first.role != "program":
            raise UsageError(f"{file.name!r} is a program, but was added as {first.role!r} before")

    def _add_pieces(
        self, name: str, blocks: Iterable[Buffer], pieces: Sequence[Piece]
    ) -> tuple[list[int], bytes]:
        hasher = blake3()
        stream = Stream(hashed(blocks, hasher))
        segments = [
            self.segments.add(stream.take(size), dtype)
            if size <= 1 << 20
            else self.segments.add_blocks(stream.blocks(size), size, dtype)
            for _, size, dtype in pieces
        ]
        stream.finish()
        distinct = {index: piece.size for index, piece in zip(segments, pieces, strict=True)}
        if repeats_too_much(sum(piece.size for piece in pieces), sum(distinct.values())):
            raise SpecError("", f"{name!r} repeats its weights more often than the limit")
        return segments, hasher.digest()


def name_clash(name: str) -> UsageError:
    return UsageError(f"two different files are named {name!r}; rename one")


def _pieces(size: int, cuts: Iterable[Piece]) -> Iterator[Piece]:
    """The cuts and what lies between them. Cuts that overlap become one."""
    current = Piece(0, 0)
    for cut in sorted((cut for cut in cuts if cut.size), key=lambda cut: cut[:2]):
        end = current.offset + current.size
        if cut.offset < end:
            current = current._replace(size=max(end, cut.offset + cut.size) - current.offset)
            continue
        yield from (piece for piece in (current, Piece(end, cut.offset - end)) if piece.size)
        current = cut
    end = current.offset + current.size
    if current.size:
        yield current
    if end < size or size == 0:
        yield Piece(end, size - end)
