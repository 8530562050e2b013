"""Changing files safely: a new file appears whole or not at all, and editors take turns."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from modelfmt.wire.locations import STDERR, STDIN, STDOUT, PathLike, descriptor_of

_BUFFER_BYTES = 64 << 10  # A larger buffer only makes more writes pay for a copy.
_PARTIAL_SUFFIX = ".modelfmt-partial"
_MAX_NAME_BYTES = 255
_DISK_ERRORS = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))


@contextmanager
def atomic_write(path: PathLike, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a new file, which replaces `path` at the end. On any failure, what was there stays.

    On Linux the new file has no name until it is complete, so even a kill leaves nothing behind.
    A stream, or the file behind a standard stream, is refused: its other content would be lost.
    """
    target = os.path.realpath(path)  # A link is written through, as `open` would do.
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".modelfmt-{os.urandom(8).hex()}.tmp")
    with _blaming_path(path):
        old = _file_to_replace(path)
        unnamed = _open_unnamed(folder)
        file = open(temporary, "xb", _BUFFER_BYTES) if unnamed is None else unnamed  # noqa: SIM115
    try:
        with blaming_disk(path):
            yield file
        with _blaming_path(path):
            file.flush()
            if old is not None:
                _copy_permissions(file.fileno(), old)
            if sync:
                os.fsync(file.fileno())
            if unnamed is not None:
                with _opened_folder("/proc/self/fd") as descriptors:
                    os.link(str(file.fileno()), temporary, src_dir_fd=descriptors)
            file.close()  # Windows does not rename an open file.
            os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            file.close()
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if sync:
        _sync_folder(folder)


@contextmanager
def resumable_write(path: PathLike) -> Iterator[BinaryIO]:
    """Do as `atomic_write` does, but keep the unfinished file for the next attempt to go on with.

    The file lies beside `path`, is open for reading too, and has whatever an earlier attempt left
    in it. If it is empty at the end, it is removed and `path` stays as it is. While one process
    has it open, another gets a `BlockingIOError`.
    """
    target = os.path.realpath(path)
    partial = partial_path(target)
    with _blaming_path(path):
        old = _file_to_replace(path)
    # Others get no more access than the old file gives them, and we must be able to open it again.
    mode = 0o666 if old is None else old.st_mode & 0o666 | 0o600
    try:
        file = _open_partial(partial, mode)
    except OSError as error:
        if not os.path.lexists(partial):  # It could not be made, so name the user's own path.
            error.filename = os.fspath(path)
        raise
    try:
        try:
            with blaming_disk(path):
                yield file
        finally:
            if is_empty := os.fstat(file.fileno()).st_size == 0:
                _close_on_windows(file)
                with suppress(OSError):
                    os.unlink(partial)
        if not is_empty:
            with _blaming_path(path):
                file.flush()
                os.fsync(file.fileno())
                if old is not None:
                    _copy_permissions(file.fileno(), old)
                _close_on_windows(file)
                os.replace(partial, target)
            _sync_folder(os.path.dirname(target))
    finally:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            file.close()


def partial_path(path: PathLike) -> str:
    """Return where `resumable_write` keeps its unfinished file."""
    folder, name = os.path.split(os.path.realpath(path))
    stem = os.fsencode(name)[: _MAX_NAME_BYTES - len(_PARTIAL_SUFFIX)].decode(errors="ignore")
    return os.path.join(folder, stem + _PARTIAL_SUFFIX)


