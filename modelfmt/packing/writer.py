"""`modelfmt.Writer`: a container from models, arrays and files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from types import EllipsisType, TracebackType
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from modelfmt.buffers.layout import as_stored
from modelfmt.container.indexes import NO_INDEX, WeightIndexBuilder
from modelfmt.container.segments import SegmentWriter
from modelfmt.container.writer import ContainerWriter
from modelfmt.errors import (
    SpecError,
    UsageError,
    at_json_path,
    in_file,
    json_step,
    unknown_name,
    warn,
)
from modelfmt.loading.detection import describe_file
from modelfmt.model import dtypes
from modelfmt.model.contents import ROLES, role_of
from modelfmt.model.model import Model
from modelfmt.model.quant import Quant
from modelfmt.model.tensor import Tensor, fits_in
from modelfmt.packing.safeguards import warn_of_mistakes
from modelfmt.wire.atomic import atomic_write, blaming_disk
from modelfmt.wire.bundle import open_source
from modelfmt.wire.locations import Buffer, Location, PathLike
from modelfmt.wire.source import MemorySource

NewWeight: TypeAlias = ArrayLike | tuple[Tensor, Buffer]
NewWeights: TypeAlias = Mapping[str, NewWeight] | Iterable[tuple[str, NewWeight]]

_COPY_BELOW = 16 << 10  # for so few bytes, a copy is quicker to get than a view


class Writer:
    """Writes a container from models, arrays and files as they come, in bounded memory.

    Use it in a `with` statement. The file appears when the writer is closed. After any error, what
    was at `path` stays, and the writer cannot be used again.

    Args:
        path: Where to write. A file that is there is replaced.
        compress: Compress each weight and file by itself.
        sync: Wait for the disk. Without that, a power cut soon after may lose the file.

    Raises:
        OSError: The path is a folder or a stream, or its folder cannot be written.
    """

    def __init__(self, path: PathLike, *, compress: bool = False, sync: bool = True) -> None:
        self._path = os.fspath(path)
        self._cleanup = ExitStack()
        file = self._cleanup.enter_context(atomic_write(path, sync=sync))
        self._container = ContainerWriter(file, compress=compress)
        self._state = "open"

    def add(
        self,
        model: Model,
        *,
        files: Mapping[str, Location] | None = None,
        weights: NewWeights = (),
        program: str | EllipsisType | None = ...,
    ) -> None:
        """Add a model. The first that is added is the default.

        A description that is likely a mistake, such as a scale of 0, gets a `ModelWarning`.

        Args:
            model: Its description.
            files: Its files by name. Each is a path, a URL or bytes.
            weights: Its weights, as a mapping or as pairs of a name and a weight, which are written
                as they come. A weight is an array, or `(Tensor, bytes)` to be stored as given.
            program: Which of `files` is the program. By default it is the first; None means none.

        Raises:
            SpecError: A name is repeated or not allowed, or a weight does not fit its description.
            KeyError: `program` is not among `files`.
            ValueError: Two different files have one name.
            OSError: A file cannot be read, or the disk is full.
        """
        files = files or {}
        program = next(iter(files), None) if program is ... else program
        if program is not None and program not in files:
            raise unknown_name("file", program, files)
        with self._writing():
            self._container.require_new_model(model.name)
            names = sorted(files, key=lambda name: name != program)
            for name in names:
                self._add_file(name, files[name], "program" if name == program else role_of(name))
            index, quants = _add_weights(self._container.segments, weights)
            model = _with_quants(model, quants)
            warn_of_mistakes(model, weights=index.tensor_types)
            self._container.add_model(model, names, index)

    def attach(self, name: str, file: Location, *, role: str | None = None) -> None:
        """Add a file that belongs to no model.

        Args:
            name: Its relative name in the container.
            file: A path, a URL or bytes.
            role: `program`, `data`, `labels` or `other`. By default, a `.txt` whose name has
                `label`, `classes` or `synset` in it is `labels`, and anything else is `other`.

        Raises:
            SpecError: The name is not a plain relative name.
            KeyError: The role is unknown.
            ValueError: A different file has that name.
            OSError: The file cannot be read, or the disk is full.
        """
        if role is not None and role not in ROLES:
            raise unknown_name("role", role, ROLES)
        with self._writing():
            self._add_file(name, file, role or role_of(name, "other"))

    def close(self) -> None:
        """Complete the container, and put it in its place.

        Raises:
            SpecError: No model was added, or the container exceeds a limit of the format.
            OSError: The disk is full.
        """
        if self._state != "closed":
            with self._writing():
                self._container.finish()
                self._cleanup.close()
            self._state = "closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A step that fails may have written half of its bytes, so it ends the whole file."""
        if self._state != "open":
            raise UsageError(f"the writer of {self._path} has {self._state}; start a new one")
        try:
            with in_file(self._path), blaming_disk(self._path):
                yield
        except BaseException as error:
            self._abandon(error)
            raise

    def _abandon(self, error: BaseException) -> None:
        self._state = "failed"
        self._cleanup.__exit__(type(error), error, error.__traceback__)

    def _add_file(self, name: str, file: Location, role: str) -> None:
        with closing(open_source(file)) as source:
            blocks = source.blocks(0, source.size)
            self._container.add_file(describe_file(source, name, role), blocks)


