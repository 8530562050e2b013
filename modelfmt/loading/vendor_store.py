"""Any file but a container, as a `Store`: a vendor's file, an opaque program or a JSON report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from modelfmt.errors import (
    DamagedFileError,
    TruncatedFileError,
    describe_error,
    in_file,
    in_part,
    warn,
)
from modelfmt.loading.store import (
    REPORT,
    CheckedDigest,
    LoadedWeights,
    Meter,
    Progress,
    Region,
    Store,
    Verification,
    WeightTable,
    overlay,
)
from modelfmt.model.computation import Computation
from modelfmt.model.contents import (
    Digest,
    Member,
    Overview,
    ReadResult,
    StoredFile,
    Weight,
    role_of,
)
from modelfmt.model.model import Model
from modelfmt.vendors import registry
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import HEAD_BYTES, Extent, Source
from modelfmt.wording import join_names, pluralize

if TYPE_CHECKING:
    from modelfmt.model.graph import Graph

# Digests may overlap, as when one covers a file and others cover its parts. This bounds the work.
_MAX_HASHES_PER_BYTE = 8


class VendorStore(Store):
    """Serves what a reader found. The bundle's entry is the program, unless it is a report."""

    def __init__(
        self, bundle: Bundle, format_: str, found: ReadResult, overview: Overview | None = None
    ) -> None:
        self._bundle, self._found = bundle, found
        self.name, self.source = bundle.name, bundle.entry
        self.format = format_
        self.overview = overview
        self._submodels = {submodel.model.name: submodel for submodel in found.submodels}
        self.names = tuple(self._submodels)
        self._warnings = tuple(dict.fromkeys(found.warnings))
        self._digests: dict[str, list[Digest]] = defaultdict(list)
        for digest in found.digests:
            self._digests[digest.file or self.source.base_name].append(digest)
        self._other_files = frozenset(found.other_files)
        self._files = _Files(bundle.name)
        if format_ != REPORT:
            self._files[self.source.base_name] = self.source
            self._open_data_files(found)
        bundle.forget_parsing()
        for warning in (*self._warnings, *found.problems):
            warn(f"{self.name}: {warning}")

    def model(self, name: str) -> Model:
        return self._submodels[name].model

    def program_model(self, name: str) -> Model:
        return self.model(name)

    def is_described_by_program(self, model: str) -> bool:
        return self.format != REPORT

    def weights(self, model: str) -> WeightTable:
        return _VendorWeights(self._files, self.source.base_name, self._submodels[model].weights)

    def graph(self, model: str) -> Graph | None:
        build = self._submodels[model].graph
        with in_file(self.name), in_part(f"{registry.by_name(self.format).title} file"):
            return build() if build else None

    def stated_computation(self, model: str) -> Computation:
        graph = self.graph(model)
        return self._computation_of(model, graph) if graph else self._submodels[model].computation

    def files(self, model: str | None = None) -> Mapping[str, StoredFile]:
        return {
            name: StoredFile(
                name=name,
                role=self._role_of(name),
                format=self._format_of(name),
                size=source.size if source else None,
                offset=0 if source is self.source else None,
                digest=None,
                _read=partial(self._files.read, name),
            )
            for name, source in self._files.items()
        }

    def _role_of(self, file: str) -> str:
        if file in self._other_files:
            return role_of(file, "other")
        return "program" if self._files[file] is self.source else "data"

    def _format_of(self, file: str) -> str | None:
        if file in self._other_files:
            return registry.format_by_extension(file)
        return self.format if self._files[file] is self.source else self._found.data_format

    def members(self, file: str) -> Sequence[Member]:
        return self._found.members if self._files[file] is self.source else ()

    def range_blocks(self, file: str, extent: Extent) -> Iterator[Buffer]:
        with in_file(self.name):
            yield from self._files.require(file).blocks(*extent)

    def file_blocks(self, name: str) -> Iterator[Buffer]:
        source = self._files.require(name)
        with in_file(source.name):
            check = _DigestCheck(name, source.size, self._digests.get(name, ()))
            yield from check.through(source.blocks(0, source.size))
            _require_matches(check.results())

    def check_stated_digests(self, files: Collection[str | None]) -> None:
        with in_file(self.name):
            _require_matches(self._check_digests(files, None))

    def verify(self, progress: Progress | None = None) -> Verification:
        warnings = (*self._warnings, *self._unchecked_models())
        result = Verification(file=self.name, format=self.format, warnings=warnings)
        sizes = {name: source.size for name, source in self._files.items() if source}
        problems = [f"its data file {name!r} is missing" for name in self._files.missing()]
        problems += self._found.problems
        is_complete = not problems
        try:
            digests = self._check_digests(sizes, progress)
        except DamagedFileError as error:
            return replace(
                result, problems=(*problems, describe_error(error, known_file=self.name))
            )
        problems += [_mismatch(digest).cause for digest in digests if not digest.ok]
        summary = _summary(digests, sum(sizes.values())) if is_complete else None
        return replace(result, digests=tuple(digests), summary=summary, problems=tuple(problems))

    def warnings(self) -> Iterable[str]:
        return self._warnings

    def left_out(self) -> Sequence[str]:
        return self._found.left_out

    def regions(self) -> list[Region]:
        program = self.source.base_name
        weights = (
            Region(weight.offset, weight.offset + weight.size, "weights", name)
            for model in self.names
            for name, weight in self.weights(model).items()
            if weight.file == program and weight.offset is not None
        )
        return list(overlay([Region(0, self.source.size, "program", program)], weights))

    def non_container_paths(self) -> list[str]:
        sources = (self.source, *self._files.values())
        return [source.path for source in sources if source and source.path]

    def close(self) -> None:
        self._bundle.close()

    def _unchecked_models(self) -> Iterator[str]:
        """Yield a warning if a model's folder also holds what may be other models."""
        from modelfmt.vendors import file_names  # Inspection should not pay for it.

        names = [n for n in self.left_out() if n.endswith("/") or file_names.is_model(n)]
        if names:
            yield f"not checked as part of this model: {join_names(names)}"

    def _open_data_files(self, found: ReadResult) -> None:
        """Open them all, and raise if one is too short. One that is missing gets a warning."""
        least_sizes = {**found.data_files, **dict.fromkeys(found.other_files, 0)}
        submodels = () if found.data_files_cover_weights else found.submodels
        for weight in (weight for submodel in submodels for weight in submodel.weights):
            if weight.file is not None and weight.offset is not None:
                end = weight.offset + weight.size
                least_sizes[weight.file] = max(least_sizes.get(weight.file, 0), end)
        names = [name for name in least_sizes if name not in self._files]
        self._files.update(zip(names, self._bundle.for_each(self._bundle.find, names), strict=True))
        for name, least_size in least_sizes.items():
            if (source := self._files[name]) and source.size < least_size:
                with in_file(source.name):
                    text.refuse_failed_download(source.head(HEAD_BYTES))
                    raise TruncatedFileError(source.size, least_size)
        if missing := self._files.missing():
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            warn(f"{self.name}: missing data file {missing[0]!r}{more}")

    def _check_digests(
        self, files: Collection[str | None], progress: Progress | None
    ) -> list[CheckedDigest]:
        sources = {name: self._files.require(name) for name in self._digests if name in files}
        meter = Meter(sum(source.size for source in sources.values()), progress)
        results = []
        for name, source in sources.items():
            with in_file(source.name):
                check = _DigestCheck(name, source.size, self._digests[name])
                for block in check.through(source.blocks(0, source.size)):
                    meter.advance(len(block))
            results += check.results()
        return results


