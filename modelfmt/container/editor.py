"""Changing a container in place: replacing its metadata, or adding a signature to it.

What is new is appended and synced. One write then points the header at it. Until that write,
readers see the old content and ignore what was appended. No other byte is ever overwritten, so a
reader that has the file open keeps the content that it opened.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from modelfmt.container.header import ALIGNMENT, MAX_LENGTH, Header, encode_header
from modelfmt.container.integrity import SUPERSEDED, check_structure, find_false_signatures
from modelfmt.container.metadata import Superseded, revise_metadata
from modelfmt.container.reader import Container, verified
from modelfmt.container.signatures import ED25519, SINCE_MINOR, Signature, signed_message
from modelfmt.container.workers import digest_of_blocks
from modelfmt.container.writer import header_for
from modelfmt.errors import (
    ModelError,
    SignatureError,
    TruncatedFileError,
    UnsupportedFileError,
    in_part,
    warn,
)
from modelfmt.limits import MAX_METADATA_BYTES, MAX_SIGNATURES
from modelfmt.model.contents import Overview
from modelfmt.model.model import Model
from modelfmt.wire.atomic import blaming_disk, locked
from modelfmt.wire.locations import Buffer, PathLike
from modelfmt.wire.source import FileSource, Source

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_SIZE_STEP = 16  # Each entry of `superseded` is at least so many times as large as the next.


class Changes(NamedTuple):
    """What an edit replaces."""

    outlines: Mapping[str, Model]
    """The outlines that some models are to have, by those models' present names."""
    overview: Overview | None = None
    """A new overview, or None to leave it as it is."""


def revise(path: PathLike, change: Callable[[Container], Changes]) -> None:
    """Lock a container, call `change` with it, and store the changes that it returns."""
    with _open_locked(path) as (file, container):
        changes = change(container)
        check_structure(container, changes.outlines)
        revised = _revised_metadata(container, changes)
        old = container.header
        _cut_tail(file, old)
        if revised:
            if container.signature_bytes:
                warn(f"{container.source.name}: the edit drops its signatures; sign it again")
            metadata, minor = revised
            padding = bytes(-old.file_length % ALIGNMENT)
            header = header_for(metadata, old.file_length + len(padding), minor)
            _commit(file, old, padding + metadata, header._replace(length=old.length))


def add_signature(path: PathLike, key: Ed25519PrivateKey) -> bytes:
    """Lock a container, sign it unless this key already has, and return its content digest."""
    with _open_locked(path) as (file, container):
        check_structure(container, models=())
        if problem := next(find_false_signatures(container), None):
            raise SignatureError(problem)
        old, public_key = container.header, key.public_key().public_bytes_raw()
        _cut_tail(file, old)
        if all(signature.public_key != public_key for signature in container.signatures):
            header = old._replace(minor=max(old.minor, SINCE_MINOR))
            value = key.sign(signed_message(header, container.content_digest))
            appended = Signature(ED25519, public_key, value).encode()
            _commit(file, old, appended, _with_signature(container, header, appended))
        return container.content_digest


@contextmanager
def _open_locked(path: PathLike) -> Iterator[tuple[BinaryIO, Container]]:
    """Lock a container, and open it both to write and to read."""
    with (
        locked(path),
        open(path, "r+b", buffering=0) as file,
        blaming_disk(path),
        closing(FileSource(path)) as source,
    ):
        if not os.path.samestat(os.fstat(file.fileno()), os.fstat(source.fileno())):
            raise ModelError("it was replaced as it was being opened; try again")
        container = Container(source, source.head(MAX_LENGTH))
        container.require_current_version()
        yield file, container


def _cut_tail(file: BinaryIO, header: Header) -> None:
    """Remove what an interrupted edit left after the stated end of the file."""
    size = os.fstat(file.fileno()).st_size
    if size < header.file_length:  # It was truncated after it was opened.
        raise TruncatedFileError(size, header.file_length)
    if size > header.file_length:
        file.truncate(header.file_length)


def _with_signature(container: Container, header: Header, appended: bytes) -> Header:
    """Return the header that takes an appended signature into the metadata."""
    if len(container.signatures) == MAX_SIGNATURES:
        raise UnsupportedFileError(f"it has {MAX_SIGNATURES} signatures, which is the limit")
    if header.metadata_length + len(appended) > MAX_METADATA_BYTES:
        raise UnsupportedFileError("its metadata is at the limit, and has no room for a signature")
    metadata = (container.metadata.data, container.signature_bytes, appended)
    return header._replace(
        file_length=header.file_length + len(appended),
        metadata_length=header.metadata_length + len(appended),
        metadata_digest=digest_of_blocks(metadata),
        signatures_offset=header.signatures_offset or header.file_length,
    )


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


def _commit(file: BinaryIO, old: Header, appended: bytes, new: Header) -> None:
    try:
        _write_and_sync(file, old.file_length, appended)
    except BaseException:
        with suppress(OSError):
            file.truncate(old.file_length)
        raise
    _write_and_sync(file, 0, encode_header(new))


def _write_and_sync(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    os.fsync(file.fileno())
