"""`Store`: an open file as every command sees it, whatever its format.

`ContainerStore` serves our own container. `VendorStore` serves everything else: a vendor's file, an
opaque program, or a JSON report.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from modelfmt.errors import (
    DamagedFileError,
    ModelError,
    UnsupportedFileError,
    in_file,
    in_part,
    unknown_name,
)
from modelfmt.limits import MAX_INT64, WorkBudget
from modelfmt.model.computation import Computation, Compute, GraphLayer
from modelfmt.model.contents import MEMBER, Member, Overview, StoredFile, Weight
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor, element_count
from modelfmt.model.values import result_to_json
from modelfmt.vendors import registry
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import HEAD_BYTES, BlockReader, Extent, Source

if TYPE_CHECKING:
    from modelfmt.model.graph import Graph

CONTAINER, REPORT = "modelfmt", "report"
"""The two values of `Store.format` that are not a vendor's."""

Progress: TypeAlias = Callable[[int, int], object]
"""Called with the bytes done so far, and the bytes in all."""


class Meter:
    """Adds up the bytes that are done, and passes each new sum to a `Progress` callback."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._done = 0
        self._total = total
        self._progress = progress

    def advance(self, size: int) -> None:
        self._done += size
        if self._progress:
            self._progress(self._done, self._total)

    def through(self, blocks: Iterable[Buffer]) -> Iterator[Buffer]:
        """Yield the same blocks, and count each one."""
        for block in blocks:
            yield block
            self.advance(len(block))


class CheckedDigest(NamedTuple):
    """A digest that a vendor's file states, and whether the bytes that it covers match it.

    Attributes:
        subject: What those bytes are, in words, such as `the weights of 'net'`.
        algorithm: The name of the algorithm, such as `SHA-256`.
        file: The name of the program or data file that holds the bytes.
        offset: Where they start in that file.
        size: How many they are.
        ok: Whether they match.
    """

    subject: str
    algorithm: str
    file: str
    offset: int
    size: int
    ok: bool


class Signer(NamedTuple):
    """A key that signed a container. Anyone can make a key, so rely only on a `trusted` one.

    Attributes:
        fingerprint: The SHA-256 of the public key in DER, in hexadecimal.
        trusted: Whether it is one of the keys that were given, or None if none was.
    """

    fingerprint: str
    trusted: bool | None


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`. It is true if no damage was found.

    Attributes:
        file: The path or URL, without credentials.
        format: As `ModelFile.format`, or None if the file is too damaged to open.
        checked: `every byte` for a container, and `structure` for any other file. The commands give
            `nothing` for a file that they could not open.
        digests: The digests that a vendor's file states, which were checked too.
        content_digest: The digest to pin, in hexadecimal, if the file is an intact container. It
            stands for all the models, weights and files. An edit changes it, and signing does not.
        signers: The keys that signed it, if the file is an intact container.
        summary: What was checked, in words, or None if the check could not be completed.
        problems: One message for each piece of damage.
        warnings: What deserves a look, such as a repair that the reader made.
    """

    file: str
    format: str | None
    checked: str = "structure"
    digests: Sequence[CheckedDigest] = ()
    content_digest: str | None = None
    signers: Sequence[Signer] = ()
    summary: str | None = None
    problems: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        """Return what `modelfmt verify --json` prints."""
        return result_to_json(self, "file", "ok")


class Region(NamedTuple):
    """A range of a file, and what its bytes are for: `header`, `program`, `weights` and so on."""

    start: int
    end: int
    purpose: str
    name: str = ""


class LoadedWeights(NamedTuple):
    """The weights that a file stores plainly, as columns. Many weights may share a tensor type."""

    names: Sequence[str]
    data: Sequence[memoryview]
    """Each is checked, is writable, and shares its memory with nothing."""
    type_indices: Sequence[int]
    tensor_types: Sequence[Tensor]


class WeightTable(Mapping[str, Weight]):
    """One model's weights by name, in their stored order. Errors name the file and the weight."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._digests: dict[object, bytes] = {}

    def read(self, name: str) -> memoryview:
        """Return a weight's bytes as they are stored."""
        try:
            data = self._read(name)
            if data is None:
                raise UnsupportedFileError(
                    "its file stores it encoded or elsewhere, not as a plain array"
                )
        except ModelError:  # the context is entered only now, since reads may number millions
            with in_file(self._file), in_part(f"weight {name!r}"):
                raise
        return data

    @abstractmethod
    def load(self) -> LoadedWeights:
        """Read all the weights at once."""

    def digest(self, name: str) -> bytes | None:
        """Return the BLAKE3 of a weight's bytes, or None if it is not stored plainly."""
        from modelfmt.container.workers import digest

        weight = self[name]
        if weight.offset is None:
            return None
        # Any number of weights may lie on one range of a file, which is hashed once.
        place = name if weight.file is None else (weight.file, weight.offset, weight.size)
        if place not in self._digests:
            self._digests[place] = digest(self.read(name))
        return self._digests[place]

    def element_count(self) -> int | None:
        """Return the elements of all the weights, or None if a shape is unknown."""
        total = 0
        for tensor, count in self._tensor_type_counts():
            if (elements := element_count(tensor.shape)) is None:
                return None
            total += count * elements
        return total if total <= MAX_INT64 else None

    def _tensor_type_counts(self) -> Iterable[tuple[Tensor, int]]:
        """Return the weights' dtypes and shapes, each with the number of weights that have it."""
        return ((weight.tensor, 1) for weight in self.values())

    @abstractmethod
    def _read(self, name: str) -> memoryview | None:
        """Return None for a weight that is not stored plainly."""


