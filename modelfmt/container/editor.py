"""Replaces a container's metadata in place, without touching its payload.

New metadata is appended and synced; one write then turns the header to it. Before that write the
file has its old content and a tail that readers ignore, and after it the new.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import BinaryIO

from modelfmt.container.digests import digest
from modelfmt.container.header import ALIGNMENT, MAX_LENGTH, Header, encode_header
from modelfmt.container.integrity import check_structure
from modelfmt.container.metadata import ModelRecord, Superseded, encode_metadata
from modelfmt.container.reader import Container
from modelfmt.errors import ModelError, TruncatedFileError
from modelfmt.model.contents import Overview
from modelfmt.model.model import Model
from modelfmt.wire.atomic import blaming_disk, locked
from modelfmt.wire.source import FileSource

Revision = tuple[Mapping[str, Model], Overview | None]
"""The models that change, by their present names, and the overview that the file is to have."""


def revise(path: str | os.PathLike[str], change: Callable[[Container], Revision]) -> None:
    """Store what `change` makes of the container as it stands once it is locked."""
    with locked(path), open(path, "r+b", buffering=0) as file, blaming_disk(path):
        with closing(FileSource(path)) as source:
            if not os.path.samestat(os.fstat(file.fileno()), os.fstat(source.fileno())):
                raise ModelError("it was replaced as it was being opened; try again")
            header, metadata = _revised(Container(source, source.head(MAX_LENGTH)), change)
        if (size := os.fstat(file.fileno()).st_size) < header.file_length:  # cut meanwhile
            raise TruncatedFileError(size, header.file_length)
        if size > header.file_length:
            file.truncate(header.file_length)
        if metadata is not None:
            _commit(file, header, metadata)


def _revised(
    container: Container, change: Callable[[Container], Revision]
) -> tuple[Header, memoryview | None]:
    """The present header, and the new metadata; None where nothing would change."""
    container.require_current_version()
    check_structure(container)
    old, header = container.metadata, container.header
    models, overview = change(container)
    # Compared as text, since 1, 1.0 and True are equal as values.
    before = ({name: old.model(name) for name in models}, old.overview)
    if repr(before) == repr((dict(models), overview)):
        return header, None
    entries = [
        ModelRecord(
            models.get(name) or old.model(name),
            old.files_by_model[name],
            old.weights(name).record(),
            old.described_by_program(name),
        )
        for name in old.names
    ]
    replaced = Superseded(header.metadata_offset, header.metadata_length, header.metadata_digest)
    superseded = [*old.superseded, replaced]
    return header, encode_metadata(entries, old.files, old.segments, overview, superseded)


def _commit(file: BinaryIO, old: Header, metadata: memoryview) -> None:
    padding = bytes(-old.file_length % ALIGNMENT)
    offset = old.file_length + len(padding)
    try:
        _write_at(file, old.file_length, padding + metadata)
    except BaseException:
        with suppress(OSError):
            file.truncate(old.file_length)
        raise
    new = old._replace(
        file_length=offset + len(metadata),
        metadata_offset=offset,
        metadata_length=len(metadata),
        metadata_digest=digest(metadata),
    )
    _write_at(file, 0, encode_header(new))


def _write_at(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    os.fsync(file.fileno())
