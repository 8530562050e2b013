"""A file that is named by a URL, as a `Source`: which bytes to ask for, and which to keep."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate
from urllib.request import url2pathname

from modelfmt.errors import UnsupportedFileError, in_file
from modelfmt.wire import urls
from modelfmt.wire.remote.transport import FsspecTransport, Transport, Window
from modelfmt.wire.source import (
    BLOCK_BYTES,
    HEAD_BYTES,
    PAGE_BYTES,
    Bytes,
    Extent,
    FileSource,
    Pages,
    Source,
)

SIBLING_HEAD_BYTES = 65 << 10  # the whole header of most shards, and all that detection reads
WINDOW_BYTES = 16 << 20  # the most that one request fetches on a guess
KEPT_BYTES = 64 << 20  # in windows, and as much again in a parser's pages
_KEPT_WINDOWS = 64
_GROWTH = 4
_BRIDGED_BYTES = 64 << 10  # fetching a gap of this size is quicker than another request

# A plan is given the bytes that are missing, and returns the bytes to ask for.
_Plan = Callable[[Extent], Extent]


def open_url(text: str) -> Source:
    found = resolve_url(text)
    return found if isinstance(found, Source) else RemoteSource(found)


def resolve_url(text: str) -> Transport | Source:
    """Return the transport for a URL, or the open file that a `file` URL names."""
    with in_file(urls.shown(text)):
        if urls.CHAIN_LINK.search(text):
            raise UnsupportedFileError("chained URLs are not read; give the file's own URL")
        url = urls.Url.parse(text)
        if url.scheme == "file":  # A `FileSource` has a path, so no command overwrites it.
            folder = "" if url.host == "localhost" else url.host
            return FileSource(url2pathname(folder + url.path))
        if url.scheme in urls.HTTP_SCHEMES:
            from modelfmt.wire.remote.http import HttpTransport

            return HttpTransport(url)
        return FsspecTransport(url)


class RemoteSource(Source):
    """A file on a server. A read that continues an earlier one also fetches the bytes after it."""

    def __init__(self, transport: Transport, head_bytes: int = HEAD_BYTES) -> None:
        self.name = str(transport.url)
        self._transport = transport
        self._head = transport.fetch(0, head_bytes)
        self.size = transport.size
        # Newest first. The tuple is replaced whole, so there is no lock for a fork to leave held.
        self._windows: tuple[Window, ...] = ()

    @property
    def base_name(self) -> str:
        name = self._transport.url.file_name
        name = re.sub(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|]', "_", name).rstrip(". ")
        return name.encode()[-255:].decode(errors="ignore") or "model"

    def read(self, offset: int, size: int) -> bytes:
        """Parsers read a field at a time, so this takes at least a page from `offset` on."""
        return self._read_with(offset, size, self._plan_page)

    def view(self, offset: int, size: int) -> memoryview:
        return memoryview(self._read_with(offset, size, self._plan_ahead))

    def data(self) -> Bytes:
        return Pages(self.size, partial(self._read_with, plan=self._plan_either_way), self.read)

    def blocks(self, offset: int, size: int) -> Iterator[bytes]:
        self.require(offset, size)
        plan = self._plan_ahead if size < WINDOW_BYTES else _plan_exactly
        for start in range(offset, offset + size, WINDOW_BYTES):
            data = self._read_with(start, min(WINDOW_BYTES, offset + size - start), plan)
            for at in range(0, len(data), BLOCK_BYTES):
                yield data[at : at + BLOCK_BYTES]

    def gather(self, extents: Iterable[Extent]) -> Iterator[bytes]:
        for group in _nearby_groups(extents):
            start, end = group[0].offset, max(extent.end for extent in group)
            data = self._read_with(start, end - start, _plan_exactly)
            for extent in group:
                yield data[extent.offset - start : extent.end - start]

    def sibling(self, name: str) -> Source:
        if {"", ".."} & set(re.split(r"[/\\]", name)) or "::" in name:
            raise UnsupportedFileError(f"it refers to {name!r}, which leaves the model's folder")
        transport = type(self._transport)(self._transport.url.sibling(name))
        return RemoteSource(transport, SIBLING_HEAD_BYTES)

    def close(self) -> None:
        self._windows = ()

    def _read_with(self, offset: int, size: int, plan: _Plan) -> bytes:
        """Return these bytes, fetching those that are missing in as many requests as it takes."""
        self.require(offset, size)
        parts, end = [], offset + size
        while offset < end:
            window = self._window_at(offset) or self._fetch(plan(Extent(offset, end - offset)))
            if offset < window.end:
                parts.append(window.data[offset - window.offset : end - window.offset])
                offset += len(parts[-1])
            else:  # The request began earlier, and its answer was truncated before `offset`.
                plan = _plan_exactly
        return b"".join(parts)

    def _window_at(self, offset: int) -> Window | None:
        return next((w for w in (self._head, *self._windows) if w.offset <= offset < w.end), None)

    def _fetch(self, extent: Extent) -> Window:
        window = self._transport.fetch(extent.offset, min(extent.end, self.size) - extent.offset)
        if len(window.data) <= KEPT_BYTES // 2:
            windows = (window, *self._windows)[:_KEPT_WINDOWS]
            totals = accumulate(len(kept.data) for kept in windows)
            self._windows = windows[: sum(total <= KEPT_BYTES for total in totals)]
        return window

    def _plan_ahead(self, missing: Extent) -> Extent:
        """Ask for more each time that a read continues an earlier one, give or take padding."""
        for window in self._windows:
            if 0 <= missing.offset - window.end < PAGE_BYTES:
                return Extent(missing.offset, max(missing.size, _next_size(window)))
        return missing

    def _plan_page(self, missing: Extent) -> Extent:
        return self._plan_ahead(Extent(missing.offset, max(missing.size, PAGE_BYTES)))

    def _plan_either_way(self, missing: Extent) -> Extent:
        """Also fetch backwards, since a FlatBuffer is written from back to front."""
        for window in self._windows:
            if window.offset == missing.end:
                start = max(missing.end - max(missing.size, _next_size(window)), 0)
                ends = (w.end for w in (self._head, *self._windows) if w.end <= missing.offset)
                start = max(start, *ends)
                return Extent(start, missing.end - start)
        return self._plan_ahead(missing)


def _plan_exactly(missing: Extent) -> Extent:
    return missing


def _next_size(window: Window) -> int:
    return min(_GROWTH * len(window.data), WINDOW_BYTES)


def _nearby_groups(extents: Iterable[Extent]) -> Iterator[list[Extent]]:
    """Split ascending extents into groups, each of which is worth one request."""
    group: list[Extent] = []
    for extent in extents:
        if group and (
            extent.offset - group[-1].end > _BRIDGED_BYTES
            or extent.end - group[0].offset > WINDOW_BYTES
        ):
            yield group
            group = []
        group.append(extent)
    if group:
        yield group
