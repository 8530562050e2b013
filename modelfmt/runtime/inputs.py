"""The arrays that a model is fed: read from the user's files, or made up in order to time it.

On the command line, an input is given as `FILE` or `NAME=FILE`. The file is a photo, or a `.npy` of
real values. Either way it is converted to what the engine takes, and quantized if the input is.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from modelfmt import errors
from modelfmt.buffers.elements import Array, check_shape, integer_range, numpy_dtype
from modelfmt.buffers.photos import is_photo, load_photos, possible_frames
from modelfmt.buffers.preparation import example_spec, likely_color, photo_inputs
from modelfmt.buffers.quantization import is_quantized
from modelfmt.errors import SpecError, UnsupportedFileError, UsageError, in_file, warn
from modelfmt.limits import MAX_RANK
from modelfmt.model import dtypes
from modelfmt.model.model import Model
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.tensor import Tensor, Tensors
from modelfmt.runtime.arrays import ARRAY_SUFFIXES, convert_array, is_array_file, read_npy
from modelfmt.wording import join_names

Shape = tuple[int, ...]

MAX_SAMPLE_ELEMENTS = 1 << 28  # This limits all the made-up inputs of a model together.
_DEFAULT_IMAGE_SIZE = (224, 224)
_DIMENSIONS = re.compile(r"\[?\s*(\d{1,10}(?:\s*[,x]\s*\d{1,10})*)?\s*\]?", re.I | re.A)


class Feed(NamedTuple):
    """The array for one input, as the engine takes it, and the file that it was read from."""

    name: str
    file: str
    array: Array


def read_overrides(
    model: Model, optional: Sequence[Tensor], arguments: Sequence[str]
) -> tuple[list[Feed], list[str]]:
    """Read the arguments that name an `optional` input. Return their feeds and the others."""
    tensors = Tensors([*model.inputs, *optional])
    feeds: dict[str, Feed] = {}
    remaining = []
    for argument in arguments:
        name, file = _parse_argument(tensors, argument)
        if name is not None and tensors[name] in optional:
            _add_feeds(feeds, file, _read_file(model, tensors[name], file))
        else:
            remaining.append(argument)
    return list(feeds.values()), remaining


def read_inputs(model: Model, arguments: Sequence[str]) -> list[Feed]:
    """Return a feed for each input, in order. Files without a name fill the inputs left over."""
    feeds: dict[str, Feed] = {}
    parsed = (_parse_argument(model.inputs, argument) for argument in arguments)
    for name, file in sorted(parsed, key=lambda pair: pair[0] is None):  # Named files go first.
        name = name or next((t.name for t in model.inputs if t.name not in feeds), None)
        if name is None:
            raise UsageError(f"{file} is one file too many: {_describe_inputs(model)}")
        _add_feeds(feeds, file, _read_file(model, model.inputs[name], file))
    if missing := [tensor.name for tensor in model.inputs if tensor.name not in feeds]:
        raise UsageError(f"no file is given for input {missing[0]!r}: {_describe_inputs(model)}")
    return [feeds[tensor.name] for tensor in model.inputs]


def _add_feeds(feeds: dict[str, Feed], file: str, arrays: Mapping[str, Array]) -> None:
    """Add the arrays that a file gave, but never in place of another file's."""
    for name, array in arrays.items():
        if name in feeds:
            raise UsageError(f"input {name!r} is given twice")
        feeds[name] = Feed(name, file, array)


def _parse_argument(inputs: Tensors, argument: str) -> tuple[str | None, str]:
    """Split `NAME=FILE`, or return None and the file. Each '=' is tried, as a name may hold one."""
    known = {key for tensor in inputs for key in (tensor.name, tensor.alias)}
    for equals in re.finditer("=", argument):
        if (name := argument[: equals.start()]) in known:
            return inputs[name].name, argument[equals.end() :]
    name, _, file = argument.partition("=")
    if os.path.isfile(file) and not os.path.exists(argument):
        raise errors.unknown_name("input", name, (t.alias or t.name for t in inputs))
    return None, argument


def _describe_inputs(model: Model) -> str:
    inputs = ", ".join(map(describe_tensor, model.inputs))
    return f"model {model.name!r} takes {inputs or 'no input'}"


def describe_tensor(tensor: Tensor) -> str:
    """Return a tensor's name for a message, with its shape if that is known."""
    return repr(tensor.name) + ("" if tensor.shape is None else f" {list(tensor.shape)}")


def _read_file(model: Model, tensor: Tensor, file: str) -> dict[str, Array]:
    """Return arrays by their inputs' names. A photo may fill several, such as the planes of YUV."""
    with open(file, "rb") as stream, in_file(file):
        head = stream.read(len(npy.MAGIC_PREFIX))
        if head == npy.MAGIC_PREFIX:
            return {tensor.name: convert_array(tensor, read_npy(stream), file)}
        if head.startswith(b"PK") or file.lower().endswith(ARRAY_SUFFIXES):
            raise UnsupportedFileError("not a .npy file; save one array with numpy.save")
    photos = load_photos(file)
    for target in photo_inputs(model):
        if tensor in target.tensors:
            return target.arrays(photos)
    raise takes_no_photo(tensor, file)


