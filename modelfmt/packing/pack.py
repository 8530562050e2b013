"""`modelfmt.pack`: a container from files that already exist."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelfmt.container.writer import ContainerWriter
from modelfmt.errors import SpecError, UsageError, naming, unknown_name, warn
from modelfmt.loading.container_store import ContainerStore
from modelfmt.loading.meter import Meter, Progress
from modelfmt.model.names import check_file_names
from modelfmt.packing.attachments import PathLike, add_attachment, find_attachments
from modelfmt.packing.copying import bytes_to_copy, copy_part, plan_cuts
from modelfmt.packing.destination import require_replaceable
from modelfmt.packing.parts import OpenPart, Part, open_part, settle_names
from modelfmt.packing.placement import cut_copies_alike, separate_clashing_files
from modelfmt.packing.settings import apply_settings
from modelfmt.report.spec import SpecLike
from modelfmt.wire.atomic import atomic_write
from modelfmt.wire.locks import locked
from modelfmt.wire.source import Location, first_among


@dataclass(frozen=True, kw_only=True)
class Packed:
    file: str
    size: int
    models: Sequence[str]
    files: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "models": list(self.models), "files": list(self.files)}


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
    """Write the models of `inputs` into one container, as `modelfmt pack` does.

    `spec` is for the only input, or stands alone; with several, give each as a `Part`. `set`
    changes the info or device of the default model, or of `model`. `progress` is called with the
    bytes done so far and the bytes in all.
    """
    parts = _parts(inputs, spec)
    attachments = find_attachments(attach, output)
    with ExitStack() as lock:
        if first_among([output], (part.file for part in parts)):
            lock.enter_context(locked(output))
        # The inputs close before the rename, which Windows refuses over a file that is open.
        with atomic_write(output, sync=sync) as file, ExitStack() as cleanup:
            opened = [open_part(part, cleanup) for part in parts]
            _protect_inputs(parts, opened, attachments.values(), output)
            require_replaceable(output)
            settle_names(opened)
            _apply(opened, set or {}, model)
            separate_clashing_files(opened, attachments)
            names = _file_names(opened, attachments)
            attached_bytes = sum(path.stat().st_size for path in attachments.values())
            meter = Meter(bytes_to_copy(opened) + attached_bytes, progress)
            container = ContainerWriter(file, compress=compress)
            cuts = plan_cuts(opened, everywhere=share or compress)
            cut_copies_alike(cuts, opened, attachments)
            for part in opened:
                copy_part(part, cuts, container, meter)
            for name, path in attachments.items():
                add_attachment(name, path, cuts.get(name, ()), container, meter)
            container.overview = opened[0].overview if len(opened) == 1 else None
            if len(opened) > 1 and any(part.overview for part in opened):
                warn("sections that described one input as a whole are left out of the joint file")
            with naming(os.fspath(output)):
                size = container.finish()
    models = [model.name for part in opened for _, model in part.models]
    return Packed(file=os.fspath(output), size=size, models=tuple(models), files=names)


def _parts(inputs: Any, spec: SpecLike | None) -> list[Part]:
    is_one = isinstance(inputs, str | os.PathLike | bytes | bytearray | memoryview | Part)
    parts = [p if isinstance(p, Part) else Part(file=p) for p in ([inputs] if is_one else inputs)]
    if spec is None:
        if not parts:
            raise UsageError("nothing to pack; give a file or a spec")
        return parts
    if len(parts) > 1 or (parts and parts[0].spec is not None):
        raise UsageError("with several inputs or specs, give each as Part(file=..., spec=...)")
    return [replace(parts[0] if parts else Part(), spec=spec)]


def _protect_inputs(
    parts: Sequence[Part], opened: Sequence[OpenPart], attached: Iterable[Path], output: PathLike
) -> None:
    """Only a container may be packed onto itself: anything else would change its format."""
    paths: list[object] = [*attached, *(part.spec for part in parts)]
    for store in (part.store for part in opened):
        if store and not isinstance(store, ContainerStore):
            paths += store.local_paths()
    if first_among([output], paths):
        raise UsageError(f"{os.fspath(output)} is one of the inputs; choose another output")


def _apply(opened: Sequence[OpenPart], values: Mapping[str, Any], name: str | None) -> None:
    places = {m.name: (part, at) for part in opened for at, (_, m) in enumerate(part.models)}
    if name is not None and name not in places:
        raise unknown_name("model", name, places)
    part, at = places.pop(next(iter(places)) if name is None else name)
    origin, model = part.models[at]
    part.models[at] = (origin, model := apply_settings(model, values))
    if model.name in places:
        raise UsageError(f"two models would be named {model.name!r}")


def _file_names(opened: Sequence[OpenPart], attached: Iterable[str]) -> tuple[str, ...]:
    """The names that the container will hold, checked before any byte is copied."""
    packed = [part.packed_name(file.name) for part in opened for file in part.files]
    names = tuple(dict.fromkeys([*packed, *attached]))
    try:
        check_file_names(names)
    except SpecError as error:
        raise UsageError(f"{error.cause}; rename it") from None
    return names
