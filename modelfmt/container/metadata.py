"""The metadata FlatBuffer as a whole. It is written all at once, and decoded on demand.

A model's *outline* is the `Model` that its table describes. That is the whole model, unless the
quantization of its inner tensors is in the payload; see `quantization`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import fields as dataclass_fields
from functools import cached_property
from typing import Any, NamedTuple

from modelfmt.container.indexes import METADATA, SegmentIndex, WeightIndex
from modelfmt.container.records import TABLES, Encoder, read_dataclass, stored_fields
from modelfmt.container.workers import DIGEST_BYTES
from modelfmt.errors import DamagedFileError, SpecError, in_part
from modelfmt.limits import MAX_FILES, MAX_METADATA_BYTES, MAX_MODELS
from modelfmt.model.computation import Compute, Operator
from modelfmt.model.contents import Member, Overview, check_members
from modelfmt.model.model import Model
from modelfmt.wire.flatbuffer import FlatBuffer, RawTable, checked_index
from modelfmt.wire.locations import Buffer

_IDENTIFIER = b"MFT1"
_CONTAINER, _MODEL = TABLES["Container"], TABLES["Model"]
_BESIDE_THE_OUTLINE = _MODEL.fields.keys() - {field.name for field in dataclass_fields(Model)}
_TOO_LARGE = f"the metadata would exceed the limit of {MAX_METADATA_BYTES} bytes"
_FILE_DEFAULTS: Any = {"name": "", "role": "other", "format": None, "size": 0, "segments": ()}
_MEMBER_DEFAULTS: Any = {"name": "", "offset": 0, "size": 0}


class FileRecord(NamedTuple):
    """A stored file. Its bytes are those of its segments, end to end."""

    name: str
    role: str
    format: str | None
    size: int
    digest: bytes
    segments: Sequence[int]
    members: Sequence[Member] = ()


class Superseded(NamedTuple):
    """Metadata that one or more edits replaced. It stays in the file, so it is still verified."""

    offset: int
    size: int
    digest: bytes


class ComputationRecord(NamedTuple):
    """What a model computes. A field is None if it is unknown."""

    operators: Sequence[Operator] | None = None
    compute: Compute | None = None
    layers: int | None = None  # The index of the segment that holds them.


class ModelRecord(NamedTuple):
    """A model's outline, with the fields of its table that `Model` does not have."""

    model: Model
    files: Sequence[int]
    weights: dict[str, Any] | None  # The columns of its `WeightIndex`.
    described_by_program: bool | None = None  # None if the rule of format 1.0 gives the answer.
    computation: ComputationRecord = ComputationRecord()
    inner_quant: Sequence[int] | None = None  # The segments that hold what `model` leaves out.


def encode_metadata(
    models: Sequence[ModelRecord],
    files: Sequence[FileRecord],
    segments: SegmentIndex,
    overview: Overview | None,
) -> tuple[memoryview, int]:
    """Return the FlatBuffer, and the oldest minor version that has every field in it.

    A release does not edit a file of a newer version, so a file claims no more than it needs.
    """
    if problem := _count_problem(models, files):
        raise SpecError("", problem)
    _require_unique([record.model.name for record in models])
    container = {
        "models": [
            record._asdict() | record.computation._asdict() | stored_fields(record.model)
            for record in models
        ],
        "files": [_file_fields(file) for file in files],
        "segments": segments.columns,
        "overview": overview,
    }
    encoder = Encoder(expected_size=4096 + 128 * len(segments))
    return _within_limit(_finish(encoder, container)), encoder.minor_version


def revise_metadata(
    old: Metadata,
    outlines: Mapping[str, Model],
    overview: Overview | None,
    superseded: Sequence[Superseded],
) -> tuple[memoryview, int]:
    """Return a changed FlatBuffer, and the oldest minor version that has the changed fields.

    `outlines` replace the models of these names, and `overview` the old one unless it is None.
    Everything else is copied without being decoded.
    """
    from modelfmt.container.compaction import compact

    _require_unique([outlines[name].name if name in outlines else name for name in old.names])
    buffer, encoder = FlatBuffer(old.data), Encoder(expected_size=len(old.data) + (64 << 10))
    old_object = encoder.include(old.data)

    def revised_model(name: str, table: int) -> dict[str, Any]:
        fields = old.fields_of(name, _BESIDE_THE_OUTLINE)
        fields |= {
            k: old_object(at) for k, at in _MODEL.locate(buffer, table).items() if k in fields
        }
        return fields | stored_fields(outlines[name])

    with in_part(METADATA):
        root = _CONTAINER.locate(buffer, buffer.follow(0))
        tables = (buffer.follow(root["models"] + 4 + 4 * row) for row in range(len(old.names)))
        container: dict[str, Any] = {key: old_object(position) for key, position in root.items()}
        container["models"] = [
            revised_model(name, table) if name in outlines else old_object(table)
            for name, table in zip(old.names, tables, strict=True)
        ]
    container["superseded"] = [entry._asdict() for entry in superseded]
    if overview is not None:
        container["overview"] = overview
    with_garbage = _finish(encoder, container)
    with in_part(METADATA):
        data = compact(with_garbage, _CONTAINER)
    return _within_limit(data), encoder.minor_version


def _finish(encoder: Encoder, container: dict[str, Any]) -> memoryview:
    from flatbuffers.builder import BuilderSizeError

    builder = encoder.builder
    try:
        builder.Finish(encoder.table(_CONTAINER, container), _IDENTIFIER)
    except BuilderSizeError as error:
        raise SpecError("", _TOO_LARGE) from error
    return memoryview(builder.Bytes)[builder.Head() :]


