"""Samples for a model, read from `.npy` and `.npz` files.

A sample is what one run takes: an array for each input. An `.npz` names its arrays after the
inputs, and a `.npy` suits a model of one input. A folder with a `.npy` named after each input reads
like an `.npz`. A file holds one sample, or stacks many along its first axis. That axis is either an
extra one in front of the input's own, or the input's batch dimension.

We avoid `numpy.load`. It either allocates whatever size a header claims, or maps the file, and
touching a mapping of a truncated file kills the process. Here one sample is in memory at a time.
"""

from __future__ import annotations

import io
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from modelfmt import buffers
from modelfmt.buffers.elements import Array, check_shape, dtype_name
from modelfmt.buffers.quantization import is_quantized
from modelfmt.errors import DamagedFileError, SpecError, UnsupportedFileError, in_file, warn
from modelfmt.model.tensor import Tensor
from modelfmt.wording import format_size, join_names

Shape = tuple[int, ...]

ARRAY_SUFFIXES = (".npy", ".npz")
MAX_SAMPLES = 1 << 20  # This limits the samples in one file.
MAX_SAMPLE_BYTES = 1 << 31
_HEAD_BYTES = 1 << 14  # numpy refuses a header of more than 10,000 bytes.
_ZIP_MAGIC = b"PK"
_ZIP_IS_ENCRYPTED = 0x1


class Sample(NamedTuple):
    """The arrays for one run of a model.

    Attributes:
        name: Its name in reports. That is its file, and its index if the file holds several.
        file: The path that it was read from.
        arrays: An array for each input, in the inputs' order, with the type that the file gave it.
    """

    name: str
    file: str
    arrays: Sequence[Array]

    def converted(self, inputs: Sequence[Tensor]) -> list[Array]:
        """Return the arrays as an engine takes them for these inputs."""
        with in_file(self.file):
            pairs = zip(inputs, self.arrays, strict=True)
            return [convert_array(tensor, array, self.file) for tensor, array in pairs]


class ArrayFile:
    """The samples in a `.npy`, in an `.npz`, or in a folder that has a `.npy` for each input.

    Their shapes are checked at once, and their values are read on demand.

    Raises:
        SpecError: The arrays do not suit the inputs.
        DamagedFileError: The file is truncated or damaged.
        UnsupportedFileError: It is another kind of file, holds pickles, or exceeds a limit.
    """

    def __init__(self, path: str | os.PathLike[str], inputs: Sequence[Tensor]) -> None:
        self.path, self._inputs = os.fspath(path), inputs
        with _open_arrays(self.path, inputs) as stored:
            self._keys = _match_names(list(stored), inputs)
            shapes = [stored[key].shape for key in self._keys]
            self._count, self._shapes = _split(inputs, shapes)
        if unused := [key for key in stored if key not in self._keys]:
            warn(f"{self.path}: left out what is no input of the model: {join_names(unused)}")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sample]:
        with _open_arrays(self.path, self._inputs) as stored:
            pairs = zip(self._keys, self._shapes, strict=True)
            columns = [stored[key].parts(self._count, shape) for key, shape in pairs]
            for index, arrays in enumerate(zip(*columns, strict=True)):
                name = self.path if self._count == 1 else f"{self.path}[{index}]"
                yield Sample(name, self.path, arrays)


def is_array_file(path: str | os.PathLike[str]) -> bool:
    """Return whether a file has the extension of arrays, or begins as a `.npy` does.

    The extension is enough, so that a damaged file is later refused rather than left out.
    """
    if not os.path.isfile(path):
        return False
    if os.fspath(path).lower().endswith(ARRAY_SUFFIXES):
        return True
    with suppress(OSError), open(path, "rb") as stream:
        return stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
    return False


def find_array_files(folder: Path) -> list[Path]:
    """Return the `.npy` and `.npz` files in a folder, in the order of their names."""
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    return [path for path in paths if is_array_file(path)]


def has_file_per_input(folder: Path, inputs: Sequence[Tensor]) -> bool:
    """Return whether a model has several inputs, and a folder has a `.npy` named after each."""
    if len(inputs) < 2 or not folder.is_dir():
        return False
    return {f"{tensor.name}.npy" for tensor in inputs} <= set(os.listdir(folder))


