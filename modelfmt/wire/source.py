"""Where bytes come from: a file, a stream, memory or a URL, behind one interface."""

from __future__ import annotations

import mmap
import os
import stat
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import BinaryIO, NamedTuple, Protocol, TypeAlias, overload

from modelfmt.errors import (
    DamagedFileError,
    ModelError,
    TruncatedFileError,
    UnsupportedFileError,
    UsageError,
)
from modelfmt.wire.locations import Buffer, is_inside, open_stream

HEAD_BYTES = 512  # enough for every magic, and for a container's header
BLOCK_BYTES = 4 << 20
PAGE_BYTES = 16 << 10
_KEPT_PAGES = 4096
_READ_WHOLE_BELOW = 2 << 20  # reading so little takes less time than turning its pages


_Read: TypeAlias = Callable[[int, int], bytes]


class Bytes(Protocol):
    """What the parsers need of their input. Bytes have it, and so have pages read on use."""

    def __len__(self) -> int: ...
    @overload
    def __getitem__(self, index: int, /) -> int: ...
    @overload
    def __getitem__(self, index: slice, /) -> bytes | memoryview: ...


class Extent(NamedTuple):
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Source(ABC):
    """Random access to one file's bytes, from any thread."""

    name: str
    """The file as messages name it: never with a URL's credentials."""
    size: int
    path: str | None = None
    """Where it is on this machine, if it is."""
    may_map = False
    """Whether `view` may map the file, which is only for views that go to the library's caller.

    Touching a mapping of a file that has been cut kills the process, where a read raises an error.
    """

    @property
    def base_name(self) -> str:
        """The name under which the file is listed and packed; stray bytes become `%XX`."""
        name = os.path.basename(self.name)
        if name.isascii():
            return name
        return "".join(f"%{ord(c) & 0xFF:02X}" if "\ud800" <= c <= "\udfff" else c for c in name)

    @abstractmethod
    def head(self, size: int) -> bytes:
        """Up to `size` bytes from the start, as they are now; `self.size` is taken after them."""

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """A copy of exactly these bytes."""

    def view(self, offset: int, size: int) -> memoryview:
        """These bytes, read-only and without a copy where allowed. The view outlives `close`."""
        return memoryview(self.read(offset, size))

    def unmapped_view(self, offset: int, size: int) -> memoryview:
        """A view that is safe to touch, whatever then happens to the file."""
        return memoryview(self.read(offset, size)) if self.may_map else self.view(offset, size)

    def data(self) -> Bytes:
        """The whole file, for a parser. Only the parts that it touches are read."""
        return self.view(0, self.size)

    def blocks(self, offset: int, size: int) -> Iterator[bytes]:
        """These bytes piece by piece, in bounded memory."""
        for start in range(offset, offset + size, BLOCK_BYTES):
            yield self.read(start, min(BLOCK_BYTES, offset + size - start))

    def gather(self, extents: Iterable[Extent]) -> Iterator[bytes]:
        """Many small ranges, given in ascending order."""
        return (self.read(*extent) for extent in extents)

    def sibling(self, name: str) -> Source:
        """The file that a model refers to by a relative name. `OSError` if it is not there."""
        raise FileNotFoundError(2, "the model has no folder to find it in", name)

    def close(self) -> None:  # noqa: B027 (not every source holds a resource)
        """Release what is held open."""

    def require(self, offset: int, size: int) -> None:
        """Raise unless the file has these bytes."""
        if offset < 0 or size < 0:
            raise DamagedFileError(f"it refers to {size} bytes at offset {offset}")
        if offset + size > self.size:
            raise TruncatedFileError(self.size, offset + size, at_least=True, file=self.name)


class MemorySource(Source):
    def __init__(self, data: Buffer, name: str = "<bytes>") -> None:
        self._data = memoryview(data).toreadonly().cast("B") if len(data) else memoryview(b"")
        self.name = name
        self.size = len(self._data)

    @property
    def base_name(self) -> str:
        return "model" if self.name == "<bytes>" else super().base_name

    def head(self, size: int) -> bytes:
        return bytes(self._data[:size])

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.view(offset, size))

    def view(self, offset: int, size: int) -> memoryview:
        self.require(offset, size)
        return self._data[offset : offset + size]


class RangeSource(Source):
    """A file that is stored plainly inside another, such as a model in an archive."""

    def __init__(self, outer: Source, extent: Extent, name: str) -> None:
        outer.require(*extent)
        self._outer = outer
        self.start = extent.offset
        """Where it begins in the outer file."""
        self.name, self.size = name, extent.size

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size))

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset, size)
        return self._outer.read(self.start + offset, size)

    def data(self) -> Bytes:
        return Pages(self.size, self.read, self.read)