class _Files(dict[str, Source | None]):
    """The program and its data files by name. A data file that is missing is None."""

    def __init__(self, model_path: str) -> None:
        self.model_path = model_path

    def missing(self) -> list[str]:
        return [name for name, source in self.items() if source is None]

    def require(self, name: str) -> Source:
        if (source := self[name]) is None:
            reason = f"its data file {name!r} is missing; put it beside the model"
            raise DamagedFileError(reason, file=self.model_path)
        return source

    def read(self, name: str) -> memoryview:
        source = self.require(name)
        return source.view(0, source.size)


class _VendorWeights(WeightTable):
    def __init__(self, files: _Files, program_name: str, weights: Sequence[Weight]) -> None:
        super().__init__(files.model_path)
        self._files = files
        self._program_name = program_name
        self._weights = {weight.tensor.name: weight for weight in weights}

    def __len__(self) -> int:
        return len(self._weights)

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __getitem__(self, name: str) -> Weight:
        weight = self._weights[name]
        return Weight(weight.tensor, weight.size, weight.offset, weight.file or self._program_name)

    def load(self) -> LoadedWeights:
        from modelfmt.wire.private import private_views, unshare

        weights = {name: weight for name, weight in self.items() if weight.offset is not None}
        files = [weight.file or self._program_name for weight in weights.values()]
        offsets = [weight.offset or 0 for weight in weights.values()]
        sizes = [weight.size for weight in weights.values()]
        rows_by_file = defaultdict(list)
        for row, file in enumerate(files):
            rows_by_file[file].append(row)
        by_row: dict[int, memoryview] = {}
        for file, rows in rows_by_file.items():
            ranges = [offsets[row] for row in rows], [sizes[row] for row in rows]
            by_row |= zip(rows, private_views(self._files.require(file), *ranges), strict=True)
        data = [by_row[row] for row in range(len(weights))]
        unshare(data, files, offsets, sum(self._files.require(file).size for file in rows_by_file))
        tensors = [weight.tensor for weight in weights.values()]
        return LoadedWeights(list(weights), data, range(len(tensors)), tensors)

    def _read(self, name: str) -> memoryview | None:
        weight = self._weights[name]
        if weight.offset is None:
            return None
        return self._files.require(weight.file or self._program_name).view(
            weight.offset, weight.size
        )


