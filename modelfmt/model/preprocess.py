"""How an image becomes an input, and how a Houmo model says that in its `custom_msg`.

`custom_msg` is free text in a model's info. Houmo's tools fill it with JSON that has an entry for
each input, with the preprocessing under `input_cfg`.
"""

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
    """How an image becomes an input.

    The steps are, in order: crop, resize, reorder the channels, and then compute
    `(pixel - mean) * scale` on pixels of 0 to 255. What is not known is None. A name that this
    release does not know is kept.

    Attributes:
        color: The channels that the input takes: `GRAY`, `RGB`, `BGR`, `RGBA` or `BGRA`.
        mean: One value for all channels, or a value for each.
        scale: The reciprocal of the standard deviation, given in the same way as `mean`.
        compiled_in: True if the program applies `mean` and `scale` itself, so the host must not.
        resize: `stretch`, `letterbox`, `letterbox_top_left`, `fit_height` or `center_crop`.
        size: The height and the width, for an input whose shape leaves them open.
        crop: The fractions of the height and the width that a central crop keeps.
        pad_value: The pixel that fills the space that a letterbox leaves.
        layout: `NCHW` or `NHWC`, for an input whose format and shape leave that open.
        yuv_format: `YUV420SP` if the image goes in as two inputs, `<name>.y` and `<name>.uv`.
        yuv_matrix: `BT601` or `BT709`.
        yuv_range: `full` or `limited`.

    Raises:
        SpecError: A value has the wrong type or length, or is out of range.
    """

    color: str | None = None
    mean: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    compiled_in: bool | None = None
    resize: str | None = None
    size: Sequence[int] | None = None
    crop: Sequence[float] | None = None
    pad_value: Sequence[float] | None = None
    layout: str | None = None
    yuv_format: str | None = None
    yuv_matrix: str | None = None
    yuv_range: str | None = None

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
_TOP_LEFT = 0  # This is a `padding_mode`. The other, 1, centres the image.
# The message is free text, so whatever does not have the expected form is ignored.
_OTHER_FORM = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def preprocess_from_custom_msg(message: object) -> dict[str, Preprocess]:
    """Return the preprocessing of each input that the message describes."""
    found = {}
    with suppress(*_OTHER_FORM):
        for name, entry in json.loads(text("", message)).items():
            with suppress(*_OTHER_FORM):
                found[text("", name)] = _from_entry(entry)
    return found


def without_inputs(message: str, names: Container[str]) -> str | None:
    """Return a `custom_msg` without the entries of these inputs, or None if no entry is left."""
    rest = {name: entry for name, entry in json.loads(message).items() if name not in names}
    return json.dumps(rest) if rest else None


def _from_entry(entry: dict[str, Any]) -> Preprocess:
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