class LocalSource(Source):
    """A regular file, which may have no path."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        self._file = file
        self.size = os.fstat(file.fileno()).st_size
        self._mapping: memoryview | None = None
        self._seeking = threading.Lock()

    def fileno(self) -> int:
        if self._file.closed:
            raise UsageError(f"{self.name} is closed; read what is needed while it is open")
        return self._file.fileno()

    def head(self, size: int) -> bytes:
        data = self._read_some(0, size)
        self.size = os.fstat(self._file.fileno()).st_size
        return data

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset, size)
        data = self._read_some(offset, size)
        while len(data) < size:
            more = self._read_some(offset + len(data), size - len(data))
            if not more:
                raise self._cut()
            data += more
        return data

    def view(self, offset: int, size: int) -> memoryview:
        if size == 0 or not self.may_map:
            return memoryview(self.read(offset, size))
        self.require(offset, size)
        mapping = self._mapping
        if mapping is None or len(mapping) < offset + size:
            descriptor = self.fileno()
            try:
                mapping = memoryview(mmap.mmap(descriptor, self.size, access=mmap.ACCESS_READ))
            except ValueError as error:  # it is shorter than it was
                raise self._cut() from error
            self._mapping = mapping
        return mapping[offset : offset + size]

    def data(self) -> Bytes:
        if self.size < _READ_WHOLE_BELOW:
            return self.read(0, self.size)
        return Pages(self.size, self.read, self.read)

    def close(self) -> None:
        self._mapping = None  # unmapped when the last view of it goes
        self._file.close()

    def _cut(self) -> DamagedFileError:
        size_now = os.fstat(self.fileno()).st_size
        return TruncatedFileError(size_now, self.size, file=self.name, part="the file")

    def _read_some(self, offset: int, size: int) -> bytes:
        if sys.platform != "win32":  # no shared position, so threads and forks do not disturb it
            return os.pread(self.fileno(), min(size, 1 << 30), offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.read(min(size, 1 << 30))


class FileSource(LocalSource):
    path: str

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        status = os.stat(self.path)  # before opening, which would wait for ever on a pipe
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise ModelError(f"this is {kind}; give the path of a model file", file=self.path)
        super().__init__(open(self.path, "rb", buffering=0), self.path)  # noqa: SIM115

    def sibling(self, name: str) -> Source:
        folder = os.path.dirname(self.path)
        path = os.path.join(folder, name)
        # A model hub's cache links all of a model's files to one folder of blobs: that is home too.
        homes = (os.path.realpath(folder), os.path.dirname(os.path.realpath(self.path)))
        if not any(is_inside(home, os.path.realpath(path)) for home in homes):
            raise UnsupportedFileError(f"it refers to {name!r}, which leaves the model's folder")
        sibling = FileSource(path)
        sibling.may_map = self.may_map
        return sibling


class StreamSource(LocalSource):
    """What is left of an open stream, such as standard input.

    A redirected file is read where it lies. A pipe is first copied to a temporary file.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        import shutil
        import tempfile

        with open_stream(descriptor, name, "rb") as stream:
            if stream.isatty():
                raise UsageError(f"{name} is a terminal; pipe or redirect a model into it")
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and stream.tell() == 0:
                whole = os.dup(descriptor)
            else:
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(stream, copy)
                    whole = os.dup(copy.fileno())
        super().__init__(open(whole, "rb", buffering=0), name)  # noqa: SIM115

    @property
    def base_name(self) -> str:
        return "stdin" if self.name == "-" else super().base_name


class Pages:
    """A large file's bytes for a parser. A page is read when the parser first looks at it."""

    __slots__ = ("_page", "_read", "_size")

    def __init__(self, size: int, read_page: _Read, read: _Read) -> None:
        @lru_cache(_KEPT_PAGES)
        def page(number: int) -> bytes:
            start = number * PAGE_BYTES
            return read_page(start, min(PAGE_BYTES, size - start)) if 0 <= start < size else b""

        self._size, self._read, self._page = size, read, page

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, index: int, /) -> int: ...
    @overload
    def __getitem__(self, index: slice, /) -> bytes: ...
    def __getitem__(self, index: int | slice, /) -> int | bytes:
        if isinstance(index, int):
            return self._page(index // PAGE_BYTES)[index % PAGE_BYTES]
        start, stop, _ = index.indices(self._size)  # no parser takes steps
        at = start % PAGE_BYTES
        end = at + stop - start
        if at <= end <= PAGE_BYTES:
            return self._page(start // PAGE_BYTES)[at:end]
        return self._read(start, max(stop - start, 0))


class Stream:
    def __init__(self, blocks: Iterable[Buffer]) -> None:
        self._blocks = iter(blocks)
        self._rest = memoryview(b"")

    def blocks(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes, piece by piece and without a copy."""
        while size:
            while not self._rest:
                block = next(self._blocks, None)
                if block is None:
                    raise DamagedFileError("it ends before its stated size")
                self._rest = memoryview(block)
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            yield piece

    def take(self, size: int) -> Buffer:
        """The next `size` bytes, copied only where they lie in two blocks."""
        pieces = list(self.blocks(size))
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def finish(self) -> None:
        """Run the blocks to their end, which is where a digest is checked."""
        if self._rest or any(len(block) for block in self._blocks):
            raise DamagedFileError("it goes on after its stated size")