def _with_quants(model: Model, quants: Mapping[str, Quant]) -> Model:
    for name, quant in quants.items():
        known = model.quant_info.get(name, quant)
        if replace(known, dtype=known.dtype or quant.dtype) != quant:
            with at_json_path("weights"):
                raise SpecError(json_step(name), "its quant contradicts the model's for that name")
    return replace(model, quant_info={**model.quant_info, **quants}) if quants else model


def _add_weights(
    segments: SegmentWriter, weights: NewWeights
) -> tuple[WeightIndexBuilder, dict[str, Quant]]:
    """Store the weights. Return their index, and the quantization of those that state one."""
    index, quants = WeightIndexBuilder(), {}
    # An array that needs no conversion is described only once for each numpy dtype and shape.
    plain: dict[object, tuple[int, str | None]] = {}
    data: Buffer
    value: Any
    for name, value in weights.items() if isinstance(weights, Mapping) else weights:
        seen = plain.get((value.dtype, value.shape)) if type(value) is np.ndarray else None
        if seen:
            type_index, dtype = seen
            data = value.tobytes() if value.nbytes < _COPY_BELOW else as_stored(value)[1]
        else:
            tensor, data = _describe(name, value)
            type_index, dtype = index.add_tensor_type(tensor), tensor.dtype
            if tensor.quant:
                quants[name] = tensor.quant
            if _is_stored_as_it_is(value, dtype):
                plain[value.dtype, value.shape] = (type_index, dtype)
        index.add(name, type_index, (segments.add(data, dtype), len(data), 0, NO_INDEX, 0))
    return index, quants


def _describe(name: str, value: Any) -> tuple[Tensor, memoryview]:
    try:
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], Tensor):
            tensor, given = value
            source = MemorySource(as_stored(given)[1] if isinstance(given, np.ndarray) else given)
            if not fits_in(tensor, source.size):
                expected = f"the bytes of {tensor.dtype} {list(tensor.shape or ())}"
                problem = f"expected {expected}, found {source.size} bytes"
                if dtypes.kind(tensor.dtype) != "block":
                    raise SpecError("", problem)
                # Release 1.0 did not know the sizes of block types, and wrote such a weight.
                warn(f"weight {name!r}: {problem}; the container will not pass verify")
            return tensor, source.view(0, source.size)
        array = np.asarray(value)
        dtype, data = as_stored(array)
        return Tensor(name="", dtype=dtype, shape=array.shape), data
    except SpecError:
        with at_json_path("weights"), at_json_path(json_step(str(name))):
            raise


def _is_stored_as_it_is(value: Any, dtype: str | None) -> bool:
    is_little_endian = type(value) is np.ndarray and value.dtype.isnative and np.little_endian
    return is_little_endian and (dtypes.bits(dtype) or 0) >= 8
