"""Decode photos, and turn them into the 8-bit pixels of an image input.

`load_photos` accepts a photo in any form. A `Frame` says which of a tensor's dimensions are the
batch, the height, the width and the channels. `batch_pixels` then crops, resizes and pads photos to
fill a frame. Pillow is optional, so it is imported only inside the functions that use it.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from modelfmt import errors
from modelfmt.buffers.elements import Array, check_shape, tensor_error
from modelfmt.errors import DamagedFileError, SpecError, UnsupportedFileError
from modelfmt.model.preprocess import CHANNELS, RESIZES, Preprocess
from modelfmt.model.tensor import INTERLEAVED_AXIS, Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

Photo: TypeAlias = "str | os.PathLike[str] | Image | Array"

MAX_PIXELS = 1 << 28  # of one input, over its whole batch
USUAL_COLORS = {1: "GRAY", 3: "RGB", 4: "RGBA"}  # by the number of channels
_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LAYOUTS = ("NCHW", "NHWC")
_FORMAT_LAYOUTS = {"FMT_NCHW": "NCHW", "FMT_NHWC": "NHWC"} | dict.fromkeys(INTERLEAVED_AXIS, "NCHW")
# Pillow has no error class for a damaged file. Its decoders raise any of these.
_DECODER_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error)


def load_photos(image: Photo | Sequence[Photo]) -> list[Image]:
    """Return one photo or a batch of them, turned upright, each in mode L, RGB or RGBA."""
    require_pillow()
    if isinstance(image, list | tuple) or (isinstance(image, np.ndarray) and image.ndim == 4):
        return [_load(photo) for photo in image]
    return [_load(image)]


def require_pillow() -> None:
    """Raise, with the advice to install it, if Pillow is missing."""
    try:
        import PIL.Image  # noqa: F401
    except ImportError as error:
        raise errors.missing_extra("image", "preparing a photo") from error


def is_photo(path: Path) -> bool:
    """Judge by the extension first, so that a damaged photo is refused rather than left out."""
    require_pillow()
    from PIL import Image

    suffix = path.suffix.lower()
    has_decoder = Image.registered_extensions().get(suffix) in Image.OPEN
    # Pillow also claims the extensions of some data that is no photo, and that it cannot decode.
    if has_decoder and suffix not in (".h5", ".hdf", ".mpg", ".mpeg"):
        return not path.is_dir()
    if path.is_file():
        with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path):
            return True
    return False


def _load(photo: object) -> Image:
    from PIL.Image import Image

    if isinstance(photo, np.ndarray):
        return _from_array(photo)
    if isinstance(photo, Image):
        with errors.in_file(os.fsdecode(getattr(photo, "filename", "")) or None):
            return _decode(photo)
    if isinstance(photo, str | os.PathLike):
        # The file is opened here, so that a missing one raises OSError and is not called damaged.
        with open(photo, "rb") as file, errors.in_file(os.fsdecode(photo)):
            return _decode(file)
    raise TypeError(f"expected a path, a PIL image or an array, found {type(photo).__name__}")


def _decode(photo: Image | BinaryIO) -> Image:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        opened = photo if isinstance(photo, Image.Image) else Image.open(photo)
        upright = ImageOps.exif_transpose(opened) or opened
        if upright.mode == "F" or upright.mode.startswith("I") or 0 in upright.size:
            samples = np.asarray(upright)  # Pillow's own conversion would clip them at 255
        elif upright.mode in _PILLOW_MODES.values():
            return upright
        else:
            return upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    except UnidentifiedImageError as error:
        raise UnsupportedFileError("not a photo in a format that Pillow reads") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning, MemoryError) as error:
        raise UnsupportedFileError(f"the photo is too large; reduce it first. {error}") from error
    except _DECODER_ERRORS as error:
        raise DamagedFileError(f"the photo is damaged: {error}") from error
    # Pillow holds the 16-bit samples of some formats in 32 bits.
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
        array = (array.astype(np.uint32) + 128) // 257  # to the nearest of 0 to 255
    elif array.dtype.name == "bool":
        array = np.where(array, 255, 0)
    elif array.dtype.name != "uint8" and not _has_8_bit_values(array):
        # Floats may run to 1 or to 255, or be normalized already, and nothing tells which.
        raise SpecError("", f"expected a photo of uint8 or uint16 pixels, found {array.dtype}")
    photo = Image.fromarray(array.astype(np.uint8, copy=False))
    return photo.convert("RGBA") if photo.mode == "LA" else photo


def _has_8_bit_values(array: Array) -> bool:
    return array.dtype.kind in "iu" and bool(0 <= array.min() <= array.max() <= 255)


class Frame(NamedTuple):
    """A tensor that is seen as a batch of images.

    Attributes:
        tensor: The tensor.
        axes: One of the letters N, H, W and C for each of its dimensions, such as `CHW`.
    """

    tensor: Tensor
    axes: str

    def length(self, axis: str) -> int:
        """Return the length of N, H, W or C: -1 if it is dynamic, and 1 if the tensor lacks it."""
        if axis not in self.axes:
            return 1
        return self.tensor.shape[self.axes.index(axis)] if self.tensor.shape else -1

    def upper_bound(self, axis: str) -> int:
        """Return the most that a dynamic axis may hold, or -1 if there is no such limit."""
        return self.tensor.upper_bound[self.axes.index(axis)] if self.tensor.upper_bound else -1

    def arrange(self, images: Array) -> Array:
        """Return an NHWC array in the tensor's shape."""
        absent = [axis for axis in "NHWC" if axis not in self.axes]
        array = images.transpose(["NHWC".index(axis) for axis in [*self.axes, *absent]])
        array = np.ascontiguousarray(array).reshape(array.shape[: len(self.axes)])
        check_shape(self.tensor, array.shape)
        return array


