"""Compression of segments: zstd on byte planes, in independent chunks.

Plane k of a chunk holds byte k of each of its elements. The exponent bytes of trained weights take
few values, while the mantissa bytes are noise. In separate planes, the former get a short entropy
code, and the latter are stored as they are and cost no time. `Codec` in the schema has the layout.

Floats of 16 bits are first *rotated* left by one bit. That moves the sign, which is noise too, from
the top byte to the bottom one, and leaves the top byte to the exponent. Wider floats are not
rotated: for float32, that would save 0.2% of the size and add a quarter to the time of decoding.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import zstandard

from modelfmt.container.indexes import ZSTD_PLANES, ZSTD_ROTATED_PLANES, Encoding, Segment
from modelfmt.container.workers import Job, parallel_map, run_all
from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_CHUNK_BYTES
from modelfmt.model import dtypes
from modelfmt.model.values import round_up
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import BlockReader

_LENGTH = struct.Struct("<I")
_WIDTHS = (1, 2, 4, 8)
_LARGEST_CHUNK, _SMALLEST_CHUNK = 1 << 20, 128 << 10
_CHUNK_MULTIPLE = 64  # A chunk of a multiple of this size holds whole elements of any width.
_SLAB_BYTES = 32 << 20
_BEST_RATIO = 1 << 15  # At best, zstd stores a block of 128 KiB in four bytes.
_WORTHWHILE = 0.98  # A plane that shrinks less is not worth the time to decode it.

# Planes have no long matches to find, so the search is reduced to almost nothing.
_FOR_FLOATS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)
_FOR_OTHERS = zstandard.ZstdCompressionParameters.from_level(3)


class _Contexts(threading.local):
    """zstd's contexts are slow to make and cannot be shared, so each thread keeps its own."""

    def __init__(self) -> None:
        self.floats = zstandard.ZstdCompressor(compression_params=_FOR_FLOATS)
        self.others = zstandard.ZstdCompressor(compression_params=_FOR_OTHERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


class _Chunk(NamedTuple):
    """A chunk's stored planes, and the range of the decoded segment that they stand for."""

    start: int
    size: int
    planes: list[Buffer]


def choose_encoding(dtype: str | None, size: int) -> Encoding:
    """Return how to compress a segment. The writer fills in the stored size and digest."""
    width = (dtypes.bits(dtype) or 8) // 8
    if width not in _WIDTHS or size % width:
        width = 1
    # Equal chunks, and at least two where they would not be tiny, keep the cores evenly busy.
    count = max(ceil(size / _LARGEST_CHUNK), min(size // _SMALLEST_CHUNK, 2), 1)
    if count > 1:
        count += count % 2
    chunk_size = ceil(size / (count * _CHUNK_MULTIPLE)) * _CHUNK_MULTIPLE
    codec = ZSTD_ROTATED_PLANES if width == 2 and dtypes.is_float(dtype) else ZSTD_PLANES
    return Encoding(codec, chunk_size=chunk_size, element_width=width)


def encode_chunk(data: Buffer, dtype: str | None, encoding: Encoding) -> bytes:
    rotated = encoding.codec == ZSTD_ROTATED_PLANES
    compressor = _contexts.floats if dtypes.is_wide_float(dtype) else _contexts.others
    parts: list[Buffer] = []
    for plane in _split_planes(np.frombuffer(data, f"<u{encoding.element_width}"), rotated):
        frame = compressor.compress(plane.data)
        stored = frame if len(frame) < len(plane) * _WORTHWHILE else plane.data
        parts += [_LENGTH.pack(len(stored)), stored]
    return b"".join(parts)


def encode_again(segment: Segment, decoded: Iterable[Buffer], dtype: str | None) -> Iterator[bytes]:
    """Yield a compressed segment's stored bytes, made anew from its decoded ones.

    They are right only if `dtype` and the version of zstd lead to the writer's choices, so check
    them against the stored digest.
    """
    encoding, stream = _checked_encoding(segment), BlockReader(decoded)
    step = encoding.chunk_size
    chunks = (stream.take(min(step, segment.size - done)) for done in range(0, segment.size, step))
    yield from parallel_map(partial(encode_chunk, dtype=dtype, encoding=encoding), chunks)


def _split_planes(elements: Any, rotated: bool) -> list[Any]:
    """Return the byte planes of some elements, lowest first.

    A rotated plane is taken from one bit lower in each element, which takes half the time of
    rotating the elements and then splitting them.
    """

    def byte_from(bit: int) -> Any:
        plane = np.empty(len(elements), np.uint8)
        return np.right_shift(elements, bit, out=plane, casting="unsafe")

    bits, lowest = 8 * elements.itemsize, elements.astype(np.uint8)
    if not rotated:
        return [lowest, *map(byte_from, range(8, bits, 8))]
    lowest *= 2
    lowest |= byte_from(bits - 1)  # This is the sign.
    return [lowest, *map(byte_from, range(7, bits - 1, 8))]


def decode_segment(segment: Segment, stored: Buffer) -> memoryview:
    """Return a compressed segment's decoded bytes, all at once."""
    whole, jobs = plan_decoding(segment, stored, allocate)
    run_all(jobs)
    return whole.toreadonly()


def plan_decoding(
    segment: Segment, stored: Buffer, get_memory: Callable[[int], memoryview]
) -> tuple[memoryview, list[Job]]:
    """Return the memory for a segment's decoded bytes, and the independent jobs that fill it."""
    encoding = _checked_encoding(segment)
    chunks = list(_split_chunks(segment, encoding, BlockReader([stored])))
    whole = get_memory(segment.size)
    return whole, [
        partial(_decode_chunk, chunk, encoding, whole[chunk.start : chunk.start + chunk.size])
        for chunk in chunks
    ]


def decode_blocks(segment: Segment, stored: Iterable[Buffer]) -> Iterator[Buffer]:
    """Yield a compressed segment's decoded bytes chunk by chunk, in bounded memory."""
    encoding, stream = _checked_encoding(segment), BlockReader(stored)
    chunks = _split_chunks(segment, encoding, stream)
    yield from parallel_map(lambda c: _decode_chunk(c, encoding, allocate(c.size)), chunks)
    stream.finish()


def _checked_encoding(segment: Segment) -> Encoding:
    """Return a compressed segment's encoding, after checking that its numbers are possible."""
    encoding = segment.encoding
    assert encoding is not None
    codec, chunk_size, width = encoding.codec, encoding.chunk_size, encoding.element_width
    if codec not in (ZSTD_PLANES, ZSTD_ROTATED_PLANES):
        raise UnsupportedFileError(f"it uses unknown codec {codec}; upgrade modelfmt")
    if (
        width not in _WIDTHS
        or not 0 < chunk_size <= MAX_CHUNK_BYTES
        or chunk_size % width
        or segment.size % width
        or segment.size > encoding.stored_size * _BEST_RATIO
    ):
        raise DamagedFileError("its sizes are impossible for compressed data")
    return encoding


def _split_chunks(segment: Segment, encoding: Encoding, stored: BlockReader) -> Iterator[_Chunk]:
    """Yield a segment's chunks, checked but not yet decoded."""
    chunk_size, width, remaining = encoding.chunk_size, encoding.element_width, segment.stored_size
    for start in range(0, segment.size, chunk_size):
        size = min(chunk_size, segment.size - start)
        planes = []
        for _ in range(width):
            remaining -= _LENGTH.size
            length = _LENGTH.unpack(stored.take(_LENGTH.size))[0] if remaining >= 0 else 0
            remaining -= length
            if remaining < 0 or length > size // width:
                raise DamagedFileError("a compressed chunk is longer than it can be")
            planes.append(stored.take(length))
            _check_frame(planes[-1], size // width)
        yield _Chunk(start, size, planes)
    if remaining:
        raise DamagedFileError("bytes follow its last compressed chunk")


def _decode_chunk(chunk: _Chunk, encoding: Encoding, into: memoryview) -> memoryview:
    width = encoding.element_width
    planes = [_decode_plane(plane, chunk.size // width) for plane in chunk.planes]
    elements = np.frombuffer(into, f"<u{width}")
    if width == 1:
        elements[:] = planes[0]
    else:
        _join_planes(planes, elements)
    if encoding.codec == ZSTD_ROTATED_PLANES:
        signs = elements << (8 * width - 1)
        elements >>= 1
        elements |= signs
    return into


def allocate(size: int) -> memoryview:
    """Return memory that is not touched, and so costs nothing, until it is written."""
    try:
        return np.empty(size, np.uint8).data
    except (MemoryError, ValueError) as error:
        raise UnsupportedFileError(f"its {size} bytes do not fit in memory") from error


class Slabs:
    """Hands out memory for many segments from a few large allocations.

    numpy uses huge pages only for large allocations, and they are three times as quick to fill. A
    slab is freed only when all of its arrays are, so it is much smaller than a model.
    """

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def allocate(self, size: int) -> memoryview:
        if size >= _SLAB_BYTES // 4:
            return allocate(size)
        if size > len(self._free):
            self._free = allocate(_SLAB_BYTES)
        taken, self._free = self._free[:size], self._free[round_up(size, _CHUNK_MULTIPLE) :]
        return taken


def _join_planes(planes: Sequence[Any], into: Any = None) -> Any:
    """Return the elements that planes make up. Joining halves beats a strided copy of each."""
    if len(planes) == 1:
        return planes[0]
    half = len(planes) // 2
    joined = np.multiply(_join_planes(planes[half:]), 256**half, dtype=f"<u{len(planes)}", out=into)
    joined |= _join_planes(planes[:half])
    return joined


def _check_frame(plane: Buffer, count: int) -> None:
    """Raise unless a plane is raw or declares `count` bytes. zstd allocates what it declares."""
    try:
        if len(plane) != count and zstandard.frame_content_size(plane) != count:
            raise DamagedFileError("a compressed chunk does not decode to its declared size")
    except zstandard.ZstdError as error:
        raise DamagedFileError("a compressed chunk is not a zstd frame") from error


def _decode_plane(plane: Buffer, count: int) -> Any:
    try:
        if len(plane) != count:
            plane = _contexts.decompressor.decompress(plane, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise DamagedFileError("a compressed chunk does not decode to its declared size") from error
    return np.frombuffer(plane, np.uint8)
