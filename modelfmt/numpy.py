"""`load_file` and `save_file` for numpy arrays, with the arguments of `safetensors.numpy`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from modelfmt.buffers.elements import Array
from modelfmt.errors import unknown_name
from modelfmt.loading.arrays import load_arrays
from modelfmt.loading.detection import open_store
from modelfmt.model.model import Model
from modelfmt.packing.writer import Writer
from modelfmt.wire.locations import Location, PathLike

__all__ = ["load_file", "save_file"]

_BACKENDS = ("mmap", "pread")


def load_file(
    filename: Location, *, backend: Literal["mmap", "pread"] = "mmap"
) -> dict[str, Array]:
    """Load the weights of a file's default model, as `Weights.load` does.

    Args:
        filename: The path, URL or bytes of a container, or of any other format with plain weights.
        backend: `mmap` maps the file copy-on-write. `pread` copies it into memory, which is slower,
            but leaves the arrays safe from whatever later happens to the file.

    Returns:
        Writable arrays by name. Writing to one changes neither the file nor another array.

    Raises:
        DamagedFileError: The file is truncated or altered.
        UnsupportedFileError: Its format is unknown, or numpy has no type for one of its weights.
        OSError: The path or URL is missing or unreadable.
    """
    if backend not in _BACKENDS:
        raise unknown_name("backend", backend, _BACKENDS)
    with open_store(filename, may_map=backend == "mmap") as store:
        return load_arrays(store, store.names[0])


def save_file(
    tensor_dict: Mapping[str, Array],
    filename: PathLike,
    metadata: Mapping[str, Any] | None = None,
    *,
    compress: bool = False,
    sync: bool = False,
) -> None:
    """Write arrays as a container of one model. The file appears whole or not at all.

    Args:
        tensor_dict: The arrays by name. They need not be contiguous. Equal ones are stored once.
        filename: Where to write. A file that is there is replaced.
        metadata: JSON values, which `open(filename).model.info["metadata"]` gives back.
        compress: Compress each array by itself.
        sync: Wait for the disk, which safetensors does not do.

    Raises:
        SpecError: An array does not hold numbers, or the metadata is not JSON.
        OSError: The file cannot be written.
    """
    model = Model(info={"metadata": metadata})
    with Writer(filename, compress=compress, sync=sync) as writer:
        writer.add(model, weights=tensor_dict)
