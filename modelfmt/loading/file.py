"""`modelfmt.open`, and the open file as users hold it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from modelfmt.errors import unknown_name
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import Store
from modelfmt.loading.weights import Weights
from modelfmt.model.model import Model
from modelfmt.model.values import FrozenMap
from modelfmt.wire.source import Location


def open(location: Location, *, verify: bool = True) -> ModelFile:
    """Open a container, a vendor's file or a JSON report, from a path, a URL or bytes.

    A container's payload is checked against its digests when first read, unless `verify` is False.
    """
    return ModelFile(open_store(location, verify=verify, may_map=True))


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    """A file in a container, or a vendor's file and its data files as they would be packed."""

    name: str
    role: str
    format: str | None
    size: int | None
    offset: int | None
    """Where a runtime can map it in place; None where it is cut or compressed."""
    digest: str | None
    """BLAKE3, in hexadecimal; None outside a container."""
    _read: Callable[[], memoryview] = field(repr=False, compare=False)

    def read(self) -> memoryview:
        """Its bytes, read-only: a view of the container where there is an `offset`."""
        return self._read()


class ModelFile:
    """An open file. Threads may share it. Models, arrays and views stay valid once it is closed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._weights: dict[str, Weights] = {}
        self._files: dict[str | None, Mapping[str, StoredFile]] = {}

    @property
    def name(self) -> str:
        """The path or URL, without credentials."""
        return self._store.source.name

    @property
    def format(self) -> str:
        """`modelfmt`, `report`, or a vendor's format such as `tflite`."""
        return self._store.format

    @property
    def model(self) -> Model:
        """The default model, which is the first."""
        return self._store.model(self._store.names[0])

    @property
    def models(self) -> Mapping[str, Model]:
        return _Models(self._store)

    def weights(self, model: str | None = None) -> Weights:
        """The named weights of the default model, or of another."""
        name = self._store.choose(model)
        if name not in self._weights:
            self._weights[name] = Weights(self._store, name)
        return self._weights[name]

    def files(self, model: str | None = None) -> Mapping[str, StoredFile]:
        """Every file, attachments too; or one model's, with its program first."""
        if model not in self._files:
            files = self._store.files(None if model is None else self._store.choose(model))
            self._files[model] = FrozenMap(
                (name, StoredFile(**facts._asdict(), _read=partial(self._store.read_file, name)))
                for name, facts in files.items()
            )
        return self._files[model]

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ModelFile {self.name!r}: {self.format}>"


def store_of(file: ModelFile) -> Store:
    return file._store


class _Models(Mapping[str, Model]):
    """Each model is decoded when it is first asked for."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __getitem__(self, name: str) -> Model:
        if name not in self:
            raise unknown_name("model", name, self._store.names)
        return self._store.model(name)

    def __contains__(self, name: object) -> bool:
        return self._store.has_model(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.names)

    def __len__(self) -> int:
        return len(self._store.names)

    def __repr__(self) -> str:
        return f"<models {list(self)}>"
