"""`modelfmt.edit`: a change to a container's metadata, without a copy of its payload."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from modelfmt.container.editor import Revision, revise
from modelfmt.container.reader import Container
from modelfmt.errors import UnsupportedFileError, UsageError, naming
from modelfmt.loading.container_store import ContainerStore
from modelfmt.loading.detection import NotAModelError, open_store
from modelfmt.model.model import Model
from modelfmt.packing.mistakes import warn_of_mistakes
from modelfmt.packing.parts import fixed_facts
from modelfmt.packing.settings import apply_settings
from modelfmt.report.spec import Spec, SpecLike
from modelfmt.wire.source import display_name, is_url


def edit(
    file: str | os.PathLike[str],
    *,
    set: Mapping[str, Any] | None = None,
    unset: Iterable[str] = (),
    spec: SpecLike | None = None,
    model: str | None = None,
) -> None:
    """Merge `spec`, then set and unset keys of the default model or `model`, as `modelfmt edit`."""
    loaded = None if spec is None else Spec.load(spec)

    def change(container: Container) -> Revision:
        store = ContainerStore(container)
        target = store.choose(model)
        models = {name: store.model(name) for name in store.names}
        overview = store.overview
        if loaded is not None:
            described = loaded.describe(list(models.values()), fixed_facts(store), model)
            for origin, new in described.models:
                warn_of_mistakes(new, None if origin is None else models[origin])
            models |= {origin: new for origin, new in described.models if origin is not None}
            overview = described.overview or overview
        models[target] = apply_settings(models[target], set or {}, unset)
        if len({new.name for new in models.values()}) < len(models):
            raise UsageError(f"two models would be named {models[target].name!r}")
        return models, overview

    _revise(file, change)


def update_model(
    file: str | os.PathLike[str], change: Callable[[Model], Model], model: str | None = None
) -> None:
    """Replace the default model, or `model`, by what `change` makes of it under the file's lock."""

    def change_one(container: Container) -> Revision:
        store = ContainerStore(container)
        name = store.choose(model)
        return {name: change(store.model(name))}, store.overview

    _revise(file, change_one)


def require_editable(file: str | os.PathLike[str]) -> None:
    """Raise unless `file` is a container on this machine."""
    name = display_name(file)
    if is_url(file):
        raise UsageError(f"{name}: a URL cannot be edited; download the file first")
    try:
        with open_store(file) as store:
            kind, needs = store.format, ""
    except NotAModelError:
        kind, needs = "vendor's", " --spec JSON"
    if kind != ContainerStore.format:
        command = f"modelfmt pack {shlex.quote(name)}{needs} -o model.bin"
        with naming(name):
            raise UnsupportedFileError(
                f"only a container can be edited, not a {kind} file; make one with: {command}"
            )


def _revise(file: str | os.PathLike[str], change: Callable[[Container], Revision]) -> None:
    require_editable(file)
    with naming(os.fspath(file)):
        revise(file, change)
