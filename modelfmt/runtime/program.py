"""Preparing a model to run: this puts its program on disk, and chooses its engine.

An engine opens a program by its path. A vendor's file is used where it lies, if it can be. Any
other program is copied to a temporary folder, with its data files. From a bundle, only the model's
own member and its data files are copied.
"""

from __future__ import annotations

import os
import posixpath
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from modelfmt.errors import ModelError, UnsupportedFileError, in_file, unknown_name
from modelfmt.loading.detection import open_store
from modelfmt.loading.revision import entry_for, open_program
from modelfmt.loading.store import Store
from modelfmt.model.contents import MEMBER, Member, StoredFile
from modelfmt.model.model import PREPROCESS_FROM, Model
from modelfmt.model.names import check_file_name, check_file_names
from modelfmt.model.tensor import Tensors
from modelfmt.runtime.engines.catalog import ENGINES, Engine, list_formats
from modelfmt.vendors import registry
from modelfmt.wire.bundle import Bundle
from modelfmt.wire.locations import Buffer
from modelfmt.wire.source import Extent, FileSource

_WHAT_RUNS = f"only {list_formats(ENGINES, 'and')} programs for a CPU run here"


class Runnable(NamedTuple):
    """A model that is ready to be handed to its engine.

    Attributes:
        file: The name of its file in messages.
        model: Its full description, with the tensors in the order in which the engine takes them.
        program_model: What the program itself says, without what a container or a spec adds.
        engine: The engine that runs it, which is installed.
        path: The path of the program. Its data files are beside it.
        size: The bytes of the program and its data files.
    """

    file: str
    model: Model
    program_model: Model
    engine: Engine
    path: str
    size: int


@contextmanager
def open_runnable(store: Store, name: str, stated: Model | None = None) -> Iterator[Runnable]:
    """Prepare the model `name` to be run. `stated` is its description, if a spec has changed it."""
    stated = stated or store.model(name)
    with tempfile.TemporaryDirectory(prefix="modelfmt-") as folder:
        with in_file(store.name):
            is_member = store.program_format(name).holds_models
            place = _place_member if is_member else _place_program
            engine, path, size = place(store, name, stated, Path(folder))
            program_model = None if is_member else store.program_model(name)
            program_model = program_model or _read_program(path, store.model(name))
            # Only the program's own target counts, since a container may set one on any model.
            _refuse_chip(program_model)
            if find_spec(engine.package) is None:
                raise engine.not_installed()
        yield Runnable(store.name, _merge(stated, program_model), program_model, engine, path, size)


class _Placed(NamedTuple):
    """A program on disk, and its engine. The fields are those of `Runnable`."""

    engine: Engine
    path: str
    size: int


def _place_program(store: Store, name: str, stated: Model, folder: Path) -> _Placed:
    files = [file for file in store.files(name).values() if file.role in ("program", "data")]
    if not files or files[0].role != "program" or registry.by_name(files[0].format).weights_only:
        raise _no_program(name)
    engine = _choose_engine(stated, files[0].format)
    path = path_in_place(store, files)
    if path is None:
        write_files(store, files, folder)
        path = str(folder / files[0].name)
    return _Placed(engine, path, sum(file.size or 0 for file in files))


def _place_member(store: Store, name: str, stated: Model, folder: Path) -> _Placed:
    """Copy a model's own file out of its bundle, with the members that are its data files."""
    wanted, file = store.model(name).info.get(MEMBER), next(iter(store.files(name)))
    if wanted is None:
        raise _no_program(name)
    with ExitStack() as cleanup:
        if not store.members(file):  # A container lists none for a program that has a spec.
            store = cleanup.enter_context(open_program(store, name))
            file = store.source.base_name
        members = {member.name: member for member in store.members(file)}
        program = members.get(str(wanted))
        if program is None:
            raise UnsupportedFileError(str(unknown_name("member", wanted, members)))
        engine = _choose_engine(stated, program.format)
        store.check_stated_digests([file])

        def copy(member: Member) -> int:
            extent = Extent(member.offset, member.size)
            _write_file(folder, member.name, store.range_blocks(file, extent))
            return member.size

        size, path = copy(program), str(folder / program.name)
        with closing(Bundle(FileSource(path))) as bundle:
            data_files = registry.read(registry.by_name(engine.format), bundle).data_files
        for data_file in data_files:
            member = members.get(posixpath.join(posixpath.dirname(program.name), data_file))
            if member is None:
                raise UnsupportedFileError(f"model {name!r} needs {data_file!r}, which it lacks")
            size += copy(member)
    return _Placed(engine, path, size)


