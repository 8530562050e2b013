"""Appends segments to a container that is being written: aligned, hashed, each content once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import BinaryIO

from blake3 import blake3

from modelfmt.container import header
from modelfmt.container.segment_index import Encoding, SegmentIndex
from modelfmt.container.workers import in_order, submit
from modelfmt.errors import SpecError
from modelfmt.limits import MAX_SEGMENTS
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import Stream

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
