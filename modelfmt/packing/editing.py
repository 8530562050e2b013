"""`modelfmt.edit`: a change to a container's metadata, without a copy of its payload."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

from modelfmt.container.editor import Changes, revise
from modelfmt.container.header import MAGIC
from modelfmt.container.quantization import outline_of
from modelfmt.container.reader import Container
from modelfmt.errors import (
    ModelError,
    UnknownFormatError,
    UnsupportedFileError,
    UsageError,
    in_file,
    unknown_name,
    warn,
)
from modelfmt.loading.container_store import ContainerStore
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import CONTAINER
from modelfmt.model.computation import Computation
from modelfmt.model.model import Model, changed, with_info
from modelfmt.packing.safeguards import warn_of_mistakes
from modelfmt.report.spec import Spec, SpecLike
from modelfmt.wire.locations import PathLike, descriptor_of, display_name, is_url
from modelfmt.wire.source import FileSource

_LISTED_MODELS = 8  # If a spec names an unknown model, the error lists so many of the file's.
_TENSOR_KEYS = ("input", "output", "quant_info")  # These sections depend on inner quantization.


def edit(
    file: PathLike,
    *,
    set: Mapping[str, Any] | None = None,
    unset: Iterable[str] = (),
    spec: SpecLike | None = None,
    model: str | None = None,
) -> None:
    """Change a container's metadata in place, as `modelfmt edit` does. No payload is copied.

    An edit that is killed leaves the old content or the new, and editors wait for each other.
    An edit drops any signatures, with a warning.

    Args:
        file: The path of the container.
        set: Values for keys of the model's `info`, or for `device`. None removes a key.
        unset: Keys to remove.
        spec: A spec to merge, before `set` and `unset` are applied.
        model: The model to change. The default model is changed if it is None.

    Raises:
        DamagedFileError: The container is truncated or altered.
        UnsupportedFileError: The file is not a container, or is newer than this release.
        SpecError: The spec breaks a rule, or contradicts the file.
        ValueError: A name or a value is wrong, or `file` is a URL or a stream.
        OSError: The file cannot be read or written.
    """
    loaded = None if spec is None else Spec.load(spec)

    def change(container: Container) -> Changes:
        store = ContainerStore(container)
        target = store.choose(model)
        changes = Changes({}) if loaded is None else _apply_spec(store, loaded, model)
        outline = changes.outlines.get(target) or store.outline(target)
        outlines = {**changes.outlines, target: apply_settings(outline, set or {}, unset)}
        names = Counter(outlines[name].name if name in outlines else name for name in store.names)
        if len(names) < len(store.names):
            raise UsageError(f"two models would be named {names.most_common(1)[0][0]!r}")
        return changes._replace(outlines=outlines)

    _revise(file, change)


def _apply_spec(store: ContainerStore, spec: Spec, target: str | None) -> Changes:
    """Merge a spec. Only the models that it may change are decoded, and only as far as needed."""
    document = spec.document
    entries = document.get("models") or {}
    named = {store.choose(target), (document.get("info") or {}).get("name"), *entries}
    named.update(document.get("devices") or ())
    sections = (part.get(key) for part in (document, *entries.values()) for key in _TENSOR_KEYS)
    needed_whole = named if any(section is not None for section in sections) else ()
    known = {
        name: store.model(name) if name in needed_whole else store.outline(name)
        for row, name in enumerate(store.names)
        if name in named or row < _LISTED_MODELS
    }
    from_programs = list(filter(store.is_described_by_program, known))
    described = spec.describe(list(known.values()), from_programs, target)
    outlines = {}
    for found in described.models:
        assert found.origin is not None  # A spec cannot add a model to those that exist.
        warn_of_mistakes(found.model, known[found.origin])
        if found.computation.is_known:
            _warn_of_new_operators(found.computation, store.computation(found.origin))
        stored = store.inner_quants(found.origin) if found.origin in needed_whole else None
        outlines[found.origin] = outline_of(found.model, stored) if stored else found.model
    return Changes(outlines, described.overview)


def _warn_of_new_operators(stated: Computation, stored: Computation) -> None:
    if (stated.operators, stated.compute) != (stored.operators, stored.compute):
        warn("an edit leaves operators, compute and layers as they are; pack stores a spec's")


def update_model(
    file: PathLike, change: Callable[[Model], Model], model: str | None = None
) -> None:
    """Replace the default model, or `model`, by what `change` makes of it under the file's lock.

    `change` is given the model's outline, which may lack the quantization of its inner tensors.
    """

    def change_one(container: Container) -> Changes:
        store = ContainerStore(container)
        name = store.choose(model)
        return Changes({name: change(store.outline(name))})

    _revise(file, change_one)


def require_editable(file: PathLike, change: str = "edited") -> None:
    """Raise unless `file` is a container on this machine. `change` is the verb for the error."""
    name = display_name(file)
    if is_url(file):
        raise UsageError(f"{name}: a URL cannot be {change}; download the file first")
    if descriptor_of(file) is not None:
        raise UsageError(f"{name}: a stream cannot be {change}; give the path of a file")
    try:
        with open_store(file) as store:
            format_, spec_flag = store.format, ""
            if format_ == CONTAINER and store.non_container_paths():  # It was decoded from one.
                format_ = "source"
    except UnknownFormatError:
        format_, spec_flag = "vendor's", " --spec JSON"
    if format_ != CONTAINER:
        command = f"modelfmt pack {shlex.quote(name)}{spec_flag} -o model.bin"
        raise UnsupportedFileError(
            f"only a container can be {change}, not a {format_} file; make one with: {command}",
            file=name,
        )


def refuse_other_formats(file: PathLike, change: str = "edited") -> None:
    """Do as `require_editable` does, but do not open a file that starts as a container does.

    The editor opens it anyway, and opening a container of many models twice would be slow.
    """
    if not _starts_as_container(file):
        require_editable(file, change)


def _revise(file: PathLike, change: Callable[[Container], Changes]) -> None:
    refuse_other_formats(file)
    with in_file(os.fspath(file)):
        revise(file, change)


def _starts_as_container(file: PathLike) -> bool:
    if is_url(file) or descriptor_of(file) is not None or not os.path.isfile(file):
        return False
    with closing(FileSource(file)) as source:
        return source.head(len(MAGIC)) == MAGIC


def apply_settings(model: Model, values: Mapping[str, Any], unset: Iterable[str] = ()) -> Model:
    """Return the model with `--set` and `--unset` applied. A value of None unsets its key."""
    unset = [unset] if isinstance(unset, str) else list(unset)
    if not values and not unset:
        return model
    for key in unset:
        if key != "device" and key not in model.info:
            raise unknown_name("info key", key, model.info)
    changes = {**dict.fromkeys(unset), **values}
    if "name" in changes and not changes["name"]:
        raise UsageError("a model needs a name; set another instead")
    device = changes.pop("device", model.device)
    try:
        return changed(with_info(model, {**model.info, **changes}), device=device)
    except ModelError as error:
        raise UsageError(f"cannot set {error.cause}") from error
