"""A vendor's file, an opaque program or a JSON report, as a `Store`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from modelfmt.errors import DamagedFileError, naming, truncated, warn
from modelfmt.loading.store import FileFacts, Store, WeightFacts, WeightTable, not_plain
from modelfmt.model.contents import Overview, Program, Weight
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.wire import text
from modelfmt.wire.source import Buffer, Source

REPORT = "report"


class PlainStore(Store):
    """A report has no files. Otherwise the source is the program, with its data files beside it."""

    def __init__(
        self, source: Source, format_: str, program: Program, overview: Overview | None = None
    ) -> None:
        self.source = source
        self.format = format_
        self._overview = overview
        self._submodels = {submodel.model.name: submodel for submodel in program.submodels}
        self.names = tuple(self._submodels)
        self._sources: dict[str, Source | None] = {}
        try:
            if format_ != REPORT:
                self._sources[source.base_name] = source
                self._open_data_files(program)
            for warning in dict.fromkeys(program.warnings):
                warn(f"{source.name}: {warning}")
        except BaseException:
            self.close()
            raise

    @property
    def overview(self) -> Overview | None:
        return self._overview

    def model(self, name: str) -> Model:
        return self._submodels[name].model

    def weights(self, model: str) -> WeightTable:
        return _Weights(self, self._submodels[model].weights)

    def files(self, model: str | None = None) -> Mapping[str, FileFacts]:
        data_format = self.format if self.format == "safetensors" else None
        return {
            name: FileFacts(name, "program", self.format, self.source.size, 0, None)
            if source is self.source
            else FileFacts(name, "data", data_format, source.size if source else None, None, None)
            for name, source in self._sources.items()
        }

    def read_file(self, name: str) -> memoryview:
        source = self.source_of(name)
        with naming(source.name):
            return source.view(0, source.size)

    def file_blocks(self, name: str) -> Iterator[Buffer]:
        source = self.source_of(name)
        with naming(source.name):
            yield from source.blocks(0, source.size)

    def source_of(self, name: str) -> Source:
        source = self._sources[name]
        if source is None:
            with naming(self.source.name):
                raise DamagedFileError(
                    f"its data file {name!r} is missing; put it beside the model"
                )
        return source

    def local_paths(self) -> list[str]:
        return [source.path for source in self._open_sources() if source.path]

    def close(self) -> None:
        for source in self._open_sources():
            source.close()

    def _open_sources(self) -> list[Source]:
        return [source for source in (self.source, *self._sources.values()) if source]

    def _open_data_files(self, program: Program) -> None:
        needed = {name: program.data_file_sizes.get(name, 0) for name in program.data_files}
        for weight in (weight for submodel in program.submodels for weight in submodel.weights):
            if weight.file is not None and weight.offset is not None:
                needed[weight.file] = max(needed[weight.file], weight.offset + weight.size)
        for name, size in needed.items():
            source = self._sources.get(name) or self._open_data_file(name)
            self._sources[name] = source
            if source and source.size < size:
                with naming(source.name):
                    text.refuse_failed_download(source.head(text.HEAD_BYTES))
                    raise truncated(source.size, size)
        if missing := [name for name, source in self._sources.items() if source is None]:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            warn(f"{self.source.name}: missing data file {missing[0]!r}{more}")

    def _open_data_file(self, name: str) -> Source | None:
        try:
            return self.source.sibling(name)
        except (FileNotFoundError, NotADirectoryError):
            return None


class _Weights(WeightTable):
    def __init__(self, store: PlainStore, weights: Sequence[Weight]) -> None:
        self._store = store
        self._weights = weights
        self._program = store.source.base_name

    def __len__(self) -> int:
        return len(self._weights)

    def rows(self) -> Mapping[str, int]:
        return self._rows

    def kind(self, row: int) -> Tensor:
        return self._weights[row].tensor

    def facts(self, row: int) -> WeightFacts:
        tensor, size, offset, file = self._weights[row]
        return WeightFacts(tensor, size, file or self._program, offset)

    def read(self, row: int) -> memoryview:
        _, size, offset, file = self._weights[row]
        if offset is None:
            raise not_plain()
        return self._store.source_of(file or self._program).view(offset, size)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {weight.tensor.name: row for row, weight in enumerate(self._weights)}
