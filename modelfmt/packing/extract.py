"""`modelfmt.extract`: a container's files, its weights or its metadata, as files again."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from modelfmt.container.keys import Keys, trusted_keys
from modelfmt.errors import (
    ModelError,
    UnsupportedFileError,
    UsageError,
    in_file,
    unknown_name,
    warn,
)
from modelfmt.loading.detection import open_store
from modelfmt.loading.members import files_and_members, located_members
from modelfmt.loading.model_file import Weights
from modelfmt.loading.store import Meter, Progress, Store
from modelfmt.model.contents import Weight
from modelfmt.model.names import check_file_names, folders_of, name_on_disk
from modelfmt.model.tensor import Tensor, dense_bytes, has_known_layout
from modelfmt.model.values import result_to_json
from modelfmt.vendors import safetensors
from modelfmt.wire.atomic import atomic_write
from modelfmt.wire.locations import Buffer, Location, PathLike, first_same_file, is_inside, is_url
from modelfmt.wording import pluralize

METADATA_NAME = "metadata.fb"
WEIGHTS_NAME = f"weights{safetensors.SUFFIX}"

_MAX_STEM_BYTES = 200
# safetensors has no integers under a byte.
_WIDENED = {"INT2": "INT8", "INT4": "INT8", "UINT2": "UINT8", "UINT4": "UINT8"}


@dataclass(frozen=True, kw_only=True)
class Extracted:
    """The result of `extract`.

    Attributes:
        files: The paths that were written.
    """

    files: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        """Return what `modelfmt extract --json` prints."""
        return result_to_json(self)


class _Output(NamedTuple):
    name: str
    size: int
    blocks: Iterable[Buffer]


def extract(
    file: Location,
    folder: PathLike,
    *,
    names: Iterable[str] = (),
    weights: bool = False,
    metadata: bool = False,
    key: Keys | None = None,
    progress: Progress | None = None,
) -> Extracted:
    """Write out the files of a container byte for byte, as `modelfmt extract` does.

    Each file is checked against its digest, and appears whole or not at all.

    Args:
        file: A path, a URL or bytes.
        folder: Where to write. It is made if it is missing, and nothing is written outside it.
        names: What to write; by default, everything. A name picks a file, a folder of files or a
            model. With `weights`, it picks a model or a weight, or adds a file.
        weights: Write the weights as safetensors instead of the files.
        metadata: Write the container's FlatBuffer as `metadata.fb` instead of the files.
        key: A public key, or several, of which one must have signed the file. Each is the path of a
            PEM file, or the PEM itself. A local file is then verified whole before anything is
            written.
        progress: Called with the bytes done so far and the bytes in all.

    Returns:
        The paths that were written.

    Raises:
        DamagedFileError: The file is truncated or altered.
        SignatureError: No given key signed it.
        UnsupportedFileError: safetensors cannot hold a weight, or the file has no such metadata.
        KeyError: A name picks nothing.
        OSError: A file cannot be read or written.
    """
    names = [names] if isinstance(names, str) else list(names)
    with open_store(file, keys=trusted_keys(key)) as store, in_file(store.name):
        outputs = _plan(store, names, weights, metadata)
        check_file_names(output.name for output in outputs)
        paths = [_destination(Path(folder), output.name) for output in outputs]
        if being_read := first_same_file(paths, store.local_paths()):
            raise UsageError(f"{being_read} is being read; extract into another folder")
        if key is not None and not is_url(file):
            store.require_intact()
        meter = Meter(sum(output.size for output in outputs), progress)
        for path, output in zip(paths, outputs, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path, sync=False) as target:
                for block in meter.through(output.blocks):
                    target.write(block)
    return Extracted(files=tuple(map(str, paths)))


def _plan(store: Store, names: list[str], weights: bool, metadata: bool) -> list[_Output]:
    """Return the files to write. No payload is read until their blocks are."""
    outputs = []
    store.check_structure()
    if metadata:
        data = store.raw_metadata()
        outputs.append(_Output(METADATA_NAME, len(data), [data]))
    if weights:
        chosen, names = _choose_weights(store, names)
        tables = {model: store.weights(model) for model in chosen}
        store.check_stated_digests({tables[m][name].file for m in chosen for name in chosen[m]})
        targets = _weight_file_names(store.names)
        outputs += [_safetensors(store, m, own, targets[m]) for m, own in chosen.items()]
    files, members = files_and_members(store), located_members(store)
    chosen_files = _choose_files(store, files, names) if names or weights or metadata else files
    store.check_stated_digests({members[name].file for name in chosen_files if name in members})
    for name in chosen_files:
        blocks = store.range_blocks(*members[name]) if name in members else store.file_blocks(name)
        outputs.append(_Output(name, files[name].size or 0, blocks))
    if not outputs:
        lacking = "weights that can be read" if weights else "files (try --weights or --metadata)"
        warn(f"{store.name}: it holds no {lacking}")
    return outputs


def _choose_files(store: Store, files: Collection[str], names: list[str]) -> list[str]:
    """Return the files that the names pick. A name is tried as a file, a folder, then a model."""
    folders = defaultdict(list)
    for file in files:
        for folder in folders_of(file):
            folders[folder].append(file)
    chosen: list[str] = []
    for name in dict.fromkeys(names):
        if found := [name] if name in files else folders.get(name.rstrip("/")):
            chosen += found
        elif store.has_model(name):
            chosen += files_and_members(store, name)
        else:
            raise unknown_name("file, folder or model", name, [*files, *store.names])
    return list(dict.fromkeys(chosen))


def _choose_weights(store: Store, names: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the weights to write for each model, and the names that picked no model or weight."""
    tables = {model: store.weights(model) for model in store.names}
    picks = set(names).intersection(chain(tables, *tables.values()))
    chosen = {}
    for model, table in tables.items():
        wanted = [name for name in table if not picks or model in picks or name in picks]
        plain = [name for name in wanted if name in picks or _is_array(table[name])]
        if len(plain) < len(wanted):
            skipped = len(wanted) - len(plain)
            weights = pluralize(skipped, "weight")
            warn(f"left out {weights} of {model!r}, not stored as plain arrays")
        if plain:
            chosen[model] = plain
    return chosen, [name for name in names if name not in picks]


