"""Which of the files in a model's folder belong to the model.

A clone or a trainer's output also holds the same weights in other formats, optimizer states, logs
and checkpoints. So only the kinds of file that a library loads are taken, and the rest are named.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

from modelfmt.errors import DamagedFileError, ModelError, UnsupportedFileError, in_file
from modelfmt.limits import MAX_TEXT_BYTES
from modelfmt.model.names import check_file_name
from modelfmt.vendors import file_names
from modelfmt.vendors.safetensors import SUFFIX
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle, Listing
from modelfmt.wire.source import HEAD_BYTES, Source

_INDEX_SUFFIX = f"{SUFFIX}.index.json"
# The files that transformers, and then diffusers, look for, in this order.
_USUAL_WEIGHTS = [
    stem + suffix
    for stem in ("model", "diffusion_pytorch_model")
    for suffix in (SUFFIX, _INDEX_SUFFIX)
]
_ADAPTER = f"adapter_model{SUFFIX}"
_SHARD = re.compile(r"(.*)-\d+-of-\d+\.safetensors")
_MODULE = re.compile(r"\d+_\w+")  # a step of a sentence-transformers model, such as 2_Dense
_COMPANION = re.compile(
    r"(?i)\.(bpe|codes|jinja|json|md|model|py|spm|tiktoken|tokenizer|txt|vocab|yaml|yml)$"
    r"|^(licen[cs]e|notice|tokenizer|vocab)"
)
_TRAINING_OR_INDEX = re.compile(r"^trainer_state\.json$|\.index(\.\w+)?\.json$")
_LOADED = re.compile(r"config|token|vocab|merges|piece|modules|template")
_MAX_FILES = 10_000
_MAX_FILES_IN_SUBFOLDER = 100  # More than that is a data set.


@dataclass
class Files:
    """A folder's files by relative name, apart from its config and its caches.

    Attributes:
        weights: The model's safetensors, or the index of its shards.
        added_weights: The safetensors of its modules and its adapter.
        others: Its tokenizer, and its other small files.
        left_out: The rest, which still includes the shards. A subfolder's name ends in `/`.
        has_unread_weights: Whether a module's weights are a pickle, which is listed in `others`.
    """

    weights: str
    added_weights: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    has_unread_weights: bool = False


def is_one_model(bundle: Bundle) -> bool:
    """Return whether the folder of a config is one model, even one that `sort_files` refuses."""
    files, folders = _visible(bundle)
    if _weights_among(files) or any(map(_SHARD.fullmatch, files)):
        return True
    if not any(map(file_names.is_pickle, files)):
        return False
    # Beside an exported model, a pickle is only one file of a collection.
    inner = (name for folder in folders for name in _visible(bundle, folder).files)
    return all(map(file_names.is_pickle, filter(file_names.is_model, [*files, *inner])))


def sort_files(bundle: Bundle) -> Files:
    """Return what the folder holds. Raise if it has no weights that can be read."""
    names, folders = _visible(bundle)
    if (weights := _weights_among(names)) is None:
        raise _why_unread(names)
    if len(names) > _MAX_FILES:
        raise UnsupportedFileError(f"its folder has more than the limit of {_MAX_FILES:,} files")
    files = Files(weights)
    for name in names:
        if name in (bundle.entry.base_name, files.weights):
            continue
        if name == _ADAPTER:
            files.added_weights.append(name)
        else:
            _add_if_companion(files, bundle, name)
    for folder in folders:
        try:
            _add_subfolder(files, bundle, folder)
        except PermissionError:  # as with the lost+found of a disk that holds one model
            if _MODULE.fullmatch(folder):
                raise
            files.left_out.append(f"{folder}/")
    return files


def _weights_among(names: Sequence[str]) -> str | None:
    """Return the file that the weights are read through: one of a usual name, or the only one."""
    if usual := next((name for name in _USUAL_WEIGHTS if name in names), None):
        return usual
    found = [name for name in names if name.lower().endswith(_INDEX_SUFFIX)]
    found = found or [name for name in names if name.lower().endswith(SUFFIX)]
    return found[0] if len(found) == 1 and not _SHARD.fullmatch(found[0]) else None


def _why_unread(names: Sequence[str]) -> ModelError:
    if shard := next(filter(None, map(_SHARD.fullmatch, names)), None):
        return DamagedFileError(f"the index of its shards, {shard[1]}{_INDEX_SUFFIX}, is missing")
    pickle = next(filter(file_names.is_pickle, names), None)
    return UnsupportedFileError(f"its weights are in {pickle}; {file_names.PICKLE_REFUSAL}")


def _visible(bundle: Bundle, folder: str = "") -> Listing:
    """List a folder without its caches."""
    files, folders = bundle.listing(folder)
    return Listing(*(list(filterfalse(file_names.is_cache, names)) for names in (files, folders)))


def _add_subfolder(files: Files, bundle: Bundle, folder: str) -> None:
    """Add a module, or the small files of a subfolder that is neither a model nor a data set."""
    names, deeper = _visible(bundle, folder)
    is_module = _MODULE.fullmatch(folder)
    is_other_model = not is_module and any(map(file_names.is_model, [folder, *names]))
    if is_other_model or len(names) > _MAX_FILES_IN_SUBFOLDER:
        files.left_out.append(f"{folder}/")
        return
    weights = _weights_among(names)
    for name in names:
        path = f"{folder}/{name}"
        if name == weights and name.endswith(SUFFIX):
            files.added_weights.append(path)
        elif weights is None and file_names.is_pickle(name):
            files.others.append(path)
            files.has_unread_weights = True
        else:
            _add_if_companion(files, bundle, path)
    files.left_out += (f"{folder}/{name}/" for name in deeper)


def _add_if_companion(files: Files, bundle: Bundle, path: str) -> None:
    if _is_companion(bundle, path):
        files.others.append(path)
    else:
        files.left_out.append(path)


def _is_companion(bundle: Bundle, path: str) -> bool:
    """Return whether a file goes with the model. Raise if it does, but its download failed."""
    name = posixpath.basename(path)
    if not _COMPANION.search(name) or _TRAINING_OR_INDEX.search(name) or file_names.is_model(name):
        return False
    try:
        check_file_name(path)
        source = bundle.find(path)
    except ModelError:  # It is a pipe, a link out of the folder, or cannot be stored by its name.
        return False
    if source is None:  # It is a link to a blob that is gone, and is reported as missing.
        return True
    if _LOADED.search(name):
        _require_whole(source)
    return source.size <= MAX_TEXT_BYTES


def _require_whole(source: Source) -> None:
    """Raise if a file is visibly not all there. A tokenizer is too large to parse on every read."""
    with in_file(source.name):
        text.refuse_failed_download(source.head(HEAD_BYTES))
        size = min(source.size, HEAD_BYTES)
        ending = source.read(source.size - size, size).rstrip(b"\0 \t\r\n")
        if source.name.endswith(".json") and not ending.endswith((b"}", b"]")):
            raise DamagedFileError("its JSON is truncated; download or copy it again")
