"""Models that are held as C arrays, as projects for microcontrollers keep them.

C source is no format of its own. `find_models` decodes each array that holds a model into a
`Source`, which `detection` opens as it would any file. The result is wrapped in a store that still
answers for the user's file. A model finds its data files among the other arrays, so `m_param_bin`
finds `m.bin` in `m_bin`.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NamedTuple

from modelfmt.container.header import looks_like_container
from modelfmt.errors import DamagedFileError, ModelError, UnsupportedFileError, warn
from modelfmt.limits import MAX_MODELS
from modelfmt.loading.revision import RevisedStore
from modelfmt.loading.store import CONTAINER, Progress, Region, Store, Verification, WeightTable
from modelfmt.model.computation import Computation
from modelfmt.model.contents import Member, StoredFile
from modelfmt.model.model import Model, changed
from modelfmt.model.names import unique_names
from modelfmt.vendors import registry
from modelfmt.wire import text
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.c_source import ByteArray, byte_arrays
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import Extent, MemorySource, Source
from modelfmt.wording import join_names

if TYPE_CHECKING:
    from modelfmt.model.graph import Graph

SEVERAL_FORMATS = "c"
"""The `Store.format` of source whose models differ in format."""

_MIN_MODEL_BYTES = 64  # A shorter array that starts as a model does is a magic, or a placeholder.
_MAX_STEM_CHARS = 200

_ByName = Mapping[str, Sequence[ByteArray]]
"""All the arrays of a file, by their names in lower case."""


class ArraySource(MemorySource):
    """An array as a file. Messages name the C file, and lists of files show `file_name`."""

    def __init__(self, array: ByteArray, file_name: str, outer: Source, arrays: _ByName) -> None:
        super().__init__(array.data, outer.name)
        self.array = array
        self._file_name, self._outer, self._arrays = file_name, outer, arrays

    @property
    def base_name(self) -> str:
        return self._file_name

    def require_whole(self) -> None:
        if self.array.problem:
            raise DamagedFileError(f"array {self.array.name!r} {self.array.problem}")

    def sibling(self, name: str) -> Source:
        """Return the array that `xxd -i` would make of this file, or else the file itself."""
        arrays = self._arrays.get(re.sub(r"\W", "_", name).lower())
        if not arrays:
            return self._outer.sibling(name)
        if len(arrays) > 1:
            raise UnsupportedFileError(f"its data may be in any of the arrays {arrays[0].name!r}")
        sibling = ArraySource(arrays[0], name, self._outer, self._arrays)
        sibling.require_whole()
        return sibling


def find_models(source: Source) -> list[ArraySource]:
    """Return the arrays of a C file that start as models do. They may yet prove to be damaged."""
    text.check_text_size(source.size)
    unnamed = os.path.splitext(source.base_name)[0]
    # Only ASCII matters here, so a comment in any other encoding does no harm.
    arrays = byte_arrays(text.peek(source.read(0, source.size)), unnamed)
    found = [(array, suffixes) for array in arrays if (suffixes := _model_suffixes(array))]
    if len(found) > MAX_MODELS:
        raise UnsupportedFileError(f"it holds more than the limit of {MAX_MODELS} models")
    by_name = defaultdict(list)
    for array in arrays:
        by_name[array.name.lower()].append(array)
    models: dict[str, ArraySource] = {}
    for index, (array, suffixes) in enumerate(found):
        stem, suffix = _stem_and_suffix(array.name, suffixes)
        name = f"{stem}#{index}{suffix}" if stem + suffix in models else stem + suffix
        models[name] = ArraySource(array, name, source, by_name)
    return list(models.values())


def _model_suffixes(array: ByteArray) -> Sequence[str]:
    """Return how the name of a file of these bytes may end, or nothing if they are no model."""
    is_long_enough = array.is_cut or max(len(array.data), array.stated_length) >= _MIN_MODEL_BYTES
    if not array.data or not is_long_enough:
        return ()
    bundle = Bundle(MemorySource(array.data))
    if looks_like_container(bundle.head):
        return (".bin",)
    format_ = registry.detect(bundle)
    return format_.file_suffixes() if format_ and format_.has_reader else ()


def _stem_and_suffix(identifier: str, suffixes: Sequence[str]) -> tuple[str, str]:
    """Undo what `xxd -i` does to a name: `m_tflite` was `m.tflite`. Any other gains a suffix."""
    for suffix in suffixes:
        if identifier.lower().endswith(suffix.replace(".", "_")):
            return identifier[: -len(suffix)][:_MAX_STEM_CHARS] or "model", suffix
    return identifier[:_MAX_STEM_CHARS], suffixes[0]


def open_models(
    outer: Bundle, arrays: Sequence[ArraySource], open_file: Callable[[Bundle], Store]
) -> Store:
    """Open each array with `open_file`, and return one store for them all. It closes `outer`."""
    with ExitStack() as on_error:
        stores = [_open_array(array, open_file, on_error) for array in arrays]
        names = unique_names([source.array.name for source in arrays])
        decoded = stores[0]
        if len(stores) > 1:
            decoded = _JointStore(names, stores)
            listing = join_names([*map(repr, names)])
            warn(f"{outer.name}: the arrays {listing} each hold a model; the first is the default")
        on_error.pop_all()
    return _DecodedStore(decoded, outer)


def _open_array(
    source: ArraySource, open_file: Callable[[Bundle], Store], on_error: ExitStack
) -> Store:
    source.require_whole()
    try:
        return open_file(on_error.enter_context(closing(Bundle(source))))
    except ModelError as error:
        if error.file in (None, source.name):
            error.part = f"{error.part or 'the model'} in array {source.array.name!r}"
        raise


class _DecodedStore(RevisedStore):
    """Serves the decoded models, but names the `outer` C file, so that nothing overwrites it."""

    def __init__(self, decoded: Store, outer: Bundle) -> None:
        super().__init__(decoded, {})
        self._outer = outer

    @property
    def base_name(self) -> str:
        return self._outer.entry.base_name

    def non_container_paths(self) -> list[str]:
        path = self._outer.entry.path
        return [path, *super().non_container_paths()] if path else []

    def close(self) -> None:
        super().close()
        self._outer.close()


class _Place(NamedTuple):
    """Where one of a joint store's models is: the store of its array, and its name there."""

    store: Store
    name: str


