"""Pausing Python's garbage collector, for work that makes very many objects and no garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector, which takes a third of the time of reading a large graph."""
    if not gc.isenabled():  # If another thread has paused it, that one also resumes it.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
