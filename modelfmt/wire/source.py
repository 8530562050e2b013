"""Where bytes come from: a file, a stream, memory or a URL, behind the one interface `Source`.

Parsers index a file through `Source.data`, which reads a large file page by page. Code that copies
or hashes takes `Source.blocks`, and a `BlockReader` regroups such blocks in other lengths. The
source for a URL is in `remote`.
"""

from __future__ import annotations

import mmap
import os
import re
import stat
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeAlias, overload

from modelfmt.errors import (
    DamagedFileError,
    ModelError,
    TruncatedFileError,
    UnsupportedFileError,
    UsageError,
)
from modelfmt.wire.locations import IN_MEMORY, Buffer, PathLike, is_inside, open_stream

HEAD_BYTES = 512  # This is enough for every magic, and for a container's header.
BLOCK_BYTES = 4 << 20
PAGE_BYTES = 16 << 10
_KEPT_PAGES = 4096
_READ_WHOLE_BELOW = 2 << 20  # Reading such a file whole is quicker than reading it in pages.
_MAX_READ_BYTES = 1 << 30  # Some systems refuse 2 GiB in one call.
_HUB_BLOB = r"/(models--[^/]+/blobs|blobs/[0-9a-f]{2})/[0-9a-f]{40,64}$"

_Read: TypeAlias = Callable[[int, int], bytes]


class Bytes(Protocol):
    """What a parser needs of its input. `bytes` provides it, and so does `Pages`."""

    def __len__(self) -> int: ...
    @overload
    def __getitem__(self, index: int, /) -> int: ...
    @overload
    def __getitem__(self, index: slice, /) -> bytes | memoryview: ...


