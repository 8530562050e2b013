"""Which of a tensor's dimensions are an image's, and the pixels that fill them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modelfmt.buffers.checks import check_shape, refusal
from modelfmt.buffers.elements import Array
from modelfmt.buffers.photos import cropped, fitted
from modelfmt.errors import warn
from modelfmt.model.preprocess import CHANNELS, RESIZES, Preprocess
from modelfmt.model.tensor import INTERLEAVED_AXIS, Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 28  # of one input, over its whole batch
_LAYOUTS = ("NCHW", "NHWC")
_FORMAT_LAYOUTS = {"FMT_NCHW": "NCHW", "FMT_NHWC": "NHWC"} | dict.fromkeys(INTERLEAVED_AXIS, "NCHW")
_USUAL_COLORS = {1: "GRAY", 3: "RGB", 4: "RGBA"}


class Frame(NamedTuple):
    """A tensor seen as a batch of images."""

    tensor: Tensor
    axes: str
    """A letter of NHWC for each of its dimensions."""

    def length(self, axis: str) -> int:
        """Of one of N, H, W and C: -1 where it is dynamic, and 1 where the tensor lacks it."""
        if axis not in self.axes:
            return 1
        return self.tensor.shape[self.axes.index(axis)] if self.tensor.shape else -1

    def bound(self, axis: str) -> int:
        return self.tensor.upper_bound[self.axes.index(axis)] if self.tensor.upper_bound else -1

    def arranged(self, images: Array) -> Array:
        """An NHWC array in the tensor's own shape."""
        absent = [axis for axis in "NHWC" if axis not in self.axes]
        array = images.transpose(["NHWC".index(axis) for axis in [*self.axes, *absent]])
        array = np.ascontiguousarray(array).reshape(array.shape[: len(self.axes)])
        check_shape(self.tensor, array.shape)
        return array


def possible_frames(tensor: Tensor, color: str | None, layout: str | None = None) -> list[Frame]:
    """The ways in which the tensor's shape can be an image's."""
    layouts = [layout] if layout else _LAYOUTS
    if tensor.shape is None:
        return [Frame(tensor, axes) for axes in layouts if color]
    rank = len(tensor.shape)
    counts = (CHANNELS[color],) if color else tuple(_USUAL_COLORS) if rank == 4 else (3,)
    frames = [Frame(tensor, axes[4 - rank :]) for axes in layouts if rank in (3, 4)]
    if fitting := [frame for frame in frames if frame.length("C") in counts]:
        return fitting
    if color == "GRAY" and rank in (2, 3):
        return [Frame(tensor, "NHW"[3 - rank :])]
    return [frame for frame in frames if color and frame.length("C") == -1]


def frame_of(tensor: Tensor, color: str | None, layout: str | None) -> Frame:
    check_known(tensor, "color", color, tuple(CHANNELS))
    check_known(tensor, "layout", layout, _LAYOUTS)
    frames = possible_frames(tensor, color, layout)
    shape = "unknown" if tensor.shape is None else list(tensor.shape)
    if not frames:
        kind = " ".join(filter(None, (layout, color, "image")))
        raise refusal(tensor, f"its shape, {shape}, is not that of any {kind}")
    if len(frames) == 1:
        return frames[0]
    if tensor.format in _FORMAT_LAYOUTS:
        return frames[_LAYOUTS.index(_FORMAT_LAYOUTS[tensor.format])]
    remedy = 'state "layout" in its preprocessing'
    raise refusal(tensor, f"its shape, {shape}, may be NCHW or NHWC; {remedy}")


def check_known(tensor: Tensor, field: str, value: str | None, known: Sequence[str]) -> None:
    if value is not None and value not in known:
        expected = ", ".join(known)
        raise refusal(tensor, f"expected its {field} to be one of {expected}, found {value!r}")


def assumed(tensor: Tensor, field: str, usual: str) -> str:
    warn(f"the preprocessing of {tensor.name!r} does not state its {field}; taking {usual}")
    return usual


def color_of(frame: Frame, step: Preprocess) -> str:
    usual = _USUAL_COLORS.get(frame.length("C"), "RGB")
    return step.color or (usual if usual == "GRAY" else assumed(frame.tensor, "color", usual))


def pixels(
    frame: Frame, step: Preprocess, color: str, photos: Sequence[Image], *, multiple: int = 1
) -> Array:
    """The batch as uint8 NHWC. A size that is left to the photo is cut to a `multiple`."""
    tensor, batch = frame.tensor, frame.length("N")
    check_known(tensor, "resize", step.resize, RESIZES)
    for field in ("mean", "scale", "pad_value"):
        if (count := len(getattr(step, field) or [0])) not in (1, CHANNELS[color]):
            raise refusal(tensor, f"its {field} has {count} values, which does not suit {color}")
    if not photos or (batch >= 0 and len(photos) not in (1, batch)):
        expected = f"one photo or {batch}" if batch > 1 else "one photo"
        raise refusal(tensor, f"expected {expected}, found {len(photos)}")
    batch = len(photos) if batch < 0 else batch
    photos = [cropped(photo, step) for photo in photos]
    height, width = _size(frame, step, photos[0], multiple)
    if not 0 < batch * height * width <= MAX_PIXELS:
        found = f"{batch} x {height} x {width}"
        raise refusal(tensor, f"expected 1 to {MAX_PIXELS} pixels, found {found}")
    images = np.stack([fitted(photo, step, color, (height, width)) for photo in photos])
    return images if len(images) == batch else images.repeat(batch, axis=0)


def _size(frame: Frame, step: Preprocess, photo: Image, multiple: int) -> tuple[int, int]:
    """The tensor's height and width, else the stated ones, else the photo's, in proportion."""
    stated = step.size or (-1, -1)
    fixed = [n if (n := frame.length(axis)) >= 0 else stated[i] for i, axis in enumerate("HW")]
    own, bounds = (photo.height, photo.width), [frame.bound(axis) for axis in "HW"]
    zooms = [n / length for n, length in zip(fixed, own, strict=True) if n >= 0] or [1.0]
    zooms += [bounds[i] / own[i] for i in range(2) if fixed[i] < 0 <= bounds[i]]
    height, width = (
        n if n >= 0 else max(round(length * min(zooms)) // multiple, 1) * multiple
        for n, length in zip(fixed, own, strict=True)
    )
    return height, width