class _JointStore(Store):
    """Serves the models of several arrays as those of one file. Each is named after its array.

    Its `source` is their programs, one after another.
    """

    overview = None

    def __init__(self, array_names: Sequence[str], stores: Sequence[Store]) -> None:
        formats = {store.format for store in stores}
        if CONTAINER in formats:  # The names of its files could clash with the others'.
            raise UnsupportedFileError(
                "it holds a container beside other models; give the container a file of its own"
            )
        self._stores = stores
        self._places: dict[str, _Place] = {}
        for array, store in zip(array_names, stores, strict=True):
            for name in store.names:
                joint_name = f"{array}/{name}" if len(store.names) > 1 else array
                self._places[joint_name] = _Place(store, name)
        self._owners = {file: store for store in stores for file in store.files()}
        self.name, self.names = stores[0].name, tuple(self._places)
        self.format = formats.pop() if len(formats) == 1 else SEVERAL_FORMATS
        programs = (store.source.view(0, store.source.size) for store in stores)
        self.source = MemorySource(b"".join(programs), self.name)

    def model(self, name: str) -> Model:
        store, own_name = self._places[name]
        return changed(store.model(own_name), name=name)

    def program_model(self, name: str) -> Model:
        return self.model(name)

    def is_described_by_program(self, model: str) -> bool:
        return True

    def weights(self, model: str) -> WeightTable:
        store, name = self._places[model]
        return store.weights(name)

    def graph(self, model: str) -> Graph | None:
        store, name = self._places[model]
        return store.graph(name)

    def stated_computation(self, model: str) -> Computation:
        store, name = self._places[model]
        return store.stated_computation(name)

    def files(self, model: str | None = None) -> Mapping[str, StoredFile]:
        if model is None:
            return {name: store.file(name) for name, store in self._owners.items()}
        store, name = self._places[model]
        return store.files(name)

    def file_blocks(self, name: str) -> Iterator[Buffer]:
        return self._owners[name].file_blocks(name)

    def members(self, file: str) -> Sequence[Member]:
        return self._owners[file].members(file)

    def range_blocks(self, file: str, extent: Extent) -> Iterator[Buffer]:
        return self._owners[file].range_blocks(file, extent)

    def check_stated_digests(self, files: Collection[str | None]) -> None:
        for store in self._stores:
            store.check_stated_digests(files)

    def verify(self, progress: Progress | None = None) -> Verification:
        results = {store.base_name: store.verify(progress) for store in self._stores}
        problems = [f"{name}: {each}" for name in results for each in results[name].problems]
        summaries = (f"{name}: {result.summary}" for name, result in results.items())
        return Verification(
            file=self.name,
            format=self.format,
            digests=tuple(digest for result in results.values() for digest in result.digests),
            summary=None if problems else "; ".join(summaries),
            problems=tuple(problems),
            warnings=tuple(each for result in results.values() for each in result.warnings),
        )

    def warnings(self) -> Iterable[str]:
        return [warning for store in self._stores for warning in store.warnings()]

    def regions(self) -> list[Region]:
        regions: list[Region] = []
        base = 0
        for store in self._stores:
            regions += (r._replace(start=base + r.start, end=base + r.end) for r in store.regions())
            base += store.source.size
        return regions

    def non_container_paths(self) -> list[str]:
        return [path for store in self._stores for path in store.non_container_paths()]

    def close(self) -> None:
        for store in self._stores:
            store.close()
