"""What a quantizer is given: a config, a method, and samples made from photos or from arrays.

The config has the form that MNN's quantizer reads, whichever engine does the work. The parent reads
it and prepares the samples. It then sends a `Method` and `Samples` to the child.
"""

from __future__ import annotations

import math
import os
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modelfmt import errors
from modelfmt.buffers.elements import Array
from modelfmt.buffers.photos import Frame, cropped, fitted, is_photo, load_photos
from modelfmt.buffers.preparation import real_input
from modelfmt.errors import SpecError, UnsupportedFileError, in_file, unknown_name, warn
from modelfmt.loading.store import Meter
from modelfmt.model import values
from modelfmt.model.preprocess import CHANNELS, Preprocess
from modelfmt.model.tensor import Tensor
from modelfmt.report.schemas import conform, validator
from modelfmt.runtime.arrays import ArrayFile, find_array_files, has_file_per_input, is_array_file
from modelfmt.wire.text import read_json
from modelfmt.wording import join_names, pluralize

CONFIG_HELP = "JSON, as MNN's quantizer takes it"
FEATURE_METHOD = "feature_quantize_method"
SKIPPED_OPS = "skip_quant_op_names"
SMOOTHING = "smoothing"  # A quantizer reports this option if it took the model for a transformer.

_QUANTIZER_OPTIONS = (
    *(FEATURE_METHOD, "weight_quantize_method", SKIPPED_OPS, "feature_clamp_value"),
    *("weight_clamp_value", "quant_bits", "batch_size", "winogradOpt"),
)
_PHOTO_OPTIONS = ("format", "mean", "normal", "width", "height", "center_crop_h", "center_crop_w")
_SCHEMA = "quantize"
_HOLD_OUT_EVERY = 5
_TWO_ARE_NEEDED = "at least two are needed, as one is kept out to measure the error"


class Config(NamedTuple):
    """A quantizer's config.

    Attributes:
        file: The path that it was read from.
        preprocess: How to prepare the photos. It has no size, which depends on the model too.
        height: The height to calibrate at, or None for the model's own.
        width: The width to calibrate at, or None for the model's own.
        path: The folder of the samples, or a file of arrays.
        array_files: The `.npy` and `.npz` files there. It is empty if the samples are photos.
        sample_limit: The most samples to calibrate on, or None for all.
        options: What is meant for the quantizer itself, under MNN's keys.
    """

    file: str
    preprocess: Preprocess
    height: int | None
    width: int | None
    path: Path
    array_files: Sequence[Path]
    sample_limit: int | None
    options: Mapping[str, Any]

    @property
    def sample_noun(self) -> str:
        return "sample" if self.array_files else "photo"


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


class PhotoInput(NamedTuple):
    """An input with the height and width of the photos, and the steps that lead to its values."""

    frame: Frame
    preprocess: Preprocess


class SampleFile(NamedTuple):
    """A sample's name in reports, and the temporary file that holds it."""

    name: str
    path: Path


class Samples(NamedTuple):
    """Samples that wait in a temporary folder, so that only one is in memory at a time.

    Attributes:
        inputs: The model's inputs, with the shapes of the largest sample.
        files: The samples. Each is a PNG file, or else a pickle that we made of its arrays.
        photo_input: For photos, what is left to do. They are cropped and resized already, so that
            every engine sees the same pixels.
    """

    inputs: Sequence[Tensor]
    files: Sequence[SampleFile]
    photo_input: PhotoInput | None = None

    def read(self, file: SampleFile) -> dict[str, Array]:
        """Return a sample's arrays by the names of their inputs."""
        if self.photo_input:
            frame, preprocess = self.photo_input
            return {frame.tensor.name: real_input(frame.tensor, preprocess, file.path)}
        return dict(pickle.loads(file.path.read_bytes()))

    def feeds(self) -> Iterator[dict[str, Array]]:
        return map(self.read, self.files)


def read_config(file: str) -> Config:
    with in_file(file):
        stated = _normalize(read_json(file), file)
        conform(stated, _SCHEMA)
        path = _find_path(stated["path"], file)
        if array_files := _choose_array_files(path):
            if unused := [key for key in _PHOTO_OPTIONS if key in stated]:
                warn(f"{file}: arrays are taken as they are, without {join_names(unused)}")
            stated = {key: value for key, value in stated.items() if key not in unused}
        elif "format" not in stated:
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
            path=path,
            array_files=array_files,
            sample_limit=stated.get("used_sample_num") or stated.get("used_image_num") or None,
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


def _find_path(path: str, config_file: str) -> Path:
    """Look from the current folder, and then from the config's. The path may have backslashes."""
    if not path.strip() or "\0" in path:
        raise SpecError("path", f"expected the folder of the calibration samples, found {path!r}")
    literal, portable = map(os.path.expanduser, (path, path.strip().replace("\\", "/")))
    bases = ("", os.path.dirname(config_file))
    for found in (Path(base, spelling) for base in bases for spelling in (literal, portable)):
        if os.path.isdir(found) or is_array_file(found):
            return found
    tried = " or ".join(dict.fromkeys(os.path.abspath(Path(base, portable)) for base in bases))
    raise SpecError("path", f"{path!r} is missing; there is no folder, .npy or .npz at {tried}")


