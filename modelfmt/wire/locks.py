"""One editor or repacker of a file at a time, across processes. Readers take no lock."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from modelfmt.errors import UsageError
from modelfmt.wire.source import descriptor_of


def locked(path: str | os.PathLike[str]) -> AbstractContextManager[None]:
    """Wait for the right to change the file at `path`, and hold it."""
    if descriptor_of(path) is not None:
        raise UsageError(f"{os.fspath(path)}: a stream cannot be edited; give the path of a file")
    return _locked(path)


if sys.platform == "win32":
    import msvcrt

    @contextmanager
    def _locked(path: str | os.PathLike[str]) -> Iterator[None]:
        # An open file cannot be replaced here, so the lock is on a neighbour.
        lock_path = os.path.realpath(path) + ".lock"
        try:
            with open(lock_path, "wb") as lock:
                while True:
                    try:
                        msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
                        break
                    except OSError as error:
                        if error.errno != errno.EDEADLOCK:  # which it reports after ten seconds
                            raise
                try:
                    yield
                finally:
                    msvcrt.locking(lock.fileno(), msvcrt.LK_UNLCK, 1)
        finally:
            with suppress(OSError):  # it stays while another process waits on it
                os.unlink(lock_path)

else:
    import fcntl

    @contextmanager
    def _locked(path: str | os.PathLike[str]) -> Iterator[None]:
        while True:
            descriptor = _open_to_lock(path)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Whoever held the lock may have put another file in this one's place.
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    yield
                    return
            finally:
                with suppress(OSError):  # a forked child shares the lock, so closing is not enough
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)

    def _open_to_lock(path: str | os.PathLike[str]) -> int:
        try:
            return os.open(path, os.O_RDWR | os.O_NONBLOCK)  # NFS locks only what is open to write
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EISDIR, errno.EROFS):
                raise
            return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
