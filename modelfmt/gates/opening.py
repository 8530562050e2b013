"""What every gate does with its files before it judges them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from modelfmt.errors import DamagedFileError, UsageError, describe_error, in_file
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import Progress, Store, Verification
from modelfmt.model.model import Model
from modelfmt.wire.locations import Location, display_name, is_url

_OF_THE_WHOLE_BUILD = ("target", "version", "build_option", "device_num")


def locations(files: Location | Iterable[Location]) -> list[Location]:
    if isinstance(files, str | os.PathLike | bytes | bytearray | memoryview):
        return [files]
    if not (several := list(files)):
        raise UsageError("expected at least one file")
    return several


@contextmanager
def open_verified(location: Location, progress: Progress | None) -> Iterator[Store]:
    """A damaged file raises. Of a remote one, only what is fetched anyway is checked."""
    with open_store(location) as store:
        if store.source.path or not is_url(location):
            with in_file(store.name):
                for problem in store.verify(progress).problems:
                    raise DamagedFileError(problem)
        yield store


def models_of(store: Store) -> list[Model]:
    """Every model. What a file says of its build as a whole holds for those that do not say."""
    models = [store.model(name) for name in store.names]
    whole = store.overview.model.info if store.overview else {}
    inherited = {key: whole[key] for key in _OF_THE_WHOLE_BUILD if key in whole}
    return [replace(m, info={**inherited, **m.info}) for m in models] if inherited else models


def chips(target: object) -> set[str]:
    """A target names one chip, or several between commas, in any letter case."""
    names = target if isinstance(target, list) else str(target).split(",")
    return {str(name).strip().casefold() for name in names}


def verify(file: Location, *, progress: Progress | None = None) -> Verification:
    """Check every byte of a container, or a vendor's file's structure and stated digests.

    Damage is listed in the result. A file that cannot be judged at all raises, as for `open`.
    """
    try:
        store = open_store(file)
    except DamagedFileError as error:
        name = display_name(file)
        problem = describe_error(error, known_file=name)
        return Verification(file=name, format=None, problems=(problem,))
    with store:
        return store.verify(progress)