class Extent(NamedTuple):
    """A range of a file's bytes."""

    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Source(ABC):
    """Random access to one file's bytes, from any thread.

    Attributes:
        name: The file as messages name it, never with a URL's credentials.
        size: Its length in bytes.
        path: Where it is on this machine, or None if it is not a file here.
        may_map: Whether `view` may map the file. Touching a mapping of a truncated file
            kills the process, while a read only raises an error. So only the views that go to the
            library's caller are mapped, and commands map nothing.
    """

    name: str
    size: int
    path: str | None = None
    may_map = False

    @property
    def base_name(self) -> str:
        """The name under which the file is listed and packed. Stray bytes become `%XX`."""
        name = os.path.basename(self.name)
        if self.path is None:
            name = {IN_MEMORY: "model", "-": "stdin"}.get(self.name, name)
        return "".join(f"%{ord(c) & 0xFF:02X}" if "\ud800" <= c <= "\udfff" else c for c in name)

    def head(self, size: int) -> bytes:
        """Return up to `size` bytes from the start, as they are now."""
        return self.read(0, min(size, self.size))

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Return a copy of exactly these bytes."""

    def view(self, offset: int, size: int) -> memoryview:
        """Return these bytes read-only, without a copy if possible. The view outlives `close`."""
        return memoryview(self.read(offset, size))

    def data(self) -> Bytes:
        """Return the whole file, for a parser. Only the parts that it touches are read."""
        return Pages(self.size, self.read, self.read)

    def blocks(self, offset: int, size: int) -> Iterator[bytes]:
        """Yield these bytes block by block, in bounded memory."""
        for start in range(offset, offset + size, BLOCK_BYTES):
            yield self.read(start, min(BLOCK_BYTES, offset + size - start))

    def gather(self, extents: Iterable[Extent]) -> Iterator[bytes]:
        """Read many small ranges, which must be in ascending order."""
        return (self.read(*extent) for extent in extents)

    def sibling(self, name: str) -> Source:
        """Open the file that a model refers to by a relative name, or raise `OSError`."""
        raise FileNotFoundError(2, "the model has no folder to find it in", name)

    def close(self) -> None:  # noqa: B027 (not every source holds a resource)
        """Release the file or the connection."""

    def require(self, offset: int, size: int) -> None:
        """Raise unless the file has these bytes."""
        if offset < 0 or size < 0:
            raise DamagedFileError(f"it refers to {size} bytes at offset {offset}")
        if offset + size > self.size:
            raise TruncatedFileError(self.size, offset + size, at_least=True, file=self.name)


class MemorySource(Source):
    """A file that is already in memory."""

    def __init__(self, data: Buffer, name: str = IN_MEMORY) -> None:
        self._data = memoryview(data).toreadonly().cast("B") if len(data) else memoryview(b"")
        self.name = name
        self.size = len(self._data)

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.view(offset, size))

    def view(self, offset: int, size: int) -> memoryview:
        self.require(offset, size)
        return self._data[offset : offset + size]

    def data(self) -> Bytes:
        return self._data


class RangeSource(Source):
    """A file that is stored plainly inside another, such as a model in an archive."""

    def __init__(self, outer: Source, extent: Extent, name: str) -> None:
        outer.require(*extent)
        self._outer = outer
        self.name = name
        self.start, self.size = extent  # `start` is where it begins in the outer file.

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset, size)
        return self._outer.read(self.start + offset, size)


class LocalSource(Source):
    """A regular file that is open on this machine. It need not have a path."""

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
        # An edit extends the file before it replaces the header, so this size covers that header.
        self.size = os.fstat(self.fileno()).st_size
        return data

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset, size)
        data = self._read_some(offset, size)
        while len(data) < size:
            if not (more := self._read_some(offset + len(data), size - len(data))):
                raise self._truncation()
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
            except ValueError as error:  # It is shorter than it was.
                raise self._truncation() from error
            self._mapping = mapping
        return mapping[offset : offset + size]

    def data(self) -> Bytes:
        return self.read(0, self.size) if self.size < _READ_WHOLE_BELOW else super().data()

    def close(self) -> None:
        self._mapping = None  # The file is unmapped when the last view of it is dropped.
        self._file.close()

    def _truncation(self) -> DamagedFileError:
        size_now = os.fstat(self.fileno()).st_size
        return TruncatedFileError(size_now, self.size, file=self.name, part="the file")

    def _read_some(self, offset: int, size: int) -> bytes:
        if sys.platform != "win32":  # pread has no position for threads and forks to share.
            return os.pread(self.fileno(), min(size, _MAX_READ_BYTES), offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.read(min(size, _MAX_READ_BYTES))


class FileSource(LocalSource):
    """The regular file at a path."""

    path: str

    def __init__(self, path: PathLike) -> None:
        self.path = os.fspath(path)
        status = os.stat(self.path)  # This comes first, as opening a pipe could block forever.
        if not stat.S_ISREG(status.st_mode):
            found = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise ModelError(f"this is {found}; give the path of a model file", file=self.path)
        super().__init__(open(self.path, "rb", buffering=0), self.path)  # noqa: SIM115

    def sibling(self, name: str) -> Source:
        folder = os.path.dirname(self.path)
        path = os.path.join(folder, name)
        target = os.path.realpath(path)
        # A cache links each of a model's files into a folder of blobs. So a link may lead to where
        # this file's own link does, or to any blob of Hugging Face's cache, which has many folders.
        allowed = (os.path.realpath(folder), os.path.dirname(os.path.realpath(self.path)))
        is_blob = os.path.islink(path) and re.search(_HUB_BLOB, target.replace(os.sep, "/"))
        if not (is_blob or any(is_inside(root, target) for root in allowed)):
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


class Pages:
    """A large file's bytes for a parser. A page is read when the parser first looks at it.

    `read_page` and `read` both take an offset and a size. `read` serves slices across pages.
    """

    def __init__(self, size: int, read_page: _Read, read: _Read) -> None:
        @lru_cache(_KEPT_PAGES)
        def page(number: int) -> bytes:
            start = number * PAGE_BYTES
            return read_page(start, min(PAGE_BYTES, size - start)) if 0 <= start < size else b""

        self._size, self._read, self._page = size, read, page

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int | slice, /) -> Any:
        if isinstance(index, int):
            return self._page(index // PAGE_BYTES)[index % PAGE_BYTES]
        start, stop, _ = index.indices(self._size)  # No parser gives a step.
        first = start % PAGE_BYTES
        end = first + stop - start
        if first <= end <= PAGE_BYTES:
            return self._page(start // PAGE_BYTES)[first:end]
        return self._read(start, max(stop - start, 0))

    def prefix(self, size: int) -> bytes:
        """Return the first `size` bytes, without reading again the pages that are kept."""
        return b"".join(map(self._page, range(-(-size // PAGE_BYTES))))[:size]


class BlockReader:
    """Takes exact numbers of bytes from blocks of any size."""

    def __init__(self, blocks: Iterable[Buffer]) -> None:
        self._blocks = iter(blocks)
        self._rest = memoryview(b"")

    def blocks(self, size: int) -> Iterator[memoryview]:
        """Yield the next `size` bytes, piece by piece and without a copy."""
        while size:
            while not self._rest:
                if (block := next(self._blocks, None)) is None:
                    raise DamagedFileError("it ends before its stated size")
                self._rest = memoryview(block)
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            yield piece

    def take(self, size: int) -> Buffer:
        """Return the next `size` bytes. They are copied only if they span several blocks."""
        pieces = list(self.blocks(size))
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def finish(self) -> None:
        """Raise if any bytes are left. Exhausting the blocks also checks their digest."""
        if self._rest or any(len(block) for block in self._blocks):
            raise DamagedFileError("it goes on after its stated size")
