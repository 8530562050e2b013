"""Fetching byte ranges of one version of a remote file: the interface, and fsspec's protocols."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from modelfmt.errors import UnsupportedFileError, missing_extra
from modelfmt.wire.urls import Url, without_credentials

_STREAMED_BYTES = 8 << 20  # the most that `stream` asks for if the answer arrives in one piece
# Each of fsspec's filesystems has its own names for a file's tag and date.
_TAG_KEYS = ("ETag", "etag", "generation", "blob_id", "sha")
_DATE_KEYS = ("LastModified", "last_modified", "updated", "mtime", "modify", "created")
_ERRNO_BY_TYPE = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    TimeoutError: errno.ETIMEDOUT,
}


class Window(NamedTuple):
    """Some of a file's bytes."""

    offset: int
    data: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


class Version(NamedTuple):
    """What a server says about a file, by which we notice that it was replaced."""

    size: int
    tag: str | None = None
    modified: str | None = None

    def contradicts(self, other: Version) -> bool:
        if self.size != other.size:
            return True
        if self.tag and other.tag:  # mirrors of one file may differ in their dates
            return self.tag != other.tag
        return bool(self.modified and other.modified) and self.modified != other.modified


class Transport(ABC):
    def __init__(self, url: Url) -> None:
        self.url = url
        self.size = 0  # The first request finds it out.
        self.has_ranges = True  # False once `stream` has met a server that ignores Range.
        self.streamed_bytes = 0  # All that `stream` has received, whether asked for or not.
        self._version: Version | None = None

    @abstractmethod
    def fetch(self, offset: int, size: int) -> Window:
        """Ask for a range, and return what arrives, which may start earlier and end anywhere.

        The byte at `offset` is always included, except that the first fetch may return nothing.
        """

    def stream(self, offset: int, size: int) -> Generator[Window]:
        """Ask for a range, and yield the answer as it arrives.

        The first window includes the byte at `offset`, as in `fetch`. The answer may end early.
        From a server that ignores Range, it goes on to the file's end.
        """
        window = self.fetch(offset, min(size, _STREAMED_BYTES))
        self.streamed_bytes += len(window.data)
        yield window

    def _require_unchanged(self, version: Version) -> None:
        known = self._version or version
        if known.contradicts(version):
            cause = "the file changed while it was being read; try again"
            raise OSError(errno.ESTALE, cause, str(self.url))
        self._version = known if known.tag or known.modified else version
        self.size = version.size


class FsspecTransport(Transport):
    """Any protocol but HTTP, such as s3, gs or hf. Its package does the retrying."""

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._fsspec = _import_fsspec(url.scheme)

    def fetch(self, offset: int, size: int) -> Window:
        try:
            version, data = self._read(offset, size)
        except Exception as error:  # each package has errors of its own, with no common base
            code, cause = self._explain(error)
        else:
            self._require_unchanged(version)
            if len(data) == min(size, version.size - offset):
                return Window(offset, data)
            code, cause = errno.EIO, f"asked for {size} bytes, and received {len(data)}"
        # Raising outside `except` drops the context, which might quote credentials.
        raise OSError(code, cause, str(self.url))

    def _read(self, offset: int, size: int) -> tuple[Version, bytes]:
        """Take the version before the first read and after each later one, to miss no change."""
        # fsspec caches a filesystem for each process and thread, so none is kept here.
        filesystem, path = self._fsspec.url_to_fs(self.url.in_full())
        first = None if self._version else _current_version(filesystem, path)
        end = min(offset + size, first.size if first else self.size)
        data = filesystem.cat_file(path, start=offset, end=end) if end else b""
        return first or _current_version(filesystem, path), bytes(data)

    def _explain(self, error: Exception) -> tuple[int, str]:
        for error_type, code in _ERRNO_BY_TYPE.items():
            if isinstance(error, error_type):
                return code, os.strerror(code)
        cause = f"cannot be read: {type(error).__name__}"
        if self.url.userinfo or self.url.query or not str(error):
            return errno.EIO, cause
        return errno.EIO, f"{cause}: {without_credentials(str(error))}"


def _current_version(filesystem: Any, path: str) -> Version:
    filesystem.invalidate_cache(path)
    details = filesystem.info(path)
    if details["type"] == "directory":
        raise IsADirectoryError
    return Version(int(details["size"]), _first(details, _TAG_KEYS), _first(details, _DATE_KEYS))


def _first(details: Mapping[str, object], keys: tuple[str, ...]) -> str | None:
    return next((str(details[key]) for key in keys if details.get(key)), None)


def _import_fsspec(scheme: str) -> Any:
    """Import fsspec and the protocol's own package, or say what to install."""
    try:
        import fsspec
    except ImportError:
        raise missing_extra("remote", f"reading {scheme}://") from None
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise UnsupportedFileError(f"fsspec knows no protocol {scheme!r}") from None
    except ImportError as error:
        module = getattr(error.__cause__, "name", None)
        advice = f"run: pip install {module.partition('.')[0]}" if module else error
        raise UnsupportedFileError(f"reading {scheme}:// needs a package; {advice}") from None
    return fsspec
