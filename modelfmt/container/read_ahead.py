"""Reads the next weights on other cores, once a caller is seen to take them in order.

Most weights are too small to split between cores, so decompressing a whole model is only parallel
if several are decoded at once.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from modelfmt.container.workers import core_count, submit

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
