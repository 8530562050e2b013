"""How a photo becomes an input."""

from __future__ import annotations

import json
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from modelfmt.errors import SpecError
from modelfmt.model.values import coerce_field, integers, reals, text

CHANNELS = {"GRAY": 1, "RGB": 3, "BGR": 3, "RGBA": 4, "BGRA": 4}
RESIZES = ("stretch", "letterbox", "letterbox_top_left", "fit_height", "center_crop")


@dataclass(frozen=True, kw_only=True, slots=True)
class Preprocess:
    """In order: crop, resize, channel order, then `(pixel - mean) * scale` on pixels of 0 to 255.

    What is not known is None. Names that this release does not know are kept.
    """

    color: str | None = None
    """The channel order that the input takes: one of `CHANNELS`."""
    mean: Sequence[float] | None = None
    """One value, or one a channel; so is `scale`, which is 1 / std."""
    scale: Sequence[float] | None = None
    compiled_in: bool | None = None
    """True where the program applies mean and scale itself, so that the host must not."""
    resize: str | None = None
    """One of `RESIZES`."""
    size: Sequence[int] | None = None
    """Height and width, for an input whose shape leaves them open."""
    crop: Sequence[float] | None = None
    """The fractions of height and width that a central crop keeps, before resizing."""
    pad_value: Sequence[float] | None = None
    """The pixel that fills what a letterbox leaves."""
    layout: str | None = None
    """`NCHW` or `NHWC`, for an input whose format and shape leave it open."""
    yuv_format: str | None = None
    """`YUV420SP` where the image goes in as `<name>.y` and `<name>.uv`."""
    yuv_matrix: str | None = None
    """`BT601` or `BT709`."""
    yuv_range: str | None = None
    """`full` or `limited`."""

    def __post_init__(self) -> None:
        for name in ("color", "resize", "layout", "yuv_format", "yuv_matrix", "yuv_range"):
            coerce_field(self, name, text)
        for name in ("mean", "scale", "crop", "pad_value"):
            coerce_field(self, name, reals)
        coerce_field(self, "size", integers, 1)
        coerce_field(self, "compiled_in", lambda _, flag: bool(flag))
        if self.size is not None and len(self.size) != 2:
            raise SpecError("size", f"expected height and width, found {list(self.size)}")
        if self.crop is not None and not (
            len(self.crop) == 2 and all(0 < fraction <= 1 for fraction in self.crop)
        ):
            raise SpecError("crop", f"expected two fractions up to 1, found {list(self.crop)}")
        channels = CHANNELS.get(self.color or "")
        for name in ("mean", "scale", "pad_value"):
            values = getattr(self, name)
            if channels and values is not None and len(values) not in (1, channels):
                raise SpecError(
                    name, f"expected 1 or {channels} values for {self.color}, found {len(values)}"
                )


_RESIZE_TYPES = {0: "stretch", 1: "letterbox", 2: "fit_height"}
_TOP_LEFT = 0  # of `padding_mode`; 1 centres the picture
# The field is free text: whatever does not have the expected form says nothing.
_OTHER_FORM = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def preprocess_from_custom_msg(message: object) -> dict[str, Preprocess]:
    """The preprocessing of each input that the message describes."""
    found = {}
    with suppress(*_OTHER_FORM):
        for name, entry in json.loads(text("", message)).items():
            with suppress(*_OTHER_FORM):
                found[text("", name)] = _preprocess(entry)
    return found


def without_inputs(message: str, names: Container[str]) -> str | None:
    """A message that describes some inputs, less these. None if nothing is left."""
    rest = {name: entry for name, entry in json.loads(message).items() if name not in names}
    return json.dumps(rest) if rest else None


def _preprocess(entry: dict[str, Any]) -> Preprocess:
    config = entry["input_cfg"]
    mode = entry.get("resizer_mode")
    yuv_format = (config.get("resizer") or {}).get("toYUV_format") if mode else None
    shape = config.get("shape") or entry.get("shape") or ()
    resize = _RESIZE_TYPES.get(config.get("resize_type"))
    if resize == "letterbox" and config.get("padding_mode") == _TOP_LEFT:
        resize = "letterbox_top_left"
    return Preprocess(
        color=config["data_format"],
        mean=config.get("mean"),
        scale=[1 / std for std in config["std"]] if config.get("std") else None,
        compiled_in=None if mode is None else mode != 0,
        resize=resize,
        size=shape[2:] if len(shape) == 4 and min(shape[2:]) > 0 else None,
        pad_value=None if resize == "stretch" else config.get("padding_values") or None,
        yuv_format=yuv_format,
        yuv_matrix="BT601" if yuv_format else None,
        yuv_range="full" if yuv_format else None,
    )
