"""A folder that is not one model, as the list of all the models in and below it.

`expand` walks the folder, keeps each file that is a model by its content or by its name, and then
drops those that another model reads, such as its shards. It also walks a folder that is one model,
since that may hold exports and checkpoints too. The gates rely on the list, so whatever might be a
model stays on it: opening that entry then fails, and says why.
"""

from __future__ import annotations

import os
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import PurePath
from typing import NamedTuple

from modelfmt.container.header import looks_like_container
from modelfmt.errors import DamagedFileError, ModelError, UnsupportedFileError
from modelfmt.limits import MAX_FILES, MAX_TEXT_BYTES
from modelfmt.loading.detection import holds_model_array, is_model_folder, open_store
from modelfmt.vendors import file_names, registry
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.locations import Location, is_inside
from modelfmt.wire.source import FileSource

# Notes may start with a magic, as in "GGUF files". No model in a text format starts with a letter.
_PROSE = re.compile(rb"[A-Za-z][^\x00-\x08\x0e-\x1a]{16,}")


class Entry(NamedTuple):
    """One model for a command to open, or a place where models could not be looked for."""

    location: Location
    error: ModelError | OSError | None = None
    in_collection: bool = False

    def require(self) -> Location:
        """Return the location to open, or raise the error that was found there."""
        if self.error:
            raise self.error
        return self.location


def expand(locations: Iterable[Location]) -> list[Entry]:
    """Return an entry for each location, with a collection's models in place of the collection.

    Every location gives at least one entry, since a folder without a model is an error.
    """
    entries = []
    for location in locations:
        if isinstance(location, str | os.PathLike) and _is_collection(os.fspath(location)):
            reason = "this is a folder with no model in or below it"
            folder = os.fspath(location)
            entries += models_in(folder) or [Entry(folder, ModelError(reason, file=folder))]
        else:
            entries.append(Entry(location))
    return entries


def models_in(folder: str) -> list[Entry]:
    """Return the models in and below a folder. If the folder is itself a model, it comes first."""
    try:
        found = sorted(_walk(folder), key=lambda candidate: PurePath(candidate.path).parts)
    except UnsupportedFileError as error:
        return [Entry(folder, error)]
    found = _without_companions(_without_training_state(found))
    return [Entry(each.path, each.error, in_collection=True) for each in found]


def _is_collection(path: str) -> bool:
    try:
        return path != "-" and os.path.isdir(path) and not is_model_folder(path)
    except (ModelError, OSError):  # Opening it as a model reports the same error.
        return False


class _Candidate(NamedTuple):
    path: str
    error: ModelError | OSError | None = None
    is_recognized: bool = False
    """Whether its content is that of a model, rather than only its name."""


def _walk(root: str) -> Iterator[_Candidate]:
    """Yield what may be a model. Each folder is entered once, however many links lead to it."""
    real_root = os.path.realpath(root)
    waiting, entered, name_count = deque([root]), set(), 0
    while waiting:
        folder = waiting.popleft()
        real = os.path.realpath(folder)
        leads_back_up = real != real_root and is_inside(real, real_root)
        if real in entered or leads_back_up:
            continue
        entered.add(real)
        is_package = file_names.is_package(os.path.abspath(folder))
        if not _is_collection(folder):
            yield _Candidate(folder, is_recognized=True)
        elif is_package:
            reason = "its manifest is missing or damaged; download or copy it again"
            yield _Candidate(folder, DamagedFileError(reason, file=folder))
        if is_package:
            continue
        try:
            with os.scandir(folder) as scan:
                children = sorted(scan, key=lambda child: child.name)
        except OSError as error:
            yield _Candidate(folder, error)
            continue
        if (name_count := name_count + len(children)) > MAX_FILES:
            reason = f"it holds more than the limit of {MAX_FILES:,} files; name its subfolders"
            raise UnsupportedFileError(reason, file=root)
        for child in children:
            if not os.path.isdir(child):
                yield from filter(None, [_examine(child.path)])
            elif file_names.is_cache(child.name) or file_names.is_blob_store(child.path):
                continue
            elif child.is_symlink():  # It waits, so that a folder is listed by its own name.
                waiting.append(child.path)
            else:
                waiting.appendleft(child.path)


