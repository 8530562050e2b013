"""The inputs of `pack`, opened and described, and the names that their models take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from modelfmt.container.integrity import check_structure
from modelfmt.errors import UsageError, naming
from modelfmt.loading.container_store import ContainerStore
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import FileFacts, Store, WeightTable
from modelfmt.model.contents import Overview
from modelfmt.model.model import Model, changed
from modelfmt.packing.mistakes import warn_of_mistakes
from modelfmt.report.spec import Spec, SpecLike
from modelfmt.wire.source import Location, display_name
from modelfmt.wire.stream import Stream

# A container of format 1.0 does not record where a description came from, but release 1.0 read
# every program that it gave one of these labels. The list does not grow when a reader is added.
_READ_BY_RELEASE_1_0 = ("bmodel", "executorch", "mnn", "onnx", "rknn", "safetensors", "tflite")
_WRAPPED_UNDER_THE_SAME_LABEL = {"rknn": b"CYPTRKNN"}  # by magic: an encrypted RKNN


@dataclass(frozen=True, kw_only=True)
class Part:
    """One input of `pack`: a file, a spec, or a file with its spec."""

    file: Location | None = None
    spec: SpecLike | None = None
    """A JSON report, or its path. It describes a file that we cannot read, or adds to one."""
    name: str | None = None
    """For its model; several are named `<name>/<their own>`."""

    def __repr__(self) -> str:
        file = None if self.file is None else display_name(self.file)
        return f"Part(file={file!r}, spec={self.spec!r}, name={self.name!r})"


@dataclass
class OpenPart:
    store: Store | None
    models: list[tuple[str | None, Model]]
    """Each with its name in the store, unless only a spec knows of it."""
    overview: Overview | None
    name: str | None
    stem: str | None
    folder: str | None = None
    """Where its files go in the container, if their names clash with another part's."""

    def packed_name(self, file: str) -> str:
        return file if self.folder is None else f"{self.folder}/{file}"

    @cached_property
    def weight_tables(self) -> dict[str, WeightTable]:
        """Of the store's models that are packed, by their names in the store."""
        origins = [origin for origin, _ in self.models if origin is not None]
        return {origin: self.store.weights(origin) for origin in origins} if self.store else {}

    @cached_property
    def files(self) -> list[FileFacts]:
        """The files of the part's models, and those that belong to no model."""
        if (store := self.store) is None:
            return []
        kept = {origin for origin, _ in self.models}
        needed = {file for name in store.names if name in kept for file in store.files(name)}
        dropped = {file for name in store.names if name not in kept for file in store.files(name)}
        return [f for f in store.files().values() if f.name in needed or f.name not in dropped]

    def files_of(self, origin: str | None) -> list[str]:
        """One model's files. In a folder, it also owns what was attached beside it.

        Labels that belonged to no model would otherwise be taken for another part's too.
        """
        own = list(self.store.files(origin)) if self.store else []
        return own if self.folder is None else list(dict.fromkeys(own + self._attached))

    @cached_property
    def _attached(self) -> list[str]:
        store = self.store
        owned = {file for name in store.names for file in store.files(name)} if store else set()
        return [file.name for file in self.files if file.name not in owned]


def open_part(part: Part, cleanup: ExitStack) -> OpenPart:
    spec = None if part.spec is None else Spec.load(part.spec)
    store = None
    if part.file is not None:
        store = cleanup.enter_context(open_store(part.file, opaque=spec is not None))
    elif spec is None:
        raise UsageError("a part needs a file or a spec")
    if isinstance(store, ContainerStore):
        with naming(store.source.name):
            store.container.require_current_version()
            check_structure(store.container)
    known = [store.model(name) for name in store.names] if store else []
    models: list[tuple[str | None, Model]] = [(model.name, model) for model in known]
    overview = store.overview if store else None
    if spec is not None:
        described = spec.describe(known, fixed_facts(store) if store else ())
        models, overview = list(described.models), described.overview or overview
        for origin, model in models:
            warn_of_mistakes(model, store.model(origin) if store and origin is not None else None)
    origin = store.source.base_name if store else spec.file if spec else None
    return OpenPart(store, models, overview, part.name, origin and PurePath(origin).stem)


def fixed_facts(store: Store) -> set[str]:
    """The models whose layouts and scales are fixed facts, which a spec may not contradict."""
    return {name for name in store.names if is_described_by_program(store, name)}


def is_described_by_program(store: Store, model: str) -> bool:
    """Whether a model's description was read from its program, rather than given by a spec."""
    program = store.program(model)
    if program is None or not isinstance(store, ContainerStore):
        return program is not None
    if magic := _WRAPPED_UNDER_THE_SAME_LABEL.get(program.format or ""):
        return Stream(store.file_blocks(program.name)).take(len(magic)) != magic
    return program.format in _READ_BY_RELEASE_1_0


def settle_names(parts: Sequence[OpenPart]) -> None:
    """Give each model its name. Where names clash, each file's stem serves as its part's."""
    for part in parts:
        _rename(part, part.name)
    if _clashes(parts):
        for part in parts:
            _rename(part, None if part.name else part.stem)
    if clashes := _clashes(parts):
        raise UsageError(f"two models are named {clashes[0]!r}; name each as NAME=FILE")


def _rename(part: OpenPart, name: str | None) -> None:
    if name:
        part.models = [
            (origin, changed(model, name=f"{name}/{model.name}" if len(part.models) > 1 else name))
            for origin, model in part.models
        ]


def _clashes(parts: Sequence[OpenPart]) -> list[str]:
    counts = Counter(model.name for part in parts for _, model in part.models)
    return [name for name, count in counts.items() if count > 1]
