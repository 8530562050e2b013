"""The names of a classifier's classes: where a file keeps them, and how they are written.

They are in a container's files of the role `labels`, or in a ZIP that follows a program.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from modelfmt.loading.store import Store
from modelfmt.model.contents import StoredFile, role_of
from modelfmt.wire import text
from modelfmt.wire.archive import ZipArchive
from modelfmt.wire.source import Source

MAX_LABELS_BYTES = 1 << 22
_MAX_LABEL_FILES = 16
_NUMBERED_LABEL = re.compile(r"(\d{1,9})(?:\s*[:,]\s*|\s+)(.+)", re.A)
_ZIP_END, _ZIP_END_SIZE, _LONGEST_ZIP_COMMENT = b"PK\x05\x06", 22, 0xFFFF


class Labels(NamedTuple):
    """The names in a file of labels. It covers `classes` classes, but may leave some unnamed."""

    file: str
    by_index: Mapping[int, str]
    classes: int


def stored_labels(files: Iterable[StoredFile]) -> list[tuple[str, str]]:
    """Return the name and the text of each of these files that holds labels, within the limits."""
    found = [f for f in files if f.role == "labels" and (f.size or 0) <= MAX_LABELS_BYTES]
    return [_decoded(file.name, bytes(file.read())) for file in found[:_MAX_LABEL_FILES]]


def appended_labels(program: Source) -> list[tuple[str, str]]:
    """Return the name and the text of each file of labels in the ZIP that may follow a program."""
    tail_size = min(program.size, _ZIP_END_SIZE + _LONGEST_ZIP_COMMENT)
    if _ZIP_END not in program.read(program.size - tail_size, tail_size):
        return []
    archive = ZipArchive(program)
    texts = [name for name in archive.names() if name.lower().endswith(".txt")]
    names = [name for name in texts if role_of(name) == "labels"] or texts
    return [_decoded(n, archive.read(n, MAX_LABELS_BYTES)) for n in names[:_MAX_LABEL_FILES]]


def _decoded(name: str, data: bytes) -> tuple[str, str]:
    return name, text.decode(data, lenient=True, name=name)


def parse_labels(file: str, source: str) -> Labels:
    """Parse a text that has one name on each line. The names may all be numbered."""
    lines = [line.strip() for line in re.split(r"\r\n?|\n", source.rstrip())]
    matches = [_NUMBERED_LABEL.fullmatch(line) for line in lines if line]
    numbered = {int(match[1]): match[2] for match in matches if match}
    # Indices start at 0, so "20 km/h" and "30 km/h" are whole names.
    if len(numbered) == len(matches) and 0 in numbered:
        return Labels(file, numbered, max(numbered) + 1)
    return Labels(file, {index: line for index, line in enumerate(lines) if line}, len(lines))


def related_files(store: Store, name: str) -> list[StoredFile]:
    """Return a model's own files, and then the attachments."""
    return [*store.files(name).values(), *attachments(store)]


def attachments(store: Store) -> list[StoredFile]:
    """Return the files that belong to no model, and so serve them all."""
    owned = {file for model in store.names for file in store.files(model)}
    return [file for file in store.files().values() if file.name not in owned]
