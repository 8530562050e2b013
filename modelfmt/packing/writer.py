"""`modelfmt.Writer`: a container from models, arrays and files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from types import EllipsisType, TracebackType
from typing import Self

from modelfmt.container.writer import ContainerWriter, NewFile, WrittenFile
from modelfmt.errors import SpecError, UsageError, member, naming, under, unknown_name
from modelfmt.loading.detection import format_label
from modelfmt.model.contents import ROLES, role_of
from modelfmt.model.model import Model
from modelfmt.model.quant import Quant
from modelfmt.packing.arrays import NewWeights, add_weights
from modelfmt.packing.mistakes import warn_of_mistakes
from modelfmt.wire.atomic import atomic_write, blaming_disk
from modelfmt.wire.opening import open_source
from modelfmt.wire.source import Location


class Writer:
    """Writes a container as its parts come, in bounded memory.

    The file appears when the writer is closed; after an error, what was at `path` stays. With
    `sync=False` it does not wait for the disk, so a power cut soon after may lose the file.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, compress: bool = False, sync: bool = True
    ) -> None:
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
        """Add a model; the first is the default.

        Each of `files` is a path or bytes. The first is the program, unless `program` names another
        or is None. Each of `weights` is an array, or `(Tensor, bytes)` to be stored as given.
        """
        files = files or {}
        program = next(iter(files), None) if program is ... else program
        if program is not None and program not in files:
            raise unknown_name("file", program, files)
        with self._writing():
            self._container.require_new_model(model.name)
            written = [
                self._add_file(name, files[name], "program" if name == program else role_of(name))
                for name in sorted(files, key=lambda name: name != program)
            ]
            index, quants = add_weights(self._container.segments, weights)
            model = _with_quants(model, quants)
            warn_of_mistakes(model, weights=index.kinds)
            self._container.add_model(model, written, index)

    def attach(self, name: str, file: Location, *, role: str | None = None) -> None:
        """Add a file that belongs to no model. Its role is `labels` or `other`, by its name."""
        if role is not None and role not in ROLES:
            raise unknown_name("role", role, ROLES)
        with self._writing():
            self._add_file(name, file, role or role_of(name, "other"))

    def close(self) -> None:
        if self._state != "closed":
            with self._writing():
                self._container.finish()
                self._cleanup.close()
            self._state = "closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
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
            with naming(self._path), blaming_disk(self._path):
                yield
        except BaseException as error:
            self._abandon(error)
            raise

    def _abandon(self, error: BaseException) -> None:
        self._state = "failed"
        self._cleanup.__exit__(type(error), error, error.__traceback__)

    def _add_file(self, name: str, file: Location, role: str) -> WrittenFile:
        with closing(open_source(file)) as source:
            label = format_label(source, name)
            return self._container.add_file(
                NewFile(name, role, label, source.size, source.blocks(0, source.size))
            )


def _with_quants(model: Model, quants: Mapping[str, Quant]) -> Model:
    for name, quant in quants.items():
        known = model.quant_info.get(name, quant)
        if replace(known, dtype=known.dtype or quant.dtype) != quant:
            with under("weights"):
                raise SpecError(member(name), "its quant contradicts the model's for that name")
    return replace(model, quant_info={**model.quant_info, **quants}) if quants else model
