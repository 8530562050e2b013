"""An open container. Its header and metadata are checked at once, and its payload as it is read."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from blake3 import blake3

from modelfmt.container.header import MAX_LENGTH, Header, decode_header
from modelfmt.container.indexes import METADATA, Segment, WeightIndex, WeightLocation
from modelfmt.container.metadata import FileRecord, Metadata
from modelfmt.container.records import NEWEST_MINOR
from modelfmt.container.workers import ReadAhead, digest, hashed
from modelfmt.errors import DamagedFileError, UnsupportedFileError, in_part
from modelfmt.limits import repeats_too_much
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import Extent, LocalSource, Source

if TYPE_CHECKING:
    from modelfmt.container.signatures import Signature

MISMATCH = "its bytes do not match their digest"
_HEADER_TRIES = 4
_MAP_METADATA_FROM = 1 << 20  # Smaller metadata is quicker to read than to map.
# A weight of these sizes is worth handing to a thread, and is cheap to have read in vain.
_READ_AHEAD_SIZES = range(128 << 10, 16 << 20)


class Container:
    """Reads a container from `source`, whose first bytes are `head`.

    With `keys`, one of those public keys must have signed it. Someone could still change the file
    while it is open, so every read then returns a copy that was checked against its digest. The
    caller must leave `verify` on, and must not let `source` map the file.

    Inspection reads no payload, so `compression`, `signatures` and xxhash are imported on demand.
    """

    def __init__(
        self,
        source: Source,
        head: bytes,
        *,
        verify: bool = True,
        keys: Collection[bytes] | None = None,
    ) -> None:
        self.source = source
        self.keys = keys
        self.header = header = _read_header(source, head)
        read = self._view if header.metadata_length >= _MAP_METADATA_FROM else source.read
        data = read(header.metadata_offset, header.metadata_length)
        if digest(data) != header.metadata_digest:
            raise DamagedFileError("it does not match its digest", part=METADATA)
        self._flatbuffer = data[: header.flatbuffer_length]
        self.signature_bytes = data[header.flatbuffer_length :]
        if keys is not None:  # This comes first, so that no stranger's FlatBuffer is parsed.
            from modelfmt.container.signatures import require_signer

            require_signer(self.signatures, self.signed_message, keys)
        with in_part(METADATA):
            self.metadata = Metadata(self._flatbuffer)
        self.verifies = verify
        self.uses_checksums = keys is None and "checksums" in self.metadata.segments.columns
        """Whether a segment that is read whole is checked by its checksum, not by its digest."""
        # Only a local file gives the same bytes again. Whatever is fetched anew is checked anew.
        self._trusts_rereads = source.path is not None and keys is None
        self._verified_segments: set[int] = set()
        self._last_segment = (-1, memoryview(b""))  # The index and the bytes of the last one kept.

    @cached_property
    def content_digest(self) -> bytes:
        """The FlatBuffer's digest, which stands for all the content. Signing does not change it."""
        return digest(self._flatbuffer) if self.signature_bytes else self.header.metadata_digest

    @cached_property
    def signatures(self) -> list[Signature]:
        """The signatures as they are stored. They have not been checked."""
        from modelfmt.container.signatures import decode_signatures

        return decode_signatures(self.signature_bytes)

    @property
    def signed_message(self) -> bytes:
        from modelfmt.container.signatures import signed_message

        return signed_message(self.header, self.content_digest)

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

    def segment_blocks(self, index: int, *, thorough: bool = False) -> Iterator[Buffer]:
        """Return a segment's decoded bytes in bounded memory. Damage is raised at the end.

        With `thorough`, its checksum and the digest of its stored bytes are checked as well.
        """
        segment = self.segment(index)
        blocks: Iterator[Buffer] = self.source.blocks(segment.offset, segment.stored_size)
        if thorough and segment.checksum is not None:
            blocks = _checksummed(blocks, segment.checksum)
        if segment.encoding:
            from modelfmt.container.compression import decode_blocks

            if thorough:
                blocks = verified(blocks, segment.encoding.stored_digest)
            blocks = decode_blocks(segment, blocks)
        return verified(blocks, segment.digest) if self.verifies else blocks

    def read_weight(self, location: WeightLocation) -> memoryview:
        index, size, offset = location.segment, location.size, location.offset_in_segment
        segment = self.segment(index)
        if offset + size > segment.size:
            raise DamagedFileError("it lies outside its segment")
        if size == segment.size:
            return self._read_segment(index, segment)
        would_copy = isinstance(self.source, LocalSource) and not self.source.may_map
        if not segment.encoding and self.keys is None and (would_copy or not self.verifies):
            # A copy of the whole segment may not fit in memory, so it is checked block by block.
            self._check_once(index)
            return self.source.view(segment.offset + offset, size)
        # The other weights in this segment are likely to be next, so it is kept for them.
        last_index, data = self._last_segment
        if last_index != index:
            data = self._read_segment(index, segment)
            self._last_segment = (index, data)
        return data[offset : offset + size]

    def read_ahead(self, weights: WeightIndex) -> ReadAhead | None:
        """Return a `ReadAhead` for these weights if the container is local and compressed."""
        segments = self.metadata.segments
        if not self.source.path or "codec" not in segments.columns:
            return None

        def is_worthwhile(row: int) -> bool:
            location = weights.locate(row)
            is_candidate = location.size in _READ_AHEAD_SIZES and segments.is_filled_by(location)
            return is_candidate and segments[location.segment].encoding is not None

        return ReadAhead(
            len(weights), lambda row: self.read_weight(weights.locate(row)), is_worthwhile
        )

    def read_file(self, file: FileRecord) -> memoryview:
        self.check_file_size(file)
        if len(file.segments) == 1:
            return self._read_segment(file.segments[0], self.segment(file.segments[0]))
        from modelfmt.container.compression import allocate

        whole, end = allocate(file.size), 0
        for block in self.file_blocks(file):
            whole[end : end + len(block)] = block
            end += len(block)
        return whole.toreadonly()

    def file_blocks(self, file: FileRecord, *, thorough: bool = False) -> Iterator[Buffer]:
        """Return a file's bytes as `segment_blocks` returns a segment's."""
        self.check_file_size(file)
        segments = (self.segment_blocks(index, thorough=thorough) for index in file.segments)
        blocks = chain.from_iterable(segments)
        is_cut = len(file.segments) != 1
        return verified(blocks, file.digest) if self.verifies and is_cut else blocks

    def range_blocks(self, file: FileRecord, extent: Extent) -> Iterator[Buffer]:
        """Return a range of a file as `file_blocks` would. Only its own segments are read."""
        self.check_file_size(file)
        position = 0
        for index in file.segments:
            segment = self.segment(index)
            start, end = max(extent.offset - position, 0), min(extent.end - position, segment.size)
            if start < end:
                yield from self._blocks_within(index, segment, Extent(start, end - start))
            position += segment.size

    def _blocks_within(self, index: int, segment: Segment, extent: Extent) -> Iterator[Buffer]:
        if self._trusts_rereads and not segment.encoding:  # Other ranges of it may follow.
            self._check_once(index)
            yield from self.source.blocks(segment.offset + extent.offset, extent.size)
            return
        position = 0
        for block in self.segment_blocks(index):
            start, end = max(extent.offset - position, 0), max(extent.end - position, 0)
            yield memoryview(block)[start:end]
            position += len(block)

    def _check_once(self, index: int) -> None:
        if self.verifies and index not in self._verified_segments:
            for _ in self.segment_blocks(index):
                pass
            self._verified_segments.add(index)

    def file_offset(self, file: FileRecord) -> int | None:
        """Return where a runtime can map the file in place, or None if it cannot."""
        segment = self.segment(file.segments[0]) if len(file.segments) == 1 else None
        return None if segment is None or segment.encoding else segment.offset

    def check_file_size(self, file: FileRecord) -> None:
        """Raise unless a file's record agrees with the records of its segments."""
        sizes = {index: self.segment(index).size for index in set(file.segments)}
        if sum(sizes[index] for index in file.segments) != file.size:
            raise DamagedFileError("its segments do not add up to its size")
        if repeats_too_much(file.size, sum(sizes.values())):
            raise DamagedFileError("it repeats its segments more often than the limit")
        if len(file.segments) == 1 and self.segment(file.segments[0]).digest != file.digest:
            raise DamagedFileError("its digest is not that of its segment")

    def _view(self, offset: int, size: int) -> memoryview:
        """Return a view of the source, or with keys a copy, since a caller's buffer may change."""
        read = self.source.view if self.keys is None else self.source.read
        return memoryview(read(offset, size))

    def _read_segment(self, index: int, segment: Segment) -> memoryview:
        """Return the decoded bytes. They are a view of the file itself where that is allowed."""
        read = self.source.read if segment.encoding else self._view
        data = memoryview(read(segment.offset, segment.stored_size))
        is_verified = self._trusts_rereads and index in self._verified_segments
        must_check = self.verifies and not is_verified
        if must_check and self.uses_checksums:
            from xxhash import xxh3_64_intdigest

            _require_equal(xxh3_64_intdigest(data), segment.checksum)
        if segment.encoding:
            from modelfmt.container.compression import decode_segment

            data = decode_segment(segment, data)
        if must_check and not self.uses_checksums:
            _require_equal(digest(data), segment.digest)
        self._verified_segments.add(index)
        return data


def verified(blocks: Iterable[Buffer], expected_digest: bytes) -> Iterator[Buffer]:
    """Yield the same blocks, and then raise unless they have this digest."""
    hasher = blake3()
    yield from hashed(blocks, hasher)
    _require_equal(hasher.digest(), expected_digest)


def _checksummed(blocks: Iterable[Buffer], expected_checksum: int) -> Iterator[Buffer]:
    from xxhash import xxh3_64

    hasher = xxh3_64()
    yield from hashed(blocks, hasher)
    _require_equal(hasher.intdigest(), expected_checksum)


def _require_equal(found: bytes | int, expected: bytes | int | None) -> None:
    if found != expected:
        raise DamagedFileError(MISMATCH)


def _read_header(source: Source, head: bytes) -> Header:
    """Decode the header. One that looks damaged is read again, as an edit may be replacing it."""
    for _ in range(_HEADER_TRIES):
        try:
            return decode_header(head, source.size)
        except DamagedFileError:
            if not source.path or (reread := source.head(MAX_LENGTH)) == head:
                raise
            head = reread
    return decode_header(head, source.size)