def _open_partial(path: str, mode: int) -> BinaryIO:
    """Open or create an unfinished file, and lock it."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), mode)

    while True:
        with suppress(FileNotFoundError):
            _require_own_file(path)
        with ExitStack() as unless_locked:
            file = unless_locked.enter_context(open(path, "r+b", _BUFFER_BYTES, opener=opener))
            if not _try_to_lock(file.fileno()):
                raise OSError(errno.EAGAIN, "another process is writing it; try again later", path)
            # Whoever held the lock may have renamed or removed the file.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), os.lstat(path)):
                    unless_locked.pop_all()
                    return file


def _require_own_file(path: str) -> None:
    """Refuse a link, which leads to other data, and a stranger's file in a folder such as /tmp."""
    status, folder = os.lstat(path), os.stat(os.path.dirname(path))
    is_foreign = False
    if sys.platform != "win32" and folder.st_mode & stat.S_ISVTX:
        is_foreign = status.st_uid not in (os.geteuid(), folder.st_uid)
    if is_foreign or not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        raise OSError(errno.EEXIST, "this is not a plain file of your own; delete it first", path)


def _close_on_windows(file: BinaryIO) -> None:
    """Close a file that is about to be renamed or removed, as Windows requires.

    Elsewhere it stays open, so that it stays locked until that is done.
    """
    if sys.platform == "win32":
        file.close()


def _sync_folder(path: str) -> None:
    # Windows cannot open a folder, and some file systems cannot sync one.
    with suppress(OSError), _opened_folder(path) as descriptor:
        os.fsync(descriptor)


def descriptor_at(path: PathLike) -> int | None:
    """Return the open stream that an output's path names, or that is redirected to that file."""
    if (descriptor := descriptor_of(path, dash=STDOUT)) is not None:
        return descriptor
    for descriptor in (STDOUT, STDERR, STDIN):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(path)):
                return descriptor
    return None


@contextmanager
def blaming_disk(path: PathLike) -> Iterator[None]:
    """Name `path` in the error of a full disk, which names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_ERRORS and error.filename is None:
            error.filename = os.fspath(path)
        raise


@contextmanager
def _blaming_path(path: PathLike) -> Iterator[None]:
    """Name the file that was asked for, rather than the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _file_to_replace(path: PathLike) -> os.stat_result | None:
    """Return the status of the file at `path`, or None. Anything but a regular file is refused."""
    advice = "give the path of a file to write"
    if descriptor_at(path) is not None:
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


def _copy_permissions(descriptor: int, old: os.stat_result) -> None:
    """Give the new file the old one's group, permissions and owner, as far as we may."""
    if sys.platform != "win32":
        with suppress(OSError):  # Only a member of a group may give a file to it.
            os.fchown(descriptor, -1, old.st_gid)
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        with suppress(OSError):  # Only root may give a file away.
            os.fchown(descriptor, old.st_uid, -1)


def _open_unnamed(folder: str) -> BinaryIO | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # Not every file system has unnamed files.
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb", _BUFFER_BYTES)
    return None


@contextmanager
def _opened_folder(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


if sys.platform == "win32":
    import msvcrt

    @contextmanager
    def locked(path: PathLike) -> Iterator[None]:
        """Wait for the right to change the file at `path`, and hold it."""
        # An open file cannot be replaced here, so the lock is on a file beside it.
        lock_path = os.path.realpath(path) + ".lock"
        try:
            with open(lock_path, "wb") as lock:
                while True:
                    try:
                        msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
                        break
                    except OSError as error:
                        if error.errno != errno.EDEADLOCK:  # That only means ten seconds passed.
                            raise
                try:
                    yield
                finally:
                    msvcrt.locking(lock.fileno(), msvcrt.LK_UNLCK, 1)
        finally:
            with suppress(OSError):  # It stays while another process waits on it.
                os.unlink(lock_path)

    def _try_to_lock(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

else:
    import fcntl

    @contextmanager
    def locked(path: PathLike) -> Iterator[None]:
        """Wait for the right to change the file at `path`, and hold it."""
        while True:
            descriptor = _open_to_lock(path)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Whoever held the lock may have replaced the file.
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    yield
                    return
            finally:
                with suppress(OSError):  # A forked child shares the lock, so closing is not enough.
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)

    def _try_to_lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _open_to_lock(path: PathLike) -> int:
        try:
            return os.open(path, os.O_RDWR | os.O_NONBLOCK)  # NFS locks only what is writable.
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EISDIR, errno.EROFS):
                raise
            return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
