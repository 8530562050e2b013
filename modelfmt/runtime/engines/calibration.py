"""What a quantizer is given: a config, a method, and photos at the model's size.

The config has the form that MNN's quantizer reads, whichever engine does the work. The parent reads
it and prepares the photos. It then sends a `Method` and `Samples` to the child.
"""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from modelfmt import errors
from modelfmt.buffers.elements import Array
from modelfmt.buffers.photos import Frame, cropped, fitted, load_photos, require_pillow
from modelfmt.buffers.preparation import real_input
from modelfmt.errors import SpecError, UnsupportedFileError, in_file, unknown_name, warn
from modelfmt.loading.store import Meter
from modelfmt.model import values
from modelfmt.model.preprocess import CHANNELS, Preprocess
from modelfmt.report.schemas import conform, validator
from modelfmt.wire.text import read_json
from modelfmt.wording import join_names, pluralize

CONFIG_HELP = "JSON, as MNN's quantizer takes it"
FEATURE_METHOD = "feature_quantize_method"
SKIPPED_OPS = "skip_quant_op_names"

_QUANTIZER_OPTIONS = (
    *(FEATURE_METHOD, "weight_quantize_method", SKIPPED_OPS, "feature_clamp_value"),
    *("weight_clamp_value", "quant_bits", "batch_size", "winogradOpt"),
)
_SCHEMA = "quantize"
_HOLD_OUT_EVERY = 5


class Config(NamedTuple):
    """A quantizer's config.

    Attributes:
        file: The path that it was read from.
        preprocess: How to prepare the photos. It has no size, which depends on the model too.
        height: The height to calibrate at, or None for the model's own.
        width: The width to calibrate at, or None for the model's own.
        folder: The folder of the photos.
        photo_limit: The most photos to calibrate on, or None for all.
        options: What is meant for the quantizer itself, under MNN's keys.
    """

    file: str
    preprocess: Preprocess
    height: int | None
    width: int | None
    folder: Path
    photo_limit: int | None
    options: Mapping[str, Any]


class Method(NamedTuple):
    """How a quantizer finds the ranges of activations. `name` is the engine's own term for it."""

    name: str
    options: Mapping[str, Any]

    def skipped_operators(self, operators: Sequence[str]) -> Sequence[str]:
        """Return the operators to leave in float. Raise if one is unknown, as engines do not."""
        names: Sequence[str] = self.options.get(SKIPPED_OPS, ())
        for name in names:
            if name not in operators:
                raise unknown_name(f"operator for {SKIPPED_OPS}", name, filter(None, operators))
        return names

    def without(self, *keys: str) -> Method:
        return Method(self.name, {k: v for k, v in self.options.items() if k not in keys})


class Samples(NamedTuple):
    """Photos that are cropped and resized already, so that every engine sees the same pixels.

    Attributes:
        frame: The model's input, with the height and width of the photos.
        preprocess: The steps that are left to do.
        files: The photos, as PNG files in one folder.
    """

    frame: Frame
    preprocess: Preprocess
    files: Sequence[Path]

    def arrays(self) -> Iterator[Array]:
        return (real_input(self.frame.tensor, self.preprocess, file) for file in self.files)


def read_config(file: str) -> Config:
    with in_file(file):
        stated = _normalize(read_json(file), file)
        conform(stated, _SCHEMA)
        if "format" not in stated:
            warn(f"{file}: it states no format; taking BGR, as MNN does")
        color = stated.get("format", "BGR")
        crop = (stated.get("center_crop_h", 1.0), stated.get("center_crop_w", 1.0))
        preprocess = Preprocess(
            color=color,
            mean=_per_channel(file, "mean", stated.get("mean", [0.0]), color),
            scale=_per_channel(file, "normal", stated.get("normal", [1.0]), color),
            compiled_in=False,
            resize="stretch",
            crop=None if crop == (1, 1) else crop,
        )
        if 0 in (preprocess.scale or ())[:3]:  # It is fine to zero a fourth channel, the alpha.
            raise SpecError("normal", "expected 1 / std, found 0, which would blank the photos")
        return Config(
            file=file,
            preprocess=preprocess,
            height=stated.get("height"),
            width=stated.get("width"),
            folder=_find_folder(stated["path"], file),
            photo_limit=stated.get("used_sample_num") or stated.get("used_image_num") or None,
            options={key: stated[key] for key in _QUANTIZER_OPTIONS if key in stated},
        )


def _normalize(document: Any, file: str) -> dict[str, Any]:
    """Return the entries that we use, with keys and words spelt as the schema spells them."""
    if not isinstance(document, dict):
        raise SpecError("", "expected an object with format, mean, normal, width, height and path")
    schema: Any = validator(_SCHEMA).schema
    rules = schema["properties"]
    stated: dict[str, Any] = {}
    for written_key, value in document.items():
        key = _match_ignoring_case(written_key, rules)
        if key in stated:
            raise SpecError("", f"expected unique keys, found {key!r} in two spellings")
        if key in rules and value is not None:
            stated[key] = _normalize_value(value, rules[key])
        elif value:
            guess = errors.closest_match(written_key, rules, cutoff=0.75)
            hint = f"; is it {guess!r}?" if guess else ""
            warn(f"{file}: {written_key!r} does not apply, and is ignored{hint}")
    return stated


