"""A photo, however it is given, as 8-bit pixels of the size that an input takes."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from modelfmt.buffers.elements import Array, check_shape, tensor_error
from modelfmt.errors import (
    DamagedFileError,
    SpecError,
    UnsupportedFileError,
    in_file,
    missing_extra,
    warn,
)
from modelfmt.model.preprocess import CHANNELS, RESIZES, Preprocess
from modelfmt.model.tensor import INTERLEAVED_AXIS, Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

Photo: TypeAlias = "str | os.PathLike[str] | Image | Array"

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Pillow's decoders have no error of their own.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error)


def require_pillow() -> None:
    try:
        import PIL.Image  # noqa: F401
    except ImportError as error:
        raise missing_extra("image", "preparing a photo") from error


def load_photos(image: Photo | Sequence[Photo]) -> list[Image]:
    """One photo or a batch of them, upright, each in mode L, RGB or RGBA."""
    require_pillow()
    if isinstance(image, list | tuple) or (isinstance(image, np.ndarray) and image.ndim == 4):
        return [_load(photo) for photo in image]
    return [_load(image)]


def _load(photo: object) -> Image:
    from PIL.Image import Image

    if isinstance(photo, np.ndarray):
        return _from_array(photo)
    if isinstance(photo, Image):
        with in_file(os.fsdecode(getattr(photo, "filename", "")) or None):
            return _decoded(photo)
    if isinstance(photo, str | os.PathLike):
        # Opened here, so that a missing file stays an OSError and is not taken for damage.
        with open(photo, "rb") as file, in_file(os.fsdecode(photo)):
            return _decoded(file)
    raise TypeError(f"expected a path, a PIL image or an array, found {type(photo).__name__}")


def _decoded(photo: Image | BinaryIO) -> Image:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        opened = photo if isinstance(photo, Image.Image) else Image.open(photo)
        upright = ImageOps.exif_transpose(opened) or opened
        if upright.mode == "F" or upright.mode.startswith("I") or 0 in upright.size:
            samples = np.asarray(upright)
        elif upright.mode in _MODES.values():
            return upright
        else:
            return upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    except UnidentifiedImageError as error:
        raise UnsupportedFileError("not a photo in a format that Pillow reads") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning, MemoryError) as error:
        raise UnsupportedFileError(f"the photo is too large; reduce it first. {error}") from error
    except _DAMAGE as error:
        raise DamagedFileError(f"the photo is damaged: {error}") from error
    # Pillow holds some formats' 16-bit samples in 32 bits, and would clip them all at 255.
    if upright.mode == "I" and samples.size and 0 <= samples.min() <= samples.max() <= 0xFFFF:
        samples = samples.astype(np.uint16)
    return _from_array(samples)


def _from_array(array: Array) -> Image:
    from PIL import Image

    if array.ndim not in (2, 3) or array.size == 0 or (array.ndim == 3 and array.shape[2] > 4):
        expected = "[height, width] or [height, width, 1 to 4 channels]"
        raise SpecError("", f"expected a photo of shape {expected}, found {list(array.shape)}")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype.name == "uint16":
        array = (array.astype(np.uint32) + 128) // 257
    elif array.dtype.name == "bool":
        array = np.where(array, 255, 0)
    elif array.dtype.name != "uint8" and not (
        array.dtype.kind in "iu" and 0 <= array.min() <= array.max() <= 255
    ):
        # Floats may run to 1 or to 255, or be normalized already; nothing tells which.
        raise SpecError("", f"expected a photo of uint8 or uint16 pixels, found {array.dtype}")
    photo = Image.fromarray(array.astype(np.uint8, copy=False))
    return photo.convert("RGBA") if photo.mode == "LA" else photo


def cropped(photo: Image, step: Preprocess) -> Image:
    if step.crop is None:
        return photo
    return _centre(photo, photo.height * step.crop[0], photo.width * step.crop[1])


def fitted(photo: Image, step: Preprocess, color: str, size: tuple[int, int]) -> Array:
    """The photo resized and padded to `size`: uint8 [height, width, channels] in order `color`."""
    from PIL.Image import Resampling

    height, width = size
    channels = CHANNELS[color]
    if step.resize == "center_crop":
        zoom = max(height / photo.height, width / photo.width)
        photo = _centre(photo, height / zoom, width / zoom)
    rows, columns = _picture_size(photo, step.resize, height, width)
    resized = photo.convert(_MODES[channels]).resize((columns, rows), Resampling.BILINEAR)
    picture = np.asarray(resized).reshape(rows, columns, channels)
    if color.startswith("BGR"):
        picture = picture[..., [2, 1, 0, 3][:channels]]
    if (rows, columns) == size:
        return picture
    canvas = np.empty((height, width, channels), np.uint8)
    canvas[...] = np.rint(step.pad_value or 0).clip(0, 255)
    centred = step.resize == "letterbox"
    top, left = ((height - rows) // 2, (width - columns) // 2) if centred else (0, 0)
    canvas[top : top + rows, left : left + columns] = picture
    return canvas


def _picture_size(photo: Image, resize: str | None, height: int, width: int) -> tuple[int, int]:
    """The rows and columns that the photo fills; the rest is padding."""
    if resize in (None, "stretch", "center_crop"):
        return height, width
    zoom = height / photo.height
    if resize != "fit_height":
        zoom = min(zoom, width / photo.width)
    return max(round(photo.height * zoom), 1), min(max(round(photo.width * zoom), 1), width)


def _centre(photo: Image, height: float, width: float) -> Image:
    rows, columns = max(round(height), 1), max(round(width), 1)
    top, left = (photo.height - rows) // 2, (photo.width - columns) // 2
    return photo.crop((left, top, left + columns, top + rows))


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
        raise tensor_error(tensor, f"its shape, {shape}, is not that of any {kind}")
    if len(frames) == 1:
        return frames[0]
    if tensor.format in _FORMAT_LAYOUTS:
        return frames[_LAYOUTS.index(_FORMAT_LAYOUTS[tensor.format])]
    remedy = 'state "layout" in its preprocessing'
    raise tensor_error(tensor, f"its shape, {shape}, may be NCHW or NHWC; {remedy}")


def check_known(tensor: Tensor, field: str, value: str | None, known: Sequence[str]) -> None:
    if value is not None and value not in known:
        expected = ", ".join(known)
        raise tensor_error(tensor, f"expected its {field} to be one of {expected}, found {value!r}")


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
            raise tensor_error(
                tensor, f"its {field} has {count} values, which does not suit {color}"
            )
    if not photos or (batch >= 0 and len(photos) not in (1, batch)):
        expected = f"one photo or {batch}" if batch > 1 else "one photo"
        raise tensor_error(tensor, f"expected {expected}, found {len(photos)}")
    batch = len(photos) if batch < 0 else batch
    photos = [cropped(photo, step) for photo in photos]
    height, width = _size(frame, step, photos[0], multiple)
    if not 0 < batch * height * width <= MAX_PIXELS:
        found = f"{batch} x {height} x {width}"
        raise tensor_error(tensor, f"expected 1 to {MAX_PIXELS} pixels, found {found}")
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
