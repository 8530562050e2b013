"""The metadata FlatBuffer as a whole. It is written all at once, and decoded on demand."""

from __future__ import annotations

from collections.abc import Sequence, Sized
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
    """Metadata that an edit replaced. It stays in the file, so it is still verified."""

    offset: int
    size: int
    digest: bytes


class ComputationRecord(NamedTuple):
    """What a model computes. A field is None if it is unknown."""

    operators: Sequence[Operator] | None = None
    compute: Compute | None = None
    layers: int | None = None  # The index of the segment that holds them.


class ModelRecord(NamedTuple):
    """A model's description, with the fields of its table that `Model` does not have."""

    model: Model
    files: Sequence[int]
    weights: dict[str, Any] | None  # The columns of its `WeightIndex`.
    described_by_program: bool | None = None  # None if the rule of format 1.0 gives the answer.
    computation: ComputationRecord = ComputationRecord()


def encode_metadata(
    models: Sequence[ModelRecord],
    files: Sequence[FileRecord],
    segments: SegmentIndex,
    overview: Overview | None,
    superseded: Sequence[Superseded] = (),
) -> tuple[memoryview, int]:
    """Return the FlatBuffer, and the oldest minor version that has every field in it.

    A release does not edit a file of a newer version, so a file claims no more than it needs.
    """
    from flatbuffers.builder import BuilderSizeError

    if problem := _count_problem(models, files):
        raise SpecError("", problem)
    if len({record.model.name for record in models}) < len(models):
        raise SpecError("models", "expected unique names, found a duplicate")
    container = {
        "models": [
            record._asdict() | record.computation._asdict() | stored_fields(record.model)
            for record in models
        ],
        "files": [_file_fields(file) for file in files],
        "segments": segments.columns,
        "superseded": [old._asdict() for old in superseded] or None,
        "overview": overview,
    }
    too_large = SpecError("", f"the metadata would exceed the limit of {MAX_METADATA_BYTES} bytes")
    encoder = Encoder(expected_size=4096 + 128 * len(segments))
    builder = encoder.builder
    try:
        builder.Finish(encoder.table(_CONTAINER, container), _IDENTIFIER)
    except BuilderSizeError as error:
        raise too_large from error
    if builder.Offset() > MAX_METADATA_BYTES:
        raise too_large
    return memoryview(builder.Bytes)[builder.Head() :], encoder.minor_version


class Metadata:
    """Decodes the FlatBuffer. Opening reads only the models' names and the columns' lengths."""

    def __init__(self, data: Buffer) -> None:
        self.data = memoryview(data)
        if self.data[4:8] != _IDENTIFIER:
            raise DamagedFileError("it lacks its identifier", part=METADATA)
        self._root = root = _CONTAINER.read(FlatBuffer(self.data).root(RawTable))
        self._tables: dict[str, RawTable] = {}
        self._models: dict[str, Model] = {}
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

    def model(self, name: str) -> Model:
        if name not in self._models:
            with in_part(METADATA):
                self._models[name] = read_dataclass(Model, self._tables[name])
        return self._models[name]

    def described_by_program(self, model: str) -> bool | None:
        with in_part(METADATA):
            fields = _MODEL.read(self._tables[model], ["described_by_program"])
        return fields.get("described_by_program")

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

    def layer_segments(self) -> dict[str, int]:
        """Return the index of the segment with each model's layers, if it has one."""
        segments = {name: self.computation(name).layers for name in self.names}
        return {name: index for name, index in segments.items() if index is not None}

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
