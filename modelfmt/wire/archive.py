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
from typing import TYPE_CHECKING, NamedTuple

from modelfmt.errors import DamagedFileError, UnsupportedFileError
from modelfmt.wire.source import Extent, Source

if TYPE_CHECKING:
    from zipfile import ZipInfo  # Importing it is slow, and few files need it.

# Its magic, the entry's method and size, and the lengths of the two fields that follow.
_LOCAL_HEADER = struct.Struct("<4s4xH8xI4xHH")
_LOCAL_MAGIC = b"PK\x03\x04"
_STORED, _DEFLATED = 0, 8
_ENCRYPTED = 1  # A bit of an entry's flags.
_SIZE_IN_ZIP64 = 0xFFFFFFFF
END_MAGIC, END_SIZE = b"PK\x05\x06", 22  # The record that ends an archive. A comment may follow it.
_LONGEST_COMMENT = 0xFFFF


class ZipArchive:
    """The archive whose directory ends `source`. Other bytes may come before its first entry."""

    def __init__(self, source: Source) -> None:
        import zipfile

        self._source = source
        with _zip_errors():
            self._zip = zipfile.ZipFile(_SourceFile(source))
        self.entries = self._zip.infolist()

    def files(self) -> list[ZipInfo]:
        """Return the entries that are not folders."""
        return [entry for entry in self.entries if not entry.filename.endswith("/")]

    def names(self) -> list[str]:
        return [entry.filename for entry in self.files()]

    def read(self, name: str, limit: int) -> bytes:
        """Return a file of at most `limit` bytes, checked against its CRC."""
        entry = self._zip.getinfo(name)
        # `zipfile` inflates the other methods without a bound, however little is asked for.
        is_bounded = entry.compress_type in (_STORED, _DEFLATED)
        if entry.file_size > limit or not is_bounded:
            raise UnsupportedFileError(f"{name!r} is too large, or compressed unusually")
        with _zip_errors(), self._zip.open(entry) as file:
            return file.read(limit)

    def stored_extent(self, entry: ZipInfo) -> Extent:
        """Return where the bytes of an entry that `is_stored` lie."""
        local = stored_entry_at(self._source, entry.header_offset)
        if local is None or entry.compress_size != entry.file_size:
            raise DamagedFileError("its header does not agree with the archive's directory")
        if local.extent.offset + entry.file_size > self._source.size:
            raise DamagedFileError("it goes on after the end of the archive")
        return Extent(local.extent.offset, entry.file_size)


def read_tail(source: Source, start: int = 0) -> bytes:
    """Return the last bytes of a file, where an archive that begins at `start` has its end."""
    size = min(source.size - start, END_SIZE + _LONGEST_COMMENT)
    return source.read(source.size - size, size)


def is_stored(entry: ZipInfo) -> bool:
    """Whether an entry is neither compressed nor encrypted."""
    return entry.compress_type == _STORED and not entry.flag_bits & _ENCRYPTED


class LocalEntry(NamedTuple):
    """A stored entry as its local header states it. Either part may reach past a truncated file."""

    name: Extent
    extent: Extent
    """Its size is 0 if that is stated elsewhere, as in a streamed archive or for 4 GiB."""


def stored_entry_at(source: Source, position: int) -> LocalEntry | None:
    """Return the stored entry whose local header is at `position`, or None if there is none."""
    if not 0 <= position <= source.size - _LOCAL_HEADER.size:
        return None
    header = source.read(position, _LOCAL_HEADER.size)
    magic, method, size, name_size, extra_size = _LOCAL_HEADER.unpack(header)
    if magic != _LOCAL_MAGIC or method != _STORED:
        return None
    name = Extent(position + _LOCAL_HEADER.size, name_size)
    return LocalEntry(name, Extent(name.end + extra_size, 0 if size == _SIZE_IN_ZIP64 else size))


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
