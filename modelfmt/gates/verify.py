"""`modelfmt.verify`, and what the other gates do with their files before they judge them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from modelfmt.container.keys import Keys, trusted_keys
from modelfmt.errors import DamagedFileError, SignatureError, UsageError, describe_error, in_file
from modelfmt.loading.detection import open_store
from modelfmt.loading.revision import INFERRED_FOR, inferred_shapes, list_shapes
from modelfmt.loading.store import CONTAINER, Progress, Store, Verification
from modelfmt.model.model import PARTIAL_OPTIONS, Model
from modelfmt.model.tensor import at_batch_of_one
from modelfmt.wire.locations import Location, display_name, is_url
from modelfmt.wording import join_names

# These keys of `info` describe a whole build, so a model inherits them from its file.
_INHERITED_KEYS = ("target", "version", "build_option", "device_num")


def verify(
    file: Location, *, key: Keys | None = None, progress: Progress | None = None
) -> Verification:
    """Check that a file is what was written.

    Every byte of a container is checked. A vendor's file is checked for its structure, the sizes of
    its data files, and any digests that it states.

    Args:
        file: A path, a URL or the file's bytes. For a folder of several models, use `check`.
        key: A public key, or several, of which one must have signed the file. Each is the path of a
            PEM file, or the PEM itself.
        progress: Called with the bytes checked so far, and the bytes in all.

    Returns:
        What was checked, and what was found. Damage and a missing signature are listed there, and
        are not raised.

    Raises:
        UnsupportedFileError: The file cannot be judged, since this release does not read it.
        SpecError: The file is a JSON report that is not valid.
        ModelError: A key is not a public Ed25519 key.
        OSError: The file cannot be opened or fetched.
    """
    return verify_file(file, trusted_keys(key), progress)


def verify_file(
    file: Location, keys: Collection[bytes] | None, progress: Progress | None
) -> Verification:
    """Do the work of `verify`, with keys that have been read."""
    try:
        store = open_store(file, keys=keys)
    except DamagedFileError as error:
        name = display_name(file)
        problem = describe_error(error, known_file=name)
        checked = "nothing" if isinstance(error, SignatureError) else "structure"
        return Verification(file=name, format=None, checked=checked, problems=(problem,))
    with store:
        return store.verify(progress)


@contextmanager
def open_verified(location: Location, progress: Progress | None) -> Iterator[Store]:
    """Open a file, and raise if it is damaged. A remote file is not fetched just to verify it."""
    with open_store(location) as store:
        if not is_remote(store):
            with in_file(store.name):
                store.require_intact(progress)
        yield store


def flag_that_infers(store: Store, model: Model) -> str | None:
    """Return the flag that could give a model's memory and MACs, if it has not been tried."""
    if not store.program_format(model.name).needs_inference:
        return None
    operators = store.computation(model.name).operators or ()
    is_compiled = "execution_provider" in model.info or any(row.target for row in operators)
    if is_compiled or INFERRED_FOR in model.info:
        return None
    if names := _open_inputs(model):
        return f"--infer --shape {names[0]}=..."
    return "--infer"


def shape_caveat(model: Model) -> str | None:
    """Return a warning if a model takes other shapes than those that its figures are for."""
    shapes = inferred_shapes(model)
    if any(shapes.get(tensor.name, tensor.shape) != tensor.shape for tensor in model.inputs):
        return f"its memory and MACs are for {list_shapes(shapes)}; --shape chooses other shapes"
    if model.mem_usage.basis["inout"] == "estimated" and (names := _open_inputs(model)):
        subject = f"the dynamic dimensions of {join_names(list(map(repr, names)))}"
        return f"its memory counts {subject} as the file stores them, usually as 1"
    return None


def _open_inputs(model: Model) -> list[str]:
    """Return the names of the inputs whose shapes are unknown even at a batch of one."""
    return [
        tensor.name
        for tensor in model.inputs
        if tensor.shape is None or -1 in at_batch_of_one(tensor.shape, tensor.dim_names)
    ]


def lacks_its_graph(store: Store, name: str) -> bool:
    """Return whether a container describes a graph as release 1.0 did, without its operators."""
    if store.format != CONTAINER or store.computation(name).operators is not None:
        return False
    format_ = store.program_format(name)
    has_graph = format_.read_by_release_1_0 and format_.lists_all_weights
    return has_graph and store.is_described_by_program(name)


def is_remote(store: Store) -> bool:
    """Return whether reading a file's bytes would download them."""
    return store.source.path is None and is_url(store.source.name)


def locations(files: Location | Iterable[Location]) -> list[Location]:
    """Return one file, or several, as a list."""
    if isinstance(files, str | os.PathLike | bytes | bytearray | memoryview):
        return [files]
    if not (several := list(files)):
        raise UsageError("expected at least one file")
    return several


def with_build_info(store: Store, model: Model) -> Model:
    """Return a model, with any facts about the build that it lacks taken from its file."""
    file_info = store.overview.model.info if store.overview else {}
    inherited = {key: file_info[key] for key in _INHERITED_KEYS if key in file_info}
    info = {**inherited, **model.info}
    # The options that a spec gives for the whole file are complete, unlike those of a program.
    if PARTIAL_OPTIONS in info and "build_option" in inherited and PARTIAL_OPTIONS not in file_info:
        info["build_option"] = inherited["build_option"]
    return replace(model, info=info) if inherited else model


def chips(target: object) -> set[str]:
    """Return the chips that a target names, in lower case. Several are listed between commas."""
    names = target if isinstance(target, list) else str(target).split(",")
    return {str(name).strip().casefold() for name in names}
