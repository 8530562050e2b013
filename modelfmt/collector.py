"""Pausing Python's garbage collector, for work that makes very many objects and no garbage."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()  # These tell our own pauses from one that the program made.


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector, which takes a third of the time of reading a large graph."""
    if not gc.isenabled():  # If another thread has paused it, that one also resumes it.
        yield
        return
    _pauses.add(pause := object())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume_after_fork() -> None:
    """Resume it in a forked child, which lacks the thread that would have done so."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_after_fork)
