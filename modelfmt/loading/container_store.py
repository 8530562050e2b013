"""Our own container, as a `Store`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

from modelfmt.container.indexes import METADATA, NO_INDEX, WeightIndex
from modelfmt.container.metadata import FileRecord
from modelfmt.container.reader import Container
from modelfmt.container.workers import ReadAhead
from modelfmt.errors import DamagedFileError, ModelError, in_file, in_part
from modelfmt.loading.store import (
    CONTAINER,
    Meter,
    Progress,
    Region,
    Store,
    Verification,
    WeightTable,
    overlay,
)
from modelfmt.model.contents import Overview, StoredFile, Weight
from modelfmt.model.model import Model
from modelfmt.model.tensor import omits_row_padding
from modelfmt.vendors import registry
from modelfmt.wire.flatbuffer import checked_index
from modelfmt.wire.locations import Buffer
from modelfmt.wording import join_names


class ContainerStore(Store):
    format = CONTAINER

    def __init__(self, container: Container) -> None:
        self._container = container
        self._metadata = container.metadata
        self.source = container.source
        self.name = container.source.name
        self.names = container.metadata.names

    @cached_property
    def overview(self) -> Overview | None:  # type: ignore[override]
        with in_file(self.name):
            return self._metadata.overview

    def model(self, name: str) -> Model:
        with in_file(self.name):
            return self._metadata.model(name)

    def weights(self, model: str) -> WeightTable:
        return _ContainerWeights(self._container, self._metadata.weights[model])

    def files(self, model: str | None = None) -> Mapping[str, StoredFile]:
        with in_file(self.name), in_part(METADATA):
            records = self._metadata.files
            if model is not None:
                records = [records[index] for index in self._metadata.files_by_model[model]]
            return {record.name: self._files[record.name] for record in records}

    def file_blocks(self, name: str) -> Iterator[Buffer]:
        with in_file(self.name), in_part(f"file {name!r}"):
            yield from self._container.file_blocks(self._records[name])

    def is_described_by_program(self, model: str) -> bool:
        recorded = self._metadata.described_by_program(model)
        return self.was_read_by_release_1_0(self.program(model)) if recorded is None else recorded

    def check_structure(self, *, to_rewrite: bool = False) -> None:
        from modelfmt.container import integrity  # which inspection does not need

        with in_file(self.name):
            if to_rewrite:
                self._container.require_current_version()
            integrity.check_structure(self._container)

    def raw_metadata(self) -> Buffer:
        return self._metadata.data

    def verify(self, progress: Progress | None = None) -> Verification:
        from modelfmt.container import integrity

        result = Verification(file=self.name, format=self.format)
        try:
            integrity.check_structure(self._container, with_block_types=True)
            meter = Meter(integrity.bytes_to_check(self._container), progress)
            problems = tuple(integrity.find_damage(self._container, meter.advance))
        except DamagedFileError as error:
            return replace(result, problems=(error.cause,))
        summary = "every byte was checked"
        # Release 1.0 packed such a program unchecked, and a container does not say who packed it.
        formats = map(registry.traits, dict.fromkeys(file.format for file in self._metadata.files))
        if titles := [format_.title for format_ in formats if format_.always_has_digests]:
            summary += " against what was packed"
            summary += f", not against the {join_names(titles)} file's own digests"
        warnings = tuple(self._warnings())
        return replace(
            result, checked="every byte", summary=summary, problems=problems, warnings=warnings
        )

    def regions(self) -> list[Region]:
        header, metadata = self._container.header, self._metadata
        segments = [self._container.segment(index) for index in range(len(metadata.segments))]
        # A segment counts as the weight that fills it, or else as the first file that it is in.
        purposes = {
            index: (file.role if file.role in ("program", "data") else "attachment", file.name)
            for file in reversed(metadata.files)
            for index in file.segments
        }
        inner_weights = []
        for index in metadata.weights.values():
            for name, row in index.rows().items():
                location = index.locate(row)
                if location.segment >= len(segments):  # it is not stored plainly
                    continue
                if location.size == segments[location.segment].size:
                    purposes[location.segment] = ("weights", name)
                elif not segments[location.segment].encoding:
                    start = segments[location.segment].offset + location.offset
                    inner_weights.append(Region(start, start + location.size, "weights", name))
        parts = [
            Region(0, header.length, "header"),
            Region(header.metadata_offset, header.file_length, "metadata"),
            Region(header.file_length, self.source.size, "unlisted", "after the stated end"),
        ]
        for number, segment in enumerate(segments):
            purpose, name = purposes.get(number, ("unlisted", ""))
            end = segment.offset + segment.stored_size
            parts.append(Region(segment.offset, end, purpose, name))
        parts += (
            Region(old.offset, old.offset + old.size, "superseded") for old in metadata.superseded
        )
        whole = [Region(0, self.source.size, "padding")]
        return list(overlay(overlay(whole, parts), inner_weights))

    def _warnings(self) -> Iterator[str]:
        if (tail := self.source.size - self._container.header.file_length) > 0:
            yield (
                f"{tail} bytes follow the container, as after an interrupted edit; "
                "readers ignore them, and the next edit cuts them"
            )
        for name in self.names:
            if any(map(omits_row_padding, self.model(name).inputs)):
                yield (
                    f"an input of {name!r} has the stride that release 1.0 gave it, without the "
                    "padding of its rows; extract the program and pack it again"
                )

    @cached_property
    def _records(self) -> dict[str, FileRecord]:
        return {record.name: record for record in self._metadata.files}

    @cached_property
    def _files(self) -> dict[str, StoredFile]:
        return {
            name: StoredFile(
                name=name,
                role=record.role,
                format=record.format,
                size=record.size,
                offset=self._container.file_offset(record),
                digest=record.digest.hex(),
                _read=partial(_read_file, self._container, record),
            )
            for name, record in self._records.items()
        }


class _ContainerWeights(WeightTable):
    def __init__(self, container: Container, index: WeightIndex) -> None:
        super().__init__(container.source.name)
        self._container = container
        self._index = index
        self._read_ahead = ReadAhead(
            len(index),
            partial(_read_weight, container, index),
            lambda row: container.is_worth_reading_ahead(index.locate(row)),
        )

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[str]:
        with in_file(self._file):
            return iter(self._index.rows())

    def __getitem__(self, name: str) -> Weight:
        try:
            row = self._index.row(name)
            location, file = self._index.locate(row), None
            if location.file != NO_INDEX:
                files = self._container.metadata.files
                file = files[checked_index(location.file, len(files))].name
            offset = None if location.segment == NO_INDEX else location.file_offset
            return Weight(self._index.description(row), location.size, offset, file)
        except ModelError:
            with in_file(self._file), in_part(METADATA):
                raise

    def digest(self, name: str) -> bytes | None:
        location = self._index.locate(self._index.row(name))
        if location.segment < len(self._container.metadata.segments):
            segment = self._container.metadata.segments[location.segment]
            if segment.size == location.size:  # its digest is known without reading it
                return segment.digest
        return super().digest(name)

    def _read(self, name: str) -> memoryview | None:
        return self._read_ahead.read(self._index.row(name))


# These two are not methods, so that no reference cycle keeps a file open once its user drops it.
def _read_file(container: Container, record: FileRecord) -> memoryview:
    with in_file(container.source.name), in_part(f"file {record.name!r}"):
        return container.read_file(record)


def _read_weight(container: Container, index: WeightIndex, row: int) -> memoryview | None:
    location = index.locate(row)
    return None if location.segment == NO_INDEX else container.read_weight(location)
