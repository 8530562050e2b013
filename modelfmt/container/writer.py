"""Writes a container: segments as they come, then the metadata, then the header."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from blake3 import blake3

from modelfmt.container import header
from modelfmt.container.header import ALIGNMENT, MAX_LENGTH, Header, encode_header
from modelfmt.container.indexes import (
    NO_INDEX,
    Encoding,
    SegmentIndex,
    WeightIndexBuilder,
    WeightLocation,
)
from modelfmt.container.integrity import check_structure
from modelfmt.container.metadata import (
    FileRecord,
    ModelRecord,
    Superseded,
    encode_metadata,
)
from modelfmt.container.reader import Container
from modelfmt.container.workers import digest, digest_of_blocks, hashed, in_order, submit
from modelfmt.errors import ModelError, SpecError, TruncatedFileError, UsageError
from modelfmt.limits import MAX_SEGMENTS, repeats_too_much
from modelfmt.model.contents import Overview, StoredFile
from modelfmt.model.model import Model
from modelfmt.model.names import check_file_name, check_file_names
from modelfmt.wire.atomic import blaming_disk, locked
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import FileSource, Stream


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
        weights: WeightIndexBuilder,
        described_by_program: bool | None = None,
    ) -> None:
        """Add a model whose files, given by name, and weights have been stored."""
        self.require_new_model(model.name)
        numbers = [self._file_numbers[name] for name in files]
        record = ModelRecord(model, numbers, weights.to_columns(), described_by_program)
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

    def locate(self, file: str, offset: int | None, size: int) -> WeightLocation:
        """Return where a range of a stored file went. No cut may run through it."""
        number = self._file_numbers[file]
        if offset is None:
            return WeightLocation(NO_INDEX, size, file=number)
        starts = self._piece_starts[number]
        piece = bisect_right(starts, offset) - 1
        segment = self._files[number].segments[piece]
        return WeightLocation(segment, size, offset - starts[piece], number, offset)

    def finish(self) -> int:
        """Complete the file, and give its length."""
        check_file_names(self._file_numbers)
        models = list(self._models.values())
        metadata, minor = encode_metadata(models, self._files, self.segments.index(), self.overview)
        offset = self.segments.align(ALIGNMENT)
        length = offset + self._file.write(metadata)
        self._file.truncate(length)  # a repeat that was taken back may have reached further
        self._file.seek(0)
        header = Header(length, offset, len(metadata), digest(metadata), minor)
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


PAGE_ALIGNMENT = 16 << 10  # the largest page in common use
_PAGE_ALIGNED_FROM = 1 << 20
_HASH_BESIDE_FROM = 256 << 10  # below it, handing over to a thread costs more than it saves
_COMPRESS_FROM = 256
_LEAST_SAVING = 2 << 10
_ZEROS = bytes(PAGE_ALIGNMENT)


class SegmentWriter:
    def __init__(self, file: BinaryIO, *, compress: bool) -> None:
        self._file = file
        self._compress = compress
        self._streamed_from = _COMPRESS_FROM if compress else _HASH_BESIDE_FROM
        self._segments: list[tuple[int, int, bytes, Encoding | None]] = []
        self._by_digest: dict[bytes, int] = {}
        self._end = file.write(bytes(header.LENGTH))

    def add(self, data: Buffer, dtype: str | None = None) -> int:
        """The index of a segment with these bytes. `dtype` helps to compress them."""
        size = len(data)
        if size >= self._streamed_from:
            return self.add_blocks([data], size, dtype)
        # A model may have 100,000 weights, so this path makes no call that it can spare.
        digest = blake3(data).digest()
        index = self._by_digest.setdefault(digest, count := len(self._segments))
        if index == count:
            offset = self._end
            if padding := -offset % header.ALIGNMENT:
                offset += self._file.write(_ZEROS[:padding])
            self._end = offset + self._file.write(data)
            self._segments.append((offset, size, digest, None))
        return index

    def add_blocks(
        self, blocks: Iterable[Buffer], size: int, dtype: str | None = None, *, mapped: bool = False
    ) -> int:
        """The same for bytes that come piece by piece. A `mapped` segment starts on a page.

        Whether they are a repeat is known only after the last, so they are written, and taken back.
        """
        start = self._end
        alignment = PAGE_ALIGNMENT if mapped or size >= _PAGE_ALIGNED_FROM else header.ALIGNMENT
        offset = self.align(alignment)
        hasher, encoding = blake3(), None
        if self._compress and size >= _COMPRESS_FROM:
            encoding = self._write_compressed(blocks, size, dtype, hasher)
        else:
            for block in blocks:
                self._write_and_hash(block, hasher)
        digest = hasher.digest()
        index = self._by_digest.get(digest)
        if index is not None and self._segments[index][0] % alignment == 0:
            self._end = self._file.seek(start)
            return index
        self._by_digest[digest] = len(self._segments)
        self._segments.append((offset, size, digest, encoding))
        return len(self._segments) - 1

    def digest(self, index: int) -> bytes:
        return self._segments[index][2]

    def align(self, alignment: int) -> int:
        self._end += self._file.write(_ZEROS[: -self._end % alignment])
        return self._end

    def index(self) -> SegmentIndex:
        if len(self._segments) > MAX_SEGMENTS:
            raise SpecError("", f"expected at most {MAX_SEGMENTS} distinct weights and files")
        return SegmentIndex.of(self._segments)

    def _write_and_hash(self, block: Buffer, hasher: blake3) -> None:
        if len(block) < _HASH_BESIDE_FROM:
            hasher.update(block)
            self._end += self._file.write(block)
        else:
            finish_hashing = submit(hasher.update, block)
            self._end += self._file.write(block)
            finish_hashing()

    def _write_compressed(
        self, blocks: Iterable[Buffer], size: int, dtype: str | None, hasher: blake3
    ) -> Encoding | None:
        from modelfmt.container import compression

        scheme = compression.choose_scheme(dtype, size)
        stream, start, stored = Stream(blocks), self._end, blake3()

        def chunks() -> Iterator[Buffer]:
            for done in range(0, size, scheme.chunk_size):
                chunk = stream.take(min(scheme.chunk_size, size - done))
                hasher.update(chunk)
                yield chunk

        encode = partial(compression.encode_chunk, scheme=scheme)
        encoded: Iterable[bytes]
        if size > scheme.chunk_size:
            encoded = in_order(encode, chunks())
        else:
            (only,) = chunks()
            encoded = [small := encode(only)]
            # Raw, a small weight is a view, and a model's many biases cost no time to decode.
            if size - len(small) < min(_LEAST_SAVING, size // 3):
                self._end += self._file.write(only)
                return None
        for data in encoded:
            stored.update(data)
            self._end += self._file.write(data)
        codec, chunk_size, width = scheme
        return Encoding(codec, self._end - start, chunk_size, width, stored.digest())


Revision = tuple[Mapping[str, Model], Overview | None]
"""The models that change, by their present names, and the overview that the file is to have."""


def revise(path: str | os.PathLike[str], change: Callable[[Container], Revision]) -> None:
    """Store what `change` makes of the container as it stands once it is locked."""
    with locked(path), open(path, "r+b", buffering=0) as file, blaming_disk(path):
        with closing(FileSource(path)) as source:
            if not os.path.samestat(os.fstat(file.fileno()), os.fstat(source.fileno())):
                raise ModelError("it was replaced as it was being opened; try again")
            header, metadata = _revised(Container(source, source.head(MAX_LENGTH)), change)
        if (size := os.fstat(file.fileno()).st_size) < header.file_length:  # cut meanwhile
            raise TruncatedFileError(size, header.file_length)
        if size > header.file_length:
            file.truncate(header.file_length)
        if metadata is not None:
            _commit(file, header, metadata)


def _revised(
    container: Container, change: Callable[[Container], Revision]
) -> tuple[Header, memoryview | None]:
    """The present header, and the new metadata; None where nothing would change."""
    container.require_current_version()
    check_structure(container)
    old, header = container.metadata, container.header
    models, overview = change(container)
    # Compared as text, since 1, 1.0 and True are equal as values.
    before = ({name: old.model(name) for name in models}, old.overview)
    if repr(before) == repr((dict(models), overview)):
        return header, None
    entries = [
        ModelRecord(
            models.get(name) or old.model(name),
            old.files_by_model[name],
            old.weights[name].to_columns(),
            old.described_by_program(name),
        )
        for name in old.names
    ]
    replaced = Superseded(header.metadata_offset, header.metadata_length, header.metadata_digest)
    superseded = [*old.superseded, replaced]
    metadata, minor = encode_metadata(entries, old.files, old.segments, overview, superseded)
    return header._replace(minor=minor), metadata


def _commit(file: BinaryIO, old: Header, metadata: memoryview) -> None:
    padding = bytes(-old.file_length % ALIGNMENT)
    offset = old.file_length + len(padding)
    try:
        _write_at(file, old.file_length, padding + metadata)
    except BaseException:
        with suppress(OSError):
            file.truncate(old.file_length)
        raise
    new = old._replace(
        file_length=offset + len(metadata),
        metadata_offset=offset,
        metadata_length=len(metadata),
        metadata_digest=digest(metadata),
    )
    _write_at(file, 0, encode_header(new))


def _write_at(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    os.fsync(file.fileno())
