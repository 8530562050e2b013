"""BLAKE3 digests, on all cores where that pays."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator

from blake3 import blake3

from modelfmt.container.workers import after_fork, core_count, on_worker
from modelfmt.wire.locations import Buffer

DIGEST_BYTES = 32
_PARALLEL_FROM = 256 << 10


class _ParallelHasher:
    """A hasher with threads of its own, kept because starting them costs more than a digest.

    BLAKE3's shared pool would be simpler, but it hangs in a forked child.
    """

    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self._hasher: blake3 | None = None

    def digest(self, data: Buffer) -> bytes:
        self._hasher = self._hasher or blake3(max_threads=core_count())
        self._hasher.reset()
        return self._hasher.update(data).digest()


# Only the last is used. A parent's is never freed, since that would wait for its threads.
_hashers = [_ParallelHasher()]
after_fork(lambda: _hashers.append(_ParallelHasher()))


def digest(data: Buffer) -> bytes:
    hasher = _hashers[-1]
    if len(data) < _PARALLEL_FROM or on_worker() or not hasher.in_use.acquire(blocking=False):
        return blake3(data).digest()
    try:
        return hasher.digest(data)
    finally:
        hasher.in_use.release()


def digest_of_blocks(blocks: Iterable[Buffer]) -> bytes:
    hasher = blake3()
    for block in blocks:
        hasher.update(block)
    return hasher.digest()


def hashed(blocks: Iterable[Buffer], hasher: blake3) -> Iterator[Buffer]:
    """The same blocks, each given to `hasher` as it passes."""
    for block in blocks:
        hasher.update(block)
        yield block