def takes_no_photo(tensor: Tensor, file: str) -> SpecError:
    """Return the error for a photo that is given to an input without preprocessing."""
    if likely_color(tensor) is None:
        problem = f"input {tensor.name!r} does not have an image's shape"
        return SpecError("", f"{problem}; give a .npy, not {file}")
    return SpecError(
        "",
        f"the preprocessing of input {tensor.name!r} is unknown, so {file} cannot be prepared. "
        "Give a .npy, or the values that the model was trained with, as in "
        f"--spec '{example_spec(tensor)}'",
    )


def find_input_files(arguments: Sequence[str]) -> list[str]:
    """Return the files that are named, and the photos and arrays in and below the folders."""
    files = []
    for argument in arguments:
        if os.path.isdir(argument):
            files += _inputs_in_folder(Path(argument))
        elif "=" in argument and not os.path.exists(argument):
            advice = "save the arrays of all inputs in one .npz, under their names"
            raise UsageError(f"{argument} is no file; instead of NAME=FILE, {advice}")
        else:
            os.stat(argument)  # A missing file is reported before any work is done.
            files.append(argument)
    return files


def _inputs_in_folder(folder: Path) -> list[str]:
    files, others = [], []
    for path in _walk(folder, frozenset()):
        if is_array_file(path) or is_photo(path):
            files.append(str(path))
        else:
            others.append(path.relative_to(folder))
    if not files:
        problem = f"holds no photo or array, only {join_names(others)}" if others else "is empty"
        raise UnsupportedFileError(f"the folder {problem}", file=str(folder))
    if others:
        warn(f"{folder}: left out what is no photo or array: {join_names(others)}")
    return files


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield the files that are not hidden, by name. Links are followed, but not in a circle."""
    if (real := folder.resolve()) in ancestors:
        return
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if path.is_dir():
            yield from _walk(path, ancestors | {real})
        else:
            yield path


def parse_shape(argument: str, default_name: str = "") -> tuple[str, Shape]:
    """Return the name and the shape in an argument like `NAME=1,3,224,224`.

    `NAME=` may be left out only if there is a `default_name`.
    """
    name, equals, dimensions = argument.rpartition("=")
    if not equals:
        name = default_name
    match = _DIMENSIONS.fullmatch(dimensions)
    shape = tuple(map(int, re.findall(r"\d+", dimensions))) if match else ()
    if not name or not match or 0 in shape or len(shape) > MAX_RANK:
        raise UsageError(f"{argument!r} is not a shape; write --shape NAME=1,3,224,224")
    return name, shape


def input_shapes(model: Model, given: Mapping[str, Shape]) -> tuple[dict[str, Shape], list[str]]:
    """Return each input's shape, and the names of the inputs whose shape we had to guess."""
    shapes, guessed = {}, []
    for tensor in model.inputs:
        shape = given.get(tensor.name, given.get(tensor.alias or tensor.name))
        if shape is None:
            shape = _default_shape(tensor, model.preprocess.get(tensor.name, Preprocess()))
            if shape != tensor.shape:
                guessed.append(tensor.name)
        try:
            check_shape(tensor, shape)
        except SpecError as error:
            raise UsageError(f"--shape does not fit {error.cause}") from error
        shapes[tensor.name] = shape
    if (count := sum(map(math.prod, shapes.values()))) > MAX_SAMPLE_ELEMENTS:
        raise UnsupportedFileError(f"its inputs have {count} elements, over {MAX_SAMPLE_ELEMENTS}")
    return shapes, guessed


def _default_shape(tensor: Tensor, preprocess: Preprocess) -> Shape:
    """Fill the dynamic dimensions: an image gets its stated or a usual size, and the rest get 1."""
    if tensor.shape is None:
        raise UsageError(f"input {tensor.name!r} states no shape; give --shape {tensor.name}=...")
    rank = len(tensor.shape)
    frames = possible_frames(tensor, preprocess.color, preprocess.layout) if rank == 4 else []
    sides = dict(zip("HW", preprocess.size or _DEFAULT_IMAGE_SIZE, strict=True))
    defaults = [sides.get(axis, 1) for axis in frames[0].axes] if frames else [1] * rank
    lengths = zip(tensor.shape, defaults, strict=True)
    return tuple(length if length >= 0 else default for length, default in lengths)


def sample_inputs(model: Model, shapes: Mapping[str, Shape]) -> list[Array]:
    """Return made-up values for each input. They are the same on every call."""
    random = np.random.default_rng(0)
    return [_sample(tensor, shapes[tensor.name], random) for tensor in model.inputs]


def _sample(tensor: Tensor, shape: Shape, random: np.random.Generator) -> Array:
    if tensor.dtype == "STRING":
        return np.full(shape, "text")
    dtype = numpy_dtype(tensor.dtype)
    if dtypes.is_float(tensor.dtype):
        return np.asarray(random.random(shape, np.float32)).astype(dtype, copy=False)
    if dtypes.is_integer(tensor.dtype) and (is_quantized(tensor) or dtype.itemsize == 1):
        low, high = integer_range(tensor.dtype or "")
        return np.asarray(random.integers(low, high, shape, endpoint=True)).astype(dtype)
    return np.ones(shape, dtype)  # A one is valid as an index, as a length and in a mask.
