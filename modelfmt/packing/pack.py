"""`modelfmt.pack`: a container from files that already exist."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelfmt.container.writer import ContainerWriter
from modelfmt.errors import SpecError, UsageError, in_file, unknown_name, warn
from modelfmt.loading.revision import Reviser
from modelfmt.loading.store import Progress, Store
from modelfmt.model.names import check_file_names
from modelfmt.model.values import result_to_json
from modelfmt.packing.copying import copy_payload, find_attachments
from modelfmt.packing.editing import apply_settings
from modelfmt.packing.parts import OpenPart, Part, name_models, open_parts, separate_clashing_files
from modelfmt.packing.safeguards import require_replaceable
from modelfmt.report.spec import SpecLike
from modelfmt.wire.atomic import atomic_write, locked
from modelfmt.wire.locations import Location, PathLike, first_same_file
from modelfmt.wording import join_names


@dataclass(frozen=True, kw_only=True)
class Packed:
    """The result of `pack`.

    Attributes:
        file: The path of the container.
        size: Its length in bytes.
        models: The names of its models. The first is the default.
        files: The names of the files that it holds.
    """

    file: str
    size: int
    models: Sequence[str]
    files: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        """Return what `modelfmt pack --json` prints."""
        return result_to_json(self)


def pack(
    inputs: Location | Part | Iterable[Location | Part],
    output: PathLike,
    *,
    spec: SpecLike | None = None,
    attach: PathLike | Iterable[PathLike] = (),
    set: Mapping[str, Any] | None = None,
    model: str | None = None,
    share: bool = False,
    compress: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> Packed:
    """Write the models of some files into one container, as `modelfmt pack` does.

    The container appears whole or not at all, and the same inputs give the same bytes.

    Args:
        inputs: One input or several. Each is a path, a URL, bytes or a `Part`.
        output: The path of the container.
        spec: A spec for the only input, or one that stands alone if `inputs` is empty. With several
            inputs, give each spec in a `Part`.
        attach: Files or folders to add, which belong to no model.
        set: Values for keys of a model's `info`, or for `device`.
        model: The model that `set` changes. The default model is changed if it is None.
        share: Cut programs at their weights, so that equal weights are stored once.
        compress: Compress the payload. This implies `share`.
        sync: Wait for the disk. Without that, a power cut soon after may lose the file.
        progress: Called with the bytes done so far and the bytes in all.

    Returns:
        The container's size, and the names of its models and files.

    Raises:
        DamagedFileError: An input is truncated, or differs from a digest that it states.
        UnsupportedFileError: An input's format is unknown, and it has no spec.
        SpecError: A spec breaks a rule, or contradicts its file.
        ValueError: Names clash, or `output` is an input or a model that is not a container.
        OSError: A file cannot be read or written.
    """
    return pack_parts(
        _as_parts(inputs, spec),
        output,
        attach=attach,
        settings=set,
        model=model,
        share=share,
        compress=compress,
        sync=sync,
        progress=progress,
    )


def pack_parts(
    parts: Sequence[Part],
    output: PathLike,
    *,
    revise: Reviser | None = None,
    attach: PathLike | Iterable[PathLike] = (),
    settings: Mapping[str, Any] | None = None,
    model: str | None = None,
    share: bool = False,
    compress: bool = False,
    sync: bool = True,
    progress: Progress | None = None,
) -> Packed:
    """Do the work of `pack`, and store each file's models as `revise` describes them."""
    if not parts:
        raise UsageError("nothing to pack; give a file or a spec")
    attachments = find_attachments(attach, output)
    with ExitStack() as lock:
        if first_same_file([output], (part.file for part in parts)):
            lock.enter_context(locked(output))  # packing it onto itself must not race with `edit`
        # The inputs close before the rename, which Windows refuses over a file that is open.
        with atomic_write(output, sync=sync) as file, ExitStack() as cleanup:
            opened = open_parts(parts, attachments, cleanup, revise)
            _protect_inputs(parts, opened, attachments.values(), output)
            require_replaceable(output)
            opened = _without_data_files(parts, opened)
            _warn_of_files_left_out(opened, attachments.values(), output)
            name_models(opened)
            _apply_settings(opened, settings or {}, model)
            separate_clashing_files(opened, attachments)
            file_names = _checked_file_names(opened, attachments)

            container = ContainerWriter(file, compress=compress)
            cut_all = share or compress
            copy_payload(opened, attachments, container, cut_all=cut_all, progress=progress)
            if len(opened) == 1:
                container.overview = opened[0].overview
            elif any(part.overview for part in opened):
                warn("sections that described one input as a whole are left out of the joint file")
            with in_file(os.fspath(output)):
                size = container.finish()
    model_names = tuple(found.model.name for part in opened for found in part.models)
    return Packed(file=os.fspath(output), size=size, models=model_names, files=file_names)


