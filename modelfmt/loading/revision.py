"""A store that knows more about its models than its file states.

`RevisedStore` wraps another store and replaces the descriptions of some of its models, so a command
needs no special code for them. The new descriptions come from `--infer`, or from reading a
container's program again with `open_program`.
"""

from __future__ import annotations

import os
import posixpath
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from modelfmt.errors import ModelError, UnsupportedFileError, in_file, unknown_name
from modelfmt.loading.store import CONTAINER, Progress, Region, Store, Verification, WeightTable
from modelfmt.loading.vendor_store import VendorStore
from modelfmt.model.computation import Computation
from modelfmt.model.contents import MEMBER, Member, StoredFile
from modelfmt.model.memory import LOADING_BYTES, PARTS, is_outdated, take_parts
from modelfmt.model.model import Model, changed
from modelfmt.vendors import registry
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import Extent, LocalSource, RangeSource, Source
from modelfmt.wording import join_names

if TYPE_CHECKING:
    from modelfmt.model.graph import Graph

INFERRED_FOR = "inferred_for"
"""The key of `info` that holds the shapes of the inputs for which `--infer` found the figures."""

# Release 1.0 did not always store these keys of `info`, and the gates need them, so they are taken
# from the program. Its other keys are not, since a user may have removed them on purpose.
_MISSED_BY_RELEASE_1_0 = (LOADING_BYTES, "target", "target_vendor")

Reviser = Callable[[Store], Store]
"""Returns a store that knows more about its models. Closing it closes the one that was given."""


class Revision(NamedTuple):
    """A model's new description. Without a graph or a computation, what it computes stays."""

    model: Model
    graph: Graph | None = None
    computation: Computation = Computation()


class RevisedStore(Store):
    """Serves the `revisions`, by model name, and leaves all else to `base`, which it closes."""

    def __init__(self, base: Store, revisions: Mapping[str, Revision]) -> None:
        self._base, self._revisions = base, revisions
        self.name, self.source, self.format = base.name, base.source, base.format
        self.names, self.overview = base.names, base.overview
        self.distrusts_source = base.distrusts_source

    def model(self, name: str) -> Model:
        return self._revisions[name].model if name in self._revisions else self._base.model(name)

    def outline(self, name: str) -> Model:
        return self._revisions[name].model if name in self._revisions else self._base.outline(name)

    def graph(self, model: str) -> Graph | None:
        return self._new_graph(model) or self._base.graph(model)

    def stated_computation(self, model: str) -> Computation:
        if graph := self._new_graph(model):
            return self._computation_of(model, graph)
        if model in self._revisions and self._revisions[model].computation.is_known:
            return self._revisions[model].computation
        return self._base.stated_computation(model)

    def _new_graph(self, model: str) -> Graph | None:
        return self._revisions[model].graph if model in self._revisions else None

    def weights(self, model: str) -> WeightTable:
        return self._base.weights(model)

    def files(self, model: str | None = None) -> Mapping[str, StoredFile]:
        return self._base.files(model)

    def file_blocks(self, name: str) -> Iterator[Buffer]:
        return self._base.file_blocks(name)

    def members(self, file: str) -> Sequence[Member]:
        return self._base.members(file)

    def range_blocks(self, file: str, extent: Extent) -> Iterator[Buffer]:
        return self._base.range_blocks(file, extent)

    def verify(self, progress: Progress | None = None) -> Verification:
        return self._base.verify(progress)

    def warnings(self) -> Iterable[str]:
        return self._base.warnings()

    def regions(self) -> list[Region]:
        return self._base.regions()

    def is_described_by_program(self, model: str) -> bool:
        return self._base.is_described_by_program(model)

    def program_model(self, name: str) -> Model | None:
        return self._base.program_model(name)

    def check_structure(self, *, to_rewrite: bool = False) -> None:
        self._base.check_structure(to_rewrite=to_rewrite)

    def check_stated_digests(self, files: Collection[str | None]) -> None:
        self._base.check_stated_digests(files)

    def raw_metadata(self) -> Buffer:
        return self._base.raw_metadata()

    def non_container_paths(self) -> list[str]:
        return self._base.non_container_paths()

    def close(self) -> None:
        self._base.close()


def inferred_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Return the shapes that a model's figures are for, by input name, if they were inferred."""
    stored = model.info.get(INFERRED_FOR)  # a spec may have put anything there
    return {
        name: tuple(shape)
        for name, shape in (stored.items() if isinstance(stored, Mapping) else ())
        if isinstance(shape, list | tuple) and all(type(n) is int and n >= 0 for n in shape)
    }


def list_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """Return shapes for a message, as in `'image' [1, 3, 224, 224]`."""
    return join_names([f"{name!r} {list(shape)}" for name, shape in shapes.items()] or ["no input"])