class _Range(NamedTuple):
    start: int
    end: int
    algorithm: str
    zeroed: tuple[int, int]

    def part_of(self, block: Buffer, position: int) -> Buffer:
        """Return what is to be hashed of a block that starts at `position` in the file."""
        offset, size = self.zeroed
        first, last = max(offset - position, 0), min(offset + size - position, len(block))
        if first < last:
            block = b"".join((block[:first], bytes(last - first), block[last:]))
        return memoryview(block)[max(self.start - position, 0) : self.end - position]


class _DigestCheck:
    """Checks one file's stated digests in a single pass over it. Each range is hashed once."""

    def __init__(self, file: str, size: int, digests: Iterable[Digest]) -> None:
        self._file = file
        self._subjects: dict[tuple[_Range, bytes], str] = {}
        for digest in digests:
            end = size if digest.size is None else digest.offset + digest.size
            range_ = _Range(digest.offset, end, digest.algorithm, digest.zeroed)
            self._subjects.setdefault((range_, digest.value), digest.subject)
        ranges = {range_ for range_, _ in self._subjects}
        if not all(0 <= range_.start <= range_.end <= size for range_ in ranges):
            raise DamagedFileError("a digest covers bytes outside the file")
        if sum(range_.end - range_.start for range_ in ranges) > _MAX_HASHES_PER_BYTE * size:
            raise DamagedFileError(
                f"its digests cover the file more than {_MAX_HASHES_PER_BYTE} times over"
            )
        self._hashers = {range_: _hasher(range_.algorithm) for range_ in ranges}

    def through(self, blocks: Iterable[Buffer]) -> Iterator[Buffer]:
        """Yield the same blocks, and hash each one. They must be the whole file, in order."""
        waiting = sorted(self._hashers, reverse=True)
        begun: list[_Range] = []
        position = 0
        for block in blocks:
            while waiting and waiting[-1].start < position + len(block):
                begun.append(waiting.pop())
            for range_ in begun:
                self._hashers[range_].update(range_.part_of(block, position))
            position += len(block)
            begun = [range_ for range_ in begun if range_.end > position]
            yield block

    def results(self) -> list[CheckedDigest]:
        results = []
        for (range_, value), subject in self._subjects.items():
            start, end, algorithm, _ = range_
            ok = self._hashers[range_].digest() == value
            results.append(CheckedDigest(subject, algorithm, self._file, start, end - start, ok))
        return results


def _hasher(algorithm: str) -> Any:
    import hashlib  # inspection hashes nothing, and should not pay for loading OpenSSL

    if algorithm == "CRC-32":
        return _Crc32()
    if algorithm == "XXH3-64":
        from xxhash import xxh3_64

        return xxh3_64()
    return hashlib.new(algorithm.replace("-", "").lower(), usedforsecurity=False)


class _Crc32:
    """zlib's CRC, with the interface of hashlib."""

    _value = 0

    def update(self, data: Buffer) -> None:
        import zlib

        self._value = zlib.crc32(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(4, "big")


def _mismatch(digest: CheckedDigest) -> DamagedFileError:
    return DamagedFileError(
        f"the {digest.algorithm} of {digest.subject} differs from the one that the model states; "
        "download or copy it again",
        part="the file",
    )


def _require_matches(digests: Iterable[CheckedDigest]) -> None:
    for digest in digests:
        if not digest.ok:
            raise _mismatch(digest)


def _summary(digests: Sequence[CheckedDigest], total_bytes: int) -> str:
    """Say in words what a verification of a vendor's file has covered."""
    if not digests:
        return "no digests cover its bytes, so only the structure could be checked"
    covered = 0
    ends: dict[str, int] = {}  # how far each file has been counted, since ranges may overlap
    for file, start, end in sorted((d.file, d.offset, d.offset + d.size) for d in digests):
        counted_to = ends.get(file, 0)
        ends[file] = max(counted_to, end)
        covered += ends[file] - max(counted_to, start)
    counts = Counter(digest.algorithm for digest in digests)
    kinds = join_names(
        [pluralize(count, f"{algorithm} digest") for algorithm, count in counts.items()]
    )
    return f"the structure was checked, and {kinds} covering {covered:,} of {total_bytes:,} bytes"
