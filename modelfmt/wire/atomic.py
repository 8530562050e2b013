"""A file that appears whole or not at all."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import BinaryIO

from modelfmt.errors import UsageError
from modelfmt.wire.locations import STDERR, STDIN, STDOUT, descriptor_of

_BUFFER_BYTES = 64 << 10  # a larger one only makes more writes pay for a copy
_DISK_ERRORS = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write beside `path`, then take its place. On any failure, what was there stays.

    On Linux the new file has no name until it is complete, so even a kill leaves nothing behind.
    A stream, or the file behind a standard stream, is refused: its other content would be lost.
    """
    target = os.path.realpath(path)  # write through a link, as `open` would
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".modelfmt-{os.urandom(8).hex()}.tmp")
    with _blaming(path):
        old = _file_to_replace(path)
        unnamed = _open_unnamed(folder)
        file = open(temporary, "xb", _BUFFER_BYTES) if unnamed is None else unnamed  # noqa: SIM115
    try:
        with blaming_disk(path):
            yield file
        with _blaming(path):
            file.flush()
            if old is not None:
                _inherit(file.fileno(), old)
            if sync:
                os.fsync(file.fileno())
            if unnamed is not None:
                _link(file.fileno(), temporary)
            file.close()  # Windows does not rename an open file
            os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            file.close()
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if sync:
        _sync_folder(folder)


def stream_at(path: str | os.PathLike[str]) -> int | None:
    """The open stream that an output's path names, or that is redirected to the file there."""
    if (descriptor := descriptor_of(path, dash=STDOUT)) is not None:
        return descriptor
    for descriptor in (STDOUT, STDERR, STDIN):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(path)):
                return descriptor
    return None


@contextmanager
def blaming_disk(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name `path` in the error of a full disk, which names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_ERRORS and error.filename is None:
            error.filename = os.fspath(path)
        raise


@contextmanager
def _blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file that was asked for, rather than the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _file_to_replace(path: str | os.PathLike[str]) -> os.stat_result | None:
    """The status of the file at `path`, if there is one. Anything but a file is refused."""
    advice = "give the path of a file to write"
    if stream_at(path) is not None:
        raise OSError(errno.EINVAL, f"this is a stream, or one is redirected to it; {advice}")
    if not os.path.basename(path) or os.path.isdir(path):
        raise OSError(errno.EISDIR, f"this is a folder; {advice}")
    try:
        status = os.stat(os.path.realpath(path))
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, f"this is a pipe or a device; {advice}")
    return status


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """Give the new file the old one's group, permissions and owner, as far as we may."""
    if sys.platform != "win32":
        with suppress(OSError):  # any member of a group may give a file to it
            os.fchown(descriptor, -1, old.st_gid)
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        with suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, old.st_uid, -1)


def _open_unnamed(folder: str) -> BinaryIO | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # not every file system has such files
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb", _BUFFER_BYTES)
    return None


def _link(descriptor: int, path: str) -> None:
    descriptors = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(descriptor), path, src_dir_fd=descriptors)
    finally:
        os.close(descriptors)


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # Windows cannot open a folder, and some file systems cannot sync one
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