def open_program(store: Store, model: str) -> Store:
    """Open a model's program, with its data files, as the vendor's file that it is.

    Close the result before `store`. `entry_for` finds the model in it. The reader's warnings
    are not repeated: they were given when it was packed, and know nothing of a container's files.
    """
    program, format_ = store.program(model), store.program_format(model)
    if program is None or not format_.has_reader:
        raise UnsupportedFileError(f"model {model!r} has no program that we read", file=store.name)
    with in_file(store.name), ExitStack() as on_error:
        source = StoredSource(store, store.files(model), program)
        bundle = on_error.enter_context(closing(Bundle(source, store.name)))
        found = registry.read(format_, bundle)._replace(warnings=())
        opened = VendorStore(bundle, format_.name, found)
        on_error.pop_all()
    return opened


def entry_for(stored: Model, program: Store) -> str:
    """Return the name that a container's `stored` model has in its program."""
    member = stored.info.get(MEMBER)  # The models of a bundle may have entries of the same name.
    names = [name for name in program.names if program.model(name).info.get(MEMBER) == member]
    names = names or list(program.names)
    by_entry = {program.model(name).entry: name for name in reversed(names)}
    if stored.entry is not None and stored.entry in by_entry:
        return by_entry[stored.entry]
    if stored.entry is not None and None not in by_entry:
        raise UnsupportedFileError(str(unknown_name("entry", stored.entry, names)))
    return stored.name if stored.name in names else names[0]


def revisions_from_programs(store: Store) -> dict[str, Revision]:
    """Return a revision for each model of a container that has no operators, from its program.

    Release 1.0 stored none, and its estimates of memory could be too low. A program that cannot be
    read adds nothing, since its spec describes it.
    """
    models_by_program: dict[str, list[str]] = {}
    for name in store.names if store.format == CONTAINER else ():
        if (program := store.program(name)) and _may_add_facts(store, name):
            models_by_program.setdefault(program.name, []).append(name)
    revisions = {}
    for names in models_by_program.values():
        with suppress(ModelError), open_program(store, names[0]) as opened:
            for name in names:
                if revision := _revision(store, name, opened):
                    revisions[name] = revision
    return revisions


def _may_add_facts(store: Store, name: str) -> bool:
    """Return whether a model's program may say more than its container does.

    A format that release 1.0 only wrapped may have no operators at all. If its reader has seen the
    program already, which may be huge and compressed, there is no need to read it again.
    """
    format_, stored = store.program_format(name), store.stated_computation(name)
    if format_.weights_only or stored.operators is not None:
        return False
    was_read = stored.is_known or store.is_described_by_program(name)
    return format_.read_by_release_1_0 or not was_read


def _revision(store: Store, name: str, program: Store) -> Revision | None:
    """Return a model with what its program adds, or None if it cannot be found in the program."""
    stored = store.model(name)
    entry = entry_for(stored, program)
    read = program.model(entry)
    is_same_model = {t.name for t in stored.inputs} == {t.name for t in read.inputs}
    if len(program.names) > 1 and not (stored.entry or (is_same_model and entry == name)):
        return None
    if is_same_model and store.is_described_by_program(name):
        missed = {key: stored.info.get(key, read.info.get(key)) for key in _MISSED_BY_RELEASE_1_0}
        parts = [part for part in PARTS if is_outdated(stored.mem_usage, read.mem_usage, part)]
        memory = take_parts(stored.mem_usage, read.mem_usage, parts)
        stored = changed(stored, info={**stored.info, **missed}, mem_usage=memory)
    if (graph := program.graph(entry)) or store.stated_computation(name).is_known:
        return Revision(stored, graph)
    return Revision(stored, computation=program.stated_computation(entry))


class StoredSource(Source):
    """One of a model's files in a store. If it is cut or compressed, it is unpacked on demand.

    With a key it always is, since what is read in place is not checked.
    """

    def __init__(self, store: Store, files: Mapping[str, StoredFile], file: StoredFile) -> None:
        self._store, self._files, self._file = store, files, file
        self.name, self.size = file.name, file.size or 0

    def read(self, offset: int, size: int) -> bytes:
        return self._contents.read(offset, size)

    def sibling(self, name: str) -> Source:
        file = self._files.get(posixpath.join(posixpath.dirname(self.name), name))
        if file is None or file.size is None:
            return super().sibling(name)
        return StoredSource(self._store, self._files, file)

    def close(self) -> None:
        if "_contents" in vars(self):
            self._contents.close()

    @cached_property
    def _contents(self) -> Source:
        if self._file.offset is not None and not self._store.distrusts_source:
            return RangeSource(self._store.source, Extent(self._file.offset, self.size), self.name)
        with tempfile.TemporaryFile() as copy:
            copy.writelines(self._store.file_blocks(self.name))
            descriptor = os.dup(copy.fileno())  # It keeps the copy until it is closed.
        return LocalSource(open(descriptor, "rb", buffering=0), self.name)
