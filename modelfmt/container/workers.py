"""The threads that compress, decompress and hash. Each of those releases the GIL."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, TypeVar

from blake3 import blake3

from modelfmt.wire.locations import Buffer

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Item = TypeVar("Item")
Result = TypeVar("Result")

_NAME = "modelfmt-worker"
_MOST_WORKERS = 16  # memory is the limit well before this, and each holds chunks of its own


@cache
def core_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_WORKERS)


@cache
def _pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(core_count(), thread_name_prefix=_NAME)


def submit(work: Callable[[Item], Result], item: Item) -> Callable[[], Result]:
    """Start `work(item)` on another core, and give a function that waits for its result."""
    try:
        return _pool().submit(work, item).result
    except RuntimeError as error:
        # Pools take no work once the main thread ends, though a save may be running beside it.
        if "shutdown" not in str(error):
            raise
        return partial(work, item)


def on_worker() -> bool:
    """Work there is one of several already, and must not wait on the pool that it occupies."""
    return threading.current_thread().name.startswith(_NAME)


def in_order(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on all cores, with a bounded number of items under way."""
    if on_worker():
        yield from map(work, items)
        return
    pending: deque[Callable[[], Result]] = deque()
    for item in items:
        pending.append(submit(work, item))
        if len(pending) > 2 * core_count():
            yield pending.popleft()()
    while pending:
        yield pending.popleft()()


def after_fork(forget: Callable[[], object]) -> None:
    """A forked child has none of its parent's threads, and would wait on them for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forget)


after_fork(_pool.cache_clear)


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


_ROWS_LOOKED_AT = 256
_SPARE_JOBS = 6  # beyond one a core, so that a large weight does not leave the others idle


class ReadAhead:
    def __init__(
        self,
        count: int,
        read: Callable[[int], memoryview | None],
        is_worth_it: Callable[[int], bool],
    ) -> None:
        self._count = count
        self._read = read
        self._is_worth_it = is_worth_it
        self._pending: dict[int, Callable[[], memoryview | None]] = {}
        self._last = self._next = -2
        # Only the thread that began is served: others bring their own cores, and a forked child
        # has no worker to finish what is pending.
        self._owner = (os.getpid(), threading.get_ident())

    def read(self, row: int) -> memoryview | None:
        if self._owner != (os.getpid(), threading.get_ident()):
            return self._read(row)
        started = self._pending.pop(row, None)
        if row == self._last + 1:
            self._start_more(row)
        else:
            self._pending.clear()
            self._next = row + 1
        self._last = row
        return started() if started else self._read(row)

    def _start_more(self, row: int) -> None:
        self._next = max(self._next, row + 1)
        end = min(self._count, row + _ROWS_LOOKED_AT)
        while self._next < end and len(self._pending) < core_count() + _SPARE_JOBS:
            if self._is_worth_it(self._next):
                self._pending[self._next] = submit(self._read, self._next)
            self._next += 1