def _no_program(name: str) -> UnsupportedFileError:
    return UnsupportedFileError(f"model {name!r} has no program to run; {_WHAT_RUNS}")


def write_files(store: Store, files: Sequence[StoredFile], folder: Path) -> None:
    """Copy these files out of a store into a folder, under their stored names."""
    check_file_names([file.name for file in files])
    for file in files:
        _write_file(folder, file.name, store.file_blocks(file.name))


def _write_file(folder: Path, name: str, blocks: Iterable[Buffer]) -> None:
    check_file_name(name)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with open(folder / name, "wb") as stream:
        stream.writelines(blocks)


def _choose_engine(model: Model, label: str | None) -> Engine:
    """Return the engine for a program of this format, or raise the reason why there is none."""
    for engine in ENGINES:
        if engine.format == label:
            return engine
    _refuse_chip(model, registry.by_name(label).chip)
    described = f"of format {label!r}" if label else "of an unknown format"
    raise UnsupportedFileError(f"its program is {described}, and names no chip; {_WHAT_RUNS}")


def _refuse_chip(model: Model, chip_of_format: str | None = None) -> None:
    """Raise if the model, or else its format, names a chip that it is compiled for."""
    words = filter(None, (model.info.get("target_vendor"), model.info.get("target")))
    advice = "give the model it was compiled from"
    if chip := " ".join(map(str, words)) or model.info.get("execution_provider"):
        raise UnsupportedFileError(f"it is compiled for {chip}, which is not here; {advice}")
    if chip_of_format:
        raise UnsupportedFileError(
            f"its format is for {chip_of_format}, which is not here; {advice}"
        )


def path_in_place(store: Store, files: Sequence[StoredFile]) -> str | None:
    """Return the path of a vendor's file, if every engine can open it without a copy."""
    if store.source.path is None or store.source.path not in store.non_container_paths():
        return None
    path = os.path.abspath(store.source.path)
    data = [Path(path).parent / file.name for file in files[1:]]
    # Some engines cannot open a path that is not ASCII, or refuse a link to a data file.
    is_plain = path.isascii() and all(file.is_file() and not file.is_symlink() for file in data)
    return path if is_plain else None


def _read_program(path: str, stored: Model) -> Model:
    """Return the program's own description of the model that a container describes as `stored`.

    The container may say less than the program, or list the tensors in another order.
    """
    try:
        with open_store(path) as program:
            if missing := [file.name for file in program.files().values() if file.size is None]:
                raise UnsupportedFileError(f"its program needs {missing[0]!r}; pack that with it")
            return program.model(entry_for(stored, program))
    except ModelError as error:
        error.file = None  # It names our temporary copy. The caller will name the user's file.
        raise


def _merge(stated: Model, program_model: Model) -> Model:
    """Return the stated model, with the program's own entry and its tensors in their order.

    If it has no preprocessing, it gets that of the program's metadata, which release 1.0 did not
    store.
    """
    from_metadata = program_model.preprocess if PREPROCESS_FROM in program_model.info else {}
    return replace(
        stated,
        info={**program_model.info, **stated.info, "entry": program_model.entry},
        entry=program_model.entry,
        inputs=_fill_shapes(program_model.inputs, stated.inputs),
        outputs=_fill_shapes(program_model.outputs, stated.outputs),
        quant_info=stated.quant_info,  # This may hold a scale that only a spec states.
        preprocess=stated.preprocess or from_metadata,
    )


def _fill_shapes(tensors: Tensors, stated: Tensors) -> Tensors:
    """Return a program's tensors. One that has no shape takes its shape and dtype from `stated`."""
    by_name = {tensor.name: tensor for tensor in stated}
    return Tensors(
        replace(tensor, dtype=tensor.dtype or other.dtype, shape=other.shape)
        if tensor.shape is None and (other := by_name.get(tensor.name))
        else tensor
        for tensor in tensors
    )