class Store(ABC):
    """An open file: its models, their weights, and the files that it holds or consists of."""

    name: str
    """The path or URL as messages give it."""
    source: Source
    """The file itself. For a model that is a folder, it is the file that the reader began with."""
    format: str
    names: Sequence[str]
    """The names of its models. The first is the default."""
    overview: Overview | None
    distrusts_source = False
    """Whether a key was given. Bytes may then be used only once a digest has vouched for them."""

    @abstractmethod
    def model(self, name: str) -> Model: ...

    def outline(self, name: str) -> Model:
        """Return a model that may lack its inner tensors' quantization, if that is quicker."""
        return self.model(name)

    def prefetch_models(self) -> None:  # noqa: B027 (most stores have their models in memory)
        """Read what `model` still needs of a local file, so that it works after `close`."""

    @abstractmethod
    def weights(self, model: str) -> WeightTable: ...

    @abstractmethod
    def files(self, model: str | None = None) -> Mapping[str, StoredFile]:
        """Return every file, or one model's files with its program first."""

    @abstractmethod
    def file_blocks(self, name: str) -> Iterator[Buffer]:
        """Yield a file's bytes in bounded memory. Damage may be raised only after the last."""

    @abstractmethod
    def members(self, file: str) -> Sequence[Member]:
        """Return the files that lie inside one of `files`. `loading/members.py` lists them."""

    @abstractmethod
    def range_blocks(self, file: str, extent: Extent) -> Iterator[Buffer]:
        """Do as `file_blocks` does, for a range of a file.

        The digests that a vendor's file states are left to `check_stated_digests`.
        """

    @abstractmethod
    def verify(self, progress: Progress | None = None) -> Verification:
        """Check all that the format allows to be checked. Damage is listed, not raised."""

    def require_intact(self, progress: Progress | None = None) -> None:
        """Verify the file, and raise the first damage that is found."""
        if problems := self.verify(progress).problems:
            raise DamagedFileError(problems[0])

    @abstractmethod
    def regions(self) -> list[Region]:
        """Return the ranges of `source` in order, with every byte in exactly one."""

    @abstractmethod
    def is_described_by_program(self, model: str) -> bool:
        """Whether a model's description was read from its program, rather than given by a spec.

        A spec may not contradict the layouts and scales of such a model's inputs and outputs.
        """

    @abstractmethod
    def stated_computation(self, model: str) -> Computation:
        """Return what a model's graph or its spec says that it computes."""

    def computation(self, model: str) -> Computation:
        """Return a model's operators, totals and layers, as far as they are known.

        This is `stated_computation`, except that a file of weights alone gets its parameters.
        """
        if model not in self._computations:
            found = self.stated_computation(model)
            is_counted = found.is_known or self.program_format(model).counts_parameters
            if not is_counted and self.has_weights_alone(model):
                parameters = self.weights(model).element_count()
                found = found._replace(compute=Compute(parameters=parameters))
            self._computations[model] = found
        return self._computations[model]

    def has_weights_alone(self, model: str) -> bool:
        """Whether a model has weights, and no program that would use them."""
        has_program = self.program(model) and not self.program_format(model).weights_only
        return not has_program and len(self.weights(model)) > 0

    def warnings(self) -> Iterable[str]:
        """Return what deserves a look in the file, such as a repair that its reader made."""
        return ()

    def left_out(self) -> Sequence[str]:
        """Return what lies in a model's folder but is no part of the model; see `ReadResult`."""
        return ()

    def graph(self, model: str) -> Graph | None:
        """Return a model's graph. Only a vendor's file has one, and only if it stores operators."""
        return None

    def program_model(self, name: str) -> Model | None:
        """Return a model as its program alone describes it, if the store has that at hand."""
        return None

    def check_structure(self, *, to_rewrite: bool = False) -> None:  # noqa: B027
        """Raise unless the file is consistent. A vendor's file was checked as it was read.

        From then on, a container's weights are checked by their digests and not by their checksums.
        """

    def check_stated_digests(self, files: Collection[str | None]) -> None:  # noqa: B027
        """Raise if these files fail a vendor's digest. Reading only a part of one checks none."""

    def raw_metadata(self) -> Buffer:
        """Return a container's FlatBuffer."""
        raise UnsupportedFileError("only a container has metadata to extract", file=self.name)

    def non_container_paths(self) -> list[str]:
        """Return the files on this machine that it reads, other than a container."""
        return []

    def local_paths(self) -> list[str]:
        """Return all the files on this machine that it reads."""
        return self.non_container_paths() or ([self.source.path] if self.source.path else [])

    @property
    def base_name(self) -> str:
        """The name of its file, or of its folder if the model is one."""
        is_folder = self.name != self.source.name
        return os.path.basename(os.path.abspath(self.name)) if is_folder else self.source.base_name

    def described_by_programs(self) -> set[str]:
        """Return the names of the models whose descriptions were read from their programs."""
        return set(filter(self.is_described_by_program, self.names))

    def file(self, name: str) -> StoredFile:
        return self._files_by_name[name]

    def file_digest(self, name: str) -> str:
        """Return a file's BLAKE3 in hexadecimal. Outside a container it is computed, once."""
        from modelfmt.container.workers import digest_of_blocks

        if name not in self._file_digests:
            stated = self.file(name).digest
            self._file_digests[name] = stated or digest_of_blocks(self.file_blocks(name)).hex()
        return self._file_digests[name]

    def program(self, model: str | None) -> StoredFile | None:
        return next((file for file in self.files(model).values() if file.role == "program"), None)

    def program_format(self, model: str) -> registry.Format:
        """Return the format of a model's program. With no program, it is one without traits."""
        program = self.program(model)
        return registry.by_name(program.format if program else None)

    def was_read_by_release_1_0(self, program: StoredFile | None) -> bool:
        """Whether release 1.0 would have read this program rather than wrapped it.

        This answers `is_described_by_program` for a container that does not record the answer.
        """
        if program is None or not registry.by_name(program.format).read_by_release_1_0:
            return False
        # An encrypted file has the same format name as a plain one, and was wrapped.
        namesakes = (format_ for format_ in registry.FORMATS if format_.name == program.format)
        if wrapped := [format_ for format_ in namesakes if not format_.read_by_release_1_0]:
            blocks = self.file_blocks(program.name)
            head = BlockReader(blocks).take(min(program.size or 0, HEAD_BYTES))
            if self.distrusts_source:
                for _ in blocks:  # The digest is checked after the last one.
                    pass
            return not any(format_.has_magic_of(bytes(head)) for format_ in wrapped)
        return True

    def has_model(self, name: object) -> bool:
        return name in self._name_set

    def choose(self, name: str | None) -> str:
        """Return the name of the model that was asked for, or of the default.

        In a bundle, `<name>` also picks the first of the models named `<name>/<signature>`.
        """
        if name is None or self.has_model(name):
            return self.names[0] if name is None else name
        for model in (self.outline(each) for each in self.names if each.startswith(f"{name}/")):
            if MEMBER in model.info and model.name == f"{name}/{model.entry}":
                return model.name
        raise unknown_name(f"model of {self.name}", name, self.names)

    def close(self) -> None:
        self.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _computation_of(self, model: str, graph: Graph) -> Computation:
        """Return what a graph computes. Raise if its names are far longer than its file."""

        def layers() -> Sequence[GraphLayer]:
            rows = graph.layers()
            names = ((row.name or "", row.op, *row.inputs, *row.outputs) for row in rows)
            self._charge_for_text((model, "layers"), chain.from_iterable(names))
            return rows

        with in_file(self.name):
            found = graph.computation()
        names = ((row.op, row.domain or "") for row in found.operators or ())
        self._charge_for_text((model, "operators"), chain.from_iterable(names))
        return found._replace(layers=layers)

    def _charge_for_text(self, subject: object, names: Iterable[str]) -> None:
        """Charge the budget for some names, unless this `subject` has been charged already.

        A file can repeat a long name with an index of 4 bytes, and a report spells each one out.
        """
        if subject not in self._charged:
            with in_file(self.name):
                self._text_budget.charge(sum(map(len, names)))
            self._charged.add(subject)

    @cached_property
    def _text_budget(self) -> WorkBudget:
        return WorkBudget(self.source.size, per_byte=64, free=16 << 20)

    @cached_property
    def _charged(self) -> set[object]:
        return set()

    @cached_property
    def _computations(self) -> dict[str, Computation]:
        return {}

    @cached_property
    def _files_by_name(self) -> Mapping[str, StoredFile]:
        return self.files()

    @cached_property
    def _file_digests(self) -> dict[str, str]:
        return {}

    @cached_property
    def _name_set(self) -> frozenset[str]:
        return frozenset(self.names)


def overlay(ground: Iterable[Region], marks: Iterable[Region]) -> Iterator[Region]:
    """Yield `ground`, which is in order and has no gap, with `marks` laid over it.

    The marks may overlap each other.
    """
    pending = sorted((mark for mark in marks if mark.start < mark.end), reverse=True)
    for region in ground:
        start = region.start
        while start < region.end:
            while pending and pending[-1].end <= start:
                pending.pop()
            if pending and pending[-1].start <= start:
                top, end = pending[-1], min(pending[-1].end, region.end)
            else:
                top, end = region, min(pending[-1].start, region.end) if pending else region.end
            yield Region(start, end, top.purpose, top.name)
            start = end
