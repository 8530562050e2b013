"""One model's weights in a container, read one by one or all at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import compress

from modelfmt.container.indexes import METADATA, NO_INDEX, WeightIndex, WeightLocation
from modelfmt.container.reader import Container
from modelfmt.errors import DamagedFileError, ModelError, in_file, in_part
from modelfmt.loading.store import LoadedWeights, WeightTable
from modelfmt.model.contents import Weight
from modelfmt.model.tensor import Tensor
from modelfmt.wire.flatbuffer import checked_index


class ContainerWeights(WeightTable):
    def __init__(self, container: Container, index: WeightIndex) -> None:
        super().__init__(container.source.name)
        self._container = container
        self._index = index
        self._read_ahead = container.read_ahead(index)
        self._last_found: tuple[str, int, WeightLocation] | None = None

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[str]:
        with in_file(self._file):
            return iter(self._index.rows())

    def __getitem__(self, name: str) -> Weight:
        try:
            _, row, location = self._find(name)
            file = None
            if location.file != NO_INDEX:
                files = self._container.metadata.files
                file = files[checked_index(location.file, len(files))].name
            offset = None if location.segment == NO_INDEX else location.file_offset
            return Weight(self._index.tensor_type(row), location.size, offset, file)
        except ModelError:  # The context is entered only now, since lookups may number millions.
            with in_file(self._file), in_part(METADATA):
                raise

    def load(self) -> LoadedWeights:
        from modelfmt.container.bulk import load_segments
        from modelfmt.wire.private import unshare

        names, segments = list(self._index.rows()), self._index.column("segment")
        type_indices, offsets, sizes = map(self._index.column, ("kind", "offset", "size"))
        if NO_INDEX in segments:
            is_plain = [segment != NO_INDEX for segment in segments]
            names = list(compress(names, is_plain))
            segments, type_indices, offsets, sizes = (
                list(compress(column, is_plain))
                for column in (segments, type_indices, offsets, sizes)
            )
        name_by_segment = dict(zip(segments, names, strict=True))

        def blame(segment: int) -> AbstractContextManager[object]:
            return in_part(f"weight {name_by_segment[segment]!r}")

        distinct = sorted(name_by_segment)
        decoded = dict(zip(distinct, load_segments(self._container, distinct, blame), strict=True))
        places = zip(segments, offsets, sizes, strict=True)
        data = [decoded[segment][offset : offset + size] for segment, offset, size in places]
        if list(map(len, data)) != sizes:
            raise DamagedFileError("a weight lies outside its segment", part=METADATA)
        if len(distinct) < len(segments):
            unshare(data, segments, offsets, self._container.source.size)
        return LoadedWeights(names, data, type_indices, self._index.tensor_types())

    def digest(self, name: str) -> bytes | None:
        _, _, location = self._find(name)
        segments = self._container.metadata.segments
        if segments.is_filled_by(location):  # Its digest is then known without reading it.
            return segments[location.segment].digest
        return super().digest(name)

    def _tensor_type_counts(self) -> Iterable[tuple[Tensor, int]]:
        with in_file(self._file):
            return self._index.tensor_type_counts()

    def _read(self, name: str) -> memoryview | None:
        _, row, location = self._find(name)
        if self._read_ahead and (wait := self._read_ahead.take(row)):
            return wait()
        return None if location.segment == NO_INDEX else self._container.read_weight(location)

    def _find(self, name: str) -> tuple[str, int, WeightLocation]:
        """Look a weight up. The result is kept, as callers describe a weight and then read it."""
        found = self._last_found
        if found is None or found[0] != name:
            row = self._index.row(name)
            found = self._last_found = (name, row, self._index.locate(row))
        return found