def frame_of(tensor: Tensor, color: str | None, layout: str | None) -> Frame:
    """Return how a tensor holds images. Raise if it cannot, or if its layout is ambiguous."""
    check_choice(tensor, "color", color, CHANNELS)
    check_choice(tensor, "layout", layout, _LAYOUTS)
    frames = possible_frames(tensor, color, layout)
    shape = "unknown" if tensor.shape is None else list(tensor.shape)
    if not frames:
        description = " ".join(filter(None, (layout, color, "image")))
        raise tensor_error(tensor, f"its shape, {shape}, is not that of any {description}")
    if len(frames) == 1:
        return frames[0]
    if tensor.format in _FORMAT_LAYOUTS:
        return frames[_LAYOUTS.index(_FORMAT_LAYOUTS[tensor.format])]
    remedy = 'state "layout" in its preprocessing'
    raise tensor_error(tensor, f"its shape, {shape}, may be NCHW or NHWC; {remedy}")


def possible_frames(tensor: Tensor, color: str | None, layout: str | None = None) -> list[Frame]:
    """Return the ways in which a tensor's shape can hold images.

    If `color` or `layout` is None, each of the usual ones is tried.
    """
    layouts = [layout] if layout else _LAYOUTS
    if tensor.shape is None:
        return [Frame(tensor, axes) for axes in layouts if color]
    rank = len(tensor.shape)
    # Without a stated color, three dimensions are taken for an image only if one of them is 3.
    usual_channels = tuple(USUAL_COLORS) if rank == 4 else (3,)
    channels = (CHANNELS[color],) if color else usual_channels
    frames = [Frame(tensor, axes[-rank:]) for axes in layouts if rank in (3, 4)]
    if matching := [frame for frame in frames if frame.length("C") in channels]:
        return matching
    if color == "GRAY" and rank in (2, 3):
        return [Frame(tensor, "NHW"[-rank:])]
    return [frame for frame in frames if color and frame.length("C") == -1]


def check_choice(tensor: Tensor, field: str, value: str | None, choices: Collection[str]) -> None:
    """Raise if a field of a tensor's preprocessing has a value that this release does not know."""
    if value is not None and value not in choices:
        expected = ", ".join(choices)
        raise tensor_error(tensor, f"expected its {field} to be one of {expected}, found {value!r}")