def read_npy(stream: IO[bytes]) -> Array:
    """Return the whole array in an open `.npy` file."""
    stored = _read_header(stream, stream.seek(0, os.SEEK_END))
    return stored.read(stored.shape)


def convert_array(tensor: Tensor, array: Array, file: str) -> Array:
    """Return an array as the engine takes it. A batch dimension of one may have been left out."""
    array = array.reshape(_completed_shape(tensor, array.shape))
    check_shape(tensor, array.shape)
    if tensor.dtype == "STRING" and array.dtype.kind in "SU":
        return array
    if is_quantized(tensor) and dtype_name(array.dtype) == tensor.dtype:
        warn(
            f"{file} is {tensor.dtype}, as input {tensor.name!r} is, so it is taken as quantized "
            "already; save real values as floats"
        )
        return array.astype(array.dtype.newbyteorder("="), order="C")
    return np.asarray(buffers.quantize(tensor, array), order="C")


def shapes_fit(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether two shapes are equal, where a dynamic dimension equals any length."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in pairs)


def _match_names(keys: Sequence[str], inputs: Sequence[Tensor]) -> list[str]:
    """Return the key of each input's array. The only array of a file may have any name."""
    names = join_names([repr(tensor.name) for tensor in inputs])
    if not inputs:
        raise SpecError("", "the model takes no input")
    if len(keys) == len(inputs) == 1:
        return list(keys)
    if keys == [""]:
        problem = f"a .npy holds one array, and the model takes {names}"
        raise SpecError("", f"{problem}; save them under those names with numpy.savez")
    matched = []
    for tensor in inputs:
        key = tensor.name if tensor.name in keys else tensor.alias
        if key is None or key not in keys:
            found = join_names([repr(key) for key in keys]) if keys else "none"
            raise SpecError("", f"expected an array named {tensor.name!r}, found {found}")
        matched.append(key)
    return matched


def _split(inputs: Sequence[Tensor], shapes: Sequence[Shape]) -> tuple[int, list[Shape]]:
    """Return how many samples arrays of these shapes hold, and the shapes of one sample."""
    pairs = list(zip(inputs, shapes, strict=True))
    counts, sample_shapes = zip(*(_split_one(*pair) for pair in pairs), strict=True)
    if len(set(counts)) > 1:
        # If every array fits its input as it is, the first axes are not a batch.
        if all(t.shape is None or shapes_fit(t.shape, shape) for t, shape in pairs):
            return 1, list(shapes)
        found = [f"{count} of {t.name!r}" for t, count in zip(inputs, counts, strict=True)]
        raise SpecError("", f"expected as many samples of each input, found {join_names(found)}")
    if not 1 <= counts[0] <= MAX_SAMPLES:
        raise UnsupportedFileError(f"expected 1 to {MAX_SAMPLES} samples, found {counts[0]}")
    return counts[0], list(sample_shapes)


def _split_one(tensor: Tensor, shape: Shape) -> tuple[int, Shape]:
    """Return how many samples of one input an array holds, and the shape of each."""
    stated = tensor.shape
    if stated is not None and len(shape) == len(stated) + 1 and shapes_fit(stated, shape[1:]):
        return shape[0], shape[1:]
    # The one dynamic axis of a vector is more likely a length than a batch.
    if stated and len(shape) == len(stated) and (len(stated) > 1 or stated[0] == 1):
        batch = max(stated[0], 1)
        if shape[0] % batch == 0 and shapes_fit(stated, (batch, *shape[1:])):
            return shape[0] // batch, (batch, *shape[1:])
    shape = _completed_shape(tensor, shape)
    check_shape(tensor, shape)
    return 1, shape


def _completed_shape(tensor: Tensor, shape: Shape) -> Shape:
    """Add a batch of one if it was left out, and drop the axes that a scalar does not have."""
    if tensor.shape == () and math.prod(shape) == 1:
        return ()
    return (1, *shape) if tensor.shape and shapes_fit(tensor.shape, (1, *shape)) else shape


class _StoredArray(NamedTuple):
    """An array's header, and a stream that is positioned at its values."""

    stream: IO[bytes]
    shape: Shape
    dtype: np.dtype[Any]
    is_fortran: bool

    def parts(self, count: int, shape: Shape) -> Iterator[Array]:
        """Yield the array in `count` parts of this shape."""
        if self.is_fortran:  # Its first axis varies fastest, so no part can be read alone.
            return (part.reshape(shape) for part in self.read(self.shape).reshape(count, -1))
        return (self.read(shape) for _ in range(count))

    def read(self, shape: Shape) -> Array:
        """Read the next values, as an array of this shape."""
        size = math.prod(shape) * self.dtype.itemsize
        if size > MAX_SAMPLE_BYTES:
            sizes = f"{format_size(size)}, over the limit of {format_size(MAX_SAMPLE_BYTES)}"
            raise UnsupportedFileError(f"an array of shape {list(shape)} takes {sizes}")
        with _reporting_damage():
            data = bytearray(self.stream.read(size))
            return np.ndarray(shape, self.dtype, data, order="F" if self.is_fortran else "C")


@contextmanager
def _open_arrays(path: str, inputs: Sequence[Tensor]) -> Iterator[Mapping[str, _StoredArray]]:
    """Open the arrays of a file or a folder, by name. A lone `.npy` has an empty name."""
    with in_file(path), ExitStack() as cleanup:
        if os.path.isdir(path):
            yield _open_folder(path, inputs, cleanup)
            return
        stream = cleanup.enter_context(open(path, "rb"))
        magic = stream.read(len(npy.MAGIC_PREFIX))
        if magic == npy.MAGIC_PREFIX:
            yield {"": _read_header(stream, stream.seek(0, os.SEEK_END))}
        elif magic.startswith(_ZIP_MAGIC):
            yield _open_members(stream, cleanup)
        else:
            raise UnsupportedFileError("not a .npy or .npz file; save arrays with numpy.savez")


def _open_folder(
    folder: str, inputs: Sequence[Tensor], cleanup: ExitStack
) -> dict[str, _StoredArray]:
    arrays = {}
    for tensor in inputs:
        path = os.path.join(folder, f"{tensor.name}.npy")
        stream = cleanup.enter_context(open(path, "rb"))  # noqa: SIM115
        with in_file(path):
            arrays[tensor.name] = _read_header(stream, stream.seek(0, os.SEEK_END))
    return arrays


def _open_members(stream: IO[bytes], cleanup: ExitStack) -> dict[str, _StoredArray]:
    arrays = {}
    with _reporting_damage():
        archive = cleanup.enter_context(zipfile.ZipFile(stream))
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            # numpy writes only these two, and zipfile inflates the others without a bound.
            is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if not is_plain or member.flag_bits & _ZIP_IS_ENCRYPTED:
                problem = f"{member.filename} is encrypted, or not compressed as numpy does it"
                raise UnsupportedFileError(problem)
            values = cleanup.enter_context(archive.open(member))
            arrays[member.filename.removesuffix(".npy")] = _read_header(values, member.file_size)
    return arrays


def _read_header(stream: IO[bytes], file_size: int) -> _StoredArray:
    """Read the header of a `.npy`, and check that the file is long enough for what it claims."""
    with _reporting_damage():
        stream.seek(0)
        header = io.BytesIO(stream.read(_HEAD_BYTES))
        # Version 3 differs from version 2 only in how it encodes the names of a record's fields.
        version = npy.read_magic(header)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"its format has the unknown version {version}")
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(header)
        if dtype.hasobject:
            raise UnsupportedFileError("it holds pickled objects; save plain numbers")
        if not dtype.itemsize or any(length < 0 for length in shape):
            raise ValueError(f"no array has the shape {list(shape)} and the type {dtype}")
        size = math.prod(shape) * dtype.itemsize
        if (found := file_size - stream.seek(header.tell())) < size:
            raise ValueError(f"found {found} bytes of values, expected {size}")
    return _StoredArray(stream, shape, dtype, is_fortran)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    """Turn what numpy and zipfile raise on a bad file into our own error."""
    from_numpy = (ValueError, TypeError, OverflowError, SyntaxError, TokenError)
    from_zipfile = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError)
    try:
        yield
    except (*from_numpy, *from_zipfile) as error:
        raise DamagedFileError(f"the array is truncated or damaged: {error}") from error