def _within_limit(data: memoryview) -> memoryview:
    if len(data) > MAX_METADATA_BYTES:
        raise SpecError("", _TOO_LARGE)
    return data


def _require_unique(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise SpecError("models", "expected unique names, found a duplicate")


class Metadata:
    """Decodes the FlatBuffer. Opening reads only the models' names and the columns' lengths."""

    def __init__(self, data: Buffer) -> None:
        self.data = memoryview(data)
        if self.data[4:8] != _IDENTIFIER:
            raise DamagedFileError("it lacks its identifier", part=METADATA)
        self._root = root = _CONTAINER.read(FlatBuffer(self.data).root(RawTable))
        self._tables: dict[str, RawTable] = {}
        self._outlines: dict[str, Model] = {}
        self.weights: dict[str, WeightIndex] = {}
        if problem := _count_problem(root.get("models", ()), root.get("files", ())):
            raise DamagedFileError(problem, part=METADATA)
        for table in root["models"]:
            fields = _MODEL.read(table, ("name", "weights"))
            name = fields.get("name", "")
            if name in self._tables:
                raise DamagedFileError(f"two models are named {name!r}", part=METADATA)
            self._tables[name] = table
            self.weights[name] = WeightIndex(TABLES["WeightIndex"].read(fields.get("weights")))
        self.names = tuple(self._tables)
        self.segments = SegmentIndex(TABLES["SegmentIndex"].read(root.get("segments")))

    def outline(self, name: str) -> Model:
        if name not in self._outlines:
            with in_part(METADATA):
                self._outlines[name] = read_dataclass(Model, self._tables[name])
        return self._outlines[name]

    def fields_of(self, model: str, names: Collection[str]) -> dict[str, Any]:
        """Return those of these fields that a model's table has. Nested tables are not decoded."""
        with in_part(METADATA):
            return _MODEL.read(self._tables[model], names)

    def described_by_program(self, model: str) -> bool | None:
        return self.fields_of(model, ["described_by_program"]).get("described_by_program")

    def inner_quant(self, model: str) -> tuple[int, ...]:
        """Return the segments with the quantization that a model's outline leaves out, if any."""
        segments = self.fields_of(model, ["inner_quant"]).get("inner_quant", ())
        with in_part(METADATA):
            return tuple(checked_index(index, len(self.segments)) for index in segments)

    def computation(self, model: str) -> ComputationRecord:
        with in_part(METADATA):
            fields = _MODEL.read(self._tables[model], ComputationRecord._fields)
            if "operators" in fields:
                rows = fields["operators"]
                fields["operators"] = tuple(read_dataclass(Operator, row) for row in rows)
            if "compute" in fields:
                fields["compute"] = read_dataclass(Compute, fields["compute"])
            if "layers" in fields:
                checked_index(fields["layers"], len(self.segments))
        return ComputationRecord(**fields)

    def description_segments(self) -> Iterator[tuple[int, str]]:
        """Yield each segment that describes a model, with what it holds in words."""
        for name in self.names:
            if (index := self.computation(name).layers) is not None:
                yield index, f"the list of layers of {name!r}"
            yield from ((index, quantization_of(name)) for index in self.inner_quant(name))

    @cached_property
    def files_by_model(self) -> dict[str, list[int]]:
        """Each model's files, as indices into `files`."""
        return {
            name: [
                checked_index(index, len(self.files))
                for index in _MODEL.read(table, ["files"]).get("files", ())
            ]
            for name, table in self._tables.items()
        }

    @cached_property
    def files(self) -> list[FileRecord]:
        files = [_read_file(table) for table in self._root.get("files", ())]
        if len({file.name for file in files}) < len(files):
            raise DamagedFileError("two files have one name", part=METADATA)
        return files

    @cached_property
    def superseded(self) -> list[Superseded]:
        schema = TABLES["Superseded"]
        tables = map(schema.read, self._root.get("superseded", ()))
        return [Superseded(**schema.defaults | _with_digest(fields)) for fields in tables]

    @cached_property
    def overview(self) -> Overview | None:
        fields = TABLES["Overview"].read(self._root.get("overview"))
        if "model" not in fields:
            return None
        with in_part(METADATA):
            model = read_dataclass(Model, fields["model"])
        return Overview(tuple(fields.get("sections", ())), model)


def quantization_of(model: str) -> str:
    """Return what messages call a model's inner quantization."""
    return f"the quantization of {model!r}"


def _file_fields(file: FileRecord) -> dict[str, Any]:
    return file._asdict() | {"members": [member._asdict() for member in file.members] or None}


def _read_file(table: RawTable) -> FileRecord:
    fields = _FILE_DEFAULTS | _with_digest(TABLES["File"].read(table))
    rows = map(TABLES["Member"].read, fields.pop("members", ()))
    file = FileRecord(**fields, members=[Member(**_MEMBER_DEFAULTS | row) for row in rows])
    with in_part(METADATA):
        check_members(file.members, file.size)
    return file


def _count_problem(models: Sized, files: Sized) -> str | None:
    if not 1 <= len(models) <= MAX_MODELS:
        return f"expected 1 to {MAX_MODELS} models, found {len(models)}"
    if len(files) > MAX_FILES:
        return f"expected at most {MAX_FILES} files, found {len(files)}"
    return None


def _with_digest(fields: dict[str, Any]) -> dict[str, Any]:
    if len(fields.get("digest", b"")) != DIGEST_BYTES:
        raise DamagedFileError(f"a digest is not {DIGEST_BYTES} bytes", part=METADATA)
    return fields
