"""Inputs to time a model on: their shapes, where it leaves them open, and their values."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from modelfmt.buffers.elements import Array, check_shape, integer_range, numpy_dtype
from modelfmt.buffers.photos import possible_frames
from modelfmt.buffers.quantization import is_quantized
from modelfmt.errors import SpecError, UnsupportedFileError, UsageError
from modelfmt.limits import MAX_RANK
from modelfmt.model import dtypes
from modelfmt.model.model import Model
from modelfmt.model.preprocess import Preprocess
from modelfmt.model.tensor import Tensor

Shape = tuple[int, ...]

MAX_ELEMENTS = 1 << 28  # of all inputs together
_USUAL_IMAGE_SIDE = 224
_DIMENSIONS = re.compile(r"\[?\s*(\d{1,10}(?:\s*[,x]\s*\d{1,10})*)?\s*\]?", re.I | re.A)


def parse_shape(word: str) -> tuple[str, Shape]:
    """From `NAME=1,3,224,224`."""
    name, _, dimensions = word.rpartition("=")
    match = _DIMENSIONS.fullmatch(dimensions)
    shape = tuple(map(int, re.findall(r"\d+", dimensions))) if match else ()
    if not name or not match or 0 in shape or len(shape) > MAX_RANK:
        raise UsageError(f"{word!r} is not a shape; write --shape NAME=1,3,224,224")
    return name, shape


def input_shapes(model: Model, given: Mapping[str, Shape]) -> tuple[dict[str, Shape], list[str]]:
    """Each input's shape, and the names of those for which we had to choose one."""
    shapes, chosen = {}, []
    for tensor in model.inputs:
        shape = given.get(tensor.name, given.get(tensor.alias or tensor.name))
        if shape is None:
            shape = _usual_shape(tensor, model.preprocess.get(tensor.name, Preprocess()))
            if shape != tensor.shape:
                chosen.append(tensor.name)
        try:
            check_shape(tensor, shape)
        except SpecError as error:
            raise UsageError(f"--shape does not fit {error.cause}") from error
        shapes[tensor.name] = shape
    if (count := sum(map(math.prod, shapes.values()))) > MAX_ELEMENTS:
        raise UnsupportedFileError(f"its inputs have {count} elements, over {MAX_ELEMENTS}")
    return shapes, chosen


def sample_inputs(model: Model, shapes: Mapping[str, Shape]) -> list[Array]:
    """The same values in every run."""
    random = np.random.default_rng(0)
    return [_sample(tensor, shapes[tensor.name], random) for tensor in model.inputs]


def format_shape(name: str, shape: Sequence[int]) -> str:
    return f"{name}={','.join(map(str, shape))}"


def _usual_shape(tensor: Tensor, step: Preprocess) -> Shape:
    """An image gets its stated or a usual size; a batch, and any other dimension, is one."""
    if tensor.shape is None:
        raise UsageError(f"input {tensor.name!r} states no shape; give --shape {tensor.name}=...")
    frames = possible_frames(tensor, step.color, step.layout) if len(tensor.shape) == 4 else []
    axes = frames[0].axes if frames else " " * len(tensor.shape)
    sides = dict(zip("HW", step.size or (_USUAL_IMAGE_SIDE,) * 2, strict=True))
    return tuple(
        length if length >= 0 else sides.get(axis, 1)
        for length, axis in zip(tensor.shape, axes, strict=True)
    )


def _sample(tensor: Tensor, shape: Shape, random: np.random.Generator) -> Array:
    if tensor.dtype == "STRING":
        return np.full(shape, "text")
    dtype = numpy_dtype(tensor.dtype)
    if dtypes.is_float(tensor.dtype):
        return np.asarray(random.random(shape, np.float32)).astype(dtype, copy=False)
    if dtypes.is_integer(tensor.dtype) and (is_quantized(tensor) or dtype.itemsize == 1):
        low, high = integer_range(tensor.dtype or "")
        return np.asarray(random.integers(low, high, shape, endpoint=True)).astype(dtype)
    return np.ones(shape, dtype)  # valid as an index, a length and a mask
