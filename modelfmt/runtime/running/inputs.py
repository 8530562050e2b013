"""Which file feeds which input, and the arrays that come of them."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from modelfmt import buffers
from modelfmt.buffers.elements import Array, check_shape, dtype_name
from modelfmt.buffers.photos import load_photos
from modelfmt.buffers.preparation import example_spec, likely_color, photo_inputs
from modelfmt.buffers.quantization import is_quantized
from modelfmt.errors import (
    DamagedFileError,
    SpecError,
    UnsupportedFileError,
    UsageError,
    in_file,
    unknown_name,
    warn,
)
from modelfmt.model.model import Model
from modelfmt.model.tensor import Tensor, Tensors


class Feed(NamedTuple):
    name: str
    file: str
    array: Array
    """As the engine takes it: quantized, where the input is."""


def read_overrides(
    model: Model, optional: Sequence[Tensor], words: Sequence[str]
) -> tuple[list[Feed], list[str]]:
    """The feeds of the optional inputs that `words` name, and the remaining words."""
    tensors = Tensors([*model.inputs, *optional])
    feeds: dict[str, Feed] = {}
    remaining = []
    for word in words:
        name, file = _parse(tensors, word)
        if name is None or tensors[name] not in optional:
            remaining.append(word)
        elif name in feeds:
            raise UsageError(f"input {name!r} is given twice")
        else:
            feeds[name] = Feed(name, file, _read(model, tensors[name], file)[name])
    return list(feeds.values()), remaining


def split_runs(model: Model, words: Sequence[str]) -> list[Sequence[str]]:
    """A model of one input runs once for each file; any other runs once on all of them."""
    return [[word] for word in words] if len(model.inputs) == 1 and words else [words]


def read_inputs(model: Model, words: Sequence[str]) -> list[Feed]:
    """One feed for each input, in order. Files without a name fill what those with one leave."""
    feeds: dict[str, Feed] = {}
    parsed = (_parse(model.inputs, word) for word in words)
    for name, file in sorted(parsed, key=lambda pair: pair[0] is None):
        if name in feeds:
            raise UsageError(f"input {name!r} is given twice")
        name = name or next((t.name for t in model.inputs if t.name not in feeds), None)
        if name is None:
            raise UsageError(f"{file} is one file too many: {_takes(model)}")
        arrays = _read(model, model.inputs[name], file)
        feeds |= {key: Feed(key, file, array) for key, array in arrays.items()}
    if missing := [tensor.name for tensor in model.inputs if tensor.name not in feeds]:
        raise UsageError(f"no file is given for input {missing[0]!r}: {_takes(model)}")
    return [feeds[tensor.name] for tensor in model.inputs]


def _parse(inputs: Tensors, word: str) -> tuple[str | None, str]:
    """Names and paths may both hold '=', so each place where it stands is tried."""
    known = {key for tensor in inputs for key in (tensor.name, tensor.alias)}
    for at in (at for at, letter in enumerate(word) if letter == "="):
        if word[:at] in known:
            return inputs[word[:at]].name, word[at + 1 :]
    name, _, file = word.partition("=")
    if os.path.isfile(file) and not os.path.exists(word):
        raise unknown_name("input", name, (tensor.alias or tensor.name for tensor in inputs))
    return None, word


def _takes(model: Model) -> str:
    inputs = [
        f"{tensor.name!r} {'' if tensor.shape is None else list(tensor.shape)}".strip()
        for tensor in model.inputs
    ]
    return f"model {model.name!r} takes {', '.join(inputs) or 'no input'}"


def _read(model: Model, tensor: Tensor, file: str) -> dict[str, Array]:
    with open(file, "rb") as stream, in_file(file):
        head = stream.read(len(np.lib.format.MAGIC_PREFIX))
        if head == np.lib.format.MAGIC_PREFIX:
            return {tensor.name: _from_array(tensor, _load_array(file), file)}
        if head.startswith(b"PK") or file.lower().endswith((".npy", ".npz")):
            raise UnsupportedFileError("not a .npy file; save one array with numpy.save")
    return _from_photo(model, tensor, file)


def _load_array(file: str) -> Array:
    # Mapping checks the stated shape against the file's size, and cannot load a pickle.
    try:
        return np.array(np.load(file, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError, OverflowError, SyntaxError, TokenError) as error:
        if "Python objects" in str(error):
            raise UnsupportedFileError("it holds pickled objects; save plain numbers") from error
        raise DamagedFileError(f"the array is truncated or damaged: {error}") from error


def _from_array(tensor: Tensor, array: Array, file: str) -> Array:
    if tensor.shape and array.ndim == len(tensor.shape) - 1 and tensor.shape[0] in (1, -1):
        with_batch = array[np.newaxis]
        if all(n in (-1, found) for n, found in zip(tensor.shape, with_batch.shape, strict=True)):
            array = with_batch
    elif tensor.shape == () and math.prod(array.shape) == 1:
        array = array.reshape(())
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


def _from_photo(model: Model, tensor: Tensor, file: str) -> dict[str, Array]:
    photos = load_photos(file)
    for target in photo_inputs(model):
        if tensor in target.tensors:
            return target.arrays(photos)
    name = tensor.name
    if likely_color(tensor) is None:
        raise SpecError(
            "", f"input {name!r} does not have an image's shape; give a .npy, not {file}"
        )
    raise SpecError(
        "",
        f"the preprocessing of input {name!r} is unknown, so {file} cannot be prepared. Give a "
        ".npy, or the values that the model was trained with, as in "
        f"--spec '{example_spec(tensor)}'",
    )
