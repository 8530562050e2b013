"""An open container: its header and metadata, and its payload checked on the way out."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

from blake3 import blake3

from modelfmt.container.header import MAX_LENGTH, Header, decode_header
from modelfmt.container.indexes import METADATA, Segment, WeightLocation
from modelfmt.container.metadata import FileRecord, Metadata
from modelfmt.container.records import NEWEST_MINOR
from modelfmt.container.workers import digest, hashed, in_order
from modelfmt.errors import DamagedFileError, UnsupportedFileError, in_part
from modelfmt.limits import repeats_too_much
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import LocalSource, Source, Stream

_HEADER_TRIES = 4
_READ_AHEAD_SIZES = range(128 << 10, 16 << 20)


class Container:
    def __init__(self, source: Source, head: bytes, *, verify: bool = True) -> None:
        self.source = source
        self.header = header = _settled_header(source, head)
        data = source.read(header.metadata_offset, header.metadata_length)
        if digest(data) != header.metadata_digest:
            raise DamagedFileError("it does not match its digest", part="the metadata")
        with in_part(METADATA):
            self.metadata = Metadata(data)
        self._verify = verify
        self._checked: set[int] = set()
        self._latest: tuple[int, memoryview] | None = None

    def require_current_version(self) -> None:
        if self.header.minor > NEWEST_MINOR:
            raise UnsupportedFileError(
                f"its format version, 1.{self.header.minor}, is newer than this release's, so "
                "writing it again would lose fields; upgrade modelfmt"
            )

    def segment(self, index: int) -> Segment:
        segment = self.metadata.segments[index]
        end = segment.offset + segment.stored_size
        if segment.offset < self.header.length or end > self.header.metadata_offset:
            raise DamagedFileError(f"segment {index} lies outside the payload")
        return segment

    def read_segment(self, index: int) -> memoryview:
        """The decoded bytes: a view of the file itself, unless they are compressed or remote."""
        segment = self.segment(index)
        if segment.encoding:
            data = _decode(segment, self.source.unmapped_view(segment.offset, segment.stored_size))
        else:
            data = self.source.view(segment.offset, segment.stored_size)
        # Only a local file gives the same bytes again; whatever is fetched anew is checked anew.
        if self._verify and not (index in self._checked and self.source.path):
            _compare(digest(data), segment.digest)
            self._checked.add(index)
        return data

    def segment_blocks(self, index: int, *, thorough: bool = False) -> Iterator[Buffer]:
        """The decoded bytes in bounded memory. Damage is only known, and raised, after the last.

        `thorough` also checks the stored bytes of a compressed segment.
        """
        segment = self.segment(index)
        blocks: Iterable[Buffer] = self.source.blocks(segment.offset, segment.stored_size)
        if segment.encoding:
            if thorough:
                blocks = checked(blocks, segment.encoding.stored_digest)
            blocks = _decode_blocks(segment, blocks)
        return checked(blocks, segment.digest) if self._verify else iter(blocks)

    def read_weight(self, location: WeightLocation) -> memoryview:
        segment = self.segment(location.segment)
        if location.offset + location.size > segment.size:
            raise DamagedFileError("it lies outside its segment")
        if location.size == segment.size:
            return self.read_segment(location.segment)
        is_copied = isinstance(self.source, LocalSource) and not self.source.may_map
        if not segment.encoding and (is_copied or not self._verify):
            # A copy of the whole segment may not fit in memory, so it is checked block by block.
            if self._verify and location.segment not in self._checked:
                deque(self.segment_blocks(location.segment), maxlen=0)
                self._checked.add(location.segment)
            return self.source.view(segment.offset + location.offset, location.size)
        # Its neighbours in an uncut file are likely to be next: do not fetch it again for each.
        latest = self._latest
        if latest is None or latest[0] != location.segment:
            latest = self._latest = (location.segment, self.read_segment(location.segment))
        return latest[1][location.offset : location.offset + location.size]

    def is_worth_reading_ahead(self, location: WeightLocation) -> bool:
        """Whether a weight takes long enough to hand to a thread, and is small enough to waste."""
        if location.size not in _READ_AHEAD_SIZES or location.segment >= len(
            self.metadata.segments
        ):
            return False
        segment = self.metadata.segments[location.segment]
        return bool(self.source.path and segment.encoding and location.size == segment.size)

    def read_file(self, file: FileRecord) -> memoryview:
        self.check_file_size(file)
        if len(file.segments) == 1:
            return self.read_segment(file.segments[0])
        from modelfmt.container.compression import allocate

        whole, end = allocate(file.size), 0
        for block in self.file_blocks(file):
            whole[end : end + len(block)] = block
            end += len(block)
        return whole.toreadonly()

    def file_blocks(self, file: FileRecord, *, thorough: bool = False) -> Iterator[Buffer]:
        self.check_file_size(file)
        blocks = (
            block
            for index in file.segments
            for block in self.segment_blocks(index, thorough=thorough)
        )
        return checked(blocks, file.digest) if self._verify and len(file.segments) != 1 else blocks

    def file_offset(self, file: FileRecord) -> int | None:
        """Where a runtime can map the file in place, if it can."""
        segment = self.segment(file.segments[0]) if len(file.segments) == 1 else None
        return None if segment is None or segment.encoding else segment.offset

    def check_file_size(self, file: FileRecord) -> None:
        sizes = {index: self.segment(index).size for index in set(file.segments)}
        if sum(sizes[index] for index in file.segments) != file.size:
            raise DamagedFileError("its segments do not add up to its size")
        if repeats_too_much(file.size, sum(sizes.values())):
            raise DamagedFileError("it repeats its segments more often than the limit")
        if len(file.segments) == 1 and self.segment(file.segments[0]).digest != file.digest:
            raise DamagedFileError("its digest is not that of its segment")


def checked(blocks: Iterable[Buffer], expected: bytes) -> Iterator[Buffer]:
    hasher = blake3()
    yield from hashed(blocks, hasher)
    _compare(hasher.digest(), expected)


def _compare(found: bytes, expected: bytes) -> None:
    if found != expected:
        raise DamagedFileError("its bytes do not match their digest")


def _settled_header(source: Source, head: bytes) -> Header:
    """An editor may be replacing the header as we read it. Then the next read differs."""
    for _ in range(_HEADER_TRIES):
        try:
            return decode_header(head, source.size)
        except DamagedFileError:
            if source.path is None or head == (head := source.head(MAX_LENGTH)):
                raise
    return decode_header(head, source.size)


def _decode(segment: Segment, stored: memoryview) -> memoryview:
    from modelfmt.container import compression

    scheme = compression.scheme_of(segment)
    chunks = list(compression.split_chunks(segment, Stream([stored]).take))
    whole = compression.allocate(segment.size)

    def decode(chunk: compression.Chunk) -> None:
        compression.decode_chunk(chunk, scheme, whole[chunk.start : chunk.start + chunk.size])

    list((in_order if len(chunks) > 1 else map)(decode, chunks))
    return whole.toreadonly()


def _decode_blocks(segment: Segment, stored: Iterable[Buffer]) -> Iterator[Buffer]:
    from modelfmt.container import compression

    scheme, stream = compression.scheme_of(segment), Stream(stored)
    chunks = compression.split_chunks(segment, stream.take)
    yield from in_order(lambda chunk: compression.decode_chunk(chunk, scheme), chunks)
    stream.finish()
