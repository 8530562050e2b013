"""A vendor's file, an opaque program or a JSON report, as a `Store`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from modelfmt.errors import DamagedFileError, naming, truncated, warn
from modelfmt.loading.meter import Meter, Progress
from modelfmt.loading.store import (
    CheckedDigest,
    FileFacts,
    Store,
    WeightFacts,
    WeightTable,
    not_plain,
)
from modelfmt.model.contents import Digest, Overview, Program, Weight
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.wire import text
from modelfmt.wire.source import Buffer, Source

REPORT = "report"
# Ranges may nest, as a digest of the file does around those of its parts, but not without end.
_MAX_HASHES_PER_BYTE = 8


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
        self.warnings = tuple(dict.fromkeys(program.warnings))
        self._sources: dict[str, Source | None] = {}
        self._digests: dict[str, list[Digest]] = defaultdict(list)
        for digest in program.digests:
            self._digests[digest.file or source.base_name].append(digest)
        try:
            if format_ != REPORT:
                self._sources[source.base_name] = source
                self._open_data_files(program)
            for warning in self.warnings:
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
            check = _DigestCheck(name, source.size, self._digests.get(name, ()))
            yield from check.through(source.blocks(0, source.size))
            for digest in check.results():
                if not digest.ok:
                    raise DamagedFileError(digest.mismatch())

    def check_stated_digests(
        self, files: Collection[str | None], progress: Progress | None = None
    ) -> list[CheckedDigest]:
        sources = {name: self.source_of(name) for name in self._digests if name in files}
        meter = Meter(sum(source.size for source in sources.values()), progress)
        results = []
        for name, source in sources.items():
            with naming(source.name):
                check = _DigestCheck(name, source.size, self._digests[name])
                for block in check.through(source.blocks(0, source.size)):
                    meter.advance(len(block))
            results += check.results()
        return results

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


class _Range(NamedTuple):
    start: int
    end: int
    algorithm: str


class _DigestCheck:
    """Checks one file's stated digests in a single pass over it. Each range is hashed once."""

    def __init__(self, file: str, size: int, digests: Iterable[Digest]) -> None:
        self._file = file
        self._subjects: dict[tuple[_Range, bytes], str] = {}
        for digest in digests:
            end = size if digest.size is None else digest.offset + digest.size
            range_ = _Range(digest.offset, end, digest.algorithm)
            self._subjects.setdefault((range_, digest.value), digest.subject)
        ranges = {range_ for range_, _ in self._subjects}
        if not all(0 <= start <= end <= size for start, end, _ in ranges):
            raise DamagedFileError("damaged: a digest covers bytes outside the file")
        if sum(end - start for start, end, _ in ranges) > _MAX_HASHES_PER_BYTE * size:
            raise DamagedFileError(
                f"damaged: its digests cover the file more than {_MAX_HASHES_PER_BYTE} times over"
            )
        self._hashers = {range_: _hasher(range_.algorithm) for range_ in ranges}

    def through(self, blocks: Iterable[Buffer]) -> Iterator[Buffer]:
        """The same blocks, which are the whole file in order, hashed as they pass."""
        waiting = sorted(self._hashers, reverse=True)
        begun: list[_Range] = []
        position = 0
        for block in blocks:
            while waiting and waiting[-1].start < position + len(block):
                begun.append(waiting.pop())
            for range_ in begun:
                part = slice(max(range_.start - position, 0), range_.end - position)
                self._hashers[range_].update(memoryview(block)[part])
            position += len(block)
            begun = [range_ for range_ in begun if range_.end > position]
            yield block

    def results(self) -> list[CheckedDigest]:
        results = []
        for (range_, value), subject in self._subjects.items():
            start, end, algorithm = range_
            ok = self._hashers[range_].digest() == value
            results.append(CheckedDigest(subject, algorithm, self._file, start, end - start, ok))
        return results


def _hasher(algorithm: str) -> Any:
    import hashlib  # inspection hashes nothing, and should not pay for loading OpenSSL

    if algorithm == "CRC-32":
        return _Crc32()
    return hashlib.new(algorithm.replace("-", "").lower(), usedforsecurity=False)


class _Crc32:
    """zlib's CRC, with the interface of hashlib."""

    _value = 0

    def update(self, data: Buffer) -> None:
        import zlib

        self._value = zlib.crc32(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(4, "big")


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
