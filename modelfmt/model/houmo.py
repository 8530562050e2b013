"""Houmo's `custom_msg`, read as preprocessing."""

from __future__ import annotations

import json
from collections.abc import Container
from contextlib import suppress
from typing import Any

from modelfmt.model.preprocess import Preprocess
from modelfmt.model.values import text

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
