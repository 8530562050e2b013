"""Work on other cores: a pool of threads, BLAKE3 digests, and reading ahead.

Hashing, compressing and decompressing all release the GIL, so threads are enough. A forked child
has none of its parent's threads, so everything here starts afresh after a fork.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, TypeVar

from blake3 import blake3

from modelfmt.wire.locations import Buffer

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from xxhash import xxh3_64

Item = TypeVar("Item")
Result = TypeVar("Result")
Job = Callable[[], object]

DIGEST_BYTES = 32
PARALLEL_FROM_BYTES = 256 << 10  # For less, handing over to a thread costs more than it saves.
_THREAD_NAME = "modelfmt-worker"
_MAX_WORKERS = 16  # Memory is the bottleneck well before this, and each worker holds its chunks.
_ROWS_AHEAD = 256
_SPARE_JOBS = 6  # These keep the other cores busy while one works on a large weight.
_fork_depth = 0  # This tells a process from its ancestors. A process id might have been reused.


@cache
def _core_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MAX_WORKERS)


@cache
def _pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_core_count(), thread_name_prefix=_THREAD_NAME)


def _after_fork() -> None:
    global _fork_depth
    _fork_depth += 1
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def submit(work: Callable[[Item], Result], item: Item) -> Callable[[], Result]:
    """Start `work(item)` on another core, and return a function that waits for its result."""
    try:
        return _pool().submit(work, item).result
    except RuntimeError as error:
        # A pool takes no work once the main thread has ended, but another may still be saving.
        if "shutdown" not in str(error):
            raise
        return partial(work, item)


def parallel_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Do as `map` does, on all cores. Only a bounded number of items are under way at once."""
    if _is_worker():  # A worker must not wait on the pool that it occupies.
        yield from map(work, items)
        return
    pending: deque[Callable[[], Result]] = deque()
    for item in items:
        pending.append(submit(work, item))
        if len(pending) > 2 * _core_count():
            yield pending.popleft()()
    while pending:
        yield pending.popleft()()


def run_all(jobs: Sequence[Job]) -> None:
    """Run the jobs on all cores, this one included. Each core takes the next job that is left."""
    left = deque(jobs)

    def work(_: object) -> None:
        try:
            while job := _pop(left):
                job()
        finally:
            left.clear()  # After an error or an interrupt, the other cores stop too.

    helpers = 0 if _is_worker() else min(_core_count(), len(jobs)) - 1
    waits = [submit(work, None) for _ in range(helpers)]
    work(None)
    for wait in waits:
        wait()


def _pop(items: deque[Item]) -> Item | None:
    try:
        return items.popleft()
    except IndexError:
        return None


def _is_worker() -> bool:
    return threading.current_thread().name.startswith(_THREAD_NAME)


def digest(data: Buffer) -> bytes:
    """Return the BLAKE3 of these bytes. Many bytes are hashed on all cores, if those are free."""
    if len(data) >= PARALLEL_FROM_BYTES and not _is_worker():
        hasher, lock = _parallel_hasher(_fork_depth)
        if lock.acquire(blocking=False):
            try:
                hasher.reset()
                return hasher.update(data).digest()
            finally:
                lock.release()
    return blake3(data).digest()


@cache
def _parallel_hasher(fork_depth: int) -> tuple[blake3, threading.Lock]:
    """Return a process's hasher, which has threads of its own, and the lock for using it.

    The hasher is kept because starting its threads costs more than a digest. BLAKE3's shared pool
    is not used, because it would hang in a forked child. Freeing the parent's hasher would hang the
    child too, so the cache keeps that hasher, and `fork_depth` gives the child a new one.
    """
    return blake3(max_threads=_core_count()), threading.Lock()


def digest_of_blocks(blocks: Iterable[Buffer]) -> bytes:
    hasher = blake3()
    for block in blocks:
        hasher.update(block)
    return hasher.digest()


def hashed(blocks: Iterable[Buffer], *hashers: blake3 | xxh3_64) -> Iterator[Buffer]:
    """Yield the same blocks, and give each to the hashers as it passes."""
    for block in blocks:
        for hasher in hashers:
            hasher.update(block)
        yield block


class ReadAhead:
    """Reads the next weights on other cores, once a caller is seen to take them in order.

    Most weights are too small to split between cores, so decompressing a whole model is parallel
    only if several are decoded at once. Only the thread that created this object is served. Other
    threads bring their own cores, and a forked child has no worker to finish what is pending.
    """

    def __init__(
        self, count: int, read: Callable[[int], memoryview], is_worthwhile: Callable[[int], bool]
    ) -> None:
        self._count = count
        self._read = read
        self._is_worthwhile = is_worthwhile
        self._pending: dict[int, Callable[[], memoryview]] = {}
        self._last_row = self._next_row = -2  # Not even row 0 follows this.
        self._owner = (os.getpid(), threading.get_ident())

    def take(self, row: int) -> Callable[[], memoryview] | None:
        """Note that `row` is wanted. If it is being read, return a function that waits for it."""
        if self._owner != (os.getpid(), threading.get_ident()):
            return None
        started = self._pending.pop(row, None)
        if row == self._last_row + 1:
            self._start_after(row)
        else:
            self._pending.clear()
            self._next_row = row + 1
        self._last_row = row
        return started

    def _start_after(self, row: int) -> None:
        self._next_row = max(self._next_row, row + 1)
        end = min(self._count, row + _ROWS_AHEAD)
        while self._next_row < end and len(self._pending) < _core_count() + _SPARE_JOBS:
            if self._is_worthwhile(self._next_row):
                self._pending[self._next_row] = submit(self._read, self._next_row)
            self._next_row += 1
