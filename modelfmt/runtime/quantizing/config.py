"""The config of MNN's quantizer, which serves for both engines."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelfmt.errors import SpecError, closest_match, in_file, warn
from modelfmt.model import values
from modelfmt.model.preprocess import CHANNELS, Preprocess
from modelfmt.report.schemas import conform, validator
from modelfmt.wire.text import read_json

FEATURE_METHOD, WEIGHT_METHOD, SKIPPED_OPS = (
    "feature_quantize_method",
    "weight_quantize_method",
    "skip_quant_op_names",
)
CLAMP_VALUES = ("feature_clamp_value", "weight_clamp_value")
_OPTIONS = (
    *(FEATURE_METHOD, WEIGHT_METHOD, SKIPPED_OPS, *CLAMP_VALUES),
    *("quant_bits", "batch_size", "winogradOpt"),
)
_SCHEMA = "quantize"


@dataclass(frozen=True, kw_only=True)
class Config:
    file: str
    preprocess: Preprocess
    """Without a size, which depends on the model too."""
    height: int | None
    width: int | None
    folder: Path
    photo_limit: int | None
    options: Mapping[str, Any]
    """What is meant for the quantizer itself, under MNN's keys."""


def read_config(file: str) -> Config:
    with in_file(file):
        stated = _normalized(read_json(file), file)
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
        if 0 in (preprocess.scale or ())[:3]:  # alpha may well be zeroed
            raise SpecError("normal", "expected 1 / std, found 0, which would blank the photos")
        return Config(
            file=file,
            preprocess=preprocess,
            height=stated.get("height"),
            width=stated.get("width"),
            folder=_folder(stated["path"], file),
            photo_limit=stated.get("used_sample_num") or stated.get("used_image_num") or None,
            options={key: stated[key] for key in _OPTIONS if key in stated},
        )


def _normalized(document: Any, file: str) -> dict[str, Any]:
    """The values that we use, with keys and words spelt as the schema spells them."""
    if not isinstance(document, dict):
        raise SpecError("", "expected an object with format, mean, normal, width, height and path")
    schema: Any = validator(_SCHEMA).schema
    rules = schema["properties"]
    stated: dict[str, Any] = {}
    for written, value in document.items():
        key = _spelt_as(written, rules)
        if key in stated:
            raise SpecError("", f"expected unique keys, found {key!r} in two spellings")
        if key in rules and value is not None:
            stated[key] = _normalized_value(value, rules[key])
        elif value:
            guess = closest_match(written, rules, cutoff=0.75)
            hint = f"; is it {guess!r}?" if guess else ""
            warn(f"{file}: {written!r} does not apply, and is ignored{hint}")
    return stated


def _normalized_value(value: Any, rule: Mapping[str, Any]) -> Any:
    """A value in the form that its rule asks for. Whatever has no such form is left to fail."""
    if "items" in rule:
        items = value if isinstance(value, list) else [value]
        return [_normalized_value(item, rule["items"]) for item in items]
    if "enum" in rule and isinstance(value, str):
        return _spelt_as(value, rule["enum"])
    if rule.get("type") in ("number", "integer") and not isinstance(value, bool):
        with suppress(SpecError):
            number = values.real("", value)
            return int(number) if rule["type"] == "integer" and number.is_integer() else number
    return value


def _spelt_as(word: str, choices: Iterable[str]) -> str:
    return next((c for c in choices if c.casefold() == word.strip().casefold()), word)


def _per_channel(file: str, key: str, numbers: list[float], color: str) -> list[float]:
    channels = CHANNELS[color]
    if len(numbers) == 1:
        return numbers * channels
    if not channels <= len(numbers) <= max(CHANNELS.values()):
        expected = "1 value" if channels == 1 else f"1 or {channels} values"
        raise SpecError(key, f"expected {expected} for {color}, found {len(numbers)}")
    if len(numbers) > channels and len(set(numbers)) > 1:
        warn(f"{file}: {key} has more values than {color} needs; taking the first, as MNN does")
    return numbers[:channels]


def _folder(path: str, file: str) -> Path:
    """From the current folder, else from the config's; perhaps as Windows spells it."""
    if not path.strip() or "\0" in path:
        raise SpecError("path", f"expected the folder of the calibration photos, found {path!r}")
    spellings = [os.path.expanduser(p) for p in (path, path.strip().replace("\\", "/"))]
    places = [Path(base, p) for base in ("", os.path.dirname(file)) for p in spellings]
    if found := next((place for place in places if os.path.isdir(place)), None):
        return found
    tried = " or ".join(dict.fromkeys(map(os.path.abspath, places[1::2])))
    raise SpecError("path", f"the image folder {path!r} is missing; there is no folder at {tried}")