def _normalize_value(value: Any, rule: Mapping[str, Any]) -> Any:
    """Return a value in the form that its rule asks for, or unchanged for the schema to refuse."""
    if "items" in rule:
        items = value if isinstance(value, list) else [value]
        return [_normalize_value(item, rule["items"]) for item in items]
    if "enum" in rule and isinstance(value, str):
        return _match_ignoring_case(value, rule["enum"])
    if rule.get("type") in ("number", "integer") and not isinstance(value, bool):
        with suppress(SpecError):
            number = values.real("", value)
            return int(number) if rule["type"] == "integer" and number.is_integer() else number
    return value


def _match_ignoring_case(word: str, choices: Iterable[str]) -> str:
    return {choice.casefold(): choice for choice in choices}.get(word.strip().casefold(), word)


def _per_channel(file: str, key: str, numbers: list[float], color: str) -> list[float]:
    """Return one of `numbers` for each channel of `color`."""
    channels = CHANNELS[color]
    if len(numbers) == 1:
        return numbers * channels
    if not channels <= len(numbers) <= max(CHANNELS.values()):
        expected = "1 value" if channels == 1 else f"1 or {channels} values"
        raise SpecError(key, f"expected {expected} for {color}, found {len(numbers)}")
    if len(numbers) > channels and len(set(numbers)) > 1:
        warn(f"{file}: {key} has more values than {color} needs; taking the first, as MNN does")
    return numbers[:channels]


def _find_folder(path: str, config_file: str) -> Path:
    """Look from the current folder, and then from the config's. The path may have backslashes."""
    if not path.strip() or "\0" in path:
        raise SpecError("path", f"expected the folder of the calibration photos, found {path!r}")
    literal, portable = map(os.path.expanduser, (path, path.strip().replace("\\", "/")))
    bases = ("", os.path.dirname(config_file))
    for folder in (Path(base, spelling) for base in bases for spelling in (literal, portable)):
        if os.path.isdir(folder):
            return folder
    tried = " or ".join(dict.fromkeys(os.path.abspath(Path(base, portable)) for base in bases))
    raise SpecError("path", f"the image folder {path!r} is missing; there is no folder at {tried}")


def find_photos(folder: Path) -> list[Path]:
    """Return a folder's photos in the order of their names, and warn of its other files."""
    require_pillow()
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    is_photo = {name: _is_photo(folder / name) for name in names}
    photos = [folder / name for name in names if is_photo[name]]
    others = [name for name in names if not is_photo[name]]
    if len(photos) < 2:
        problem = "is empty; put the calibration photos in it"
        if photos:
            reason = "one is kept out to measure the error"
            problem = f"holds one photo; at least two are needed, as {reason}"
        elif others:
            problem = f"holds no photo, only {join_names(others)}"
        raise UnsupportedFileError(f"the image folder {problem}", file=str(folder))
    if others:
        warn(f"{folder}: left out what is no photo: {join_names(others)}")
    return photos


def _is_photo(path: Path) -> bool:
    """Judge by the extension first, so that a damaged photo is refused rather than left out."""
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


def split_photos(photos: Sequence[Path], limit: int | None) -> tuple[list[Path], list[Path]]:
    """Return at most `limit` photos to calibrate on, and those held out to measure the error.

    Every fifth photo is held out, or the last one if there are fewer than five.
    """
    held_out = list(photos[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY] or photos[-1:])
    excluded = set(held_out)
    calibration = [photo for photo in photos if photo not in excluded]
    if limit is None:
        return calibration, held_out
    if limit > len(calibration):
        warn(
            f"used_image_num is {limit}, but the folder has {pluralize(len(calibration), 'photo')} "
            f"beside the {len(held_out)} held out"
        )
    return calibration[:limit], held_out[: math.ceil(limit / (_HOLD_OUT_EVERY - 1))]


def write_samples(
    photos: Sequence[Path], frame: Frame, preprocess: Preprocess, folder: Path, meter: Meter
) -> Samples:
    """Write the photos to a new folder, cropped and resized for the input `frame`.

    They become PNG files, since MNN reads fewer formats than we do, ignores EXIF, and resizes in
    its own way. They are ordered by content, so that their names cannot change the result. The
    most detailed come first, since MNN's moving average stays close to its first batch.
    """
    from PIL import Image

    folder.mkdir()
    color = str(preprocess.color).replace("BGR", "RGB")  # The channels are swapped on reading.
    size = frame.length("H"), frame.length("W")
    files = [folder / f"new{index}.png" for index in range(len(photos))]
    for photo, file in zip(photos, files, strict=True):
        (image,) = load_photos(photo)
        pixels = fitted(cropped(image, preprocess), preprocess, color, size)
        Image.fromarray(pixels[..., 0] if color == "GRAY" else pixels).save(file, compress_level=1)
        meter.advance(1)
    files.sort(key=lambda file: (-file.stat().st_size, zlib.crc32(file.read_bytes())))
    files = [file.rename(folder / f"{index:08}.png") for index, file in enumerate(files)]
    return Samples(frame, replace(preprocess, crop=None), files)
