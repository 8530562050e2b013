"""Ranges of a file as memory that the caller may write to, without changing the file.

A large local file is mapped copy-on-write, so a page is copied only if it is written. Each call
maps the file anew, and so its result shares nothing with that of another.
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Hashable, Sequence
from contextlib import suppress

from modelfmt.errors import UnsupportedFileError
from modelfmt.limits import repeats_too_much
from modelfmt.wire.source import Extent, LocalSource, Source

_MAP_FROM_BYTES = 1 << 20  # A smaller file is read, since a mapping holds on to a descriptor.


def private_views(source: Source, offsets: Sequence[int], sizes: Sequence[int]) -> list[memoryview]:
    """Return a writable view of each range. Ranges that overlap may share their memory."""
    if not offsets:
        return []
    ranges = list(zip(offsets, sizes, strict=True))
    end = max(offset + size for offset, size in ranges)
    source.require(0, end)
    if isinstance(source, LocalSource) and end < _MAP_FROM_BYTES:
        whole = memoryview(bytearray(source.read(0, end)))
    elif isinstance(source, LocalSource) and source.may_map:
        whole = _map(source, end)
    else:
        return _copies(source, ranges)
    return [whole[offset : offset + size] for offset, size in ranges]


def _map(source: LocalSource, size: int) -> memoryview:
    source.read(size - 1, 1)  # This raises the right error if the file has been truncated.
    mapping = mmap.mmap(source.fileno(), size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):  # Not every kernel has huge pages. They make a cold read quicker.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def _copies(source: Source, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
    """Read each distinct range once, in order, which takes few requests if the file is remote."""
    distinct = sorted(set(ranges))
    _require_proportion(sum(size for _, size in distinct), source.size)
    blocks = source.gather([Extent(*each) for each in distinct])
    copies = {each: memoryview(bytearray(b)) for each, b in zip(distinct, blocks, strict=True)}
    return [copies[each] for each in ranges]


def unshare(
    views: list[memoryview], owners: Sequence[Hashable], offsets: Sequence[int], file_size: int
) -> None:
    """Replace each view that overlaps another by a copy.

    View `i` starts at `offsets[i]` in the file or segment `owners[i]`. The copies are limited by
    `file_size` and not by the views' sizes, which a small compressed file can make huge.
    """
    ends: dict[Hashable, int] = {}
    overlapping = []
    for index in sorted(range(len(views)), key=offsets.__getitem__):
        if offsets[index] < ends.get(owners[index], 0):
            overlapping.append(index)
        else:
            ends[owners[index]] = offsets[index] + len(views[index])
    _require_proportion(sum(len(views[index]) for index in overlapping), file_size)
    for index in overlapping:
        views[index] = memoryview(bytearray(views[index]))


def _require_proportion(copied_bytes: int, file_size: int) -> None:
    if repeats_too_much(copied_bytes, file_size):
        raise UnsupportedFileError(
            "its weights repeat the same bytes more often than the limit; read them one by one"
        )
