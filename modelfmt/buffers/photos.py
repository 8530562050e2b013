"""A photo, however it is given, as 8-bit pixels of the size that an input takes."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

import numpy as np

from modelfmt.buffers.elements import Array
from modelfmt.errors import (
    DamagedFileError,
    SpecError,
    UnsupportedFileError,
    in_file,
    missing_extra,
)
from modelfmt.model.preprocess import CHANNELS, Preprocess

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
