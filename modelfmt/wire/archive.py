"""ZIP archives, read through a `Source`.

An archive is its entries, each behind a *local header*, and then a *directory* that lists them
again. An entry that is *stored*, rather than compressed, is a plain range of the archive.
"""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.limits import MAX_INFLATED_BYTES
from modelfmt.wire.source import Extent, Source

if TYPE_CHECKING:
    from zipfile import ZipInfo  # Importing it is slow, and few files need it.

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # A magic, and the lengths of the fields that follow.


class ZipArchive:
    """The archive whose directory ends `source`. Other bytes may come before its first entry."""

    def __init__(self, source: Source) -> None:
        import zipfile

        self._source = source
        with _zip_errors():
            self._zip = zipfile.ZipFile(_SourceFile(source))
        self.entries = self._zip.infolist()

    def names(self) -> list[str]:
        """Return the names of its files."""
        return [entry.filename for entry in self.entries if not entry.filename.endswith("/")]

    def read(self, name: str, limit: int = MAX_INFLATED_BYTES) -> bytes:
        """Return a file of at most `limit` bytes, checked against its CRC."""
        import zipfile

        entry = self._zip.getinfo(name)
        # `zipfile` inflates the other methods without a bound, however little is asked for.
        is_bounded = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if entry.file_size > limit or not is_bounded:
            raise UnsupportedFileError(f"{name!r} is too large, or compressed unusually")
        with _zip_errors(), self._zip.open(entry) as file:
            return file.read(limit)

    def extent(self, entry: ZipInfo) -> Extent:
        """Return where an entry's bytes lie, as they are in the archive."""
        header = self._source.read(entry.header_offset, _LOCAL_HEADER.size)
        magic, *field_lengths = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04":
            raise DamagedFileError(f"its member {entry.filename!r} has no header")
        return Extent(entry.header_offset + len(header) + sum(field_lengths), entry.compress_size)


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
