"""The names of a classifier's classes, from wherever they are kept."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from modelfmt.errors import ModelError, warn
from modelfmt.loading.store import Store
from modelfmt.model.contents import role_of
from modelfmt.runtime.program import Runnable, companions
from modelfmt.wire import text
from modelfmt.wire.bundle import ZipBundle
from modelfmt.wire.source import FileSource

MAX_LABELS_BYTES = 1 << 22
_MAX_FILES = 16
_NUMBERED = re.compile(r"(\d{1,9})(?:\s*[:,]\s*|\s+)(.+)", re.A)


class Labels(NamedTuple):
    file: str
    by_index: Mapping[int, str]
    classes: int
    """How many it covers."""


def read_labels(path: str) -> Labels:
    return parse_labels(path, text.read_text(path, lenient=True))


def parse_labels(file: str, source: str) -> Labels:
    """A name a line, perhaps each after its index."""
    lines = [line.strip() for line in re.split(r"\r\n?|\n", source.rstrip())]
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    numbered = {int(match[1]): match[2] for match in matches if match}
    # "20 km/h" and "30 km/h" are names; indices start at 0.
    if len(numbered) == len(matches) and 0 in numbered:
        return Labels(file, numbered, max(numbered) + 1)
    return Labels(file, {index: line for index, line in enumerate(lines) if line}, len(lines))


def stored_labels(store: Store, name: str, runnable: Runnable) -> list[Labels]:
    """Those in the container, then those that follow a TFLite program."""
    files = [
        file.name
        for file in companions(store, name)
        if file.role == "labels" and (file.size or 0) <= MAX_LABELS_BYTES
    ]
    found = [(file, bytes(store.file(file).read())) for file in files[:_MAX_FILES]]
    if runnable.engine.may_append_labels and zipfile.is_zipfile(runnable.path):
        try:
            found += _zipped(runnable.path)
        except ModelError as error:
            warn(f"{runnable.file}: the labels in its ZIP cannot be read: {error.cause}")
    return [parse_labels(file, text.decode(data, lenient=True, name=file)) for file, data in found]


def fitting(candidates: Sequence[Labels], classes: int) -> Labels | None:
    """Labels of another count would name every class wrongly, for all we know."""
    return next((labels for labels in candidates if labels.classes == classes), None)


def _zipped(path: str) -> list[tuple[str, bytes]]:
    with closing(FileSource(path)) as source:
        archive = ZipBundle(source)
        texts = [name for name in archive.names() if name.lower().endswith(".txt")]
        names = [name for name in texts if role_of(name) == "labels"] or texts
        return [(name, archive.read(name, MAX_LABELS_BYTES)) for name in names[:_MAX_FILES]]
