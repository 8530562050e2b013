"""The files that make up one model, as a reader sees them, wherever they are kept.

A bundle has an *entry*, the file that says what the model is, and opens other files by their
relative names. Those may be the entry's neighbours in a folder or on a server.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

from modelfmt.errors import ModelError
from modelfmt.wire.locations import Location, PathLike, descriptor_of, is_url
from modelfmt.wire.source import (
    HEAD_BYTES,
    Bytes,
    FileSource,
    MemorySource,
    Pages,
    Source,
    StreamSource,
)

Result = TypeVar("Result")

_PARALLEL_REQUESTS = 16
_COLLECTION_ADVICE = (
    "this is a folder, but not that of one model; give the path of a model in it. "
    "'readmodel FOLDER --pretty' lists them, and 'modelfmt check FOLDER' checks them all"
)


def open_source(location: Location) -> Source:
    """Open the one file that a path, a URL, a standard stream or some bytes stand for."""
    if isinstance(location, bytes | bytearray | memoryview):
        return MemorySource(location)
    if is_url(location):
        from modelfmt.wire.remote import open_url

        return open_url(os.fspath(location))
    if (descriptor := descriptor_of(location)) is not None:
        return StreamSource(descriptor, os.fspath(location))
    if os.path.isdir(location):
        raise ModelError(_COLLECTION_ADVICE, file=os.fspath(location))
    return FileSource(location)


class Listing(NamedTuple):
    """The names in one folder, sorted. A link counts as what it leads to, or else as a file."""

    files: Sequence[str]
    folders: Sequence[str]


class Bundle:
    """A file with its neighbours. The bundle keeps what it opens, until it is closed.

    `head` holds the entry's first bytes. For a model that is a folder, `name` is the folder's, and
    `entry` is a file directly in it. For a model inside another file, `entry` is a `RangeSource`,
    which has no neighbours. `stand_ins` has the paths of files to open in place of neighbours.
    """

    def __init__(self, entry: Source, name: str | None = None) -> None:
        self.entry = entry
        self.name = name or entry.name
        self.head = entry.head(HEAD_BYTES)
        self.stand_ins: Mapping[str, PathLike] = {}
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

    def listing(self, folder: str = "") -> Listing:
        """List what lies directly in the entry's folder on this machine, or in a subfolder."""
        assert self.entry.path is not None
        top = os.path.dirname(self.entry.path) or os.curdir
        with os.scandir(os.path.join(top, folder)) as entries:
            is_folder = {entry.name: os.path.isdir(entry) for entry in entries}
        names = sorted(is_folder)
        return Listing([n for n in names if not is_folder[n]], [n for n in names if is_folder[n]])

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
        if isinstance(vars(self).get("data"), Pages):  # A small file stays, for use after `close`.
            del self.data

    def close(self) -> None:
        for source in (self.entry, *self._opened.values()):
            if isinstance(source, Source):
                source.close()

    def _open(self, name: str) -> Source:
        if name in self.stand_ins:
            return FileSource(self.stand_ins[name])
        return self.entry.sibling(name)