def _as_parts(inputs: Any, spec: SpecLike | None) -> list[Part]:
    is_one = isinstance(inputs, str | os.PathLike | bytes | bytearray | memoryview | Part)
    parts = [p if isinstance(p, Part) else Part(file=p) for p in ([inputs] if is_one else inputs)]
    if spec is None:
        return parts
    if len(parts) > 1 or (parts and parts[0].spec is not None):
        raise UsageError("with several inputs or specs, give each as Part(file=..., spec=...)")
    return [replace(parts[0] if parts else Part(), spec=spec)]


def _protect_inputs(
    parts: Sequence[Part], opened: Sequence[OpenPart], attached: Iterable[Path], output: PathLike
) -> None:
    """Only a container may be packed onto itself, since any other input would be lost."""
    paths: list[object] = [*attached, *(part.spec for part in parts)]
    paths += (path for part in opened if part.store for path in part.store.non_container_paths())
    if first_same_file([output], paths):
        raise UsageError(f"{os.fspath(output)} is one of the inputs; choose another output")


def _without_data_files(parts: Sequence[Part], opened: Sequence[OpenPart]) -> list[OpenPart]:
    """Leave out an input that is another's data file, unless it was given a name or a spec."""
    stores = [each.store for each in opened if each.store and each.store.source.path]
    data = [p for store in stores for p in store.non_container_paths() if p != store.source.path]

    def is_data(part: Part, store: Store | None) -> bool:
        is_bare = part.name is None and part.spec is None and store and len(store.files()) == 1
        return bool(is_bare and first_same_file(data, [part.file]))

    return [each for part, each in zip(parts, opened, strict=True) if not is_data(part, each.store)]


def _warn_of_files_left_out(
    parts: Sequence[OpenPart], attached: Iterable[Path], output: PathLike
) -> None:
    """Name what a model's folder holds beside the model, but not the output or an attachment."""
    paths = [Path(os.path.abspath(path)) for path in attached]
    expected = {Path(os.path.abspath(output)), *paths, *(path.parent for path in paths)}
    for part in parts:
        folder = part.store.name if part.store else ""
        names = [n for n in part.left_out if Path(os.path.abspath(folder), n) not in expected]
        if names:
            warn(f"{folder}: left out {join_names(names)}; --attach adds a file or a folder")


def _apply_settings(parts: Sequence[OpenPart], values: Mapping[str, Any], name: str | None) -> None:
    """Apply `--set` to the model of this name, or else to the first."""
    places = {
        found.model.name: (part.models, index)
        for part in parts
        for index, found in enumerate(part.models)
    }
    if name is not None and name not in places:
        raise unknown_name("model", name, places)
    models, index = places.pop(next(iter(places)) if name is None else name)
    model = apply_settings(models[index].model, values)
    if model.name in places:
        raise UsageError(f"two models would be named {model.name!r}")
    models[index] = models[index]._replace(model=model)


def _checked_file_names(parts: Sequence[OpenPart], attached: Iterable[str]) -> tuple[str, ...]:
    """Return the names that the container will hold, checked before any byte is copied."""
    packed = [part.packed_name(file.name) for part in parts for file in part.files]
    names = tuple(dict.fromkeys([*packed, *attached]))
    try:
        check_file_names(names)
    except SpecError as error:
        raise UsageError(f"{error.cause}; rename it") from error
    return names
