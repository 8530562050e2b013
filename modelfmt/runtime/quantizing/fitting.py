"""Whether a model can be calibrated with a config's photos, and at what size."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from modelfmt.buffers.photos import MAX_PIXELS, Frame, frame_of, possible_frames
from modelfmt.errors import SpecError, UnsupportedFileError, in_file, warn
from modelfmt.model.preprocess import CHANNELS, Preprocess
from modelfmt.model.tensor import Tensor
from modelfmt.runtime.program import Runnable
from modelfmt.runtime.quantizing.config import Config


class Fit(NamedTuple):
    frame: Frame
    """The input, with the height and width at which it is calibrated."""
    preprocess: Preprocess
    """What is used, and recorded."""
    resized: str | None
    """Where the input has another size of its own, words that say so."""


def fit_input(runnable: Runnable, config: Config) -> Fit:
    tensor = _image_input(runnable)
    with in_file(config.file):
        frame = _frame(tensor, config, runnable)
        own = (frame.length("H"), frame.length("W"))
        size = (config.height or own[0], config.width or own[1])
        if min(size) < 0:
            raise SpecError(
                "", f"expected width and height, which input {tensor.name!r} leaves open"
            )
        if max(frame.length("N"), 1) * size[0] * size[1] > MAX_PIXELS:
            raise SpecError("", f"expected at most {MAX_PIXELS} pixels in input {tensor.name!r}")
        resized = None
        if any(fixed not in (-1, asked) for fixed, asked in zip(own, size, strict=True)):
            resized = f"its size, {_sides(size)}, is not the model's, {_sides(own)}"
            if not runnable.engine.resizes_fixed_inputs:
                raise cannot_resize(runnable, resized)
    channels = CHANNELS[str(config.preprocess.color)]
    lengths = {"N": max(frame.length("N"), 1), "H": size[0], "W": size[1], "C": channels}
    shape = [lengths[axis] for axis in frame.axes]
    sized = Tensor(name=tensor.name, dtype=tensor.dtype, shape=shape, format=tensor.format)
    layout = None if len(possible_frames(tensor, config.preprocess.color)) == 1 else _layout(frame)
    return Fit(
        Frame(sized, frame.axes), replace(config.preprocess, size=size, layout=layout), resized
    )


def cannot_resize(runnable: Runnable, resized: str, cause: str | None = None) -> SpecError:
    """`cause` is the engine's own message, where it was tried."""
    problem = f"{resized}, and {runnable.engine.title} cannot resize this model's input"
    return SpecError("", f"{problem}; correct width and height" + (f" ({cause})" if cause else ""))


def warn_of_resize(config: Config, resized: str) -> None:
    warn(
        f"{config.file}: {resized}; the input is resized to calibrate and compare, "
        "and keeps its own size in the result"
    )


def _image_input(runnable: Runnable) -> Tensor:
    inputs = runnable.model.inputs
    with in_file(runnable.file):
        if len(inputs) != 1:
            raise UnsupportedFileError(
                f"it has {len(inputs)} inputs, and photos can calibrate only a model of one"
            )
        if inputs[0].dtype != "FLOAT32":
            raise UnsupportedFileError(
                f"its input is {inputs[0].dtype}, and only a FLOAT32 model can be quantized"
            )
    return inputs[0]


def _frame(tensor: Tensor, config: Config, runnable: Runnable) -> Frame:
    color = config.preprocess.color
    frames = possible_frames(tensor, color)
    if not frames:
        raise SpecError(
            "format",
            f"{color} does not suit input {tensor.name!r} of shape {list(tensor.shape or ())}",
        )
    # The config cannot say which of two layouts is meant, but a container can.
    layout = runnable.model.preprocess.get(tensor.name, Preprocess()).layout
    return frame_of(tensor, color, layout)


def _layout(frame: Frame) -> str:
    return "NHWC" if frame.axes.endswith("C") else "NCHW"


def _sides(size: tuple[int, int]) -> str:
    return "x".join("any" if side < 0 else str(side) for side in reversed(size))
