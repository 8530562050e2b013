"""Our own container as a `Store`, which is how commands and the library see any open file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from modelfmt.container.indexes import METADATA
from modelfmt.container.metadata import FileRecord, quantization_of
from modelfmt.container.reader import Container
from modelfmt.errors import DamagedFileError, ModelError, SpecError, in_file, in_part, warn
from modelfmt.loading.container_weights import ContainerWeights
from modelfmt.loading.store import (
    CONTAINER,
    Meter,
    Progress,
    Region,
    Signer,
    Store,
    Verification,
    WeightTable,
    overlay,
)
from modelfmt.model.computation import Computation, Compute, GraphLayer
from modelfmt.model.contents import Member, Overview, StoredFile
from modelfmt.model.model import Model
from modelfmt.model.tensor import omits_row_padding
from modelfmt.report.computation import layers_from_json
from modelfmt.vendors import registry
from modelfmt.wire import text
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import Extent, LocalSource
from modelfmt.wording import join_names

if TYPE_CHECKING:
    from modelfmt.container.quantization import InnerQuants, QuantReader


class ContainerStore(Store):
    format = CONTAINER

    def __init__(self, container: Container) -> None:
        self._container = container
        self._metadata = container.metadata
        self.source = container.source
        self.name = container.source.name
        self.names = container.metadata.names
        self.distrusts_source = container.keys is not None
        self._whole_models: dict[str, Model] = {}

    @cached_property
    def overview(self) -> Overview | None:  # type: ignore[override]
        with in_file(self.name):
            return self._metadata.overview

    def model(self, name: str) -> Model:
        if name not in self._whole_models:
            model = self.outline(name)
            if stored := self.inner_quants(name):
                from modelfmt.container.quantization import completed

                model = completed(model, stored)
            self._whole_models[name] = model
        return self._whole_models[name]

    def outline(self, name: str) -> Model:
        with in_file(self.name):
            return self._metadata.outline(name)

    def inner_quants(self, model: str) -> InnerQuants:
        """Return the quantization that a model has in the payload, which may be none."""
        with in_file(self.name), in_part(quantization_of(model)):
            return self._quant_reader.read(model) if self._metadata.inner_quant(model) else {}

    def prefetch_models(self) -> None:
        if not isinstance(self.source, LocalSource):  # Closing a URL should not download more.
            return
        with suppress(ModelError, OSError):  # A model that cannot be read fails once it is used.
            for name in filter(self._metadata.inner_quant, self.names):
                self._quant_reader.prefetch(name)

    def weights(self, model: str) -> WeightTable:
        return ContainerWeights(self._container, self._metadata.weights[model])

    def stated_computation(self, model: str) -> Computation:
        with in_file(self.name):
            operators, compute, segment = self._metadata.computation(model)
        layers = partial(_read_layers, self._container, model, segment)
        return Computation(operators, compute or Compute(), layers)

    def files(self, model: str | None = None) -> Mapping[str, StoredFile]:
        with in_file(self.name), in_part(METADATA):
            records = self._metadata.files
            if model is not None:
                records = [records[index] for index in self._metadata.files_by_model[model]]
            return {record.name: self._files[record.name] for record in records}

    def file_blocks(self, name: str) -> Iterator[Buffer]:
        with in_file(self.name), in_part(f"file {name!r}"):
            yield from self._container.file_blocks(self._records[name])

    def members(self, file: str) -> Sequence[Member]:
        return self._records[file].members

    def range_blocks(self, file: str, extent: Extent) -> Iterator[Buffer]:
        with in_file(self.name), in_part(f"file {file!r}"):
            yield from self._container.range_blocks(self._records[file], extent)

    def is_described_by_program(self, model: str) -> bool:
        recorded = self._metadata.described_by_program(model)
        return self.was_read_by_release_1_0(self.program(model)) if recorded is None else recorded

    def check_structure(self, *, to_rewrite: bool = False) -> None:
        from modelfmt.container import integrity  # Inspection does not need it.

        with in_file(self.name):
            if to_rewrite:
                self._container.require_current_version()
            integrity.check_structure(self._container)
        if to_rewrite and self._container.signature_bytes:
            warn(f"{self.name}: its signatures are not copied; sign the new file")
        # A checksum is easy to forge, and a copy of a forged weight would get a valid digest.
        self._container.uses_checksums = False

    def raw_metadata(self) -> Buffer:
        return self._metadata.data

    def verify(self, progress: Progress | None = None) -> Verification:
        from modelfmt.container import integrity

        result = Verification(file=self.name, format=self.format)
        try:
            integrity.check_structure(self._container, with_block_types=True)
            meter = Meter(integrity.bytes_to_check(self._metadata), progress)
            problems = (
                *integrity.find_false_signatures(self._container),
                *integrity.find_damage(self._container, meter.advance),
            )
            for name in () if problems else self.names:
                self.inner_quants(name)  # It is checked as it is decoded.
        except DamagedFileError as error:
            return replace(result, problems=(error.cause,))
        result = replace(result, checked="every byte", problems=problems)
        if not problems:
            digest = self._container.content_digest.hex()
            result = replace(result, content_digest=digest, signers=self._signers())
        warnings = (*self.warnings(), *self._unknown_signatures())
        return replace(result, summary=self._summary(), warnings=warnings)

    def _summary(self) -> str:
        """Return what `verify` checked, in words."""
        summary = "every byte was checked"
        # Release 1.0 packed such a program unchecked, and a container does not say who packed it.
        formats = map(registry.by_name, dict.fromkeys(file.format for file in self._metadata.files))
        if titles := [format_.title for format_ in formats if format_.always_has_digests]:
            summary += " against what was packed"
            summary += f", not against the {join_names(titles)} file's own digests"
        if self._container.keys is not None:
            summary += "; a given key signed it"
        elif self._container.signatures:
            summary += "; who signed it was not checked, since no key was given"
        return summary

    def _signers(self) -> tuple[Signer, ...]:
        from modelfmt.container.signatures import ED25519, fingerprint

        keys = self._container.keys
        return tuple(
            Signer(fingerprint(each.public_key), None if keys is None else each.public_key in keys)
            for each in self._container.signatures
            if each.algorithm == ED25519
        )

    def _unknown_signatures(self) -> Iterator[str]:
        """Yield a warning for each signature whose algorithm is newer than this release."""
        from modelfmt.container.signatures import ED25519

        for signature in self._container.signatures:
            if signature.algorithm != ED25519:
                yield f"this release cannot check its signature of algorithm {signature.algorithm}"

    def regions(self) -> list[Region]:
        header, metadata = self._container.header, self._metadata
        segments = [self._container.segment(index) for index in range(len(metadata.segments))]
        # A segment counts as the weight that fills it, or else as the first file that it is in.
        purposes = {
            index: (file.role if file.role in ("program", "data") else "attachment", file.name)
            for file in reversed(metadata.files)
            for index in file.segments
        }
        purposes |= {index: ("metadata", what) for index, what in metadata.description_segments()}
        inner_weights = []
        for weights in metadata.weights.values():
            for name, row in weights.rows().items():
                location = weights.locate(row)
                if location.segment >= len(segments):  # It is not stored plainly.
                    continue
                if location.size == segments[location.segment].size:
                    purposes[location.segment] = ("weights", name)
                elif not segments[location.segment].encoding:
                    start = segments[location.segment].offset + location.offset_in_segment
                    inner_weights.append(Region(start, start + location.size, "weights", name))
        parts = [
            Region(0, header.length, "header"),
            Region(header.metadata_offset, header.file_length, "metadata"),
            Region(header.file_length, self.source.size, "unlisted", "after the stated end"),
        ]
        for index, segment in enumerate(segments):
            purpose, name = purposes.get(index, ("unlisted", ""))
            end = segment.offset + segment.stored_size
            parts.append(Region(segment.offset, end, purpose, name))
        parts += (
            Region(old.offset, old.offset + old.size, "superseded") for old in metadata.superseded
        )
        whole = [Region(0, self.source.size, "padding")]
        return list(overlay(overlay(whole, parts), inner_weights))

    def warnings(self) -> Iterator[str]:
        if (tail := self.source.size - self._container.header.file_length) > 0:
            yield (
                f"{tail} bytes follow the container, as after an interrupted edit; "
                "readers ignore them, and the next edit cuts them"
            )
        for name in self.names:
            if any(map(omits_row_padding, self.outline(name).inputs)):
                remedy = "correct it with edit --spec"
                if self.is_described_by_program(name):
                    remedy = "extract the program and pack it again"
                yield (
                    f"an input of {name!r} has the stride that release 1.0 gave it, without the "
                    f"padding of its rows; {remedy}"
                )

    @cached_property
    def _quant_reader(self) -> QuantReader:
        from modelfmt.container.quantization import QuantReader  # An outline does without zstd.

        return QuantReader(self._container)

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


def _read_file(container: Container, record: FileRecord) -> memoryview:
    """Return a stored file. As a method, this would make a cycle that keeps the container open."""
    with in_file(container.source.name), in_part(f"file {record.name!r}"):
        return container.read_file(record)


def _read_layers(container: Container, model: str, segment: int | None) -> list[GraphLayer] | None:
    if segment is None:
        return None
    with in_file(container.source.name), in_part(f"the list of layers of {model!r}"):
        text.check_text_size(container.segment(segment).size)
        data = b"".join(container.segment_blocks(segment))
        try:
            return layers_from_json(text.parse_json(data.decode(errors="replace")))
        except SpecError as error:
            raise DamagedFileError(error.cause) from error
