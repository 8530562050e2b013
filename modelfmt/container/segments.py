"""Writing the payload of a container, segment by segment."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import BinaryIO

from blake3 import blake3
from xxhash import xxh3_64, xxh3_64_intdigest

from modelfmt.container import workers
from modelfmt.container.header import ALIGNMENT, LENGTH
from modelfmt.container.indexes import Encoding, Segment, SegmentIndex, SegmentRow
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import BlockReader

LARGE_SEGMENT = 1 << 20  # From this size, a segment starts on a page.
_PAGE_ALIGNMENT = 16 << 10  # This is the largest page in common use.
_COMPRESS_FROM_BYTES = 256
_MIN_BYTES_SAVED = 2 << 10
_ZEROS = bytes(_PAGE_ALIGNMENT)  # Slicing this is quicker than making padding anew.


class SegmentWriter:
    """Appends segments to the file: aligned, hashed, and each content only once.

    A model may have 100,000 small weights. For speed, `rows` therefore holds the fields of each
    `Segment` as a plain tuple, and `add` makes as few calls as it can.
    """

    def __init__(self, file: BinaryIO, *, compress: bool) -> None:
        self.rows: list[SegmentRow] = []
        self._file = file
        self._compress = compress
        self._index_by_digest: dict[bytes, int] = {}
        self._end = file.write(bytes(LENGTH))

    def add(self, data: Buffer, dtype: str | None = None) -> int:
        """Return the index of a segment with these bytes. `dtype` helps to compress them."""
        size = len(data)
        if size >= workers.PARALLEL_FROM_BYTES or (self._compress and size >= _COMPRESS_FROM_BYTES):
            return self.add_from(BlockReader([data]), size, dtype)
        digest, new_index = blake3(data).digest(), len(self.rows)
        index = self._index_by_digest.setdefault(digest, new_index)  # One lookup finds or adds it.
        if index == new_index:
            if padding := -self._end % ALIGNMENT:
                self._end += self._file.write(_ZEROS[:padding])
            self.rows.append((self._end, size, digest, None, xxh3_64_intdigest(data)))
            self._end += self._file.write(data)
        return index

    def add_compressed(self, data: bytes) -> int:
        """Do as `add` does, but compress the bytes even if the rest of the payload stays raw."""
        return self.add_from(BlockReader([data]), len(data), None, compress=True)

    def add_raw(self, data: bytes) -> int:
        """Do as `add` does, but leave the bytes raw even if the rest of the payload is not."""
        return self.add_from(BlockReader([data]), len(data), None, compress=False)

    def add_from(
        self,
        stream: BlockReader,
        size: int,
        dtype: str | None,
        *,
        page_aligned: bool = False,
        compress: bool | None = None,
    ) -> int:
        """Do as `add` does, for the next `size` bytes of a stream.

        Their digest is known only at the end, so a duplicate is written and then taken back.
        """
        alignment = _PAGE_ALIGNMENT if page_aligned or size >= LARGE_SEGMENT else ALIGNMENT
        previous_end, offset = self._end, self.align(alignment)
        hasher, checksum, encoding = blake3(), xxh3_64(), None
        if (self._compress if compress is None else compress) and size >= _COMPRESS_FROM_BYTES:
            encoding = self._write_compressed(stream, size, dtype, hasher, checksum)
        else:
            for block in stream.blocks(size):
                self._write_and_hash(block, hasher, checksum)
        digest = hasher.digest()
        index = self._index_by_digest.get(digest)
        if index is not None and self.segment(index).offset % alignment == 0:
            self._end = self._file.seek(previous_end)
            return index
        index = self._index_by_digest[digest] = len(self.rows)
        self.rows.append((offset, size, digest, encoding, checksum.intdigest()))
        return index

    def segment(self, index: int) -> Segment:
        return Segment._make(self.rows[index])

    def index(self) -> SegmentIndex:
        """Return the index of all that has been written."""
        return SegmentIndex.of(self.rows)

    def room_before_page(self) -> int:
        """Return the size of a segment that would just fill the padding before the next page."""
        return -self._end % _PAGE_ALIGNMENT // ALIGNMENT * ALIGNMENT

    def align(self, alignment: int) -> int:
        """Pad the file to a multiple of `alignment`, and return its length."""
        self._end += self._file.write(_ZEROS[: -self._end % alignment])
        return self._end

    def _write_and_hash(self, block: Buffer, hasher: blake3, checksum: xxh3_64) -> None:
        def hash_(data: Buffer) -> None:
            hasher.update(data)
            checksum.update(data)

        if len(block) < workers.PARALLEL_FROM_BYTES:
            hash_(block)
            self._end += self._file.write(block)
        else:
            finish_hashing = workers.submit(hash_, block)
            self._end += self._file.write(block)
            finish_hashing()

    def _write_compressed(
        self, stream: BlockReader, size: int, dtype: str | None, hasher: blake3, checksum: xxh3_64
    ) -> Encoding | None:
        """Write a segment, and return its encoding, or None if it was left raw.

        A segment of one chunk is left raw if compressing it saves too little. One of several chunks
        is always encoded, because it is streamed, and the saving is known only at its end.
        """
        from modelfmt.container.compression import choose_encoding, encode_chunk

        encoding = choose_encoding(dtype, size)
        encode = partial(encode_chunk, dtype=dtype, encoding=encoding)
        step = encoding.chunk_size
        lengths = (min(step, size - done) for done in range(0, size, step))
        chunks = workers.hashed(map(stream.take, lengths), hasher)
        encoded: Iterable[Buffer]
        if size > step:
            encoded = workers.parallel_map(encode, chunks)
        else:
            (raw,) = chunks
            encoded = [compressed := encode(raw)]
            # A raw weight is read as a view, with no decoding. To be worth giving that up,
            # compression must save `_MIN_BYTES_SAVED`, or a third of a small segment.
            if size - len(compressed) < min(_MIN_BYTES_SAVED, size // 3):
                checksum.update(raw)
                self._end += self._file.write(raw)
                return None
        stored_hasher = blake3()
        stored_size = sum(map(self._file.write, workers.hashed(encoded, stored_hasher, checksum)))
        self._end += stored_size
        return encoding._replace(stored_size=stored_size, stored_digest=stored_hasher.digest())
