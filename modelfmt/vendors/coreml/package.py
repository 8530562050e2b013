"""The files of a Core ML model: an `.mlpackage`'s manifest, the model in it, and its weights.

A file of weights follows `mlmodel/src/MILBlob/Blob/StorageFormat.hpp` of apple/coremltools 9.0. A
program refers to a record in it, which says where the weight's bytes lie.
"""

from __future__ import annotations

import posixpath
import re
import struct
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from modelfmt.errors import DamagedFileError, TruncatedFileError, in_file
from modelfmt.model import dtypes
from modelfmt.model.contents import ReadResult, Repairs, Submodel, Weight
from modelfmt.model.graph import Value
from modelfmt.model.names import data_file_name
from modelfmt.model.tensor import Tensor, element_count
from modelfmt.model.values import ceil_div
from modelfmt.vendors.coreml.assembly import Blob
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.source import HEAD_BYTES, Extent, Source

_ITEMS_FOLDER = "Data"
_MODEL_FOLDER = "@model_path/"
_RECORD = struct.Struct("<I4xQQ40x")  # A mark, and the size and the offset of the data.
_RECORD_MARK = 0xDEADBEEF
_ODD_BITS = {"UINT1": 1, "UINT3": 3, "UINT6": 6}  # These have no array type.


class Package(NamedTuple):
    """A model and the files beside it. A model that was given by itself has no manifest."""

    bundle: Bundle
    model: Source
    model_name: str | None = None
    """The model's name in the bundle, unless it is the entry."""
    file_names: Iterable[str] = ()
    """Every file of the package."""

    def weights_file(self, path: str) -> str:
        """Return the name in the bundle of a file that the program refers to."""
        folder = posixpath.dirname(self.model_name or "")
        return _name_in(folder, path.removeprefix(_MODEL_FOLDER))

    def result(self, submodels: list[Submodel], index: BlobIndex, repairs: Repairs) -> ReadResult:
        """Return the result for these models, which lists every file that belongs to them."""
        data_files = {self.model_name: 0} if self.model_name else {}
        data_files |= index.least_sizes
        taken = {self.bundle.entry.base_name, *data_files}
        other_files = [name for name in self.file_names if name not in taken]
        return ReadResult(submodels, data_files, repairs.warnings(), other_files=other_files)


def open_package(bundle: Bundle) -> Package:
    """Find the model from the bundle's entry, which is a manifest or else the model itself."""
    if bundle.head.startswith(b"\x08"):  # The key of a model's version.
        return Package(bundle, bundle.entry)
    with in_file(bundle.entry.name):
        model_name, items = _read_manifest(bundle.entry)
    model = bundle.find(model_name)
    if model is None:
        raise DamagedFileError(f"its model {model_name!r} is missing")
    # A server lists no files, so add the JSON files that Xcode names in the manifest.
    names = [*bundle.names(), *(name for name in items if name.endswith(".json"))]
    return Package(bundle, model, model_name, dict.fromkeys(map(data_file_name, names)))


def _read_manifest(source: Source) -> tuple[str, list[str]]:
    """Return the name of the model, and the names of all the items."""
    manifest = text.parse_json(text.decode_source(source))
    paths = {}
    match manifest:
        case {"itemInfoEntries": dict(entries), "rootModelIdentifier": str(root)}:
            for identifier, entry in entries.items():
                if isinstance(entry, dict) and isinstance(path := entry.get("path"), str):
                    paths[identifier] = _name_in(_ITEMS_FOLDER, path)
            if root in paths:
                return paths[root], list(paths.values())
    raise DamagedFileError("its manifest names no model")


def _name_in(folder: str, path: str) -> str:
    is_relative = not re.match(r"[/\\]|\w+:", path)
    return data_file_name(posixpath.join(folder, path) if is_relative else path)


class BlobIndex:
    """Where the bytes of some blobs lie. Each record is read once, whoever shares it."""

    def __init__(self, package: Package, blobs: Iterable[Blob]) -> None:
        self._file_name = cache(package.weights_file)
        offsets: dict[str, set[int]] = defaultdict(set)
        for blob in blobs:
            if blob.offset < 0:
                raise DamagedFileError(f"it refers to a weight at offset {blob.offset}")
            offsets[self._file_name(blob.path)].add(blob.offset)
        self.least_sizes = dict.fromkeys(offsets, 0)
        """The files of weights by name, each with the end of its last blob."""
        self._extents: dict[tuple[str, int], Extent] = {}
        for name, wanted in offsets.items():
            if source := package.bundle.find(name):
                with in_file(source.name):
                    self._read_records(name, source, sorted(wanted))

    def weight(self, value: Value, blob: Blob) -> Weight:
        """Return a constant as a weight. If its file is missing, its type still gives its size."""
        name, dtype, file = value.name, value.dtype or "", self._file_name(blob.path)
        count, bits = element_count(value.shape), _ODD_BITS.get(dtype) or dtypes.bits(dtype)
        size = None if count is None or bits is None else ceil_div(count * bits, 8)
        extent = self._extents.get((file, blob.offset))
        if extent is None:
            if size is None:
                raise DamagedFileError(f"its data file {file!r} is missing")
            extent = Extent(blob.offset + _RECORD.size, size)
        if size not in (None, extent.size):
            found = f"{file!r} has {extent.size} for it"
            raise DamagedFileError(f"its weight {name!r} needs {size} bytes, but {found}")
        is_array = size is not None and dtype not in _ODD_BITS
        layout = "FMT_ND" if is_array else "FMT_COREML_LOW_BITS_FIRST"
        tensor = Tensor(name=name, dtype=value.dtype, shape=value.shape, format=layout)
        return Weight(tensor, extent.size, extent.offset, file)

    def _read_records(self, name: str, source: Source, offsets: list[int]) -> None:
        text.refuse_failed_download(source.head(HEAD_BYTES))
        if (end := offsets[-1] + _RECORD.size) > source.size:
            raise TruncatedFileError(source.size, end, at_least=True)
        records = source.gather(Extent(offset, _RECORD.size) for offset in offsets)
        for offset, record in zip(offsets, records, strict=True):
            mark, size, start = _RECORD.unpack(record)
            if mark != _RECORD_MARK:
                raise DamagedFileError(f"no weight starts at {offset}; is it another model's file?")
            self._extents[name, offset] = Extent(start, size)
            self.least_sizes[name] = max(self.least_sizes[name], start + size)
