"""The metadata FlatBuffer as a whole: written at once, and read on demand."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import cached_property
from typing import Any, NamedTuple

from modelfmt.container import records
from modelfmt.container.descriptions import decode_model, encode_model
from modelfmt.container.digests import DIGEST_BYTES
from modelfmt.container.segment_index import SegmentIndex
from modelfmt.container.weight_index import WeightIndex
from modelfmt.errors import DamagedFileError, SpecError, in_part
from modelfmt.limits import MAX_FILES, MAX_METADATA_BYTES, MAX_MODELS
from modelfmt.model.contents import Overview
from modelfmt.model.model import Model
from modelfmt.wire.flatbuffer import FlatBuffer, RawTable, checked_index
from modelfmt.wire.locations import Buffer

IDENTIFIER = b"MFT1"
METADATA = "the metadata"  # as errors name this part of a container


class FileRecord(NamedTuple):
    name: str
    role: str
    format: str | None
    size: int
    digest: bytes
    segments: Sequence[int]


class Superseded(NamedTuple):
    offset: int
    size: int
    digest: bytes


class ModelRecord(NamedTuple):
    model: Model
    files: Sequence[int]
    weights: Mapping[str, Any] | None
    """The record of its `WeightIndex`."""
    described_by_program: bool | None = None
    """None where the rule of format 1.0 gives the right answer."""


def minor_version(models: Iterable[ModelRecord]) -> int:
    """Return the oldest minor version that has every field which these models use.

    An older release does not edit a newer version, so a file claims no more than it needs.
    """
    return 1 if any(entry.described_by_program is not None for entry in models) else 0


def encode_metadata(
    models: Sequence[ModelRecord],
    files: Sequence[FileRecord],
    segments: SegmentIndex,
    overview: Overview | None,
    superseded: Sequence[Superseded] = (),
) -> memoryview:
    import flatbuffers

    if problem := _wrong_count(models, files):
        raise SpecError("", problem)
    names = {entry.model.name for entry in models}
    if len(names) < len(models):
        raise SpecError("models", "expected unique names, found a duplicate")
    container = {
        "models": [{**entry._asdict(), **encode_model(entry.model)} for entry in models],
        "files": [file._asdict() for file in files],
        "segments": segments.columns,
        "superseded": [old._asdict() for old in superseded] or None,
        "overview": overview
        and {"sections": overview.sections, "model": encode_model(overview.model)},
    }
    too_large = SpecError("", f"the metadata would exceed the limit of {MAX_METADATA_BYTES} bytes")
    builder = flatbuffers.Builder(4096 + 128 * len(segments))
    try:
        builder.Finish(records.CONTAINER.write(builder, container), IDENTIFIER)
    except flatbuffers.builder.BuilderSizeError as error:
        raise too_large from error
    if builder.Offset() > MAX_METADATA_BYTES:
        raise too_large
    return memoryview(builder.Bytes)[builder.Head() :]


class Metadata:
    """Opening reads the models' names and the columns' lengths; the rest waits to be asked for."""

    def __init__(self, data: Buffer) -> None:
        self.data = memoryview(data)
        if self.data[4:8] != IDENTIFIER:
            raise DamagedFileError("it lacks its identifier", part=METADATA)
        self._root = records.CONTAINER.read(FlatBuffer(self.data).root())
        self._tables: dict[str, RawTable] = {}
        self._weights = {}
        self._models: dict[str, Model] = {}
        if problem := _wrong_count(self._root.get("models", ()), self._root.get("files", ())):
            raise DamagedFileError(f"{problem}", part=METADATA)
        for table in self._root["models"]:
            fields = records.MODEL.read(table, ("name", "weights"))
            name = fields.get("name", "")
            if name in self._tables:
                raise DamagedFileError(f"two models are named {name!r}", part=METADATA)
            self._tables[name] = table
            self._weights[name] = WeightIndex(_columns(records.WEIGHT_INDEX, fields.get("weights")))
        self.names = tuple(self._tables)
        self.segments = SegmentIndex(_columns(records.SEGMENT_INDEX, self._root.get("segments")))

    def model(self, name: str) -> Model:
        if name not in self._models:
            with in_part(METADATA):
                self._models[name] = decode_model(self._tables[name])
        return self._models[name]

    def weights(self, name: str) -> WeightIndex:
        return self._weights[name]

    def described_by_program(self, name: str) -> bool | None:
        with in_part(METADATA):
            fields = records.MODEL.read(self._tables[name], ["described_by_program"])
        return fields.get("described_by_program")

    @cached_property
    def files_by_model(self) -> dict[str, list[int]]:
        return {
            name: [
                checked_index(index, len(self.files))
                for index in records.MODEL.read(table, ["files"]).get("files", ())
            ]
            for name, table in self._tables.items()
        }

    @cached_property
    def files(self) -> list[FileRecord]:
        files = [
            FileRecord(
                fields.get("name", ""),
                fields.get("role", "other"),
                fields.get("format"),
                fields.get("size", 0),
                _digest(fields),
                fields.get("segments", ()),
            )
            for fields in map(records.FILE.read, self._root.get("files", ()))
        ]
        if len({file.name for file in files}) < len(files):
            raise DamagedFileError("two files have one name", part=METADATA)
        return files

    @cached_property
    def superseded(self) -> list[Superseded]:
        return [
            Superseded(fields.get("offset", 0), fields.get("size", 0), _digest(fields))
            for fields in map(records.SUPERSEDED.read, self._root.get("superseded", ()))
        ]

    @cached_property
    def overview(self) -> Overview | None:
        fields = _columns(records.OVERVIEW, self._root.get("overview"))
        if "model" not in fields:
            return None
        with in_part(METADATA):
            return Overview(tuple(fields.get("sections", ())), decode_model(fields["model"]))


def _wrong_count(models: Sized, files: Sized) -> str | None:
    if not 1 <= len(models) <= MAX_MODELS:
        return f"expected 1 to {MAX_MODELS} models, found {len(models)}"
    if len(files) > MAX_FILES:
        return f"expected at most {MAX_FILES} files, found {len(files)}"
    return None


def _columns(record: records.Record, table: RawTable | None) -> dict[str, Any]:
    return {} if table is None else record.read(table)


def _digest(fields: Mapping[str, Any]) -> bytes:
    if len(fields.get("digest", b"")) != DIGEST_BYTES:
        raise DamagedFileError(f"a digest is not {DIGEST_BYTES} bytes", part=METADATA)
    return bytes(fields["digest"])
