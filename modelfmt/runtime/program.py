"""From a model in any file to a program on disk and the engine for it, or why there is none."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from modelfmt.errors import ModelError, UnsupportedFileError, in_file, unknown_name
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import Store
from modelfmt.model.contents import StoredFile
from modelfmt.model.model import Model
from modelfmt.model.names import check_file_names
from modelfmt.model.tensor import Tensors
from modelfmt.runtime.engines.catalog import ENGINE_BY_FORMAT, Engine
from modelfmt.vendors import registry

_WHAT_RUNS = "only ONNX, TFLite and MNN programs for a CPU run here"


class Runnable(NamedTuple):
    file: str
    """What the user calls it."""
    model: Model
    own: Model
    """What the program itself says, without what a container or a spec adds."""
    format: str
    engine: Engine
    path: str
    """Of the program, with its data files beside it."""
    size: int
    """Of the program and its data files."""


@contextmanager
def open_runnable(store: Store, name: str, stated: Model | None = None) -> Iterator[Runnable]:
    """The model `name`, which `stated` describes where a spec has added to it."""
    file, stated = store.name, stated or store.model(name)
    files = [f for f in store.files(name).values() if f.role in ("program", "data")]
    with tempfile.TemporaryDirectory(prefix="modelfmt-") as folder:
        with in_file(file):
            format_ = _program_format(stated, files)
            path = _in_place(store, files) or _copied(store, files, Path(folder))
            own = _own_description(store, name, path)
            # The program's own word counts: a container may set a target on any model.
            if chip := _chip(own):
                raise _for_another_chip(chip)
            engine = ENGINE_BY_FORMAT[format_]
            engine.require()
        size = sum(f.size or 0 for f in files)
        yield Runnable(file, _as_called(stated, own), own, format_, engine, path, size)


def write_files(store: Store, names: Iterable[str], folder: Path) -> None:
    names = list(names)
    check_file_names(names)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb") as file:
            file.writelines(store.file_blocks(name))


def companions(store: Store, name: str) -> list[StoredFile]:
    """The model's own files, then those that belong to no model."""
    owned = {file for model in store.names for file in store.files(model)}
    attached = [file for file in store.files().values() if file.name not in owned]
    return [*store.files(name).values(), *attached]


def _program_format(model: Model, files: list[StoredFile]) -> str:
    if not files or files[0].role != "program" or registry.traits(files[0].format).weights_only:
        raise UnsupportedFileError(f"model {model.name!r} has no program to run; {_WHAT_RUNS}")
    program = files[0]
    if program.format in ENGINE_BY_FORMAT:
        return program.format
    if chip := _chip(model) or registry.traits(program.format).chip:
        raise _for_another_chip(chip)
    kind = f"of format {program.format!r}" if program.format else "of an unknown format"
    raise UnsupportedFileError(f"its program is {kind}, and names no chip; {_WHAT_RUNS}")


def _chip(model: Model) -> str | None:
    words = [model.info.get(key) for key in ("target_vendor", "target")]
    return " ".join(map(str, filter(None, words))) or model.info.get("execution_provider")


def _for_another_chip(chip: str) -> UnsupportedFileError:
    return UnsupportedFileError(
        f"it is compiled for {chip}, which is not here; give the model it was compiled from"
    )


def _in_place(store: Store, files: list[StoredFile]) -> str | None:
    """A vendor's file needs no copy, unless an engine would stumble over how it lies."""
    if store.source.path is None or store.source.path not in store.unpacked_paths():
        return None
    path = os.path.abspath(store.source.path)
    data = [Path(path).parent / file.name for file in files[1:]]
    # Not every engine can open a folder of any name, and onnxruntime follows no link to data.
    is_plain = path.isascii() and all(file.is_file() and not file.is_symlink() for file in data)
    return path if is_plain else None


def _copied(store: Store, files: list[StoredFile], folder: Path) -> str:
    write_files(store, (file.name for file in files), folder)
    return str(folder / files[0].name)


def _own_description(store: Store, name: str, path: str) -> Model:
    """What the program says of the model. A container may say less, or list it in another order."""
    if model := store.program_model(name):
        return model
    try:
        with open_store(path) as program:
            if missing := [file.name for file in program.files().values() if file.size is None]:
                raise UnsupportedFileError(f"its program needs {missing[0]!r}; pack that with it")
            return _submodel(program, store.model(name))
    except ModelError as error:
        error.file = None  # which is that of our copy
        raise


def _submodel(program: Store, stated: Model) -> Model:
    by_entry = {model.entry: model for model in map(program.model, program.names)}
    if stated.entry in by_entry:
        return by_entry[stated.entry]
    if stated.entry is not None and None not in by_entry:
        raise UnsupportedFileError(str(unknown_name("entry", stated.entry, program.names)))
    return program.model(stated.name if stated.name in program.names else program.names[0])


def _as_called(stated: Model, own: Model) -> Model:
    """The stated model, with the program's own entry and its tensors in their order."""
    info = {**own.info, **stated.info, "entry": own.entry}
    inputs, outputs = _tensors(own.inputs, stated.inputs), _tensors(own.outputs, stated.outputs)
    return replace(
        stated,
        info=info,
        entry=own.entry,
        inputs=inputs,
        outputs=outputs,
        quant_info=stated.quant_info,  # which may give a scale that only a spec states
    )


def _tensors(own: Tensors, stated: Tensors) -> Tensors:
    """A spec may know a shape or a dtype that the program does not state."""
    by_name = {tensor.name: tensor for tensor in stated}
    return Tensors(
        replace(tensor, dtype=tensor.dtype or other.dtype, shape=other.shape)
        if tensor.shape is None and (other := by_name.get(tensor.name))
        else tensor
        for tensor in own
    )
