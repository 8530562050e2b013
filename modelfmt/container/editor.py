"""Replacing a container's metadata in place.

`revise` appends new metadata and syncs it. One write then points the header at it. Until that
write, readers see the old content and ignore what was appended. No other byte is ever overwritten,
so a reader that has the file open keeps the content that it opened.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import BinaryIO, NamedTuple

from modelfmt.container.header import ALIGNMENT, MAX_LENGTH, Header, encode_header
from modelfmt.container.integrity import SUPERSEDED, check_structure
from modelfmt.container.metadata import Superseded, revise_metadata
from modelfmt.container.reader import Container, verified
from modelfmt.container.workers import digest_of_blocks
from modelfmt.container.writer import header_for
from modelfmt.errors import ModelError, TruncatedFileError, in_part
from modelfmt.model.contents import Overview
from modelfmt.model.model import Model
from modelfmt.wire.atomic import blaming_disk, locked
from modelfmt.wire.locations import Buffer, PathLike
from modelfmt.wire.source import FileSource, Source

_SIZE_STEP = 16  # Each entry of `superseded` is at least so many times as large as the next.


class Changes(NamedTuple):
    """What an edit replaces."""

    outlines: Mapping[str, Model]
    """The outlines that some models are to have, by those models' present names."""
    overview: Overview | None = None
    """A new overview, or None to leave it as it is."""


def revise(path: PathLike, change: Callable[[Container], Changes]) -> None:
    """Lock a container, call `change` with it, and store the changes that it returns."""
    with locked(path), open(path, "r+b", buffering=0) as file, blaming_disk(path):
        with closing(FileSource(path)) as source:
            if not os.path.samestat(os.fstat(file.fileno()), os.fstat(source.fileno())):
                raise ModelError("it was replaced as it was being opened; try again")
            container = Container(source, source.head(MAX_LENGTH))
            container.require_current_version()
            changes = change(container)
            check_structure(container, changes.outlines)
            revised = _revised_metadata(container, changes)
        size, stated_size = os.fstat(file.fileno()).st_size, container.header.file_length
        if size < stated_size:  # It was truncated in the meantime.
            raise TruncatedFileError(size, stated_size)
        if size > stated_size:  # An interrupted edit left a tail.
            file.truncate(stated_size)
        if revised:
            _commit(file, container.header, *revised)


def _revised_metadata(container: Container, changes: Changes) -> tuple[memoryview, int] | None:
    """Return the new metadata and its minor version, or None if nothing would change."""
    old = container.metadata
    outlines = {n: new for n, new in changes.outlines.items() if _differs(new, old.outline(n))}
    overview = changes.overview if _differs(changes.overview, old.overview) else None
    if not outlines and overview is None:
        return None
    metadata, minor = revise_metadata(old, outlines, overview, _superseded_after_edit(container))
    return metadata, max(minor, container.header.minor)


def _differs(new: object, old: object) -> bool:
    # Equal values are compared as text too, since 1, 1.0 and True are equal.
    return new is not old and (new != old or repr(new) != repr(old))


def _superseded_after_edit(container: Container) -> list[Superseded]:
    """Return entries that cover the present metadata and all that came before it.

    With an entry for each edit, the file would grow with the square of their number. With a single
    entry, each edit would have to hash all the earlier ones. So the newest entries are merged until
    the one before them is much larger. That leaves four entries after 50,000 edits, and a byte is
    hashed again only a few dozen times in all.
    """
    header, entries = container.header, list(container.metadata.superseded)
    merged = [Superseded(header.metadata_offset, header.metadata_length, header.metadata_digest)]
    start = header.metadata_offset
    while entries and entries[-1].size < _SIZE_STEP * (header.file_length - start):
        merged.append(entries.pop())
        start = merged[-1].offset
    with in_part(SUPERSEDED):
        digest = digest_of_blocks(_checked_blocks(container.source, merged[::-1]))
    return [*entries, Superseded(start, header.file_length - start, digest)]


def _checked_blocks(source: Source, entries: Sequence[Superseded]) -> Iterator[Buffer]:
    """Yield what these entries span. It is checked, so that no new digest vouches for damage."""
    end = entries[0].offset
    for offset, size, digest in entries:
        yield from source.blocks(end, offset - end)  # `check_structure` found this to be zeros.
        yield from verified(source.blocks(offset, size), digest)
        end = offset + size


def _commit(file: BinaryIO, old: Header, metadata: memoryview, minor: int) -> None:
    padding = bytes(-old.file_length % ALIGNMENT)
    try:
        _write_and_sync(file, old.file_length, padding + metadata)
    except BaseException:
        with suppress(OSError):
            file.truncate(old.file_length)
        raise
    header = header_for(metadata, old.file_length + len(padding), minor)
    _write_and_sync(file, 0, encode_header(header._replace(length=old.length)))


def _write_and_sync(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    os.fsync(file.fileno())