def _examine(path: str) -> _Candidate | None:
    """Return a file as a candidate, or None if it is no model."""
    name = os.path.basename(path)
    if file_names.is_plain(name):
        return _Candidate(path, is_recognized=True) if _is_misnamed_model(path) else None
    by_name = _Candidate(path) if file_names.is_model(name) else None
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe, a socket or a device
        return by_name
    try:
        with closing(FileSource(path)) as source, closing(Bundle(source)) as bundle:
            if _is_failed_download(bundle.head):
                is_pointer = b"git-lfs" in bundle.head  # It stands for a large file of any kind.
                return _Candidate(path) if is_pointer or file_names.may_be_model(name) else None
            if _is_model(bundle):
                return _Candidate(path, is_recognized=True)
    except (ModelError, OSError):  # Nothing shows that it is not a model.
        return _Candidate(path)
    if file_names.is_pickle(name):
        return _Candidate(path, UnsupportedFileError(file_names.PICKLE_REFUSAL, file=path))
    return by_name


def _is_misnamed_model(path: str) -> bool:
    """Return whether a file that is named as a photo or a document is shown to be a model."""
    try:
        with closing(FileSource(path)) as source, closing(Bundle(source)) as bundle:
            # A text that is too long to search is a data set here, rather than C source.
            may_be_source = source.size <= MAX_TEXT_BYTES
            return source.size > 0 and _is_model(bundle, may_be_source=may_be_source)
    except (ModelError, OSError):
        return False


def _is_failed_download(head: bytes) -> bool:
    """Return whether a file is empty, a Git LFS pointer or a web page."""
    try:
        text.refuse_failed_download(head)
    except ModelError:
        return True
    return not head


def _is_model(bundle: Bundle, *, may_be_source: bool = True) -> bool:
    """Return whether a file holds a model, even in a format without a reader. A report does not."""
    if looks_like_container(bundle.head):
        return True
    format_ = None if _PROSE.fullmatch(bundle.head) else registry.detect(bundle)
    if format_ is None:
        return may_be_source and holds_model_array(bundle.entry)
    return not format_.is_generic


def _without_training_state(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    """Drop what a training library left in a model's folder, such as the same weights as pickles.

    Almost every clone has some, and we read none of them. Verifying the model names them.
    """
    models = {PurePath(candidate.path) for candidate in candidates if candidate.is_recognized}

    def is_state(candidate: _Candidate) -> bool:
        path = PurePath(candidate.path)
        is_unread = not candidate.is_recognized and file_names.is_training_state(path.name)
        is_named_so = is_unread or file_names.is_training_index(path.name)
        return is_named_so and not models.isdisjoint(path.parents)

    return [candidate for candidate in candidates if not is_state(candidate)]


def _without_companions(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    """Return the candidates that are not among the files of another.

    A model that cannot be opened does not say which files are its own. It fails a gate by itself,
    so the files that are named as its weights are dropped too.
    """
    if len(candidates) == 1:
        return list(candidates)
    companions: set[PurePath] = set()
    failed: set[PurePath] = set()
    for path, _, is_recognized in candidates:
        own_path = PurePath(path)
        if not is_recognized or own_path in companions:
            continue
        try:
            companions |= _parts_of(path) - {own_path}
        except (ModelError, OSError, MemoryError):
            failed.add(own_path)
    failed_stems = {path.parent / name for path in failed for name in (path.name, path.stem)}

    def is_companion(candidate: _Candidate) -> bool:
        path = PurePath(candidate.path)
        if path in companions or (path.parent in failed and file_names.is_safetensors(path.name)):
            return True
        is_raw_data = not candidate.is_recognized and path.suffix in (".bin", ".data")
        return is_raw_data and path.with_suffix("") in failed_stems

    return [candidate for candidate in candidates if not is_companion(candidate)]


def _parts_of(model: str) -> set[PurePath]:
    """Return the files that a model reads. For a folder, add the subfolders that they lie in."""
    with warnings.catch_warnings(action="ignore"), open_store(model) as store:
        files = set(map(PurePath, store.local_paths()))
    return files | {file.parent for file in files} if os.path.isdir(model) else files
