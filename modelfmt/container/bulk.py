"""Reading many segments at once, as loading a whole model does.

The segments are mapped together, and then checked and decompressed on all cores. A model may have
100,000 small segments, so they are handled by their columns rather than one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import add, le
from typing import Any

from blake3 import blake3
from xxhash import xxh3_64_intdigest

from modelfmt.container.indexes import METADATA, RAW
from modelfmt.container.reader import MISMATCH, Container
from modelfmt.container.workers import DIGEST_BYTES, Job, run_all
from modelfmt.errors import DamagedFileError
from modelfmt.wire.flatbuffer import checked_index
from modelfmt.wire.private import private_views

Blame = Callable[[int], AbstractContextManager[object]]
"""Given a segment's index, returns a context that adds the name of its weight to any error."""

_HOLDS_GIL_UP_TO = 64 << 10  # xxhash lets other threads run only while it hashes more than this.


def load_segments(container: Container, indices: Sequence[int], blame: Blame) -> list[memoryview]:
    """Return the decoded bytes of some segments, checked and writable. `indices` must ascend."""
    columns = container.metadata.segments.columns
    views = _stored_bytes(container, indices)
    if container.verifies and container.uses_checksums:
        checksums = columns["checksums"]
        _check(views, indices, xxh3_64_intdigest, [checksums[index] for index in indices], blame)
    if "codec" in columns:
        _decompress(container, views, indices, blame)
    if container.verifies and not container.uses_checksums:
        starts = (index * DIGEST_BYTES for index in indices)
        digests = [columns["digests"][start : start + DIGEST_BYTES] for start in starts]
        _check(views, indices, lambda data: blake3(data).digest(), digests, blame)
    return views


def _stored_bytes(container: Container, indices: Sequence[int]) -> list[memoryview]:
    if not indices:
        return []
    segments, header = container.metadata.segments, container.header
    checked_index(indices[-1], len(segments))
    all_offsets, all_sizes = segments.columns["offset"], segments.stored_sizes()
    offsets = [all_offsets[index] for index in indices]
    sizes = [all_sizes[index] for index in indices]
    ends = [header.length, *map(add, offsets, sizes)]
    if not all(map(le, ends, [*offsets, header.metadata_offset])):
        raise DamagedFileError("the segments overlap, or lie outside the payload", part=METADATA)
    return private_views(container.source, offsets, sizes)


def _check(
    views: Sequence[memoryview],
    indices: Sequence[int],
    hash_: Callable[[memoryview], object],
    expected: Sequence[Any],
    blame: Blame,
) -> None:
    """Hash the largest first, so that the cores finish together. The small ones are one job."""

    def check(positions: Sequence[int]) -> None:
        for position in positions:
            if hash_(views[position]) != expected[position]:
                with blame(indices[position]):
                    raise DamagedFileError(MISMATCH)

    sizes = list(map(len, views))
    large = [position for position, size in enumerate(sizes) if size > _HOLDS_GIL_UP_TO]
    small = [position for position, size in enumerate(sizes) if size <= _HOLDS_GIL_UP_TO]
    large.sort(key=sizes.__getitem__, reverse=True)
    groups = [[position] for position in large]
    # The small ones hold the GIL, so they are hashed while another core is busy with the largest.
    groups.insert(1, small)
    run_all([partial(check, group) for group in groups])


def _decompress(
    container: Container, views: list[memoryview], indices: Sequence[int], blame: Blame
) -> None:
    """Replace the stored bytes of each compressed segment by its decoded ones."""
    from modelfmt.container.compression import Slabs, plan_decoding

    def run(index: int, job: Job) -> None:
        with blame(index):
            job()

    codecs, slabs, jobs = container.metadata.segments.columns["codec"], Slabs(), []
    for position, index in enumerate(indices):
        if codecs[index] != RAW:
            with blame(index):
                segment = container.segment(index)
                views[position], chunks = plan_decoding(segment, views[position], slabs.allocate)
            jobs += [partial(run, index, chunk) for chunk in chunks]
    run_all(jobs)
