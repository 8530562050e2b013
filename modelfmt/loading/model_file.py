"""`modelfmt.open`, and the open file as the library's users hold it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from modelfmt.errors import (
    ModelError,
    SpecError,
    UnsupportedFileError,
    in_file,
    in_part,
    unknown_name,
)
from modelfmt.loading.detection import open_store
from modelfmt.loading.members import files_and_members
from modelfmt.loading.store import Store
from modelfmt.model.computation import GraphLayer, Operator
from modelfmt.model.contents import StoredFile, Weight
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor
from modelfmt.model.values import FrozenMap
from modelfmt.wire.locations import Location

if TYPE_CHECKING:
    from modelfmt.buffers.elements import Array
    from modelfmt.container.keys import Keys


def open(location: Location, *, verify: bool = True, key: Keys | None = None) -> ModelFile:
    """Open a container, a vendor's file or a JSON report. The format is found by content.

    Args:
        location: A path, a URL, `-` for standard input, or the file's bytes.
        verify: Whether each of a container's weights and files is checked against its digest when
            it is first read. The header and the metadata are always checked.
        key: A public key, or several, of which one must have signed the file. Each is the path of a
            PEM file, or the PEM itself. Weights and files are then checked copies, not views.

    Returns:
        The open file. Close it, or use it in a `with` statement.

    Raises:
        DamagedFileError: The file is truncated or altered.
        SignatureError: No given key signed it.
        UnsupportedFileError: Its format is unknown, or newer than this release.
        SpecError: It is a JSON report that breaks a rule.
        OSError: The path or URL is missing or unreadable.
        ValueError: `key` is empty, or is given with `verify=False`.
    """
    from modelfmt.container.keys import trusted_keys  # `readmodel` imports this module too.

    return ModelFile(open_store(location, verify=verify, keys=trusted_keys(key), may_map=True))


class ModelFile:
    """An open file, as `open` returns it.

    Threads may share it. The models, arrays and views that it gave stay valid once it is closed.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._weights: dict[str, Weights] = {}
        self._files: dict[str | None, Mapping[str, StoredFile]] = {}

    @property
    def name(self) -> str:
        """The path or URL, without credentials."""
        return self._store.name

    @property
    def format(self) -> str:
        """`modelfmt` for a container, `report` for JSON, or a vendor's format such as `tflite`."""
        return self._store.format

    @property
    def model(self) -> Model:
        """The default model, which is the first."""
        return self._store.model(self._store.names[0])

    @property
    def models(self) -> Mapping[str, Model]:
        """Every model by its name, in order. Each is decoded when it is first asked for."""
        return _Models(self._store)

    def weights(self, model: str | None = None) -> Weights:
        """Return a model's weights.

        Args:
            model: The model's name. The default model is taken if it is None.

        Returns:
            A mapping from names to arrays. A weight is read only when it is looked up.

        Raises:
            KeyError: No model has that name.
        """
        name = self._store.choose(model)
        if name not in self._weights:
            self._weights[name] = Weights(self._store, name)
        return self._weights[name]

    def files(self, model: str | None = None) -> Mapping[str, StoredFile]:
        """Return the files that a container holds, or a vendor's file and its data files.

        Args:
            model: A model's name, for only its files. None gives all, attachments included.

        Returns:
            The files by name. A model's program comes first, and the members of programs last.

        Raises:
            KeyError: No model has that name.
        """
        if model not in self._files:
            chosen = None if model is None else self._store.choose(model)
            self._files[model] = FrozenMap(files_and_members(self._store, chosen))
        return self._files[model]

    def operators(self, model: str | None = None) -> Sequence[Operator] | None:
        """Count a model's operators, as `readmodel --operators` does.

        Args:
            model: The model's name. The default model is taken if it is None.

        Returns:
            A row for each type and target, or None if the file does not store its operators.

        Raises:
            KeyError: No model has that name.
            DamagedFileError: The model's graph is damaged.
        """
        return self._store.computation(self._store.choose(model)).operators

    def layers(self, model: str | None = None) -> Sequence[GraphLayer] | None:
        """List a model's nodes, as `readmodel --layers` does.

        Args:
            model: The model's name. The default model is taken if it is None.

        Returns:
            The nodes in the order in which they run, or None if the file does not store them.

        Raises:
            KeyError: No model has that name.
            DamagedFileError: The model's graph is damaged.
        """
        return self._store.computation(self._store.choose(model)).layers()

    def close(self) -> None:
        """Release the file. No more weights, files or layers can then be read from it."""
        try:
            self._store.prefetch_models()
        finally:
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ModelFile {self.name!r}: {self.format}>"


def store_of(file: ModelFile) -> Store:
    """Return the store behind an open file. It is for this package, and not for its users."""
    return file._store


class Weights(Mapping[str, "Array"]):
    """A model's weights by name, as read-only numpy arrays. `ModelFile.weights` returns it.

    An array is a view of the file, unless the weight is compressed, remote, or of a type under a
    byte. Looking one up raises the errors that `raw` lists, and `UnsupportedFileError` if numpy has
    no such type.
    """

    def __init__(self, store: Store, model: str) -> None:
        self._store = store
        self._model = model
        self._table = store.weights(model)

    def __getitem__(self, name: str) -> Array:
        from modelfmt.buffers.layout import as_array

        tensor, data = self._weight(name).tensor, self._table.read(name)
        try:
            return as_array(tensor, data)
        except ModelError as error:
            with in_file(self._store.name), in_part(f"weight {name!r}"):
                if isinstance(error, SpecError):  # `buffers` cannot follow its layout.
                    problem = f"its layout, {tensor.format}, cannot be turned into an array"
                    raise UnsupportedFileError(f"{problem}; raw() gives its bytes") from error
                raise

    def load(self) -> dict[str, Array]:
        """Read all the weights at once, which is much faster than looking each one up.

        They are checked and decompressed on all cores. A large local file is mapped copy-on-write.
        A weight that a vendor's file does not store as a plain array is left out, with a warning.

        Returns:
            Writable arrays by name. Writing to one changes neither the file nor another array.

        Raises:
            DamagedFileError: A weight does not match its digest, or its data file is missing.
            UnsupportedFileError: numpy has no type for a weight, as for a block type.
        """
        from modelfmt.loading.arrays import load_arrays

        return load_arrays(self._store, self._model)

    def raw(self, name: str) -> memoryview:
        """Return a weight's bytes as they are stored, even if numpy does not have its type.

        Args:
            name: The weight's name.

        Returns:
            A read-only view of the bytes, decompressed if the container compressed them.

        Raises:
            KeyError: No weight has that name.
            DamagedFileError: The bytes do not match their digest, or their data file is missing.
            UnsupportedFileError: The vendor's file stores the weight encoded, not as an array.
        """
        self._weight(name)
        return self._table.read(name)

    def tensor(self, name: str) -> Tensor:
        """Describe a weight without reading it.

        Args:
            name: The weight's name.

        Returns:
            Its dtype, shape, layout and quantization.

        Raises:
            KeyError: No weight has that name.
        """
        quant = self._store.model(self._model).quant_info.get(name)
        with in_file(self._store.name), in_part(f"weight {name!r}"):
            return replace(self._weight(name).tensor, name=name, quant=quant)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._table

    def __repr__(self) -> str:
        return f"<{len(self)} weights of {self._model!r}>"

    def _weight(self, name: str) -> Weight:
        weight = self._table.get(name) if isinstance(name, str) else None
        if weight is None:
            raise unknown_name("weight", name, self)
        return weight


class _Models(Mapping[str, Model]):
    """A file's models by name. Each is decoded only when it is looked up."""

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
