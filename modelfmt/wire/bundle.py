"""The files that make up one model, as a reader sees them, wherever they are kept.

A bundle has an *entry*, the file that says what the model is, and opens other files by their
relative names. Those may be the entry's neighbours in a folder or on a server, or members of a ZIP.
"""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar, cast

from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_INFLATED_BYTES
from modelfmt.wire.locations import Location, descriptor_of, is_url
from modelfmt.wire.source import (
    HEAD_BYTES,
    Bytes,
    Extent,
    FileSource,
    MemorySource,
    RangeSource,
    Source,
    StreamSource,
)

Result = TypeVar("Result")

_PARALLEL_REQUESTS = 16
_ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")  # A magic, and the lengths of the fields that follow.


def open_source(location: Location) -> Source:
    """Open the one file that a path, a URL, a standard stream or some bytes stand for."""
    if isinstance(location, bytes | bytearray | memoryview):
        return MemorySource(location)
    if is_url(location):
        from modelfmt.wire.remote import open_url

        return open_url(os.fspath(location))
    if (descriptor := descriptor_of(location)) is not None:
        return StreamSource(descriptor, os.fspath(location))
    return FileSource(location)


class Bundle:
    """A file with its neighbours. The bundle keeps what it opens, until it is closed.

    `head` holds the entry's first bytes. For a model that is a folder, `name` is the folder's, and
    `entry` is a file directly in it. For a model inside another file, `entry` is a `RangeSource`,
    which has no neighbours.
    """

    def __init__(self, entry: Source, name: str | None = None) -> None:
        self.entry = entry
        self.name = name or entry.name
        self.head = entry.head(HEAD_BYTES)
        self._opened: dict[str, Source | OSError] = {}
        self._parsed: dict[object, object] = {}

    @cached_property
    def data(self) -> Bytes:
        """All of the entry, for a parser. Only the parts that it touches are read."""
        return self.entry.data()

    def parse_once(self, parse: Callable[[Bundle], Result]) -> Result:
        """Return `parse(self)`. It is kept, so that detection and reading parse only once."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self)
        return cast("Result", self._parsed[parse])

    def names(self) -> list[str]:
        """List the files in and below the entry's folder. A URL has no listing but the entry."""
        if self.entry.path is None:
            return [self.entry.base_name]
        top = os.path.dirname(self.entry.path) or os.curdir
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
        return sorted(os.path.relpath(path, top).replace(os.sep, "/") for path in paths)

    def open(self, name: str) -> Source:
        """Return the file of this relative name, or raise `OSError`. Do not close it."""
        if name not in self._opened:
            try:
                self._opened[name] = self._open(name)
            except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
                self._opened[name] = error  # Asking a server again would cost a request.
        if isinstance(found := self._opened[name], OSError):
            raise found
        return found

    def find(self, name: str) -> Source | None:
        """Return the file of this relative name, or None if it is missing."""
        try:
            return self.open(name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            if self.entry.path:
                raise
            return None  # A bucket that may not be listed answers 403 for a missing file.

    def for_each(self, work: Callable[[str], Result], names: Sequence[str]) -> list[Result]:
        """Call `work` with each file's name: in parallel, if the files are on a server."""
        if self.entry.path or len(names) < 2:
            return list(map(work, names))
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return list(pool.map(work, names))

    def forget_parsing(self) -> None:
        """Free the pages and results that only detection and reading needed."""
        self._parsed.clear()
        vars(self).pop("data", None)

    def close(self) -> None:
        for source in (self.entry, *self._opened.values()):
            if isinstance(source, Source):
                source.close()

    def _open(self, name: str) -> Source:
        return self.entry.sibling(name)


class ZipBundle(Bundle):
    """The members of a ZIP archive. The entry is the member `entry_name`, or else the archive."""

    def __init__(self, archive: Source, entry_name: str | None = None) -> None:
        import zipfile

        super().__init__(archive)
        self._archive = archive
        with _zip_errors():
            self._zip = zipfile.ZipFile(_SourceFile(archive))
        if entry_name is not None:
            self.entry = self.open(entry_name)
            self.head = self.entry.head(HEAD_BYTES)

    def names(self) -> list[str]:
        return [member.filename for member in self._zip.infolist() if not member.is_dir()]

    def read(self, name: str, limit: int = MAX_INFLATED_BYTES) -> bytes:
        """Return a member of at most `limit` bytes, checked against its CRC."""
        import zipfile

        member = self._zip.getinfo(name)
        # `zipfile` inflates the other methods without a bound, however little is asked for.
        is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if member.file_size > limit or not is_bounded:
            raise UnsupportedFileError(f"{name!r} is too large, or compressed unusually")
        with _zip_errors(), self._zip.open(member) as file:
            return file.read(limit)

    def _open(self, name: str) -> Source:
        if name not in self._zip.NameToInfo:
            raise FileNotFoundError(2, f"{self._archive.name} has no such member", name)
        member = self._zip.getinfo(name)
        if member.compress_type or member.flag_bits & 1:  # compressed or encrypted
            return MemorySource(self.read(name), name)
        header = self._archive.read(member.header_offset, _ZIP_LOCAL_HEADER.size)
        magic, *field_lengths = _ZIP_LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04":
            raise DamagedFileError(f"its member {name!r} has no header")
        start = member.header_offset + len(header) + sum(field_lengths)
        return RangeSource(self._archive, Extent(start, member.file_size), name)


@contextmanager
def _zip_errors() -> Iterator[None]:
    import zipfile
    import zlib

    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise DamagedFileError(str(error) or "it ends early", part="its ZIP archive") from error


class _SourceFile(io.RawIOBase):
    """A `Source` as the file object that `zipfile` takes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = (0, self._position, self._source.size)[whence]
        self._position = min(max(start + offset, 0), self._source.size)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._source.size - self._position
        data = self._source.read(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data