def batch_pixels(
    frame: Frame, step: Preprocess, color: str, photos: Sequence[Image], *, multiple: int = 1
) -> Array:
    """Return the photos as a uint8 NHWC batch of the frame's size. One photo fills any batch.

    A height or a width that is left to the photo is rounded down to a multiple of `multiple`.
    """
    tensor, batch = frame.tensor, frame.length("N")
    check_choice(tensor, "resize", step.resize, RESIZES)
    for field in ("mean", "scale", "pad_value"):
        if (count := len(getattr(step, field) or [0])) not in (1, CHANNELS[color]):
            problem = f"its {field} has {count} values, which does not suit {color}"
            raise tensor_error(tensor, problem)
    if not photos or (batch >= 0 and len(photos) not in (1, batch)):
        expected = f"one photo or {batch}" if batch > 1 else "one photo"
        raise tensor_error(tensor, f"expected {expected}, found {len(photos)}")
    batch = len(photos) if batch < 0 else batch
    photos = [cropped(photo, step) for photo in photos]
    height, width = _input_size(frame, step, photos[0], multiple)
    if not 0 < batch * height * width <= MAX_PIXELS:
        found = f"{batch} x {height} x {width}"
        raise tensor_error(tensor, f"expected 1 to {MAX_PIXELS} pixels, found {found}")
    images = np.stack([fitted(photo, step, color, (height, width)) for photo in photos])
    return images if len(images) == batch else images.repeat(batch, axis=0)


def _input_size(frame: Frame, step: Preprocess, photo: Image, multiple: int) -> list[int]:
    """Return the height and the width that a photo is resized to.

    Each comes from the tensor, or else from the preprocessing. If neither states it, it is chosen
    to keep the photo's proportions, within the tensor's upper bound.
    """
    photo_size = {"H": photo.height, "W": photo.width}
    size = dict(zip("HW", step.size or (-1, -1), strict=True))
    size |= {axis: frame.length(axis) for axis in "HW" if frame.length(axis) >= 0}
    free = [axis for axis in "HW" if size[axis] < 0]
    zooms = [size[axis] / photo_size[axis] for axis in "HW" if axis not in free] or [1.0]
    zooms += [bound / photo_size[axis] for axis in free if (bound := frame.upper_bound(axis)) >= 0]
    for axis in free:
        size[axis] = max(round(photo_size[axis] * min(zooms)) // multiple, 1) * multiple
    return [size["H"], size["W"]]


def cropped(photo: Image, step: Preprocess) -> Image:
    """Return the central part of a photo that the preprocessing's `crop` keeps."""
    if step.crop is None:
        return photo
    return _center_crop(photo, photo.height * step.crop[0], photo.width * step.crop[1])


def fitted(photo: Image, step: Preprocess, color: str, size: tuple[int, int]) -> Array:
    """Resize and pad a photo to `size`. Return it as uint8 HWC, with the channels of `color`."""
    from PIL.Image import Resampling

    height, width = rows, columns = size  # the photo fills `rows` and `columns`; the rest is padded
    channels = CHANNELS[color]
    zooms = (height / photo.height, width / photo.width)
    if step.resize == "center_crop":
        photo = _center_crop(photo, height / max(zooms), width / max(zooms))
    elif step.resize not in (None, "stretch"):
        zoom = zooms[0] if step.resize == "fit_height" else min(zooms)
        rows = max(round(photo.height * zoom), 1)
        columns = min(max(round(photo.width * zoom), 1), width)
    resized = photo.convert(_PILLOW_MODES[channels]).resize((columns, rows), Resampling.BILINEAR)
    picture = np.asarray(resized).reshape(rows, columns, channels)
    if color.startswith("BGR"):
        picture = picture[..., [2, 1, 0, 3][:channels]]
    if (rows, columns) == size:
        return picture
    canvas = np.empty((height, width, channels), np.uint8)
    canvas[...] = np.rint(step.pad_value or 0).clip(0, 255)
    is_centered = step.resize == "letterbox"
    top, left = ((height - rows) // 2, (width - columns) // 2) if is_centered else (0, 0)
    canvas[top : top + rows, left : left + columns] = picture
    return canvas


def _center_crop(photo: Image, height: float, width: float) -> Image:
    rows, columns = max(round(height), 1), max(round(width), 1)
    top, left = (photo.height - rows) // 2, (photo.width - columns) // 2
    return photo.crop((left, top, left + columns, top + rows))