def _choose_array_files(path: Path) -> list[Path]:
    """Return the files of arrays to calibrate on. There are none in a folder that has photos."""
    if not path.is_dir():
        return [path]
    files = find_array_files(path)
    others = sorted({*_visible_names(path)} - {file.name for file in files})
    if files and others:
        if any(is_photo(path / name) for name in others):
            return []
        warn(f"{path}: left out what is no .npy or .npz: {join_names(others)}")
    return files


def _visible_names(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def find_photos(folder: Path) -> list[Path]:
    """Return a folder's photos in the order of their names, and warn of its other files."""
    names = _visible_names(folder)
    photos = [folder / name for name in names if is_photo(folder / name)]
    others = sorted({*names} - {photo.name for photo in photos})
    if len(photos) < 2:
        problem = "is empty; put the calibration photos or arrays in it"
        if photos:
            problem = f"holds one photo; {_TWO_ARE_NEEDED}"
        elif others:
            problem = f"holds no photo, only {join_names(others)}"
        raise UnsupportedFileError(f"the image folder {problem}", file=str(folder))
    if others:
        warn(f"{folder}: left out what is no photo: {join_names(others)}")
    return photos


def split_samples(count: int, config: Config) -> tuple[list[int], list[int]]:
    """Return the indices of the samples to calibrate on, and of those that measure the error.

    Every fifth sample is held out, or the last one if there are fewer than five.
    """
    held_out = range(_HOLD_OUT_EVERY - 1, count, _HOLD_OUT_EVERY) or range(count - 1, count)
    available = count - len(held_out)
    limit = config.sample_limit or available
    if limit > available:
        found = pluralize(available, config.sample_noun)
        warn(f"used_image_num is {limit}, but there are only {found} beside those held out")
    calibration = islice((index for index in range(count) if index not in held_out), limit)
    return list(calibration), list(held_out[: math.ceil(limit / (_HOLD_OUT_EVERY - 1))])


def write_photos(
    photos: Sequence[Path], photo_input: PhotoInput, folder: Path, meter: Meter
) -> Samples:
    """Write the photos to a new folder, cropped and resized for the input.

    They become PNG files, since MNN reads fewer formats than we do, ignores EXIF, and resizes in
    its own way. They are ordered by content, so that their names cannot change the result. The
    most detailed come first, since MNN's moving average stays close to its first batch.
    """
    from PIL import Image

    folder.mkdir()
    frame, preprocess = photo_input
    color = str(preprocess.color).replace("BGR", "RGB")  # The channels are swapped on reading.
    size = frame.length("H"), frame.length("W")
    names = {}
    for index, photo in enumerate(photos):
        (image,) = load_photos(photo)
        pixels = fitted(cropped(image, preprocess), preprocess, color, size)
        path = folder / f"new{index}.png"
        Image.fromarray(pixels[..., 0] if color == "GRAY" else pixels).save(path, compress_level=1)
        names[path] = _sample_name(photo)
        meter.advance(1)
    paths = sorted(names, key=lambda path: (-path.stat().st_size, zlib.crc32(path.read_bytes())))
    files = [
        SampleFile(names[path], path.rename(folder / f"{index:08}.png"))
        for index, path in enumerate(paths)
    ]
    return Samples([frame.tensor], files, PhotoInput(frame, replace(preprocess, crop=None)))


def open_array_files(config: Config, inputs: Sequence[Tensor]) -> list[ArrayFile]:
    """Return the config's files of arrays, once their names and shapes have been checked."""
    paths = [config.path] if has_file_per_input(config.path, inputs) else config.array_files
    files = [ArrayFile(path, inputs) for path in paths]
    if sum(map(len, files)) < 2:
        raise UnsupportedFileError(f"it holds one sample; {_TWO_ARE_NEEDED}", file=files[0].path)
    return files


def write_arrays(
    sources: Sequence[ArrayFile],
    indices: Sequence[int],
    inputs: Sequence[Tensor],
    folder: Path,
    meter: Meter,
) -> Samples:
    """Write the samples at these rising indices to a new folder, in the types of the inputs."""
    folder.mkdir()
    wanted, files, shapes = set(indices), [], []
    for index, sample in enumerate(islice(chain(*sources), indices[-1] + 1)):
        if index not in wanted:
            continue
        arrays = sample.converted(inputs)
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays):
            raise UnsupportedFileError("it holds NaN, which has no range", file=sample.name)
        path = folder / f"{index:08}.pickle"
        path.write_bytes(pickle.dumps({t.name: a for t, a in zip(inputs, arrays, strict=True)}))
        files.append(SampleFile(_sample_name(sample.name), path))
        shapes.append([array.shape for array in arrays])
        meter.advance(1)
    largest = max(shapes, key=lambda each: sum(map(math.prod, each)))
    sized = [
        Tensor(name=tensor.name, dtype=tensor.dtype, shape=shape, format=tensor.format)
        for tensor, shape in zip(inputs, largest, strict=True)
    ]
    return Samples(sized, files)


def _sample_name(path: str | Path) -> str:
    """Return a file's name without its folder, as text that a container can store."""
    return os.fsencode(os.path.basename(path)).decode(errors="backslashreplace")
