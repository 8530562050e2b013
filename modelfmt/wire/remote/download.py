"""Copying chosen ranges of a file, from a URL or a path, with nothing fetched on a guess.

A `RemoteSource` serves parsers, so it reads ahead and keeps what it has read. A `Download` keeps
nothing, and hands on each block as it arrives, so that a kill loses almost none of them.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator

from modelfmt.wire.bundle import open_source
from modelfmt.wire.locations import Location, display_name, is_url
from modelfmt.wire.remote import resolve_url
from modelfmt.wire.remote.transport import Transport, Window
from modelfmt.wire.source import BLOCK_BYTES, HEAD_BYTES, Extent, Source


class Download:
    """Reads ranges of one version of a file. In ascending order, several can share a request.

    Attributes:
        name: The file as messages name it.
        head: The file's first bytes.
        size: Its length, or a huge number if the server does not say.
    """

    def __init__(self, location: Location) -> None:
        self.name = display_name(location)
        self._location = location
        self._earlier_bytes = 0  # These were fetched before a restart.
        self._open()

    def _open(self) -> None:
        location = self._location
        found = resolve_url(str(location)) if is_url(location) else open_source(location)
        self._transport = found if isinstance(found, Transport) else _LocalTransport(found)
        self._answer = self._transport.stream(0, HEAD_BYTES)
        self._window = next(self._answer)
        self.size = self._transport.size
        self.head = b""  # `blocks` reads this, so it must exist before the next line.
        self.head = b"".join(self.blocks(Extent(0, min(HEAD_BYTES, self.size))))

    @property
    def has_ranges(self) -> bool:
        """Whether bytes can be had without fetching all those before them."""
        return self._transport.has_ranges

    @property
    def fetched_bytes(self) -> int:
        return self._earlier_bytes + self._transport.streamed_bytes

    def blocks(self, extent: Extent, request_end: int = 0) -> Iterator[memoryview]:
        """Yield these bytes. A new request runs on to `request_end`, to serve later calls too."""
        offset = extent.offset
        while offset < extent.end:
            if offset < len(self.head):
                window = Window(0, self.head)
            else:
                window = self._window_at(offset, max(extent.end, request_end))
            block = memoryview(window.data)[offset - window.offset : extent.end - window.offset]
            offset += len(block)
            yield block

    def restart(self) -> None:
        """Start again, with the version of the file that the server has now."""
        self.close()
        self._earlier_bytes = self.fetched_bytes
        self._open()

    def close(self) -> None:
        self._answer.close()
        if isinstance(self._transport, _LocalTransport):
            self._transport.source.close()

    def _window_at(self, offset: int, request_end: int) -> Window:
        """Read on in the open answer until it has this byte. If it ends first, ask again."""
        if offset < self._window.offset:
            self._answer.close()
        while not self._window.offset <= offset < self._window.end:
            if window := next(self._answer, None):
                self._window = window
            else:
                self._answer = self._transport.stream(offset, request_end - offset)
        return self._window


class _LocalTransport:
    """What `Download` needs of a `Transport`, for a file that is not on a server."""

    has_ranges = True

    def __init__(self, source: Source) -> None:
        self.source = source
        self.size = source.size
        self.streamed_bytes = 0

    def stream(self, offset: int, size: int) -> Generator[Window]:
        data = self.source.read(offset, min(size, BLOCK_BYTES, self.size - offset))
        self.streamed_bytes += len(data)
        yield Window(offset, data)
