"""The names of a classifier's classes: where a file keeps them, and how they are written.

They are in a container's files of the role `labels`, or in a ZIP that follows a program. The
program's metadata may say which of the ZIP's files are labels, of which output and in which locale.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from modelfmt.loading.store import Store
from modelfmt.model.contents import StoredFile, role_of
from modelfmt.model.model import Model
from modelfmt.wire import text
from modelfmt.wire.archive import END_MAGIC, ZipArchive, read_tail
from modelfmt.wire.source import Source

MAX_LABELS_BYTES = 1 << 22
_MAX_LABEL_FILES = 16
_NUMBERED_LABEL = re.compile(r"(\d{1,9})(?:\s*[:,]\s*|\s+)(.+)", re.A)
_OF_SCORES, _OF_VALUES = "TENSOR_AXIS_LABELS", "TENSOR_VALUE_LABELS"


class Labels(NamedTuple):
    """The names in a file of labels. It covers `classes` classes, but may leave some unnamed."""

    file: str
    by_index: Mapping[int, str]
    classes: int
    output: str | None = None
    """The output that they belong to, or None if they serve any that has as many classes."""


class AssociatedFile(NamedTuple):
    """A file that a program's metadata names. What the metadata does not state is None."""

    name: str
    type: str | None = None
    locale: str | None = None
    input: str | None = None
    output: str | None = None

    @property
    def names_scores(self) -> bool:
        """Whether it names each position of an output, as a classifier's labels do."""
        return self.type == _OF_SCORES and self.input is None

    @property
    def holds_labels(self) -> bool:
        """Whether it names scores, or else the values of an output, as a detector's labels do."""
        return self.type in (_OF_SCORES, _OF_VALUES)


def associated_files(program_model: Model) -> list[AssociatedFile]:
    """Return the files that a model names. It must be as its reader describes it, with no spec."""
    listed = program_model.info.get("metadata", {}).get("associated_files", ())
    return [AssociatedFile(**file) for file in listed]


def stored_labels(files: Iterable[StoredFile]) -> list[tuple[str, str]]:
    """Return the name and the text of each of these files that holds labels, within the limits."""
    found = [f for f in files if f.role == "labels" and (f.size or 0) <= MAX_LABELS_BYTES]
    return [_decoded(file.name, bytes(file.read())) for file in found[:_MAX_LABEL_FILES]]


def appended_labels(program: Source, associated: Collection[AssociatedFile]) -> dict[str, str]:
    """Return the text of each file of labels in the ZIP that may follow a program, by its name.

    The metadata says which files are labels. If the ZIP has none of those, the files' names decide.
    """
    if END_MAGIC not in read_tail(program):
        return {}
    archive = ZipArchive(program)
    members = dict.fromkeys(archive.names())
    names = [*dict.fromkeys(f.name for f in associated if f.holds_labels and f.name in members)]
    if not names:
        others = {file.name for file in associated if file.type}
        texts = [name for name in members if name.lower().endswith(".txt") and name not in others]
        names = [name for name in texts if role_of(name) == "labels"] or texts
    return dict(_decoded(n, archive.read(n, MAX_LABELS_BYTES)) for n in names[:_MAX_LABEL_FILES])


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
