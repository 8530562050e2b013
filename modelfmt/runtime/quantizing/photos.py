"""The photos of a calibration: which they are, and each of them at the model's size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from modelfmt.buffers.elements import Array
from modelfmt.buffers.photos import Frame, cropped, fitted, load_photos, require_pillow
from modelfmt.buffers.preparation import real_input
from modelfmt.errors import UnsupportedFileError, in_file, warn
from modelfmt.model.preprocess import Preprocess
from modelfmt.wording import join_names, pluralize

_ONE_IN = 5
_UNSWAPPED = {"BGR": "RGB", "BGRA": "RGBA"}


class Split(NamedTuple):
    calibration: Sequence[Path]
    held_out: Sequence[Path]


class Samples(NamedTuple):
    """Photos that are cropped and resized already, so that every reader sees the same pixels."""

    frame: Frame
    """The input, with the height and width of the photos."""
    preprocess: Preprocess
    """What is left to do."""
    files: Sequence[Path]

    def arrays(self) -> Iterator[Array]:
        return (real_input(self.frame.tensor, self.preprocess, file) for file in self.files)


def find_photos(folder: Path) -> list[Path]:
    """By name. A file counts as a photo by its extension, or else by its content."""
    require_pillow()
    from PIL import Image

    Image.init()
    # Pillow also claims extensions of data that is no photo, and that it cannot decode.
    extensions = {e for e, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    extensions -= {".h5", ".hdf", ".mpg", ".mpeg"}
    entries = sorted((p for p in folder.iterdir() if p.name[0] != "."), key=lambda p: p.name)
    is_photo = {
        p: not p.is_dir() and (p.suffix.lower() in extensions or _opens(p)) for p in entries
    }
    photos = [path for path in entries if is_photo[path]]
    others = [path.name for path in entries if not is_photo[path]]
    with in_file(str(folder)):
        if not entries:
            raise UnsupportedFileError(
                "the image folder is empty; put the calibration photos in it"
            )
        if not photos:
            raise UnsupportedFileError(
                f"the image folder holds no photo, only {join_names(others)}"
            )
        if len(photos) == 1:
            raise UnsupportedFileError(
                "the image folder holds one photo; at least two are needed, as one is kept out "
                "to measure the error"
            )
    if others:
        warn(f"{folder}: left out what is no photo: {join_names(others)}")
    return photos


def split(photos: Sequence[Path], limit: int | None) -> Split:
    """Every fifth is held out, or the last of fewer. `limit` counts those that calibrate."""
    held_out = list(photos[_ONE_IN - 1 :: _ONE_IN] or photos[-1:])
    kept_out = set(held_out)
    calibration = [photo for photo in photos if photo not in kept_out]
    if limit is None:
        return Split(calibration, held_out)
    if limit > len(calibration):
        warn(
            f"used_image_num is {limit}, but the folder has {pluralize(len(calibration), 'photo')} "
            f"beside the {len(held_out)} held out"
        )
    return Split(calibration[:limit], held_out[: math.ceil(limit / (_ONE_IN - 1))])


def write_fitted(photo: Path, frame: Frame, step: Preprocess, target: Path) -> Path:
    """A PNG, since MNN reads fewer formats than we do, ignores EXIF and resizes in its own way."""
    from PIL import Image

    (image,) = load_photos(photo)
    color = _UNSWAPPED.get(str(step.color), str(step.color))
    pixels = fitted(cropped(image, step), step, color, (frame.length("H"), frame.length("W")))
    Image.fromarray(pixels[..., 0] if color == "GRAY" else pixels).save(target, compress_level=1)
    return target


def fitted_samples(frame: Frame, step: Preprocess, files: Sequence[Path]) -> Samples:
    return Samples(frame, replace(step, crop=None), files)


def _opens(path: Path) -> bool:
    from PIL import Image

    if not path.is_file():
        return False
    try:
        with Image.open(path):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