def _is_array(weight: Weight) -> bool:
    """Return whether a weight is stored plainly, and in a layout that we can follow."""
    return weight.offset is not None and has_known_layout(weight.tensor)


def _weight_file_names(models: Sequence[str]) -> dict[str, str]:
    """Return a safe file name for each model. Names that would clash on disk get a number."""
    if len(models) == 1:
        return {models[0]: WEIGHTS_NAME}
    plain = (re.sub(r"[^\w#+-]", "_", model) for model in models)
    stems = [stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore") for stem in plain]
    counts = Counter(map(name_on_disk, stems))
    return {
        model: (stem if counts[name_on_disk(stem)] == 1 else f"{stem}.{index}") + safetensors.SUFFIX
        for index, (model, stem) in enumerate(zip(models, stems, strict=True))
    }


def _safetensors(store: Store, model: str, names: list[str], target: str) -> _Output:
    table, arrays = store.weights(model), Weights(store, model)
    tensors = []
    for name in names:
        stored = table[name].tensor
        dtype = _WIDENED.get(stored.dtype or "", stored.dtype)
        size = dense_bytes(dtype, stored.shape)
        if size is None or dtype not in safetensors.DTYPES.values() or name == "__metadata__":
            raise UnsupportedFileError(
                f"safetensors cannot hold weight {name!r} of type {dtype}; "
                "name the weights to write, or read its bytes with `raw` in Python"
            )
        tensors.append((Tensor(name=name, dtype=dtype, shape=stored.shape), size))
    # The widest types go first, so that every tensor is aligned.
    tensors.sort(key=lambda entry: -(dense_bytes(entry[0].dtype, [1]) or 0))
    header = safetensors.encode_header(tensors)

    def blocks() -> Iterator[Buffer]:
        from modelfmt.buffers.elements import numpy_dtype
        from modelfmt.buffers.layout import as_stored

        yield header
        for tensor, _ in tensors:
            yield as_stored(arrays[tensor.name].astype(numpy_dtype(tensor.dtype), copy=False))[1]

    return _Output(target, len(header) + sum(size for _, size in tensors), blocks())


def _destination(folder: Path, name: str) -> Path:
    path = folder / name
    steps = map(PureWindowsPath, name.split("/"))
    if sys.platform == "win32" and (":" in name or any(step.is_reserved() for step in steps)):
        raise UnsupportedFileError(f"Windows cannot have a file named {name!r}")
    if not is_inside(os.path.realpath(folder), os.path.realpath(path)):
        raise ModelError(f"{path} leads out of {folder} through a link; use an empty folder")
    return path
